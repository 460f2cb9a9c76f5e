//! Telling ranks that are always late from lateness that wanders, and from noise.

use collscope_model::job::OpRecord;

use super::lateness::{self, Timing};
use crate::clocks::nanoseconds;
use crate::finding::{Finding, FindingKind, Verdict};
use crate::matching::{Matching, Participant, synchronises};
use crate::{sorted, words};

/// The share of the run's time that a rank must cost, beyond what the median rank does.
const THRESHOLD: f64 = 0.10;
/// The same for a rank that is late regularly, such as once a step, but not in most ops.
const PERIODIC_THRESHOLD: f64 = 0.25;
/// How many times the median rank's cost sets apart a rank that is not steadily late.
const STANDS_OUT: f64 = 5.0;
/// The run is cut into this many parts, so that one long pause does not pass for a habit.
const PARTS: usize = 8;
/// What a short run must have lost to count.
const SIGNIFICANT_NS: f64 = 50e6;
const STRAGGLERS_SHOWN: usize = 4;

/// What one rank's lateness cost over some of its ops.
#[derive(Clone, Copy, Default)]
struct Cost {
    ops: usize,
    late_ops: usize,
    blame_ns: f64,
    idle_ns: f64,
    span_ns: f64,
}

impl Cost {
    fn of(ops: &[OpRecord], timings: &[Timing]) -> Self {
        let (mut cost, mut in_ops) = (Self::default(), 0.0);
        for timing in timings.iter().filter(|timing| !timing.blame.is_nan()) {
            cost.ops += 1;
            cost.late_ops += usize::from(timing.blame > 0.0);
            cost.blame_ns += f64::from(timing.cost);
            cost.idle_ns += f64::from(timing.idle);
            in_ops += f64::from(timing.wait + timing.cost);
        }
        // Where only a sample of the ops was timed, it stands for its share of the time.
        let comparable = ops.iter().skip(1).filter(|op| synchronises(&op.call)).count();
        let elapsed = ops.last().and_then(|op| op.end).zip(ops.first().and_then(|op| op.end));
        let elapsed = elapsed.map_or(0.0, |(last, first)| last.since(first) as f64);
        cost.span_ns =
            (elapsed * cost.ops as f64 / comparable.max(cost.ops).max(1) as f64).max(in_ops);
        cost
    }

    fn share(&self) -> f64 {
        self.blame_ns / self.span_ns.max(1.0)
    }
}

/// One rank's cost over the whole run, and over each of its parts.
struct Record {
    rank: usize,
    whole: Cost,
    parts: Vec<Cost>,
}

impl Record {
    fn new(rank: usize, ops: &[OpRecord], timings: &[Timing]) -> Option<Self> {
        let compared: Vec<usize> =
            (0..ops.len()).filter(|&at| !timings[at].blame.is_nan()).collect();
        let parts = (0..PARTS).filter_map(|part| {
            let (from, to) = (part * compared.len() / PARTS, (part + 1) * compared.len() / PARTS);
            let (first, last) = (*compared[from..to].first()?, compared[to - 1]);
            // From the end of the op before, so that the parts leave no time out.
            let before = if from == 0 { first.saturating_sub(1) } else { compared[from - 1] };
            Some(Cost::of(&ops[before..=last], &timings[first..=last]))
        });
        let parts: Vec<Cost> = parts.collect();
        let whole = parts.iter().copied().reduce(|a, b| Cost {
            ops: a.ops + b.ops,
            late_ops: a.late_ops + b.late_ops,
            blame_ns: a.blame_ns + b.blame_ns,
            idle_ns: a.idle_ns + b.idle_ns,
            span_ns: a.span_ns + b.span_ns,
        })?;
        Some(Self { rank, whole, parts })
    }

    /// `usual` is the median rank's share: what this job's noise costs any rank.
    fn is_straggler(&self, usual: f64) -> bool {
        let Cost { ops, late_ops, blame_ns, .. } = self.whole;
        let parts_above =
            |share: f64| self.parts.iter().filter(|p| p.share() >= usual + share).count();
        let share = self.whole.share();

        // Three standard deviations beyond the half that chance would give.
        let most =
            late_ops as f64 >= ops as f64 / 2.0 + 1.5 * (ops as f64).sqrt() || late_ops == ops;
        let enough = match ops {
            0..5 => false,
            5..8 => blame_ns >= 5.0 * SIGNIFICANT_NS,
            // Noise does not make one rank late every time, and by that much or for that long.
            8..48 if late_ops == ops && (ops >= 16 || share >= 0.5) => true,
            8..48 => blame_ns >= SIGNIFICANT_NS,
            _ => true,
        };
        let mostly_late = most && enough && share >= (usual + THRESHOLD).max(2.0 * usual);
        let regularly_late = ops >= 32 && blame_ns >= SIGNIFICANT_NS && share >= STANDS_OUT * usual;
        (mostly_late && 2 * parts_above(THRESHOLD) > self.parts.len())
            || (regularly_late && parts_above(PERIODIC_THRESHOLD) >= PARTS - 1)
    }
}

/// A `straggler` verdict, or else a remark on lateness, or nothing.
pub(super) fn find(matching: &Matching) -> Option<Finding> {
    let measured = lateness::measure(matching);
    let ranks = matching.job.ranks().iter().zip(&measured.timings).enumerate();
    let records: Vec<Record> =
        ranks.filter_map(|(at, (rank, timings))| Record::new(at, &rank.ops, timings)).collect();
    let Some(usual) = median(records.iter().map(|record| record.whole.share()), f64::total_cmp)
    else {
        return by_the_clock(matching);
    };
    let mut late: Vec<&Record> =
        records.iter().filter(|record| record.is_straggler(usual)).collect();
    late.sort_by(|a, b| b.whole.share().total_cmp(&a.whole.share()));
    let Some(worst) = late.first() else { return rotating(matching, &records, usual) };

    let culprits = matching.globals(late.iter().map(|record| record.rank));
    let summary = format!(
        "{} {} persistently late, which costs {:.0}% of the time ({} of {})",
        words::ranks(&culprits),
        words::is(culprits.len()),
        100.0 * worst.whole.share(),
        words::time(worst.whole.blame_ns as i64),
        words::time(worst.whole.span_ns as i64),
    );
    let details = late.iter().take(STRAGGLERS_SHOWN).flat_map(|record| {
        let Cost { ops, late_ops, blame_ns, .. } = record.whole;
        let who = words::who(matching, &[record.rank]);
        let lost = words::time(blame_ns as i64);
        let line = format!("{who} was late in {late_ops} of {ops} ops, by {lost} in all");
        [Some(line), costliest_call(matching, record.rank, &measured.timings[record.rank])]
    });
    Some(Finding::new(Verdict::Straggler, summary).blaming(culprits).with(details.flatten()))
}

fn costliest_call(matching: &Matching, rank: usize, timings: &[Timing]) -> Option<String> {
    let record = matching.rank(rank);
    let mut costs = rustc_hash::FxHashMap::default();
    for (at, (op, timing)) in record.ops.iter().zip(timings).enumerate() {
        if timing.blame > 0.0 && timing.cost > 0.0 {
            let key = (op.member, std::sync::Arc::as_ptr(&op.call));
            costs.entry(key).or_insert((0, at)).0 += timing.cost as u128;
        }
    }
    let op = &record.ops[costs.into_values().max()?.1];
    let comm = matching.job.comm(record.member_of(op).comm).label();
    Some(format!(
        "  most before {} on \"{comm}\"{}",
        words::call(matching, rank, op),
        words::site(op)
    ))
}

fn rotating(matching: &Matching, records: &[Record], usual: f64) -> Option<Finding> {
    let total = |of: fn(&Cost) -> f64| records.iter().map(|record| of(&record.whole)).sum::<f64>();
    let (idle, span) = (total(|cost| cost.idle_ns), total(|cost| cost.span_ns));
    let each = idle / records.len() as f64;
    // Ranks also wait for peers that the program itself keeps in other ops.
    let delayed = total(|cost| cost.blame_ns) >= SIGNIFICANT_NS;
    if idle < THRESHOLD * span || each < SIGNIFICANT_NS || !delayed {
        return None;
    }
    let worst = records.iter().max_by(|a, b| a.whole.blame_ns.total_cmp(&b.whole.blame_ns))?;
    let which = if worst.whole.share() >= STANDS_OUT * usual
        && 2.0 * worst.whole.blame_ns > total(|cost| cost.blame_ns)
    {
        let who = words::ranks(&matching.globals([worst.rank]));
        format!("mostly {who}, though not steadily enough for a straggler")
    } else {
        "but not always the same".to_owned()
    };
    let summary = format!(
        "ranks spend {:.0}% of the time ({} each) waiting for a late one, {which}",
        100.0 * idle / span,
        words::time(each as i64),
    );
    let detail = format!(
        "the latest is {}: late in {} of {} ops, by {} in all",
        words::who(matching, &[worst.rank]),
        worst.whole.late_ops,
        worst.whole.ops,
        words::time(worst.whole.blame_ns as i64),
    );
    Some(Finding::new(FindingKind::RotatingLateness, summary).with([detail]))
}

/// Without durations only the times of issue are left, and a late rank cannot be told from one
/// whose clock is ahead. That is worth a remark, but no verdict.
fn by_the_clock(matching: &Matching) -> Option<Finding> {
    const COMPARED: usize = 64;
    let collectives = (0..matching.sequences.len())
        .filter(|&sequence| !matching.sequences[sequence].is_transfer());
    let sequence = collectives.max_by_key(|&l| {
        matching.participants_of(l).iter().map(|s| s.entries.len()).sum::<usize>()
    })?;
    let participants = matching.participants_of(sequence);
    let reference = participants.iter().max_by_key(|participant| participant.entries.len())?;
    let latest = reference.entries.iter().rev().take(COMPARED);
    let begins: Vec<(u64, i64)> =
        latest.filter_map(|at| Some((at.position, nanoseconds(reference.op(at).begin?)))).collect();
    let period = median(begins.windows(2).map(|pair| pair[0].1 - pair[1].1), i64::cmp)?;
    let offset = |participant: &Participant| {
        let after = |&(position, begin): &(u64, i64)| {
            Some(nanoseconds(participant.at(position)?.begin?) - begin)
        };
        Some((median(begins.iter().filter_map(after), i64::cmp)?, participant.rank))
    };
    let offsets = sorted(participants.iter().filter_map(offset));
    let usual = offsets.get(offsets.len().checked_sub(1)? / 2)?.0;
    let late = offsets.iter().map(|&(offset, rank)| (offset.saturating_sub(usual), rank));
    let late: Vec<_> = late.filter(|&(by, _)| by > period / 2 && by <= period).collect();
    let by = late.last()?.0;
    if begins.len() < PARTS || (by as f64 * begins.len() as f64) < SIGNIFICANT_NS {
        return None;
    }
    let ranks = matching.globals(late.iter().map(|late| late.1));
    let (who, by) = (words::ranks(&ranks), words::time(by));
    let summary = format!("{who} issued each op about {by} after the rest");
    let caveat =
        "the input has no durations, so this is either a straggler or a clock that is ahead";
    Some(
        Finding::new(FindingKind::ApparentLateness, summary)
            .suspecting(ranks)
            .with([caveat.to_owned()]),
    )
}

/// The lower median.
fn median<T: Copy>(
    values: impl Iterator<Item = T>,
    order: impl FnMut(&T, &T) -> std::cmp::Ordering,
) -> Option<T> {
    let mut values: Vec<T> = values.collect();
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable_by(middle, order).1)
}
