//! How far each lane can have got, judging only by what the ranks issued.
//!
//! Both functions give, for each lane, the first position that cannot have finished.

use super::index::{Index, Seat, batch_end};

/// No position is blocked.
pub(super) const CLEAR: u64 = u64::MAX;

/// Where a seat's calls are known to stop. An `open_ended` rank may have made more.
fn limit(seat: &Seat, open_ended: &[bool]) -> u64 {
    if seat.counted && !open_ended[seat.rank] { seat.issued } else { CLEAR }
}

/// The cautious view: an op is blocked if some rank never issued it, or issued it behind a blocked
/// one. Ops that all ranks issued in crossed orders are let through, since they may have been on
/// different streams or in a batch that the source does not show.
pub(super) fn behind_absences(index: &Index, open_ended: &[bool]) -> Vec<u64> {
    let mut blocked = vec![CLEAR; index.lanes.len()];
    let mut blocked_ops: Vec<usize> = index.job.ranks().iter().map(|rank| rank.ops.len()).collect();
    let lowest_limit = |lane| index.seats_of(lane).iter().map(|s| limit(s, open_ended)).min();
    let mut work: Vec<(usize, u64)> =
        (0..index.lanes.len()).filter_map(|lane| Some((lane, lowest_limit(lane)?))).collect();
    while let Some((lane, position)) = work.pop() {
        if position >= blocked[lane] {
            continue;
        }
        blocked[lane] = position;
        for seat in index.seats_of(lane).iter().filter(|seat| !seat.is_closed()) {
            let ops = &index.rank(seat.rank).ops;
            let first = seat.ops_from(position).first();
            let Some(&first) = first.filter(|&&op| !seat.op(op).state.is_complete()) else {
                continue;
            };
            let from = batch_end(ops, first as usize).min(blocked_ops[seat.rank]);
            // Backwards, so that the earliest is taken first and makes the others needless.
            for op in ops[from..blocked_ops[seat.rank]].iter().rev() {
                if let Some(behind) = index.seat_of(seat.rank, op).map(|seat| &index.seats[seat])
                    && !op.state.is_complete()
                {
                    work.push((behind.lane, behind.position(op)));
                }
            }
            blocked_ops[seat.rank] = from;
        }
    }
    blocked
}

/// The strict view: each rank makes its calls one batch at a time, and a call returns only when
/// all its ranks have made it.
pub(super) fn one_at_a_time(index: &Index, open_ended: &[bool]) -> Vec<u64> {
    let mut run = Run {
        index,
        open_ended,
        made: vec![0; index.seats.len()],
        passed: vec![0; index.lanes.len()],
        holding: vec![0; index.lanes.len()],
        awake: (0..index.job.ranks().len()).collect(),
    };
    (0..index.lanes.len()).for_each(|lane| run.advance(lane));
    // Each rank's first op that has not returned, and its first that it has not made.
    let mut cursors = vec![(0, 0); index.job.ranks().len()];
    while let Some(rank) = run.awake.pop() {
        let ops = &index.rank(rank).ops;
        let (returned, made) = &mut cursors[rank];
        while *returned < ops.len() {
            if returned == made {
                *made = batch_end(ops, *returned);
                for op in &ops[*returned..*made] {
                    if let Some(seat) = index.seat_of(rank, op) {
                        run.make(seat, index.seats[seat].position(op));
                    }
                }
            }
            let op = &ops[*returned];
            let seat = index.seat_of(rank, op).map(|seat| &index.seats[seat]);
            if seat.is_some_and(|seat| seat.position(op) >= run.passed[seat.lane]) {
                break;
            }
            *returned += 1;
        }
    }
    run.passed
}

struct Run<'i, 'a> {
    index: &'i Index<'a>,
    open_ended: &'i [bool],
    /// How many of its ops each seat has made.
    made: Vec<usize>,
    /// Each lane's first position that has not finished.
    passed: Vec<u64>,
    /// How many seats have yet to make the call at that position.
    holding: Vec<usize>,
    awake: Vec<usize>,
}

impl Run<'_, '_> {
    /// The first position that a seat holds up. What its record has lost, it is taken to have made.
    fn next(&self, id: usize) -> u64 {
        let seat = &self.index.seats[id];
        let op = seat.ops.get(self.made[id]);
        op.map_or_else(|| limit(seat, self.open_ended), |&op| seat.position(seat.op(op)))
    }

    fn make(&mut self, id: usize, position: u64) {
        let seat = &self.index.seats[id];
        let held = self.next(id) == self.passed[seat.lane];
        let ahead = seat.ops[self.made[id]..].iter();
        self.made[id] += ahead.take_while(|&&op| seat.position(seat.op(op)) <= position).count();
        if held && self.next(id) > self.passed[seat.lane] {
            self.holding[seat.lane] -= 1;
            if self.holding[seat.lane] == 0 {
                self.advance(seat.lane);
            }
        }
    }

    fn advance(&mut self, lane: usize) {
        let seats = self.index.lanes[lane].seats.clone();
        let passed = seats.clone().map(|seat| self.next(seat)).min().unwrap_or(CLEAR);
        self.holding[lane] = seats.filter(|&seat| self.next(seat) == passed).count();
        self.passed[lane] = passed;
        self.awake.extend(self.index.seats_of(lane).iter().map(|seat| seat.rank));
    }
}
