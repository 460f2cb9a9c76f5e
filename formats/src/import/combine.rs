//! Makes one job of what several kinds of file hold.

use collscope_trace::Job;
use collscope_trace::job::Rank;

use super::read::Found;
use super::{Options, torch};

/// The job, or else the warnings that explain why there is none.
pub fn job(
    found: Found,
    _options: &Options,
    _advance: &(dyn Fn(u64) + Sync),
    warnings: Vec<String>,
) -> Result<Job, Vec<String>> {
    let job = torch::job(found.dumps);
    if job.ranks().iter().all(|rank| rank.members.is_empty()) {
        return Err(warnings);
    }
    let mut job = job.into_builder();
    warnings.into_iter().for_each(|warning| job.warn(warning));
    Ok(job.finish())
}

/// Adds to a rank's record the communicators and ops of another record of the same process.
pub fn absorb(rank: &mut Rank, other: Rank) {
    let offset = rank.members.len() as u32;
    let groups = rank.ops.iter().map(|op| op.group).max().unwrap_or(0);
    rank.members.extend(other.members);
    rank.may_be_stale |= other.may_be_stale;
    for mut op in other.ops {
        op.member += offset;
        op.group += if op.group == 0 { 0 } else { groups };
        rank.ops.push(op);
    }
}
