//! `check_calls`: whether the calls would run, whatever became of them.

use collscope_analysis::diagnosis::{Verdict, check_calls};
use collscope_model::OpKind;

use crate::jobs::*;

#[test]
fn calls_that_agree_would_run_whatever_their_state() {
    for state in [DONE, PENDING, ISSUED, TIMEOUT] {
        let mut job = Script::new(3);
        (0..5).for_each(|_| job.each(0..3, WORLD, all_reduce(), state));
        expect(&check_calls(&job.job()), Verdict::Healthy, &[], &[]);
        expect(&check_calls(&job.without(&[1])), Verdict::Inconclusive, &[], &[]);
    }
}

#[test]
fn a_differing_or_a_lacking_call_is_refused() {
    let mut job = Script::new(3);
    job.warm_up(WORLD, 4);
    job.each([0, 2], WORLD, all_reduce(), ISSUED);
    expect(&check_calls(&job.job()), Verdict::MissingRank, &[1], &[]);
    job.op(1, WORLD, call(OpKind::AllReduce, 1), ISSUED);
    expect(&check_calls(&job.job()), Verdict::Mismatch, &[1], &[]);
}

#[test]
fn sends_wait_for_their_receives_unless_they_are_in_one_batch() {
    for (group, verdict, suspects) in
        [(0, Verdict::Deadlock, &[0, 1][..]), (1, Verdict::Healthy, &[])]
    {
        let mut job = Script::new(2);
        for rank in 0..2 {
            job.op(rank, WORLD, send(8, 1 - rank), DONE).group = group;
            job.op(rank, WORLD, recv(8, 1 - rank), DONE).group = group;
        }
        expect(&check_calls(&job.job()), verdict, &[], suspects);
    }
}

#[test]
fn a_gather_must_be_even_where_the_library_takes_one_size() {
    let mut job = Script::new(3);
    for rank in 0..3 {
        job.op(
            rank,
            WORLD,
            with_peer(call(OpKind::Gather, if rank == 1 { 5 } else { 4 }), 0),
            DONE,
        );
    }
    expect(&check_calls(&job.job()), Verdict::Healthy, &[], &[]);
    let mut even = job.job().into_builder();
    even.comm_mut(WORLD).even_gathers = true;
    expect(&check_calls(&even.finish()), Verdict::Mismatch, &[1], &[]);
}

#[test]
fn a_send_that_nobody_receives_is_refused() {
    let mut job = Script::new(2);
    job.warm_up(WORLD, 1);
    job.op(0, WORLD, send(8, 1), DONE);
    expect(&check_calls(&job.job()), Verdict::MissingRank, &[1], &[]);
}

#[test]
fn windows_that_start_and_end_at_different_calls_agree() {
    let mut job = Script::new(3);
    for size in 1..40 {
        job.op(0, WORLD, send(size, 1), DONE);
        job.op(1, WORLD, recv(size, 0), DONE);
        job.each(0..3, WORLD, call(OpKind::AllReduce, size), DONE);
    }
    job.ranks[2].ops.truncate(30);
    (0..3).for_each(|rank| job.wrap(rank, 10 + 7 * rank as usize));
    expect(&check_calls(&job.job()), Verdict::Healthy, &[], &[]);
}
