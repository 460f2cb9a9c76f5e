//! The vocabulary of collscope, its record files, and [`Job`]: the records of all ranks.
//!
//! This crate is internal and may change in any release. Depend on `collscope` instead.

pub mod control;
pub mod job;
pub mod layout;
pub mod record;
mod sample;
pub mod text;
mod vocabulary;

pub use job::Job;
pub use sample::{PhaseTime, Sample};
pub use vocabulary::{DType, OpKind, ParseError, Phase, ReduceOp, SizeClass, Timer, WorkResult};
