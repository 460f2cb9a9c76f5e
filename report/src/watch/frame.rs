//! One frame of the live view.

use collscope_analysis::diagnosis::diagnose;
use collscope_analysis::stats::{Position, quantiles_ns};
use collscope_model::job::Liveness;
use collscope_model::text::{self, rank_ranges};

use super::recent::Recent;
use crate::table::{self, Column};
use crate::view::View;
use crate::whereabouts::{Place, places};
use crate::words::{self, ABSENT, clip, counted};

/// An op in flight for this long is listed as stuck.
const STUCK_NS: u64 = 1_000_000_000;
const MOST_STUCK_LINES: usize = 5;

/// The room for a frame.
#[derive(Clone, Copy)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

/// The lines of a frame. Without `recent` it has no rates, and its times are the whole run's.
pub fn frame(view: &View<'_>, recent: Option<&Recent>, size: Size) -> Vec<String> {
    let diagnosis = diagnose(view.job);
    let verdict = diagnosis.to_string();
    let mut lines = vec![verdict.lines().next().unwrap_or_default().to_owned()];
    lines.push(match recent {
        Some(recent) => format!("{} ops/s; {}", rate(recent.job_rate(view)), view.counts()),
        None => view.counts(),
    });
    if let Some(warning) = view.job.warnings().first() {
        lines.push(format!("warning: {warning}"));
    }
    lines.extend(stuck(view));

    // The two tables share what is left, each with a blank line and a title line.
    let room = size.height.saturating_sub(lines.len() + 4);
    let kinds = view.groups.iter().map(|group| group.rows.len()).sum::<usize>();
    let for_ranks = view.profile.ranks.min((room / 2).max(room.saturating_sub(kinds + 1)));
    let blamed = [&diagnosis.culprits[..], &diagnosis.suspects[..]].concat();
    lines.push(String::new());
    lines.extend(ranks(view, recent, &blamed, for_ranks, size.width));
    lines.push(String::new());
    // A job that stands still has no recent times, and its past says more than a table of dashes.
    let moving = recent.filter(|recent| recent.job_rate(view) > 0.0);
    lines.extend(ops(view, moving, room - for_ranks, size.width));
    lines.truncate(size.height.max(1));
    lines.iter().map(|line| clip(line, size.width)).collect()
}

fn rate(per_second: f64) -> String {
    if per_second > 0.0 && per_second < 9.95 {
        return format!("{per_second:.1}");
    }
    words::count(per_second.round() as u64)
}

fn stuck(view: &View<'_>) -> Vec<String> {
    let mut stuck: Vec<Place<'_>> = places(view.job, |_| false);
    stuck.retain(|place| place.waited_ns >= Some(STUCK_NS));
    stuck.sort_by_key(|place| std::cmp::Reverse(place.waited_ns));
    let line = |place: &Place<'_>| {
        let awaited = match &place.awaited[..] {
            [] => String::new(),
            ranks => format!(", waiting on {}", rank_ranges(ranks, 3)),
        };
        let waited = words::duration(place.waited_ns);
        format!("STUCK {waited}: {} {}{awaited}", words::ranks(&place.ranks, 3), place.words)
    };
    let mut lines: Vec<String> = stuck.iter().take(MOST_STUCK_LINES).map(line).collect();
    if stuck.len() > MOST_STUCK_LINES {
        lines.push(format!("... and in {}", counted(stuck.len() - MOST_STUCK_LINES, "more op")));
    }
    lines
}

/// A line for each rank. When they do not all fit, those most in trouble or furthest behind.
fn ranks(
    view: &View<'_>,
    recent: Option<&Recent>,
    blamed: &[u32],
    room: usize,
    width: usize,
) -> Vec<String> {
    let mut positions: Vec<Position<'_>> = view.job.ranks().iter().map(Position::of).collect();
    let shown = if positions.len() > room { room.saturating_sub(1) } else { room };
    let left_out = positions.len().saturating_sub(shown);
    positions.sort_by_cached_key(|at| {
        (!blamed.contains(&at.rank.rank), at.rank.liveness != Liveness::Silent, at.issued())
    });
    positions.truncate(shown);
    positions.sort_by_key(|at| at.rank.rank);

    let row = |at: &Position<'_>| {
        vec![
            at.rank.rank.to_string(),
            at.rank.host.as_deref().map_or(ABSENT.into(), |host| clip(host, 16)),
            words::liveness(at.rank.liveness).into(),
            at.op().and_then(|op| op.step).map_or(ABSENT.into(), |step| step.to_string()),
            words::count(at.issued()),
            recent.map_or(ABSENT.into(), |recent| rate(recent.rank_rate(at))),
            words::position(view.job, at),
            words::duration(at.waited_ns()),
        ]
    };
    let columns = [
        Column::Figure("rank"),
        Column::Words("host"),
        Column::Words("state"),
        Column::Figure("step"),
        Column::Figure("ops"),
        Column::Figure("ops/s"),
        Column::Text("position"),
        Column::Figure("for"),
    ];
    let mut lines = table::lines(&columns, &positions.iter().map(row).collect::<Vec<_>>(), width);
    if left_out > 0 {
        lines.push(format!("... and {}", counted(left_out, "more rank")));
    }
    lines
}

/// A line for each of the costliest kinds of op, and one that says what span they cover.
fn ops(view: &View<'_>, recent: Option<&Recent>, room: usize, width: usize) -> Vec<String> {
    let (rows, left_out) = view.table_rows(room.saturating_sub(1));
    let cells = rows.iter().map(|&(group, row)| {
        let group = &view.groups[group];
        let span = recent.map(|recent| recent.row(view.job, group, &row.kind, &row.totals));
        let latency = span.as_ref().map_or(&row.totals.latency, |(_, latency)| latency);
        let times = quantiles_ns(latency, [0.5, 0.99, 1.0]);
        let mut cells = vec![
            clip(&words::group_label(view.job, group), 16),
            row.kind.op.to_string(),
            words::algo(&row.kind),
            words::size(&row.kind),
            span.as_ref().map_or_else(|| words::count(row.totals.ops), |&(ops, _)| rate(ops)),
        ];
        cells.extend((0..3).map(|at| words::duration(times.map(|times| times[at]))));
        cells
    });
    let mut columns = vec![Column::Words("comm"), Column::Words("op"), Column::Text("algo")];
    let ops = if recent.is_some() { "ops/s" } else { "ops" };
    columns.extend(["size", ops, "p50", "p99", "max"].map(Column::Figure));
    let mut lines = table::lines(&columns, &cells.collect::<Vec<_>>(), width);
    let span = recent.map_or("the whole run".into(), |recent| {
        format!("the last {}", text::duration((recent.seconds * 1e9) as u64))
    });
    lines.push(match left_out {
        0 => format!("over {span}"),
        rows => format!("over {span}; {} not shown", counted(rows, "cheaper row")),
    });
    lines
}
