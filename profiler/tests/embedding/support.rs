//! What the tests share.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};

use collscope_model::Job;
use collscope_model::job::JobBuilder;
use collscope_profiler::{CommInfo, Communicator, Config, DType, Op, Profiler};
use collscope_record::reader::{self, LoadOptions};
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

pub fn config(settings: &[(&str, &str)]) -> Config {
    capture_logs();
    let mut config = Config::default();
    settings.iter().for_each(|(key, value)| config.set(key, value).unwrap());
    config
}

pub fn in_memory(settings: &[(&str, &str)]) -> Profiler {
    Profiler::new(config(settings))
}

pub fn in_dir(dir: &Path, settings: &[(&str, &str)]) -> Profiler {
    let mut config = config(settings);
    config.dir = Some(dir.to_owned());
    Profiler::new(config)
}

pub fn folder() -> TempDir {
    tempfile::tempdir().unwrap()
}

/// Rank 0 of a communicator of 4.
pub fn comm(profiler: &Profiler) -> Communicator {
    profiler.communicator(CommInfo::new("nccl", 1, 0, 4)).register()
}

pub fn allreduce() -> Op<'static> {
    Op::all_reduce(256, DType::F32)
}

pub fn run_ops(comm: &Communicator, ops: u64) {
    (0..ops).for_each(|_| _ = comm.begin(allreduce()).finish());
}

pub fn files(dir: &Path, ending: &str) -> Vec<PathBuf> {
    let paths = dir.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|end| end == ending)).collect();
    paths.sort();
    paths
}

pub fn read(files: &[PathBuf]) -> Job {
    let mut job = JobBuilder::default();
    let options = LoadOptions { samples: true, call_log: true, ..LoadOptions::default() };
    reader::load(files, &options, &mut job, &|_| {});
    job.finish()
}

/// The records in a folder, without dumps and call logs.
pub fn load(dir: &Path) -> Job {
    read(&files(dir, "record"))
}

#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(0x5eed), None);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence, ..Default::default() }
}

static LOG: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn capture_logs() {
    struct Capture;
    impl log::Log for Capture {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, record: &log::Record<'_>) {
            LOG.lock().unwrap().push(format!("{} {}", record.level(), record.args()));
        }
        fn flush(&self) {}
    }
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        log::set_logger(&Capture).unwrap();
        log::set_max_level(log::LevelFilter::Info);
    });
}

/// The messages of all tests so far that hold this text.
pub fn logged(text: &str) -> Vec<String> {
    LOG.lock().unwrap().iter().filter(|message| message.contains(text)).cloned().collect()
}

#[track_caller]
pub fn wait_for_log(text: &str) -> String {
    wait_until(&format!("the log says {text:?}"), || !logged(text).is_empty());
    logged(text).remove(0)
}
