//! PyTorch's watchdog lines.

use collscope_analysis::diagnosis::diagnose;

use crate::support::*;

fn bare(rank: u32, number: u64, op: &str) -> String {
    format!(
        "[E ProcessGroupNCCL.cpp:737] [Rank {rank}] Watchdog caught collective operation timeout: \
         WorkNCCL(SeqNum={number}, OpType={op}, Timeout(ms)=1800000) ran for 180{number}{rank} \
         milliseconds before timing out.\n"
    )
}

#[test]
fn repeats_make_one_op_with_its_group_and_stack() {
    let job = load_one(read("dialects/watchdog-subgroup.log"));
    assert_eq!(all_ops(&job), [["9 reduce_scatter#11 32 timeout"]; 2]);
    assert_eq!(members(&job, "9"), [4, 5]);
    assert_eq!(progress(&job, 5, "9"), (Some(14), Some(11)));
    assert_eq!(progress(&job, 5, "0"), (Some(1), Some(0)));
    let call = &job.ranks()[0].ops[0].call;
    let frame = &call.stack.as_ref().unwrap()[1];
    assert_eq!((&*frame.file, frame.line, call.timeout_ms), ("train.py", 88, Some(60_000)));
    assert_eq!((job.world_size(), job.warnings()), (None, &[][..]));
}

#[test]
fn every_form_of_a_group_tag_is_read() {
    for (tag, id, name) in [
        ("PG 1 Rank 4", "1", None),
        ("PG 0 (default_pg) Rank 4", "0", Some("default_pg")),
        ("PG ID 4 PG GUID 20 Rank 4", "20", None),
        ("PG ID 4 PG GUID 20(mesh_tp) Rank 4", "20", Some("mesh_tp")),
    ] {
        let job = load_one(format!(
            "[rank4[]:[E ProcessGroupNCCL.cpp:1537] [{tag}] Timeout at NCCL work: 9, \
             last enqueued NCCL work: 9, last completed NCCL work: -1.\n"
        ));
        assert_eq!((&*job.comms()[0].id, job.comms()[0].name.as_deref()), (id, name));
        assert_eq!(progress(&job, 4, id), (Some(9), Some(0)));
    }
}

#[test]
fn old_lines_alone_name_the_odd_rank() {
    let lines =
        (0..4).map(|rank| bare(rank, 77, if rank == 0 { "REDUCE" } else { "_ALLGATHER_BASE" }));
    let job = load_one(lines.collect::<String>());
    assert_eq!(verdict(&job), "mismatch [0]");
    assert_warns(&job, &["taken as a global rank"]);
}

#[test]
fn a_local_rank_that_repeats_is_not_taken_as_global() {
    let job = load_one(bare(0, 77, "ALLREDUCE") + &bare(0, 80, "ALLREDUCE"));
    assert_eq!(job.ranks().iter().map(|rank| rank.identified).collect::<Vec<_>>(), [false; 2]);
}

#[test]
fn two_messages_on_one_line_are_both_read() {
    let log = timeout_lines(0, "1206 18:44", 5, "GATHER", 1)
        + &timeout_lines(1, "1206 18:44", 5, "REDUCE", 1);
    assert_eq!(all_ops(&load_one(log.replace('\n', ""))), all_ops(&load_one(log)));
}

#[test]
fn an_async_error_is_not_a_timeout() {
    let job = load_one(
        "[rank1]:[E ProcessGroupNCCL.cpp:552] [Rank 1] Collective WorkNCCL(SeqNum=3, OpType=ALLREDUCE, \
         NumelIn=2, NumelOut=2, Timeout(ms)=600000) raised the following async exception: remote error\n",
    );
    assert_eq!(ops(&job, 1), ["0 allreduce#2 2 comm_error"]);
    assert_eq!(job.ranks()[0].members[0].error.as_deref(), Some("remote error"));
}

#[test]
fn numbers_of_transfers_are_not_taken_for_collectives() {
    let job = load_one(
        timeout_lines(0, "1206 18:44", 50, "SEND", 1)
            + &timeout_lines(1, "1206 18:44", 99, "RECV", 1),
    );
    assert_eq!(progress(&job, 0, "0"), (None, None));
}

#[test]
fn after_a_restart_only_the_last_timeouts_count() {
    let run = |time, number, ranks: &[u32]| -> String {
        ranks.iter().map(|&rank| timeout_lines(rank, time, number, "ALLREDUCE", 8)).collect()
    };
    let job = load_one(run("1206 18:44", 5, &[0, 1]) + &run("1206 21:00", 9, &[2, 0]));
    assert_eq!(all_ops(&job), [["0 allreduce#8 8 timeout"]; 2]);
    assert_eq!(members(&job, "0"), [0, -1, 2]);
    assert_warns(&job, &["1 older run"]);
}

/// The same lines for the group "7", in which ranks keep their places.
fn in_subgroup(lines: String) -> String {
    lines.replace("PG ID 0 PG GUID 0(default_pg)", "PG ID 1 PG GUID 7")
}

fn in_world(rank: u32, number: u64, op: &str, count: u64) -> String {
    timeout_lines(rank, "1206 18:44", number, op, count)
}

#[test]
fn two_groups_at_one_number_keep_their_own_ops() {
    let log = in_world(0, 5, "ALLREDUCE", 2) + &in_subgroup(in_world(0, 5, "BROADCAST", 9));
    let expected = ["0 allreduce#4 2 timeout", "7 broadcast#4 9 timeout"];
    assert_eq!(ops(&load_one(&log), 0), expected);

    // Without times, the second must not pass for a restart.
    let job = load_one(log.replace("1206 18:44:12.1", ""));
    assert_eq!((ops(&job, 0), job.warnings()), (expected.map(String::from).into(), &[][..]));

    // If both ops come before both groups, neither can be told.
    let lines: Vec<&str> = log.split_inclusive('\n').collect();
    let job = load_one([0, 2, 1, 3].map(|at| lines[at]).concat());
    assert!(job.ranks()[0].ops.iter().all(|op| op.call.count.is_none()));
}

#[test]
fn the_order_in_which_watchdogs_print_makes_no_deadlock() {
    let both =
        |rank| [in_world(rank, 5, "ALLREDUCE", 2), in_subgroup(in_world(rank, 9, "REDUCE", 4))];
    let mut lines = [both(0), both(1), both(2)];
    lines[2].reverse();
    assert_eq!(verdict(&load_one(lines.concat().concat())), "all_stuck []");
}

#[test]
fn a_silent_last_rank_is_suspected_if_the_size_of_the_job_shows() {
    let three = |op| (0..3).map(|rank| in_world(rank, 5, op, 8)).collect::<String>();
    let gathered = three("_ALLGATHER_BASE").replace("NumelOut=8", "NumelOut=32");
    let inits: String = (0..4).map(|rank| init_line(900, rank, 4, 0xc1)).collect();
    for log in [gathered, inits + &three("ALLREDUCE")] {
        let job = load_one(log);
        assert_eq!((verdict(&job), diagnose(&job).suspects), ("inconclusive []".into(), vec![3]));
    }
    let text = diagnose(&load_one(three("ALLREDUCE"))).to_string();
    assert!(text.contains("a higher rank never came"), "{text}");
}

#[test]
fn timeouts_do_not_hide_a_crossed_order_in_nccls_lines() {
    let on_second = |line: String| line.replace("comm 0xa0", "comm 0xb0");
    let calls: String = (0..3)
        .map(|rank| {
            let inits = init_line(900, rank, 3, 0xc1) + &on_second(init_line(900, rank, 3, 0xc2));
            let call = |count| op_line(900 + rank, "AllReduce", count, 3);
            let mut calls = [call(2), on_second(call(4))];
            calls.rotate_left(usize::from(rank == 1));
            inits + &calls.concat()
        })
        .collect();
    // PyTorch's numbers match the positions of NCCL's calls, or else they do not.
    for number in [1, 40] {
        let timeouts = [0, 2].map(|rank| in_world(rank, number, "ALLREDUCE", 2)).concat()
            + &in_subgroup(in_world(1, number, "ALLREDUCE", 4));
        assert_eq!(verdict(&load_one(calls.clone() + &timeouts)), "deadlock [1]");
    }
}

#[test]
fn nccl2_names_the_group_but_no_op() {
    let job = load(&data("torch-behaviour/nccl2_log_silent_rank/job.log"));
    assert_eq!(all_ops(&job), [["0 other#0 timeout"]; 3]);
    assert_eq!((members(&job, "0"), job.ranks()[0].ops[0].op_count), (vec![0, 1, -1, 3], None));
    let job = load_one(
        "[rank5]:[E1214 03:27:10.3 ProcessGroupNCCL.cpp:9] [TC][rank=1][name=7] nccl hit async error on rank 1: remote error\n",
    );
    assert_eq!(
        (ops(&job, 5), members(&job, "7")),
        (vec!["7 other#0 comm_error".into()], vec![-1, 5])
    );
}
