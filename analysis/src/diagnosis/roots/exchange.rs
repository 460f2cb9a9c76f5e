//! All-to-alls with sizes per peer, in which each pair of ranks must agree.

use collscope_model::job::Call;

use super::root::{Difference, Vote};
use crate::matching::Matching;
use crate::sorted;

/// What a call sends to a place and receives from it.
fn exchange(call: &Call, place: u32) -> (u64, u64) {
    let at = |counts: &[u64]| counts.get(place as usize).copied().unwrap_or(0);
    call.peer_counts.as_ref().map_or((0, 0), |counts| (at(&counts.send), at(&counts.recv)))
}

/// A sum that is 0 over all ranks when every pair agrees, so that no op costs ranks squared.
pub fn balance(call: &Call, own: u32, places: &[u32]) -> u64 {
    // SplitMix64's finaliser: with a linear hash, errors around a cycle of ranks would cancel.
    let weight = |from: u32, to: u32| {
        let x = (u64::from(from) << 32 | u64::from(to)).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb) | 1
    };
    places.iter().fold(0u64, |sum, &peer| {
        let (sent, received) = exchange(call, peer);
        let sum = sum.wrapping_add(sent.wrapping_mul(weight(own, peer)));
        sum.wrapping_sub(received.wrapping_mul(weight(peer, own)))
    })
}

/// How an all-to-all sends other than what is expected, the global ranks that this points to, and
/// whether it is one rank that is at odds with several.
pub fn imbalance<'a>(matching: &Matching, votes: &[Vote<'a>]) -> (Difference<'a>, Vec<u32>, bool) {
    let detailed =
        votes.iter().filter(|vote| vote.1.call.peer_counts.is_some()).filter_map(|&(rank, op)| {
            let record = matching.rank(rank);
            Some((record.rank, record.member_of(op).comm_rank?, &*op.call))
        });
    let detailed: Vec<_> = detailed.collect();
    let mut pairs = Vec::new();
    for &(from, from_place, sender) in &detailed {
        for &(to, to_place, receiver) in &detailed {
            let (sent, expected) = (exchange(sender, to_place).0, exchange(receiver, from_place).1);
            pairs.extend((sent != expected).then_some((from, sent, to, expected)));
        }
    }
    let Some(&(from, _, to, _)) = pairs.first() else {
        let total = |of: fn(&Call) -> Option<u64>| {
            votes.iter().filter_map(|vote| of(&vote.1.call)).map(u128::from).sum()
        };
        return (
            Difference::Totals(total(|call| call.count), total(|call| call.recv_count)),
            Vec::new(),
            false,
        );
    };
    let in_all = |rank: &u32| pairs.iter().all(|pair| pair.0 == *rank || pair.2 == *rank);
    let common = sorted([from, to].into_iter().filter(in_all));
    let decided = common.len() == 1;
    let ranks =
        if decided { common } else { sorted(pairs.iter().flat_map(|pair| [pair.0, pair.2])) };
    (Difference::Pairs(pairs), ranks, decided)
}
