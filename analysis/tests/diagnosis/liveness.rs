//! Records with heartbeats: who died first, who was killed afterwards, and what is still running.

use collscope_analysis::diagnosis::{Verdict, diagnose};
use collscope_model::job::{Liveness, OpState};
use collscope_model::{OpKind, WorkResult};

use crate::jobs::*;

/// Four ranks that finished ten ops by 100 ms.
pub fn started() -> Script {
    let mut job = Script::new(4);
    for (op, rank) in (0..10).flat_map(|op| (0..4).map(move |rank| (f64::from(op), rank))) {
        job.timed(rank, DONE, 10.0 * op + 9.0, Some(10.0 * op + 10.0));
    }
    job
}

/// Checks the answer on one clock, and again with each rank's minutes from the others'.
#[track_caller]
pub fn on_any_clocks(
    mut job: Script,
    verdict: Verdict,
    culprits: &[u32],
    suspects: &[u32],
) -> String {
    let text = job.expect(verdict, culprits, suspects);
    [(0, 300), (1, 0), (2, 120), (3, 7)].into_iter().for_each(|(rank, by)| job.skew(rank, by));
    job.expect(verdict, culprits, suspects);
    text
}

fn time_out(job: &mut Script, ranks: impl IntoIterator<Item = u32>) {
    for rank in ranks {
        job.timed(rank, TIMEOUT, 110.0, Some(2110.0));
        job.timed(rank, TIMEOUT, 2111.0, Some(2111.0));
        job.fate([rank], Liveness::Exited, 2120.0);
    }
}

#[test]
fn a_rank_that_is_killed_only_afterwards_was_missing_and_one_that_died_first_is_dead() {
    for (last_beat, verdict) in
        [(2070.0, Verdict::MissingRank), (90.0, Verdict::DeadRank), (150.0, Verdict::DeadRank)]
    {
        let mut job = started();
        time_out(&mut job, 0..3);
        job.fate([3], Liveness::Silent, last_beat);
        assert_says(&on_any_clocks(job, verdict, &[3], &[]), &["ranks 0-2 timed out after 2.00 s"]);
    }
}

#[test]
fn a_rank_that_froze_inside_the_op_is_dead() {
    let mut job = started();
    time_out(&mut job, [0, 2, 3]);
    job.timed(1, OpState::Started, 108.0, None);
    job.fate([1], Liveness::Silent, 100.0);
    assert_says(&on_any_clocks(job, Verdict::DeadRank, &[1], &[]), &["rank 1 died or froze in"]);
}

#[test]
fn a_waiting_rank_that_the_launcher_kills_is_not_blamed() {
    let mut job = started();
    time_out(&mut job, [0]);
    for rank in [1, 2] {
        job.timed(rank, PENDING, 115.0, None);
    }
    job.fate(1..4, Liveness::Silent, 2080.0);
    on_any_clocks(job, Verdict::MissingRank, &[3], &[]);
}

#[test]
fn a_death_that_is_noticed_at_once_is_told_from_the_kills_that_follow() {
    let mut job = started();
    for rank in [0, 1] {
        job.timed(rank, ERROR, 105.0, Some(112.0)).waiting_on = Some(2);
    }
    job.fate([0, 1], Liveness::Exited, 113.0);
    job.fate([2], Liveness::Silent, 100.0);
    job.fate([3], Liveness::Silent, 400.0);
    on_any_clocks(job.clone(), Verdict::DeadRank, &[2], &[]);

    // Heartbeats cannot order these two, but the library named one.
    job.fate([3], Liveness::Silent, 80.0);
    on_any_clocks(job.clone(), Verdict::DeadRank, &[2], &[3]);

    (0..2).for_each(|rank| job.ranks[rank].ops[10].waiting_on = None);
    on_any_clocks(job, Verdict::DeadRank, &[], &[2, 3]);
}

#[test]
fn dumps_written_on_an_error_name_the_peer_that_wrote_none() {
    let mut job = started();
    for rank in [0, 1] {
        job.timed(rank, ERROR, 105.0, Some(112.0)).waiting_on = Some(2);
    }
    job.fate(0..4, Liveness::Unknown, 120.0);
    job.ranks.iter_mut().for_each(|rank| rank.may_be_stale = true);
    expect(&diagnose(&job.without(&[2])), Verdict::DeadRank, &[2], &[]);
}

#[test]
fn a_rank_that_exits_early_is_missing_although_its_peers_fail_before_it_is_gone() {
    let mut job = started();
    for rank in 0..3 {
        job.timed(rank, ERROR, 105.0, Some(112.0));
    }
    job.fate(0..4, Liveness::Exited, 120.0);
    on_any_clocks(job, Verdict::MissingRank, &[3], &[]);
}

#[test]
fn a_rank_that_comes_after_the_timeout_was_missing() {
    let mut job = started();
    time_out(&mut job, 0..3);
    job.timed(3, TIMEOUT, 5000.0, Some(5000.1));
    job.fate([3], Liveness::Exited, 5010.0);
    assert_says(
        &on_any_clocks(job, Verdict::MissingRank, &[3], &[]),
        &["only after others had given up"],
    );
}

#[test]
fn a_mismatch_that_fails_the_op_everywhere_is_still_voted_on() {
    let mut job = started();
    for (rank, begin) in [(0, 101.0), (1, 102.0), (2, 150.0), (3, 160.0)] {
        let op =
            job.op(rank, WORLD, call(OpKind::AllReduce, if rank == 1 { 512 } else { 256 }), ERROR);
        (op.begin, op.end) = (ms(begin), ms(begin + 1.0));
        // What a rank calls while it cleans up says nothing.
        job.op(rank, WORLD, call(OpKind::Reduce, rank.into()), ERROR).begin = ms(170.0);
    }
    job.fate(0..4, Liveness::Exited, 200.0);
    on_any_clocks(job, Verdict::Mismatch, &[1], &[]);
}

#[test]
fn a_rank_that_drops_the_op_and_ends_is_dead() {
    let mut job = started();
    time_out(&mut job, 1..4);
    job.timed(0, OpState::Ended(WorkResult::Unknown), 109.0, Some(111.0));
    job.fate([0], Liveness::Exited, 115.0);
    on_any_clocks(job, Verdict::DeadRank, &[0], &[]);
}

#[test]
fn a_rank_that_drops_the_op_and_goes_on_is_named_and_the_op_shown() {
    let mut job = started();
    time_out(&mut job, 1..4);
    job.timed(0, OpState::Ended(WorkResult::Unknown), 109.0, Some(111.0));
    job.fate([0], Liveness::Alive, 2200.0);
    let text = on_any_clocks(job, Verdict::MissingRank, &[0], &[]);
    assert_says(&text, &["rank 0 dropped allreduce #10", "dropped_op: rank 0"]);
}

#[test]
fn ranks_are_described_as_they_were_before_the_launcher_ended_them() {
    for end in [Liveness::Silent, Liveness::Exited] {
        let mut job = started();
        time_out(&mut job, [0]);
        [1, 2].into_iter().for_each(|rank| _ = job.timed(rank, ERROR, 112.0, Some(2150.0)));
        job.fate(1..4, end, 2200.0);
        let text = job.expect(Verdict::MissingRank, &[3], &[]);
        assert_says(&text, &["ranks 1-2 have waited 2.04 s", "; was alive, and in no collective"]);
    }
}

#[test]
fn ops_dropped_without_a_result_are_not_health() {
    let mut job = started();
    for rank in 0..4 {
        job.timed(rank, OpState::Ended(WorkResult::Unknown), 109.0, Some(111.0));
    }
    job.fate(0..4, Liveness::Exited, 115.0);
    on_any_clocks(job, Verdict::Inconclusive, &[], &[]);
}

#[test]
fn a_live_job_read_rank_by_rank_is_running() {
    let mut job = started();
    job.ranks[0].ops.truncate(7);
    job.ranks[0].ops[6].state = PENDING;
    job.ranks[1].ops[9].state = PENDING;
    job.timed(3, PENDING, 109.0, None);
    for (rank, read) in [(0, 69.5), (1, 99.5), (2, 104.0), (3, 109.5)] {
        job.fate([rank], Liveness::Alive, read);
    }
    let text = on_any_clocks(job, Verdict::Running, &[], &[]);
    assert!(!text.contains("stale_record"), "{text}");
}

#[test]
fn a_live_job_is_hung_once_the_wait_is_long_for_it() {
    let waited = |usual: f64, wait: f64| {
        let mut job = started();
        for (op, rank) in (0..3).flat_map(|op| (0..4).map(move |rank| (f64::from(op), rank))) {
            job.timed(rank, DONE, 200.0 + op * usual, Some(200.0 + (op + 1.0) * usual));
        }
        let onset = 200.0 + 3.0 * usual;
        (0..3).for_each(|rank| job.op(rank, WORLD, all_reduce(), PENDING).begin = ms(onset));
        job.fate(0..4, Liveness::Alive, onset + wait);
        diagnose(&job.job()).verdict
    };
    assert_eq!(waited(1.0, 500.0), Verdict::Running);
    assert_eq!(waited(1.0, 1500.0), Verdict::MissingRank);
    assert_eq!(waited(5000.0, 6000.0), Verdict::Running);
    assert_eq!(waited(5000.0, 12_000.0), Verdict::MissingRank);
}

#[test]
fn a_healthy_job_that_is_killed_all_at_once_blames_nobody() {
    let mut job = started();
    for rank in [0, 1] {
        job.timed(rank, PENDING, 105.0, None);
    }
    for (rank, beat) in [(0, 60.0), (1, 108.0), (2, 75.0), (3, 110.0)] {
        job.fate([rank], Liveness::Silent, beat);
    }
    on_any_clocks(job, Verdict::Inconclusive, &[], &[]);
}

#[test]
fn a_stale_snapshot_is_no_evidence_about_later_ops() {
    let mut job = started();
    time_out(&mut job, 0..2);
    job.fate([2], Liveness::Silent, 101.0);
    job.ranks[2].may_be_stale = true;
    job.fate([3], Liveness::Alive, 2500.0);
    on_any_clocks(job.clone(), Verdict::MissingRank, &[3], &[]);

    time_out(&mut job, [3]);
    on_any_clocks(job, Verdict::Inconclusive, &[], &[2]);
}

#[test]
fn a_rank_whose_snapshots_ceased_is_dead_if_the_library_says_so_or_it_has_long_been_silent() {
    let cases = [
        (ERROR, 120.0, Verdict::DeadRank),
        (TIMEOUT, 600_000.0, Verdict::DeadRank),
        (TIMEOUT, 2110.0, Verdict::Inconclusive),
    ];
    for (state, gave_up, verdict) in cases {
        let mut job = started();
        for rank in 0..3 {
            job.timed(rank, state, 110.0, Some(gave_up)).waiting_on = Some(3);
        }
        job.fate(0..3, Liveness::Exited, gave_up + 5.0);
        job.fate([3], Liveness::Silent, 41.0);
        job.ranks[3].ops.truncate(4);
        job.ranks[3].may_be_stale = true;
        let (culprits, suspects) = [3].split_at(usize::from(verdict.is_fault()));
        on_any_clocks(job, verdict, culprits, suspects);
    }
}

#[test]
fn dumps_taken_on_request_of_a_moving_job_show_it_running() {
    let mut job = started();
    job.ranks[0].ops.truncate(5);
    job.timed(3, PENDING, 109.0, None);
    for (rank, taken) in [(0, 52.0), (1, 102.0), (2, 108.0), (3, 109.5)] {
        job.fate([rank], Liveness::Unknown, taken);
        job.ranks[rank as usize].may_be_stale = true;
    }
    on_any_clocks(job, Verdict::Running, &[], &[]);
}

#[test]
fn a_copy_of_a_record_from_earlier_in_the_run_does_not_look_like_a_death() {
    let mut job = started();
    job.fate(0..4, Liveness::Exited, 110.0);
    job.ranks[1].ops.truncate(4);
    job.fate([1], Liveness::Silent, 41.0);
    assert_says(&on_any_clocks(job, Verdict::Inconclusive, &[], &[]), &["stale_record: rank 1"]);
}

#[test]
fn a_rank_left_in_an_op_that_its_peers_finished_is_stalled() {
    let mut job = started();
    time_out(&mut job, [0, 1, 3]);
    (job.ranks[2].ops[9].state, job.ranks[2].ops[9].end) = (TIMEOUT, ms(2099.0));
    job.fate([2], Liveness::Alive, 2200.0);
    on_any_clocks(job, Verdict::StalledRank, &[2], &[]);
}

#[test]
fn when_all_are_stuck_the_peer_that_they_wait_on_is_a_suspect() {
    let mut job = started();
    for (rank, peer) in [(0, Some(3)), (1, None), (2, Some(1)), (3, Some(2))] {
        job.timed(rank, TIMEOUT, 110.0, Some(2110.0)).waiting_on = peer;
    }
    job.fate(0..4, Liveness::Alive, 2200.0);
    on_any_clocks(job, Verdict::AllStuck, &[], &[1]);
}

#[test]
fn ops_that_finish_after_their_timeout_are_a_remark() {
    let mut job = started();
    for rank in 0..4 {
        job.timed(rank, OpState::Late, 110.0, Some(3000.0));
    }
    job.fate(0..4, Liveness::Exited, 3010.0);
    assert_says(&job.expect(Verdict::Healthy, &[], &[]), &["finished_late: ranks 0-3"]);
}
