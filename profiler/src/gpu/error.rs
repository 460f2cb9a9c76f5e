//! Why the GPU could not be used.

use std::fmt;

/// The CUDA driver is missing, or refused a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuError {
    code: i32,
    message: String,
}

impl GpuError {
    pub(super) fn new(code: i32, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// The `CUresult`, if the driver gave one.
    pub fn code(&self) -> Option<i32> {
        (self.code != 0).then_some(self.code)
    }
}

impl fmt::Display for GpuError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for GpuError {}
