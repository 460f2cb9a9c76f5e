//! Deadlocks in sources that show no completions, where every rank made the calls but not in one
//! order. They show only when the calls are rehearsed.

use collscope_model::job::{History, OpRecord};

use super::root::{Root, RootKind};
use crate::diagnosis::graph::{Graph, RUN_AHEAD};

/// How many calls past a deadlock a host may get even in the shortest record.
const LEAST_RUN_AHEAD: usize = 8;

/// A rank's last op, apart from those that a log only mentions.
fn last_call<'a>(graph: &Graph<'_, 'a>, rank: usize) -> Option<&'a OpRecord> {
    let record = graph.matching.rank(rank);
    record.ops.iter().rfind(|op| record.member_of(op).history != History::Mentioned)
}

/// Whether a rehearsal could show more than the records do.
pub fn may_be_crossed(recorded: &Graph) -> bool {
    let unreported =
        |rank: usize| last_call(recorded, rank).is_some_and(|op| op.state.is_unreported());
    !recorded.timeline.began_with_an_error()
        && recorded.ranks.unconfirmed().into_iter().any(unreported)
}

/// The cycles among a rehearsal's roots, by whether the recorded job stopped in them.
pub fn crossed_order<'a>(
    recorded: &Graph,
    rehearsed: &Graph,
    mut roots: Vec<Root<'a>>,
) -> Vec<Root<'a>> {
    let (matching, timeline) = (recorded.matching, recorded.timeline);
    let places = || {
        rehearsed.stuck().flat_map(|(_, op)| &op.inside).filter_map(|w| Some((w.rank, w.entry?)))
    };
    let may_be_batched = places().any(|(rank, (at, op))| {
        let record = matching.rank(rank);
        let beside = record.ops.get(at + 1).is_some_and(|next| next.call.kind.is_p2p());
        record.member_of(op).batches_unmarked && op.call.kind.is_p2p() && beside
    });
    // An order that works is there from the job's first step; a deadly one is near its end.
    let hung = !recorded.stuck.is_empty();
    let stopped_there = places().all(|(rank, (at, op))| {
        let run_ahead = if hung { RUN_AHEAD } else { at.clamp(LEAST_RUN_AHEAD, RUN_AHEAD) };
        matching.rank(rank).ops.len() - at <= run_ahead
            && !op.state.is_complete()
            && timeline.is_overdue(rank, last_call(recorded, rank))
    });
    let kind = match (stopped_there, timeline.trouble) {
        (false, _) => RootKind::RiskyOrder,
        (true, None) => RootKind::CrossedOrder,
        (true, Some(_)) => RootKind::CrossedOrderTimedOut,
    };
    roots.retain(|root| root.kind == RootKind::Cycle && !may_be_batched);
    roots.truncate(if stopped_there { usize::MAX } else { 1 });
    roots.into_iter().map(|root| Root { kind, ..root }).collect()
}
