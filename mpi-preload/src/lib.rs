//! `libcollscope_mpi.so`: defines MPI's function names, so that a program's calls come here first.
//!
//! `LD_PRELOAD` puts it into launchers and shells too, so it does nothing until a call arrives. The
//! first call of each function finds the real one, and asks `libcollscope.so` for a wrapper (see the
//! crate `collscope-mpi-wrappers`). Without a wrapper, later calls jump straight to the real function.
//!
//! No MPI header is needed: on x86-64 and aarch64 each argument of these functions fills one
//! register or stack slot, so a call can be passed on as twelve words.

#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

mod exports;
mod loader;
mod stub;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::Write;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Release;

/// A call as the stub leaves it on the stack.
#[repr(C)]
struct Frame {
    frame_pointer: usize,
    return_address: usize,
    /// The words past the function's last argument belong to its caller.
    args: [usize; 12],
}

/// The first word of a wrapper. It gets the wrapper's own address.
type Handler = unsafe extern "C-unwind" fn(*const c_void, *mut Frame) -> c_int;

/// One exported name. Until its first call it is its own wrapper.
#[repr(C)]
struct Export {
    handler: Handler,
    /// Where the stub jumps: [`stub::save_and_call`], or the real function.
    jump: AtomicPtr<c_void>,
    wrapper: AtomicPtr<c_void>,
    name: *const c_char,
}

// SAFETY: `name` points to a literal, and the rest is atomic or never changes.
unsafe impl Sync for Export {}

/// `MPI_ERR_OTHER` in Open MPI, and an error in every MPI.
const ERROR: c_int = 16;

unsafe extern "C-unwind" fn first_call(export: *const c_void, frame: *mut Frame) -> c_int {
    // SAFETY: the stub passes the `Export` whose handler this is.
    let (export, name) = unsafe {
        let export = &*export.cast::<Export>();
        (export, CStr::from_ptr(export.name))
    };
    let real = loader::find(name);
    let wrapper = loader::wrapper(name, real);
    if !wrapper.is_null() {
        export.wrapper.store(wrapper, Release);
        // SAFETY: a wrapper starts with its handler, and lives as long as the process.
        return unsafe { (*wrapper.cast::<Handler>())(wrapper, frame) };
    }
    if real.is_null() {
        warn(format_args!("{} was called, but no library defines it", name.to_string_lossy()));
        return ERROR;
    }
    export.jump.store(real, Release);
    type W = usize;
    type Real = unsafe extern "C-unwind" fn(W, W, W, W, W, W, W, W, W, W, W, W) -> c_int;
    // SAFETY: the function gets the words that its caller gave, and ignores any past its last.
    unsafe {
        let [a, b, c, d, e, f, g, h, i, j, k, l] = (&raw const (*frame).args).read_volatile();
        std::mem::transmute::<*mut c_void, Real>(real)(a, b, c, d, e, f, g, h, i, j, k, l)
    }
}

fn warn(message: std::fmt::Arguments<'_>) {
    let _ = std::io::stderr().write_all(format!("collscope: {message}\n").as_bytes());
}
