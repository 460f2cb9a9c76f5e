//! [`Job`]: the records of all ranks, whatever files they came from.
//!
//! Whatever a source cannot know is `None` or `Unknown`; nothing here is a guess.

mod event;
mod link;
mod mark;
mod observation;
mod op;
mod rank;
mod row;
mod stack;
mod unwatched;

use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use event::{Event, EventKind};
pub use link::{Link, LinkProgress, Traffic};
pub use mark::Mark;
pub use observation::{Observation, ObservationKind, Outcome, SIGNALS};
pub use op::{
    Call, CodeAddress, Frame, MessageTag, Numbering, OpRecord, OpState, PeerCounts, Time, Wait,
};
pub use rank::{Damage, History, Liveness, Member, Progress, Rank, Source};
pub use row::{Latency, Row, SiteRow};
pub use stack::{Stack, StackFrame, Stacks, ThreadRole};
pub use unwatched::Unwatched;

/// The most ranks that a job or a communicator may have. Readers refuse larger numbers.
pub const MAX_RANKS: u32 = 1 << 20;

/// A communicator's index in its [`Job`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CommId(pub u32);

/// A communicator, as all its ranks know it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Comm {
    /// The library that owns it: `nccl`, `gloo`, `mccl`.
    pub library: Arc<str>,
    /// What its ranks all call it: an id in hex, or a process group's name. Unique in its library.
    pub id: Arc<str>,
    /// A name for people, such as `dp`.
    pub name: Option<Arc<str>>,
    /// How many ranks it has.
    pub size: Option<u32>,
    /// The global rank of each of its ranks; empty when none is known.
    /// [`JobBuilder::finish`] completes it from the ranks' own records.
    pub ranks: Vec<Option<u32>>,
    /// The communicator that it was split from.
    pub parent: Option<CommId>,
    /// The source could not tell which ranks share it, so its ops cannot be matched with certainty.
    pub unidentified: bool,
    /// A gather or scatter has the same size on all its ranks.
    pub even_gathers: bool,
    /// Its library aborts a rank that is sent more than it expects, and that rank leaves no file.
    pub aborts_on_mismatch: bool,
    /// MPI's rules hold. Messages pair in order per tag, a receive may be larger than its message,
    /// a finished send may only have been buffered, `u8` stands for the bytes of any datatype, and
    /// ops do not queue behind each other.
    pub mpi_rules: bool,
}

impl Comm {
    /// Its name, else its id.
    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.id)
    }

    /// The global rank of one of its ranks.
    pub fn global_rank(&self, comm_rank: u32) -> Option<u32> {
        self.ranks.get(comm_rank as usize).copied().flatten()
    }
}

/// The records of all ranks of one run.
#[derive(Clone, Debug, Default)]
pub struct Job {
    run_id: Option<String>,
    world_size: Option<u32>,
    comms: Vec<Comm>,
    ranks: Vec<Rank>,
    observations: Vec<Observation>,
    links: Vec<Link>,
    unattributed_files: usize,
    warnings: Vec<String>,
}

impl Job {
    /// The run's id, if the source has one.
    pub fn run_id(&self) -> Option<&str> {
        self.run_id.as_deref()
    }

    /// How many ranks the job had, with or without a record, if the source states it.
    pub fn world_size(&self) -> Option<u32> {
        self.world_size
    }

    /// All communicators, indexed by [`CommId`].
    pub fn comms(&self) -> &[Comm] {
        &self.comms
    }

    /// One communicator.
    pub fn comm(&self, id: CommId) -> &Comm {
        &self.comms[id.0 as usize]
    }

    /// The ranks that left a record, sorted by global rank, each once.
    pub fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    /// The record of one global rank.
    pub fn rank(&self, rank: u32) -> Option<&Rank> {
        let index = self.ranks.binary_search_by_key(&rank, |r| r.rank).ok()?;
        Some(&self.ranks[index])
    }

    /// What became of its processes, with or without a record. Those of one file are in its order.
    pub fn observations(&self) -> &[Observation] {
        &self.observations
    }

    /// When it began and when it was last heard of, in nanoseconds since the Unix epoch.
    pub fn span(&self) -> Option<(u64, u64)> {
        let ranks = || self.ranks.iter();
        let first =
            ranks().filter_map(|rank| rank.since.or_else(|| rank.ops.first()?.begin)).min()?;
        let last = ranks().map(|rank| rank.as_of.max(rank.ops.last().and_then(|op| op.begin)));
        Some((first.unix_ns(), last.max()??.max(first).unix_ns()))
    }

    /// The ends of its network connections, where the source has them.
    pub fn links(&self) -> &[Link] {
        &self.links
    }

    /// How many ops were read.
    pub fn records(&self) -> usize {
        self.ranks.iter().map(|rank| rank.ops.len()).sum()
    }

    /// How many files are too damaged to tell their rank. A rank without a record may be one's.
    pub fn unattributed_files(&self) -> usize {
        self.unattributed_files
    }

    /// What was wrong with the input, for the user.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Takes the job apart again, to add to it.
    pub fn into_builder(self) -> JobBuilder {
        let key = |(comm, id): (&Comm, u32)| ((comm.library.clone(), comm.id.clone()), CommId(id));
        let ids = self.comms.iter().zip(0..).map(key).collect();
        JobBuilder { job: self, ids }
    }
}

/// Puts a [`Job`] together.
#[derive(Debug, Default)]
pub struct JobBuilder {
    job: Job,
    ids: FxHashMap<(Arc<str>, Arc<str>), CommId>,
}

impl JobBuilder {
    /// Sets the run's id.
    pub fn set_run_id(&mut self, run_id: &str) {
        self.job.run_id = Some(run_id.to_owned());
    }

    /// Notes a number of ranks that the source states. The largest holds.
    pub fn set_world_size(&mut self, size: u32) {
        self.job.world_size = self.job.world_size.max(Some(size.min(MAX_RANKS)));
    }

    /// The communicator with this id, which is added when first named.
    pub fn comm(&mut self, library: &str, id: &str) -> CommId {
        let comms = &mut self.job.comms;
        let entry = self.ids.entry((library.into(), id.into()));
        *entry.or_insert_with_key(|(library, id)| {
            comms.push(Comm { library: library.clone(), id: id.clone(), ..Comm::default() });
            CommId(comms.len() as u32 - 1)
        })
    }

    /// The communicators added so far.
    pub fn comms(&self) -> &[Comm] {
        &self.job.comms
    }

    /// As [`comm`](Self::comm), and adds what another job's record of it knows.
    pub fn join_comm(&mut self, other: &Comm) -> CommId {
        let id = self.comm(&other.library, &other.id);
        let comm = self.comm_mut(id);
        comm.name = comm.name.take().or_else(|| other.name.clone());
        comm.size = comm.size.or(other.size);
        comm.mpi_rules |= other.mpi_rules;
        if comm.ranks.is_empty() && comm.size == other.size {
            comm.ranks.clone_from(&other.ranks);
        }
        id
    }

    /// A communicator, to fill in what is known of it.
    pub fn comm_mut(&mut self, id: CommId) -> &mut Comm {
        &mut self.job.comms[id.0 as usize]
    }

    /// Adds a rank's record. Of two records of one rank, the first is kept, with a warning.
    pub fn add_rank(&mut self, rank: Rank) {
        self.job.ranks.push(rank);
    }

    /// The ranks added so far.
    pub fn ranks_mut(&mut self) -> &mut Vec<Rank> {
        &mut self.job.ranks
    }

    /// Adds a fact about a process.
    pub fn observe(&mut self, observation: Observation) {
        self.job.observations.push(observation);
    }

    /// The observations added so far.
    pub fn observations_mut(&mut self) -> &mut Vec<Observation> {
        &mut self.job.observations
    }

    /// Adds ends of network connections.
    pub fn add_links(&mut self, links: impl IntoIterator<Item = Link>) {
        self.job.links.extend(links);
    }

    /// Notes a file that is too damaged to tell its rank.
    pub fn add_unattributed_file(&mut self) {
        self.job.unattributed_files += 1;
    }

    /// Notes something wrong with the input.
    pub fn warn(&mut self, warning: impl Into<String>) {
        self.job.warnings.push(warning.into());
    }

    /// The warnings so far.
    pub fn warnings_mut(&mut self) -> &mut [String] {
        &mut self.job.warnings
    }

    /// Sorts the ranks and completes each communicator's membership from them.
    pub fn finish(self) -> Job {
        let mut job = self.job;
        job.ranks.sort_by_key(|rank| rank.rank);
        job.ranks.dedup_by(|later, kept| {
            let twice = later.rank == kept.rank;
            if twice {
                let warning = format!("rank {} has two records; one was left out", kept.rank);
                job.warnings.push(warning);
            }
            twice
        });
        for rank in job.ranks.iter().filter(|rank| rank.identified) {
            for member in &rank.members {
                let comm = &mut job.comms[member.comm.0 as usize];
                let size = comm.size.unwrap_or(MAX_RANKS).min(MAX_RANKS);
                let Some(place) = member.comm_rank.filter(|&place| place < size) else {
                    continue;
                };
                let needed = if comm.size.is_some() { size } else { place + 1 } as usize;
                if comm.ranks.len() < needed {
                    comm.ranks.resize(needed, None);
                }
                comm.ranks[place as usize].get_or_insert(rank.rank);
            }
        }
        job
    }
}
