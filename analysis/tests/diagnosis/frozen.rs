//! A frozen rank that the launcher wakes with SIGCONT before it ends the job.

use collscope_analysis::diagnosis::{Diagnosis, Verdict, diagnose};
use collscope_model::job::{Liveness, Observation, ObservationKind, OpState, Outcome};

use crate::jobs::*;
use crate::liveness::{on_any_clocks, started};

fn freeze(job: &mut Script, rank: usize, from: f64, until: f64) {
    job.ranks[rank].frozen = ms(from).zip(ms(until));
}

/// Rank 2 froze in an allreduce that rank 0 still needed it for. It finished that once rank 0 had
/// been killed, and so looks like ranks 1 and 3.
fn woken_last() -> Script {
    let mut job = started();
    job.timed(0, TIMEOUT, 110.0, None);
    for rank in [1, 3] {
        job.timed(rank, DONE, 110.0, Some(111.0));
        job.timed(rank, TIMEOUT, 112.0, None);
    }
    job.timed(2, OpState::Late, 109.0, Some(6000.0));
    job.timed(2, PENDING, 6001.0, None);
    job.fate([0, 1, 3], Liveness::Silent, 5900.0);
    job.fate([2], Liveness::Silent, 6010.0);
    job
}

/// The job went on for a second after 5 s in which no op ended.
fn resumed() -> Script {
    let mut job = started();
    for rank in 0..4 {
        job.timed(rank, DONE, 110.0, Some(5000.0));
        job.timed(rank, DONE, 5990.0, Some(5991.0));
    }
    job.fate(0..4, Liveness::Silent, 6000.0);
    job
}

#[test]
fn the_frozen_rank_is_the_culprit_and_not_the_one_that_it_left_behind() {
    let mut job = woken_last();
    freeze(&mut job, 2, 100.0, 6000.0);
    let text = on_any_clocks(job, Verdict::DeadRank, &[2], &[]);
    assert_says(&text, &["rank 2 froze", "had no heartbeat for 5.90 s, in allreduce #10"]);
}

#[test]
fn it_is_found_by_its_ops_if_it_was_killed_before_its_next_heartbeat() {
    let mut job = woken_last();
    job.fate([2], Liveness::Silent, 100.0);
    assert_says(&on_any_clocks(job, Verdict::DeadRank, &[2], &[]), &["rank 2 froze"]);
}

#[test]
fn it_is_found_without_a_timeout_and_after_the_rings_have_wrapped() {
    let mut job = resumed();
    freeze(&mut job, 1, 100.0, 5000.0);
    (0..4).for_each(|rank| job.wrap(rank, 1));
    on_any_clocks(job, Verdict::DeadRank, &[1], &[]);
}

#[test]
fn a_job_that_was_suspended_as_a_whole_has_no_culprit() {
    let mut job = resumed();
    (0..3).for_each(|rank| freeze(&mut job, rank, 100.0, 5000.0));
    // Too short to count, but it is no witness either.
    freeze(&mut job, 3, 4200.0, 5000.0);
    job.expect(Verdict::Healthy, &[], &[]);
}

#[test]
fn nor_has_one_whose_hosts_were_suspended_one_after_another() {
    let mut job = started();
    (0..4).for_each(|rank| _ = job.timed(rank, PENDING, 110.0, None));
    job.fate([0, 1], Liveness::Silent, 60_010.0);
    (0..2).for_each(|rank| freeze(&mut job, rank, 100.0, 60_000.0));
    // These were stopped 2 s later, and killed before their next heartbeat.
    job.fate([2, 3], Liveness::Silent, 2100.0);
    assert_eq!(diagnose(&job.job()).culprits, [0u32; 0]);
}

#[test]
fn a_rank_that_was_waiting_when_it_froze_is_only_a_suspect_if_a_record_is_lost() {
    let mut job = resumed();
    freeze(&mut job, 1, 100.0, 5000.0);
    expect(&diagnose(&job.without(&[3])), Verdict::DeadRank, &[1], &[]);
    freeze(&mut job, 1, 3000.0, 5000.0);
    expect(&diagnose(&job.without(&[3])), Verdict::DeadRank, &[], &[1, 3]);
}

#[test]
fn a_freeze_that_the_job_outlived_is_not_its_fault() {
    for (liveness, end) in [(Liveness::Silent, 20_000.0), (Liveness::Exited, 6000.0)] {
        let mut job = resumed();
        freeze(&mut job, 1, 100.0, 5000.0);
        job.fate(0..4, liveness, end);
        job.expect(Verdict::Healthy, &[], &[]);
    }
}

#[test]
fn a_rank_that_issued_ops_without_a_heartbeat_was_not_frozen() {
    let mut job = resumed();
    freeze(&mut job, 1, 4900.0, 6500.0);
    job.fate(0..4, Liveness::Silent, 6600.0);
    job.expect(Verdict::Healthy, &[], &[]);
}

#[test]
fn a_waiting_rank_that_a_debugger_stops_is_not_blamed() {
    let mut job = started();
    (0..3).for_each(|rank| _ = job.timed(rank, PENDING, 110.0, None));
    job.fate(0..4, Liveness::Silent, 60_000.0);
    freeze(&mut job, 0, 30_000.0, 59_000.0);
    on_any_clocks(job, Verdict::MissingRank, &[3], &[]);
}

#[test]
fn a_rank_that_dies_soon_after_another_has_woken_makes_both_suspects() {
    let mut job = resumed();
    freeze(&mut job, 1, 100.0, 5000.0);
    job.fate(0..3, Liveness::Silent, 7000.0);
    on_any_clocks(job, Verdict::DeadRank, &[], &[1, 3]);
}

/// The diagnosis of a job whose console says that it was stopped, perhaps after a watchdog's line.
fn stopped(script: &Script, after_timeout: bool) -> Diagnosis {
    let mut job = script.job().into_builder();
    if after_timeout {
        let warning = Observation::new(ObservationKind::Timeout, "timeout on rank 0");
        job.observe(Observation { rank: Some(0), outcome: Outcome::Survived, ..warning });
    }
    let stop = Observation::new(ObservationKind::Cancelled, "the command was told to stop");
    job.observe(Observation { outcome: Outcome::Fatal, ..stop });
    diagnose(&job.finish())
}

#[test]
fn stopping_the_job_does_not_hide_a_freeze() {
    let mut job = resumed();
    expect(&stopped(&job, true), Verdict::DeadRank, &[], &[]);
    freeze(&mut job, 1, 100.0, 5000.0);
    expect(&stopped(&job, false), Verdict::DeadRank, &[1], &[]);
}

#[test]
fn a_rank_that_never_woke_is_named_if_the_stop_cannot_have_killed_it() {
    let waiting = |state, until| {
        let mut job = started();
        (0..3).for_each(|rank| job.timed(rank, state, 110.0, None).call = all_reduce().into());
        job.fate(0..3, Liveness::Silent, until);
        job.fate([3], Liveness::Silent, 100.0);
        job
    };
    // The others may have ignored the SIGTERM that ended it.
    expect(&stopped(&waiting(PENDING, 30_100.0), false), Verdict::DeadRank, &[], &[]);
    expect(&stopped(&waiting(PENDING, 60_000.0), false), Verdict::DeadRank, &[3], &[]);
    expect(&stopped(&waiting(TIMEOUT, 4000.0), true), Verdict::DeadRank, &[3], &[]);
}
