//! What the plugin asks of the process that it is loaded into.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

/// A static that is read without a lock, and that a forked child can set again.
pub(crate) struct Leaked<T>(AtomicPtr<T>);

impl<T: Sync> Leaked<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn set(&self, value: Option<T>) {
        self.0.store(value.map_or(std::ptr::null_mut(), |v| Box::into_raw(Box::new(v))), Release);
    }

    #[inline(always)]
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: it is null or a box that is never freed, and is only ever shared.
        unsafe { self.0.load(Acquire).as_ref() }
    }
}

/// The calling thread's CUDA device. NCCL has set it to the communicator's when it calls `init`.
/// The driver is only asked if the process has loaded it.
pub(crate) fn cuda_device() -> Option<u32> {
    type GetDevice = unsafe extern "C" fn(*mut c_int) -> c_int;
    // SAFETY: `RTLD_NOLOAD` runs no code, `cuCtxGetDevice` has this signature, and the handle is
    // closed only after the call.
    unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        if driver.is_null() {
            return None;
        }
        let symbol = libc::dlsym(driver, c"cuCtxGetDevice".as_ptr());
        let get_device = std::mem::transmute::<*mut c_void, Option<GetDevice>>(symbol);
        let mut device = -1;
        let found = get_device.is_some_and(|get_device| get_device(&raw mut device) == 0);
        libc::dlclose(driver);
        u32::try_from(device).ok().filter(|_| found)
    }
}

/// Runs `handler` when the process exits, before those that were registered earlier.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the function outlives the registration.
    unsafe { libc::atexit(handler) };
}

/// A number, never 0, that no other running thread has.
#[inline(always)]
pub(crate) fn thread_id() -> usize {
    // In a shared library, both a thread-local and `pthread_self` cost a call.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ABI puts the address of the thread's control block in that block's first word.
    let id = unsafe {
        let id: usize;
        std::arch::asm!("mov {}, fs:0", out(reg) id, options(pure, nomem, nostack, preserves_flags));
        id
    };
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: it has no preconditions.
    let id = unsafe { libc::pthread_self() } as usize;
    id
}

/// Sets an environment variable that has no value yet.
pub(crate) fn set_default(name: &CStr, value: &CStr) {
    // SAFETY: both are C strings. Before glibc 2.41 another thread's `getenv` can race with this.
    // NCCL sets variables in the same way as it starts, and exporting the variable avoids the call.
    unsafe { libc::setenv(name.as_ptr(), value.as_ptr(), 0) };
}
