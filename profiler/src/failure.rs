//! Why a communicator failed.

use std::fmt;
use std::sync::Arc;

use crate::WorkResult;

/// A timeout or an error on a communicator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub(crate) result: WorkResult,
    pub(crate) code: i32,
    pub(crate) message: Arc<str>,
}

impl Failure {
    /// [`WorkResult::Timeout`] or [`WorkResult::CommError`].
    pub fn result(&self) -> WorkResult {
        self.result
    }

    /// The library's error code; 0 for a timeout that the watchdog found.
    pub fn code(&self) -> i32 {
        self.code
    }

    /// What happened, in words.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}
