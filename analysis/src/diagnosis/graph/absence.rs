//! What became of a rank that an op waits for, and that is in no op itself.

use collscope_model::job::{Call, Liveness, OpRecord, OpState, Wait};

use super::open_op::OpenOp;
use super::waits::{Evidence, RankState, Target};
use crate::diagnosis::bounds::Currency;
use crate::diagnosis::timeline::{HEARTBEAT_SLACK, SNAPSHOT_HORIZON};
use crate::matching::{Participant, synchronises};

/// How many calls a host is taken to get ahead of its device at most.
pub const RUN_AHEAD: usize = 128;

/// A rank's part in a hang.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// No stuck op involves it.
    Bystander,
    /// It waits in an op itself.
    Waiting,
    /// It died or froze before the others' wait became a hang.
    Dead,
    /// It stayed away while the others waited.
    Missing,
    /// It came only after another rank had given up.
    Late,
    /// It is away, but has not had the time to come.
    Brief,
    /// Its record does not show where it was.
    Unseen,
}

/// The ranks at the ends of their records, and the order in which they ended.
pub struct Ranks<'e, 'a> {
    pub evidence: Evidence<'e, 'a>,
    pub states: Vec<RankState<'a>>,
    /// Records without times were taken at different moments of a job that was not stuck.
    pub moving: bool,
    /// Some rank lived to wait in vain, or still lives.
    went_on: bool,
    first_death: Option<i64>,
}

impl<'e, 'a> Ranks<'e, 'a> {
    pub fn new(evidence: Evidence<'e, 'a>) -> Self {
        let (records, timeline) = (evidence.matching.job.ranks(), evidence.timeline);
        let states: Vec<RankState> =
            (0..records.len()).map(|rank| evidence.rank_state(rank)).collect();
        let went_on = records.iter().zip(&states).any(|(record, state)| {
            record.liveness == Liveness::Alive
                || state.waits.iter().any(|wait| timeline.is_overdue(wait.rank, wait.op()))
        });
        let moving = evidence.is_recorded() && was_moving(evidence, &states);
        let mut ranks = Self { evidence, states, moving, went_on, first_death: None };
        let died = (0..records.len()).filter(|&rank| ranks.died_early(rank));
        ranks.first_death = died.filter_map(|rank| timeline.as_of(rank)).min();
        ranks
    }

    /// Whether a rank's heartbeat stopped clearly before the others gave up or ended.
    pub fn was_outlived(&self, rank: usize) -> bool {
        let timeline = self.evidence.timeline;
        let clearly =
            |(as_of, end): (i64, i64)| as_of + HEARTBEAT_SLACK + timeline.clocks.error < end;
        timeline.fell_silent(rank)
            && timeline.as_of(rank).zip(timeline.end).map_or(self.went_on, clearly)
    }

    fn died_early(&self, rank: usize) -> bool {
        self.was_outlived(rank)
            && !self.evidence.matching.rank(rank).may_be_stale
            && !self.evidence.bounds.is_open_ended(rank)
    }

    /// A launcher kills the rest soon after the first; those are not to blame.
    fn died_first(&self, rank: usize) -> bool {
        let timeline = self.evidence.timeline;
        let latest = self.first_death.map(|first| first + HEARTBEAT_SLACK + timeline.clocks.error);
        self.died_early(rank) && timeline.as_of(rank) <= latest
    }

    /// Whether a rank died in an op that it had only just entered.
    pub fn died_inside(&self, rank: usize) -> bool {
        let waits = &self.states[rank].waits;
        let mut overdue =
            waits.iter().map(|wait| self.evidence.timeline.is_overdue(rank, wait.op()));
        !waits.is_empty() && self.died_first(rank) && !overdue.any(|overdue| overdue)
    }

    /// Whether a rank shut down, is doing so, or destroyed an op's communicator.
    pub fn has_left(&self, rank: usize, op: &OpenOp) -> bool {
        self.evidence.matching.rank(rank).liveness == Liveness::Exited
            || self.states[rank].finalizing
            || op.part(self.evidence, rank).is_some_and(Participant::is_closed)
    }

    /// Whether a rank has made the call after which it issues nothing more.
    pub fn has_finalized(&self, rank: usize) -> bool {
        self.evidence.matching.rank(rank).ops.last().is_some_and(|op| is_finalize(&op.call))
    }

    /// The ranks with ops that they made last and that nothing shows to have finished.
    pub fn unconfirmed(&self) -> Vec<usize> {
        let Evidence { matching, timeline, bounds } = self.evidence;
        let unconfirmed = |&rank: &usize| {
            let (record, done) = (matching.rank(rank), timeline.ranks[rank].last_done);
            let destroyed =
                |op: &OpRecord| op.state == OpState::Unknown && record.member_of(op).closed;
            let open = |op: &OpRecord| {
                !op.state.is_complete() && op.wait != Wait::Posted && !destroyed(op)
            };
            !bounds.is_open_ended(rank)
                && record.ops[done.map_or(0, |done| done + 1)..].iter().any(open)
        };
        (0..self.states.len()).filter(unconfirmed).collect()
    }

    /// The role of an idle rank that an op waits for, if its record can be taken at its word.
    pub fn absence(&self, rank: usize, op: &OpenOp) -> Role {
        let (record, timeline) = (self.evidence.matching.rank(rank), self.evidence.timeline);
        if self.states[rank].may_wait_unseen {
            return Role::Unseen;
        }
        if self.states[rank].came_late.is_some() {
            return Role::Late;
        }
        // After an error nobody waits any more, so what a rank does then does not count against it.
        let error = timeline.trouble.filter(|t| !t.is_timeout).and_then(|trouble| trouble.at);
        let as_of = timeline.as_of(rank);
        let outlasted_error = error.is_some() && as_of > error;
        if !self.evidence.is_recorded() || (self.has_left(rank, op) && !outlasted_error) {
            return Role::Missing;
        }
        if record.as_of.is_none() {
            return if timeline.fell_silent(rank) { Role::Dead } else { Role::Missing };
        }

        let until = if outlasted_error { error } else { as_of };
        let since_onset = |moment: Option<i64>| Some(moment? - op.onset?);
        // Where nothing ties the clocks together, each side can only speak for itself.
        let by_own_clock = if op.overdue { timeline.quiet(rank).unwrap_or(op.patience) } else { 0 };
        let away = since_onset(until).unwrap_or(by_own_clock);
        let half_the_wait = since_onset(timeline.end).map_or(op.patience, |wait| wait / 2);
        if self.died_first(rank) && away < half_the_wait.min(op.patience) {
            return Role::Dead;
        }
        let gave_up = op.ops().any(|(_, op)| op.state.has_failed());
        let unawaited = op.inside.is_empty() && op.is_call(|call| !synchronises(call));
        let busy = record.liveness == Liveness::Alive
            && !gave_up
            && (unawaited || timeline.quiet(rank).is_some_and(|quiet| quiet < op.patience));
        if record.may_be_stale && away < half_the_wait.min(SNAPSHOT_HORIZON).max(op.patience) {
            Role::Unseen
        } else if away < op.patience || busy {
            Role::Brief
        } else {
            Role::Missing
        }
    }

    /// Whether only an assumption says that a rank did not go on after its record ends.
    pub fn is_undated(&self, rank: usize, op: &OpenOp) -> bool {
        self.evidence.is_recorded()
            && self.evidence.matching.rank(rank).as_of.is_none()
            && !self.has_left(rank, op)
    }

    /// Whether the records around an op give reason to doubt the undated ones.
    pub fn records_mislead(&self, op: &OpenOp) -> bool {
        let Some((sequence, position)) = op.place() else { return self.moving };
        let all = self.evidence.matching.participants_of(sequence);
        // In the logs of a hung job, the ranks that are ahead come to rest together.
        let mut ends: Vec<u64> =
            all.iter().map(|p| p.issued).filter(|&issued| issued > position).collect();
        ends.sort_unstable();
        let together = ends.chunk_by(|a, b| a == b).map(<[u64]>::len).max().unwrap_or(0);
        let ragged = op.is_deduced() && 2 * together <= ends.len();
        // A dump of unfinished ops, without counts, looks the same whether its rank never issued an
        // op or has finished it. If most look so, they may have left the others in it.
        let blank = all
            .iter()
            .filter(|p| p.lists_only_unfinished() && self.states[p.rank].waits.is_empty());
        self.moving || ragged || 2 * blank.count() > all.len()
    }

    /// In a log without completions, a rank that is held up, through any chain, by one without a
    /// whole record looks as if it had simply stopped. These are the participants that may hold it.
    pub fn unconfirmed_participants(&self, rank: usize) -> Vec<usize> {
        let matching = self.evidence.matching;
        let latest = matching.rank(rank).ops.iter().enumerate().rev().take(RUN_AHEAD);
        let unreported = latest.take_while(|(_, op)| op.state.is_unreported());
        crate::sorted(unreported.filter_map(|(at, _)| Some(matching.locate(rank, at)?.0)))
    }
}

pub fn is_finalize(call: &Call) -> bool {
    call.own_name() == Some(Call::FINALIZE)
}

/// Dumps of a job that was moving end all over the place; in a hang, most agree.
fn was_moving(evidence: Evidence, states: &[RankState]) -> bool {
    let Evidence { timeline, bounds, .. } = evidence;
    let behind = bounds.currency.iter().filter(|&&currency| currency == Currency::Behind).count();
    let is_passed = |state: &&RankState| {
        !state.waits.is_empty()
            && state.waits.iter().all(|wait| {
                let Target::Op { sequence, position } = wait.target else { return false };
                let undated = wait.op().is_none_or(|op| {
                    !op.state.has_failed()
                        && !op.state.is_unreported()
                        && timeline.waited(wait.rank, op).is_none()
                });
                let all_issued = position < bounds.blocked[sequence];
                undated && all_issued && position < bounds.furthest[sequence]
            })
    };
    let passed = behind + states.iter().filter(is_passed).count();
    let waiting = states.iter().filter(|state| !state.waits.is_empty()).count();
    let (half, quarter) = (states.len().div_ceil(2), states.len().div_ceil(4));
    timeline.trouble.is_none()
        && (behind >= waiting.min(quarter).max(2)
            || passed >= half.max(3)
            || (behind > 0 && passed >= quarter.max(3)))
}
