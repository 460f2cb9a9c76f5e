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
    /// The program may have caught the error and gone on. An uncaught one leaves this false.
    pub maybe_handled: bool,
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
            maybe_handled: false,
            text: text.into(),
            file: None,
            line: None,
            raised_at: None,
            call: None,
            advice: None,
        }
    }
}
