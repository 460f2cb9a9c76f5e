//! What the ring keeps.

use collscope_model::job::{History, Liveness, OpState};
use collscope_profiler::{CommInfo, DType, Label, Op, OpKind, ReduceOp, WorkResult};

use crate::support::*;

#[test]
fn an_op_is_recorded_with_all_its_arguments() {
    let dir = folder();
    let profiler = in_dir(dir.path(), &[("sampling_weight", "0")]);
    let comm = comm(&profiler);
    comm.set_step(12);
    let op = Op::reduce(7, DType::F16, 3)
        .reduction(ReduceOp::Max)
        .algo(Label::new("tree"))
        .tag(Label::new("loss"));
    let (line, _) = (line!(), profiler.group().begin(&comm, op.stream(0).op_count(40)).finish());
    comm.begin(Op::all_to_all_v(&[1, 2, 3, 4], &[5, 6, 7, 8], DType::U8).no_call_site()).finish();
    let job = load(dir.path());
    let [first, second] = &job.ranks()[0].ops[..] else { panic!("two ops") };
    let call = &first.call;
    assert_eq!((call.kind, call.count, call.dtype), (OpKind::Reduce, Some(7), Some(DType::F16)));
    assert_eq!((call.peer, call.reduction, call.stream), (Some(3), Some(ReduceOp::Max), Some(0)));
    assert_eq!((call.algo.as_deref(), call.tag.as_deref()), (Some("tree"), Some("loss")));
    let site = &call.stack.as_ref().unwrap()[0];
    assert_eq!((&*site.file, site.line), (file!(), line));
    assert_eq!((first.seq, first.op_count, first.step, first.group), (0, Some(40), Some(12), 1));
    assert!(first.running_ns().is_some() && first.end <= second.begin);
    assert_eq!(second.call.peer_counts.as_ref().unwrap().recv, [5, 6, 7, 8]);
    assert_eq!((second.call.recv_count, &second.call.stack, second.group), (Some(26), &None, 0));
}

#[test]
fn the_oldest_unfinished_op_outlives_any_number_of_laps() {
    let dir = folder();
    let comm = comm(&in_dir(dir.path(), &[("buffer_size", "5")]));
    run_ops(&comm, 3);
    let slow = comm.begin(Op::barrier());
    run_ops(&comm, 1000);
    let job = load(dir.path());
    let rank = &job.ranks()[0];
    assert_eq!(rank.ops.iter().map(|op| op.seq).collect::<Vec<_>>(), [3, 1000, 1001, 1002, 1003]);
    assert_eq!((rank.ops[0].state, rank.members[0].history), (OpState::Pending, History::Window));
    assert_eq!(slow.finish(), WorkResult::Success);
    assert!(load(dir.path()).ranks()[0].ops.iter().all(|op| op.state.is_complete()));
}

#[test]
fn ops_that_find_the_ring_full_are_counted_and_finish_harmlessly() {
    let dir = folder();
    let profiler = in_dir(dir.path(), &[("buffer_size", "4")]);
    let comm = comm(&profiler);
    let mut ops: Vec<_> = (0..10).map(|_| comm.begin(allreduce())).collect();
    ops.drain(4..).for_each(|op| assert_eq!(op.finish(), WorkResult::Success));
    let job = load(dir.path());
    assert!(
        job.ranks()[0]
            .ops
            .iter()
            .map(|op| (op.seq, op.state))
            .eq((0..4).map(|seq| (seq, OpState::Pending)))
    );
    assert_eq!(job.ranks()[0].members[0].progress.enqueued, Some(10));
    assert!(job.warnings()[0].contains("lacks 6 ops"), "{:?}", job.warnings());
    assert_eq!(profiler.snapshot().stats()[0].dropped(), 6);
    ops.remove(2).finish();
    run_ops(&comm, 1);
    assert_eq!(load(dir.path()).ranks()[0].ops.last().unwrap().seq, 10);
}

#[test]
fn the_first_failed_op_is_not_pushed_out_by_those_that_fail_after_it() {
    let dir = folder();
    let comm = comm(&in_dir(dir.path(), &[("buffer_size", "4")]));
    (0..100).for_each(|code| _ = comm.begin(allreduce()).fail(WorkResult::CommError, code - 7));
    let job = load(dir.path());
    let first = &job.ranks()[0].ops[0];
    assert_eq!(
        (first.seq, first.error_code, first.state),
        (0, -7, OpState::Ended(WorkResult::CommError))
    );
}

#[test]
fn a_busy_communicator_does_not_evict_a_quiet_ones_history() {
    let dir = folder();
    let profiler = in_dir(dir.path(), &[("buffer_size", "8")]);
    let [quiet, busy] =
        [1, 2].map(|id| profiler.communicator(CommInfo::new("nccl", id, 0, 2)).register());
    run_ops(&quiet, 2);
    run_ops(&busy, 100);
    run_ops(&quiet, 1);
    let members: Vec<u32> = load(dir.path()).ranks()[0].ops.iter().map(|op| op.member).collect();
    assert_eq!(members, [0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 0]);
}

#[test]
fn threads_that_share_a_communicator_lose_no_count() {
    let profiler = in_memory(&[("buffer_size", "64")]);
    let comm = comm(&profiler);
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| run_ops(&comm, 5000)))));
    let snapshot = profiler.snapshot();
    let row = &snapshot.stats()[0];
    assert_eq!(
        (comm.next_seq(), row.ops(), row.samples(), row.dropped()),
        (20_000, 20_000, 20_000, 0)
    );
}

#[test]
fn an_op_may_outlive_its_communicator_and_its_profiler() {
    let dir = folder();
    let op = comm(&in_dir(dir.path(), &[])).begin(allreduce());
    std::thread::sleep(std::time::Duration::from_millis(120));
    assert_eq!(op.finish(), WorkResult::Success);
    wait_until("the record is closed", || load(dir.path()).ranks()[0].liveness == Liveness::Exited);
    assert_eq!(load(dir.path()).ranks()[0].members[0].samples.len(), 1);
}

#[test]
fn an_abandoned_op_stays_pending_and_a_dropped_one_is_unknown() {
    let dir = folder();
    let comm = comm(&in_dir(dir.path(), &[]));
    comm.begin(allreduce()).abandon();
    drop(comm.begin(allreduce()));
    drop(comm);
    let job = load(dir.path());
    let states: Vec<_> = job.ranks()[0].ops.iter().map(|op| op.state).collect();
    assert_eq!(states, [OpState::Pending, OpState::Ended(WorkResult::Unknown)]);
    assert_eq!((job.ranks()[0].liveness, files(dir.path(), "dump").len()), (Liveness::Exited, 0));
}

#[test]
fn an_impossible_rank_is_an_error_in_the_log_and_nothing_more() {
    let profiler = in_memory(&[]);
    let comm = profiler.communicator(CommInfo::new("odd", 5, 4, 4)).register();
    assert_eq!(comm.begin(allreduce()).finish(), WorkResult::Success);
    assert!(wait_for_log("odd communicator 0x5").ends_with("cannot have rank 4 of 4"));
}

#[test]
fn exclusive_begins_lose_no_op_alone_or_beside_clones() {
    let dir = folder();
    let mut comm = comm(&in_dir(dir.path(), &[]));
    let run = |comm: &mut collscope_profiler::Communicator| {
        (0..20_000).for_each(|_| _ = comm.begin_exclusive(allreduce()).finish());
    };
    run(&mut comm);
    std::thread::scope(|scope| {
        let mut clone = comm.clone();
        scope.spawn(move || run(&mut clone));
        run(&mut comm);
    });
    let (line, _) = (line!(), comm.begin_exclusive(allreduce()).finish());
    let job = load(dir.path());
    let last = job.ranks()[0].ops.last().unwrap();
    assert_eq!((last.seq, last.call.stack.as_ref().unwrap()[0].line), (60_000, line));
    assert_eq!(comm.profiler().snapshot().stats()[0].ops(), 60_001);
}
