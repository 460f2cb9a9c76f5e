//! All-to-alls with sizes per peer, in which each pair of ranks must agree.

use collscope_model::job::Call;

use super::index::{Index, Seat};
use super::mismatch::{NO_MAJORITY, Vote};
use super::verdict::{Finding, Verdict, sorted};
use super::words;

const PAIRS_SHOWN: usize = 8;

pub(super) fn place_of(seat: &Seat) -> Option<u32> {
    seat.member?.comm_rank
}

/// What a call sends to a place and receives from it.
fn exchange(call: &Call, place: u32) -> (u64, u64) {
    let at = |counts: &[u64]| counts.get(place as usize).copied().unwrap_or(0);
    call.peer_counts.as_ref().map_or((0, 0), |counts| (at(&counts.send), at(&counts.recv)))
}

/// A sum that is 0 over all ranks when every pair agrees, so that no op costs ranks squared.
pub(super) fn balance(call: &Call, own: u32, places: &[u32]) -> u64 {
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

/// An all-to-all in which what is sent is not what is expected.
pub(super) fn uneven_exchange(index: &Index, votes: &[Vote], place: &str) -> Finding {
    let detailed = votes.iter().filter(|vote| vote.1.call.peer_counts.is_some());
    let detailed: Vec<_> = detailed
        .filter_map(|(seat, op)| Some((index.rank(seat.rank).rank, place_of(seat)?, &*op.call)))
        .collect();
    let mut details = Vec::new();
    let mut pairs = Vec::new();
    for &(from, from_place, sender) in &detailed {
        for &(to, to_place, receiver) in &detailed {
            let (sent, expected) = (exchange(sender, to_place).0, exchange(receiver, from_place).1);
            if sent != expected {
                pairs.push([from.min(to), from.max(to)]);
                details.extend((pairs.len() <= PAIRS_SHOWN).then(|| {
                    format!(
                        "rank {from} sends {sent} elements to rank {to}, which expects {expected}"
                    )
                }));
            }
        }
    }
    let pairs = sorted(pairs);
    let Some(first) = pairs.first() else {
        let total = |of: fn(&Call) -> Option<u64>| -> u128 {
            votes.iter().filter_map(|vote| of(&vote.1.call)).map(u128::from).sum()
        };
        let (sent, expected) = (total(|call| call.count), total(|call| call.recv_count));
        let summary =
            format!("alltoall {place} sends {sent} elements in all, but expects {expected}");
        let why = "the records have no sizes per peer, so they cannot say which pair disagrees";
        return Finding::new(Verdict::Mismatch, summary).with([why.to_owned()]);
    };
    let common =
        sorted(first.iter().copied().filter(|rank| pairs.iter().all(|p| p.contains(rank))));
    let finding = if let [rank] = common[..] {
        let summary =
            format!("rank {rank} differs from its peers in the sizes of alltoall {place}");
        Finding::new(Verdict::Mismatch, summary).blaming([rank])
    } else {
        let all = sorted(pairs.iter().flatten().copied());
        let summary = format!("{} disagree on the sizes of alltoall {place}", words::ranks(&all));
        details.push(NO_MAJORITY.to_owned());
        Finding::new(Verdict::Mismatch, summary).suspecting(all)
    };
    finding.with(details)
}
