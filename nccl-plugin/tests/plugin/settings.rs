//! Settings, the default folder and the log.

use std::fs;

use collscope_model::WorkResult;
use collscope_model::job::OpState;

use crate::host::{Run, total};

#[test]
fn the_default_folder_is_named_for_the_job_and_logged() {
    for (variables, folder) in [
        ("", "collscope-c0ffee"),
        ("SLURM_JOB_ID=4711", "collscope-4711"),
        ("SLURM_JOB_ID=4711 SLURM_STEP_ID=2 SLURM_PROCID=0", "collscope-4711.2"),
        ("RANK=0 WORLD_SIZE=8 LOCAL_RANK=0 TORCHELASTIC_RUN_ID=llama", "collscope-llama"),
        ("COLLSCOPE_RUN_ID=a/b", "collscope-a_b"),
    ] {
        let run = Run::without_dir();
        let log = run.host(&format!("{variables} -k 5 -l")).stderr;
        assert!(log.starts_with("[3/0x4001 ") && log.contains(&format!("/{folder};")), "{log}");
        assert_eq!(run.job_in(folder).records(), 5);
    }
}

#[test]
fn a_good_run_prints_nothing_of_its_own() {
    assert_eq!(Run::new().host("-k 5").stderr, "");
}

#[test]
fn a_bad_setting_warns_once_and_falls_back() {
    let run = Run::new().with("COLLSCOPE_SAMPLING_WEIGHT", "1O0%s%n");
    let unasked = run.host("-k 5").stderr;
    assert_eq!(total(&run.only_rank(), |row| row.samples), 5);
    let through_nccl = run.host("NCCL_DEBUG=WARN -k 5 -l").stderr;
    for log in [&unasked, &through_nccl] {
        assert_eq!(log.matches("COLLSCOPE_SAMPLING_WEIGHT=\"1O0%s%n\"").count(), 1, "{log}");
    }
    assert!(through_nccl.lines().any(|line| line.starts_with("[2/") && line.contains("1O0")));
}

#[test]
fn a_folder_that_cannot_be_made_is_only_a_warning() {
    let run = Run::new();
    fs::write(run.path().join("out"), "a file").unwrap();
    let log = run.host("-k 5").stderr;
    assert!(log.contains("/out"), "{log}");
}

#[test]
fn ctrans_variable_sets_the_weight() {
    let run = Run::new().with("NCCL_CTRAN_ALGO_PROFILING_SAMPLING_WEIGHT", "100");
    run.host("-k 1000");
    let rank = run.only_rank();
    assert_eq!([total(&rank, |row| row.ops), total(&rank, |row| row.latency.count)], [1000, 10]);
}

#[test]
fn disabled_it_asks_for_no_events_and_writes_nothing() {
    let run = Run::without_dir().with("COLLSCOPE_ENABLE", "false");
    assert_eq!(run.host("-k 5").value("mask"), "0");
    assert_eq!(fs::read_dir(run.path()).unwrap().count(), 0);
}

#[test]
fn without_kernel_events_ops_are_counted_and_have_no_result() {
    let run = Run::new().with("COLLSCOPE_KERNEL_EVENTS", "false");
    let printed = run.host("-k 5000");
    assert_eq!((printed.value("mask"), &*printed.stderr), ("0x6", ""));
    let rank = run.only_rank();
    assert!(rank.ops.iter().all(|op| op.state == OpState::Ended(WorkResult::Unknown)));
    assert_eq!(total(&rank, |row| row.ops), 5000);
    assert_eq!(total(&rank, |row| row.samples + row.dropped + row.latency.count), 0);
}

#[test]
fn kernel_events_stay_off_where_a_broadcast_would_make_them_hang_the_job() {
    let printed = Run::new().host("NCCL_ALLGATHERV_ENABLE=1 -v 6 -k 5");
    assert_eq!(printed.value("mask"), "0x6");
    assert!(printed.stderr.contains("NCCL_ALLGATHERV_ENABLE=0"), "{}", printed.stderr);
    assert_eq!(Run::new().host("NCCL_ALLGATHERV_ENABLE=1 -v 5 -k 5").value("mask"), "0x46");
}

#[test]
fn nccl_2_27_is_asked_for_kernel_events_only_if_the_user_says_so() {
    let printed = Run::without_dir().host("-v 4 -k 5");
    assert_eq!(printed.value("mask"), "0x6");
    assert!(printed.stderr.contains("COLLSCOPE_KERNEL_EVENTS=true"), "{}", printed.stderr);
    let asked = Run::without_dir().host("COLLSCOPE_KERNEL_EVENTS=true -v 4 -k 5");
    assert_eq!(asked.value("mask"), "0x46");
}

#[test]
fn machines_whose_torchrun_has_restarted_apart_share_the_default_folder() {
    let run = Run::without_dir().with("TORCHELASTIC_RUN_ID", "llama").with("WORLD_SIZE", "2");
    for rank in 0..2 {
        let machine = format!("RANK={rank} LOCAL_RANK=0 TORCHELASTIC_RESTART_COUNT={rank}");
        run.host(&format!("{machine} -n 2 -r {rank} -k 5"));
    }
    assert_eq!(run.job_in("collscope-llama").records(), 10);
}
