//! Which ops a rank waits in, and how it stands to those that others wait in.

use collscope_model::job::{History, OpRecord, OpState};

use super::{Scene, Standing, View, Wait};
use crate::diagnosis::index::{Seat, batch_end, has_failed, is_unreported, synchronises};

impl<'a> Scene<'_, 'a> {
    /// Whether the op is known, or deduced, not to have finished.
    pub fn is_open(&self, seat: &Seat, op: &OpRecord) -> bool {
        let (lane, position) = (&self.index.lanes[seat.lane], seat.position(op));
        if self.view == View::Rehearsed {
            return position >= self.blocked[seat.lane];
        }
        if is_unreported(op.state) || lane.mute {
            return position >= self.blocked[seat.lane] && !seat.is_closed();
        }
        // An op whose end was missed shows as pending while later ones of its lane complete.
        let mut peers = self.index.seats_of(seat.lane).iter();
        let missed = position < seat.completed
            && !has_failed(op.state)
            && !op.state.is_complete()
            && peers.any(|peer| peer.at(position).is_some_and(|op| op.state.is_complete()));
        !op.state.is_complete() && !missed
    }

    /// Finds the ops that a rank waits in. Hosts run ahead of devices, so that is the oldest
    /// unfinished one, unless later ops have overtaken it.
    pub(super) fn locate(&mut self, rank: usize, first_blocked: usize) {
        let (index, stance) = (self.index, &self.ranks[rank]);
        if stance.behind {
            return;
        }
        let ops = &index.rank(rank).ops[..stance.own_horizon];
        let done = stance.last_done.filter(|_| self.view == View::Recorded);
        let overtaken_below = done.map_or(0, |done| {
            let batched = |op: &&OpRecord| op.group != 0 && op.group == ops[done].group;
            done - ops[..done].iter().rev().take_while(batched).count()
        });
        let reached = self.first_finished_by_peers(rank);
        let mut waits = self.unlisted_waits(rank);
        let mut entered = if waits.is_empty() { ops.len() } else { 0 };
        let (mut hidden, mut next, mut first) = (false, None, None);
        let mut seen = rustc_hash::FxHashSet::default();
        for (at, op) in ops.iter().enumerate() {
            let deduced = self.view == View::Rehearsed || is_unreported(op.state);
            if (deduced && at < first_blocked) || (!deduced && op.state.is_complete()) {
                continue;
            }
            let Some(id) = index.seat_of(rank, op) else {
                hidden |= self.view == View::Recorded && Some(at) > done && at < entered;
                continue;
            };
            let (seat, overtaken) =
                (&index.seats[id], at < overtaken_below && !has_failed(op.state));
            let wait = Wait { seat: id, position: seat.position(op), op: Some(op) };
            // Some sources never see a batched transfer end, though both sides made it and went on.
            let met = |ends: &[Seat]| {
                ends.len() == 2 && ends.iter().all(|end| end.issued > wait.position)
            };
            let transfer = index.lanes[seat.lane].is_transfer;
            if !self.is_open(seat, op) || (overtaken && transfer && met(index.seats_of(seat.lane)))
            {
                continue;
            }
            if !index.lanes[seat.lane].exact && Some(at) < reached {
                continue;
            }
            if at >= entered && (op.state != OpState::Started || self.view == View::Rehearsed) {
                next.get_or_insert(wait);
            } else if seen.insert(id) {
                waits.push(wait);
                first.get_or_insert(at);
            }
            // Ops that a log only mentions come in no order, so any of them may be the oldest.
            if at < entered && !overtaken && seat.history != History::Mentioned {
                entered = entered.min(batch_end(ops, at));
            }
        }

        let delivered = |wait: &Wait| {
            let lane = index.seats[wait.seat].lane;
            let mut ends = index.seats_of(lane).iter().filter_map(|end| end.at(wait.position));
            index.lanes[lane].is_transfer && ends.any(|op| op.state.is_complete())
        };
        let next = next.filter(|_| waits.iter().all(delivered));
        let gave_up = self.trouble.and_then(|trouble| trouble.at).map(|at| at + self.clocks.error);
        let is_after =
            |op: &OpRecord| gave_up.is_some() && self.clocks.moment(rank, op.begin) > gave_up;
        let came_late =
            first.filter(|&at| is_after(&ops[at]) && !(at > 0 && is_after(&ops[at - 1])));
        let stance = &mut self.ranks[rank];
        match came_late {
            Some(at) => (stance.horizon, stance.came_late) = (at, Some(&ops[at])),
            None => (stance.waits, stance.next) = (waits, next),
        }
        (stance.hidden, stance.entered) = (hidden, entered);
    }

    /// A rank's first unfinished collective that others finished, which they could not have done
    /// unless it had got that far. That is surer than an earlier transfer that was only lined up.
    fn first_finished_by_peers(&self, rank: usize) -> Option<usize> {
        let index = self.index;
        let seats = index.collective_seats(rank).filter(|_| self.view == View::Recorded);
        let passed = seats.map(|seat| &index.seats[seat]).filter_map(|seat| {
            let &first = seat.ops_from(seat.completed).first()?;
            let (op, position) = (seat.op(first), seat.position(seat.op(first)));
            let passed = position < self.furthest[seat.lane] && synchronises(&op.call);
            (passed && !is_unreported(op.state)).then_some(first as usize)
        });
        passed.min()
    }

    /// Unfinished ops that the record only counts: a log never named them, or a ring lost them.
    fn unlisted_waits(&self, rank: usize) -> Vec<Wait<'a>> {
        let seats = self.index.collective_seats(rank).filter(|_| self.view == View::Recorded);
        let waits = seats.filter_map(|id| {
            let seat = &self.index.seats[id];
            let position = seat.member?.progress.completed?.max(seat.completed);
            let first_is_open = seat.ops.first().is_some_and(|&op| self.is_open(seat, seat.op(op)));
            let plausible = match seat.history {
                History::Mentioned => seat.ops.is_empty() && self.ranks[rank].failure.is_none(),
                History::Window => first_is_open && seat.ops_from(position).len() == seat.ops.len(),
                History::Whole | History::Unfinished => false,
            };
            let unlisted = plausible && position < seat.issued && seat.find(position).is_none();
            unlisted.then_some(Wait { seat: id, position, op: None })
        });
        waits.collect()
    }

    pub fn standing(&self, seat: &Seat, position: u64) -> Standing {
        let stance = &self.ranks[seat.rank];
        let recorded = self.view == View::Recorded;
        let waits_here = |wait: &Wait| {
            wait.position == position && std::ptr::eq(&self.index.seats[wait.seat], seat)
        };
        let behind_a_failure = |at: u32| {
            let stopped = stance.failure.is_some() && !stance.behind;
            stopped && at as usize >= stance.entered && is_unreported(seat.op(at).state)
        };
        match seat.find(position) {
            Some(at) if at as usize >= stance.horizon => Standing::Queued,
            Some(at) if behind_a_failure(at) => Standing::Queued,
            Some(at) if !self.is_open(seat, seat.op(at)) => {
                if self.is_firm(seat, at) {
                    Standing::Finished
                } else {
                    Standing::Left
                }
            }
            _ if stance.behind => Standing::Unknown,
            Some(at) if (at as usize) < stance.entered => Standing::Inside,
            Some(at) if recorded && seat.op(at).state == OpState::Started => Standing::Inside,
            Some(_) => Standing::Queued,
            None if !recorded && self.open_ended[seat.rank] => Standing::Left,
            None if !recorded && position >= seat.issued && seat.counted => Standing::Absent,
            None if !recorded => Standing::Left,
            None if position < seat.completed => Standing::Finished,
            None if position >= seat.issued => match seat.history {
                History::Mentioned if !seat.counted && stance.waits.is_empty() => Standing::Unknown,
                _ => Standing::Absent,
            },
            None if stance.waits.iter().any(waits_here) => Standing::Inside,
            None if seat.history == History::Unfinished => Standing::Finished,
            None if stance.waits.iter().any(|wait| wait.op.is_none()) => Standing::Queued,
            None if seat.history == History::Mentioned => Standing::Unknown,
            None if seat.ops.first().is_some_and(|&op| self.is_open(seat, seat.op(op))) => {
                Standing::Unknown
            }
            None => Standing::Left,
        }
    }
}
