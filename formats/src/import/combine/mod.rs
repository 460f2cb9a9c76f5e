//! Makes one job of what several kinds of file hold of one run.
//!
//! They describe the same ops under different names, so one kind gives the ops. The others add
//! what it lacks: hosts, timeouts, and the ranks that left nothing else.

mod timeouts;

use std::path::Path;

use collscope_model::Job;
use collscope_model::job::{JobBuilder, Rank, Source};

use super::files::some_paths;
pub use timeouts::contradict;

/// The kind of file that a job was read from. A call log counts as a record.
pub fn source(job: &Job) -> Option<Source> {
    // Position lines may fill the gaps among records.
    let first = job.ranks().iter().find(|rank| rank.source != Source::PositionLine);
    first.or(job.ranks().first()).map(|rank| match rank.source {
        Source::CallLog => Source::Collscope,
        source => source,
    })
}

/// The files of a job's ranks, in order.
pub fn paths(job: &Job) -> Vec<&Path> {
    let mut paths: Vec<&Path> =
        job.ranks().iter().filter_map(|rank| rank.path.as_deref()).collect();
    paths.sort();
    paths.dedup();
    paths
}

/// A job's kind of file, and some of the files.
pub fn describe(job: &Job) -> String {
    let kind = match source(job) {
        Some(Source::PositionLine) => "the position lines",
        Some(Source::TorchDump) => "PyTorch's dumps",
        Some(Source::TorchWatchdog) => "the watchdog lines",
        Some(Source::NcclLog) => "NCCL's lines",
        Some(Source::RcclLog) => "RCCL's logs",
        Some(Source::JsonLines) => "the JSON Lines",
        Some(Source::Kineto) => "the profiler's traces",
        _ => "collscope's records",
    };
    format!("{kind} ({})", some_paths(&paths(job)))
}

/// One job of several, which go from the kind that tells the most to the one that tells the least.
pub fn merge(mut parts: Vec<Job>) -> Job {
    let is_named = |job: &Job| job.ranks().iter().any(|rank| rank.identified);
    parts.sort_by_key(|job| (job.records() == 0, !is_named(job)));
    let mut parts = parts.into_iter();
    let first = parts.next().unwrap_or_default();
    parts.fold(first, |main, other| {
        let kind = source(&main);
        if (kind, source(&other)) == (Some(Source::Collscope), Some(Source::PositionLine)) {
            return add_missing_ranks(main, &other);
        }
        let is_ours = matches!(kind, Some(Source::Collscope | Source::PositionLine));
        let merges = source(&other) == Some(Source::TorchWatchdog) && !is_ours;
        let unused = (other.records() > 0 && !merges).then(|| {
            format!("the ops are from {}, not from {}", describe(&main), describe(&other))
        });
        let mut job = main.into_builder();
        unused.into_iter().for_each(|warning| job.warn(warning));
        // Watchdog lines do not show ranks that printed nothing, but NCCL's init lines count them.
        if let Some(size) = other.world_size().filter(|_| kind == Some(Source::TorchWatchdog)) {
            job.set_world_size(size);
        }
        if merges {
            timeouts::merge(&mut job, &other);
            other.warnings().iter().for_each(|warning| job.warn(warning));
        }
        add_places(&mut job, &other);
        job.finish()
    })
}

/// Adds the ranks that only `other` has. The two must call their communicators alike.
fn add_missing_ranks(main: Job, other: &Job) -> Job {
    let missing = other.ranks().iter().filter(|rank| main.rank(rank.rank).is_none());
    let missing: Vec<Rank> = missing.cloned().collect();
    let mut job = main.into_builder();
    for mut rank in missing {
        rank.members
            .iter_mut()
            .for_each(|member| member.comm = job.join_comm(other.comm(member.comm)));
        job.add_rank(rank);
    }
    job.finish()
}

/// Fills in where each rank ran.
fn add_places(job: &mut JobBuilder, other: &Job) {
    for rank in job.ranks_mut().iter_mut().filter(|rank| rank.identified) {
        if let Some(same) = other.rank(rank.rank).filter(|same| same.identified) {
            rank.host = rank.host.take().or_else(|| same.host.clone());
            rank.pid = rank.pid.or(same.pid);
            rank.device = rank.device.or(same.device);
        }
    }
}

/// Adds to a rank's record the communicators and ops of another record of the same process.
pub fn absorb(rank: &mut Rank, other: Rank) {
    let offset = rank.members.len() as u32;
    let groups = rank.ops.iter().map(|op| op.group).max().unwrap_or(0);
    rank.members.extend(other.members);
    for mut op in other.ops {
        op.member += offset;
        op.group += if op.group == 0 { 0 } else { groups };
        rank.ops.push(op);
    }
}
