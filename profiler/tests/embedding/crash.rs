//! The record outlives its process, and can be read while the process lives.

use std::path::Path;
use std::time::Duration;

use collscope_model::job::{Liveness, OpState, Rank};
use collscope_profiler::Phase;
use collscope_record::layout::Header;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::child::Child;
use crate::support::*;

fn only_rank(dir: &Path) -> Rank {
    let job = load(dir);
    assert_eq!((job.ranks().len(), job.warnings()), (1, &[][..]));
    job.ranks()[0].clone()
}

/// Checks the ops of the `busy` role against their own numbers.
fn assert_whole(rank: &Rank) {
    let ops: Vec<_> = rank.ops.iter().filter(|op| op.seq >= 5).collect();
    for op in &ops {
        let call = &op.call;
        assert_eq!(
            (call.count, call.peer, call.stream),
            (Some(op.seq * 3), Some(op.seq as u32 % 4), Some(!op.seq))
        );
    }
    assert!(ops.is_sorted_by(|a, b| a.seq < b.seq));
}

#[test]
fn a_killed_or_stopped_rank_shows_the_op_in_flight() {
    for mode in ["mapped", "snapshot"] {
        let dir = folder();
        let child = Child::start("stuck", dir.path(), &[("COLLSCOPE_RECORD_MODE", mode)]);
        assert_eq!(only_rank(dir.path()).liveness, Liveness::Alive);
        child.signal(libc::SIGSTOP);
        wait_until("it reads as frozen", || only_rank(dir.path()).liveness == Liveness::Silent);
        child.signal(libc::SIGCONT);
        wait_until("it reads as alive again", || only_rank(dir.path()).liveness == Liveness::Alive);
        let pid = child.pid();
        child.kill();
        let rank = only_rank(dir.path());
        assert_eq!(
            (rank.liveness, rank.pid, rank.may_be_stale),
            (Liveness::Silent, Some(pid), mode == "snapshot")
        );
        let last = rank.ops.last().unwrap();
        assert_eq!(
            (last.seq, last.state, last.phase, last.waiting_on),
            (5, OpState::Started, Some(Phase::Data), Some(1))
        );
        assert_eq!(rank.members[0].rows[0].latency.count, 5);
    }
}

#[test]
fn a_rank_that_runs_again_shows_for_how_long_it_was_frozen() {
    for mode in ["mapped", "snapshot"] {
        let dir = folder();
        let child = Child::start("stuck", dir.path(), &[("COLLSCOPE_RECORD_MODE", mode)]);
        let started = only_rank(dir.path()).as_of;
        wait_until("it has a heartbeat", || only_rank(dir.path()).as_of > started);
        child.signal(libc::SIGSTOP);
        wait_until("it reads as frozen", || only_rank(dir.path()).liveness == Liveness::Silent);
        let stopped = only_rank(dir.path()).as_of;
        std::thread::sleep(std::time::Duration::from_millis(700));
        child.signal(libc::SIGCONT);
        wait_until("it shows the freeze", || {
            let frozen = only_rank(dir.path()).frozen;
            frozen.is_some_and(|(from, until)| {
                Some(until) > stopped && until.since(from) > 600_000_000
            })
        });
        child.kill();
    }
}

#[test]
fn a_rank_killed_at_once_has_its_place_in_its_snapshot() {
    let dir = folder();
    Child::start("idle", dir.path(), &[("COLLSCOPE_RECORD_MODE", "snapshot"), ("PLACE", "3")])
        .kill();
    let rank = only_rank(dir.path());
    assert_eq!((rank.rank, rank.members.len(), rank.liveness), (3, 1, Liveness::Silent));
}

#[test]
fn a_reader_on_another_host_goes_by_the_heartbeat() {
    use std::os::unix::fs::FileExt;
    let dir = folder();
    let child = Child::start("idle", dir.path(), &[]);
    let file = std::fs::File::options().write(true).open(&files(dir.path(), "record")[0]).unwrap();
    file.write_all_at(&7u64.to_le_bytes(), std::mem::offset_of!(Header, pid_space) as u64).unwrap();
    wait_until("it reads as alive", || only_rank(dir.path()).liveness == Liveness::Alive);
    child.signal(libc::SIGSTOP);
    wait_until("it reads as silent", || only_rank(dir.path()).liveness == Liveness::Silent);
    child.signal(libc::SIGCONT);
    child.finish();
    assert_eq!(only_rank(dir.path()).liveness, Liveness::Exited);
}

#[test]
fn a_live_record_never_shows_a_torn_op() {
    let dir = folder();
    let _child = Child::start(
        "busy",
        dir.path(),
        &[("COLLSCOPE_BUFFER_SIZE", "64"), ("COLLSCOPE_SAMPLE_CAPACITY", "8")],
    );
    let mut read = 0;
    wait_until("enough ops were read", || {
        let rank = only_rank(dir.path());
        assert_whole(&rank);
        assert!(
            rank.members[0]
                .samples
                .iter()
                .all(|sample| sample.seq < 5 || sample.count == sample.seq * 3)
        );
        read += rank.ops.len();
        read > 1000
    });
}

fn kill_at_random_moments(kills: u32) {
    let mut random = StdRng::seed_from_u64(4);
    for _ in 0..kills {
        let dir = folder();
        let vars = [
            ("COLLSCOPE_BUFFER_SIZE", "100"),
            ("COLLSCOPE_CALL_LOG", "1"),
            ("COLLSCOPE_SAMPLE_CAPACITY", "64"),
        ];
        let child = Child::start("busy", dir.path(), &vars);
        std::thread::sleep(Duration::from_micros(random.random_range(0..8000)));
        child.kill();
        let rank = only_rank(dir.path());
        assert_whole(&rank);
        let (last, member) = (rank.ops.last().unwrap(), &rank.members[0]);
        assert!(rank.ops.is_sorted_by(|a, b| a.seq + 1 == b.seq && a.state.is_complete()));
        assert!(rank.ops.len() as u64 >= last.seq.min(99));
        assert_eq!(
            (member.progress.enqueued, rank.liveness),
            (Some(last.seq + 1), Liveness::Silent)
        );
        assert!(member.rows.iter().map(|row| row.ops).sum::<u64>().abs_diff(last.seq + 1) <= 1);

        let job = read(&files(dir.path(), "calls"));
        assert_eq!(job.warnings(), [""; 0]);
        assert_whole(&job.ranks()[0]);
        assert!((job.records() as u64).abs_diff(last.seq + 1) <= 1);
    }
}

#[test]
fn every_record_is_readable_after_20_random_kills() {
    kill_at_random_moments(20);
}

#[test]
#[ignore = "slow"]
fn every_record_is_readable_after_200_random_kills() {
    kill_at_random_moments(200);
}

#[test]
fn a_fork_during_the_first_use_leaves_the_child_nothing_to_wait_for() {
    assert!(Child::start("fork early", folder().path(), &[]).finish().0.success());
}

#[test]
fn an_exit_has_one_deadline_for_all_that_is_stuck() {
    let dir = folder();
    let child =
        Child::start("stuck at exit", dir.path(), &[("COLLSCOPE_ON_TIMEOUT", "abort_comm")]);
    let since = std::time::Instant::now();
    let (status, log) = child.finish();
    // The deadline is 5 s. One for each of its three profilers would be 12 s.
    assert!(status.success() && since.elapsed() < Duration::from_secs(11), "{log}");
}

#[test]
fn a_forked_child_leaves_its_parents_record_alone() {
    let dir = folder();
    let child = Child::start("fork", dir.path(), &[("COLLSCOPE_CALL_LOG", "1")]);
    let rank = only_rank(dir.path());
    assert_eq!((rank.liveness, rank.members[0].closed), (Liveness::Alive, false));
    assert_eq!((rank.ops.len(), rank.ops[5].state), (6, OpState::Pending));
    let (status, log) = child.finish();
    assert!(status.success() && log.is_empty(), "{log}");
    assert_eq!(read(&files(dir.path(), "calls")).records(), 6);
}
