//! The collscope profiler as an NCCL profiler plugin: see `docs/nccl.md`.
//!
//! This crate has no Rust API. `libcollscope.so` exports its `ncclProfiler_v4` to `_v7`.
//!
//! ```text
//! abi -> descriptor -> handler -> comm -> flight -> the profiler
//!   \-> second             \-> links -> the record
//! ```
//!
//! `abi` and `descriptor` turn NCCL's calls into safe values, the same for every version.
//! `handler` finds the communicator, `comm` begins its ops, and `flight` ends them as their kernels
//! report, by way of a `draft`. No handle given to NCCL is a pointer, so no order of events can
//! reach freed memory.
//!
//! `open_call` follows a call until NCCL reports its op, `release` knows what each NCCL gets wrong,
//! `links` counts network events, and `second` passes events on to another plugin.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod abi;
mod batch;
mod clock;
mod comm;
#[allow(unsafe_code)]
mod descriptor;
mod draft;
mod flight;
mod handle;
mod handler;
#[allow(unsafe_code)]
mod interface;
mod kernel;
mod links;
#[allow(unsafe_code)]
mod logger;
mod names;
mod open_call;
#[allow(unsafe_code)]
mod process;
mod queue;
mod release;
#[allow(unsafe_code)]
mod second;
mod sequence;
mod session;
mod setup;
#[allow(unsafe_code)]
mod text;
