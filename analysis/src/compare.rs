//! What changed between two runs, and whether it is more than noise.
//!
//! Steps in a row are alike in their noise, so a run's uncertainty is taken from blocks of steps.
//! It is measured between neighbouring blocks, so that a run which turns slow halfway does not
//! pass for a noisy one.

use std::collections::BTreeMap;
use std::sync::Arc;

use collscope_model::job::Frame;
use collscope_model::{Job, OpKind, SizeClass};

use crate::matching::Matching;
use crate::slowdown::{BLOCKS, StepTimes, Timing};
use crate::stats::op_bytes;

/// How many standard errors a change must exceed.
const SIGMAS: f64 = 3.0;
/// With this many blocks, the slowest and the quickest are pulled in to their neighbours' values.
const ENOUGH_TO_TRIM: usize = 6;
/// By what factor two runs' steps differ, in number and in ops, before they count as unlike.
const UNLIKE: f64 = 1.75;

/// A mean time in nanoseconds, and its standard error where the run shows one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    /// The mean.
    pub ns: f64,
    /// Its standard error.
    pub error_ns: Option<f64>,
}

impl Estimate {
    fn of_blocks(blocks: &[f64]) -> Self {
        let mut order = blocks.to_vec();
        order.sort_by(f64::total_cmp);
        let (count, trim) = (order.len(), usize::from(order.len() >= ENOUGH_TO_TRIM));
        let pulled_in = |block: &f64| block.max(order[trim]).min(order[count - 1 - trim]);
        let kept: Vec<f64> = blocks.iter().map(pulled_in).collect();
        let squares: f64 = kept.windows(2).map(|pair| (pair[1] - pair[0]).powi(2)).sum();
        let error = || {
            let deviation = (squares / (2 * (count - 1)) as f64).sqrt();
            deviation * (count as f64).sqrt() / (count - 2 * trim) as f64
        };
        Self {
            ns: kept.iter().sum::<f64>() / count.max(1) as f64,
            error_ns: (count > 1).then(error),
        }
    }

    fn of_steps(steps: &StepTimes) -> Self {
        let total: f64 = steps.spans.iter().map(|span| span.steps as f64).sum();
        let count = steps.spans.len().min(BLOCKS);
        let (mut sums, mut passed) = (vec![(0.0, 0.0); count], 0.0);
        for span in &steps.spans {
            let (time, steps) =
                &mut sums[((passed * count as f64 / total) as usize).min(count - 1)];
            *time += span.step_ns * span.steps as f64;
            *steps += span.steps as f64;
            passed += span.steps as f64;
        }
        let used = sums.iter().filter(|sum| sum.1 > 0.0);
        Self::of_blocks(&used.map(|(time, steps)| time / steps).collect::<Vec<_>>())
    }

    /// By how much two estimates may differ by chance.
    fn noise_ns(self, other: Self) -> Option<f64> {
        Some(SIGMAS * self.error_ns?.hypot(other.error_ns?))
    }
}

/// What tells one row from another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// The op.
    pub op: OpKind,
    /// The source's own name for it, if it is of no known kind.
    pub name: Option<Arc<str>>,
    /// Its size class.
    pub size: Option<SizeClass>,
    /// The library's tag.
    pub tag: Option<Arc<str>>,
    /// The function that called it.
    pub function: Option<Arc<str>>,
    /// That function's file, without its folder, which differs between checkouts.
    pub file: Option<Arc<str>>,
    /// The line, or 0.
    pub line: u32,
}

/// One run's figures for a row: on the mean rank, in a step or else in all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Side {
    /// Their size class, which differs from the row's where the earlier run sent other sizes.
    pub size: Option<SizeClass>,
    /// How many ops.
    pub ops: f64,
    /// The work that leads up to them.
    pub work_ns: f64,
    /// The time in them.
    pub in_op_ns: f64,
    /// The part of that spent waiting.
    pub wait_ns: f64,
    blocks: Vec<f64>,
}

/// The calls of one site, op and size in both runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// Which they are, as the later run has it.
    pub key: Key,
    /// Before and after. A run that lacks them has zeros.
    pub sides: [Side; 2],
    /// How much the time in them and the work before them grew.
    pub change_ns: f64,
    /// Whether that is beyond the noise, where the noise is known.
    pub significant: Option<bool>,
}

/// Two runs side by side.
#[derive(Clone, Debug, PartialEq)]
pub struct Comparison {
    /// Before and after.
    pub timings: [Timing; 2],
    /// Both runs have steps, and those are alike. If not, their whole times are compared.
    pub per_step: bool,
    /// The step times, or the whole times.
    pub times: [Estimate; 2],
    /// After over before; `None` if a run has no times.
    pub ratio: Option<f64>,
    /// By what share of the time before they may differ by chance.
    pub noise: Option<f64>,
    /// The later run is slower by more than the threshold, and by more than the noise.
    pub regressed: bool,
    /// The largest change first.
    pub rows: Vec<Row>,
}

/// `threshold` is a share of the earlier run's time.
pub fn compare(before: &Job, after: &Job, threshold: f64) -> Comparison {
    let timings = [before, after].map(|job| Timing::of(&Matching::new(job)));
    let per_step = have_like_steps(&timings);
    let times = timings.each_ref().map(|timing| match &timing.steps {
        Some(steps) if per_step => Estimate::of_steps(steps),
        _ => Estimate { ns: whole_ns(timing), error_ns: None },
    });
    let ratio = (times[0].ns > 0.0 && times[1].ns > 0.0).then(|| times[1].ns / times[0].ns);
    let noise = ratio.and(times[0].noise_ns(times[1])).map(|ns| ns / times[0].ns);
    let regressed = ratio.is_some_and(|ratio| ratio - 1.0 > threshold.max(noise.unwrap_or(0.0)));
    let rows = rows(sides(before, &timings[0], per_step), sides(after, &timings[1], per_step));
    Comparison { timings, per_step, times, ratio, noise, regressed, rows }
}

/// The time covered leaves out the steps at either end, which matters where steps are few.
fn whole_ns(timing: &Timing) -> f64 {
    let of_steps = |steps: &StepTimes| Estimate::of_steps(steps).ns * steps.count as f64;
    timing.steps.as_ref().map_or(0.0, of_steps).max(timing.split.covered_ns)
}

/// Steps that were found from the ops are not alike if one run has far fewer of them, and each has
/// far more ops: the same work was then cut at another of its periods.
fn have_like_steps(timings: &[Timing; 2]) -> bool {
    let [Some(before), Some(after)] = timings.each_ref().map(|timing| timing.steps.as_ref()) else {
        return false;
    };
    let [ops_before, ops_after] = timings.each_ref().map(|timing| {
        let ops = timing.split.calls.iter().map(|call| call.ops).sum::<f64>();
        Some(ops).filter(|_| timing.split.per_step)
    });
    let fewer = before.count as f64 / after.count as f64;
    let longer = ops_after.zip(ops_before).map_or(1.0, |(after, before)| after / before);
    before.given && after.given || (fewer.min(longer) < UNLIKE && fewer.max(longer) > 1.0 / UNLIKE)
}

fn sides(job: &Job, timing: &Timing, per_step: bool) -> BTreeMap<Key, Side> {
    let split = &timing.split;
    let held = split.ranks.iter().map(|rank| rank.total_ns()).fold(1.0, f64::max);
    // Brings what the rings hold to a step, or to the whole run.
    let scale = match &timing.steps {
        Some(_) if per_step && split.per_step => 1.0,
        Some(steps) if per_step => steps.p50_ns / held,
        _ => whole_ns(timing) / held,
    };
    let mut sides = BTreeMap::<Key, Side>::new();
    for time in &split.calls {
        let rank = &job.ranks()[time.op.rank as usize];
        let op = &rank.ops[time.op.op as usize];
        let frame = op.call.frames().first();
        let file_name = |frame: &Frame| frame.file.rsplit('/').next().unwrap_or_default().into();
        let key = Key {
            op: op.call.kind,
            name: op.call.own_name().map(Arc::from),
            size: op_bytes(job.comm(rank.member_of(op).comm), op).map(SizeClass::of),
            tag: op.call.tag.clone(),
            function: frame.and_then(|frame| frame.function.clone()),
            file: frame.map(file_name),
            line: frame.map_or(0, |frame| frame.line),
        };
        let side =
            sides.entry(key).or_insert_with_key(|key| Side { size: key.size, ..Side::default() });
        side.ops += scale * time.ops;
        side.work_ns += scale * time.work_ns;
        side.in_op_ns += scale * (time.wait_ns + time.transfer_ns);
        side.wait_ns += scale * time.wait_ns;
        side.blocks.resize(if per_step { time.blocks.len() } else { 0 }, 0.0);
        side.blocks.iter_mut().zip(&time.blocks).for_each(|(sum, block)| *sum += block);
    }
    sides
}

fn rows(before: BTreeMap<Key, Side>, after: BTreeMap<Key, Side>) -> Vec<Row> {
    // An edit moves lines and a build moves addresses, so the calls of one function pair up in
    // their order if both runs have equally many.
    let mut by_function = BTreeMap::<Key, [Vec<(Key, Side)>; 2]>::new();
    for (run, sides) in [before, after].into_iter().enumerate() {
        for (key, side) in sides {
            let binary = key.file.as_deref().map(|file| file.split("+0x").next().unwrap_or(file));
            let loose = Key { file: binary.map(Arc::from), line: 0, ..key.clone() };
            by_function.entry(loose).or_default()[run].push((key, side));
        }
    }
    let mut paired = BTreeMap::<Key, [Side; 2]>::new();
    for [mut before, after] in by_function.into_values() {
        if before.len() == after.len() {
            before.iter_mut().zip(&after).for_each(|(old, new)| old.0 = new.0.clone());
        }
        for (run, sides) in [before, after].into_iter().enumerate() {
            sides.into_iter().for_each(|(key, side)| paired.entry(key).or_default()[run] = side);
        }
    }
    pair_resized(&mut paired);
    let row = |(key, sides): (Key, [Side; 2])| {
        let [before, after] = sides.each_ref().map(|side| side.work_ns + side.in_op_ns);
        let [early, late] = sides.each_ref().map(|side| match side.ops > 0.0 {
            true => Estimate::of_blocks(&side.blocks),
            false => Estimate { ns: 0.0, error_ns: Some(0.0) },
        });
        let significant = early.noise_ns(late).map(|noise| (late.ns - early.ns).abs() > noise);
        Row { key, sides, change_ns: after - before, significant }
    };
    let mut rows: Vec<Row> = paired.into_iter().map(row).collect();
    rows.sort_by(|a, b| b.change_ns.abs().total_cmp(&a.change_ns.abs()));
    rows
}

/// Joins the rows of a call whose size changed, if each run has equally many sizes of its own there.
fn pair_resized(rows: &mut BTreeMap<Key, [Side; 2]>) {
    let mut only_in = BTreeMap::<Key, [Vec<Key>; 2]>::new();
    for (key, sides) in &*rows {
        if let Some(lacking) = sides.iter().position(|side| side.ops == 0.0) {
            only_in.entry(Key { size: None, ..key.clone() }).or_default()[1 - lacking]
                .push(key.clone());
        }
    }
    for [before, after] in only_in.into_values().filter(|[one, other]| one.len() == other.len()) {
        for (old, new) in before.iter().zip(after) {
            let [earlier, _] = rows.remove(old).unwrap_or_default();
            rows.entry(new).or_default()[0] = earlier;
        }
    }
}
