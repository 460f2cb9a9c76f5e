//! Made-up jobs of any size, with everything that our own records hold.

use std::sync::Arc;

use collscope_analysis::stats;
use collscope_model::job::{
    Call, Frame, History, JobBuilder, Latency, Liveness, Member, OpRecord, OpState, Progress, Rank,
    Row, Source, Time,
};
use collscope_model::{DType, Job, OpKind, SizeClass, WorkResult};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const EPOCH_NS: u64 = 1_750_000_000_000_000_000;
const RANKS_PER_HOST: u32 = 8;
/// A step: (on the host's own communicator, kind, algorithm, elements).
const STEP: [(bool, OpKind, &str, u64); 6] = [
    (true, OpKind::AllGather, "recursive_doubling", 1 << 8),
    (true, OpKind::AllReduce, "direct", 1 << 14),
    (true, OpKind::AllGather, "ring", 1 << 17),
    (false, OpKind::ReduceScatter, "ring", 1 << 10),
    (false, OpKind::AllReduce, "ring", 1 << 22),
    (false, OpKind::AllReduce, "direct", 2),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    None,
    /// This rank is late to every op.
    Slow(u32),
    /// This rank never issues the last op.
    Skip(u32),
}

/// Hosts of eight ranks, with a communicator for each host and one for all.
#[derive(Clone)]
pub struct Scenario {
    pub ranks: u32,
    pub steps: usize,
    pub fault: Fault,
    /// How far each host's clock is ahead of the one before.
    pub skew_ns: u64,
    /// With a weight above 1, only a step's first op is ever sampled.
    pub weight: u64,
    pub stratified: bool,
    /// What every name from the job ends with.
    pub suffix: &'static str,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            ranks: 4,
            steps: 8,
            fault: Fault::None,
            skew_ns: 0,
            weight: 1,
            stratified: false,
            suffix: "",
        }
    }
}

impl Scenario {
    fn name(&self, stem: &str) -> Arc<str> {
        format!("{stem}{}", self.suffix).into()
    }

    pub fn job(&self) -> Job {
        let mut job = JobBuilder::default();
        job.set_world_size(self.ranks);
        job.set_run_id(&self.name("run"));
        let mut ranks: Vec<Rank> = (0..self.ranks).map(|rank| self.rank(&mut job, rank)).collect();
        let calls = STEP.map(|(_, kind, algo, count)| {
            let frame = Frame { function: None, file: self.name("src/train.rs"), line: 88 };
            let (algo, stack) = (Some(self.name(algo)), Some([frame].into()));
            Arc::new(Call {
                count: Some(count),
                dtype: Some(DType::F32),
                algo,
                stack,
                ..Call::new(kind)
            })
        });

        let mut random = StdRng::seed_from_u64(8);
        let mut clocks = vec![0; ranks.len()];
        let total = self.steps * STEP.len();
        for at in 0..total {
            let ((local, .., count), call) = (STEP[at % STEP.len()], &calls[at % STEP.len()]);
            let size = if local { RANKS_PER_HOST as usize } else { ranks.len() };
            for (ranks, clocks) in ranks.chunks_mut(size).zip(clocks.chunks_mut(size)) {
                for (rank, clock) in ranks.iter().zip(clocks.iter_mut()) {
                    let slow = self.fault == Fault::Slow(rank.rank);
                    *clock +=
                        random.random_range(20_000..24_000) + if slow { 3_000_000 } else { 0 };
                }
                let end = clocks.iter().max().unwrap() + 30_000 + count / 8;
                for (rank, clock) in ranks.iter_mut().zip(clocks) {
                    let begin = std::mem::replace(clock, end + random.random_range(0..500));
                    match self.fault {
                        Fault::Skip(absent) if at + 1 == total && absent == rank.rank => {}
                        Fault::Skip(absent) if at + 1 == total => {
                            self.issue(rank, local, call, begin, None).waiting_on = Some(absent);
                        }
                        _ => _ = self.issue(rank, local, call, begin, Some(*clock)),
                    }
                }
            }
        }
        for (mut rank, clock) in ranks.into_iter().zip(clocks) {
            rank.as_of = self.time(&rank, clock + 600_000_000_000 * u64::from(self.is_hung()));
            self.count(&mut rank);
            job.add_rank(rank);
        }
        job.finish()
    }

    fn is_hung(&self) -> bool {
        matches!(self.fault, Fault::Skip(_))
    }

    fn time(&self, rank: &Rank, ns: u64) -> Option<Time> {
        Time::from_unix_ns(EPOCH_NS + ns + self.skew_ns * u64::from(rank.rank / RANKS_PER_HOST))
    }

    fn rank(&self, job: &mut JobBuilder, number: u32) -> Rank {
        let host = number / RANKS_PER_HOST;
        let mut rank = Rank::new(number, Source::Collscope);
        rank.host = Some(self.name(&format!("node{host}")));
        rank.liveness = if self.is_hung() { Liveness::Alive } else { Liveness::Exited };
        for (id, name, size) in
            [(0, "dp", self.ranks), (host + 1, "tp", self.ranks.min(RANKS_PER_HOST))]
        {
            let comm = job.comm(&self.name("nccl"), &format!("{id:x}"));
            (job.comm_mut(comm).name, job.comm_mut(comm).size) =
                (Some(self.name(name)), Some(size));
            rank.members.push(Member {
                sampling_weight: self.weight,
                stratified: self.stratified,
                progress: Progress { enqueued: Some(0), completed: Some(0) },
                ..Member::new(comm, Some(number % size), History::Whole)
            });
        }
        rank
    }

    fn issue<'a>(
        &self,
        rank: &'a mut Rank,
        local: bool,
        call: &Arc<Call>,
        begin: u64,
        end: Option<u64>,
    ) -> &'a mut OpRecord {
        let progress = &mut rank.members[usize::from(local)].progress;
        let seq = progress.enqueued.unwrap();
        *progress =
            Progress { enqueued: Some(seq + 1), completed: Some(seq + u64::from(end.is_some())) };
        let state = end.map_or(OpState::Started, |_| OpState::Ended(WorkResult::Success));
        rank.ops.push(OpRecord {
            begin: self.time(rank, begin),
            end: end.and_then(|end| self.time(rank, end)),
            ..OpRecord::new(call.clone(), local.into(), seq, state)
        });
        rank.ops.last_mut().unwrap()
    }

    /// Fills in the rank's totals from its ops.
    fn count(&self, rank: &mut Rank) {
        for (place, &(local, kind, algo, count)) in STEP.iter().enumerate() {
            let size = if local { self.ranks.min(RANKS_PER_HOST) } else { self.ranks };
            let bytes = kind.bytes(count, DType::F32, size);
            let ops = rank.ops.iter().skip(place).step_by(STEP.len());
            let mut latency = Latency::default();
            for ns in ops
                .clone()
                .filter(|_| self.weight == 1 || place == 0)
                .filter_map(OpRecord::running_ns)
            {
                let data_ns = 15_000 + count / 8;
                let phase_ns = [Some(900), Some(ns - data_ns - 2_000), Some(data_ns)];
                let buckets = vec![(ns >> (ns.ilog2() - 7) << (ns.ilog2() - 7), 1)];
                let one = Latency {
                    count: 1,
                    bytes,
                    running_ns: ns,
                    queued_ns: 0,
                    min_ns: ns,
                    max_ns: ns,
                    phase_ns,
                    buckets,
                };
                stats::merge(&mut latency, &one);
            }
            let (ops, samples) = (ops.count() as u64, latency.count);
            let (algo, size_class) = (Some(self.name(algo)), SizeClass::of(bytes));
            let row = Row {
                kind,
                algo,
                size_class,
                ops,
                bytes: bytes * ops,
                samples,
                forced: 0,
                dropped: 0,
                latency,
            };
            rank.members[usize::from(local)].rows.push(row);
        }
    }
}
