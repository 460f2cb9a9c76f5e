//! Where each rank stood when its record ends, and how far that record can be trusted.

use collscope_trace::job::{History, Liveness, OpRecord, OpState, Rank, Time};
use collscope_trace::{OpKind, WorkResult};

use super::clocks::{Clocks, MILLISECOND, SECOND, nanoseconds};
use super::index::{Index, Seat, batch_end, has_failed, is_unreported, synchronises};
use super::reach;

/// The shortest wait that counts as a hang while the job may still go on.
pub(super) const LIVE_PATIENCE: i64 = SECOND;
/// The same once the waiting rank has ended.
const ENDED_PATIENCE: i64 = 250 * MILLISECOND;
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
        let open_ended: Vec<bool> = (scene.ranks.iter().zip(records))
            .map(|(stance, rank)| stance.behind || (view == View::Rehearsed && unsettled(rank)))
            .collect();
        scene.blocked = match view {
            View::Recorded => reach::behind_absences(index, &open_ended),
            View::Rehearsed => reach::one_at_a_time(index, &open_ended),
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

    /// Whether the op is known, or deduced, not to have finished.
    pub fn is_open(&self, seat: &Seat, op: &OpRecord) -> bool {
        let (lane, position) = (&self.index.lanes[seat.lane], seat.position(op));
        if self.view == View::Rehearsed {
            return position >= self.blocked[seat.lane];
        }
        if is_unreported(op.state) || lane.mute {
            return position >= self.blocked[seat.lane] && !seat.is_closed();
        }
        // An op whose end was missed shows as pending while later ones of its lane complete.
        let mut peers = self.index.seats_of(seat.lane).iter();
        let missed = position < seat.completed
            && !has_failed(op.state)
            && !op.state.is_complete()
            && peers.any(|peer| peer.at(position).is_some_and(|op| op.state.is_complete()));
        !op.state.is_complete() && !missed
    }

    /// Finds the ops that a rank waits in. Hosts run ahead of devices, so that is the oldest
    /// unfinished one, unless later ops have overtaken it.
    fn locate(&mut self, rank: usize, first_blocked: usize) {
        let (index, stance) = (self.index, &self.ranks[rank]);
        if stance.behind {
            return;
        }
        let ops = &index.rank(rank).ops[..stance.own_horizon];
        let done = stance.last_done.filter(|_| self.view == View::Recorded);
        let overtaken_below = done.map_or(0, |done| {
            let batched = |op: &&OpRecord| op.group != 0 && op.group == ops[done].group;
            done - ops[..done].iter().rev().take_while(batched).count()
        });
        let reached = self.first_finished_by_peers(rank);
        let mut waits = self.unlisted_waits(rank);
        let mut entered = if waits.is_empty() { ops.len() } else { 0 };
        let (mut hidden, mut next, mut first) = (false, None, None);
        let mut seen = rustc_hash::FxHashSet::default();
        for (at, op) in ops.iter().enumerate() {
            let deduced = self.view == View::Rehearsed || is_unreported(op.state);
            if (deduced && at < first_blocked) || (!deduced && op.state.is_complete()) {
                continue;
            }
            let Some(id) = index.seat_of(rank, op) else {
                hidden |= self.view == View::Recorded && Some(at) > done && at < entered;
                continue;
            };
            let (seat, overtaken) =
                (&index.seats[id], at < overtaken_below && !has_failed(op.state));
            let wait = Wait { seat: id, position: seat.position(op), op: Some(op) };
            // Some sources never see a batched transfer end, though both sides made it and went on.
            let met = |ends: &[Seat]| {
                ends.len() == 2 && ends.iter().all(|end| end.issued > wait.position)
            };
            let transfer = index.lanes[seat.lane].is_transfer;
            if !self.is_open(seat, op) || (overtaken && transfer && met(index.seats_of(seat.lane)))
            {
                continue;
            }
            if !index.lanes[seat.lane].exact && Some(at) < reached {
                continue;
            }
            if at >= entered && (op.state != OpState::Started || self.view == View::Rehearsed) {
                next.get_or_insert(wait);
            } else if seen.insert(id) {
                waits.push(wait);
                first.get_or_insert(at);
            }
            if at < entered && !overtaken {
                entered = entered.min(batch_end(ops, at));
            }
        }

        let delivered = |wait: &Wait| {
            let lane = index.seats[wait.seat].lane;
            let mut ends = index.seats_of(lane).iter().filter_map(|end| end.at(wait.position));
            index.lanes[lane].is_transfer && ends.any(|op| op.state.is_complete())
        };
        let next = next.filter(|_| waits.iter().all(delivered));
        let gave_up = self.trouble.and_then(|trouble| trouble.at).map(|at| at + self.clocks.error);
        let is_after =
            |op: &OpRecord| gave_up.is_some() && self.clocks.moment(rank, op.begin) > gave_up;
        let came_late =
            first.filter(|&at| is_after(&ops[at]) && !(at > 0 && is_after(&ops[at - 1])));
        let stance = &mut self.ranks[rank];
        match came_late {
            Some(at) => (stance.horizon, stance.came_late) = (at, Some(&ops[at])),
            None => (stance.waits, stance.next) = (waits, next),
        }
        (stance.hidden, stance.entered) = (hidden, entered);
    }

    /// A rank's first unfinished collective that others finished, which they could not have done
    /// unless it had got that far. That is surer than any transfer before it that was only lined up.
    fn first_finished_by_peers(&self, rank: usize) -> Option<usize> {
        let index = self.index;
        let seats = index.collective_seats(rank).filter(|_| self.view == View::Recorded);
        let passed = seats.map(|seat| &index.seats[seat]).filter_map(|seat| {
            let &first = seat.ops_from(seat.completed).first()?;
            let (op, position) = (seat.op(first), seat.position(seat.op(first)));
            let passed = position < self.furthest[seat.lane] && synchronises(&op.call);
            (passed && !is_unreported(op.state)).then_some(first as usize)
        });
        passed.min()
    }

    /// Unfinished ops that the record only counts: a log never named them, or a ring lost them.
    fn unlisted_waits(&self, rank: usize) -> Vec<Wait<'a>> {
        let seats = self.index.collective_seats(rank).filter(|_| self.view == View::Recorded);
        let waits = seats.filter_map(|id| {
            let seat = &self.index.seats[id];
            let position = seat.member?.progress.completed?.max(seat.completed);
            let first_is_open = seat.ops.first().is_some_and(|&op| self.is_open(seat, seat.op(op)));
            let plausible = match seat.history {
                History::Mentioned => seat.ops.is_empty() && self.ranks[rank].failure.is_none(),
                History::Window => first_is_open && seat.ops_from(position).len() == seat.ops.len(),
                History::Whole | History::Unfinished => false,
            };
            let unlisted = plausible && position < seat.issued && seat.find(position).is_none();
            unlisted.then_some(Wait { seat: id, position, op: None })
        });
        waits.collect()
    }

    pub fn standing(&self, seat: &Seat, position: u64) -> Standing {
        let stance = &self.ranks[seat.rank];
        let recorded = self.view == View::Recorded;
        let waits_here = |wait: &Wait| {
            wait.position == position && std::ptr::eq(&self.index.seats[wait.seat], seat)
        };
        match seat.find(position) {
            Some(at) if at as usize >= stance.horizon => Standing::Queued,
            Some(at) if !self.is_open(seat, seat.op(at)) => {
                if self.is_firm(seat, at) {
                    Standing::Finished
                } else {
                    Standing::Left
                }
            }
            _ if stance.behind => Standing::Unknown,
            Some(at) if (at as usize) < stance.entered => Standing::Inside,
            Some(at) if recorded && seat.op(at).state == OpState::Started => Standing::Inside,
            Some(_) => Standing::Queued,
            None if !recorded && position >= seat.issued && seat.counted => Standing::Absent,
            None if !recorded => Standing::Left,
            None if position < seat.completed => Standing::Finished,
            None if position >= seat.issued => match seat.history {
                History::Mentioned if !seat.counted && stance.waits.is_empty() => Standing::Unknown,
                _ => Standing::Absent,
            },
            None if stance.waits.iter().any(waits_here) => Standing::Inside,
            None if seat.history == History::Unfinished => Standing::Finished,
            None if stance.waits.iter().any(|wait| wait.op.is_none()) => Standing::Queued,
            None if seat.history == History::Mentioned => Standing::Unknown,
            None if seat.ops.first().is_some_and(|&op| self.is_open(seat, seat.op(op))) => {
                Standing::Unknown
            }
            None => Standing::Left,
        }
    }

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
