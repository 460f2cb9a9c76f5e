//! The part of GPU timing that runs on the op's thread.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use collscope_trace::WorkResult;
use parking_lot::Mutex;

use super::device::Device;
use super::driver::{Context, Stream};
use super::inbox::{Inbox, Message, Pair, Signal, Trouble};
use super::log::{Log, Report, SITES, SLOTS};
use super::saved::SavedOp;
use super::{GpuError, collector};
use crate::{ActiveOp, Communicator, Group, Op};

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
/// # use collscope_trace::DType;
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

    /// The result, code and message of every later op, once none can succeed.
    fn failure(&self) -> Option<(WorkResult, i32, &str)>;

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
    pub fn record_unlaunched(
        &self,
        op: Op<'_>,
        group: Option<&Group>,
        why: (WorkResult, i32, &str),
    ) {
        let Some((comm, shared)) = &self.0 else { return };
        let (result, code, message) = why;
        let mut inbox = shared.inbox.lock();
        match shared.has_graphs.load(Relaxed).then(|| inbox.take_slot()).flatten() {
            Some((slot, _)) => {
                let (op, issued_ns) = (SavedOp::issued(comm, op, group), comm.profiler().now_ns());
                let verdict = Some((result, code, message.into()));
                inbox.messages.push(Message::Deferred { slot, op, issued_ns });
                inbox.messages.push(Message::Concluded { slot, signal: Signal::Never, verdict });
            }
            None => {
                drop(inbox);
                begin(comm, op, group).fail_with(result, code, message);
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
            collector::settle();
        }
    }
}

impl fmt::Debug for GpuTimer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuTimer").field("enabled", &self.0.is_some()).finish()
    }
}

impl Shared {
    #[cold]
    fn note(&self, error: GpuError) {
        self.inbox.lock().trouble.get_or_insert(Trouble::Driver(error));
    }

    /// Makes a driver call in the timer's context. Returns whether it worked.
    #[inline]
    fn attempt(&self, call: impl FnOnce() -> Result<(), GpuError>) -> bool {
        let result = self.device.context.enter().and_then(|_inside| call());
        result.map_err(|error| self.note(error)).is_ok()
    }
}

#[track_caller]
#[inline]
fn begin(comm: &Communicator, op: Op<'_>, group: Option<&Group>) -> ActiveOp {
    match group {
        Some(group) => group.begin(comm, op),
        None => comm.begin(op),
    }
}

#[derive(Clone, Copy)]
struct How {
    stream: Stream,
    capturing: bool,
    ticket: Option<u64>,
    stamps_itself: bool,
}

enum Kind {
    Direct { op: ActiveOp, issued_ns: u64, pair: Option<Pair> },
    Deferred,
    Captured,
}

struct Open<'a> {
    shared: &'a Shared,
    how: How,
    /// The op's slot, or its number among the captured ones.
    site: u32,
    token: u32,
    kind: Kind,
    /// Whether the GPU will write the op to the log.
    logged: bool,
}

impl<'a> Open<'a> {
    #[track_caller]
    #[inline]
    fn new(
        comm: &Communicator,
        shared: &'a Shared,
        op: Op<'_>,
        group: Option<&Group>,
        how: How,
    ) -> Option<Self> {
        if how.capturing || shared.has_graphs.load(Relaxed) {
            return Self::logged(comm, shared, op, group, how);
        }
        let mut op = begin(comm, op, group);
        let mut inbox = shared.inbox.lock();
        let Some((site, token)) = inbox.take_slot() else {
            drop(inbox);
            op.drop_sample();
            return None;
        };
        let mut pair = op.is_traced().then(|| inbox.pairs.pop()).flatten();
        drop(inbox);
        let issued_ns = if pair.is_some() { comm.profiler().now_ns() } else { 0 };
        if let Some(failed) = pair.take_if(|pair| !shared.attempt(|| pair.start.record(how.stream)))
        {
            shared.inbox.lock().pairs.push(failed);
        }
        if op.is_traced() && pair.is_none() {
            op.drop_sample();
        }
        let logged = how.stamps_itself && pair.is_some();
        Some(Self { shared, how, site, token, kind: Kind::Direct { op, issued_ns, pair }, logged })
    }

    /// An op that the collector begins when the GPU starts it. The application launches graphs
    /// without telling us, so only the GPU knows the order of replays and other ops.
    #[track_caller]
    fn logged(
        comm: &Communicator,
        shared: &'a Shared,
        op: Op<'_>,
        group: Option<&Group>,
        how: How,
    ) -> Option<Self> {
        let mut inbox = shared.inbox.lock();
        let (site, token, kind) = if how.capturing {
            if SLOTS + inbox.sites == SITES {
                inbox.trouble.get_or_insert(Trouble::TooManyCaptured);
                return None;
            }
            shared.has_graphs.store(true, Relaxed);
            inbox.messages.push(Message::Captured(SavedOp::captured(op, group)));
            inbox.sites += 1;
            (SLOTS + inbox.sites - 1, 0, Kind::Captured)
        } else {
            let (slot, token) = inbox.take_slot()?;
            let (op, issued_ns) = (SavedOp::issued(comm, op, group), comm.profiler().now_ns());
            inbox.messages.push(Message::Deferred { slot, op, issued_ns });
            (slot, token, Kind::Deferred)
        };
        drop(inbox);
        let (kernel, report) = (shared.device.op_begin, shared.log.report(site));
        // SAFETY: the kernel takes a report.
        let stamp = || unsafe { kernel.launch(how.stream, (1, 1), &report) };
        let logged = how.stamps_itself || shared.attempt(stamp);
        Some(Self { shared, how, site, token, kind, logged })
    }

    #[inline]
    fn close(self, failure: Option<(WorkResult, i32, &str)>) {
        let Self { shared, how: How { stream, ticket, .. }, site: slot, token, .. } = self;
        if self.logged && !self.how.stamps_itself {
            // SAFETY: the kernel takes a report.
            let stamp =
                || unsafe { shared.device.op_end.launch(stream, (1, 1), &shared.log.report(slot)) };
            shared.attempt(stamp);
        }
        let signal = || {
            // SAFETY: it is the address of a mark.
            let mark =
                || unsafe { shared.device.mark(stream, shared.log.mark_address(slot), token) };
            match ticket {
                Some(ticket) => Signal::Ticket(ticket),
                None if shared.attempt(mark) => Signal::Mark(token),
                None => Signal::Never,
            }
        };
        let message = match (self.kind, failure) {
            (Kind::Direct { op, pair, .. }, Some((result, code, message))) => {
                op.fail_with(result, code, message);
                Message::Unused { slot, pair }
            }
            (Kind::Direct { mut op, issued_ns, mut pair }, None) => {
                if let Some(failed) =
                    pair.take_if(|pair| !shared.attempt(|| pair.stop.record(stream)))
                {
                    shared.inbox.lock().pairs.push(failed);
                    op.drop_sample();
                }
                Message::Launched { slot, op, issued_ns, signal: signal(), pair }
            }
            (Kind::Deferred, _) => {
                let verdict = failure.map(|(result, code, message)| (result, code, message.into()));
                Message::Concluded { slot, signal: signal(), verdict }
            }
            (Kind::Captured, Some(_)) => Message::Voided { site: slot },
            (Kind::Captured, None) => return,
        };
        shared.inbox.lock().messages.push(message);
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
        self.fail_as(WorkResult::CommError, code, message);
    }

    #[doc(hidden)]
    pub fn fail_as(mut self, result: WorkResult, code: i32, message: &str) {
        if let Some(open) = self.0.take() {
            open.close(Some((result, code, message)));
        }
    }

    /// What a kernel that stamps itself must be given.
    #[doc(hidden)]
    #[inline]
    pub fn report(&self) -> Report {
        let logged = self.0.as_ref().filter(|open| open.logged);
        logged.map(|open| open.shared.log.report(open.site)).unwrap_or_default()
    }
}

impl Drop for GpuOp<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(open) = self.0.take() {
            open.close(Some((
                WorkResult::Unknown,
                0,
                "the op was dropped before its launch ended",
            )));
        }
    }
}

impl fmt::Debug for GpuOp<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuOp").finish_non_exhaustive()
    }
}
