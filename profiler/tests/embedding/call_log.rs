//! The call log has every call, in order.

use collscope_model::job::{EventKind, History, OpState};
use collscope_profiler::{CommInfo, DType, Op, OpKind, WorkResult};

use crate::child::Child;
use crate::support::*;

#[test]
fn every_kind_of_call_is_logged_in_order() {
    for mode in ["mapped", "snapshot"] {
        let dir = folder();
        let profiler =
            in_dir(dir.path(), &[("call_log", "yes"), ("record_mode", mode), ("buffer_size", "2")]);
        let world = comm(&profiler);
        world.buffer_registered(0x1000, 64);
        let part = profiler
            .communicator(CommInfo::new("nccl", 2, 0, 2).split_from(&world, 5, -1))
            .register();
        world.split_without_joining(3);
        let group = profiler.group();
        let ops = [
            group.begin(&part, Op::send(8, DType::U8, 1).stream(7)),
            group.begin(&world, Op::recv(9, DType::U8, 3)),
        ];
        drop(group);
        ops.into_iter().for_each(|op| _ = op.finish());
        world
            .begin(Op::all_to_all_v(&[1, 2, 3, 4], &[4, 3, 2, 1], DType::F64))
            .fail(WorkResult::CommError, -3);
        world.buffer_deregistered(0x1000);
        drop((part, world, profiler));

        let both = [files(dir.path(), "record"), files(dir.path(), "calls")].concat();
        for job in [read(&both), read(&both[1..])] {
            let rank = &job.ranks()[0];
            use EventKind::*;
            let expected = [
                (0, CommCreate { member: 0 }),
                (0, Register { member: 0, address: 0x1000, bytes: 64 }),
                (0, CommSplit { parent: 0, color: Some(5), key: -1, member: Some(1) }),
                (0, CommSplit { parent: 0, color: None, key: 3, member: None }),
                (0, GroupStart { group: 1 }),
                (2, GroupEnd { group: 1 }),
                (3, Deregister { member: 0, address: 0x1000 }),
                (3, CommDestroy { member: 1 }),
                (3, CommDestroy { member: 0 }),
            ];
            assert_eq!(
                rank.events
                    .iter()
                    .map(|event| (event.ops_before, event.kind.clone()))
                    .collect::<Vec<_>>(),
                expected
            );
            let ops: Vec<_> = rank
                .ops
                .iter()
                .map(|op| (op.member, op.call.kind, op.group, op.error_code))
                .collect();
            assert_eq!(
                ops,
                [(1, OpKind::Send, 1, 0), (0, OpKind::Recv, 1, 0), (0, OpKind::AllToAllV, 0, -3)]
            );
            assert_eq!(
                (rank.ops[0].call.stream, rank.ops[0].call.thread),
                (Some(7), rank.events[0].thread)
            );
            assert!(rank.ops[0].running_ns().is_some() && rank.ops[0].call.stack.is_some());
            assert_eq!(rank.ops[2].call.peer_counts.as_ref().unwrap().recv, [4, 3, 2, 1]);
            assert_eq!(
                (job.comms()[1].parent, job.warnings().len()),
                (Some(rank.members[0].comm), 0)
            );
        }
    }
}

#[test]
fn nothing_is_lost_as_the_log_grows_under_several_threads() {
    let dir = folder();
    let profiler = in_dir(dir.path(), &[("call_log", "yes"), ("sampling_weight", "0")]);
    let slow =
        profiler.communicator(CommInfo::new("nccl", 9, 0, 1)).register().begin(Op::barrier());
    std::thread::scope(|scope| {
        for id in 0..3 {
            let comm = profiler.communicator(CommInfo::new("nccl", id, 0, 2)).register();
            scope.spawn(move || {
                (0..20_000)
                    .for_each(|n| _ = comm.begin(Op::all_gather(n % 3000, DType::U8)).finish())
            });
        }
    });
    slow.finish();
    let job = read(&files(dir.path(), "calls"));
    let rank = &job.ranks()[0];
    assert_eq!((rank.ops.len(), rank.members[1].history), (60_001, History::Whole));
    assert!(
        rank.ops.iter().all(|op| op.call.count == Some(op.seq % 3000) && op.state.is_complete())
    );
}

#[test]
fn a_call_that_never_returns_is_there_after_sigkill() {
    for mode in ["mapped", "snapshot"] {
        let dir = folder();
        Child::start(
            "stuck",
            dir.path(),
            &[("COLLSCOPE_CALL_LOG", "1"), ("COLLSCOPE_RECORD_MODE", mode)],
        )
        .kill();
        let job = read(&files(dir.path(), "calls"));
        assert_eq!((job.records(), job.ranks()[0].ops[5].state), (6, OpState::Pending));
    }
}
