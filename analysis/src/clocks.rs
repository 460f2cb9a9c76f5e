//! One time line for hosts whose clocks disagree.
//!
//! A collective that synchronises ends at nearly the same moment on all its ranks, so the
//! differences between its recorded ends are the offsets between their clocks. Only the latest ops
//! count, and no drift is fitted as it is for [slowdowns](crate::slowdown): a hang's moments lie long
//! after its last op, where the error of a fitted line would have grown.

use collscope_model::job::{OpRecord, Time};
use rustc_hash::FxHashMap;

use crate::matching::{Matching, Participant, synchronises};

pub(crate) const MILLISECOND: i64 = 1_000_000;
pub(crate) const SECOND: i64 = 1_000 * MILLISECOND;

/// How many shared ops an offset is the median of.
const ANCHORS: usize = 7;
/// How far back they are looked for.
const SEARCHED: usize = 256;
/// How many of a communicator's ranks the others are compared with at most.
const TRIES: u8 = 4;

pub(crate) struct Clocks {
    /// What to add to each rank's times; `None` if nothing ties its clock to the others.
    offsets: Vec<Option<i64>>,
    /// How far apart two moments must be for their order to be certain.
    pub error: i64,
}

impl Clocks {
    pub fn new(matching: &Matching) -> Self {
        let ranks = matching.job.ranks();
        let mut by_host: FxHashMap<&str, Vec<usize>> = FxHashMap::default();
        for (at, rank) in ranks.iter().enumerate() {
            if let Some(host) = &rank.host {
                by_host.entry(host).or_default().push(at);
            }
        }
        let one_host = by_host.values().any(|on_host| on_host.len() == ranks.len());
        if one_host || ranks.len() < 2 {
            return Self { offsets: vec![Some(0); ranks.len()], error: 0 };
        }

        let mut offsets = vec![None; ranks.len()];
        let mut tries = vec![TRIES; matching.sequences.len()];
        let anchored = |participant: &&Participant| anchors(participant).next().is_some();
        let widest = matching
            .participants
            .iter()
            .filter(anchored)
            .max_by_key(|participant| matching.participants_of(participant.sequence).len());
        let start = widest.map_or(0, |participant| participant.rank);
        let mut queue = std::collections::VecDeque::from([(start, 0i64)]);
        while let Some((rank, offset)) = queue.pop_front() {
            if offsets[rank].is_some() {
                continue;
            }
            let on_host = ranks[rank].host.as_deref().and_then(|host| by_host.remove(host));
            for rank in on_host.unwrap_or_else(|| vec![rank]) {
                offsets[rank] = Some(offset);
                for known in
                    matching.participations(rank).iter().map(|&id| &matching.participants[id])
                {
                    if tries[known.sequence] == 0 || !anchored(&known) {
                        continue;
                    }
                    let mut linked = 0;
                    for other in matching.participants_of(known.sequence) {
                        if let Some(ahead) = difference(known, other) {
                            queue.push_back((other.rank, offset.saturating_add(ahead)));
                            linked += 1;
                        }
                    }
                    // A stale record shares ops with few; a better one may yet link the rest.
                    let most = 2 * linked > matching.participants_of(known.sequence).len();
                    tries[known.sequence] = if most { 0 } else { tries[known.sequence] - 1 };
                }
            }
        }
        Self { offsets, error: 20 * MILLISECOND }
    }

    /// A rank's time on the common time line.
    pub fn moment(&self, rank: usize, time: Option<Time>) -> Option<i64> {
        Some(nanoseconds(time?) + self.offsets[rank]?.clamp(-LIMIT, LIMIT))
    }
}

/// Keeps the sums and differences of damaged times from overflowing. Twice it is the year 2096.
const LIMIT: i64 = 4_000_000_000 * SECOND / 2;

/// A time on its own rank's clock, counted from 2033 so that it stays within [`LIMIT`].
pub(crate) fn nanoseconds(time: Time) -> i64 {
    time.unix_ns().min(2 * LIMIT as u64) as i64 - LIMIT
}

fn end_of(op: &OpRecord) -> Option<i64> {
    op.end.filter(|_| op.state.is_complete() && synchronises(&op.call)).map(nanoseconds)
}

/// (position, end) of a participant's latest ops that can serve to compare clocks.
fn anchors<'s>(participant: &'s Participant) -> impl Iterator<Item = (u64, i64)> + 's {
    let completed = participant
        .entries
        .iter()
        .rev()
        .skip(participant.entries_from(participant.completed).len());
    completed
        .take(SEARCHED)
        .filter_map(|entry| Some((entry.position, end_of(participant.op(entry))?)))
}

/// How far one participant's clock is ahead of another's.
fn difference(one: &Participant, other: &Participant) -> Option<i64> {
    let shorter_first = one.completed <= other.completed;
    let (short, long) = if shorter_first { (one, other) } else { (other, one) };
    let shared = anchors(short).take(ANCHORS);
    let mut ahead: Vec<i64> =
        shared.filter_map(|(position, end)| Some(end - end_of(long.at(position)?)?)).collect();
    ahead.sort_unstable();
    let median = *ahead.get(ahead.len() / 2)?;
    Some(if shorter_first { median } else { -median })
}
