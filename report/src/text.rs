//! The profile as text.

use collscope_analysis::stats::Position;

use super::sites;
use super::table::{self, Column, wrap};
use super::view::View;
use super::words::{self, counted};

const WIDTH: usize = 100;
const MOST_ROWS: usize = 60;
const MOST_SITES: usize = 10;

pub fn render(view: &View<'_>) -> String {
    let mut summary = view.counts();
    if let Some(time) = view.time_per_rank() {
        summary += &format!("; {time} in ops per rank");
    }
    let mut lines: Vec<String> =
        super::summary::lines(view).iter().map(|line| wrap(line, WIDTH)).collect();
    lines.push(wrap(&summary, WIDTH));

    let sites = sites::rows(view, MOST_SITES);
    if !sites.is_empty() {
        lines.push(String::new());
        lines.extend(table::lines(&sites::COLUMNS, &sites, WIDTH));
    }
    if view.sites.len() > sites.len() && !sites.is_empty() {
        let left_out = counted(view.sites.len() - sites.len(), "cheaper call site");
        lines.push(format!("... and {left_out}, in --json"));
    }

    let phases = view.phases();
    let mut columns = vec![Column::Words("op"), Column::Text("algo")];
    columns.extend(["size", "ops", "samples"].map(Column::Figure));
    if view.is_timed() {
        columns.extend(["p50", "p99", "max", "GB/s", "time"].map(Column::Figure));
        columns.extend(phases.iter().map(|&phase| Column::Figure(words::phase(phase))));
    }
    let (rows, left_out) = view.table_rows(MOST_ROWS);
    let cells: Vec<_> = rows.iter().map(|(_, row)| view.cells(row, &phases)).collect();
    // One table for all groups, so that their columns line up.
    let table = table::lines(&columns, &cells, WIDTH);
    let mut current = None;
    for (&(group, _), line) in rows.iter().zip(&table[1..]) {
        if current.replace(group) != Some(group) {
            lines.extend([String::new(), wrap(&view.heading(group), WIDTH), table[0].clone()]);
        }
        lines.push(line.clone());
    }
    if left_out > 0 {
        lines.push(format!("... and {}, in --json", counted(left_out, "cheaper row")));
    }
    if view.is_timed() {
        let mut legend =
            "Sizes are upper bounds. GB/s is bus bandwidth; time is the row's share of all op time."
                .to_owned();
        if !phases.is_empty() {
            let names: Vec<_> = phases.iter().map(|&phase| words::phase(phase)).collect();
            legend += &format!(
                "\nPhases ({}) are shares of the row's own time, and may overlap.",
                names.join(", ")
            );
        }
        lines.extend([String::new(), legend]);
    }

    lines.extend(super::links::lines(view, WIDTH));

    for note in view.notes.iter().cloned().chain(unfinished(view)) {
        lines.extend([String::new(), wrap(&format!("note: {note}"), WIDTH)]);
    }
    lines.join("\n") + "\n"
}

/// A profile of a hung job looks healthy, since only ops that finished have a time.
fn unfinished(view: &View<'_>) -> Option<String> {
    let ops: usize = view.job.ranks().iter().map(|rank| Position::of(rank).unfinished).sum();
    (ops > 0).then(|| {
        format!(
            "{} had not finished. `collscope analyze` tells whether and why the job hung.",
            counted(ops, "op")
        )
    })
}
