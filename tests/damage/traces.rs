//! A job as JSON Lines and as traces of PyTorch's profiler.

use collscope_model::OpKind;
use serde_json::{Value, json};

use crate::job::{Call, Job};

const MILLISECOND_NS: u64 = 1_000_000;

/// When a call was issued, in milliseconds after the job began. The ranks keep the same pace.
fn issued_ms(job: &Job, rank: usize, at: usize) -> u64 {
    (100_000 * at / job.calls[rank].len()) as u64
}

/// `numbered`: the tool gives each op's `seq`, which otherwise follows from the order.
pub fn json_lines(job: &Job, rank: usize, numbered: bool) -> Vec<String> {
    let calls = &job.calls[rank];
    let line = |(at, call): (usize, &Call)| {
        let begin = (1000 * job.start + issued_ms(job, rank, at)) * MILLISECOND_NS;
        let is_finished = at < job.finished[rank];
        let earlier = calls[..at].iter().filter(|other| {
            (other.comm, other.peer) == (call.comm, call.peer)
                && (call.peer.is_none() || other.kind == call.kind)
        });
        let line = json!({
            "rank": rank,
            "op": call.kind.name(),
            "comm": job.id + call.comm as u64,
            "comm_rank": job.place(rank, call.comm),
            "comm_size": job.comms[call.comm].len(),
            "seq": numbered.then(|| earlier.count()),
            "count": call.count,
            "dtype": "f32",
            "peer": call.peer,
            "state": if is_finished { "success" } else { "pending" },
            "begin_ns": begin,
            "end_ns": is_finished.then_some(begin + MILLISECOND_NS),
        });
        line.to_string()
    };
    calls.iter().enumerate().map(line).collect()
}

/// A trace of a job that ran to its end: the profiler of one that hangs writes none.
pub fn kineto(job: &Job, rank: usize) -> Vec<u8> {
    let group = |(comm, _): (usize, usize)| json!({"pg_name": comm.to_string(), "backend_config": "cuda:nccl", "ranks": job.comms[comm]});
    let kernel = |(at, call): (usize, &Call)| {
        let ranks = &job.comms[call.comm];
        let gathered = if call.kind == OpKind::AllGather { ranks.len() as u64 } else { 1 };
        let side = if call.kind == OpKind::Recv { "Src Rank" } else { "Dst Rank" };
        let args = json!({
            "Collective name": call.kind.name(),
            "In msg nelems": call.count,
            "Out msg nelems": call.count * gathered,
            "dtype": "Float",
            "Process Group Name": call.comm.to_string(),
            side: call.peer.map(|peer| ranks[peer]),
        });
        let micros = 1000 * issued_ms(job, rank, at);
        json!({"cat": "kernel", "name": "ncclDevKernel_Generic", "ts": micros, "dur": 1000, "args": args})
    };
    let groups: Vec<Value> = job.memberships(rank).map(group).collect();
    let about = json!({"rank": rank, "world_size": job.world(), "pg_config": groups});
    let events = Value::from_iter(job.calls[rank].iter().enumerate().map(kernel));
    let base = 1000 * job.start * MILLISECOND_NS;
    format!(
        r#"{{"distributedInfo": {about}, "baseTimeNanoseconds": {base}, "traceEvents": {events}}}"#
    )
    .into_bytes()
}
