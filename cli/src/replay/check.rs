//! Checks the ranks against each other.

use collscope_analysis::diagnosis::{Diagnosis, Verdict, check_calls};
use collscope_trace::Job;
use collscope_trace::job::{OpRecord, Time};

use super::ledger::Ledger;

/// Whether the calls would run, and the job that this is true of.
///
/// A replay makes one call or group at a time. A job that had several in flight, such as a send
/// and a receive, may need to: then those calls become groups.
pub fn check(job: Job, ledger: &mut Ledger) -> (Job, Diagnosis) {
    let strict = check_calls(&job);
    if strict.verdict != Verdict::Deadlock {
        return (job, strict);
    }
    let mut relaxed = job.clone().into_builder();
    relaxed.ranks_mut().iter_mut().for_each(|rank| group_overlapping(&mut rank.ops));
    let relaxed = relaxed.finish();
    let diagnosis = check_calls(&relaxed);
    if diagnosis.verdict == Verdict::Deadlock {
        return (job, strict);
    }
    ledger.note("calls that were in flight together would deadlock one by one, and run as groups");
    (relaxed, diagnosis)
}

/// Joins each call to those before it that were still running when it was made, and finished.
fn group_overlapping(ops: &mut [OpRecord]) {
    let mut unused = ops.iter().map(|op| op.group).max().unwrap_or(0);
    let (mut first, mut busy_until): (usize, Option<Time>) = (0, None);
    let mut overlapped = false;
    for at in 0..=ops.len() {
        let next = ops.get(at).filter(|_| at > first);
        let grouped = next.is_some_and(|op| op.group != 0 && op.group == ops[at - 1].group);
        let overlaps = next.is_some_and(|op| op.begin.is_some() && op.begin < busy_until);
        if !grouped && !overlaps {
            if overlapped {
                unused = unused.wrapping_add(1).max(1);
                ops[first..at].iter_mut().for_each(|op| op.group = unused);
            }
            (first, busy_until, overlapped) = (at, None, false);
        }
        overlapped |= overlaps;
        let finished = ops.get(at).filter(|op| op.state.is_complete());
        busy_until = busy_until.max(finished.and_then(|op| op.end));
    }
}
