//! Makes a job's calls again without the job, verified and timed.
//!
//! [`check`] says whether the calls would run, [`plan`] turns them into a [`program`] for each rank,
//! [`run`] makes one rank's calls, and [`summary`] puts the results in words. The buffers
//! ([`memory`]) and their contents ([`pattern`]) also serve `collscope bench` and `collscope demo`.
//!
//! This crate is internal and may change in any release. Depend on `collscope` instead.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "the command is the only user")]

pub mod check;
pub mod deviations;
pub mod memory;
pub mod pattern;
pub mod plan;
pub mod program;
mod rows;
pub mod run;
pub mod select;
pub mod summary;
