//! GPU timing as an outside library uses it, around a kernel that knows nothing of the profiler.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use collscope_algos::{Backend, DType, OpKind, WorkResult};
use collscope_model::Timer;
use collscope_profiler::gpu::GpuTimer;
use collscope_profiler::gpu::driver::{Entered, Stream};
use collscope_profiler::{CommInfo, Communicator, Config, Hooks, Op, OpInfo, Profiler};

use crate::device::{self, Graph, Spinner};
use crate::standin;
use crate::support::{Job, counts, eventually, gpu, results, samples};

const MS: Duration = Duration::from_millis(1);

struct Library {
    timer: GpuTimer,
    comm: Communicator,
    stream: Stream,
    spinner: &'static Spinner,
    job: Job,
    _inside: Entered,
}

impl Library {
    fn new(job: Job) -> Self {
        Self::with_counter(job, None)
    }

    fn with_counter(job: Job, counter: Option<Arc<AtomicU64>>) -> Self {
        let (_inside, spinner) = (device::enter(), Spinner::get());
        let mut comm = job.profiler.communicator(CommInfo::new("outside", 7, 0, 2).device(0));
        if let Some(counter) = counter {
            comm = comm.sample_counter(counter);
        }
        let (comm, stream) = (comm.register(), Stream::create().unwrap());
        Self { timer: GpuTimer::new(&comm).unwrap(), comm, stream, spinner, job, _inside }
    }

    fn run(&self, op: Op<'_>, length: Duration) {
        // SAFETY: the stream is never destroyed.
        let op = unsafe { self.timer.begin(op, self.stream.raw() as u64) };
        self.spinner.spin(self.stream, length);
        op.end();
    }

    fn reduce(&self, length: Duration) {
        self.run(Op::all_reduce(1024, DType::F32), length);
    }

    fn finish(&self) -> &Job {
        self.stream.synchronize().unwrap();
        &self.job
    }
}

fn job(weight: i64) -> Job {
    Job::new(Backend::Cuda, 1).weight(weight)
}

#[test]
fn a_sample_separates_time_queued_from_time_running() {
    let _gpu = gpu();
    let library = Library::new(job(1));
    let gate = library.spinner.block(library.stream);
    library.reduce(10 * MS);
    thread::sleep(60 * MS);
    assert_eq!(results(&library.job), [[None]], "it has not run yet");
    drop(gate);
    let [sample] = &samples(&library.finish().profiler)[..] else { panic!("one sample") };
    assert_eq!((sample.timer, sample.result), (Timer::GpuEvents, WorkResult::Success));
    assert!(Duration::from_nanos(sample.queued_ns) > 40 * MS, "{sample:?}");
    assert!(Duration::from_nanos(sample.running_ns) + MS > library.spinner.last_length());
}

#[test]
#[cfg_attr(real_gpu, ignore = "needs the stand-in")]
fn only_sampled_ops_record_timed_events_and_no_op_waits() {
    let _gpu = gpu();
    let driver = standin::required();
    let library = Library::new(job(10));
    let gate = library.spinner.block(library.stream);
    let calls = || (driver.calls(c"timed record"), driver.blocking_calls_on_this_thread());
    let before = calls();
    (0..100).for_each(|_| library.reduce(Duration::ZERO));
    assert_eq!(calls(), (before.0 + 20, before.1));
    drop(gate);
    assert_eq!(results(library.finish()), [[Some(WorkResult::Success); 100]]);
    let seqs: Vec<_> = samples(&library.job.profiler).iter().map(|sample| sample.seq).collect();
    assert_eq!(seqs, (0..100).step_by(10).collect::<Vec<_>>());
}

#[test]
fn an_empty_pool_drops_samples_counts_them_and_refills() {
    let _gpu = gpu();
    let library = Library::new(job(1).set("gpu_event_pool", "4"));
    let gate = library.spinner.block(library.stream);
    (0..10).for_each(|_| library.reduce(Duration::ZERO));
    drop(gate);
    assert_eq!(counts(library.finish()), (4, 6));
    (0..4).for_each(|_| library.reduce(Duration::ZERO));
    assert_eq!(counts(library.finish()), (8, 6));
    assert_eq!(results(&library.job), [[Some(WorkResult::Success); 14]]);
}

#[test]
#[cfg_attr(real_gpu, ignore = "needs the stand-in")]
fn times_follow_the_hosts_clock_when_the_gpus_has_drifted() {
    let _gpu = gpu();
    let driver = standin::required();
    let library = Library::new(job(1));
    library.reduce(Duration::ZERO);
    samples(&library.finish().profiler);
    // Under the first anchor, the next op would seem to start before it was issued.
    driver.shift_gpu_clock(-5_000_000_000);
    thread::sleep(1100 * MS);
    let gate = library.spinner.block(library.stream);
    library.reduce(Duration::ZERO);
    thread::sleep(300 * MS);
    drop(gate);
    let queued_ns = samples(&library.finish().profiler)[1].queued_ns;
    assert!(queued_ns > 150_000_000, "{queued_ns}");
}

#[test]
fn each_of_a_thousand_replays_is_an_op_with_its_own_count() {
    let _gpu = gpu();
    // The library is not told of replays, so its own counter stands still.
    let library = Library::with_counter(job(7), Some(Arc::new(AtomicU64::new(1))));
    let graph = Graph::capture(library.stream, || library.reduce(Duration::from_micros(20)));
    assert!(results(&library.job).concat().is_empty(), "capturing runs nothing");
    (0..1000).for_each(|_| graph.launch(library.stream));
    assert_eq!(results(library.finish()), [[Some(WorkResult::Success); 1000]]);
    let samples = samples(&library.job.profiler);
    let seqs: Vec<_> = samples.iter().map(|sample| sample.seq).collect();
    assert_eq!(seqs, (0..1000).step_by(7).collect::<Vec<_>>());
    assert!(samples.iter().all(|it| it.timer == Timer::GpuClock && it.running_ns >= 18_000));
    assert_eq!(counts(&library.job).1, 0);
}

#[test]
fn a_collector_that_falls_behind_drops_samples_but_no_op() {
    /// Holds the collector up in the first op that it begins.
    struct Stall(Arc<Barrier>);

    impl Hooks for Stall {
        fn op_begin(&self, op: &OpInfo<'_>) {
            if op.seq == 0 {
                self.0.wait();
            }
        }
    }

    let _gpu = gpu();
    let (mut job, all_replayed) = (job(1), Arc::new(Barrier::new(2)));
    job.profiler = Profiler::builder(Config::default()).hooks(Stall(all_replayed.clone())).build();
    let library = Library::new(job);
    let graph =
        Graph::capture(library.stream, || (0..10).for_each(|_| library.reduce(Duration::ZERO)));
    (0..500).for_each(|_| graph.launch(library.stream));
    library.finish();
    all_replayed.wait();
    eventually(|| counts(&library.job) == (4096, 904));
    assert_eq!(library.comm.next_seq(), 5000);
}

#[test]
fn each_replay_of_a_group_is_a_group_with_one_decision() {
    let _gpu = gpu();
    let library = Library::new(job(2));
    // Receives run one ahead of sends, so on their own counts they would be sampled in turn.
    library.run(Op::recv(1, DType::I32, 1), Duration::ZERO);
    let graph = Graph::capture(library.stream, || {
        let (group, stream) = (library.job.profiler.group(), library.stream.raw() as u64);
        let ops = [Op::send(1, DType::I32, 1), Op::recv(1, DType::I32, 1)];
        // SAFETY: the stream is never destroyed.
        let ops = ops.map(|op| unsafe { library.timer.begin_in(&group, op, stream) });
        library.spinner.spin(library.stream, Duration::ZERO);
        ops.into_iter().for_each(|op| op.end());
    });
    (0..4).for_each(|_| graph.launch(library.stream));
    let samples = samples(&library.finish().profiler);
    let seqs = |kind| {
        samples.iter().filter(move |it| it.kind == kind).map(|it| it.seq).collect::<Vec<_>>()
    };
    assert_eq!((seqs(OpKind::Send), seqs(OpKind::Recv)), (vec![0, 2], vec![0, 1, 3]));
}

#[test]
fn eager_ops_take_their_place_among_replays() {
    let _gpu = gpu();
    let library = Library::new(job(1));
    library.run(Op::barrier(), Duration::ZERO);
    let graph = Graph::capture(library.stream, || {
        library.reduce(Duration::ZERO);
        library.run(Op::all_to_all_v(&[1, 2], &[3, 4], DType::I32), Duration::ZERO);
    });
    // Both eager ops are issued before the GPU has started any replay.
    let gate = library.spinner.block(library.stream);
    for _ in 0..2 {
        graph.launch(library.stream);
        library.run(Op::barrier(), Duration::ZERO);
    }
    drop(gate);
    let samples = samples(&library.finish().profiler);
    use OpKind::{AllReduce, AllToAllV, Barrier};
    let kinds: Vec<_> = samples.iter().map(|sample| sample.kind).collect();
    assert_eq!(kinds, [Barrier, AllReduce, AllToAllV, Barrier, AllReduce, AllToAllV, Barrier]);
    assert_eq!((samples[5].bytes_sent, samples[5].bytes_received), (12, 28));
}

#[test]
fn collecting_does_not_invalidate_a_capture() {
    let _gpu = gpu();
    let library = Library::new(job(1));
    let other = Stream::create().unwrap();
    let gate = library.spinner.block(library.stream);
    (0..5).for_each(|_| library.reduce(Duration::ZERO));
    Graph::capture(other, || {
        drop(gate);
        eventually(|| counts(&library.job) == (5, 0));
        library.spinner.spin(other, Duration::ZERO);
    });
}

#[test]
fn a_graph_outlives_its_timer() {
    let _gpu = gpu();
    let Library { timer, stream, spinner, job, _inside, .. } = Library::new(job(1));
    let graph = Graph::capture(stream, || {
        // SAFETY: the stream is never destroyed.
        let op = unsafe { timer.begin(Op::barrier(), stream.raw() as u64) };
        spinner.spin(stream, Duration::ZERO);
        op.end();
    });
    graph.launch(stream);
    stream.synchronize().unwrap();
    drop(timer);
    let next = Library::new(self::job(1));
    graph.launch(stream);
    stream.synchronize().unwrap();
    assert_eq!([counts(&job), counts(&next.job)], [(1, 0), (0, 0)]);
}

#[test]
fn ops_stuck_on_the_gpu_time_out_whether_or_not_they_have_started() {
    let _gpu = gpu();
    for with_graph in [false, true] {
        let library = Library::new(job(0).set("timeout", "200ms"));
        let _graph = with_graph.then(|| Graph::capture(library.stream, || library.reduce(MS)));
        let gate = library.spinner.block(library.stream);
        library.reduce(MS);
        eventually(|| library.comm.failure().is_some());
        drop(gate);
        assert_eq!(results(library.finish()), [[Some(WorkResult::Timeout)]]);
    }
}

#[test]
fn a_failed_or_forgotten_launch_is_recorded_as_such() {
    let _gpu = gpu();
    for with_graph in [false, true] {
        let library = Library::new(job(1));
        let _graph = with_graph.then(|| Graph::capture(library.stream, || library.reduce(MS)));
        // SAFETY: the stream is never destroyed.
        let begin = || unsafe { library.timer.begin(Op::barrier(), library.stream.raw() as u64) };
        drop(begin());
        begin().fail(42, "no route");
        let wanted = [WorkResult::Unknown, WorkResult::CommError].map(Some);
        assert_eq!(results(library.finish()), [wanted]);
        let failure = library.comm.failure().unwrap();
        assert!(failure.code() == 42 && failure.message().contains("no route"));
    }
}

#[test]
#[cfg_attr(real_gpu, ignore = "needs the stand-in")]
fn a_driver_error_costs_one_sample_or_one_result() {
    let _gpu = gpu();
    let driver = standin::required();
    let library = Library::new(job(1));
    let faults = [
        (c"cuEventRecord", 999),
        (c"cuEventElapsedTime", 999),
        (c"cuStreamWriteValue32_v2", 999),
        // Not supported: a kernel writes the mark instead.
        (c"cuStreamWriteValue32_v2", 801),
    ];
    for (function, error) in faults {
        driver.fail_next(function, error);
        library.reduce(Duration::ZERO);
        samples(&library.finish().profiler);
    }
    use WorkResult::{Success, Unknown};
    assert_eq!(results(&library.job), [[Success, Success, Unknown, Success].map(Some)]);
    assert_eq!(counts(&library.job), (1, 3));
}

#[test]
#[cfg_attr(real_gpu, ignore = "needs the stand-in")]
fn a_fault_on_the_gpu_fails_the_ops_in_flight() {
    let _gpu = gpu();
    let driver = standin::required();
    let library = Library::new(job(1));
    let gate = library.spinner.block(library.stream);
    library.reduce(MS);
    driver.break_device(0, 700);
    eventually(|| library.comm.failure().is_some());
    driver.break_device(0, 0);
    drop(gate);
    assert!(library.comm.failure().unwrap().message().contains("ILLEGAL_ADDRESS"));
    assert_eq!(results(library.finish()), [[Some(WorkResult::CommError)]]);
}

#[test]
fn a_timer_needs_a_context_unless_the_profiler_is_off() {
    let _gpu = gpu();
    let timer = |job: Job| {
        GpuTimer::new(&job.profiler.communicator(CommInfo::new("outside", 7, 0, 1)).register())
    };
    let without_context = thread::spawn(move || [timer(job(1)), timer(job(1).unprofiled())]);
    let [on, off] = without_context.join().unwrap();
    assert!(on.unwrap_err().to_string().contains("no current CUDA context"));
    // SAFETY: a disabled timer does not use the stream.
    unsafe { off.unwrap().begin(Op::barrier(), 0xdead).end() };
}
