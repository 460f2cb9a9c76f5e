//! What a library may choose for a communicator.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use crate::Failure;

pub(crate) type AbortFn = dyn Fn(&Failure) + Send + Sync;
pub(crate) type PollFn = dyn Fn() -> Option<(i32, String)> + Send + Sync;

#[derive(Default)]
pub(crate) struct Options {
    pub counter: Option<Arc<AtomicU64>>,
    pub weight: Option<i64>,
    pub timeout: Option<Duration>,
    pub on_abort: Option<Arc<AbortFn>>,
    pub poll_errors: Option<Arc<PollFn>>,
}
