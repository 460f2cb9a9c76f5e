//! Who waits for whom: ranks wait in meetings, and a meeting waits for the ranks not in it.

use collscope_model::job::{Liveness, OpRecord};
use rustc_hash::FxHashMap;

use super::clocks::SECOND;
use super::index::{has_failed, is_unreported, synchronises};
use super::scene::{HEARTBEAT_SLACK, Scene, Standing, View, timed_out};

/// A snapshot taken this long into a wait is current, however long the wait goes on.
pub(super) const SNAPSHOT_HORIZON: i64 = 30 * SECOND;

/// One position of a lane that not all its ranks have finished.
#[derive(Default)]
pub(super) struct Meeting<'a> {
    pub lane: usize,
    pub position: u64,
    /// The op as one of its ranks made it.
    pub sample: Option<(usize, &'a OpRecord)>,
    pub inside: Vec<(usize, Option<&'a OpRecord>)>,
    pub finished: Vec<usize>,
    pub left: Vec<usize>,
    /// The ranks that it waits for: those that never issued it, or have it queued.
    pub blockers: Vec<usize>,
    /// Ranks whose records do not say.
    pub unknown: Vec<usize>,
    /// It has waited too long, or for a rank that will never come.
    pub overdue: bool,
    pub timed_out: bool,
    /// When its ranks began to wait.
    pub onset: Option<i64>,
    pub patience: i64,
}

impl Meeting<'_> {
    pub fn waiters(&self) -> impl Iterator<Item = usize> {
        self.inside.iter().map(|inside| inside.0)
    }

    /// Whether it is only deduced to be unfinished.
    pub fn is_deduced(&self) -> bool {
        self.inside.iter().all(|(_, op)| op.is_some_and(|op| is_unreported(op.state)))
    }
}

/// A rank's part in a hang.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// No stuck op involves it.
    Bystander,
    /// It waits in a meeting itself.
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
    Obscure,
}

pub(super) struct Graph<'a> {
    pub meetings: Vec<Meeting<'a>>,
    /// The meetings that each rank waits in.
    pub waits: Vec<Vec<usize>>,
    /// The meetings that are overdue, or that one such waits for through any chain.
    pub stuck: Vec<usize>,
    /// The stuck meetings that wait for each rank, the longest wait first.
    pub awaited_by: Vec<Vec<usize>>,
    pub roles: Vec<Role>,
}

impl<'a> Graph<'a> {
    pub fn new(scene: &Scene<'_, 'a>) -> Self {
        let (index, ranks) = (scene.index, scene.ranks.len());
        let mut meetings = Vec::new();
        let mut ids = FxHashMap::default();
        let mut id_of = |lane: usize, position: u64| {
            *ids.entry((lane, position)).or_insert_with(|| {
                meetings.push(meet(scene, lane, position));
                meetings.len() - 1
            })
        };
        let mut waits = vec![Vec::new(); ranks];
        let mut waited_in = vec![false; index.lanes.len()];
        let mut implied = Vec::new();
        for (stance, waits) in scene.ranks.iter().zip(&mut waits) {
            for wait in &stance.waits {
                waited_in[index.seats[wait.seat].lane] = true;
                waits.push(id_of(index.seats[wait.seat].lane, wait.position));
            }
            implied.extend(stance.next.map(|next| (index.seats[next.seat].lane, next.position)));
        }
        // A rank can lack a collective that nobody waits in: a broadcast's root does not wait.
        for lane in (0..index.lanes.len()).filter(|&l| !waited_in[l] && !index.lanes[l].is_transfer)
        {
            let seats = index.seats_of(lane).iter();
            let current =
                seats.clone().filter(|seat| seat.counted && !scene.ranks[seat.rank].behind);
            let least = current.map(|seat| seat.issued).min();
            let lacking = least.filter(|&least| seats.clone().any(|seat| seat.issued > least));
            implied.extend(lacking.map(|position| (lane, position)));
        }
        for (lane, position) in implied {
            id_of(lane, position);
        }

        let mut graph = Self {
            meetings,
            waits,
            stuck: Vec::new(),
            awaited_by: vec![Vec::new(); ranks],
            roles: vec![Role::Bystander; ranks],
        };
        graph.follow(scene);
        graph
    }

    /// Follows the waits from the overdue meetings, and gives each rank on the way its role.
    fn follow(&mut self, scene: &Scene<'_, 'a>) {
        let silent = (0..self.roles.len()).filter(|&rank| died_first(scene, rank));
        let first_death = silent.filter_map(|rank| scene.as_of(rank)).min();
        // A launcher kills the rest soon after the first; those are not to blame.
        let among_first = |rank: usize| {
            let slack = HEARTBEAT_SLACK + scene.clocks.error;
            died_first(scene, rank) && scene.as_of(rank) <= first_death.map(|first| first + slack)
        };
        let died_inside = |rank: usize| {
            let waits = &scene.ranks[rank].waits;
            let young = waits.iter().all(|wait| !scene.is_overdue(rank, wait.op));
            !waits.is_empty() && young && among_first(rank)
        };
        let dead: Vec<bool> = (0..self.roles.len()).map(died_inside).collect();

        for meeting in &mut self.meetings {
            let never_coming = |&rank: &usize| {
                let idle = scene.ranks[rank].waits.is_empty();
                let role = idle.then(|| absentee(scene, rank, meeting, among_first(rank)));
                let known = scene.index.rank(rank).as_of.is_some()
                    || !meeting.finished.is_empty()
                    || scene.ranks[rank].came_late.is_none() && has_left(scene, rank, meeting);
                dead[rank] || (known && matches!(role, Some(Role::Dead | Role::Missing)))
            };
            let hinted = meeting.sample.is_some_and(|(rank, op)| {
                let next = scene.ranks[rank].next.and_then(|next| next.op);
                next.is_some_and(|next| std::ptr::eq(next, op)) && scene.is_overdue(rank, Some(op))
            });
            let happened = !meeting.inside.is_empty() || !meeting.left.is_empty();
            let relevant = happened || !meeting.finished.is_empty();
            let doomed = meeting.waiters().any(|rank| dead[rank])
                || (relevant && meeting.blockers.iter().any(never_coming));
            meeting.overdue |= hinted || doomed;
        }

        let mut reached: Vec<bool> = self.meetings.iter().map(|meeting| meeting.overdue).collect();
        self.stuck = (0..reached.len()).filter(|&id| reached[id]).collect();
        let mut next = 0;
        while let Some(&id) = self.stuck.get(next) {
            next += 1;
            for rank in self.meetings[id].waiters() {
                self.roles[rank] = if dead[rank] { Role::Dead } else { Role::Waiting };
            }
            for &rank in &self.meetings[id].blockers {
                self.awaited_by[rank].push(id);
                if self.awaited_by[rank].len() == 1 {
                    let fresh = |id: &&usize| !std::mem::replace(&mut reached[**id], true);
                    self.stuck.extend(self.waits[rank].iter().filter(fresh));
                }
            }
        }
        for (rank, awaited_by) in self.awaited_by.iter_mut().enumerate() {
            let meetings = &self.meetings;
            awaited_by.sort_by_key(|&id| (meetings[id].inside.is_empty(), meetings[id].onset));
            if let Some(&first) = awaited_by.first().filter(|_| self.waits[rank].is_empty()) {
                self.roles[rank] = absentee(scene, rank, &meetings[first], among_first(rank));
            }
        }
    }

    /// The stuck meetings.
    pub fn stuck(&self) -> impl Iterator<Item = (usize, &Meeting<'a>)> + Clone {
        self.stuck.iter().map(|&id| (id, &self.meetings[id]))
    }

    /// The ranks in a role.
    pub fn ranks(&self, role: Role) -> Vec<usize> {
        (0..self.roles.len()).filter(|&rank| self.roles[rank] == role).collect()
    }

    /// Marks these meetings, and all that wait for them through any chain.
    pub fn mark_upstream(&self, marked: &mut [bool], from: impl IntoIterator<Item = usize>) {
        let mut work = Vec::from_iter(from);
        let mut seen = rustc_hash::FxHashSet::default();
        while let Some(id) = work.pop() {
            if !std::mem::replace(&mut marked[id], true) {
                let waiters = self.meetings[id].waiters().filter(|&rank| seen.insert(rank));
                work.extend(waiters.flat_map(|rank| &self.awaited_by[rank]));
            }
        }
    }
}

fn meet<'a>(scene: &Scene<'_, 'a>, lane: usize, position: u64) -> Meeting<'a> {
    let mut meeting = Meeting { lane, position, ..Meeting::default() };
    let mut starts = Vec::new();
    for seat in scene.index.seats_of(lane) {
        let (rank, op) = (seat.rank, seat.at(position));
        let standing = scene.standing(seat, position);
        match standing {
            Standing::Inside => meeting.inside.push((rank, op)),
            Standing::Finished => meeting.finished.push(rank),
            Standing::Left => meeting.left.push(rank),
            Standing::Queued | Standing::Absent => meeting.blockers.push(rank),
            Standing::Unknown => meeting.unknown.push(rank),
        }
        if let Some(op) = op {
            meeting.sample.get_or_insert((rank, op));
            starts.extend(
                scene.clocks.moment(rank, op.begin).filter(|_| standing != Standing::Queued),
            );
        }
    }
    let inside = || meeting.inside.iter().filter_map(|&(rank, op)| Some((rank, op?)));
    meeting.sample = inside().next().or(meeting.sample);
    meeting.timed_out = inside().any(|(_, op)| timed_out(op));
    meeting.overdue = meeting.inside.iter().any(|&(rank, op)| scene.is_overdue(rank, op));
    let patience = inside().chain(meeting.sample).map(|(rank, op)| scene.patience(rank, Some(op)));
    meeting.patience = patience.min().unwrap_or(SECOND);
    if !meeting.inside.is_empty() {
        let start = |(rank, op)| scene.clocks.moment(rank, scene.wait_start(rank, op));
        starts = inside().filter_map(start).collect();
        // If a peer finished, all had come, whatever their records say.
        let for_all = meeting.sample.is_none_or(|(_, op)| synchronises(&op.call));
        if for_all && !meeting.finished.is_empty() {
            meeting.blockers.clear();
        }
    }
    starts.sort_unstable();
    meeting.onset = starts.get(starts.len() / 2).copied();
    meeting
}

fn died_first(scene: &Scene, rank: usize) -> bool {
    scene.was_outlived(rank) && !scene.index.rank(rank).may_be_stale && !scene.ranks[rank].behind
}

/// Whether a rank shut down, or destroyed a meeting's communicator.
pub(super) fn has_left(scene: &Scene, rank: usize, meeting: &Meeting) -> bool {
    scene.index.rank(rank).liveness == Liveness::Exited
        || scene.index.seat_in(meeting.lane, rank).is_some_and(|seat| seat.is_closed())
}

/// The role of a rank that a meeting waits for and that is in no op itself.
fn absentee(scene: &Scene, rank: usize, meeting: &Meeting, died_first: bool) -> Role {
    let (record, stance) = (scene.index.rank(rank), &scene.ranks[rank]);
    if stance.behind || stance.hidden {
        return Role::Obscure;
    }
    if stance.came_late.is_some() {
        return Role::Late;
    }
    // After an error nobody waits any more, so what a rank does then does not count against it.
    let error = scene.trouble.filter(|trouble| !trouble.is_timeout).and_then(|trouble| trouble.at);
    let as_of = scene.as_of(rank);
    let outlasted_error = error.is_some() && as_of > error;
    if scene.view == View::Rehearsed || (has_left(scene, rank, meeting) && !outlasted_error) {
        return Role::Missing;
    }
    if record.as_of.is_none() {
        return if scene.fell_silent(rank) { Role::Dead } else { Role::Missing };
    }

    let until = if outlasted_error { error } else { as_of };
    let since_onset = |moment: Option<i64>| Some(moment? - meeting.onset?);
    // Where nothing ties the clocks together, each side can only speak for itself.
    let by_own_clock =
        if meeting.overdue { scene.quiet(rank).unwrap_or(meeting.patience) } else { 0 };
    let away = since_onset(until).unwrap_or(by_own_clock);
    let half_the_wait = since_onset(scene.end).map_or(meeting.patience, |wait| wait / 2);
    if died_first && away < half_the_wait.min(meeting.patience) {
        return Role::Dead;
    }
    let gave_up = meeting.inside.iter().any(|(_, op)| op.is_some_and(|op| has_failed(op.state)));
    let unawaited =
        meeting.inside.is_empty() && meeting.sample.is_some_and(|(_, op)| !synchronises(&op.call));
    let busy = record.liveness == Liveness::Alive
        && !gave_up
        && (unawaited || scene.quiet(rank).is_some_and(|quiet| quiet < meeting.patience));
    if record.may_be_stale && away < half_the_wait.min(SNAPSHOT_HORIZON).max(meeting.patience) {
        Role::Obscure
    } else if away < meeting.patience || busy {
        Role::Brief
    } else {
        Role::Missing
    }
}
