//! One `ncclComm_t`: its progress, its errors, and its end.
//!
//! It is a blocking communicator, as PyTorch's is by default, since a non-blocking one starts a
//! thread for each launch. A call that blocks on an absent peer is released by `ncclCommAbort`.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use collscope_profiler::gpu::driver::{Event, Stream};
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};

use super::library::{Library, RawComm};
use crate::cuda::{Engine, Gpu};
use crate::{Error, ErrorKind};

/// A call that has been inside NCCL for this long is stuck there, and the abort goes ahead.
const STUCK: Duration = Duration::from_millis(500);
/// NCCL can take for ever to close, for one while a graph still refers to the communicator.
const CLOSING: Duration = Duration::from_secs(10);
const IN_PROGRESS: i32 = 7;

/// Runs something that may never return on a thread of its own, in the GPU's context.
pub(super) fn in_background<T: Send + 'static>(
    gpu: &'static Gpu,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Receiver<Result<T, Error>> {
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
    gpu: &'static Gpu,
    raw: usize,
    /// Held around calls, so that an abort does not free the communicator under one.
    calls: Arc<ReentrantMutex<()>>,
    cause: OnceLock<Error>,
    /// The end of the abort. Held while NCCL is polled, for the same reason.
    aborting: Mutex<Option<Receiver<Result<(), Error>>>>,
    completions: Mutex<Completions>,
}

impl Handle {
    /// # Safety
    ///
    /// It takes ownership of a live communicator on this GPU.
    pub unsafe fn new(library: &'static Library, gpu: &'static Gpu, raw: RawComm) -> Self {
        let (calls, cause, aborting, completions) = Default::default();
        Self { library, gpu, raw: raw as usize, calls, cause, aborting, completions }
    }

    /// The communicator, which is alive while the guard is held.
    pub fn lock(&self) -> Result<(RawComm, ReentrantMutexGuard<'_, ()>), Error> {
        let guard = self.calls.lock();
        self.cause().map_or(Ok((self.raw as RawComm, guard)), Err)
    }

    /// Takes the stream's work so far to be the op with this ticket.
    pub fn track(&self, ticket: u64, stream: Stream) -> Result<(), Error> {
        let spare = self.completions.lock().spare.pop();
        let event = spare.map_or_else(Event::untimed, Ok)?;
        event.record(stream)?;
        self.completions.lock().pending.push_back((ticket, event));
        Ok(())
    }

    fn asynchronous_error(&self) -> Result<(), Error> {
        let (aborting, mut code) = (self.aborting.lock(), 0);
        if aborting.is_some() {
            return Ok(());
        }
        // SAFETY: the communicator is alive until it is aborted.
        let asked = unsafe { (self.library.async_error)(self.raw as RawComm, &mut code) };
        self.library.check("ncclCommGetAsyncError", asked)?;
        if code == IN_PROGRESS {
            Ok(())
        } else {
            self.library.check("the communicator failed", code)
        }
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
        if thorough && let Err(error) = self.asynchronous_error() {
            self.abort(error);
        }
        self.cause()
    }

    fn abort(&self, error: Error) {
        if self.cause.set(error).is_err() {
            return;
        }
        let (library, raw, calls) = (self.library, self.raw, self.calls.clone());
        let mut aborting = self.aborting.lock();
        *aborting = Some(in_background(self.gpu, move || {
            let _no_call = calls.try_lock_for(STUCK);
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
