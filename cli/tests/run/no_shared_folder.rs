//! Each rank has a folder of its own, and only the console output is collected.

use std::io::Write;

use crate::support::{Sandbox, run_per_rank};

/// Checks that the ranks' lines alone, and with one rank's records, give what all records give.
#[track_caller]
fn assert_verdict(parts: &[&str], verdict: &str, culprits: &[u64]) {
    let sandbox = Sandbox::new();
    let mut ranks = run_per_rank(&sandbox, "--out host$RANK --timeout 1s", parts);
    ranks.iter().for_each(|rank| rank.expect("collscope-position"));
    let lines = ranks.iter().map(|rank| rank.err()).collect::<String>();
    let lines = lines.lines().filter(|line| line.contains("collscope-position"));
    let lines: Vec<String> = lines.map(|line| format!("[pod/worker] {line}\n")).collect();
    assert!(lines.iter().all(|line| line.len() < 600), "{lines:?}");
    std::fs::write(sandbox.path("lines.log"), lines.concat()).unwrap();

    let expected = (verdict.to_owned(), culprits.to_vec());
    assert_eq!(sandbox.analyze("host*/*.record"), expected);
    assert_eq!(sandbox.analyze("lines.log"), expected, "{lines:#?}");
    assert_eq!(sandbox.analyze("host0/*.record lines.log"), expected);

    // The scheduler then ends the job, and the whole output is collected.
    ranks.iter().for_each(|rank| rank.signal(libc::SIGTERM));
    ranks.iter_mut().for_each(|rank| _ = rank.wait());
    assert_eq!(sandbox.analyze("*.err"), expected);
    assert!(!ranks[0].err().contains("_rank:"), "one host's records blame nobody");
}

#[test]
fn a_rank_that_never_came_speaks_up() {
    assert_verdict(&["wait", "wait", "idle"], "missing_rank", &[2]);
}

#[test]
fn run_speaks_for_a_rank_that_was_killed() {
    assert_verdict(&["wait", "die", "wait"], "dead_rank", &[1]);
}

#[test]
fn the_lines_show_a_mismatch() {
    assert_verdict(&["wait", "halve", "wait"], "mismatch", &[1]);
}

#[test]
fn the_lines_show_a_deadlock() {
    assert_verdict(&["wait", "wait", "cross"], "deadlock", &[2]);
}

#[test]
fn the_lines_show_that_all_entered() {
    assert_verdict(&["wait"; 3], "all_stuck", &[]);
}

#[test]
fn a_rank_that_goes_on_takes_its_line_back() {
    let sandbox = Sandbox::new();
    let mut ranks = run_per_rank(&sandbox, "--out host$RANK --timeout 0.3s", &["pause", "late"]);
    for (rank, state) in ranks.iter().zip(["state=idle", "state=trouble"]) {
        rank.expect(state);
        rank.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        rank.expect("state=resumed");
    }
    assert!(ranks.iter_mut().all(|rank| rank.wait().success()));
    let analyzed = sandbox.command("collscope analyze *.err").output().unwrap();
    assert_ne!(analyzed.status.code(), Some(1), "{analyzed:?}");
}
