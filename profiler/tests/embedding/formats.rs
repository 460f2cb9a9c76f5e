//! Files that an earlier release wrote must open, whole, in every later one.
//!
//! `tests/formats/v<N>.tar.gz` has one file of each kind. Never change one; when the format gets
//! a new version, add the files that `write_files_of_this_version` leaves.

use std::path::Path;
use std::process::Command;

use collscope_model::job::{EventKind, Liveness, OpState};
use collscope_profiler::*;

use crate::support::*;

/// Times are stored in ticks, and some Arm processors count only every 40 ns.
const TICKS_NS: u64 = if cfg!(target_arch = "aarch64") { 100 } else { 3 };

pub fn sample_files() -> tempfile::TempDir {
    let dir = folder();
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/v1.tar.gz");
    assert!(
        Command::new("tar")
            .arg("-xzf")
            .arg(archive)
            .arg("-C")
            .arg(dir.path())
            .status()
            .unwrap()
            .success()
    );
    dir
}

fn write(dir: &Path) {
    for (mode, into) in [("mapped", dir.to_owned()), ("snapshot", dir.join("snapshot"))] {
        let small = [
            ("buffer_size", "8"),
            ("sample_capacity", "8"),
            ("run_id", "sample"),
            ("call_log", "on"),
        ];
        let profiler = in_dir(&into, &[&small[..], &[("record_mode", mode)]].concat());
        let info = CommInfo::new("mccl", 0xabc, 1, 2).name("dp").device(3).members(&[4, 5]);
        let comm = profiler.communicator(info).register();
        comm.set_step(9);
        let op = Op::all_reduce(100, DType::BF16).reduction(ReduceOp::Avg).algo(Label::new("ring"));
        let op = comm.begin(op.tag(Label::new("grads")).stream(0x77).op_count(31));
        op.finish_timed(Timing::new(Timer::GpuEvents, profiler.now_ns(), 250_000).phase(
            Phase::Data,
            0,
            200_000,
        ));
        profiler.group().begin(&comm, Op::send(5, DType::U8, 0)).finish();
        let mut op = comm.begin(Op::all_to_all_v(&[1, 2], &[3, 4], DType::I64));
        op.start_phase(Phase::Ctrl);
        op.waiting_on(0);
        op.abandon();
        profiler.dump().unwrap();
    }
}

fn check(dir: &Path) {
    let snapshots = dir.join("snapshot");
    for (dir, ending) in [(dir, "record"), (dir, "dump"), (dir, "calls"), (&snapshots, "record")] {
        let job = read(&files(dir, ending));
        assert_eq!((job.warnings().len(), job.run_id()), (0, Some("sample")));
        let (comm, rank) = (&job.comms()[0], &job.ranks()[0]);
        assert_eq!(
            (&*comm.library, &*comm.id, comm.label(), &comm.ranks[..]),
            ("mccl", "0xabc", "dp", &[Some(4), Some(5)][..])
        );
        assert_eq!(
            (rank.rank, rank.device, rank.liveness == Liveness::Exited),
            (5, Some(3), ending != "dump")
        );
        let [reduce, send, pending] = &rank.ops[..] else { panic!("three ops") };
        let call = &reduce.call;
        assert_eq!(
            (call.kind, call.count, call.dtype),
            (OpKind::AllReduce, Some(100), Some(DType::BF16))
        );
        assert_eq!((call.algo.as_deref(), call.tag.as_deref()), (Some("ring"), Some("grads")));
        assert_eq!(
            (call.reduction, call.stream, reduce.step, reduce.op_count),
            (Some(ReduceOp::Avg), Some(0x77), Some(9), Some(31))
        );
        assert!(call.stack.as_ref().unwrap()[0].file.ends_with("formats.rs"));
        assert!(
            reduce.running_ns().unwrap().abs_diff(250_000) < TICKS_NS
                && reduce.begin.unwrap().unix_ns() > 1 << 60
        );
        assert_eq!(
            (send.call.peer, send.group, send.state),
            (Some(0), 1, OpState::Ended(WorkResult::Success))
        );
        assert_eq!(
            (pending.seq, pending.end, &pending.call.peer_counts.as_ref().unwrap().recv[..]),
            (1, None, &[3, 4][..])
        );
        if ending == "calls" {
            assert_eq!(
                (rank.events.len(), &rank.events[1].kind),
                (4, &EventKind::GroupStart { group: 1 })
            );
            continue;
        }
        assert_eq!((pending.phase, pending.waiting_on), (Some(Phase::Ctrl), Some(0)));
        let (row, sample) = (&rank.members[0].rows[0], &rank.members[0].samples[0]);
        assert_eq!(
            (row.ops, row.bytes, row.samples, &row.latency.buckets[..]),
            (1, 200, 1, &[(249_856, 1)][..])
        );
        assert!(
            sample.timer == Timer::GpuEvents
                && sample.phase(Phase::Data).unwrap().total_ns.abs_diff(200_000) < TICKS_NS
        );
    }
}

#[test]
fn version_1_still_opens_whole() {
    check(sample_files().path());
}

#[test]
fn write_files_of_this_version() {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("format-samples");
    let _ = std::fs::remove_dir_all(&dir);
    write(&dir);
    check(&dir);
}
