//! The handles through which a library uses a communicator.

mod builder;
mod group;

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;
use std::time::Duration;

use collscope_record::layout::calls::Entry;
use collscope_record::layout::{Wire, optional};

pub use builder::CommunicatorBuilder;
pub use group::Group;

use crate::comm::{CommState, GroupState, Options, extra};
use crate::{ActiveOp, CommInfo, Failure, Op, Profiler};

/// One rank's part in a communicator. Clones share it; dropping the last records its destruction.
#[derive(Clone)]
pub struct Communicator {
    /// `None` while the profiler is disabled.
    state: Option<Arc<CommState>>,
    life: Arc<Life>,
}

struct Life {
    state: Option<Arc<CommState>>,
    timeout: Duration,
    profiler: Profiler,
}

impl Drop for Life {
    fn drop(&mut self) {
        match self.state.take() {
            Some(state) if state.generation.is_here() => state.close(),
            inherited => std::mem::forget(inherited),
        }
    }
}

impl Communicator {
    fn register(profiler: Profiler, info: CommInfo, options: Options) -> Self {
        let timeout = options.timeout.unwrap_or(profiler.config().timeout);
        let state = profiler
            .shared()
            .and_then(|shared| shared.add_comm(profiler.sampling(), info, options, timeout));
        Self { state: state.clone(), life: Arc::new(Life { state, timeout, profiler }) }
    }

    /// The state, unless nothing is recorded or it belongs to the parent of a fork.
    #[inline]
    pub(crate) fn state(&self) -> Option<&Arc<CommState>> {
        self.state.as_ref().filter(|state| state.generation.is_here())
    }

    /// Records an op and decides whether to trace it. Call it where the op is issued, in the same
    /// order on every rank. It does not allocate. It makes a system call only when a file must grow.
    #[inline(always)]
    #[track_caller]
    pub fn begin(&self, op: Op<'_>) -> ActiveOp {
        self.begin_in(None, &op, Location::caller())
    }

    /// The same as [`begin`](Self::begin), but it takes no lock while this handle has no clone.
    /// For a library that already issues a communicator's ops under a lock of its own.
    #[inline(always)]
    #[track_caller]
    pub fn begin_exclusive(&mut self, op: Op<'_>) -> ActiveOp {
        let alone = Arc::strong_count(&self.life) == 1;
        // Acquires what was begun through a clone that has since been dropped.
        fence(Acquire);
        // SAFETY: ops begin only through a handle, and this is the only one.
        unsafe { self.begin_unlocked_if(alone, op) }
    }

    /// The same as [`begin`](Self::begin), but it takes no lock if `serialized`.
    ///
    /// # Safety
    /// If `serialized`, no other thread begins an op on it, or counts a receive, meanwhile.
    #[doc(hidden)]
    #[inline(always)]
    #[track_caller]
    pub unsafe fn begin_unlocked_if(&self, serialized: bool, op: Op<'_>) -> ActiveOp {
        let Some(state) = self.state() else { return ActiveOp(None) };
        let lock = || match serialized {
            // SAFETY: the caller promises it.
            true => unsafe { state.begins.make_guard_unchecked(()) },
            false => state.begins.lock(),
        };
        state.begin(lock, &op, None, Location::caller())
    }

    #[inline(always)]
    pub(crate) fn begin_in(
        &self,
        group: Option<&GroupState>,
        op: &Op<'_>,
        caller: &'static Location<'static>,
    ) -> ActiveOp {
        match self.state() {
            Some(state) => state.begin(|| state.begins.lock(), op, group, caller),
            None => ActiveOp(None),
        }
    }

    /// The profiler that it belongs to.
    pub fn profiler(&self) -> &Profiler {
        &self.life.profiler
    }

    /// How long its ops may take unless they say otherwise.
    pub fn timeout(&self) -> Duration {
        self.life.timeout
    }

    /// The training step that its ops belong to from now on.
    pub fn set_step(&self, step: u64) {
        self.state().inspect(|state| state.set_step(step));
    }

    /// Traces every op, whatever the sampling rule says, until it is turned off again.
    pub fn set_force_trace(&self, on: bool) {
        self.state().inspect(|state| state.set_extra(extra::FORCE_FLAG, on));
    }

    /// Changes its sampling weight from a count on. Give all ranks the same count, ahead of time.
    pub fn set_weight_from(&self, weight: i64, from_count: u64) {
        self.state().inspect(|state| state.set_weight_from(weight, [from_count; 2]));
    }

    /// The weight that holds for a collective with this count; 0 if this rank traces nothing.
    pub fn weight_at(&self, count: u64) -> i64 {
        let state = self.state().filter(|state| state.reports.load(Relaxed));
        state.map_or(0, |state| state.samplers[0].weight_at(count))
    }

    /// Whether a collective that is sampled on this count would be traced now, forced or not.
    pub fn would_trace(&self, count: u64) -> bool {
        let state = self.state().filter(|state| state.reports.load(Relaxed));
        state.is_some_and(|state| state.is_forced() || state.samplers[0].should_trace(count))
    }

    /// The position that its next collective will have.
    pub fn next_seq(&self) -> u64 {
        self.state().map_or(0, |state| state.view.header.position.collectives.get())
    }

    /// Gives this rank's number in the whole job, where that is learnt late.
    pub fn set_global_rank(&self, rank: u32) {
        let Some(state) = self.state() else { return };
        state.view.header.global_rank.set(optional::pack(Some(rank)));
        state
            .reports
            .store(self.profiler().config().reports_rank(&state.info.library, rank), Relaxed);
        state.log(Entry::GlobalRank, &[rank.into()]);
    }

    /// Reports an asynchronous error: every unfinished op ends as `CommError`.
    /// To fail one op alone, use [`ActiveOp::fail_with`].
    pub fn report_error(&self, code: i32, message: &str) {
        self.state().inspect(|state| state.report_error(code, message));
    }

    /// Its first timeout or error.
    pub fn failure(&self) -> Option<Failure> {
        self.state()?.failure()
    }

    /// Notes in the call log that a buffer was registered.
    pub fn buffer_registered(&self, address: u64, bytes: u64) {
        self.state().inspect(|state| state.log(Entry::Register, &[address, bytes]));
    }

    /// Notes in the call log that a buffer's registration was dropped.
    pub fn buffer_deregistered(&self, address: u64) {
        self.state().inspect(|state| state.log(Entry::Deregister, &[address]));
    }

    /// Runs a split of this communicator, during which the record shows that the rank waits in one.
    /// A split takes no place among the collectives, so report one that fails as an op.
    pub fn splitting<T, E>(&self, split: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let Some(state) = self.state() else { return split() };
        let header = state.view.header;
        header.splitting.set(state.clock.ticks());
        let outcome = split();
        header.splitting.set(0);
        header.splits.publish(header.splits.get() + u64::from(outcome.is_ok()));
        outcome
    }

    /// Notes in the call log a split of this communicator in which this rank joined no part.
    pub fn split_without_joining(&self, key: i64) {
        self.state().inspect(|state| state.log(Entry::SplitAway, &[key as u64]));
    }
}

impl CommInfo {
    /// The split that made it.
    pub fn split_from(self, parent: &Communicator, color: i64, key: i64) -> Self {
        let Some(parent) = parent.state() else { return self };
        let global_rank = self.global_rank.or(parent.given_global_rank());
        Self { split: Some((parent.serial, color, key)), global_rank, ..self }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Communicator").field(&self.state.as_ref().map(|state| &state.info)).finish()
    }
}
