//! Where each rank had got to when its record was read.

use collscope_model::WorkResult;
use collscope_model::job::{Liveness, OpRecord, OpState, Rank, Wait};

/// Whether an op is known not to have done its work: it is in flight, timed out or failed. One that
/// is posted and that nobody waits for may well be complete.
pub fn is_unfinished(op: &OpRecord) -> bool {
    op.wait != Wait::Posted
        && matches!(
            op.state,
            OpState::Pending
                | OpState::Started
                | OpState::Ended(WorkResult::Timeout | WorkResult::CommError)
        )
}

/// An op's state in one word, as reports and exports give it.
pub fn state_name(state: OpState) -> &'static str {
    match state {
        OpState::Unknown => "issued",
        OpState::Pending => "pending",
        OpState::Started => "started",
        OpState::Ended(result) => result.name(),
        OpState::Late => "late",
        OpState::Refused => "refused",
    }
}

/// How far a rank had got.
#[derive(Clone, Copy, Debug)]
pub struct Position<'a> {
    /// The rank.
    pub rank: &'a Rank,
    /// The index of its oldest unfinished op. Hosts run ahead of devices, so that is where it is.
    pub oldest: Option<usize>,
    /// How many of its ops are unfinished.
    pub unfinished: usize,
}

impl<'a> Position<'a> {
    /// The position of a rank.
    pub fn of(rank: &'a Rank) -> Self {
        let oldest = rank.ops.iter().position(is_unfinished);
        let later = oldest.map_or(&[][..], |oldest| &rank.ops[oldest..]);
        Self { rank, oldest, unfinished: later.iter().filter(|op| is_unfinished(op)).count() }
    }

    /// Its oldest unfinished op.
    pub fn inside(&self) -> Option<&'a OpRecord> {
        Some(&self.rank.ops[self.oldest?])
    }

    /// That op, else the last that it issued.
    pub fn op(&self) -> Option<&'a OpRecord> {
        self.inside().or(self.rank.ops.last())
    }

    /// How long it has been in its oldest unfinished op, or was until that failed.
    pub fn waited_ns(&self) -> Option<u64> {
        let op = self.inside()?;
        // An op that timed out may still be running, unless its process has left.
        let over = op.state == OpState::Ended(WorkResult::CommError)
            || self.rank.liveness == Liveness::Exited;
        let until = if over { op.end.or(self.rank.as_of) } else { self.rank.as_of.max(op.end) };
        // An op may be younger than the last heartbeat.
        let since = op.started.filter(|_| op.call.nonblocking).or(op.begin);
        Some(until?.since(since?)).filter(|&ns| ns > 0)
    }

    /// How many ops it has issued, those that its record no longer holds included.
    pub fn issued(&self) -> u64 {
        let rows = self.rank.members.iter().flat_map(|member| &member.rows);
        rows.map(|row| row.ops).fold(0, u64::saturating_add).max(self.rank.ops.len() as u64)
    }
}
