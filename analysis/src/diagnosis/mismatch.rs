//! Ranks that made different calls at one position.

use std::cmp::Reverse;

use collscope_model::OpKind;
use collscope_model::job::{Call, History, OpRecord};
use rustc_hash::FxHashMap;

use super::exchange::{balance, place_of, uneven_exchange};
use super::index::{Index, Seat, is_unreported};
use super::scene::Scene;
use super::shift::Shift;
use super::terms::Terms;
use super::verdict::{Finding, Verdict, sorted};
use super::words;

/// How many mismatches are examined for a skipped or an extra call; the rest are not shown.
const EXPLAINED: usize = 8;

/// The first disagreement in one lane.
pub(super) struct Mismatch {
    pub lane: usize,
    pub finding: Finding,
    /// The op completed all the same, and the ranks stayed in step.
    pub harmless: bool,
}

/// The first mismatch of each lane, the most telling first. What a rank calls after it has failed
/// starts none.
pub(super) fn find(scene: &Scene) -> Vec<Mismatch> {
    let index = scene.index;
    let firsts = (0..index.lanes.len()).filter_map(|lane| {
        let position = if index.lanes[lane].is_transfer {
            first_in_transfers(scene, lane)
        } else {
            first_in_collectives(scene, lane)
        }?;
        let mut ops = index.seats_of(lane).iter().filter_map(|seat| seat.find(position));
        Some((ops.next(), lane, position))
    });
    let firsts = sorted(firsts).into_iter().enumerate();
    let mut found: Vec<_> =
        firsts.filter_map(|(n, (_, lane, at))| describe(scene, lane, at, n < EXPLAINED)).collect();
    break_ties(index, found.iter_mut().map(|mismatch| &mut mismatch.finding));
    found.sort_by_key(|mismatch| mismatch.finding.culprits.is_empty());
    found
}

/// Settles ties by the other findings: a rank that is blamed elsewhere, or that alone is in
/// several different ties, is the one at odds with the rest.
pub(super) fn break_ties<'f>(index: &Index, findings: impl Iterator<Item = &'f mut Finding>) {
    let mut findings: Vec<_> = findings.collect();
    let mut blamed = sorted(findings.iter().flat_map(|finding| finding.culprits.iter().copied()));
    let ties = findings.iter().map(|finding| &finding.suspects).filter(|tie| !tie.is_empty());
    let ties = sorted(ties);
    if let ([], [first, others @ ..]) = (&blamed[..], &ties[..]) {
        let in_all = |rank: &u32| others.iter().all(|tie| tie.binary_search(rank).is_ok());
        let common: Vec<u32> = first.iter().copied().filter(in_all).collect();
        if common.len() == 1 && !others.is_empty() {
            blamed = common;
        }
    }
    for finding in &mut findings {
        let known = finding.suspects.iter().copied();
        let known: Vec<u32> = known.filter(|rank| blamed.binary_search(rank).is_ok()).collect();
        if !known.is_empty() && finding.culprits.is_empty() {
            let records: Vec<usize> = known.iter().filter_map(|&r| index.index_of(r)).collect();
            let (who, is) = (words::who(index, &records), words::is(known.len()));
            finding.details.retain(|line| line != NO_MAJORITY);
            finding.details.insert(0, format!("{who} {is} at odds with other ranks as well"));
            finding.suspects.clear();
            finding.culprits = known;
        }
    }
}

/// Why a finding has suspects and no culprit.
pub(super) const NO_MAJORITY: &str =
    "no side has a majority, so the records cannot say which is wrong";

fn first_in_transfers(scene: &Scene, lane: usize) -> Option<u64> {
    let (index, horizon) = (scene.index, |rank: usize| scene.ranks[rank].own_horizon);
    let [one, other] = index.seats_of(lane) else { return None };
    // Ends that were only lined up are known to face each other just where both have stopped.
    let ops =
        if index.lanes[lane].exact { &one.ops } else { one.ops_from(one.completed).get(..1)? };
    let positions = ops.iter().take_while(|&&op| (op as usize) < horizon(one.rank));
    positions.map(|&op| one.position(one.op(op))).find(|&position| {
        let facing = other.find(position).filter(|&op| (op as usize) < horizon(other.rank));
        let pair = one.at(position).zip(facing.map(|op| other.op(op)));
        pair.is_some_and(|(a, b)| {
            let (send, recv) = if a.call.kind == OpKind::Send { (a, b) } else { (b, a) };
            // Some libraries let a message arrive in a larger buffer.
            let fitted = recv.state.is_complete()
                && send.call.dtype == recv.call.dtype
                && send.call.count <= recv.call.count;
            let certain = index.lanes[lane].exact || !is_running(index, [one, other]);
            certain && !fitted && Terms::of(&a.call).merge(Terms::of(&b.call)).is_err()
        })
    })
}

/// Whether the seats' ranks stand at different collectives that one of them has finished, as
/// records do that were taken at different moments.
fn is_running(index: &Index, [one, other]: [&Seat; 2]) -> bool {
    index.collective_seats(one.rank).any(|seat| {
        let seat = &index.seats[seat];
        let peer = index.seat_in(seat.lane, other.rank);
        peer.is_some_and(|peer| peer.completed != seat.completed)
    })
}

/// What the ranks have said so far of one position.
#[derive(Clone, Copy, Default)]
struct Tally {
    terms: Terms,
    /// How many ranks gave what they send and receive in total, and the difference.
    totals: (usize, u64),
    /// The same for sizes per peer, weighted so that only equal pairs cancel.
    pairs: (usize, u64),
}

fn first_in_collectives(scene: &Scene, lane: usize) -> Option<u64> {
    let index = scene.index;
    let seats = index.seats_of(lane);
    if seats.len() < 2 {
        return None;
    }
    let places = sorted(seats.iter().filter_map(|seat| seat.member?.comm_rank));
    // A table for the latest positions, where nearly all ops are, and a map for any before them.
    let longest = seats.iter().map(|seat| seat.ops.len()).max().unwrap_or(0);
    let newest = seats.iter().map(|seat| seat.issued).max().unwrap_or(0);
    let oldest = newest.saturating_sub(longest as u64);
    let mut latest = vec![Tally::default(); (newest - oldest) as usize];
    let mut earlier: FxHashMap<u64, Tally> = FxHashMap::default();
    let mut first = None;
    // A log that has lost lines no longer numbers its calls as the others do.
    let numbered = |seat: &&Seat| {
        seat.history != History::Mentioned
            || seat.ops.iter().all(|&op| !is_unreported(seat.op(op).state))
    };
    for seat in seats.iter().filter(numbered) {
        let mut balances: FxHashMap<*const Call, u64> = FxHashMap::default();
        let horizon = scene.ranks[seat.rank].own_horizon;
        for op in seat.ops.iter().filter(|&&op| (op as usize) < horizon).map(|&op| seat.op(op)) {
            let (position, call) = (seat.position(op), &*op.call);
            if first.is_some_and(|first| position >= first) {
                break;
            }
            let slot = position.checked_sub(oldest).and_then(|slot| latest.get_mut(slot as usize));
            let tally = slot.unwrap_or_else(|| earlier.entry(position).or_default());
            match tally.terms.merge(Terms::in_context(scene, seat.rank, op)) {
                Ok(terms) => tally.terms = terms,
                Err(_) => first = Some(position),
            }
            if call.kind != OpKind::AllToAllV {
                continue;
            }
            let add = |sum: (usize, u64), more: u64| (sum.0 + 1, sum.1.wrapping_add(more));
            if let Some((sent, received)) = call.count.zip(call.recv_count) {
                tally.totals = add(tally.totals, sent.wrapping_sub(received));
            }
            if let Some(place) = place_of(seat).filter(|_| call.peer_counts.is_some()) {
                let balance = balances.entry(call).or_insert_with(|| balance(call, place, &places));
                tally.pairs = add(tally.pairs, *balance);
            }
        }
    }
    let size = index.comm_of(lane).size.map(|size| size as usize);
    let tallies = (oldest..newest).zip(latest).chain(earlier);
    let unbalanced = tallies.filter(|(_, Tally { totals, pairs, .. })| {
        (Some(totals.0) == size && totals.1 != 0) || (pairs.0 == seats.len() && pairs.1 != 0)
    });
    unbalanced.map(|(position, _)| position).chain(first).min()
}

/// One rank's op at the position in question.
pub(super) type Vote<'s, 'a> = (&'s Seat<'a>, &'a OpRecord);

fn describe(scene: &Scene, lane: usize, position: u64, explain: bool) -> Option<Mismatch> {
    let index = scene.index;
    let seats = index.seats_of(lane).iter();
    let votes: Vec<Vote> = seats.filter_map(|seat| Some((seat, seat.at(position)?))).collect();
    let sides = sides(scene, &votes);
    let (usual, usual_op) = *sides.first()?.1.first()?;
    let number = index.rank(usual.rank).number_of(usual_op);
    let place = format!("#{number} on {}", words::comm(index, lane));
    let globals = |votes: &[Vote]| index.globals(votes.iter().map(|vote| vote.0.rank));
    let mut harmless = votes.iter().all(|vote| vote.1.state.is_complete());

    let finding = match &sides[..] {
        [(usual_terms, most), (odd_terms, next), ..] => {
            let what = usual_terms.merge(*odd_terms).err().unwrap_or("call");
            let mut finding = if most.len() > next.len() + unlisted(scene, lane, position) {
                let odd: Vec<Vote> = sides[1..].iter().flat_map(|side| side.1.clone()).collect();
                let odd = globals(&odd);
                let (ranks, verb) =
                    (words::ranks(&odd), words::agree(odd.len(), "differs", "differ"));
                let summary = format!("{ranks} {verb} from the rest in the {what} of {place}");
                Finding::new(Verdict::Mismatch, summary).blaming(odd)
            } else {
                let all = globals(&votes);
                let summary = format!("{} disagree on the {what} of {place}", words::ranks(&all));
                Finding::new(Verdict::Mismatch, summary).suspecting(all)
            };
            let calls = sides.iter().flat_map(|side| &side.1).map(|(seat, op)| {
                (words::call(index, seat.rank, op) + &words::site(op), seat.rank)
            });
            finding.details = words::by_text(calls, |ranks, call| {
                let op = index.seat_in(lane, ranks[0]).and_then(|seat| seat.at(position));
                let line = format!("{}: {call}", words::who(index, ranks));
                [line].into_iter().chain(op.into_iter().flat_map(words::callers)).collect()
            });
            if let Some(shift) = explain.then(|| Shift::find(next[0].0, usual, position)).flatten()
            {
                finding.details.extend(shift.describe(index, &globals(next)));
                harmless = false;
            }
            finding.details.extend(finding.culprits.is_empty().then(|| NO_MAJORITY.to_owned()));
            finding
        }
        _ => uneven_exchange(index, &votes, &place),
    };
    let completed = votes.iter().all(|vote| vote.1.state.is_complete());
    let silent = completed.then(|| "the op completed without an error, on wrong data".to_owned());
    let finding = finding.with(silent).about(index, usual, Some(usual_op));
    Some(Mismatch { lane, finding, harmless })
}

/// How many ranks finished an op and so left it out of their records. They may all be of one side,
/// since it is the disagreement that decides who finishes.
fn unlisted(scene: &Scene, lane: usize, position: u64) -> usize {
    let seats = scene.index.seats_of(lane).iter();
    let unlisted = seats.filter(|seat| seat.history == History::Unfinished);
    unlisted.filter(|seat| position < seat.issued && seat.find(position).is_none()).count()
}

/// The groups of ranks that agree, the largest first.
fn sides<'s, 'a>(scene: &Scene, votes: &[Vote<'s, 'a>]) -> Vec<(Terms, Vec<Vote<'s, 'a>>)> {
    let mut exact: FxHashMap<Terms, Vec<Vote>> = FxHashMap::default();
    for &vote in votes {
        exact.entry(Terms::in_context(scene, vote.0.rank, vote.1)).or_default().push(vote);
    }
    let by_size = |side: &(Terms, Vec<Vote>)| (Reverse(side.1.len()), side.1[0].0.rank);
    let mut exact = Vec::from_iter(exact);
    exact.sort_by_key(by_size);
    // Ranks whose records lack a term join the largest side that they do not contradict.
    let mut sides: Vec<(Terms, Vec<Vote>)> = Vec::new();
    for (terms, votes) in exact {
        let mut largest = sides.iter_mut().take(EXPLAINED);
        match largest.find_map(|side| Some((side.0.merge(terms).ok()?, side))) {
            Some((merged, side)) => {
                side.0 = merged;
                side.1.extend(votes);
            }
            None => sides.push((terms, votes)),
        }
    }
    sides.sort_by_key(by_size);
    sides
}
