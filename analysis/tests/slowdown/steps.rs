//! The steps of programs that do not give them.

use crate::simulator::Action::{self, Work};
use crate::simulator::{Program, WORLD, allreduce};
use crate::{assert_within, noise};

/// How many steps are found in a program, and their median in milliseconds.
fn found(steps: u32, mut step: impl FnMut(u32) -> Vec<Action>) -> Option<(u64, f64)> {
    let mut both = Vec::new();
    let program = Program::new(2, steps, |rank, number| {
        both = if rank == 0 { step(number) } else { both.clone() };
        both.clone()
    });
    let steps = Program { gives_steps: false, ..program }.run().timing().steps?;
    assert!(!steps.given);
    Some((steps.count, (steps.p50_ns / 1e6).round()))
}

fn ops(counts: impl IntoIterator<Item = u64>) -> Vec<Action> {
    counts.into_iter().flat_map(|count| [Work(1.0), allreduce(WORLD, count)]).collect()
}

#[test]
fn set_up_and_tear_down_are_no_steps() {
    let step = |n| match n {
        0 => ops([7, 7, 9, 1, 2, 2]),
        29 => ops([1, 2, 2, 5, 5, 5, 5]),
        _ => ops([1, 2, 2]),
    };
    assert_eq!(found(30, step), Some((30, 6.0)));
}

#[test]
fn like_layers_are_not_taken_for_steps() {
    assert_eq!(found(12, |_| ops([8; 24].into_iter().chain([1]))), Some((12, 50.0)));
    assert_eq!(
        found(12, |_| ops([[8, 9]; 100].concat().into_iter().chain([[9, 7]; 100].concat()))),
        Some((12, 800.0))
    );
    assert_eq!(
        found(12, |_| [vec![Work(30.0)], ops([8; 20]), ops([1])].concat()),
        Some((12, 72.0))
    );
}

#[test]
fn logging_and_checkpoints_shift_nothing() {
    let step = |n: u32| {
        let checkpoint = if n == 44 { vec![Work(900.0), allreduce(WORLD, 6)] } else { Vec::new() };
        [ops([1, 2, 3]), ops((n % 10 == 9).then_some(4)), checkpoint].concat()
    };
    assert_eq!(found(100, step), Some((100, 6.0)));
}

/// As when LAMMPS rebuilds its neighbour lists.
#[test]
fn a_step_that_makes_other_calls_now_and_then_is_still_one_step() {
    let step = |n| if n % 20 == 19 { ops([5, 5, 5, 2]) } else { ops([1, 1, 2]) };
    assert_eq!(found(100, step), Some((100, 6.0)));
}

#[test]
fn sizes_that_change_with_each_step_are_left_out() {
    let barrier = Action::Collective(WORLD, collscope_model::OpKind::Barrier, 0, 1.0);
    let step = |n| [ops([100 + u64::from(n), 900 - u64::from(n)]), vec![barrier.clone()]].concat();
    assert_eq!(found(20, step), Some((20, 5.0)));
}

#[test]
fn a_program_without_a_period_has_no_steps_but_can_have_a_straggler() {
    use collscope_model::OpKind::{AllGather, AllReduce, Barrier};
    let mut draw = noise(2, 3.0);
    let kinds: Vec<_> =
        (0..300).map(|_| [AllGather, AllReduce, Barrier][draw() as usize % 3]).collect();
    let program = Program::new(4, 300, |rank, n| {
        vec![
            Work(if rank == 3 { 9.0 } else { 4.0 }),
            Action::Collective(WORLD, kinds[n as usize], 8, 1.0),
        ]
    });
    let timing = Program { gives_steps: false, ..program }.run().timing();
    assert_eq!((timing.steps, &timing.culprits[0].ranks[..]), (None, &[3][..]));
    assert_within(timing.slowdown.unwrap(), 10.0 / 6.25, 0.01);
}
