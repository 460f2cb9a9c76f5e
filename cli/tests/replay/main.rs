//! `collscope replay`, as a user runs it.

mod cases;
mod endings;
mod flags;
mod refusals;
mod round_trip;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs, thread};

use collscope_algos::Comm;
use collscope_config::Config;
use collscope_formats::import::{self, Options};
use collscope_model::Job;
use collscope_profiler::Profiler;
use serde_json::Value;
use tempfile::TempDir;

/// A working folder, in which `cases` leads to the repository's test data.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("../testdata");
        std::os::unix::fs::symlink(cases, folder.path().join("cases")).unwrap();
        Self(folder)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_collscope"));
        command
            .current_dir(&self.0)
            .env_clear()
            .envs(env::vars_os().filter(|(name, _)| name == "PATH"));
        command
            .env("HOME", self.0.path())
            .env("TMPDIR", self.0.path())
            .args(line.split_whitespace());
        command
    }

    /// Standard output and standard error of a command that must end with this code.
    #[track_caller]
    fn run(&self, line: &str, code: i32) -> (String, String) {
        ended_with(self.command(line).output().unwrap(), code, line)
    }

    #[track_caller]
    fn json(&self, line: &str, code: i32) -> Value {
        let json: Value =
            serde_json::from_str(&self.run(&format!("{line} --json"), code).0).unwrap();
        assert_eq!(json["schema"], 1);
        json
    }

    /// A profiler that leaves its call log in `job`.
    fn profiler(&self) -> Profiler {
        let mut config = Config::default();
        (config.dir, config.call_log) = (Some(self.path("job")), true);
        Profiler::new(config)
    }

    /// Runs a job on threads, under that profiler.
    fn record(&self, ranks: u32, body: impl Fn(Comm) + Sync) {
        let profiler = self.profiler();
        let comms = Comm::builder().profiler(&profiler).connect_threads(ranks).unwrap();
        thread::scope(|scope| comms.into_iter().for_each(|comm| drop(scope.spawn(|| body(comm)))));
    }

    fn load(&self, name: &str) -> Job {
        let mut options = Options::default();
        options.records.call_log = true;
        import::load(&[self.path(name)], &options, &|_, _| {}).unwrap()
    }

    /// Writes `job.log` as NCCL would. `comms` gives a rank's communicators as (id, place, size),
    /// and each has one allreduce of `count` floats.
    fn nccl_log(&self, ranks: u32, count: u64, comms: impl Fn(u32) -> Vec<(u32, u32, u32)>) {
        let mut log = String::new();
        for rank in 0..ranks {
            let prefix = format!("node{}:{}:1 [0] NCCL INFO", rank / 8, 100 + rank);
            for (id, place, size) in comms(rank) {
                let init = format!("comm {id:#x} rank {place} nranks {size} cudaDev 0 nvmlDev 0");
                log += &format!(
                    "{prefix} ncclCommInitRank {init} busId 1 commId {id:#x} - Init COMPLETE\n"
                );
                log += &format!(
                    "{prefix} AllReduce: opCount 0 sendbuff 0x1 recvbuff 0x2 count {count} \
                     datatype 7 op 0 root 0 comm {id:#x} [nranks={size}] stream 0x3\n"
                );
            }
        }
        fs::write(self.path("job.log"), log).unwrap();
    }
}

#[track_caller]
fn ended_with(output: Output, code: i32, what: &str) -> (String, String) {
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(code), "{what}\n{out}\n{err}");
    (out, err)
}

#[track_caller]
fn assert_has(text: impl ToString, part: &str) {
    assert!(text.to_string().contains(part), "no {part:?} in:\n{}", text.to_string());
}

/// A replay's calls, skipped calls and wrong results.
fn figures(json: &Value) -> [u64; 3] {
    ["calls", "skipped", "wrong"].map(|field| json[field].as_u64().unwrap())
}
