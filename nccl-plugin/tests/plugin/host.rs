//! Builds and runs the stand-in for NCCL, and reads what the plugin wrote.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use collscope_analysis::diagnosis::{Verdict, diagnose};
use collscope_model::WorkResult;
use collscope_model::job::{Job, JobBuilder, OpRecord, OpState, Rank, Row};
use collscope_record::reader::{self, LoadOptions};
use tempfile::TempDir;

pub const VERSIONS: [u8; 4] = [4, 5, 6, 7];
pub const SUCCESS: OpState = OpState::Ended(WorkResult::Success);

/// Compiles files of `tests/host` into Cargo's scratch folder.
pub fn compile(name: &str, arguments: &[&str]) -> PathBuf {
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    // Another run of the tests may be using the last one.
    let fresh = built.with_extension(std::process::id().to_string());
    let mut compiler = Command::new(env::var_os("CC").unwrap_or_else(|| OsString::from("cc")));
    compiler.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/host"));
    let status = compiler.args(arguments).arg("-o").arg(&fresh).status().expect("a C compiler");
    assert!(status.success(), "cannot compile {name}");
    fs::rename(fresh, &built).unwrap();
    built
}

fn host() -> &'static Path {
    static HOST: OnceLock<PathBuf> = OnceLock::new();
    let arguments = ["-pthread", "plugin_host.c", "model.c", "scenarios.c", "network.c", "-ldl"];
    HOST.get_or_init(|| compile("plugin_host", &arguments))
}

/// The stand-in for real releases.
fn jobs() -> &'static Path {
    static JOBS: OnceLock<PathBuf> = OnceLock::new();
    JOBS.get_or_init(|| compile("jobs", &["-pthread", "release/nccl.c", "release/jobs.c", "-ldl"]))
}

/// A plugin that prints its events to the file `EVENT_LOG`.
pub fn event_log() -> &'static Path {
    static LOG: OnceLock<PathBuf> = OnceLock::new();
    LOG.get_or_init(|| compile("event_log.so", &["-shared", "-fPIC", "event_log.c"]))
}

/// The library as Cargo built it for these tests, which is beside them.
pub fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libcollscope.so")
}

/// One job, in a working directory of its own.
pub struct Run {
    folder: TempDir,
    variables: Vec<(String, String)>,
}

/// What a process printed.
pub struct Printed {
    stdout: String,
    pub stderr: String,
}

/// A process that has played its part and is waiting. It is killed when dropped.
pub struct Idle(Child);

impl Run {
    /// With kernel events even for ABI v4.
    pub fn new() -> Self {
        Self::without_dir().with("COLLSCOPE_DIR", "out").with("COLLSCOPE_KERNEL_EVENTS", "true")
    }

    pub fn without_dir() -> Self {
        Self { folder: TempDir::new().unwrap(), variables: Vec::new() }
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Words of the form `NAME=value` are variables, as in a shell.
    fn command(&self, line: &str) -> Command {
        let mut command = self.command_of(Command::new(host()), line);
        command.arg(library());
        command
    }

    fn command_of(&self, mut command: Command, line: &str) -> Command {
        command.current_dir(self.path()).env_clear().envs(self.variables.iter().cloned());
        for word in line.split_whitespace() {
            match word.split_once('=') {
                Some((name, value)) => command.env(name, value),
                None => command.arg(word),
            };
        }
        command
    }

    /// Runs one process to its end.
    pub fn host(&self, line: &str) -> Printed {
        let output = self.command(line).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        assert!(output.status.success(), "{line}: {}\n{stderr}", output.status);
        assert!(!stderr.contains("panicked"), "{line}: {stderr}");
        Printed { stdout, stderr }
    }

    /// Starts one process, with its standard error in the file `log`, and waits until it idles.
    pub fn start(&self, line: &str) -> Idle {
        self.start_command(self.command(&format!("{line} -w 120000")))
    }

    /// The same for the stand-in of real releases, which ends when its input is closed.
    pub fn start_job(&self, plugin: &Path, line: &str) -> Idle {
        let mut command = Command::new(jobs());
        command.arg(plugin).stdin(Stdio::piped());
        self.start_command(self.command_of(command, line))
    }

    fn start_command(&self, mut command: Command) -> Idle {
        let log = fs::File::options().create(true).append(true).open(self.path().join("log"));
        let mut idle = Idle(command.stdout(Stdio::piped()).stderr(log.unwrap()).spawn().unwrap());
        let mut lines = BufReader::new(idle.0.stdout.as_mut().unwrap()).lines();
        let idles = lines.any(|said| said.unwrap() == "idle");
        assert!(idles || idle.0.wait().unwrap().success(), "{command:?}: {}", self.log());
        idle
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path().join("log")).unwrap()
    }

    /// Runs each of four ranks, with more arguments for one of them.
    pub fn ranks(&self, line: &str, (odd_one, more): (u32, &str)) -> Job {
        for rank in 0..4 {
            let more = if rank == odd_one { more } else { "" };
            self.host(&format!("-n 4 -r {rank} {line} {more}"));
        }
        self.job()
    }

    /// As [`ranks`](Self::ranks) for a job that hangs, read once its unfinished ops have timed out.
    pub fn hung_ranks(&self, line: &str, (odd_one, more): (u32, &str)) -> Job {
        let start = |rank| {
            let more = if rank == odd_one { more } else { "" };
            self.start(&format!("COLLSCOPE_TIMEOUT=300ms -n 4 -r {rank} {line} {more}"))
        };
        // With PXN, rank 1 goes first.
        let _ranks = [1, 0, 2, 3].map(start);
        self.job_after_timeouts()
    }

    pub fn job_after_timeouts(&self) -> Job {
        let is_open = |op: &OpRecord| matches!(op.state, OpState::Pending | OpState::Started);
        let has_open = || self.job().ranks().iter().any(|rank| rank.ops.iter().any(is_open));
        eventually("every op has a result", || !has_open());
        self.job()
    }

    pub fn job(&self) -> Job {
        self.job_in("out")
    }

    pub fn job_in(&self, dir: &str) -> Job {
        let files = reader::files_in(&self.path().join(dir)).unwrap();
        let mut job = JobBuilder::default();
        let options = LoadOptions { samples: true, ..LoadOptions::default() };
        reader::load(&files, &options, &mut job, &|_| {});
        job.finish()
    }

    /// The record of a job of one process.
    pub fn only_rank(&self) -> Rank {
        let job = self.job();
        assert_eq!(job.ranks().len(), 1);
        job.ranks()[0].clone()
    }
}

impl Printed {
    /// The value of `key=value` on standard output.
    pub fn value(&self, key: &str) -> &str {
        let mut pairs = self.stdout.split_whitespace().filter_map(|word| word.split_once('='));
        pairs.find(|pair| pair.0 == key).unwrap_or_else(|| panic!("no {key}: {}", self.stdout)).1
    }

    pub fn number(&self, key: &str) -> i64 {
        self.value(key).parse().unwrap()
    }
}

impl Idle {
    /// Lets it go on, and gives what else it prints.
    pub fn finish(&mut self) -> (bool, String) {
        drop(self.0.stdin.take());
        let printed = io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        (self.0.wait().unwrap().success(), printed)
    }

    pub fn is_alive(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }
}

impl Drop for Idle {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Sums one field over all of a rank's rows.
pub fn total(rank: &Rank, field: impl Fn(&Row) -> u64) -> u64 {
    rank.members.iter().flat_map(|member| &member.rows).map(field).sum()
}

#[track_caller]
pub fn assert_verdict(job: &Job, verdict: Verdict, culprits: &[u32]) {
    let found = diagnose(job);
    assert_eq!((found.verdict, &*found.culprits), (verdict, culprits), "{found}");
}

/// The record keeps times in clock ticks, which rounds them.
#[track_caller]
pub fn assert_about(ns: Option<u64>, expected: u64) {
    assert!(ns.is_some_and(|ns| ns.abs_diff(expected) * 100 <= expected), "{ns:?} for {expected}");
}
