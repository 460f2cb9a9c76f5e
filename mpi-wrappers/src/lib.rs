//! Turns a program's MPI calls into ops. It is linked into `libcollscope.so`, and the preload
//! `libcollscope_mpi.so` asks it for one wrapper for each function that the program calls.
//!
//! A wrapper sends no message, and changes no result. It asks MPI only local questions, holds no
//! lock while it does, and reads only the arguments that the standard makes significant on this
//! rank, since the others may be garbage.
//!
//! This crate is internal and may change in any release.

#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]

mod abi;
mod call;
mod callers;
mod collectives;
mod comms;
mod constructors;
mod datatypes;
mod functions;
mod handlers;
mod library;
mod narrowing;
mod open_probe;
mod posting;
mod probes;
mod process;
mod requests;
mod transfers;
mod waits;
mod world;
mod wrapper;

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null;
use std::sync::OnceLock;

use collscope_profiler::resident::guarded;

use library::{Find, Library};
use wrapper::Entry;

/// The wrapper for the function `name`, or null if its calls should only be passed on. The
/// preload's alone: it is no part of the C API.
///
/// # Safety
/// `name` is a C string, `real` is null or that function, and `find` looks a symbol up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_mpi_wrap_v1(
    name: *const c_char,
    real: *mut c_void,
    find: Find,
) -> *const c_void {
    // SAFETY: the caller promises it.
    let name = unsafe { CStr::from_ptr(name) };
    let wrapper = guarded(|| for_function(name.to_str().ok()?, real as usize, find));
    wrapper.flatten().map_or(null(), <*const _>::cast)
}

/// `real` is 0 if the process has no such function.
fn for_function(name: &str, real: usize, find: Find) -> Option<*const Entry> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    let library = LIBRARY.get_or_init(|| Library::detect(find)).as_ref()?;
    let (prefix, short) = name.split_once('_')?;
    if real == 0 {
        return narrowing::stand_in(library, short);
    }
    let wrapper = handlers::new_wrapper(library, short, real)?;
    let own = library.symbol(&format!("P{name}")).is_some_and(|at| library.addresses.contains(&at));
    if prefix.starts_with('M') && own && !library.addresses.contains(&real) {
        // Another tool wraps it. The call is recorded when that tool makes it by its `PMPI_` name.
        wrapper.mpi.callers.add_tool(real);
        return None;
    }
    // SAFETY: a wrapper starts with its handler.
    Some(unsafe { Entry::leak(wrapper) })
}
