//! Says which step each segment of each rank is in.
//!
//! Steps that the job gives are used as they are. Otherwise they are found on one rank, and spread
//! to the others through the ops that they share, so that no clock has a say. A run that has no
//! steps is cut into equal slices, which stand in for them.

use std::hash::BuildHasher;
use std::ops::Range;

use collscope_model::Job;
use collscope_model::job::{Call, History, Rank};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::arrivals::NONE;
use super::kinds::CallKind;
use super::numbers::{median, weighted_quantile};
use super::period::{self, Symbol};
use super::timeline::{Segment, Timeline};

const SLICES: usize = 32;
const FEWEST_GIVEN: usize = 3;
/// How often all ranks are gone through for a link to one whose steps are known.
const PASSES: usize = 6;

/// Where the steps come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Given,
    Period,
    Slices,
}

/// The steps that the timelines hold. Index 0 is the time before the first, and the index after the
/// last is the time after it.
pub(super) struct Steps {
    pub origin: Origin,
    /// The number of the step with index 1, and of each after it.
    pub numbers: Vec<u64>,
    /// The rank on which they were found.
    pub reference: usize,
    /// The ranks that took part in them.
    pub ranks: Vec<usize>,
    /// The steps that all those hold whole. The first never is, as its start is not known.
    pub window: Range<u32>,
}

impl Steps {
    pub fn find(job: &Job, lines: &mut [Timeline], kinds: &[CallKind], arrivals: usize) -> Self {
        let records = job.ranks();
        let longest = lines.iter().map(|line| line.segments.len()).max().unwrap_or(0);
        let busy: Vec<usize> =
            (0..lines.len()).filter(|&rank| 16 * lines[rank].segments.len() >= longest).collect();
        // The stages of a pipeline repeat their ops in different ways.
        let mut tried = vec![busy[0], busy[busy.len() / 2], busy[busy.len() - 1]];
        tried.dedup();

        let given = tried.iter().map(|&rank| (rank, given_steps(&records[rank], &lines[rank])));
        let given = given.min_by_key(|(_, starts)| std::cmp::Reverse(starts.len()));
        let mut known = vec![false; lines.len()];
        let (origin, reference, numbers) = match given.filter(|one| one.1.len() >= FEWEST_GIVEN) {
            Some((reference, starts)) => {
                let mut numbers: Vec<u64> = starts.iter().map(|start| start.1).collect();
                if numbers.is_sorted() {
                    for ((line, record), known) in lines.iter_mut().zip(records).zip(&mut known) {
                        *known = label_given(record, line, &numbers);
                    }
                } else {
                    // The job counts anew in each epoch.
                    numbers = (0..numbers.len() as u64).collect();
                    label_from(&mut lines[reference], starts.iter().map(|start| start.0));
                }
                (Origin::Given, reference, numbers)
            }
            None => by_period(job, lines, kinds, &tried),
        };
        known[reference] = true;
        let after = numbers.len() as u32 + 1;
        spread(lines, &mut known, reference, arrivals, after);

        let whole: Vec<Range<u32>> = lines.iter().map(|line| whole_steps(line, after)).collect();
        let usual = median(whole.iter().map(|steps| steps.len() as f64).filter(|&len| len > 0.0));
        let takes_part = |&rank: &usize| 4.0 * whole[rank].len() as f64 >= usual.max(1.0);
        let ranks: Vec<usize> = (0..lines.len()).filter(takes_part).collect();
        let start = ranks.iter().map(|&rank| whole[rank].start).max().unwrap_or(0);
        let end = ranks.iter().map(|&rank| whole[rank].end).min().unwrap_or(0);
        Self { origin, numbers, reference, ranks, window: start..end.max(start) }
    }

    /// The number of the step with this index, which is in the window.
    pub fn number(&self, index: u32) -> u64 {
        self.numbers[index as usize - 1]
    }
}

/// The first segment and the number of each step that the job gave.
fn given_steps(record: &Rank, line: &Timeline) -> Vec<(usize, u64)> {
    let begun = line.segments.iter().enumerate().filter(|(_, segment)| segment.begins);
    let steps = begun.filter_map(|(at, one)| Some((at, record.ops[one.op as usize].step?.into())));
    let mut starts: Vec<(usize, u64)> = Vec::new();
    for (at, step) in steps {
        // An op of the step before may still start on another stream.
        if starts.last().is_none_or(|&(_, last)| step > last || step + 1 < last) {
            starts.push((at, step));
        }
    }
    starts
}

fn label_given(record: &Rank, line: &mut Timeline, numbers: &[u64]) -> bool {
    let (mut number, mut index) = (None, 0);
    for segment in &mut line.segments {
        let own = record.ops[segment.op as usize].step.map(u64::from);
        if let Some(own) = own.filter(|_| own > number) {
            let beyond = numbers.last().is_some_and(|&last| own > last);
            let reached = numbers.partition_point(|&known| known <= own) + usize::from(beyond);
            (number, index) = (Some(own), reached as u32);
        }
        segment.step = index;
    }
    number.is_some()
}

/// Starts a new step at each of these segments.
fn label_from(line: &mut Timeline, starts: impl IntoIterator<Item = usize>) {
    let (mut starts, mut index) = (starts.into_iter().peekable(), 0);
    for (at, segment) in line.segments.iter_mut().enumerate() {
        while starts.next_if(|&start| start <= at).is_some() {
            index += 1;
        }
        segment.step = index;
    }
}

/// Labels one of the ranks that are tried, and gives the origin, that rank and the steps' numbers.
fn by_period(
    job: &Job,
    lines: &mut [Timeline],
    kinds: &[CallKind],
    tried: &[usize],
) -> (Origin, usize, Vec<u64>) {
    let found = tried.iter().filter_map(|&rank| {
        let (starts, step_ns) = periodic_starts(job, &job.ranks()[rank], &lines[rank], kinds)?;
        Some((rank, starts, step_ns))
    });
    match found.reduce(|best, next| if next.2 > 1.5 * best.2 { next } else { best }) {
        Some((rank, starts, _)) => {
            label_from(&mut lines[rank], starts.iter().copied());
            let steps = starts.len() - 1;
            let first = steps_lost(&job.ranks()[rank], &lines[rank], steps);
            (Origin::Period, rank, (first..).take(steps).collect())
        }
        None => {
            let rank = tried.iter().copied().max_by_key(|&rank| lines[rank].segments.len());
            let rank = rank.unwrap_or(0);
            let length = lines[rank].segments.len();
            let slices = SLICES.min(length);
            label_from(&mut lines[rank], (0..slices).map(|slice| slice * length / slices));
            (Origin::Slices, rank, (0..slices as u64).collect())
        }
    }
}

fn is_from_start(record: &Rank, line: &Timeline) -> bool {
    let first = line.segments.first().map(|first| &record.ops[first.op as usize]);
    first.is_none_or(|op| op.seq == 0 || record.member_of(op).history == History::Whole)
}

/// The first segment of each step and the one after the last, and how long a step takes.
fn periodic_starts(
    job: &Job,
    record: &Rank,
    line: &Timeline,
    kinds: &[CallKind],
) -> Option<(Vec<usize>, f64)> {
    let layered = !record.members.iter().all(|member| job.comm(member.comm).mpi_rules);
    let places: Vec<usize> =
        (0..line.segments.len()).filter(|&at| line.segments[at].begins).collect();
    let [sized, plain] = [true, false].map(|with_sizes| {
        let mut now = line.start;
        let symbols = line.segments.iter().filter_map(|segment| {
            let (op, at) = (&record.ops[segment.op as usize], now + f64::from(segment.work));
            now += segment.length();
            let size = op.call.count.filter(|_| with_sizes);
            let parts = (kinds[segment.kind as usize].site, op.member, op.call.peer, size);
            let comm = (!op.call.kind.is_p2p()).then_some(op.member);
            segment.begins.then(|| Symbol { call: FxBuildHasher.hash_one(parts), at, comm })
        });
        symbols.collect::<Vec<Symbol>>()
    });
    // Sizes tell calls apart, unless they change from step to step.
    let sizes_repeat = 10 * period::recurring(&sized) >= 9 * period::recurring(&plain);
    let end = line.start + line.segments.iter().map(Segment::length).sum::<f64>();
    sizes_repeat.then_some(sized).into_iter().chain([plain]).find_map(|symbols| {
        let starts = period::boundaries(&symbols, is_from_start(record, line), layered)?;
        let began = |start: usize| symbols.get(start).map_or(end, |symbol| symbol.at);
        let step_ns = median(starts.windows(2).map(|pair| began(pair[1]) - began(pair[0])));
        let segment = |&start: &usize| places.get(start).copied().unwrap_or(line.segments.len());
        (starts.len() > 2).then(|| (starts.iter().map(segment).collect(), step_ns))
    })
}

/// The ops of one call site.
#[derive(Default)]
struct SiteCounts {
    /// In the steps that the ring holds.
    held: f64,
    /// Before them.
    lost: f64,
}

/// How many steps came before the first that a wrapped ring holds.
fn steps_lost<'a>(record: &'a Rank, line: &Timeline, steps: usize) -> u64 {
    if is_from_start(record, line) {
        return 0;
    }
    let begun = |steps| {
        let segments = line.during(steps).iter().filter(|segment| segment.begins);
        segments.map(|segment| &record.ops[segment.op as usize])
    };
    let held = || begun(1..steps as u32 + 1);
    let per_step = held().count() as f64 / steps as f64;
    if held().all(|op| op.call.stack.is_some()) {
        // Totals by call site leave out the ops that set the job up. Sequence numbers cannot.
        let mut sites: FxHashMap<_, SiteCounts> = FxHashMap::default();
        let site = |member: u32, call: &'a Call| (member, call.kind, &call.stack);
        held().for_each(|op| sites.entry(site(op.member, &op.call)).or_default().held += 1.0);
        for op in begun(1..u32::MAX) {
            sites.entry(site(op.member, &op.call)).and_modify(|counts| counts.lost -= 1.0);
        }
        for (member, index) in record.members.iter().zip(0..) {
            for row in &member.sites {
                sites.entry(site(index, &row.call)).and_modify(|one| one.lost += row.ops as f64);
            }
        }
        // The surest are those that each step makes equally often. Of those, a collective is surer
        // than a message, which a rank leaves out while it has nothing to send.
        let estimates = sites.iter().filter(|site| site.1.lost >= 0.0).map(|(site, counts)| {
            let per_step = counts.held / steps as f64;
            let is_steady = (per_step - per_step.round()).abs() <= per_step / 50.0;
            ((is_steady, is_steady && !site.1.is_p2p()), counts.lost / per_step, counts.held)
        });
        if let Some(surest) = estimates.clone().map(|estimate| estimate.0).max() {
            let chosen = estimates.filter(|one| one.0 == surest).map(|one| (one.1, one.2));
            return (weighted_quantile(chosen.collect(), 0.5).round() as u64).min(u32::MAX.into());
        }
    }
    let mut firsts = FxHashMap::default();
    for op in held() {
        let pair = op.call.kind.is_p2p().then_some((op.call.kind, op.call.peer));
        firsts.entry((op.member, pair)).or_insert(op.seq as f64);
    }
    ((firsts.values().sum::<f64>() / per_step) as u64).min(u32::MAX.into())
}

/// Labels the ranks that are not `known` yet. `after` is the index after the last step.
fn spread(
    lines: &mut [Timeline],
    known: &mut [bool],
    reference: usize,
    arrivals: usize,
    after: u32,
) {
    if known.iter().all(|&known| known) {
        return;
    }
    let mut step_of = vec![NONE; arrivals / 2];
    let publish = |line: &Timeline, step_of: &mut [u32]| {
        for segment in line.segments.iter().filter(|segment| segment.enters != NONE) {
            let step = &mut step_of[segment.enters as usize / 2];
            *step = if *step == NONE { segment.step } else { *step };
        }
    };
    lines.iter().zip(&*known).filter(|one| *one.1).for_each(|one| publish(one.0, &mut step_of));
    let mut order: Vec<usize> = (reference..lines.len()).chain((0..reference).rev()).collect();
    for _ in 0..PASSES {
        for &rank in &order {
            if !known[rank] && label_through_ops(&mut lines[rank], &step_of, after) {
                known[rank] = true;
                publish(&lines[rank], &mut step_of);
            }
        }
        order.reverse();
    }

    let (mut ends, mut now) = (vec![f64::MIN; after as usize + 1], lines[reference].start);
    for segment in &lines[reference].segments {
        now += segment.length();
        ends[segment.step as usize] = now;
    }
    for (line, _) in lines.iter_mut().zip(&*known).filter(|one| !*one.1) {
        let (mut now, mut step) = (line.start, 0);
        for segment in &mut line.segments {
            while step < after && ends[step as usize] < now + segment.length() / 2.0 {
                step += 1;
            }
            (segment.step, now) = (step, now + segment.length());
        }
    }
}

/// Labels a rank, if it shares ops with labelled ranks in nearly every step that it spans.
fn label_through_ops(line: &mut Timeline, step_of: &[u32], after: u32) -> bool {
    let shared = |enters: u32| step_of.get(enters as usize / 2).copied().filter(|&s| s != NONE);
    let mut seen: Vec<u32> = Vec::new();
    for step in line.segments.iter().filter_map(|segment| shared(segment.enters)) {
        seen.extend(seen.last().is_none_or(|&last| step > last).then_some(step));
    }
    let [first, _, .., last] = seen[..] else { return false };
    if 5 * seen.len() < 4 * (last - first + 1) as usize {
        return false;
    }
    let mut step = after;
    for segment in line.segments.iter_mut().rev() {
        step = shared(segment.enters).map_or(step, |own| own.min(step));
        segment.step = step;
    }
    // A step starts with the begin of an op, not with the end of an earlier one.
    let mut step = 0;
    for segment in &mut line.segments {
        step = if segment.begins { segment.step } else { step };
        segment.step = step;
    }
    true
}

/// The steps that a rank holds from start to end.
fn whole_steps(line: &Timeline, after: u32) -> Range<u32> {
    let (Some(first), Some(last)) = (line.segments.first(), line.segments.last()) else {
        return 0..0;
    };
    let ops = |step| line.during(step..step + 1).iter().filter(|segment| segment.begins).count();
    let is_whole = last.step < after && last.step > 0 && ops(last.step) == ops(last.step - 1);
    first.step.max(1) + 1..last.step + u32::from(is_whole)
}
