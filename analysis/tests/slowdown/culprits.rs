//! Who is named, and whether the cost is what the fix really saves.

use collscope_analysis::slowdown::{Kind, Pattern};
use collscope_model::OpKind;

use crate::simulator::Action::{Collective, Exchange, Work};
use crate::simulator::{Program, Run, WORLD, allreduce};
use crate::{assert_says, assert_within, noise, when};

fn delayed(ranks: usize, steps: u32, delay: impl FnMut(usize, u32) -> f64) -> Run {
    Program::data_parallel(ranks, steps, delay).run()
}

/// Checks the first culprit, and its saving against a run without the delay.
#[track_caller]
fn assert_saving(slow: &Run, fixed: &Run, steps: u32, ranks: &[usize]) {
    assert_eq!(slow.culprits(), ranks, "{}", slow.text());
    let saving_ms = slow.timing().culprits[0].saving_ns / 1e6;
    assert_within(saving_ms, (slow.ms - fixed.ms) / f64::from(steps), 0.1);
}

#[test]
fn the_cost_is_stated_and_must_pass_a_tenth_of_the_time() {
    let late_by = |ms| delayed(4, 100, |rank, _| when(rank == 2, ms));
    let text = late_by(11.0).text();
    assert_says(
        &text,
        &["straggler: rank 2 is slow, which costs 50% of the step time (11.0 ms of 22.0 ms)"],
    );
    assert_within(late_by(11.0).timing().slowdown.unwrap(), 22.0 / 13.75, 0.001);
    assert_eq!((late_by(1.4).culprits(), late_by(1.1).culprits()), (vec![2], vec![]));
}

#[test]
fn the_time_divides_into_work_waiting_and_transfer() {
    let split = delayed(4, 30, |rank, _| when(rank == 2, 9.0)).on_hosts_of(1).timing().split;
    assert_within(split.communication_share.unwrap(), (3.0 * 10.0 + 1.0) / 80.0, 0.01);
    assert_within(split.wait_share.unwrap(), 27.0 / 31.0, 0.01);
    assert_within(split.ranks[0].wait_ns, 9e6, 0.01);
}

#[test]
fn a_clock_that_is_set_during_the_run_leaves_the_saving_right() {
    let mut run = delayed(4, 200, |rank, _| when(rank == 2, 9.0));
    for op in &mut run.ranks[2].ops[130..] {
        for time in [&mut op.begin, &mut op.end] {
            *time = collscope_model::job::Time::from_unix_ns(time.unwrap().unix_ns() - 15_000_000);
        }
    }
    assert_saving(&run, &delayed(4, 200, |_, _| 0.0), 200, &[2]);
}

#[test]
fn a_short_run_shows_a_straggler_only_if_it_is_late_every_time_or_loses_much() {
    assert_eq!(delayed(4, 20, |rank, _| when(rank == 2, 2.0)).culprits(), [2]);
    assert_eq!(delayed(4, 20, |rank, n| when(rank == 2 && n != 7, 2.0)).culprits(), [0; 0]);
    assert_eq!(delayed(4, 20, |rank, n| when(rank == 2 && n != 7, 9.0)).culprits(), [2]);
    assert_eq!(delayed(4, 3, |rank, _| when(rank == 2, 60.0)).culprits(), [2]);
}

#[test]
fn one_of_two_ranks_or_a_whole_host_can_be_slow() {
    assert_eq!(delayed(2, 12, |rank, _| when(rank == 0, 20.0)).culprits(), [0]);
    let host = delayed(8, 12, |rank, _| when(rank >= 4, 20.0)).on_hosts_of(4);
    assert_says(&host.text(), &["straggler: host node1 (ranks 4-7) is slow"]);
}

#[test]
fn a_second_culprit_has_the_saving_that_is_left() {
    let timing = delayed(8, 30, |rank, _| when(rank == 1, 50.0) + when(rank == 6, 20.0)).timing();
    let savings = timing.culprits.iter().map(|one| (one.ranks[0], (one.saving_ns / 1e6).round()));
    assert_eq!(Vec::from_iter(savings), [(1, 30.0), (6, 20.0)]);
}

#[test]
fn a_delay_every_few_steps_has_a_culprit_but_one_long_pause_has_none() {
    let regular = delayed(4, 400, |rank, n| when(rank == 3 && n % 10 == 5, 25.0));
    assert_saving(&regular, &delayed(4, 400, |_, _| 0.0), 400, &[3]);
    assert_eq!(regular.timing().onset, None);
    let once = delayed(4, 400, |rank, n| when(rank == 3 && n == 200, 9000.0));
    assert_says(&once.text(), &["healthy", "mostly rank 3"]);
    assert_eq!(delayed(4, 400, |rank, n| when(rank == n as usize / 100, 50.0)).culprits(), [0; 0]);
}

/// pytorch/pytorch#117550, and NVIDIA/nccl#893.
#[test]
fn rotating_pauses_and_uneven_batches_cost_time_but_have_no_culprit() {
    let pattern = |run: Run| (run.culprits(), run.timing().losses[0].pattern.clone());
    let pauses = delayed(8, 80, |rank, n| when(rank == n as usize * 3 % 8, 25.0));
    assert_within(pauses.timing().slowdown.unwrap(), 36.0 / (11.0 + 25.0 / 8.0), 0.01);
    assert_eq!(pattern(pauses), (vec![], Pattern::Pauses));
    let mut batch = noise(1, 8.0);
    assert_eq!(pattern(delayed(8, 80, |_, _| batch())), (vec![], Pattern::UnevenWork));
}

#[test]
fn noise_names_no_culprit_and_no_onset() {
    for seed in 0..300 {
        let mut noise = noise(seed, 8.0);
        let (ranks, steps) = (2 + seed as usize % 7, 12 + (seed as u32 * 37) % 150);
        let timing = delayed(ranks, steps, |_, _| noise()).timing();
        assert_eq!((timing.culprits, timing.onset), (vec![], None), "seed {seed}");
    }
}

#[test]
fn a_rank_that_is_late_from_waiting_for_the_straggler_is_not_one() {
    let mut program = Program::new(4, 40, |rank, _| {
        vec![
            Work(10.0 + when(rank == 1, 20.0)),
            allreduce(1 + rank / 2, 8),
            Work(10.0),
            allreduce(WORLD, 8),
        ]
    });
    program.comms.extend([vec![0, 1], vec![2, 3]]);
    let text = program.run().text();
    assert_says(
        &text,
        &[
            "rank 1 is slow",
            "(20.0 ms of 42.0 ms)",
            "most of it before allreduce of 8 f32 on \"1\"",
        ],
    );
}

#[test]
fn a_heavy_stage_is_found_through_sends_and_receives_alone() {
    for (heavy, eager, gives_steps) in [(3, false, true), (1, true, false), (0, false, false)] {
        let run = |extra: [f64; 2]| {
            let mut jitter = noise(3, 0.3);
            let forward = |rank, _| 10.0 + jitter() + extra[usize::from(rank / 2 == heavy)];
            Program { eager, gives_steps, ..Program::pipeline([4, 2, 8], 20, forward) }
                .run()
                .on_hosts_of(1)
        };
        let slow = run([0.0, 6.0]);
        assert_saving(&slow, &run([0.0; 2]), 20, &[2 * heavy, 2 * heavy + 1]);
        let timing = slow.timing();
        assert_eq!(timing.culprits[0].kind, Kind::Stages(vec![heavy as u32]));
        assert_eq!(timing.steps.unwrap().count, 20);
        assert_within(timing.slowdown.unwrap(), slow.ms / run([1.5; 2]).ms, 0.03);
    }
}

#[test]
fn one_slow_rank_in_a_pipeline_is_not_its_stage() {
    let run = |factor| {
        let forward =
            |rank, _| if rank == 0 { 10.0 * factor } else { 10.0 + when(rank >= 12, 1.5) };
        Program::pipeline([4, 4, 16], 10, forward).run().on_hosts_of(1)
    };
    let slow = run(2.4);
    assert_saving(&slow, &run(1.0), 10, &[0]);
    let even = Program::pipeline([4, 4, 16], 10, |_, _| 10.0 + (14.0 + 4.0 * 1.5) / 16.0).run();
    assert_within(slow.timing().slowdown.unwrap(), slow.ms / even.ms, 0.03);
}

#[test]
fn micro_batches_of_uneven_length_slow_a_pipeline_as_the_replay_says() {
    let mut length = noise(5, 6.0);
    let uneven = Program::pipeline([2, 16, 8], 20, |_, _| 4.0 + length()).run().on_hosts_of(1);
    let even = Program::pipeline([2, 16, 8], 20, |_, _| 10.0).run();
    assert_within(uneven.timing().slowdown.unwrap(), uneven.ms / even.ms, 0.03);
    assert_eq!(uneven.culprits(), [0; 0]);
}

#[test]
fn a_heavy_stage_does_not_hide_uneven_batches() {
    let mut length = noise(6, 6.0);
    let forward = |rank, _| (4.0 + length()) * if rank < 16 { 1.0 } else { 1.5 };
    let timing = Program::pipeline([2, 16, 8], 20, forward).run().timing();
    assert_eq!(timing.culprits[0].kind, Kind::Stages(vec![1]));
    assert_eq!(timing.losses[0].pattern, Pattern::UnevenWork);
}

#[test]
fn an_even_pipelines_bubble_is_no_fault() {
    let timing = Program::pipeline([4, 2, 4], 12, |_, _| 10.0).run().on_hosts_of(2).timing();
    assert!(
        timing.split.communication_share > Some(0.4) && timing.slowdown < Some(1.01),
        "{timing:?}"
    );
    assert_eq!((timing.culprits, timing.losses), (vec![], vec![]));
    let place = timing.split.ranks[5].place.unwrap();
    assert_eq!((place.stage, place.replica), (2, 1));
}

#[test]
fn a_wait_is_followed_along_a_chain_of_halo_exchanges() {
    let run = |delay| {
        let program = Program::new(6, 60, |rank, _| {
            let peers: Vec<usize> = (0..6usize).filter(|peer| peer.abs_diff(rank) == 1).collect();
            vec![Work(10.0 + when(rank == 1, delay)), Exchange(peers.clone(), peers)]
        });
        Program { eager: true, gives_steps: false, ..program }.run().on_hosts_of(1)
    };
    assert_saving(&run(8.0), &run(0.0), 60, &[1]);
    assert_says(
        &run(8.0).text(),
        &["rank 1 is slow", "ranks 0,2 wait for it, and so in turn ranks 3-5"],
    );
}

#[test]
fn buffered_sends_round_a_ring_do_not_wait_for_the_receives_that_follow_them() {
    let program = Program::new(64, 12, |rank, _| {
        let send = Exchange(vec![(rank + 1) % 64], vec![]);
        let receive = Exchange(vec![], vec![(rank + 63) % 64]);
        vec![Work(1.0), send, Work(0.02), receive, allreduce(WORLD, 1)]
    });
    assert_within(Program { eager: true, ..program }.run().timing().slowdown.unwrap(), 1.0, 0.01);
}

#[test]
fn slow_transfers_are_told_from_slow_ranks() {
    let mut program = Program::new(8, 30, |rank, _| {
        let transfer =
            Collective(1 + rank / 2, OpKind::AllGather, 64, 2.0 + when(rank / 2 == 3, 10.0));
        vec![Work(10.0), transfer, allreduce(WORLD, 1)]
    });
    program.comms.extend((0..4).map(|pair| vec![2 * pair, 2 * pair + 1]));
    let text = program.run().on_hosts_of(2).text();
    assert_says(
        &text,
        &["healthy", "slow_transfers", "43% of the time", "allgather", "on ranks 6-7 (node3)"],
    );
}

#[test]
fn ops_that_overlap_by_a_timers_error_are_not_work() {
    let mut run = Program::new(4, 30, |rank, _| {
        vec![Work(10.0 + when(rank == 2, 30.0)), allreduce(1, 8), allreduce(WORLD, 1)]
    });
    run.comms.push((0..4).collect());
    let mut run = run.run();
    for op in run.ranks.iter_mut().flat_map(|rank| &mut rank.ops).filter(|op| op.member == 0) {
        op.begin = collscope_model::job::Time::from_unix_ns(op.begin.unwrap().unix_ns() - 9_000);
    }
    assert_eq!(run.culprits(), [2]);
}

#[test]
fn a_wait_that_a_broadcast_takes_up_still_counts() {
    let mut run = Program::new(4, 40, |rank, _| {
        let broadcast = Collective(WORLD, OpKind::Broadcast, 8, 1.0);
        vec![Work(10.0 + when(rank == 0, 20.0)), broadcast, Work(10.0), allreduce(WORLD, 8)]
    })
    .run();
    assert_eq!(run.culprits(), [0]);
    run.ranks.iter_mut().flat_map(|rank| &mut rank.ops).for_each(|op| op.end_observed = true);
    assert_eq!(run.culprits(), [0]);
}

#[test]
fn a_host_that_runs_less_far_ahead_is_not_late() {
    let mut run = delayed(4, 100, |_, _| 0.0);
    for rank in &mut run.ranks {
        let ahead = if rank.rank == 0 { 20_000_000 } else { 200_000_000 };
        for op in &mut rank.ops {
            op.begin = collscope_model::job::Time::from_unix_ns(op.end.unwrap().unix_ns() - ahead);
            op.end_observed = true;
        }
    }
    assert_eq!(run.culprits(), [0; 0]);
}

#[test]
fn a_sample_of_timed_ops_gives_an_estimate_that_says_so() {
    let mut run = delayed(4, 600, |rank, _| when(rank == 1, 11.0));
    for op in run.ranks.iter_mut().flat_map(|rank| &mut rank.ops) {
        op.end_observed = op.seq % 10 != 0;
    }
    assert_says(&run.text(), &["rank 1 is slow, which costs about 49% of the step time"]);
    let split = run.timing().split;
    assert!(split.estimated);
    assert_within(split.communication_share.unwrap(), 37.0 / 88.0, 0.05);
}

#[test]
fn without_durations_lateness_is_only_apparent() {
    let mut run = delayed(4, 40, |rank, _| when(rank == 1, 50.0));
    run.ranks.iter_mut().flat_map(|rank| &mut rank.ops).for_each(|op| op.end = None);
    assert_says(&run.text(), &["apparent_lateness: rank 1"]);
    assert_within(run.timing().steps.unwrap().p50_ns, 61e6, 0.001);
}

#[test]
fn a_core_that_is_briefly_slower_at_everything_is_only_remarked_on() {
    let run = |steps, [first, second]: [f64; 2]| {
        let program = Program::new(2, steps, |rank, _| {
            let [first, second] = if rank == 1 { [first, second] } else { [1.0, 1.0] };
            vec![Work(10.0 * first), allreduce(WORLD, 256), Work(0.5 * second), allreduce(WORLD, 1)]
        });
        program.run()
    };
    assert_eq!(run(50, [1.4, 1.4]).culprits(), [0; 0]);
    assert_says(&run(50, [1.4, 1.4]).text(), &["healthy", "mostly rank 1", "a shared core"]);
    for (steps, factors) in [(300, [1.4, 1.4]), (50, [1.4, 1.0]), (50, [2.5, 2.5])] {
        assert_eq!(run(steps, factors).culprits(), [1], "{steps} {factors:?}");
    }
}
