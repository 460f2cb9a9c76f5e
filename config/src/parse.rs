//! Values as people type them, and the same values written back.

use std::path::PathBuf;
use std::time::Duration;

const SECOND: u128 = 1_000_000_000;
const TIME_UNITS: [(u128, &[&str]); 7] = [
    (86_400 * SECOND, &["d", "day", "days"]),
    (3_600 * SECOND, &["h", "hr", "hrs", "hour", "hours"]),
    (60 * SECOND, &["m", "min", "mins", "minute", "minutes"]),
    (SECOND, &["s", "sec", "secs", "second", "seconds"]),
    (1_000_000, &["ms", "msec", "millisecond", "milliseconds"]),
    (1_000, &["us", "\u{b5}s", "\u{3bc}s", "usec", "microsecond", "microseconds"]),
    (1, &["ns", "nsec", "nanosecond", "nanoseconds"]),
];
const SIZE_UNITS: [(u128, &[&str]); 5] = [
    (1 << 40, &["T", "TB", "Ti", "TiB"]),
    (1 << 30, &["G", "GB", "Gi", "GiB"]),
    (1 << 20, &["M", "MB", "Mi", "MiB"]),
    (1 << 10, &["K", "KB", "Ki", "KiB"]),
    (1, &["", "B", "byte", "bytes"]),
];
/// Longer ones would overflow when added to a clock that counts nanoseconds in 64 bits.
const LONGEST: u128 = 36_500 * 86_400 * SECOND;

/// A duration such as `30s`, `1.5 min` or `1h30m`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let expected = || "expected a duration such as 500ms, 30s, 10m or 1h".to_owned();
    let mut rest = text.trim();
    let (mut total, mut previous) = (0u128, u128::MAX);
    loop {
        let (number, name, after) = number_and_unit(rest);
        let bare = name.is_empty() && after.is_empty() && previous == u128::MAX;
        let unit = if bare { Some(SECOND) } else { unit(&TIME_UNITS, name) };
        let unit = unit.filter(|&unit| unit < previous).ok_or_else(expected)?;
        total = total.saturating_add(scaled(number, unit).ok_or_else(expected)?.0);
        (rest, previous) = (after, unit);
        if rest.is_empty() {
            break;
        }
    }
    if total > LONGEST {
        return Err("expected at most 36500d".to_owned());
    }
    Ok(Duration::from_nanos(total as u64))
}

/// A size in bytes such as `4096`, `64M` or `1.5 GiB`. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let (number, name, rest) = number_and_unit(text.trim());
    let unit = unit(&SIZE_UNITS, name).filter(|_| rest.is_empty());
    match unit.and_then(|unit| scaled(number, unit).filter(|&(_, exact)| exact || unit > 1)) {
        Some((bytes, _)) => bytes.try_into().map_err(|_| "expected less than 2^64".to_owned()),
        None => Err("expected a size such as 4096, 64K, 64M or 1G".to_owned()),
    }
}

fn number_and_unit(text: &str) -> (&str, &str, &str) {
    fn split(text: &str, wanted: fn(char) -> bool) -> (&str, &str) {
        let (head, rest) = text.split_at(text.find(|c| !wanted(c)).unwrap_or(text.len()));
        (head, rest.trim_start())
    }
    let (number, rest) = split(text, |c| c.is_ascii_digit() || c == '.' || c == '_');
    let (name, rest) = split(rest, char::is_alphabetic);
    (number, name, rest)
}

fn unit(units: &[(u128, &[&str])], name: &str) -> Option<u128> {
    let named = |names: &[&str]| names.iter().any(|known| known.eq_ignore_ascii_case(name));
    units.iter().find(|(_, names)| named(names)).map(|&(unit, _)| unit)
}

/// A decimal number times `unit`, rounded down, and whether nothing was lost by that.
fn scaled(number: &str, unit: u128) -> Option<(u128, bool)> {
    let number = number.replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let product = digits.checked_mul(unit)?;
    Some((product / divisor, product % divisor == 0))
}

fn in_largest_unit(value: u128, units: &[(u128, &[&str])]) -> String {
    let exact = units.iter().find(|&&(unit, _)| value >= unit && value.is_multiple_of(unit));
    exact.map_or_else(|| "0".to_owned(), |(unit, names)| format!("{}{}", value / unit, names[0]))
}

pub(crate) fn show_duration(duration: Duration) -> String {
    in_largest_unit(duration.as_nanos(), &TIME_UNITS)
}

pub(crate) fn show_size(bytes: u64) -> String {
    in_largest_unit(bytes.into(), &SIZE_UNITS)
}

/// Checks that a dump's path template has only `{rank}`, `{host}`, `{pid}` and `{time}`.
pub fn check_dump_template(template: &str) -> Result<(), String> {
    let fields = ["{rank}", "{host}", "{pid}", "{time}"];
    let plain = fields.iter().fold(template.to_owned(), |text, field| text.replace(field, "0"));
    if let Some(start) = plain.find(['{', '}']) {
        let field = plain[start..].split_inclusive('}').next().unwrap_or_default();
        return Err(format!("unknown field {field:?}: expected one of {}", fields.join(", ")));
    }
    if matches!(plain.trim().rsplit('/').next(), Some("" | "." | "..")) || plain.contains('\0') {
        return Err("expected the path of a file, such as dumps/{host}-{rank}.dump".to_owned());
    }
    Ok(())
}

pub(crate) fn boolean(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "y" | "yes" | "t" | "true" | "on" | "1" => Ok(true),
        "n" | "no" | "f" | "false" | "off" | "0" => Ok(false),
        _ => Err("expected true or false (or yes, no, y, n, t, f, on, off, 1, 0)".to_owned()),
    }
}

pub(crate) fn weight(text: &str) -> Result<i64, String> {
    integer(text).ok_or_else(|| "expected a whole number (0 turns sampling off)".to_owned())
}

pub(crate) fn step_interval(text: &str) -> Result<i64, String> {
    integer(text).ok_or_else(|| "expected a whole number of steps (0 for never)".to_owned())
}

fn integer(text: &str) -> Option<i64> {
    text.replace('_', "").parse().ok()
}

/// A number of things from 1 to `most`; `64K` is 65,536.
pub(crate) fn count(text: &str, most: u64) -> Result<usize, String> {
    let count = parse_size(text).ok().filter(|count| (1..=most).contains(count));
    count.map(|n| n as usize).ok_or_else(|| format!("expected a whole number from 1 to {most}"))
}

pub(crate) fn positive_duration(text: &str) -> Result<Duration, String> {
    match parse_duration(text)? {
        Duration::ZERO => Err("expected a duration above 0".to_owned()),
        duration => Ok(duration),
    }
}

/// No shell has seen a path from a file or a container's environment, so `~` is still there.
pub(crate) fn path(text: &str) -> PathBuf {
    let in_home = if text == "~" { Some("") } else { text.strip_prefix("~/") };
    match (in_home, std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => text.into(),
    }
}
