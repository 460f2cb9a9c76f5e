//! The TOML file, as a flat list of keys with their lines.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;
use toml::de::{DeTable, DeValue};

use crate::ConfigError;

/// Far above any real file, so that a path to the wrong thing fails quickly.
const LARGEST: u64 = 1 << 20;

/// One `key = value`. Keys inside tables are joined with dots.
pub(crate) struct Item {
    pub key: String,
    pub line: usize,
    /// As it would be written in an environment variable.
    pub value: Result<String, &'static str>,
}

/// The file's text, from UTF-8 or, after a byte order mark, UTF-16.
pub(crate) fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    DecodeReaderBytes::new(File::open(path)?).take(LARGEST + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > LARGEST {
        return Err(io::Error::other("it is over 1 MiB, too large for a file of settings"));
    }
    Ok(String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\r', "\n"))
}

/// The file's items, in the order of their lines.
pub(crate) fn parse(path: &Path, mut text: String) -> Result<Vec<Item>, ConfigError> {
    if DeTable::parse(&text).is_err() {
        // Text that is pasted from a web page has no-break spaces.
        text = text.replace('\u{a0}', " ");
        text =
            text.lines().map(|line| quoted(line).unwrap_or_else(|| line.into()) + "\n").collect();
    }
    let newlines: Vec<usize> = text.match_indices('\n').map(|(offset, _)| offset).collect();
    let line_at = |offset: usize| newlines.partition_point(|&newline| newline < offset) + 1;
    let table = DeTable::parse(&text).map_err(|error| {
        let line = line_at(error.span().map_or(0, |span| span.start));
        ConfigError(format!("{}:{line}: not valid TOML: {}", path.display(), error.message()))
    })?;
    let mut items = Vec::new();
    flatten(table.get_ref(), "", &line_at, &mut items);
    items.sort_by_key(|item| item.line);
    Ok(items)
}

/// The line with quotes around a bare value such as `30s` or `True`, which TOML alone refuses.
fn quoted(line: &str) -> Option<String> {
    let (key, rest) = line.split_once('=')?;
    let value = rest.split(" #").next()?.split("\t#").next()?.trim();
    let plain = |c: char| c.is_alphanumeric() || " .,_-+/~{}".contains(c);
    let bare = !value.is_empty() && value.chars().all(plain) && DeValue::parse(value).is_err();
    (bare && !key.contains(['#', '{'])).then(|| format!("{key}= '{value}'"))
}

fn flatten(table: &DeTable, prefix: &str, line_at: &dyn Fn(usize) -> usize, into: &mut Vec<Item>) {
    for (name, value) in table {
        let key = format!("{prefix}{}", name.get_ref());
        let value = match value.get_ref() {
            DeValue::Table(inner) if crate::keys::nearest_key(&key).is_some() => {
                flatten(inner, &format!("{key}."), line_at, into);
                continue;
            }
            DeValue::Array(list) if key.to_ascii_lowercase().ends_with("ranks") => {
                let items = list.iter().map(|item| scalar(item.get_ref()));
                items.collect::<Result<Vec<_>, _>>().map(|items| items.join(","))
            }
            other => scalar(other),
        };
        into.push(Item { key, line: line_at(name.span().start), value });
    }
}

fn scalar(value: &DeValue) -> Result<String, &'static str> {
    match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Boolean(flag) => Ok(flag.to_string()),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map(|number| number.to_string())
            .map_err(|_| "the number is too large"),
        DeValue::Float(number) => Ok(number.as_str().to_owned()),
        DeValue::Datetime(time) => Ok(time.to_string()),
        DeValue::Array(_) | DeValue::Table(_) => Err("expected one value, not a list or a table"),
    }
}
