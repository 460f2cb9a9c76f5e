//! Roots at ranks that are awaited and in no op.

use collscope_model::job::{History, Liveness, Rank, Wait};

use super::root::{Root, RootKind};
use super::shift::{EXAMINED, Shift};
use crate::Sorted;
use crate::diagnosis::bounds::Currency;
use crate::diagnosis::graph::{Graph, OpenOp, Role, is_finalize};
use crate::diagnosis::timeline::timed_out;
use crate::finding::Assumption;
use crate::matching::Participant;

pub fn find<'a>(graph: &Graph<'_, 'a>) -> Vec<Root<'a>> {
    let is_needed = |rank: &usize| !graph.ops[graph.awaited_by[*rank][0]].is_optional();
    let (needed, optional): (Vec<usize>, Vec<usize>) =
        graph.with_role(Role::Missing).into_iter().partition(is_needed);
    let is_current = |&rank: &usize| graph.bounds.currency[rank] == Currency::Current;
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
    let (matching, op) = (graph.matching, &graph.ops[id]);
    let assumptions = ranks.iter().flat_map(|&rank| {
        let Rank { ops, members, .. } = matching.rank(rank);
        let from_a_log = ops.last().is_some_and(|op| op.state.is_unreported())
            || members.iter().all(|member| member.history == History::Mentioned);
        let current =
            if from_a_log { Assumption::LogIsComplete } else { Assumption::DumpIsCurrent };
        let uncounted = op.part(**graph, rank).is_some_and(Participant::lists_only_unfinished);
        [
            graph.ranks.is_undated(rank, op).then_some(current),
            uncounted.then_some(Assumption::DumpListsOnlyUnfinished),
        ]
    });
    let lined_up = (op.exact == Some(false)).then_some(Assumption::TransfersLineUp);
    Root::at_op(kind, id, matching.globals(ranks), true)
        .assuming(assumptions.flatten().chain(lined_up))
}

/// Whether ranks made a call too few, or the others one too many. Ranks that are merely behind are
/// named even as a majority.
fn absent_or_extra<'a>(
    graph: &Graph<'_, 'a>,
    id: usize,
    absent: &[usize],
    examine: bool,
) -> Root<'a> {
    let (matching, timeline, op) = (graph.matching, graph.timeline, &graph.ops[id]);
    let comm = matching.job.comm(op.comm);
    let participant = |rank: usize| op.part(**graph, rank);
    let callers: Vec<usize> = match op.place() {
        Some((sequence, position)) => {
            let all = matching.participants_of(sequence).iter();
            all.filter(|p| p.issued > position).map(|p| p.rank).collect()
        }
        None => op.waiters().collect(),
    };
    let shift = |odd: &[usize], usual: &[usize]| {
        let (_, position) = op.place().filter(|_| examine && op.exact == Some(true))?;
        Shift::find(comm, participant(*odd.first()?)?, participant(*usual.first()?)?, position)
    };
    let skipped = shift(absent, &callers);

    let needed_only_here = absent.iter().all(|&rank| {
        let mut needs = graph.awaiting(rank).filter(|op| !op.is_optional());
        needs.nth(1).is_none() && participant(rank).is_none_or(|p| p.counted)
    });
    let gave_up = timeline.gave_up;
    let were_done = absent.iter().all(|&rank| match comm.mpi_rules {
        true => graph.ranks.has_finalized(rank),
        false => {
            graph.ranks.has_left(rank, op) && (gave_up.is_none() || timeline.as_of(rank) < gave_up)
        }
    });
    let alone = callers.len() == 1
        && op.is_call(|call| !call.kind.is_p2p())
        && absent.iter().all(|&rank| matching.rank(rank).liveness == Liveness::Unknown);
    let may_be_extra =
        needed_only_here && !op.is_call(is_finalize) && (skipped.is_some() || alone || were_done);

    let lost = op.unaccounted();
    let outnumbered = callers.len() + lost < absent.len();
    let undecided = match (&callers[..], absent) {
        _ if !graph.is_recorded() => false,
        (&[caller], [_]) if lost == 0 => (alone || were_done) && ends_the_job(graph, caller, op),
        _ => lost > 0 && callers.len() < absent.len() + lost,
    };
    let root = |kind| at_ranks(graph, kind, id, absent);
    if may_be_extra && outnumbered {
        let (ranks, shift) = (matching.globals(&callers), shift(&callers, absent));
        Root { ranks, shift, ..root(RootKind::ExtraCall) }
    } else if may_be_extra && undecided {
        let ranks = matching.globals(callers.iter().chain(absent));
        Root { ranks, decided: false, shift: skipped, ..root(RootKind::AbsentOrExtra) }
    } else {
        Root { shift: skipped.filter(|shift| shift.skipped), ..root(RootKind::Absent) }
    }
}

/// Whether the job would have been complete without a rank's op: it is the rank's last, and
/// nobody waits for more from the rank.
fn ends_the_job(graph: &Graph, rank: usize, op: &OpenOp) -> bool {
    let last = graph.matching.rank(rank).ops[..graph.timeline.ranks[rank].horizon].last();
    let is_last = op.op_of(**graph, rank).zip(last).is_some_and(|(a, b)| std::ptr::eq(a, b));
    is_last && graph.awaiting(rank).all(|op| op.is_call(is_finalize))
}

/// Ranks that let an op time out: they came afterwards, or were busy with other ops.
fn came_late(graph: &Graph) -> Vec<usize> {
    let (matching, timeline) = (graph.matching, graph.timeline);
    let late = (0..graph.roles.len()).filter(|&rank| {
        let mut needed_in = graph.awaiting(rank).filter(|op| !op.is_optional());
        let let_down = needed_in.any(|open| open.ops().any(|(_, op)| timed_out(op)));
        let moving = graph.waits_of(rank).all(|op| !op.overdue);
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
        left.retain(|&rank| named.has(graph.matching.rank(rank).rank));
    }
    left
}

/// Of the ranks that could end a wait for any one of several, those that are free to. A rank that
/// has shut down may have owed nothing, so then the waiting ranks are suspects too.
fn among_others<'a>(graph: &Graph, idle: &[usize]) -> Option<Root<'a>> {
    let matching = graph.matching;
    let &id = graph.awaited_by[*idle.first()?].first()?;
    let optional = || graph.stuck().map(|(_, op)| op).filter(|op| op.is_optional());
    let busy = optional().flat_map(|op| &op.blockers).any(|&rank| graph.roles[rank] == Role::Brief);
    let free: Vec<usize> =
        idle.iter().copied().filter(|&rank| !graph.ranks.has_left(rank, &graph.ops[id])).collect();
    // Workers that all compute while one rank waits for the first result are no hang yet.
    let patient =
        free.len() > 1 && free.iter().all(|&rank| matching.rank(rank).liveness == Liveness::Alive);
    if (busy || patient) && graph.timeline.trouble.is_none() {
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
            op.op_of(**graph, rank)
                .is_none_or(|op| op.wait == Wait::Posted || op.state.is_complete())
                && graph.ranks.states[rank].waits.is_empty()
                && matches!(graph.ranks.absence(rank, op), Role::Missing | Role::Dead)
        };
        let idle: Vec<usize> = op.posted.iter().copied().filter(away).collect();
        (!idle.is_empty()).then(|| at_ranks(graph, RootKind::NoProgress, id, &idle))
    });
    roots.collect()
}
