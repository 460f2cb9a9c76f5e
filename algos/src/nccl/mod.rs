//! The `nccl` backend. It adds no exchange of its own to an op, so a mismatch or a dead peer shows
//! as NCCL's error or as a timeout, and the records say who was at fault.

mod calls;
mod handle;
mod library;
mod rendezvous;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use collscope_model::{DType, OpKind, ReduceOp};
use collscope_profiler::Communicator;
use collscope_profiler::gpu::driver::{Stream, status};
use zerocopy::IntoBytes;

use self::calls::{Caller, is_native};
use self::handle::{Deadline, Handle};
pub(crate) use self::library::Library;
use crate::cuda::{Allocation, DeviceMemory, Engine, Gpu, LocalRanks, Queue, Submission, span};
use crate::memory::{Memory, Place};
use crate::transport::{Completion, Identity, Request, Setup, Transport, downcast};
use crate::{Algo, Backend, Comm, Error, ErrorKind};

impl Comm {
    /// A new `ncclUniqueId`, for one rank to make and send to the others.
    ///
    /// Every rank then gives it to [`CommBuilder::nccl_unique_id`](crate::CommBuilder::nccl_unique_id).
    pub fn new_nccl_unique_id() -> Result<[u8; 128], Error> {
        Library::get()?.new_unique_id()
    }
}

pub(crate) fn connect(setup: &Setup) -> Result<Arc<dyn Transport>, Error> {
    let gpu = Gpu::for_rank(Backend::Nccl, setup)?;
    let (library, (rank, size)) = (Library::get()?, setup.place()?);
    let id = rendezvous::unique_id(library, setup)?;
    let global_rank = setup.global_rank.unwrap_or(rank);
    let local_ranks = if setup.threads { size } else { 1 };
    let origin = Origin { gpu, local_ranks, stream: setup.stream, timeout: setup.connect_timeout };
    let (handle, members) = origin.set_up(&setup.name, |deadline| {
        let handle = Handle::connect(gpu, id, (rank, size), deadline)?;
        let members = gather(&handle, size, [global_rank.into()], deadline)?;
        Ok((handle, members.into_iter().map(|[member]| member as u32).collect()))
    })?;
    Nccl::open(origin, handle, &setup.name, stable_hash(&id), rank, members)
}

/// FNV-1a, which is the same in every build.
fn stable_hash(bytes: &[u8]) -> u64 {
    let mix = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

/// An allgather that leaves no record. If it fails, the communicator is aborted.
fn gather<const N: usize>(
    handle: &Handle,
    size: u32,
    mine: [i64; N],
    deadline: Deadline<'_>,
) -> Result<Vec<[i64; N]>, Error> {
    let (library, gpu, mut all) = (handle.library, handle.gpu, vec![[0; N]; size as usize]);
    let (own, whole) = (size_of_val(&mine), size_of_val(all.as_slice()));
    let memory = Allocation::private(gpu, own + whole)?;
    let (input, output) = (memory.address(), memory.address() + own as u64);
    let (bytes, stream) = (DType::U8.code().into(), Stream::create()?);
    // SAFETY: the memory has room for the input and the output, and the communicator is locked.
    let mut run = || unsafe {
        gpu.upload(Some(stream), input, mine.as_ptr().cast(), own)?;
        let (comm, _alive) = handle.lock()?;
        let code = (library.all_gather)(input, output, own, bytes, comm, stream.raw().cast());
        library.check("ncclAllGather", code)?;
        handle.wait_until(deadline, || Ok(stream.is_idle()?))?;
        gpu.download(all.as_mut_ptr().cast(), output, whole)
    };
    if let Err(error) = run() {
        handle.abort(error.clone());
        // NCCL may use the memory and the stream until the abort is over.
        std::mem::forget(memory);
        return Err(error);
    }
    // SAFETY: the stream is ours, and idle.
    unsafe { status!(cuStreamDestroy_v2(stream.raw())) };
    Ok(all)
}

/// What a communicator shares with those split from it.
#[derive(Clone, Copy)]
struct Origin {
    gpu: &'static Gpu,
    local_ranks: u32,
    stream: Option<u64>,
    timeout: Duration,
}

impl Origin {
    /// Gives `work` the GPU's context, and the time within which all ranks must join.
    fn set_up<T>(
        self,
        name: &str,
        work: impl FnOnce(Deadline<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _inside = self.gpu.context.enter_beside_captures()?;
        let message = &|| format!("not every rank joined {name:?} within {}", span(self.timeout));
        work(Deadline { since: Instant::now(), timeout: self.timeout, message })
    }
}

struct Nccl {
    queue: Arc<Queue>,
    handle: Arc<Handle>,
    barrier_word: Allocation,
    local_ranks: LocalRanks,
    origin: Origin,
    identity: Identity,
    splits: AtomicU64,
}

impl Nccl {
    fn open(
        origin: Origin,
        handle: Handle,
        name: &str,
        id: u64,
        rank: u32,
        members: Vec<u32>,
    ) -> Result<Arc<dyn Transport>, Error> {
        let (gpu, local_ranks, handle) =
            (origin.gpu, LocalRanks::join(origin.local_ranks), Arc::new(handle));
        let queue = Queue::new(gpu, name, origin.stream, handle.clone())?;
        let (device, stream) = (Some(gpu.ordinal), Some(queue.stream.raw() as u64));
        let size = members.len() as u32;
        let identity = Identity { id, rank, size, device, members: Some(members), stream };
        let (barrier_word, splits) = (Allocation::zeroed(gpu, 4)?, AtomicU64::new(0));
        Ok(Arc::new(Self { queue, handle, barrier_word, local_ranks, origin, identity, splits }))
    }

    fn begin(
        &self,
        request: &Request<'_>,
        done: Option<Completion>,
    ) -> Result<Submission<'_>, Error> {
        let (_inside, target) = match self.queue.enter(request) {
            Ok(found) => found,
            Err(error) => return Err(self.queue.break_at(request, error, done)),
        };
        let objection = self.queue.objection(request, target, done.is_some());
        match objection.or_else(|| overlap(request)) {
            None => self.queue.open(request, target, false, done),
            Some(error) => {
                if !target.capturing && !request.kind.is_p2p() {
                    self.queue.refuse(request, &error);
                }
                done.into_iter().for_each(|done| done.finish(Err(error.clone())));
                Err(error)
            }
        }
    }

    /// Launches ops that have begun as one NCCL group, and ends their submissions.
    fn launch(ops: Vec<(&Self, &Request<'_>, Submission<'_>)>) -> Result<(), Error> {
        let launched = Self::issue(&ops);
        let submitted = ops.into_iter().map(|(nccl, _, submission)| {
            let inside = nccl.origin.gpu.context.enter().map_err(Error::from);
            let track = |ticket| nccl.handle.track(ticket, submission.stream);
            let launched = launched.clone().and(inside.as_ref().map(drop).map_err(Error::clone));
            let tracked = launched.and_then(|()| submission.ticket.map_or(Ok(()), track));
            submission.close(tracked)
        });
        // Every op must be waited for, even after an error, if it borrows host memory.
        let submitted: Vec<_> = submitted.collect();
        submitted.into_iter().map(|op| op.wait()).fold(Ok(()), Result::and)
    }

    fn issue(ops: &[(&Self, &Request<'_>, Submission<'_>)]) -> Result<(), Error> {
        let library = Library::get()?;
        let comms = ops.iter().map(|(nccl, ..)| nccl.handle.lock());
        let comms = comms.collect::<Result<Vec<_>, _>>()?;
        // SAFETY: the communicators are locked, and the group is always ended.
        unsafe {
            library.check("ncclGroupStart", (library.group_start)())?;
            let issued = ops.iter().zip(&comms).try_for_each(|((nccl, request, at), (comm, _))| {
                let Identity { rank, size, .. } = nccl.identity;
                let caller = Caller { rank, size, barrier_word: nccl.barrier_word.address() };
                calls::issue(library, *comm, caller, request, at)
            });
            issued.and(library.check("ncclGroupEnd", (library.group_end)()))?;
        }
        // The first use of an algorithm or of a peer connects, and so waits for the other ranks.
        let since = Instant::now();
        ops.iter().try_for_each(|(nccl, request, _)| {
            let message = &|| nccl.queue.timeout_message(request.kind, request.timeout());
            nccl.handle.wait_until_ready(Deadline { since, timeout: request.timeout(), message })
        })
    }

    fn submit(&self, request: &Request<'_>, done: Option<Completion>) -> Result<(), Error> {
        let _inside = self.origin.gpu.context.enter();
        Self::launch(vec![(self, request, self.begin(request, done)?)])
    }
}

/// Its sends and receives would race. Host memory is staged, so that can be in place.
fn overlap(request: &Request<'_>) -> Option<Error> {
    let Request { kind, input, output, .. } = request;
    let on_device = input.on_device() || matches!(input.place, Place::Raw);
    let in_place = on_device && input.bytes > 0 && input.address == output.address;
    let why = "the nccl backend cannot run alltoall in place in device memory";
    (*kind == OpKind::AllToAll && in_place).then(|| Error::new(ErrorKind::Unsupported, why))
}

impl Transport for Nccl {
    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    fn attach(&self, recorder: &Communicator) -> Result<(), Error> {
        self.queue.attach(recorder)
    }

    fn algos(&self, kind: OpKind) -> &'static [Algo] {
        if kind == OpKind::Other { &[] } else { &[Algo::Native] }
    }

    fn supports(&self, kind: OpKind, dtype: DType, _: ReduceOp) -> bool {
        !kind.reduces() || is_native(dtype)
    }

    fn run(&self, request: &Request<'_>) -> Result<(), Error> {
        self.submit(request, None)
    }

    fn start(&self, request: &Request<'_>, done: Completion) {
        // The `Work` gets the error.
        let _ = self.submit(request, Some(done));
    }

    fn run_group(&self, calls: &[(&dyn Transport, Request<'_>)]) -> Result<(), Error> {
        let _inside = self.origin.gpu.context.enter();
        let (mut ops, mut begun) = (Vec::with_capacity(calls.len()), Ok(()));
        for (transport, request) in calls {
            let nccl = downcast::<Self>(*transport);
            match nccl.begin(request, None) {
                Ok(submission) => ops.push((nccl, request, submission)),
                Err(error) => begun = begun.and(Err(error)),
            }
        }
        // Peers wait for the other ops whatever became of one.
        begun.and(Self::launch(ops))
    }

    fn refuse(&self, request: &Request<'_>, error: &Error) {
        self.queue.refuse(request, error);
    }

    fn alloc(&self, bytes: usize) -> Result<Arc<dyn Memory>, Error> {
        if self.origin.local_ranks == 1 {
            self.local_ranks.free_dropped();
        }
        let allocation = Arc::new(Allocation::zeroed(self.origin.gpu, bytes)?);
        Ok(Arc::new(DeviceMemory::new(&self.queue, allocation, None)))
    }

    fn synchronize(&self) -> Result<(), Error> {
        self.queue.synchronize()
    }

    fn split(
        &self,
        name: &str,
        color: Option<u32>,
        key: i64,
    ) -> Result<Option<Arc<dyn Transport>>, Error> {
        // NCCL splits only a communicator that has nothing in flight.
        self.queue.synchronize()?;
        let number = self.splits.fetch_add(1, Ordering::Relaxed);
        let Identity { id, rank, size, .. } = self.identity;
        let color = color.map(i64::from);
        let part = self.origin.set_up(name, |deadline| {
            let all = gather(&self.handle, size, [color.unwrap_or(-1), key], deadline)?;
            let mut ranks: Vec<_> =
                (0..size).filter(|&r| Some(all[r as usize][0]) == color).collect();
            ranks.sort_by_key(|&rank| all[rank as usize][1]);
            // NCCL's colors and keys are narrower than ours, so it gets the outcome instead.
            let new_rank = ranks.iter().position(|&member| member == rank).unwrap_or(0) as u32;
            let part = self.handle.split(ranks.first().copied(), new_rank, deadline)?;
            Ok(part.map(|handle| (handle, new_rank, ranks)))
        });
        let part = part.inspect_err(|error| self.queue.abort(error.clone()))?;
        let Some((handle, rank, ranks)) = part else { return Ok(None) };
        let id = stable_hash([id, number, ranks[0].into()].as_bytes());
        let everyone = self.identity.members.as_ref().expect("gathered when connecting");
        let members = ranks.iter().map(|&rank| everyone[rank as usize]).collect();
        Nccl::open(self.origin, handle, name, id, rank, members).map(Some)
    }

    fn abort(&self, error: Error) {
        self.queue.abort(error);
    }

    fn failure(&self) -> Option<Error> {
        self.queue.failure()
    }

    fn close(&self) {
        self.queue.close();
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        self.local_ranks.free_on_drop = self.queue.failure().is_none();
    }
}
