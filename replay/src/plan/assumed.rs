//! Writes into a job what a replay must assume, where the matching takes nothing for granted.

use std::borrow::Cow;

use collscope_analysis::matching::{Matching, Participant};
use collscope_model::Job;
use collscope_model::job::{CommId, Member, OpRecord, Rank};

use super::layout::{Layout, Membership};
use crate::deviations::Deviations;

/// The job with every place known, and with its transfers numbered alike at both ends. Its ranks
/// and ops keep their indices.
pub fn job<'a>(job: &'a Job, layout: &Layout, deviations: &mut Deviations) -> Cow<'a, Job> {
    let is_stated = |(id, memberships): (CommId, &[Membership])| {
        let placed = |it: &Membership| it.member_in(job).is_none_or(|m| m.comm_rank.is_some());
        !job.comm(id).unidentified && !job.comm(id).mpi_rules && memberships.iter().all(placed)
    };
    let job = match layout.whole().all(is_stated) {
        true => Cow::Borrowed(job),
        false => Cow::Owned(with_places(job, layout)),
    };
    let is_numbered = |rank: &Rank| {
        rank.ops.iter().all(|op| !op.call.kind.is_p2p() || rank.member_of(op).p2p_seq_exact)
    };
    match job.ranks().iter().all(is_numbered) {
        true => job,
        false => Cow::Owned(with_transfers_numbered(job, deviations)),
    }
}

fn with_places(job: &Job, layout: &Layout) -> Job {
    let mut job = job.clone().into_builder();
    for (id, memberships) in layout.whole() {
        let comm = job.comm_mut(id);
        // No backend has tags, so messages pair in their order whatever their tags were.
        (comm.unidentified, comm.mpi_rules) = (false, false);
        comm.size = Some(memberships.len() as u32);
        for (&Membership { rank, member }, place) in memberships.iter().zip(0..) {
            if let Some(member) = member {
                job.ranks_mut()[rank].members[member as usize].comm_rank = Some(place);
            }
        }
    }
    job.finish()
}

fn with_transfers_numbered(job: Cow<'_, Job>, deviations: &mut Deviations) -> Job {
    let matching = Matching::new(&job);
    let mut numbers = Vec::new();
    for sequence in (0..matching.sequences.len()).filter(|&at| matching.sequences[at].is_transfer())
    {
        let [one, other] = matching.participants_of(sequence) else { continue };
        if [one, other].iter().all(|end| end.member.is_some_and(|member| member.p2p_seq_exact)) {
            continue;
        }
        for (end, first) in [one, other].into_iter().zip(first_numbers(&matching, [one, other])) {
            numbers
                .extend(end.entries.iter().zip(first as u64..).map(|(e, n)| (end.rank, e.op, n)));
        }
        if !one.entries.is_empty() && !other.entries.is_empty() {
            deviations
                .note("the log does not number its sends and receives: paired by their order");
        }
    }
    let mut job = job.into_owned().into_builder();
    for (rank, op, number) in numbers {
        let record = &mut job.ranks_mut()[rank];
        let op = &mut record.ops[op as usize];
        let Member { p2p_seq_exact, p2p_enqueued, .. } = &mut record.members[op.member as usize];
        (op.seq, *p2p_seq_exact, *p2p_enqueued) = (number, true, None);
    }
    job.finish()
}

/// The number of each end's first op, when each record counts from its own start.
///
/// The ends were level at the last collective that they share, else where both last finished a
/// transfer. Of these guesses, the first under which the sizes agree holds.
fn first_numbers(matching: &Matching, ends: [&Participant; 2]) -> [usize; 2] {
    let [one, other] = ends;
    let shared = |at: usize| {
        let (own, position) = matching.locate(one.rank, at)?;
        let sequence = matching.participants[own].sequence;
        let theirs = matching.participant(sequence, other.rank);
        let theirs = theirs.filter(|_| !matching.sequences[sequence].is_transfer())?;
        Some([at as u32, theirs.find(position)?.op])
    };
    let before = |end: &Participant, op| end.entries.iter().filter(|entry| entry.op < op).count();
    let at_collective = (0..matching.rank(one.rank).ops.len()).rev().find_map(shared);
    let at_collective = at_collective.map(|[a, b]| [before(one, a), before(other, b)]);
    let ops = ends.map(|end| Vec::from_iter(end.entries.iter().map(|entry| end.op(entry))));
    let finished = |ops: &Vec<&OpRecord>| {
        ops.iter().rposition(|op| op.state.is_complete()).map_or(0, |last| last + 1)
    };
    let finished = Some(ops.each_ref().map(finished)).filter(|&at| at != [0, 0]);
    let levels = [at_collective, finished, Some(ops.each_ref().map(Vec::len)), Some([0, 0])];

    let agrees = |&[first, second]: &[usize; 2]| {
        let pairs = ops[0].iter().skip(second).zip(ops[1].iter().skip(first));
        pairs.filter_map(|(a, b)| a.call.count.zip(b.call.count)).all(|(a, b)| a == b)
    };
    let firsts = |[a, b]: [usize; 2]| [b.saturating_sub(a), a.saturating_sub(b)];
    let mut guesses = levels.into_iter().flatten().map(firsts);
    guesses.clone().find(agrees).or(guesses.next()).unwrap_or_default()
}
