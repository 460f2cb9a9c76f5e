//! A heat map of the network's links, senders by receivers.

use std::collections::BTreeMap;

use collscope_analysis::links::LinkTraffic;

use super::{Page, about, put};
use crate::words;

/// In a larger job, a row or column stands for several ranks, and a cell for their slowest link.
const MOST_ROWS: u32 = 64;
/// Up to this many rows, each cell has its figure written in it.
const MOST_LABELLED: usize = 16;

/// Only a job with network events has this section.
pub(super) fn section(page: &Page<'_>, out: &mut String) {
    if !page.view.links.is_empty() {
        out.push_str("<section id=\"links\"><h2>Network links</h2>\n");
        heat_map(page, out);
        out.push_str("</section>\n");
    }
}

fn heat_map(page: &Page<'_>, out: &mut String) {
    let timed: Vec<_> = page.view.links.iter().filter_map(|link| Some((link, link.gbs?))).collect();
    let Some(last) = timed.iter().map(|(link, _)| link.from.max(link.to)).max() else {
        return about(out, "No sampled op sent enough over the network to time a link.");
    };
    let per_row = last / MOST_ROWS + 1;
    let mut cells = BTreeMap::<[u32; 2], (&LinkTraffic, f64)>::new();
    for &(link, gbs) in &timed {
        let cell =
            cells.entry([link.from, link.to].map(|rank| rank / per_row)).or_insert((link, gbs));
        *cell = if gbs < cell.1 { (link, gbs) } else { *cell };
    }
    let (rows, fastest) = (last / per_row + 1, timed.iter().map(|link| link.1).fold(0.0, f64::max));
    let labelled = rows as usize <= MOST_LABELLED;
    let diagnosis = &page.diagnosis;
    let slow = diagnosis.slow_links.iter().map(|link| [link.from, link.to]);
    let stuck = diagnosis.stuck_links.iter().map(|link| [link.from, link.to]);
    let blamed: Vec<_> = slow.chain(stuck).map(|ends| ends.map(|rank| rank / per_row)).collect();

    about(out, "GB/s on the wire from each row's rank to each column's. The darker, the slower.");
    if per_row > 1 {
        about(
            out,
            &format!("A cell shows the slowest link among {per_row} senders and receivers."),
        );
    }
    let class = if labelled { "labelled" } else { "" };
    put!(
        out,
        "<div class=\"scroll\"><div class=\"heat links {class}\" style=\"--n:{rows}\"><span></span>"
    );
    for to in 0..rows {
        let is_named = labelled || to % 8 == 0;
        put!(
            out,
            "<span>{}</span>",
            if is_named { (to * per_row).to_string() } else { String::new() }
        );
    }
    for from in 0..rows {
        put!(out, "\n<span>{}</span>", from * per_row);
        for to in 0..rows {
            let Some(&(link, gbs)) = cells.get(&[from, to]) else {
                out.push_str("<i class=\"none\"></i>");
                continue;
            };
            let (heat, rate) =
                ((100.0 - 85.0 * gbs / fastest).round(), words::bandwidth(Some(gbs)));
            put!(
                out,
                "<i class=\"{}{}\" style=\"--v:{heat}\" title=\"rank {} to rank {}: {rate} GB/s\">{}</i>",
                if blamed.contains(&[from, to]) { "blamed" } else { "" },
                if heat > 65.0 { " hot" } else { "" },
                link.from,
                link.to,
                if labelled { &rate } else { "" },
            );
        }
    }
    out.push_str("</div></div>\n");
}
