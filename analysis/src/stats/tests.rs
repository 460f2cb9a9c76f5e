use std::sync::Arc;

use collscope_model::job::{
    Call, History, JobBuilder, Latency, Liveness, Member, OpRecord, OpState, Rank, Row, Source,
    Time,
};
use collscope_model::{DType, Job, OpKind, Phase, SizeClass, WorkResult};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::latency::{Timed, of_ops};
use super::*;

fn latency(bytes: u64, times: &[u64]) -> Latency {
    let timed = |&running_ns: &u64| Timed { bytes, queued_ns: 0, running_ns };
    of_ops(&times.iter().map(timed).collect::<Vec<_>>())
}

fn row(kind: OpKind, bytes: u64, ops: u64, times: &[u64]) -> Row {
    Row {
        kind,
        algo: Some("ring".into()),
        size_class: SizeClass::of(bytes),
        ops,
        bytes: bytes * ops,
        samples: times.len() as u64,
        forced: 0,
        dropped: 0,
        latency: latency(bytes, times),
    }
}

/// A job whose ranks, in communicators of `size` named `dp`, each have these rows.
fn job(size: u32, weight: u64, rows_by_rank: Vec<Vec<Row>>) -> Job {
    let mut job = JobBuilder::default();
    for (rows, number) in rows_by_rank.into_iter().zip(0..) {
        let comm = job.comm("nccl", &format!("{:x}", number / size));
        job.comm_mut(comm).size = Some(size);
        job.comm_mut(comm).name = Some("dp".into());
        let member = Member::new(comm, Some(number % size), History::Window);
        let mut rank = Rank::new(number, Source::Collscope);
        rank.members.push(Member { rows, sampling_weight: weight, ..member });
        job.add_rank(rank);
    }
    job.finish()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn merged_percentiles_are_within_one_percent(
        ranks in prop::collection::vec(
            prop::collection::vec((0u32..40, 0u64..4096).prop_map(|(shift, n)| n << shift >> 8), 1..80),
            1..5,
        ),
        q in 0.0..=1.0f64,
    ) {
        let mut merged = Latency::default();
        ranks.iter().for_each(|times| merge(&mut merged, &latency(8, times)));
        let mut all = ranks.concat();
        all.sort_unstable();
        prop_assert_eq!(&merged, &latency(8, &all));

        let exact = all[((q * all.len() as f64).ceil() as usize).max(1) - 1];
        let found = quantile_ns(&merged, q).unwrap();
        prop_assert!(found.abs_diff(exact) <= exact / 100, "{found} for {exact}");
        prop_assert_eq!(quantiles_ns(&merged, [0.0, 1.0]), Some([all[0], all[all.len() - 1]]));
    }
}

#[test]
fn percentiles_stay_inside_the_exact_bounds() {
    for ns in [1_003_521, 1_007_615] {
        assert_eq!(quantiles_ns(&latency(8, &[ns; 300]), [0.5, 0.99]), Some([ns; 2]));
    }
    assert_eq!(quantile_ns(&Latency::default(), 0.5), None);
}

#[test]
fn a_damaged_latency_does_not_panic() {
    let buckets = vec![(u64::MAX, u64::MAX), (5, u64::MAX), (0, 0)];
    let mut damaged = Latency { count: 1, min_ns: 9, max_ns: 3, buckets, ..Latency::default() };
    let copy = damaged.clone();
    merge(&mut damaged, &copy);
    assert_eq!(quantile_ns(&damaged, 0.5), Some(3));
    assert_eq!(quantile_ns(&copy, 0.5), Some(3));
}

#[test]
fn totals_come_from_exact_counts_not_from_the_weight() {
    // The rule chose the first kind 3 times in 10 and the second once in 1,000.
    let rows = vec![
        row(OpKind::AllReduce, 1024, 10, &[900, 1_000, 1_100]),
        Row { forced: 7, dropped: 2, ..row(OpKind::AllGather, 64, 1_000, &[30]) },
    ];
    let profile = profile(&job(4, 100, vec![rows; 4]));
    let Totals { ops, samples, forced, dropped, .. } = profile.totals;
    assert_eq!((profile.ranks, ops, samples, forced, dropped), (4, 4_040, 16, 28, 8));
    assert_eq!(profile.estimated_ns, 4.0 * (10_000.0 + 30_000.0));
    assert_eq!(profile.share(&profile.rows[0]), Some(0.25));
    assert_eq!(profile.rows[0].totals.algbw_gbs(), Some(1.024));
    assert_eq!(profile.rows[0].busbw_gbs(), Some(1.536));
    assert!(!profile.partial);
}

#[test]
fn a_phase_never_entered_is_absent() {
    let mut with_data = row(OpKind::AllReduce, 8, 1, &[100]);
    with_data.latency.phase_ns[Phase::Data as usize] = Some(50);
    let without = row(OpKind::AllReduce, 8, 1, &[100]);
    let profile = profile(&job(2, 1, vec![vec![with_data], vec![without]]));
    let shares = [Phase::Ctrl, Phase::Data].map(|phase| profile.rows[0].totals.phase_share(phase));
    assert_eq!(shares, [None, Some(0.25)]);
}

#[test]
fn a_kind_is_missed_only_when_no_rank_sampled_it() {
    let unsampled = |kind| row(kind, 8, 500, &[]);
    let ranks = vec![
        vec![row(OpKind::AllReduce, 8, 500, &[10]), unsampled(OpKind::AllGather)],
        vec![unsampled(OpKind::AllReduce), unsampled(OpKind::AllGather)],
    ];
    let missed = |weight| {
        let rows = profile(&job(2, weight, ranks.clone())).rows;
        rows.iter().map(ProfileRow::is_missed).collect::<Vec<_>>()
    };
    assert_eq!(missed(40), [false, true]);
    assert_eq!(missed(0), [false, false]);
}

#[test]
fn imported_ops_are_counted_and_timed_where_the_source_measured() {
    let mut job = JobBuilder::default();
    let mut rank = Rank::new(0, Source::TorchDump);
    rank.members.push(Member::new(job.comm("gloo", "0"), Some(0), History::Window));
    let call = |kind| Arc::new(Call { count: Some(4), dtype: Some(DType::F32), ..Call::new(kind) });
    let done = OpState::Ended(WorkResult::Success);
    let op = |kind, state, end_observed| OpRecord {
        begin: Time::from_unix_ns(100),
        started: Time::from_unix_ns(130),
        end: Time::from_unix_ns(200),
        end_observed,
        ..OpRecord::new(call(kind), 0, 0, state)
    };
    rank.ops = vec![
        op(OpKind::AllReduce, done, false),
        op(OpKind::AllReduce, done, true),
        op(OpKind::AllReduce, OpState::Ended(WorkResult::Timeout), false),
        op(OpKind::AllGather, OpState::Pending, false),
    ];
    job.add_rank(rank);

    let profile = profile(&job.finish());
    let [reduce, gather] = &profile.rows[..] else { panic!("{:?}", profile.rows) };
    assert_eq!((reduce.totals.ops, reduce.totals.bytes, reduce.totals.samples), (3, 48, 1));
    assert_eq!((reduce.totals.mean_ns(), reduce.totals.mean_queued_ns()), (Some(70.0), Some(30.0)));
    // Neither bus bandwidth nor an allgather's size follows without the number of ranks.
    assert_eq!((reduce.busbw_gbs(), gather.kind.size), (None, None));
    assert!(profile.partial && !gather.is_missed());
}

#[test]
fn init_and_finalize_are_no_part_of_a_profile_that_is_counted_from_ops() {
    let mut job = JobBuilder::default();
    let mut rank = Rank::new(0, Source::JsonLines);
    rank.members.push(Member::new(job.comm("mpi", "0"), Some(0), History::Whole));
    let op = |(name, ns): (&str, u64)| {
        let call = Arc::new(Call { name: Some(name.into()), ..Call::new(OpKind::Other) });
        let (begin, end) = (Time::from_unix_ns(100), Time::from_unix_ns(100 + ns));
        OpRecord { begin, end, ..OpRecord::new(call, 0, 0, OpState::Ended(WorkResult::Success)) }
    };
    rank.ops = [(Call::INIT, 9000), ("scan", 70), (Call::FINALIZE, 500)].map(op).into();
    job.add_rank(rank);
    let job = job.finish();

    assert_eq!((profile(&job).totals.ops, profile(&job).estimated_ns), (1, 70.0));
    let sites = Vec::from_iter(call_sites(&job).iter().map(|site| (site.ops, site.running_ns)));
    assert_eq!(sites, [(1, 70)]);
}

#[test]
fn many_communicators_of_one_name_are_folded_and_a_few_are_not() {
    let shape = |ranks| {
        let job = job(2, 1, vec![vec![row(OpKind::AllReduce, 8, 5, &[10])]; ranks]);
        let groups = fold(&job, &profile(&job));
        groups.iter().map(|group| (group.comms.len(), group.ops())).collect::<Vec<_>>()
    };
    assert_eq!(shape(4), [(1, 10), (1, 10)]);
    assert_eq!(shape(40), [(20, 200)]);
}

#[test]
fn a_rank_waits_in_its_oldest_unfinished_op_until_that_is_over() {
    let waited = |state, liveness| {
        let op = |state, begin, end| OpRecord {
            begin: Time::from_unix_ns(begin),
            end: Time::from_unix_ns(end),
            ..OpRecord::new(Arc::new(Call::new(OpKind::Barrier)), 0, 0, state)
        };
        let ops = vec![op(OpState::Late, 1, 5), op(state, 100, 300), op(OpState::Pending, 200, 0)];
        let as_of = Time::from_unix_ns(900);
        let rank = Rank { ops, liveness, as_of, ..Rank::new(0, Source::Collscope) };
        let position = Position::of(&rank);
        assert_eq!((position.oldest, position.unfinished), (Some(1), 2));
        position.waited_ns()
    };
    assert_eq!(waited(OpState::Ended(WorkResult::Timeout), Liveness::Alive), Some(800));
    assert_eq!(waited(OpState::Ended(WorkResult::Timeout), Liveness::Exited), Some(200));
    assert_eq!(waited(OpState::Ended(WorkResult::CommError), Liveness::Alive), Some(200));
}
