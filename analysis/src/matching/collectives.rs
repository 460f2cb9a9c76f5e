//! Collectives match by communicator and sequence number.

use std::collections::BTreeMap;

use collscope_model::job::{Call, CommId, History, Numbering, OpState};
use collscope_model::{Job, WorkResult};

use super::sequence::{Draft, Entry, Participant, Sequence, SequenceKind, index_of};
use crate::sorted;

/// One rank's collectives on one communicator.
struct Holder {
    rank: usize,
    member: u32,
    entries: Vec<Entry>,
    /// The starts of each persistent collective.
    starts: BTreeMap<u32, Vec<Entry>>,
    finalize: Option<Entry>,
}

/// The sequences of all communicators that are in use.
pub(super) fn gather(job: &Job, world_size: u32) -> Vec<Draft<'_>> {
    let mut holders: Vec<Vec<Holder>> = job.comms().iter().map(|_| Vec::new()).collect();
    for (rank, record) in job.ranks().iter().enumerate() {
        let holder = |member| Holder {
            rank,
            member,
            entries: Vec::new(),
            starts: BTreeMap::new(),
            finalize: None,
        };
        let mut own: Vec<Holder> = (0..record.members.len() as u32).map(holder).collect();
        for (op, at) in record.ops.iter().zip(0..).filter(|(op, _)| !op.call.kind.is_p2p()) {
            let (holder, entry) =
                (&mut own[op.member as usize], Entry { position: op.seq, op: at });
            match op.call.numbering {
                Numbering::InOrder if op.call.own_name() == Some(Call::FINALIZE) => {
                    holder.finalize = Some(entry);
                }
                Numbering::InOrder => holder.entries.push(entry),
                Numbering::Persistent(of) => holder.starts.entry(of).or_default().push(entry),
                Numbering::Unmatched => {}
            }
        }
        for (member, holder) in record.members.iter().zip(own) {
            holders[member.comm.0 as usize].push(holder);
        }
    }

    let mut drafts = Vec::new();
    for (mut holders, comm) in holders.into_iter().zip((0..).map(CommId)) {
        let in_use = holders.iter().any(|holder| {
            let progress = job.ranks()[holder.rank].members[holder.member as usize].progress;
            !holder.entries.is_empty() || holder.finalize.is_some() || progress.enqueued > Some(0)
        });
        if !in_use || (job.comm(comm).unidentified && !timed_out_together(job, &holders)) {
            continue;
        }
        let unlisted = unlisted_ranks(job, comm, &holders, world_size);
        let unlisted = || unlisted.iter().map(|&rank| Participant::new(job, rank, None, vec![]));
        let sequence = |kind| Sequence { comm, kind, exact: true, ends_unreported: false };
        for of in sorted(holders.iter().flat_map(|holder| holder.starts.keys().copied())) {
            let listed = holders.iter_mut().map(|holder| {
                let starts = holder.starts.remove(&of).unwrap_or_default();
                Participant::new(job, holder.rank, Some(holder.member), starts)
            });
            drafts
                .push((sequence(SequenceKind::Persistent(of)), listed.chain(unlisted()).collect()));
        }
        if holders.iter().any(|holder| holder.finalize.is_some()) {
            let listed = holders.iter().map(|holder| {
                let entry = holder.finalize.map(|entry| Entry { position: 0, ..entry });
                let mut participant =
                    Participant::new(job, holder.rank, Some(holder.member), Vec::from_iter(entry));
                // No ring can have lost a rank's last op.
                participant.counted |= participant.history != History::Mentioned;
                participant
            });
            drafts.push((sequence(SequenceKind::Finalize), listed.chain(unlisted()).collect()));
        }
        let listed = holders.into_iter().map(|holder| with_counters(job, holder));
        drafts.push((sequence(SequenceKind::Collectives), listed.chain(unlisted()).collect()));
    }
    drafts
}

fn with_counters(job: &Job, holder: Holder) -> Participant<'_> {
    let member = &job.ranks()[holder.rank].members[holder.member as usize];
    let mut participant = Participant::new(job, holder.rank, Some(holder.member), holder.entries);
    let before_finalize = |count: u64| holder.finalize.map_or(count, |end| count.min(end.position));
    participant.count(member.progress.enqueued.map(before_finalize));
    let oldest = participant
        .entries
        .first()
        .filter(|_| member.all_unfinished_listed && member.history != History::Mentioned);
    let completed =
        member.progress.completed.map(before_finalize).or(oldest.map(|entry| entry.position));
    participant.completed = participant.completed.max(completed.unwrap_or(0));
    participant
}

/// The ranks that belong to a communicator, although their records do not mention it.
fn unlisted_ranks(job: &Job, id: CommId, holders: &[Holder], world_size: u32) -> Vec<usize> {
    let comm = job.comm(id);
    let mut ranks: Vec<usize> = if comm.size == Some(world_size) && !comm.unidentified {
        (0..job.ranks().len()).collect()
    } else {
        sorted(comm.ranks.iter().flatten().filter_map(|&rank| index_of(job, rank)))
    };
    ranks.retain(|rank| holders.binary_search_by_key(rank, |holder| holder.rank).is_err());
    ranks.truncate(comm.size.map_or(usize::MAX, |n| (n as usize).saturating_sub(holders.len())));
    ranks
}

/// Ranks that all time out at one number are in one op, even if the source names no group.
fn timed_out_together(job: &Job, holders: &[Holder]) -> bool {
    let firsts = holders.iter().filter_map(|holder| {
        let op = &job.ranks()[holder.rank].ops[holder.entries.first()?.op as usize];
        Some((op.seq, op.state == OpState::Ended(WorkResult::Timeout)))
    });
    matches!(sorted(firsts)[..], [(_, true)])
}
