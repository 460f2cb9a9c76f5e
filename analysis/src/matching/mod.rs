//! Which ops of different ranks belong together.
//!
//! A [`Sequence`] is a series of ops that several ranks must all issue in one order: the
//! collectives of a communicator, or the messages from one rank to another. A [`Participant`] is
//! one rank's part in a sequence. A *position* numbers a sequence's ops alike on all its
//! participants, and the ops at one position are a [`MatchedOp`]. [`CallArgs`] says whether they
//! agree.
//!
//! A `rank: usize` is an index into [`Job::ranks`]; a global rank is a `u32`.

mod args;
mod collectives;
mod matched;
mod sequence;
mod tags;
mod transfers;

use std::borrow::{Borrow, Cow};
use std::ops::Range;

use collscope_model::Job;
use collscope_model::job::{Comm, CommId, MAX_RANKS, Rank};

pub use args::{Argument, CallArgs, synchronises};
pub use matched::{MatchedOp, MatchedOps, OpRef};
pub use sequence::{Entry, Participant, Sequence, SequenceKind};

use crate::sorted;
use crate::threads::Threads;
use sequence::Draft;

/// Marks an op that is in no sequence.
const UNMATCHED: (u32, u32) = (u32::MAX, 0);

/// A job's ops, sorted into sequences.
pub struct Matching<'a> {
    /// The job.
    pub job: &'a Job,
    /// Those of transfers, then those of collectives. A communicator that is unused has none.
    pub sequences: Vec<Sequence>,
    /// The participants of all sequences.
    pub participants: Vec<Participant<'a>>,
    /// The global ranks that must have existed but left no record.
    pub ranks_without_record: Vec<u32>,
    /// Every record says which rank it is. If not, nobody knows which ranks left none.
    pub all_identified: bool,
    world_size: u32,
    /// Each sequence's part of `participants`.
    ranges: Vec<Range<usize>>,
    /// By rank: its participants.
    by_rank: Vec<Vec<usize>>,
    /// By rank and op: its participant, and its index in that one's entries.
    by_op: Vec<Vec<(u32, u32)>>,
}

impl<'a> Matching<'a> {
    /// Matches a job's ops, in time linear in their number.
    pub fn new(job: &'a Job) -> Self {
        let world_size = world_size(job);
        let all_identified = job.ranks().iter().all(|rank| rank.identified);
        let absent = (0..world_size).filter(|&rank| all_identified && job.rank(rank).is_none());
        let mut matching = Self {
            job,
            sequences: Vec::new(),
            participants: Vec::new(),
            ranks_without_record: absent.collect(),
            all_identified,
            world_size,
            ranges: Vec::new(),
            by_rank: vec![Vec::new(); job.ranks().len()],
            by_op: job.ranks().iter().map(|rank| vec![UNMATCHED; rank.ops.len()]).collect(),
        };
        let (transfers, collectives) = Threads::for_job(job).join(
            || transfers::pair(job, |comm, place| matching.global_rank(comm, place)),
            || collectives::gather(job, world_size),
        );
        transfers.into_iter().chain(collectives).for_each(|draft| matching.add(draft));
        matching
    }

    fn add(&mut self, (sequence, mut participants): Draft<'a>) {
        participants.sort_by_key(|participant| participant.rank);
        let first = self.participants.len();
        for mut participant in participants {
            let id = self.participants.len();
            participant.sequence = self.sequences.len();
            self.by_rank[participant.rank].push(id);
            for (entry, nth) in participant.entries.iter().zip(0..) {
                self.by_op[participant.rank][entry.op as usize] = (id as u32, nth);
            }
            self.participants.push(participant);
        }
        self.ranges.push(first..self.participants.len());
        self.sequences.push(sequence);
    }

    /// A rank's record.
    pub fn rank(&self, rank: usize) -> &'a Rank {
        &self.job.ranks()[rank]
    }

    /// The global ranks of these records, sorted.
    pub fn globals(&self, ranks: impl IntoIterator<Item: Borrow<usize>>) -> Vec<u32> {
        sorted(ranks.into_iter().map(|rank| self.rank(*rank.borrow()).rank))
    }

    /// The index of a global rank's record.
    pub fn index_of(&self, global: u32) -> Option<usize> {
        sequence::index_of(self.job, global)
    }

    /// A sequence's communicator.
    pub fn comm_of(&self, sequence: usize) -> &'a Comm {
        self.job.comm(self.sequences[sequence].comm)
    }

    /// A sequence's participants, as indices into [`Self::participants`].
    pub fn participant_ids(&self, sequence: usize) -> Range<usize> {
        self.ranges[sequence].clone()
    }

    /// A sequence's participants, in rank order. Ranks without a record are not among them.
    pub fn participants_of(&self, sequence: usize) -> &[Participant<'a>] {
        &self.participants[self.participant_ids(sequence)]
    }

    /// A rank's part in a sequence.
    pub fn participant(&self, sequence: usize, rank: usize) -> Option<&Participant<'a>> {
        let all = self.participants_of(sequence);
        all.binary_search_by_key(&rank, |participant| participant.rank).ok().map(|at| &all[at])
    }

    /// A rank's parts in all sequences, as indices into [`Self::participants`].
    pub fn participations(&self, rank: usize) -> &[usize] {
        &self.by_rank[rank]
    }

    /// The same parts themselves.
    pub fn parts_of(&self, rank: usize) -> impl Iterator<Item = &Participant<'a>> {
        self.by_rank[rank].iter().map(|&id| &self.participants[id])
    }

    /// The participant (as an index) and the position of a rank's op. `None` if no op of another
    /// rank can be matched with it.
    pub fn locate(&self, rank: usize, op: usize) -> Option<(usize, u64)> {
        let (id, nth) = self.by_op[rank][op];
        Some((id as usize, self.participants.get(id as usize)?.entries[nth as usize].position))
    }

    /// All the ops of a sequence, grouped by position.
    pub fn matched_ops(&self, sequence: usize) -> MatchedOps {
        MatchedOps::new(self.participants_of(sequence))
    }

    /// The global rank at a place in a communicator. A place that no record claims is given to
    /// a rank without a record, if only one fits.
    pub fn global_rank(&self, comm: CommId, place: u32) -> Option<u32> {
        let comm = self.job.comm(comm);
        comm.global_rank(place).or_else(|| match self.ranks_without_record[..] {
            _ if comm.size.is_none_or(|size| place >= size) => None,
            [only] => Some(only),
            _ if comm.size == Some(self.world_size) => {
                self.ranks_without_record.binary_search(&place).ok().map(|_| place)
            }
            _ => None,
        })
    }

    /// How many ranks of a sequence may have left no record.
    pub fn absent_count(&self, sequence: usize) -> usize {
        let size = match self.sequences[sequence].is_transfer() {
            true => Some(2),
            false => self.comm_of(sequence).size.map(|size| size as usize),
        };
        let lacking = size.map(|size| size.saturating_sub(self.participants_of(sequence).len()));
        match self.all_identified {
            true => self.ranks_without_record.len().min(lacking.unwrap_or(usize::MAX)),
            false => lacking.unwrap_or(0),
        }
    }

    /// The ranks of a sequence that left no record, and whether they are certainly its ranks. If
    /// not, the sequence has or may have ranks that nobody names, and these are the candidates.
    pub fn absent_records(&self, sequence: usize) -> (Cow<'_, [u32]>, bool) {
        let Sequence { comm: id, kind, .. } = self.sequences[sequence];
        let (comm, present) = (self.job.comm(id), self.participants_of(sequence));
        let all = Cow::Borrowed(&self.ranks_without_record[..]);
        if let SequenceKind::Transfers { from, to, .. } = kind {
            let [near] = present else { return (Cow::default(), true) };
            let far = if near.sends { to } else { from };
            let far = far.and_then(|place| self.global_rank(id, place));
            return far.map_or((all, false), |rank| (vec![rank].into(), true));
        }
        let lacking = comm.size.map(|size| (size as usize).saturating_sub(present.len()));
        let listed = comm.ranks.iter().flatten().copied();
        let listed = sorted(listed.filter(|&rank| self.index_of(rank).is_none()));
        match lacking {
            Some(lacking) if lacking <= listed.len() => (listed.into(), true),
            lacking => (all, lacking == Some(self.ranks_without_record.len())),
        }
    }
}

fn world_size(job: &Job) -> u32 {
    let known = job.comms().iter().filter(|comm| !comm.unidentified);
    let sizes = known.flat_map(|comm| {
        let highest = comm.ranks.iter().flatten().max();
        [comm.size, highest.map(|rank| rank.saturating_add(1))]
    });
    let highest = job.ranks().last().map(|rank| rank.rank.saturating_add(1));
    sizes.chain([highest, job.world_size()]).flatten().max().unwrap_or(0).min(MAX_RANKS)
}
