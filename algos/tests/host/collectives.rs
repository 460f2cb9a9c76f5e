//! Every collective and algorithm against the reference.

use collscope_algos::{Algo, Buffer, Call, Comm, DType, InPlace, Input, OpKind, Output, ReduceOp};
use proptest::prelude::*;
use proptest::sample::select;

use crate::reference::{self, DTYPES};
use crate::support::{builder, on_each, seeded, world};

const VARIANTS: [(OpKind, Algo); 12] = [
    (OpKind::AllReduce, Algo::Direct),
    (OpKind::AllReduce, Algo::Ring),
    (OpKind::AllGather, Algo::Direct),
    (OpKind::AllGather, Algo::Ring),
    (OpKind::AllGather, Algo::RecursiveDoubling),
    (OpKind::AllGather, Algo::Bruck),
    (OpKind::ReduceScatter, Algo::Direct),
    (OpKind::Broadcast, Algo::Direct),
    (OpKind::Reduce, Algo::Direct),
    (OpKind::Gather, Algo::Direct),
    (OpKind::Scatter, Algo::Direct),
    (OpKind::AllToAll, Algo::Direct),
];

const GUARD: u8 = 0xa5;

/// Private or shared memory, with guard bytes round the part in use.
pub struct Memory {
    private: Vec<u8>,
    shared: Option<Buffer<u8>>,
    margin: usize,
}

impl Memory {
    pub fn new(comm: &Comm, shared: bool, margin: usize, bytes: &[u8]) -> Self {
        let private = [&vec![GUARD; margin], bytes, &vec![GUARD; margin]].concat();
        let mut shared = shared.then(|| comm.alloc(private.len()).unwrap());
        shared.iter_mut().for_each(|buffer| buffer.upload(0, &private).unwrap());
        Self { private, shared, margin }
    }

    /// The part in use, once the guards are seen to be intact.
    pub fn bytes(&mut self) -> &mut [u8] {
        let all = self.shared.as_mut().map_or(&mut self.private[..], |b| b.as_mut_slice().unwrap());
        let (before, rest) = all.split_at_mut(self.margin);
        let (bytes, after) = rest.split_at_mut(rest.len() - self.margin);
        assert!(before.iter().chain(&*after).all(|&byte| byte == GUARD), "a write out of bounds");
        bytes
    }
}

#[derive(Clone, Copy, Debug)]
struct Case {
    variant: (OpKind, Algo),
    dtype: DType,
    op: ReduceOp,
    count: usize,
    root: usize,
    seed: u64,
    /// These three have a bit for each rank.
    shared: u64,
    in_place: u64,
    misaligned: u64,
}

fn rank_bits() -> impl Strategy<Value = u64> {
    prop_oneof![Just(0), Just(u64::MAX), any::<u64>()]
}

fn case(count: impl Strategy<Value = usize>) -> impl Strategy<Value = Case> {
    let what = (select(&VARIANTS[..]), select(&DTYPES[..]), select(ReduceOp::ALL), count);
    let how = (0..64usize, 0..1u64 << 32, rank_bits(), rank_bits(), rank_bits());
    (what, how).prop_map(
        |((variant, dtype, op, count), (root, seed, shared, in_place, misaligned))| Case {
            variant,
            dtype,
            op,
            count,
            root,
            seed,
            shared,
            in_place,
            misaligned,
        },
    )
}

fn check(comms: &[Comm], cases: &[Case]) {
    let size = comms.len();
    let prepare = |&Case { variant: (kind, _), dtype, op, count, root, seed, .. }: &Case| {
        let cut = matches!(kind, OpKind::ReduceScatter | OpKind::Scatter | OpKind::AllToAll);
        let count = if cut { count * size } else { count };
        let inputs: Vec<_> =
            (0..size as u64).map(|r| reference::data(seed + r, count, dtype)).collect();
        (reference::outputs(kind, &inputs, dtype, op, root % size), inputs)
    };
    let prepared: Vec<_> = cases.iter().map(prepare).collect();
    on_each(comms, |comm| {
        for (case, (outputs, inputs)) in cases.iter().zip(&prepared) {
            let rank = comm.rank() as usize;
            check_rank(comm, case, &inputs[rank], outputs[rank].as_deref());
        }
    });
}

fn check_rank(comm: &Comm, case: &Case, input: &[u8], expected: Option<&[u8]>) {
    let (rank, size, (kind, algo)) = (comm.rank() as usize, comm.size() as usize, case.variant);
    let mine = |bits: u64| bits >> rank & 1 == 1;
    let memory = |bytes: &[u8]| {
        Memory::new(comm, mine(case.shared), 3 * usize::from(mine(case.misaligned)), bytes)
    };
    let run = |input: Input<'_>, output: Output<'_>| {
        let (input, output) = (input.cast(case.dtype), output.cast(case.dtype));
        let (op, root) = (case.op, (case.root % size) as u32);
        let call = match kind {
            OpKind::AllReduce => Call::all_reduce(input, output, op),
            OpKind::AllGather => Call::all_gather(input, output),
            OpKind::ReduceScatter => Call::reduce_scatter(input, output, op),
            OpKind::Broadcast => Call::broadcast(input, output, root),
            OpKind::Reduce => Call::reduce(input, output, op, root),
            OpKind::Gather => Call::gather(input, output, root),
            OpKind::Scatter => Call::scatter(input, output, root),
            _ => Call::all_to_all(input, output),
        };
        comm.run(call.algo(algo)).unwrap();
    };
    let block = case.count * case.dtype.size();
    let larger = kind.bytes(case.count as u64, case.dtype, size as u32) as usize;
    let place = |len: usize| if len < larger { rank * block..(rank + 1) * block } else { 0..len };
    if mine(case.in_place) {
        let mut whole = vec![GUARD; larger];
        whole[place(input.len())].copy_from_slice(input);
        let mut buffer = memory(&whole);
        run(InPlace.into(), buffer.bytes().into());
        expected.inspect(|expected| whole[place(expected.len())].copy_from_slice(expected));
        assert!(buffer.bytes() == whole, "rank {rank} of {size}: {case:?}");
    } else {
        let expected = expected.unwrap_or_default();
        let (mut source, mut target) = (memory(input), memory(&vec![GUARD; expected.len()]));
        run(source.bytes().into(), target.bytes().into());
        assert!(target.bytes() == expected, "rank {rank} of {size}: {case:?}");
        assert!(source.bytes() == input, "rank {rank} of {size} had its input changed: {case:?}");
    }
}

fn plain(variant: (OpKind, Algo), count: usize, shared: u64) -> Case {
    let (dtype, op) = (DType::I64, ReduceOp::Sum);
    Case { variant, dtype, op, count, root: 37, seed: 1, shared, in_place: 0, misaligned: 0 }
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn short_collectives_match_the_reference(
        size in 1..=8u32,
        cpu_each: bool,
        cases in prop::collection::vec(case(prop_oneof![0..4usize, 0..70usize, 0..3000usize]), 24),
    ) {
        check(&builder().assume_a_cpu_each(cpu_each).connect_threads(size).unwrap(), &cases);
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn collectives_of_many_chunks_match_the_reference(
        size in 2..=5u32,
        cpu_each: bool,
        cases in prop::collection::vec(case(8_000..90_000usize), 6),
    ) {
        check(&builder().assume_a_cpu_each(cpu_each).connect_threads(size).unwrap(), &cases);
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    #[ignore = "slow in a debug build"]
    fn collectives_match_the_reference_at_length(
        size in 1..=8u32,
        cpu_each: bool,
        cases in prop::collection::vec(case((0..19u32).prop_flat_map(|bits| 0..2usize.pow(bits))), 16),
    ) {
        check(&builder().assume_a_cpu_each(cpu_each).connect_threads(size).unwrap(), &cases);
    }
}

#[test]
fn every_algorithm_takes_empty_buffers() {
    for size in [1, 3] {
        check(&world(size), &VARIANTS.map(|variant| plain(variant, 0, 0b101)));
    }
}

#[test]
fn every_algorithm_runs_on_up_to_64_ranks() {
    for (size, count) in [(13, 1100), (33, 3), (64, 300)] {
        let cases =
            [0, u64::MAX].map(|shared| VARIANTS.map(|variant| plain(variant, count, shared)));
        check(&world(size), cases.as_flattened());
    }
}

#[test]
fn outputs_too_large_for_the_cache_are_right() {
    let big = |variant: usize, shared| Case {
        misaligned: 1,
        ..plain(VARIANTS[variant], (2 << 20) + 5, shared)
    };
    check(&world(2), &[big(0, 0), big(0, 3), big(7, 0)]);
}

#[test]
fn every_rank_gets_the_same_bits_from_sums_that_round() {
    let comms = world(5);
    for (algo, count, shared) in [Algo::Direct, Algo::Ring]
        .into_iter()
        .flat_map(|algo| [(algo, 7, false), (algo, 40_001, false), (algo, 40_001, true)])
    {
        let value = |rank: u32, i: usize| {
            (i as f32 + 0.1).sin() * 30f32.powi(((rank as usize + i) % 5) as i32)
        };
        let sums = on_each(&comms, |comm| {
            let mut data: Vec<f32> = (0..count).map(|i| value(comm.rank(), i)).collect();
            let mut buffer = comm.alloc(count).unwrap();
            buffer.upload(0, &data).unwrap();
            let data = if shared { buffer.as_mut_slice().unwrap() } else { &mut data[..] };
            comm.run(Call::all_reduce(InPlace, &mut *data, ReduceOp::Sum).algo(algo)).unwrap();
            data.to_vec()
        });
        assert!(sums.iter().all(|sum| *sum == sums[0]), "{algo} {count} {shared}");
        for (i, &sum) in sums[0].iter().enumerate() {
            let exact: f64 = (0..5).map(|rank| f64::from(value(rank, i))).sum();
            assert!((f64::from(sum) - exact).abs() <= exact.abs() * 1e-6);
        }
    }
}

#[test]
fn a_nan_survives_min_and_max() {
    on_each(&world(3), |comm| {
        for op in [ReduceOp::Min, ReduceOp::Max] {
            let mut data = [1.0f32; 40];
            data[comm.rank() as usize * 17] = f32::NAN;
            comm.all_reduce(InPlace, &mut data, op).unwrap();
            assert!(data.iter().enumerate().all(|(i, x)| x.is_nan() == (i % 17 == 0)));
        }
    });
}

#[test]
fn nobody_leaves_a_barrier_before_all_have_come() {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
    let arrivals = AtomicU32::new(0);
    on_each(&world(8), |comm| {
        for round in 1..=100 {
            arrivals.fetch_add(1, SeqCst);
            comm.barrier().unwrap();
            assert!(arrivals.load(SeqCst) >= 8 * round);
        }
    });
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn uneven_all_to_all_delivers_every_part(
        size in 1..=6usize,
        counts in prop::collection::vec(prop_oneof![Just(0), 0..9usize, 0..9000usize], 36),
        dtype in select(&DTYPES[..]),
        shared in rank_bits(),
    ) {
        let part = |from: usize, to: usize| reference::data((from * 6 + to) as u64, counts[from * 6 + to], dtype);
        on_each(&world(size as u32), |comm| {
            let rank = comm.rank() as usize;
            let sent: Vec<_> = (0..size).map(|to| part(rank, to)).collect();
            let expected: Vec<_> = (0..size).map(|from| part(from, rank)).collect();
            let lens = |parts: &[Vec<u8>]| parts.iter().map(|part| part.len() / dtype.size()).collect::<Vec<_>>();
            let memory = |bytes: &[u8]| Memory::new(comm, shared >> rank & 1 == 1, 8, bytes);
            let (mut input, mut output) = (memory(&sent.concat()), memory(&vec![0; expected.concat().len()]));
            let (from, to) = (Input::from(input.bytes()).cast(dtype), Output::from(output.bytes()).cast(dtype));
            comm.all_to_all_v(from, &lens(&sent), to, &lens(&expected)).unwrap();
            assert!(output.bytes() == expected.concat());
        });
    }
}
