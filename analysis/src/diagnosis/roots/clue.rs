//! Where to start looking when all ranks entered an op and none finished it.

use collscope_model::WorkResult;
use collscope_model::job::{OpRecord, OpState};

use crate::diagnosis::graph::{Graph, OpenOp};
use crate::sorted;

/// What sets some ranks of such an op apart.
#[derive(Clone, Copy)]
pub enum Clue {
    ReportedError,
    NeverStarted,
    /// Others wait on them, and they wait on nobody.
    EndsTheChain,
    MostAwaited,
    /// The op is all that they wait for, while its other ranks also wait for what they do next.
    AwaitedElsewhere,
}

impl Clue {
    /// The best clue, and the global ranks that it points to.
    pub fn find(graph: &Graph, open: &OpenOp) -> Option<(Self, Vec<u32>)> {
        let matching = graph.matching;
        let those = |is: fn(&OpRecord) -> bool| {
            matching.globals(open.ops().filter(|(_, op)| is(op)).map(|(rank, _)| rank))
        };
        let named = |(rank, op)| Some((matching.rank(rank).rank, open.named_peer(**graph, op)?));
        let waits: Vec<(u32, u32)> = open.ops().filter_map(named).collect();
        let awaited = sorted(waits.iter().map(|wait| wait.1));
        let mut chain_ends = awaited.clone();
        chain_ends.retain(|peer| waits.binary_search_by_key(peer, |wait| wait.0).is_err());
        let errors = those(|op| op.state == OpState::Ended(WorkResult::CommError));
        let some_started =
            open.ops().any(|(_, op)| op.state == OpState::Started || op.started.is_some());
        let (held, free): (Vec<usize>, Vec<usize>) =
            open.waiters().partition(|&rank| graph.waits_for_a_rank(rank));
        let free =
            matching.globals(free.into_iter().filter(|&rank| !graph.awaited_by[rank].is_empty()));
        let clues = [
            (errors.len() < open.inside.len(), Self::ReportedError, errors),
            (
                some_started,
                Self::NeverStarted,
                those(|op| op.state == OpState::Pending && op.started.is_none()),
            ),
            (true, Self::EndsTheChain, chain_ends),
            (2 * awaited.len() <= open.inside.len(), Self::MostAwaited, awaited),
            (!held.is_empty(), Self::AwaitedElsewhere, free),
        ];
        clues
            .into_iter()
            .find(|(telling, _, ranks)| *telling && !ranks.is_empty())
            .map(|(_, clue, ranks)| (clue, ranks))
    }
}
