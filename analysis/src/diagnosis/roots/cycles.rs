//! Ranks that wait for each other.
//!
//! Ranks that keep to one program order cannot form a cycle, so one of its links is made only of
//! ranks that broke the order. The smallest link is taken to be that one.

use std::collections::BTreeMap;

use collscope_model::OpKind;
use collscope_model::job::OpRecord;

use super::root::{Link, Root, RootKind, Subject, outvotes};
use crate::diagnosis::bounds::Currency;
use crate::diagnosis::graph::{Graph, OpenOp, Role, Waiter};
use crate::finding::Assumption;
use crate::matching::Participant;

/// How many ops of one rank's batch are followed. Any one of them leads into a cycle.
const BATCH_FOLLOWED: usize = 4;

/// The cycles among the stuck ops that are not `explained` yet.
pub fn find<'a>(graph: &Graph, mut explained: Vec<bool>) -> Vec<Root<'a>> {
    if graph.ranks.moving {
        return Vec::new();
    }
    let circling = circling(graph, &explained);
    let followed: Vec<Vec<usize>> =
        (0..graph.waits.len()).map(|rank| followed(graph, rank, &circling)).collect();
    let mut links: BTreeMap<(usize, usize), Vec<usize>> = BTreeMap::new();
    for (id, op) in graph.stuck().filter(|&(id, _)| circling[id]) {
        for &rank in &op.blockers {
            for &inside in &followed[rank] {
                links.entry((id, inside)).or_default().push(rank);
            }
        }
    }

    // Two ops that wait for each other say most: all the ranks involved belong to both.
    let pairs = links.keys().filter(|&&(a, b)| a < b && links.contains_key(&(b, a)));
    let mut cycles: Vec<Vec<usize>> = pairs.map(|&(a, b)| vec![a, b]).collect();
    let needed = |cycle: &&Vec<usize>| cycle.iter().all(|&id| !graph.ops[id].is_optional());
    graph.mark_upstream(&mut explained, cycles.iter().filter(needed).flatten().copied());
    let after = |id: usize| links.range((id, 0)..=(id, usize::MAX)).next().map(|(link, _)| link.1);
    let mut visited = vec![false; circling.len()];
    for start in (0..circling.len()).filter(|&id| circling[id]) {
        let walk = std::iter::successors(Some(start), |&id| after(id));
        let path: Vec<usize> = walk
            .take_while(|&id| !explained[id] && !std::mem::replace(&mut visited[id], true))
            .collect();
        let closes = path.last().and_then(|&last| after(last));
        if let Some(first) = path.iter().position(|&id| Some(id) == closes) {
            cycles.push(path[first..].to_vec());
            graph.mark_upstream(&mut explained, [path[first]]);
        }
    }

    let roots = cycles.iter().map(|cycle| {
        let steps = cycle.iter().zip(cycle.iter().cycle().skip(1));
        let link = |(&a, &b)| Link { awaited_by: a, inside: b, ranks: links[&(a, b)].clone() };
        root(graph, steps.map(link).collect())
    });
    // A wait for any rank closes a cycle with each of them, and all of those are one deadlock.
    let (mut roots, loose): (Vec<Root>, Vec<Root>) =
        roots.partition(|root| root.kind == RootKind::Cycle);
    let ranks = crate::sorted(loose.iter().flat_map(|root| root.ranks.iter().copied()));
    roots.extend(loose.into_iter().next().map(|first| Root { ranks, ..first }));
    roots
}

/// A rank's waits that lead into a cycle. Under MPI's rules a send that is waited for along with
/// other ops may be in a buffer already.
fn followed(graph: &Graph, rank: usize, circling: &[bool]) -> Vec<usize> {
    let waits = graph.waits[rank].iter().zip(&graph.ranks.states[rank].waits);
    let may_be_buffered = |&(&id, waiter): &(&usize, &Waiter)| {
        graph.matching.job.comm(graph.ops[id].comm).mpi_rules
            && waiter.op().is_some_and(|op| op.call.kind == OpKind::Send)
    };
    let (sends, others): (Vec<_>, Vec<_>) =
        waits.filter(|(id, _)| circling[**id]).partition(may_be_buffered);
    let waits = if others.is_empty() { sends } else { others };
    waits.into_iter().map(|(&id, _)| id).take(BATCH_FOLLOWED).collect()
}

/// The unexplained ops from which the waits lead into a cycle. Whatever waits for nothing that is
/// left is peeled off; a wait for any one of several goes as soon as one of them does.
fn circling(graph: &Graph, explained: &[bool]) -> Vec<bool> {
    let mut circling = vec![false; graph.ops.len()];
    graph.stuck.iter().for_each(|&id| circling[id] = !explained[id]);
    let needed = |any_of: bool, all: usize, left: usize| {
        if any_of { usize::from(all > 0 && left == all) } else { left }
    };
    let mut waiters = vec![Vec::new(); circling.len()];
    let mut waits_left = Vec::new();
    for (rank, waits) in graph.waits.iter().enumerate() {
        waits.iter().for_each(|&id| waiters[id].push(rank));
        let any_of = graph.ranks.states[rank].waits.iter().all(Waiter::is_optional);
        let left = needed(any_of, waits.len(), waits.iter().filter(|&&id| circling[id]).count());
        waits_left.push(if graph.roles[rank] == Role::Waiting { left } else { 0 });
    }
    let blockers_left = graph.ops.iter().map(|op| {
        let left = op.blockers.iter().filter(|&&rank| waits_left[rank] > 0).count();
        needed(op.any_of, op.blockers.len() + op.unaccounted(), left)
    });
    let mut blockers_left: Vec<usize> = blockers_left.collect();
    let count_down = |left: &mut usize| std::mem::replace(left, left.saturating_sub(1)) == 1;
    let mut loose: Vec<usize> =
        (0..circling.len()).filter(|&id| circling[id] && blockers_left[id] == 0).collect();
    while let Some(id) = loose.pop() {
        circling[id] = false;
        for &rank in waiters[id].iter().filter(|&&rank| count_down(&mut waits_left[rank])) {
            let is_freed = |&&id: &&usize| count_down(&mut blockers_left[id]) && circling[id];
            loose.extend(graph.awaited_by[rank].iter().filter(is_freed));
        }
    }
    circling
}

fn root<'a>(graph: &Graph, mut links: Vec<Link>) -> Root<'a> {
    let (matching, bounds) = (graph.matching, graph.bounds);
    let smallest = (0..links.len()).min_by_key(|&at| (links[at].ranks.len(), links[at].ranks[0]));
    links.rotate_left(smallest.unwrap_or(0));
    let (odd, ops) = (&links[0], || links.iter().map(|link| &graph.ops[link.inside]));
    // A lost record may belong to the smallest link only if its rank is in both of that link's ops.
    let lost = graph.ops[odd.awaited_by].unaccounted().min(graph.ops[odd.inside].unaccounted());
    let rivals =
        links[1..].iter().filter(|link| !outvotes(link.ranks.len(), odd.ranks.len(), lost));
    let optional = ops().any(|op| op.is_optional());
    let decided = !optional && rivals.clone().next().is_none();
    let named: Vec<&Link> =
        if optional { links.iter().collect() } else { rivals.chain([odd]).collect() };
    let ranks = matching.globals(named.into_iter().flat_map(|link| link.ranks.iter().copied()));

    // A rank that does not list an op may have finished it, if a lost rank left it half done.
    let awaited =
        || links.iter().flat_map(|link| link.ranks.iter().map(|&rank| (link.awaited_by, rank)));
    let awaited = || awaited().map(|(id, rank)| (&graph.ops[id], rank));
    let unlisted = awaited().filter(|(op, rank)| {
        op.part(**graph, *rank).is_some_and(Participant::lists_only_unfinished)
    });
    let unlisted: Vec<&OpenOp> = unlisted.map(|(op, _)| op).collect();
    let doubtful = unlisted.iter().any(|op| op.unaccounted() > 0)
        || awaited().any(|(_, rank)| bounds.currency[rank] != Currency::Current);
    let unlisted = (!unlisted.is_empty()).then_some(Assumption::DumpListsOnlyUnfinished);
    let lined_up = ops().any(|op| op.exact == Some(false));
    // Ends that need not finish together may have been lined up wrongly.
    let unmarked = |(rank, op): (usize, &OpRecord)| {
        matching.rank(rank).member_of(op).batches_unmarked && !op.state.is_unreported()
    };
    let doubtful = doubtful || (lined_up && ops().filter_map(|op| op.sample).any(unmarked));
    let kind = if optional || doubtful { RootKind::LooseCycle } else { RootKind::Cycle };
    Root::new(kind, Subject::Cycle(links), ranks, decided && !doubtful)
        .assuming(lined_up.then_some(Assumption::TransfersLineUp))
        .assuming(unlisted)
}
