//! One rank's record.

use std::path::PathBuf;
use std::sync::Arc;

use super::{CommId, Event, Mark, OpRecord, Row, SiteRow, Stacks, Time};
use crate::Sample;

/// The kind of file that a record came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    /// A collscope record file, snapshot or dump.
    Collscope,
    /// A collscope call log, with the record file beside it if there is one.
    CallLog,
    /// The line in which a rank of collscope's gave its position, in a job log.
    PositionLine,
    /// A PyTorch Flight Recorder dump.
    TorchDump,
    /// PyTorch's watchdog lines in a job log.
    TorchWatchdog,
    /// `NCCL_DEBUG=INFO` lines in a job log.
    NcclLog,
    /// RCCL's structured log, text or binary.
    RcclLog,
    /// JSON Lines, as `collscope export` writes them.
    JsonLines,
    /// A trace of PyTorch's profiler (Kineto).
    Kineto,
}

impl Source {
    /// Whether it is a file that collscope's profiler wrote.
    pub fn is_own_file(self) -> bool {
        matches!(self, Self::Collscope | Self::CallLog)
    }
}

/// What is known of a rank's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Liveness {
    /// The source has no heartbeat. The process was alive at [`Rank::as_of`].
    Unknown,
    /// Its heartbeat is going now.
    Alive,
    /// It shut down in good order.
    Exited,
    /// Its heartbeat stopped at about [`Rank::as_of`]: it was killed or is frozen.
    Silent,
}

/// Which of a communicator's ops a record holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum History {
    /// All, from the first.
    Whole,
    /// The latest. Older ones are gone, although an old unfinished op may have been kept.
    Window,
    /// Only unfinished ones, with no sign that any of those is lost. A ring that is full of them
    /// looks the same: see [`Member::all_unfinished_listed`].
    Unfinished,
    /// Only those that a log happened to mention.
    Mentioned,
}

/// Why a record that is there cannot speak for its rank, which may have done anything more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Damage {
    /// None of it can be read.
    Unreadable,
    /// A part is lost. The ops that it lists were issued, but an unfinished one may have ended.
    Cut,
    /// It contradicts itself, so none of its ops is believed.
    Inconsistent,
}

/// How many of a communicator's collectives a rank got through. A count is exact, or `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// How many it issued, which is the next one's `seq`.
    pub enqueued: Option<u64>,
    /// One more than the highest `seq` that completed.
    pub completed: Option<u64>,
}

/// A rank's part in one communicator.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    /// The communicator.
    pub comm: CommId,
    /// The rank's place in it.
    pub comm_rank: Option<u32>,
    /// Which ops the record holds.
    pub history: History,
    /// Every op that was issued and is not in the record has finished.
    pub all_unfinished_listed: bool,
    /// How many ops the record had no room for. They are counted, but their end is unknown.
    pub unrecorded: u64,
    /// The source does not show which sends and receives were issued as one batch. Those in a row
    /// may run side by side, and end together.
    pub batches_unmarked: bool,
    /// Counts that hold even for ops that the record no longer has.
    pub progress: Progress,
    /// The `seq` of sends and receives counts from the communicator's first. If not, it counts
    /// from the start of the record, and the two sides of a pair may be offset.
    pub p2p_seq_exact: bool,
    /// How many sends and receives were issued with each peer, as (peer, sends, receives), where
    /// the source counts them. Peers with none are left out.
    pub p2p_enqueued: Option<Vec<(u32, u64, u64)>>,
    /// The rank destroyed the communicator.
    pub closed: bool,
    /// The first error that the library reported on it.
    pub error: Option<Arc<str>>,
    /// Why some of its ops have no known end.
    pub unwatched: Option<super::Unwatched>,
    /// The sampling weight in force; 0 when nothing is sampled or the source does not sample.
    pub sampling_weight: u64,
    /// Sampling is stratified, not modulo.
    pub stratified: bool,
    /// Exact counts and sampled times since the communicator began. Empty for imported records.
    pub rows: Vec<Row>,
    /// The same ops by call site, for those that have one. Empty for imported records.
    pub sites: Vec<SiteRow>,
    /// The most recent samples, oldest first.
    pub samples: Vec<Sample>,
}

impl Member {
    /// A member of which nothing more is known.
    pub fn new(comm: CommId, comm_rank: Option<u32>, history: History) -> Self {
        Self {
            comm,
            comm_rank,
            history,
            all_unfinished_listed: history == History::Whole,
            unrecorded: 0,
            batches_unmarked: false,
            progress: Progress::default(),
            p2p_seq_exact: history == History::Whole,
            p2p_enqueued: None,
            closed: false,
            error: None,
            unwatched: None,
            sampling_weight: 0,
            stratified: false,
            rows: Vec::new(),
            sites: Vec::new(),
            samples: Vec::new(),
        }
    }
}

/// Everything that one rank recorded.
#[derive(Clone, Debug, PartialEq)]
pub struct Rank {
    /// Its global rank.
    pub rank: u32,
    /// The source gave the rank. If not, `rank` only tells the records apart.
    pub identified: bool,
    /// The kind of file that it came from.
    pub source: Source,
    /// That file.
    pub path: Option<PathBuf>,
    /// Its host. Ranks with the same host share a clock.
    pub host: Option<Arc<str>>,
    /// Its process.
    pub pid: Option<u32>,
    /// Its device.
    pub device: Option<u32>,
    /// What became of its process.
    pub liveness: Liveness,
    /// When its process began to record, on its own clock.
    pub since: Option<Time>,
    /// The last moment at which the record is known to have been current, on its own clock:
    /// the last heartbeat, or when the snapshot or dump was taken.
    pub as_of: Option<Time>,
    /// The last stretch in which its heartbeat stopped and then went on, on its own clock.
    pub frozen: Option<(Time, Time)>,
    /// The rank may have issued or finished ops after `as_of` that the record lacks: a periodic
    /// snapshot, a dump taken on request, a log that was cut off.
    pub may_be_stale: bool,
    /// What is wrong with its file.
    pub damage: Option<Damage>,
    /// It has issued nothing on a communicator that `members` lacks.
    pub all_comms_listed: bool,
    /// How many communicators the record had no room for. It may be waiting in any of them.
    pub comms_left_out: u64,
    /// The communicators that it belongs to.
    pub members: Vec<Member>,
    /// Its ops on all of them, in the order issued.
    pub ops: Vec<OpRecord>,
    /// Its other calls, in order, where the source logs them.
    pub events: Vec<Event>,
    /// Its totals at moments spread over the whole run, oldest first. Only our own records have them.
    pub history: Vec<Mark>,
    /// Where its threads were when it last saved their stacks.
    pub stacks: Option<Stacks>,
}

impl Rank {
    /// An empty record.
    pub fn new(rank: u32, source: Source) -> Self {
        Self {
            rank,
            identified: true,
            source,
            path: None,
            host: None,
            pid: None,
            device: None,
            liveness: Liveness::Unknown,
            since: None,
            as_of: None,
            frozen: None,
            may_be_stale: false,
            damage: None,
            all_comms_listed: false,
            comms_left_out: 0,
            members: Vec::new(),
            ops: Vec::new(),
            events: Vec::new(),
            history: Vec::new(),
            stacks: None,
        }
    }

    /// Notes damage, and forgets all that would set a limit to what the rank did.
    pub fn mark_damaged(&mut self, damage: Damage) {
        if damage != Damage::Cut {
            self.ops.clear();
            self.events.clear();
        }
        self.damage = self.damage.filter(|&known| known != Damage::Cut).or(Some(damage));
        (self.liveness, self.may_be_stale) = (Liveness::Unknown, true);
        self.all_comms_listed = false;
        for member in &mut self.members {
            (member.history, member.all_unfinished_listed) = (History::Mentioned, false);
            (member.progress, member.p2p_enqueued) = (Progress::default(), None);
            member.closed &= damage == Damage::Cut;
        }
    }

    /// An op's number as people know it: PyTorch's own in its files, else its `seq`. The other
    /// sources' counters do not count ops.
    pub fn number_of(&self, op: &OpRecord) -> u64 {
        let torch = matches!(self.source, Source::TorchDump | Source::TorchWatchdog);
        op.op_count.filter(|_| torch).unwrap_or(op.seq)
    }

    /// The membership that an op was issued on.
    pub fn member_of(&self, op: &OpRecord) -> &Member {
        &self.members[op.member as usize]
    }
}
