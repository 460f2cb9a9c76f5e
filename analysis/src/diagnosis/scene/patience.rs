//! How long ranks have waited, and whether that is long.

use collscope_model::job::{Liveness, OpRecord, Time};

use super::{HEARTBEAT_SLACK, LIVE_PATIENCE, Scene, View, timed_out};
use crate::diagnosis::clocks::{MILLISECOND, nanoseconds};
use crate::diagnosis::index::has_failed;

/// The shortest wait that counts as a hang once the waiting rank has ended.
const ENDED_PATIENCE: i64 = 250 * MILLISECOND;

impl Scene<'_, '_> {
    /// When a rank began to wait in an op: not before it was done with the ones ahead of it.
    pub fn wait_start(&self, rank: usize, op: &OpRecord) -> Option<Time> {
        let done = self.ranks[rank].last_done.and_then(|at| self.index.rank(rank).ops[at].end);
        let begun = op.begin.max(op.started)?;
        Some(done.filter(|_| !has_failed(op.state)).map_or(begun, |done| done.max(begun)))
    }

    /// How long it has waited there, or had when it gave up, by its own clock.
    pub fn waited(&self, rank: usize, op: &OpRecord) -> Option<i64> {
        let until = op.end.filter(|_| has_failed(op.state)).or(self.index.rank(rank).as_of)?;
        Some(nanoseconds(until) - nanoseconds(self.wait_start(rank, op)?))
    }

    /// How long a rank had neither begun nor finished an op, by its own clock.
    pub fn quiet(&self, rank: usize) -> Option<i64> {
        let record = self.index.rank(rank);
        let last = record.ops.last().and_then(|op| op.begin.max(op.end));
        Some(nanoseconds(record.as_of?) - nanoseconds(last?))
    }

    /// The wait beyond which a rank is stuck rather than early.
    pub fn patience(&self, rank: usize, op: Option<&OpRecord>) -> i64 {
        let ended = matches!(self.index.rank(rank).liveness, Liveness::Exited | Liveness::Silent);
        let floor = if ended { ENDED_PATIENCE } else { LIVE_PATIENCE };
        let timeout = op.and_then(|op| op.call.timeout_ms).filter(|&ms| ms > 0);
        let timeout = timeout.map_or(i64::MAX, |ms| ms.min(1 << 40) as i64 * MILLISECOND);
        let limit = if op.is_some_and(timed_out) { timeout / 2 } else { timeout };
        floor.max(self.ranks[rank].usual_ns.saturating_mul(2)).min(limit)
    }

    /// Whether a wait shows a hang. One of unknown length is taken to: that is why dumps are made.
    pub fn is_overdue(&self, rank: usize, op: Option<&OpRecord>) -> bool {
        let Some(op) = op.filter(|_| self.view == View::Recorded) else { return true };
        has_failed(op.state)
            || self.index.rank(rank).liveness == Liveness::Exited
            || self.waited(rank, op).is_none_or(|waited| waited >= self.patience(rank, Some(op)))
    }

    /// Whether a rank's heartbeat stopped without its having seen any trouble.
    pub fn fell_silent(&self, rank: usize) -> bool {
        self.view == View::Recorded
            && self.index.rank(rank).liveness == Liveness::Silent
            && self.ranks[rank].failure.is_none()
    }

    /// Whether that was clearly before the others gave up or ended.
    pub fn was_outlived(&self, rank: usize) -> bool {
        let clearly = |(as_of, end): (i64, i64)| as_of + HEARTBEAT_SLACK + self.clocks.error < end;
        self.fell_silent(rank) && self.as_of(rank).zip(self.end).map_or(self.went_on, clearly)
    }
}
