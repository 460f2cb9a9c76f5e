//! Starting ranks, and reading what they recorded.

use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, panic, process, thread};

use collscope_algos::{Backend, Comm, CommBuilder, WorkResult};
use collscope_config::Config;
use collscope_model::Sample;
use collscope_model::job::{self, JobBuilder, OpRecord, OpState};
use collscope_profiler::Profiler;
use collscope_record::reader::{self, LoadOptions};
use parking_lot::{Mutex, MutexGuard};
use tempfile::TempDir;

use crate::standin;

/// Tests take turns, since they fill the GPU and inject faults into the whole driver.
pub fn gpu() -> MutexGuard<'static, ()> {
    static GPU: Mutex<()> = Mutex::new(());
    standin::get();
    let turn = GPU.lock();
    Backend::Cuda.gpus().unwrap();
    turn
}

pub fn eventually(mut condition: impl FnMut() -> bool) {
    let since = Instant::now();
    while !condition() {
        assert!(since.elapsed() < Duration::from_secs(60), "it never happened");
        thread::sleep(Duration::from_millis(2));
    }
}

#[derive(Clone, Copy)]
pub enum Placement {
    /// All ranks on GPU 0.
    Shared,
    /// Ranks take the GPUs in turn.
    Spread,
}

/// Ranks with one profiler, which traces every op into a folder of its own.
pub struct Job {
    pub profiler: Profiler,
    pub size: u32,
    backend: Backend,
    placement: Placement,
    timeout: Duration,
    /// This process's rank and the folder that it shares with the others, if ranks are processes.
    process: Option<(u32, PathBuf)>,
    dir: TempDir,
}

impl Job {
    pub fn new(backend: Backend, size: u32) -> Self {
        let (dir, mut config) = (tempfile::tempdir().unwrap(), Config::default());
        config.dir = Some(dir.path().into());
        let (profiler, timeout) = (Profiler::new(config), Duration::from_secs(60));
        Self { profiler, size, backend, placement: Placement::Shared, timeout, process: None, dir }
    }

    pub fn set(mut self, key: &str, value: &str) -> Self {
        let (dir, mut config) = (tempfile::tempdir().unwrap(), self.profiler.config().clone());
        config.set(key, value).unwrap();
        config.dir = Some(dir.path().into());
        self.profiler = Profiler::new(config);
        Self { dir, ..self }
    }

    pub fn weight(self, weight: i64) -> Self {
        self.set("sampling_weight", &weight.to_string())
    }

    pub fn unprofiled(self) -> Self {
        self.set("enable", "false")
    }

    pub fn on(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    pub fn placed(self, placement: Placement) -> Self {
        Self { placement, ..self }
    }

    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub fn builder(&self) -> CommBuilder {
        static JOBS: AtomicU32 = AtomicU32::new(0);
        let builder = Comm::builder().backend(self.backend).profiler(&self.profiler);
        let name = format!("gpu-test-{}-{}", process::id(), JOBS.fetch_add(1, Relaxed));
        let builder = builder.timeout(self.timeout).rendezvous(name);
        match self.placement {
            Placement::Shared => builder.device(0),
            Placement::Spread => builder,
        }
    }

    /// All ranks, as threads.
    pub fn connect(&self) -> Vec<Comm> {
        self.builder().connect_threads(self.size).unwrap()
    }

    /// This process's rank.
    pub fn connect_rank(&self, name: &str) -> Comm {
        let (rank, folder) = self.process.as_ref().expect("a job of processes");
        let builder = self.builder().rendezvous(folder.to_str().unwrap());
        builder.rank(*rank, self.size).name(name).connect().unwrap()
    }

    /// Waits until every process has got to the point of this name.
    pub fn barrier(&self, name: &str) {
        let (rank, folder) = self.process.as_ref().expect("a job of processes");
        let marker = |rank| folder.join(format!("{name}-{rank}"));
        std::fs::write(marker(*rank), "").unwrap();
        eventually(|| (0..self.size).all(|rank| marker(rank).exists()));
    }

    pub fn shared_folder(&self) -> PathBuf {
        self.process.as_ref().expect("a job of processes").1.clone()
    }

    fn records(&self) -> job::Job {
        self.profiler.flush();
        let files = std::fs::read_dir(self.dir.path()).unwrap().map(|entry| entry.unwrap().path());
        let files = files.filter(|file| std::fs::read(file).is_ok_and(|it| reader::is_record(&it)));
        let (mut job, mut options) = (JobBuilder::default(), LoadOptions::default());
        options.samples = true;
        reader::load(&files.collect::<Vec<_>>(), &options, &mut job, &|_| ());
        job.finish()
    }
}

/// Runs each rank on a thread of its own.
pub fn each_rank<R: Send, T: Send>(ranks: Vec<R>, body: impl Fn(R) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = ranks.into_iter().map(|rank| scope.spawn(|| body(rank))).collect();
        let ends = threads.into_iter().map(|thread| thread.join());
        ends.map(|end| end.unwrap_or_else(|panic| panic::resume_unwind(panic))).collect()
    })
}

/// Runs each rank in a copy of this program, which runs only the test that is named.
pub fn in_processes(test: &str, size: u32, body: impl FnOnce(Job)) -> Vec<ExitStatus> {
    let _gpu = gpu();
    if let (Ok(rank), Some(folder)) = (env::var("GPU_TEST_RANK"), env::var_os("GPU_TEST_FOLDER")) {
        let mut job = Job::new(Backend::Cuda, size).placed(Placement::Spread);
        job.process = Some((rank.parse().unwrap(), folder.into()));
        body(job);
        process::exit(0);
    }
    let folder = tempfile::tempdir().unwrap();
    let start = |rank: u32| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([test, "--exact", "--nocapture"]).stdout(process::Stdio::null());
        command.env("GPU_TEST_RANK", rank.to_string()).env("GPU_TEST_FOLDER", folder.path());
        // NCCL takes ranks on one GPU only if they seem to be on different hosts.
        command.env("NCCL_HOSTID", format!("host{rank}"));
        command.env("TMPDIR", folder.path()).spawn().unwrap()
    };
    let ranks: Vec<_> = (0..size).map(start).collect();
    ranks.into_iter().map(|mut rank| rank.wait().unwrap()).collect()
}

pub fn samples(profiler: &Profiler) -> Vec<Sample> {
    let mut samples = profiler.snapshot().samples().to_vec();
    samples.sort_by_key(|sample| (sample.rank, sample.seq));
    samples
}

/// For each rank, the result of each op in the flight record; `None` while it is unfinished.
pub fn results(job: &Job) -> Vec<Vec<Option<WorkResult>>> {
    let result = |op: &OpRecord| match op.state {
        OpState::Ended(result) => Some(result),
        OpState::Late => Some(WorkResult::Timeout),
        _ => None,
    };
    job.records().ranks().iter().map(|rank| rank.ops.iter().map(result).collect()).collect()
}

/// The samples stored, and those dropped.
pub fn counts(job: &Job) -> (u64, u64) {
    let snapshot = job.profiler.snapshot();
    (snapshot.samples().len() as u64, snapshot.stats().iter().map(|row| row.dropped()).sum())
}
