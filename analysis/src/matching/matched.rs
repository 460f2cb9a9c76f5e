//! The ops of a sequence, grouped by position.

use super::sequence::Participant;

/// One op of one rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct OpRef {
    /// The rank's index in the job's ranks.
    pub rank: u32,
    /// The op's index in that rank's ops.
    pub op: u32,
}

/// One collective on all its ranks, or one send with its receive.
#[derive(Clone, Copy, Debug)]
pub struct MatchedOp<'m> {
    /// Its position in its sequence.
    pub position: u64,
    /// The ops that the records hold, in rank order. There is at least one.
    pub ops: &'m [OpRef],
}

/// All the matched ops of one sequence.
pub struct MatchedOps {
    /// Each position that has ops, and where they end in `ops`.
    ends: Vec<(u64, usize)>,
    ops: Vec<OpRef>,
}

impl MatchedOps {
    /// A counting sort, by the positions that occur.
    pub(super) fn new(participants: &[Participant]) -> Self {
        let positions = || participants.iter().flat_map(|p| &p.entries).map(|entry| entry.position);
        let (count, least, most) = positions()
            .fold((0, u64::MAX, 0), |(n, least, most), at| (n + 1, at.min(least), at.max(most)));
        let dense = count > 0 && most - least < count as u64;
        let known = if dense { (least..=most).collect() } else { crate::sorted(positions()) };
        let slot = |position: u64| match dense {
            true => (position - least) as usize,
            false => known.partition_point(|&other| other < position),
        };
        let mut next = vec![0; known.len()];
        positions().for_each(|position| next[slot(position)] += 1);
        next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let mut ops = vec![OpRef::default(); count];
        for participant in participants {
            for entry in &participant.entries {
                let next = &mut next[slot(entry.position)];
                ops[*next] = OpRef { rank: participant.rank as u32, op: entry.op };
                *next += 1;
            }
        }
        let mut ends: Vec<(u64, usize)> = known.into_iter().zip(next).collect();
        ends.dedup_by_key(|end| end.1);
        Self { ends, ops }
    }

    /// By rising position.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = MatchedOp<'_>> + ExactSizeIterator {
        self.ends.iter().enumerate().map(|(nth, &(position, end))| {
            let start = nth.checked_sub(1).map_or(0, |before| self.ends[before].1);
            MatchedOp { position, ops: &self.ops[start..end] }
        })
    }
}
