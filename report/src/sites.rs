//! The call sites, as a table and as JSON.

use collscope_analysis::stats::SiteCost;
use serde::Serialize;

use super::table::Column;
use super::view::View;
use super::words::{self, ABSENT};

/// Its field names are a promise: add to them, never rename.
#[derive(Serialize)]
pub(crate) struct Json<'a> {
    function: Option<&'a str>,
    file: Option<&'a str>,
    line: Option<u32>,
    /// The binary and the offset in it, where it has no line table.
    address: Option<&'a str>,
    op: &'static str,
    algo: Option<&'a str>,
    ops: u64,
    samples: u64,
    total_us: Option<f64>,
}

impl<'a> From<&'a SiteCost> for Json<'a> {
    fn from(site: &'a SiteCost) -> Self {
        let frame = site.frame.as_ref();
        let source = frame.filter(|frame| frame.line != 0);
        Self {
            function: frame.and_then(|frame| frame.function.as_deref()),
            file: source.map(|frame| &*frame.file),
            line: source.map(|frame| frame.line),
            address: frame.filter(|_| source.is_none()).map(|frame| &*frame.file),
            op: site.op.name(),
            algo: site.algo.as_deref(),
            ops: site.ops,
            samples: site.timed,
            total_us: site.estimated_ns().map(|ns| ns.round() / 1e3),
        }
    }
}

pub const COLUMNS: [Column; 6] = [
    Column::Text("function"),
    Column::Text("called at"),
    Column::Words("op"),
    Column::Figure("ops"),
    Column::Figure("per rank"),
    Column::Figure("time"),
];

/// The cells of the `most` costliest sites. There are none if no op has a site.
pub fn rows(view: &View<'_>, most: usize) -> Vec<Vec<String>> {
    let total: f64 = view.sites.iter().filter_map(SiteCost::estimated_ns).sum();
    let cells = |site: &SiteCost| {
        let function = site.frame.as_ref().and_then(|frame| frame.function.as_deref());
        // An MPI function's name says all that its kind does, unless it makes two ops.
        let op = site.algo.as_deref().filter(|algo| algo.starts_with("MPI_"));
        let op = op.filter(|function| !function.contains("endrecv"));
        vec![
            function.map_or(ABSENT.into(), words::function),
            site.frame.as_ref().map_or(ABSENT.into(), words::place),
            op.map_or(site.op.to_string(), words::name),
            words::count(site.ops),
            words::duration(site.estimated_ns().map(|ns| (ns / view.profile.ranks as f64) as u64)),
            words::percent(site.estimated_ns().filter(|_| total > 0.0).map(|ns| ns / total)),
        ]
    };
    let is_known = view.sites.iter().any(|site| site.frame.is_some());
    view.sites.iter().take(if is_known { most } else { 0 }).map(cells).collect()
}
