//! The table of functions that NCCL expects of a profiler plugin.

use std::ffi::{CStr, c_char, c_int};

use crate::descriptor::Descriptor;
use crate::handle::Handle;
use crate::logger::NcclLogger;

pub(crate) const NAME: &CStr = c"collscope";

pub(crate) type InitV4 = unsafe extern "C" fn(
    *mut Handle,
    *mut c_int,
    *const c_char,
    u64,
    c_int,
    c_int,
    c_int,
    Option<NcclLogger>,
) -> c_int;

pub(crate) type InitV5 = unsafe extern "C" fn(
    *mut Handle,
    u64,
    *mut c_int,
    *const c_char,
    c_int,
    c_int,
    c_int,
    Option<NcclLogger>,
) -> c_int;

pub(crate) type StartEvent = unsafe extern "C" fn(Handle, *mut Handle, *const Descriptor) -> c_int;

/// NCCL's `ncclProfiler_t`.
#[repr(C)]
pub(crate) struct Plugin<Init> {
    pub name: *const c_char,
    pub init: Init,
    pub start_event: StartEvent,
    pub stop_event: unsafe extern "C" fn(Handle) -> c_int,
    pub record_event_state: unsafe extern "C" fn(Handle, c_int, *const u64) -> c_int,
    pub finalize: unsafe extern "C" fn(Handle) -> c_int,
}

// SAFETY: the name is a string that never changes.
unsafe impl<Init> Sync for Plugin<Init> {}

impl<Init> Plugin<Init> {
    pub fn name(&self) -> &CStr {
        // SAFETY: it is null or a C string in the plugin's library.
        if self.name.is_null() { c"" } else { unsafe { CStr::from_ptr(self.name) } }
    }
}

/// What `init` is told of a communicator.
pub(crate) struct InitArguments {
    pub id: u64,
    pub name: *const c_char,
    pub nodes: c_int,
    pub size: c_int,
    pub rank: c_int,
    pub log: Option<NcclLogger>,
}
