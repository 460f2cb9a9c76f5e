//! When each op was open on the common time line, and whose arrival it needed.

use collscope_model::OpKind;
use collscope_model::job::{History, OpRecord, Rank};

use super::clocks::Clocks;
use super::kinds::CallKinds;
use crate::matching::{Matching, synchronises};
use crate::threads::Threads;

/// Stands for no [`Arrival`].
pub(super) const NONE: u32 = u32::MAX;
/// With this many ops timed exactly on each rank, ends that were only observed are not used.
const ENOUGH_EXACT: usize = 8;

/// How the ops of a job were timed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Coverage {
    /// The source has no ends, or hardly any.
    Untimed,
    /// One op in this many has exact times.
    Sampled(f64),
    /// All, or nearly all, have times.
    Full,
}

impl Coverage {
    fn of(ranks: &[Rank]) -> Self {
        let (mut all, mut exact, mut observed) = (0, 0, 0);
        for op in ranks.iter().flat_map(|rank| &rank.ops) {
            all += 1;
            *(if op.end_observed { &mut observed } else { &mut exact }) +=
                usize::from(is_timed(op));
        }
        let others = all - exact;
        if exact >= ENOUGH_EXACT * ranks.len() && (4 * observed > exact || others > 20 * exact) {
            Self::Sampled(all as f64 / exact.max(1) as f64)
        } else if exact + observed == 0 || 200 * (exact + observed) < all {
            Self::Untimed
        } else {
            Self::Full
        }
    }

    /// How many ops each timed one stands for.
    pub fn weight(self) -> f64 {
        if let Self::Sampled(weight) = self { weight } else { 1.0 }
    }
}

fn is_timed(op: &OpRecord) -> bool {
    op.state.is_complete() && op.end.is_some() && op.started.or(op.begin).is_some()
}

/// The moment by which some ranks had all entered an op. Each matched op has two, side by side:
/// that of all its ranks at an even index, then that of its sender or root.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub at: f64,
    /// How many ranks it takes.
    pub ranks: u32,
    /// The one that came last.
    pub last: u32,
    /// The first end of an op that synchronises.
    first_end: f64,
    /// The op's shortest time, and the rank that had it.
    shortest: (f32, u32),
}

impl Arrival {
    const NOBODY: Self =
        Self { at: f64::MIN, ranks: 0, last: 0, first_end: f64::MAX, shortest: (f32::MAX, 0) };

    fn add(&mut self, rank: u32, interval: &Interval) {
        self.ranks += 1;
        if interval.posted > self.at {
            (self.at, self.last) = (interval.posted, rank);
        }
        if let Need::Together = interval.need {
            self.first_end = self.first_end.min(interval.ended);
        }
        let took = ((interval.ended - interval.posted) as f32, rank);
        self.shortest = if took.0 < self.shortest.0 { took } else { self.shortest };
        self.last = if self.is_misaligned() { self.shortest.1 } else { self.last };
    }

    /// One rank seems to have left before another came, as when a clock was set during the run.
    fn is_misaligned(&self) -> bool {
        self.first_end < self.at
    }

    /// When it was, as one of its ops saw it. If the clocks cannot tell, the durations do: all
    /// ranks leave together, so the one that came last spent the least time in the op.
    pub fn seen_from(&self, interval: &Interval) -> f64 {
        if self.is_misaligned() { interval.ended - f64::from(self.shortest.0) } else { self.at }
    }
}

/// Whose arrival an op cannot end without. A library may buffer a send or relay a broadcast, so
/// such an op needs more only where it is seen to have waited.
#[derive(Clone, Copy)]
enum Need {
    /// Everyone's, on all its ranks.
    Together,
    Everyone,
    Sender,
    RootAtLeast,
    Unknown,
}

impl Need {
    fn of(record: &Rank, op: &OpRecord) -> Self {
        let is_root = || op.call.peer.is_some() && op.call.peer == record.member_of(op).comm_rank;
        match op.call.kind {
            OpKind::Recv => Self::Sender,
            OpKind::Reduce | OpKind::Gather if is_root() => Self::Everyone,
            OpKind::Broadcast | OpKind::Scatter if !is_root() => Self::RootAtLeast,
            _ if synchronises(&op.call) => Self::Together,
            _ => Self::Unknown,
        }
    }
}

/// One op on the common time line.
#[derive(Clone, Copy)]
pub(super) struct Interval {
    /// Its index in the rank's ops.
    pub op: u32,
    /// The number of its kind of call.
    pub kind: u32,
    need: Need,
    /// The [`Arrival`] that it is part of. An odd one includes the even one before it.
    pub enters: u32,
    /// When its peers could first see it.
    pub posted: f64,
    /// When the rank began to wait for it.
    pub blocked: f64,
    /// NaN if the source does not say.
    pub ended: f64,
}

pub(super) struct Arrivals<'a> {
    matching: &'a Matching<'a>,
    clocks: Clocks,
    pub coverage: Coverage,
    /// For each sequence, the positions that are used and the index of the first one's arrivals.
    places: Vec<(std::ops::Range<u64>, u32)>,
    pub all: Vec<Arrival>,
}

impl<'a> Arrivals<'a> {
    /// Also gives each rank's ops, in the order in which they were posted.
    pub fn new(
        matching: &'a Matching<'a>,
        kinds: &CallKinds,
        threads: Threads,
    ) -> (Self, Vec<Vec<Interval>>) {
        let mut total = 0;
        let mut place = |sequence| {
            let entries = matching.participants_of(sequence).iter().map(|one| &one.entries);
            let last = entries.clone().filter_map(|all| all.last()).map(|e| e.position).max();
            let first = entries.clone().filter_map(|all| all.first()).map(|e| e.position).min();
            let end = last.map_or(0, |last| last.saturating_add(1));
            // Positions further back than all the entries together have nothing to be matched with.
            let held = entries.map(|all| all.len() as u64).sum();
            let start = first.unwrap_or(0).max(end.saturating_sub(held));
            let index = total;
            total += 2 * (end - start) as u32;
            (start..end, index)
        };
        let places = (0..matching.sequences.len()).map(&mut place).collect();
        let mut arrivals = Self {
            matching,
            clocks: Clocks::new(matching),
            coverage: Coverage::of(matching.job.ranks()),
            places,
            all: vec![Arrival::NOBODY; total as usize],
        };
        let ranks = (0..matching.job.ranks().len()).collect();
        let by_rank = threads.map(ranks, &|rank| arrivals.intervals(rank, kinds));
        for (rank, intervals) in by_rank.iter().enumerate() {
            for interval in intervals.iter().filter(|interval| interval.enters != NONE) {
                let index = interval.enters as usize;
                for arrival in &mut arrivals.all[index & !1..=index] {
                    arrival.add(rank as u32, interval);
                }
            }
        }
        (arrivals, by_rank)
    }

    /// A rank's ops, from where its record has them all to the last that ended.
    fn intervals(&self, rank: usize, kinds: &CallKinds) -> Vec<Interval> {
        let record = self.matching.rank(rank);
        let mut kind_of = kinds.on_rank(self.matching.job, record);
        let mut into = Vec::<Interval>::with_capacity(record.ops.len());
        let untimed = self.coverage == Coverage::Untimed;
        let sampled = matches!(self.coverage, Coverage::Sampled(_));
        let last = record.ops.iter().rposition(|op| untimed || is_timed(op));
        let at = |time| self.clocks.at(rank, time);
        let mut ends = vec![f64::MIN; record.members.len()];
        let mut any_end = f64::MIN;
        for index in first_unbroken(record)..last.map_or(0, |last| last + 1) {
            let op = &record.ops[index];
            let is_setup = op.call.is_init_or_finalize();
            let Some(begin) = op.begin.or(op.started).filter(|_| !is_setup).map(at) else {
                continue;
            };
            let (kind, need) = (kind_of(op), Need::of(record, op));
            let point = |at| Interval {
                op: index as u32,
                kind,
                need,
                enters: NONE,
                posted: at,
                blocked: at,
                ended: at,
            };
            if untimed || (sampled && (op.end_observed || !is_timed(op))) {
                into.push(point(op.end.filter(|_| sampled).map_or(begin, at)));
                continue;
            }
            let ended = op.end.filter(|_| is_timed(op)).map_or(f64::NAN, at);
            let batch = into.last().filter(|_| op.group != 0);
            let batch = batch.filter(|last| record.ops[last.op as usize].group == op.group);
            let comm = self.matching.job.comm(record.member_of(op).comm);
            // An op that was issued ahead of time cannot have started before the last one ended.
            let queued_until = match batch {
                Some(batch) => batch.posted,
                None if op.end_observed => any_end,
                None if op.call.kind.is_p2p() || comm.mpi_rules => f64::MIN,
                None => ends[op.member as usize],
            };
            let start = if queued_until <= ended { begin.max(queued_until) } else { begin };
            let blocked = op.started.map_or(start, at).min(ended);
            let posted = if op.call.nonblocking { begin.min(blocked) } else { blocked };
            (ends[op.member as usize], any_end) = (ended, any_end.max(ended));
            let enters = self.entered_by(rank, index).unwrap_or(NONE);
            into.push(Interval { enters, posted, blocked, ended, ..point(0.0) });
        }
        if sampled {
            keep_points_outside(&mut into);
        }
        if !into.is_sorted_by(|a, b| a.posted <= b.posted) {
            into.sort_by(|a, b| a.posted.total_cmp(&b.posted));
        }
        into
    }

    fn entered_by(&self, rank: usize, op: usize) -> Option<u32> {
        let (id, position) = self.matching.locate(rank, op)?;
        let participant = &self.matching.participants[id];
        let (positions, first) = &self.places[participant.sequence];
        let call = &self.matching.rank(rank).ops[op].call;
        let is_source = match call.kind {
            OpKind::Send => true,
            OpKind::Broadcast | OpKind::Scatter => {
                call.peer.is_some() && call.peer == participant.place()
            }
            _ => false,
        };
        let nth = positions.contains(&position).then(|| (position - positions.start) as u32)?;
        Some(first + 2 * nth + u32::from(is_source))
    }

    /// Whether any op has times on several ranks.
    pub fn any_shared(&self) -> bool {
        self.all.iter().any(|arrival| arrival.ranks > 1)
    }

    /// The arrival that an op could not end without.
    pub fn needed_by(&self, interval: &Interval) -> u32 {
        if interval.enters == NONE {
            return NONE;
        }
        let (everyone, source) = (interval.enters & !1, interval.enters | 1);
        let Arrival { at, shortest, .. } = self.all[everyone as usize];
        // Clocks are aligned only roughly, so an op that plainly waited for its peer has some leeway.
        let took = interval.ended - interval.blocked;
        let latest =
            interval.ended + if took > 4.0 * f64::from(shortest.0) { took / 4.0 } else { 0.0 };
        let needed = match interval.need {
            Need::Together | Need::Everyone => everyone,
            Need::Sender => source,
            _ if at > interval.blocked && at <= latest => everyone,
            Need::RootAtLeast => source,
            Need::Unknown => return NONE,
        };
        if self.all[needed as usize].ranks == 0 { NONE } else { needed }
    }
}

/// An end that the host noticed late must not seem to fall inside an op that was timed.
fn keep_points_outside(intervals: &mut [Interval]) {
    let mut next = f64::MAX;
    for interval in intervals.iter_mut().rev() {
        if interval.ended == interval.posted {
            let at = interval.ended.min(next);
            (interval.posted, interval.blocked, interval.ended) = (at, at, at);
        }
        next = interval.posted;
    }
}

/// The first op from which the record has every op. Each communicator may have its own ring, and
/// the time in ops that a busy one has lost must not pass for work.
fn first_unbroken(rank: &Rank) -> usize {
    if rank.members.iter().all(|member| member.history != History::Window) {
        return 0;
    }
    let mut held = vec![(0usize, 0usize); rank.members.len()];
    for (at, op) in rank.ops.iter().enumerate().rev() {
        if op.state.is_complete() {
            held[op.member as usize] = (held[op.member as usize].0 + 1, at);
        }
    }
    let most = held.iter().map(|held| held.0).max().unwrap_or(0);
    let wrapped = held.iter().zip(&rank.members).filter(|((count, first), member)| {
        member.history == History::Window && 2 * count > most && rank.ops[*first].seq > 0
    });
    wrapped.map(|((_, first), _)| *first).max().unwrap_or(0)
}
