//! `collscope dump` and `collscope set` on a live job.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use collscope_model::Job;
use collscope_model::job::JobBuilder;
use collscope_record::reader::{self, LoadOptions};

fn collscope(args: &[&str], dir: &Path) -> (Option<i32>, String) {
    let output =
        Command::new(env!("CARGO_BIN_EXE_collscope")).args(args).arg(dir).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Two ranks that make about 1,000 ops a second until dropped.
struct Demo(Child);

impl Demo {
    fn start(dir: &Path, mode: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_collscope"));
        command.args([
            "demo",
            "--ranks",
            "2",
            "--steps",
            "1000000",
            "--fault",
            "slow",
            "--timeout",
            "2m",
            "--out",
        ]);
        command.arg(dir).env("COLLSCOPE_SAMPLING_WEIGHT", "0").env("COLLSCOPE_RECORD_MODE", mode);
        command
            .env("COLLSCOPE_SNAPSHOT_INTERVAL", "300ms")
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let demo = Self(command.spawn().unwrap());
        wait_for(dir, |job| job.ranks().iter().filter(|rank| !rank.ops.is_empty()).count() == 2);
        demo
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        // SAFETY: the call takes no pointers, and the child has not been waited for.
        unsafe { libc::kill(self.0.id() as i32, libc::SIGTERM) };
        let _ = self.0.wait();
    }
}

fn wait_for(dir: &Path, done: impl Fn(&Job) -> bool) -> Job {
    let start = Instant::now();
    loop {
        let (mut job, options) =
            (JobBuilder::default(), LoadOptions { samples: true, ..LoadOptions::default() });
        reader::load(&reader::files_in(dir).unwrap(), &options, &mut job, &|_| {});
        let job = job.finish();
        if done(&job) {
            return job;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "the job did not get there");
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn retune_and_dump(mode: &str) {
    let dir = tempfile::tempdir().unwrap();
    let demo = Demo::start(dir.path(), mode);
    let (code, text) = collscope(&["set", "--library", "mccl", "--weight", "7"], dir.path());
    assert!(
        code == Some(2) && text.contains("no communicator of the library \"mccl\"; it has: nccl"),
        "{text}"
    );

    let (code, text) = collscope(&["set", "--library", "NCCL", "--weight", "7"], dir.path());
    assert!(code == Some(0) && text.contains("2 of 2 processes have it"), "{text}");
    let from: u64 = text.split_whitespace().last().unwrap().parse().unwrap();
    let job = wait_for(dir.path(), |job| {
        job.ranks().iter().all(|rank| rank.members[0].samples.len() >= 3)
    });
    for rank in job.ranks() {
        let sampled: Vec<u64> =
            rank.members[0].samples[..3].iter().map(|sample| sample.seq).collect();
        assert_eq!(sampled, [0, 7, 14].map(|step| from.next_multiple_of(7) + step));
    }

    let (code, text) = collscope(&["dump"], dir.path());
    assert!(code == Some(0) && text.contains("2 of 2 processes dumped"), "{text}");
    let names = dir.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_string_lossy().ends_with(".dump")).count(), 2);

    drop(demo);
    let (code, text) = collscope(&["dump"], dir.path());
    assert!(code == Some(2) && text.contains("no process is running"), "{text}");
}

#[test]
fn all_ranks_change_weight_at_the_stated_count_and_dump_on_request() {
    retune_and_dump("mapped");
}

#[test]
fn the_same_holds_with_snapshots() {
    retune_and_dump("snapshot");
}

#[test]
fn a_folder_without_a_job_is_an_error_and_gets_no_control_file() {
    let dir = tempfile::tempdir().unwrap();
    let (code, text) = collscope(&["set", "--weight", "-1"], dir.path());
    assert!(code == Some(2) && text.contains("holds no collscope record"), "{text}");
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
    let (code, text) = collscope(&["dump"], &dir.path().join("nowhere"));
    assert!(code == Some(2) && text.contains("nowhere"), "{text}");
}
