//! What explains a hang when nothing is proven: each rule here holds only if those before it fail.

use collscope_model::WorkResult;
use collscope_model::job::{History, Liveness, OpState};

use super::graph::{Meeting, Role, SNAPSHOT_HORIZON, has_left};
use super::hang::{Hang, Stall};
use super::index::has_failed;
use super::scene::timed_out;
use super::verdict::{Finding, Verdict, sorted};
use super::{tell, words};

impl<'a> Hang<'_, '_, 'a> {
    /// The best explanation that is left, or nothing if the job may simply be on its way.
    pub fn residue(&self) -> Vec<Finding> {
        let rules = [
            Self::too_late,
            Self::sudden_death,
            Self::named_and_lost,
            Self::untimed_stall,
            Self::left_early,
            Self::stuck_on_their_own,
            Self::without_a_record,
            Self::failed_alone,
            Self::out_of_sight,
            Self::stuck_at_all,
        ];
        rules.into_iter().map(|rule| rule(self)).find(|found| !found.is_empty()).unwrap_or_default()
    }

    /// The stuck meetings that wait for no rank that is itself seen to wait.
    pub fn ends(&self) -> impl Iterator<Item = (usize, &Meeting<'a>)> + Clone {
        let waits = |&rank: &usize| self.graph.roles[rank] == Role::Waiting;
        self.graph.stuck().filter(move |(_, meeting)| !meeting.blockers.iter().any(waits))
    }

    pub fn began_with_an_error(&self) -> bool {
        self.scene.trouble.is_some_and(|trouble| !trouble.is_timeout)
    }

    /// Ranks that let an op time out: they came afterwards, or were busy with other ops.
    fn too_late(&self) -> Vec<Finding> {
        let (scene, graph) = (self.scene, &self.graph);
        let late = (0..graph.roles.len()).filter(|&rank| {
            let let_down = graph.awaited_by[rank].iter().any(|&id| graph.meetings[id].timed_out);
            let moving = graph.waits[rank].iter().all(|&id| !graph.meetings[id].overdue);
            let role = matches!(graph.roles[rank], Role::Late | Role::Brief | Role::Waiting);
            let current = !scene.index.rank(rank).may_be_stale || graph.roles[rank] == Role::Late;
            let_down && moving && role && current && !scene.was_outlived(rank)
        });
        let late: Vec<usize> = late.filter(|_| !self.began_with_an_error()).collect();
        self.missing(&late)
    }

    /// Ranks whose end was noticed too quickly for their heartbeat to show that it came first.
    fn sudden_death(&self) -> Vec<Finding> {
        let (scene, graph, index) = (self.scene, &self.graph, self.scene.index);
        let error = self.began_with_an_error();
        let named = sorted(graph.stuck().flat_map(|(_, meeting)| {
            let failed =
                meeting.inside.iter().filter_map(|(_, op)| op.filter(|op| has_failed(op.state)));
            failed.filter_map(|op| tell::waits_on(scene, meeting, op))
        }));
        let is_named = |rank: &usize| named.binary_search(&index.rank(*rank).rank).is_ok();
        let unaccounted = sorted(self.ends().flat_map(|(_, meeting)| &meeting.unknown));
        let died = |&rank: &usize| {
            let (as_of, stale) = (scene.as_of(rank), index.rank(rank).may_be_stale);
            let before_end = as_of.zip(scene.end).map(|(as_of, end)| end - as_of);
            let waited = scene.ranks[rank].waits.first().and_then(|w| scene.waited(rank, w.op?));
            let in_time = match before_end {
                _ if error => before_end.is_none_or(|ns| ns >= -scene.clocks.error),
                Some(ns) if stale => ns > SNAPSHOT_HORIZON,
                // All ranks of a hung job are killed at about its end, not half-way through.
                Some(ns) => scene.was_outlived(rank) && waited <= Some(ns),
                None => false,
            };
            // A rank that publishes snapshots dies some way past its last one.
            let involved = if scene.ranks[rank].behind {
                stale
                    && if error {
                        is_named(&rank)
                    } else {
                        unaccounted.binary_search(&&rank).is_ok()
                    }
            } else {
                graph.roles[rank] != Role::Bystander
            };
            involved && scene.fell_silent(rank) && in_time
        };
        let mut dead: Vec<usize> = (0..graph.roles.len()).filter(died).collect();
        let mut others = Vec::new();
        if dead.iter().any(is_named) {
            (dead, others) = dead.into_iter().partition(is_named);
        } else if named.iter().any(|&rank| self.has_gone(rank)) {
            return Vec::new();
        }
        // A stale snapshot looks like a death, so it must be the only thing that is out of sight.
        let in_doubt = dead.iter().any(|&rank| index.rank(rank).may_be_stale && !is_named(&rank))
            && self.ends().any(|(_, meeting)| self.has_strangers(meeting));
        let mut findings = self.dead(&dead);
        if in_doubt || (dead.len() > 1 && !dead.iter().all(is_named)) {
            for finding in &mut findings {
                finding.suspects = std::mem::take(&mut finding.culprits);
                finding.details.push("the records cannot say which rank stopped first".to_owned());
            }
        } else if let Some(first) = findings.first_mut() {
            first.suspects = index.globals(others);
        }
        findings
    }

    /// A peer that the library blamed for an error, and that left no record.
    fn named_and_lost(&self) -> Vec<Finding> {
        let scene = self.scene;
        let mut blamed = rustc_hash::FxHashSet::default();
        let findings = self.graph.stuck().filter_map(|(_, meeting)| {
            let errors = meeting
                .inside
                .iter()
                .filter_map(|(_, op)| op.filter(|op| has_failed(op.state) && !timed_out(op)));
            let peers = errors.filter_map(|op| tell::waits_on(scene, meeting, op));
            let lost = sorted(
                peers.filter(|&peer| scene.index.index_of(peer).is_none() && blamed.insert(peer)),
            );
            lost.first()?;
            let (who, op) = (words::ranks(&lost), tell::op(scene, meeting));
            let summary = format!("{who} left no record, and is the peer on which {op} failed");
            let finding = Finding::new(Verdict::DeadRank, summary).blaming(lost);
            Some(tell::about(scene, meeting, finding.with(tell::attendance(scene, meeting, &[]))))
        });
        findings.collect()
    }

    /// Whether a global rank left no record, or exited without having seen any trouble.
    fn has_gone(&self, global: u32) -> bool {
        self.scene.index.index_of(global).is_none_or(|rank| {
            self.scene.index.rank(rank).liveness == Liveness::Exited
                && self.scene.ranks[rank].failure.is_none()
        })
    }

    /// A dump without a time shows a stall only if the peers went on and came to wait for its rank.
    pub fn untimed_stall(&self) -> Vec<Finding> {
        let awaited = |ranks: &[usize]| ranks.iter().any(|&r| !self.graph.awaited_by[r].is_empty());
        let stalls = self.stalls(Stall::Untimed).filter(|_| !self.moving);
        stalls
            .filter(|(_, ranks)| awaited(ranks))
            .map(|(id, ranks)| self.stalled(id, &ranks))
            .collect()
    }

    /// Ranks that walked away: the others' ops failed when they shut down, or they dropped the op.
    fn left_early(&self) -> Vec<Finding> {
        let (scene, graph) = (self.scene, &self.graph);
        let dropped = self.graph.stuck().flat_map(|(id, meeting)| {
            let gone = meeting.left.iter().copied().filter(|&rank| {
                let record = scene.index.rank(rank);
                let own =
                    scene.index.seat_in(meeting.lane, rank).and_then(|s| s.at(meeting.position));
                let last =
                    own.zip(record.ops.last()).filter(|(own, last)| std::ptr::eq(*own, *last));
                last.is_some_and(|(op, _)| op.state == OpState::Ended(WorkResult::Unknown))
                    && matches!(record.liveness, Liveness::Exited | Liveness::Silent)
            });
            let gone: Vec<usize> = gone.collect();
            (!gone.is_empty() && gone.len() <= meeting.inside.len()).then_some((id, gone))
        });
        let dropped = dropped.map(|(id, ranks)| {
            let (meeting, globals) =
                (&graph.meetings[id], scene.index.globals(ranks.iter().copied()));
            let (who, op) = (words::ranks(&globals), tell::op(scene, meeting));
            let summary = format!("{who} ended in the middle of {op}");
            let finding = Finding::new(Verdict::DeadRank, summary).blaming(globals);
            let finding = finding.with(tell::attendance(scene, meeting, &[]));
            tell::about(scene, meeting, finding.with(tell::whereabouts(scene, &ranks)))
        });
        let findings: Vec<Finding> = dropped.collect();
        if !findings.is_empty() {
            return findings;
        }
        let mut left = graph.ranks(Role::Brief);
        left.retain(|&rank| has_left(scene, rank, &graph.meetings[graph.awaited_by[rank][0]]));
        let named = |&rank: &usize| {
            graph.awaited_by[rank].iter().map(|&id| &graph.meetings[id]).any(|meeting| {
                let ops = meeting.inside.iter().filter_map(|inside| inside.1);
                let mut peers = ops.filter_map(|op| tell::waits_on(scene, meeting, op));
                peers.any(|peer| peer == scene.index.rank(rank).rank)
            })
        };
        if left.len() > 1 || self.ends().any(|(_, meeting)| self.has_strangers(meeting)) {
            left.retain(named);
        }
        self.missing(&left)
    }

    /// The ranks in a meeting of which the records do not show where they were.
    fn obscure(&self, meeting: &Meeting) -> Vec<usize> {
        let obscure =
            meeting.blockers.iter().filter(|&&rank| self.graph.roles[rank] == Role::Obscure);
        obscure.chain(&meeting.unknown).copied().collect()
    }

    /// A missing file, when its rank is the only one unaccounted for.
    fn without_a_record(&self) -> Vec<Finding> {
        let (scene, index) = (self.scene, self.scene.index);
        let members = index.job.ranks().iter().flat_map(|rank| &rank.members);
        let from_a_log = members.clone().all(|member| member.history == History::Mentioned);
        let mostly_lost = index.unrecorded.len() > index.job.ranks().len();
        let in_sight = self.ends().all(|(_, meeting)| self.obscure(meeting).is_empty());
        if from_a_log || mostly_lost || !in_sight || self.moving {
            return Vec::new();
        }
        let ends =
            self.ends().filter(|(_, m)| m.overdue && !m.inside.is_empty() && !m.is_deduced());
        let mut lacking: Vec<_> = ends.map(|(_, m)| (index.strangers(m.lane), m)).collect();
        lacking.retain(|((ranks, _), meeting)| {
            !ranks.is_empty() && (meeting.blockers.is_empty() || self.began_with_an_error())
        });
        // Blame as few as will do: a file may just be lost.
        lacking.sort_by_key(|((ranks, certain), _)| (!certain, ranks.len()));
        let mut blamed = rustc_hash::FxHashSet::default();
        let mut findings = Vec::new();
        for ((ranks, certain), meeting) in lacking {
            if ranks.iter().any(|rank| blamed.contains(rank)) {
                continue;
            }
            blamed.extend(ranks.iter().copied());
            let (who, op) = (words::ranks(&ranks), tell::op(scene, meeting));
            let finding = if certain || ranks.len() == 1 {
                let summary = format!("{who} left no record, and nothing else holds up {op}");
                Finding::new(Verdict::DeadRank, summary).blaming(ranks)
            } else {
                let summary =
                    format!("some of {who}, which left no record, must be holding up {op}");
                Finding::new(Verdict::DeadRank, summary).suspecting(ranks)
            };
            let finding = finding.with(tell::attendance(scene, meeting, &[]));
            findings.push(tell::about(scene, meeting, finding));
        }
        findings
    }

    fn failed_alone(&self) -> Vec<Finding> {
        self.stalls(Stall::Failed).map(|(id, ranks)| self.stalled(id, &ranks)).collect()
    }

    /// The chain of waits ends at ranks of which too little is known.
    fn out_of_sight(&self) -> Vec<Finding> {
        let (scene, index) = (self.scene, self.scene.index);
        let live = index.job.ranks().iter().any(|rank| rank.liveness == Liveness::Alive);
        let mut suspects = Vec::new();
        let mut first = None;
        for (_, meeting) in self.ends().filter(|(_, meeting)| !self.is_full(meeting)) {
            let passed = !meeting.finished.is_empty() && meeting.blockers.is_empty();
            let strangers =
                if first.is_none() || !passed { index.strangers(meeting.lane).0 } else { vec![] };
            let mut unseen =
                if passed { meeting.waiters().collect() } else { self.obscure(meeting) };
            if live
                && scene.trouble.is_none()
                && (passed || (unseen.is_empty() && strangers.is_empty()))
            {
                continue;
            }
            unseen.extend(&meeting.blockers);
            if first.is_none() && index.comm_of(meeting.lane).size.is_none() && !passed {
                // Any rank that is in no op may be a member that the input never shows.
                unseen.extend((0..scene.ranks.len()).filter(|&rank| {
                    scene.ranks[rank].waits.is_empty()
                        && index.seat_in(meeting.lane, rank).is_none()
                }));
            }
            suspects.extend(index.globals(unseen).into_iter().chain(strangers));
            first = first.or(Some((meeting, passed)));
            if suspects.len() > 2 * (index.job.ranks().len() + index.unrecorded.len()) {
                suspects = sorted(suspects);
            }
        }
        let Some((meeting, passed)) = first else { return Vec::new() };
        let (suspects, op) = (sorted(suspects), tell::op(scene, meeting));
        let who = words::ranks(&suspects);
        let summary = if self.moving {
            "the records were taken at different moments, while the job was moving".to_owned()
        } else if suspects.is_empty() {
            format!("{op} did not finish, but the input does not say which ranks it needs")
        } else if passed {
            format!("{who} had not finished {op}, but may have a moment after the record was taken")
        } else {
            format!(
                "{op} may be waiting for {who}, but the input does not show what became of them"
            )
        };
        let suspects = if self.moving { Vec::new() } else { suspects };
        let finding = Finding::new(Verdict::Inconclusive, summary).suspecting(suspects);
        let finding =
            finding.with(tell::attendance(scene, meeting, &[])).with(words::advice(index.job));
        vec![tell::about(scene, meeting, finding)]
    }
}
