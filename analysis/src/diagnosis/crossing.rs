//! Deadlocks in sources that show no completions, where every rank made the calls but not in one
//! order.

use collscope_model::job::{History, Source};

use super::doubt::RUN_AHEAD;
use super::hang::Hang;
use super::index::is_unreported;
use super::remarks::unconfirmed;
use super::scene::{Scene, View};
use super::verdict::{Finding, FindingKind, StuckOp, Verdict};

/// How many calls past a deadlock a host may get even in the shortest record.
const LEAST_RUN_AHEAD: usize = 8;

pub(super) enum Crossing {
    /// The ranks stopped there.
    Deadly(Vec<Finding>, Vec<StuckOp>),
    /// They went on, so the calls ran side by side.
    Risky(Finding),
}

/// `hung` says that some ranks are known to have stopped short of the others.
pub(super) fn find(recorded: &Scene, hung: bool) -> Option<Crossing> {
    let index = recorded.index;
    let last = |rank: usize| {
        let record = index.rank(rank);
        record.ops.iter().rfind(|op| record.member_of(op).history != History::Mentioned)
    };
    let unreported = |&rank: &usize| last(rank).is_some_and(|op| is_unreported(op.state));
    unconfirmed(recorded).into_iter().find(unreported)?;

    let scene = Scene::new(index, View::Rehearsed);
    let hang = Hang::new(&scene);
    let mut cycles = hang.proven();
    cycles.retain(|found| found.kind == Verdict::Deadlock.into());
    let stuck = hang.stuck_ops();
    let places = || stuck.iter().filter_map(|at| Some((index.index_of(at.rank)?, at.op)));
    // NCCL's own lines do not show which sends and receives were batched.
    let maybe_batched = places().any(|(rank, op)| {
        let (record, ops) = (index.rank(rank), &index.rank(rank).ops);
        let beside = ops.get(op + 1).is_some_and(|next| next.call.kind.is_p2p());
        record.source == Source::NcclLog && ops[op].call.kind.is_p2p() && beside
    });
    if cycles.is_empty() || maybe_batched {
        return None;
    }
    // An order that works is there from the job's first step; a deadly one is near its end.
    let stopped_there = places().all(|(rank, op)| {
        let ops = &index.rank(rank).ops;
        ops.len() - op <= if hung { RUN_AHEAD } else { op.clamp(LEAST_RUN_AHEAD, RUN_AHEAD) }
            && !ops[op].state.is_complete()
            && recorded.is_overdue(rank, last(rank))
    });
    if stopped_there {
        return Some(Crossing::Deadly(cycles, stuck));
    }
    let mut remark = cycles.swap_remove(0);
    remark.kind = FindingKind::RiskyOrder;
    remark.summary = format!("unless calls run side by side, {}", remark.summary);
    Some(Crossing::Risky(remark))
}
