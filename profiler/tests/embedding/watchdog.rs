//! Timeouts, errors, and what follows them.

use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::channel;
use std::time::Duration;

use collscope_model::job::{Liveness, OpState};
use collscope_profiler::{CommInfo, CommunicatorBuilder, Label, Phase, Profiler, WorkResult};

use crate::child::Child;
use crate::support::*;

const SOON: Duration = Duration::from_millis(30);

fn named(profiler: &Profiler, name: &str) -> CommunicatorBuilder {
    profiler.communicator(CommInfo::new("nccl", 1, 0, 4).name(name))
}

#[test]
fn an_overdue_op_times_out_once_and_is_recorded_as_late() {
    let dir = folder();
    let comm = named(&in_dir(dir.path(), &[]), "overdue").register();
    run_ops(&comm, 3);
    let patient = comm.begin(allreduce());
    let op = allreduce().timeout(Duration::from_millis(300)).tag(Label::new("grads"));
    let (line, mut op) = (line!(), comm.begin(op));
    op.start_phase(Phase::Ctrl);
    op.waiting_on(2);
    wait_until("it times out", || op.result() == Some(WorkResult::Timeout));
    assert_eq!((comm.failure().unwrap().result(), patient.result()), (WorkResult::Timeout, None));
    let message = wait_for_log("timeout on rank 0, nccl communicator \"overdue\"");
    for part in [
        &format!(
            "allreduce #4 of 256 f32 tagged \"grads\" at {}:{line} in its ctrl phase",
            file!()
        ),
        "waiting on the communicator's rank 2",
        "(limit 300 ms); last enqueued: allreduce #4, last completed: allreduce #2",
    ] {
        assert!(message.contains(part), "{message}");
    }
    assert_eq!((op.finish(), patient.finish()), (WorkResult::Timeout, WorkResult::Success));
    assert_eq!(load(dir.path()).ranks()[0].ops[4].state, OpState::Late);

    // The job went on, so the next timeout is news again.
    let again = comm.begin(allreduce().timeout(SOON));
    wait_until("it is logged too", || logged("communicator \"overdue\"").len() == 2);
    assert_eq!(again.fail(WorkResult::CommError, 1), WorkResult::Timeout);
}

#[test]
fn an_error_is_checked_before_the_clock_and_gets_no_desync_report() {
    let dir = folder();
    let failed = Arc::new(AtomicBool::new(false));
    let seen = failed.clone();
    let poll =
        move || seen.load(Ordering::Acquire).then(|| (6, "remote process exited".to_owned()));
    let profiler = in_dir(dir.path(), &[]);
    let comm = named(&profiler, "erring").poll_errors(poll).register();
    failed.store(true, Ordering::Release);
    let op = comm.begin(allreduce().timeout(SOON));
    wait_until("it has a result", || op.result().is_some());
    assert_eq!(op.finish(), WorkResult::CommError);
    let failure = comm.failure().unwrap();
    assert_eq!((failure.code(), failure.message()), (6, "remote process exited"));
    drop((comm, profiler));
    let messages = logged("\"erring\"");
    assert!(
        messages.len() == 1 && messages[0].starts_with("ERROR communication error on rank 0"),
        "{messages:?}"
    );
    assert_eq!(
        (
            files(dir.path(), "dump").len(),
            logged(&format!("report from {}", dir.path().display())).len()
        ),
        (1, 0)
    );
    assert_eq!(
        load(dir.path()).ranks()[0].members[0].error.as_deref(),
        Some("remote process exited")
    );
}

#[test]
fn one_failed_op_spares_an_earlier_one_and_a_reported_error_does_not() {
    let dir = folder();
    let comm = comm(&in_dir(dir.path(), &[]));
    let [first, second, third] = [(); 3].map(|()| comm.begin(allreduce()));
    assert_eq!(third.fail_with(WorkResult::CommError, 5, "sizes differ"), WorkResult::CommError);
    assert_eq!(first.finish(), WorkResult::Success);
    comm.report_error(9, "link down");
    assert_eq!(second.finish(), WorkResult::CommError);
    assert_eq!(comm.failure().unwrap().message(), "sizes differ");
}

#[test]
fn an_error_after_a_late_finish_is_still_logged_and_recorded() {
    let dir = folder();
    let comm = named(&in_dir(dir.path(), &[]), "relapsed").register();
    let op = comm.begin(allreduce().timeout(SOON));
    wait_for_log("timeout on rank 0, nccl communicator \"relapsed\"");
    op.finish();
    for _ in 0..3 {
        comm.begin(allreduce()).fail_with(WorkResult::CommError, 2, "link down");
    }
    wait_for_log("communication error on rank 0, nccl communicator \"relapsed\"");
    drop(comm);
    assert_eq!(logged("communicator \"relapsed\"").len(), 2);
    assert_eq!(load(dir.path()).ranks()[0].members[0].error.as_deref(), Some("link down"));
}

#[test]
fn the_desync_reading_keeps_to_its_budget() {
    use collscope_record::reader::{self, LoadOptions};
    let dir = folder();
    let comm = in_dir(dir.path(), &[]).communicator(CommInfo::new("nccl", 1, 0, 1000)).register();
    let exchange =
        collscope_profiler::Op::all_to_all_v(&[1; 1000], &[1; 1000], collscope_profiler::DType::U8);
    (0..500).for_each(|_| _ = comm.begin(exchange).finish());
    let read = |op_budget| {
        let mut job = collscope_model::job::JobBuilder::default();
        reader::load(
            &files(dir.path(), "record"),
            &LoadOptions { op_budget, last_ops: Some(64), ..Default::default() },
            &mut job,
            &|_| {},
        );
        let ops = job.finish().ranks()[0].ops.clone();
        (ops.len(), ops.iter().filter(|op| op.call.peer_counts.is_some()).count())
    };
    assert_eq!([read(None), read(Some(250))], [(64, 4), (64, 1)]);
}

#[test]
fn a_refused_call_does_not_hide_a_later_hang() {
    let dir = folder();
    let comm = comm(&in_dir(dir.path(), &[]));
    assert_eq!((comm.begin(allreduce()).refuse(4), comm.failure()), (WorkResult::CommError, None));
    let op = comm.begin(allreduce().timeout(SOON));
    wait_until("it has a result", || op.result().is_some());
    assert_eq!(
        (op.finish(), comm.failure().unwrap().result()),
        (WorkResult::Timeout, WorkResult::Timeout)
    );
}

#[test]
fn the_abort_callback_runs_after_the_dump_unless_the_policy_is_report() {
    for (policy, expected) in [("abort_comm", vec![(WorkResult::Timeout, 1)]), ("report", vec![])] {
        let (dir, (send, receive)) = (folder(), channel());
        let path = dir.path().to_owned();
        let profiler = in_dir(dir.path(), &[("on_timeout", policy)]);
        let builder = named(&profiler, "aborted").timeout(SOON);
        let comm = builder
            .on_abort(move |why| send.send((why.result(), files(&path, "dump").len())).unwrap())
            .register();
        let op = comm.begin(allreduce());
        wait_for_log(&format!("desync report from {}", dir.path().display()));
        let first: Vec<_> = receive.iter().take(expected.len()).collect();
        drop((op, comm, profiler));
        assert_eq!((first, receive.iter().count()), (expected, 0));
    }
}

#[test]
fn abort_process_ends_the_process_after_the_dump() {
    let dir = folder();
    let vars =
        [("COLLSCOPE_TIMEOUT", "1s"), ("COLLSCOPE_ON_TIMEOUT", "abort_process"), ("OPS", "0")];
    let _peer = Child::start("idle", dir.path(), &[("PLACE", "1"), ("OPS", "0")]);
    let mut child = Child::start("stuck", dir.path(), &vars);
    assert_eq!(child.line(), "");
    let (status, log) = child.finish();
    assert_eq!(status.signal(), Some(libc::SIGABRT), "{log}");
    assert!(log.find("desync report from").unwrap() < log.find("aborting").unwrap(), "{log}");
    wait_until("the peer has dumped too", || files(dir.path(), "dump").len() == 2);
    let job = read(&files(dir.path(), "dump"));
    assert_eq!(job.ranks()[0].ops[0].state, OpState::Ended(WorkResult::Timeout));
}

#[test]
fn a_watchdog_that_panics_logs_a_backtrace_dumps_and_goes_on() {
    let dir = folder();
    let comm = named(&in_dir(dir.path(), &[]), "panicky")
        .poll_errors(|| panic!("a broken poll"))
        .register();
    let message = wait_for_log("a broken poll");
    assert!(message.contains("the watchdog panicked") && message.contains("patrol"), "{message}");
    wait_until("it has dumped", || files(dir.path(), "dump").len() == 1);
    let op = comm.begin(allreduce().timeout(SOON));
    wait_until("it still finds timeouts", || op.result() == Some(WorkResult::Timeout));
}

#[test]
fn one_rank_reports_who_never_came_and_all_ranks_dump() {
    for mode in ["mapped", "snapshot"] {
        let dir = folder();
        let start = |role, place, timeout| {
            let vars = [
                ("PLACE", place),
                ("SIZE", "3"),
                ("COLLSCOPE_TIMEOUT", timeout),
                ("COLLSCOPE_RECORD_MODE", mode),
            ];
            Child::start(role, dir.path(), &vars)
        };
        let absent = start("idle", "2", "10m");
        let waiting = [start("stuck", "0", "2s"), start("stuck", "1", "2s")];
        wait_until("all have dumped and both timed out", || {
            let job = read(&files(dir.path(), "dump"));
            let timed_out = |rank: &&collscope_model::job::Rank| {
                rank.ops.iter().any(|op| op.state == OpState::Ended(WorkResult::Timeout))
            };
            job.ranks().len() == 3 && job.ranks().iter().filter(timed_out).count() == 2
        });
        assert!(load(dir.path()).ranks().iter().all(|rank| rank.liveness == Liveness::Alive));
        if mode == "snapshot" {
            // The report waits for the peers' snapshots.
            std::thread::sleep(Duration::from_secs(3));
        }
        let log = waiting.map(|child| child.finish().1).concat();
        assert_eq!(log.matches("desync report from").count(), 1, "{log}");
        assert!(log.contains("missing_rank: rank 2 never issued allreduce #5"), "{log}");
        assert!(absent.finish().1.contains("rank 2 dumped its record to"));
    }
}
