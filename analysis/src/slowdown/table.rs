//! Each rank's own work over the whole run: first from its history, then from its ops.

use std::ops::Range;

use collscope_model::Job;
use collscope_model::job::{Mark, Rank};

use super::numbers::{median, share};
use super::steps::{Origin, Steps};
use super::timeline::Timeline;

/// More steps than this share columns, in each of the two parts.
const MOST_COLUMNS: usize = 1024;
/// A history without steps has marks anywhere in a step. A column spans this many, to even that out.
const MARKS_PER_COLUMN: usize = 3;

/// One step, or a few in a row.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    /// The number of its first step.
    pub first: u64,
    /// How many steps it has.
    pub steps: u64,
    /// The time of each, in nanoseconds: the mean over its steps, on the median rank.
    pub step_ns: f64,
    /// The part of that which the mean rank spent in ops.
    pub in_ops_ns: f64,
}

#[derive(Default)]
pub(super) struct Table {
    pub columns: Vec<Span>,
    /// For each column, the steps of the timelines that it covers; none if it is from the history.
    pub held: Vec<Range<u32>>,
    /// By rank and column: its own work in a step. Empty for a rank that takes no part.
    pub work: Vec<Vec<f32>>,
    /// The first step that anything is known of.
    pub first_step: u64,
    /// How far apart the numbers of two steps in a row are.
    pub stride: u64,
    /// The columns are steps, and not slices of a run that has none.
    pub has_steps: bool,
    /// Some times come from a sample of the ops.
    pub estimated: bool,
}

/// A rank's time and its time in ops, both since its first op, as a step began.
type Point = (f64, [f64; 2]);

impl Table {
    pub fn new(job: &Job, lines: &[Timeline], steps: &Steps) -> Self {
        let numbers = steps.numbers.windows(2).map(|pair| (pair[1] - pair[0]) as f64);
        let mut table = Self {
            work: vec![Vec::new(); lines.len()],
            first_step: steps.numbers.first().copied().unwrap_or(0),
            stride: (median(numbers) as u64).max(1),
            has_steps: steps.origin != Origin::Slices,
            ..Self::default()
        };
        let stated = |&rank: &usize| stated_points(&job.ranks()[rank].history);
        let everyone: Vec<usize> = (0..lines.len()).collect();
        if steps.origin != Origin::Given && stated(&steps.reference).len() > 3 {
            // The rings are shorter than a few steps.
            let points: Vec<_> = everyone.iter().map(stated).collect();
            (table.stride, table.has_steps) = (1, true);
            table.add_history(job, &everyone, &points, None, 1);
            if !table.columns.is_empty() {
                return table;
            }
            table.has_steps = steps.origin != Origin::Slices;
        }
        if steps.window.is_empty() {
            return table;
        }
        let until = Some(steps.number(steps.window.start));
        let (points, marks): (Vec<_>, _) = match steps.origin {
            Origin::Given => (steps.ranks.iter().map(stated).collect(), 1),
            Origin::Period => {
                let counted =
                    |&rank: &usize| counted_points(&job.ranks()[rank], &lines[rank], steps);
                (steps.ranks.iter().map(counted).collect(), MARKS_PER_COLUMN)
            }
            Origin::Slices => (Vec::new(), 1),
        };
        table.add_history(job, &steps.ranks, &points, until, marks);
        table.add_timelines(lines, steps);
        table
    }

    /// `points` are those of `ranks`. A column spans at least `marks` of them.
    fn add_history(
        &mut self,
        job: &Job,
        ranks: &[usize],
        points: &[Vec<Point>],
        until: Option<u64>,
        marks: usize,
    ) {
        let ends = points.iter().map(|points| Some((points.first()?.0, points.last()?.0)));
        let Some(ends) = ends.collect::<Option<Vec<_>>>().filter(|ends| !ends.is_empty()) else {
            return;
        };
        let earliest = ends.iter().map(|ends| ends.0).fold(0.0, f64::max).round() as u64;
        let latest = ends.iter().map(|ends| ends.1).fold(f64::from(u32::MAX), f64::min) as u64;
        let (start, end) =
            (earliest.saturating_add(self.stride), until.unwrap_or(latest).min(latest));
        if start >= end {
            return;
        }
        let reference = &points[0];
        let between = median(reference.windows(2).map(|pair| pair[1].0 - pair[0].0)) * marks as f64;
        let width = (between as u64).max((end - start).div_ceil(MOST_COLUMNS as u64));
        let width = width.max(1).next_multiple_of(self.stride);
        self.first_step = earliest;
        self.estimated =
            ranks.iter().any(|&rank| job.ranks()[rank].history.iter().any(|m| m.estimated));
        for first in (start..end).step_by(width as usize) {
            let next = (first + width).min(end);
            let steps = (next - first).div_ceil(self.stride);
            let times = points.iter().map(|points| {
                let (from, to) =
                    (interpolate(points, first as f64), interpolate(points, next as f64));
                [0, 1].map(|part| (to[part] - from[part]).max(0.0))
            });
            self.push(first, steps, 0..0, ranks, times.collect());
        }
    }

    fn add_timelines(&mut self, lines: &[Timeline], steps: &Steps) {
        let Range { start, end } = steps.window;
        let width = steps.window.len().div_ceil(MOST_COLUMNS) as u32;
        let mut times =
            vec![vec![[0.0; 2]; steps.ranks.len()]; (end - start).div_ceil(width) as usize];
        for (nth, &rank) in steps.ranks.iter().enumerate() {
            for segment in lines[rank].during(start..end) {
                let [all, in_ops] = &mut times[((segment.step - start) / width) as usize][nth];
                *all += segment.length();
                *in_ops += f64::from(segment.wait + segment.transfer);
            }
        }
        for (first, times) in (start..end).step_by(width as usize).zip(times) {
            let held = first..(first + width).min(end);
            self.push(steps.number(first), held.len() as u64, held, &steps.ranks, times);
        }
    }

    fn push(
        &mut self,
        first: u64,
        steps: u64,
        held: Range<u32>,
        ranks: &[usize],
        times: Vec<[f64; 2]>,
    ) {
        let step_ns = median(times.iter().map(|time| time[0])) / steps as f64;
        let [all, in_ops] = [0, 1].map(|part| times.iter().map(|time| time[part]).sum::<f64>());
        let in_ops_ns = step_ns * share(in_ops, all).min(1.0);
        for (&rank, [all, in_ops]) in ranks.iter().zip(times) {
            self.work[rank].push(((all - in_ops).max(0.0) / steps as f64) as f32);
        }
        self.columns.push(Span { first, steps, step_ns, in_ops_ns });
        self.held.push(held);
    }

    /// The sum over the steps of some columns of a figure that each has for one step.
    pub fn total(&self, columns: Range<usize>, per_step: impl Fn(usize) -> f64) -> f64 {
        columns.map(|at| per_step(at) * self.columns[at].steps as f64).sum()
    }

    /// The mean of such a figure.
    pub fn mean(&self, columns: Range<usize>, per_step: impl Fn(usize) -> f64) -> f64 {
        share(self.total(columns.clone(), per_step), self.total(columns, |_| 1.0))
    }

    /// The mean step time.
    pub fn step_ns(&self, columns: Range<usize>) -> f64 {
        self.mean(columns, |at| self.columns[at].step_ns)
    }
}

fn point(step: f64, mark: &Mark, first: &Mark) -> Point {
    (step, [mark.time.since(first.time) as f64, mark.in_ops_ns as f64])
}

/// The marks at which a step that the job gave began.
fn stated_points(marks: &[Mark]) -> Vec<Point> {
    let stated = marks.iter().filter_map(|mark| Some(point(mark.step? as f64, mark, &marks[0])));
    let points: Vec<Point> = stated.collect();
    if points.is_sorted_by(|a, b| a.0 < b.0) { points } else { Vec::new() }
}

/// All marks, each at the step that its count of ops amounts to.
fn counted_points(record: &Rank, line: &Timeline, steps: &Steps) -> Vec<Point> {
    let (marks, window) = (&record.history, steps.window.clone());
    let Some(latest) = marks.last() else { return Vec::new() };
    let ended = |steps| line.during(steps).iter().filter(|segment| segment.ends);
    let per_step = ended(window.clone()).count() as f64 / window.len() as f64;
    let counted = ended(window.start..u32::MAX)
        .filter(|segment| record.ops[segment.op as usize].end <= Some(latest.time));
    let before_window = latest.ops as f64 - counted.count() as f64;
    let step = |mark: &Mark| {
        steps.number(window.start) as f64 + (mark.ops as f64 - before_window) / per_step.max(1e-3)
    };
    marks.iter().map(|mark| point(step(mark), mark, &marks[0])).collect()
}

fn interpolate(points: &[Point], step: f64) -> [f64; 2] {
    let next = points.partition_point(|point| point.0 < step).min(points.len() - 1);
    let (from, to) = (points[next.saturating_sub(1)], points[next]);
    let part = share(step - from.0, to.0 - from.0).min(1.0);
    [0, 1].map(|at| from.1[at] + part * (to.1[at] - from.1[at]))
}
