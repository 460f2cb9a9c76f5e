//! GPU timing and the `cuda` and `nccl` backends.
//!
//! These run on stand-ins for the CUDA driver and for NCCL, which they compile on first use. Built
//! with `--cfg real_gpu` they use the machine's own, and those that inject faults are ignored.

#![cfg(feature = "nccl")]

mod collectives;
mod device;
mod failures;
mod nccl;
mod reference;
mod standin;
mod support;
mod targets;
mod timing;
