use serde_json::Value;

use crate::{Sandbox, ended_with};

fn rows(line: &str) -> Vec<Value> {
    Sandbox::new().json(&format!("bench -n 1 -w 1 {line}"), 0)["rows"].as_array().unwrap().clone()
}

#[test]
fn sizes_are_the_larger_buffers_and_bandwidths_follow_nccl_tests() {
    let rows = rows("--op allgather --algo ctbrucks --ranks 3 -b 100 -e 64K -f 16 --rewrite-input");
    assert_eq!(rows.iter().map(|row| &row["bytes"]).collect::<Vec<_>>(), [96, 1_596, 25_596]);
    for row in rows {
        assert!(row["op"] == "allgather" && row["algo"] == "bruck" && row["wrong"] == 0, "{row}");
        let [bytes, us, alg, bus] =
            ["bytes", "time_us", "algbw_gbs", "busbw_gbs"].map(|key| row[key].as_f64().unwrap());
        assert!(
            (alg * us * 1e3 / bytes - 1.0).abs() < 1e-9 && (bus / alg - 2.0 / 3.0).abs() < 1e-9
        );
    }
}

#[test]
fn every_op_is_right_in_both_kinds_of_buffer() {
    let ops = [
        "allreduce -d bfloat16 -o avg",
        "allgather -d int8",
        "reduce_scatter -d u8 -o prod",
        "broadcast -r 2",
        "reduce -r 1 -d double -o min",
        "gather -r 2 -d half",
        "scatter -r 1",
        "alltoall -d i64",
        "barrier",
        "sendrecv",
    ];
    for (op, buffers) in ops.iter().flat_map(|op| [(op, "private"), (op, "shared")]) {
        let rows = rows(&format!("--op {op} --buffers {buffers} --ranks 3 -b 0 -e 9000 -i 4500"));
        assert!(!rows.is_empty() && rows.iter().all(|row| row["wrong"] == 0), "{op}");
    }
}

#[test]
fn the_table_has_nccl_tests_columns() {
    let (out, _) = Sandbox::new().run("bench -b 1K -e 1K -n 2", 0);
    let columns =
        "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong algo";
    assert!(out.lines().any(|line| line.split_whitespace().eq(columns.split(' '))), "{out}");
    let row: Vec<&str> =
        out.lines().find(|l| !l.starts_with('#')).unwrap().split_whitespace().collect();
    assert_eq!((&row[..5], row[8], row[12]), (&["1024", "256", "f32", "sum", "-1"][..], "0", "0"));
}

#[test]
fn ranks_of_another_launcher_meet_and_only_the_first_prints() {
    let sandbox = Sandbox::new();
    let start = |rank| {
        let job = format!("SLURM_JOB_ID={} SLURM_STEP_ID=0 SLURM_NTASKS=2", std::process::id());
        sandbox.command(&format!("{job} SLURM_PROCID={rank} bench -e 8 -n 1")).spawn().unwrap()
    };
    let [first, second] =
        [0, 1].map(start).map(|rank| ended_with(rank.wait_with_output().unwrap(), 0).0);
    assert!(first.contains("2 ranks") && second.is_empty(), "{first}{second}");
}

#[test]
fn unusable_arguments_are_explained() {
    let mistakes = [
        ("-b 2K -e 1K", "above"),
        ("-f 1", "must rise"),
        ("-e 12Q", "64M"),
        ("-e 32T", "memory"),
        ("-i 1", "sizes"),
        ("--ranks 0", "1 to 64"),
        ("--ranks 65", "1 to 64"),
        ("--op allsum", "allreduce"),
        ("--dtype f8e4m3", "bf16"),
        ("--algo tree", "ring"),
        ("--algo bruck -e 8", "direct, ring"),
        ("--op broadcast -r 2", "0 to 1"),
        ("--backend mpi", "mpi"),
        ("--ranks 3 RANK=0 WORLD_SIZE=2", "launcher started 2"),
    ];
    let sandbox = Sandbox::new();
    for (arguments, hint) in mistakes {
        let (out, err) = sandbox.run(&format!("bench {arguments}"), 2);
        assert!(out.is_empty() && err.contains(hint), "{arguments}: {out}{err}");
    }
    sandbox.assert_nothing_is_left();
}
