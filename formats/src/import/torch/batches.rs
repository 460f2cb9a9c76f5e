//! Turns a dump's entries into ops: batches are resolved, and every op gets its `seq`.

use std::sync::Arc;

use collscope_model::job::{Call, OpRecord, OpState};
use collscope_model::{OpKind, WorkResult};
use rustc_hash::FxHashMap;

use super::entries::Ids;

const SUCCESS: OpState = OpState::Ended(WorkResult::Success);

/// What a group's entries tell of it.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// It has entries.
    pub seen: bool,
    /// They begin with the group's first op.
    pub from_first: bool,
    /// It has carried sends or receives.
    pub has_p2p: bool,
    /// Collectives issued, up to its last entry.
    pub enqueued: u64,
    /// One more than the `seq` of the last collective that completed.
    pub completed: Option<u64>,
    /// The `seq` of its oldest collective that did not.
    pub oldest_unfinished: Option<u64>,
    /// How many collective numbers its sends and receives took, as they do in old releases.
    pub taken_by_p2p: u64,
    /// Its `op_id` counts from 0, which shows that `pg_status` holds op ids.
    pub zero_based: bool,
    /// It has an entry that completed, and with it all that came before on the group.
    pub any_completed: bool,
    /// The numbers of its first entry and its last.
    pub ends: Option<[Numbers; 2]>,
}

/// The numbers of an entry, any of which `pg_status` may hold.
#[derive(Clone, Copy)]
pub struct Numbers {
    /// Its `collective_seq_id`, or for a send or receive its `p2p_seq_id`.
    pub seq: u64,
    /// The other of those two, which it leaves as it was.
    pub other: u64,
    pub op_id: Option<u64>,
}

impl Numbers {
    fn of(op: &OpRecord, ids: Ids) -> Self {
        // Old releases give a send or receive a collective's number.
        let (seq, other) = match is_p2p(op) && ids.p2p > 0 {
            true => (ids.p2p, ids.collective),
            false => (ids.collective, ids.p2p),
        };
        Self { seq, other, op_id: ids.op }
    }
}

/// Settles what `retired` means. Returns whether any op's success rests on that flag alone.
///
/// NCCL retires an op that has not completed only when it gives up on it. gloo in torch 2.9
/// retires every op that ends, well or badly, and never marks one as completed. Early revisions of
/// nccl2 retire a batch's sends and receives as they are issued.
pub fn settle_retired(
    ops: &mut [OpRecord],
    ids: &[Ids],
    is_of: impl Fn(u32, &str) -> bool,
) -> bool {
    let marks_completion = ops.iter().any(|op| op.state == SUCCESS);
    let mut presumed = false;
    for (op, ids) in ops.iter_mut().zip(ids) {
        if ids.retired && matches!(op.state, OpState::Pending | OpState::Started) {
            let ended = !marks_completion && is_of(op.member, "gloo");
            presumed |= ended;
            op.state = match ended {
                true => SUCCESS,
                false if is_p2p(op) && is_of(op.member, "nccl2") => OpState::Unknown,
                false => OpState::Ended(WorkResult::Timeout),
            };
        }
    }
    presumed
}

/// Resolves batches. NCCL logs each call of one with no state, then one entry with the state of all.
///
/// `finished_up_to` gives a group's last completed number, for dumps that leave out finished
/// entries: there, a finished batch has lost its last entry but kept the others.
pub fn resolve(
    ops: &mut Vec<OpRecord>,
    ids: &mut Vec<Ids>,
    finished_up_to: impl Fn(u32) -> Option<u64>,
) {
    let (mut start, mut kept, mut groups) = (0, 0, 0);
    while start < ops.len() {
        let (member, first) = (ops[start].member, ids[start]);
        let mut end = start + 1;
        while end < ops.len()
            && !ids[end - 1].closes_batch
            && (ops[end].member, ids[end].collective, ids[end].p2p)
                == (member, first.collective, first.p2p)
        {
            end += 1;
        }
        let closed = ids[end - 1].closes_batch;
        let (calls, next) = (start..end - usize::from(closed), end);
        // The ring may have lost the first calls of its first batch.
        let headless = start == 0 && first.record.is_some_and(|id| id > 0);
        if closed {
            let outcome = ops[end - 1].clone();
            for op in &mut ops[calls.clone()] {
                (op.state, op.started) = (outcome.state, outcome.started);
                (op.end, op.end_observed) = (outcome.end, outcome.end_observed);
            }
        } else if ops[start].state == OpState::Pending {
            let next_record = ids[end - 1].record.map(|id| id + 1);
            let last_is_gone = ids.get(end).is_none_or(|next| next.record != next_record);
            let Numbers { seq, other, .. } = Numbers::of(&ops[start], first);
            // The status may hold the number of an earlier op of the other kind.
            let is_past = |done: u64| done >= seq.max(1) && (done > other || calls.len() > 1);
            if last_is_gone && finished_up_to(member).is_some_and(is_past) {
                ops[calls.clone()].iter_mut().for_each(|op| op.state = SUCCESS);
            }
        }

        let group = if calls.len() > 1 && ops[calls.clone()].iter().any(is_p2p) {
            groups += 1;
            groups
        } else {
            0
        };
        let mut folded = (calls.len() > 1 || closed).then(|| fold(&ops[calls.clone()], headless));
        // An entry that closes an empty batch stands for the calls in it, if it took a number.
        let lone = calls.is_empty() && !headless && took_number(&ops[..kept], ids, member, first);
        let mut has_collective = false;
        for index in if lone { start..end } else { calls } {
            if !is_p2p(&ops[index]) {
                if std::mem::replace(&mut has_collective, true) {
                    continue;
                }
                if let Some(call) = folded.take().flatten() {
                    ops[index].call = Arc::new(call);
                }
            }
            ops[index].group = group;
            if kept != index {
                ops.swap(kept, index);
                ids.swap(kept, index);
            }
            kept += 1;
        }
        start = next;
    }
    ops.truncate(kept);
    ids.truncate(kept);
}

fn is_p2p(op: &OpRecord) -> bool {
    op.call.kind.is_p2p()
}

/// Whether an entry's collective number is new in its group.
fn took_number(before: &[OpRecord], ids: &[Ids], member: u32, entry: Ids) -> bool {
    let mut recent = before.iter().zip(ids).rev().take(4096);
    match recent.find(|(op, _)| op.member == member) {
        Some((_, previous)) => entry.collective > previous.collective,
        None => entry.collective > 0 && entry.p2p == 0,
    }
}

/// The one call that stands for a batch's collectives, which share a sequence number.
fn fold(batch: &[OpRecord], headless: bool) -> Option<Call> {
    let mut calls = batch.iter().filter(|op| !is_p2p(op)).map(|op| &*op.call);
    let mut folded = calls.next()?.clone();
    for call in calls {
        folded.count = folded.count.zip(call.count).map(|(a, b)| a.saturating_add(b));
        folded.recv_count =
            folded.recv_count.zip(call.recv_count).map(|(a, b)| a.saturating_add(b));
        folded.peer_counts = None;
        if call.kind != folded.kind {
            (folded.kind, folded.name, folded.count) =
                (OpKind::Other, Some("coalesced".into()), None);
        }
        if call.dtype != folded.dtype {
            (folded.dtype, folded.count) = (None, None);
        }
    }
    if headless {
        (folded.count, folded.recv_count, folded.dtype) = (None, None, None);
    }
    Some(folded)
}

/// Gives every op its `seq`, and tallies each of so many groups.
pub fn number(ops: &mut [OpRecord], ids: &[Ids], groups: usize) -> Vec<Tally> {
    let mut tallies = vec![Tally::default(); groups];
    // Each group's last collective number and record id.
    let mut last: Vec<Option<(u64, Option<u64>)>> = vec![None; groups];
    let mut transfers: FxHashMap<(u32, OpKind, Option<u32>), u64> = FxHashMap::default();
    let mut gapless_from = None;
    for (index, (op, id)) in ops.iter_mut().zip(ids).enumerate() {
        let (tally, last) = (&mut tallies[op.member as usize], &mut last[op.member as usize]);
        // One id may be missing where the entry that closed a batch was.
        if index == 0 || id.record > ids[index - 1].record.map(|record| record + 2) {
            gapless_from = id.record;
        }
        let position = id.collective.saturating_add(id.p2p);
        if !tally.seen {
            (tally.seen, tally.from_first) = (true, position <= 1);
        }
        tally.has_p2p |= id.p2p > 0 || is_p2p(op);
        tally.zero_based |= id.op.is_some_and(|op| op + 1 == position);
        if is_p2p(op) {
            let before = match *last {
                Some((number, record)) if record >= gapless_from => number,
                None if gapless_from == Some(0) => 0,
                _ => id.collective,
            };
            // A finished collective may be left out, but then `p2p_seq_id` counts as well.
            if id.collective == before + 1 && (id.p2p == 0 || op.state == SUCCESS && op.group > 0) {
                tally.taken_by_p2p += 1;
            }
            let next = transfers.entry((op.member, op.call.kind, op.call.peer)).or_default();
            op.seq = std::mem::replace(next, *next + 1);
            op.op_count = Some(if id.p2p > 0 { id.p2p } else { id.collective });
        } else {
            op.seq = id.collective.saturating_sub(1 + tally.taken_by_p2p);
            op.op_count = Some(id.collective);
            if op.state == SUCCESS {
                tally.completed = tally.completed.max(Some(op.seq + 1));
            } else {
                tally.oldest_unfinished.get_or_insert(op.seq);
            }
        }
        tally.enqueued = tally.enqueued.max(id.collective.saturating_sub(tally.taken_by_p2p));
        tally.any_completed |= op.state == SUCCESS;
        let numbers = Numbers::of(op, *id);
        tally.ends = Some([tally.ends.map_or(numbers, |ends| ends[0]), numbers]);
        *last = Some((id.collective, id.record));
    }
    tallies
}
