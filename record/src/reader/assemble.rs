//! Builds the ranks and communicators of a `Job` from the processes of one run.
//!
//! The headers give the ranks and their communicators. `contents` then fills them in.

use std::path::Path;
use std::sync::Mutex;

use rustc_hash::{FxHashMap, FxHashSet};

use super::contents::{Draft, Filling, Limits, Places};
use super::ranks::{RankSource, rank_sources};
use super::{CommFacts, LoadOptions, Process, consensus, parallel};
use crate::layout::FileKind;
use collscope_model::job::{
    CommId, Damage, History, JobBuilder, Liveness, MAX_RANKS, Member, Rank, Source, Time,
};

/// The ranks of one process, which any of its profilers may have recorded.
#[derive(Default)]
struct Outline {
    drafts: Vec<Draft>,
    /// By the profiler's index in the run.
    places: FxHashMap<usize, Places>,
}

pub(super) fn assemble(
    run: &[Process],
    options: &LoadOptions,
    job: &mut JobBuilder,
    progress: &(dyn Fn(&Path) + Sync),
) {
    if let Some(id) = run.iter().find_map(|process| process.run_id.as_deref()) {
        job.set_run_id(id);
    }
    let mut sources = rank_sources(run);
    let limits = fit_budget(&mut sources, run.len(), options, job);
    let comms = run.iter().flat_map(|process| &process.comms);
    let known = comms
        .map(|comm| comm.size)
        .chain(sources.iter().filter_map(|source| Some(source.rank? + 1)));
    let mut spare_ranks = known.max().unwrap_or(0)..;
    let identity = |source: &RankSource<'_>| run[source.processes[0]].identity();
    let mut outlines = Vec::new();
    for sources in sources.chunk_by(|a, b| identity(a) == identity(b)) {
        let mut outline = Outline::default();
        for source in sources {
            let number = source.rank.or_else(|| spare_ranks.next()).unwrap_or(MAX_RANKS);
            outline.add_rank(run, source, number, job);
        }
        outlines.push(outline);
    }
    let with_rank: FxHashSet<&usize> =
        sources.iter().flat_map(|source| &source.processes).collect();
    for (index, process) in run.iter().enumerate() {
        if !with_rank.contains(&index) && (process.damage.is_some() || process.comms_left_out > 0) {
            job.add_unattributed_file();
        }
    }

    let shared = Mutex::new(&mut *job);
    let filled = parallel::map(outlines, options.threads, |Outline { drafts, places }| {
        let has =
            |ranks: &Vec<u32>| drafts.iter().any(|d| ranks.binary_search(&d.rank.rank).is_ok());
        let is_wanted = !options.headers_only && options.ranks.as_ref().is_none_or(has);
        let mut filling = Filling::new(drafts, &shared, options, limits);
        let mut places: Vec<_> = places.into_iter().filter(|_| is_wanted).collect();
        places.sort_by_key(|(index, _)| *index);
        for (index, places) in &places {
            filling.add_process(&run[*index], places);
            progress(&run[*index].path);
        }
        filling.finish()
    });
    let (mut ranks, mut splits) = (Vec::new(), Vec::new());
    for mut part in filled {
        part.splits.iter_mut().for_each(|split| split.rank += ranks.len());
        splits.extend(part.splits);
        ranks.extend(part.ranks);
        part.warnings.into_iter().for_each(|warning| job.warn(warning));
    }
    consensus::mark_refusals(&mut ranks);
    consensus::add_stuck_splits(&mut ranks, &splits);
    ranks.into_iter().for_each(|rank| job.add_rank(rank));
}

/// How much to read of each file. Leaves out quiet communicators if the budget demands it.
fn fit_budget(
    sources: &mut [RankSource<'_>],
    processes: usize,
    options: &LoadOptions,
    job: &mut JobBuilder,
) -> Limits {
    let wanted = options.last_ops.unwrap_or(usize::MAX);
    let all = Limits {
        last_ops: wanted,
        peer_counts: usize::MAX,
        marks: usize::MAX,
        rows: true,
        tight: false,
    };
    let Some(budget) = options.op_budget.or(options.max_ops) else { return all };
    let ops = |sources: &[RankSource<'_>], each: usize| {
        let comms = sources.iter().flat_map(|source| &source.comms);
        comms.fold(0, |sum: usize, (_, comm)| sum.saturating_add(comm.ops_held.min(each)))
    };
    let tight = ops(sources, wanted) > budget;
    if tight && options.op_budget.is_some() {
        let comms = sources.iter().flat_map(|source| &source.comms).map(|&(_, comm)| comm);
        let busy: FxHashSet<u64> =
            comms.filter(|comm| comm.unfinished).map(|comm| comm.id).collect();
        sources
            .iter_mut()
            .for_each(|source| source.comms.retain(|(_, comm)| busy.contains(&comm.id)));
    }
    let mut last_ops = wanted;
    if ops(sources, wanted) > budget {
        last_ops = 1;
        for bit in (0..32).rev().map(|bit| 1 << bit) {
            last_ops += if ops(sources, last_ops + bit) <= budget { bit } else { 0 };
        }
        if options.op_budget.is_none() && !options.headers_only {
            job.warn(format!(
                "the rings hold {} ops, so of each only the last {last_ops} and the unfinished \
                 ones were read",
                ops(sources, wanted)
            ));
        }
    }
    Limits {
        last_ops,
        peer_counts: budget.saturating_mul(8) / processes.max(1),
        marks: budget.saturating_mul(2) / processes.max(1),
        rows: options.op_budget.is_none() && !(tight && options.rows_optional),
        tight: tight || options.op_budget.is_some(),
    }
}

impl Outline {
    fn add_rank(
        &mut self,
        run: &[Process],
        source: &RankSource<'_>,
        number: u32,
        job: &mut JobBuilder,
    ) {
        let own = || source.processes.iter().map(|&index| &run[index]);
        // Of several profilers in one process, the last to be heard from speaks for it.
        let Some(latest) = own().max_by_key(|process| process.as_of_ns) else { return };
        let mut rank = Rank::new(number, Source::Collscope);
        rank.identified = source.rank.is_some();
        rank.path = Some(latest.path.clone());
        (rank.host, rank.pid) = (latest.host.clone(), Some(latest.pid));
        rank.device = source.comms.iter().find_map(|(_, comm)| comm.device);
        rank.liveness = latest.liveness;
        rank.since = own().map(|process| process.start_ns).min().and_then(Time::from_unix_ns);
        rank.as_of = Time::from_unix_ns(latest.as_of_ns);
        let [from, until] = latest.frozen_ns.map(Time::from_unix_ns);
        rank.frozen = from.zip(until).filter(|(from, until)| from < until);
        rank.may_be_stale = own().any(|process| {
            matches!(process.kind, FileKind::Snapshot | FileKind::Dump)
                && process.liveness != Liveness::Exited
        });
        if let Some(size) = latest.launcher_size.filter(|_| latest.launcher_rank == source.rank) {
            job.set_world_size(size);
        }
        let mut earlier = FxHashMap::<_, u32>::default();
        for &(process, facts) in &source.comms {
            // A library may use an id again once its communicator is destroyed.
            let uses = earlier.entry((&facts.library, facts.id)).or_default();
            *uses += 1;
            let id = comm(facts, *uses, job);
            let places = self.places.entry(process).or_default();
            if let Some(&(draft, parent)) = places.get(&facts.parent) {
                let members =
                    self.drafts.get(draft).map_or(&rank.members, |other| &other.rank.members);
                job.comm_mut(id).parent = Some(members[parent].comm).filter(|&parent| parent != id);
            }
            places.insert(facts.serial, (self.drafts.len(), rank.members.len()));
            rank.members.push(Member::new(id, Some(facts.rank), History::Window));
        }
        source.processes.iter().for_each(|&process| _ = self.places.entry(process).or_default());
        let damage = own().filter_map(|process| process.damage).min_by_key(|&d| d == Damage::Cut);
        self.drafts.push(Draft::new(
            rank,
            source.processes.iter().map(|&at| run[at].nonce),
            damage,
        ));
    }
}

fn comm(facts: &CommFacts, uses: u32, job: &mut JobBuilder) -> CommId {
    let again = if uses > 1 { format!("#{uses}") } else { String::new() };
    let id = job.comm(&facts.library, &format!("{:#x}{again}", facts.id));
    let comm = job.comm_mut(id);
    comm.size = comm.size.max(Some(facts.size));
    comm.mpi_rules |= facts.mpi_rules;
    id
}
