//! How far each rank has got in each sequence, as ranges. Entries and counters narrow a range, and
//! losing them can only widen it.

mod deduce;

use collscope_model::OpKind;
use collscope_model::job::{History, Liveness, Rank};

use super::timeline::{LIVE_PATIENCE, Timeline, View};
use crate::matching::{Entry, Matching, Participant, synchronises};

pub use deduce::{UNBOUNDED, batch_end};

/// How many collectives in a row a rank may plausibly finish without one of its peers.
const UNAWAITED: u64 = 4;

/// A number of ops that is known to lie between two others, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub min: u64,
    pub max: u64,
}

/// Whether a record shows where its rank ended up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Currency {
    /// Nothing shows otherwise.
    Current,
    /// A peer's counter is a few ops ahead of it, but those may be broadcasts, which need not wait.
    PossiblyBehind,
    /// Its peers finished ops that it lacks, so it is older than their records.
    Behind,
    /// A part of it is lost.
    Damaged,
}

pub struct Bounds {
    /// By participant: how many ops it has issued.
    pub issued: Vec<Range>,
    /// By participant: how many it has finished. The range is exact unless ops are unaccounted for.
    pub finished: Vec<Range>,
    /// By rank.
    pub currency: Vec<Currency>,
    /// By sequence: the first position that cannot have finished, judging by what was issued.
    pub blocked: Vec<u64>,
    /// By sequence: the first position that no rank is known to have finished.
    pub furthest: Vec<u64>,
}

impl Bounds {
    pub fn new(matching: &Matching, timeline: &Timeline) -> Self {
        let currency = currency(matching, timeline);
        let unsettled = |rank: &Rank| {
            rank.liveness == Liveness::Alive || (rank.may_be_stale && rank.as_of.is_some())
        };
        let issued = matching.participants.iter().map(|participant| {
            let open_ended = match timeline.view {
                View::Recorded => currency[participant.rank] >= Currency::Behind,
                View::Rehearsed => {
                    currency[participant.rank] != Currency::Current
                        || unsettled(matching.rank(participant.rank))
                }
            };
            let exact = participant.counted && !open_ended;
            Range {
                min: participant.issued,
                max: if exact { participant.issued } else { UNBOUNDED },
            }
        });
        let issued: Vec<Range> = issued.collect();
        let finished =
            matching.participants.iter().map(|p| finished(p, currency[p.rank])).collect();
        let limits: Vec<u64> = issued.iter().map(|range| range.max).collect();
        let blocked = match timeline.view {
            View::Recorded => deduce::behind_absences(matching, &limits),
            View::Rehearsed => deduce::one_at_a_time(matching, &limits),
        };
        let furthest = (0..matching.sequences.len()).map(|sequence| {
            matching.participants_of(sequence).iter().map(|p| p.completed).max().unwrap_or(0)
        });
        Self { issued, finished, currency, blocked, furthest: furthest.collect() }
    }

    /// Whether a rank may have done anything since its record ends.
    pub fn is_open_ended(&self, rank: usize) -> bool {
        self.currency[rank] >= Currency::Behind
    }
}

/// The ops between a participant's last completed one and its next entry are lost. A counter, or
/// a record that lists all unfinished ops, says what became of them.
fn finished(participant: &Participant, currency: Currency) -> Range {
    let min = participant.completed;
    let next = participant.entries_from(min).first().map_or(participant.issued, |e| e.position);
    let Some(member) = participant.member.filter(|_| currency < Currency::Behind) else {
        return Range { min, max: UNBOUNDED };
    };
    let next = next.max(min);
    if member.unrecorded > 0 {
        Range { min, max: next }
    } else if member.all_unfinished_listed && member.history == History::Unfinished {
        Range { min: next, max: next }
    } else if member.progress.completed.is_some() && !member.all_unfinished_listed {
        Range { min, max: min }
    } else {
        Range { min, max: next }
    }
}

/// Whether a completion is more than a failure that the source took for one.
pub fn is_firm(record: &Rank, entry: &Entry) -> bool {
    let op = &record.ops[entry.op as usize];
    op.state.is_complete() && (op.end.is_some() || record.ops.len() > entry.op as usize + 1)
}

/// How many ops all ranks must have issued for a participant to have finished what it has.
fn proven_issued(matching: &Matching, participant: &Participant) -> u64 {
    if participant.sends || participant.completed == 0 {
        return 0;
    }
    let proves = |entry: &&Entry| {
        let call = &participant.op(entry).call;
        is_firm(matching.rank(participant.rank), entry)
            && (call.kind == OpKind::Recv || synchronises(call))
    };
    if let Some(entry) = participant.entries.iter().rfind(proves) {
        return entry.position.saturating_add(1);
    }
    if participant.history == History::Whole
        || matching.sequences[participant.sequence].is_transfer()
    {
        return 0;
    }
    // What is left is the counter, up to the finished ops that are listed and prove nothing.
    let listed = participant.entries.iter().find(|entry| participant.op(entry).state.is_complete());
    listed.map_or(participant.completed, |entry| entry.position)
}

fn currency(matching: &Matching, timeline: &Timeline) -> Vec<Currency> {
    let of =
        |rank: &Rank| if rank.damage.is_some() { Currency::Damaged } else { Currency::Current };
    let mut currency: Vec<Currency> = matching.job.ranks().iter().map(of).collect();
    for sequence in (0..matching.sequences.len()).filter(|&s| matching.sequences[s].exact) {
        let all = matching.participants_of(sequence);
        let proofs =
            all.iter().map(|participant| (proven_issued(matching, participant), participant));
        let Some((proven, witness)) = proofs.max_by_key(|proof| proof.0) else { continue };
        for short in all.iter().filter(|p| p.counted && p.issued < proven) {
            let record = matching.rank(short.rank);
            let lacking = witness.entries_from(short.issued).first().map(|entry| witness.op(entry));
            let begun = timeline.clocks.moment(witness.rank, lacking.and_then(|op| op.begin));
            let since = timeline.as_of(short.rank).zip(begun);
            let outlasts = since.is_some_and(|(as_of, begun)| as_of - begun >= LIVE_PATIENCE);
            let ended = record.liveness == Liveness::Exited || short.is_closed();
            if !ended && (record.may_be_stale || !outlasts) {
                let by_count =
                    witness.find(proven - 1).is_none() && proven - short.issued <= UNAWAITED;
                let found = if by_count { Currency::PossiblyBehind } else { Currency::Behind };
                currency[short.rank] = currency[short.rank].max(found);
            }
        }
    }
    currency
}
