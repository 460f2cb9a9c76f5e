//! The sampling invariants, through the public API: which ops are traced.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use collscope::{CommInfo, Communicator, Config, DType, Op, Profiler};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn in_memory(settings: &[(&str, &str)]) -> Profiler {
    let mut config = Config::default();
    settings.iter().for_each(|(key, value)| config.set(key, value).unwrap());
    Profiler::new(config)
}

/// Rank 0 of a communicator of 4.
fn comm(profiler: &Profiler) -> Communicator {
    profiler.communicator(CommInfo::new("nccl", 1, 0, 4)).register()
}

fn allreduce() -> Op<'static> {
    Op::all_reduce(256, DType::F32)
}

fn run_ops(comm: &Communicator, ops: u64) {
    (0..ops).for_each(|_| _ = comm.begin(allreduce()).finish());
}

fn traced(comm: &Communicator, op: Op<'_>) -> bool {
    let op = comm.begin(op);
    let traced = op.is_traced();
    op.finish();
    traced
}

fn weighted(
    profiler: &Profiler,
    rank: u32,
    weight: i64,
    counter: Option<&Arc<AtomicU64>>,
) -> Communicator {
    let builder = profiler.communicator(CommInfo::new("nccl", 1, rank, 4)).sampling_weight(weight);
    match counter {
        Some(counter) => builder.sample_counter(counter.clone()).register(),
        None => builder.register(),
    }
}

#[test]
fn ctrans_table_holds() {
    let profiler = in_memory(&[]);
    let rows = [
        (-1, false, &[0u64, 1, 100][..], None::<u64>, false),
        (0, false, &[0, 1, 100], None, false),
        (1, false, &[0, 1, 999], None, true),
        (20, false, &[0, 20, 100], None, true),
        (20, false, &[1, 19, 101], None, false),
        (20, true, &[101, 102], None, true),
        (10, false, &[10], Some(5), false),
        (10, false, &[7], Some(20), true),
    ];
    for (weight, forced, op_counts, counter, expected) in rows {
        let comm =
            weighted(&profiler, 0, weight, counter.map(|count| Arc::new(count.into())).as_ref());
        comm.set_force_trace(forced);
        for &count in op_counts {
            assert_eq!(traced(&comm, allreduce().op_count(count)), expected, "{weight} {count}");
        }
    }
}

#[test]
fn forced_traces_are_marked_and_stay_out_of_the_statistics() {
    let profiler = in_memory(&[("sampling_weight", "10")]);
    let comm = comm(&profiler);
    comm.set_force_trace(true);
    run_ops(&comm, 20);
    comm.set_force_trace(false);
    run_ops(&comm, 9);
    assert!(traced(&comm, allreduce().force_trace()));
    let snapshot = profiler.snapshot();
    let chosen = snapshot.samples().iter().filter(|sample| !sample.forced);
    assert_eq!(chosen.clone().map(|sample| sample.seq).collect::<Vec<_>>(), [0, 10, 20]);
    let row = &snapshot.stats()[0];
    assert_eq!((row.ops(), row.samples(), row.forced(), row.dropped()), (30, 3, 19, 0));
    assert_eq!(row.mean_ns(), Some(chosen.map(|sample| sample.running_ns).sum::<u64>() / 3));
}

#[test]
fn every_op_of_each_nth_step_is_traced() {
    let profiler = in_memory(&[("sampling_weight", "0"), ("step_interval", "3")]);
    let comm = comm(&profiler);
    run_ops(&comm, 1);
    for step in 1..=7 {
        profiler.set_step(step);
        run_ops(&comm, 2);
    }
    let steps: Vec<_> =
        profiler.snapshot().samples().iter().map(|sample| sample.step.unwrap()).collect();
    assert_eq!(steps, [3, 3, 6, 6]);
}

#[test]
fn a_filtered_rank_traces_nothing_and_still_records() {
    let profiler = in_memory(&[("report_ranks", "8-15")]);
    for (global, expected) in [(7, false), (8, true)] {
        let comm =
            profiler.communicator(CommInfo::new("nccl", 1, 0, 2).global_rank(global)).register();
        assert_eq!(traced(&comm, allreduce().force_trace()), expected);
    }
    assert_eq!(profiler.snapshot().stats().iter().map(|row| row.ops()).sum::<u64>(), 2);
}

#[test]
fn each_library_follows_its_own_variable_and_its_own_changes() {
    let config = Config::from_vars(&[("MCCL_CTRAN_ALGO_PROFILING_SAMPLING_WEIGHT", "4")]).unwrap();
    let profiler = Profiler::new(config);
    let [nccl, mccl] =
        ["nccl", "mccl"].map(|name| profiler.communicator(CommInfo::new(name, 1, 0, 2)).register());
    profiler.sampling().set_weight_from("mccl", 3, 8);
    let pattern = |comm| (0..14).filter(|_| traced(comm, allreduce())).collect::<Vec<_>>();
    assert_eq!(pattern(&mccl), [0, 4, 9, 12]);
    assert_eq!(pattern(&nccl).len(), 14);
}

#[test]
fn the_transfers_of_a_group_share_one_decision() {
    let profiler = in_memory(&[("sampling_weight", "2")]);
    let comm = comm(&profiler);
    comm.begin(Op::send(1, DType::U8, 2)).finish();
    for round in 0..4 {
        let group = profiler.group();
        let ops = [1, 2, 3].map(|peer| group.begin(&comm, Op::send(1, DType::U8, peer)));
        assert_eq!(ops.each_ref().map(|op| op.is_traced()), [round % 2 == 0; 3]);
    }
}

fn counts() -> impl Strategy<Value = u64> {
    let near = |edge: u64| (0..64u64).prop_map(move |n| edge.wrapping_sub(32).wrapping_add(n));
    prop_oneof![0..50u64, near(1 << 31), near(1 << 32), near(0), any::<u64>()]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// The values repeat, jump, and go back.
    #[test]
    fn a_supplied_counter_decides_and_the_sample_has_both_counts(
        weight in 1..9i64,
        values in prop::collection::vec((counts(), 1..4usize), 1..40),
    ) {
        let (profiler, counter) = (in_memory(&[]), Arc::default());
        let (supplied, plain) = (weighted(&profiler, 0, weight, Some(&counter)), weighted(&profiler, 1, weight, None));
        let mut expected = Vec::new();
        for (value, op_count) in values.iter().flat_map(|&(value, times)| vec![value; times]).zip(0u64..) {
            counter.store(value, Ordering::Relaxed);
            prop_assert_eq!(traced(&supplied, allreduce()), value % weight as u64 == 0);
            prop_assert_eq!(traced(&plain, allreduce()), op_count % weight as u64 == 0);
            expected.extend((value % weight as u64 == 0).then_some((value, op_count)));
        }
        let snapshot = profiler.snapshot();
        let samples = snapshot.samples().iter().filter(|sample| sample.rank == 0);
        prop_assert_eq!(samples.map(|sample| (sample.sample_count, sample.op_count)).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn sends_between_two_ranks_do_not_shift_the_collectives(
        weight in 2..9i64,
        mode in prop::sample::select(vec!["modulo", "stratified"]),
        sends in prop::collection::vec(0..3usize, 30..60),
    ) {
        let profiler = in_memory(&[("sampling_mode", mode)]);
        let ranks = [0, 1, 2].map(|rank| weighted(&profiler, rank, weight, None));
        let mut samples = 0;
        for &sends in &sends {
            for _ in 0..sends {
                let sent = traced(&ranks[0], Op::send(1, DType::U8, 1));
                prop_assert_eq!(traced(&ranks[1], Op::recv(1, DType::U8, 0)), sent);
            }
            let decisions = ranks.each_ref().map(|rank| traced(rank, allreduce()));
            prop_assert_eq!(decisions, [decisions[2]; 3]);
            samples += usize::from(decisions[2]);
        }
        prop_assert!(samples.abs_diff(sends.len() / weight as usize) <= 1);
    }
}

#[test]
fn an_unmatched_op_takes_no_number_and_is_sampled_like_any_other() {
    let profiler = in_memory(&[("sampling_weight", "10")]);
    let comm = comm(&profiler);
    for _ in 0..100 {
        comm.begin(allreduce().unmatched()).finish();
    }
    assert_eq!(comm.next_seq(), 0);
    let snapshot = profiler.snapshot();
    assert_eq!((snapshot.stats()[0].ops(), snapshot.stats()[0].samples()), (100, 10));
}
