//! A communicator's ops on a GPU, from their launch to their result.
//!
//! Each op gets a ticket, and tickets finish in order. A thread watches over them, so that ops time
//! out and `Work`s end when nobody waits. Whoever waits does that work too, which saves a wake-up.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use collscope_model::OpKind;
use collscope_profiler::Communicator;
use collscope_profiler::gpu::driver::{Stream, status};
use collscope_profiler::gpu::{GpuTimer, Progress, Verdict};
use parking_lot::{Mutex, ReentrantMutex};

use super::gpu::Gpu;
use super::staging::{Scratch, Staged};
use crate::memory::Memory;
use crate::transport::Completion;
use crate::{Error, ErrorKind};

/// How often the watcher looks: with a `Work` outstanding, with other ops, and with none.
const PACE_FOR_WORK: Duration = Duration::from_micros(50);
const PACE_BUSY: Duration = Duration::from_millis(1);
const PACE_IDLE: Duration = Duration::from_millis(20);
/// How often the driver and the peers are asked whether something has gone wrong.
const HEALTH_INTERVAL: Duration = Duration::from_millis(10);
/// How long a waiting caller spins before it begins to sleep.
const SPIN: Duration = Duration::from_millis(2);

/// A timeout as messages give it.
pub(crate) fn span(timeout: Duration) -> String {
    collscope_model::text::duration(timeout.as_nanos().try_into().unwrap_or(u64::MAX))
}

/// What a caller that has been waiting since then does before it looks again.
pub(crate) fn pause(since: Instant) {
    match since.elapsed() {
        waited if waited < SPIN => thread::yield_now(),
        waited => thread::sleep((waited / 100).min(PACE_BUSY)),
    }
}

pub(super) fn failed(error: &Error) -> Verdict {
    Verdict::Failed(error.result(), error.code(), error.message().into())
}

/// What runs the ops: our kernel, or NCCL.
pub(crate) trait Engine: Send + Sync {
    /// The last ticket that is known to have succeeded.
    fn finished(&self) -> u64;

    /// Returns the first cause of failure once no further op can succeed. `thorough` allows system
    /// and driver calls. Never called on two threads at once.
    fn watch(&self, thorough: bool, idle: bool) -> Option<Error>;

    /// Fails the communicator, unless it has a cause of failure already. The watchdog calls this,
    /// so it makes no driver call.
    fn abort(&self, error: Error);

    /// The first cause of failure. Ops already launched may still succeed.
    fn cause(&self) -> Option<Error>;

    /// The peers that the running op has been waiting for, where that is known.
    fn waiting_on(&self) -> Vec<u32> {
        Vec::new()
    }
}

pub(super) struct Pending {
    pub ticket: u64,
    pub kind: OpKind,
    pub issued: Instant,
    pub timeout: Duration,
    pub staged: Staged,
    pub _buffers: [Option<Arc<dyn Memory>>; 2],
    pub done: Option<Completion>,
}

type Ended = Vec<(Completion, Result<(), Error>)>;

/// What has become of the ops so far. The profiler reads it too.
struct Outcome {
    engine: Weak<dyn Engine>,
    succeeded: AtomicU64,
    /// Why no later ticket ever will.
    failure: OnceLock<Error>,
    /// A rank plus 1, or 0.
    waiting_on: AtomicU32,
}

impl Progress for Outcome {
    /// It asks the engine, so that a flush has the ops that the watcher has yet to see.
    fn succeeded(&self) -> u64 {
        let engine = self.engine.upgrade().filter(|_| self.failure.get().is_none());
        engine.map_or_else(|| self.succeeded.load(Acquire), |engine| engine.finished())
    }

    fn failure(&self) -> Option<Verdict> {
        self.failure.get().map(failed)
    }

    fn waiting_on(&self) -> Option<u32> {
        self.waiting_on.load(Relaxed).checked_sub(1)
    }
}

pub(crate) struct Queue {
    pub gpu: &'static Gpu,
    pub stream: Stream,
    /// `None` if the stream is not ours.
    pub(super) owned_stream: Option<Arc<OwnedStream>>,
    process: u32,
    name: String,
    pub(super) engine: Arc<dyn Engine>,
    pub(super) timer: OnceLock<GpuTimer>,
    /// The last ticket. Held from taking one until its launch, several times over in a group.
    pub(super) issuing: ReentrantMutex<Cell<u64>>,
    pub(super) pending: Mutex<VecDeque<Pending>>,
    /// Why an op could not be launched. It fails the communicator once the earlier ones are done.
    pub(super) unlaunched: OnceLock<(u64, Error)>,
    pub(super) scratch: Scratch,
    /// Buffers that graphs refer to.
    pub(super) captured: Mutex<Option<Vec<Arc<dyn Memory>>>>,
    outcome: Arc<Outcome>,
    /// When health was last checked. Held while ops are ended.
    retiring: Mutex<Instant>,
    pub(super) watcher: Mutex<Option<JoinHandle<()>>>,
    closed: AtomicBool,
}

impl Queue {
    /// `stream` is the application's, if it gave one.
    pub fn new(
        gpu: &'static Gpu,
        name: &str,
        stream: Option<u64>,
        engine: Arc<dyn Engine>,
    ) -> Result<Arc<Self>, Error> {
        let _inside = gpu.context.enter_beside_captures()?;
        // SAFETY: the builder's caller promised that its stream outlives the communicator.
        let given = stream.map(|stream| unsafe { Stream::from_raw(stream) });
        let (succeeded, failure, waiting_on) = Default::default();
        let outcome = Outcome { engine: Arc::downgrade(&engine), succeeded, failure, waiting_on };
        let stream = given.map_or_else(Stream::create, Ok)?;
        Ok(Arc::new(Self {
            gpu,
            process: std::process::id(),
            stream,
            owned_stream: given.is_none().then(|| Arc::new(OwnedStream(gpu, stream))),
            name: name.into(),
            engine,
            timer: OnceLock::new(),
            issuing: ReentrantMutex::default(),
            pending: Mutex::new(VecDeque::with_capacity(1024)),
            unlaunched: OnceLock::new(),
            scratch: Scratch::default(),
            captured: Mutex::default(),
            outcome: Arc::new(outcome),
            retiring: Mutex::new(Instant::now()),
            watcher: Mutex::default(),
            closed: AtomicBool::new(false),
        }))
    }

    /// Starts recording and watching.
    pub fn attach(self: &Arc<Self>, recorder: &Communicator) -> Result<(), Error> {
        let _inside = self.gpu.context.enter()?;
        let _ = self.timer.set(GpuTimer::following(recorder, self.outcome.clone())?);
        let queue = self.clone();
        let watcher = thread::Builder::new().name("collscope-comm".into());
        let watcher = watcher.spawn(move || queue.watch());
        *self.watcher.lock() = Some(watcher.map_err(|e| Error::system("start a thread", e))?);
        Ok(())
    }

    fn watch(&self) {
        while !self.closed.load(Acquire) {
            self.advance(false);
            let pending = self.pending.lock();
            let pace = match pending.iter().any(|op| op.done.is_some()) {
                true if pending[0].issued.elapsed() < PACE_IDLE => PACE_FOR_WORK,
                _ if pending.is_empty() => PACE_IDLE,
                _ => PACE_BUSY,
            };
            drop(pending);
            thread::park_timeout(pace);
        }
    }

    /// Ends the ops that have finished, timed out or failed.
    fn advance(&self, thorough: bool) {
        let retiring = if thorough { Some(self.retiring.lock()) } else { self.retiring.try_lock() };
        let Some(mut last_check) = retiring else { return };
        let mut ended = Ended::new();
        if self.outcome.failure.get().is_none() {
            let thorough = thorough || last_check.elapsed() > HEALTH_INTERVAL;
            if thorough {
                *last_check = Instant::now();
            }
            if let Some(error) = self.retire_and_check(thorough, &mut ended).err() {
                let _ = self.outcome.failure.set(error);
            }
        }
        if let Some(error) = self.outcome.failure.get() {
            let failed = std::mem::take(&mut *self.pending.lock());
            for op in failed {
                // Its kernel may yet run, and freeing memory from a pool would not wait for it.
                std::mem::forget(op.staged);
                ended.extend(op.done.map(|done| (done, Err(error.clone()))));
            }
        }
        // This runs the application's wakers and destructors, which may come back here.
        drop(last_check);
        ended.into_iter().for_each(|(done, result)| done.finish(result));
    }

    fn retire_and_check(&self, thorough: bool, ended: &mut Ended) -> Result<(), Error> {
        self.retire(ended)?;
        let succeeded = self.outcome.succeeded.load(Acquire);
        if let Some((_, error)) = self.unlaunched.get().filter(|(at, _)| *at == succeeded + 1) {
            return Err(self.first_cause(error.clone()));
        }
        if thorough {
            let first = self.engine.waiting_on().first().map_or(0, |rank| rank + 1);
            self.outcome.waiting_on.store(first, Relaxed);
            // An error is checked before the clock, so that it is not reported as a timeout.
            if let Some(error) = self.gpu.fault() {
                // The GPU runs nothing more, so there is no kernel whose end to wait for.
                self.retire(ended)?;
                return Err(self.first_cause(error));
            }
        }
        let idle = self.pending.lock().is_empty();
        if let Some(error) = self.engine.watch(thorough, idle) {
            self.retire(ended)?;
            return Err(error);
        }
        if let Some(error) = thorough.then(|| self.overdue()).flatten() {
            self.abort(error);
        }
        Ok(())
    }

    /// Fails the communicator. A peer may have done so already, and then its cause is returned.
    fn first_cause(&self, error: Error) -> Error {
        self.engine.abort(error.clone());
        self.engine.cause().unwrap_or(error)
    }

    fn retire(&self, ended: &mut Ended) -> Result<(), Error> {
        let finished = self.engine.finished();
        let finished = self.unlaunched.get().map_or(finished, |(at, _)| finished.min(at - 1));
        loop {
            let Some(op) = self.pending.lock().pop_front_if(|op| op.ticket <= finished) else {
                return Ok(());
            };
            // SAFETY: the op's caller is still waiting for it, or its `Work` holds the buffers.
            let result = unsafe { op.staged.finish(self.gpu, &self.scratch) };
            match &result {
                Ok(()) => self.outcome.succeeded.store(op.ticket, Release),
                Err(error) => self.engine.abort(error.clone()),
            }
            ended.extend(op.done.map(|done| (done, result.clone())));
            result?;
        }
    }

    fn overdue(&self) -> Option<Error> {
        let (now, pending) = (Instant::now(), self.pending.lock());
        let op = pending.iter().find(|op| now - op.issued > op.timeout)?;
        Some(Error::new(ErrorKind::Timeout, self.timeout_message(op.kind, op.timeout)))
    }

    pub fn timeout_message(&self, kind: OpKind, timeout: Duration) -> String {
        format!("{kind} on {:?} timed out after {}", self.name, span(timeout))
    }

    pub fn abort(&self, error: Error) {
        if self.unlaunched.get().is_some() && error.kind() == ErrorKind::System {
            // The watchdog is passing on our own report. The earlier ops can still finish.
            return;
        }
        self.engine.abort(error);
    }

    /// The communicator's first failure.
    pub fn failure(&self) -> Option<Error> {
        let unlaunched = || self.unlaunched.get().map(|(_, error)| error.clone());
        self.outcome.failure.get().cloned().or_else(|| self.engine.cause()).or_else(unlaunched)
    }

    /// Waits until `done` says so, or the communicator has failed for good.
    fn wait_until(&self, mut done: impl FnMut() -> Result<bool, Error>) -> Result<(), Error> {
        let since = Instant::now();
        loop {
            self.advance(false);
            let failure = self.outcome.failure.get();
            if done()? {
                return Ok(());
            } else if let Some(error) = failure {
                return Err(error.clone());
            }
            pause(since);
        }
    }

    pub fn wait_for(&self, ticket: u64) -> Result<(), Error> {
        self.wait_until(|| Ok(self.outcome.succeeded.load(Acquire) >= ticket))
    }

    /// Waits while `most` ops are unfinished.
    #[inline]
    pub(super) fn limit_backlog(&self, most: u64) {
        let issued = self.issuing.lock().get();
        if issued >= self.engine.finished() + most {
            // The next op finds the failure, if that is what ends the wait.
            let _ = self.wait_for(issued - most / 2);
        }
    }

    /// Waits for every op so far, and for the stream, which may hold replays of graphs.
    pub fn wait_for_stream(&self) -> Result<(), Error> {
        let last = self.issuing.lock().get();
        self.wait_for(last)?;
        let _inside = self.gpu.context.enter_beside_captures()?;
        if self.stream.is_capturing()? {
            return Err(Error::invalid("cannot wait for a stream that is capturing a graph"));
        }
        self.wait_until(|| Ok(self.stream.is_idle()?))?;
        if self.captured.lock().is_some() {
            // A replay that failed has left the stream as idle as one that succeeded.
            self.advance(true);
            self.outcome.failure.get().cloned().map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    pub fn synchronize(&self) -> Result<(), Error> {
        self.wait_for_stream()?;
        self.failure().map_or(Ok(()), Err)
    }

    pub fn close(&self) {
        // A forked child has no watcher, whose share of the queue then keeps it from being dropped.
        if self.process != std::process::id() {
            return;
        }
        // The error has reached the ops that it failed.
        let _ = self.wait_for_stream();
        self.closed.store(true, Release);
        let watcher = self.watcher.lock().take();
        // A `Work`'s buffers may own the communicator, and be dropped by the watcher.
        if let Some(watcher) = watcher.filter(|it| it.thread().id() != thread::current().id()) {
            watcher.thread().unpark();
            let _ = watcher.join();
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // First, while the engine can still tell it what has finished.
        self.timer.take();
    }
}

pub(super) struct OwnedStream(&'static Gpu, Stream);

impl Drop for OwnedStream {
    fn drop(&mut self) {
        if let Ok(_inside) = self.0.context.enter_beside_captures() {
            // SAFETY: we made the stream. The driver lets its work finish first.
            unsafe { status!(cuStreamDestroy_v2(self.1.raw())) };
        }
    }
}
