//! Traces of PyTorch's profiler. gloo's are real; NCCL's are written from Kineto's source.

use collscope_analysis::matching::Matching;
use collscope_analysis::slowdown::Timing;
use collscope_model::job::Damage;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn real_gloo_traces_give_the_steps_and_the_slow_rank() {
    let job = load(&data("kineto/slow_rank/traces"));
    assert_eq!((job.warnings(), job.records()), (&[][..], 4 * 48));
    let timing = Timing::of(&Matching::new(&job));
    assert_eq!((timing.steps.unwrap().count, &timing.culprits[0].ranks[..]), (24, &[2][..]));
}

fn event(category: &str, name: &str, start: u64, duration: u64, args: Value) -> Value {
    json!({"ph": "X", "cat": category, "name": name, "ts": start, "dur": duration, "args": args})
}

/// Rank 3 of 4 reduces in step 7, and then exchanges with rank 1 in one kernel.
fn nccl_trace() -> String {
    let transfer = |name: &str, end: &str| {
        json!({"Collective name": name, end: 1, "In msg nelems": 8, "Out msg nelems": 8,
               "dtype": "Half", "Process Group Name": "2"})
    };
    let reduce = json!({"correlation": 1, "Collective name": "_reduce_scatter_base", "dtype": "Float",
                        "In msg nelems": 64, "Out msg nelems": 16, "Process Group Name": "0"});
    let groups =
        json!([{"pg_name": "0", "ranks": []}, {"pg_name": "2", "pg_desc": "pp", "ranks": [1, 3]}]);
    let events = [
        event("user_annotation", "ProfilerStep#7", 100, 100, json!({})),
        event("user_annotation", "ProfilerStep#8", 200, 100, json!({})),
        event("gpu_user_annotation", "nccl:reduce_scatter", 210, 30, json!({})),
        event("cuda_runtime", "cudaLaunchKernelExC", 150, 1, json!({"correlation": 1})),
        event("kernel", "ncclDevKernel_ReduceScatter_Sum_f32_RING_LL(x)", 210, 30, reduce),
        event("kernel", "ampere_sgemm", 240, 5, json!({})),
        event("cpu_op", "record_param_comms", 201, 1, transfer("send", "Dst Rank")),
        event("cpu_op", "record_param_comms", 203, 1, transfer("recv", "Src Rank")),
        event("cuda_driver", "cuLaunchKernelEx", 205, 1, json!({"correlation": 2})),
        event("kernel", "ncclDevKernel_SendRecv(x)", 250, 9, json!({"correlation": 2})),
    ];
    let distributed = json!({"rank": 3, "world_size": 4, "pg_config": groups});
    json!({"schemaVersion": 1, "distributedInfo": distributed, "traceEvents": events}).to_string()
}

#[test]
fn an_nccl_kernel_gives_the_time_and_its_launch_the_step() {
    let job = load_one(nccl_trace());
    let rank = job.rank(3).unwrap();
    let ops = rank.ops.iter().map(|op| {
        let (comm, call) = (job.comm(rank.member_of(op).comm).label(), &op.call);
        (comm, call.kind.name(), call.count, call.peer, op.step, op.running_ns())
    });
    let expected = [
        ("0", "reduce_scatter", Some(16), None, Some(7), Some(30_000)),
        ("pp", "send", Some(8), Some(0), Some(8), Some(9_000)),
        ("pp", "recv", Some(8), Some(0), Some(8), Some(9_000)),
    ];
    assert_eq!(Vec::from_iter(ops), expected);
}

#[test]
fn a_trace_that_is_cut_or_names_no_rank_says_so() {
    let trace = nccl_trace();
    let job = load_one(&trace[..trace.len() - 40]);
    assert_warns(&job, &["the trace is cut short"]);
    assert_eq!(job.rank(3).unwrap().damage, Some(Damage::Unreadable));
    let alone = Folder::new();
    alone.file("a.json", &trace).file("b.json", r#"{"schemaVersion": 1, "traceEvents": []}"#);
    assert_warns(&alone.load(), &["names no rank"]);
}
