//! The time to analyse a large slow job, against the time to read its records.
//!
//!     cargo bench -p collscope-cli --bench analysis
//!
//! Each rank repeats an allreduce on its host, a ring exchange and a global allreduce. One rank
//! turns slow halfway, so the analysis has to do all its replays.

use std::path::Path;
use std::time::{Duration, Instant};

use collscope_analysis::diagnosis::diagnose;
use collscope_formats::import::{self, Options};
use collscope_profiler::{CommInfo, Config, DType, Op, Profiler, Timer, Timing};

const RANKS: u32 = 1024;
const PER_HOST: u32 = 8;
const STEPS: u64 = 2_500;
const SLOW_RANK: u32 = 617;
const US: u64 = 1_000;

fn record(dir: &Path, rank: u32) {
    let mut config = Config::default();
    config.dir = Some(dir.to_owned());
    for (key, value) in [("buffer_size", "8K"), ("sampling_weight", "0"), ("sample_capacity", "1")]
    {
        config.set(key, value).expect("the setting is valid");
    }
    let profiler = Profiler::new(config);
    let join = |id: u32, size| {
        let info = CommInfo::new("nccl", id.into(), rank % size, size).global_rank(rank);
        profiler.communicator(info).register()
    };
    let (world, host) = (join(1, RANKS), join(2 + rank / PER_HOST, PER_HOST));
    let mut start = profiler.now_ns();
    for step in 0..STEPS {
        let delay = if step < STEPS / 2 { 0 } else { 400 * US };
        let late = |ranks: u32| if rank / ranks == SLOW_RANK / ranks { delay } else { 0 };
        let jitter = (u64::from(rank) * 7_919 + step * 104_729) % (20 * US);
        let (next, previous) = ((rank + 1) % RANKS, (rank + RANKS - 1) % RANKS);
        let local = late(PER_HOST);
        let after_host = if previous / PER_HOST == SLOW_RANK / PER_HOST { delay } else { local };
        let ops = [
            (
                &host,
                Op::all_reduce(4096, DType::BF16),
                200 * US + jitter + late(1),
                250 * US + local,
            ),
            (&world, Op::send(512, DType::BF16, next), 400 * US + local, 405 * US + local),
            (&world, Op::recv(512, DType::BF16, previous), 406 * US + local, 420 * US + after_host),
            (
                &world,
                Op::all_reduce(8192, DType::BF16),
                600 * US + jitter + after_host,
                700 * US + delay,
            ),
        ];
        for (comm, op, begin, end) in ops {
            let timing = Timing::new(Timer::GpuClock, start + begin, end - begin);
            comm.begin(op.issued_at(start + begin)).finish_timed(timing);
        }
        start += 700 * US + delay;
    }
}

fn main() {
    let dir = tempfile::tempdir().expect("there is a temporary folder");
    (0..RANKS).for_each(|rank| record(dir.path(), rank));
    let (mut reading, mut analysing) = (Duration::MAX, Duration::MAX);
    for _ in 0..5 {
        let start = Instant::now();
        let job = import::load(&[dir.path().to_owned()], &Options::default(), &|_, _| {});
        let (job, read) = (job.expect("the records are readable"), start.elapsed());
        let diagnosis = diagnose(&job);
        let analysed = start.elapsed() - read;
        assert_eq!(job.records() as u64, u64::from(RANKS) * STEPS * 4);
        assert_eq!(diagnosis.culprits, [SLOW_RANK], "{diagnosis}");
        assert_eq!(diagnosis.onset_step, Some(STEPS / 2), "{diagnosis}");
        println!("read in {read:.2?}, analysed in {analysed:.2?}");
        (reading, analysing) = (reading.min(read), analysing.min(analysed));
    }
    println!("the best of each: {:.2}x; the target is 3x", analysing.div_duration_f64(reading));
}
