//! Records that no job could have left, as damaged files may give: there must still be an answer.

use std::sync::Arc;

use collscope_analysis::diagnosis::{check_calls, diagnose};
use collscope_analysis::matching::Matching;
use collscope_analysis::slowdown::Timing;
use collscope_model::job::{
    Call, CommId, History, JobBuilder, Liveness, Member, OpRecord, OpState, PeerCounts, Progress,
    Rank, Source, Time,
};
use collscope_model::{DType, Job, OpKind, WorkResult};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

struct Dice {
    rng: StdRng,
    /// How often a value is out of the ordinary.
    wild: f64,
}

impl Dice {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.random_range(0..choices.len())]
    }

    /// The first choice, unless this is a wild value.
    fn mostly<T: Copy>(&mut self, choices: &[T]) -> T {
        if self.rng.random_bool(self.wild) { self.pick(choices) } else { choices[0] }
    }

    fn number(&mut self, usual: u64) -> u64 {
        self.mostly(&[usual, 0, 1, usual + 1, u64::MAX, u64::MAX - 1, 1 << 63])
    }

    fn maybe(&mut self, usual: u64) -> Option<u64> {
        let number = Some(self.number(usual));
        self.mostly(&[number, None])
    }

    fn time(&mut self, seconds: u64) -> Option<Time> {
        Time::from_unix_ns(self.number((1_750_000_000 + seconds) * 1_000_000_000))
    }

    fn place(&mut self, size: u32) -> Option<u32> {
        let place = self.rng.random_range(0..size);
        self.maybe(place.into()).map(|place| place as u32)
    }

    fn call(&mut self, size: u32) -> Call {
        let any = self.pick(OpKind::ALL);
        let kind =
            self.mostly(&[OpKind::AllReduce, OpKind::Send, OpKind::Recv, OpKind::AllToAllV, any]);
        let counts =
            PeerCounts { send: vec![self.number(1); size as usize], recv: vec![self.number(1)] };
        Call {
            count: self.maybe(8),
            recv_count: self.maybe(8),
            peer_counts: self.pick(&[true, false]).then(|| Box::new(counts)),
            dtype: self.mostly(&[Some(DType::F32), Some(DType::I8), None]),
            peer: self.place(size),
            timeout_ms: self.maybe(1000),
            ..Call::new(kind)
        }
    }

    fn rank(&mut self, rank: u32, size: u32, comms: u32) -> Rank {
        use History::{Mentioned, Unfinished, Whole, Window};
        let mut record = Rank::new(
            self.mostly(&[rank, 0, 700]),
            self.pick(&[Source::Collscope, Source::NcclLog]),
        );
        record.liveness =
            self.pick(&[Liveness::Unknown, Liveness::Alive, Liveness::Exited, Liveness::Silent]);
        (record.as_of, record.may_be_stale) = (self.time(20), self.mostly(&[false, true]));
        record.identified = self.mostly(&[true, true, true, false]);
        record.host = self.pick(&[Some("a"), Some("b"), None]).map(Arc::from);
        for comm in 0..comms {
            let (id, other) = (CommId(self.mostly(&[comm, 0])), self.place(size));
            let place = self.mostly(&[Some(rank), other]);
            let mut member =
                Member::new(id, place, self.mostly(&[Whole, Window, Unfinished, Mentioned]));
            let counts = Progress { enqueued: self.maybe(3), completed: self.maybe(2) };
            member.progress = self.mostly(&[Progress::default(), counts]);
            member.closed = self.mostly(&[false, true]);
            member.p2p_enqueued =
                self.mostly(&[false, true]).then(|| vec![(0, self.number(2), self.number(2))]);
            record.members.push(member);
        }
        let (ops, mut next) = (self.rng.random_range(0..12), std::collections::HashMap::new());
        for at in 0..ops {
            let (member, call) = (self.rng.random_range(0..comms), self.call(size));
            let seq = next
                .entry((member, call.kind.is_p2p().then_some((call.kind, call.peer))))
                .or_insert(0);
            *seq += 1;
            let ended = OpState::Ended(self.pick(WorkResult::ALL));
            let any = self.pick(&[
                OpState::Pending,
                OpState::Started,
                OpState::Unknown,
                OpState::Late,
                ended,
            ]);
            let state = if at + 3 > ops {
                any
            } else {
                self.mostly(&[OpState::Ended(WorkResult::Success), any])
            };
            let mut op = OpRecord::new(Arc::new(call), member, self.number(*seq - 1), state);
            (op.begin, op.started, op.end) = (self.time(at), self.time(at), self.time(at + 1));
            (op.group, op.waiting_on) = (self.mostly(&[0, 1, 2]), self.place(size));
            record.ops.push(op);
        }
        record
    }
}

fn job(seed: u64) -> Job {
    let mut dice =
        Dice { rng: StdRng::seed_from_u64(seed), wild: [0.02, 0.1, 0.5][seed as usize % 3] };
    let (size, comms) = (dice.pick(&[1, 2, 3, 5]), dice.pick(&[1, 2, 3]));
    let mut job = JobBuilder::default();
    for comm in 0..comms {
        let id = job.comm("lib", &comm.to_string());
        job.comm_mut(id).size = dice.mostly(&[Some(size), None, Some(0), Some(size + 2)]);
        job.comm_mut(id).unidentified = dice.mostly(&[false, false, true]);
    }
    (0..dice.mostly(&[size, 0, size + 1]))
        .for_each(|rank| job.add_rank(dice.rank(rank, size, comms)));
    job.finish()
}

fn answer_all(jobs: u64) {
    for seed in 0..jobs {
        let job = job(seed);
        for diagnosis in [diagnose(&job), check_calls(&job)] {
            let text = diagnosis.to_string();
            assert!(text.starts_with(diagnosis.verdict.name()), "seed {seed}: {text}");
            assert!(
                diagnosis.verdict.is_fault() || diagnosis.culprits.is_empty(),
                "seed {seed}: {text}"
            );
            assert!(diagnosis.suspects.iter().all(|rank| !diagnosis.culprits.contains(rank)));
            assert!(diagnosis.stuck.iter().all(|at| at.op < job.rank(at.rank).unwrap().ops.len()));
        }
        let Timing { split, slowdown, .. } = Timing::of(&Matching::new(&job));
        let mut shares = [split.communication_share, split.wait_share].into_iter().flatten();
        assert!(shares.all(|share| (0.0..=1.0).contains(&share)), "seed {seed}");
        assert!(slowdown.is_none_or(|slowdown| slowdown >= 1.0), "seed {seed}");
    }
}

#[test]
fn any_job_gets_a_consistent_answer() {
    answer_all(3_000);
}

#[test]
#[ignore = "takes long"]
fn very_many_jobs_get_one() {
    answer_all(200_000);
}
