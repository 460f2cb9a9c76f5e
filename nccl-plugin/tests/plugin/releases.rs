//! Jobs as real NCCL releases report them: see `tests/host/release`. `tests/verdicts.sh` checks the
//! verdict on each.

use collscope_model::job::{Job, OpState, Unwatched};
use collscope_model::{OpKind, Phase, WorkResult};

use crate::host::{Run, SUCCESS, eventually, library, total};

/// Plays rank 0 to its end.
fn play(scenario: &str) -> Job {
    let run = Run::new();
    assert!(run.start_job(&library(), &format!("{scenario} 0")).finish().0, "{}", run.log());
    run.job()
}

#[test]
fn a_call_that_connected_slowly_is_one_op_like_any_other() {
    for scenario in ["connect_slow_healthy", "connect_nonblocking_healthy"] {
        let job = play(scenario);
        let rank = &job.ranks()[0];
        assert_eq!((rank.ops.len(), total(rank, |row| row.latency.count)), (14, 14));
        assert!(rank.ops.iter().zip(0..).all(|(op, seq)| op.seq == seq && op.call.algo.is_some()));
    }
}

#[test]
fn the_watchdog_reports_a_hang_while_connecting_although_nccl_does_not_flush_its_log() {
    let run = Run::new().with("NCCL_DEBUG", "WARN").with("COLLSCOPE_TIMEOUT", "300ms");
    let mut rank = run.start_job(&library(), "connect_later_stuck 0");
    let has_dump = || {
        let mut files = run.path().join("out").read_dir().unwrap().flatten();
        files.any(|file| file.path().extension().is_some_and(|it| it == "dump"))
    };
    eventually("the timeout is dumped", has_dump);
    let log = rank.finish().1;
    assert!(log.contains("allgather #12 of 4194304 f32 tagged \"connecting\" timed out"), "{log}");
}

#[test]
fn ops_that_cannot_be_timed_are_not_counted_as_dropped_samples() {
    for scenario in ["self_send_healthy", "self_send_2_31_healthy", "symmetric_group_healthy"] {
        let job = play(scenario);
        assert_eq!(total(&job.ranks()[0], |row| row.dropped), 0, "{scenario}");
    }
}

#[test]
fn a_call_for_which_nccl_reports_no_op_keeps_its_place() {
    let job = play("symmetric_2_30_healthy");
    let rank = &job.ranks()[0];
    let states: Vec<OpState> = rank.ops.iter().take(5).map(|op| op.state).collect();
    let unknown = OpState::Ended(WorkResult::Unknown);
    assert_eq!(states, [SUCCESS, unknown, unknown, unknown, SUCCESS]);
    assert_eq!((rank.ops[1].call.kind, rank.ops[1].call.count), (OpKind::AllReduce, Some(256)));
    assert_eq!(rank.members[0].unwatched, Some(Unwatched::UnreportedKernels));
}

#[test]
fn v7_gives_user_tags_and_the_phases_of_symmetric_kernels() {
    let job = play("symmetric_tagged_healthy");
    let rank = &job.ranks()[0];
    let tags: Vec<_> = rank.ops.iter().take(2).map(|op| op.call.tag.as_deref()).collect();
    assert_eq!(tags, [None, Some("77")]);
    let latency = &rank.members[0].rows[0].latency;
    let eighths = |phase: Phase| {
        Some((latency.phase_ns[phase as usize]? as f64 * 8.0 / latency.running_ns as f64).round())
    };
    assert_eq!([Phase::Ctrl, Phase::Data].map(eighths), [Some(5.0), Some(3.0)]);
}
