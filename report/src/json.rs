//! The profile as JSON. Its field names are a promise: add to them, never rename.

use std::collections::BTreeMap;

use collscope_analysis::stats::{ProfileRow, Sampling, quantiles_ns};
use collscope_model::Phase;
use serde::Serialize;

use super::view::View;

#[derive(Serialize)]
pub struct Report<'a> {
    run_id: Option<&'a str>,
    ranks: usize,
    ops: u64,
    samples: u64,
    forced: u64,
    dropped: u64,
    total_us: Option<f64>,
    partial: bool,
    #[serde(flatten)]
    summary: super::summary::Json,
    rows: Vec<Row<'a>>,
    call_sites: Vec<super::sites::Json<'a>>,
    links: &'a [collscope_analysis::links::LinkTraffic],
    notes: &'a [String],
    warnings: &'a [String],
}

#[derive(Serialize)]
struct Row<'a> {
    library: &'a str,
    comm: &'a str,
    comm_name: Option<&'a str>,
    comm_size: Option<u32>,
    op: &'static str,
    algo: Option<&'a str>,
    max_bytes: Option<u64>,
    ops: u64,
    bytes: Option<u64>,
    samples: u64,
    forced: u64,
    dropped: u64,
    sampling_mode: Option<&'static str>,
    sampling_weight: Option<u64>,
    missed: bool,
    min_us: Option<f64>,
    p50_us: Option<f64>,
    p90_us: Option<f64>,
    p99_us: Option<f64>,
    max_us: Option<f64>,
    mean_us: Option<f64>,
    queued_us: Option<f64>,
    total_us: Option<f64>,
    time_share: Option<f64>,
    algbw_gbs: Option<f64>,
    busbw_gbs: Option<f64>,
    phase_share: BTreeMap<&'static str, f64>,
}

pub fn report<'a>(view: &'a View<'a>) -> Report<'a> {
    let profile = &view.profile;
    Report {
        run_id: view.job.run_id(),
        ranks: profile.ranks,
        ops: profile.totals.ops,
        samples: profile.totals.samples,
        forced: profile.totals.forced,
        dropped: profile.totals.dropped,
        total_us: view.is_timed().then(|| micros(profile.estimated_ns)),
        partial: profile.partial,
        summary: view.timing().into(),
        rows: profile.rows.iter().map(|one| row(view, one)).collect(),
        call_sites: view.sites.iter().map(Into::into).collect(),
        links: &view.links,
        notes: &view.notes,
        warnings: view.job.warnings(),
    }
}

fn row<'a>(view: &View<'a>, row: &'a ProfileRow) -> Row<'a> {
    let comm = view.job.comm(row.comm);
    let totals = &row.totals;
    let [min_us, p50_us, p90_us, p99_us, max_us] =
        quantiles_ns(&totals.latency, [0.0, 0.5, 0.9, 0.99, 1.0])
            .map_or([None; 5], |times| times.map(|ns| Some(micros(ns as f64))));
    let (sampling_mode, sampling_weight) = match row.sampling {
        Sampling::Imported => (None, None),
        Sampling::Off => (None, Some(0)),
        Sampling::Every => (None, Some(1)),
        Sampling::Stratified(weight) => (Some("stratified"), Some(weight)),
        Sampling::Modulo(weight) => (Some("modulo"), Some(weight)),
    };
    let phase_share = |&phase: &Phase| Some((phase.name(), totals.phase_share(phase)?));
    Row {
        library: &comm.library,
        comm: &comm.id,
        comm_name: comm.name.as_deref(),
        comm_size: comm.size,
        op: row.kind.op.name(),
        algo: row.kind.algo.as_deref(),
        max_bytes: row.kind.size.map(|class| class.max_bytes()),
        ops: totals.ops,
        bytes: row.kind.size.map(|_| totals.bytes),
        samples: totals.samples,
        forced: totals.forced,
        dropped: totals.dropped,
        sampling_mode,
        sampling_weight,
        missed: row.is_missed(),
        min_us,
        p50_us,
        p90_us,
        p99_us,
        max_us,
        mean_us: totals.mean_ns().map(micros),
        queued_us: totals.mean_queued_ns().map(micros),
        total_us: totals.estimated_ns().map(micros),
        time_share: view.profile.share(row),
        algbw_gbs: totals.algbw_gbs(),
        busbw_gbs: row.busbw_gbs(),
        phase_share: Phase::ALL.iter().filter_map(phase_share).collect(),
    }
}

fn micros(ns: f64) -> f64 {
    ns.round() / 1e3
}
