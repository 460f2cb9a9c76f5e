//! Decides whether an op is traced.
//!
//! This crate is internal and may change in any release. Depend on `collscope` instead.

#![forbid(unsafe_code)]

mod registry;
mod rule;
mod sampler;

pub use registry::{SamplingRegistry, library_key};
pub use rule::SamplingMode;
pub use sampler::{Memo, Sampler};
