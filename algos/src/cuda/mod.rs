//! The `cuda` backend: our own kernel, among up to 8 ranks on one machine.
//!
//! The queue, the staging of host memory and the allocator also serve the `nccl` backend.

mod allocation;
mod gpu;
mod layout;
mod memory;
mod mesh;
mod monitor;
mod plan;
mod queue;
mod staging;
mod submission;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use collscope_model::{DType, OpKind, ReduceOp};
use collscope_profiler::Communicator;
use collscope_profiler::gpu::driver::{Event, Kernel, Stream, call, sys::CUdevice_attribute::*};
use parking_lot::Mutex;

use self::layout::{MAX_RANKS, MAX_THREADS, Params, WINDOW_BYTES};
use self::mesh::{Mesh, Shared, gather};
use self::monitor::Monitor;
use self::plan::{Limits, Plan};
use self::queue::OwnedStream;
use self::submission::Target;
#[cfg(feature = "nccl")]
pub(crate) use self::{
    allocation::{Allocation, LocalRanks},
    queue::{Engine, pause, span},
};
pub(crate) use self::{
    gpu::{Gpu, gpu_count, unavailable},
    memory::DeviceMemory,
    queue::Queue,
    submission::Submission,
};
use crate::host::{Host, Signature};
use crate::memory::{Memory, Region};
use crate::transport::{Completion, Identity, Request, Setup, Transport};
use crate::{Algo, Backend, Error, ErrorKind};

/// The most ops that a rank has in flight while it shares its context. A launch on a full stream
/// waits inside the driver, where it might hold up the very peers that the stream is waiting for.
const BACKLOG: u64 = 256;

pub(crate) fn connect(setup: &Setup) -> Result<Arc<dyn Transport>, Error> {
    let gpu = Gpu::for_rank(Backend::Cuda, setup)?;
    let size = setup.place()?.1;
    if size as usize > MAX_RANKS {
        let message = format!("the cuda backend takes at most {MAX_RANKS} ranks, not {size}");
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let kernel = load_kernel(gpu)?;
    let rendezvous = format!("{}/cuda", setup.rendezvous);
    let host = Arc::new(Host::connect(&Setup { rendezvous, ..setup.clone() })?);
    let (timeout, stream) = (setup.timeout, setup.stream);
    let origin = Origin { gpu, kernel, timeout, stream, owned_stream: None, sharers: 1 };
    Ok(Arc::new(Cuda::new(origin, host.clone(), &setup.name, host)?))
}

fn load_kernel(gpu: &'static Gpu) -> Result<Kernel, Error> {
    static LOADED: Mutex<Vec<(u32, Kernel)>> = Mutex::new(Vec::new());
    let mut loaded = LOADED.lock();
    if let Some(&(_, kernel)) = loaded.iter().find(|(ordinal, _)| *ordinal == gpu.ordinal) {
        return Ok(kernel);
    }
    let major = gpu.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    if major < 8 {
        let why = format!("GPU {} has compute capability {major}; it needs 8 or more", gpu.ordinal);
        return Err(unavailable(Backend::Cuda, why));
    }
    let _inside = gpu.context.enter_beside_captures()?;
    let [kernel] =
        Kernel::load(include_str!("kernels/collectives.ptx"), [c"collscope_collective"])?;
    loaded.push((gpu.ordinal, kernel));
    Ok(kernel)
}

/// What a communicator shares with those split from it.
#[derive(Clone)]
struct Origin {
    gpu: &'static Gpu,
    kernel: Kernel,
    timeout: Duration,
    stream: Option<u64>,
    /// Keeps that stream alive, if an ancestor made it.
    owned_stream: Option<Arc<OwnedStream>>,
    /// The ranks on this GPU, those of the other parts of a split included.
    sharers: u32,
}

/// The fields drop in this order: peers must see us gone before we wait for the device to free.
struct Cuda {
    queue: Arc<Queue>,
    monitor: Arc<Monitor>,
    /// All the ranks that are setting up together, until they have.
    connecting: Mutex<Option<Arc<Host>>>,
    /// The stream of the last op, and an event to order another stream after it.
    last: Mutex<(Stream, Event)>,
    window: Shared,
    mesh: Mesh,
    origin: Origin,
    identity: Identity,
    limits: Limits,
    one_context: bool,
    shares_context: bool,
}

impl Cuda {
    fn new(
        origin: Origin,
        host: Arc<Host>,
        name: &str,
        connecting: Arc<Host>,
    ) -> Result<Self, Error> {
        let made = Self::set_up(origin, host.clone(), name, connecting.clone());
        made.map_err(|error| connecting.fail(host.fail(error)))
    }

    fn set_up(
        mut origin: Origin,
        host: Arc<Host>,
        name: &str,
        all: Arc<Host>,
    ) -> Result<Self, Error> {
        let gpu = origin.gpu;
        let _inside = gpu.context.enter_beside_captures()?;
        let mut mesh = Mesh::connect(&host, gpu)?;
        origin.sharers = origin.sharers.max(mesh.ranks_on_gpu());
        let own = own_limits(&origin)?;
        let theirs = gather(&host, &[own.lanes, own.threads])?.into_iter();
        let limits =
            theirs.fold(own, |all, [lanes, threads]| all.within(Limits { lanes, threads }));
        if limits.lanes == 0 {
            return Err(unavailable(
                Backend::Cuda,
                "a GPU is too small for its ranks to run at once",
            ));
        }
        let slabs = limits.lanes as usize * limits.slab_bytes() as usize;
        let window = mesh.allocate_window(&host, WINDOW_BYTES + slabs)?;
        let monitor = Arc::new(Monitor::new(host.clone(), name, origin.timeout)?);
        let queue = Queue::new(gpu, name, origin.stream, monitor.clone())?;
        let (device, stream) = (Some(gpu.ordinal), Some(queue.stream.raw() as u64));
        if origin.sharers > 1 {
            // A rank's share of the GPU holds one kernel, so its splits use this stream too.
            origin.stream = stream;
            origin.owned_stream = origin.owned_stream.take().or(queue.owned_stream.clone());
        }
        let identity = Identity { device, stream, ..host.identity() };
        if identity.rank == 0 {
            check_hardware_queues(mesh.ranks_in_context());
        }
        let shares_context = mesh.ranks_in_context() > 1;
        let one_context = mesh.ranks_in_context() == identity.size;
        let (connecting, last) =
            (Mutex::new(Some(all)), Mutex::new((queue.stream, Event::untimed()?)));
        Ok(Self {
            queue,
            monitor,
            connecting,
            last,
            window,
            mesh,
            origin,
            identity,
            limits,
            one_context,
            shares_context,
        })
    }

    #[inline]
    fn submit(&self, request: &Request<'_>, done: Option<Completion>) -> Result<(), Error> {
        let (_inside, target) = match self.queue.enter(request) {
            Ok(found) => found,
            Err(error) => return Err(self.queue.break_at(request, error, done)),
        };
        if let Some(error) = self.queue.objection(request, target, done.is_some()) {
            self.refuse_on(target, request, &error);
            done.into_iter().for_each(|done| done.finish(Err(error.clone())));
            return Err(error);
        }
        if self.shares_context && !target.capturing {
            self.queue.limit_backlog(BACKLOG);
        }
        let submission = self.queue.open(request, target, true, done)?;
        let (count, width) = (request.count as u64, request.dtype.size() as u64);
        let plan =
            Plan::new(request.kind, request.algo, count, width, self.identity.size, self.limits);
        let launched = self.launch(request, &submission, plan, Signature::of(request));
        submission.close(launched).wait()
    }

    /// Launches a barrier that carries the refusal. If every rank refused the same call it
    /// passes; otherwise the ranks learn that they disagree.
    #[cold]
    fn refuse_on(&self, target: Target, request: &Request<'_>, error: &Error) {
        let request = &Request { input: Region::EMPTY, output: Region::EMPTY, ..*request };
        if target.capturing {
            return;
        }
        if let Ok(submission) = self.queue.open(request, target, true, None) {
            let signature = Signature::of(request).refused();
            let launched = self.launch(request, &submission, Plan::BARRIER, signature);
            submission.close_refused(launched, error);
        }
    }

    #[inline]
    fn launch(
        &self,
        request: &Request<'_>,
        submission: &Submission<'_>,
        plan: Plan,
        signature: Signature,
    ) -> Result<(), Error> {
        if let Some(ticket) = submission.ticket {
            self.follow_last_op(submission.stream, ticket)?;
        }
        let [input, output] = self.offered_buffers(request, submission);
        let params = Params {
            window: self.window.ours_to_theirs,
            input,
            output,
            status: self.monitor.status_address(),
            report: submission.report(),
            call: signature.0,
            count: request.count as u64,
            ticket: submission.ticket.unwrap_or(0),
            lane_count: plan.lane_count,
            slab_bytes: self.limits.slab_bytes(),
            rank: self.identity.rank,
            size: self.identity.size,
            root: request.peer,
            program: plan.program,
            dtype: request.dtype.code().into(),
            dtype_bytes: request.dtype.size() as u32,
            reduction: request.reduction.code().into(),
        };
        let grid = (plan.lanes, self.limits.threads);
        // SAFETY: the buffers have the op's sizes and outlive it, and the plan fits the window.
        Ok(unsafe { self.origin.kernel.launch(submission.stream, grid, &params) }?)
    }

    /// A communicator's kernels share its counters, so they must run one at a time.
    #[inline]
    fn follow_last_op(&self, stream: Stream, ticket: u64) -> Result<(), Error> {
        let (last, event) = &mut *self.last.lock();
        // A stream whose ops have finished may be gone.
        if *last != stream && queue::Engine::finished(&*self.monitor) + 1 < ticket {
            if last.is_capturing()? {
                self.queue.wait_for(ticket - 1)?;
            } else {
                event.record(*last)?;
                event.hold_back(stream)?;
            }
        }
        *last = stream;
        Ok(())
    }

    /// The input and the output as each rank addresses them. Peers get both or neither.
    #[inline]
    fn offered_buffers(&self, request: &Request<'_>, at: &Submission<'_>) -> [[u64; MAX_RANKS]; 2] {
        let output = (&request.output, at.output);
        // A broadcast has an input only on its root.
        let input = if request.input.bytes == 0 { output } else { (&request.input, at.input) };
        let everywhere = |(region, address): (&Region<'_>, u64)| {
            if self.one_context {
                return Some([address; MAX_RANKS]);
            }
            let memory = DeviceMemory::of(region)?;
            let (_, bases) = memory.mapped.filter(|(comm, _)| *comm == self.identity.id)?;
            Some(bases.map(|base| base + (address - memory.address())))
        };
        if let (Some(input), Some(output)) = (everywhere(input), everywhere(output)) {
            return [input, output];
        }
        let mut private = [[0; MAX_RANKS]; 2];
        let rank = self.identity.rank as usize;
        (private[0][rank], private[1][rank]) = (input.1, output.1);
        private
    }
}

fn own_limits(&Origin { gpu, kernel, sharers, .. }: &Origin) -> Result<Limits, Error> {
    let threads = gpu.attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?.min(MAX_THREADS);
    let (mut each, function) = (0, kernel.raw());
    // SAFETY: the pointer is valid, and the kernel is loaded.
    unsafe {
        call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut each, function, threads as i32, 0))?;
    }
    let resident = each as u32 * gpu.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    Ok(Limits::for_gpu(resident, threads, sharers))
}

/// Streams that share one of the GPU's queues can hold up each other's kernels.
fn check_hardware_queues(ranks: u32) {
    const VARIABLE: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
    let queues = std::env::var(VARIABLE).ok().and_then(|text| text.trim().parse().ok());
    // The profiler and the copies have a stream each.
    if ranks > 1 && ranks + 2 > queues.unwrap_or(8) {
        log::warn!("{ranks} ranks share a GPU and may block each other: set {VARIABLE}=32");
    }
}

impl Transport for Cuda {
    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    fn attach(&self, recorder: &Communicator) -> Result<(), Error> {
        let connecting = self.connecting.lock().take().expect("attached once");
        self.queue
            .attach(recorder)
            .map_err(|error| connecting.fail(self.monitor.host.fail(error)))?;
        // No rank may launch while another still loads or allocates, which waits for the device.
        gather(&connecting, &0u8).map(drop)
    }

    fn algos(&self, kind: OpKind) -> &'static [Algo] {
        match kind {
            OpKind::AllReduce | OpKind::AllGather => &[Algo::Direct, Algo::Ring],
            OpKind::ReduceScatter | OpKind::Broadcast | OpKind::Barrier => &[Algo::Direct],
            _ => &[],
        }
    }

    fn supports(&self, kind: OpKind, dtype: DType, _: ReduceOp) -> bool {
        !kind.reduces() || dtype.code() <= DType::BF16.code()
    }

    fn run(&self, request: &Request<'_>) -> Result<(), Error> {
        self.submit(request, None)
    }

    fn start(&self, request: &Request<'_>, done: Completion) {
        // The `Work` gets the error.
        let _ = self.submit(request, Some(done));
    }

    fn refuse(&self, request: &Request<'_>, error: &Error) {
        match self.queue.enter(request) {
            Ok((_inside, target)) => self.refuse_on(target, request, error),
            Err(error) => drop(self.queue.break_at(request, error, None)),
        }
    }

    fn alloc(&self, bytes: usize) -> Result<Arc<dyn Memory>, Error> {
        let Shared { own, theirs_to_ours, .. } = self.mesh.allocate(&self.monitor.host, bytes)?;
        Ok(Arc::new(DeviceMemory::new(&self.queue, own, Some((self.identity.id, theirs_to_ours)))))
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
        let all = &self.monitor.host;
        let Some(part) = all.split(name, color, key)? else {
            return gather(all, &0u8).map(|_| None);
        };
        let host = (part as Arc<dyn Any + Send + Sync>).downcast().expect("a part of a host");
        Ok(Some(Arc::new(Self::new(self.origin.clone(), host, name, all.clone())?)))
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

impl Drop for Cuda {
    fn drop(&mut self) {
        self.mesh.local_ranks.free_on_drop = self.queue.failure().is_none();
    }
}
