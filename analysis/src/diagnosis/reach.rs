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
        made: index.seats.iter().map(|seat| (0, holds_up(seat, 0, open_ended))).collect(),
        passed: vec![0; index.lanes.len()],
        holding: vec![0; index.lanes.len()],
        awake: (0..index.job.ranks().len()).collect(),
    };
    (0..index.lanes.len()).for_each(|lane| run.advance(lane));
    // Each rank's next op, and the (lane, position) of its calls that have yet to return.
    let mut cursors = vec![(0, Vec::new()); index.job.ranks().len()];
    while let Some(rank) = run.awake.pop() {
        let ops = &index.rank(rank).ops;
        let (next, calls) = &mut cursors[rank];
        loop {
            while calls.pop_if(|&mut (lane, position)| position < run.passed[lane]).is_some() {}
            if !calls.is_empty() || *next == ops.len() {
                break;
            }
            let batch = *next..batch_end(ops, *next);
            *next = batch.end;
            for op in &ops[batch] {
                if let Some(id) = index.seat_of(rank, op) {
                    let (lane, position) = (index.seats[id].lane, index.seats[id].position(op));
                    run.make(id, position);
                    calls.push((lane, position));
                }
            }
        }
    }
    run.passed
}

struct Run<'i, 'a> {
    index: &'i Index<'a>,
    open_ended: &'i [bool],
    /// How many of its ops each seat has made, and the first position that it holds up.
    made: Vec<(usize, u64)>,
    /// Each lane's first position that has not finished.
    passed: Vec<u64>,
    /// How many seats have yet to make the call at that position.
    holding: Vec<usize>,
    awake: Vec<usize>,
}

/// The first position that a seat holds up once it has made so many of its ops. What its record
/// has lost, it is taken to have made.
fn holds_up(seat: &Seat, made: usize, open_ended: &[bool]) -> u64 {
    seat.ops.get(made).map_or_else(|| limit(seat, open_ended), |&op| seat.position(seat.op(op)))
}

impl Run<'_, '_> {
    fn next(&self, id: usize) -> u64 {
        self.made[id].1
    }

    fn make(&mut self, id: usize, position: u64) {
        let seat = &self.index.seats[id];
        let held = self.next(id) == self.passed[seat.lane];
        let (made, next) = &mut self.made[id];
        while *made < seat.ops.len() && *next <= position {
            *made += 1;
            *next = holds_up(seat, *made, self.open_ended);
        }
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
