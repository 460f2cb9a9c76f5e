//! Limits an export to some ranks and a stretch of time.

use collscope_analysis::stats::is_unfinished;
use collscope_model::Job;
use collscope_model::job::{OpRecord, Rank, Time};

/// The job with only the ranks that `keep` accepts, and the calls that touch `window`.
pub fn select(job: Job, keep: impl Fn(u32) -> bool, window: Option<(u64, u64)>) -> Job {
    let mut job = job.into_builder();
    job.ranks_mut().retain(|rank| keep(rank.rank));
    if let Some(window) = window {
        job.ranks_mut().iter_mut().for_each(|rank| trim(rank, window));
    }
    job.finish()
}

fn trim(rank: &mut Rank, (from, to): (u64, u64)) {
    let touches = |op: &OpRecord| {
        let end = op.end.or(op.begin.filter(|_| !is_unfinished(op)));
        op.begin.is_some_and(|begin| begin.unix_ns() <= to)
            && end.map_or(u64::MAX, Time::unix_ns) >= from
    };
    let kept: Vec<usize> = (0..rank.ops.len()).filter(|&at| touches(&rank.ops[at])).collect();
    rank.ops.retain(touches);
    rank.events
        .retain(|event| event.time.is_some_and(|time| (from..=to).contains(&time.unix_ns())));
    for event in &mut rank.events {
        event.ops_before = kept.partition_point(|&at| at < event.ops_before);
    }
    for member in &mut rank.members {
        member.samples.retain(|sample| {
            let length = sample.queued_ns.saturating_add(sample.running_ns);
            sample.begin_unix_ns <= to && sample.begin_unix_ns.saturating_add(length) >= from
        });
    }
}
