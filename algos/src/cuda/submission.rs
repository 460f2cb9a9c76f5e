//! What both GPU backends do before and after they launch an op.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;

use collscope_profiler::gpu::driver::{Entered, Stream};
use collscope_profiler::gpu::{GpuOp, GpuTimer, Launch, Report, Verdict};
use parking_lot::ReentrantMutexGuard;

use super::memory::DeviceMemory;
use super::queue::{Pending, Queue, failed};
use super::staging::{Staged, on_host};
use crate::Error;
use crate::memory::{Memory, Place, Region};
use crate::transport::{Completion, Request};

/// An op that is recorded and about to be launched.
pub(crate) struct Submission<'a> {
    queue: &'a Queue,
    op: GpuOp<'a>,
    pub stream: Stream,
    /// `None` while a graph is captured.
    pub ticket: Option<u64>,
    /// The buffers' addresses on the device.
    pub input: u64,
    pub output: u64,
    borrows_host_memory: bool,
    /// It owns the buffers that the request refers to, so the watcher gets it only after the launch.
    done: Option<Completion>,
    _turn: ReentrantMutexGuard<'a, Cell<u64>>,
}

/// Where a call goes.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub stream: Stream,
    pub capturing: bool,
}

impl Queue {
    fn timer(&self) -> &GpuTimer {
        self.timer.get().expect("attached before any op")
    }

    /// Makes the GPU's context current, and finds where the call goes.
    #[inline]
    pub fn enter(&self, request: &Request<'_>) -> Result<(Entered, Target), Error> {
        let inside = self.gpu.context.enter()?;
        // SAFETY: whoever named the stream promised that it outlives the op.
        let stream = request.stream.map_or(self.stream, |raw| unsafe { Stream::from_raw(raw) });
        Ok((inside, Target { stream, capturing: stream.is_capturing()? }))
    }

    /// Why a call that suits every backend must be refused on a GPU, if it must.
    #[inline]
    pub fn objection(&self, request: &Request<'_>, target: Target, work: bool) -> Option<Error> {
        let regions = [&request.input, &request.output];
        let mut gpus = regions.into_iter().filter_map(DeviceMemory::of).map(|m| m.allocation.gpu());
        let problem = if let Some(other) = gpus.find(|gpu| gpu.ordinal != self.gpu.ordinal) {
            format!("a buffer is on GPU {}, but this rank uses {}", other.ordinal, self.gpu.ordinal)
        } else if target.capturing && work {
            "a call in a graph has no `Work`: use `run`".into()
        } else if target.capturing && regions.into_iter().any(on_host) {
            "a call in a graph needs device memory".into()
        } else {
            return None;
        };
        Some(Error::invalid(format!("{}: {problem}", request.kind)))
    }

    /// Records a call whose arguments are refused, and for which nothing is launched.
    #[cfg(feature = "nccl")]
    pub fn refuse(&self, request: &Request<'_>, error: &Error) {
        self.timer().record_unlaunched(request.op(), request.group, Verdict::Refused(error.code()));
    }

    /// Records an op that fails without a launch, and ends its `Work`.
    #[cold]
    fn reject(&self, request: &Request<'_>, error: Error, done: Option<Completion>) -> Error {
        self.timer().record_unlaunched(request.op(), request.group, failed(&error));
        if let Some(done) = done {
            done.finish(Err(error.clone()));
        }
        error
    }

    /// Fails the communicator over an op that it cannot launch, which peers would wait for.
    #[cold]
    pub fn break_at(&self, request: &Request<'_>, error: Error, done: Option<Completion>) -> Error {
        let turn = self.issuing.lock();
        if self.failure().is_none() {
            turn.set(turn.get() + 1);
            let _ = self.unlaunched.set((turn.get(), error.clone()));
        }
        self.reject(request, self.failure().unwrap_or(error), done)
    }

    /// Records the op and takes its ticket. The queue's context must be current.
    #[inline]
    pub fn open<'a>(
        self: &'a Arc<Self>,
        request: &Request<'_>,
        Target { stream, capturing }: Target,
        stamps_itself: bool,
        done: Option<Completion>,
    ) -> Result<Submission<'a>, Error> {
        let turn = self.issuing.lock();
        if let Some(error) = self.failure() {
            return Err(self.reject(request, error, done));
        }
        let regions = [&request.input, &request.output];
        let staged = match Staged::new(self.gpu, stream, &self.scratch, regions) {
            Ok(staged) => staged,
            Err(error) => return Err(self.break_at(request, error, done)),
        };
        let [input, output] = staged.addresses(regions);
        let borrows_host_memory = staged.is_used() && done.is_none();
        let buffers = regions.map(|region| self.hold(region));
        let ticket = (!capturing).then(|| turn.get() + 1);
        if let Some(ticket) = ticket {
            turn.set(ticket);
            let (kind, issued, timeout) = (request.kind, Instant::now(), request.timeout());
            let op =
                Pending { ticket, kind, issued, timeout, staged, _buffers: buffers, done: None };
            self.pending.lock().push_back(op);
        } else {
            let mut captured = self.captured.lock();
            let captured = captured.get_or_insert_default();
            for buffer in buffers.into_iter().flatten() {
                if !captured.iter().any(|held| Arc::ptr_eq(held, &buffer)) {
                    captured.push(buffer);
                }
            }
        }
        let launch = Launch { stream, ticket, stamps_itself };
        let op = self.timer().begin_launch(request.op(), request.group, launch);
        let queue = &**self;
        Ok(Submission {
            queue,
            op,
            stream,
            ticket,
            input,
            output,
            borrows_host_memory,
            done,
            _turn: turn,
        })
    }

    /// Has a launched op end its `Work`.
    fn hand_over(&self, ticket: u64, done: Completion) {
        let mut pending = self.pending.lock();
        let Some(op) = pending.iter_mut().rfind(|op| op.ticket == ticket) else {
            drop(pending);
            return done.finish(self.wait_for(ticket));
        };
        op.done = Some(done);
        drop(pending);
        self.watcher.lock().iter().for_each(|watcher| watcher.thread().unpark());
    }

    /// Keeps a `Buffer` alive, since the op outlasts the call that borrows it.
    #[inline]
    fn hold(self: &Arc<Self>, region: &Region<'_>) -> Option<Arc<dyn Memory>> {
        DeviceMemory::of(region)?.used_by(self);
        if let Place::Buffer(memory) = region.place { Some(memory.clone()) } else { None }
    }
}

/// An op that has been launched, and may have to be waited for.
#[must_use]
pub(crate) struct Submitted<'a>(&'a Queue, Option<u64>, Result<(), Error>);

impl<'a> Submission<'a> {
    /// Where a kernel that stamps itself reports.
    #[inline]
    pub fn report(&self) -> Report {
        self.op.report()
    }

    /// Takes the launch's result. A failure fails the communicator, after the earlier ops.
    #[inline]
    pub fn close(self, launched: Result<(), Error>) -> Submitted<'a> {
        let (queue, wait) = (self.queue, self.ticket.filter(|_| self.borrows_host_memory));
        let Err(error) = launched else {
            self.op.end();
            if let (Some(ticket), Some(done)) = (self.ticket, self.done) {
                queue.hand_over(ticket, done);
            }
            return Submitted(queue, wait, Ok(()));
        };
        // A launch that an abort interrupted is not the first cause.
        let error = queue.failure().unwrap_or(error);
        if let Some(ticket) = self.ticket {
            let _ = queue.unlaunched.set((ticket, error.clone()));
        }
        self.op.fail_as(failed(&error));
        self.done.into_iter().for_each(|done| done.finish(Err(error.clone())));
        Submitted(queue, wait, Err(error))
    }

    /// Ends the record of a call that this rank refused, but launched something in place of.
    pub fn close_refused(self, launched: Result<(), Error>, refusal: &Error) {
        match launched {
            Ok(()) => self.op.fail_as(Verdict::Refused(refusal.code())),
            Err(_) => drop(self.close(launched)),
        }
    }
}

impl Submitted<'_> {
    /// A call that borrows host memory returns only when the op has ended.
    #[inline]
    pub fn wait(self) -> Result<(), Error> {
        let Self(queue, ticket, launched) = self;
        launched.and(ticket.map_or(Ok(()), |ticket| queue.wait_for(ticket)))
    }
}
