//! Whether one run is slower than another.

use collscope_analysis::compare::{Comparison, compare};
use collscope_model::{Job, OpKind};

use crate::simulator::Action::{self, Collective, Work};
use crate::simulator::{Program, WORLD, allreduce};
use crate::{assert_within, noise, when};

/// Two runs with this much noise. In the second, the allgather takes `extra(step)` longer.
fn runs(seed: u64, jitter: f64, extra: impl Fn(u32) -> f64) -> Comparison {
    let [before, after] = [0, 1].map(|run| {
        let mut noise = noise(2 * seed + run, jitter);
        let program = Program::new(2, 60, |_, step| {
            let gather = Collective(WORLD, OpKind::AllGather, 64, 9.0 + run as f64 * extra(step));
            vec![Work(10.0 + noise()), allreduce(WORLD, 8), gather]
        });
        program.run().job()
    });
    compare(&before, &after, 0.05)
}

#[test]
fn a_regression_is_found_and_its_op_comes_first() {
    let found = runs(1, 0.2, |_| 4.0);
    assert_within(found.ratio.unwrap(), 24.3 / 20.3, 0.01);
    let [first, second] = &found.rows[..] else { panic!("{:?}", found.rows) };
    assert_eq!((found.regressed, first.key.op), (true, OpKind::AllGather));
    assert_eq!((first.significant, second.significant), (Some(true), Some(false)));
    assert_within(first.change_ns, 4e6, 0.001);
}

#[test]
fn it_must_pass_both_the_threshold_and_the_noise() {
    assert!(!runs(1, 0.01, |_| 0.8).regressed);
    assert!(!runs(1, 0.2, |_| -4.0).regressed);
    let alarms = (0..100).filter(|&seed| runs(seed, 20.0, |_| 0.0).regressed).count();
    assert!(alarms <= 1, "{alarms}");
}

#[test]
fn one_pause_is_no_regression_but_a_slow_second_half_is() {
    assert!(!runs(1, 0.2, |step| when(step == 30, 500.0)).regressed);
    assert!(runs(1, 0.2, |step| when(step >= 30, 10.0)).regressed);
}

/// A job that does not give its steps.
fn unstated(steps: u32, step: impl Fn(u32) -> Vec<Action>) -> Job {
    Program { gives_steps: false, ..Program::new(2, steps, |_, number| step(number)) }.run().job()
}

#[test]
fn the_same_ops_cut_at_another_period_are_compared_as_whole_runs() {
    // A log line every tenth step shifts nothing, but one every eighth is read as a longer step.
    let [before, after] = [10, 8].map(|every| {
        unstated(240, |step| {
            let log = (step % every == 0).then_some(Collective(WORLD, OpKind::Barrier, 0, 0.01));
            [Work(10.0), allreduce(WORLD, 8)].into_iter().chain(log).collect()
        })
    });
    let found = compare(&before, &after, 0.05);
    assert!(!found.per_step && !found.regressed);
    assert_within(found.ratio.unwrap(), 1.0, 0.01);
}

#[test]
fn a_shorter_run_and_one_with_more_ops_are_still_compared_by_step() {
    let job = |steps, ops| {
        unstated(steps, |_| {
            [Work(10.0)].into_iter().chain((1..=ops).map(|n| allreduce(WORLD, n))).collect()
        })
    };
    assert_within(compare(&job(100, 2), &job(20, 2), 0.05).ratio.unwrap(), 1.0, 0.01);
    assert_within(compare(&job(100, 2), &job(100, 8), 0.05).ratio.unwrap(), 1.5, 0.01);
}

#[test]
fn a_call_whose_size_changed_is_one_row() {
    let [before, after] =
        [8, 4096].map(|count| unstated(30, |_| vec![Work(10.0), allreduce(WORLD, count)]));
    let found = compare(&before, &after, 0.05);
    let [row] = &found.rows[..] else { panic!("{:?}", found.rows) };
    assert!(row.sides[0].size < row.sides[1].size && row.sides[1].size == row.key.size);
    assert_eq!(row.sides.each_ref().map(|side| side.ops.round()), [1.0, 1.0]);
}
