//! A heat map of how late each rank comes to its collectives.

use std::collections::BTreeMap;

use collscope_analysis::diagnosis::lateness;
use collscope_model::text::duration;
use rustc_hash::FxHashMap;

use super::{Page, Text, about, put};
use crate::words::{self, count, counted};

const MOST_MAPS: usize = 4;
/// Up to this many ranks, each cell has its figure written in it.
const MOST_LABELLED: usize = 48;
/// The width of a map without figures, as the style sheet has it.
const COLUMNS: u32 = 64;
/// In a larger job, a cell stands for the latest of several ranks.
const MOST_CELLS: u32 = 2_048;
const MOST_NAMED: usize = 3;
/// The colour scale never ends below this, so that scheduling noise stays pale.
const LEAST_SCALE_NS: u64 = 100_000;

/// One rank's lateness on one group of communicators.
#[derive(Default)]
struct Cell {
    ops: u64,
    total_ns: u64,
}

impl Cell {
    fn mean_ns(&self) -> u64 {
        self.total_ns / self.ops.max(1)
    }
}

type Map = BTreeMap<u32, Cell>;

pub(super) fn lateness_by_rank(page: &Page<'_>, out: &mut String) {
    let mut maps = maps(page);
    if maps.is_empty() {
        return about(out, "No collective in this input has times on several ranks.");
    }
    let worst = |map: &Map| map.values().map(Cell::mean_ns).max().unwrap_or(0);
    maps.sort_by_key(|(_, map)| std::cmp::Reverse(worst(map)));
    // Where all ranks are about as late as each other, none should look hot.
    let mut means: Vec<u64> = maps[0].1.values().map(Cell::mean_ns).collect();
    means.sort_unstable();
    let usual_ns = means[(means.len() - 1) / 2];
    let scale_ns = worst(&maps[0].1).max(usual_ns.saturating_mul(4)).max(LEAST_SCALE_NS);
    about(
        out,
        "How late each rank comes to a collective, on average. The others spend that time waiting.",
    );
    put!(
        out,
        "<div class=\"legend\"><span>0<i class=\"ramp\"></i>{}</span></div>\n",
        duration(scale_ns)
    );
    for (group, map) in maps.iter().take(MOST_MAPS) {
        put!(
            out,
            "<h3>{}</h3>\n",
            Text(words::group_title(page.view.job, &page.view.groups[*group]))
        );
        if map.len() <= MOST_LABELLED {
            labelled(page, out, map, scale_ns);
        } else {
            dense(page, out, map, scale_ns);
        }
    }
    if maps.len() > MOST_MAPS {
        about(
            out,
            &format!("And {} with less lateness.", counted(maps.len() - MOST_MAPS, "more map")),
        );
    }
}

/// A map for each group of communicators on which ranks could be compared.
fn maps(page: &Page<'_>) -> Vec<(usize, Map)> {
    let groups = page.view.groups.iter().enumerate();
    let group_of: FxHashMap<_, _> =
        groups.flat_map(|(at, group)| group.comms.iter().map(move |&comm| (comm, at))).collect();
    let mut maps: BTreeMap<usize, Map> = BTreeMap::new();
    for late in lateness(page.view.job).iter().filter(|late| late.ops > 0) {
        if let Some(&group) = group_of.get(&late.comm) {
            let cell = maps.entry(group).or_default().entry(late.rank).or_default();
            cell.ops += late.ops;
            cell.total_ns = cell.total_ns.saturating_add(late.total_ns);
        }
    }
    maps.into_iter().collect()
}

fn open_cell(page: &Page<'_>, out: &mut String, rank: u32, cell: &Cell, scale_ns: u64) {
    let heat = (100.0 * cell.mean_ns() as f64 / scale_ns as f64).round();
    // A rank that hung the job need not be one that was late.
    let mark = if page.is_hung() { "" } else { page.mark(rank) };
    put!(
        out,
        "<i class=\"{mark}{}\" style=\"--v:{heat}\" title=\"rank {rank}: {} over {} ops\">",
        if heat > 65.0 { " hot" } else { "" },
        duration(cell.mean_ns()),
        count(cell.ops),
    );
}

fn labelled(page: &Page<'_>, out: &mut String, map: &Map, scale_ns: u64) {
    out.push_str("<div class=\"heat\">");
    for (&rank, cell) in map {
        open_cell(page, out, rank, cell, scale_ns);
        put!(out, "<b>rank {rank}</b>{}</i>\n", duration(cell.mean_ns()));
    }
    out.push_str("</div>\n");
}

fn dense(page: &Page<'_>, out: &mut String, map: &Map, scale_ns: u64) {
    let (Some(&first), Some(&last)) = (map.keys().next(), map.keys().next_back()) else { return };
    let per_cell = (last - first) / MOST_CELLS + 1;
    out.push_str("<div class=\"heat dense\">");
    for (from, at) in (first..=last).step_by(per_cell as usize).zip(0..) {
        if at % COLUMNS == 0 {
            put!(out, "\n<span>{from}</span>");
        }
        match map
            .range(from..=from.saturating_add(per_cell - 1))
            .max_by_key(|(_, cell)| cell.mean_ns())
        {
            Some((&rank, cell)) => open_cell(page, out, rank, cell, scale_ns),
            None => out.push_str("<i class=\"none\">"),
        }
        out.push_str("</i>");
    }
    out.push_str("</div>\n");

    let mut latest: Vec<_> = map.iter().collect();
    latest.sort_by_key(|(_, cell)| std::cmp::Reverse(cell.mean_ns()));
    let median_ns = latest[latest.len() / 2].1.mean_ns();
    let named = latest.iter().take(MOST_NAMED).map(|&(&rank, cell)| {
        let host = page.view.job.rank(rank).and_then(|rank| rank.host.as_deref());
        let host = host.map_or(String::new(), |host| format!(" on {}", words::name(host)));
        format!("rank {rank}{host}, {}", duration(cell.mean_ns()))
    });
    let named = named.collect::<Vec<_>>().join("; ");
    about(out, &format!("Late by most: {named}. The median rank: {}.", duration(median_ns)));
}
