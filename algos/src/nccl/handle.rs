//! One `ncclComm_t`: its progress, its errors, and its end.
//!
//! It is a non-blocking communicator, because NCCL allows an abort only while no thread is inside
//! a call, and a blocking call waits for an absent peer for ever. We do the waiting instead.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::atomic::{AtomicPtr, Ordering::Acquire};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use collscope_profiler::gpu::driver::{Event, Stream};
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};

use super::library::{Config, IN_PROGRESS, Library, RawComm, UniqueId};
use crate::cuda::{Engine, Gpu, pause};
use crate::{Error, ErrorKind};

/// NCCL can take for ever to close, for one while a graph still refers to the communicator.
const CLOSING: Duration = Duration::from_secs(10);

/// When to stop waiting for NCCL, and the error to give then.
#[derive(Clone, Copy)]
pub(super) struct Deadline<'a> {
    pub since: Instant,
    pub timeout: Duration,
    pub message: &'a dyn Fn() -> String,
}

/// Runs something that may never return on a thread of its own, in the GPU's context.
fn in_background(
    gpu: &'static Gpu,
    work: impl FnOnce() -> Result<(), Error> + Send + 'static,
) -> Receiver<Result<(), Error>> {
    let (sender, receiver) = mpsc::channel();
    let unstarted = sender.clone();
    let started = thread::Builder::new().name("collscope-nccl".into()).spawn(move || {
        let inside = gpu.context.enter_beside_captures().map_err(Error::from);
        // Nobody listens if it took too long.
        let _ = sender.send(inside.and_then(|_inside| work()));
    });
    if let Err(error) = started {
        let _ = unstarted.send(Err(Error::system("start a thread", error)));
    }
    receiver
}

#[derive(Default)]
struct Completions {
    finished: u64,
    pending: VecDeque<(u64, Event)>,
    spare: Vec<Event>,
}

pub(super) struct Handle {
    pub library: &'static Library,
    pub gpu: &'static Gpu,
    raw: usize,
    /// Held around every call, the abort included: NCCL takes one at a time.
    calls: Arc<ReentrantMutex<()>>,
    cause: OnceLock<Error>,
    /// The end of the abort.
    aborting: Mutex<Option<Receiver<Result<(), Error>>>>,
    completions: Mutex<Completions>,
}

impl Handle {
    /// Joins a new communicator. The GPU's context must be current.
    pub fn connect(
        gpu: &'static Gpu,
        id: [u8; 128],
        (rank, size): (u32, u32),
        deadline: Deadline<'_>,
    ) -> Result<Self, Error> {
        let (library, id) = (Library::get()?, UniqueId { internal: id.map(|byte| byte as _) });
        let (mut raw, mut config) = (std::ptr::null_mut(), Config::NON_BLOCKING);
        // SAFETY: the pointers are valid, and NCCL fills in the communicator before it returns.
        let handle = unsafe {
            let code = (library.init_rank)(&mut raw, size as _, id, rank as _, &mut config);
            library.check("ncclCommInitRankConfig", code)?;
            Self::own(library, gpu, raw)
        };
        handle.wait_until_ready(deadline).map(|()| handle)
    }

    /// `None` for a rank with no color. The GPU's context must be current.
    pub fn split(
        &self,
        color: Option<u32>,
        key: u32,
        deadline: Deadline<'_>,
    ) -> Result<Option<Self>, Error> {
        // A thread of NCCL's fills this in, at any time if we give up first.
        let part: &AtomicPtr<_> = Box::leak(Box::default());
        let (library, (comm, _alive)) = (self.library, self.lock()?);
        let (color, inherit) = (color.map_or(-1, |color| color as c_int), std::ptr::null_mut());
        // SAFETY: the parent is locked, and the pointer stays valid.
        let code = unsafe { (library.split)(comm, color, key as c_int, part.as_ptr(), inherit) };
        library.check("ncclCommSplit", code)?;
        self.wait_until(deadline, || Ok(color < 0 || !part.load(Acquire).is_null()))?;
        // SAFETY: the new communicator is ours.
        let part =
            (color >= 0).then(|| unsafe { Self::own(library, self.gpu, part.load(Acquire)) });
        part.map(|part| part.wait_until_ready(deadline).map(|()| part)).transpose()
    }

    /// # Safety
    ///
    /// It takes ownership of a live communicator on this GPU.
    unsafe fn own(library: &'static Library, gpu: &'static Gpu, raw: RawComm) -> Self {
        let (calls, cause, aborting, completions) = Default::default();
        Self { library, gpu, raw: raw as usize, calls, cause, aborting, completions }
    }

    /// The communicator, which is alive while the guard is held.
    pub fn lock(&self) -> Result<(RawComm, ReentrantMutexGuard<'_, ()>), Error> {
        let guard = self.calls.lock();
        self.cause().map_or(Ok((self.raw as RawComm, guard)), Err)
    }

    /// Waits until NCCL has done its part of the last call, such as putting it on the stream.
    pub fn wait_until_ready(&self, deadline: Deadline<'_>) -> Result<(), Error> {
        self.wait_until(deadline, || Ok(true))
    }

    /// Waits for that, and until `done` says so. Any failure aborts the communicator.
    pub fn wait_until(
        &self,
        Deadline { since, timeout, message }: Deadline<'_>,
        done: impl Fn() -> Result<bool, Error>,
    ) -> Result<(), Error> {
        let wait = || {
            while !(self.is_ready()? && done()?) {
                if since.elapsed() > timeout {
                    return Err(Error::new(ErrorKind::Timeout, message()));
                }
                pause(since);
            }
            Ok(())
        };
        wait().inspect_err(|error| self.abort(error.clone()))
    }

    fn is_ready(&self) -> Result<bool, Error> {
        let ((comm, _alive), mut code) = (self.lock()?, 0);
        // SAFETY: the communicator is locked, and the pointer is valid.
        let asked = unsafe { (self.library.async_error)(comm, &mut code) };
        self.library.check("ncclCommGetAsyncError", asked)?;
        self.library.check("the communicator failed", code).map(|()| code != IN_PROGRESS)
    }

    /// Takes the stream's work so far to be the op with this ticket.
    pub fn track(&self, ticket: u64, stream: Stream) -> Result<(), Error> {
        let spare = self.completions.lock().spare.pop();
        let event = spare.map_or_else(Event::untimed, Ok)?;
        event.record(stream)?;
        self.completions.lock().pending.push_back((ticket, event));
        Ok(())
    }
}

impl Engine for Handle {
    fn finished(&self) -> u64 {
        let Completions { finished, pending, spare } = &mut *self.completions.lock();
        if pending.is_empty() {
            return *finished;
        }
        let Ok(_inside) = self.gpu.context.enter_beside_captures() else { return *finished };
        // An aborted kernel ends as a finished one does, so the cause is read after the event.
        let succeeded = |(_, event): &mut (u64, Event)| {
            event.is_done().unwrap_or(false) && self.cause.get().is_none()
        };
        while let Some((ticket, event)) = pending.pop_front_if(succeeded) {
            *finished = ticket;
            spare.push(event);
        }
        *finished
    }

    fn watch(&self, thorough: bool, _idle: bool) -> Option<Error> {
        // A thread that is making a call looks for errors itself.
        if thorough
            && let Some(_no_call) = self.calls.try_lock()
            && let Err(error) = self.is_ready()
        {
            self.abort(error);
        }
        self.cause()
    }

    fn abort(&self, error: Error) {
        let mut aborting = self.aborting.lock();
        if self.cause.set(error).is_err() {
            return;
        }
        let (library, raw, calls) = (self.library, self.raw, self.calls.clone());
        *aborting = Some(in_background(self.gpu, move || {
            // A thread that is waiting for NCCL lets go once it sees the cause.
            let _no_call = calls.lock();
            // SAFETY: this is the only end of the communicator, and no new call can start.
            library.check("ncclCommAbort", unsafe { (library.abort)(raw as RawComm) })
        }));
    }

    fn cause(&self) -> Option<Error> {
        self.cause.get().cloned()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let (library, raw) = (self.library, self.raw);
        // SAFETY: the communicator was not aborted, and nothing else has it.
        let destroy =
            move || library.check("ncclCommDestroy", unsafe { (library.destroy)(raw as _) });
        let end =
            self.aborting.get_mut().take().unwrap_or_else(|| in_background(self.gpu, destroy));
        let late = || Error::new(ErrorKind::Timeout, format!("NCCL did not close in {CLOSING:?}"));
        if let Err(error) = end.recv_timeout(CLOSING).unwrap_or_else(|_| Err(late())) {
            log::warn!("{error}");
        }
    }
}
