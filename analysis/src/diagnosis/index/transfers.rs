//! Pairing sends with receives, first in, first out.

use collscope_model::job::{OpRecord, OpState};
use rustc_hash::FxHashMap;

use super::{End, Holders, Index, Lane, Seat, in_order, is_unreported};
use crate::diagnosis::verdict::sorted;

impl<'a> Index<'a> {
    pub(super) fn add_transfers(
        &mut self,
        mut ends: FxHashMap<End, Vec<u32>>,
        holders: &[Holders],
        any_source: &[(usize, u32)],
    ) {
        let job = self.job;
        let mut by_place = FxHashMap::default();
        if !ends.is_empty() {
            for &(rank, at, _) in holders.iter().flatten() {
                let member = &job.ranks()[rank].members[at as usize];
                by_place.extend(member.comm_rank.map(|place| ((member.comm, place), (rank, at))));
            }
        }
        for near in sorted(ends.keys().copied()) {
            let member = &job.ranks()[near.rank].members[near.member as usize];
            let (comm, lane) = (member.comm, self.lanes.len());
            let Some(ops) = ends.remove(&near).filter(|_| !job.comm(comm).unidentified) else {
                continue;
            };
            let mut seats = vec![self.transfer_seat(lane, near, ops)];
            let mut keys = vec![Some(near)];
            let holder = by_place.get(&(comm, near.peer)).zip(member.comm_rank);
            if let Some((&(rank, member), peer)) = holder {
                let far = End { rank, member, peer, sends: !near.sends };
                seats.push(self.transfer_seat(lane, far, ends.remove(&far).unwrap_or_default()));
                keys.push(Some(far));
            } else if let Some(rank) = self.global_rank(comm, near.peer)
                && let Some(rank) = self.index_of(rank)
            {
                seats.push(Seat::new(job, lane, rank, None, Vec::new()));
                keys.push(None);
            }

            let wild = |end: &End| any_source.binary_search(&(end.rank, end.member)).is_ok();
            let numbered =
                |seat: &Seat| seat.counted && seat.member.is_some_and(|m| m.p2p_seq_exact);
            let exact = seats.iter().all(numbered) && !keys.iter().flatten().any(wild);
            let mute = is_mute(&seats);
            if !exact {
                line_up(&mut seats, mute);
            }
            let first = self.seats.len();
            let far_end = (seats.len() == 1).then_some(near.peer);
            let mut all: Vec<_> = seats.into_iter().zip(keys).collect();
            all.sort_by_key(|(seat, _)| seat.rank);
            for (seat, key) in all {
                self.transfer_seats.extend(key.map(|key| (key, self.seats.len())));
                self.seats.push(seat);
            }
            let seats = first..self.seats.len();
            self.lanes.push(Lane { comm, seats, is_transfer: true, far_end, exact, mute });
        }
    }

    fn transfer_seat(&self, lane: usize, end: End, ops: Vec<u32>) -> Seat<'a> {
        let record = self.rank(end.rank);
        let mut seat = Seat::new(self.job, lane, end.rank, Some(end.member), in_order(record, ops));
        let counts = record.members[end.member as usize].p2p_enqueued.as_ref();
        let with_peer = |counts: &'a Vec<(u32, u64, u64)>| match counts
            .binary_search_by_key(&end.peer, |with| with.0)
        {
            Ok(at) => counts.get(at),
            // They need not be sorted.
            Err(_) => counts.iter().find(|with| with.0 == end.peer),
        };
        seat.count(counts.map(|counts| match with_peer(counts) {
            Some(&(_, sends, _)) if end.sends => sends,
            Some(&(_, _, receives)) => receives,
            None => 0,
        }));
        seat
    }
}

fn is_mute(seats: &[Seat]) -> bool {
    let pending = |op: &OpRecord| matches!(op.state, OpState::Pending | OpState::Started);
    seats.len() == 2
        && seats.iter().all(|seat| {
            let overtaken = |&first: &u32| {
                seat.records[first as usize..].iter().any(|later| later.state.is_complete())
            };
            seat.ops.iter().all(|&op| pending(seat.op(op)))
                && seat.ops.first().is_some_and(overtaken)
        })
}

/// Both ends of a transfer finish together, so what each has yet to finish starts at one position.
fn line_up(seats: &mut [Seat], mute: bool) {
    let frontier = |seat: &Seat| {
        let next = seat.ops_from(seat.completed).iter().map(|&op| seat.op(op));
        let mut unfinished = next.filter(|op| !mute && !is_unreported(op.state));
        unfinished.next().map_or(seat.issued, |op| op.seq)
    };
    let common = seats.iter().map(frontier).max().unwrap_or(0);
    for seat in seats {
        seat.shift = common - frontier(seat);
        seat.issued = seat.issued.saturating_add(seat.shift);
        seat.completed = common;
    }
}
