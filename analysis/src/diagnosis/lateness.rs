//! How late each rank came to the collectives that finished.
//!
//! All ranks leave such an op together, so the one that came last waited least. That compares
//! durations only, each from one clock, and no offset between hosts can enter it.

use collscope_model::job::{CommId, History, OpRecord, Rank, Time};

use crate::matching::{Entry, Matching, Participant, synchronises};

/// Less than this is never called late.
const NOTICEABLE_NS: f32 = 10_000.0;
/// Nor is less than this share of what the op usually takes.
const NOTICEABLE_SHARE: f32 = 0.1;
/// With this many ops timed exactly, those whose end was only observed are left out.
const ENOUGH_EXACT: usize = 8;

/// How late one rank was on one communicator, compared with the median of its ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lateness {
    /// The global rank.
    pub rank: u32,
    /// The communicator.
    pub comm: CommId,
    /// How many of its ops could be compared.
    pub ops: u64,
    /// In how many it was noticeably late.
    pub late_ops: u64,
    /// Its lateness, summed.
    pub total_ns: u64,
    /// Its mean lateness per op compared.
    pub mean_ns: u64,
    /// Its greatest lateness.
    pub max_ns: u64,
}

/// One op of one rank, in nanoseconds.
#[derive(Clone, Copy)]
pub(super) struct Timing {
    /// How long it was in the op, and in the communicator's rooted ops since the last such one;
    /// NaN unless the op synchronises and was timed.
    pub wait: f32,
    /// Its time outside any op since the last such op of the communicator; NaN if unknown.
    away: f32,
    /// No other op came between the two.
    consecutive: bool,
    /// The part of its lateness that it did not inherit from waiting elsewhere; NaN if the op was
    /// not compared.
    pub blame: f32,
    /// The part of that which no earlier op has been charged with.
    pub cost: f32,
    /// How long it waited for the last rank.
    pub idle: f32,
}

pub(super) struct Measured {
    pub rows: Vec<Lateness>,
    /// By rank and op.
    pub timings: Vec<Vec<Timing>>,
}

pub(super) fn measure(matching: &Matching) -> Measured {
    let timings = matching.job.ranks().iter().map(time_ops).collect();
    let mut measured = Measured { rows: Vec::new(), timings };
    for sequence in (0..matching.sequences.len())
        .filter(|&sequence| !matching.sequences[sequence].is_transfer())
    {
        measured.compare(matching, sequence);
    }
    for (rank, timings) in matching.job.ranks().iter().zip(&mut measured.timings) {
        charge_once(rank, timings);
    }
    measured.rows.sort_by_key(|row| (row.comm, row.rank));
    measured
}

/// One delay makes a rank late on each of its communicators in turn, but is lost only once.
fn charge_once(rank: &Rank, timings: &mut [Timing]) {
    let mut charged = 0f64;
    let mut charged_at_last = vec![0f64; rank.members.len()];
    for (op, timing) in rank.ops.iter().zip(timings).filter(|(_, timing)| !timing.blame.is_nan()) {
        let since = charged - charged_at_last[op.member as usize];
        timing.cost = (timing.cost - since as f32).min(timing.blame).max(0.0);
        charged += f64::from(timing.cost);
        charged_at_last[op.member as usize] = charged;
    }
}

/// When an op ran. One that was issued ahead of time cannot have started before the last ended.
fn running(op: &OpRecord, previous_end: Option<Time>) -> Option<(Time, Time)> {
    let end = op.end.filter(|_| op.state.is_complete())?;
    let queued_until = previous_end.filter(|&previous| previous <= end);
    Some((op.started.or_else(|| op.begin.and(op.begin.max(queued_until)))?, end))
}

/// The first op from which the record has every op. Each communicator may have its own ring, and
/// the time in ops that a busy one has lost must not pass for time outside any.
fn first_unbroken(rank: &Rank) -> usize {
    let mut held = vec![(0usize, 0usize); rank.members.len()];
    for (at, op) in rank.ops.iter().enumerate().rev() {
        held[op.member as usize] = (held[op.member as usize].0 + 1, at);
    }
    let most = held.iter().map(|held| held.0).max().unwrap_or(0);
    let wrapped = held.iter().zip(&rank.members).filter(|((count, first), member)| {
        member.history == History::Window && 2 * count > most && rank.ops[*first].seq > 0
    });
    wrapped.map(|((_, first), _)| *first).max().unwrap_or(0)
}

fn time_ops(rank: &Rank) -> Vec<Timing> {
    let first = first_unbroken(rank);
    let (mut previous_end, mut all_ended) = (None, None);
    let mut outside = 0u64;
    let (mut last_untimed, mut last_observed) = (first.checked_sub(1), None);
    // For each communicator, its last op that synchronised and `outside` at that time.
    let mut marks: Vec<Option<(usize, u64)>> = vec![None; rank.members.len()];
    // A broadcast may take up the wait for a late rank, which would then show in no other op.
    let mut in_rooted = vec![0u64; rank.members.len()];
    let time = |(at, op): (usize, &OpRecord)| {
        let nan = f32::NAN;
        let mut timing =
            Timing { wait: nan, away: nan, consecutive: false, blame: nan, cost: 0.0, idle: 0.0 };
        let Some((start, end)) = running(op, previous_end) else {
            last_untimed = last_untimed.max(Some(at));
            return timing;
        };
        outside = outside.saturating_add(all_ended.map_or(0, |ended| start.since(ended)));
        (previous_end, all_ended) = (Some(end), all_ended.max(Some(end)));
        let in_rooted = &mut in_rooted[op.member as usize];
        if op.call.kind.has_root() {
            *in_rooted = in_rooted.saturating_add(end.since(start));
        } else if synchronises(&op.call) {
            let carried = std::mem::take(in_rooted);
            timing.wait = end.since(start) as f32;
            if let Some((last, before)) = marks[op.member as usize].replace((at, outside)) {
                let blurred = !op.end_observed && last_observed >= Some(last);
                if last_untimed < Some(last) && !blurred {
                    timing.away = (outside - before) as f32;
                    timing.wait += carried as f32;
                }
                timing.consecutive = last + 1 == at && last >= first;
            }
        }
        if op.end_observed {
            last_observed = Some(at);
        }
        timing
    };
    rank.ops.iter().enumerate().map(time).collect()
}

/// What the ranks of one op have in common.
#[derive(Clone, Copy)]
struct Typical {
    wait: f32,
    least_wait: f32,
    away: f32,
}

impl Measured {
    fn compare(&mut self, matching: &Matching, sequence: usize) {
        let participants = matching.participants_of(sequence);
        let all = || {
            participants
                .iter()
                .flat_map(|participant| participant.entries.iter().map(move |op| (participant, op)))
        };
        let timed = |participant: &Participant, op: &Entry| {
            !self.timings[participant.rank][op.op as usize].wait.is_nan()
        };
        let mut exact = all().filter(|&(participant, op)| {
            timed(participant, op) && !participant.op(op).end_observed
        });
        let only_exact = exact.nth(ENOUGH_EXACT * participants.len() - 1).is_some();

        // Positions further back than all the participants' ops together have nothing to compare.
        let newest = participants.iter().map(|participant| participant.issued).max().unwrap_or(0);
        let longest: usize = participants.iter().map(|participant| participant.entries.len()).sum();
        let slot = |participant: &Participant, op: &Entry| {
            let record = participant.op(op);
            let back = newest.checked_sub(op.position)?;
            let counts = timed(participant, op) && !(only_exact && record.end_observed);
            (counts && back <= longest as u64).then_some(back as u32)
        };
        let slots: Vec<u32> =
            all().map(|(participant, op)| slot(participant, op).unwrap_or(u32::MAX)).collect();
        let used =
            || slots.iter().map(|&slot| slot as usize).filter(|&slot| slot != u32::MAX as usize);
        let mut ends = vec![0usize; used().max().map_or(0, |last| last + 1)];
        used().for_each(|slot| ends[slot] += 1);
        let mut total = 0;
        for end in &mut ends {
            total += std::mem::replace(end, total);
        }
        let mut values = vec![(0.0, 0.0); total];
        for ((participant, op), &slot) in all().zip(&slots).filter(|(_, slot)| **slot != u32::MAX) {
            let timing = &self.timings[participant.rank][op.op as usize];
            values[ends[slot as usize]] = (timing.wait, timing.away);
            ends[slot as usize] += 1;
        }
        let starts = [0].into_iter().chain(ends.iter().copied());
        let typical: Vec<Option<Typical>> =
            starts.zip(&ends).map(|(start, &end)| typical(&mut values[start..end])).collect();

        let mut slots = slots.into_iter();
        for participant in participants {
            let (mut ops, mut late_ops, mut total, mut most) = (0, 0, 0f64, 0f32);
            for (op, slot) in participant.entries.iter().zip(slots.by_ref()) {
                let Some(Some(typical)) = typical.get(slot as usize) else { continue };
                let timing = &mut self.timings[participant.rank][op.op as usize];
                let late = (typical.wait - timing.wait).max(0.0);
                let noticeable = NOTICEABLE_NS.max(NOTICEABLE_SHARE * typical.wait);
                (ops, late_ops) = (ops + 1, late_ops + u64::from(late >= noticeable));
                (total, most) = (total + f64::from(late), most.max(late));
                let own = if timing.consecutive { late } else { timing.away - typical.away };
                if !own.is_nan() {
                    let blame = own.min(late);
                    timing.blame = if blame >= noticeable { blame } else { 0.0 };
                    (timing.cost, timing.idle) = (own, timing.wait - typical.least_wait);
                }
            }
            if let Some(mean_ns) = (total as u64).checked_div(ops) {
                let (rank, comm) =
                    (matching.rank(participant.rank).rank, matching.sequences[sequence].comm);
                let (total_ns, max_ns) = (total as u64, most as u64);
                self.rows.push(Lateness { rank, comm, ops, late_ops, total_ns, mean_ns, max_ns });
            }
        }
    }
}

/// The medians of (wait, away). Each leans to the side of the punctual, so that of two ranks, or
/// of two halves, the later is late.
fn typical(values: &mut [(f32, f32)]) -> Option<Typical> {
    if values.len() < 2 {
        return None;
    }
    let wait = values.select_nth_unstable_by(values.len() / 2, |a, b| a.0.total_cmp(&b.0)).1.0;
    let least_wait = values.iter().map(|value| value.0).fold(wait, f32::min);
    let known = values.iter().filter(|value| !value.1.is_nan()).count();
    // The NaN used for "unknown" is positive, so it sorts last.
    let middle = known.saturating_sub(1) / 2;
    let away = values.select_nth_unstable_by(middle, |a, b| a.1.total_cmp(&b.1)).1.1;
    Some(Typical { wait, least_wait, away })
}
