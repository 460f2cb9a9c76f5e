//! `NCCL_DEBUG=INFO` lines.

use collscope_model::job::{History, Liveness};

use crate::support::*;

#[test]
fn a_split_is_known_by_its_parent_count_and_color() {
    let job = load_one(read("dialects/nccl-splits.log"));
    assert_eq!(members(&job, "0xfeed/1.1"), [2, 3]);
    assert_eq!(members(&job, "0xfeed/2.1"), [1, 3]);
    // Both parts had the same pointer, one after the other.
    assert_eq!(
        ops(&job, 3),
        [
            "0xfeed/1.1 allgather#0 64 f32 done",
            "0xfeed/2.1 send#0 64 f32 @0 g1 unknown",
            "0xfeed/2.1 recv#0 64 f32 @0 g1 unknown",
        ]
    );
    assert_eq!(
        events(job.rank(3).unwrap()),
        [
            "0 CommCreate { member: 0 }",
            "0 CommSplit { parent: 0, color: Some(1), key: 3, member: Some(1) }",
            "1 CommDestroy { member: 1 }",
            "1 CommSplit { parent: 0, color: Some(1), key: 3, member: Some(2) }",
        ]
    );
    assert!(job.comms().iter().all(|comm| !comm.unidentified));
}

#[test]
fn every_form_of_an_init_line_gives_rank_and_device() {
    for form in [
        "comm 0xa0 rank 1 nranks 2 cudaDev 3 nvmlDev 3 - Init COMPLETE",
        "comm 0xa0 rank 1 nranks 2 cudaDev 3 busId 4000 - Init COMPLETE",
        "[Rank 1] ncclCommInitRank comm 0xa0 rank 1 nranks 2 cudaDev 3 nvmlDev 3 busId 4000 commId 0xb - Init START",
        "comm 0xa0 rank 1 nranks 2 cudaDev 3 busId 4000 localSize 4 used 12 bytes on core 7 - Init COMPLETE",
    ] {
        let job = load_one(
            format!("[2025-05-10 00:18:21] h:7:9 [0] NCCL INFO {form}\n")
                + &op_line(7, "Reduce", 5, 2),
        );
        let rank = job.rank(1).unwrap();
        assert_eq!(
            (rank.identified, rank.device, rank.pid, rank.ops.len()),
            (true, Some(3), Some(7), 1)
        );
        assert!(!job.comms()[0].unidentified, "{form}");
    }
}

#[test]
fn every_form_of_a_call_line_gives_its_arguments() {
    let buffers = "opCount 1f sendbuff (nil) recvbuff 0x20";
    let comm = "comm 0xa0 [nranks=2] stream (nil)";
    let lines = [
        format!("{buffers} count 5 size 20 datatype 7 op 0 {comm}"),
        format!(
            "Reduce: {buffers} acc (nil) count 5 datatype 9 op 4 root 1 {comm} task 0 globalrank 0"
        ),
        format!("mscclpp_ncclAllReduce: {buffers} count 5 datatype 10 op 7 root 1 {comm}"),
        format!("PutSignal: {buffers} count 5 datatype 0 op 0 root 1 {comm}"),
        format!("AlltoAll: {buffers} count 5 datatype 4 op 0 root 0 {comm}"),
        "AllReduce: 20 Bytes -> Algo 1 proto 0 time 4.1".to_owned(),
    ];
    let lines: String = lines.iter().map(|line| format!("h:7:7 [0] NCCL INFO {line}\n")).collect();
    let job = load_one(init_line(7, 0, 2, 0xb) + &lines);
    assert_eq!(
        ops(&job, 0),
        [
            "0xb other#0 5 f32 unknown",
            "0xb reduce#1 5 bf16 avg @1 unknown",
            "0xb allreduce#2 5 f8e4m3 unknown",
            "0xb alltoall#3 5 i64 unknown",
        ]
    );
    assert_eq!((job.ranks()[0].ops[0].op_count, job.warnings()), (Some(31), &[][..]));
}

#[test]
fn launchers_wrappers_change_nothing() {
    let log = nccl_log(100, 0xa, &[3, 2, 3]);
    for (before, after) in [
        ("[36m(Actor pid=9, ip=10.0.0.1)[0m", ""),
        ("\x1b[1;32m", "\x1b[0m"),
        ("[80746] 1066.6s node7 [stderr] 10.0.0.1: ", " "),
        ("[1,0]<stdout>:", ""),
        (" 41%|##  | 41/100 [00:12<00:17, 3it/s]", ""),
        (r#"{"log":""#, r#"\n","stream":"stdout"}"#),
    ] {
        let job = load_one(
            log.lines().map(|line| format!("{before}{line}{after}\n")).collect::<String>(),
        );
        assert_eq!(
            (all_ops(&job), job.warnings()),
            (all_ops(&load_one(&log)), &[][..]),
            "{before}"
        );
        assert_eq!(job.ranks()[0].host.as_deref(), Some("h"), "{before}");
    }
}

#[test]
fn lines_wrapped_at_any_width_are_joined() {
    for name in ["nccl_clean_exit", "watchdog_missing_rank"] {
        let log = text(&format!("logs-synthetic/{name}/plain.log"));
        let whole = load_one(&log);
        for width in 64..260 {
            let pieces = log.lines().flat_map(|line| line.as_bytes().chunks(width));
            let job =
                load_one(pieces.flat_map(|piece| [piece, b"\n"].concat()).collect::<Vec<u8>>());
            assert_eq!(all_ops(&job), all_ops(&whole), "{name} at {width}");
            assert_eq!(verdict(&job), verdict(&whole), "{name} at {width}");
        }
    }
}

#[test]
fn a_body_torn_from_its_prefix_goes_to_the_process_that_waits() {
    let (first, second) = (op_line(100, "Reduce", 1, 2), op_line(101, "Gather", 2, 2));
    let (prefix, body) = first.split_at(first.find("Reduce").unwrap());
    let job = load_one(nccl_log(100, 0xa, &[0, 0]) + prefix + &second + "loss 2.3\n" + body);
    assert_eq!(
        all_ops(&job),
        [["0xa reduce#0 1 f32 sum @0 unknown"], ["0xa gather#0 2 f32 @0 unknown"]]
    );
}

#[test]
fn other_output_glued_to_the_host_makes_no_new_process() {
    let job = load_one(nccl_log(100, 0xa, &[1]) + "loss 2.31" + &op_line(100, "Reduce", 1, 1));
    assert_eq!((job.ranks().len(), job.records()), (1, 2));
}

#[test]
fn a_lost_line_frames_no_rank() {
    let log = nccl_log(100, 0xa, &[3, 3, 3]);
    let line = op_line(101, "AllReduce", 101, 3);
    let job = load_one(log.replace(&line, &format!("{}Traceback\n", &line[..70])));
    assert_eq!(job.ranks()[1].members[0].history, History::Mentioned);
    assert_eq!(verdict(&job), "inconclusive []");
    assert_warns(&job, &["rank_0", "1 of", "line 8"]);
}

#[test]
fn a_log_cut_in_mid_line_frames_no_rank() {
    let log = nccl_log(100, 0xa, &[3, 3, 3]);
    let log: String = log.lines().map(|line| format!("(Worker pid=7) {line}\n")).collect();
    let last_line = log.rfind("(Worker").unwrap();
    for end in last_line + 1..log.len() {
        assert_eq!(verdict(&load_one(&log[..end])), "inconclusive []", "{}", &log[last_line..end]);
    }
}

#[test]
fn lines_that_ray_hid_frame_no_rank() {
    let log = nccl_log(100, 0xa, &[3, 1, 3]);
    let job = load_one(format!("{} [repeated 2x across cluster]\n", log.trim_end()));
    assert_eq!(verdict(&job), "inconclusive []");
    assert_warns(&job, &["RAY_DEDUP_LOGS=0"]);
}

#[test]
fn without_init_lines_no_rank_is_claimed() {
    let job = load_one(op_line(100, "AllReduce", 1, 2) + &op_line(101, "AllReduce", 2, 2));
    assert!(job.ranks().iter().all(|rank| !rank.identified) && job.comms()[0].unidentified);
    assert_eq!(verdict(&job), "inconclusive []");
}

#[test]
fn launcher_labels_give_ranks_where_no_communicator_spans_the_job() {
    let line = |rank: u32| {
        init_line(100 + rank / 2 * 2, rank % 2, 2, (rank / 2).into())
            .replace("busId ", &format!("busId {rank}"))
    };
    let job = load_one([0, 2, 1, 3].map(|rank| format!("{rank}: {}", line(rank))).concat());
    assert_eq!(members(&job, "0x1"), [2, 3]);
}

#[test]
fn a_destroy_proves_completion_and_an_abort_does_not() {
    for (action, state, liveness) in
        [("Destroy", "done", Liveness::Exited), ("Abort", "unknown", Liveness::Unknown)]
    {
        let end = format!(
            "h:100:100 [0] NCCL INFO comm 0xa0 rank 0 nranks 1 cudaDev 0 busId 0 - {action} COMPLETE\n"
        );
        let job = load_one(nccl_log(100, 0xa, &[1]) + &end);
        assert!(ops(&job, 0)[0].ends_with(state));
        assert_eq!(job.ranks()[0].liveness, liveness);
    }
}

#[test]
fn a_hang_in_init_names_the_rank_that_never_came() {
    let log = [0, 1, 3].map(|rank| init_line(100, rank, 4, 0xa).replace("COMPLETE", "START"));
    assert_eq!(verdict(&load_one(log.concat())), "dead_rank [2]");
}

#[test]
fn a_cut_that_leaves_a_line_readable_blames_nobody() {
    let log = nccl_log(900, 0xc1, &[3, 3, 2]).replace("stream 0x5", "stream 0x5500");
    let prefix = "h:902:902 [2] NCCL INFO";
    let ends =
        [format!("{prefix} comm 0"), "(A pid=902) h:902:902 NCCL CALL ncclGroupStart(".into()];
    for cut in ends.map(|end| log.clone() + &end).into_iter().chain([log[..log.len() - 3].into()]) {
        let job = load_one(cut);
        assert_eq!(verdict(&job), "inconclusive []");
        assert_warns(&job, &["cut short"]);
    }
    assert_eq!(verdict(&load_one(log.trim_end())), "missing_rank [2]");
}
