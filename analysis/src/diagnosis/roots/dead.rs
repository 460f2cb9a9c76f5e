//! Roots at ranks that died, or that left no record.

use collscope_model::job::{History, Liveness, OpState, Rank};
use collscope_model::{OpKind, WorkResult};
use rustc_hash::{FxHashMap, FxHashSet};

use super::root::{Root, RootKind};
use crate::diagnosis::graph::{Graph, Role};
use crate::diagnosis::timeline::{SNAPSHOT_HORIZON, timed_out};
use crate::matching::Matching;
use crate::{Sorted, sorted};

pub fn find<'a>(graph: &Graph<'_, 'a>) -> Vec<Root<'a>> {
    let mut roots = at_ranks(graph, RootKind::Died, &graph.with_role(Role::Dead), true);
    if graph.is_recorded() {
        roots.extend(sudden_deaths(graph));
        roots.extend(lost_peers(graph));
        roots.extend(dropped(graph));
        roots.extend(without_record(graph));
    }
    roots
}

fn at_ranks<'a>(graph: &Graph, kind: RootKind, ranks: &[usize], decided: bool) -> Vec<Root<'a>> {
    let root = |(id, ranks)| Root::at_op(kind, id, graph.matching.globals(ranks), decided);
    graph.by_op(ranks).into_iter().map(root).collect()
}

/// Ranks whose end was noticed too quickly for their heartbeat to show that it came first.
fn sudden_deaths<'a>(graph: &Graph) -> Vec<Root<'a>> {
    let (matching, timeline) = (graph.matching, graph.timeline);
    let (error, named) = (timeline.began_with_an_error(), graph.named_by_failures());
    let is_named = |rank: &usize| named.has(matching.rank(*rank).rank);
    let unaccounted = sorted(graph.ends().flat_map(|(_, op)| op.unknown.iter().copied()));
    let died = |&rank: &usize| {
        let stale = matching.rank(rank).may_be_stale;
        let before_end = timeline.as_of(rank).zip(timeline.end).map(|(as_of, end)| end - as_of);
        let waited =
            graph.ranks.states[rank].waits.first().and_then(|w| timeline.waited(rank, w.op()?));
        let in_time = match before_end {
            _ if error => before_end.is_none_or(|ns| ns >= -timeline.clocks.error),
            Some(ns) if stale => ns > SNAPSHOT_HORIZON,
            // All ranks of a hung job are killed at about its end, not half-way through.
            Some(ns) => graph.ranks.was_outlived(rank) && waited <= Some(ns),
            None => false,
        };
        // A rank that publishes snapshots dies some way past its last one.
        let involved = match graph.bounds.is_open_ended(rank) {
            true if error => stale && is_named(&rank),
            true => stale && unaccounted.has(rank),
            false => graph.roles[rank] != Role::Bystander,
        };
        involved && timeline.fell_silent(rank) && in_time
    };
    let (dead, others): (Vec<usize>, Vec<usize>) =
        (0..graph.roles.len()).filter(died).partition(is_named);
    let has_gone = |&global: &u32| {
        matching.index_of(global).is_none_or(|rank| {
            let record = matching.rank(rank);
            record.damage.is_some()
                || (record.liveness == Liveness::Exited && timeline.ranks[rank].failure.is_none())
        })
    };
    if dead.is_empty() && named.iter().any(has_gone) {
        return Vec::new();
    }
    if dead.is_empty() {
        return at_ranks(graph, RootKind::DiedSuddenly, &others, others.len() == 1);
    }
    let mut roots = at_ranks(graph, RootKind::DiedNamed, &dead, true);
    if let Some(first) = roots.first_mut() {
        first.bystanders = matching.globals(others);
    }
    roots
}

/// Peers that the library blamed for an error, and that left no record.
fn lost_peers<'a>(graph: &Graph) -> Vec<Root<'a>> {
    let mut blamed = FxHashSet::default();
    let roots = graph.stuck().filter_map(|(id, open)| {
        let errors = open.ops().filter(|(_, op)| op.state.has_failed() && !timed_out(op));
        let peers = errors.filter_map(|(_, op)| open.named_peer(**graph, op));
        let lost = sorted(
            peers.filter(|&peer| graph.matching.index_of(peer).is_none() && blamed.insert(peer)),
        );
        (!lost.is_empty()).then(|| Root::at_op(RootKind::LostPeer, id, lost, true))
    });
    roots.collect()
}

/// Ranks that walked away from an op that the others still wait in.
fn dropped<'a>(graph: &Graph) -> Vec<Root<'a>> {
    let matching = graph.matching;
    let roots = graph.stuck().filter(|(_, open)| !open.is_deduced()).filter_map(|(id, open)| {
        let own = |&rank: &usize| Some((rank, open.op_of(**graph, rank)?));
        let left = open.left.iter().filter_map(own);
        let left: Vec<_> =
            left.filter(|(_, op)| op.state == OpState::Ended(WorkResult::Unknown)).collect();
        let ended = left.iter().all(|&(rank, op)| {
            let record = matching.rank(rank);
            record.ops.last().is_some_and(|last| std::ptr::eq(op, last))
                && matches!(record.liveness, Liveness::Exited | Liveness::Silent)
        });
        let kind = if ended { RootKind::EndedInOp } else { RootKind::Dropped };
        let alone = ended || (open.blockers.is_empty() && open.finished.is_empty());
        let ranks = matching.globals(left.iter().map(|left| left.0));
        (alone && (1..=open.inside.len()).contains(&ranks.len()))
            .then(|| Root::at_op(kind, id, ranks, true))
    });
    roots.collect()
}

/// Missing files, when their ranks are the only ones unaccounted for.
fn without_record<'a>(graph: &Graph) -> Vec<Root<'a>> {
    let (evidence, job) = (**graph, graph.matching.job);
    let mut members = job.ranks().iter().flat_map(|rank| &rank.members);
    let from_a_log = members.all(|member| member.history == History::Mentioned);
    let mostly_lost = evidence.matching.ranks_without_record.len() > job.ranks().len();
    let unseen =
        graph.roles.contains(&Role::Unseen) || graph.ends().any(|(_, op)| !op.unknown.is_empty());
    if from_a_log || mostly_lost || unseen || graph.ranks.moving || graph.has_nameless_loss() {
        return Vec::new();
    }
    let held_up = graph.ends().filter(|(_, op)| {
        let only_by_them =
            op.blockers.is_empty() || op.any_of || evidence.timeline.began_with_an_error();
        // Counters do not say in which of several lost ops a rank waits.
        let entered =
            op.inside.iter().all(|it| it.entry.is_some() || graph.waits[it.rank].len() == 1);
        op.overdue && entered && !op.is_deduced() && op.absent_records > 0 && only_by_them
    });
    let mut lacking: Vec<_> =
        held_up.map(|(id, op)| (op.ranks_without_record(evidence), id)).collect();
    // Blame as few as will do: a file may just be lost.
    lacking.sort_by_key(|((ranks, certain), _)| (!certain, ranks.len()));
    let mut senders_to = FxHashMap::<u32, Vec<u32>>::default();
    for rank in job.ranks().iter().filter(|_| !lacking.is_empty()) {
        for lost in may_have_aborted(graph.matching, rank) {
            senders_to.entry(lost).or_default().push(rank.rank);
        }
    }
    let (mut blamed, mut roots) = (FxHashSet::default(), Vec::new());
    for ((mut ranks, certain), id) in lacking {
        if ranks.iter().any(|rank| blamed.contains(rank)) {
            continue;
        }
        blamed.extend(ranks.iter().copied());
        let senders =
            sorted(ranks.iter().filter_map(|lost| senders_to.get(lost)).flatten().copied());
        let decided = (certain || ranks.len() == 1) && senders.is_empty();
        ranks.extend(senders);
        roots.push(Root::at_op(RootKind::NoRecord, id, sorted(ranks), decided));
    }
    roots
}

/// The ranks without a record that the library may have aborted because this rank sent them too much.
/// That takes a message whose size no third rank confirms, and no sign of life since.
fn may_have_aborted(matching: &Matching, rank: &Rank) -> Vec<u32> {
    let (mut heard, mut met, mut aborted) = (Vec::new(), FxHashSet::default(), Vec::new());
    for op in rank.ops.iter().rev() {
        let (member, kind) = (rank.member_of(op), op.call.kind);
        let comm = matching.job.comm(member.comm);
        let place = match kind.is_p2p() {
            true => op.call.peer,
            false => member.comm_rank.filter(|_| comm.size == Some(2)).map(|own| own ^ 1),
        };
        let peer = place.and_then(|place| matching.global_rank(member.comm, place));
        let lost = peer.filter(|&peer| matching.index_of(peer).is_none());
        let has_finished = op.state.is_complete();
        if has_finished && kind == OpKind::Recv {
            heard.extend(lost.filter(|lost| !heard.contains(lost)));
        } else if has_finished && !kind.is_p2p() && !kind.has_root() {
            met.insert(member.comm);
        } else if comm.aborts_on_mismatch && kind != OpKind::Recv && op.call.count > Some(0) {
            let was_met =
                |lost| met.iter().any(|&id| matching.job.comm(id).ranks.contains(&Some(lost)));
            let lived_on = |&lost: &u32| has_finished && (heard.contains(&lost) || was_met(lost));
            aborted.extend(lost.filter(|lost| !lived_on(lost)));
        }
    }
    sorted(aborted)
}
