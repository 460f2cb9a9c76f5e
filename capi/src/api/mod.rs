//! The C API. `scripts/c-header.sh` makes `include/collscope.h` from these files, comments included.
//!
//! Every function here is called from C under the rules at the top of that header, which are its
//! safety conditions: a pointer is null or valid, and a string ends in NUL.

#![allow(non_camel_case_types, reason = "these are the header's names")]
#![allow(clippy::missing_safety_doc, reason = "the conditions are the same for all")]

mod callbacks;
mod codes;
mod comm;
mod ffi;
mod gpu;
mod handles;
mod op;
mod op_args;
mod profiler;
mod samples;
