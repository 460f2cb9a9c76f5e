//! Roots at ranks that are awaited and in no op.

use collscope_model::job::{History, Liveness, Wait};

use super::root::{Root, RootKind, Subject};
use super::shift::{EXAMINED, Shift};
use crate::diagnosis::bounds::Currency;
use crate::diagnosis::graph::{Graph, OpenOp, Role};
use crate::finding::Assumption;
use crate::sorted;

pub fn find<'a>(graph: &Graph<'_, 'a>) -> Vec<Root<'a>> {
    let is_needed = |rank: &usize| !graph.ops[graph.awaited_by[*rank][0]].is_optional();
    let (needed, optional): (Vec<usize>, Vec<usize>) =
        graph.with_role(Role::Missing).into_iter().partition(is_needed);
    let is_current = |&rank: &usize| graph.evidence.bounds.currency[rank] == Currency::Current;
    let (current, doubtful): (Vec<usize>, Vec<usize>) = needed.into_iter().partition(is_current);

    let mut roots = Vec::new();
    for (nth, (id, absent)) in graph.by_op(&current).into_iter().enumerate() {
        roots.push(absent_or_extra(graph, id, &absent, nth < EXAMINED));
    }
    for (kind, ranks) in [
        (RootKind::AbsentIfCurrent, doubtful),
        (RootKind::CameLate, came_late(graph)),
        (RootKind::LeftEarly, left_early(graph)),
    ] {
        roots.extend(
            graph.by_op(&ranks).into_iter().map(|(id, ranks)| at_ranks(graph, kind, id, &ranks)),
        );
    }
    roots.extend(among_others(graph, &optional));
    roots.extend(without_progress(graph));
    roots
}

/// A root that rests on the records of these ranks showing where they stopped.
fn at_ranks<'a>(graph: &Graph, kind: RootKind, id: usize, ranks: &[usize]) -> Root<'a> {
    let (matching, op) = (graph.evidence.matching, &graph.ops[id]);
    let assumptions = ranks.iter().flat_map(|&rank| {
        let from_a_log = matching.rank(rank).ops.last().is_some_and(|op| op.state.is_unreported())
            || matching
                .rank(rank)
                .members
                .iter()
                .all(|member| member.history == History::Mentioned);
        let current =
            if from_a_log { Assumption::LogIsComplete } else { Assumption::DumpIsCurrent };
        let participant = op.place().and_then(|(sequence, _)| matching.participant(sequence, rank));
        let uncounted = participant.is_some_and(|p| !p.counted && p.history == History::Unfinished);
        [
            graph.ranks.is_undated(rank, op).then_some(current),
            uncounted.then_some(Assumption::DumpListsOnlyUnfinished),
        ]
    });
    let lined_up = op.place().filter(|&(sequence, _)| !matching.sequences[sequence].exact);
    let assumptions = assumptions.flatten().chain(lined_up.map(|_| Assumption::TransfersLineUp));
    Root::new(kind, Subject::Op(id), matching.globals(ranks.iter().copied()), true)
        .assuming(sorted(assumptions))
}

/// Whether ranks made a call too few, or the others one too many. Ranks that are merely behind are
/// named even as a majority.
fn absent_or_extra<'a>(
    graph: &Graph<'_, 'a>,
    id: usize,
    absent: &[usize],
    examine: bool,
) -> Root<'a> {
    let (matching, timeline, op) =
        (graph.evidence.matching, graph.evidence.timeline, &graph.ops[id]);
    let comm = matching.job.comm(op.comm);
    let participant = |rank: usize| matching.participant(op.place()?.0, rank);
    let callers: Vec<usize> = match op.place() {
        Some((sequence, position)) => matching
            .participants_of(sequence)
            .iter()
            .filter(|p| p.issued > position)
            .map(|p| p.rank)
            .collect(),
        None => op.waiters().collect(),
    };
    let shift = |odd: &[usize], usual: &[usize]| {
        let (_, position) =
            op.place().filter(|place| examine && matching.sequences[place.0].exact)?;
        Shift::find(comm, participant(*odd.first()?)?, participant(*usual.first()?)?, position)
    };
    let skipped = shift(absent, &callers);

    let needed_only_here = absent.iter().all(|&rank| {
        let mut needs = graph.awaited_by[rank].iter().filter(|&&id| !graph.ops[id].is_optional());
        needs.nth(1).is_none() && participant(rank).is_none_or(|p| p.counted)
    });
    let gave_up = timeline.gave_up;
    let were_done = absent.iter().all(|&rank| match comm.mpi_rules {
        true => graph.ranks.has_finalized(rank),
        false => {
            graph.ranks.has_left(rank, op) && (gave_up.is_none() || timeline.as_of(rank) < gave_up)
        }
    });
    let is_collective = op.sample.is_some_and(|(_, op)| !op.call.kind.is_p2p());
    let alone = callers.len() == 1
        && is_collective
        && absent.iter().all(|&rank| matching.rank(rank).liveness == Liveness::Unknown);
    let may_be_extra = needed_only_here
        && !graph.ranks.is_finalize(op)
        && (skipped.is_some() || alone || were_done);

    let lost = op.unaccounted();
    let outnumbered = callers.len() + lost < absent.len();
    let undecided = match (&callers[..], absent) {
        _ if !graph.evidence.is_recorded() => false,
        (&[caller], [_]) if lost == 0 => (alone || were_done) && ends_the_job(graph, caller, op),
        _ => lost > 0 && callers.len() < absent.len() + lost,
    };
    if may_be_extra && outnumbered {
        let ranks = matching.globals(callers.iter().copied());
        let root = at_ranks(graph, RootKind::ExtraCall, id, absent);
        Root { ranks, shift: shift(&callers, absent), ..root }
    } else if may_be_extra && undecided {
        let ranks = matching.globals(callers.iter().chain(absent).copied());
        Root {
            ranks,
            decided: false,
            shift: skipped,
            ..at_ranks(graph, RootKind::AbsentOrExtra, id, absent)
        }
    } else {
        Root {
            shift: skipped.filter(|shift| shift.skipped),
            ..at_ranks(graph, RootKind::Absent, id, absent)
        }
    }
}

/// Whether the job would have been complete without a rank's op: it is the rank's last, and
/// nobody waits for more from the rank.
fn ends_the_job(graph: &Graph, rank: usize, op: &OpenOp) -> bool {
    let ops =
        &graph.evidence.matching.rank(rank).ops[..graph.evidence.timeline.ranks[rank].horizon];
    let is_last = op
        .op_of(graph.evidence, rank)
        .zip(ops.last())
        .is_some_and(|(own, last)| std::ptr::eq(own, last));
    is_last && graph.awaited_by[rank].iter().all(|&id| graph.ranks.is_finalize(&graph.ops[id]))
}

/// Ranks that let an op time out: they came afterwards, or were busy with other ops.
fn came_late(graph: &Graph) -> Vec<usize> {
    let (matching, timeline) = (graph.evidence.matching, graph.evidence.timeline);
    let late = (0..graph.roles.len()).filter(|&rank| {
        let let_down = graph.awaited_by[rank]
            .iter()
            .map(|&id| &graph.ops[id])
            .any(|op| op.timed_out && !op.is_optional());
        let moving = graph.waits[rank].iter().all(|&id| !graph.ops[id].overdue);
        let role = matches!(graph.roles[rank], Role::Late | Role::Brief | Role::Waiting);
        let current = !matching.rank(rank).may_be_stale || graph.roles[rank] == Role::Late;
        let_down && moving && role && current && !graph.ranks.was_outlived(rank)
    });
    late.filter(|_| !timeline.began_with_an_error()).collect()
}

/// Ranks whose peers' ops failed when they shut down. Of several, those that the library named.
fn left_early(graph: &Graph) -> Vec<usize> {
    let mut left = graph.with_role(Role::Brief);
    left.retain(|&rank| graph.ranks.has_left(rank, &graph.ops[graph.awaited_by[rank][0]]));
    if left.len() > 1 || !graph.lost_evidence().is_empty() || graph.has_nameless_loss() {
        let named = graph.named_by_failures();
        left.retain(|&rank| named.binary_search(&graph.evidence.matching.rank(rank).rank).is_ok());
    }
    left
}

/// Of the ranks that could end a wait for any one of several, those that are free to. A rank that
/// has shut down may have owed nothing, so then the waiting ranks are suspects too.
fn among_others<'a>(graph: &Graph, idle: &[usize]) -> Option<Root<'a>> {
    let matching = graph.evidence.matching;
    let &id = graph.awaited_by[*idle.first()?].first()?;
    let optional = || graph.stuck().map(|(_, op)| op).filter(|op| op.is_optional());
    let busy = optional().flat_map(|op| &op.blockers).any(|&rank| graph.roles[rank] == Role::Brief);
    let free: Vec<usize> =
        idle.iter().copied().filter(|&rank| !graph.ranks.has_left(rank, &graph.ops[id])).collect();
    // Workers that all compute while one rank waits for the first result are no hang yet.
    let patient =
        free.len() > 1 && free.iter().all(|&rank| matching.rank(rank).liveness == Liveness::Alive);
    if (busy || patient) && graph.evidence.timeline.trouble.is_none() {
        return None;
    }
    let ranks = match free.is_empty() {
        true => idle.iter().copied().chain(optional().flat_map(OpenOp::waiters)).collect(),
        false => free,
    };
    let id = graph.awaited_by[ranks[0]][0];
    let root = at_ranks(graph, RootKind::AbsentAmongOthers, id, &ranks);
    Some(Root { decided: root.ranks.len() == 1 && !busy, ..root })
}

/// Under MPI's rules a posted op may not move while its rank stays outside the library.
fn without_progress<'a>(graph: &Graph) -> Vec<Root<'a>> {
    let ends =
        graph.ends().filter(|(_, op)| op.overdue && op.blockers.is_empty() && !op.is_optional());
    let roots = ends.filter_map(|(id, op)| {
        let away = |&rank: &usize| {
            op.op_of(graph.evidence, rank)
                .is_none_or(|op| op.wait == Wait::Posted || op.state.is_complete())
                && graph.ranks.states[rank].waits.is_empty()
                && matches!(graph.ranks.absence(rank, op), Role::Missing | Role::Dead)
        };
        let idle: Vec<usize> = op.posted.iter().copied().filter(away).collect();
        (!idle.is_empty()).then(|| at_ranks(graph, RootKind::NoProgress, id, &idle))
    });
    roots.collect()
}
