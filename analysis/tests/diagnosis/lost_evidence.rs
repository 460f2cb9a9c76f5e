//! Records that are damaged, full or missing must neither frame a rank nor hide a hang.

use collscope_analysis::diagnosis::{Assumption, Verdict, diagnose};
use collscope_model::OpKind;
use collscope_model::job::{Call, Damage, Liveness, Progress};

use crate::jobs::*;

fn all_stuck() -> Script {
    let mut job = Script::new(4);
    job.warm_up(WORLD, 5);
    job.each(0..4, WORLD, all_reduce(), PENDING);
    job
}

#[test]
fn a_damaged_record_says_nothing_against_its_rank() {
    for damage in [Damage::Cut, Damage::Unreadable, Damage::Inconsistent] {
        let mut job = all_stuck();
        job.ranks[2].ops.truncate(5);
        job.ranks[2].mark_damaged(damage);
        assert_says(&job.expect(Verdict::Inconclusive, &[], &[2]), &["incomplete_record: rank 2"]);
    }
}

#[test]
fn a_missing_file_is_a_death_only_by_a_named_assumption() {
    let found = diagnose(&all_stuck().without(&[2]));
    assert_says(
        &expect(&found, Verdict::DeadRank, &[2], &[]),
        &["assumed: a rank that left no file"],
    );
    assert_eq!(found.findings[0].assumptions, [Assumption::MissingFileMeansDead]);

    // A file too damaged to tell its rank may be the one.
    let mut job = all_stuck().without(&[2]).into_builder();
    job.add_unattributed_file();
    expect(&diagnose(&job.finish()), Verdict::Inconclusive, &[], &[2]);
}

#[test]
fn losing_the_only_rank_that_hangs_is_not_health() {
    let mut job = Script::new(4);
    job.warm_up(WORLD, 3);
    job.op(0, WORLD, all_reduce(), PENDING);
    job.fate(1..4, Liveness::Exited, 10.0);
    expect(&diagnose(&job.without(&[0])), Verdict::Inconclusive, &[], &[]);
}

#[test]
fn a_rank_may_be_waiting_on_a_communicator_that_did_not_fit_its_record() {
    let mut job = Script::new(3);
    job.warm_up(WORLD, 3);
    job.ranks[2].comms_left_out = 1;
    for liveness in [Liveness::Exited, Liveness::Alive] {
        job.fate(0..3, liveness, 9000.0);
        assert_says(&job.expect(Verdict::Inconclusive, &[], &[]), &["rank 2 had no room"]);
    }
    job.each(0..2, WORLD, all_reduce(), PENDING);
    job.expect(Verdict::Inconclusive, &[], &[2]);
}

#[test]
fn counters_show_a_wait_that_queued_ops_pushed_out_of_the_ring() {
    let mut job = Script::new(4);
    let (pair, rest) = (job.comm("pair", [1, 3]), job.comm("rest", 0..3));
    job.warm_up(pair, 6);
    job.op(1, pair, all_reduce(), PENDING);
    (0..10).for_each(|_| job.each(0..3, rest, all_reduce(), PENDING));
    (0..3).for_each(|rank| job.wrap(rank, 8));
    assert_says(&job.expect(Verdict::Inconclusive, &[], &[]), &["may wait in older ops"]);

    for (rank, member, enqueued, completed) in
        [(0, 1, 10, 0), (1, 1, 7, 6), (1, 2, 10, 0), (2, 1, 10, 0)]
    {
        job.ranks[rank].members[member].progress =
            Progress { enqueued: Some(enqueued), completed: Some(completed) };
    }
    job.expect(Verdict::MissingRank, &[3], &[]);
}

#[test]
fn lost_files_cannot_turn_a_vote() {
    let mut job = Script::new(7);
    job.each(0..2, WORLD, call(OpKind::AllReduce, 1), PENDING);
    job.each(2..7, WORLD, all_reduce(), PENDING);
    job.expect(Verdict::Mismatch, &[0, 1], &[]);
    expect(&diagnose(&job.without(&[3, 4, 5, 6])), Verdict::Mismatch, &[], &[0, 1, 2]);
}

#[test]
fn a_rank_left_in_an_op_may_be_the_victim_of_one_without_a_record() {
    let mut job = Script::new(4);
    job.each([0, 1, 3], WORLD, all_reduce(), DONE);
    job.each(0..4, WORLD, all_reduce(), PENDING);
    job.expect(Verdict::StalledRank, &[2], &[]);
    expect(&diagnose(&job.without(&[3])), Verdict::StalledRank, &[], &[2, 3]);
}

#[test]
fn of_two_ranks_either_may_be_wrong_unless_more_is_known() {
    let mut job = Script::new(2);
    job.warm_up(WORLD, 3);
    job.op(0, WORLD, all_reduce(), PENDING).begin = ms(5.0);
    assert_says(
        &job.expect(Verdict::MissingRank, &[], &[0, 1]),
        &["or rank 0 made a call too many"],
    );
    job.fate(0..2, Liveness::Alive, 9000.0);
    job.expect(Verdict::MissingRank, &[1], &[]);
}

#[test]
fn a_transfer_that_only_waits_for_its_batch_is_no_stall() {
    // A ring without rank 2. Ranks 1 and 3 see neither of their transfers end.
    let mut job = Script::new(4);
    for (rank, state) in [(0, DONE), (1, PENDING), (3, PENDING)] {
        for call in [send(8, (rank + 1) % 4), recv(8, (rank + 3) % 4)] {
            let op = job.op(rank, WORLD, call, state);
            (op.group, op.begin) = (1, ms(1.0));
        }
    }
    job.fate(0..4, Liveness::Alive, 9000.0);
    job.expect(Verdict::MissingRank, &[2], &[]);
}

#[test]
fn a_rank_whose_call_is_unknown_has_no_vote() {
    let mut job = Script::new(3);
    job.op(0, WORLD, all_reduce(), PENDING);
    job.op(1, WORLD, Call::new(OpKind::Other), PENDING);
    job.op(2, WORLD, call(OpKind::AllGather, 8), PENDING);
    job.expect(Verdict::Mismatch, &[], &[0, 2]);
}

#[test]
fn ranks_whose_logs_end_in_one_op_may_be_stuck_in_it() {
    let mut job = Script::new(6);
    let pair = job.comm("pair", [0, 4]);
    job.each([0, 4], pair, all_reduce(), ISSUED);
    job.each([1, 2, 3, 5], WORLD, all_reduce(), ISSUED);
    job.expect(Verdict::Inconclusive, &[], &[0, 4]);
}
