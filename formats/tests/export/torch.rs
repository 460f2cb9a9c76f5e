use collscope_analysis::diagnosis::diagnose;
use collscope_formats::export::torch::{Dumps, FILE_PREFIX, is_exported};

use super::*;

/// The job as our own importer reads it back from its dumps.
fn round_trip(job: &Job) -> Job {
    let (folder, dumps) = (tempfile::tempdir().unwrap(), Dumps::new(job));
    for rank in job.ranks() {
        let pickle = dumps.pickle(rank);
        assert!(is_exported(&pickle[..64]));
        std::fs::write(folder.path().join(format!("{FILE_PREFIX}{}", rank.rank)), pickle).unwrap();
    }
    load(folder.path())
}

#[test]
fn the_verdict_survives_an_export() {
    for name in [
        "healthy_all_ops",
        "skip_frames",
        "size_mismatch",
        "dtype_mismatch",
        "order_deadlock",
        "wrapped_subgroups",
        "p2p_healthy",
        "p2p_stall",
        "missing_dump",
    ] {
        let job = case(&format!("torch-2.16-gloo/{name}/pickle"));
        let (before, after) = (diagnose(&job), diagnose(&round_trip(&job)));
        assert_eq!((before.verdict, &before.culprits), (after.verdict, &after.culprits), "{name}");
    }
}

#[test]
fn wrapped_rings_are_cut_to_what_all_ranks_hold() {
    let job = round_trip(&job(HOSTILE, 2, |rank| {
        let first = 1_000 + u64::from(rank.rank);
        rank.members[0].history = History::Window;
        rank.ops =
            (first..first + 400).map(|seq| op(seq, seq, (seq < 1_400).then_some(seq))).collect();
    }));
    let held = |rank: &Rank| (rank.ops[0].seq, rank.ops.len(), rank.ops.last().unwrap().state);
    let held: Vec<_> = job.ranks().iter().map(held).collect();
    assert_eq!(held, [(1_001, 399, DONE), (1_001, 400, OpState::Pending)]);
    assert_eq!(job.comms()[0].name.as_deref(), Some(HOSTILE));
    let first = &job.ranks()[0].ops[0];
    assert_eq!((first.begin, first.call.bytes(2)), (at(1_001), Some(1_024)));
}

#[test]
fn what_torch_cannot_state_is_counted() {
    let to_itself = Call { peer: Some(0), ..call(OpKind::Send) };
    let job = job("dp", 1, |rank| {
        let calls = [call(OpKind::Other), to_itself.clone(), call(OpKind::Barrier)];
        rank.ops.extend(calls.map(|call| OpRecord::new(Arc::new(call), 0, 0, DONE)));
    });
    assert_eq!((Dumps::new(&job).left_out(), round_trip(&job).records()), (2, 1));
}
