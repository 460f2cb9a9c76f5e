//! Where the time goes: by rank, by call, and in all.

use std::ops::Range;

use super::numbers::share;
use super::steps::Origin;
use super::{Place, Study};
use crate::matching::OpRef;

/// A run is cut into this many blocks of steps, whose scatter is its noise.
pub const BLOCKS: usize = 10;

/// One rank's time, in nanoseconds: in a mean step, or in all if the job has no steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RankTime {
    /// The global rank.
    pub rank: u32,
    /// Its place in a pipeline.
    pub place: Option<Place>,
    /// Outside any op.
    pub work_ns: f64,
    /// In an op, until the last peer that it needed had come.
    pub wait_ns: f64,
    /// In an op, after that.
    pub transfer_ns: f64,
}

impl RankTime {
    /// All three parts.
    pub fn total_ns(&self) -> f64 {
        self.work_ns + self.wait_ns + self.transfer_ns
    }
}

/// The same for the calls of one site, op and size class, on the mean rank.
#[derive(Clone, Debug, PartialEq)]
pub struct CallTime {
    /// One of them.
    pub op: OpRef,
    /// How many there are.
    pub ops: f64,
    /// The work that leads up to them.
    pub work_ns: f64,
    /// Their waiting.
    pub wait_ns: f64,
    /// Their transfers.
    pub transfer_ns: f64,
    /// The sum of those three in each block of steps. Empty if the job has no steps.
    pub blocks: Vec<f64>,
}

/// How the time that the ops cover divides.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Split {
    /// The ranks that have ops.
    pub ranks: Vec<RankTime>,
    /// The calls.
    pub calls: Vec<CallTime>,
    /// The times of ranks and calls are those of one step.
    pub per_step: bool,
    /// The time from the first op to the last, on the rank with the longest.
    pub covered_ns: f64,
    /// The time that ranks were blocked in ops, over the time covered.
    pub communication_share: Option<f64>,
    /// The part of that which they spent waiting for a late peer.
    pub wait_share: Option<f64>,
    /// The shares come from a sample of the ops.
    pub estimated: bool,
    /// Ops ran beside the ranks' work, so shares and savings are upper bounds.
    pub overlapped: bool,
}

impl Split {
    pub(super) fn of(study: &Study) -> Self {
        let Study { steps, table, arrivals, .. } = study;
        let weight = arrivals.coverage.weight();
        let per_step = steps.origin != Origin::Slices && !steps.window.is_empty();
        let (window, count) =
            if per_step { (steps.window.clone(), steps.window.len()) } else { (0..u32::MAX, 1) };
        let blocks = if per_step { count.min(BLOCKS) } else { 0 };
        let block_of = |step: u32| (step - window.start) as usize * blocks / count;
        let mut calls: Vec<Option<CallTime>> = vec![None; study.kinds.len()];
        let (mut split, mut beside_ops) = (Self { per_step, ..Self::default() }, 0.0);
        for (rank, record) in study.matching.job.ranks().iter().enumerate() {
            let (mut parts, mut open) = ([0.0; 3], 0);
            for segment in study.lines[rank].during(window.clone()) {
                let in_op = [segment.wait, segment.transfer].map(f64::from);
                // The ops that were not timed lie in what looks like work.
                let work = f64::from(segment.work) - (weight - 1.0) * (in_op[0] + in_op[1]);
                let own = [work, weight * in_op[0], weight * in_op[1]];
                (0..3).for_each(|part| parts[part] += own[part]);
                let call = calls[segment.kind as usize].get_or_insert_with(|| CallTime {
                    op: OpRef { rank: rank as u32, op: segment.op },
                    ops: 0.0,
                    work_ns: 0.0,
                    wait_ns: 0.0,
                    transfer_ns: 0.0,
                    blocks: vec![0.0; blocks],
                });
                call.add(f64::from(segment.begins), own, block_of(segment.step));
                // Under MPI's rules the record says when the rank really blocked.
                let comm = || record.member_of(&record.ops[segment.op as usize]).comm;
                if open > 0 && !study.matching.job.comm(comm()).mpi_rules {
                    beside_ops += work;
                }
                open = (open + i32::from(segment.begins) - i32::from(segment.ends)).max(0);
            }
            let [work_ns, wait_ns, transfer_ns] = parts.map(|ns| ns.max(0.0) / count as f64);
            let (rank, place) = (record.rank, study.roles.places[rank]);
            let time = RankTime { rank, place, work_ns, wait_ns, transfer_ns };
            split.ranks.extend(Some(time).filter(|time| time.total_ns() > 0.0));
            let remembered = record.history.first().zip(record.history.last());
            let remembered = remembered.map_or(0, |(first, last)| last.time.since(first.time));
            split.covered_ns = split.covered_ns.max(parts.iter().sum()).max(remembered as f64);
        }

        let mut block_steps = vec![0.0; blocks];
        window
            .clone()
            .take(count * blocks.min(1))
            .for_each(|step| block_steps[block_of(step)] += 1.0);
        let ranks = split.ranks.len().max(1) as f64;
        let mean = |call: CallTime| call.per_step_and_rank(count as f64, &block_steps, ranks);
        split.calls = calls.into_iter().flatten().map(mean).collect();

        let sum = |part: fn(&RankTime) -> f64| split.ranks.iter().map(part).sum::<f64>();
        let (all, work, wait) = (sum(RankTime::total_ns), sum(|r| r.work_ns), sum(|r| r.wait_ns));
        if arrivals.coverage != super::Coverage::Untimed && all > 0.0 {
            let whole_run = share_of_whole_run(study).filter(|_| weight == 1.0);
            split.communication_share = whole_run.or(Some(share(all - work, all)));
            split.wait_share = arrivals.any_shared().then(|| share(wait, all - work).min(1.0));
            split.overlapped = 10.0 * beside_ops > work * count as f64;
            let mut marks =
                study.matching.job.ranks().iter().filter_map(|rank| rank.history.last());
            let missed = table.estimated || marks.any(|mark| mark.estimated);
            split.estimated = weight > 1.0 || (whole_run.is_some() && missed);
        }
        split
    }
}

impl CallTime {
    fn add(&mut self, ops: f64, [work, wait, transfer]: [f64; 3], block: usize) {
        self.ops += ops;
        self.work_ns += work;
        self.wait_ns += wait;
        self.transfer_ns += transfer;
        if let Some(block) = self.blocks.get_mut(block) {
            *block += work + wait + transfer;
        }
    }

    fn per_step_and_rank(mut self, steps: f64, block_steps: &[f64], ranks: f64) -> Self {
        for sum in [&mut self.ops, &mut self.work_ns, &mut self.wait_ns, &mut self.transfer_ns] {
            *sum = sum.max(0.0) / (steps * ranks);
        }
        self.blocks.iter_mut().zip(block_steps).for_each(|(sum, steps)| *sum /= steps * ranks);
        self
    }
}

/// The share of time in ops, where the histories reach further back than the ops.
fn share_of_whole_run(study: &Study) -> Option<f64> {
    let table = &study.table;
    if table.held.first().is_some_and(Range::is_empty) {
        let in_ops = table.mean(0..table.columns.len(), |at| table.columns[at].in_ops_ns);
        return Some(share(in_ops, table.step_ns(0..table.columns.len())));
    }
    let (mut in_ops, mut all) = (0.0, 0.0);
    for rank in study.matching.job.ranks().iter().filter(|_| !table.has_steps) {
        if let [first, .., last] = &rank.history[..]
            && last.ops > rank.ops.len() as u64
        {
            in_ops += last.in_ops_ns as f64;
            all += last.time.since(first.time) as f64;
        }
    }
    (all > 0.0).then(|| (in_ops / all).min(1.0))
}
