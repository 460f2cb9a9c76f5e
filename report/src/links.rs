//! The network's links, as a table.

use collscope_analysis::links::LinkTraffic;
use collscope_model::text;

use super::table::{self, Column};
use super::view::View;
use super::words::{self, counted};

const MOST_ROWS: usize = 8;
const COLUMNS: [Column; 3] =
    [Column::Words("link"), Column::Figure("sent"), Column::Figure("GB/s")];

/// The slowest links, after an empty line. There are no lines without network events.
pub(crate) fn lines(view: &View<'_>, width: usize) -> Vec<String> {
    let mut links: Vec<&LinkTraffic> = view.links.iter().collect();
    if links.is_empty() {
        return Vec::new();
    }
    links.sort_by(|a, b| a.gbs.unwrap_or(f64::MAX).total_cmp(&b.gbs.unwrap_or(f64::MAX)));
    let cells = |link: &&LinkTraffic| {
        let name = format!("rank {} to rank {}", link.from, link.to);
        vec![name, text::bytes(link.bytes), words::bandwidth(link.gbs)]
    };
    let rows: Vec<_> = links.iter().take(MOST_ROWS).map(cells).collect();
    let mut lines = vec![String::new()];
    lines.extend(table::lines(&COLUMNS, &rows, width));
    if links.len() > MOST_ROWS {
        lines.push(format!(
            "... and {}, in --json",
            counted(links.len() - MOST_ROWS, "faster link")
        ));
    }
    lines
}
