//! Jobs make and destroy communicators by the thousand.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use collscope_profiler::{CommInfo, DType, Label, Op, Profiler};

use crate::support::*;

/// For each name of a communicator: its ops, those at call sites, and those in its histograms.
fn totals(dir: &Path) -> BTreeMap<String, [u64; 3]> {
    let (job, mut totals) = (load(dir), BTreeMap::<_, [u64; 3]>::new());
    for member in &job.ranks()[0].members {
        let total = totals.entry(job.comm(member.comm).label().to_owned()).or_default();
        total[0] += member.rows.iter().map(|row| row.ops).sum::<u64>();
        total[1] += member.sites.iter().map(|site| site.ops).sum::<u64>();
        let buckets = member.rows.iter().flat_map(|row| &row.latency.buckets);
        total[2] += buckets.map(|bucket| bucket.1).sum::<u64>();
    }
    totals
}

fn use_once(profiler: &Profiler, info: CommInfo) {
    let comm = profiler.communicator(info).register();
    for algo in ["ring", "tree", "ring"].map(Label::new) {
        comm.begin(Op::all_reduce(64, DType::F32).algo(algo)).finish();
    }
}

#[test]
fn exact_counts_survive_within_max_record_size() {
    for mode in ["mapped", "snapshot"] {
        let dir = folder();
        let profiler = in_dir(dir.path(), &[("max_record_size", "4M"), ("record_mode", mode)]);
        for id in 1..=60 {
            let (name, size) = [("pair", 2), ("node", 8)][id as usize % 2];
            use_once(&profiler, CommInfo::new("nccl", id, 0, size).name(name));
            if id % 20 == 0 {
                profiler.flush();
                let each = [3 * id / 2; 3];
                assert_eq!(
                    totals(dir.path()),
                    [("node".into(), each), ("pair".into(), each)].into()
                );
            }
        }
        assert!(files(dir.path(), "record")[0].metadata().unwrap().len() <= 4 << 20);
        let job = load(dir.path());
        assert!(job.comms().iter().any(|comm| &*comm.id == "0x3c"), "the newest is kept");
        assert!(job.warnings().iter().any(|warning| warning.contains("made room for newer ones")));
    }
}

#[test]
fn a_reader_of_a_live_record_sees_each_op_once_while_totals_move() {
    let dir = folder();
    let profiler = in_dir(dir.path(), &[("max_record_size", "16M"), ("buffer_size", "16")]);
    use_once(&profiler, CommInfo::new("nccl", 1, 0, 2).name("pair"));
    let (used, stop) = (AtomicU64::new(1), AtomicBool::new(false));
    let readings: Vec<_> = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(SeqCst) {
                use_once(
                    &profiler,
                    CommInfo::new("nccl", used.load(SeqCst) + 1, 0, 2).name("pair"),
                );
                used.fetch_add(1, SeqCst);
            }
        });
        let read = |_| (used.load(SeqCst), totals(dir.path())["pair"][0], used.load(SeqCst) + 1);
        wait_until("destroyed communicators make room", || used.load(SeqCst) > 100);
        let readings = std::panic::catch_unwind(|| (0..40).map(read).collect());
        stop.store(true, SeqCst);
        readings.unwrap()
    });
    for (before, ops, after) in readings {
        assert!((3 * before..=3 * after).contains(&ops), "{ops} ops of {before} to {after} uses");
    }
}

#[test]
fn counts_survive_even_if_no_two_communicators_are_alike() {
    let dir = folder();
    let profiler = in_dir(dir.path(), &[("max_record_size", "4M")]);
    for id in 1..=30 {
        use_once(&profiler, CommInfo::new("nccl", id, 0, id as u32).name(&format!("c{id}")));
    }
    assert_eq!(totals(dir.path()).values().map(|total| total[0]).sum::<u64>(), 90);
}

#[test]
fn a_live_communicator_gets_room_whatever_destroyed_ones_have_taken() {
    let dir = folder();
    let profiler = in_dir(dir.path(), &[("max_record_size", "8M")]);
    (1..=40).for_each(|id| use_once(&profiler, CommInfo::new("nccl", id, 0, 2)));
    let large = |id| profiler.communicator(CommInfo::new("nccl", id, 0, 8192)).register();
    let _live = [41, 42, 43].map(large);
    assert_eq!(load(dir.path()).ranks()[0].comms_left_out, 0);
}
