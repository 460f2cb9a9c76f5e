//! The answer that a report leads with: the step time, what it is spent on, and who slows it.

use collscope_analysis::diagnosis::Finding;
use collscope_analysis::slowdown::Timing;
use collscope_model::text::{duration, printable};
use serde::Serialize;

use super::view::View;
use super::words::{counted, percent};

/// Its field names are a promise: add to them, never rename.
#[derive(Serialize)]
pub(crate) struct Json {
    steps: Option<Steps>,
    communication_share: Option<f64>,
    wait_share: Option<f64>,
    shares_estimated: bool,
    rank_times: Vec<RankTime>,
}

#[derive(Serialize)]
struct Steps {
    count: u64,
    p50_ms: f64,
    p99_ms: f64,
    given: bool,
}

#[derive(Serialize)]
struct RankTime {
    rank: u32,
    stage: Option<u32>,
    replica: Option<u32>,
    work_ms: f64,
    wait_ms: f64,
    transfer_ms: f64,
}

pub(crate) fn millis(ns: f64) -> f64 {
    ns.round() / 1e6
}

impl From<&Timing> for Json {
    fn from(Timing { steps, split, .. }: &Timing) -> Self {
        let timed = split.ranks.iter().filter(|_| split.communication_share.is_some());
        let rank_times = timed.map(|time| RankTime {
            rank: time.rank,
            stage: time.place.map(|place| place.stage),
            replica: time.place.map(|place| place.replica),
            work_ms: millis(time.work_ns),
            wait_ms: millis(time.wait_ns),
            transfer_ms: millis(time.transfer_ns),
        });
        Self {
            steps: steps.as_ref().map(|steps| Steps {
                count: steps.count,
                p50_ms: millis(steps.p50_ns),
                p99_ms: millis(steps.p99_ns),
                given: steps.given,
            }),
            communication_share: split.communication_share,
            wait_share: split.wait_share,
            shares_estimated: split.estimated,
            rank_times: rank_times.collect(),
        }
    }
}

/// A few sentences, none if the job has no times. They are safe on a terminal.
pub fn lines(view: &View<'_>) -> Vec<String> {
    let timing = view.timing();
    let mut lines = Vec::from_iter(steps(timing).into_iter().chain(shares(timing)));
    let finding = |one: &Finding| format!("{}: {}", one.kind, printable(&one.summary));
    lines.extend(view.findings().iter().map(finding));
    lines
}

fn steps(timing: &Timing) -> Option<String> {
    let steps = timing.steps.as_ref()?;
    let [p50, p99] = [steps.p50_ns, steps.p99_ns].map(|ns| duration(ns as u64));
    let found = if steps.given { "" } else { ", found from the period of the ops" };
    Some(format!("A step takes {p50} (p99 {p99}; {}{found}).", counted(steps.count, "step")))
}

/// Such as `Ranks spend 50% of the time in communication, and 80% of that waiting for a late peer.`
pub(crate) fn shares(timing: &Timing) -> Option<String> {
    let split = &timing.split;
    let hedge = if split.overlapped { "up to " } else { "" };
    let share = percent(Some(split.communication_share?));
    let mut text = format!("Ranks spend {hedge}{share} of the time in communication");
    if split.wait_share.is_some() {
        text += &format!(", and {} of that waiting for a late peer", percent(split.wait_share));
    }
    text += if split.estimated { " (estimated from samples)." } else { "." };
    let is_pipeline = split.ranks.iter().any(|rank| rank.place.is_some());
    if is_pipeline
        && timing.slowdown.is_some()
        && timing.culprits.is_empty()
        && timing.losses.is_empty()
    {
        text += " The stages are even, so the waiting is the pipeline's bubble.";
    }
    Some(text)
}
