//! Each rank's time, cut into its own work, waiting for peers, and transfer.
//!
//! A rank waits from when it blocks in an op until the last peer that it needs has entered; the
//! rest of the op is transfer. Time outside ops is work, and so is the time up to the start of an
//! op while earlier ones are open, since those evidently did not hold the rank up.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;

use super::arrivals::{Arrivals, Interval, NONE};

/// The share of an op by which it may overlap the next and still count as over before it.
const JITTER: f64 = 0.25;

/// A stretch of one rank's time: it works, enters an op, waits, and transfers. A blocking op is one
/// segment. Ops that overlap take several, each with only some of the parts. Times are nanoseconds.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub work: f32,
    pub wait: f32,
    pub transfer: f32,
    /// The [`Arrival`](super::arrivals::Arrival) that it enters after the work.
    pub enters: u32,
    /// The one that it then waits for.
    pub needs: u32,
    /// Its op, as an index into the rank's.
    pub op: u32,
    /// The number of its op's [`CallKind`](super::kinds::CallKind).
    pub kind: u32,
    /// Its index in [`Steps`](super::steps::Steps).
    pub step: u32,
    /// Its op begins in it.
    pub begins: bool,
    /// Its op ends in it.
    pub ends: bool,
}

impl Segment {
    pub fn length(&self) -> f64 {
        f64::from(self.work) + f64::from(self.wait) + f64::from(self.transfer)
    }
}

#[derive(Default)]
pub(super) struct Timeline {
    /// When the first segment begins, on the common time line.
    pub start: f64,
    pub segments: Vec<Segment>,
}

impl Timeline {
    /// Its segments in these steps, as indices.
    pub fn range(&self, steps: std::ops::Range<u32>) -> std::ops::Range<usize> {
        let first_of = |step| self.segments.partition_point(|segment| segment.step < step);
        first_of(steps.start)..first_of(steps.end.max(steps.start))
    }

    /// Its segments in these steps.
    pub fn during(&self, steps: std::ops::Range<u32>) -> &[Segment] {
        &self.segments[self.range(steps)]
    }

    /// From a rank's ops, in the order in which they were posted.
    pub fn new(intervals: &[Interval], arrivals: &Arrivals) -> Self {
        let start = intervals.first().map_or(0.0, |first| first.posted);
        let mut sweep = Sweep { now: start, ..Sweep::default() };
        sweep.segments.reserve(intervals.len());
        for (at, mut interval) in intervals.iter().copied().enumerate() {
            let next = intervals.get(at + 1).map_or(interval.posted, |next| next.posted);
            if interval.ended.is_nan() {
                interval.ended = likely_end(arrivals, &interval, next);
            }
            interval.ended = without_jitter(&interval, &intervals[at + 1..]);
            let needs = arrivals.needed_by(&interval);
            let ready =
                arrivals.all.get(needs as usize).map_or(f64::MIN, |one| one.seen_from(&interval));
            sweep.add(&interval, needs, ready, next);
        }
        sweep.close_until(f64::MAX);
        Self { start, segments: sweep.segments }
    }
}

/// An op's end, moved back to the start of a later op that it barely overlaps. The timers of two
/// streams can differ by that much, and the rank did wait for the first op.
fn without_jitter(interval: &Interval, later: &[Interval]) -> f64 {
    let Interval { blocked, ended, .. } = *interval;
    if later.first().is_none_or(|next| next.posted >= ended) {
        return ended;
    }
    let nearly_over = ended - JITTER * (ended - blocked);
    let next = later.get(later.partition_point(|next| next.posted < nearly_over));
    next.map_or(ended, |next| next.posted.min(ended))
}

/// The end of an op whose source gives none, such as a transfer in a gloo dump: when its peers had
/// come, unless the rank had gone on by then. Without a peer, none of the time can be called work.
fn likely_end(arrivals: &Arrivals, interval: &Interval, next: f64) -> f64 {
    match arrivals.all.get(interval.enters as usize & !1).filter(|arrival| arrival.ranks > 1) {
        Some(arrival) if arrival.at <= next => arrival.at.max(interval.blocked),
        Some(_) => interval.blocked,
        None => next.max(interval.blocked),
    }
}

/// Something that will happen to an open op.
#[derive(Clone, Copy, PartialEq)]
struct Due {
    at: f64,
    blocked: f64,
    op: u32,
    kind: u32,
    needs: u32,
}

impl Eq for Due {}

impl Ord for Due {
    fn cmp(&self, other: &Self) -> Ordering {
        self.at.total_cmp(&other.at).then(self.op.cmp(&other.op))
    }
}

impl PartialOrd for Due {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Goes through one rank's time.
#[derive(Default)]
struct Sweep {
    now: f64,
    segments: Vec<Segment>,
    /// When the open ops have what they need, and when they end.
    ready: BinaryHeap<Reverse<Due>>,
    ends: BinaryHeap<Reverse<Due>>,
}

impl Sweep {
    fn advance(&mut self, to: f64) -> f32 {
        let passed = (to - self.now).max(0.0);
        self.now += passed;
        passed as f32
    }

    fn push(&mut self, op: u32, kind: u32, work: f32) -> &mut Segment {
        let (wait, transfer, enters, needs, step) = (0.0, 0.0, NONE, NONE, 0);
        let (begins, ends) = (false, false);
        let segment = Segment { work, wait, transfer, enters, needs, op, kind, step, begins, ends };
        self.segments.push(segment);
        self.segments.last_mut().expect("just pushed")
    }

    /// `next` is when the op after it is posted.
    fn add(&mut self, interval: &Interval, needs: u32, ready: f64, next: f64) {
        let Interval { op, kind, enters, posted, blocked, ended, .. } = *interval;
        self.close_until(posted);
        let work = self.advance(posted);
        let segment = self.push(op, kind, work);
        (segment.enters, segment.begins) = (enters, true);
        let end = Due { at: ended, blocked, op, kind, needs };
        let ready = (needs != NONE).then(|| Due { at: ready.max(blocked).min(ended), ..end });
        if self.ends.is_empty() && ended <= next {
            ready.inspect(|ready| self.wait(ready));
            self.end(&end);
        } else {
            self.ready.extend(ready.map(Reverse));
            self.ends.push(Reverse(end));
        }
    }

    fn close_until(&mut self, until: f64) {
        while let Some(&Reverse(end)) = self.ends.peek().filter(|end| end.0.at <= until) {
            // Ops of one batch end together, after the last of their peers has come.
            while let Some(&Reverse(ready)) = self.ready.peek().filter(|due| due.0.at <= end.at) {
                self.wait(&ready);
                self.ready.pop();
            }
            self.end(&end);
            self.ends.pop();
        }
    }

    /// The last segment if what is due can be added to it, else a new one.
    fn segment_for(&mut self, due: &Due, work: f32) -> &mut Segment {
        match self.segments.last() {
            Some(last) if last.op == due.op && work == 0.0 => {
                self.segments.last_mut().expect("just seen")
            }
            _ => self.push(due.op, due.kind, work),
        }
    }

    fn wait(&mut self, due: &Due) {
        let (work, wait) = (self.advance(due.blocked), self.advance(due.at));
        let segment = self.segment_for(due, work);
        (segment.needs, segment.wait) = (due.needs, wait);
    }

    fn end(&mut self, due: &Due) {
        let (work, transfer) = (self.advance(due.blocked), self.advance(due.at));
        let segment = self.segment_for(due, work);
        (segment.transfer, segment.ends) = (transfer, true);
    }
}
