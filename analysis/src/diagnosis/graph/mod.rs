//! Who waits for whom. Ranks wait in ops, and an op waits for the ranks that are not in it, so the
//! graph has one edge for each rank of an op and none for a pair of ranks.
//!
//! An edge is a *must* ([`RankState::waits`], [`OpenOp::blockers`]) only if the bounds leave no
//! other choice. Otherwise it is a *may* ([`RankState::may_wait_unseen`], [`OpenOp::unknown`]).

mod absence;
mod open_op;
mod waits;

use std::collections::BTreeMap;
use std::ops::Deref;

use rustc_hash::{FxHashMap, FxHashSet};

pub use absence::{RUN_AHEAD, Ranks, Role, is_finalize};
pub use open_op::OpenOp;
pub use waits::{Evidence, Target, Waiter};

use super::bounds::UNBOUNDED;

pub struct Graph<'e, 'a> {
    pub ranks: Ranks<'e, 'a>,
    pub ops: Vec<OpenOp<'a>>,
    /// By rank: the ops that it waits in.
    pub waits: Vec<Vec<usize>>,
    /// The ops that are overdue, or that one such waits for through any chain.
    pub stuck: Vec<usize>,
    /// By rank: the stuck ops that must wait for it, the longest wait first.
    pub awaited_by: Vec<Vec<usize>>,
    /// By rank.
    pub roles: Vec<Role>,
}

impl<'e, 'a> Deref for Graph<'e, 'a> {
    type Target = Evidence<'e, 'a>;

    fn deref(&self) -> &Self::Target {
        &self.ranks.evidence
    }
}

impl<'e, 'a> Graph<'e, 'a> {
    pub fn new(evidence: Evidence<'e, 'a>) -> Self {
        let ranks = Ranks::new(evidence);
        let mut targets: Vec<(Target, Vec<Waiter>)> = Vec::new();
        let mut ids = FxHashMap::default();
        let mut add = |target: Target, waiter: Option<Waiter<'a>>| {
            let id = *ids.entry(target).or_insert(targets.len());
            targets.extend((id == targets.len()).then(|| (target, Vec::new())));
            targets[id].1.extend(waiter);
            id
        };
        let waits = ranks.states.iter().map(|state| {
            state.waits.iter().map(|&waiter| add(waiter.target, Some(waiter))).collect()
        });
        let waits: Vec<Vec<usize>> = waits.collect();
        let next: Vec<_> = ranks.states.iter().flat_map(|state| state.next).collect();
        let next: Vec<_> = next.into_iter().map(|next| (add(next.target, None), next)).collect();
        for target in unawaited(&ranks) {
            add(target, None);
        }

        let open = |(target, waiters)| OpenOp::new(evidence, &ranks.states, target, waiters);
        let mut ops: Vec<OpenOp> = targets.into_iter().map(open).collect();
        for (id, next) in next {
            ops[id].overdue |= evidence.timeline.is_overdue(next.rank, next.op());
        }
        let dead: Vec<bool> = (0..waits.len()).map(|rank| ranks.died_inside(rank)).collect();
        for op in &mut ops {
            op.overdue = op.overdue || is_doomed(&ranks, op, &dead);
        }
        let (awaited_by, roles) =
            (vec![Vec::new(); waits.len()], vec![Role::Bystander; waits.len()]);
        let mut graph = Self { ranks, ops, waits, stuck: Vec::new(), awaited_by, roles };
        graph.follow(&dead);
        graph.classify_absences(&dead);
        graph
    }

    /// Follows the waits from the overdue ops.
    fn follow(&mut self, dead: &[bool]) {
        let mut reached: Vec<bool> = self.ops.iter().map(|op| op.overdue).collect();
        self.stuck = (0..reached.len()).filter(|&id| reached[id]).collect();
        let mut next = 0;
        while let Some(&id) = self.stuck.get(next) {
            next += 1;
            for rank in self.ops[id].waiters() {
                self.roles[rank] = if dead[rank] { Role::Dead } else { Role::Waiting };
            }
            for &rank in &self.ops[id].blockers {
                self.awaited_by[rank].push(id);
                if self.awaited_by[rank].len() == 1 && !self.ranks.states[rank].finalizing {
                    let fresh = |id: &&usize| !std::mem::replace(&mut reached[**id], true);
                    self.stuck.extend(self.waits[rank].iter().filter(fresh));
                }
            }
        }
        for awaited_by in &mut self.awaited_by {
            let ops = &self.ops;
            awaited_by.sort_by_key(|&id| {
                (ops[id].is_optional(), ops[id].inside.is_empty(), ops[id].onset)
            });
        }
    }

    /// Gives a role to each rank that is awaited and in no op.
    fn classify_absences(&mut self, dead: &[bool]) {
        let (ranks, matching) = (&self.ranks, self.matching);
        let is_absent = |&rank: &usize| {
            !self.awaited_by[rank].is_empty() && ranks.states[rank].is_idle() && !dead[rank]
        };
        let absent: Vec<usize> = (0..self.roles.len()).filter(is_absent).collect();
        let (mut misleading, mut fronts) = (FxHashMap::default(), FxHashMap::default());
        let incomplete = !self.lost_evidence().is_empty() || self.has_nameless_loss();
        // An op without a completion may hold up a rank if a lost rank has a part in that, or if
        // half its ranks stopped with it. Ranks that got further show that it holds up no one alone.
        let mut may_hold_up = |id: usize| {
            let participant = &matching.participants[id];
            let &mut (most, stopped) = fronts.entry(participant.sequence).or_insert_with(|| {
                let all = matching.participants_of(participant.sequence);
                let most = all.iter().map(|p| p.issued).max();
                let stopped =
                    all.iter().filter(|p| Some(p.issued) == most && is_absent(&p.rank)).count();
                (most, stopped > 1 && 2 * stopped >= all.len())
            });
            (incomplete && absent.len() > 1)
                || (most == Some(participant.issued) && (incomplete || stopped))
        };
        for &rank in &absent {
            let (id, op) = (self.awaited_by[rank][0], &self.ops[self.awaited_by[rank][0]]);
            let unseen = ranks.is_undated(rank, op)
                && (*misleading.entry(id).or_insert_with(|| ranks.records_mislead(op))
                    || ranks.unconfirmed_participants(rank).into_iter().any(&mut may_hold_up));
            self.roles[rank] = match ranks.absence(rank, op) {
                Role::Missing if unseen => Role::Unseen,
                role => role,
            };
        }
    }

    /// The stuck ops that must wait for a rank, the longest wait first.
    pub fn awaiting(&self, rank: usize) -> impl Iterator<Item = &OpenOp<'a>> {
        self.awaited_by[rank].iter().map(|&id| &self.ops[id])
    }

    /// The ops that a rank waits in.
    pub fn waits_of(&self, rank: usize) -> impl Iterator<Item = &OpenOp<'a>> {
        self.waits[rank].iter().map(|&id| &self.ops[id])
    }

    /// The stuck ops.
    pub fn stuck(&self) -> impl Iterator<Item = (usize, &OpenOp<'a>)> + Clone {
        self.stuck.iter().map(|&id| (id, &self.ops[id]))
    }

    /// The stuck ops that wait for no rank that is itself seen to wait.
    pub fn ends(&self) -> impl Iterator<Item = (usize, &OpenOp<'a>)> + Clone {
        let waits = |&rank: &usize| self.roles[rank] == Role::Waiting;
        self.stuck().filter(move |(_, op)| match op.any_of {
            true => op.unaccounted() > 0 || !op.blockers.iter().all(waits),
            false => !op.blockers.iter().any(waits),
        })
    }

    /// Whether any op that a rank is in must or may wait for another rank.
    pub fn waits_for_a_rank(&self, rank: usize) -> bool {
        self.waits_of(rank).any(|op| !op.blockers.is_empty() || op.unaccounted() > 0)
    }

    /// The global ranks that some op must wait for, and that are in none.
    pub fn awaited_and_idle(&self) -> Vec<u32> {
        let awaited = self.ops.iter().flat_map(|op| &op.blockers);
        self.matching.globals(awaited.filter(|&&rank| self.waits[rank].is_empty()))
    }

    /// The ranks in a role.
    pub fn with_role(&self, role: Role) -> Vec<usize> {
        (0..self.roles.len()).filter(|&rank| self.roles[rank] == role).collect()
    }

    /// Groups ranks by the op that they died in, or else by the first that they lack where most
    /// ranks wait. The largest group comes first.
    pub fn by_op(&self, ranks: &[usize]) -> Vec<(usize, Vec<usize>)> {
        let unknown =
            self.stuck().flat_map(|(id, op)| op.unknown.iter().map(move |&rank| (rank, id)));
        let unknown_in: FxHashMap<usize, usize> = unknown.filter(|_| !ranks.is_empty()).collect();
        let mut groups: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for &rank in ranks {
            let weight = |&&id: &&usize| (!self.ops[id].is_optional(), self.ops[id].inside.len());
            let awaiting = self.awaited_by[rank].iter();
            let fullest = awaiting.clone().rev().max_by_key(weight);
            let sequence = |id: usize| self.ops[id].place().map(|place| place.0).ok_or(id);
            let alike =
                awaiting.filter(|&&id| Some(sequence(id)) == fullest.map(|&id| sequence(id)));
            let first = alike.min_by_key(|&&id| self.ops[id].place());
            let own = self.waits[rank].first();
            let died_in = own.filter(|_| self.roles[rank] == Role::Dead);
            if let Some(&id) = died_in.or(first).or(own).or(unknown_in.get(&rank)) {
                groups.entry(id).or_default().push(rank);
            }
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(id, ranks)| {
            std::cmp::Reverse((ranks.len(), self.ops[*id].inside.len()))
        });
        groups
    }

    /// The global ranks that the library named as the peers of failed ops, sorted.
    pub fn named_by_failures(&self) -> Vec<u32> {
        crate::sorted(self.stuck().flat_map(|(_, open)| {
            let failed = open.ops().filter(|(_, op)| op.state.has_failed());
            failed.filter_map(|(_, op)| open.named_peer(**self, op))
        }))
    }

    /// Marks these ops, and all that wait for them through any chain.
    pub fn mark_upstream(&self, marked: &mut [bool], from: impl IntoIterator<Item = usize>) {
        let mut work = Vec::from_iter(from);
        let mut seen = FxHashSet::default();
        while let Some(id) = work.pop() {
            if !std::mem::replace(&mut marked[id], true) {
                let waiters = self.ops[id].waiters().filter(|&rank| seen.insert(rank));
                work.extend(waiters.flat_map(|rank| &self.awaited_by[rank]));
            }
        }
    }

    /// Whether some evidence is lost that cannot be tied to a rank.
    pub fn has_nameless_loss(&self) -> bool {
        !self.matching.all_identified || self.matching.job.unattributed_files() > 0
    }

    /// The global ranks whose records are absent, damaged or out of date, sorted.
    pub fn lost_evidence(&self) -> Vec<u32> {
        let Evidence { matching, bounds, .. } = **self;
        let lost =
            |&rank: &usize| bounds.is_open_ended(rank) || matching.rank(rank).comms_left_out > 0;
        let lost = matching.globals((0..self.roles.len()).filter(lost));
        crate::sorted(lost.into_iter().chain(matching.ranks_without_record.iter().copied()))
    }
}

/// Collectives that some rank lacks although nobody waits in them: a broadcast's root does not.
fn unawaited(ranks: &Ranks) -> Vec<Target> {
    let Evidence { matching, bounds, .. } = ranks.evidence;
    let mut passed_over: Vec<bool> = matching.sequences.iter().map(|s| s.is_transfer()).collect();
    for wait in ranks.states.iter().flat_map(|state| &state.waits) {
        if let Target::Op { sequence, .. } = wait.target {
            passed_over[sequence] = true;
        }
    }
    let lacking = (0..passed_over.len()).filter(|&s| !passed_over[s]).filter_map(|sequence| {
        let issued = &bounds.issued[matching.participant_ids(sequence)];
        let position =
            issued.iter().map(|range| range.max).min().filter(|&least| least != UNBOUNDED)?;
        issued.iter().any(|range| range.min > position).then_some(Target::Op { sequence, position })
    });
    lacking.collect()
}

/// Whether an op waits for a rank that will never come, however short the wait has been.
fn is_doomed(ranks: &Ranks, op: &OpenOp, dead: &[bool]) -> bool {
    let matching = ranks.evidence.matching;
    let never_coming = |&rank: &usize| {
        let known = matching.rank(rank).as_of.is_some()
            || !op.finished.is_empty()
            || ranks.has_left(rank, op);
        let gone = || matches!(ranks.absence(rank, op), Role::Dead | Role::Missing);
        dead[rank] || (known && ranks.states[rank].is_idle() && gone())
    };
    // Under MPI's rules the message may be on its way, unless the numbers are exact.
    let certain =
        !op.is_optional() && (!matching.job.comm(op.comm).mpi_rules || op.exact == Some(true));
    let begun = !op.inside.is_empty() || !op.left.is_empty() || !op.finished.is_empty();
    op.waiters().any(|rank| dead[rank])
        || (certain && begun && op.blockers.iter().any(never_coming))
}
