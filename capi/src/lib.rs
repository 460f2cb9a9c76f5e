//! `libcollscope.so`: every way in that is not Rust, in one library, so that a process has one
//! profiler. This crate has no Rust API.

// Linked for the symbols that they export.
use collscope_mpi_wrappers as _;
use collscope_nccl_plugin as _;
use collscope_python as _;

mod api;
