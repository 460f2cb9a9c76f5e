//! Since when a job is slow.

use crate::simulator::Action::Work;
use crate::simulator::{Program, WORLD, allreduce};
use crate::{assert_says, assert_within, noise, when};

/// Three ops a step, with a little noise. Rank 1 turns slow at a step.
fn turning_slow(steps: u32, onset: u32, gives_steps: bool) -> Program {
    let mut noise = noise(onset.into(), 0.5);
    let program = Program::new(4, steps, |rank, step| {
        let work = Work(10.0 + noise() + when(rank == 1 && step >= onset, 20.0));
        vec![work, allreduce(WORLD, 1), Work(noise()), allreduce(WORLD, 2), allreduce(WORLD, 3)]
    });
    Program { gives_steps, ..program }
}

#[test]
fn a_rank_that_turns_slow_is_dated_however_late_in_the_run() {
    for (steps, onset) in [(40, 6), (40, 20), (300, 292), (3000, 1234)] {
        for gives_steps in [true, false] {
            let timing = turning_slow(steps, onset, gives_steps).run().timing();
            let culprit = &timing.culprits[0];
            assert_eq!((&culprit.ranks[..], timing.onset.unwrap().step), (&[1][..], onset.into()));
            assert_within(culprit.saving_ns, 20e6, 0.1);
        }
    }
    assert_eq!(turning_slow(40, 0, true).run().timing().onset, None);
}

#[test]
fn an_onset_that_has_left_the_rings_is_found_in_the_history() {
    for (gives_steps, kept, stride) in
        [(true, 61, 1), (true, 61, 8), (true, 4, 2), (false, 61, 1), (false, 61, 16)]
    {
        let timing =
            turning_slow(500, 203, gives_steps).run().on_hosts_of(1).wrapped(kept, stride).timing();
        let case = format!("{gives_steps} {kept} {stride}: {:?}", timing.onset);
        assert!(timing.onset.expect(&case).step.abs_diff(203) <= 1, "{case}");
        assert_eq!(timing.culprits[0].ranks, [1], "{case}");
        assert!(timing.steps.unwrap().count.abs_diff(500) <= 1, "{case}");
    }
}

#[test]
fn a_job_that_slows_on_all_ranks_has_an_onset_and_no_culprit() {
    let mut noise = noise(9, 0.3);
    let run = Program::data_parallel(4, 80, |_, step| noise() + when(step >= 50, 5.0)).run();
    assert_says(
        &run.text(),
        &["healthy", "since step 50, steps take 16.", "% in the ranks' own work"],
    );
    let spell = |step| (20..25).contains(&step) || step >= 70;
    let spells = Program::data_parallel(4, 80, |_, step| when(spell(step), 5.0)).run();
    assert_eq!(spells.timing().onset, None);
    let quicker = Program::data_parallel(4, 80, |_, step| when(step < 50, 5.0)).run();
    assert_eq!(quicker.timing().onset, None);
}
