//! Real signals, sent to a demo that would run for hours.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Child;
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};

use crate::{Sandbox, ended_with};

/// Dropped, it ends the job, so that a failed test leaves none running.
struct Job(Option<Child>);

impl Job {
    fn start(sandbox: &Sandbox, arguments: &str, records: &str) -> Self {
        let mut command = sandbox.command(&format!("demo --ranks 3 --steps 9999999 {arguments}"));
        let job = Self(Some(command.process_group(0).spawn().unwrap()));
        wait_until(|| {
            let output = sandbox.command(&format!("report {records} --json")).output().unwrap();
            let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
            report["ops"].as_u64() > Some(100)
        });
        job
    }

    fn pid(&self) -> i32 {
        self.0.as_ref().unwrap().id() as i32
    }

    fn end(mut self) -> std::process::Output {
        self.0.take().unwrap().wait_with_output().unwrap()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

#[track_caller]
fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline);
        thread::sleep(Duration::from_millis(30));
    }
}

fn send(pid: i32, signal: i32) {
    // SAFETY: takes no pointers.
    assert_eq!(unsafe { libc::kill(pid, signal) }, 0);
}

/// The files in /dev/shm that the job's processes have mapped.
fn segments(sandbox: &Sandbox) -> Vec<String> {
    let maps = |(pid, _)| fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
    let maps: String = sandbox.processes().into_iter().map(maps).collect();
    maps.split_whitespace().filter(|word| word.starts_with("/dev/shm/")).map(String::from).collect()
}

#[test]
fn ctrl_c_or_a_kill_leaves_no_process_file_or_segment() {
    for (signal, whole_group) in
        [(libc::SIGINT, true), (libc::SIGINT, false), (libc::SIGTERM, false)]
    {
        let sandbox = Sandbox::new();
        let job = Job::start(&sandbox, "--timeout 1m", "tmp");
        let segments = segments(&sandbox);
        send(if whole_group { -job.pid() } else { job.pid() }, signal);
        assert_eq!(job.end().status.signal(), Some(signal));
        sandbox.assert_nothing_is_left();
        assert!(segments.iter().all(|path| !fs::exists(path).unwrap()), "{segments:?}");
    }
}

#[test]
fn the_ranks_die_with_a_launcher_that_is_killed() {
    let sandbox = Sandbox::new();
    drop(Job::start(&sandbox, "--timeout 1m --out run", "run"));
    wait_until(|| sandbox.processes().is_empty());
}

#[test]
fn a_stopped_rank_is_killed_once_the_others_give_up() {
    let sandbox = Sandbox::new();
    let job = Job::start(&sandbox, "--out run", "run");
    let rank = sandbox.processes().into_iter().find(|(_, env)| env.contains("COLLSCOPE_RANK=1\0"));
    send(rank.unwrap().0, libc::SIGSTOP);
    let (out, err) = ended_with(job.end(), 1);
    assert!(err.contains("is stopped"), "{err}");
    sandbox.assert_nothing_is_left();
    let found = sandbox.json("analyze run", 1);
    assert_eq!(
        (&found["verdict"], &found["culprits"]),
        (&json!("dead_rank"), &json!([1])),
        "{out}"
    );
}
