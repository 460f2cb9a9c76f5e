//! The `host` backend: collectives over shared memory.
//!
//! | Layer | Modules |
//! |---|---|
//! | Memory that ranks share | `connect`, `arena`, `heap`, `segment`, `endpoint` |
//! | An op's life | `task`, `drive`, `worker`, `wait`, `trouble` |
//! | Algorithms | `collective`, `transfer`, `signature`, `simd` |

mod arena;
mod collective;
mod connect;
mod drive;
mod endpoint;
mod heap;
mod segment;
mod signature;
mod simd;
mod sys;
mod task;
mod transfer;
mod trouble;
mod wait;
mod worker;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use collscope_model::{DType, OpKind, ReduceOp};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::collective::quick;
use self::drive::{Batch, run_alone};
use self::endpoint::Endpoint;
use self::segment::Segment;
#[cfg_attr(not(feature = "cuda"), allow(unused_imports))]
pub(crate) use self::signature::{Signature, mismatch, ranks_text};
use self::simd::{Reducer, Span};
use self::task::{Args, Rare, Task};
use self::worker::{Job, Worker};
use crate::id::random_id;
use crate::memory::Memory;
use crate::transport::{Completion, Identity, Request, Setup, Transport, downcast, fail_op};
use crate::{Algo, Error, ErrorKind};

pub(crate) const MAX_RANKS: usize = 64;

/// Beside a signature: the slot says where the rank's buffers are, and holds no data.
const SHARED: u64 = 1 << 63;

/// Below this many bytes, staging costs less than the second barrier that sharing needs.
const SHARE_FROM: usize = 16 << 10;

pub(crate) struct Host {
    end: Arc<Endpoint>,
    id: u64,
    worker: OnceLock<Result<Worker, Error>>,
}

/// What each rank tells the others when they have met.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Introduction {
    /// Rank 0's becomes the communicator's.
    id: u64,
    global_rank: u64,
    cpus: [u8; 128],
}

/// What each rank asks of a split.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SplitArgs {
    /// Negative for none.
    color: i64,
    key: i64,
}

impl Host {
    /// Meets the other ranks on this machine. Other backends use it to set themselves up.
    pub fn connect(setup: &Setup) -> Result<Self, Error> {
        let start = Instant::now();
        let mut end = connect::meet(setup)?;
        let global_rank = setup.global_rank.map_or(end.rank as u64, u64::from);
        let own = Introduction { id: random_id(), global_rank, cpus: sys::allowed_cpus() };
        let all = exchange(&end, &own, Purpose::Connect { start, limit: setup.connect_timeout })?;
        let allowed = |byte: usize| all.iter().fold(0, |bits, rank| bits | rank.cpus[byte]);
        let cpus: u32 = (0..own.cpus.len()).map(|byte| allowed(byte).count_ones()).sum();
        end.pace.crowded = end.size > cpus as usize && !setup.always_spin;
        Ok(Self::new(end, all[0].id, all.iter().map(|rank| rank.global_rank as u32).collect()))
    }

    fn new(mut end: Endpoint, id: u64, members: Vec<u32>) -> Self {
        end.members = members;
        Self { end: Arc::new(end), id, worker: OnceLock::new() }
    }

    /// # Safety
    ///
    /// The request's buffers must stay borrowed until the task has ended.
    #[inline]
    unsafe fn task(&self, request: &Request<'_>, alone: bool) -> Task<'_> {
        // SAFETY: the caller's promise.
        let args = unsafe { Args::of(request) };
        let ticket = self.end.take_ticket(&args);
        Task::new(&self.end, args, ticket, Some(request.begin()), alone)
    }

    /// Out of line, so that the quick path does not pay for a task's stack frame.
    #[inline(never)]
    unsafe fn run_task(&self, request: &Request<'_>) -> Result<(), Error> {
        // SAFETY: the caller's promise, as in `task`.
        run_alone(&unsafe { self.task(request, true) })
    }

    fn worker(&self) -> Option<&Worker> {
        self.worker.get()?.as_ref().ok()
    }
}

/// The control plane of the backends that move their data in other ways.
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
impl Host {
    /// An allgather that leaves no record.
    pub fn exchange(&self, mine: &[u8]) -> Result<Vec<u8>, Error> {
        exchange_bytes(&self.end, mine, Purpose::SetUp)
    }

    /// Whether a rank has died or dropped its end. Costs a system call.
    pub fn is_gone(&self, rank: u32) -> bool {
        self.end.segment.member(rank as usize).closed.load(SeqCst)
            || self.end.is_dead(rank as usize)
    }

    /// Offers a cause of failure to all ranks, and returns the first that any has offered.
    pub fn fail(&self, error: Error) -> Error {
        self.end.fail(&error)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Connect { start: Instant, limit: Duration },
    Split,
    SetUp,
}

fn exchange<T>(end: &Endpoint, own: &T, purpose: Purpose) -> Result<Vec<T>, Error>
where
    T: FromBytes + IntoBytes + Immutable,
{
    let all = exchange_bytes(end, own.as_bytes(), purpose)?;
    let read = |bytes| T::read_from_bytes(bytes).expect("a chunk of its size");
    Ok(all.chunks_exact(size_of::<T>()).map(read).collect())
}

fn exchange_bytes(end: &Endpoint, own: &[u8], purpose: Purpose) -> Result<Vec<u8>, Error> {
    let mut all = vec![0; own.len() * end.size];
    let mut args = Args {
        kind: OpKind::Other,
        dtype: DType::U8,
        reduction: ReduceOp::Sum,
        algo: Algo::Direct,
        peer: 0,
        block: own.len(),
        // SAFETY: it outlives the task, and an input is only read.
        input: unsafe { Span::new(own.as_ptr().cast_mut(), own.len()) },
        // SAFETY: it outlives the task, and is not otherwise used meanwhile.
        output: unsafe { Span::new(all.as_mut_ptr(), all.len()) },
        signature: Signature::internal(own.len(), purpose == Purpose::Split),
        timeout: None,
        rare: None,
    };
    let mut since = None;
    if let Purpose::Connect { start, limit } = purpose {
        (args.timeout, args.rare) = (Some(limit), Some(Box::new(Rare::Connecting)));
        since = Some(sys::now().saturating_sub(start.elapsed()));
    }
    let ticket = end.take_ticket(&args);
    let task = Task::new(end, args, ticket, None, true);
    task.since.set(since);
    run_alone(&task)?;
    end.unrecorded.fetch_add(1, Relaxed);
    Ok(all)
}

impl Transport for Host {
    fn identity(&self) -> Identity {
        let (rank, size, members) =
            (self.end.rank as u32, self.end.size as u32, self.end.members.clone());
        Identity { id: self.id, rank, size, device: None, members: Some(members), stream: None }
    }

    fn algos(&self, kind: OpKind) -> &'static [Algo] {
        collective::algos(kind)
    }

    fn supports(&self, kind: OpKind, dtype: DType, reduction: ReduceOp) -> bool {
        !kind.reduces() || Reducer::new(dtype, reduction, 1).is_some()
    }

    fn run(&self, request: &Request<'_>) -> Result<(), Error> {
        // SAFETY: the op ends before this returns.
        unsafe {
            if quick::suits(&self.end, request) {
                quick::run(&self.end, request)
            } else {
                self.run_task(request)
            }
        }
    }

    fn start(&self, request: &Request<'_>, done: Completion) {
        let worker = match self.worker.get_or_init(|| Worker::spawn(self.end.clone())) {
            Ok(worker) => worker,
            Err(error) => {
                let first = self.end.fail(error);
                fail_op(request.begin(), &first);
                return done.finish(Err(first));
            }
        };
        // SAFETY: `done` keeps the buffers, and the worker finishes it after the task has ended.
        let args = unsafe { Args::of(request) };
        let ticket = self.end.take_ticket(&args);
        worker.submit(Job { args, ticket, op: request.begin(), issued: sys::now(), done });
    }

    fn run_group(&self, calls: &[(&dyn Transport, Request<'_>)]) -> Result<(), Error> {
        let mut batch = Batch::new();
        for (transport, request) in calls {
            // SAFETY: every task ends before this returns.
            batch.push(unsafe { downcast::<Self>(*transport).task(request, false) }, ());
        }
        let mut first_error = None;
        while !batch.is_empty() {
            batch.turn(None, |(), outcome| first_error = first_error.take().or(outcome.err()));
        }
        first_error.map_or(Ok(()), Err)
    }

    fn refuse(&self, request: &Request<'_>, error: &Error) {
        // SAFETY: a refusal touches no buffer.
        let mut args = unsafe { Args::of(request) };
        args.rare = Some(Box::new(Rare::Refusal(error.clone())));
        let ticket = self.end.take_ticket(&args);
        request.begin().refuse(error.code());
        // The caller is told of its own fault; the next call reports any other.
        let _ = run_alone(&Task::new(&self.end, args, ticket, None, true));
    }

    fn alloc(&self, bytes: usize) -> Result<Arc<dyn Memory>, Error> {
        Ok(Arc::new(heap::Block::new(&self.end.arena, bytes)?))
    }

    fn synchronize(&self) -> Result<(), Error> {
        if let Some(worker) = self.worker() {
            worker.drain();
        }
        // A later op of a faster rank may have failed already, which is not this rank's news yet.
        self.failure().filter(|_| self.end.me().stopped.load(SeqCst)).map_or(Ok(()), Err)
    }

    fn split(
        &self,
        name: &str,
        color: Option<u32>,
        key: i64,
    ) -> Result<Option<Arc<dyn Transport>>, Error> {
        let (end, color) = (&*self.end, color.map_or(-1, i64::from));
        let all = exchange(end, &SplitArgs { color, key }, Purpose::Split)?;
        let mut ranks: Vec<usize> = (0..end.size).filter(|&r| all[r].color == color).collect();
        ranks.sort_by_key(|&rank| all[rank].key);
        let leads = color >= 0 && ranks[0] == end.rank;
        let offset = if leads { Segment::reserve(&end.arena, ranks.len()) } else { Ok(0) };
        let offset = offset.map_err(|error| end.fail(&error))?;
        let offset = exchange(end, &offset, Purpose::Split)?[ranks[0]];
        if color < 0 {
            return Ok(None);
        }
        let rank = ranks.iter().position(|&rank| rank == end.rank).expect("it has its own color");
        let arena_ranks = ranks.iter().map(|&rank| end.arena_ranks[rank]).collect();
        let name = if name.is_empty() { format!("{}/{color}", end.name) } else { name.into() };
        let mut child =
            Endpoint::join(end.arena.clone(), offset, rank, arena_ranks, &name, end.timeout)?;
        child.pace.crowded = end.pace.crowded;
        let mut id = DefaultHasher::new();
        (self.id, offset).hash(&mut id);
        let members = ranks.iter().map(|&rank| end.members[rank]).collect();
        Ok(Some(Arc::new(Self::new(child, id.finish(), members))))
    }

    fn abort(&self, error: Error) {
        // Every waiting op keeps its own time, and can say whom it waits for. The watchdog's
        // echo of a failure here must not end the earlier ops that can finish.
        let echo = error.kind() != ErrorKind::Aborted && self.end.segment.has_failed();
        if error.kind() != ErrorKind::Timeout && !echo {
            self.end.fail(&error);
        }
    }

    fn failure(&self) -> Option<Error> {
        self.end.failure()
    }

    fn close(&self) {
        if let (Some(worker), false) = (self.worker(), self.end.arena.file.is_inherited()) {
            worker.drain();
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        match self.worker.take() {
            // The thread was not copied into this forked child.
            Some(worker) if self.end.arena.file.is_inherited() => std::mem::forget(worker),
            Some(Ok(worker)) => worker.close(),
            _ => {}
        }
    }
}
