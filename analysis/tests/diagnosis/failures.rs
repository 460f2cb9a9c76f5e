//! Ways in which real jobs have failed, each reduced from a public report.

use collscope_analysis::diagnosis::{Verdict, diagnose};
use collscope_model::OpKind;
use collscope_model::job::{Call, History, Liveness, PeerCounts, Source};

use crate::jobs::*;

fn tagged(tag: &str) -> Call {
    Call { tag: Some(tag.into()), ..call(OpKind::ReduceScatter, 64) }
}

/// intel/xFasterTransformer#204: ranks sampled different tokens and stopped at different steps.
#[test]
fn two_ranks_that_part_ways_are_both_suspects_and_both_calls_are_shown() {
    let mut job = Script::new(2);
    job.warm_up(WORLD, 5);
    job.op(0, WORLD, at_line(all_reduce(), 40), PENDING);
    job.op(1, WORLD, at_line(with_peer(call(OpKind::Broadcast, 3), 0), 12), PENDING);
    let text = job.expect(Verdict::Mismatch, &[], &[0, 1]);
    assert_says(
        &text,
        &["rank 0: allreduce of 256 f32 at train.py:40", "rank 1: broadcast of 3 f32"],
    );
}

/// deepspeedai/DeepSpeed#4808: gradients are reduced only for the experts that a rank used.
#[test]
fn a_tag_finds_the_skipped_call_among_calls_of_equal_size() {
    let mut job = Script::new(2);
    job.each(0..2, WORLD, tagged("e0"), DONE);
    job.op(0, WORLD, tagged("e1"), DONE);
    job.op(1, WORLD, tagged("e2"), DONE);
    job.op(0, WORLD, tagged("e2"), PENDING);
    let text = job.expect(Verdict::MissingRank, &[], &[0, 1]);
    assert_says(&text, &["rank 1 skipped #1: reduce_scatter of 64 f32 [e1]"]);
}

/// vllm-project/vllm#43547: a rank with no tokens returns before the step's first call.
#[test]
fn a_rank_that_skips_a_step_is_named_across_both_groups() {
    let step = [(0, OpKind::AllReduce), (1, OpKind::AllGather), (1, OpKind::ReduceScatter)];
    for skipped in [1, 3] {
        let mut job = Script::new(4);
        let groups = [job.comm("a", 0..4), job.comm("b", 0..4)];
        for (group, kind) in [step; 3].concat() {
            job.each(0..4, groups[group], call(kind, 64), DONE);
        }
        job.each([0, 1, 3], groups[0], call(OpKind::AllReduce, 64), PENDING);
        match step.get(skipped) {
            Some(&(group, kind)) => {
                job.op(2, groups[group], call(kind, 64), PENDING);
                assert_says(&job.expect(Verdict::Deadlock, &[2], &[]), &["on \"a\"", "on \"b\""]);
            }
            None => drop(job.expect(Verdict::MissingRank, &[2], &[])),
        }
    }
}

/// alan-turing-institute/autocast#386: only rank 0 called a save that holds a barrier.
#[test]
fn a_barrier_after_the_others_have_exited_is_an_extra_call() {
    let mut job = Script::new(4);
    job.each(0..4, WORLD, Call::new(OpKind::Barrier), DONE);
    let extra = job.op(0, WORLD, Call::new(OpKind::Barrier), TIMEOUT);
    (extra.begin, extra.end) = (ms(10.0), ms(2010.0));
    job.fate(1..4, Liveness::Exited, 20.0);
    job.fate([0], Liveness::Exited, 2020.0);
    assert_says(
        &job.expect(Verdict::Mismatch, &[0], &[]),
        &["rank 0 made an extra call", "exited"],
    );
}

/// ROCm/rccl#429.
#[test]
fn only_the_first_differing_call_is_reported() {
    let mut job = Script::new(4);
    job.warm_up(WORLD, 0x28c);
    job.each([0, 1, 3], WORLD, all_reduce(), PENDING);
    job.op(2, WORLD, Call { stream: Some(7), ..call(OpKind::AllGather, 256) }, PENDING);
    job.each([0, 1, 3], WORLD, call(OpKind::Reduce, 9), PENDING);
    job.op(2, WORLD, all_reduce(), PENDING);
    job.expect(Verdict::Mismatch, &[2], &[]);
    let findings = diagnose(&job.job()).findings;
    assert_eq!(findings.iter().map(|finding| finding.seq).collect::<Vec<_>>(), [Some(0x28c)]);
}

/// pytorch/pytorch#77030.
#[test]
fn watchdog_lines_alone_show_a_mismatch() {
    let mut job = Script::new(4);
    for rank in 0..4 {
        let kind = if rank == 0 { OpKind::Reduce } else { OpKind::AllGather };
        let op = job.op(rank, WORLD, Call::new(kind), TIMEOUT);
        (op.seq, op.op_count) = (1580, Some(1581));
        job.ranks[rank as usize].source = Source::TorchWatchdog;
        job.ranks[rank as usize].members[0].history = History::Mentioned;
    }
    assert_says(&job.expect(Verdict::Mismatch, &[0], &[]), &["#1581", "rank 0: reduce"]);

    // Old versions name no group.
    let mut unnamed = job.job().into_builder();
    unnamed.comm_mut(WORLD).unidentified = true;
    expect(&diagnose(&unnamed.finish()), Verdict::Mismatch, &[0], &[]);
}

fn exchange(sent: [[u64; 3]; 3], expected: [[u64; 3]; 3]) -> Script {
    let mut job = Script::new(3);
    for rank in 0..3 {
        let (send, recv) = (sent[rank].to_vec(), expected.map(|from| from[rank]).to_vec());
        let call = Call {
            recv_count: Some(recv.iter().sum()),
            peer_counts: Some(Box::new(PeerCounts { send, recv })),
            ..call(OpKind::AllToAllV, sent[rank].iter().sum())
        };
        job.op(rank as u32, WORLD, call, if sent == expected { DONE } else { PENDING });
    }
    job
}

/// pytorch/pytorch#194559 and #195443.
#[test]
fn an_all_to_all_is_checked_pair_by_pair() {
    let sent = [[1, 3, 2], [2, 0, 5], [4, 1, 1]];
    exchange(sent, sent).expect(Verdict::Healthy, &[], &[]);

    // The totals balance, since rank 0 expects from rank 1 the two that rank 1 leaves out.
    let text =
        exchange(sent, [[1, 1, 2], [4, 0, 5], [4, 1, 1]]).expect(Verdict::Mismatch, &[], &[0, 1]);
    assert_says(&text, &["rank 0 sends 3 elements to rank 1, which expects 1"]);

    exchange(sent, [[1, 3, 4], [2, 0, 3], [4, 1, 1]]).expect(Verdict::Mismatch, &[2], &[]);
}

/// meta-pytorch/torchrec#4149.
#[test]
fn groups_entered_in_opposite_orders_are_a_deadlock_unless_both_finish() {
    for state in [PENDING, DONE] {
        let mut job = Script::new(64);
        let (a, b) = (job.comm("a", 0..64), job.comm("b", 0..64));
        for rank in 0..64 {
            let mut calls = [(a, call(OpKind::AllToAll, 8)), (b, all_reduce())];
            calls.rotate_left(usize::from(rank == 6 || rank == 7));
            for (comm, call) in calls.into_iter().take(if state == DONE { 2 } else { 1 }) {
                job.op(rank, comm, call, state);
            }
        }
        if state == DONE {
            job.expect(Verdict::Healthy, &[], &[]);
        } else {
            let cycle = [
                "ranks 6-7 wait in allreduce #0 on \"b\", which needs ranks 0-5,8-63",
                "ranks 0-5,8-63 wait in alltoall #0 on \"a\", which needs ranks 6-7",
            ];
            assert_says(&job.expect(Verdict::Deadlock, &[6, 7], &[]), &cycle);
        }
    }
}

/// pytorch/pytorch#172668.
#[test]
fn both_sending_first_is_a_cycle_unless_the_calls_are_grouped() {
    for (group, state) in [(0, PENDING), (1, DONE), (1, PENDING)] {
        let mut job = Script::new(2);
        for rank in 0..2 {
            job.op(rank, WORLD, send(8, 1 - rank), state).group = group;
            job.op(rank, WORLD, recv(8, 1 - rank), state).group = group;
        }
        match (group, state) {
            (0, _) => {
                let both = ["send #0 to rank 1", "send #0 to rank 0"];
                assert_says(&job.expect(Verdict::Deadlock, &[], &[0, 1]), &both);
            }
            (_, DONE) => drop(job.expect(Verdict::Healthy, &[], &[])),
            _ => drop(job.expect(Verdict::AllStuck, &[], &[])),
        }
    }
}

/// NVIDIA/Megatron-LM#1495: the next and the previous stage are one rank.
#[test]
fn transfers_match_in_order_so_swapped_ones_conflict() {
    let mut job = Script::new(2);
    for (sent, expected) in [(100, 200), (200, 100)] {
        job.op(0, WORLD, send(sent, 1), PENDING).group = 1;
        job.op(1, WORLD, recv(expected, 0), PENDING).group = 1;
    }
    let text = job.expect(Verdict::Mismatch, &[], &[0, 1]);
    assert_says(&text, &["size of #0", "send of 100 f32 to rank 1", "recv of 200 f32 from rank 0"]);
}

/// goodfire-ai/spd#536: rank 0 reads a checkpoint alone.
#[test]
fn a_rank_that_is_busy_elsewhere_is_the_only_culprit_of_a_chain() {
    let mut job = Script::new(8);
    let (node, all_but) = (job.comm("node", 0..4), job.comm("cross", 1..8));
    job.warm_up(WORLD, 3);
    for rank in 1..8 {
        job.op(rank, if rank < 4 { node } else { all_but }, all_reduce(), PENDING).begin = ms(5.0);
    }
    job.fate(0..8, Liveness::Alive, 600_000.0);
    let text = job.expect(Verdict::MissingRank, &[0], &[]);
    assert_says(&text, &["alive, and in no collective", "ranks 4-7 are held up as well"]);
}

/// NVIDIA/nccl#2389.
#[test]
fn an_op_that_all_entered_blames_the_library_and_no_rank() {
    let mut job = Script::new(4);
    job.warm_up(WORLD, 3);
    job.each(0..4, WORLD, call(OpKind::AllGather, 1 << 20), PENDING);
    assert_says(&job.expect(Verdict::AllStuck, &[], &[]), &["inside the library or the network"]);
}

/// NVIDIA/nccl#1730.
#[test]
fn equal_launch_counts_without_completions_are_not_health() {
    for (state, verdict) in [(PENDING, Verdict::AllStuck), (ISSUED, Verdict::Inconclusive)] {
        let mut job = Script::new(256);
        (0..120).for_each(|_| job.each(0..256, WORLD, all_reduce(), state));
        job.expect(verdict, &[], &[]);
    }
}

/// pytorch/pytorch#196968: the failing rank blocks in teardown and never dumps.
#[test]
fn the_rank_that_did_not_dump_is_named_from_its_peer_s_file() {
    let mut job = Script::new(2);
    job.warm_up(WORLD, 3);
    job.op(0, WORLD, all_reduce(), PENDING);
    expect(&diagnose(&job.without(&[1])), Verdict::DeadRank, &[1], &[]);

    // gloo leaves the same file when rank 0 sends too much.
    let mut gloo = job.without(&[1]).into_builder();
    gloo.comm_mut(WORLD).aborts_on_mismatch = true;
    expect(&diagnose(&gloo.finish()), Verdict::DeadRank, &[], &[0, 1]);
}

#[test]
fn on_gloo_a_lost_rank_may_have_been_aborted_by_any_message_that_it_was_not_seen_to_survive() {
    let on_gloo = |job: &Script| {
        let mut job = job.without(&[1]).into_builder();
        job.comm_mut(WORLD).aborts_on_mismatch = true;
        diagnose(&job.finish())
    };
    for state in [PENDING, DONE] {
        let mut job = Script::new(3);
        job.warm_up(WORLD, 3);
        job.op(0, WORLD, recv(4, 1), PENDING);
        job.op(2, WORLD, send(8, 1), state);
        expect(&on_gloo(&job), Verdict::DeadRank, &[], &[1, 2]);
    }
    for sign_of_life in [recv(4, 1), all_reduce()] {
        let mut job = Script::new(3);
        job.op(2, WORLD, send(8, 1), DONE);
        job.each([0, 2], WORLD, sign_of_life, DONE);
        job.each([0, 2], WORLD, all_reduce(), PENDING);
        expect(&on_gloo(&job), Verdict::DeadRank, &[1], &[]);
    }
}

/// pytorch/pytorch#125173.
#[test]
fn rings_that_wrapped_at_different_points_give_no_false_mismatch() {
    let mut job = Script::new(3);
    for step in 1..40 {
        job.op(0, WORLD, send(step, 1), DONE);
        job.op(1, WORLD, recv(step, 0), DONE);
        job.op(1, WORLD, send(2 * step, 2), DONE);
        job.op(2, WORLD, recv(2 * step, 1), DONE);
        job.each(0..3, WORLD, call(OpKind::AllReduce, step), DONE);
    }
    (0..3).for_each(|rank| job.wrap(rank, 16 + rank as usize));
    job.expect(Verdict::Healthy, &[], &[]);

    job.op(0, WORLD, send(7, 1), PENDING);
    job.op(2, WORLD, recv(14, 1), PENDING);
    job.expect(Verdict::MissingRank, &[1], &[]);
}

/// pytorch/pytorch#137969, #139280 and #177076: batched transfers never show as completed.
#[test]
fn a_batched_pipeline_is_clean_until_one_rank_lacks_a_batch() {
    let mut job = Script::new(3);
    let batch = |job: &mut Script, rank: u32, group: u32| {
        job.op(rank, WORLD, send(8, (rank + 1) % 3), PENDING).group = group;
        job.op(rank, WORLD, recv(8, (rank + 2) % 3), PENDING).group = group;
    };
    for step in 1..6 {
        (0..3).for_each(|rank| batch(&mut job, rank, step));
        job.warm_up(WORLD, 1);
    }
    job.expect(Verdict::Healthy, &[], &[]);

    [0, 2].into_iter().for_each(|rank| batch(&mut job, rank, 6));
    job.expect(Verdict::MissingRank, &[1], &[]);
}

/// NVIDIA/nccl#1911.
#[test]
fn laggards_are_named_even_as_a_majority() {
    let mut job = Script::new(32);
    job.warm_up(WORLD, 3);
    job.each([0, 1], WORLD, all_reduce(), PENDING);
    assert_says(
        &job.expect(Verdict::MissingRank, &Vec::from_iter(2..32), &[]),
        &["ranks 2-31 never"],
    );
}

/// NVIDIA/nccl#2021.
#[test]
fn a_log_whose_op_count_stays_zero_is_aligned_by_position() {
    let mut job = Script::new(4);
    for rank in 0..4 {
        job.ranks[rank as usize].source = Source::NcclLog;
        for size in 0..if rank == 3 { 9 } else { 10 } {
            job.op(rank, WORLD, call(OpKind::AllReduce, 8 << size), ISSUED).op_count = Some(0);
        }
    }
    assert_says(&job.expect(Verdict::MissingRank, &[3], &[]), &["allreduce #9"]);
}
