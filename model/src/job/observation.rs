//! What a log or a record says became of a process, apart from its ops.

use std::path::Path;
use std::sync::Arc;

use super::{Frame, Time};

/// What an [`Observation`] shows. It states a fact; which fact is the cause is for the analysis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ObservationKind {
    /// The process was part of the job.
    Started,
    /// It ended with this exit code.
    Exit(i32),
    /// It was ended by this signal.
    Signal(i32),
    /// It ended badly, and the source does not say how.
    Died,
    /// Its launcher told it to stop, so it was alive until then.
    Stopped,

    /// It raised an error that has no kind of its own here.
    Exception,
    /// It ran out of GPU memory.
    GpuOutOfMemory,
    /// It, or its host, ran out of main memory.
    HostOutOfMemory,
    /// Its GPU, or a kernel on it, failed.
    GpuError,
    /// Its host ran out of shared memory.
    SharedMemory,
    /// A network link or adapter reported an error to it.
    LinkError,
    /// Its communication library returned an error that does not say whose fault it is.
    LibraryError,
    /// Its call was found to differ from another rank's.
    Mismatch,
    /// It could not find its peers at the start.
    Rendezvous,
    /// The scheduler ended the job.
    Scheduler,
    /// Someone ended the job from outside, which a scheduler also does to clean up after a failure.
    Cancelled,

    /// It waited for its peers in vain.
    Timeout,
    /// It lost its connection to a peer, or was told that a peer had failed.
    PeerLost,
    /// It was alive, but blocked, and cannot say by whom.
    Blocked,
    /// Another process names it as one that did not arrive.
    Absent,
    /// Another process names it, or its host, as the far end of a connection that was lost.
    Unreachable,
}

impl ObservationKind {
    /// Whether it is an error that a process may have brought on itself.
    pub fn is_error(self) -> bool {
        use ObservationKind::*;
        matches!(self, Exception | GpuOutOfMemory | HostOutOfMemory | GpuError | SharedMemory)
    }

    /// Whether it says that a process ended badly.
    pub fn is_ending(self) -> bool {
        matches!(self, Self::Exit(_) | Self::Signal(_) | Self::Died) && self != Self::Exit(0)
    }

    /// Whether it says that a process was kept waiting, or left behind, by another.
    pub fn is_waiting(self) -> bool {
        matches!(self, Self::Timeout | Self::PeerLost | Self::Blocked)
    }
}

/// What an error did to its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Outcome {
    /// Nothing caught it.
    Fatal,
    /// The text does not show whether anything caught it.
    Unknown,
    /// It was only a warning, or the job made progress after it.
    Survived,
}

/// The signals that end jobs: the number on Linux, the name, and what `strsignal` says.
pub const SIGNALS: [(i32, &str, &str); 12] = [
    (1, "SIGHUP", "Hangup"),
    (2, "SIGINT", "Interrupt"),
    (4, "SIGILL", "Illegal instruction"),
    (6, "SIGABRT", "Aborted"),
    (7, "SIGBUS", "Bus error"),
    (8, "SIGFPE", "Floating point exception"),
    (9, "SIGKILL", "Killed"),
    (10, "SIGUSR1", "User defined signal 1"),
    (11, "SIGSEGV", "Segmentation fault"),
    (12, "SIGUSR2", "User defined signal 2"),
    (13, "SIGPIPE", "Broken pipe"),
    (15, "SIGTERM", "Terminated"),
];

/// One fact about one process, or about the job, with the text that shows it.
#[derive(Clone, Debug, PartialEq)]
pub struct Observation {
    /// What it shows.
    pub kind: ObservationKind,
    /// The global rank that it is about, which need not be the one that printed it.
    pub rank: Option<u32>,
    /// That process's host.
    pub host: Option<Arc<str>>,
    /// Its process id.
    pub pid: Option<u32>,
    /// When it happened. A log's times have no zone, so they compare only with other logs'.
    pub time: Option<Time>,
    /// Whether the process survived it.
    pub outcome: Outcome,
    /// How many other processes printed the same, where the log shows only their number.
    pub hidden_repeats: u32,
    /// The line that shows it. It is the user's text: escape it for its medium.
    pub text: Arc<str>,
    /// The file that holds the text.
    pub file: Option<Arc<Path>>,
    /// The line in that file, from 1.
    pub line: Option<u64>,
    /// Where in the program an exception was raised.
    pub raised_at: Option<Frame>,
    /// The collective that the process was in, in words that are equal for equal calls.
    pub call: Option<Arc<str>>,
    /// What to do next if this is the cause, where the source knows better than the kind does.
    pub advice: Option<&'static str>,
}

impl Observation {
    /// An observation of which nothing more is known.
    pub fn new(kind: ObservationKind, text: impl Into<Arc<str>>) -> Self {
        Self {
            kind,
            rank: None,
            host: None,
            pid: None,
            time: None,
            outcome: Outcome::Fatal,
            hidden_repeats: 0,
            text: text.into(),
            file: None,
            line: None,
            raised_at: None,
            call: None,
            advice: None,
        }
    }
}
