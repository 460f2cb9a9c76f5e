//! Works out the global ranks. A process may be one rank or many.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{CommFacts, Process};

/// The communicators of one rank.
#[derive(Debug, Default)]
pub(super) struct RankSource<'a> {
    pub rank: Option<u32>,
    /// The profilers of its process, as indexes into the run.
    pub processes: Vec<usize>,
    /// Each with its profiler.
    pub comms: Vec<(usize, &'a CommFacts)>,
    /// Its process is no other rank too.
    alone: bool,
}

/// A rank is what the library said; else what the launcher said; else the place in the largest
/// communicator. Sources that none of these identifies have no rank.
pub(super) fn rank_sources(run: &[Process]) -> Vec<RankSource<'_>> {
    let mut by_process = BTreeMap::<_, Vec<usize>>::new();
    for (index, process) in run.iter().enumerate() {
        by_process.entry(process.identity()).or_default().push(index);
    }
    let mut sources: Vec<RankSource> =
        by_process.into_values().flat_map(|own| divide(run, own)).collect();

    // A launcher's rank that several processes inherited, or that several threads share, is none.
    let launcher_rank = |source: &RankSource| run[source.processes[0]].launcher_rank;
    let mut claimed = FxHashSet::default();
    let mut active = sources.iter().filter(|source| !source.comms.is_empty());
    let trusted = active.all(|source| {
        launcher_rank(source).is_none_or(|rank| source.alone && claimed.insert(rank))
    });

    let mut sharers = FxHashMap::<_, usize>::default();
    for (_, comm) in sources.iter().flat_map(|source| &source.comms) {
        *sharers.entry((&comm.library, comm.id)).or_default() += 1;
    }
    let prominence =
        |comm: &CommFacts| (comm.size, sharers[&(&comm.library, comm.id)], Reverse(comm.serial));
    let largest = |source: &RankSource| {
        source.comms.iter().map(|(_, comm)| (prominence(comm), comm.rank)).max()
    };
    let mut order: Vec<usize> = (0..sources.len()).collect();
    order.sort_by_cached_key(|&index| Reverse(largest(&sources[index])));
    let world = order.first().and_then(|&index| largest(&sources[index])).map(|found| found.0.0);

    let mut taken: FxHashSet<u32> = sources.iter().filter_map(|source| source.rank).collect();
    for index in order {
        let source = &sources[index];
        let in_world =
            largest(source).filter(|found| Some(found.0.0) == world).map(|found| found.1);
        let guess = launcher_rank(source).filter(|_| trusted).or(in_world);
        sources[index].rank = source.rank.or_else(|| guess.filter(|&rank| taken.insert(rank)));
    }
    sources.retain(|source| source.rank.is_some() || !source.comms.is_empty());
    sources
}

/// Shares the communicators of one process among its ranks.
fn divide(run: &[Process], processes: Vec<usize>) -> Vec<RankSource<'_>> {
    let of = |&index: &usize| run[index].comms.iter().map(move |comm| (index, comm));
    let comms: Vec<(usize, &CommFacts)> = processes.iter().flat_map(of).collect();
    let (mut places, mut rank) = (FxHashMap::default(), None);
    let alone = comms.iter().all(|(_, comm)| {
        *places.entry((&comm.library, comm.id)).or_insert(comm.rank) == comm.rank
            && comm.global_rank.is_none_or(|given| *rank.get_or_insert(given) == given)
    });
    if alone {
        return vec![RankSource { rank, processes, comms, alone }];
    }
    let mut sources: Vec<RankSource> = Vec::new();
    for (process, comm) in comms {
        let scored = sources.iter().enumerate();
        let best = scored
            .filter_map(|(at, source)| Some((kinship(source, process, comm)?, Reverse(at))))
            .max();
        let at = best.map_or(sources.len(), |(_, at)| at.0);
        if at == sources.len() {
            sources.push(RankSource::default());
        }
        let source = &mut sources[at];
        source.rank = source.rank.or(comm.global_rank);
        source.comms.push((process, comm));
        if !source.processes.contains(&process) {
            source.processes.push(process);
        }
    }
    sources
}

/// The evidence that a communicator is this rank's, strongest first; `None` if there is none.
fn kinship(source: &RankSource, process: usize, comm: &CommFacts) -> Option<[bool; 5]> {
    if let (Some(ours), Some(theirs)) = (source.rank, comm.global_rank) {
        return (ours == theirs).then_some([true; 5]);
    }
    let any = |test: &dyn Fn(usize, &CommFacts) -> bool| {
        source.comms.iter().any(|&(at, own)| test(at, own))
    };
    if any(&|_, own| own.id == comm.id && own.library == comm.library && own.rank != comm.rank) {
        return None;
    }
    let evidence = [
        false,
        any(&|at, own| at == process && own.serial == comm.parent),
        any(&|_, own| own.device.is_some() && own.device == comm.device),
        any(&|_, own| own.thread == comm.thread),
        any(&|_, own| own.size == comm.size && own.rank == comm.rank),
    ];
    evidence.contains(&true).then_some(evidence)
}
