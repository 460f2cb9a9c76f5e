//! Trouble with the disk costs one warning, and the job goes on. Sizes stay bounded.

use std::process::Command;

use collscope_profiler::{CommInfo, DType, Op, WorkResult};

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
fn a_deleted_folder_gets_a_warning_and_comes_back_with_the_dump() {
    for mode in ["mapped", "snapshot"] {
        let parent = folder();
        let dir = parent.path().join("records");
        let profiler = in_dir(&dir, &[("record_mode", mode)]);
        let comm = comm(&profiler);
        run_ops(&comm, 3);
        wait_until("it is deleted", || std::fs::remove_dir_all(&dir).is_ok());
        run_ops(&comm, 3);
        profiler.flush();
        let is_warning = |it: &String| it.contains("was deleted");
        wait_until("it warns", || logged(dir.to_str().unwrap()).iter().any(is_warning));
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
    let fill = || std::fs::write(disk.0.path().join("filler"), vec![1; 3 << 20]).unwrap_err();

    // The disk fills up while most of the record is still a hole.
    let dir = disk.0.path().join("working");
    let child = Child::start("working", &dir, &[("PAUSE_US", "2000")]);
    fill();
    let issued = || load(&dir).ranks()[0].members[0].progress.enqueued;
    wait_until("the samples have gone round", || issued() > Some(10_000));
    let (status, log) = child.finish();
    assert!(status.success() && log.lines().count() == 1 && log.contains("No space left"), "{log}");
    std::fs::remove_dir_all(dir).and(std::fs::remove_file(disk.0.path().join("filler"))).unwrap();

    assert_call_log_stops(disk.0.path(), &[]);
    fill();
    let (status, log) = Child::start("idle", disk.0.path(), &[]).finish();
    assert!(status.success() && log.lines().count() == 1 && log.contains("No space left"), "{log}");
    assert_eq!(load(disk.0.path()).ranks()[0].members[0].progress.enqueued, Some(100_000));
}

fn on_disk(dir: &std::path::Path) -> u64 {
    use std::os::unix::fs::MetadataExt;
    dir.read_dir().unwrap().map(|entry| entry.unwrap().metadata().unwrap().blocks() * 512).sum()
}

#[test]
fn peers_that_a_rank_never_talks_to_take_no_room() {
    let room = |size: u32| {
        // Not the system's temporary folder, which may be on tmpfs.
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let profiler = in_dir(dir.path(), &[]);
        let everyone = Vec::from_iter(0..size);
        let info = CommInfo::new("nccl", 1, 0, size).members(&everyone);
        let comm = profiler.communicator(info).register();
        run_ops(&comm, 3);
        [1, size / 2]
            .into_iter()
            .for_each(|to| _ = comm.begin(Op::send(1, DType::U8, to)).finish());
        profiler.dump().unwrap();
        for job in [load(dir.path()), read(&files(dir.path(), "dump"))] {
            assert!(job.comms()[0].ranks.iter().copied().eq((0..size).map(Some)));
            let counts = job.ranks()[0].members[0].p2p_enqueued.as_deref();
            assert_eq!(counts, Some(&[(1, 1, 0), (size / 2, 1, 0)][..]));
        }
        on_disk(dir.path())
    };
    let (few, many) = (room(512), room(1 << 17));
    assert!(few <= 1 << 20 && many <= few + (256 << 10), "{few} and {many} bytes");
}

#[test]
fn a_large_job_touches_a_file_server_less_often() {
    use std::os::unix::fs::FileExt;
    let heartbeat_s = |size: u32| {
        let dir = folder();
        let profiler = in_dir(dir.path(), &[("record_mode", "snapshot")]);
        let _comm = profiler.communicator(CommInfo::new("nccl", 1, 0, size)).register();
        let (file, mut word) = (std::fs::File::open(&files(dir.path(), "record")[0]), [0; 8]);
        let at = std::mem::offset_of!(collscope_record::layout::Header, heartbeat_period);
        file.unwrap().read_exact_at(&mut word, at as u64).unwrap();
        u64::from_le_bytes(word) / 1_000_000_000
    };
    assert_eq!([2048, 4096, 16_384].map(heartbeat_s), [2, 4, 8]);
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
