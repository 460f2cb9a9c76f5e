//! The communicator.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use collscope_model::{DType, OpKind, ReduceOp, WorkResult};
use collscope_profiler::{CommInfo, Communicator, Profiler};
use parking_lot::Mutex;

use crate::capabilities::Capabilities;
use crate::memory::Region;
use crate::request::{Request, Shape};
use crate::set_up::SetUp;
use crate::transport::{Identity, Transport};
use crate::{Algo, Backend, Buffer, Call, Element, Error, ErrorKind};
use crate::{Input, Output, Work};

/// One rank's end of a communicator, with the profiler embedded.
///
/// Every rank makes the same collective calls in the same order. On `host` and `mpi` a call
/// returns when it has finished; on `cuda` and `nccl`, when it is on the stream.
///
/// After a mismatch, a lost peer or a timeout, every later call fails with that first cause.
/// Dropping it waits for the calls that were started.
pub struct Comm {
    transport: Arc<dyn Transport>,
    /// The watchdog's way to the transport. Cleared on drop, so that its thread never closes one.
    watched: Arc<Mutex<Option<Arc<dyn Transport>>>>,
    recorder: Communicator,
    capabilities: Capabilities,
    identity: Identity,
    lineage: Lineage,
}

/// What a communicator hands down to those split from it.
#[derive(Clone)]
pub(crate) struct Lineage {
    pub backend: Backend,
    pub library: String,
    pub global_rank: Option<u32>,
    pub profiler: Profiler,
    pub timeout: Duration,
    pub sampling_weight: Option<i64>,
}

impl Comm {
    pub(crate) fn register(
        transport: Arc<dyn Transport>,
        mut lineage: Lineage,
        name: &str,
        split: Option<(&Communicator, u32, i64)>,
    ) -> Result<Self, Error> {
        let identity = transport.identity();
        let Identity { id, rank, size, .. } = identity;
        let member = identity.members.as_ref().map(|members| members[rank as usize]);
        let global_rank = *lineage.global_rank.get_or_insert(member.unwrap_or(rank));
        let mut info = CommInfo::new(&lineage.library, id, rank, size).global_rank(global_rank);
        if !name.is_empty() {
            info = info.name(name);
        }
        if let Some(device) = identity.device {
            info = info.device(device);
        }
        if let Some(members) = &identity.members {
            info = info.members(members);
        }
        if let Some((parent, color, key)) = split {
            info = info.split_from(parent, color.into(), key);
        }

        let watched = Arc::new(Mutex::new(Some(transport.clone())));
        let (to_abort, to_poll) = (watched.clone(), watched.clone());
        let mut builder = (lineage.profiler.communicator(info).timeout(lineage.timeout))
            .on_abort(move |failure| {
                let kind = match failure.result() {
                    WorkResult::Timeout => ErrorKind::Timeout,
                    _ => ErrorKind::from_code(failure.code()),
                };
                if let Some(transport) = &*to_abort.lock() {
                    transport.abort(Error::new(kind, failure.message()));
                }
            })
            .poll_errors(move || {
                let error = to_poll.lock().as_ref()?.poll_error()?;
                (error.result() == WorkResult::CommError).then(|| (error.code(), error.to_string()))
            });
        if let Some(weight) = lineage.sampling_weight {
            builder = builder.sampling_weight(weight);
        }
        let recorder = builder.register();
        let capabilities = Capabilities::new(&*transport, lineage.profiler.config());
        let comm = Self { transport, watched, recorder, capabilities, identity, lineage };
        comm.transport.attach(&comm.recorder)?;
        Ok(comm)
    }

    /// This rank, from 0.
    #[inline]
    pub fn rank(&self) -> u32 {
        self.identity.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> u32 {
        self.identity.size
    }

    /// The communicator's id in records, the same on every rank.
    pub fn id(&self) -> u64 {
        self.identity.id
    }

    /// What moves the data.
    pub fn backend(&self) -> Backend {
        self.lineage.backend
    }

    /// The CUDA device, on a backend that uses one.
    pub fn device(&self) -> Option<u32> {
        self.identity.device
    }

    /// The raw `CUstream` that calls are ordered on, on a backend that uses one.
    pub fn stream(&self) -> Option<u64> {
        self.identity.stream
    }

    /// The profiler that records the calls.
    pub fn profiler(&self) -> &Profiler {
        &self.lineage.profiler
    }

    /// The profiler's handle for this communicator, to set the step or force tracing.
    pub fn recorder(&self) -> &Communicator {
        &self.recorder
    }

    /// Whether the backend can run this op. The reduction counts only for ops that reduce.
    pub fn supports(&self, kind: OpKind, dtype: DType, reduction: ReduceOp) -> bool {
        self.capabilities.supports(kind, dtype, reduction)
    }

    /// The backend's algorithms for an op. None means that it lacks the op.
    pub fn algos(&self, kind: OpKind) -> &'static [Algo] {
        self.capabilities.algos(kind)
    }

    /// The algorithm of a call that names none. `count` is as [`OpKind`] describes it.
    #[inline]
    pub fn default_algo(&self, kind: OpKind, count: usize, dtype: DType) -> Algo {
        let by_size = || self.transport.pick(kind, kind.bytes(count as u64, dtype, self.size()));
        self.capabilities.fixed(kind).unwrap_or_else(by_size)
    }

    /// Allocates `len` zeroed elements that need no staging copy.
    ///
    /// On `cuda` it is a collective, since the peers must map the memory.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>, Error> {
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
        let bytes = bytes.ok_or_else(|| Error::invalid(format!("{len} elements are too many")))?;
        Ok(Buffer::new(self.transport.alloc(bytes)?, len, &self.recorder))
    }

    /// Runs a call that borrows its buffers.
    #[track_caller]
    #[inline]
    pub fn run(&self, call: Call<'_>) -> Result<(), Error> {
        self.run_from(&call, Location::caller())
    }

    fn run_from(&self, call: &Call<'_>, caller: &'static Location<'static>) -> Result<(), Error> {
        match self.prepare(call, caller) {
            (ref request, None) => self.transport.run(request),
            (ref request, Some(error)) => {
                self.refuse(request, &error);
                Err(error)
            }
        }
    }

    /// Starts a call that owns its buffers, and returns at once. `call` makes it from them.
    ///
    /// It takes its place in the communicator's order now, whenever it is waited for. A collective
    /// with bad arguments is refused in that order too, so it first waits for those before it.
    #[track_caller]
    pub fn start<B: Send + 'static>(
        &self,
        buffers: B,
        call: impl for<'a> FnOnce(&'a mut B) -> Call<'a>,
    ) -> Work<B> {
        let (work, done, mut buffers) = Work::new(buffers);
        // SAFETY: `done` keeps the buffers in place, and nothing else can reach them until the
        // backend gives it up. The closure's signature lets the call borrow nothing shorter-lived.
        let call = call(unsafe { buffers.as_mut() });
        match self.prepare(&call, Location::caller()) {
            (request, None) => self.transport.start(&request, done),
            (request, Some(error)) => {
                self.refuse(&request, &error);
                done.finish(Err(error));
            }
        }
        work
    }

    /// Waits for every call made so far, and returns the communicator's failure if it has one.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.transport.synchronize()
    }

    /// Splits the ranks by `color` into new communicators, each ordered by `key` and then by rank.
    ///
    /// It is a collective. A rank with no color joins none. The name may be empty.
    #[track_caller]
    pub fn split(&self, name: &str, color: Option<u32>, key: i64) -> Result<Option<Self>, Error> {
        let set_up = SetUp::begin("split", self.profiler());
        let part = self.recorder.splitting(|| self.transport.split(name, color, key));
        let part = part.inspect_err(|error| set_up.failed(&self.recorder, error))?;
        let (Some(transport), Some(color)) = (part, color) else {
            self.recorder.split_without_joining(key);
            return Ok(None);
        };
        let split = Some((&self.recorder, color, key));
        Self::register(transport, self.lineage.clone(), name, split).map(Some)
    }

    /// Fails the communicator from any thread. On `host` and `cuda`, the peers get the reason too.
    pub fn abort(&self, reason: &str) {
        let message = format!("rank {} aborted the communicator: {reason}", self.rank());
        self.transport.abort(Error::naming(ErrorKind::Aborted, vec![self.rank()], message));
    }

    /// The communicator's first failure, if it has had one.
    pub fn failure(&self) -> Option<Error> {
        self.transport.failure()
    }

    pub(crate) fn transport(&self) -> &dyn Transport {
        &*self.transport
    }

    /// The request for a call, and why it must be refused, if it must.
    #[inline(always)]
    pub(crate) fn prepare<'a>(
        &'a self,
        call: &Call<'a>,
        caller: &'static Location<'static>,
    ) -> (Request<'a>, Option<Error>) {
        let &Call { kind, reduction, peer, counts, tag, .. } = call;
        let Shape { dtype, count, input, output, mut fault } =
            Shape::of(call, self.rank(), self.size());
        let algo = call.algo.unwrap_or_else(|| self.default_algo(kind, count, dtype));
        let misplaced = |region: Region<'_>| self.device().is_none() && region.on_device();
        if fault.is_some() {
        } else if !self.capabilities.supports(kind, dtype, reduction) {
            fault = Some(self.capabilities.lacks(self.backend(), kind, dtype, reduction));
        } else if call.algo.is_some() && !self.capabilities.algos(kind).contains(&algo) {
            fault = Some(self.capabilities.lacks_algo(self.backend(), kind, algo));
        } else if misplaced(input) || misplaced(output) {
            fault = Some(self.wrong_memory(kind));
        }
        let request = Request {
            kind,
            dtype,
            count,
            reduction,
            peer,
            algo,
            input,
            output,
            counts,
            own_timeout: call.timeout,
            algo_label: self.capabilities.label(algo),
            tag,
            caller,
            stream: call.stream.or(self.identity.stream),
            recorder: &self.recorder,
            group: None,
        };
        (request, fault)
    }

    #[cold]
    fn wrong_memory(&self, kind: OpKind) -> Error {
        let backend = self.backend();
        let held =
            if backend == Backend::Mpi { ", or a buffer that a timed-out call holds" } else { "" };
        Error::invalid(format!("{kind}: the {backend} backend cannot use device memory{held}"))
    }

    /// A refused send or receive takes no place in any order, so it leaves no trace.
    #[cold]
    pub(crate) fn refuse(&self, request: &Request<'_>, error: &Error) {
        if !request.kind.is_p2p() {
            self.transport.refuse(request, error);
        }
    }
}

macro_rules! shorthands {
    ($($name:ident($($argument:ident: $type:ty),*);)+) => {
        /// Shorthands for [`run`](Self::run) with a plain [`Call`].
        impl Comm {$(
            #[doc = concat!("Runs [`Call::", stringify!($name), "`].")]
            #[track_caller]
            #[inline]
            #[allow(clippy::extra_unused_lifetimes)]
            pub fn $name<'a>(&self, $($argument: $type),*) -> Result<(), Error> {
                self.run(Call::$name($($argument),*))
            }
        )+}
    };
}

shorthands! {
    all_reduce(input: impl Into<Input<'a>>, output: impl Into<Output<'a>>, reduction: ReduceOp);
    all_gather(input: impl Into<Input<'a>>, output: impl Into<Output<'a>>);
    reduce_scatter(input: impl Into<Input<'a>>, output: impl Into<Output<'a>>, reduction: ReduceOp);
    broadcast(input: impl Into<Input<'a>>, output: impl Into<Output<'a>>, root: u32);
    reduce(
        input: impl Into<Input<'a>>, output: impl Into<Output<'a>>, reduction: ReduceOp, root: u32
    );
    gather(input: impl Into<Input<'a>>, output: impl Into<Output<'a>>, root: u32);
    scatter(input: impl Into<Input<'a>>, output: impl Into<Output<'a>>, root: u32);
    all_to_all(input: impl Into<Input<'a>>, output: impl Into<Output<'a>>);
    all_to_all_v(
        input: impl Into<Input<'a>>, send_counts: &'a [usize],
        output: impl Into<Output<'a>>, recv_counts: &'a [usize]
    );
    barrier();
    send(input: impl Into<Input<'a>>, peer: u32);
    recv(output: impl Into<Output<'a>>, peer: u32);
}

impl Drop for Comm {
    fn drop(&mut self) {
        self.transport.close();
        self.watched.lock().take();
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Identity { id, rank, size, .. } = self.identity;
        write!(f, "Comm({id:#x} on {}, rank {rank} of {size})", self.backend())
    }
}
