//! Time and bandwidth per op and size, from all ranks' tallies.

use std::collections::{BTreeMap, BTreeSet};

use collscope_model::{OpKind, SizeClass};
use serde::Serialize;

use crate::program::Timed;
use crate::run::{Outcome, Tally};

/// An op with more sizes than this has a row for each power of two.
const MOST_SIZES: usize = 24;

#[derive(Debug, Serialize)]
pub struct Row {
    pub op: &'static str,
    pub algo: String,
    /// The communicator's.
    pub ranks: u32,
    /// Each call then has the time of its whole group.
    pub grouped: bool,
    /// The mean, if `mixed_sizes`.
    pub bytes: u64,
    pub mixed_sizes: bool,
    /// On the rank that made most.
    pub calls: u64,
    pub time_us: f64,
    pub algbw_gbs: f64,
    pub busbw_gbs: f64,
    pub recorded_time_us: Option<f64>,
    pub recorded_algbw_gbs: Option<f64>,
    pub recorded_busbw_gbs: Option<f64>,
    pub wrong: u64,
}

#[derive(Default)]
struct Sum {
    sizes: BTreeSet<u64>,
    calls: BTreeMap<usize, u64>,
    /// The calls and their time, and their bytes.
    replayed: (Timed, f64),
    recorded: (Timed, f64),
    wrong: u64,
}

pub fn rows(outcomes: &[Outcome]) -> Vec<Row> {
    let tallies = || {
        let ranks = outcomes.iter().enumerate();
        ranks.flat_map(|(rank, outcome)| outcome.tallies.iter().map(move |tally| (rank, tally)))
    };
    let mut sizes: BTreeMap<OpKind, BTreeSet<u64>> = BTreeMap::new();
    for (_, tally) in tallies() {
        sizes.entry(tally.kind).or_default().insert(tally.bytes);
    }
    let mut sums: BTreeMap<_, Sum> = BTreeMap::new();
    for (rank, tally) in tallies() {
        let &Tally { kind, ranks, grouped, bytes, .. } = tally;
        let size =
            if sizes[&kind].len() > MOST_SIZES { SizeClass::of(bytes).max_bytes() } else { bytes };
        let sum = sums.entry((kind, ranks, grouped, size, &tally.algo)).or_default();
        for (sum, more) in
            [(&mut sum.replayed, tally.replayed), (&mut sum.recorded, tally.recorded)]
        {
            sum.0.add(more.calls, more.ns);
            sum.1 += bytes as f64 * more.calls as f64;
        }
        sum.sizes.insert(bytes);
        *sum.calls.entry(rank).or_default() += tally.replayed.calls;
        sum.wrong += tally.wrong;
    }
    let row = |((kind, ranks, grouped, _, algo), sum): ((OpKind, u32, bool, u64, &String), Sum)| {
        let time_us = |(timed, _): (Timed, f64)| Some(timed.mean_ns()? / 1e3);
        let algbw = |(timed, bytes): (Timed, f64)| (timed.ns > 0).then(|| bytes / timed.ns as f64);
        let busbw = |sum| Some(algbw(sum)? * kind.bus_factor(ranks));
        Row {
            op: kind.name(),
            algo: algo.clone(),
            ranks,
            grouped,
            bytes: (sum.replayed.1 / sum.replayed.0.calls as f64).round() as u64,
            mixed_sizes: sum.sizes.len() > 1,
            calls: sum.calls.into_values().max().unwrap_or(0),
            time_us: time_us(sum.replayed).unwrap_or(0.0),
            algbw_gbs: algbw(sum.replayed).unwrap_or(0.0),
            busbw_gbs: busbw(sum.replayed).unwrap_or(0.0),
            recorded_time_us: time_us(sum.recorded),
            recorded_algbw_gbs: algbw(sum.recorded),
            recorded_busbw_gbs: busbw(sum.recorded),
            wrong: sum.wrong,
        }
    };
    sums.into_iter().map(row).collect()
}
