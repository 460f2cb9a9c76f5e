//! What an application does with CUDA, as tests need it.

use std::ffi::c_void;
use std::ptr::{from_mut, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use collscope_profiler::gpu::driver::{
    Context, Entered, Kernel, Mapped, Stream, call, status, sys,
};

/// Makes device 0's primary context current.
pub fn enter() -> Entered {
    Context::primary(0).unwrap().enter().unwrap()
}

pub fn stream_of(raw: u64) -> Stream {
    // SAFETY: tests keep their streams alive.
    unsafe { Stream::from_raw(raw) }
}

/// A kernel on device 0 that runs for a given time, or until it is let go.
pub struct Spinner {
    kernel: Kernel,
    /// The gate, and the length of the last run.
    words: Mapped<[AtomicU64; 2]>,
}

impl Spinner {
    /// Call it before anything waits on the GPU: the first call loads a module.
    pub fn get() -> &'static Self {
        static SPINNER: OnceLock<Spinner> = OnceLock::new();
        SPINNER.get_or_init(|| {
            let _inside = enter();
            let [kernel] = Kernel::load(include_str!("kernels.ptx"), [c"test_spin"]).unwrap();
            // SAFETY: the words are atomics.
            Self { kernel, words: unsafe { Mapped::new() }.unwrap() }
        })
    }

    fn launch(&self, stream: Stream, length: Duration, mut gate: u64) {
        let (mut ns, mut out) = (length.as_nanos() as u64, self.words.address_of(&self.words[1]));
        let mut arguments = [&mut ns, &mut gate, &mut out].map(|it| from_mut(it).cast::<c_void>());
        let (kernel, stream, list) = (self.kernel.raw(), stream.raw(), arguments.as_mut_ptr());
        let _inside = enter();
        // SAFETY: these are the kernel's parameters.
        unsafe { call!(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, list, null_mut())) }
            .unwrap();
    }

    pub fn spin(&self, stream: Stream, length: Duration) {
        self.launch(stream, length, 0);
    }

    /// How long the last kernel ran, by the GPU's own clock.
    pub fn last_length(&self) -> Duration {
        Duration::from_nanos(self.words[1].load(SeqCst))
    }

    /// Holds the stream up until the gate is dropped.
    pub fn block(&self, stream: Stream) -> Gate<'_> {
        self.words[0].store(0, SeqCst);
        self.launch(stream, Duration::from_secs(60), self.words.address_of(&self.words[0]));
        Gate(self)
    }
}

pub struct Gate<'a>(&'a Spinner);

impl Drop for Gate<'_> {
    fn drop(&mut self) {
        self.0.words[0].store(1, SeqCst);
    }
}

/// An executable graph.
pub struct Graph(usize);

impl Graph {
    /// Captures in the mode in which a careless call on any thread spoils the capture.
    pub fn capture(stream: Stream, work: impl FnOnce()) -> Self {
        Self::capture_in(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL, stream, work)
    }

    /// For ranks that are threads, and so capture while others are still setting up.
    pub fn capture_locally(stream: Stream, work: impl FnOnce()) -> Self {
        Self::capture_in(
            sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
            stream,
            work,
        )
    }

    fn capture_in(mode: sys::CUstreamCaptureMode, stream: Stream, work: impl FnOnce()) -> Self {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: the stream is alive, and the pointers are valid.
        unsafe {
            call!(cuStreamBeginCapture_v2(stream.raw(), mode)).unwrap();
            work();
            call!(cuStreamEndCapture(stream.raw(), &mut graph)).expect("the capture is intact");
            call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)).unwrap();
            call!(cuGraphUpload(executable, stream.raw())).unwrap();
            call!(cuGraphDestroy(graph)).unwrap();
        }
        Self(executable as usize)
    }

    pub fn launch(&self, stream: Stream) {
        // SAFETY: both are alive.
        unsafe { call!(cuGraphLaunch(self.0 as _, stream.raw())) }.unwrap();
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { status!(cuGraphExecDestroy(self.0 as _)) };
    }
}

/// Reads device 0's memory, whatever has happened to the communicator that owns it.
pub fn read<T: Clone + Default>(address: u64, len: usize) -> Vec<T> {
    let (_inside, mut values) = (enter(), vec![T::default(); len]);
    let (to, bytes) = (values.as_mut_ptr().cast(), size_of_val(values.as_slice()));
    // SAFETY: the vector has room, and the driver checks the address.
    unsafe { call!(cuMemcpyDtoHAsync_v2(to, address, bytes, null_mut())) }.unwrap();
    stream_of(0).synchronize().unwrap();
    values
}
