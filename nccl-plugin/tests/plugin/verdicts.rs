//! The diagnosis of jobs with a scripted fault.

use collscope_analysis::diagnosis::{Verdict, diagnose};
use collscope_model::WorkResult;
use collscope_model::job::OpState;

use crate::host::{Idle, Run, SUCCESS, VERSIONS, assert_about, assert_verdict, eventually};

/// Ranks that wait in op 50, and rank 2, which never issues it.
fn without_rank_2(rank: u32) -> String {
    format!("-n 4 -r {rank} {} 50", if rank == 2 { "-m" } else { "-s" })
}

#[test]
fn a_job_without_faults_is_healthy() {
    assert_verdict(&Run::new().ranks("-k 3000", (0, "")), Verdict::Healthy, &[]);
}

#[test]
fn the_missing_rank_is_named() {
    for version in VERSIONS {
        let job = Run::new().ranks(&format!("-v {version} -s 50"), (2, "-m 50"));
        assert_verdict(&job, Verdict::MissingRank, &[2]);
    }
}

#[test]
fn the_stalled_rank_is_named() {
    let job = Run::new().hung_ranks("-k 3001", (1, "-s 3000"));
    assert_verdict(&job, Verdict::StalledRank, &[1]);
    assert!(job.ranks()[1].ops.last().unwrap().started.is_some());
}

#[test]
fn an_op_that_has_waited_stays_unfinished_when_its_communicator_is_destroyed() {
    let run = Run::new();
    run.host("-s 5 -w 1500");
    assert_eq!(run.only_rank().ops[5].state, OpState::Started);
}

#[test]
fn nobody_is_blamed_when_all_are_stuck() {
    assert_verdict(&Run::new().hung_ranks("-s 50", (0, "")), Verdict::AllStuck, &[]);
}

#[test]
fn the_late_rank_and_its_cost_come_from_the_gpus_times_at_any_weight() {
    for line in ["COLLSCOPE_SAMPLING_WEIGHT=100 -k 3000", "-k 200 -p 300"] {
        let job = Run::new().ranks(line, (3, "-a 44000"));
        assert_verdict(&job, Verdict::Straggler, &[3]);
        let saving_ms = diagnose(&job).savings[0].saving_ms;
        assert_about(saving_ms.map(|ms| (ms * 1e6) as u64), 44_000);
        let summary = diagnose(&job).findings.remove(0).summary;
        assert!(summary.contains("40%"), "{summary}");
    }
}

#[test]
fn a_different_size_is_a_mismatch() {
    assert_verdict(&Run::new().ranks("-s 0", (1, "-b 64")), Verdict::Mismatch, &[1]);
}

#[test]
fn a_stall_in_a_small_communicator_names_the_global_rank() {
    let job = Run::new().hung_ranks("-S comms -k 10", (3, "-s 9"));
    assert_verdict(&job, Verdict::StalledRank, &[3]);
}

#[test]
fn a_stalled_receive_does_not_hold_up_the_rest_of_its_group() {
    for version in [4, 6] {
        let job = Run::new().hung_ranks(&format!("-v {version} -S ring -k 10"), (2, "-s 9"));
        assert_verdict(&job, Verdict::StalledRank, &[2]);
    }
}

#[test]
fn sends_that_wait_for_each_other_are_a_deadlock() {
    for version in VERSIONS {
        let run = Run::new();
        let line = format!("COLLSCOPE_TIMEOUT=100ms -v {version} -S head-to-head -n 2");
        let _ranks = [0, 1].map(|rank| run.start(&format!("{line} -r {rank}")));
        let found = diagnose(&run.job_after_timeouts());
        assert_eq!(found.verdict, Verdict::Deadlock, "{found}");
    }
}

#[test]
fn the_watchdog_reports_a_live_hang_and_leaves_the_job_alone() {
    let run = Run::new().with("COLLSCOPE_TIMEOUT", "1s");
    let mut ranks: Vec<Idle> = [2, 0, 1, 3].map(|rank| run.start(&without_rank_2(rank))).into();
    let timed_out = OpState::Ended(WorkResult::Timeout);
    eventually("the waiting ranks time out", || {
        run.job().ranks().iter().filter(|rank| rank.ops.last().unwrap().state == timed_out).count()
            == 3
    });
    assert_verdict(&run.job(), Verdict::MissingRank, &[2]);
    eventually("the log names the rank", || run.log().contains("rank 2 never issued"));
    assert!(ranks.iter_mut().all(Idle::is_alive));
}

#[test]
fn records_outlive_killed_processes() {
    let run = Run::new();
    drop(run.start(&without_rank_2(2)));
    let _waiting = [0, 1, 3].map(|rank| run.start(&without_rank_2(rank)));
    eventually("the rank is missed", || diagnose(&run.job()).verdict == Verdict::DeadRank);
    assert_verdict(&run.job(), Verdict::DeadRank, &[2]);
    assert_eq!(run.job().ranks()[2].ops.len(), 50);
}

#[test]
fn an_idle_jobs_last_transfers_end_without_finalize() {
    let run = Run::new();
    let _rank = run.start("-v 4 -S ring -k 3");
    eventually("all have ended", || run.only_rank().ops.iter().all(|op| op.state == SUCCESS));
    assert_about(run.only_rank().ops[8].running_ns(), 100_000);
}

#[test]
fn a_watched_communicator_does_not_vouch_for_an_unwatched_one() {
    let job = Run::new().ranks("-v 6 -S half-watched -k 5 -e", (0, ""));
    assert_verdict(&job, Verdict::Inconclusive, &[]);
    assert!(diagnose(&job).to_string().contains("use NCCL 2.31"));
}

#[test]
fn a_rank_that_may_have_waited_in_unwatched_ops_is_no_straggler() {
    let job = Run::new().ranks("-v 6 -S half-watched -k 3000", (3, "-a 44000"));
    assert_verdict(&job, Verdict::Healthy, &[]);
}

#[test]
fn enqueues_alone_are_neither_hung_nor_healthy() {
    for version in VERSIONS {
        let run = Run::new().with("COLLSCOPE_KERNEL_EVENTS", "false");
        let job = run.ranks(&format!("-v {version} -k 100"), (0, ""));
        assert_verdict(&job, Verdict::Inconclusive, &[]);
        assert!(diagnose(&job).to_string().contains("kernel_events"));
    }
}

#[test]
fn enqueues_alone_still_show_a_mismatch_and_a_missing_rank() {
    let run = || Run::new().with("COLLSCOPE_KERNEL_EVENTS", "false");
    assert_verdict(&run().ranks("-k 10", (1, "-f AllGather")), Verdict::Mismatch, &[1]);
    assert_verdict(&run().ranks("-s 50", (2, "-m 50")), Verdict::MissingRank, &[2]);
}

#[test]
fn replays_that_only_some_ranks_hear_of_put_none_out_of_step() {
    let run = Run::new().with("COLLSCOPE_KERNEL_EVENTS", "false");
    let job = run.ranks("-S graph -k 10 -x 1", (0, ""));
    assert!(job.ranks().iter().all(|rank| rank.ops.len() == 10));
    assert_verdict(&job, Verdict::Inconclusive, &[]);
}
