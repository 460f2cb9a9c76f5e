//! Sets of ranks, such as `0,8-15`.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::ConfigError;

/// A set of global ranks, parsed from text such as `0,8-15`. The default is all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RankSet {
    /// Sorted, with gaps between them. None at all stands for every rank.
    ranges: Vec<RangeInclusive<u32>>,
}

impl RankSet {
    /// Whether the rank is in the set.
    pub fn contains(&self, rank: u32) -> bool {
        self.ranges.is_empty() || self.ranges.iter().any(|range| range.contains(&rank))
    }
}

impl FromStr for RankSet {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("all") {
            return Ok(Self::default());
        }
        let list = text.strip_prefix('[').and_then(|t| t.strip_suffix(']')).unwrap_or(text);
        let list = list.split('-').map(str::trim).collect::<Vec<_>>().join("-");
        let items = list.split(|c: char| c == ',' || c.is_whitespace()).filter(|i| !i.is_empty());
        let mut ranges = items.map(range).collect::<Result<Vec<_>, _>>().map_err(ConfigError)?;
        ranges.sort_by_key(|range| *range.start());
        ranges.dedup_by(|next, kept| {
            let touches = *next.start() <= kept.end().saturating_add(1);
            if touches {
                *kept = *kept.start()..=*kept.end().max(next.end());
            }
            touches
        });
        Ok(Self { ranges })
    }
}

fn range(item: &str) -> Result<RangeInclusive<u32>, String> {
    let (first, last) = item.split_once('-').unwrap_or((item, item));
    match (first.parse(), last.parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err(format!("{item:?} is no rank or rising range: expected all, or such as 0,8-15")),
    }
}

impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.ranges.is_empty() {
            return f.pad("all");
        }
        let item = |range: &RangeInclusive<u32>| match (range.start(), range.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        };
        f.pad(&self.ranges.iter().map(item).collect::<Vec<_>>().join(","))
    }
}
