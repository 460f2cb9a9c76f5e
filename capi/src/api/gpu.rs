//! Timing of ops that run on a CUDA stream.

use std::ffi::{c_char, c_void};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use collscope_profiler::gpu::{GpuOp, GpuTimer};
use collscope_profiler::resident::guarded;
use parking_lot::Mutex;

use super::comm::collscope_comm;
use super::ffi;
use super::op_args::collscope_op_args;

/// An op between `collscope_gpu_begin` and the end of its launch. 0 is none.
pub type collscope_gpu_op = u64;

/// Times one communicator's ops on the streams of one CUDA context. Any thread may use it.
pub struct collscope_gpu_timer {
    /// They borrow `timer`, and so come first, to be dropped first.
    launching: Mutex<Vec<(collscope_gpu_op, GpuOp<'static>)>>,
    timer: GpuTimer,
    comm: *const collscope_comm,
    begun: AtomicU64,
}

/// Makes a timer for the thread's current CUDA context. It allocates, which may wait for the GPU,
/// so call it while the communicator is set up. Both must outlive it.
///
/// Gives null without a driver or a context, and `collscope_last_error` says why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_gpu_timer_create(
    comm: *const collscope_comm,
) -> *mut collscope_gpu_timer {
    let create = || {
        // SAFETY: the header's rules.
        let timer = ffi::or_last_error(GpuTimer::new(&unsafe { comm.as_ref() }?.inner))?;
        let (launching, begun) = (Mutex::new(Vec::with_capacity(16)), AtomicU64::new(0));
        Some(Box::into_raw(Box::new(collscope_gpu_timer { launching, timer, comm, begun })))
    };
    guarded(create).flatten().unwrap_or_default()
}

/// Frees a timer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_gpu_timer_destroy(timer: *mut collscope_gpu_timer) {
    // SAFETY: it came from `collscope_gpu_timer_create`.
    if let Some(alive) = unsafe { timer.as_ref() } {
        guarded(|| alive.launching.lock().clear());
        // SAFETY: likewise, and nothing borrows it any more.
        guarded(|| drop(unsafe { Box::from_raw(timer) }));
    }
}

/// Begins an op on a `cudaStream_t` or `CUstream`, which may be capturing a graph. Launch it, and
/// then call `collscope_gpu_end`. The ops of a group are all begun, then launched, then all ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_gpu_begin(
    timer: *const collscope_gpu_timer,
    args: *const collscope_op_args,
    stream: *mut c_void,
) -> collscope_gpu_op {
    // SAFETY: the header's rules. The op is dropped before the timer that it borrows.
    let begin = || unsafe {
        let timer: &'static collscope_gpu_timer = timer.as_ref()?;
        let args = ffi::read_struct(args, "collscope_op_args")?;
        let op = match args.op(&*timer.comm) {
            (op, Some(group)) => timer.timer.begin_in(group, op, stream.addr() as u64),
            (op, None) => timer.timer.begin(op, stream.addr() as u64),
        };
        let handle = timer.begun.fetch_add(1, Relaxed) + 1;
        timer.launching.lock().push((handle, op));
        Some(handle)
    };
    guarded(begin).flatten().unwrap_or(0)
}

unsafe fn end(
    timer: *const collscope_gpu_timer,
    op: collscope_gpu_op,
    how: impl FnOnce(GpuOp<'_>),
) {
    let take = || {
        // SAFETY: the header's rules.
        let mut launching = unsafe { timer.as_ref() }?.launching.lock();
        let at = launching.iter().position(|&(handle, _)| handle == op)?;
        Some(launching.remove(at).1)
    };
    guarded(|| take().map(how));
}

/// All of the op's work is on the stream. It finishes when the stream gets here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_gpu_end(
    timer: *const collscope_gpu_timer,
    op: collscope_gpu_op,
) {
    // SAFETY: the header's rules.
    unsafe { end(timer, op, |op| op.end()) }
}

/// The launch failed. The op's result is `COLLSCOPE_COMM_ERROR`, with the library's own code.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_gpu_fail(
    timer: *const collscope_gpu_timer,
    op: collscope_gpu_op,
    code: i32,
    message: *const c_char,
) {
    // SAFETY: the header's rules.
    unsafe { end(timer, op, |op| op.fail(code, &ffi::text(message).unwrap_or_default())) }
}
