use collscope_formats::export::jsonl;
use collscope_model::job::{Event, EventKind};
use serde_json::{Value, json};

use super::*;

fn lines(job: &Job) -> Vec<Value> {
    let text = written(|out| jsonl::write(job, out));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn ops_and_other_calls_come_in_the_order_issued() {
    let event = |ops_before, kind| Event { ops_before, time: None, thread: None, kind };
    let job = job("dp", 2, |rank| {
        rank.ops = vec![op(0, 0, Some(5)), op(1, 9, None)];
        rank.events = vec![
            event(0, EventKind::CommCreate { member: 0 }),
            event(1, EventKind::Register { member: 0, address: u64::MAX, bytes: 8 }),
            event(1, EventKind::GroupStart { group: 1 }),
            event(2, EventKind::GroupEnd { group: 1 }),
        ];
    });
    let lines = lines(&job);
    let calls: Vec<_> = lines.iter().map(|line| line["op"].as_str().unwrap()).collect();
    let one_rank =
        ["comm_create", "allreduce", "register", "group_start", "allreduce", "group_end"];
    assert_eq!(calls, one_rank.repeat(2));
    assert_eq!(lines[2]["address"], "0xffffffffffffffff");
    assert_eq!(lines[1]["duration_ns"], 5);
    let pending = json!({
        "rank": 1, "op": "allreduce", "library": "nccl", "comm": "1f", "comm_name": "dp",
        "comm_rank": 1, "comm_size": 2, "seq": 1, "count": 256, "dtype": "f32", "bytes": 1024,
        "state": "pending", "begin_ns": EPOCH_NS + 9,
    });
    assert_eq!(lines[10], pending);
}

#[test]
fn user_text_comes_back_unchanged_on_one_line() {
    let lines = lines(&job(HOSTILE, 1, |rank| rank.ops.push(op(0, 0, None))));
    assert_eq!((lines.len(), &lines[0]["comm_name"]), (1, &json!(HOSTILE)));
}
