//! Roots at ops that wait for no rank: some ranks finished them, all entered them, or the records
//! do not say.

use collscope_model::job::{Liveness, OpRecord, Wait};

use super::clue::Clue;
use super::root::RootKind::{FailedAlone, Stalled, StalledIfCurrent, StalledUntimed};
use super::root::{Root, RootKind};
use crate::diagnosis::bounds::Currency;
use crate::diagnosis::graph::{Graph, OpenOp, Role, Waiter};
use crate::diagnosis::timeline::timed_out;
use crate::finding::Assumption;
use crate::matching::synchronises;
use crate::{Sorted, sorted};

pub fn find<'a>(graph: &Graph<'_, 'a>) -> Vec<Root<'a>> {
    let held: Vec<bool> = (0..graph.waits.len()).map(|rank| is_held(graph, rank)).collect();
    let mut roots: Vec<Root> = graph.stuck().flat_map(|(id, _)| stalls(graph, id, &held)).collect();
    let (full, mut rest): (Vec<_>, Vec<_>) = graph.ends().partition(|(_, op)| is_full(graph, op));
    // An error spreads to ops that have nothing to do with its cause.
    let spread = graph.timeline.began_with_an_error() && !rest.is_empty();
    for (id, op) in full.into_iter().filter(|_| !graph.ranks.moving) {
        let oldest = |rank: usize| graph.waits[rank].first() == Some(&id) && !held[rank];
        let on_its_own = op.exact == Some(true) && !spread && op.waiters().all(oldest);
        let kind = if on_its_own { RootKind::AllEntered } else { RootKind::AllEnteredAmongOthers };
        let ranks = Clue::find(graph, op).map(|clue| clue.1).unwrap_or_default();
        roots.push(Root::at_op(kind, id, ranks, false));
    }
    let is_excused = |waiter: &Waiter| held[waiter.rank] && ends_with_others(waiter);
    rest.retain(|(_, op)| {
        op.finished.is_empty() || op.inside.is_empty() || !op.inside.iter().all(is_excused)
    });
    roots.extend(unseen(graph, &rest));
    roots
}

/// Whether one of a rank's several waits may be what keeps it in the others. Under MPI's rules that
/// is any op that no peer has finished, since a posted one need not move.
fn is_held(graph: &Graph, rank: usize) -> bool {
    let is_stated = |waiter: &Waiter| waiter.op().is_some_and(|op| op.wait != Wait::Unstated);
    let unfinished = graph.ranks.states[rank].waits.iter().any(is_stated)
        && graph.waits_of(rank).any(|op| op.finished.is_empty());
    graph.waits[rank].len() > 1 && (unfinished || graph.waits_for_a_rank(rank))
}

/// Whether an op may show as open only because another that its rank waits for is. The transfers
/// of a batch end together, and so do the ops of one `MPI_Waitall`.
fn ends_with_others(waiter: &Waiter) -> bool {
    waiter.op().is_some_and(|op| op.call.kind.is_p2p() || op.wait != Wait::Unstated)
}

/// The ranks that are left in an op that others finished, by how well their records show it.
fn stalls<'a>(graph: &Graph, id: usize, held: &[bool]) -> Vec<Root<'a>> {
    let (evidence, op) = (**graph, &graph.ops[id]);
    let died = op.waiters().any(|rank| graph.roles[rank] == Role::Dead);
    // A rank that only posted its part may have sent it to some peers, and still owe it to others.
    if op.finished.is_empty() || !op.blockers.is_empty() || !op.posted.is_empty() || died {
        return Vec::new();
    }
    let begun =
        |&rank: &usize| evidence.timeline.clocks.moment(rank, op.op_of(evidence, rank)?.begin);
    let all_came = op.finished.iter().filter_map(begun).max();
    let inside = op.inside.iter().filter(|waiter| !(held[waiter.rank] && ends_with_others(waiter)));
    // Counters do not say in which of several lost ops a rank waits, and a broadcast can end on
    // its root while a peer still has it queued.
    let needs_all = op.is_call(synchronises);
    let inside = inside.filter(|waiter| {
        let state = &graph.ranks.states[waiter.rank];
        needs_all || waiter.entry.is_some() || (state.waits.len() == 1 && !state.may_wait_unseen)
    });
    let inside: Vec<_> =
        inside.map(|waiter| (stall(graph, waiter.rank, waiter.op(), all_came), waiter)).collect();

    let roots =
        [Stalled, StalledUntimed, StalledIfCurrent, FailedAlone].into_iter().filter_map(|kind| {
            let stuck = || inside.iter().filter(|stall| stall.0 == Some(kind)).map(|stall| stall.1);
            let all = evidence.matching.globals(stuck().map(|waiter| waiter.rank));
            // A dump without a time shows a stall only if the peers went on and came to wait for its rank.
            let awaited = stuck().any(|waiter| !graph.awaited_by[waiter.rank].is_empty());
            let undated = matches!(kind, StalledUntimed | StalledIfCurrent);
            let shown = !undated || (awaited && !graph.ranks.moving);
            // When most are stuck, a rank that died part-way and left no record explains it better.
            if all.is_empty() || !shown || (all.len() > op.finished.len() && op.absent_records > 0)
            {
                return None;
            }
            let undated = undated.then_some(Assumption::DumpIsCurrent);
            let root =
                |kind, ranks, decided| Root::at_op(kind, id, ranks, decided).assuming(undated);
            if op.unaccounted() > 0 {
                let lost =
                    [graph.matching.globals(&op.unknown), op.ranks_without_record(evidence).0];
                return Some(root(
                    RootKind::StalledOrLost,
                    sorted([all, lost.concat()].concat()),
                    false,
                ));
            }
            // A rank that waits on another stuck one is its victim.
            let is_victim = |waiter: &&Waiter| {
                let peer = waiter.op().and_then(|own| op.named_peer(evidence, own));
                peer.is_some_and(|peer| all.has(peer))
            };
            let named =
                graph.matching.globals(stuck().filter(|one| !is_victim(one)).map(|one| one.rank));
            let named = if named.is_empty() { all } else { named };
            // A broadcast passes through ranks, so one that stalls holds up all behind it.
            let independent = op.sample.is_none_or(|(_, op)| synchronises(&op.call));
            let decided = named.len() == 1 || (independent && named.len() <= op.finished.len());
            Some(root(kind, named, decided))
        });
    roots.collect()
}

/// `None` if the record ends about when the op did. `all_came` is when the last of the ranks that
/// finished the op began it.
fn stall(
    graph: &Graph,
    rank: usize,
    op: Option<&OpRecord>,
    all_came: Option<i64>,
) -> Option<RootKind> {
    let timeline = graph.timeline;
    let Some(op) = op else { return Some(StalledUntimed) };
    let (waited, patience) = (timeline.waited(rank, op), timeline.patience(rank, op));
    let since_all_came = timeline.as_of(rank).zip(all_came).map(|(as_of, came)| as_of - came);
    let long = |time: Option<i64>| time.is_none_or(|time| time >= patience);
    let exited = graph.matching.rank(rank).liveness == Liveness::Exited;
    match () {
        () if op.state.is_unreported() => None,
        () if timed_out(op) && long(waited) => Some(Stalled),
        () if op.state.has_failed() => Some(FailedAlone),
        () if graph.bounds.currency[rank] != Currency::Current => {
            waited.is_none().then_some(StalledIfCurrent)
        }
        () if exited && !timeline.began_with_an_error() => Some(Stalled),
        () if waited.is_none() => Some(StalledUntimed),
        () => (long(waited) && long(since_all_came)).then_some(Stalled),
    }
}

/// Whether every rank is known to have entered an op, and none to have finished it.
fn is_full(graph: &Graph, op: &OpenOp) -> bool {
    let matching = graph.matching;
    let Some((sequence, _)) = op.place() else { return false };
    let (ranks, size) = (matching.participants_of(sequence).len(), matching.job.comm(op.comm).size);
    let whole = matching.sequences[sequence].is_transfer()
        || size.map_or(ranks == matching.job.ranks().len(), |size| size as usize <= ranks);
    op.overdue
        && !op.is_deduced()
        && op.blockers.iter().all(|&rank| graph.roles[rank] == Role::Late)
        && op.waiters().all(|rank| !graph.ranks.states[rank].may_wait_unseen)
        && op.unaccounted() == 0
        && op.finished.is_empty()
        && whole
        && (ranks > 1 || size == Some(1))
}

/// The waits end in these ops, at ranks of which too little is known.
fn unseen<'a>(graph: &Graph, ends: &[(usize, &OpenOp)]) -> Option<Root<'a>> {
    let (evidence, matching) = (**graph, graph.matching);
    let live = matching.job.ranks().iter().any(|rank| rank.liveness == Liveness::Alive);
    let (mut unseen, mut absent, mut first) = (Vec::new(), Vec::new(), None);
    for &(id, op) in ends {
        let passed = !op.finished.is_empty() && op.blockers.is_empty();
        let obscure = op.blockers.iter().any(|&rank| graph.roles[rank] == Role::Unseen);
        if live
            && evidence.timeline.trouble.is_none()
            && (passed || (!obscure && op.unaccounted() == 0))
        {
            continue;
        }
        let awaited = op.blockers.iter().chain(&op.unknown);
        match passed {
            true => unseen.extend(op.waiters()),
            false => unseen.extend(awaited.filter(|&&rank| graph.roles[rank] != Role::Waiting)),
        }
        if op.absent_records > 0
            && absent.len() < matching.ranks_without_record.len()
            && (first.is_none() || !passed)
        {
            absent = sorted(absent.into_iter().chain(op.ranks_without_record(evidence).0));
        }
        if let (None, None, Some((sequence, _)), false) =
            (first, matching.job.comm(op.comm).size, op.place(), passed)
        {
            // Any rank that is in no op may be a member that the input never shows.
            let outside = |&rank: &usize| {
                graph.waits[rank].is_empty() && matching.participant(sequence, rank).is_none()
            };
            unseen.extend((0..graph.waits.len()).filter(outside));
        }
        first = first.or(Some(id));
    }
    let ranks =
        sorted(matching.globals(unseen).into_iter().chain(absent).filter(|_| !graph.ranks.moving));
    Some(Root::at_op(RootKind::Unseen, first?, ranks, false))
}
