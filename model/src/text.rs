//! Numbers and user text as people read them.

use std::borrow::Cow;
use std::fmt::Write;

/// Text that is safe on a terminal: control and direction-changing characters are escaped.
pub fn printable(text: &str) -> Cow<'_, str> {
    fn hidden(c: char) -> bool {
        c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    }
    if !text.chars().any(hidden) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if hidden(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    Cow::Owned(escaped)
}

/// Sorted ranks folded into ranges, such as `0-2,5`. After `most` ranges the rest is counted.
pub fn rank_ranges(ranks: &[u32], most: usize) -> String {
    let mut text = String::new();
    let mut shown = 0;
    for run in ranks.chunk_by(|a, b| a.checked_add(1) == Some(*b)).take(most) {
        let comma = if shown == 0 { "" } else { "," };
        let _ = match run {
            [first, .., last] => write!(text, "{comma}{first}-{last}"),
            _ => write!(text, "{comma}{}", run[0]),
        };
        shown += run.len();
    }
    if shown < ranks.len() {
        let _ = write!(text, " and {} more", ranks.len() - shown);
    }
    text
}

/// A duration to about three digits, such as `840 ns`, `12.3 us` or `2.00 s`.
pub fn duration(ns: u64) -> String {
    let (unit, name) = match ns {
        0..1_000 => return format!("{ns} ns"),
        1_000..1_000_000 => (1e3, "us"),
        1_000_000..1_000_000_000 => (1e6, "ms"),
        1_000_000_000..600_000_000_000 => (1e9, "s"),
        600_000_000_000..36_000_000_000_000 => (60e9, "min"),
        _ => (3600e9, "h"),
    };
    let value = ns as f64 / unit;
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {name}")
}

/// A size in binary units, such as `8 B`, `64 KiB` or `1.5 GiB`.
pub fn bytes(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = bytes.max(1).ilog2() / 10;
    let unit = 1u64 << (10 * power);
    let decimals = usize::from(!bytes.is_multiple_of(unit));
    format!("{:.decimals$} {}", bytes as f64 / unit as f64, UNITS[power as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_fold_into_ranges() {
        assert_eq!(rank_ranges(&[0, 1, 2, 5, 7, 8], 9), "0-2,5,7-8");
        assert_eq!(rank_ranges(&[0, 1, 2, 5, 7, 8], 1), "0-2 and 3 more");
    }

    #[test]
    fn escape_sequences_do_not_reach_the_terminal() {
        assert_eq!(printable("a\x1b[2J\né"), "a\\u{1b}[2J\\né");
    }

    #[test]
    fn units_follow_the_magnitude() {
        assert_eq!([840, 12_345, 2_000_000_000].map(duration), ["840 ns", "12.3 us", "2.00 s"]);
        assert_eq!([0, 65_536, 3 << 29].map(bytes), ["0 B", "64 KiB", "1.5 GiB"]);
    }
}
