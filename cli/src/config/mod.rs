//! `collscope config`.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::Result;
use collscope_config::{Config, Entry, Value};
use collscope_model::text::printable;
use serde::Serialize;

use crate::output::{self, Exit};

const EXAMPLES: &str = "\
Examples:
  collscope config                                what a job started from this shell would use
  COLLSCOPE_CONFIG=job.toml collscope config      check a file before a job depends on it
  collscope config --json | jq .settings.timeout

Each key is a TOML key and a variable COLLSCOPE_<KEY>; a variable wins over the file.";

/// Print each setting and where its value came from.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Json<'a> {
    settings: BTreeMap<&'a str, JsonSetting<'a>>,
    warnings: &'a [String],
}

#[derive(Serialize)]
struct JsonSetting<'a> {
    value: &'a Value,
    source: String,
}

pub fn run(args: Args) -> Result<Exit> {
    let config = Config::from_env()?;
    config.warnings().iter().for_each(|warning| log::warn!("{warning}"));
    let entries = config.entries();
    if args.json {
        let settings = entries.iter().map(|Entry { key, value, origin }| {
            (key.as_str(), JsonSetting { value, source: origin.to_string() })
        });
        output::print_json(&Json { settings: settings.collect(), warnings: config.warnings() })?;
    } else {
        output::print(&table(&entries))?;
    }
    Ok(Exit::Done)
}

fn table(entries: &[Entry]) -> String {
    let cells = entries.iter().map(|e| [e.key.clone(), e.value.to_string(), e.origin.to_string()]);
    let mut rows = vec![["key", "value", "source"].map(String::from)];
    rows.extend(cells.map(|row| row.map(|cell| printable(&cell).into_owned())));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let (keys, values) = (width(0).unwrap_or(0), width(1).unwrap_or(0));
    rows.iter().fold(String::new(), |mut text, [key, value, source]| {
        let _ = writeln!(text, "{key:keys$}  {value:values$}  {source}");
        text
    })
}
