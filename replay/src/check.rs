//! Checks the ranks against each other.

use collscope_analysis::diagnosis::{Diagnosis, Verdict, check_calls, diagnose};
use collscope_model::job::{CommId, Liveness, OpRecord, OpState, Rank, Time};
use collscope_model::{Job, WorkResult};
use rustc_hash::FxHashMap;

use crate::deviations::Deviations;

/// Whether the calls would run, and the job that this is true of.
///
/// The ranks' calls also end unevenly when a job is interrupted, or gives up. Our own records say
/// which it was, and the calls at the ragged end are then no fault of the ranks that made them.
pub fn check(job: Job, deviations: &mut Deviations) -> (Job, Diagnosis) {
    if !job.ranks().iter().all(|rank| rank.source.is_own_file()) {
        return check_in_order(job, deviations);
    }
    let recorded = diagnose(&job);
    let hung = recorded.verdict.is_fault() && recorded.verdict != Verdict::Straggler;
    let comms = job.comms().len() as u32;
    let mut job = job.into_builder();
    // The calls are to be made on a `Comm`, whose gathers take one size.
    (0..comms).for_each(|comm| job.comm_mut(CommId(comm)).even_gathers = true);
    for rank in job.ranks_mut().iter_mut().filter(|rank| rank.liveness != Liveness::Exited) {
        // The ranks of a hung job have no more calls to make. Others may have had.
        rank.may_be_stale = !hung;
        if hung && rank.liveness == Liveness::Alive {
            rank.liveness = Liveness::Unknown;
        }
    }
    let (job, by_calls) = check_in_order(job.finish(), deviations);
    if !hung || !by_calls.verdict.is_fault() {
        return (job, by_calls);
    }
    let mut job = job.into_builder();
    drop_after_failure(job.ranks_mut(), deviations);
    let (job, by_calls) = check_in_order(job.finish(), deviations);
    let knows_better = !recorded.culprits.is_empty() && recorded.culprits != by_calls.culprits;
    (job, if knows_better && by_calls.verdict.is_fault() { recorded } else { by_calls })
}

/// Leaves out the calls that began after one had failed on their host, whose ranks share a clock.
///
/// An error need not wait for all ranks, so those that reached its collective later keep that call.
/// After a timeout they do not, since their lateness is the fault.
fn drop_after_failure(ranks: &mut [Rank], deviations: &mut Deviations) {
    let collective = |rank: &Rank, op: &OpRecord| {
        (!op.call.kind.is_p2p()).then(|| (rank.members[op.member as usize].comm, op.seq))
    };
    let mut first_failures = FxHashMap::<_, (Time, Option<(CommId, u64)>)>::default();
    for rank in &*ranks {
        for op in rank.ops.iter().filter(|op| !op.end_observed) {
            let failure = match (op.end, op.state) {
                (Some(end), OpState::Ended(WorkResult::Timeout)) => (end, None),
                (Some(end), OpState::Ended(WorkResult::CommError)) => (end, collective(rank, op)),
                _ => continue,
            };
            let first = first_failures.entry(rank.host.clone()).or_insert(failure);
            *first = failure.min(*first);
        }
    }
    for rank in ranks {
        let Some(&(failed_at, in_error)) = first_failures.get(&rank.host) else { continue };
        let after = rank.ops.iter().position(|op| op.begin > Some(failed_at));
        let Some(after) = after else { continue };
        let is_it = |op| in_error.is_some() && collective(rank, op) == in_error;
        let kept = after + rank.ops[after..].iter().position(is_it).map_or(0, |at| at + 1);
        for op in rank.ops.drain(kept..) {
            deviations.skip_call(rank.rank, &op.call, "made after the job's first failure");
            let member = &mut rank.members[op.member as usize];
            (member.progress, member.p2p_enqueued) = (Default::default(), None);
        }
        rank.events.retain(|event| event.ops_before <= kept);
    }
}

/// A replay makes one call or group at a time. A job that had several in flight, such as a send
/// and a receive, may need to: then those calls become groups.
fn check_in_order(job: Job, deviations: &mut Deviations) -> (Job, Diagnosis) {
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
    deviations
        .note("calls that were in flight together would deadlock one by one, and run as groups");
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
