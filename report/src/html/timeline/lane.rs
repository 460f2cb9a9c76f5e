//! Chooses each rank's last ops and puts them on one clock.

use std::ops::Range;

use collscope_analysis::stats::{Position, is_unfinished};
use collscope_model::Job;
use collscope_model::job::{CommId, OpRecord};
use rustc_hash::FxHashMap;

/// Without times, each op takes this much of the axis.
const SLOT: u64 = 1_000;

pub struct Bar<'a> {
    pub op: &'a OpRecord,
    pub start: u64,
    /// `None` for an op that has not finished.
    pub end: Option<u64>,
}

pub struct Lane<'a> {
    pub position: Position<'a>,
    pub bars: Vec<Bar<'a>>,
}

/// Whether the job's ops have times. If not, they are placed in their order.
pub fn is_timed(job: &Job) -> bool {
    job.ranks().iter().any(|rank| rank.ops.last().is_some_and(|op| op.begin.is_some()))
}

/// A lane of at most `most` ops for each of these ranks.
pub fn lanes<'a>(ranks: &[Position<'a>], most: usize, timed: bool) -> Vec<Lane<'a>> {
    let lane = |&position: &Position<'a>| {
        let rank = position.rank;
        let bar = |at: usize| {
            let (op, slot) = (&rank.ops[at], at as u64 * SLOT);
            let start = if timed { op.begin?.unix_ns() } else { slot };
            let end = if timed { op.end.map_or(start, |end| end.unix_ns()) } else { slot + SLOT };
            let open = is_unfinished(op) || position.oldest == Some(at);
            Some(Bar { op, start, end: (!open).then_some(end.max(start)) })
        };
        Lane { position, bars: window(&position, most).filter_map(bar).collect() }
    };
    let mut lanes: Vec<Lane<'a>> = ranks.iter().map(lane).collect();
    if timed {
        align_hosts(&mut lanes);
    }
    lanes
}

/// The last ops, or those around the oldest unfinished one if many were issued after it.
fn window(position: &Position<'_>, most: usize) -> Range<usize> {
    let all = position.rank.ops.len();
    let end = position.oldest.map_or(all, |oldest| all.min(oldest + 1 + most / 3));
    end.saturating_sub(most)..end
}

/// Shifts each host so that the collectives it shares with hosts already placed end together.
fn align_hosts(lanes: &mut [Lane<'_>]) {
    fn ends<'a>(lane: &'a Lane<'_>) -> impl Iterator<Item = ((CommId, u64), u64)> + 'a {
        let shared =
            lane.bars.iter().filter(|bar| !bar.op.call.kind.is_p2p() && bar.op.end.is_some());
        shared.filter_map(|bar| {
            Some(((lane.position.rank.member_of(bar.op).comm, bar.op.seq), bar.end?))
        })
    }
    let mut hosts: Vec<Vec<usize>> = Vec::new();
    let mut index = FxHashMap::default();
    for (at, lane) in lanes.iter().enumerate() {
        let host = *index.entry(lane.position.rank.host.clone()).or_insert(hosts.len());
        hosts.resize(hosts.len().max(host + 1), Vec::new());
        hosts[host].push(at);
    }
    let mut placed: FxHashMap<(CommId, u64), u64> = FxHashMap::default();
    for host in hosts {
        let own = host.iter().flat_map(|&at| ends(&lanes[at]));
        let mut shifts: Vec<i64> =
            own.filter_map(|(op, end)| Some(placed.get(&op)?.wrapping_sub(end) as i64)).collect();
        shifts.sort_unstable();
        let shift = shifts.get(shifts.len() / 2).copied().unwrap_or(0);
        for at in host {
            for bar in &mut lanes[at].bars {
                bar.start = bar.start.saturating_add_signed(shift);
                bar.end = bar.end.map(|end| end.saturating_add_signed(shift));
            }
            ends(&lanes[at]).for_each(|(op, end)| _ = placed.entry(op).or_insert(end));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::Scenario;

    #[test]
    fn hosts_whose_clocks_differ_are_drawn_on_one() {
        let job = Scenario { ranks: 16, skew_ns: 5_000_000_000, ..Scenario::default() }.job();
        let lanes = lanes(&job.ranks().iter().map(Position::of).collect::<Vec<_>>(), 10, true);
        let last_end = |lane: &Lane<'_>| lane.bars[9].end.unwrap();
        assert!(last_end(&lanes[0]).abs_diff(last_end(&lanes[15])) < 100_000);
    }
}
