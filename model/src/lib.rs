//! The vocabulary of collscope, and [`Job`]: the records of all ranks.
//!
//! This crate is internal and may change in any release. Depend on `collscope` instead.

#![forbid(unsafe_code)]

pub mod job;
pub mod runs;
mod sample;
pub mod text;
mod vocabulary;

pub use job::Job;
pub use sample::{PhaseTime, Sample};
pub use vocabulary::{DType, OpKind, ParseError, Phase, ReduceOp, SizeClass, Timer, WorkResult};
