//! Runs small programs on made-up ranks, so that what a fix would save is known.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use collscope_analysis::matching::Matching;
use collscope_analysis::slowdown::Timing;
use collscope_model::job::{
    Call, CommId, History, JobBuilder, Mark, Member, OpRecord, OpState, Rank, Source, Time,
};
use collscope_model::{DType, Job, OpKind, WorkResult};

const EPOCH_NS: f64 = 1e12;
pub const WORLD: usize = 0;

/// Times are milliseconds.
#[derive(Clone)]
pub enum Action {
    Work(f64),
    /// On a communicator, of so many elements, with this transfer time.
    Collective(usize, OpKind, u64, f64),
    /// Sends to these ranks and receives from those, all at once.
    Exchange(Vec<usize>, Vec<usize>),
}

pub fn allreduce(comm: usize, count: u64) -> Action {
    Action::Collective(comm, OpKind::AllReduce, count, 1.0)
}

pub struct Program {
    /// The ranks of each communicator. The first has them all, and carries the messages.
    pub comms: Vec<Vec<usize>>,
    /// By rank: each action with its step.
    pub actions: Vec<VecDeque<(u32, Action)>>,
    /// A send returns without waiting for its receive.
    pub eager: bool,
    pub gives_steps: bool,
}

/// A collective by communicator and number, or a message by sender, receiver and number.
type Meeting = (usize, Option<usize>, u64);

impl Program {
    pub fn new(ranks: usize, steps: u32, mut step: impl FnMut(usize, u32) -> Vec<Action>) -> Self {
        let mut actions = vec![VecDeque::new(); ranks];
        for (number, rank) in (0..steps).flat_map(|n| (0..ranks).map(move |rank| (n, rank))) {
            actions[rank].extend(step(rank, number).into_iter().map(|action| (number, action)));
        }
        Self { comms: vec![(0..ranks).collect()], actions, eager: false, gives_steps: true }
    }

    /// Each rank works for 10 ms plus `delay(rank, step)`, and then all reduce for 1 ms.
    pub fn data_parallel(
        ranks: usize,
        steps: u32,
        mut delay: impl FnMut(usize, u32) -> f64,
    ) -> Self {
        Self::new(ranks, steps, |rank, step| {
            vec![Action::Work(10.0 + delay(rank, step)), allreduce(WORLD, 256)]
        })
    }

    /// Megatron's one-forward-one-backward schedule. `forward(rank, step)` is drawn for each
    /// micro-batch, and its backward pass takes twice as long.
    pub fn pipeline(
        [stages, replicas, batches]: [usize; 3],
        steps: u32,
        mut forward: impl FnMut(usize, u32) -> f64,
    ) -> Self {
        let mut program = Self::new(stages * replicas, steps, |rank, step| {
            let stage = rank / replicas;
            let before = Vec::from_iter(rank.checked_sub(replicas));
            let after = Vec::from_iter((stage + 1 < stages).then_some(rank + replicas));
            let times: Vec<f64> = (0..batches).map(|_| forward(rank, step)).collect();
            let exchange = |to: &[usize], from: &[usize]| Action::Exchange(to.into(), from.into());
            let warm_up = (stages - stage - 1).min(batches);
            let mut actions = Vec::new();
            for &time in &times[..warm_up] {
                actions.extend([exchange(&[], &before), Action::Work(time), exchange(&after, &[])]);
            }
            actions.extend((warm_up < batches).then(|| exchange(&[], &before)));
            for batch in warm_up..batches {
                let next = if batch + 1 < batches { &before[..] } else { &[] };
                actions.extend([Action::Work(times[batch]), exchange(&after, &after)]);
                actions
                    .extend([Action::Work(2.0 * times[batch - warm_up]), exchange(&before, next)]);
            }
            for &time in &times[batches - warm_up..] {
                actions.extend([
                    exchange(&[], &after),
                    Action::Work(2.0 * time),
                    exchange(&before, &[]),
                ]);
            }
            actions.extend([allreduce(1 + stage, 4096), allreduce(WORLD, 1), Action::Work(2.0)]);
            actions
        });
        program
            .comms
            .extend((0..stages).map(|stage| (stage * replicas..(stage + 1) * replicas).collect()));
        program
    }

    pub fn run(mut self) -> Run {
        let mut ranks: Vec<Rank> = (0..self.actions.len()).map(|rank| self.record(rank)).collect();
        let mut now = vec![0.0; ranks.len()];
        let mut entered: HashMap<Meeting, Vec<(usize, f64)>> = HashMap::new();
        let mut done = HashMap::<_, u64>::new();
        while self.actions.iter().any(|actions| !actions.is_empty()) {
            for (rank, record) in ranks.iter_mut().enumerate() {
                while let Some((step, action)) = self.actions[rank].front() {
                    let ops = match action {
                        Action::Work(ms) => {
                            now[rank] += ms;
                            Vec::new()
                        }
                        &Action::Collective(comm, kind, count, ms) => {
                            vec![(comm, kind, count, ms, None)]
                        }
                        Action::Exchange(to, from) => {
                            let sends = to.iter().map(|&peer| (OpKind::Send, peer));
                            let all = sends.chain(from.iter().map(|&peer| (OpKind::Recv, peer)));
                            all.map(|(kind, peer)| (WORLD, kind, 64, 0.1, Some(peer))).collect()
                        }
                    };
                    let key = |comm, kind: OpKind, peer: Option<usize>| {
                        (rank, comm, peer.zip(Some(kind)))
                    };
                    let mut end = Some(now[rank]);
                    for &(comm, kind, _, ms, peer) in &ops {
                        let seq = *done.entry(key(comm, kind, peer)).or_default();
                        let (meeting, needed) = match peer {
                            Some(to) if kind == OpKind::Send => ((rank, Some(to), seq), 2),
                            Some(from) => ((from, Some(rank), seq), 2),
                            None => ((comm, None, seq), self.comms[comm].len()),
                        };
                        let present = entered.entry(meeting).or_default();
                        if present.iter().all(|one| one.0 != rank) {
                            present.push((rank, now[rank]));
                        }
                        let last = present.iter().map(|one| one.1).fold(0.0, f64::max);
                        let ready = match self.eager && kind == OpKind::Send {
                            true => Some(now[rank]),
                            false => (present.len() == needed).then_some(last),
                        };
                        end = end.zip(ready).map(|(end, ready)| end.max(ready + ms));
                    }
                    let Some(end) = end else { break };
                    for (comm, kind, count, _, peer) in ops {
                        let (count, dtype) = (Some(count), Some(DType::F32));
                        let call =
                            Call { count, dtype, peer: peer.map(|p| p as u32), ..Call::new(kind) };
                        let member = record.members.iter().position(|m| m.comm.0 as usize == comm);
                        let seq = done.entry(key(comm, kind, peer)).or_default();
                        let state = OpState::Ended(WorkResult::Success);
                        let op = OpRecord::new(Arc::new(call), member.unwrap() as u32, *seq, state);
                        let step = self.gives_steps.then_some(*step);
                        record.ops.push(OpRecord {
                            begin: time(now[rank]),
                            end: time(end),
                            step,
                            ..op
                        });
                        *seq += 1;
                    }
                    now[rank] = end;
                    self.actions[rank].pop_front();
                }
            }
        }
        Run { comms: self.comms, ranks, ms: now.into_iter().fold(0.0, f64::max) }
    }

    fn record(&self, rank: usize) -> Rank {
        let mut record = Rank::new(rank as u32, Source::Collscope);
        record.host = Some("node0".into());
        for (ranks, comm) in self.comms.iter().zip(0..) {
            let place = ranks.iter().position(|&member| member == rank);
            let member = |place| Member::new(CommId(comm), Some(place as u32), History::Whole);
            record.members.extend(place.map(member));
        }
        record
    }
}

fn time(ms: f64) -> Option<Time> {
    Time::from_unix_ns((EPOCH_NS + ms * 1e6) as u64)
}

pub struct Run {
    comms: Vec<Vec<usize>>,
    pub ranks: Vec<Rank>,
    /// How long it took.
    pub ms: f64,
}

impl Run {
    /// Spreads the ranks over hosts, whose clocks are seconds apart and drift by 100 ppm each.
    pub fn on_hosts_of(mut self, ranks: u32) -> Self {
        for rank in &mut self.ranks {
            let host = rank.rank / ranks;
            let error = f64::from(host % 5) - 2.0;
            rank.host = Some(format!("node{host}").into());
            for moment in rank.ops.iter_mut().flat_map(|op| [&mut op.begin, &mut op.end]) {
                let ms = (moment.unwrap().unix_ns() as f64 - EPOCH_NS) / 1e6;
                *moment = time(ms * (1.0 + error * 1e-4) + error * 3e3);
            }
        }
        self
    }

    /// Keeps each rank's last ops, and a history with a mark at every `stride`-th step or op.
    pub fn wrapped(mut self, kept: usize, stride: usize) -> Self {
        for rank in &mut self.ranks {
            let (time, step) = (rank.ops[0].begin.unwrap(), rank.ops[0].step.map(u64::from));
            let mut mark = Mark { time, step, ops: 0, in_ops_ns: 0, estimated: false };
            rank.history.push(mark);
            for (at, op) in rank.ops.iter().enumerate() {
                let (end, next) = (op.end.unwrap(), rank.ops.get(at + 1));
                mark.in_ops_ns += end.since(op.begin.unwrap().max(mark.time));
                (mark.time, mark.ops) = (end, mark.ops + 1);
                mark.step =
                    next.and_then(|next| next.step).filter(|&s| Some(s) != op.step).map(u64::from);
                let counted = if op.step.is_some() { mark.step } else { Some(mark.ops) };
                let is_due = counted.is_some_and(|count| count.is_multiple_of(stride as u64));
                rank.history.extend((is_due || next.is_none()).then_some(mark));
            }
            rank.ops.drain(..rank.ops.len() - kept);
            rank.members.iter_mut().for_each(|member| member.history = History::Window);
        }
        self
    }

    pub fn job(&self) -> Job {
        let mut job = JobBuilder::default();
        for (nth, ranks) in self.comms.iter().enumerate() {
            let id = job.comm("nccl", &nth.to_string());
            job.comm_mut(id).size = Some(ranks.len() as u32);
        }
        self.ranks.iter().cloned().for_each(|rank| job.add_rank(rank));
        job.finish()
    }

    pub fn timing(&self) -> Timing {
        Timing::of(&Matching::new(&self.job()))
    }

    /// The ranks that are named.
    pub fn culprits(&self) -> Vec<usize> {
        self.timing().culprits.into_iter().flat_map(|culprit| culprit.ranks).collect()
    }

    /// What `analyze` prints.
    pub fn text(&self) -> String {
        collscope_analysis::diagnosis::diagnose(&self.job()).to_string()
    }
}
