//! Dumps and logs, which know less than collscope's own records, and may be lost or out of date.

use collscope_analysis::diagnosis::{Verdict, diagnose};
use collscope_model::OpKind;
use collscope_model::job::{Call, History, Progress, Source};

use crate::jobs::*;

fn stuck_without(absent: &[u32]) -> Script {
    let mut job = Script::new(8);
    job.warm_up(WORLD, 10);
    job.each((0..8).filter(|rank| !absent.contains(rank)), WORLD, all_reduce(), PENDING);
    job
}

#[test]
fn a_missing_file_is_blamed_only_when_nothing_else_explains_the_hang() {
    expect(&diagnose(&stuck_without(&[]).without(&[2, 3])), Verdict::DeadRank, &[2, 3], &[]);
    let text =
        expect(&diagnose(&stuck_without(&[5]).without(&[2])), Verdict::MissingRank, &[5], &[]);
    assert_says(&text, &["no_record: rank 2"]);
}

#[test]
fn one_file_of_many_convicts_nobody() {
    let others = Vec::from_iter(1..8);
    let text = expect(
        &diagnose(&stuck_without(&[]).without(&others)),
        Verdict::Inconclusive,
        &[],
        &others,
    );
    assert_says(&text, &["next time: "]);
}

#[test]
fn an_early_dump_does_not_frame_its_rank() {
    for (kept, last) in [(5, DONE), (5, PENDING), (10, PENDING)] {
        let mut job = stuck_without(&[6]);
        job.ranks[1].ops.truncate(kept);
        job.ranks[1].ops[kept - 1].state = last;
        job.expect(Verdict::MissingRank, &[6], &[]);
    }
    let mut job = stuck_without(&[]);
    job.ranks[1].ops.truncate(5);
    job.expect(Verdict::Inconclusive, &[], &[1]);
}

#[test]
fn dumps_of_a_moving_job_are_no_fault() {
    let mut job = Script::new(4);
    job.warm_up(WORLD, 30);
    job.op(3, WORLD, all_reduce(), PENDING);
    job.ranks[0].ops.truncate(12);
    job.ranks[1].ops.truncate(21);
    assert_says(&job.expect(Verdict::Inconclusive, &[], &[]), &["different moments"]);
}

#[test]
fn a_rank_waits_in_its_oldest_pending_op() {
    let mut job = Script::new(4);
    let pair = job.comm("pair", [2, 3]);
    job.warm_up(pair, 2);
    job.op(2, pair, all_reduce(), PENDING);
    // All but rank 3 have issued it, yet rank 2 is not in it.
    job.each(0..3, WORLD, all_reduce(), PENDING);
    let diagnosis = diagnose(&job.job());
    expect(&diagnosis, Verdict::MissingRank, &[3], &[]);
    let stuck: Vec<_> = diagnosis.stuck.iter().map(|at| (at.rank, at.op)).collect();
    assert_eq!(stuck, [(0, 0), (1, 0), (2, 2)]);
}

/// Keeps only the unfinished ops, and the counts.
fn unfinished_only(job: &mut Script) {
    for rank in &mut job.ranks {
        for (member, at) in rank.members.iter_mut().zip(0..) {
            let ops = rank.ops.iter().filter(|op| op.member == at && !op.call.kind.is_p2p());
            let completed = Some(ops.clone().filter(|op| op.state == DONE).count() as u64);
            member.progress = Progress { enqueued: Some(ops.count() as u64), completed };
            (member.history, member.p2p_seq_exact) = (History::Unfinished, false);
        }
        rank.ops.retain(|op| op.state != DONE);
    }
}

#[test]
fn a_failed_device_is_found_behind_a_transfer_that_it_never_saw_end() {
    let mut job = Script::new(8);
    let (stage, pipe) = (job.comm("tp", 4..8), job.comm("pp", [1, 5]));
    job.op(1, pipe, send(8, 5), DONE);
    job.op(1, pipe, send(8, 5), PENDING);
    job.op(5, pipe, recv(8, 0), PENDING);
    job.ranks[1].ops.iter_mut().for_each(|op| op.call = send(8, 1).into());
    for _ in 0..12 {
        job.each([4, 6, 7], stage, all_reduce(), DONE);
        job.op(5, stage, all_reduce(), PENDING);
    }
    job.each([4, 6, 7], stage, all_reduce(), PENDING);
    unfinished_only(&mut job);
    job.expect(Verdict::StalledRank, &[5], &[]);
}

#[test]
fn a_rank_that_missed_broadcasts_which_did_not_wait_is_not_out_of_date() {
    let mut job = Script::new(4);
    job.warm_up(WORLD, 3);
    (0..2).for_each(|_| job.each(0..3, WORLD, with_peer(call(OpKind::Broadcast, 8), 0), DONE));
    job.each(0..3, WORLD, all_reduce(), PENDING);
    job.expect(Verdict::MissingRank, &[3], &[]);
    unfinished_only(&mut job);
    job.expect(Verdict::MissingRank, &[3], &[]);
}

#[test]
fn a_send_that_was_never_waited_for_hides_no_later_wait() {
    let mut job = Script::new(3);
    job.op(0, WORLD, send(8, 1), PENDING);
    job.op(1, WORLD, recv(8, 0), DONE);
    job.op(0, WORLD, recv(8, 2), PENDING);
    job.expect(Verdict::MissingRank, &[2], &[]);
}

#[test]
fn uneven_collectives_and_different_call_sites_are_legal() {
    let mut job = Script::new(3);
    for rank in 0..3 {
        let size = u64::from(rank) + 1;
        for kind in [OpKind::Gather, OpKind::Scatter] {
            job.op(rank, WORLD, with_peer(call(kind, size), 0), DONE);
        }
        job.op(rank, WORLD, Call { recv_count: Some(2), ..call(OpKind::AllToAllV, size) }, DONE);
        job.op(rank, WORLD, at_line(all_reduce(), rank), DONE);
    }
    job.expect(Verdict::Healthy, &[], &[]);
}

#[test]
fn a_call_site_tells_an_extra_call_from_three_missing_ones() {
    let mut job = Script::new(4);
    for rank in 0..4 {
        let lines: &[u32] = if rank == 2 { &[1, 2, 99, 3, 4] } else { &[1, 2, 3, 4] };
        for (at, &line) in lines.iter().enumerate() {
            job.op(rank, WORLD, at_line(all_reduce(), line), if at < 4 { DONE } else { PENDING });
        }
    }
    let text = job.expect(Verdict::Mismatch, &[2], &[]);
    assert_says(&text, &["rank 2 made an extra call, #2: allreduce of 256 f32 at train.py:99"]);
}

#[test]
fn a_skip_that_shifts_the_sizes_is_recognised() {
    let mut job = Script::new(4);
    for (rank, size) in (0..4).flat_map(|rank| (1..9).map(move |size| (rank, size))) {
        if (rank, size) != (1, 4) {
            job.op(rank, WORLD, call(OpKind::AllReduce, size), ISSUED);
        }
    }
    assert_says(
        &job.expect(Verdict::Mismatch, &[1], &[]),
        &["rank 1 skipped #3: allreduce of 4 f32"],
    );
}

#[test]
fn the_rank_in_two_ties_is_the_culprit() {
    let mut job = Script::new(4);
    for (name, pair) in [("tp", [0, 1]), ("dp", [1, 3])] {
        let comm = job.comm(name, pair);
        for rank in pair {
            job.op(rank, comm, call(OpKind::AllReduce, if rank == 1 { 5 } else { 4 }), PENDING);
        }
    }
    job.expect(Verdict::Mismatch, &[1], &[]);
}

#[test]
fn a_ring_of_sends_makes_every_rank_a_suspect() {
    let mut job = Script::new(10);
    for rank in 0..10 {
        job.op(rank, WORLD, send(8, (rank + 1) % 10), PENDING);
    }
    assert_says(&job.expect(Verdict::Deadlock, &[], &Vec::from_iter(0..10)), &["around 10 ops"]);
}

#[test]
fn crossed_calls_in_a_log_are_a_deadlock_only_if_the_ranks_stopped_there() {
    let crossed = |before: usize, after: usize| {
        let mut job = Script::new(3);
        let other = job.comm("other", 0..3);
        for rank in 0..3 {
            let mut comms = vec![WORLD; before + 2 + after];
            comms[before + usize::from(rank != 1)] = other;
            for comm in comms {
                job.op(rank, comm, all_reduce(), ISSUED);
            }
        }
        job
    };
    crossed(100, 20).expect(Verdict::Deadlock, &[1], &[]);
    assert_says(&crossed(2, 100).expect(Verdict::Inconclusive, &[], &[]), &["risky_order"]);
}

#[test]
fn a_log_that_was_cut_while_the_job_ran_convicts_nobody() {
    let mut job = Script::new(4);
    for (rank, calls) in [(0, 20), (1, 23), (2, 21), (3, 26)] {
        (0..calls).for_each(|_| job.each([rank], WORLD, all_reduce(), ISSUED));
    }
    job.expect(Verdict::Inconclusive, &[], &[0]);
}

#[test]
fn silence_in_a_watchdog_log_proves_nothing() {
    let mut job = Script::new(4);
    job.each(0..4, WORLD, all_reduce(), TIMEOUT);
    for rank in &mut job.ranks {
        (rank.source, rank.members[0].history) = (Source::TorchWatchdog, History::Mentioned);
    }
    job.expect(Verdict::AllStuck, &[], &[]);
    expect(&diagnose(&job.without(&[2])), Verdict::Inconclusive, &[], &[2]);
}

#[test]
fn a_rank_without_an_identity_is_never_named() {
    let mut job = stuck_without(&[3]);
    job.ranks.iter_mut().for_each(|rank| rank.identified = false);
    job.expect(Verdict::Inconclusive, &[], &[]);
}

#[test]
fn ranks_that_finished_and_left_the_op_out_may_be_the_majority() {
    let mut job = Script::new(6);
    job.each([1, 3], WORLD, call(OpKind::AllReduce, 512), PENDING);
    job.op(2, WORLD, all_reduce(), PENDING);
    for rank in &mut job.ranks {
        let completed = u64::from(rank.ops.is_empty());
        let member = &mut rank.members[0];
        member.history = History::Unfinished;
        (member.progress.enqueued, member.progress.completed) = (Some(1), Some(completed));
    }
    job.expect(Verdict::Mismatch, &[], &[1, 2, 3]);
}

#[test]
fn a_root_that_waits_for_a_rank_which_only_a_count_shows_is_not_stalled() {
    let mut job = Script::new(3);
    job.op(0, WORLD, with_peer(call(OpKind::Broadcast, 8), 0), PENDING).seq = 5;
    job.op(2, WORLD, all_reduce(), PENDING).seq = 7;
    for (rank, (enqueued, completed)) in job.ranks.iter_mut().zip([(6, 5), (5, 5), (8, 7)]) {
        let member = &mut rank.members[0];
        member.history = History::Unfinished;
        (member.progress.enqueued, member.progress.completed) = (Some(enqueued), Some(completed));
    }
    job.expect(Verdict::MissingRank, &[1], &[]);
}

/// gloo shows a transfer as open until the program waits for it.
#[test]
fn a_rank_that_posts_its_transfers_and_stops_is_found_in_a_wrapped_ring() {
    let mut job = Script::new(3);
    for state in [DONE, DONE, PENDING] {
        job.warm_up(WORLD, 1);
        for (rank, peer, state) in [(1, 2, DONE), (2, 1, state)] {
            job.op(rank, WORLD, recv(8, peer), state);
            job.op(rank, WORLD, send(8, peer), state);
        }
    }
    job.each(0..2, WORLD, all_reduce(), PENDING);
    for (rank, kept) in [(1, 8), (2, 5)] {
        job.wrap(rank, kept);
        job.ranks[rank as usize].members[0].batches_unmarked = true;
    }
    job.expect(Verdict::StalledRank, &[2], &[]);
}
