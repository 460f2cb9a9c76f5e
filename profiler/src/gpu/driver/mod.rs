//! The CUDA driver's contexts, streams, events and kernels.
//!
//! cudarc's safe layer is not used: it synchronizes in calls that must not wait, and gives every
//! allocation events of its own.

mod calls;

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::ptr::{self, NonNull};

pub use cudarc::driver::sys;

pub use self::calls::{Symbol, Wrapper, call, check, load, status};
use super::error::GpuError;

/// The result of a query, to which "not ready" is an answer.
fn ready(function: &str, code: i32) -> Result<bool, GpuError> {
    let not_ready = sys::CUresult::CUDA_ERROR_NOT_READY as i32;
    if code == not_ready { Ok(false) } else { check(function, code).map(|()| true) }
}

/// A context that is never destroyed while we use it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Context(usize);

impl Context {
    /// The calling thread's.
    pub fn current() -> Result<Self, GpuError> {
        load()?;
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is valid.
        unsafe { call!(cuCtxGetCurrent(&mut context))? };
        if context.is_null() {
            return Err(GpuError::new(0, "this thread has no current CUDA context"));
        }
        Ok(Self(context as usize))
    }

    /// The one that the CUDA runtime uses for a device. It is retained for the process's life.
    pub fn primary(device: sys::CUdevice) -> Result<Self, GpuError> {
        load()?;
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is valid, and the driver checks the device.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, device))? };
        Ok(Self(context as usize))
    }

    /// The driver's handle.
    pub fn raw(self) -> sys::CUcontext {
        self.0 as _
    }

    /// Unlike the handle, never that of another context of the process.
    pub fn id(self) -> Result<u64, GpuError> {
        let mut id = 0;
        // SAFETY: the context is alive.
        unsafe { call!(cuCtxGetId(self.raw(), &mut id))? };
        Ok(id)
    }

    /// Makes it current until the guard drops.
    #[inline]
    pub fn enter(self) -> Result<Entered, GpuError> {
        let mut current = ptr::null_mut();
        // SAFETY: the context is alive.
        unsafe {
            call!(cuCtxGetCurrent(&mut current))?;
            if current != self.raw() {
                call!(cuCtxPushCurrent_v2(self.raw()))?;
            }
        }
        Ok(Entered { pushed: current != self.raw(), on_this_thread: PhantomData })
    }

    /// As [`enter`](Self::enter), for queries and allocations: these would otherwise invalidate
    /// a graph capture in progress on any thread.
    pub fn enter_beside_captures(self) -> Result<(Entered, Relaxed), GpuError> {
        let entered = self.enter()?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is valid.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode))? };
        Ok((entered, Relaxed(mode, PhantomData)))
    }
}

/// Restores the thread's context.
#[must_use]
pub struct Entered {
    pushed: bool,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: it pops what `enter` pushed on this thread.
            unsafe { status!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
        }
    }
}

/// Restores the thread's capture mode.
#[must_use]
pub struct Relaxed(sys::CUstreamCaptureMode, PhantomData<*const ()>);

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the pointer is valid.
        unsafe { status!(cuThreadExchangeStreamCaptureMode(&mut self.0)) };
    }
}

/// A stream of the current context, which this handle does not own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stream(u64);

impl Stream {
    /// # Safety
    ///
    /// The stream must stay alive for as long as the handle is used.
    pub unsafe fn from_raw(stream: u64) -> Self {
        Self(stream)
    }

    /// A new stream that does not wait for the default stream.
    pub fn create() -> Result<Self, GpuError> {
        let mut stream = ptr::null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is valid.
        unsafe { call!(cuStreamCreate(&mut stream, flags))? };
        Ok(Self(stream as u64))
    }

    /// The driver's handle.
    pub fn raw(self) -> sys::CUstream {
        self.0 as _
    }

    /// Whether work goes into a graph rather than to the device.
    #[inline]
    pub fn is_capturing(self) -> Result<bool, GpuError> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamIsCapturing(self.raw(), &mut status))? };
        Ok(status != none)
    }

    /// Whether all its work is done. A kernel's fault anywhere in the context shows as an error.
    pub fn is_idle(self) -> Result<bool, GpuError> {
        // SAFETY: the stream is alive.
        ready("cuStreamQuery", unsafe { status!(cuStreamQuery(self.raw())) })
    }

    /// Waits for all its work.
    pub fn synchronize(self) -> Result<(), GpuError> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.raw())) }
    }
}

/// An event of the current context.
pub struct Event(usize);

impl Event {
    /// An event that records the time, which costs several times more than one that does not.
    pub fn timed() -> Result<Self, GpuError> {
        Self::create(sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    /// An event that only orders work.
    pub fn untimed() -> Result<Self, GpuError> {
        Self::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    fn create(flags: sys::CUevent_flags) -> Result<Self, GpuError> {
        let mut event = ptr::null_mut();
        // SAFETY: the pointer is valid.
        unsafe { call!(cuEventCreate(&mut event, flags as u32))? };
        Ok(Self(event as usize))
    }

    /// Makes the event stand for the stream's work so far.
    pub fn record(&self, stream: Stream) -> Result<(), GpuError> {
        // SAFETY: both are alive.
        unsafe { call!(cuEventRecord(self.0 as _, stream.raw())) }
    }

    /// Makes the stream's later work wait for the event.
    pub fn hold_back(&self, stream: Stream) -> Result<(), GpuError> {
        // SAFETY: both are alive.
        unsafe { call!(cuStreamWaitEvent(stream.raw(), self.0 as _, 0)) }
    }

    /// Never waits.
    pub fn is_done(&self) -> Result<bool, GpuError> {
        // SAFETY: the event is alive.
        ready("cuEventQuery", unsafe { status!(cuEventQuery(self.0 as _)) })
    }

    /// The time from `origin`, which may be negative. Both must be done; it never waits.
    pub fn ns_since(&self, origin: &Event) -> Result<i64, GpuError> {
        let mut ms = 0.0;
        // SAFETY: both are alive.
        unsafe { call!(cuEventElapsedTime(&mut ms, origin.0 as _, self.0 as _))? };
        Ok((f64::from(ms) * 1e6).round() as i64)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: we own the event. The driver lets a pending one finish first.
        unsafe { status!(cuEventDestroy_v2(self.0 as _)) };
    }
}

/// Zeroed host memory that kernels can address. It is never freed, because freeing waits for the
/// whole device, and a graph may still hold the address: keep it for reuse instead.
pub struct Mapped<T> {
    host: NonNull<T>,
    device: u64,
}

// SAFETY: it gives out only shared references.
unsafe impl<T: Sync> Send for Mapped<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Mapped<T> {}

impl<T> Mapped<T> {
    /// # Safety
    ///
    /// `T` must be made of atomic integers.
    pub unsafe fn new() -> Result<Self, GpuError> {
        let (mut host, mut device) = (ptr::null_mut(), 0);
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the pointers are valid, and the allocation has room for a `T`.
        unsafe {
            call!(cuMemHostAlloc(&mut host, size_of::<T>(), flags))?;
            host.write_bytes(0, size_of::<T>());
            call!(cuMemHostGetDevicePointer_v2(&mut device, host, 0))?;
        }
        Ok(Self { host: NonNull::new(host.cast()).expect("the allocation succeeded"), device })
    }

    /// The device's address for a part of it.
    pub fn address_of<F>(&self, part: &F) -> u64 {
        self.device + (ptr::from_ref(part).addr() - self.host.addr().get()) as u64
    }
}

impl<T> Clone for Mapped<T> {
    fn clone(&self) -> Self {
        Self { host: self.host, device: self.device }
    }
}

impl<T> std::ops::Deref for Mapped<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the memory is initialised, page-aligned and never freed.
        unsafe { self.host.as_ref() }
    }
}

/// A kernel of the current context. Its module is never unloaded.
#[derive(Clone, Copy)]
pub struct Kernel(usize);

impl Kernel {
    /// Compiles PTX and loads these kernels at once. The driver would otherwise load each at its
    /// first launch, which may wait for kernels that are waiting for that very launch.
    pub fn load<const N: usize>(ptx: &str, names: [&CStr; N]) -> Result<[Self; N], GpuError> {
        let text = [ptx.as_bytes(), b"\0"].concat();
        let mut module = ptr::null_mut();
        // SAFETY: the text ends in a nul.
        unsafe { call!(cuModuleLoadData(&mut module, text.as_ptr().cast()))? };
        let mut kernels = [Self(0); N];
        for (kernel, name) in kernels.iter_mut().zip(names) {
            let mut function = ptr::null_mut();
            // SAFETY: the module was just loaded.
            unsafe { call!(cuModuleGetFunction(&mut function, module, name.as_ptr()))? };
            *kernel = Self(function as usize);
        }
        Ok(kernels)
    }

    /// The driver's handle.
    pub fn raw(self) -> sys::CUfunction {
        self.0 as _
    }

    /// Launches a kernel that has one parameter.
    ///
    /// # Safety
    ///
    /// `A` must have the parameter's layout, and the kernel must be sound with this value.
    #[inline]
    pub unsafe fn launch<A>(
        self,
        stream: Stream,
        (blocks, threads): (u32, u32),
        argument: &A,
    ) -> Result<(), GpuError> {
        let mut arguments = [ptr::from_ref(argument).cast_mut().cast::<c_void>()];
        let (function, stream, list) = (self.raw(), stream.raw(), arguments.as_mut_ptr());
        let none = ptr::null_mut();
        // SAFETY: the caller's promise. The driver copies the argument.
        unsafe {
            call!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, list, none))
        }
    }
}
