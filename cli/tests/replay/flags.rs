//! Replays of collscope's own records.

use std::thread;
use std::time::Duration;

use collscope_algos::{Algo, Call, DType, OpKind, ReduceOp};
use collscope_profiler::Op;
use serde_json::{Value, json};

use crate::{Folder, assert_has, figures};

fn column(json: &Value, field: &str) -> Value {
    json["rows"].as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

#[test]
fn rows_have_the_recorded_times_and_algorithms_unless_another_is_asked_for() {
    let folder = Folder::new();
    folder.record(2, |comm| {
        for _ in 0..3 {
            comm.all_reduce(&[1f32; 4], &mut [0f32; 4], ReduceOp::Sum).unwrap();
            comm.run(Call::all_gather(&[1u8; 50], &mut [0u8; 100]).algo(Algo::Bruck)).unwrap();
        }
    });
    let json = folder.json("replay job", 0);
    assert_eq!(column(&json, "op"), json!(["allreduce", "allgather"]));
    assert_eq!(column(&json, "algo"), json!(["direct", "bruck"]));
    assert_eq!((column(&json, "bytes"), column(&json, "calls")), (json!([16, 100]), json!([3, 3])));

    let job = folder.load("job");
    let gathers = job
        .ranks()
        .iter()
        .flat_map(|rank| &rank.ops)
        .filter(|op| op.call.kind == OpKind::AllGather);
    let recorded = gathers.map(|op| op.running_ns().unwrap()).sum::<u64>() as f64 / 6e3;
    let figure = |field: &str| json["rows"][1][field].as_f64().unwrap();
    let near = |a: f64, b: f64| (a / b - 1.0).abs() < 1e-6;
    assert!(near(figure("recorded_time_us"), recorded));
    assert!(near(figure("algbw_gbs"), 0.1 / figure("time_us")));
    assert!(near(figure("busbw_gbs"), figure("algbw_gbs") / 2.0));

    let other = folder.json("replay job --algo ring --buffers shared --no-verify", 0);
    assert_eq!(
        (column(&other, "algo"), &other["verified"]),
        (json!(["ring", "ring"]), &json!(false))
    );
    assert_has(folder.run("replay job", 0).0, "recorded");
}

#[test]
fn pace_keeps_the_recorded_gaps() {
    let folder = Folder::new();
    folder.record(2, |comm| {
        for _ in 0..3 {
            comm.barrier().unwrap();
            thread::sleep(Duration::from_millis(150 * u64::from(comm.rank())));
        }
    });
    assert!(folder.json("replay job --pace", 0)["elapsed_us"].as_f64().unwrap() > 290e3);
}

#[test]
fn every_op_is_verified_with_every_element_type_and_reduction() {
    let folder = Folder::new();
    // Only recorded, so that it can hold what the host backend has no arithmetic for.
    folder.record(3, |comm| {
        let (recorder, rank) = (comm.recorder(), comm.rank());
        let record = |op: Op| _ = recorder.begin(op).finish();
        for &dtype in DType::ALL {
            for &reduction in ReduceOp::ALL {
                record(Op::all_reduce(300, dtype).reduction(reduction));
                record(Op::reduce_scatter(33, dtype).reduction(reduction));
                record(Op::reduce(7, dtype, 2).reduction(reduction));
            }
            [Op::broadcast, Op::gather, Op::scatter]
                .into_iter()
                .for_each(|op| record(op(300, dtype, 1)));
            [Op::all_gather, Op::all_to_all].into_iter().for_each(|op| record(op(21, dtype)));
            record(Op::all_to_all_v(&[1, 0, 5], &[[1, 0, 5][rank as usize]; 3], dtype));
            if rank < 2 {
                record([Op::send, Op::recv][rank as usize](9, dtype, 1 - rank));
            }
        }
    });
    let json = folder.json("replay job", 0);
    assert_eq!(figures(&json), [DType::ALL.len() as u64 * 22, 0, 0]);
    assert_has(&json["notes"], "allreduce of c64 ran as f32");
}

#[test]
fn calls_that_were_in_flight_together_replay_together() {
    let folder = Folder::new();
    folder.record(2, |comm| {
        let (recorder, peer) = (comm.recorder(), 1 - comm.rank());
        let send = recorder.begin(Op::send(4, DType::F32, peer));
        let receive = recorder.begin(Op::recv(4, DType::F32, peer));
        thread::sleep(Duration::from_millis(1));
        let _ = (send.finish(), receive.finish());
        comm.barrier().unwrap();
    });
    let json = folder.json("replay job", 0);
    assert_eq!(figures(&json), [3, 0, 0]);
    assert_eq!(column(&json, "grouped"), json!([false, true, true]));
}

#[test]
fn a_record_without_a_call_log_replays_its_window() {
    let folder = Folder::new();
    let demo = folder
        .command("demo --ranks 2 --steps 3 --out job")
        .env("COLLSCOPE_BUFFER_SIZE", "64")
        .output();
    assert!(demo.unwrap().status.success());
    let json = folder.json("replay job", 0);
    assert_eq!(figures(&json), [64, 0, 0]);
    assert_has(&json["notes"], "window");
}

#[test]
fn a_name_that_several_communicators_share_needs_an_id() {
    let folder = Folder::new();
    folder.record(4, |comm| {
        let pair = comm.split("tp", Some(comm.rank() / 2), 0).unwrap().unwrap();
        (0..=comm.rank() / 2).for_each(|_| pair.barrier().unwrap());
        comm.barrier().unwrap();
    });
    assert_eq!(figures(&folder.json("replay job --comm world", 0)), [1, 0, 0]);
    let (_, err) = folder.run("replay job --comm tp", 2);
    let second = err.lines().find(|line| line.ends_with("ranks 2-3")).unwrap();
    let id = second.split_whitespace().next().unwrap();
    assert_eq!(figures(&folder.json(&format!("replay job --comm {id}"), 0)), [2, 0, 0]);
}
