//! What `run` says of healthy and hung jobs.

use std::thread::sleep;
use std::time::Duration;

use crate::support::{Sandbox, is_running, launcher, run_per_rank};

#[test]
fn a_healthy_job_gets_a_short_profile() {
    let sandbox = Sandbox::new();
    let launch = launcher(&sandbox, "job", &["end"; 3]);
    let (out, err) = sandbox.run(&format!("collscope run --out 'my records' -- {launch}"), 0);
    assert!(out.is_empty() && err.starts_with("collscope: 3 ranks, 60 ops"), "{err}");
    assert!(err.contains("allreduce") && err.ends_with("collscope report 'my records'\n"), "{err}");
    assert!(err.lines().count() < 16 && err.lines().all(|line| line.len() <= 100), "{err}");
}

#[test]
fn a_hang_is_named_at_once_and_the_job_is_left_alone() {
    let sandbox = Sandbox::new();
    let launch = launcher(&sandbox, "job", &["wait", "idle", "wait"]);
    let mut job = sandbox.start(&format!("exec collscope run --timeout 0.5s -- {launch}"));
    job.expect("left as it is");
    assert!(job.err().contains("the job hangs\nmissing_rank: rank 1 "));
    assert!(job.child.try_wait().unwrap().is_none());
    job.signal_group(libc::SIGTERM);
    job.wait();
    assert_eq!(job.err().matches("missing_rank").count(), 1);
    assert!(!job.err().contains("collscope-position"));
}

#[test]
fn interrupting_a_hung_job_before_its_timeout_gives_the_verdict() {
    let sandbox = Sandbox::new();
    let launch = launcher(&sandbox, "job", &["wait", "wait", "idle"]);
    let mut job = sandbox.start(&format!("exec collscope run -- {launch}"));
    job.expect("stuck\nstuck\nstuck\n");
    sleep(Duration::from_millis(2200));
    job.signal_group(libc::SIGTERM);
    job.wait();
    assert!(job.err().contains("collscope: missing_rank: rank 2 "));
}

#[test]
fn abort_on_hang_ends_its_own_job_and_no_other_in_the_folder() {
    let sandbox = Sandbox::new();
    let run = "exec collscope run --out o --timeout 0.5s --abort-on-hang --";
    let mut other = sandbox.start(&format!("{run} {}", launcher(&sandbox, "well", &["idle"; 2])));
    other.expect("stuck\nstuck\n");
    let launch = launcher(&sandbox, "hung", &["wait", "wait", "halve"]);
    let escapee = "setsid sleep 100 & echo $! >pid";
    let (_, err) = sandbox.run(&format!("{run} sh -c '{escapee}; {launch}'"), 1);
    assert!(err.contains("the job hangs\nmismatch: "), "{err}");
    assert!(!is_running(&std::fs::read_to_string(sandbox.path("pid")).unwrap()));
    assert_eq!(sandbox.analyze("o"), ("mismatch".into(), vec![2]));
    assert!(other.child.try_wait().unwrap().is_none());
    assert_eq!(other.err(), "");
}

#[test]
fn jobs_side_by_side_get_a_folder_and_a_profile_each() {
    let sandbox = Sandbox::new();
    let start = |ranks: usize| {
        let launch = launcher(&sandbox, &format!("job{ranks}"), &vec!["end"; ranks]);
        sandbox.start(&format!("collscope run -- {launch}"))
    };
    for (ranks, mut job) in [2, 3, 4].map(|ranks| (ranks, start(ranks))) {
        assert!(job.wait().success());
        assert!(job.err().starts_with(&format!("collscope: {ranks} ranks, {} ops", 20 * ranks)));
    }
    assert!(sandbox.path("collscope-run-3").is_dir());
}

#[test]
fn inside_a_launcher_one_rank_prints_the_profile() {
    let sandbox = Sandbox::new();
    let mut ranks = run_per_rank(&sandbox, "", &["end"; 3]);
    assert!(ranks.iter_mut().all(|rank| rank.wait().success()));
    assert!(ranks[0].err().starts_with("collscope: 3 ranks, 60 ops"));
    assert_eq!(ranks[1].err() + &ranks[2].err(), "");
    assert!(sandbox.console("collscope-job").contains("collscope: rank 2 (host "));
}

#[test]
fn inside_a_launcher_one_prints_the_verdict_and_all_abort() {
    let sandbox = Sandbox::new();
    let flags = "--out o --timeout 0.5s --abort-on-hang";
    let mut ranks = run_per_rank(&sandbox, flags, &["wait", "wait", "idle"]);
    assert!(ranks.iter_mut().all(|rank| rank.wait().code() == Some(1)));
    let said: String = ranks.iter().map(|rank| rank.err()).collect();
    assert_eq!(said.matches("missing_rank: rank 2 ").count(), 1, "{said}");
    assert_eq!(sandbox.analyze("o"), ("missing_rank".into(), vec![2]));
}
