//! Lateness: persistent, periodic, inherited, or only noise.

use collscope_analysis::diagnosis::{Verdict, diagnose, lateness};
use collscope_model::OpKind;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::jobs::*;

/// Ranks that compute for 10 ms plus `delay(rank, op)` before each op, which then takes 1 ms.
pub fn job(ranks: u32, ops: u32, mut delay: impl FnMut(u32, u32) -> f64) -> Script {
    let (mut job, mut now) = (Script::new(ranks), 0.0);
    for op in 0..ops {
        let arrivals: Vec<f64> = (0..ranks).map(|rank| now + 10.0 + delay(rank, op)).collect();
        now = arrivals.iter().copied().fold(0.0, f64::max) + 1.0;
        for (rank, &arrival) in (0..).zip(&arrivals) {
            job.timed(rank, DONE, arrival, Some(now));
        }
    }
    job
}

fn when(late: bool, by: f64) -> f64 {
    if late { by } else { 0.0 }
}

#[test]
fn the_cost_is_stated_and_must_pass_a_tenth_of_the_time() {
    let text = job(4, 101, |rank, _| when(rank == 2, 11.0)).expect(Verdict::Straggler, &[2], &[]);
    assert_says(&text, &["costs 50% of the time (1.10 s of 2.20 s)", "late in 100 of 100 ops"]);
    job(4, 101, |rank, _| when(rank == 2, 1.4)).expect(Verdict::Straggler, &[2], &[]);
    job(4, 101, |rank, _| when(rank == 2, 1.1)).expect(Verdict::Healthy, &[], &[]);
}

#[test]
fn a_short_run_shows_a_straggler_only_if_it_is_late_every_time_or_loses_much() {
    job(4, 20, |rank, _| when(rank == 2, 2.0)).expect(Verdict::Straggler, &[2], &[]);
    job(4, 20, |rank, op| when(rank == 2 && op != 7, 2.0)).expect(Verdict::Healthy, &[], &[]);
    job(4, 20, |rank, op| when(rank == 2 && op != 7, 9.0)).expect(Verdict::Straggler, &[2], &[]);
}

#[test]
fn one_of_two_ranks_or_half_of_many_can_be_late() {
    job(2, 12, |rank, _| when(rank == 0, 20.0)).expect(Verdict::Straggler, &[0], &[]);
    job(8, 12, |rank, _| when(rank >= 4, 20.0)).expect(Verdict::Straggler, &[4, 5, 6, 7], &[]);
}

#[test]
fn clock_offsets_neither_create_nor_hide_a_straggler() {
    for (delay, verdict, culprits) in
        [(0.0, Verdict::Healthy, &[][..]), (20.0, Verdict::Straggler, &[1])]
    {
        let mut job = job(4, 40, |rank, _| when(rank == 1, delay));
        [0, 2, 3].into_iter().for_each(|rank| job.skew(rank, u64::from(rank) + 1));
        job.expect(verdict, culprits, &[]);
    }
}

#[test]
fn lateness_once_a_step_counts_but_one_long_pause_does_not() {
    job(4, 400, |rank, op| when(rank == 3 && op % 10 == 5, 100.0)).expect(
        Verdict::Straggler,
        &[3],
        &[],
    );
    job(4, 400, |rank, op| when(rank == 3 && op == 200, 9000.0)).expect(Verdict::Healthy, &[], &[]);
    job(4, 400, |rank, op| when(rank == op / 100, 50.0)).expect(Verdict::Healthy, &[], &[]);
}

#[test]
fn noise_raises_no_alarm() {
    for seed in 0..200 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (ranks, ops) = (rng.random_range(2..9), rng.random_range(16..200));
        let noisy = job(ranks, ops, |_, _| -8.0 * rng.random_range(1e-9..1.0f64).ln());
        assert_eq!(diagnose(&noisy.job()).verdict, Verdict::Healthy, "seed {seed}");
    }
}

#[test]
fn a_rank_that_is_late_from_waiting_for_the_straggler_is_not_one() {
    let mut job = Script::new(4);
    let tensor = [job.comm("tp0", [0, 1]), job.comm("tp1", [2, 3])];
    for start in (0..40).map(|step| f64::from(step) * 42.0) {
        for rank in 0..4 {
            let left = start + if rank < 2 { 31.0 } else { 11.0 };
            let op = job.op(rank, tensor[rank as usize / 2], all_reduce(), DONE);
            (op.begin, op.end) = (ms(start + 10.0 + when(rank == 1, 20.0)), ms(left));
            job.timed(rank, DONE, left + 10.0, Some(start + 42.0));
        }
    }
    // The one delay makes it late on both communicators, but is lost once a step.
    assert_says(&job.expect(Verdict::Straggler, &[1], &[]), &["costs 48% of the time (780 ms"]);
    let rows = lateness(&job.job());
    let mean_ms = |comm, rank| {
        rows.iter()
            .find(|row| (row.comm, row.rank) == (comm, rank))
            .map(|row| (row.mean_ns + 500_000) / 1_000_000)
    };
    assert_eq!([0, 1, 2].map(|rank| mean_ms(WORLD, rank)), [Some(20), Some(20), Some(0)]);
    assert_eq!([0, 1, 2].map(|rank| mean_ms(tensor[0], rank)), [Some(0), Some(20), None]);
}

#[test]
fn a_host_that_runs_less_far_ahead_is_not_late() {
    let mut job = Script::new(4);
    for (op, rank) in (0..100).flat_map(|op| (0..4).map(move |rank| (f64::from(op), rank))) {
        let ahead = if rank == 0 { 20.0 } else { 200.0 };
        job.timed(rank, DONE, 1000.0 + 10.0 * op - ahead, Some(1000.0 + 10.0 * op)).end_observed =
            true;
    }
    job.expect(Verdict::Healthy, &[], &[]);
}

#[test]
fn without_durations_lateness_is_only_apparent() {
    let mut job = job(4, 40, |rank, _| when(rank == 1, 50.0));
    job.ranks.iter_mut().flat_map(|rank| &mut rank.ops).for_each(|op| op.end = None);
    assert_says(&job.expect(Verdict::Healthy, &[], &[]), &["apparent_lateness: rank 1"]);
}

#[test]
fn lateness_below_the_threshold_still_says_whose_it_mostly_is() {
    let light = job(4, 400, |rank, op| when(rank == 3 && op % 10 == 5, 25.0));
    assert_says(&light.expect(Verdict::Healthy, &[], &[]), &["mostly rank 3"]);
    let shared = job(4, 400, |rank, op| when(rank == op % 4, 25.0));
    assert_says(&shared.expect(Verdict::Healthy, &[], &[]), &["not always the same"]);
}

#[test]
fn a_wait_that_a_broadcast_takes_up_still_counts() {
    for (delay, verdict, culprits) in
        [(0.0, Verdict::Healthy, &[][..]), (20.0, Verdict::Straggler, &[0])]
    {
        let mut job = Script::new(4);
        for (step, rank) in (0..40).flat_map(|step| (0..4).map(move |rank| (step, rank))) {
            let start = f64::from(step) * (22.0 + delay);
            let sent = start + 11.0 + delay;
            let op = job.op(rank, WORLD, with_peer(call(OpKind::Broadcast, 8), 0), DONE);
            (op.begin, op.end) = (ms(start + 10.0 + when(rank == 0, delay)), ms(sent));
            job.timed(rank, DONE, sent + 10.0, Some(sent + 11.0));
        }
        job.expect(verdict, culprits, &[]);
    }
}
