//! Pure functions of a `Job`: the verdict and the statistics.
//!
//! This crate is internal and may change in any release. Depend on `collscope` instead.

#![forbid(unsafe_code)]

pub mod diagnosis;
pub mod stats;
