//! Times `diagnose` alone on jobs of several shapes, each at two sizes.
//!
//!     cargo run --release -p collscope-analysis --example diagnosis_cost

use std::sync::Arc;
use std::time::Instant;

use collscope_analysis::diagnosis::diagnose;
use collscope_model::job::{
    Call, History, JobBuilder, Member, OpRecord, OpState, Rank, Source, Time,
};
use collscope_model::{DType, Job, OpKind, WorkResult};

/// The sizes of the seven groups that each rank has beside the world.
const GROUPS: [u32; 7] = [2, 4, 8, 16, 32, 64, 128];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    Healthy,
    Missing,
    Mismatch,
    /// No completions, as in a log.
    Unreported,
}

/// Each rank repeats an allreduce in each of its groups, a batched ring exchange and a global
/// allreduce. The last op of one rank is at fault.
fn job(ranks: u32, ops: u64, shape: Shape) -> Job {
    let mut job = JobBuilder::default();
    for rank in 0..ranks {
        let mut record = Rank::new(rank, Source::TorchDump);
        for size in [ranks].into_iter().chain(GROUPS) {
            let comm = job.comm("nccl", &format!("{size}/{}", rank / size));
            job.comm_mut(comm).size = Some(size);
            record.members.push(Member::new(comm, Some(rank % size), History::Whole));
        }
        let call = |kind, count, peer| {
            Arc::new(Call { count: Some(count), dtype: Some(DType::BF16), peer, ..Call::new(kind) })
        };
        let mut step =
            Vec::from_iter((1..=7).map(|group| (group, call(OpKind::AllReduce, 4096, None))));
        step.extend([
            (0, call(OpKind::Send, 512, Some((rank + 1) % ranks))),
            (0, call(OpKind::Recv, 512, Some((rank + ranks - 1) % ranks))),
            (0, call(OpKind::AllReduce, 8192, None)),
        ]);
        record.ops.reserve_exact(ops as usize);
        for (at, (member, call)) in (0..ops).zip(step.iter().cycle()) {
            let state = match shape {
                Shape::Unreported => OpState::Unknown,
                Shape::Missing | Shape::Mismatch if at + 1 == ops => OpState::Pending,
                _ => OpState::Ended(WorkResult::Success),
            };
            let mut op = OpRecord::new(call.clone(), *member, at / 10, state);
            let begin =
                (1 << 60) + at * 2_000_000 + (u64::from(rank) * 7919 + at * 104_729) % 50_000;
            op.begin = Time::from_unix_ns(begin);
            op.end = Time::from_unix_ns((1 << 60) + at * 2_000_000 + 900_000)
                .filter(|_| state.is_complete());
            op.group = if call.kind.is_p2p() { 1 + at as u32 / 10 } else { 0 };
            record.ops.push(op);
        }
        match (shape, record.ops.last_mut().filter(|_| rank == ranks / 3)) {
            (Shape::Missing | Shape::Unreported, Some(_)) => drop(record.ops.pop()),
            (Shape::Mismatch, Some(last)) => last.call = call(OpKind::AllReduce, 1, None),
            _ => {}
        }
        job.add_rank(record);
    }
    job.finish()
}

fn main() {
    println!("each rank has 8 communicators; the best of three runs");
    for (sizes, ops) in [([256, 2560], 2000), ([2048, 16_384], 200)] {
        for shape in [Shape::Healthy, Shape::Missing, Shape::Mismatch, Shape::Unreported] {
            let [(small, verdict), (large, _)] = sizes.map(|ranks| {
                let job = job(ranks, ops, shape);
                let run = |_| {
                    let start = Instant::now();
                    let verdict = diagnose(&job).verdict;
                    (start.elapsed(), verdict)
                };
                (0..3).map(run).min_by_key(|run| run.0).expect("there are three runs")
            });
            let (shape, ratio) = (format!("{shape:?}"), large.as_secs_f64() / small.as_secs_f64());
            let [few, many] = sizes;
            println!(
                "{shape:<11}{verdict:<13}{ops:>5} ops, {few:>4} ranks: {small:>7.1?}, {many:>5} ranks: {large:>7.1?}, {ratio:.1}x"
            );
        }
    }
}
