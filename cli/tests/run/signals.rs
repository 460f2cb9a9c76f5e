//! Signals are the job's.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use libc::{SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1};

use crate::support::{Running, Sandbox, is_running, launcher, wait_until};

/// Prints each signal that it gets. A second SIGUSR1 ends it with code 5.
fn listener(sandbox: &Sandbox, before: &str) -> Running {
    let script = "for name in INT TERM HUP; do trap \"echo $name\" $name; done
                  trap 'echo USR1; trap \"exit 5\" USR1' USR1
                  echo listening; while :; do sleep 0.02; done 2>/dev/null";
    fs::write(sandbox.path("job"), script).unwrap();
    let job = sandbox.start(&format!("{before} exec collscope run --out o -- sh job"));
    job.expect("listening");
    job
}

#[test]
fn a_signal_arrives_once_whether_it_is_sent_to_the_process_or_its_group() {
    let sandbox = Sandbox::new();
    let mut job = listener(&sandbox, "");
    job.signal(SIGTERM);
    job.expect("TERM");
    job.signal_group(SIGINT);
    job.expect("INT");
    // Signals are passed on in order, so a second SIGINT would come before this.
    job.signal(SIGUSR1);
    job.expect("USR1");
    job.signal(SIGINT);
    job.expect("USR1\nINT");
    job.signal(SIGUSR1);
    assert_eq!(job.wait().code(), Some(5));
    assert_eq!(job.out(), "listening\nTERM\nINT\nUSR1\nINT\n");
    assert!(sandbox.console("o").contains(") was told to stop\n"));
}

#[test]
fn under_nohup_a_hangup_is_ignored() {
    let sandbox = Sandbox::new();
    let job = listener(&sandbox, "trap '' HUP;");
    job.signal_group(SIGHUP);
    job.signal(SIGUSR1);
    job.expect("USR1");
    assert!(!job.out().contains("HUP") && !sandbox.console("o").contains("told to stop"));
}

#[test]
fn killing_it_kills_the_command() {
    let sandbox = Sandbox::new();
    let job = sandbox.start("exec collscope run -- sh -c 'echo $$; exec sleep 100'");
    job.expect("\n");
    job.signal(SIGKILL);
    wait_until("the command's end", || !is_running(&job.out()));
}

#[test]
fn a_killed_launcher_is_reported_and_its_ranks_are_left_alone() {
    let sandbox = Sandbox::new();
    let launch = launcher(&sandbox, "job", &["idle", "idle"]);
    let mut job =
        sandbox.start(&format!("exec collscope run -- sh -c 'echo $$ >pid; exec {launch}'"));
    job.expect("stuck\nstuck\n");
    sandbox.run("kill -KILL $(cat pid)", 0);
    assert_eq!(job.wait().signal(), Some(SIGKILL));
    let err = job.err();
    assert!(err.starts_with("collscope: the command was killed by signal 9\n"), "{err}");
    let left = err.lines().find_map(|line| line.split_once("left processes running: ")).unwrap().1;
    assert_eq!(left.split(' ').filter(|pid| is_running(pid)).count(), 2);
}

#[test]
fn ctrl_c_on_a_busy_job_blames_nobody() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.start(
        "exec collscope run --out o -- collscope demo --ranks 2 --steps 999999 --timeout 1m",
    );
    wait_until("some ops", || {
        sandbox
            .command("collscope report o")
            .output()
            .is_ok_and(|report| String::from_utf8_lossy(&report.stdout).contains("allreduce"))
    });
    job.signal_group(SIGINT);
    assert_eq!(job.wait().signal(), Some(SIGINT));
    assert!(
        job.err().contains("collscope: 2 ranks") && !job.err().contains("_rank"),
        "{}",
        job.err()
    );
}
