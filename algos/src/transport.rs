//! What a backend gives to `Comm`, and what it is given.

// Some of this serves only backends that are behind features.
#![cfg_attr(not(all(feature = "nccl", feature = "mpi")), allow(dead_code))]

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use collscope_config::Launcher;
use collscope_model::{DType, OpKind, ReduceOp};
use collscope_profiler::{Communicator, Profiler};

use crate::memory::Memory;
pub(crate) use crate::request::{Request, fail_op};
pub(crate) use crate::work::Completion;
use crate::{Algo, Error, ErrorKind};

/// What the builder knows when it connects.
#[derive(Clone)]
pub(crate) struct Setup {
    /// This rank and the number of ranks, from the builder or the launcher. See [`Self::place`].
    pub place: Option<(u32, u32)>,
    /// Names this communicator among all on the machine, and is the same on each of its ranks.
    /// It is free text. Communicators made one after another may have the same.
    pub rendezvous: String,
    pub name: String,
    pub global_rank: Option<u32>,
    pub launcher: Option<Launcher>,
    /// Every rank is a thread of this process.
    pub threads: bool,
    /// Waits spin even with more ranks than CPUs.
    pub always_spin: bool,
    pub profiler: Profiler,
    pub timeout: Duration,
    pub connect_timeout: Duration,
    pub device: Option<u32>,
    /// The application's `CUstream`.
    pub stream: Option<u64>,
    /// The application's `MPI_Comm`.
    pub mpi_comm: Option<usize>,
    #[cfg_attr(not(feature = "mpi"), expect(dead_code))]
    pub blocking_mpi: bool,
    pub nccl_unique_id: Option<[u8; 128]>,
}

impl Setup {
    /// This rank and the number of ranks, for backends that must be told.
    pub fn place(&self) -> Result<(u32, u32), Error> {
        self.place.ok_or_else(|| {
            Error::invalid(
                "no rank and size: start the program with mpirun, srun or torchrun, set \
                 COLLSCOPE_RANK and COLLSCOPE_WORLD_SIZE, or give them to the builder",
            )
        })
    }
}

/// Who a connected rank is.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    /// The same on every rank, and different for every communicator.
    pub id: u64,
    pub rank: u32,
    pub size: u32,
    pub device: Option<u32>,
    /// The global rank of each rank, if known. A split's is worked out by the backend.
    pub members: Option<Vec<u32>>,
    pub stream: Option<u64>,
}

/// A backend's end of one communicator.
///
/// `Comm` checks each call's arguments and [`supports`](Self::supports) first. The backend then
/// records the op with [`Request::begin`], even one that fails fast, and ends it.
pub(crate) trait Transport: Any + Send + Sync {
    fn identity(&self) -> Identity;

    /// Called once, before any op, when the communicator has been registered.
    fn attach(&self, _recorder: &Communicator) -> Result<(), Error> {
        Ok(())
    }

    /// The algorithms of an op; none if the backend lacks it. Asked once for each op.
    fn algos(&self, kind: OpKind) -> &'static [Algo];

    /// Whether an op that the backend has takes this type and reduction. Asked once for each.
    fn supports(&self, kind: OpKind, dtype: DType, reduction: ReduceOp) -> bool;

    /// The default among several algorithms. `bytes` is the larger buffer's size.
    fn pick(&self, kind: OpKind, _bytes: u64) -> Algo {
        self.algos(kind)[0]
    }

    /// Runs an op; with a stream, enqueues it. Host memory must not be touched after the return.
    fn run(&self, request: &Request<'_>) -> Result<(), Error>;

    /// Starts an op. Its buffers and counts stay valid until `done` is finished or dropped.
    fn start(&self, request: &Request<'_>, done: Completion);

    /// Runs ops together. Every transport is of this backend: see [`downcast`].
    /// The default suits a backend with a stream and no sends.
    fn run_group(&self, calls: &[(&dyn Transport, Request<'_>)]) -> Result<(), Error> {
        let results = calls.iter().map(|(transport, request)| transport.run(request));
        results.fold(Ok(()), Result::and)
    }

    /// Records a collective that this rank refuses to run. A backend that can should tell the
    /// peers, so that none pairs its own call with this rank's next. The buffers are not valid.
    fn refuse(&self, request: &Request<'_>, error: &Error) {
        request.begin().refuse(error.code());
    }

    /// Zeroed memory, aligned to at least 16 bytes even when `bytes` is 0.
    fn alloc(&self, bytes: usize) -> Result<Arc<dyn Memory>, Error>;

    /// Waits for every op issued so far, and returns the communicator's failure if it has one.
    fn synchronize(&self) -> Result<(), Error>;

    /// A collective: makes a communicator of the ranks with this color, ordered by key and rank.
    fn split(
        &self,
        _name: &str,
        _color: Option<u32>,
        _key: i64,
    ) -> Result<Option<Arc<dyn Transport>>, Error> {
        Err(Error::new(ErrorKind::Unsupported, "this backend cannot split a communicator"))
    }

    /// Fails the communicator and releases its ops. Called by the user, or on the watchdog's
    /// thread with a `Timeout`.
    fn abort(&self, error: Error);

    /// The communicator's first failure.
    fn failure(&self) -> Option<Error>;

    /// An asynchronous error for the watchdog, which polls this and then fails the ops in flight.
    fn poll_error(&self) -> Option<Error> {
        None
    }

    /// Called when the `Comm` is dropped, while the watchdog can still abort: waits for the ops
    /// in flight.
    fn close(&self) {
        // The error has reached the ops that it failed.
        let _ = self.synchronize();
    }
}

/// The backend's own type behind a transport of a group.
pub(crate) fn downcast<T: Transport>(transport: &dyn Transport) -> &T {
    (transport as &dyn Any).downcast_ref().expect("a group has one backend")
}
