//! Trouble with the disk costs one warning, and the job goes on. Sizes stay bounded.

use std::process::Command;

use collscope_profiler::{CommInfo, WorkResult};

use crate::child::Child;
use crate::support::*;

#[test]
fn an_unusable_folder_leaves_the_record_in_memory() {
    let dir = folder();
    std::fs::write(dir.path().join("file"), "").unwrap();
    let profiler = in_dir(&dir.path().join("file/records"), &[("call_log", "on")]);
    let comm = comm(&profiler);
    run_ops(&comm, 3);
    comm.begin(allreduce()).fail(WorkResult::CommError, 1);
    assert_eq!(profiler.snapshot().stats()[0].ops(), 4);
    drop((comm, profiler));
    let messages = logged(dir.path().to_str().unwrap());
    assert!(messages.len() == 1 && messages[0].contains("records stay in memory"), "{messages:?}");
}

#[test]
fn a_deleted_folder_comes_back_with_the_dump() {
    for mode in ["mapped", "snapshot"] {
        let parent = folder();
        let dir = parent.path().join("records");
        let profiler = in_dir(&dir, &[("record_mode", mode)]);
        let comm = comm(&profiler);
        run_ops(&comm, 3);
        wait_until("it is deleted", || std::fs::remove_dir_all(&dir).is_ok());
        run_ops(&comm, 3);
        assert_eq!(read(&[profiler.dump().unwrap()]).records(), 6);
    }
}

#[test]
fn a_restart_into_the_same_folder_leaves_the_earlier_records_intact() {
    let dir = folder();
    Child::start("stuck", dir.path(), &[]).kill();
    let earlier = files(dir.path(), "record").remove(0);
    let bytes = std::fs::read(&earlier).unwrap();
    Child::start("idle", dir.path(), &[("OPS", "2")]).finish();
    assert!(std::fs::read(&earlier).unwrap() == bytes);
    let job = load(dir.path());
    assert_eq!(job.records(), 2);
    assert!(job.warnings()[0].contains("left out 1 older run"), "{:?}", job.warnings());
}

#[test]
fn a_file_size_limit_kills_nothing() {
    let dir = folder();
    let (status, log) = Child::start("idle", dir.path(), &[("FILE_LIMIT", "1000")]).finish();
    assert!(status.success() && log.lines().count() == 1, "{log}");
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

fn assert_call_log_stops(dir: &std::path::Path, limit: &[(&str, &str)]) {
    let vars = [
        &[("COLLSCOPE_CALL_LOG", "1"), ("COLLSCOPE_SAMPLE_CAPACITY", "8"), ("OPS", "100000")],
        limit,
    ]
    .concat();
    let (status, log) = Child::start("idle", dir, &vars).finish();
    assert!(status.success() && log.lines().count() == 1, "{log}");
    assert_eq!(load(dir).ranks()[0].members[0].progress.enqueued, Some(100_000));
    let job = read(&files(dir, "calls"));
    let (kept, lost) = (job.records() + 1, 100_001 - job.records());
    let warning =
        format!("stops after {kept} calls: it could not grow, and {lost} later calls are lost");
    assert!(
        job.records() > 10_000 && job.warnings()[0].ends_with(&warning),
        "{:?}",
        job.warnings()
    );
}

#[test]
fn a_call_log_that_cannot_grow_says_where_it_stops() {
    assert_call_log_stops(folder().path(), &[("FILE_LIMIT", "2500000")]);
}

#[test]
#[ignore = "mounts a file system, which needs root"]
fn a_really_full_disk_kills_nothing() {
    struct Mounted(tempfile::TempDir);
    impl Drop for Mounted {
        fn drop(&mut self) {
            let _ = Command::new("umount").arg(self.0.path()).status();
        }
    }
    let disk = Mounted(folder());
    let mount = Command::new("mount")
        .args(["-t", "tmpfs", "-o", "size=3m", "tmpfs"])
        .arg(disk.0.path())
        .status();
    assert!(mount.unwrap().success());
    assert_call_log_stops(disk.0.path(), &[]);
    let (status, log) = Child::start("idle", disk.0.path(), &[]).finish();
    assert!(status.success() && log.lines().count() == 1 && log.contains("No space left"), "{log}");
    assert_eq!(load(disk.0.path()).ranks()[0].members[0].progress.enqueued, Some(100_000));
}

#[test]
fn endless_communicators_stay_within_max_record_size() {
    let dir = folder();
    let profiler = in_dir(dir.path(), &[("max_record_size", "4M")]);
    for id in 1..=0x29 {
        run_ops(&profiler.communicator(CommInfo::new("nccl", id, 0, 2)).register(), 3);
    }
    assert!(files(dir.path(), "record")[0].metadata().unwrap().len() <= 4 << 20);
    let job = load(dir.path());
    assert!(
        job.comms().iter().any(|comm| &*comm.id == "0x29"),
        "the newest is kept: {:?}",
        job.warnings()
    );
    assert!(job.warnings().iter().any(|warning| warning.contains("made room for newer ones")));
    for member in &job.ranks()[0].members {
        let row = &member.rows[0];
        assert_eq!(
            (row.ops, row.latency.buckets.iter().map(|bucket| bucket.1).sum::<u64>() + row.dropped),
            (3, 3)
        );
    }
}

#[test]
fn a_communicator_that_does_not_fit_is_still_watched() {
    let dir = folder();
    let comm = comm(&in_dir(
        dir.path(),
        &[("max_record_size", "4M"), ("buffer_size", "50000"), ("timeout", "20ms")],
    ));
    let op = comm.begin(allreduce());
    wait_until("it times out", || op.result() == Some(WorkResult::Timeout));
}
