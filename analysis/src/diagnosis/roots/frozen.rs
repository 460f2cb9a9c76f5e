//! The root at ranks that were frozen until the job was ended.
//!
//! Launchers send SIGCONT before SIGTERM, so such a rank wakes up and the job moves on for a
//! moment. The ops then show only where each rank happened to be when it was killed.

use collscope_model::job::{Liveness, OpRecord, Rank, Time};

use super::root::{Freeze, Root, RootKind, Subject};
use crate::clocks::{MILLISECOND, nanoseconds};
use crate::diagnosis::graph::{Graph, Role};
use crate::diagnosis::timeline::{HEARTBEAT_SLACK, LIVE_PATIENCE, LONGEST_GRACE};
use crate::{Sorted, sorted};

/// How long a rank may live on after even a short freeze. Open MPI waits 1 s between its signals.
const SHORTEST_GRACE: i64 = 2500 * MILLISECOND;

pub fn find<'a>(graph: &Graph) -> Option<Root<'a>> {
    let (records, timeline) = (graph.matching.job.ranks(), graph.timeline);
    let was_killed = records.iter().any(|record| record.liveness == Liveness::Silent);
    if !was_killed && timeline.trouble.is_none() {
        return None;
    }
    let freezes = records.iter().enumerate().filter_map(|(rank, record)| last_freeze(rank, record));
    let freezes: Vec<Freeze> = freezes.filter(|freeze| ended_soon_after(graph, freeze)).collect();
    // Ranks that froze later were held up already, as when a debugger stops them.
    let first = *freezes.iter().min_by_key(|freeze| moments(graph, freeze).0)?;
    let (from, until) = moments(graph, &first);
    let slack = HEARTBEAT_SLACK + timeline.clocks.error;
    let is_before = |one: Option<i64>, other: Option<i64>| {
        one.zip(other).is_some_and(|(one, other)| one + slack < other)
    };
    let freezes = freezes.into_iter().filter(|freeze| !is_before(from, moments(graph, freeze).0));
    let freezes: Vec<Freeze> = freezes.collect();

    let mut overdue_at = graph.stuck().map(|(_, op)| Some(op.onset? + op.patience));
    let began_before = overdue_at.any(|at| is_before(at, from))
        || is_before(timeline.trouble.and_then(|trouble| trouble.at), from);
    let began_after = is_before(until, timeline.gave_up);
    let frozen = sorted(freezes.iter().map(|freeze| freeze.rank));
    // Without a rank that ran meanwhile, the whole job was suspended.
    let halfway = from.map(|from| from + first.length() / 2);
    let has_witness = records.iter().enumerate().any(|(rank, record)| {
        let woke = timeline.clocks.moment(rank, record.frozen.map(|(_, until)| until));
        record.liveness != Liveness::Unknown
            && !frozen.has(rank)
            && (record.frozen.is_none() || is_before(woke, from))
            && (timeline.ranks[rank].failure.is_some() || !is_before(timeline.as_of(rank), halfway))
    });
    if began_before || began_after || !has_witness {
        return None;
    }

    let never_woke = graph.with_role(Role::Dead).into_iter();
    let never_woke = never_woke.filter(|&rank| !is_before(from, timeline.as_of(rank)));
    // A rank that died first once the job was moving again may be what really ended it.
    let died_since = (0..records.len()).filter(|&rank| {
        let as_of = timeline.as_of(rank);
        let outlived = |other: usize| is_before(as_of, timeline.as_of(other));
        timeline.fell_silent(rank)
            && is_before(until, as_of)
            && frozen.iter().all(|&it| outlived(it))
    });
    let mut rivals = graph.matching.globals(died_since);
    if !freezes.iter().all(|freeze| was_issuing_ops(&records[freeze.rank], freeze)) {
        rivals.extend(records.iter().filter(|it| it.damage.is_some()).map(|it| it.rank));
        rivals.extend(&graph.matching.ranks_without_record);
    }
    let decided = rivals.is_empty();
    let ranks = graph.matching.globals(frozen.iter().copied().chain(never_woke));
    let ranks = sorted(ranks.into_iter().chain(rivals));
    Some(Root::new(RootKind::Froze, Subject::Freezes(freezes), ranks, decided))
}

/// Whether a rank is seen to have begun an op just before it froze. If not, it may have been held
/// up already by a rank whose record is lost.
fn was_issuing_ops(record: &Rank, freeze: &Freeze) -> bool {
    let begin = freeze.last_op(record).and_then(|op| op.begin);
    begin.is_some_and(|begin| nanoseconds(freeze.from) - nanoseconds(begin) < LIVE_PATIENCE)
}

fn moments(graph: &Graph, freeze: &Freeze) -> (Option<i64>, Option<i64>) {
    let moment = |time| graph.timeline.clocks.moment(freeze.rank, Some(time));
    (moment(freeze.from), moment(freeze.until))
}

/// A rank's last long gap between heartbeats, if it issued no op in it either.
fn last_freeze(rank: usize, record: &Rank) -> Option<Freeze> {
    let (from, until) = woke_without_a_beat(record).or(record.frozen)?;
    let gap = nanoseconds(from) + HEARTBEAT_SLACK..nanoseconds(until) - HEARTBEAT_SLACK;
    let is_in_gap = |op: &OpRecord| op.begin.is_some_and(|begin| gap.contains(&nanoseconds(begin)));
    let is_long = nanoseconds(until) - nanoseconds(from) >= LIVE_PATIENCE;
    let is_shown = is_long && record.damage.is_none() && !record.ops.iter().any(is_in_gap);
    is_shown.then_some(Freeze { rank, from, until })
}

/// The freeze of a rank that got a few ops further, and was killed before its watchdog had run.
fn woke_without_a_beat(record: &Rank) -> Option<(Time, Time)> {
    let as_of =
        record.as_of.filter(|_| record.liveness == Liveness::Silent && !record.may_be_stale)?;
    let is_after = |time: &Time| nanoseconds(*time) > nanoseconds(as_of) + HEARTBEAT_SLACK;
    // The ring must reach back to the heartbeat, to show that the ops stopped with it.
    record.ops.first()?.begin.filter(|begin| !is_after(begin))?;
    record.ops.last().and_then(|op| op.begin.max(op.end)).filter(is_after)?;
    let times = record.ops.iter().flat_map(|op| [op.begin, op.end]).flatten();
    Some((as_of, times.filter(is_after).min()?))
}

fn ended_soon_after(graph: &Graph, freeze: &Freeze) -> bool {
    let record = graph.matching.rank(freeze.rank);
    let grace = freeze.length().clamp(SHORTEST_GRACE, LONGEST_GRACE);
    matches!(record.liveness, Liveness::Silent | Liveness::Exited)
        && record.as_of.is_some_and(|as_of| nanoseconds(as_of) - nanoseconds(freeze.until) <= grace)
}
