//! A sequence of ops, and one rank's part in it.

use collscope_model::Job;
use collscope_model::job::{CommId, History, Member, OpRecord};

/// What a [`Sequence`] is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SequenceKind {
    /// A communicator's collectives.
    Collectives,
    /// The starts of one persistent collective, which the collective at this position set up.
    Persistent(u32),
    /// The one call after which a rank issues nothing more. It stands apart, so that a rank that
    /// makes it early lacks the others' collectives rather than differs from them.
    Finalize,
    /// The messages from one rank of a communicator to another.
    Transfers {
        /// The sender's place in the communicator, where known.
        from: Option<u32>,
        /// The receiver's.
        to: Option<u32>,
        /// Under MPI's rules, each tag has a sequence of its own.
        tag: Option<u32>,
    },
}

/// A series of ops that several ranks must all issue in one order.
#[derive(Clone, Copy, Debug)]
pub struct Sequence {
    /// Its communicator.
    pub comm: CommId,
    /// What it is made of.
    pub kind: SequenceKind,
    /// Positions come from the source. If not, the two ends of a transfer lost their oldest ops,
    /// and were lined up by what is left.
    pub exact: bool,
    /// Its transfers show as pending for ever while the ranks go on, so their state says nothing.
    pub ends_unreported: bool,
}

impl Sequence {
    /// Whether it is made of sends and receives.
    pub fn is_transfer(&self) -> bool {
        matches!(self.kind, SequenceKind::Transfers { .. })
    }
}

/// A sequence with its participants, before they are numbered.
pub(super) type Draft<'a> = (Sequence, Vec<Participant<'a>>);

/// One op of a [`Participant`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its position in the sequence.
    pub position: u64,
    /// Its index in the rank's ops.
    pub op: u32,
}

/// One rank's part in a sequence, as its record gives it.
pub struct Participant<'a> {
    /// The sequence.
    pub sequence: usize,
    /// The rank.
    pub rank: usize,
    /// `None` when the rank belongs to the communicator but its record does not mention it.
    pub member: Option<&'a Member>,
    /// It is the sending end of a transfer.
    pub sends: bool,
    /// Which ops the record holds.
    pub history: History,
    /// Those ops, by rising position. There may be gaps.
    pub entries: Vec<Entry>,
    /// The rank has issued all positions below this.
    pub issued: u64,
    /// When the record was taken, it had issued no more than that.
    pub counted: bool,
    /// One past the highest position known to have completed.
    pub completed: u64,
    ops: &'a [OpRecord],
}

impl<'a> Participant<'a> {
    /// Of a batch of entries that share a position, the last stands for all.
    pub(super) fn new(
        job: &'a Job,
        rank: usize,
        member: Option<u32>,
        mut entries: Vec<Entry>,
    ) -> Self {
        if !entries.is_sorted_by(|a, b| a.position < b.position) {
            entries.reverse();
            entries.sort_by_key(|entry| entry.position);
            entries.dedup_by_key(|entry| entry.position);
        }
        let record = &job.ranks()[rank];
        let member = member.map(|member| &record.members[member as usize]);
        let history = match member {
            Some(member) => member.history,
            None if record.all_comms_listed && record.comms_left_out == 0 => History::Whole,
            None if record.members.iter().all(|m| m.history == History::Mentioned) => {
                History::Mentioned
            }
            None => History::Window,
        };
        let after = |entry: &Entry| entry.position.saturating_add(1);
        let is_complete = |entry: &&Entry| record.ops[entry.op as usize].state.is_complete();
        Self {
            sequence: 0,
            rank,
            member,
            sends: false,
            history,
            issued: entries.last().map_or(0, after),
            counted: history == History::Whole
                || (!entries.is_empty() && history != History::Mentioned),
            completed: entries.iter().rfind(is_complete).map_or(0, after),
            entries,
            ops: &record.ops,
        }
    }

    /// Takes in a counter of issued ops.
    pub(super) fn count(&mut self, issued: Option<u64>) {
        self.issued = self.issued.max(issued.unwrap_or(0));
        self.counted |= issued.is_some();
    }

    /// Moves all its positions up.
    pub(super) fn shift(&mut self, by: u64) {
        let positions = self.entries.iter_mut().map(|entry| &mut entry.position);
        for position in positions.chain([&mut self.issued, &mut self.completed]) {
            *position = position.saturating_add(by);
        }
    }

    /// The same rank and role, with no op issued yet.
    pub(super) fn emptied(&self) -> Self {
        Self { entries: Vec::new(), issued: 0, completed: 0, ..*self }
    }

    /// Gives one of the rank's ops the next position.
    pub(super) fn push(&mut self, op: u32) {
        self.entries.push(Entry { position: self.issued, op });
        self.issued += 1;
        if self.ops[op as usize].state.is_complete() {
            self.completed = self.issued;
        }
    }

    /// An entry's op.
    pub fn op(&self, entry: &Entry) -> &'a OpRecord {
        &self.ops[entry.op as usize]
    }

    /// Its entries from a position on.
    pub fn entries_from(&self, position: u64) -> &[Entry] {
        // Most records have no gaps, so the distance from the last entry gives the place at once.
        let back = self.entries.last().and_then(|last| last.position.checked_sub(position));
        let Some(back) = back.and_then(|back| usize::try_from(back).ok()) else { return &[] };
        let entries = &self.entries[(self.entries.len() - 1).saturating_sub(back)..];
        if entries[0].position >= position {
            entries
        } else {
            &entries[entries.partition_point(|entry| entry.position < position)..]
        }
    }

    /// Its entry at a position, if the record has it.
    pub fn find(&self, position: u64) -> Option<&Entry> {
        self.entries_from(position).first().filter(|entry| entry.position == position)
    }

    /// Its op at a position, if the record has it.
    pub fn at(&self, position: u64) -> Option<&'a OpRecord> {
        self.find(position).map(|entry| self.op(entry))
    }

    /// Its place in the communicator.
    pub fn place(&self) -> Option<u32> {
        self.member?.comm_rank
    }

    /// Whether its record looks the same if it finished an op as if it never issued it.
    pub fn lists_only_unfinished(&self) -> bool {
        !self.counted && self.history == History::Unfinished
    }

    /// Whether the rank destroyed the communicator.
    pub fn is_closed(&self) -> bool {
        self.member.is_some_and(|member| member.closed)
    }
}

pub(super) fn index_of(job: &Job, global: u32) -> Option<usize> {
    job.ranks().binary_search_by_key(&global, |rank| rank.rank).ok()
}
