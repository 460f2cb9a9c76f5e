//! Runs a program as hosts and devices would, and keeps the true time of everything.
//!
//! A host issues up to `depth` calls ahead of its device. The device runs them in order, and an op
//! ends once the ranks it needs have entered it. Nothing here knows how the analysis works.

use std::collections::HashMap;
use std::ops::Range;

use collscope_model::OpKind;
use collscope_model::job::Call;
use rand::RngExt;
use rand::rngs::StdRng;

use super::program::{Fault, Program, Step};

pub const MS: u64 = 1_000_000;

/// The ops that meet: a communicator, (sender, receiver) for a transfer, and a count.
pub type Key = (usize, Option<(usize, usize)>, u64);

#[derive(Clone, Copy, Default)]
pub struct Times {
    pub issued: Option<u64>,
    pub started: Option<u64>,
    pub ended: Option<u64>,
}

pub struct Run {
    /// By rank and call.
    pub times: Vec<Vec<Times>>,
    pub keys: Vec<Vec<Key>>,
    /// The (rank, call) that each op is made of.
    pub meetings: HashMap<Key, Vec<(usize, usize)>>,
    /// When each killed rank died.
    pub deaths: HashMap<usize, u64>,
}

pub struct Conditions<'c> {
    pub depth: usize,
    pub fault: Fault,
    /// (rank, call) of each place where the fault strikes.
    pub strikes: &'c [(usize, usize)],
    /// Now and then any rank is very late.
    pub noisy: bool,
    /// A rank that is killed inside an op has done its part for all its peers but one.
    pub part_way: bool,
}

/// Whether two calls that meet can work together.
pub fn agree(one: &Call, other: &Call) -> bool {
    let same_op = one.kind == other.kind || one.kind.is_p2p();
    let sizes = match one.kind {
        OpKind::Barrier => true,
        OpKind::AllToAllV => true,
        _ => one.count == other.count && one.dtype == other.dtype,
    };
    same_op && sizes
}

pub fn batch(steps: &[Step], at: usize) -> Range<usize> {
    let together = |step: &&Step| step.batch != 0 && step.batch == steps[at].batch;
    at..at + 1 + steps[at + 1..].iter().take_while(together).count()
}

impl Run {
    pub fn new(program: &Program, conditions: &Conditions, rng: &mut StdRng) -> Self {
        let mut run = Self::unstarted(program);
        let mut next = vec![0; program.steps.len()];
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for (rank, steps) in program.steps.iter().enumerate() {
                while next[rank] < steps.len() {
                    let calls = batch(steps, next[rank]);
                    if run.times[rank][calls.start].started.is_none() {
                        run.start(rank, calls.clone(), conditions, rng);
                        moved |= run.times[rank][calls.start].started.is_some();
                    }
                    for at in calls.clone() {
                        run.times[rank][at].ended = run.times[rank][at]
                            .ended
                            .or_else(|| run.end(program, conditions, (rank, at), rng));
                    }
                    if calls.clone().any(|at| run.times[rank][at].ended.is_none()) {
                        break;
                    }
                    (next[rank], moved) = (calls.end, true);
                }
            }
        }
        for (rank, steps) in program.steps.iter().enumerate() {
            run.run_ahead(rank, steps, conditions.depth);
        }
        run
    }

    fn unstarted(program: &Program) -> Self {
        let mut meetings: HashMap<Key, Vec<_>> = HashMap::new();
        let keys = program.steps.iter().enumerate().map(|(rank, steps)| {
            let mut counts = HashMap::new();
            let key = |(at, step): (usize, &Step)| {
                let peer = || program.comms[step.comm][step.call.peer.unwrap() as usize];
                let pair = match step.call.kind {
                    OpKind::Send => Some((rank, peer())),
                    OpKind::Recv => Some((peer(), rank)),
                    _ => None,
                };
                let count = counts.entry((step.comm, pair)).or_insert(0);
                *count += 1;
                let key = (step.comm, pair, *count - 1);
                meetings.entry(key).or_default().push((rank, at));
                key
            };
            steps.iter().enumerate().map(key).collect()
        });
        let keys = keys.collect();
        let times = program.steps.iter().map(|steps| vec![Times::default(); steps.len()]).collect();
        Self { times, keys, meetings, deaths: HashMap::new() }
    }

    fn start(
        &mut self,
        rank: usize,
        calls: Range<usize>,
        conditions: &Conditions,
        rng: &mut StdRng,
    ) {
        if self.deaths.contains_key(&rank) {
            return;
        }
        let times = &mut self.times[rank];
        let free =
            times[..calls.start].iter().rev().take(2).filter_map(|t| t.ended).max().unwrap_or(MS);
        let strikes = conditions.strikes.iter().find(|strike| strike.0 == rank);
        let mut compute = rng.random_range(MS / 2..MS);
        if conditions.noisy && rng.random_bool(0.02) {
            compute += rng.random_range(MS..20 * MS);
        }
        if conditions.fault == Fault::Slow && strikes.is_some() {
            compute += rng.random_range(8 * MS..12 * MS);
        }
        if conditions.fault == Fault::Kill && strikes.is_some_and(|strike| strike.1 == calls.start)
        {
            let inside = rng.random_bool(0.5);
            self.deaths.insert(rank, free + compute + u64::from(inside) * 1000);
            if !inside {
                return;
            }
        }
        let started = free + compute;
        let issued = match calls.start.checked_sub(conditions.depth) {
            _ if conditions.depth == 1 => started,
            Some(earlier) => times[earlier].ended.unwrap(),
            None => 1,
        };
        let issued = issued.max(times[..calls.start].last().and_then(|t| t.issued).unwrap_or(0));
        for at in calls {
            times[at] = Times { issued: Some(issued), started: Some(started), ended: None };
        }
    }

    fn end(
        &self,
        program: &Program,
        conditions: &Conditions,
        (rank, at): (usize, usize),
        rng: &mut StdRng,
    ) -> Option<u64> {
        let (step, key) = (&program.steps[rank][at], self.keys[rank][at]);
        let parts = &self.meetings[&key];
        let struck = |part: &(usize, usize)| conditions.strikes.contains(part);
        match conditions.fault {
            Fault::Stall | Fault::Kill if struck(&(rank, at)) => return None,
            Fault::Kill if conditions.part_way && parts.len() > 2 => {
                let next = parts.iter().zip(parts.iter().cycle().skip(1));
                if next.into_iter().any(|(dead, victim)| struck(dead) && victim.0 == rank) {
                    return None;
                }
            }
            Fault::Network | Fault::Kill if parts.iter().any(struck) => return None,
            _ => {}
        }
        let members = &program.comms[step.comm];
        let needed: Vec<usize> = match (key.1, step.call.kind) {
            (Some((sender, receiver)), _) => vec![sender, receiver],
            // The root of a small broadcast leaves its data in a buffer and goes on.
            (None, OpKind::Broadcast) => vec![members[0], rank],
            _ => members.clone(),
        };
        // Types of one width go unnoticed.
        let clashes = |&(peer, theirs): &(usize, usize)| {
            !agree(
                &step.call,
                &Call { dtype: step.call.dtype, ..program.steps[peer][theirs].call.clone() },
            )
        };
        if parts.iter().any(clashes) {
            return None;
        }
        let mut last = 0;
        for peer in needed {
            let &(_, theirs) = parts.iter().find(|part| part.0 == peer)?;
            last = last.max(self.times[peer][theirs].started?);
        }
        Some(last + MS / 4 + rng.random_range(0..MS / 50))
    }

    /// Issues the calls that a host gets to while its device is stuck.
    fn run_ahead(&mut self, rank: usize, steps: &[Step], depth: usize) {
        let death = self.deaths.get(&rank).copied().unwrap_or(u64::MAX);
        let times = &mut self.times[rank];
        let mut at = times.iter().take_while(|t| t.issued.is_some()).count();
        while at < steps.len() && depth > 1 {
            let room = at.checked_sub(depth).map_or(Some(1), |earlier| times[earlier].ended);
            let before = times[..at].last().and_then(|t| t.issued);
            let Some(issued) =
                room.map(|room| room.max(before.unwrap_or(0))).filter(|&t| t < death)
            else {
                break;
            };
            let calls = batch(steps, at);
            at = calls.end;
            calls.for_each(|at| times[at].issued = Some(issued));
        }
    }

    /// When the last thing happened.
    pub fn last_event(&self) -> u64 {
        let times = self.times.iter().flatten().filter_map(|t| t.ended.or(t.started));
        times.chain(self.deaths.values().copied()).max().unwrap_or(0)
    }

    /// The calls that a rank has entered and will never leave.
    pub fn stuck_in(&self, rank: usize) -> impl Iterator<Item = usize> {
        let times = self.times[rank].iter().enumerate();
        times.filter(|(_, t)| t.started.is_some() && t.ended.is_none()).map(|(at, _)| at)
    }
}
