//! The roots of the wait graph that the records prove.

use std::collections::BTreeMap;

use collscope_model::job::{Liveness, OpRecord};

use super::graph::{Graph, Meeting, Role, has_left};
use super::index::{has_failed, is_unreported, synchronises};
use super::scene::{Scene, View, timed_out};
use super::shift::Shift;
use super::verdict::{Finding, StuckOp, Verdict, sorted};
use super::{cycle, tell, words};

/// How many absences are examined for the call that was skipped; the rest are not shown.
const EXPLAINED: usize = 8;

/// A job's stuck ops, and the questions that are asked of them.
pub(super) struct Hang<'s, 'i, 'a> {
    pub scene: &'s Scene<'i, 'a>,
    pub graph: Graph<'a>,
    /// The records were taken at different moments of a job that was not stuck.
    pub moving: bool,
}

/// How well a record shows that its rank stays in an op that others have finished.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stall {
    Proven,
    /// The record has no time, so it may have been taken a moment before the op ended.
    Untimed,
    /// The op failed on this rank, as it may when a peer dies just after finishing.
    Failed,
    /// The record ends about when the op did.
    Unproven,
}

impl<'s, 'i, 'a> Hang<'s, 'i, 'a> {
    pub fn new(scene: &'s Scene<'i, 'a>) -> Self {
        let mut hang = Self { scene, graph: Graph::new(scene), moving: false };
        hang.cast_doubt();
        hang
    }

    /// The faults that the records prove, the root cause first.
    pub fn proven(&self) -> Vec<Finding> {
        let graph = &self.graph;
        let (dead, missing) = (graph.ranks(Role::Dead), graph.ranks(Role::Missing));
        let stalls: Vec<_> = self.stalls(Stall::Proven).collect();
        let mut explained = vec![false; graph.meetings.len()];
        let awaiting = dead.iter().chain(&missing).flat_map(|&rank| &graph.awaited_by[rank]);
        let around_dead = dead.iter().flat_map(|&rank| &graph.waits[rank]);
        let roots = awaiting.chain(around_dead).chain(stalls.iter().map(|stall| &stall.0));
        graph.mark_upstream(&mut explained, roots.copied());

        let mut findings = self.dead(&dead);
        findings.extend(stalls.iter().map(|(id, ranks)| self.stalled(*id, ranks)));
        findings.extend(self.missing(&missing));
        if !self.moving {
            findings.extend(cycle::find(self.scene, graph, &mut explained));
        }
        findings
    }

    pub fn stuck_ops(&self) -> Vec<StuckOp> {
        let index = self.scene.index;
        sorted(self.graph.stuck().flat_map(|(_, meeting)| {
            meeting.waiters().filter_map(|rank| {
                let op = index.seat_in(meeting.lane, rank)?.find(meeting.position)?;
                Some(StuckOp { rank: index.rank(rank).rank, op: op as usize })
            })
        }))
    }

    /// Adds to the first finding who else is held up.
    pub fn add_chain(&self, findings: &mut [Finding]) {
        let named = sorted(findings.iter().map(|finding| (finding.comm.clone(), finding.seq)));
        let blamed =
            sorted(findings.iter().flat_map(|f| f.culprits.iter().chain(&f.suspects)).copied());
        let others = self.graph.stuck().map(|(_, meeting)| meeting).filter(|meeting| {
            let about =
                tell::about(self.scene, meeting, Finding::new(Verdict::AllStuck, String::new()));
            let is_blamed =
                |rank: usize| blamed.binary_search(&self.scene.index.rank(rank).rank).is_ok();
            named.binary_search(&(about.comm, about.seq)).is_err()
                && !meeting.waiters().all(is_blamed)
                && !meeting.blockers.is_empty()
        });
        let line = tell::further_up(self.scene, others);
        if let Some(first) = findings.first_mut().filter(|f| f.kind != Verdict::Deadlock.into()) {
            first.details.extend(line);
        }
    }

    /// Ranks by the op that they died in, or else the first they lack where most ranks wait.
    fn by_meeting(&self, ranks: &[usize]) -> Vec<(usize, Vec<usize>)> {
        let mut groups: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        let unknown = self
            .graph
            .stuck()
            .flat_map(|(id, meeting)| meeting.unknown.iter().map(move |&rank| (rank, id)));
        let unknown_in: BTreeMap<usize, usize> = unknown.collect();
        for &rank in ranks {
            let waiters = |&&id: &&usize| self.graph.meetings[id].inside.len();
            let awaiting = self.graph.awaited_by[rank].iter();
            let lane =
                awaiting.clone().rev().max_by_key(waiters).map(|&id| self.graph.meetings[id].lane);
            let in_lane = awaiting.filter(|&&id| Some(self.graph.meetings[id].lane) == lane);
            let fullest = in_lane.min_by_key(|&&id| self.graph.meetings[id].position);
            let own = self.graph.waits[rank].first();
            let died_in = own.filter(|_| self.graph.roles[rank] == Role::Dead);
            if let Some(&id) = died_in.or(fullest).or(own).or(unknown_in.get(&rank)) {
                groups.entry(id).or_default().push(rank);
            }
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(id, ranks)| {
            std::cmp::Reverse((ranks.len(), self.graph.meetings[*id].inside.len()))
        });
        groups
    }

    pub fn dead(&self, ranks: &[usize]) -> Vec<Finding> {
        let describe = |(id, ranks): (usize, Vec<usize>)| {
            let (scene, meeting) = (self.scene, &self.graph.meetings[id]);
            let globals = scene.index.globals(ranks.iter().copied());
            let when = if self.graph.waits[ranks[0]].contains(&id) { "in" } else { "before" };
            let (who, op) = (words::ranks(&globals), tell::op(scene, meeting));
            let finding =
                Finding::new(Verdict::DeadRank, format!("{who} died or froze {when} {op}"));
            let finding = finding.blaming(globals).with(tell::attendance(scene, meeting, &ranks));
            tell::about(scene, meeting, finding.with(tell::whereabouts(scene, &ranks)))
        };
        self.by_meeting(ranks).into_iter().map(describe).collect()
    }

    pub fn missing(&self, ranks: &[usize]) -> Vec<Finding> {
        let describe = |(nth, (id, absent)): (usize, (usize, Vec<usize>))| {
            let (scene, meeting) = (self.scene, &self.graph.meetings[id]);
            let (index, globals) = (scene.index, scene.index.globals(absent.iter().copied()));
            let seats = index.seats_of(meeting.lane);
            let callers = seats.iter().filter(|seat| seat.issued > meeting.position);
            let callers: Vec<usize> = callers.map(|seat| seat.rank).collect();
            let pair = callers.first().filter(|_| nth < EXPLAINED).and_then(|&caller| {
                index.seat_in(meeting.lane, absent[0]).zip(index.seat_in(meeting.lane, caller))
            });
            let pair = pair.filter(|_| index.lanes[meeting.lane].exact);
            let shift =
                pair.and_then(|(absent, caller)| Shift::find(absent, caller, meeting.position));

            let finding = if self.is_extra_call(meeting, &callers, &absent, shift.is_some()) {
                let odd = index.globals(callers.iter().copied());
                let (who, op) = (words::ranks(&odd), tell::op(scene, meeting));
                let summary = format!("{who} made an extra call: only {who} issued {op}");
                let shift = pair.and_then(|(usual, odd)| Shift::find(odd, usual, meeting.position));
                let shift = shift.map(|shift| shift.describe(index, &odd)).unwrap_or_default();
                Finding::new(Verdict::Mismatch, summary).blaming(odd).with(shift)
            } else {
                let came = absent.iter().all(|rank| callers.binary_search(rank).is_ok());
                let never = if came { "did not come in time to" } else { "never issued" };
                let (who, op) = (words::ranks(&globals), tell::wanted(scene, meeting));
                let shift = shift.filter(|shift| shift.skipped);
                let shift = shift.map(|shift| shift.describe(index, &globals)).unwrap_or_default();
                let finding = Finding::new(Verdict::MissingRank, format!("{who} {never} {op}"));
                finding.blaming(globals).with(shift)
            };
            let finding = finding.with(tell::attendance(scene, meeting, &[]));
            tell::about(scene, meeting, finding.with(tell::whereabouts(scene, &absent)))
        };
        self.by_meeting(ranks).into_iter().enumerate().map(describe).collect()
    }

    /// Whether a few ranks made a call too many, rather than most of them one too few. Ranks that
    /// are merely behind are named even as a majority.
    fn is_extra_call(
        &self,
        meeting: &Meeting,
        callers: &[usize],
        absent: &[usize],
        shifted: bool,
    ) -> bool {
        let scene = self.scene;
        let needed_only_here = absent.iter().all(|&rank| {
            let seat = scene.index.seat_in(meeting.lane, rank);
            self.graph.awaited_by[rank].len() == 1 && seat.is_some_and(|seat| seat.counted)
        });
        let gave_up =
            scene.trouble.filter(|trouble| trouble.is_timeout).and_then(|trouble| trouble.at);
        let were_done = |&rank: &usize| {
            has_left(scene, rank, meeting) && (gave_up.is_none() || scene.as_of(rank) < gave_up)
        };
        let fate_unknown = |&rank: &usize| scene.index.rank(rank).liveness == Liveness::Unknown;
        let alone = callers.len() == 1 && absent.iter().all(fate_unknown);
        let unrecorded = scene.index.strangers(meeting.lane).0.len();
        callers.len() + unrecorded < absent.len()
            && needed_only_here
            && (shifted || alone || absent.iter().all(were_done))
    }

    /// The meetings that some ranks finished, with those still in them on this evidence.
    pub fn stalls(&self, evidence: Stall) -> impl Iterator<Item = (usize, Vec<usize>)> {
        self.graph.stuck().filter_map(move |(id, meeting)| {
            // Some ranks can finish a broadcast that another has yet to issue.
            let rooted = meeting.sample.is_some_and(|(_, op)| op.call.kind.has_root());
            let may_lack = |&rank: &usize| rooted && self.scene.ranks[rank].barely_behind;
            let passed = !meeting.finished.is_empty()
                && meeting.blockers.is_empty()
                && !meeting.unknown.iter().any(may_lack);
            let dead = |rank: usize| self.graph.roles[rank] == Role::Dead;
            if !passed || meeting.waiters().any(dead) || self.scene.view == View::Rehearsed {
                return None;
            }
            let index = self.scene.index;
            let issued = meeting.finished.iter().filter_map(|&rank| {
                let op = index.seat_in(meeting.lane, rank)?.at(meeting.position)?;
                self.scene.clocks.moment(rank, op.begin)
            });
            let issued = issued.max();
            let inside = meeting.inside.iter();
            let stuck = inside.filter(|(rank, op)| self.stall(*rank, *op, issued) == evidence);
            let stuck: Vec<usize> = stuck.map(|inside| inside.0).collect();
            // When most are stuck, a rank that died part-way and left no record explains it better.
            let lost = stuck.len() > meeting.finished.len() && self.has_strangers(meeting);
            (!stuck.is_empty() && !lost).then_some((id, stuck))
        })
    }

    pub fn has_strangers(&self, meeting: &Meeting) -> bool {
        !self.scene.index.strangers(meeting.lane).0.is_empty()
    }

    /// `issued` is when the last of the ranks that finished the op began it.
    fn stall(&self, rank: usize, op: Option<&OpRecord>, issued: Option<i64>) -> Stall {
        let (scene, record) = (self.scene, self.scene.index.rank(rank));
        let Some(op) = op else { return Stall::Untimed };
        let (waited, patience) = (scene.waited(rank, op), scene.patience(rank, Some(op)));
        let since_all_came = scene.as_of(rank).zip(issued).map(|(as_of, issued)| as_of - issued);
        let long = |time: Option<i64>| time.is_none_or(|time| time >= patience);
        match () {
            () if is_unreported(op.state) => Stall::Unproven,
            () if timed_out(op) && long(waited) => Stall::Proven,
            () if has_failed(op.state) => Stall::Failed,
            () if record.liveness == Liveness::Exited
                && scene.trouble.is_none_or(|t| t.is_timeout) =>
            {
                Stall::Proven
            }
            () if waited.is_none() => Stall::Untimed,
            () if long(waited) && long(since_all_came) => Stall::Proven,
            () => Stall::Unproven,
        }
    }

    pub fn stalled(&self, id: usize, stuck: &[usize]) -> Finding {
        let (scene, meeting) = (self.scene, &self.graph.meetings[id]);
        let all = scene.index.globals(stuck.iter().copied());
        // A rank that waits on another stuck one is its victim.
        let victims = meeting.inside.iter().filter_map(|&(rank, op)| {
            let peer = tell::waits_on(scene, meeting, op?)?;
            all.binary_search(&peer).is_ok().then_some(rank)
        });
        let victims = scene.index.globals(victims);
        let mut named = all.clone();
        named.retain(|rank| victims.len() >= all.len() || victims.binary_search(rank).is_err());

        let (who, is, op) =
            (words::ranks(&named), words::is(named.len()), tell::op(scene, meeting));
        let op = if stuck.len() == 1 && meeting.sample.is_some_and(|(_, op)| op.call.kind.is_p2p())
        {
            tell::op_of(scene, meeting, stuck[0])
        } else {
            op
        };
        let summary = format!("{who} {is} stuck in {op}, which others have finished");
        // A broadcast passes through ranks, so one that stalls holds up all behind it.
        let independent = meeting.sample.is_none_or(|(_, op)| synchronises(&op.call));
        let finding = Finding::new(Verdict::StalledRank, summary);
        let finding = if named.len() == 1 || (independent && named.len() <= meeting.finished.len())
        {
            finding.blaming(named)
        } else {
            finding.suspecting(named)
        };
        let finding = finding.with(tell::attendance(scene, meeting, &[]));
        let finding = finding.with(tell::progress(scene, meeting));
        let identified = stuck.iter().any(|&rank| scene.index.rank(rank).host.is_some());
        let fates = if identified { tell::whereabouts(scene, stuck) } else { Vec::new() };
        tell::about(scene, meeting, finding.with(fates))
    }
}
