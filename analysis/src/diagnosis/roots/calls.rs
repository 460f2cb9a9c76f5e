//! Ranks that made different calls at one position.

use std::cmp::Reverse;

use collscope_model::OpKind;
use collscope_model::job::{Call, Comm, History};
use rustc_hash::FxHashMap;

use super::exchange::{balance, imbalance};
use super::root::{Difference, Disagreement, Root, RootKind, Subject, Vote, outvotes};
use super::shift::{EXAMINED, Shift};
use crate::diagnosis::graph::Evidence;
use crate::finding::Assumption;
use crate::matching::{Argument, CallArgs, Entry, Matching, Participant};
use crate::sorted;

/// The first disagreement of each sequence, the earliest first.
pub fn find<'a>(evidence: Evidence<'_, 'a>) -> Vec<Root<'a>> {
    let matching = evidence.matching;
    let firsts = (0..matching.sequences.len()).filter_map(|sequence| {
        let position = match matching.sequences[sequence].is_transfer() {
            true => first_in_transfers(evidence, sequence),
            false => first_in_collectives(evidence, sequence),
        }?;
        let mut entries =
            matching.participants_of(sequence).iter().filter_map(|p| p.find(position));
        Some((entries.next()?.op, sequence, position))
    });
    let firsts = sorted(firsts).into_iter().enumerate();
    firsts
        .filter_map(|(nth, (_, sequence, at))| vote(evidence, sequence, at, nth < EXAMINED))
        .collect()
}

/// What a rank calls after it has failed starts no disagreement.
fn before_failure(evidence: Evidence, participant: &Participant, entry: &Entry) -> bool {
    (entry.op as usize) < evidence.timeline.ranks[participant.rank].horizon
}

fn first_in_transfers(evidence: Evidence, sequence: usize) -> Option<u64> {
    let (matching, comm) = (evidence.matching, evidence.matching.comm_of(sequence));
    let [one, other] = matching.participants_of(sequence) else { return None };
    let (sender, receiver) = if one.sends { (one, other) } else { (other, one) };
    let exact = matching.sequences[sequence].exact;
    // Ends that were only lined up are known to face each other just where both have stopped.
    let entries = if exact {
        &receiver.entries
    } else {
        receiver.entries_from(receiver.completed).get(..1)?
    };
    let differs = |entry: &&Entry| {
        let sent =
            sender.find(entry.position).filter(|sent| before_failure(evidence, sender, sent));
        let recv = receiver.op(entry);
        sent.is_some_and(|sent| CallArgs::transfer_conflict(sender.op(sent), recv, comm).is_some())
            && (exact || recv.state.has_failed() || !is_running(matching, [one, other]))
    };
    let mut entries = entries.iter().take_while(|entry| before_failure(evidence, receiver, entry));
    Some(entries.find(differs)?.position)
}

/// Whether two ranks stand at different collectives that one of them has finished, as records do
/// that were taken at different moments.
fn is_running(matching: &Matching, [one, other]: [&Participant; 2]) -> bool {
    matching.parts_of(one.rank).any(|own| {
        let peer = matching.participant(own.sequence, other.rank);
        !matching.sequences[own.sequence].is_transfer()
            && peer.is_some_and(|peer| peer.completed != own.completed)
    })
}

/// What the ranks have said so far of one position.
#[derive(Clone, Copy, Default)]
struct Tally {
    args: CallArgs,
    /// How many ranks gave what they send and receive in total, and the difference.
    totals: (usize, u64),
    /// The same for sizes per peer, weighted so that only equal pairs cancel.
    pairs: (usize, u64),
}

fn first_in_collectives(evidence: Evidence, sequence: usize) -> Option<u64> {
    let (all, comm) =
        (evidence.matching.participants_of(sequence), evidence.matching.comm_of(sequence));
    if all.len() < 2 {
        return None;
    }
    let places = sorted(all.iter().filter_map(Participant::place));
    // A table for the latest positions, where nearly all ops are, and a map for any before them.
    let longest = all.iter().map(|p| p.entries.len()).max().unwrap_or(0);
    let newest = all.iter().map(|p| p.issued).max().unwrap_or(0);
    let oldest = newest.saturating_sub(longest as u64);
    let mut latest = vec![Tally::default(); (newest - oldest) as usize];
    let mut earlier: FxHashMap<u64, Tally> = FxHashMap::default();
    let mut first = None;
    for participant in all.iter().filter(|participant| is_numbered(participant)) {
        let mut balances: FxHashMap<*const Call, u64> = FxHashMap::default();
        for entry in
            participant.entries.iter().filter(|entry| before_failure(evidence, participant, entry))
        {
            let (position, op) = (entry.position, participant.op(entry));
            if first.is_some_and(|first| position >= first) {
                break;
            }
            let slot = position.checked_sub(oldest).and_then(|slot| latest.get_mut(slot as usize));
            let tally = slot.unwrap_or_else(|| earlier.entry(position).or_default());
            match tally.args.merge(CallArgs::of_op(op, comm)) {
                Ok(args) => tally.args = args,
                Err(_) => first = Some(position),
            }
            let call = &*op.call;
            if call.kind != OpKind::AllToAllV {
                continue;
            }
            // MPI's ranks may each count in a type of their own.
            let width =
                call.dtype.filter(|_| comm.mpi_rules).map_or(1, |dtype| dtype.size() as u64);
            let add = |sum: (usize, u64), more: u64| {
                (sum.0 + 1, sum.1.wrapping_add(more.wrapping_mul(width)))
            };
            if let Some((sent, received)) = call.count.zip(call.recv_count) {
                tally.totals = add(tally.totals, sent.wrapping_sub(received));
            }
            if let Some(place) = participant.place().filter(|_| call.peer_counts.is_some()) {
                let balance = balances.entry(call).or_insert_with(|| balance(call, place, &places));
                tally.pairs = add(tally.pairs, *balance);
            }
        }
    }
    let size = comm.size.map(|size| size as usize);
    let unbalanced =
        (oldest..newest).zip(latest).chain(earlier).filter(|(_, Tally { totals, pairs, .. })| {
            (Some(totals.0) == size && totals.1 != 0) || (pairs.0 == all.len() && pairs.1 != 0)
        });
    unbalanced.map(|(position, _)| position).chain(first).min()
}

/// A log that has lost lines no longer numbers its calls as the others do.
fn is_numbered(participant: &Participant) -> bool {
    participant.history != History::Mentioned
        || participant.entries.iter().all(|entry| !participant.op(entry).state.is_unreported())
}

fn vote<'a>(
    evidence: Evidence<'_, 'a>,
    sequence: usize,
    position: u64,
    examine: bool,
) -> Option<Root<'a>> {
    let (matching, comm) = (evidence.matching, evidence.matching.comm_of(sequence));
    let is_transfer = matching.sequences[sequence].is_transfer();
    let voters =
        matching.participants_of(sequence).iter().filter(|p| is_transfer || is_numbered(p));
    let votes: Vec<Vote> = voters.filter_map(|p| Some((p.rank, p.at(position)?))).collect();
    let (args, sides): (Vec<CallArgs>, Vec<Vec<Vote>>) = sides(comm, &votes).into_iter().unzip();
    let abstained = votes.len() - sides.iter().map(Vec::len).sum::<usize>();
    let sample = *sides.first()?.first()?;
    let globals = |votes: &[Vote]| matching.globals(votes.iter().map(|vote| vote.0));

    let mut shift = None;
    let (difference, ranks, decided) = if let [most, next, ..] = &sides[..] {
        let (lost, unlisted) = lost_votes(evidence, sequence, position);
        // Ranks that finished the op and left it out may all be of one side, since it is the
        // disagreement that decides who finishes.
        let decided = outvotes(most.len(), next.len() + unlisted, lost + abstained);
        let pair =
            matching.participant(sequence, next[0].0).zip(matching.participant(sequence, sample.0));
        shift = pair
            .filter(|_| examine)
            .and_then(|(odd, usual)| Shift::find(comm, odd, usual, position));
        let ranks = if decided { globals(&sides[1..].concat()) } else { globals(&sides.concat()) };
        let argument = args[0].merge(args[1]).err().unwrap_or(Argument::Op);
        (Difference::Argument(argument, sides), ranks, decided)
    } else {
        imbalance(matching, &votes)
    };
    let completed = votes.iter().all(|vote| vote.1.state.is_complete());
    let kind = if completed && shift.is_none() {
        RootKind::CallsDifferSilently
    } else {
        RootKind::CallsDiffer
    };
    let subject = Subject::Calls(Disagreement { sequence, sample, difference, completed });
    let lined_up = (!matching.sequences[sequence].exact).then_some(Assumption::TransfersLineUp);
    Some(Root { shift, ..Root::new(kind, subject, ranks, decided).assuming(lined_up) })
}

/// How many ranks made, or may have made, a call that no record holds. Those that a dump of
/// unfinished ops left out are counted apart.
fn lost_votes(evidence: Evidence, sequence: usize, position: u64) -> (usize, usize) {
    let Evidence { matching, bounds, .. } = evidence;
    let (mut lost, mut unlisted) = (matching.absent_count(sequence), 0);
    for participant in matching.participants_of(sequence) {
        let made = position < participant.issued;
        match participant.find(position) {
            Some(_) if is_numbered(participant) => {}
            None if made && participant.history == History::Unfinished => unlisted += 1,
            _ => lost += usize::from(made || bounds.is_open_ended(participant.rank)),
        }
    }
    (lost, unlisted)
}

/// The groups of ranks that agree, the largest first.
fn sides<'a>(comm: &Comm, votes: &[Vote<'a>]) -> Vec<(CallArgs, Vec<Vote<'a>>)> {
    let mut exact: FxHashMap<CallArgs, Vec<Vote>> = FxHashMap::default();
    for &vote in votes {
        exact.entry(CallArgs::of_op(vote.1, comm)).or_default().push(vote);
    }
    let by_size = |side: &(CallArgs, Vec<Vote>)| (Reverse(side.1.len()), side.1[0].0);
    let mut exact = Vec::from_iter(exact);
    exact.sort_by_key(by_size);
    // Ranks whose records lack an argument join the largest side that they do not contradict.
    let mut sides: Vec<(CallArgs, Vec<Vote>)> = Vec::new();
    for (args, votes) in exact {
        let mut largest = sides.iter_mut().take(EXAMINED);
        match largest.find_map(|side| Some((side.0.merge(args).ok()?, side))) {
            Some((merged, side)) => {
                side.0 = merged;
                side.1.extend(votes);
            }
            None => sides.push((args, votes)),
        }
    }
    sides.sort_by_key(by_size);
    // Those that contradict neither of the two largest have no say.
    if let [(one, _), (other, _), ..] = sides[..] {
        let has_a_say = |vote: &Vote| {
            [one, other].iter().any(|args| args.merge(CallArgs::of_op(vote.1, comm)).is_err())
        };
        sides.iter_mut().for_each(|side| side.1.retain(has_a_say));
        sides.retain(|side| !side.1.is_empty());
        sides.sort_by_key(by_size);
    }
    sides
}
