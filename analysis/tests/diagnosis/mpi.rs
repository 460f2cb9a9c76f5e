//! MPI's rules, on records written out by hand. `tests/mpi-verdicts` runs real jobs.

use collscope_analysis::diagnosis::{Verdict, diagnose};
use collscope_model::job::{
    Call, Liveness, MessageTag, Numbering, Observation, ObservationKind, Wait,
};
use collscope_model::{DType, Job, OpKind};

use crate::jobs::*;

pub fn tagged(call: Call, tag: u32) -> Call {
    Call { message_tag: Some(MessageTag::Is(tag)), ..call }
}

pub fn job(script: &Script) -> Job {
    let mut job = script.job().into_builder();
    job.comm_mut(WORLD).mpi_rules = true;
    job.finish()
}

/// Live ranks, seen long after their last call.
fn live(ranks: u32) -> Script {
    let mut script = Script::new(ranks);
    script.warm_up(WORLD, 2);
    script.fate(0..ranks, Liveness::Alive, 60_000.0);
    script
}

fn open(script: &mut Script, rank: u32, call: Call, wait: Wait) {
    let op = script.op(rank, WORLD, call, PENDING);
    (op.wait, op.begin) = (wait, ms(5.0));
}

fn from_any() -> Call {
    Call { numbering: Numbering::Unmatched, ..tagged(call(OpKind::Recv, 8), 0) }
}

fn finalize(script: &mut Script, ranks: impl IntoIterator<Item = u32>) {
    let call = Call { name: Some(Call::FINALIZE.into()), ..Call::new(OpKind::Other) };
    ranks.into_iter().for_each(|rank| open(script, rank, call.clone(), Wait::Blocked));
}

#[track_caller]
fn check(script: &Script, verdict: Verdict, culprits: &[u32], suspects: &[u32]) -> String {
    expect(&diagnose(&job(script)), verdict, culprits, suspects)
}

#[test]
fn a_receive_may_be_larger_than_its_message_but_not_smaller() {
    for (room, verdict, suspects) in
        [(9, Verdict::Running, &[][..]), (7, Verdict::Mismatch, &[0, 1])]
    {
        let mut script = live(2);
        script.op(0, WORLD, tagged(send(8, 1), 0), DONE);
        open(&mut script, 1, tagged(recv(room, 0), 0), Wait::Posted);
        check(&script, verdict, &[], suspects);
    }
}

#[test]
fn equal_bytes_agree_unless_both_types_are_known_and_differ() {
    let mismatch = (Verdict::Mismatch, &[2][..]);
    for (count, dtype, (verdict, culprits)) in [
        (16, DType::U8, (Verdict::Running, &[][..])),
        (4, DType::U8, mismatch),
        (4, DType::I32, mismatch),
    ] {
        let mut script = live(3);
        let broadcast = with_peer(call(OpKind::Broadcast, 4), 0);
        script.each(0..2, WORLD, broadcast.clone(), DONE);
        script.op(2, WORLD, Call { count: Some(count), dtype: Some(dtype), ..broadcast }, DONE);
        check(&script, verdict, culprits, &[]);
    }
}

#[test]
fn a_posted_receive_is_no_wait_and_a_buffered_send_no_delivery() {
    let mut script = live(2);
    open(&mut script, 0, tagged(recv(8, 1), 9), Wait::Posted);
    script.op(1, WORLD, tagged(send(8, 0), 1), DONE);
    check(&script, Verdict::Running, &[], &[]);

    open(&mut script, 0, tagged(recv(8, 1), 2), Wait::Blocked);
    assert_says(
        &check(&script, Verdict::MissingRank, &[1], &[]),
        &["to rank 0 with tag 1", "no recv matches"],
    );
}

#[test]
fn a_wildcard_is_deadlocked_only_if_every_sender_is() {
    let mut script = live(4);
    open(&mut script, 0, from_any(), Wait::Blocked);
    open(&mut script, 1, tagged(recv(8, 0), 0), Wait::Blocked);
    check(&script, Verdict::Running, &[], &[]);
    open(&mut script, 2, tagged(recv(8, 0), 0), Wait::Blocked);
    check(&script, Verdict::MissingRank, &[3], &[]);
    open(&mut script, 3, tagged(recv(8, 0), 0), Wait::Blocked);
    check(&script, Verdict::Deadlock, &[], &[0, 1, 2, 3]);
}

#[test]
fn waitall_needs_every_peer_and_waitany_only_one() {
    for (wait, verdict, culprits) in
        [(Wait::Blocked, Verdict::MissingRank, &[1, 2][..]), (Wait::AnyOf, Verdict::Running, &[])]
    {
        let mut script = live(3);
        (1..3).for_each(|peer| open(&mut script, 0, tagged(recv(8, peer), 0), wait));
        check(&script, verdict, culprits, &[]);
    }
}

#[test]
fn a_chain_of_halo_exchanges_ends_at_the_rank_that_stopped() {
    const RANKS: u32 = 9;
    let mut script = live(RANKS);
    for rank in 0..RANKS {
        // Each rank gets one step further than its neighbour on the side of rank 3.
        let peers = || [rank.wrapping_sub(1), rank + 1].into_iter().filter(|&peer| peer < RANKS);
        for step in 1..=rank.abs_diff(3) {
            for call in peers().flat_map(|peer| [recv(8, peer), send(8, peer)]) {
                if step == rank.abs_diff(3) {
                    open(&mut script, rank, tagged(call, 0), Wait::Blocked);
                } else {
                    script.op(rank, WORLD, tagged(call, 0), DONE);
                }
            }
        }
    }
    check(&script, Verdict::MissingRank, &[3], &[]);
}

#[test]
fn finalize_ends_a_rank_s_calls() {
    let mut early = live(4);
    [0, 1, 3].into_iter().for_each(|rank| open(&mut early, rank, all_reduce(), Wait::Blocked));
    finalize(&mut early, [2]);
    assert_says(&check(&early, Verdict::MissingRank, &[2], &[]), &["rank 2 is in finalize"]);

    let mut extra = live(4);
    open(&mut extra, 2, all_reduce(), Wait::Blocked);
    finalize(&mut extra, [0, 1, 3]);
    check(&extra, Verdict::Mismatch, &[2], &[]);

    let mut either = live(4);
    open(&mut either, 2, tagged(recv(8, 1), 0), Wait::Blocked);
    finalize(&mut either, [0, 1, 3]);
    check(&either, Verdict::MissingRank, &[], &[1, 2]);
}

#[test]
fn a_posted_collective_holds_up_its_peers_while_its_rank_stays_away() {
    let mut script = live(3);
    let call = Call { nonblocking: true, ..all_reduce() };
    for (rank, wait) in [(0, Wait::Blocked), (1, Wait::Posted), (2, Wait::Blocked)] {
        open(&mut script, rank, call.clone(), wait);
    }
    check(&script, Verdict::MissingRank, &[1], &[]);
}

#[test]
fn a_waitall_that_a_posted_message_holds_up_is_no_stall() {
    let mut script = live(3);
    open(&mut script, 0, tagged(send(8, 1), 0), Wait::Posted);
    open(&mut script, 1, tagged(recv(8, 0), 0), Wait::Blocked);
    open(&mut script, 1, tagged(send(8, 2), 0), Wait::Blocked);
    script.op(2, WORLD, tagged(recv(8, 1), 0), DONE);
    check(&script, Verdict::MissingRank, &[0], &[]);
}

#[test]
fn a_rank_that_posted_a_collective_and_left_holds_up_those_still_in_it() {
    let mut script = live(3);
    let call = Call { nonblocking: true, ..all_reduce() };
    open(&mut script, 0, call.clone(), Wait::Blocked);
    open(&mut script, 1, call.clone(), Wait::Posted);
    script.op(2, WORLD, call, DONE);
    check(&script, Verdict::MissingRank, &[1], &[]);
}

#[test]
fn a_kill_that_names_no_rank_makes_a_suspect_of_the_one_that_was_awaited() {
    let mut script = Script::new(3);
    script.warm_up(WORLD, 2);
    (1..3).for_each(|rank| open(&mut script, rank, all_reduce(), Wait::Blocked));
    script.fate(0..3, Liveness::Silent, 6.0);
    let mut job = job(&script).into_builder();
    job.observe(Observation::new(ObservationKind::Signal(9), "Killed (signal 9)"));
    expect(&diagnose(&job.finish()), Verdict::DeadRank, &[], &[0]);
}
