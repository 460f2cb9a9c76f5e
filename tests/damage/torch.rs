//! A job as PyTorch's Flight Recorder dumps and its watchdog's lines.

use collscope_model::OpKind;
use serde_json::{Value, json};

use crate::job::Job;

/// The backends, which number their statuses differently.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Nccl,
    Nccl2,
}

pub fn dump(job: &Job, rank: usize, backend: Backend, ring: usize, only_unfinished: bool) -> Value {
    let desc = |comm| if comm == 0 { "default_pg" } else { "undefined" };
    let library = if backend == Backend::Nccl { "nccl" } else { "nccl2" };
    let (mut entries, mut config, mut statuses) = (Vec::new(), json!({}), json!({}));
    for (comm, _) in job.memberships(rank) {
        let ranks = format!("{:?}", job.comms[comm]);
        config[comm.to_string()] =
            json!({"name": comm.to_string(), "desc": desc(comm), "ranks": ranks});
    }
    let calls = &job.calls[rank];
    for (at, call) in calls.iter().enumerate() {
        let id = job.memberships(rank).position(|(comm, _)| comm == call.comm).unwrap();
        let ((collective, p2p), done) = (job.numbers(rank, at), at < job.finished[rank]);
        let op_id = collective + p2p - u64::from(backend == Backend::Nccl2);
        let number = match (backend, call.peer) {
            (Backend::Nccl2, _) => op_id,
            (Backend::Nccl, None) => collective,
            (Backend::Nccl, Some(_)) => p2p,
        };
        let status = &mut statuses[id.to_string()];
        status["last_enqueued_collective"] = number.into();
        if done || status["last_completed_collective"].is_null() {
            status["last_completed_collective"] = if done { number.into() } else { (-1).into() };
        }
        if at + ring < calls.len() || done && only_unfinished {
            continue;
        }
        let (place, size) = (job.place(rank, call.comm), job.comms[call.comm].len() as u64);
        let (name, output) = match (call.kind, call.peer) {
            (OpKind::Send, Some(peer)) => (format!("send {place}->{peer}"), call.count),
            (OpKind::Recv, Some(peer)) => (format!("recv {place}<-{peer}"), call.count),
            (OpKind::AllGather, _) => ("_all_gather_base".into(), call.count * size),
            _ => ("all_reduce".into(), call.count),
        };
        let time = job.start * 1_000_000_000 + at as u64 * 1000;
        entries.push(json!({
            "record_id": at, "pg_id": id, "process_group": [call.comm.to_string(), desc(call.comm)],
            "collective_seq_id": collective, "p2p_seq_id": p2p, "op_id": op_id,
            "profiling_name": format!("{library}:{name}"), "time_created_ns": time,
            "input_sizes": [[call.count]], "output_sizes": [[output]],
            "input_dtypes": ["Float"], "output_dtypes": ["Float"],
            "state": if done { "completed" } else { "scheduled" }, "retired": done,
            "time_discovered_completed_ns": if done { time + 500 } else { 0 },
        }));
    }
    json!({"version": "2.10", "pg_config": config, "pg_status": statuses, "entries": entries})
}

/// A value in protocol 2, with the opcodes that PyTorch writes.
pub fn pickle(value: &Value) -> Vec<u8> {
    fn write(value: &Value, out: &mut Vec<u8>) {
        match value {
            Value::Null => out.push(b'N'),
            Value::Bool(flag) => out.push(if *flag { 0x88 } else { 0x89 }),
            Value::Number(number) => match number.as_i64().unwrap() {
                small @ 0..256 => out.extend([b'K', small as u8]),
                large => out.extend([0x8a, 8].into_iter().chain(large.to_le_bytes())),
            },
            Value::String(text) => {
                out.extend([b'X'].into_iter().chain((text.len() as u32).to_le_bytes()));
                out.extend(text.bytes());
            }
            Value::Array(items) => {
                out.extend(b"](");
                items.iter().for_each(|item| write(item, out));
                out.push(b'e');
            }
            Value::Object(pairs) => {
                out.extend(b"}(");
                // PyTorch writes the entries last.
                for (key, value) in pairs.iter().rev() {
                    write(&key.as_str().into(), out);
                    write(value, out);
                }
                out.push(b'u');
            }
        }
    }
    let mut out = vec![0x80, 2];
    write(value, &mut out);
    out.push(b'.');
    out
}

/// What a rank prints when the op that it waits in times out.
pub fn timeout_lines(job: &Job, rank: usize, backend: Backend) -> Vec<String> {
    let at = job.finished[rank];
    let Some(call) = job.calls[rank].get(at) else { return Vec::new() };
    let (comm, place, day) = (call.comm, job.place(rank, call.comm), 10 + job.start / 86_400 % 7);
    let header = |file| format!("[rank{rank}]:[E12{day} 18:44:12.1{rank} {file}.cpp:632]");
    if backend == Backend::Nccl2 {
        let tag = format!("[TC][rank={place}][name={comm}]");
        return vec![
            format!("{} {tag} Operation timed out after 60001{rank} ms", header("WorkNCCL")),
            format!(
                "{} {tag} Aborting process on rank {place} due to timeout",
                header("ProcessGroupNCCL")
            ),
        ];
    }
    let number = |at: usize| {
        let (collective, p2p) = job.numbers(rank, at);
        (if job.calls[rank][at].peer.is_some() { p2p } else { collective }) as i64
    };
    let last = |before: usize| {
        (0..before).rfind(|&at| job.calls[rank][at].comm == comm).map_or(-1, number)
    };
    let (name, output) = match call.kind {
        OpKind::AllGather => ("_ALLGATHER_BASE".into(), call.count * job.comms[comm].len() as u64),
        kind => (kind.to_string().to_uppercase(), call.count),
    };
    let desc = if comm == 0 { "default_pg" } else { "undefined" };
    let (header, failed, count) = (header("ProcessGroupNCCL"), number(at), call.count);
    vec![
        format!(
            "{header} [Rank {place}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={failed}, \
             OpType={name}, NumelIn={count}, NumelOut={output}, Timeout(ms)=600000) ran for 60001{rank} \
             milliseconds before timing out."
        ),
        format!(
            "{header} [PG ID {comm} PG GUID {comm}({desc}) Rank {place}]  failure detected by watchdog at \
             work sequence id: {failed} PG status: last enqueued work: {}, last completed work: {}",
            last(job.calls[rank].len()),
            last(at)
        ),
    ]
}
