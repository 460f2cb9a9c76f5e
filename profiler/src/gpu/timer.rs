//! What a library calls to have its launches timed.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use collscope_model::WorkResult;
use parking_lot::Mutex;

use super::device::Device;
use super::driver::{Context, Stream};
use super::inbox::{Inbox, Message, Signal, Verdict};
use super::log::{Log, Report};
use super::open::{How, Open, begin};
use super::saved::SavedOp;
use super::{GpuError, collector};
use crate::{Communicator, Group, Op};

/// Records and times one communicator's ops on CUDA streams.
///
/// A sampled op gets a pair of GPU events from a pool; when the pool is empty, its sample is
/// counted as dropped. Any other op costs the stream one untimed write. Neither waits for the GPU.
///
/// An op that is captured into a graph is recorded at each replay, with a new count, and is timed
/// by the GPU's own clock. From the first capture on, the other ops are too, and are numbered in
/// the order in which the GPU starts them. So begin all of a communicator's ops through its timer.
///
/// ```no_run
/// # use collscope_profiler::{Communicator, Op, gpu::{GpuError, GpuTimer}};
/// # use collscope_model::DType;
/// # fn launch_allreduce(stream: u64) {}
/// # fn example(comm: &Communicator, stream: u64) -> Result<(), GpuError> {
/// let timer = GpuTimer::new(comm)?;
/// // SAFETY: `stream` is a live `CUstream` of the context that was current above.
/// let op = unsafe { timer.begin(Op::all_reduce(1 << 20, DType::F32), stream) };
/// launch_allreduce(stream);
/// op.end();
/// # Ok(())
/// # }
/// ```
pub struct GpuTimer(Option<(Communicator, Arc<Shared>)>);

/// What a timer shares with the collector.
pub(super) struct Shared {
    pub device: &'static Device,
    pub log: Log,
    pub progress: Option<Arc<dyn Progress>>,
    pub inbox: Mutex<Inbox>,
    /// Whether an op has been captured. Changed only with the inbox locked.
    pub has_graphs: AtomicBool,
    pub dropped: AtomicBool,
}

/// What a library knows of its own ops, when it follows them anyway. They must finish in order.
pub trait Progress: Send + Sync {
    /// The last ticket that succeeded.
    fn succeeded(&self) -> u64;

    /// What becomes of every later op, once none can succeed.
    fn failure(&self) -> Option<Verdict>;

    /// A rank that the running op waits for.
    fn waiting_on(&self) -> Option<u32>;
}

/// A launch by a library that has [`Progress`].
#[derive(Clone, Copy)]
pub struct Launch {
    /// Where it goes.
    pub stream: Stream,
    /// `None` if the stream is capturing.
    pub ticket: Option<u64>,
    /// Whether the kernel writes the log itself, as `kernels/log.cuh` describes.
    pub stamps_itself: bool,
}

impl GpuTimer {
    /// Makes a timer for streams of the thread's current CUDA context, which must outlive it.
    ///
    /// It allocates, which may wait for the GPU, so call it while the communicator is set up.
    /// If the profiler is disabled, the driver is never called.
    pub fn new(comm: &Communicator) -> Result<Self, GpuError> {
        Self::with(comm, None)
    }

    /// As [`new`](Self::new), for ops whose end the library sees for itself.
    #[doc(hidden)]
    pub fn following(comm: &Communicator, progress: Arc<dyn Progress>) -> Result<Self, GpuError> {
        Self::with(comm, Some(progress))
    }

    fn with(comm: &Communicator, progress: Option<Arc<dyn Progress>>) -> Result<Self, GpuError> {
        if !comm.profiler().is_enabled() {
            return Ok(Self(None));
        }
        let context = Context::current()?;
        let _inside = context.enter_beside_captures()?;
        let device = Device::of(context)?;
        let inbox = Mutex::new(Inbox::new(comm.profiler().config().gpu_event_pool)?);
        let (log, has_graphs, dropped) = (device.empty_log()?, false.into(), false.into());
        let shared = Arc::new(Shared { device, log, progress, inbox, has_graphs, dropped });
        collector::follow(comm.clone(), shared.clone())?;
        Ok(Self(Some((comm.clone(), shared))))
    }

    /// Begins an op. Launch it on the stream, and then call [`GpuOp::end`].
    ///
    /// If the driver refuses one of our calls, the op's result is unknown and a warning is logged.
    ///
    /// # Safety
    ///
    /// `stream` must be a `CUstream` or `cudaStream_t` of the timer's context, and must stay alive
    /// until the returned op is ended or dropped.
    #[track_caller]
    #[inline]
    pub unsafe fn begin(&self, op: Op<'_>, stream: u64) -> GpuOp<'_> {
        // SAFETY: the caller's promise.
        unsafe { self.begin_on(op, None, stream) }
    }

    /// As [`begin`](Self::begin), for an op of a group. Begin them all, launch, then end them all.
    ///
    /// # Safety
    ///
    /// As for `begin`.
    #[track_caller]
    pub unsafe fn begin_in(&self, group: &Group, op: Op<'_>, stream: u64) -> GpuOp<'_> {
        // SAFETY: the caller's promise.
        unsafe { self.begin_on(op, Some(group), stream) }
    }

    #[track_caller]
    unsafe fn begin_on(&self, op: Op<'_>, group: Option<&Group>, raw: u64) -> GpuOp<'_> {
        let Some((comm, shared)) = &self.0 else { return GpuOp(None) };
        // SAFETY: the caller's promise.
        let stream = unsafe { Stream::from_raw(raw) };
        let op = op.stream(raw);
        match shared.device.context.enter().and_then(|_inside| stream.is_capturing()) {
            Ok(capturing) => {
                let how = How { stream, capturing, ticket: None, stamps_itself: false };
                GpuOp(Open::new(comm, shared, op, group, how))
            }
            Err(error) => {
                shared.note(error);
                drop(begin(comm, op, group));
                GpuOp(None)
            }
        }
    }

    /// As [`begin`](Self::begin), on a timer that is [`following`](Self::following).
    #[doc(hidden)]
    #[inline]
    pub fn begin_launch(&self, op: Op<'_>, group: Option<&Group>, launch: Launch) -> GpuOp<'_> {
        let Launch { stream, ticket, stamps_itself } = launch;
        let how = How { stream, capturing: ticket.is_none(), ticket, stamps_itself };
        GpuOp(self.0.as_ref().and_then(|(comm, shared)| Open::new(comm, shared, op, group, how)))
    }

    /// Records an op that failed before anything was launched.
    #[doc(hidden)]
    #[cold]
    pub fn record_unlaunched(&self, op: Op<'_>, group: Option<&Group>, why: Verdict) {
        let Some((comm, shared)) = &self.0 else { return };
        let mut inbox = shared.inbox.lock();
        match shared.has_graphs.load(Relaxed).then(|| inbox.take_slot()).flatten() {
            Some((slot, _)) => {
                let (op, issued_ns) = (SavedOp::issued(comm, op, group), comm.profiler().now_ns());
                let verdict = Some(why);
                inbox.messages.push(Message::Deferred { slot, op, issued_ns });
                inbox.messages.push(Message::Concluded { slot, signal: Signal::Never, verdict });
            }
            None => {
                drop(inbox);
                why.apply(begin(comm, op, group));
            }
        }
    }
}

/// Finished ops are collected now. The others are followed until they finish, but later replays
/// of graphs are not recorded; the graphs themselves stay valid.
impl Drop for GpuTimer {
    fn drop(&mut self) {
        if let Some((_, shared)) = &self.0 {
            shared.dropped.store(true, Relaxed);
            crate::settle::gpu_ops();
        }
    }
}

impl fmt::Debug for GpuTimer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuTimer").field("enabled", &self.0.is_some()).finish()
    }
}

/// An op between [`GpuTimer::begin`] and the end of its launch. Dropped, its result is unknown.
#[must_use = "end the op once it is launched"]
pub struct GpuOp<'a>(Option<Open<'a>>);

impl GpuOp<'_> {
    /// Says that all of the op's work is on the stream. It finishes when the stream gets here.
    #[inline]
    pub fn end(mut self) {
        if let Some(open) = self.0.take() {
            open.close(None);
        }
    }

    /// Says that the launch failed. The op's result is `CommError`, with the library's own code.
    pub fn fail(self, code: i32, message: &str) {
        self.fail_as(Verdict::Failed(WorkResult::CommError, code, message.into()));
    }

    #[doc(hidden)]
    pub fn fail_as(mut self, verdict: Verdict) {
        if let Some(open) = self.0.take() {
            open.close(Some(verdict));
        }
    }

    /// What a kernel that stamps itself must be given.
    #[doc(hidden)]
    #[inline]
    pub fn report(&self) -> Report {
        self.0.as_ref().and_then(Open::report).unwrap_or_default()
    }
}

impl Drop for GpuOp<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(open) = self.0.take() {
            open.close(Some(Verdict::Failed(WorkResult::Unknown, 0, String::new())));
        }
    }
}

impl fmt::Debug for GpuOp<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuOp").finish_non_exhaustive()
    }
}
