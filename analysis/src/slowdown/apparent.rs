//! Lateness in a source that has no durations.
//!
//! Only the times of issue are left, and a late rank cannot be told from one whose clock is ahead.
//! That is worth a remark, but no verdict.

use super::SIGNIFICANT_NS;
use super::numbers::median;
use crate::matching::{Matching, Participant};

const COMPARED: usize = 64;
const FEWEST: usize = 8;

/// The ranks that issue each op well after the rest, and by how many nanoseconds.
pub(super) fn late_by_the_clock(matching: &Matching) -> Option<(Vec<usize>, f64)> {
    let entries = |all: &[Participant]| all.iter().map(|one| one.entries.len()).sum::<usize>();
    let collectives =
        (0..matching.sequences.len()).filter(|&s| !matching.sequences[s].is_transfer());
    let all = collectives.map(|s| matching.participants_of(s)).max_by_key(|all| entries(all))?;
    let reference = all.iter().max_by_key(|one| one.entries.len())?;
    let latest = reference.entries.iter().rev().take(COMPARED);
    let begins: Vec<_> =
        latest.filter_map(|at| Some((at.position, reference.op(at).begin?))).collect();
    let period = median(begins.windows(2).map(|pair| pair[0].1.since(pair[1].1) as f64));
    let offset = |one: &Participant| {
        let offsets = begins.iter().filter_map(|&(position, begin)| {
            let own = one.at(position)?.begin?;
            Some(own.since(begin) as f64 - begin.since(own) as f64)
        });
        offsets.clone().next().map(|_| (median(offsets), one.rank))
    };
    let offsets: Vec<(f64, usize)> = all.iter().filter_map(offset).collect();
    let usual = median(offsets.iter().map(|offset| offset.0));
    let late = offsets.iter().map(|&(offset, rank)| (offset - usual, rank));
    let late: Vec<_> = late.filter(|&(by, _)| by > period / 2.0 && by <= period).collect();
    let by = late.iter().map(|late| late.0).reduce(f64::max)?;
    let enough = begins.len() >= FEWEST && by * begins.len() as f64 >= SIGNIFICANT_NS;
    enough.then(|| (late.iter().map(|late| late.1).collect(), by))
}
