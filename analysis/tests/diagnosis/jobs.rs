//! Writing small jobs out by hand.

use std::sync::Arc;

use collscope_analysis::diagnosis::{Diagnosis, Verdict, diagnose};
use collscope_model::job::{
    Call, CommId, Frame, History, JobBuilder, Liveness, Member, OpRecord, OpState, Rank, Source,
    Time,
};
use collscope_model::{DType, Job, OpKind, WorkResult};

pub const DONE: OpState = OpState::Ended(WorkResult::Success);
pub const PENDING: OpState = OpState::Pending;
pub const TIMEOUT: OpState = OpState::Ended(WorkResult::Timeout);
pub const ERROR: OpState = OpState::Ended(WorkResult::CommError);
pub const ISSUED: OpState = OpState::Unknown;

pub fn call(kind: OpKind, count: u64) -> Call {
    Call { count: Some(count), dtype: Some(DType::F32), ..Call::new(kind) }
}

pub fn all_reduce() -> Call {
    call(OpKind::AllReduce, 256)
}

pub fn with_peer(call: Call, peer: u32) -> Call {
    Call { peer: Some(peer), ..call }
}

pub fn send(count: u64, to: u32) -> Call {
    with_peer(call(OpKind::Send, count), to)
}

pub fn recv(count: u64, from: u32) -> Call {
    with_peer(call(OpKind::Recv, count), from)
}

pub fn at_line(call: Call, line: u32) -> Call {
    Call { stack: Some([Frame { function: None, file: "train.py".into(), line }].into()), ..call }
}

/// Milliseconds into the job.
pub fn ms(ms: f64) -> Option<Time> {
    Time::from_unix_ns(1_750_000_000_000_000_000 + (ms * 1e6) as u64)
}

/// A job under construction. Its ranks start as dumps without any times.
#[derive(Clone)]
pub struct Script {
    comms: Vec<(String, Vec<u32>)>,
    pub ranks: Vec<Rank>,
}

impl Script {
    /// All ranks share the communicator `WORLD`.
    pub fn new(ranks: u32) -> Self {
        let records = (0..ranks).map(|rank| Rank::new(rank, Source::TorchDump)).collect();
        let mut script = Self { comms: Vec::new(), ranks: records };
        script.comm("world", 0..ranks);
        script
    }

    pub fn comm(&mut self, name: &str, ranks: impl IntoIterator<Item = u32>) -> CommId {
        let (id, ranks) = (CommId(self.comms.len() as u32), Vec::from_iter(ranks));
        for (&rank, place) in ranks.iter().zip(0..) {
            self.ranks[rank as usize].members.push(Member::new(id, Some(place), History::Whole));
        }
        self.comms.push((name.to_owned(), ranks));
        id
    }

    /// Adds an op to a rank's record. A completed one gets an end, as a real source would give it.
    pub fn op(&mut self, rank: u32, comm: CommId, call: Call, state: OpState) -> &mut OpRecord {
        let record = &mut self.ranks[rank as usize];
        let member = record.members.iter().position(|member| member.comm == comm).unwrap() as u32;
        let lane = |call: &Call| call.kind.is_p2p().then_some((call.kind, call.peer));
        let last =
            record.ops.iter().rfind(|op| op.member == member && lane(&op.call) == lane(&call));
        let mut op = OpRecord::new(Arc::new(call), member, last.map_or(0, |op| op.seq + 1), state);
        op.end = ms(0.0).filter(|_| state.is_complete());
        record.ops.push(op);
        record.ops.last_mut().unwrap()
    }

    pub fn each(
        &mut self,
        ranks: impl IntoIterator<Item = u32>,
        comm: CommId,
        call: Call,
        state: OpState,
    ) {
        for rank in ranks {
            self.op(rank, comm, call.clone(), state);
        }
    }

    /// Has all the ranks of a communicator finish some allreduces.
    pub fn warm_up(&mut self, comm: CommId, ops: usize) {
        for _ in 0..ops {
            self.each(self.comms[comm.0 as usize].1.clone(), comm, all_reduce(), DONE);
        }
    }

    /// Adds an allreduce on `WORLD` that began and perhaps ended at these milliseconds.
    pub fn timed(
        &mut self,
        rank: u32,
        state: OpState,
        begin: f64,
        end: Option<f64>,
    ) -> &mut OpRecord {
        let op = self.op(rank, WORLD, Call { timeout_ms: Some(2_000), ..all_reduce() }, state);
        (op.begin, op.end) = (ms(begin), end.and_then(ms));
        op
    }

    /// Makes a rank's record one of collscope's own, on a shared host, last current at `as_of`.
    pub fn fate(&mut self, ranks: impl IntoIterator<Item = u32>, liveness: Liveness, as_of: f64) {
        for rank in ranks {
            let record = &mut self.ranks[rank as usize];
            (record.source, record.liveness, record.as_of) =
                (Source::Collscope, liveness, ms(as_of));
            (record.host, record.pid) = (Some("node1".into()), Some(4100 + rank));
        }
    }

    /// Moves a rank to a host of its own, whose clock is ahead.
    pub fn skew(&mut self, rank: u32, seconds: u64) {
        let record = &mut self.ranks[rank as usize];
        let shift = |time: &mut Option<Time>| {
            *time =
                time.and_then(|time| Time::from_unix_ns(time.unix_ns() + seconds * 1_000_000_000));
        };
        record.host = Some(format!("far{rank}").into());
        shift(&mut record.as_of);
        let (mut from, mut until) = record.frozen.unzip();
        [&mut from, &mut until].into_iter().for_each(shift);
        record.frozen = from.zip(until);
        for op in &mut record.ops {
            [&mut op.begin, &mut op.started, &mut op.end].into_iter().for_each(shift);
        }
    }

    /// Keeps only a rank's latest ops, numbering its transfers from there as a dump must.
    pub fn wrap(&mut self, rank: u32, kept: usize) {
        let record = &mut self.ranks[rank as usize];
        for lost in record.ops.drain(..record.ops.len() - kept) {
            record.members[lost.member as usize].all_unfinished_listed &= lost.state.is_complete();
        }
        for member in &mut record.members {
            (member.history, member.p2p_seq_exact) = (History::Window, false);
        }
        let mut firsts = std::collections::HashMap::new();
        for op in record.ops.iter_mut().filter(|op| op.call.kind.is_p2p()) {
            op.seq -= *firsts.entry((op.member, op.call.kind, op.call.peer)).or_insert(op.seq);
        }
    }

    /// The job, as if the files of some ranks were lost.
    pub fn without(&self, lost: &[u32]) -> Job {
        let mut job = JobBuilder::default();
        for (name, ranks) in &self.comms {
            let id = job.comm("nccl", name);
            job.comm_mut(id).size = Some(ranks.len() as u32);
            job.comm_mut(id).ranks = ranks.iter().copied().map(Some).collect();
        }
        let kept = self.ranks.iter().filter(|rank| !lost.contains(&rank.rank));
        kept.cloned().for_each(|rank| job.add_rank(rank));
        job.finish()
    }

    pub fn job(&self) -> Job {
        self.without(&[])
    }

    /// Diagnoses the job, checks the answer and gives its text.
    #[track_caller]
    pub fn expect(&self, verdict: Verdict, culprits: &[u32], suspects: &[u32]) -> String {
        expect(&diagnose(&self.job()), verdict, culprits, suspects)
    }
}

pub const WORLD: CommId = CommId(0);

#[track_caller]
pub fn expect(
    diagnosis: &Diagnosis,
    verdict: Verdict,
    culprits: &[u32],
    suspects: &[u32],
) -> String {
    let text = diagnosis.to_string();
    let found = (diagnosis.verdict, &diagnosis.culprits[..], &diagnosis.suspects[..]);
    assert_eq!(found, (verdict, culprits, suspects), "{text}");
    assert!(text.starts_with(verdict.name()), "{text}");
    text
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
