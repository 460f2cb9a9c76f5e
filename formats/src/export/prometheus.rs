//! Metrics in Prometheus's text format, for node_exporter's textfile collector.
//!
//! That collector reads the classic format, not the OpenMetrics that `prometheus-client` writes.
//! The number of series is bounded, and no label holds a communicator's id, which changes with each
//! restart.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};

use collscope_analysis::diagnosis::{Verdict, diagnose};
use collscope_analysis::matching::Matching;
use collscope_analysis::slowdown::{RankTime, Timing};
use collscope_analysis::stats::{Position, ProfileRow, Totals, histogram, profile};
use collscope_model::job::{Latency, Liveness};
use collscope_model::text::printable;
use collscope_model::{Job, Phase};

/// The most label sets. The rows of any more are summed in one for each op.
const MOST_LABEL_SETS: usize = 256;
/// The most ranks that have series of their own. Of more, those that wait the least do.
const MOST_RANKS: usize = 1024;
/// The step time is the median of this many of the latest.
const RECENT_STEPS: usize = 9;
const MOST_LABEL_CHARS: usize = 64;
const OVERFLOW: &str = "other";
const SIZES: [(u64, &str); 5] = [
    (1 << 10, "1KiB"),
    (1 << 15, "32KiB"),
    (1 << 20, "1MiB"),
    (1 << 25, "32MiB"),
    (1 << 30, "1GiB"),
];
/// The upper bounds of the latency buckets, in microseconds.
const BUCKETS_US: [u64; 16] = [
    1, 3, 10, 30, 100, 300, 1_000, 3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000,
    10_000_000, 60_000_000,
];

/// Writes the job's counts, latencies and state.
pub fn write(job: &Job, out: &mut impl Write) -> io::Result<()> {
    let series = series(job);
    let mut metrics = Metrics { out, name: "" };
    type Count = fn(&Totals) -> u64;
    let counters: [(&str, &str, Count); 5] = [
        ("ops_total", "Ops begun, summed over ranks.", |sum| sum.ops),
        ("op_bytes_total", "Sizes of the ops begun, summed over ranks.", |sum| sum.bytes),
        ("samples_total", "Ops that the sampling rule chose.", |sum| sum.samples),
        ("samples_forced_total", "Ops traced on request, in no histogram.", |sum| sum.forced),
        ("samples_dropped_total", "Samples lost before they were stored.", |sum| sum.dropped),
    ];
    for (name, help, count) in counters {
        metrics.family(name, "counter", help)?;
        series.iter().try_for_each(|(labels, sum)| metrics.value("", labels, count(sum)))?;
    }
    metrics.family("op_duration_seconds", "histogram", "Running time of the sampled ops.")?;
    series.iter().try_for_each(|(labels, sum)| metrics.histogram(labels, &sum.latency))?;
    metrics.family("op_phase_seconds_total", "counter", "Time of the sampled ops in a phase.")?;
    for (labels, sum) in &series {
        for &phase in Phase::ALL {
            if let Some(ns) = sum.latency.phase_ns[phase as usize] {
                metrics.value("", &format!("{labels},phase=\"{phase}\""), seconds(ns))?;
            }
        }
    }
    steps(&Timing::of(&Matching::new(job)), &mut metrics)?;
    state(job, &mut metrics)
}

/// The step time, and what each rank spends it on.
fn steps(timing: &Timing, metrics: &mut Metrics<'_, impl Write>) -> io::Result<()> {
    if let Some(steps) = &timing.steps {
        metrics.family("steps_total", "counter", "Steps that one rank has made.")?;
        metrics.value("", "", steps.count)?;
        let recent = steps.spans.iter().rev().take(RECENT_STEPS);
        let mut recent: Vec<u64> = recent.map(|span| span.step_ns as u64).collect();
        recent.sort_unstable();
        metrics.family("step_duration_seconds", "gauge", "The median time of the latest steps.")?;
        metrics.value("", "", seconds(recent[recent.len() / 2]))?;
    }
    let split = &timing.split;
    for (name, help, ratio) in [
        ("communication_ratio", "The share of time blocked in ops.", split.communication_share),
        ("slowdown_ratio", "Step time over what it would be with even ranks.", timing.slowdown),
    ] {
        if let Some(ratio) = ratio {
            metrics.family(name, "gauge", help)?;
            metrics.value("", "", ratio)?;
        }
    }

    let wait_share = |time: &RankTime| time.wait_ns / time.total_ns();
    let mut ranks: Vec<_> = split.ranks.iter().filter(|_| split.wait_share.is_some()).collect();
    ranks.sort_by(|a, b| wait_share(a).total_cmp(&wait_share(b)));
    ranks.truncate(MOST_RANKS);
    ranks.sort_by_key(|time| time.rank);
    let mut by_rank = |name, help, value: fn(&RankTime) -> f64| {
        metrics.family(name, "gauge", help)?;
        ranks
            .iter()
            .try_for_each(|&one| metrics.value("", &format!("rank=\"{}\"", one.rank), value(one)))
    };
    if split.wait_share.is_some() {
        by_rank(
            "rank_wait_ratio",
            "The share of a rank's time spent waiting for a late peer.",
            wait_share,
        )?;
    }
    if split.wait_share.is_some() && split.per_step {
        by_rank("rank_wait_seconds", "That waiting, in a mean step.", |one| {
            seconds(one.wait_ns as u64)
        })?;
        by_rank("rank_step_seconds", "A rank's mean step time.", |one| {
            seconds(one.total_ns() as u64)
        })?;
    }
    Ok(())
}

/// The gauges that an alert would watch.
fn state(job: &Job, metrics: &mut Metrics<'_, impl Write>) -> io::Result<()> {
    metrics.family("ranks", "gauge", "Ranks, by what is known of their process.")?;
    for (liveness, state) in [
        (Liveness::Alive, "alive"),
        (Liveness::Exited, "exited"),
        (Liveness::Silent, "silent"),
        (Liveness::Unknown, "unknown"),
    ] {
        let ranks = job.ranks().iter().filter(|rank| rank.liveness == liveness).count();
        metrics.value("", &format!("state=\"{state}\""), ranks)?;
    }
    let absent = (job.world_size().unwrap_or(0) as usize).saturating_sub(job.ranks().len());
    metrics.value("", "state=\"no_record\"", absent)?;

    let positions: Vec<_> = job.ranks().iter().map(Position::of).collect();
    metrics.family("ops_unfinished", "gauge", "Ops that are in flight, timed out or failed.")?;
    metrics.value("", "", positions.iter().map(|at| at.unfinished).sum::<usize>())?;
    metrics.family(
        "oldest_unfinished_op_seconds",
        "gauge",
        "The longest that a rank has waited.",
    )?;
    metrics.value(
        "",
        "",
        seconds(positions.iter().filter_map(Position::waited_ns).max().unwrap_or(0)),
    )?;

    let diagnosis = diagnose(job);
    metrics.family(
        "verdict",
        "gauge",
        "1 for the verdict of collscope analyze, 0 for the rest.",
    )?;
    for &verdict in Verdict::ALL {
        let labels = format!("verdict=\"{}\"", verdict.name());
        metrics.value("", &labels, u8::from(verdict == diagnosis.verdict))?;
    }
    if let Some(time) = job.ranks().iter().filter_map(|rank| rank.as_of).max() {
        let help = "When the newest record was last known to be current.";
        metrics.family("last_heartbeat_timestamp_seconds", "gauge", help)?;
        metrics.value("", "", seconds(time.unix_ns()))?;
    }
    Ok(())
}

/// The job's totals by label set.
fn series(job: &Job) -> BTreeMap<String, Totals> {
    let mut series: BTreeMap<String, Totals> = BTreeMap::new();
    // Rows come oldest communicator first, so it is the newest that overflow.
    for row in profile(job).rows {
        let comm = job.comm(row.comm);
        let (name, algo) = (comm.name.as_deref(), row.kind.algo.as_deref());
        let size = size_label(&row);
        let mut key =
            labels(&comm.library, name.unwrap_or("unnamed"), &row, algo.unwrap_or("none"), size);
        if series.len() >= MOST_LABEL_SETS && !series.contains_key(&key) {
            key = labels(OVERFLOW, OVERFLOW, &row, OVERFLOW, OVERFLOW);
        }
        series.entry(key).or_default().add(&row.totals);
    }
    series
}

fn labels(library: &str, comm: &str, row: &ProfileRow, algo: &str, size: &str) -> String {
    let [library, comm, algo] = [library, comm, algo].map(|text| {
        let short: String = text.chars().take(MOST_LABEL_CHARS).collect();
        printable(&short).replace('\\', r"\\").replace('"', r#"\""#)
    });
    let op = row.kind.op;
    format!(r#"library="{library}",comm="{comm}",op="{op}",algo="{algo}",size="{size}""#)
}

fn size_label(row: &ProfileRow) -> &'static str {
    let Some(class) = row.kind.size else { return "unknown" };
    SIZES.iter().find(|(most, _)| class.max_bytes() <= *most).map_or("larger", |(_, label)| label)
}

fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

/// The output, written one family at a time.
struct Metrics<'a, W> {
    out: &'a mut W,
    name: &'static str,
}

impl<W: Write> Metrics<'_, W> {
    fn family(&mut self, name: &'static str, kind: &str, help: &str) -> io::Result<()> {
        self.name = name;
        writeln!(self.out, "# HELP collscope_{name} {help}\n# TYPE collscope_{name} {kind}")
    }

    fn value(&mut self, suffix: &str, labels: &str, value: impl Display) -> io::Result<()> {
        let name = self.name;
        match labels {
            "" => writeln!(self.out, "collscope_{name}{suffix} {value}"),
            _ => writeln!(self.out, "collscope_{name}{suffix}{{{labels}}} {value}"),
        }
    }

    fn histogram(&mut self, labels: &str, latency: &Latency) -> io::Result<()> {
        // All counts come from the buckets: in a live record `count` may be an op ahead of them.
        let histogram = histogram(latency);
        for bound_us in BUCKETS_US {
            let bound_ns = bound_us * 1_000;
            let labels = format!("{labels},le=\"{}\"", seconds(bound_ns));
            self.value("_bucket", &labels, histogram.count_between(0, bound_ns))?;
        }
        self.value("_bucket", &format!("{labels},le=\"+Inf\""), histogram.len())?;
        self.value("_sum", labels, seconds(latency.running_ns))?;
        self.value("_count", labels, histogram.len())
    }
}
