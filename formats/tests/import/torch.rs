//! PyTorch's dumps.

use collscope_model::job::History;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn counts_mean_what_they_do_in_nccl() {
    let job = load(&data("torch-2.16-gloo/healthy_all_ops/pickle"));
    let expected = [
        "0 allreduce#0 16 f32 done",
        "0 broadcast#1 16 f32 done",
        "0 reduce#2 16 f32 done",
        "0 allgather#3 16 f32 done",
        "0 allgather#4 16 f32 done",
        "0 reduce_scatter#5 16 f32 done",
        "0 gather#6 16 f32 done",
        "0 scatter#7 16 f32 done",
        "0 alltoallv#8 64 f32 done",
        "0 alltoallv#9 10 f32 done",
        "0 barrier#10 0 done",
    ];
    assert_eq!(ops(&job, 0), expected);
    assert_eq!(ops(&job, 1), expected);
    assert_eq!(job.rank(1).unwrap().ops[9].call.recv_count, Some(8));
    assert_eq!(job.world_size(), Some(4));
}

#[test]
fn transfers_are_counted_per_peer_and_direction() {
    let job = load(&data("torch-2.16-gloo/p2p_stall/pickle"));
    assert_eq!(
        ops(&job, 2)[3..],
        ["0 recv#1 64 f32 @1 done", "0 send#1 64 f32 @3 done", "0 recv#2 64 f32 @1 pending"]
    );
    assert_eq!(progress(&job, 2, "0"), (Some(1), Some(1)));
}

#[test]
fn shared_frames_survive_both_picklers() {
    let real = load_one(read("torch-2.16-gloo/skip_frames/pickle/comm_lib_trace_rank_0"));
    let stack = real.ranks()[0].ops[3].call.stack.as_ref().unwrap();
    let lines: Vec<_> =
        stack.iter().map(|frame| (frame.function.as_deref().unwrap(), frame.line)).collect();
    assert_eq!(lines, [("all_reduce", 3967), ("wrapper", 85), ("ar", 10), ("skip", 40)]);
    for protocol in [2, 5] {
        let again = load_one(read(&format!("dialects/cpython-protocol-{protocol}.pickle")));
        assert_eq!(again.ranks()[0].ops, real.ranks()[0].ops);
    }
}

#[test]
fn a_retired_gloo_op_is_complete_only_if_everyone_issued_it() {
    let last =
        |case: &str| ops(&load(&data(&format!("torch-2.9-gloo/{case}/pickle"))), 0).pop().unwrap();
    assert!(last("healthy").ends_with("done"));
    assert_eq!(last("skip_timeout"), "0 allreduce#4 512 f32 unknown");
    assert_eq!(last("missing_dump"), "0 allreduce#5 512 f32 unknown");
}

#[test]
fn gloo_2_9_subgroups_have_no_invented_membership() {
    let job = load(&data("torch-2.9-gloo/healthy_subgroups/pickle"));
    assert_eq!(job.world_size(), None);
    assert!(job.comms().iter().all(|comm| comm.size.is_none() && comm.ranks.is_empty()));
}

#[test]
fn a_wrapped_ring_keeps_its_sequence_numbers() {
    let job = load(&data("torch-2.16-gloo/wrapped_subgroups/pickle"));
    assert_eq!(ops(&job, 0).last().unwrap(), "0 allreduce#30 512 f32 pending");
    assert_eq!(progress(&job, 3, "0"), (Some(30), Some(30)));
    let member = &job.ranks()[0].members[0];
    assert_eq!((member.history, member.p2p_seq_exact), (History::Window, false));
}

#[test]
fn batches_take_the_state_of_the_entry_that_closes_them() {
    assert_eq!(
        ops(&load_one(read("dialects/torch-nccl-batches.json")), 0),
        [
            "0 barrier#0 0 done",
            "0 send#0 8 f32 @1 g1 done",
            "0 recv#0 8 f32 @1 g1 done",
            "0 broadcast#1 8 f32 done",
            "0 allreduce#2 6 f32 done",
            "0 send#1 8 f32 @1 g2 started",
            "0 recv#1 8 f32 @1 g2 started",
        ]
    );
}

#[test]
fn a_batch_that_the_ring_cut_in_two_has_no_count() {
    let entries = [
        entry(7, "all_reduce", (4, 0), "scheduled"),
        entry(8, "coalesced", (4, 0), "completed"),
        entry(9, "all_reduce", (5, 0), "completed"),
    ];
    let job = load_one(dump(&entries).to_string());
    assert_eq!(ops(&job, 0), ["0 allreduce#3 done", "0 allreduce#4 8 f32 done"]);
}

#[test]
fn a_finished_batch_in_a_dump_of_unfinished_entries_is_not_pending() {
    let send = |record, number| entry(record, "send 0->1", (0, number), "scheduled");
    let mut dump = dump(&[send(10, 6), send(12, 7), entry(13, "coalesced", (0, 7), "scheduled")]);
    dump["pg_status"] =
        json!({"0": {"last_enqueued_collective": 7, "last_completed_collective": 6}});
    let job = load_one(dump.to_string());
    assert_eq!(ops(&job, 0), ["0 send#0 8 f32 @1 done", "0 send#1 8 f32 @1 pending"]);
}

#[test]
fn nccl_retires_an_unfinished_op_only_on_timeout() {
    let mut entries = [entry(0, "all_reduce", (1, 0), "started")];
    entries[0]["retired"] = true.into();
    assert_eq!(ops(&load_one(dump(&entries).to_string()), 0), ["0 allreduce#0 8 f32 timeout"]);
}

#[test]
fn the_oldest_dumps_are_a_bare_list() {
    let job = load_one(read("dialects/torch-bare-list.pickle"));
    assert_eq!(ops(&job, 0), ["0 allreduce#40 16 done", "0 broadcast#41 16 started"]);
    assert_eq!(job.warnings(), &[] as &[String]);
}

#[test]
fn transfers_that_took_collective_numbers_do_not_shift_the_collectives() {
    let entries = [("all_reduce", 1), ("send 0->1", 2), ("send 0->1", 3), ("broadcast", 4)];
    let entries = entries.map(|(name, number)| entry(number - 1, name, (number, 0), "completed"));
    let job = load_one(dump(&entries).to_string());
    assert_eq!(ops(&job, 0)[3], "0 broadcast#1 8 f32 done");
    assert_eq!(progress(&job, 0, "0"), (Some(2), Some(2)));
}

#[test]
fn an_uneven_allgather_has_no_count_to_compare() {
    let mut entries = [entry(0, "all_gather", (1, 0), "completed")];
    entries[0]["output_sizes"] = json!([[8], [3]]);
    let job = load_one(dump(&entries).to_string());
    let call = &job.ranks()[0].ops[0].call;
    assert_eq!((call.count, call.recv_count), (None, Some(11)));
}

#[test]
fn only_a_measured_duration_is_a_running_time() {
    let mut entries =
        [0, 1].map(|record| entry(record, "all_reduce", (record + 1, 0), "completed"));
    for entry in &mut entries {
        entry["time_discovered_completed_ns"] = 1_700_000_000_100_000_000u64.into();
    }
    entries[1]["duration_ms"] = 0.75.into();
    let job = load_one(dump(&entries).to_string());
    let times: Vec<_> = job.ranks()[0].ops.iter().map(|op| op.running_ns()).collect();
    assert_eq!(times, [None, Some(750_000)]);
}

/// A dump of unfinished entries, with the groups 0, 4 and 12, which the process calls 0, 2 and 3.
fn unfinished(entries: &[Value], enqueued: [u64; 3]) -> String {
    let mut dump = dump(entries);
    dump["pg_config"]["12"] = json!({"desc": "dp", "ranks": "[0, 1]"});
    dump["pg_config"]["4"] = json!({"desc": "tp", "ranks": "[0, 1]"});
    for ((id, enqueued), completed) in ["0", "2", "3"].iter().zip(enqueued).zip([900, 70, 30]) {
        dump["pg_status"][id] =
            json!({"last_enqueued_collective": enqueued, "last_completed_collective": completed});
    }
    dump.to_string()
}

#[test]
fn a_rank_with_no_entries_has_its_progress_from_the_status() {
    let mut waiting = entry(500, "all_reduce", (31, 0), "scheduled");
    (waiting["pg_id"], waiting["process_group"]) = (3.into(), json!(["12", "dp"]));
    let entries = [waiting, entry(501, "send 0->1", (5, 901), "scheduled")];
    let job = Folder::new()
        .file("_dump_0", unfinished(&entries, [901, 70, 31]))
        .file("_dump_1", unfinished(&[], [900, 70, 30]))
        .load();
    assert_eq!(progress(&job, 0, "12"), (Some(31), Some(30)));
    assert_eq!(progress(&job, 1, "12"), (Some(30), Some(30)));
    assert_eq!(progress(&job, 1, "4"), (Some(70), Some(70)));
    // The 900 counts sends and receives.
    assert_eq!(progress(&job, 1, "0"), (None, None));
    assert_eq!(job.ranks()[1].members[0].history, History::Unfinished);
    assert_eq!(verdict(&job), "missing_rank [1]");
}

#[test]
fn a_rank_that_never_used_a_group_has_issued_nothing_in_it() {
    let world = entry(0, "all_reduce", (1, 0), "completed");
    let mut waiting = entry(1, "all_reduce", (1, 0), "scheduled");
    (waiting["pg_id"], waiting["process_group"]) = (1.into(), json!(["1", "tp"]));
    let mut first = dump(&[world.clone(), waiting]);
    first["pg_config"]["1"] = json!({"desc": "tp", "ranks": "[0, 1]"});
    let job =
        Folder::new().file("0", first.to_string()).file("1", dump(&[world]).to_string()).load();
    assert_eq!(progress(&job, 1, "1"), (Some(0), Some(0)));
    assert_eq!(verdict(&job), "missing_rank []");
}

#[test]
fn the_two_backends_of_a_process_make_one_rank() {
    let nccl = dump(&[0, 1].map(|n| entry(n, "all_reduce", (n + 1, 0), "completed"))).to_string();
    let gloo =
        dump(&[entry(0, "barrier", (1, 0), "completed")]).to_string().replace("nccl:", "gloo:");
    let job = Folder::new().file("nccl_0", nccl).file("gloo_0", gloo).load();
    assert_eq!((job.ranks().len(), job.comms().len(), job.records()), (1, 2, 3));
    assert_eq!(job.warnings(), &[] as &[String]);
}

/// A real case with only the last entries of each dump, as a shorter ring would have left them.
fn with_ring(case: &str, entries: usize) -> Folder {
    let folder = Folder::new();
    for (rank, path) in list(&data(case)).iter().enumerate() {
        let mut dump: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let all = dump["entries"].as_array_mut().unwrap();
        all.drain(..all.len().saturating_sub(entries));
        folder.file(&format!("trace_{rank}"), dump.to_string());
    }
    folder
}

#[test]
fn a_ring_full_of_pending_entries_does_not_hide_the_older_ones() {
    let job = load(&data("short-rings/two-groups/pickle"));
    assert_eq!(progress(&job, 1, "2"), (Some(15), Some(5)));
    assert_eq!(progress(&job, 1, "1"), (Some(6), Some(5)));
    assert!(!job.rank(1).unwrap().members[0].all_unfinished_listed);
    for entries in 1..12 {
        let job = with_ring("torch-2.16-gloo/wrapped/json", entries).load();
        assert_eq!(verdict(&job), "missing_rank [1]", "a ring of {entries}");
    }
}

#[test]
fn op_ids_that_splits_took_are_not_counted_as_collectives() {
    let job = load(&data("torch-behaviour/split_unfinished_only/json"));
    assert_eq!(
        [0, 2].map(|rank| progress(&job, rank, "0")),
        [(Some(7), Some(6)), (Some(6), Some(6))]
    );
}

#[test]
fn the_call_site_is_the_first_frame_outside_pytorch() {
    let site = |files: &[&str]| {
        let mut entries = [entry(0, "all_reduce", (1, 0), "scheduled")];
        entries[0]["frames"] =
            files.iter().map(|file| json!({"name": "f", "filename": file, "line": 1})).collect();
        load_one(dump(&entries).to_string()).ranks()[0].ops[0].call.frames()[0].file.to_string()
    };
    let backward =
        ["/v/site-packages/torch/autograd/graph.py", "/v/site-packages/torch/_tensor.py"];
    assert_eq!(site(&[backward[0], backward[1], "train.py", "main.py"]), "train.py");
    let forward = ["torch/nn/parallel/distributed.py", "/usr/lib/python3.12/contextlib.py"];
    assert_eq!(site(&[forward[0], forward[1], "/home/torch/train.py"]), "/home/torch/train.py");
    assert_eq!(
        site(&["??", "ProcessGroupNCCL.cpp", backward[0], "Python/ceval.c", "train.py"]),
        "train.py"
    );
    assert_eq!(site(&backward), backward[0]);
}

#[test]
fn no_flipped_bit_in_a_bystanders_dump_frames_it() {
    let case = "torch-2.16-gloo/skip/pickle";
    let whole = read(&format!("{case}/comm_lib_trace_rank_1"));
    let folder = Folder::new();
    folder.copy(case, |rank| format!("t{rank}"));
    let step = std::env::var("FLIP_STEP").map_or(41, |step| step.parse().unwrap());
    let frames = |&bit: &usize| {
        let mut bytes = whole.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        let culprits =
            collscope_analysis::diagnosis::diagnose(&folder.file("t1", bytes).load()).culprits;
        culprits.iter().any(|&rank| rank != 2)
    };
    assert_eq!((0..8 * whole.len()).step_by(step).filter(frames).collect::<Vec<_>>(), [0; 0]);
}

#[test]
fn a_finished_transfers_number_does_not_finish_a_collective() {
    let mut dump = dump(&[entry(30, "all_reduce", (4, 20), "scheduled")]);
    dump["pg_status"] =
        json!({"0": {"last_enqueued_collective": 4, "last_completed_collective": 20}});
    let job = load_one(dump.to_string());
    assert_eq!(ops(&job, 0), ["0 allreduce#3 8 f32 pending"]);
    assert!(job.ranks()[0].members[0].all_unfinished_listed);
}
