use std::ops::Range;
use std::sync::Arc;

use collscope_model::job::*;
use collscope_model::{DType, Job, OpKind, ReduceOp, WorkResult};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Schedule;
use super::arguments::Exchange;
use crate::deviations::Deviations;
use crate::program::{Action, Demand, Pause, Program, Shape, total};

/// A job under construction. Every rank's member 0 is the world.
struct Log(JobBuilder);

impl Log {
    fn new(size: u32) -> Self {
        let mut log = Self(JobBuilder::default());
        log.0.ranks_mut().extend((0..size).map(|rank| Rank::new(rank, Source::CallLog)));
        log.comm("world", &Vec::from_iter(0..size));
        log
    }

    fn rank(&mut self, rank: u32) -> &mut Rank {
        &mut self.0.ranks_mut()[rank as usize]
    }

    fn comm(&mut self, id: &str, members: &[u32]) {
        let comm = self.0.comm("nccl", id);
        self.0.comm_mut(comm).size = Some(members.len() as u32);
        for (&rank, place) in members.iter().zip(0..) {
            self.rank(rank).members.push(Member::new(comm, Some(place), History::Whole));
        }
    }

    fn op(&mut self, rank: u32, member: u32, call: Call) -> &mut OpRecord {
        let sequence = |call: &Call| call.kind.is_p2p().then_some((call.kind, call.peer));
        let ops = &mut self.rank(rank).ops;
        let last =
            ops.iter().rfind(|op| op.member == member && sequence(&op.call) == sequence(&call));
        let seq = last.map_or(0, |op| op.seq + 1);
        ops.push(OpRecord::new(Arc::new(call), member, seq, OpState::Ended(WorkResult::Success)));
        ops.last_mut().unwrap()
    }

    fn each(&mut self, ranks: Range<u32>, member: u32, call: Call) {
        for rank in ranks {
            self.op(rank, member, call.clone());
        }
    }

    /// Loses a rank's first ops. Its transfers then count from what is left, as in a PyTorch dump.
    fn wrap(&mut self, rank: u32, lost: usize) {
        let rank = self.rank(rank);
        let transfers = rank.ops.drain(..lost).filter(|op| op.call.kind.is_p2p()).count();
        rank.ops
            .iter_mut()
            .filter(|op| op.call.kind.is_p2p())
            .for_each(|op| op.seq -= transfers as u64);
        (rank.members[0].history, rank.members[0].p2p_seq_exact) = (History::Window, false);
    }

    fn plan(self, keep_faults: bool) -> (Vec<Program>, Deviations, bool) {
        let (job, mut deviations): (Job, _) = (self.0.finish(), Deviations::default());
        let schedule = Schedule::new(&job, keep_faults, &mut deviations);
        (schedule.programs(true, &mut deviations), deviations, schedule.doubtful)
    }
}

fn call(kind: OpKind, count: u64) -> Call {
    let reduction = kind.reduces().then_some(ReduceOp::Max);
    Call { count: Some(count), dtype: Some(DType::I32), reduction, ..Call::new(kind) }
}

fn with_peer(kind: OpKind, count: u64, peer: u32) -> Call {
    Call { peer: Some(peer), ..call(kind, count) }
}

fn shapes(program: &Program) -> Vec<&Shape> {
    let shape = |action: u32| match &program.actions[action as usize] {
        Action::Call(shape) => Some(shape),
        _ => None,
    };
    program.steps.iter().filter_map(|step| shape(step.0)).collect()
}

fn counts(program: &Program) -> Vec<u64> {
    shapes(program).iter().map(|shape| shape.count).collect()
}

fn says(deviations: &Deviations, words: &str) -> bool {
    deviations.notes.iter().any(|note| note.contains(words))
}

#[test]
fn windows_replay_the_part_that_all_ranks_have() {
    let mut log = Log::new(3);
    (1..=9).for_each(|count| log.each(0..3, 0, call(OpKind::AllReduce, count)));
    log.wrap(0, 1);
    log.wrap(1, 4);
    log.rank(2).ops.truncate(7);
    let (programs, deviations, doubtful) = log.plan(false);
    assert!(programs.iter().all(|program| counts(program) == [5, 6, 7]));
    let skips: Vec<_> =
        deviations.skips().into_iter().map(|skip| (skip.calls, skip.ranks)).collect();
    assert_eq!(skips, [(2, vec![0, 1]), (4, vec![0, 2])]);
    assert_eq!(deviations.skipped(), 5);
    assert!(says(&deviations, "window") && !doubtful);
}

#[test]
fn transfers_that_each_window_numbers_apart_are_paired_rightly() {
    // With equal sizes, only the collectives between them tell how they pair.
    for size in [|step| step, |_| 7] as [fn(u64) -> u64; 2] {
        let mut log = Log::new(2);
        for step in 1..=6 {
            log.op(0, 0, with_peer(OpKind::Send, size(step), 1));
            log.op(1, 0, with_peer(OpKind::Recv, size(step), 0));
            log.each(0..2, 0, call(OpKind::AllReduce, 100 + step));
        }
        log.wrap(0, 2);
        log.wrap(1, 6);
        log.rank(1).ops.truncate(4);
        let (programs, _, doubtful) = log.plan(false);
        assert!(programs.iter().all(|program| counts(program) == [size(4), 104, size(5), 105]));
        assert!(!doubtful);
    }
}

#[test]
fn the_collectives_of_a_batch_share_a_number_and_are_all_replayed() {
    let mut log = Log::new(2);
    for (count, seq) in [(1, 0), (2, 1), (3, 1), (4, 1), (5, 2)] {
        (0..2).for_each(|rank| log.op(rank, 0, call(OpKind::AllReduce, count)).seq = seq);
    }
    assert!(log.plan(false).0.iter().all(|program| counts(program) == [1, 2, 3, 4, 5]));
}

#[test]
fn a_lacking_detail_comes_from_a_peer_or_else_is_assumed_aloud() {
    let mut log = Log::new(2);
    log.op(0, 0, Call { dtype: None, reduction: None, ..call(OpKind::Reduce, 4) });
    log.op(1, 0, with_peer(OpKind::Reduce, 4, 1));
    let (programs, deviations, _) = log.plan(false);
    let shape = shapes(&programs[0])[0];
    assert_eq!((shape.dtype, shape.reduction, shape.peer), (DType::I32, ReduceOp::Max, 1));
    assert!(!says(&deviations, "assumed"));

    let mut log = Log::new(2);
    log.each(0..2, 0, Call { count: Some(4), ..Call::new(OpKind::Reduce) });
    let (programs, deviations, _) = log.plan(false);
    let shape = shapes(&programs[1])[0];
    assert_eq!((shape.dtype, shape.reduction, shape.peer), (DType::F32, ReduceOp::Sum, 0));
    assert!(
        ["assumed f32", "assumed sum", "assumed rank 0"].iter().all(|note| says(&deviations, note))
    );
}

#[test]
fn every_call_is_either_planned_or_listed() {
    let mut log = Log::new(2);
    log.comm("half-there", &[0]);
    let half = log.0.comm("nccl", "half-there");
    log.0.comm_mut(half).size = Some(4);
    log.op(0, 1, call(OpKind::AllReduce, 1));
    log.each(0..2, 0, Call { name: Some("PutSignal".into()), ..Call::new(OpKind::Other) });
    log.each(0..2, 0, Call::new(OpKind::AllReduce));
    log.each(0..2, 0, with_peer(OpKind::Broadcast, 1, 2));
    log.op(0, 0, call(OpKind::Recv, 1));
    log.each(0..2, 0, call(OpKind::AllGather, 8));
    let (programs, deviations, _) = log.plan(false);
    assert!(programs.iter().all(|program| counts(program) == [8]));
    let listed: Vec<_> =
        deviations.skips().iter().map(|s| format!("{}: {}", s.op, s.reason)).collect();
    let expected = [
        "allreduce: \"half-there\" has 4 ranks, but the log has the calls of only 1",
        "PutSignal: no backend has this op",
        "recv: the log does not name a rank as the peer",
        "allreduce: the log lacks the size",
        "broadcast: the root is not a rank of the communicator",
    ];
    assert_eq!(listed, expected);
    assert_eq!(deviations.skipped(), 5);
}

#[test]
fn faults_are_kept_only_on_request() {
    let faulty = || {
        let mut log = Log::new(2);
        log.each(0..2, 0, call(OpKind::AllReduce, 1));
        log.op(0, 0, call(OpKind::AllReduce, 2));
        log.op(1, 0, call(OpKind::AllReduce, 3));
        for kind in [OpKind::Send, OpKind::Recv] {
            log.op(0, 0, with_peer(kind, 4, 1));
            log.op(1, 0, with_peer(kind, 4, 0));
        }
        log.op(0, 0, call(OpKind::AllReduce, 5));
        log
    };
    let (programs, deviations, doubtful) = faulty().plan(false);
    assert_eq!(programs.iter().map(counts).collect::<Vec<_>>(), [[1], [1]]);
    assert!(doubtful && deviations.skipped() == 4);
    let (programs, deviations, _) = faulty().plan(true);
    assert_eq!(
        programs.iter().map(counts).collect::<Vec<_>>(),
        [&[1, 2, 4, 4, 5][..], &[1, 3, 4, 4]]
    );
    assert_eq!(deviations.skipped(), 0);
}

#[test]
fn communicators_that_share_no_rank_are_split_off_at_once() {
    let mut log = Log::new(4);
    for (id, members) in [("a", [1, 0]), ("b", [2, 3]), ("c", [0, 2]), ("d", [1, 3])] {
        log.comm(id, &members);
    }
    (1..3).for_each(|member| log.each(0..4, member, call(OpKind::AllReduce, 1)));
    let (programs, ..) = log.plan(false);
    assert!(programs.iter().all(|program| program.opening.len() == 2));
    let comms: Vec<_> =
        programs[0].comms.iter().map(|comm| (&comm.members[..], comm.place)).collect();
    assert_eq!(comms, [(&[0, 1, 2, 3][..], 0), (&[1, 0], 1), (&[0, 2], 0)]);
}

#[test]
fn a_split_that_the_members_contradict_is_not_followed() {
    for (key, in_place) in [(-1, true), (1, false)] {
        let mut log = Log::new(2);
        log.comm("reversed", &[1, 0]);
        log.each(0..2, 1, call(OpKind::AllReduce, 1));
        for rank in 0..2 {
            let key = key * i64::from(rank);
            let kind = EventKind::CommSplit { parent: 0, color: Some(9), key, member: Some(1) };
            log.rank(rank).events.push(Event { ops_before: 0, time: None, thread: None, kind });
        }
        let (programs, ..) = log.plan(false);
        assert_eq!(programs[1].opening.is_empty(), in_place);
        assert_eq!(programs[1].comms[1].place, 0);
    }
}

#[test]
fn buffers_do_not_grow_with_the_number_of_calls() {
    let demand = |calls: u64| {
        let mut log = Log::new(2);
        (0..calls).for_each(|call_| log.each(0..2, 0, call(OpKind::AllGather, 4096 - call_)));
        Demand::of(&log.plan(false).0[0]).bytes()
    };
    assert_eq!(demand(1), demand(500));
    assert!((3 * 16_384..3 * 16_384 + 1024).contains(&demand(1)));
}

#[test]
fn a_gap_counts_from_the_last_end_where_that_is_known() {
    let mut log = Log::new(2);
    for (rank, begin, end) in
        [(0, 100, 0), (0, 150, 170), (0, 200, 0), (1, 130, 140), (1, 145, 0), (1, 200, 0)]
    {
        log.rank(rank).host = Some("node0".into());
        let op = log.op(rank, 0, call(OpKind::AllReduce, 1));
        (op.begin, op.end) = (Time::from_unix_ns(begin), Time::from_unix_ns(end));
    }
    let (programs, ..) = log.plan(false);
    assert_eq!(
        programs[0].pauses,
        [Pause::AfterEnd(0), Pause::AfterBegin(50), Pause::AfterEnd(30)]
    );
    assert_eq!(
        programs[1].pauses,
        [Pause::AfterEnd(30), Pause::AfterEnd(5), Pause::AfterBegin(55)]
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn assumed_parts_add_up_to_the_recorded_totals(
        size in 1usize..7,
        cells in prop::collection::vec(prop_oneof![Just(0u64), 0..50u64, 0..1u64 << 50], 36),
    ) {
        let sum = |cell: &dyn Fn(usize) -> usize| (0..size).map(|n| cells[cell(n)]).sum::<u64>();
        let totals: Vec<_> = (0..size).map(|r| (sum(&|n| 6 * r + n), sum(&|n| 6 * n + r))).collect();
        let sides = Exchange::Totals(totals.clone()).parts();
        for (place, side) in sides.iter().enumerate() {
            prop_assert_eq!((total(&side.send), total(&side.recv)), totals[place]);
            for (peer, other) in sides.iter().enumerate() {
                prop_assert_eq!(side.recv[peer], other.send[place]);
                prop_assert_eq!(side.from[peer], total(&other.send[..place]));
            }
        }
    }
}
