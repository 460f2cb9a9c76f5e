//! Other people's files, which are not in the repository. `OUTSIDE_CASES` names their folder.

use std::path::PathBuf;

use collscope_model::Job;
use collscope_model::job::{History, Liveness};

use crate::support::*;

fn outside(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("OUTSIDE_CASES").expect("OUTSIDE_CASES is not set")).join(path)
}

fn excerpt(name: &str) -> Job {
    load(&outside("log-excerpts").join(name))
}

fn pids(job: &Job) -> Vec<u32> {
    job.ranks().iter().map(|rank| rank.pid.unwrap()).collect()
}

#[test]
#[ignore = "needs OUTSIDE_CASES"]
fn every_excerpt_parses() {
    let mut excerpts = list(&outside("log-excerpts"));
    excerpts.retain(|path| !path.ends_with("SOURCES.md"));
    assert!(excerpts.len() >= 13);
    for path in excerpts {
        let job = load(&path);
        let is_fault =
            |warning: &&String| warning.contains("damaged") || warning.contains("parsed");
        assert_eq!(job.warnings().iter().find(is_fault), None);
    }
}

#[test]
#[ignore = "needs OUTSIDE_CASES"]
fn watchdog_excerpts_give_the_right_values() {
    let job = excerpt("deepspeed_7533_dump_signal.log");
    assert_eq!((ops(&job, 2).len(), progress(&job, 2, "0")), (0, (Some(460_631), Some(460_630))));
    assert_eq!(ops(&job, 7), ["0 allreduce#460630 1 timeout"]);
    assert!(job.rank(6).is_none());

    let job = excerpt("lmmr1_67_ray_dedup.log");
    assert_eq!(
        (ops(&job, 9), members(&job, "2")),
        (vec!["2 other#876318 timeout".into()], vec![-1, 9])
    );
    assert_warns(&job, &["RAY_DEDUP_LOGS"]);

    let job = excerpt("openr1_620_hard_wrapped.log");
    assert_eq!([ops(&job, 2), ops(&job, 3)], [["0 broadcast#3 112 timeout"]; 2]);

    let job = excerpt("pytorch_118369_progress_bar.log");
    let numbers: Vec<_> =
        job.ranks().iter().map(|rank| (rank.identified, rank.ops[0].op_count.unwrap())).collect();
    assert_eq!(numbers, [(false, 96_117), (false, 96_120), (false, 64_088)]);

    let job = excerpt("verl_1309_local_vs_global_rank.log");
    assert_eq!(
        (ops(&job, 15), members(&job, "20")),
        (vec!["20 broadcast#2 1 timeout".into()], vec![-1, 15])
    );
    assert_eq!(
        (job.comms()[0].label(), job.ranks()[0].host.as_deref()),
        ("mesh_tp", Some("node0"))
    );

    let job = excerpt("vllm_6042_ray_colour.log");
    assert_eq!(
        (ops(&job, 1), pids(&job)),
        (vec!["1 gather#158045 2867200 timeout".into()], vec![4009])
    );
}

#[test]
#[ignore = "needs OUTSIDE_CASES"]
fn nccl_excerpts_give_the_right_values() {
    let job = excerpt("nccl_1238_opcount_zero.log");
    assert_eq!(
        ops(&job, 0),
        [0, 1, 2].map(|n| format!("1-ranks#1 allreduce#{n} 33554432 f32 sum unknown"))
    );

    let job = excerpt("nccl_147_interleaved.log");
    assert_eq!(pids(&job), [32619, 32629, 32625, 32615, 32617]);
    let counts: Vec<_> =
        job.ranks().iter().flat_map(|rank| &rank.ops).map(|op| op.call.count.unwrap()).collect();
    assert_eq!(counts, [25_503_912, 53, 53, 25_503_912, 53]);

    let job = excerpt("nccl_584_sendrecv.log");
    let expected =
        ["1 send#0 2420736 f32 @0", "1 send#1 2420736 f32 @0", "2 recv#0 2420736 f32 @1"];
    assert_eq!(ops(&job, 0), expected.map(|op| format!("2-ranks#{op} unknown")));
    assert_eq!(job.ranks()[0].ops[1].op_count, Some(0xd62));
    assert_eq!(job.ranks()[0].members[0].history, History::Window);

    let job = excerpt("nccltests_117_call_trace.log");
    assert_eq!(ops(&job, 0), ["0x6394b9eeaad4d0af broadcast#0 8 i8 @0 g1 unknown"]);
    assert_eq!(job.world_size(), Some(4));

    let job = excerpt("rccl_2.27_acc_with_init.log");
    assert_eq!(
        ops(&job, 1),
        [0, 1].map(|n| format!("0xcde2ea451c75c2ba allreduce#{n} 1 f32 sum done"))
    );
    assert_eq!((pids(&job), verdict(&job)), (vec![829_507, 829_508], "healthy []".into()));

    let job = excerpt("rccl_one_process_many_ranks.log");
    assert_eq!(all_ops(&job), [["8-ranks#1 allreduce#0 268435456 f16 sum unknown"]; 3]);
    assert_eq!((pids(&job), job.ranks()[2].device), (vec![54466; 3], None));
}

#[test]
#[ignore = "needs OUTSIDE_CASES"]
fn the_rccl_sample_gives_the_right_values() {
    let job = excerpt("log.1085917.node0.json");
    assert_eq!(pids(&job), [1_085_917; 4]);
    let devices: Vec<_> =
        job.ranks().iter().map(|rank| (rank.device.unwrap(), rank.identified)).collect();
    // The sample is abridged: it gives ranks 6 and 7 in a communicator of 4.
    assert_eq!(devices, [(0, true), (1, true), (6, false), (7, false)]);
    assert_eq!(
        events(&job.ranks()[1])[1],
        "0 CommSplit { parent: 0, color: Some(0), key: 1, member: Some(1) }"
    );
    assert_eq!(
        events(&job.ranks()[2])[1],
        "0 CommSplit { parent: 0, color: None, key: 6, member: None }"
    );
    assert!(job.ranks().iter().all(|rank| rank.liveness == Liveness::Exited));
}

#[test]
#[ignore = "needs OUTSIDE_CASES"]
fn real_nccl_dumps_of_unfinished_entries_give_the_right_values() {
    let job = load(&outside("megatron-nccl/lock_gil_1st"));
    assert_eq!((job.ranks().len(), job.records(), job.warnings()), (16, 142, &[][..]));
    assert_eq!(ops(&job, 0)[2], "0 recv#0 10485760 bf16 @8 pending");
    assert_eq!(members(&job, "37"), [8, 9, 10, 11]);
    // Rank 9 has no entries, so only the order of its groups ties them to their statuses.
    assert_eq!(progress(&job, 9, "72"), (Some(45_264), Some(45_264)));
    assert_eq!(progress(&job, 8, "72"), (Some(45_267), Some(45_264)));
    assert_eq!(progress(&job, 9, "42"), (None, None));
}

#[test]
#[ignore = "needs OUTSIDE_CASES"]
fn a_real_pipelines_heavy_stage_costs_what_its_authors_found() {
    let job = load(&outside("pipeline-heavy-stage/ops.jsonl.gz"));
    let diagnosis = collscope_analysis::diagnosis::diagnose(&job);
    assert_eq!((&diagnosis.culprits[..], diagnosis.onset_step), (&[6, 7][..], None), "{diagnosis}");
    assert!((diagnosis.slowdown.unwrap() / 1.179 - 1.0).abs() < 0.1, "{diagnosis}");
}
