//! Which ops are matched with which.

use collscope_analysis::matching::{Matching, SequenceKind};
use collscope_model::Job;

use crate::jobs::*;
use crate::mpi::{job, tagged};

/// The (rank, op) of each matched op, sequence by sequence.
fn matched(job: &Job) -> Vec<Vec<(u32, u32)>> {
    let matching = Matching::new(job);
    let of = |sequence| {
        let all = matching.matched_ops(sequence);
        Vec::from_iter(all.iter().map(|at| at.ops.iter().map(|op| (op.rank, op.op)).collect()))
    };
    (0..matching.sequences.len()).flat_map(of).collect()
}

#[test]
fn collectives_match_by_number_across_gaps() {
    for far in [4, 1 << 40] {
        let mut script = Script::new(2);
        script.warm_up(WORLD, 3);
        script.wrap(1, 2);
        script.op(0, WORLD, all_reduce(), PENDING).seq = far;
        let expected = [vec![(0, 0)], vec![(0, 1), (1, 0)], vec![(0, 2), (1, 1)], vec![(0, 3)]];
        assert_eq!(matched(&script.job()), expected);
    }
}

#[test]
fn messages_pair_per_tag_only_under_mpis_rules() {
    let mut script = Script::new(2);
    for (sent, received) in [(1, 2), (2, 1)] {
        script.op(0, WORLD, tagged(send(8, 1), sent), DONE);
        script.op(1, WORLD, tagged(recv(8, 0), received), DONE);
    }
    assert_eq!(matched(&script.job()), [[(0, 0), (1, 0)], [(0, 1), (1, 1)]]);
    assert_eq!(matched(&job(&script)), [[(0, 0), (1, 1)], [(0, 1), (1, 0)]]);
    let kind = Matching::new(&job(&script)).sequences[1].kind;
    assert_eq!(kind, SequenceKind::Transfers { from: Some(0), to: Some(1), tag: Some(2) });
}

#[test]
fn tags_still_pair_wherever_the_rings_have_wrapped() {
    let mut whole = Script::new(2);
    // A receive that stays posted from the start shifts the count, and outlives the ring.
    whole.op(1, WORLD, tagged(recv(1, 0), 99), PENDING);
    for step in 1..=12 {
        for (sent, received) in [(1, 3), (2, 2), (3, 1)] {
            whole.op(0, WORLD, tagged(send(step, 1), sent), DONE);
            whole.op(1, WORLD, tagged(recv(step, 0), received), DONE);
        }
    }
    for (sends, receives) in (0..9).flat_map(|sends| (0..9).map(move |receives| (sends, receives)))
    {
        let mut script = whole.clone();
        script.ranks[0].ops.drain(..sends);
        script.ranks[1].ops.drain(1..=receives);
        let job = job(&script);
        let call = |(rank, op): (u32, u32)| &job.ranks()[rank as usize].ops[op as usize].call;
        let (pairs, single): (Vec<_>, Vec<_>) =
            matched(&job).into_iter().partition(|ops| ops.len() == 2);
        assert_eq!(single, [[(1, 0)]], "{sends} {receives}");
        assert!(
            pairs.len() >= 24 && pairs.iter().all(|ops| call(ops[0]).count == call(ops[1]).count)
        );
    }
}
