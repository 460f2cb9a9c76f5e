//! How long a job's steps take, where their time goes, who slows them and since when.
//!
//! | Module | Question |
//! |---|---|
//! | `clocks`, `arrivals` | When did each op run on one time line, and whom did it need? |
//! | `timeline` | Which of a rank's time is its own work, waiting, or transfer? |
//! | `steps`, `period` | Which step is each op in? |
//! | `kinds`, `stages` | Which calls and ranks do the same job? |
//! | `split` | Where does the time go? |
//! | `table` | How much did each rank work in each step of the whole run? |
//! | `suspects`, `cores`, `onset` | Who works longer than the rest, and since when? |
//! | `replay`, `even`, `culprits`, `losses` | What would it save if they did not? |
//! | `findings`, `apparent` | How is it said? |
//!
//! A `rank: usize` is an index into [`Job::ranks`](collscope_model::Job::ranks).

mod apparent;
mod arrivals;
mod clocks;
mod cores;
mod culprits;
mod even;
mod findings;
mod kinds;
mod losses;
pub(crate) mod numbers;
mod onset;
mod period;
mod replay;
mod split;
mod stages;
mod steps;
mod suspects;
mod table;
mod timeline;

use std::ops::Range;

use collscope_model::job::Unwatched;

pub use culprits::{Culprit, Kind};
pub use findings::Saving;
pub use losses::{Loss, Pattern};
pub use split::{BLOCKS, CallTime, RankTime, Split};
pub use stages::Place;
pub use table::Span;

use crate::matching::Matching;
use crate::threads::Threads;
use arrivals::{Arrivals, Coverage};
use even::Even;
use kinds::{CallKind, CallKinds};
use numbers::{share, weighted_quantile};
use replay::{Outcome, Replay};
use stages::Roles;
use steps::{Origin, Steps};
use suspects::Baselines;
use table::Table;
use timeline::{Segment, Timeline};

/// The share of the step time that a culprit, or any other loss, must cost to be named.
const THRESHOLD: f64 = 0.10;
/// What a short run must have lost to count.
const SIGNIFICANT_NS: f64 = 50e6;
/// A replay of the recorded times that is further than this from them is not believed.
const FIDELITY: f64 = 0.05;

/// What the times of a job's ops say.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timing {
    /// Its steps, if it gives them or they can be found.
    pub steps: Option<StepTimes>,
    /// Where their time goes.
    pub split: Split,
    /// The step time over what it would be with even ranks and steady transfers: 1 or more.
    pub slowdown: Option<f64>,
    /// The ranks that keep the others waiting, the costliest first.
    pub culprits: Vec<Culprit>,
    /// What is lost with no culprit.
    pub losses: Vec<Loss>,
    /// When the job turned slower.
    pub onset: Option<Onset>,
}

/// A job's steps.
#[derive(Clone, Debug, PartialEq)]
pub struct StepTimes {
    /// The job gave them. If not, they are the period of its ops.
    pub given: bool,
    /// How many one rank made.
    pub count: u64,
    /// The median step time, in nanoseconds.
    pub p50_ns: f64,
    /// The time within which 99% of the steps ended.
    pub p99_ns: f64,
    /// All but the first step, in order.
    pub spans: Vec<Span>,
}

/// A lasting rise in step time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Onset {
    /// The first slow step.
    pub step: u64,
    /// The mean step time before it and from it on, in nanoseconds.
    pub step_ns: [f64; 2],
    /// The part of those that the mean rank spent in ops.
    pub in_ops_ns: [f64; 2],
}

/// What the later modules work on.
struct Study<'a> {
    matching: &'a Matching<'a>,
    arrivals: Arrivals<'a>,
    lines: Vec<Timeline>,
    kinds: Vec<CallKind>,
    threads: Threads,
    steps: Steps,
    roles: Roles,
    table: Table,
}

impl Timing {
    /// Examines a job, in time linear in its ops.
    pub fn of(matching: &Matching) -> Self {
        let Some(study) = Study::new(matching) else { return Self::default() };
        let mut timing = Self { steps: study.step_times(), ..Self::default() };
        timing.split = study.threads.join(|| Split::of(&study), || timing.explain(&study)).0;
        timing.onset = study.onset(&timing.culprits);
        timing
    }

    fn explain(&mut self, study: &Study) {
        let Study { lines, steps, roles, table, arrivals, .. } = study;
        if steps.ranks.len() < 2 || table.columns.is_empty() || !arrivals.any_shared() {
            return;
        }
        // A wait inside an op that was not timed would pass for the rank's own work.
        let mut members = study.matching.job.ranks().iter().flat_map(|rank| &rank.members);
        if members.any(|member| member.unwatched > Some(Unwatched::LeftAtOnce)) {
            return;
        }
        let window = &steps.window;
        let can_replay = arrivals.coverage == Coverage::Full && !window.is_empty();
        let replay_recorded = || {
            let replay = Replay::new(lines, &arrivals.all, steps.numbers.len() + 2);
            let recorded = replay.run(|_, _, one| one.work, |_, _, one| one.transfer);
            study.is_faithful(&recorded).then_some((replay, recorded))
        };
        let prepare = || {
            let even = can_replay.then(|| Even::new(lines, &study.kinds, steps, roles));
            (even, Baselines::new(table, roles, arrivals.coverage.weight()))
        };
        let (replay, (even, baselines)) =
            study.threads.join(|| can_replay.then(replay_recorded).flatten(), prepare);
        let replay = replay.as_ref().map(|(replay, recorded)| (replay, recorded));
        let culprits = || culprits::find(study, &baselines, replay);
        let Some(((replay, recorded), even)) = replay.zip(even) else {
            self.culprits = culprits();
            return;
        };

        let time = |across_roles: bool, steady: bool| {
            let work = |rank, at, one: &Segment| even.work(rank, at, one, across_roles);
            let transfer = |rank, at, one: &Segment| match steady {
                true => even.transfer(rank, at, one),
                false => one.transfer,
            };
            replay.run(work, transfer).time(window)
        };
        let even_out = || {
            // Some roles, such as a coordinator's, cannot take on work without holding up the rest.
            let across = (roles.members.len() > 1).then(|| (time(true, true), true));
            let within = (time(false, true), false);
            across.filter(|across| across.0 < within.0).unwrap_or(within)
        };
        let (ideal, across_roles);
        (self.culprits, (ideal, across_roles)) = study.threads.join(culprits, even_out);
        let real = recorded.time(window);
        self.slowdown = (ideal > 0.0).then(|| (real / ideal).max(1.0));

        let notable = |lost: f64| lost >= (THRESHOLD * real).max(SIGNIFICANT_NS);
        if notable(real - ideal) {
            let even_work = time(across_roles, false);
            let loss = |lost, pattern| Loss { pattern, share: share(lost, real) };
            // A heavy stage says nothing of how its replicas differ.
            let unexplained = match &self.culprits[..] {
                [] => real - even_work,
                [Culprit { kind: Kind::Stages(_), .. }] => real - time(false, false),
                _ => 0.0,
            };
            if notable(unexplained) {
                self.losses.push(loss(unexplained, losses::uneven_work(study, &baselines)));
            }
            let lost = even_work.min(real) - ideal;
            let transfers = notable(lost).then(|| losses::slow_transfers(study, &even));
            self.losses.extend(transfers.flatten().map(|pattern| loss(lost, pattern)));
        }
    }
}

impl<'a> Study<'a> {
    fn new(matching: &'a Matching<'a>) -> Option<Self> {
        let (job, kinds) = (matching.job, CallKinds::default());
        let threads = Threads::for_job(job);
        let (arrivals, intervals) = Arrivals::new(matching, &kinds, threads);
        let kinds = kinds.into_list();
        let mut lines = threads.map(intervals, &|intervals| Timeline::new(&intervals, &arrivals));
        lines.iter().find(|line| !line.segments.is_empty())?;
        let steps = Steps::find(job, &mut lines, &kinds, arrivals.all.len());
        let (roles, table) = threads.join(
            || Roles::new(matching, &lines, &kinds, &steps),
            || Table::new(job, &lines, &steps),
        );
        Some(Self { matching, arrivals, lines, kinds, threads, steps, roles, table })
    }

    /// The steps of some columns that the timelines hold.
    fn held_steps(&self, columns: Range<usize>) -> Range<u32> {
        let mut held = self.table.held[columns].iter().filter(|steps| !steps.is_empty());
        held.next().map_or(0..0, |first| first.start..self.steps.window.end)
    }

    fn is_faithful(&self, recorded: &Outcome) -> bool {
        let Range { start, end } = self.steps.window;
        let last_to_finish = |step: u32| {
            let lines = self.lines.iter().map(|line| (line, line.during(0..step)));
            let lines = lines.filter(|(_, done)| !done.is_empty());
            let ends = lines
                .map(|(line, done)| line.start + done.iter().map(Segment::length).sum::<f64>());
            ends.fold(f64::MIN, f64::max)
        };
        let real = last_to_finish(end) - last_to_finish(start);
        real > 0.0 && (recorded.time(&(start..end)) - real).abs() <= FIDELITY * real
    }

    fn step_times(&self) -> Option<StepTimes> {
        let Self { table, steps, .. } = self;
        let last = table.columns.last().filter(|_| table.has_steps)?;
        let from_history = table.columns.iter().zip(&table.held).filter(|one| one.1.is_empty());
        let mut times: Vec<(f64, f64)> =
            from_history.map(|(column, _)| (column.step_ns, column.steps as f64)).collect();
        let held = self.held_steps(0..table.columns.len());
        let count = match steps.numbers.last().filter(|_| !held.is_empty()) {
            Some(_) if times.is_empty() => steps.numbers.len() as u64,
            Some(last) if steps.origin == Origin::Period => last + 1,
            Some(last) => last.saturating_sub(table.first_step) / table.stride + 1,
            None => last.first + last.steps + 1 - table.first_step,
        };
        let segments = self.lines[steps.reference].during(held.clone());
        let each = segments.chunk_by(|a, b| a.step == b.step);
        times.extend(each.map(|step| (step.iter().map(Segment::length).sum(), 1.0)));
        let [p50_ns, p99_ns] = [0.5, 0.99].map(|part| weighted_quantile(times.clone(), part));
        let given = steps.origin == Origin::Given || held.is_empty();
        Some(StepTimes { given, count, p50_ns, p99_ns, spans: table.columns.clone() })
    }

    fn onset(&self, culprits: &[Culprit]) -> Option<Onset> {
        let table = Some(&self.table).filter(|table| table.has_steps)?;
        let times: Vec<f64> = table.columns.iter().map(|column| column.step_ns).collect();
        let of_all = || Some(onset::step_of(table, &times, onset::slower_steps(table, &times)?));
        let step = culprits.iter().find_map(|culprit| culprit.onset_step).or_else(of_all)?;
        let split = table.columns.partition_point(|column| column.first < step);
        let parts = [0..split, split..times.len()];
        let in_ops = |columns| table.mean(columns, |at| table.columns[at].in_ops_ns);
        Some(Onset {
            step,
            step_ns: parts.clone().map(|part| table.step_ns(part)),
            in_ops_ns: parts.map(in_ops),
        })
    }
}
