//! Every algorithm against the reference.

use std::time::Duration;

use collscope_algos::{Algo, Backend, Buffer, Call, Comm, DType, InPlace, OpKind, ReduceOp};
use collscope_model::{Phase, Timer};
use collscope_profiler::gpu::driver::Stream;

use crate::device::{self, Graph, Spinner};
use crate::support::{Job, Placement, each_rank, gpu, in_processes, samples};
use crate::{reference, standin};

const TYPES: [DType; 5] = [DType::F32, DType::F16, DType::BF16, DType::I32, DType::I64];
const GUARD: u8 = 0xa5;

/// One call, with each rank's buffers at an offset of their own inside larger ones.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: OpKind,
    pub algo: Algo,
    pub dtype: DType,
    pub reduction: ReduceOp,
    pub count: usize,
    /// Rank r's input starts `r * skew[0] + skew[1]` elements in, and its output `skew[1]`.
    pub skew: [usize; 2],
    pub in_place: bool,
}

pub const PLAIN: Case = Case {
    kind: OpKind::AllReduce,
    algo: Algo::Direct,
    dtype: DType::F32,
    reduction: ReduceOp::Sum,
    count: 1000,
    skew: [0, 0],
    in_place: false,
};

const PROGRAMS: [(OpKind, Algo); 6] = [
    (OpKind::AllReduce, Algo::Direct),
    (OpKind::AllReduce, Algo::Ring),
    (OpKind::AllGather, Algo::Direct),
    (OpKind::AllGather, Algo::Ring),
    (OpKind::ReduceScatter, Algo::Direct),
    (OpKind::Broadcast, Algo::Direct),
];

/// Runs cases on one rank.
pub struct Checker<'a> {
    comm: &'a Comm,
    buffers: [Buffer<u8>; 2],
    seed: u64,
}

impl<'a> Checker<'a> {
    /// `owner` allocates the buffers; another communicator's peers cannot address them.
    pub fn new(comm: &'a Comm, owner: &Comm, bytes: usize) -> Self {
        Self { comm, buffers: [(); 2].map(|()| owner.alloc(bytes + 1024).unwrap()), seed: 0 }
    }

    fn expectation(&self, Case { kind, dtype, reduction, count, .. }: Case) -> [Vec<u8>; 2] {
        let (seed, rank, size) = (self.seed, self.comm.rank(), self.comm.size());
        let total = if kind == OpKind::ReduceScatter { count * size as usize } else { count };
        let input = |rank| reference::input(seed, rank, total, dtype, reduction);
        let output = match kind {
            OpKind::AllGather => (0..size).map(input).collect::<Vec<_>>().concat(),
            OpKind::Broadcast => input(size - 1),
            _ => {
                let all = reference::reduced(seed, size, total, dtype, reduction);
                let first = if kind == OpKind::AllReduce { 0 } else { rank as usize * count };
                all[first * dtype.size()..][..count * dtype.size()].to_vec()
            }
        };
        [input(rank), output]
    }

    pub fn check(&mut self, case: Case) {
        self.seed += 1;
        let [given, wanted] = self.expectation(case);
        let (rank, width) = (self.comm.rank() as usize, case.dtype.size());
        let from = (rank * case.skew[0] + case.skew[1]) * width;
        let to = case.skew[1] * width;
        let [input, output] = &mut self.buffers;
        let mut seen = vec![GUARD; to + given.len().max(wanted.len()) + 64];
        let mut expected = seen.clone();
        // In place, the smaller buffer is this rank's part of the larger.
        let part = |own: &[u8], other: &[u8]| {
            to + if case.in_place && own.len() < other.len() { rank * own.len() } else { 0 }
        };
        let (input_at, output_at) = (part(&given, &wanted), part(&wanted, &given));
        let (source, length) = if case.in_place {
            seen[input_at..][..given.len()].copy_from_slice(&given);
            expected.copy_from_slice(&seen);
            (InPlace.into(), given.len().max(wanted.len()))
        } else {
            input.upload(from, &given).unwrap();
            (input.input().slice(from..from + given.len()).cast(case.dtype), wanted.len())
        };
        expected[output_at..][..wanted.len()].copy_from_slice(&wanted);
        output.upload(0, &seen).unwrap();
        let target = output.output().slice(to..to + length).cast(case.dtype);
        let call = match case.kind {
            OpKind::AllReduce => Call::all_reduce(source, target, case.reduction),
            OpKind::AllGather => Call::all_gather(source, target),
            OpKind::ReduceScatter => Call::reduce_scatter(source, target, case.reduction),
            _ => Call::broadcast(source, target, self.comm.size() - 1),
        };
        self.comm.run(call.algo(case.algo)).unwrap();
        output.download(0, &mut seen).unwrap();
        if seen != expected {
            let wrong = seen.iter().zip(&expected).position(|(seen, expected)| seen != expected);
            panic!("rank {rank} of {}: byte {wrong:?} of {case:?}", self.comm.size());
        }
    }

    /// Every program, at sizes that take one lane, several, and several chunks of a slab.
    fn check_programs(&mut self, counts: &[usize]) {
        for (index, &count) in counts.iter().enumerate() {
            for (number, (kind, algo)) in PROGRAMS.into_iter().enumerate() {
                let turn = index + number;
                let shares = matches!(kind, OpKind::AllGather | OpKind::ReduceScatter);
                let count = if shares { count.div_ceil(self.comm.size() as usize) } else { count };
                let (dtype, in_place) = (TYPES[turn % TYPES.len()], turn % 2 == 1);
                self.check(Case { kind, algo, dtype, count, in_place, ..PLAIN });
            }
        }
    }
}

/// Enough 16-bit elements for more than one chunk in each lane's slab.
fn large_count() -> usize {
    if standin::get().is_some() { 70_001 } else { 1_000_003 }
}

#[test]
fn every_algorithm_is_right_for_any_number_of_ranks() {
    let _gpu = gpu();
    for size in [1, 2, 3, 5, 8] {
        each_rank(Job::new(Backend::Cuda, size).connect(), |comm| {
            let counts =
                if size == 3 || size == 8 { &[0, 1, 4099, 20_003][..] } else { &[1, 4099] };
            Checker::new(&comm, &comm, 8 * 20_100).check_programs(counts);
        });
    }
}

#[test]
fn every_type_and_reduction_is_right_in_every_allreduce() {
    let _gpu = gpu();
    each_rank(Job::new(Backend::Cuda, 3).connect(), |comm| {
        let mut checker = Checker::new(&comm, &comm, 1 << 19);
        let two_shot_bytes = if standin::get().is_some() { 42_000 } else { 300_000 };
        for &dtype in DType::ALL.iter().filter(|it| comm.supports(PLAIN.kind, **it, ReduceOp::Sum))
        {
            for &reduction in ReduceOp::ALL {
                let case = Case { dtype, reduction, count: 531, ..PLAIN };
                checker.check(case);
                checker.check(Case { algo: Algo::Ring, ..case });
            }
            checker.check(Case { dtype, count: two_shot_bytes / dtype.size() + 1, ..PLAIN });
        }
        assert!(TYPES.iter().all(|&dtype| comm.supports(PLAIN.kind, dtype, ReduceOp::Min)));
    });
}

#[test]
fn buffers_may_have_any_alignment() {
    let _gpu = gpu();
    each_rank(Job::new(Backend::Cuda, 3).connect(), |comm| {
        let mut checker = Checker::new(&comm, &comm, 1 << 19);
        for (turn, (kind, algo)) in PROGRAMS.into_iter().enumerate() {
            for (skew, count) in [([0, 1], 1), ([0, 3], 777), ([1, 0], 777), ([3, 1], 21_001)] {
                let dtype = TYPES[(turn + skew[0] + skew[1]) % TYPES.len()];
                checker.check(Case { kind, algo, dtype, count, skew, ..PLAIN });
            }
        }
    });
}

#[test]
fn ranks_on_several_gpus_use_shared_buffers_and_stage_others() {
    let _gpu = gpu();
    let job = Job::new(Backend::Cuda, 4).placed(Placement::Spread);
    let pairs = job.connect().into_iter().zip(job.connect()).collect();
    each_rank(pairs, |(comm, other): (Comm, Comm)| {
        let bytes = 8 * (large_count() + 8);
        let [mut shared, mut private] = [&comm, &other].map(|it| Checker::new(&comm, it, bytes));
        shared.check_programs(&[20_003]);
        private.check_programs(&[large_count()]);
        // One rank whose buffers are out of reach is enough to make all of them stage.
        shared.seed = private.seed;
        if comm.rank() == 2 { private } else { shared }.check_programs(&[20_003]);
    });
}

#[test]
fn ranks_in_several_processes_share_memory_by_ipc() {
    let name = "collectives::ranks_in_several_processes_share_memory_by_ipc";
    let statuses = in_processes(name, 2, |job| {
        let [comm, other] = ["first", "second"].map(|name| job.connect_rank(name));
        Checker::new(&comm, &comm, 1 << 20).check_programs(&[100, 70_001]);
        // These replace the buffers above, which the peer must unmap first.
        Checker::new(&comm, &comm, 1 << 20).check(PLAIN);
        // On a real GPU, this many take several chunks of each slab.
        let count = if standin::get().is_some() { 70_001 } else { 20_000_003 };
        let mut private = Checker::new(&comm, &other, 8 * count);
        private.check_programs(&[70_001]);
        private.check(Case { count, ..PLAIN });
    });
    assert!(statuses.iter().all(|status| status.success()), "{statuses:?}");
}

#[test]
fn calls_in_a_row_need_no_wait_between_them() {
    let _gpu = gpu();
    each_rank(Job::new(Backend::Cuda, 4).connect(), |comm| {
        let mut values = comm.alloc::<i64>(9000).unwrap();
        values.upload(0, &[1; 9000]).unwrap();
        let mut expected = [1; 9000];
        for turn in 0..30 {
            let (count, algo) =
                ([3, 9000, 2000][turn % 3], [Algo::Direct, Algo::Ring][turn / 3 % 2]);
            let call = Call::all_reduce(InPlace, values.output().slice(0..count), ReduceOp::Sum);
            comm.run(call.algo(algo)).unwrap();
            expected[..count].iter_mut().for_each(|value| *value *= 4);
        }
        assert_eq!(values.to_vec().unwrap(), expected);
    });
}

#[test]
fn a_rank_that_runs_ahead_overwrites_no_one_shot_input() {
    let _gpu = gpu();
    each_rank(Job::new(Backend::Cuda, 3).weight(0).connect(), |comm| {
        let mut values = comm.alloc::<i32>(400).unwrap();
        values.upload(0, &(0..400).collect::<Vec<_>>()).unwrap();
        for at in 0..400 {
            comm.all_reduce(InPlace, values.output().slice(at..at + 1), ReduceOp::Sum).unwrap();
        }
        assert_eq!(values.to_vec().unwrap(), (0..1200).step_by(3).collect::<Vec<_>>());
    });
}

#[test]
fn host_slices_and_work_give_their_results_back() {
    let _gpu = gpu();
    each_rank(Job::new(Backend::Cuda, 3).placed(Placement::Spread).connect(), |comm| {
        let (rank, mut all) = (comm.rank() as i32, [0; 6]);
        comm.all_gather(&[rank, -rank], &mut all).unwrap();
        assert_eq!(all, [0, 0, 1, -1, 2, -2]);
        let works = [1, 2].map(|factor| {
            let values = vec![factor * rank; 30_000];
            comm.start(values, |values| Call::all_reduce(InPlace, values, ReduceOp::Sum))
        });
        assert_eq!(works.map(|work| work.wait().unwrap()), [[3; 30_000], [6; 30_000]]);
        comm.barrier().unwrap();
    });
}

#[test]
fn a_call_on_another_stream_follows_the_call_before() {
    let _gpu = gpu();
    let (spinner, _inside) = (Spinner::get(), device::enter());
    let others = [(); 2].map(|()| Stream::create().unwrap());
    each_rank(Job::new(Backend::Cuda, 2).connect(), |comm| {
        let mut values = comm.alloc::<i32>(100).unwrap();
        values.upload(0, &[1; 100]).unwrap();
        let other = others[comm.rank() as usize];
        spinner.spin(other, Duration::from_millis(30));
        // SAFETY: the stream is never destroyed.
        let first = unsafe {
            Call::all_reduce(InPlace, &mut values, ReduceOp::Sum).stream(other.raw() as u64)
        };
        comm.run(first).unwrap();
        comm.all_reduce(InPlace, &mut values, ReduceOp::Prod).unwrap();
        assert_eq!(values.to_vec().unwrap(), [4; 100]);
    });
}

#[test]
fn a_split_communicator_reduces_among_its_own_ranks() {
    let _gpu = gpu();
    each_rank(Job::new(Backend::Cuda, 5).connect(), |comm| {
        let color = (comm.rank() < 4).then_some(comm.rank() % 2);
        if let Some(half) = comm.split("half", color, -i64::from(comm.rank())).unwrap() {
            let mut ranks = [0; 2];
            half.all_gather(&[comm.rank()], &mut ranks).unwrap();
            assert_eq!(ranks, [comm.rank() % 2 + 2, comm.rank() % 2]);
        }
        comm.barrier().unwrap();
        comm.synchronize().unwrap();
    });
}

#[test]
fn the_parts_of_a_split_stay_within_their_ranks_shares_of_the_gpu() {
    let _gpu = gpu();
    let (first_launched, count) = (std::sync::Barrier::new(4), large_count());
    each_rank(Job::new(Backend::Cuda, 4).connect(), |comm| {
        let pair = comm.split("pair", Some(comm.rank() / 2), 0).unwrap().unwrap();
        let mut values = comm.alloc::<i32>(count).unwrap();
        values.upload(0, &vec![1; count]).unwrap();
        assert_eq!(pair.stream(), comm.stream());
        // One rank of each pair must leave room for its partner.
        if pair.rank() == 1 {
            first_launched.wait();
            std::thread::sleep(Duration::from_millis(50));
        }
        pair.all_reduce(InPlace, &mut values, ReduceOp::Sum).unwrap();
        comm.all_reduce(InPlace, &mut values, ReduceOp::Sum).unwrap();
        if pair.rank() == 0 {
            first_launched.wait();
        }
        assert!(values.to_vec().unwrap() == vec![8; count]);
    });
}

#[test]
fn sampled_ops_have_event_times_and_the_devices_phases() {
    let _gpu = gpu();
    let job = Job::new(Backend::Cuda, 2).weight(2);
    each_rank(job.connect(), |comm| {
        let mut checker = Checker::new(&comm, &comm, 1 << 20);
        for count in [10, 10, 100_000, 100_000, 100_000] {
            checker.check(Case { count, ..PLAIN });
        }
    });
    let samples = samples(&job.profiler);
    for rank in 0..2 {
        let own: Vec<_> = samples.iter().filter(|sample| sample.rank == rank).collect();
        assert_eq!(own.iter().map(|sample| sample.seq).collect::<Vec<_>>(), [0, 2, 4]);
        for sample in own {
            assert_eq!((sample.timer, sample.device), (Timer::GpuEvents, Some(0)));
            let [ctrl, data] = [Phase::Ctrl, Phase::Data].map(|phase| sample.phase(phase).unwrap());
            assert!(data.total_ns > 0 && ctrl.end_ns <= data.end_ns, "{sample:?}");
            // Waiting for a peer is never counted as data. Each phase may be rounded up a tick.
            assert!(ctrl.total_ns + data.total_ns <= sample.running_ns + 10, "{sample:?}");
            assert!(data.end_ns <= sample.total_ns(), "{sample:?}");
        }
    }
}

#[test]
fn replays_compute_and_get_the_same_numbers_on_every_rank() {
    let _gpu = gpu();
    let (job, captured) = (Job::new(Backend::Cuda, 2).weight(3), std::sync::Barrier::new(2));
    each_rank(job.connect(), |comm| {
        let (_inside, stream) = (device::enter(), device::stream_of(comm.stream().unwrap()));
        let [mut doubled, mut other] = [(); 2].map(|()| comm.alloc::<i64>(2000).unwrap());
        doubled.upload(0, &[1; 2000]).unwrap();
        let graph = Graph::capture_locally(stream, || {
            comm.all_reduce(InPlace, &mut doubled, ReduceOp::Sum).unwrap();
            comm.run(Call::all_gather(InPlace, &mut other).algo(Algo::Ring)).unwrap();
            let error = comm.all_reduce(InPlace, &mut [1], ReduceOp::Sum).unwrap_err();
            assert!(error.to_string().contains("needs device memory"), "{error}");
        });
        // Making a graph may wait for the GPU.
        captured.wait();
        for turn in 0..40 {
            graph.launch(stream);
            // Rank 0 runs ahead of its GPU, and rank 1 lets the collector catch up.
            if comm.rank() == 1 && turn % 8 == 0 {
                comm.profiler().flush();
            }
            if turn % 2 == 0 {
                comm.barrier().unwrap();
            }
        }
        assert_eq!(doubled.to_vec().unwrap(), [1 << 40; 2000]);
    });
    use OpKind::{AllGather, AllReduce, Barrier};
    let order = [AllReduce, AllGather, Barrier, AllReduce, AllGather].repeat(20);
    let wanted: Vec<_> = (0..).zip(order).step_by(3).collect();
    let samples = samples(&job.profiler);
    for rank in 0..2 {
        let own = samples.iter().filter(|sample| sample.rank == rank);
        assert_eq!(own.map(|sample| (sample.seq, sample.kind)).collect::<Vec<_>>(), wanted);
    }
    assert!(
        samples.iter().all(|it| it.timer == Timer::GpuClock && it.phase(Phase::Ctrl).is_some())
    );
}

#[test]
#[cfg_attr(real_gpu, ignore = "needs the stand-in")]
fn device_memory_is_given_back() {
    let _gpu = gpu();
    let driver = standin::required();
    let job = Job::new(Backend::Cuda, 2);
    drop(job.connect());
    let before = driver.device_bytes();
    each_rank(job.connect(), |comm| {
        let connected = driver.device_bytes();
        for _ in 0..8 {
            let mut values = comm.alloc::<f32>(1 << 18).unwrap();
            comm.all_reduce(InPlace, values.output().slice(0..10), ReduceOp::Sum).unwrap();
            comm.synchronize().unwrap();
            assert!(driver.device_bytes() <= connected + (4 << 20));
        }
    });
    assert_eq!(driver.device_bytes(), before);
}
