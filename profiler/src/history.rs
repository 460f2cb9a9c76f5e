//! Keeps the history of step times and of time in ops, from the ops that the watchdog finds ended.
//!
//! The op's path has no part in it. A mark is kept for each step, or for each op if the job gives
//! no steps. Whenever they fill the section, every other one makes room and the stride doubles.

use std::sync::Arc;

use collscope_record::layout::{Ending, MarkWords, Marks, OpArgs, Wire};

use crate::comm::CommState;

/// Of one communicator's new ops, at most this many are read in one look.
const MOST_READ: usize = 4096;

/// An op that has ended. Times are ticks.
#[derive(Clone, Copy)]
struct Ended {
    start: u64,
    end: u64,
    /// Plus one.
    step: u64,
}

/// How far a communicator's ring has been read.
#[derive(Default)]
struct Cursor {
    serial: u32,
    seen: u64,
    /// The tickets that were in flight.
    open: Vec<u64>,
}

pub(crate) struct History {
    marks: &'static Marks,
    /// Sorted by serial.
    cursors: Vec<Cursor>,
    totals: MarkWords,
    /// The current step plus one, and how many the job has given.
    step: u64,
    steps: u64,
    /// The indices of the marks in use, oldest first, and of those that have made room.
    used: Vec<u16>,
    free: Vec<u16>,
    /// Every `stride`-th step or op gets a mark. `passed` counts them.
    stride: u64,
    passed: u64,
    /// The beginning of the first step.
    first_step: MarkWords,
}

impl History {
    pub fn new(marks: &'static Marks) -> Self {
        let (cursors, totals, used, free, first_step) = Default::default();
        Self {
            marks,
            cursors,
            totals,
            step: 0,
            steps: 0,
            used,
            free,
            stride: 1,
            passed: 0,
            first_step,
        }
    }

    /// Takes in the ops that have ended since the last look.
    pub fn look(&mut self, comms: &[Arc<CommState>]) {
        let (mut ended, mut missed, mut unbroken_from) = (Vec::new(), 0, 0);
        let mut earlier = std::mem::take(&mut self.cursors);
        for state in comms {
            let known = earlier.binary_search_by_key(&state.serial, |cursor| cursor.serial).ok();
            let known = known.map(|at| (earlier[at].seen, std::mem::take(&mut earlier[at].open)));
            let (seen, open) = known.unwrap_or_default();
            let mut cursor = Cursor { serial: state.serial, seen, open };
            let (lost, from) = cursor.read(state, &mut ended);
            (missed, unbroken_from) = (missed + lost, unbroken_from.max(from));
            self.cursors.push(cursor);
        }
        self.cursors.sort_unstable_by_key(|cursor| cursor.serial);
        ended.sort_by_key(|op| op.end);
        let (before_gap, ended) =
            ended.split_at(ended.partition_point(|op| op.end < unbroken_from));
        self.add(missed + before_gap.len() as u64, ended);
    }

    /// `missed` ops came before these, which are sorted by their end.
    fn add(&mut self, missed: u64, ended: &[Ended]) {
        let Some(first) = ended.first() else {
            self.totals.ops += missed;
            return;
        };
        if self.totals.ticks == 0 {
            self.totals.ticks = first.start;
            self.totals.ops += missed;
            self.keep(MarkWords { step: first.step, ..self.totals });
        } else if missed > 0 {
            // They are taken to have lasted as long as the ops that were seen.
            let seen: u64 = ended.iter().map(|op| op.end - op.start).sum();
            let gap = first.start.saturating_sub(self.totals.ticks);
            self.totals.in_ops += (seen / ended.len() as u64).saturating_mul(missed).min(gap);
            (self.totals.ticks, self.totals.estimated) = (self.totals.ticks + gap, true);
            self.totals.ops += missed;
            // A step that began in the gap gets no mark, as its time is not known.
            self.step = if self.steps > 1 { first.step } else { self.step };
        }
        for op in ended {
            // An op of the step before may still end on another stream.
            if op.step > self.step || (op.step != 0 && op.step + 1 < self.step) {
                self.begin_step(op.step);
            }
            self.totals.in_ops += op.end.saturating_sub(op.start.max(self.totals.ticks));
            (self.totals.ticks, self.totals.ops) =
                (self.totals.ticks.max(op.end), self.totals.ops + 1);
            if self.steps < 2 {
                self.pass(self.totals);
            }
        }
        self.marks.set(0, &self.totals);
    }

    fn begin_step(&mut self, step: u64) {
        let mark = MarkWords { step, ..self.totals };
        (self.step, self.steps) = (step, self.steps + 1);
        match self.steps {
            1 => self.first_step = mark,
            2 => {
                // The job does count steps, so the marks of single ops give way.
                self.free.append(&mut self.used);
                (self.stride, self.passed) = (1, 0);
                self.keep(self.first_step);
                self.pass(mark);
            }
            _ => self.pass(mark),
        }
    }

    fn pass(&mut self, mark: MarkWords) {
        self.passed += 1;
        if self.passed & (self.stride - 1) != 0 {
            return;
        }
        self.keep(mark);
        if self.used.len() == Marks::CAPACITY - 1 {
            self.free.extend(self.used.iter().skip(1).step_by(2));
            self.used = self.used.iter().copied().step_by(2).collect();
            self.stride *= 2;
        }
    }

    fn keep(&mut self, mark: MarkWords) {
        let index = self.free.pop().unwrap_or(self.used.len() as u16 + 1);
        self.marks.set(index.into(), &mark);
        self.used.push(index);
    }
}

impl Cursor {
    /// Adds the ops that have ended. Gives how many left the ring unseen, and in that case the end
    /// of the first that did not.
    fn read(&mut self, state: &CommState, ended: &mut Vec<Ended>) -> (u64, u64) {
        let (slots, head) = (state.view.slots, state.view.header.position.head.observe());
        let first = self.seen.max(head.saturating_sub(slots.len().min(MOST_READ) as u64));
        let (mut lost, mut unbroken_from, mut after_loss) =
            (first - self.seen, 0, first > self.seen);
        let open = std::mem::take(&mut self.open);
        for ticket in open.into_iter().chain(first + 1..=head) {
            match slots[(ticket - 1) as usize % slots.len()].read() {
                // The ring stepped over this slot.
                Some(op) if op.state.ticket() < ticket => {}
                Some(op) if op.state.ticket() == ticket && op.state.is_held() => {
                    self.open.push(ticket)
                }
                Some(op) if op.state.ticket() == ticket => {
                    let args = OpArgs::unpack(op.args);
                    let end = if op.state.has(Ending::ENDED) { op.end } else { args.begin };
                    let start = if op.started == 0 { args.begin } else { op.started };
                    let start = if op.state.has(Ending::COMPLETED) { start.min(end) } else { end };
                    if !args.has(OpArgs::SETUP) {
                        ended.push(Ended { start, end, step: args.step });
                    }
                    if ticket > first && std::mem::take(&mut after_loss) {
                        unbroken_from = end;
                    }
                }
                _ => (lost, after_loss) = (lost + 1, true),
            }
        }
        self.seen = head;
        (lost, unbroken_from)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use collscope_record::layout::Overlay;

    use super::*;

    fn history() -> History {
        let words = Vec::from_iter((0..Marks::WORDS).map(|_| AtomicU64::new(0))).leak();
        History::new(Marks::over(words).unwrap())
    }

    /// Op `n` runs for the last 3 of each 10 ticks.
    fn ops(numbers: std::ops::Range<u64>, step: fn(u64) -> u64) -> Vec<Ended> {
        numbers.map(|n| Ended { start: 10 * n + 7, end: 10 * n + 10, step: step(n) }).collect()
    }

    #[test]
    fn marks_span_the_whole_run_evenly_however_long_it_is() {
        let mut history = history();
        history.add(0, &ops(0..100_000, |n| n / 4 + 1));
        let marks = history.marks.read();
        let steps: Vec<u64> = marks.iter().filter_map(|mark| mark.step.checked_sub(1)).collect();
        assert_eq!((steps[0], steps[steps.len() - 1]), (0, 24_992));
        assert!(steps.windows(2).all(|pair| pair[1] - pair[0] <= 16), "{steps:?}");
        for mark in marks.iter().skip(1) {
            assert_eq!((mark.ticks, mark.in_ops), (10 * mark.ops, 3 * mark.ops));
            assert!(mark.step == 0 || mark.ops == 4 * (mark.step - 1));
        }
    }

    #[test]
    fn ops_that_left_the_ring_unseen_are_estimated_and_flagged() {
        let mut history = history();
        history.add(0, &ops(0..10, |_| 0));
        history.add(90, &ops(100..110, |_| 0));
        let last = *history.marks.read().last().unwrap();
        assert_eq!((last.ops, last.in_ops, last.estimated), (110, 330, true));
    }
}
