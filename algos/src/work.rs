//! The handle of an asynchronous call.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use collscope_model::WorkResult;
use parking_lot::{Condvar, Mutex};

use crate::{Error, ErrorKind};

/// A call in progress, which owns its buffers `B` and gives them back when it succeeds.
///
/// Poll it with [`result`](Self::result), block in [`wait`](Self::wait), or await it on any
/// executor. Dropping it cancels nothing: the buffers are freed once the backend is done.
#[must_use = "the call's result and buffers come back through its Work"]
pub struct Work<B> {
    shared: Arc<Shared>,
    buffers: PhantomData<fn() -> B>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    ended: Condvar,
}

#[derive(Default)]
struct State {
    result: Option<WorkResult>,
    outcome: Option<Result<Box<dyn Any + Send>, Error>>,
    waker: Option<Waker>,
}

impl<B: Send + 'static> Work<B> {
    /// Also gives the buffers' address, which holds until the completion is finished or dropped.
    pub(crate) fn new(buffers: B) -> (Self, Completion, NonNull<B>) {
        let shared = Arc::<Shared>::default();
        let address = NonNull::from(Box::leak(Box::new(buffers)));
        let completion = Completion { shared: shared.clone(), buffers: Some(address) };
        (Self { shared, buffers: PhantomData }, completion, address)
    }

    /// How the call ended, or `None` while it runs. Never blocks, and never changes once set.
    pub fn result(&self) -> Option<WorkResult> {
        self.shared.state.lock().result
    }

    /// As [`result`](Self::result), but waits up to `limit`. The call goes on if that passes.
    pub fn wait_for(&self, limit: Duration) -> Option<WorkResult> {
        let mut state = self.shared.state.lock();
        self.shared.ended.wait_while_for(&mut state, |state| state.result.is_none(), limit);
        state.result
    }

    /// Blocks until the call ends, which its timeout ensures.
    pub fn wait(self) -> Result<B, Error> {
        let mut state = self.shared.state.lock();
        self.shared.ended.wait_while(&mut state, |state| state.result.is_none());
        Self::take(&mut state)
    }

    fn take(state: &mut State) -> Result<B, Error> {
        let buffers = state.outcome.take().expect("a Work gives its outcome once")?;
        Ok(*buffers.downcast().expect("the buffers that were put in"))
    }
}

impl<B: Send + 'static> Future for Work<B> {
    type Output = Result<B, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.shared.state.lock();
        if state.result.is_some() {
            return Poll::Ready(Self::take(&mut state));
        }
        state.waker = Some(context.waker().clone());
        Poll::Pending
    }
}

impl<B> fmt::Debug for Work<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work").field("result", &self.shared.state.lock().result).finish()
    }
}

/// The backend's end of a [`Work`]. It keeps the buffers alive; forget it to leak them.
pub(crate) struct Completion {
    shared: Arc<Shared>,
    // Not a `Box`, whose moves would invalidate the backend's pointers into it.
    buffers: Option<NonNull<dyn Any + Send>>,
}

// SAFETY: it owns the buffers, which are `Send`.
unsafe impl Send for Completion {}

impl Completion {
    /// The backend is done with the buffers.
    pub fn finish(mut self, outcome: Result<(), Error>) {
        let buffers = self.take_buffers().expect("taken only here and on drop");
        let result = outcome.as_ref().map_or_else(Error::result, |()| WorkResult::Success);
        self.resolve(result, outcome.map(|()| buffers));
    }

    /// Ends the `Work` now, though the backend may still use the buffers. The first result stands.
    #[allow(dead_code, reason = "only backends that cannot cancel an op need it")]
    pub fn fail_early(&self, error: Error) {
        self.resolve(error.result(), Err(error));
    }

    fn take_buffers(&mut self) -> Option<Box<dyn Any + Send>> {
        // SAFETY: the pointer came from a leaked box, and is taken once.
        self.buffers.take().map(|buffers| unsafe { Box::from_raw(buffers.as_ptr()) })
    }

    fn resolve(&self, result: WorkResult, outcome: Result<Box<dyn Any + Send>, Error>) {
        let mut state = self.shared.state.lock();
        if state.result.is_some() {
            return;
        }
        (state.result, state.outcome) = (Some(result), Some(outcome));
        let waker = state.waker.take();
        drop(state);
        self.shared.ended.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        if self.take_buffers().is_some() {
            let error = Error::new(ErrorKind::Aborted, "the backend dropped the call unfinished");
            self.resolve(WorkResult::Unknown, Err(error));
        }
    }
}
