//! Writes a `Job` in the formats that other tools read.

pub mod jsonl;
pub mod perfetto;
mod pickle;
pub mod prometheus;
pub mod selection;
pub mod torch;

use collscope_model::job::{Frame, OpRecord, Rank};

/// Where an op was called, as `file:line`.
fn call_site(op: &OpRecord) -> Option<String> {
    let Frame { file, line, .. } = op.call.frames().first()?;
    Some(format!("{file}:{line}"))
}

/// An op's size, where the source tells it.
fn op_bytes(job: &collscope_model::Job, rank: &Rank, op: &OpRecord) -> Option<u64> {
    collscope_analysis::stats::op_bytes(job.comm(rank.member_of(op).comm), op)
}
