//! A communicator's options.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use super::Communicator;
use crate::comm::Options;
use crate::{CommInfo, Failure, Profiler};

/// The options of a communicator, from [`Profiler::communicator`].
#[must_use = "call `register`"]
pub struct CommunicatorBuilder {
    profiler: Profiler,
    info: CommInfo,
    options: Options,
}

impl Profiler {
    /// Describes a communicator; end with [`register`](CommunicatorBuilder::register).
    pub fn communicator(&self, info: CommInfo) -> CommunicatorBuilder {
        CommunicatorBuilder { profiler: self.clone(), info, options: Options::default() }
    }
}

impl CommunicatorBuilder {
    /// Samples on this counter instead of the op count. The library advances it, alike on all
    /// ranks; it is read once as each op begins.
    pub fn sample_counter(mut self, counter: Arc<AtomicU64>) -> Self {
        self.options.counter = Some(counter);
        self
    }

    /// Its own sampling weight, in place of its library's.
    pub fn sampling_weight(mut self, weight: i64) -> Self {
        self.options.weight = Some(weight);
        self
    }

    /// How long an op may take, in place of the `timeout` setting.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// Called once, on a background thread, after the communicator's first failure has been
    /// dumped, unless `on_timeout` is `report`. It should release the ops that are stuck.
    ///
    /// Dropping the communicator waits for a call in progress, and none begins afterwards.
    pub fn on_abort(mut self, abort: impl Fn(&Failure) + Send + Sync + 'static) -> Self {
        self.options.on_abort = Some(Arc::new(abort));
        self
    }

    /// Asked by the watchdog for an asynchronous error's code and text, every 50 ms and before any
    /// op is declared timed out. It must not block. It is not called once the communicator is dropped.
    pub fn poll_errors(
        mut self,
        poll: impl Fn() -> Option<(i32, String)> + Send + Sync + 'static,
    ) -> Self {
        self.options.poll_errors = Some(Arc::new(poll));
        self
    }

    /// Starts the communicator's record.
    ///
    /// This never fails. A rank that is not below the size, or a size above 2^20, is logged as an
    /// error, and the communicator records nothing.
    pub fn register(self) -> Communicator {
        Communicator::register(self.profiler, self.info, self.options)
    }
}

impl fmt::Debug for CommunicatorBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommunicatorBuilder").field("info", &self.info).finish_non_exhaustive()
    }
}
