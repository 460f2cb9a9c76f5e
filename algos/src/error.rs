//! Why a call failed.

use std::fmt;
use std::sync::Arc;

use collscope_model::WorkResult;

/// The kinds of [`Error`]. A kind's number is the error code in the flight record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting makes no sense, such as a buffer of the wrong size.
    InvalidArgument = 1,
    /// The backend does not have this op, element type, reduction or algorithm.
    Unsupported = 2,
    /// The backend is not in this build, or its driver, library or device is missing.
    Unavailable = 3,
    /// Ranks disagree about a call.
    Mismatch = 4,
    /// A peer was killed, exited or dropped its communicator.
    PeerLost = 5,
    /// The call was still unfinished at its timeout.
    Timeout = 6,
    /// [`Comm::abort`](crate::Comm::abort) was called, on this rank or another.
    Aborted = 7,
    /// The operating system, the driver or the library underneath reported an error.
    System = 8,
}

impl ErrorKind {
    /// Whether the error's ranks are those that the call waited for in vain.
    pub(crate) fn blames_peers(self) -> bool {
        matches!(self, Self::PeerLost | Self::Timeout)
    }

    pub(crate) fn from_code(code: i32) -> Self {
        use ErrorKind::*;
        let kinds =
            [InvalidArgument, Unsupported, Unavailable, Mismatch, PeerLost, Timeout, Aborted];
        kinds.into_iter().find(|&kind| kind as i32 == code).unwrap_or(System)
    }
}

/// Why a call on a [`Comm`](crate::Comm) failed. Cheap to clone.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Arc<Details>);

#[derive(PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    message: String,
    ranks: Vec<u32>,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::naming(kind, Vec::new(), message)
    }

    /// An error that is about these ranks.
    #[cold]
    pub(crate) fn naming(kind: ErrorKind, mut ranks: Vec<u32>, message: impl Into<String>) -> Self {
        ranks.sort_unstable();
        ranks.dedup();
        Self(Arc::new(Details { kind, message: message.into(), ranks }))
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// `doing` completes "cannot ...".
    #[cold]
    pub(crate) fn system(doing: &str, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::System, format!("cannot {doing}: {cause}"))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The op's result: `Timeout` for a timeout, else `CommError`.
    pub fn result(&self) -> WorkResult {
        match self.0.kind {
            ErrorKind::Timeout => WorkResult::Timeout,
            _ => WorkResult::CommError,
        }
    }

    /// The communicator's ranks that the error is about, in order: the lost or absent peers, or
    /// both sides of a mismatch. Empty where the backend cannot tell.
    pub fn ranks(&self) -> &[u32] {
        &self.0.ranks
    }

    pub(crate) fn code(&self) -> i32 {
        self.0.kind as i32
    }

    pub(crate) fn message(&self) -> &str {
        &self.0.message
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}
