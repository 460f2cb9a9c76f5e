//! Writes each rank's program.

use std::sync::Arc;

use collscope_model::job::{Call, CommId, OpRecord, Rank, Source, Time};
use rustc_hash::FxHashMap;

use super::Schedule;
use super::layout::Membership;
use super::order::Item;
use crate::deviations::Deviations;
use crate::program::{Action, CommSpec, Parts, Pause, Program, Shape, Split, Step, Timed};

/// A program, and what is needed to add to it.
#[derive(Default)]
struct Draft {
    program: Program,
    /// Each communicator's index in the program.
    comms: FxHashMap<CommId, usize>,
    /// The action for each (arguments, call, grouped).
    shapes: FxHashMap<(u32, *const Call, bool), u32>,
}

impl Draft {
    fn push(&mut self, action: Action) -> u32 {
        self.program.actions.push(action);
        self.program.actions.len() as u32 - 1
    }
}

impl Schedule<'_> {
    /// The program of each rank. With `pace`, they pause where the source did.
    pub fn programs(&self, pace: bool, deviations: &mut Deviations) -> Vec<Program> {
        let mut drafts = self.open();
        let parts: Vec<Vec<Parts>> = (self.selection.arguments.iter())
            .map(|arguments| {
                arguments.exchange.as_ref().map_or(Vec::new(), |exchange| exchange.parts())
            })
            .collect();
        // Only ranks on one host share a clock, so only they can start apart.
        let mut origins: FxHashMap<Option<&str>, Time> = FxHashMap::default();
        for &rank in &self.ranks {
            let record = &self.job.ranks()[rank];
            let mut ops = record.ops.iter().zip(&self.selection.of[rank]);
            if let Some(begin) = ops.find_map(|(op, met)| met.and(op.begin)) {
                let origin = origins.entry(record.host.as_deref()).or_insert(begin);
                *origin = begin.min(*origin);
            }
        }
        if pace && origins.is_empty() {
            deviations.note("the log has no times, so --pace has no gaps to keep");
        }
        for (&rank, draft) in self.ranks.iter().zip(&mut drafts) {
            let host = self.job.ranks()[rank].host.as_deref();
            let origin = origins.get(&host).copied().filter(|_| host.is_some());
            let pacer = pace.then_some(Pacer { begin: origin, end: origin });
            self.write(rank, draft, &parts, pacer);
        }
        drafts.into_iter().map(|draft| draft.program).collect()
    }

    fn memberships(&self, comm: CommId) -> &[Membership] {
        self.layout.memberships(comm).expect("only whole communicators are scheduled")
    }

    /// Gives each rank its communicators. Those that no split in the log makes are split from the
    /// first at the start, as many at once as share no rank.
    fn open(&self) -> Vec<Draft> {
        let number = |membership: &Membership| {
            self.ranks.binary_search(&membership.rank).expect("it takes part")
        };
        let members =
            |comm| self.memberships(comm).iter().map(|s| number(s) as u32).collect::<Vec<_>>();
        let everyone: Vec<u32> = (0..self.ranks.len() as u32).collect();
        let is_given = |comm: &CommId| !self.order.children.contains(comm);
        let world = self.comms.iter().copied().filter(is_given).find(|&c| members(c) == everyone);
        let library = world.or(self.comms.first().copied()).map(|c| &*self.job.comm(c).library);

        let mut drafts: Vec<Draft> = everyone.iter().map(|_| Draft::default()).collect();
        for (draft, &place) in drafts.iter_mut().zip(&everyone) {
            let name = world.map_or("replay".to_owned(), |world| self.name(world));
            draft.program.library = library.unwrap_or_default().to_owned();
            draft.program.comms.push(CommSpec { name, members: everyone.clone(), place });
            draft.comms.extend(world.map(|world| (world, 0)));
        }
        let apart = Split { parent: 0, color: None, key: 0, child: None };
        for &comm in self.comms.iter().filter(|&&comm| Some(comm) != world) {
            let members = members(comm);
            let round = members.iter().map(|&r| drafts[r as usize].program.opening.len()).max();
            for (&rank, place) in members.iter().zip(0..) {
                let Draft { program, comms, .. } = &mut drafts[rank as usize];
                let child = program.comms.len();
                comms.insert(comm, child);
                program.comms.push(CommSpec {
                    name: self.name(comm),
                    members: members.clone(),
                    place,
                });
                if is_given(&comm) {
                    program.opening.resize(round.unwrap_or(0), apart);
                    let (color, key, child) = (Some(comm.0), place.into(), Some(child));
                    program.opening.push(Split { color, key, child, ..apart });
                }
            }
        }
        let rounds = drafts.iter().map(|draft| draft.program.opening.len()).max().unwrap_or(0);
        drafts.iter_mut().for_each(|draft| draft.program.opening.resize(rounds, apart));
        drafts
    }

    /// Other tools' ids mean something to their users, so they serve as names.
    fn name(&self, comm: CommId) -> String {
        let source = self.job.ranks()[self.memberships(comm)[0].rank].source;
        let comm = self.job.comm(comm);
        match source {
            Source::Collscope | Source::CallLog => comm.name.as_deref().unwrap_or_default(),
            _ => comm.label(),
        }
        .to_owned()
    }

    fn write(
        &self,
        rank: usize,
        draft: &mut Draft,
        parts: &[Vec<Parts>],
        mut pacer: Option<Pacer>,
    ) {
        let record = &self.job.ranks()[rank];
        for &item in &self.order.items[rank] {
            let mut pause = Pause::AfterEnd(0);
            let before = draft.program.steps.len();
            match item {
                Item::Batch(first, end) => {
                    let range = first as usize..end as usize;
                    let ops = record.ops[range.clone()].iter().zip(&self.selection.of[rank][range]);
                    let ops = ops
                        .filter_map(|(op, met)| Some((op, self.selection.all[(*met)? as usize])));
                    for (op, planned) in ops.clone() {
                        let action = self.action(rank, record, op, planned.arguments, parts, draft);
                        draft.program.steps.push(Step(action, planned.turn, false));
                    }
                    if let Some(pacer) = &mut pacer {
                        pause = pacer.pause_before(ops.map(|(op, _)| op));
                    }
                }
                Item::Split(split_call) => {
                    let split_call = self.order.split_calls[split_call as usize];
                    let (parent, color, key) =
                        (draft.comms[&split_call.parent], split_call.color, split_call.key);
                    let child = split_call.child.map(|child| draft.comms[&child]);
                    let action = draft.push(Action::Split(Split { parent, color, key, child }));
                    draft.program.steps.push(Step(action, 0, false));
                }
                Item::Destroy(comm) => {
                    let Some(&comm) = draft.comms.get(&comm) else { continue };
                    let action = draft.push(Action::Destroy(comm));
                    draft.program.steps.push(Step(action, 0, false));
                }
            }
            let Program { steps, pauses, .. } = &mut draft.program;
            if let Some(last) = steps[before..].last_mut() {
                last.2 = true;
                pauses.extend(pacer.as_ref().map(|_| pause));
            }
        }
    }

    /// The op's action, to which its recorded time is added.
    fn action(
        &self,
        rank: usize,
        record: &Rank,
        op: &OpRecord,
        arguments: u32,
        parts: &[Vec<Parts>],
        draft: &mut Draft,
    ) -> u32 {
        let (call, grouped) = (&op.call, op.group != 0);
        let key = (arguments, Arc::as_ptr(call), grouped);
        let action = draft.shapes.get(&key).copied().unwrap_or_else(|| {
            let (sides, arguments) =
                (&parts[arguments as usize], &self.selection.arguments[arguments as usize]);
            let place = self.layout.place(rank, op.member).expect("every holder has a membership");
            let size = self.memberships(arguments.comm).len() as u32;
            let is_transfer = call.kind.is_p2p();
            let action = draft.push(Action::Call(Shape {
                comm: draft.comms[&record.member_of(op).comm],
                kind: if is_transfer { call.kind } else { arguments.kind },
                dtype: arguments.dtype,
                reduction: arguments.reduction,
                count: arguments.count,
                peer: call.peer.filter(|_| is_transfer).unwrap_or(arguments.root),
                parts: sides.get(place as usize).or(sides.first()).cloned(),
                grouped,
                algo: arguments.algo.map(str::to_owned),
                tag: call.tag.as_deref().map(str::to_owned),
                bytes: arguments.kind.bytes(arguments.count, arguments.dtype, size),
                recorded: Timed::default(),
            }));
            draft.shapes.insert(key, action);
            action
        });
        if let (Action::Call(shape), Some(ns)) =
            (&mut draft.program.actions[action as usize], op.running_ns())
        {
            shape.recorded.add(1, ns);
        }
        action
    }
}

/// When a rank's last batch began and ended in the source.
struct Pacer {
    begin: Option<Time>,
    end: Option<Time>,
}

impl Pacer {
    fn pause_before<'a>(&mut self, batch: impl Iterator<Item = &'a OpRecord> + Clone) -> Pause {
        let Some(begin) = batch.clone().find_map(|op| op.begin) else { return Pause::AfterEnd(0) };
        let pause = match (self.end, self.begin) {
            (Some(end), _) => Pause::AfterEnd(begin.since(end)),
            (None, last) => Pause::AfterBegin(begin.since(last.unwrap_or(begin))),
        };
        let ends = batch.map(|op| op.running_ns().and(op.end));
        let end = ends.reduce(|a, b| a.zip(b).map(|(a, b)| a.max(b))).flatten();
        *self = Self { begin: Some(begin), end };
        pause
    }
}
