//! Verdicts and findings: what the diagnosis, the slowdowns and the links each report.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::sorted;

/// The root cause, or that there is none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// Everything issued is known to have finished, in agreement.
    Healthy,
    /// A live job that is making progress.
    Running,
    /// Ranks disagree about one op.
    Mismatch,
    /// Others wait for ranks that never issued the op.
    MissingRank,
    /// Others wait for ranks that died or froze first, or left no record.
    DeadRank,
    /// A rank is stuck in an op that its peers have finished.
    StalledRank,
    /// Ranks wait for each other in a cycle.
    Deadlock,
    /// All entered and none finished: the library or the network.
    AllStuck,
    /// Ops finish, but the same ranks keep the others waiting.
    Straggler,
    /// The input cannot tell.
    Inconclusive,
}

impl Verdict {
    /// Every verdict.
    pub const ALL: &'static [Self] = &[
        Self::Healthy,
        Self::Running,
        Self::Mismatch,
        Self::MissingRank,
        Self::DeadRank,
        Self::StalledRank,
        Self::Deadlock,
        Self::AllStuck,
        Self::Straggler,
        Self::Inconclusive,
    ];

    /// The name used in output.
    pub fn name(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Running => "running",
            Self::Mismatch => "mismatch",
            Self::MissingRank => "missing_rank",
            Self::DeadRank => "dead_rank",
            Self::StalledRank => "stalled_rank",
            Self::Deadlock => "deadlock",
            Self::AllStuck => "all_stuck",
            Self::Straggler => "straggler",
            Self::Inconclusive => "inconclusive",
        }
    }

    /// Whether something is known to be wrong with the job.
    pub fn is_fault(self) -> bool {
        !matches!(self, Self::Healthy | Self::Running | Self::Inconclusive)
    }
}

/// What a [`Finding`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FindingKind {
    /// What would be, or is, the job's verdict.
    Verdict(Verdict),
    /// Time is lost to late ranks, but not always to the same ones.
    RotatingLateness,
    /// Transfers take longer than is usual for their kind.
    SlowTransfers,
    /// Steps have become slower, and no rank accounts for it.
    SlowerSteps,
    /// Ranks seem late by their clocks, which may be all that is off.
    ApparentLateness,
    /// Ops finished after their timeout.
    FinishedLate,
    /// Ranks left no record.
    NoRecord,
    /// Records end before ops that their ranks are known to have reached.
    StaleRecord,
    /// Ranks stopped without shutting down.
    NoHeartbeat,
    /// The library reported an error.
    LibraryError,
    /// Calls are in an order that deadlocks unless they run at the same time.
    RiskyOrder,
    /// Records are damaged, or had no room for some ops or communicators.
    IncompleteRecord,
    /// Ranks dropped ops before they had finished.
    DroppedOp,
    /// A network link is far slower than its like.
    SlowLink,
    /// A host's links with several others are.
    SlowHost,
}

impl FindingKind {
    /// The name used in output.
    pub fn name(self) -> &'static str {
        match self {
            Self::Verdict(verdict) => verdict.name(),
            Self::RotatingLateness => "rotating_lateness",
            Self::SlowTransfers => "slow_transfers",
            Self::SlowerSteps => "slower_steps",
            Self::ApparentLateness => "apparent_lateness",
            Self::FinishedLate => "finished_late",
            Self::NoRecord => "no_record",
            Self::StaleRecord => "stale_record",
            Self::NoHeartbeat => "no_heartbeat",
            Self::LibraryError => "library_error",
            Self::RiskyOrder => "risky_order",
            Self::IncompleteRecord => "incomplete_record",
            Self::DroppedOp => "dropped_op",
            Self::SlowLink => "slow_link",
            Self::SlowHost => "slow_host",
        }
    }
}

impl From<Verdict> for FindingKind {
    fn from(verdict: Verdict) -> Self {
        Self::Verdict(verdict)
    }
}

/// Something that a finding rests on and that the records do not prove.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Assumption {
    /// A dump that has no time was taken after the job had stopped.
    DumpIsCurrent,
    /// An op that a dump neither lists nor counts was never issued.
    DumpListsOnlyUnfinished,
    /// A log was not cut off while the job went on.
    LogIsComplete,
    /// A rank that left no file died, and the file was not merely lost.
    MissingFileMeansDead,
    /// Where ranks differ, the larger side is right.
    MajorityIsRight,
    /// Each rank ran its calls one after the other.
    CallsRunInOrder,
    /// Sends and receives whose oldest are lost pair up as those that are left suggest.
    TransfersLineUp,
}

impl Assumption {
    /// The name used in output.
    pub fn name(self) -> &'static str {
        match self {
            Self::DumpIsCurrent => "dump_is_current",
            Self::DumpListsOnlyUnfinished => "dump_lists_only_unfinished",
            Self::LogIsComplete => "log_is_complete",
            Self::MissingFileMeansDead => "missing_file_means_dead",
            Self::MajorityIsRight => "majority_is_right",
            Self::CallsRunInOrder => "calls_run_in_order",
            Self::TransfersLineUp => "transfers_line_up",
        }
    }

    pub(crate) fn meaning(self) -> &'static str {
        match self {
            Self::DumpIsCurrent => "the dumps were taken after the job had stopped",
            Self::DumpListsOnlyUnfinished => "an op that a dump does not list was never issued",
            Self::LogIsComplete => "the log was not cut off while the job went on",
            Self::MissingFileMeansDead => "a rank that left no file died; the file was not lost",
            Self::MajorityIsRight => "the majority is right",
            Self::CallsRunInOrder => "each rank ran its calls one after the other",
            Self::TransfersLineUp => "sends and receives pair up as the latest ones suggest",
        }
    }
}

macro_rules! shown_by_name {
    ($($kind:ty),+) => {$(
        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl Serialize for $kind {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(self.name())
            }
        }
    )+};
}
shown_by_name!(Verdict, FindingKind, Assumption);

/// One thing that the records show.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What it is about.
    pub kind: FindingKind,
    /// The finding in one line. It may quote the input, so escape it for its medium.
    pub summary: String,
    /// The evidence, a line each. A line that starts with spaces continues the one above.
    pub details: Vec<String>,
    /// The global ranks that it blames, sorted.
    pub culprits: Vec<u32>,
    /// The global ranks that it cannot choose between, sorted.
    pub suspects: Vec<u32>,
    /// The communicator's id, if it is about one.
    pub comm: Option<String>,
    /// That communicator's name, which others may share.
    pub comm_name: Option<String>,
    /// The op's number as the summary gives it, if it is about one.
    pub seq: Option<u64>,
    /// What it rests on that the records do not prove.
    pub assumptions: Vec<Assumption>,
    /// When ranks began to wait in the op, in RFC 3339 form, by their own clocks.
    pub began_at: Option<String>,
    /// The training step that the op belongs to.
    pub step: Option<u32>,
    /// The one thing to do about it first.
    pub next_action: Option<String>,
}

impl Finding {
    pub(crate) fn new(kind: impl Into<FindingKind>, summary: String) -> Self {
        Self {
            kind: kind.into(),
            summary,
            details: Vec::new(),
            culprits: Vec::new(),
            suspects: Vec::new(),
            comm: None,
            comm_name: None,
            seq: None,
            assumptions: Vec::new(),
            began_at: None,
            step: None,
            next_action: None,
        }
    }

    pub(crate) fn is_fault(&self) -> bool {
        matches!(self.kind, FindingKind::Verdict(verdict) if verdict.is_fault())
    }

    pub(crate) fn blaming(mut self, ranks: impl IntoIterator<Item = u32>) -> Self {
        self.culprits = sorted(ranks);
        self
    }

    pub(crate) fn suspecting(mut self, ranks: impl IntoIterator<Item = u32>) -> Self {
        self.suspects = sorted(ranks);
        self
    }

    pub(crate) fn with(mut self, details: impl IntoIterator<Item = String>) -> Self {
        self.details.extend(details);
        self
    }
}

/// An op that a rank waits in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct StuckOp {
    /// The global rank.
    pub rank: u32,
    /// The op's index in that rank's `ops`.
    pub op: usize,
}
