//! Ranks that wait for each other.
//!
//! Ranks that keep to one program order cannot form a cycle, so one of its links is made only of
//! ranks that broke the order. The smallest link is taken to be that one.

use std::collections::BTreeMap;

use super::graph::{Graph, Role};
use super::mismatch::{NO_MAJORITY, break_ties};
use super::scene::Scene;
use super::tell;
use super::verdict::{Finding, Verdict};
use super::words;

const LINKS_SHOWN: usize = 6;
/// How many ops of one rank's batch are followed. Any one of them leads into a cycle.
const BATCH_FOLLOWED: usize = 4;

/// The ranks that one meeting waits for and that are in the next.
struct Link {
    awaited_by: usize,
    inside: usize,
    ranks: Vec<usize>,
}

/// The cycles among the stuck meetings that are not `explained` yet. Marks what they explain.
pub(super) fn find(scene: &Scene, graph: &Graph, explained: &mut [bool]) -> Vec<Finding> {
    let circling = circling(graph, explained);
    let open = |waits: &Vec<usize>| {
        waits.iter().copied().filter(|&id| circling[id]).take(BATCH_FOLLOWED).collect()
    };
    let waits: Vec<Vec<usize>> = graph.waits.iter().map(open).collect();
    let mut links: BTreeMap<(usize, usize), Vec<usize>> = BTreeMap::new();
    for (id, meeting) in graph.stuck().filter(|&(id, _)| circling[id]) {
        for &rank in &meeting.blockers {
            for &inside in &waits[rank] {
                links.entry((id, inside)).or_default().push(rank);
            }
        }
    }

    // Two ops that wait for each other say most: all the ranks involved belong to both.
    let pairs = links.keys().filter(|&&(a, b)| a < b && links.contains_key(&(b, a)));
    let mut cycles: Vec<Vec<usize>> = pairs.map(|&(a, b)| vec![a, b]).collect();
    graph.mark_upstream(explained, cycles.iter().flatten().copied());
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
            graph.mark_upstream(explained, [path[first]]);
        }
    }

    let describe = |cycle: &Vec<usize>| {
        let steps = cycle.iter().zip(cycle.iter().cycle().skip(1));
        let link = |(&a, &b)| Link { awaited_by: a, inside: b, ranks: links[&(a, b)].clone() };
        describe(scene, graph, steps.map(link).collect())
    };
    let mut findings: Vec<Finding> = cycles.iter().map(describe).collect();
    break_ties(scene.index, findings.iter_mut());
    findings.sort_by_key(|finding| finding.culprits.is_empty());
    findings
}

/// The unexplained meetings from which the waits lead into a cycle.
fn circling(graph: &Graph, explained: &[bool]) -> Vec<bool> {
    let mut circling = vec![false; graph.meetings.len()];
    graph.stuck.iter().for_each(|&id| circling[id] = !explained[id]);
    // Peel off whatever waits for nothing that is left.
    let open = |waits: &Vec<usize>| waits.iter().filter(|&&id| circling[id]).count();
    let mut waits_left: Vec<usize> = graph.waits.iter().map(open).collect();
    let mut waiters = vec![Vec::new(); circling.len()];
    for (rank, waits) in graph.waits.iter().enumerate() {
        waits.iter().for_each(|&id| waiters[id].push(rank));
    }
    let holds_up = |&&rank: &&usize| graph.roles[rank] == Role::Waiting && waits_left[rank] > 0;
    let mut blockers_left: Vec<usize> = graph
        .meetings
        .iter()
        .map(|meeting| meeting.blockers.iter().filter(holds_up).count())
        .collect();
    let mut loose: Vec<usize> =
        (0..circling.len()).filter(|&id| circling[id] && blockers_left[id] == 0).collect();
    while let Some(id) = loose.pop() {
        circling[id] = false;
        for &rank in &waiters[id] {
            waits_left[rank] -= 1;
            if waits_left[rank] == 0 && graph.roles[rank] == Role::Waiting {
                for &upstream in &graph.awaited_by[rank] {
                    blockers_left[upstream] -= 1;
                    loose.extend(
                        (blockers_left[upstream] == 0 && circling[upstream]).then_some(upstream),
                    );
                }
            }
        }
    }
    circling
}

fn describe(scene: &Scene, graph: &Graph, mut links: Vec<Link>) -> Finding {
    let index = scene.index;
    let smallest = (0..links.len()).min_by_key(|&at| (links[at].ranks.len(), links[at].ranks[0]));
    links.rotate_left(smallest.unwrap_or(0));
    let odd = &links[0];
    let tied = links.iter().filter(|link| link.ranks.len() == odd.ranks.len());
    let named = index.globals(tied.clone().flat_map(|link| link.ranks.iter().copied()));
    let op = |id: usize, rank: usize| tell::op_of(scene, &graph.meetings[id], rank);

    let finding = if tied.count() == 1 {
        let (ranks, is) = (words::ranks(&named), words::is(named.len()));
        let wanted = tell::op(scene, &graph.meetings[odd.awaited_by]);
        let summary =
            format!("{ranks} {is} in {} while {wanted} waits", op(odd.inside, odd.ranks[0]));
        Finding::new(Verdict::Deadlock, summary).blaming(named)
    } else {
        let summary = format!("{} wait for each other", words::ranks(&named));
        Finding::new(Verdict::Deadlock, summary).suspecting(named)
    };

    let mut details = Vec::new();
    for (link, next) in links.iter().zip(links.iter().cycle().skip(1)).take(LINKS_SHOWN) {
        let meeting = &graph.meetings[link.inside];
        let own =
            index.seat_in(meeting.lane, link.ranks[0]).and_then(|seat| seat.at(meeting.position));
        details.push(format!(
            "{} {} in {}{}, which needs {}",
            words::who(index, &link.ranks),
            words::agree(link.ranks.len(), "waits", "wait"),
            op(link.inside, link.ranks[0]),
            own.map(words::site).unwrap_or_default(),
            words::ranks(&index.globals(next.ranks.iter().copied())),
        ));
        details.extend(own.into_iter().flat_map(words::callers));
    }
    if links.len() > LINKS_SHOWN {
        details.push(format!("and so on, around {} ops", links.len()));
    }
    details.extend(finding.culprits.is_empty().then(|| NO_MAJORITY.to_owned()));
    tell::about(scene, &graph.meetings[odd.inside], finding.with(details))
}
