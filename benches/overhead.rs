//! What the profiler costs an op, with the record file on.
//!
//! After criterion's figures comes a table of ratios to `floor`. It runs the cases in turn, many
//! times over, so that a noisy machine disturbs them all alike.

use std::hint::black_box;
use std::time::Duration;

use collscope::{
    CommInfo, Communicator, Config, DType, Label, Op, Profiler, ReduceOp, Sampler, SamplingMode,
};
use criterion::Criterion;
use rustix::time::{ClockId, clock_gettime};
use tracing_subscriber::layer::{Layer, SubscriberExt};

/// Runs a number of ops and says how long they took.
type Case = Box<dyn FnMut(u64) -> Duration>;

#[inline(always)]
fn time(ops: u64, mut op: impl FnMut(u64)) -> Duration {
    let start = thread_time();
    (0..ops).for_each(&mut op);
    thread_time() - start
}

/// It counts page faults and system calls, but not the time for which another process has the core.
fn thread_time() -> Duration {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[inline(always)]
fn cycles() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    let cycles = unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: Linux lets programs read this register.
    let cycles = unsafe {
        let cycles: u64;
        std::arch::asm!("mrs {}, cntvct_el0", out(reg) cycles, options(nomem, nostack));
        cycles
    };
    cycles
}

/// Two reads of the cycle counter and one 64-byte slot: the least that a flight record can cost.
fn floor() -> Case {
    #[derive(Clone, Copy)]
    #[repr(align(64))]
    struct Slot(#[allow(dead_code)] [u64; 8]);
    let mut ring = vec![Slot([0; 8]); 2048];
    Box::new(move |ops| {
        time(ops, |n| {
            let slot = &mut ring[n as usize % 2048];
            *slot = Slot([n, cycles(), n, n, n, n, n, cycles()]);
            black_box(slot);
        })
    })
}

struct Job {
    comm: Communicator,
    ring: Label,
    _dir: tempfile::TempDir,
}

impl Job {
    fn new(configure: impl FnOnce(&mut Config)) -> Self {
        // Not the temporary folder, which may be in memory.
        let dir =
            tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).expect("a folder for the record");
        let mut config = Config::default();
        config.dir = Some(dir.path().to_owned());
        configure(&mut config);
        let comm = Profiler::new(config).communicator(CommInfo::new("nccl", 1, 0, 8)).register();
        Self { comm, ring: Label::new("ring"), _dir: dir }
    }

    #[inline(never)]
    fn run(&self, ops: u64) -> Duration {
        time(ops, |_| {
            let op = Op::all_reduce(black_box(1024), DType::F32).reduction(ReduceOp::Sum);
            black_box(black_box(&self.comm).begin(op.algo(self.ring)).finish());
        })
    }

    /// The ops, the samples and the dropped samples so far.
    fn totals(&self) -> (u64, u64, u64) {
        let snapshot = self.comm.profiler().snapshot();
        snapshot.stats().first().map_or((0, 0, 0), |row| (row.ops(), row.samples(), row.dropped()))
    }
}

fn disabled() -> Case {
    let job = Job::new(|config| config.enable = false);
    Box::new(move |ops| job.run(ops))
}

fn should_trace() -> Case {
    let sampler = Sampler::new(SamplingMode::Modulo, 100);
    Box::new(move |ops| {
        time(ops, |n| _ = black_box(black_box(&sampler).should_trace(black_box(n))))
    })
}

/// The rule is asked about every op, and chooses only the first.
fn unsampled(config: &mut Config) {
    config.sampling_weight = 1 << 50;
}

fn recorded() -> Case {
    let job = Job::new(unsampled);
    Box::new(move |ops| job.run(ops))
}

fn sampled() -> Case {
    let job = Job::new(|config| config.sampling_weight = 1);
    let mut total = 0;
    Box::new(move |ops| {
        let took = job.run(ops);
        total += ops;
        assert_eq!(job.totals(), (total, total, 0), "every op is sampled and none is dropped");
        took
    })
}

/// As `recorded`, with the call log on. The time includes growing its file.
fn call_logged() -> Case {
    Box::new(|ops| {
        let job = Job::new(|config| {
            unsampled(config);
            config.call_log = true;
        });
        // The ring's first lap faults its pages in, which `recorded` pays only once too.
        job.run(4096);
        job.run(ops)
    })
}

fn tracing_span() -> Case {
    struct Nothing;
    impl<S: tracing::Subscriber> Layer<S> for Nothing {}
    let subscriber = tracing_subscriber::registry().with(Nothing);
    tracing::subscriber::set_global_default(subscriber).expect("the only subscriber");
    Box::new(|ops| {
        time(ops, |_| drop(tracing::info_span!("allreduce", count = black_box(1024)).entered()))
    })
}

fn print_ratios(cases: &mut [(&str, Case)]) {
    const ROUNDS: usize = 31;
    const OPS: u64 = 500_000;
    let lap =
        |_| cases.iter_mut().map(|(_, case)| case(OPS).as_nanos() as f64 / OPS as f64).collect();
    let laps: Vec<Vec<f64>> = (0..ROUNDS).map(lap).collect();
    let median = |of: &dyn Fn(&Vec<f64>) -> f64| {
        let mut values: Vec<f64> = laps.iter().map(of).collect();
        values.sort_by(f64::total_cmp);
        values[ROUNDS / 2]
    };
    println!(
        "\n{:<14} {:>8} {:>8}   medians of {ROUNDS} interleaved rounds",
        "case", "ns/op", "x floor"
    );
    for (index, (name, _)) in cases.iter().enumerate() {
        let (ns, ratio) = (median(&|lap| lap[index]), median(&|lap| lap[index] / lap[0]));
        println!("{name:<14} {ns:>8.1} {ratio:>8.2}");
    }
}

fn main() {
    let mut cases = [
        ("floor", floor()),
        ("disabled", disabled()),
        ("should_trace", should_trace()),
        ("recorded", recorded()),
        ("sampled", sampled()),
        ("call_logged", call_logged()),
        ("tracing_span", tracing_span()),
    ];
    let (warm_up, measurement) = (Duration::from_millis(500), Duration::from_secs(3));
    let criterion = Criterion::default().warm_up_time(warm_up).measurement_time(measurement);
    let mut criterion = criterion.configure_from_args();
    let mut group = criterion.benchmark_group("overhead");
    for (name, case) in &mut cases {
        group.bench_function(*name, |bencher| bencher.iter_custom(&mut *case));
    }
    group.finish();
    criterion.final_summary();
    let has = |flag: &str| std::env::args().any(|arg| arg == flag);
    if has("--bench") && !has("--list") && !has("--test") {
        print_ratios(&mut cases);
    }
}
