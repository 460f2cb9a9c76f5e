//! Sends pair with receives, first in, first out.

use collscope_model::job::{CommId, Numbering, OpRecord, OpState};
use collscope_model::{Job, OpKind};
use rustc_hash::{FxHashMap, FxHashSet};

use super::sequence::{Draft, Entry, Participant, Sequence, SequenceKind, index_of};
use super::tags;
use crate::sorted;

/// How many of a rank's latest ops are searched for a collective that a peer has too.
const SEARCHED: usize = 256;

/// One rank's sends to a peer, or its receives from one.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct End {
    rank: usize,
    member: u32,
    peer: u32,
    sends: bool,
}

/// The sequences of all transfers. `global_rank` gives the rank at a place in a communicator.
pub(super) fn pair(job: &Job, global_rank: impl Fn(CommId, u32) -> Option<u32>) -> Vec<Draft<'_>> {
    let mut ends: FxHashMap<End, Vec<Entry>> = FxHashMap::default();
    let mut takes_any_source = FxHashSet::default();
    for (rank, record) in job.ranks().iter().enumerate() {
        for (op, at) in record.ops.iter().zip(0..).filter(|(op, _)| op.call.kind.is_p2p()) {
            let (member, sends) = (op.member, op.call.kind == OpKind::Send);
            match op.call.peer {
                _ if op.call.numbering == Numbering::Unmatched => {}
                Some(peer) => {
                    let entry = Entry { position: op.seq, op: at };
                    ends.entry(End { rank, member, peer, sends }).or_default().push(entry);
                }
                None => drop(takes_any_source.insert((rank, member))),
            }
        }
    }
    let mut by_place = FxHashMap::default();
    for (rank, record) in job.ranks().iter().enumerate().filter(|_| !ends.is_empty()) {
        for (member, at) in record.members.iter().zip(0..) {
            by_place.extend(member.comm_rank.map(|place| ((member.comm, place), (rank, at))));
        }
    }

    let mut drafts = Vec::new();
    for near in sorted(ends.keys().copied()) {
        let member = &job.ranks()[near.rank].members[near.member as usize];
        let comm = member.comm;
        let Some(entries) = ends.remove(&near).filter(|_| !job.comm(comm).unidentified) else {
            continue;
        };
        let mut pair = vec![participant(job, near, entries)];
        let mut exact = !takes_any_source.contains(&(near.rank, near.member));
        let holder = by_place.get(&(comm, near.peer)).zip(member.comm_rank);
        if let Some((&(rank, member), peer)) = holder {
            let far = End { rank, member, peer, sends: !near.sends };
            pair.push(participant(job, far, ends.remove(&far).unwrap_or_default()));
            exact &= !takes_any_source.contains(&(rank, member));
        } else if let Some(rank) = global_rank(comm, near.peer).and_then(|rank| index_of(job, rank))
        {
            pair.push(Participant::new(job, rank, None, Vec::new()));
            pair[1].sends = !near.sends;
        }
        exact &= pair.iter().all(|end| end.counted && end.member.is_none_or(|m| m.p2p_seq_exact));

        let (own, peer) = (member.comm_rank, Some(near.peer));
        let (from, to) = if near.sends { (own, peer) } else { (peer, own) };
        let sequence = |tag, exact, ends_unreported| Sequence {
            comm,
            kind: SequenceKind::Transfers { from, to, tag },
            exact,
            ends_unreported,
        };
        if job.comm(comm).mpi_rules {
            let (by_tag, whole) = tags::split(&pair);
            let by_tag = by_tag.into_iter();
            drafts.extend(by_tag.map(|(tag, ends)| (sequence(tag, exact && whole, false), ends)));
        } else {
            let ends_unreported = never_seen_to_end(job, &pair);
            if !exact && !level_at_a_collective(job, &mut pair) {
                line_up(&mut pair, ends_unreported);
            }
            drafts.push((sequence(None, exact, ends_unreported), pair));
        }
    }
    drafts
}

fn participant(job: &Job, end: End, entries: Vec<Entry>) -> Participant<'_> {
    let mut participant = Participant::new(job, end.rank, Some(end.member), entries);
    participant.sends = end.sends;
    let counts = job.ranks()[end.rank].members[end.member as usize].p2p_enqueued.as_ref();
    participant.count(counts.map(|counts| {
        // They are usually sorted, but need not be.
        let found =
            counts.binary_search_by_key(&end.peer, |with| with.0).ok().map(|at| &counts[at]);
        match found.or_else(|| counts.iter().find(|with| with.0 == end.peer)) {
            Some(&(_, sends, _)) if end.sends => sends,
            Some(&(_, _, receives)) => receives,
            None => 0,
        }
    }));
    participant
}

fn never_seen_to_end(job: &Job, pair: &[Participant]) -> bool {
    let pending = |op: &OpRecord| matches!(op.state, OpState::Pending | OpState::Started);
    pair.len() == 2
        && pair.iter().all(|end| {
            let overtaken = |first: &Entry| {
                let later = &job.ranks()[end.rank].ops[first.op as usize..];
                later.iter().any(|op| op.state.is_complete())
            };
            end.entries.iter().all(|entry| pending(end.op(entry)))
                && end.entries.first().is_some_and(overtaken)
        })
}

/// Both ends of a transfer finish together, so what each has yet to finish starts at one position.
fn line_up(pair: &mut [Participant], ends_unreported: bool) {
    let frontier = |end: &Participant| {
        let mut rest = end.entries_from(end.completed).iter();
        let open = rest.find(|entry| !ends_unreported && !end.op(entry).state.is_unreported());
        open.map_or(end.issued, |entry| entry.position)
    };
    let common = pair.iter().map(frontier).max().unwrap_or(0);
    for end in pair {
        end.shift(common - frontier(end));
        end.completed = common;
    }
}

/// Where batches are unmarked, one end may show a transfer as open long after the other finished
/// it. The ends are then taken to have been level at the last collective that their ranks share.
/// Says whether there is one, and whether what they finished fits that.
fn level_at_a_collective(job: &Job, pair: &mut [Participant]) -> bool {
    let [one, other] = pair else { return false };
    if !one.member.is_some_and(|member| member.batches_unmarked) {
        return false;
    }
    let collectives = |end: &Participant| {
        let record = &job.ranks()[end.rank];
        let latest = record.ops.iter().enumerate().rev().take(SEARCHED);
        let finished = latest.filter(|(_, op)| !op.call.kind.is_p2p() && op.state.is_complete());
        finished.map(|(at, op)| ((record.member_of(op).comm, op.seq), at))
    };
    let theirs: FxHashMap<_, usize> = collectives(other).collect();
    let shared = collectives(one).find_map(|(key, at)| Some((at, *theirs.get(&key)?)));
    // The position after the collective, if nothing was open before it.
    let level = |end: &Participant, at: usize| {
        let next = end.entries.iter().find(|entry| entry.op as usize > at);
        Some(next.map_or(end.issued, |entry| entry.position))
            .filter(|&level| level <= end.completed)
    };
    let Some((a, b)) = shared.and_then(|(a, b)| level(one, a).zip(level(other, b))) else {
        return false;
    };
    let fits = one.completed - a <= other.issued - b && other.completed - b <= one.issued - a;
    if fits {
        one.shift(b.saturating_sub(a));
        other.shift(a.saturating_sub(b));
    }
    fits
}
