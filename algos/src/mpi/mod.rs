//! The `mpi` backend: one non-blocking MPI call for each op, polled until its timeout.
//!
//! MPI cannot cancel a call, so one that is given up keeps all the memory it was shown, for ever.
//! It is therefore shown only memory that can be kept: see [`posted`].

mod communicator;
mod memory;
mod post;
mod posted;
mod progress;
mod runtime;
mod types;

use std::sync::{Arc, OnceLock};

use collscope_model::{DType, OpKind, ReduceOp};
use parking_lot::Mutex;

use crate::memory::Memory;
use crate::transport::{Completion, Identity, Request, Setup, Transport, downcast};
use crate::{Algo, Error};
use communicator::Communicator;
use memory::{Block, Pool};
use posted::{Manner, PostedCall};
use progress::{Background, Backoff};

pub(crate) fn connect(setup: &Setup) -> Result<Arc<dyn Transport>, Error> {
    Ok(Mpi::over(Communicator::connect(setup)?))
}

struct Mpi {
    link: Arc<Link>,
    background: Background,
}

/// What the calls in flight share with their transport.
struct Link {
    comm: Communicator,
    /// Held while a call is recorded and posted, so that both happen in one order.
    order: Mutex<()>,
    staging: Pool,
    failure: OnceLock<Error>,
}

impl Link {
    /// Offers a cause of failure, and returns the first.
    fn fail(&self, error: Error) -> Error {
        runtime::forgo_finalize();
        self.failure.get_or_init(|| error).clone()
    }

    fn healthy(&self) -> Result<(), Error> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl Mpi {
    fn over(comm: Communicator) -> Arc<dyn Transport> {
        let (order, staging, failure) = Default::default();
        let link = Arc::new(Link { comm, order, staging, failure });
        Arc::new(Self { link, background: Background::default() })
    }
}

impl Transport for Mpi {
    fn identity(&self) -> Identity {
        self.link.comm.identity.clone()
    }

    fn algos(&self, kind: OpKind) -> &'static [Algo] {
        if kind == OpKind::Other { &[] } else { &[Algo::Native] }
    }

    fn supports(&self, kind: OpKind, dtype: DType, _: ReduceOp) -> bool {
        !kind.reduces() || types::reducible(dtype)
    }

    fn run(&self, request: &Request<'_>) -> Result<(), Error> {
        if self.link.comm.blocking && !request.kind.is_p2p() {
            return PostedCall::begin(&self.link, request, Manner::Blocking)
                .map(|mut it| it.finish());
        }
        let mut posted = PostedCall::begin(&self.link, request, Manner::Polled)?;
        let mut backoff = Backoff::new();
        loop {
            match posted.poll(backoff.now()) {
                Some(outcome) => return outcome,
                None => backoff.wait(),
            }
        }
    }

    fn start(&self, request: &Request<'_>, done: Completion) {
        let ready = self.link.comm.runtime.allows_threads().and_then(|()| self.background.ready());
        if let Err(error) = ready {
            self.refuse(request, &error);
            return done.finish(Err(error));
        }
        match PostedCall::begin(&self.link, request, Manner::Owning) {
            Ok(posted) => self.background.add(posted, done),
            Err(error) => done.finish(Err(error)),
        }
    }

    fn run_group(&self, calls: &[(&dyn Transport, Request<'_>)]) -> Result<(), Error> {
        let (mut posted_calls, mut failure) = (Vec::with_capacity(calls.len()), None);
        for (transport, request) in calls {
            match PostedCall::begin(&downcast::<Self>(*transport).link, request, Manner::Polled) {
                Ok(posted) => posted_calls.push(posted),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        let mut backoff = Backoff::new();
        while !posted_calls.is_empty() {
            posted_calls.retain_mut(|posted| {
                let Some(outcome) = posted.poll(backoff.now()) else { return true };
                failure = failure.take().or(outcome.err());
                false
            });
            backoff.wait();
        }
        failure.map_or(Ok(()), Err)
    }

    fn alloc(&self, bytes: usize) -> Result<Arc<dyn Memory>, Error> {
        Ok(Arc::new(Block::zeroed(bytes)?))
    }

    fn synchronize(&self) -> Result<(), Error> {
        self.background.drain();
        self.link.healthy()
    }

    fn split(
        &self,
        name: &str,
        color: Option<u32>,
        key: i64,
    ) -> Result<Option<Arc<dyn Transport>>, Error> {
        self.link.healthy()?;
        let _order = self.link.order.lock();
        let part = self.link.comm.split(name, color, key).map_err(|error| self.link.fail(error))?;
        Ok(part.map(Self::over))
    }

    fn abort(&self, error: Error) {
        self.link.fail(error);
    }

    fn failure(&self) -> Option<Error> {
        self.link.healthy().err()
    }

    fn close(&self) {
        self.background.stop();
        if self.link.healthy().is_ok() {
            // SAFETY: the `Comm` is being dropped, and its last call has ended.
            unsafe { self.link.comm.free() };
        }
    }
}
