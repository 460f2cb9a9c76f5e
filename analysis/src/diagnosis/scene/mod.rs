//! Where each rank stood when its record ends, and how far that record can be trusted.

mod locate;
mod patience;

use collscope_model::job::{History, Liveness, OpRecord, OpState, Rank};
use collscope_model::{OpKind, WorkResult};

use super::clocks::{Clocks, MILLISECOND, SECOND, nanoseconds};
use super::index::{Index, Seat, has_failed, synchronises};
use super::reach;

/// The shortest wait that counts as a hang while the job may still go on.
pub(super) const LIVE_PATIENCE: i64 = SECOND;
/// Heartbeats this close together may have stopped at one moment.
pub(super) const HEARTBEAT_SLACK: i64 = 150 * MILLISECOND;

/// How many collectives in a row a rank may plausibly finish without one of its peers.
const UNAWAITED: u64 = 4;

/// What decides whether an op finished.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum View {
    /// The record, and where it does not say, [`reach::behind_absences`].
    Recorded,
    /// [`reach::one_at_a_time`] alone.
    Rehearsed,
}

/// A position that a rank waits at. A log may give it without the op.
#[derive(Clone, Copy)]
pub(super) struct Wait<'a> {
    pub seat: usize,
    pub position: u64,
    pub op: Option<&'a OpRecord>,
}

/// One rank at the end of its record.
#[derive(Default)]
pub(super) struct Stance<'a> {
    /// Its oldest unfinished op, with those that are known to run beside it.
    pub waits: Vec<Wait<'a>>,
    /// Its next op, if all its waits are transfers whose end it may only have failed to notice.
    pub next: Option<Wait<'a>>,
    /// It is in an op that cannot be matched with any other rank's.
    pub hidden: bool,
    /// Its peers finished ops that its record lacks, so the record is older than theirs.
    pub behind: bool,
    /// Only a count shows that, and only for a few ops, which may be broadcasts that need not wait.
    pub barely_behind: bool,
    /// Its first op that timed out or failed.
    pub failure: Option<&'a OpRecord>,
    /// Its ops from here on were issued after that.
    pub own_horizon: usize,
    /// The op that it began only after another rank had given up, when it was in no other.
    pub came_late: Option<&'a OpRecord>,
    /// Its last completed op.
    pub last_done: Option<usize>,
    /// Its ops from here on are a consequence of the trouble, and no evidence of its cause.
    horizon: usize,
    /// Its unfinished ops before this have been entered; the others are queued.
    entered: usize,
    /// Its second longest completed op. The longest often includes the start-up.
    usual_ns: i64,
}

/// The first op of the job to fail.
#[derive(Clone, Copy)]
pub(super) struct Trouble {
    pub at: Option<i64>,
    pub is_timeout: bool,
}

/// How a rank stands to one position of a lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    Finished,
    /// It went on, but nothing shows that the op did its work.
    Left,
    Inside,
    /// It issued the op behind another that it still waits in.
    Queued,
    Absent,
    Unknown,
}

pub(super) struct Scene<'i, 'a> {
    pub index: &'i Index<'a>,
    pub view: View,
    pub clocks: Clocks,
    pub ranks: Vec<Stance<'a>>,
    pub trouble: Option<Trouble>,
    /// When the trouble showed, or else the last sign of life from any rank.
    pub end: Option<i64>,
    /// Some rank lived to wait in vain, or still lives.
    went_on: bool,
    /// Whether each rank may have made more calls than its record has.
    open_ended: Vec<bool>,
    /// Each lane's first position that cannot have finished.
    blocked: Vec<u64>,
    /// Each lane's first position that no rank has finished.
    furthest: Vec<u64>,
}

impl<'i, 'a> Scene<'i, 'a> {
    pub fn new(index: &'i Index<'a>, view: View) -> Self {
        Self::build(index, view, false)
    }

    /// The same, but trusting the records that are only `barely_behind`.
    pub fn trusting(index: &'i Index<'a>) -> Self {
        Self::build(index, View::Recorded, true)
    }

    fn build(index: &'i Index<'a>, view: View, trusting: bool) -> Self {
        let records = index.job.ranks();
        let furthest =
            |lane| index.seats_of(lane).iter().map(|seat| seat.completed).max().unwrap_or(0);
        let mut scene = Self {
            index,
            view,
            clocks: Clocks::new(index),
            ranks: records.iter().map(|rank| summarise(rank, view)).collect(),
            trouble: None,
            end: None,
            went_on: false,
            open_ended: Vec::new(),
            blocked: Vec::new(),
            furthest: (0..index.lanes.len()).map(furthest).collect(),
        };
        let failures = scene.ranks.iter().enumerate().filter_map(|(rank, stance)| {
            let op = stance.failure?;
            Some(Trouble { at: scene.clocks.moment(rank, op.end), is_timeout: timed_out(op) })
        });
        scene.trouble =
            failures.min_by_key(|first| (first.at.is_none(), first.at, first.is_timeout));
        let last_seen = (0..records.len()).filter_map(|rank| scene.as_of(rank)).max();
        scene.end = scene.trouble.and_then(|trouble| trouble.at).or(last_seen);

        (0..index.lanes.len()).for_each(|lane| scene.mark_behind(lane));
        for stance in &mut scene.ranks {
            stance.barely_behind &= !stance.behind;
            stance.behind |= stance.barely_behind && !trusting;
        }
        let unsettled = |rank: &Rank| {
            rank.liveness == Liveness::Alive || (rank.may_be_stale && rank.as_of.is_some())
        };
        scene.open_ended = (scene.ranks.iter().zip(records))
            .map(|(stance, rank)| stance.behind || (view == View::Rehearsed && unsettled(rank)))
            .collect();
        scene.blocked = match view {
            View::Recorded => reach::behind_absences(index, &scene.open_ended),
            View::Rehearsed => reach::one_at_a_time(index, &scene.open_ended),
        };
        // The last op is always looked at, since it may have no lane to be blocked in.
        let mut first_blocked: Vec<usize> =
            records.iter().map(|rank| rank.ops.len().saturating_sub(1)).collect();
        for seat in &index.seats {
            let blocked = seat.ops_from(scene.blocked[seat.lane]).iter().min();
            first_blocked[seat.rank] =
                first_blocked[seat.rank].min(blocked.map_or(usize::MAX, |&op| op as usize));
        }
        first_blocked.into_iter().enumerate().for_each(|(rank, first)| scene.locate(rank, first));
        scene.went_on = (0..records.len()).any(|rank| {
            let overdue = |wait: &Wait| scene.is_overdue(rank, wait.op);
            records[rank].liveness == Liveness::Alive || scene.ranks[rank].waits.iter().any(overdue)
        });
        scene
    }

    /// When a rank's record was last current, on the common time line.
    pub fn as_of(&self, rank: usize) -> Option<i64> {
        self.clocks.moment(rank, self.index.rank(rank).as_of)
    }

    /// Whether a completion is more than a failure that the source took for one.
    fn is_firm(&self, seat: &Seat, op: u32) -> bool {
        let last = self.index.rank(seat.rank).ops.len() == op as usize + 1;
        seat.op(op).state.is_complete() && (seat.op(op).end.is_some() || !last)
    }

    fn mark_behind(&mut self, lane: usize) {
        let index = self.index;
        let is_transfer = index.lanes[lane].is_transfer;
        let proves = |op: &OpRecord| op.call.kind == OpKind::Recv || synchronises(&op.call);
        let all_issued = |seat: &Seat| {
            let sends = seat.ops.first().is_some_and(|&op| seat.op(op).call.kind == OpKind::Send);
            let ops = if sends || seat.completed == 0 { &[] } else { &seat.ops[..] };
            let proof = ops.iter().rfind(|&&op| self.is_firm(seat, op) && proves(seat.op(op)));
            match (proof, seat.history) {
                (Some(&op), _) => seat.position(seat.op(op)).saturating_add(1),
                (None, History::Unfinished | History::Mentioned)
                    if !is_transfer
                        && seat.ops.iter().all(|&op| !seat.op(op).state.is_complete()) =>
                {
                    seat.completed
                }
                _ => 0,
            }
        };
        let seats = index.seats_of(lane).iter().filter(|_| index.lanes[lane].exact);
        let Some((proven, witness)) = seats.map(|s| (all_issued(s), s)).max_by_key(|p| p.0) else {
            return;
        };
        for seat in index.seats_of(lane).iter().filter(|seat| seat.counted && seat.issued < proven)
        {
            let record = index.rank(seat.rank);
            let issued = witness.ops_from(seat.issued).first().and_then(|&op| witness.op(op).begin);
            let since = self.as_of(seat.rank).zip(self.clocks.moment(witness.rank, issued));
            let outlasts = since.is_some_and(|(as_of, issued)| as_of - issued >= LIVE_PATIENCE);
            let ended = record.liveness == Liveness::Exited || seat.is_closed();
            let behind = !ended && (record.may_be_stale || !outlasts);
            let by_count = witness.find(proven - 1).is_none() && proven - seat.issued <= UNAWAITED;
            let stance = &mut self.ranks[seat.rank];
            *(if by_count { &mut stance.barely_behind } else { &mut stance.behind }) |= behind;
        }
    }
}

pub(super) fn timed_out(op: &OpRecord) -> bool {
    op.state == OpState::Ended(WorkResult::Timeout)
}

fn summarise(rank: &Rank, view: View) -> Stance<'_> {
    let mut stance = Stance { own_horizon: rank.ops.len(), ..Stance::default() };
    let mut longest = 0;
    for (at, op) in rank.ops.iter().enumerate() {
        let gave_up = stance.failure.and_then(|failure| failure.end);
        if gave_up.is_some() && op.begin >= gave_up {
            stance.own_horizon = at;
            break;
        }
        if op.state.is_complete() {
            stance.last_done = Some(at);
            let took = op.end.zip(op.started.or(op.begin));
            let took = took.map_or(0, |(end, start)| nanoseconds(end) - nanoseconds(start));
            stance.usual_ns = stance.usual_ns.max(took.min(longest));
            longest = longest.max(took);
        } else if view == View::Recorded && has_failed(op.state) {
            stance.failure.get_or_insert(op);
        }
    }
    stance.horizon = stance.own_horizon;
    stance
}
