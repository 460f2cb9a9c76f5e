//! Lets a flush wait for the thread that finishes GPU ops, in a process that has one.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// The longest that a flush waits for a thread that may be stuck in the driver.
const PATIENCE: Duration = Duration::from_secs(2);

/// Set when that thread starts. It takes a deadline.
pub(crate) static WAIT_FOR_GPU: OnceLock<fn(Instant)> = OnceLock::new();

/// Waits until the ops that the GPU has finished by now are finished in the records too.
pub(crate) fn gpu_ops() {
    gpu_ops_until(Instant::now() + PATIENCE);
}

/// The same, with a deadline that may be nearer.
pub(crate) fn gpu_ops_until(deadline: Instant) {
    WAIT_FOR_GPU.get().inspect(|wait| wait(deadline.min(Instant::now() + PATIENCE)));
}
