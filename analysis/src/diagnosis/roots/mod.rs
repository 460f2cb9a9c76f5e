//! Where the waits end: at a rank in no op, at an op that waits for nobody, in a cycle, or at calls
//! that differ. Every root that the graph has is listed. The verdict table chooses among them.

mod absent;
mod calls;
mod clue;
mod crossed;
mod cycles;
mod dead;
mod exchange;
mod frozen;
mod ops;
mod root;
mod shift;

pub use clue::Clue;
pub use crossed::{crossed_order, may_be_crossed};
pub use root::{Difference, Disagreement, Freeze, Link, Root, RootKind, Subject};
pub use shift::Shift;

use super::graph::{Graph, Role};

/// All the roots of a graph.
pub fn find<'a>(graph: &Graph<'_, 'a>) -> Vec<Root<'a>> {
    let mut roots = calls::find(**graph);
    roots.extend(dead::find(graph));
    roots.extend(absent::find(graph));
    if graph.is_recorded() {
        roots.extend(frozen::find(graph));
        roots.extend(ops::find(graph));
    }
    roots.extend(cycles::find(graph, explained(graph, &roots)));
    roots
}

/// The ops that wait for a proven root. A cycle among them may only follow from it.
fn explained(graph: &Graph, roots: &[Root]) -> Vec<bool> {
    let gone = (0..graph.roles.len())
        .filter(|&rank| matches!(graph.roles[rank], Role::Dead | Role::Missing));
    let around = gone.flat_map(|rank| {
        let died_in = graph.waits[rank].iter().filter(move |_| graph.roles[rank] == Role::Dead);
        graph.awaited_by[rank].iter().filter(|&&id| !graph.ops[id].is_optional()).chain(died_in)
    });
    let stalls = roots.iter().filter_map(|root| match (root.kind, &root.subject) {
        (RootKind::Stalled | RootKind::StalledOrLost, Subject::Op(id)) => Some(id),
        _ => None,
    });
    let mut explained = vec![false; graph.ops.len()];
    graph.mark_upstream(&mut explained, around.chain(stalls).copied());
    explained
}
