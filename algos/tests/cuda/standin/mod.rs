//! Puts the stand-ins in place of the real libraries, and controls them.

mod build;

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;

/// The stand-ins, which tests can make misbehave.
pub struct StandIn {
    cuda: usize,
    nccl: usize,
}

/// `None` if the tests are built for the machine's own driver and NCCL.
pub fn get() -> Option<&'static StandIn> {
    static STAND_IN: OnceLock<StandIn> = OnceLock::new();
    (!cfg!(real_gpu)).then(|| STAND_IN.get_or_init(load))
}

/// For a test that is ignored on a real GPU.
pub fn required() -> &'static StandIn {
    get().expect("this test needs the stand-ins")
}

fn load() -> StandIn {
    let folder = build::folder();
    let [cuda, nccl] = ["libcuda.so", "nccl/libnccl.so.2"].map(|name| {
        let path = CString::new(folder.join(name).into_os_string().into_vec()).unwrap();
        // SAFETY: the libraries are our own.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
        assert!(!handle.is_null(), "cannot load {path:?}");
        handle as usize
    });
    StandIn { cuda, nccl }
}

macro_rules! control {
    ($library:expr, $name:literal, ($($value:expr => $type:ty),*) -> $result:ty) => {
        // SAFETY: the type is that of the stand-in's function.
        unsafe {
            let symbol = libc::dlsym($library as *mut c_void, $name.as_ptr());
            assert!(!symbol.is_null());
            std::mem::transmute::<*mut c_void, extern "C" fn($($type),*) -> $result>(symbol)($($value),*)
        }
    };
}

impl StandIn {
    pub fn fail_next(&self, function: &CStr, error: i32) {
        control!(self.cuda, c"standin_fail_next", (function.as_ptr() => *const c_char, error => i32) -> ())
    }

    /// How often a function has been called. `timed record` counts records of timed events.
    pub fn calls(&self, function: &CStr) -> u64 {
        control!(self.cuda, c"standin_calls", (function.as_ptr() => *const c_char) -> u64)
    }

    pub fn blocking_calls_on_this_thread(&self) -> u64 {
        control!(self.cuda, c"standin_blocking_calls_on_this_thread", () -> u64)
    }

    /// As after a kernel's fault. An error of 0 mends the device.
    pub fn break_device(&self, device: i32, error: i32) {
        control!(self.cuda, c"standin_break_device", (device => i32, error => i32) -> ())
    }

    pub fn shift_gpu_clock(&self, ns: i64) {
        control!(self.cuda, c"standin_shift_clock", (ns => i64) -> ())
    }

    pub fn device_bytes(&self) -> u64 {
        control!(self.cuda, c"standin_device_bytes", () -> u64)
    }

    pub fn fail_next_nccl_call(&self, error: i32) {
        control!(self.nccl, c"standin_fail_next_nccl_call", (error => i32) -> ())
    }

    pub fn live_nccl_comms(&self) -> i32 {
        control!(self.nccl, c"standin_live_nccl_comms", () -> i32)
    }

    pub fn set_nccl_async_error(&self, error: i32) {
        control!(self.nccl, c"standin_set_nccl_async_error", (error => i32) -> ())
    }
}
