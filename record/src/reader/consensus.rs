//! What a rank's record means only in the light of its peers'.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use collscope_model::job::{Call, CommId, OpRecord, OpState, Rank, Time};
use collscope_model::{OpKind, WorkResult};

/// A split that has taken less than this may just be the last thing that a reader saw.
const LONG_SPLIT_NS: u64 = 250_000_000;

/// Where a rank stands with the splits of one communicator. A split has no place in the ring.
pub(super) struct Splits {
    pub rank: usize,
    pub member: usize,
    pub finished: u64,
    /// When the split that it is in began.
    pub since: Option<Time>,
}

/// Gives an unfinished op to each rank that waits in a split which no rank has finished.
pub(super) fn add_stuck_splits(ranks: &mut [Rank], splits: &[Splits]) {
    let mut furthest = FxHashMap::<CommId, u64>::default();
    for split in splits {
        let most = furthest.entry(ranks[split.rank].members[split.member].comm).or_default();
        *most = split.finished.max(*most);
    }
    let call = Arc::new(Call { name: Some("split".into()), ..Call::new(OpKind::Other) });
    for split in splits {
        let rank = &mut ranks[split.rank];
        let member = &mut rank.members[split.member];
        let waited = rank.as_of.zip(split.since).map_or(0, |(now, since)| now.since(since));
        // One that failed is in the ring.
        let open = member.error.is_none() && furthest[&member.comm] == split.finished;
        if let Some(seq) = member.progress.enqueued.filter(|_| open && waited >= LONG_SPLIT_NS) {
            member.progress.enqueued = Some(seq.saturating_add(1));
            let op = OpRecord::new(call.clone(), split.member as u32, seq, OpState::Started);
            rank.ops.push(OpRecord { begin: split.since, ..op });
        }
    }
}

/// Marks the collectives that all their ranks refused. One that only some did remains a failure.
pub(super) fn mark_refusals(ranks: &mut [Rank]) {
    let was_refused = |op: &OpRecord| {
        op.state == OpState::Ended(WorkResult::CommError)
            && op.end_observed
            && !op.call.kind.is_p2p()
    };
    let mut by_all = FxHashMap::<(CommId, u64), bool>::default();
    for rank in &*ranks {
        let refused = rank.ops.iter().filter(|op| was_refused(op));
        by_all.extend(refused.map(|op| ((rank.member_of(op).comm, op.seq), true)));
    }
    if by_all.is_empty() {
        return;
    }
    let mut issued_by_all = FxHashMap::<CommId, u64>::default();
    for rank in &*ranks {
        let mut issued: Vec<u64> =
            rank.members.iter().map(|member| member.progress.enqueued.unwrap_or(0)).collect();
        for op in rank.ops.iter().filter(|op| !op.call.kind.is_p2p()) {
            let count = &mut issued[op.member as usize];
            *count = op.seq.saturating_add(1).max(*count);
            let place = (rank.member_of(op).comm, op.seq);
            by_all.entry(place).and_modify(|all| *all &= was_refused(op));
        }
        for (member, count) in rank.members.iter().zip(issued) {
            let least = issued_by_all.entry(member.comm).or_insert(count);
            *least = count.min(*least);
        }
    }
    for Rank { ops, members, .. } in ranks {
        for op in ops.iter_mut().filter(|op| was_refused(op)) {
            let member = &mut members[op.member as usize];
            if by_all[&(member.comm, op.seq)] && op.seq < issued_by_all[&member.comm] {
                op.state = OpState::Refused;
                member.progress.completed.iter_mut().for_each(|n| *n = (op.seq + 1).max(*n));
            }
        }
    }
}
