//! When the trouble began, and how long a wait must be to count as part of it.

use collscope_model::WorkResult;
use collscope_model::job::{Liveness, OpRecord, OpState, Rank, Time};

use crate::clocks::{Clocks, MILLISECOND, SECOND, nanoseconds};
use crate::matching::Matching;
use crate::threads::Threads;

/// The shortest wait that counts as a hang while the job may still go on.
pub const LIVE_PATIENCE: i64 = SECOND;
/// The same once the waiting rank has ended.
const ENDED_PATIENCE: i64 = 250 * MILLISECOND;
/// Heartbeats this close together may have stopped at one moment.
pub const HEARTBEAT_SLACK: i64 = 150 * MILLISECOND;
/// A snapshot taken this long into a wait is current, however long the wait goes on.
pub const SNAPSHOT_HORIZON: i64 = 30 * SECOND;
/// How long a launcher may take to end a job. Slurm and Kubernetes send SIGKILL after 30 s.
pub const LONGEST_GRACE: i64 = 35 * SECOND;

/// What decides whether an op finished.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum View {
    /// The record, and where it does not say, what the ranks issued.
    Recorded,
    /// The calls alone, made one at a time.
    Rehearsed,
}

/// The landmarks of one rank's record.
#[derive(Default)]
pub struct RankTimes<'a> {
    /// Its first op that timed out or failed.
    pub failure: Option<&'a OpRecord>,
    /// Its ops from here on were issued after that, and say nothing of the cause.
    pub horizon: usize,
    /// Its last completed op.
    pub last_done: Option<usize>,
    /// When it last completed one.
    last_end: Option<Time>,
    /// Its second longest completed op. The longest often includes the start-up.
    usual_ns: i64,
}

/// The first op of the job to fail.
#[derive(Clone, Copy)]
pub struct Trouble {
    pub at: Option<i64>,
    pub is_timeout: bool,
}

/// Moments are on the common time line of [`Clocks`]; durations come from one rank's own clock.
pub struct Timeline<'a> {
    records: &'a [Rank],
    pub view: View,
    pub clocks: Clocks,
    pub ranks: Vec<RankTimes<'a>>,
    pub trouble: Option<Trouble>,
    /// When the trouble showed, or else the last sign of life from any rank.
    pub end: Option<i64>,
    /// When the first op timed out, if that was the first failure.
    pub gave_up: Option<i64>,
}

impl<'a> Timeline<'a> {
    pub fn new(matching: &Matching<'a>, view: View) -> Self {
        let (records, clocks) = (matching.job.ranks(), Clocks::new(matching));
        let ranks: Vec<RankTimes> = Threads::for_job(matching.job)
            .map(records.iter().collect(), &|rank| landmarks(rank, view));
        let failures = ranks.iter().enumerate().filter_map(|(rank, times)| {
            let op = times.failure?;
            Some(Trouble { at: clocks.moment(rank, op.end), is_timeout: timed_out(op) })
        });
        let trouble = failures.min_by_key(|first| (first.at.is_none(), first.at, first.is_timeout));
        let seen =
            records.iter().enumerate().filter_map(|(at, rank)| clocks.moment(at, rank.as_of));
        let end = trouble.and_then(|trouble| trouble.at).or(seen.max());
        // An op that goes on waiting past its timeout has no end.
        let deadlines = ranks.iter().enumerate().filter_map(|(rank, times)| {
            let op = times.failure?;
            clocks.moment(rank, op.begin.max(op.started))?.checked_add(timeout(op)?)
        });
        let gave_up = trouble
            .filter(|trouble| trouble.is_timeout)
            .and_then(|trouble| trouble.at.or(deadlines.min()));
        Self { records, view, clocks, ranks, trouble, end, gave_up }
    }

    /// Whether the first failure was an error, which ends all waiting, and not a timeout.
    pub fn began_with_an_error(&self) -> bool {
        self.trouble.is_some_and(|trouble| !trouble.is_timeout)
    }

    /// When a rank's record was last current.
    pub fn as_of(&self, rank: usize) -> Option<i64> {
        self.clocks.moment(rank, self.records[rank].as_of)
    }

    /// When a rank began to wait in an op: not before it was done with the ones ahead of it.
    pub fn wait_start(&self, rank: usize, op: &OpRecord) -> Option<Time> {
        let done = self.ranks[rank].last_end.filter(|_| !op.state.has_failed());
        op.begin.max(op.started).map(|begun| done.map_or(begun, |done| done.max(begun)))
    }

    /// How long it has waited there, or had when it gave up.
    pub fn waited(&self, rank: usize, op: &OpRecord) -> Option<i64> {
        let until = op.end.filter(|_| op.state.has_failed()).or(self.records[rank].as_of)?;
        Some(nanoseconds(until) - nanoseconds(self.wait_start(rank, op)?))
    }

    /// How long a rank had neither begun nor finished an op.
    pub fn quiet(&self, rank: usize) -> Option<i64> {
        let record = &self.records[rank];
        let last = record.ops.last().and_then(|op| op.begin.max(op.end));
        Some(nanoseconds(record.as_of?) - nanoseconds(last.max(self.ranks[rank].last_end)?))
    }

    /// The wait beyond which a rank is stuck rather than early.
    pub fn patience(&self, rank: usize, op: &OpRecord) -> i64 {
        let ended = matches!(self.records[rank].liveness, Liveness::Exited | Liveness::Silent);
        let floor = if ended { ENDED_PATIENCE } else { LIVE_PATIENCE };
        let timeout = timeout(op).unwrap_or(i64::MAX);
        let limit = if timed_out(op) { timeout / 2 } else { timeout };
        floor.max(self.ranks[rank].usual_ns.saturating_mul(2)).min(limit)
    }

    /// Whether a wait shows a hang. One of unknown length is taken to: that is why dumps are made.
    pub fn is_overdue(&self, rank: usize, op: Option<&OpRecord>) -> bool {
        let Some(op) = op.filter(|_| self.view == View::Recorded) else { return true };
        op.state.has_failed()
            || self.records[rank].liveness == Liveness::Exited
            || self.waited(rank, op).is_none_or(|waited| waited >= self.patience(rank, op))
    }

    /// Whether a rank's heartbeat stopped without its having seen any trouble.
    pub fn fell_silent(&self, rank: usize) -> bool {
        self.view == View::Recorded
            && self.records[rank].liveness == Liveness::Silent
            && self.ranks[rank].failure.is_none()
    }

    /// Whether a rank began an op only after another had given up.
    pub fn is_after_trouble(&self, rank: usize, op: &OpRecord) -> bool {
        let gave_up = self.trouble.and_then(|trouble| trouble.at).map(|at| at + self.clocks.error);
        gave_up.is_some() && self.clocks.moment(rank, op.begin) > gave_up
    }
}

pub fn timed_out(op: &OpRecord) -> bool {
    op.state == OpState::Ended(WorkResult::Timeout)
}

/// How long an op was given.
pub fn timeout(op: &OpRecord) -> Option<i64> {
    op.call.timeout_ms.filter(|&ms| ms > 0).map(|ms| ms.min(1 << 40) as i64 * MILLISECOND)
}

fn landmarks(rank: &Rank, view: View) -> RankTimes<'_> {
    let mut times = RankTimes { horizon: rank.ops.len(), ..RankTimes::default() };
    let mut longest = 0;
    for (at, op) in rank.ops.iter().enumerate() {
        let gave_up = times.failure.and_then(|failure| failure.end);
        if gave_up.is_some() && op.begin >= gave_up {
            times.horizon = at;
            break;
        }
        if op.state.is_complete() {
            (times.last_done, times.last_end) = (Some(at), times.last_end.max(op.end));
            let took = op.end.zip(op.started.or(op.begin));
            let took = took.map_or(0, |(end, start)| nanoseconds(end) - nanoseconds(start));
            times.usual_ns = times.usual_ns.max(took.min(longest));
            longest = longest.max(took);
        } else if view == View::Recorded && op.state.has_failed() {
            times.failure.get_or_insert(op);
        }
    }
    times
}
