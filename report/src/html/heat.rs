//! A heat map of each rank's own work: by stage and replica in a pipeline, else by rank.

use collscope_analysis::slowdown::RankTime;
use collscope_model::text::duration;

use super::{Page, about, put};

/// Up to this many ranks, each cell has its figure written in it.
const MOST_LABELLED: usize = 48;
const MOST_LABELLED_REPLICAS: usize = 8;
/// The width of a map without figures.
const COLUMNS: usize = 64;
/// In a larger job, a cell stands for the busiest of several ranks.
const MOST_ROWS: usize = 32;
const MOST_STAGES: usize = 128;
/// The colour scale spans at least this share of a rank's time, so that noise stays pale.
const LEAST_SCALE: f64 = 0.25;

/// What the cells share.
struct Map<'a> {
    page: &'a Page<'a>,
    least_ns: f64,
    scale_ns: f64,
}

pub(super) fn work_by_rank(page: &Page<'_>, out: &mut String) {
    let split = &page.view.timing().split;
    let ranks: Vec<&RankTime> = split.ranks.iter().collect();
    if split.wait_share.is_none() || ranks.len() < 2 {
        return about(out, "No op in this input has times on several ranks.");
    }
    let least_ns = ranks.iter().map(|rank| rank.work_ns).fold(f64::MAX, f64::min);
    let above = |rank: &&RankTime| (rank.work_ns - least_ns).max(LEAST_SCALE * rank.total_ns());
    let map = Map { page, least_ns, scale_ns: ranks.iter().map(above).fold(1.0, f64::max) };

    let mut staged = ranks.clone();
    staged.retain(|rank| rank.place.is_some());
    staged.sort_by_key(|rank| rank.place.map(|place| (place.stage, place.replica)));
    let stage = |rank: &RankTime| rank.place.map_or(0, |place| place.stage);
    let stages: Vec<&[&RankTime]> = staged.chunk_by(|a, b| stage(a) == stage(b)).collect();
    let is_pipeline = (1..=MOST_STAGES).contains(&stages.len());
    about(
        out,
        match is_pipeline {
            true => {
                "Each row is a stage and each column a replica. A dark row is a heavy stage; one dark cell is a slow rank."
            }
            false => "The others wait for a rank that works longer than they do.",
        },
    );
    let [low, high] = [least_ns, least_ns + map.scale_ns].map(|ns| duration(ns as u64));
    put!(out, "<div class=\"legend\"><span>{low}<i class=\"ramp\"></i>{high}</span></div>\n");
    if is_pipeline {
        let replicas = stages[0].len();
        let rows = stages.iter().map(|row| (format!("stage {}", stage(row[0])), *row));
        map.grid(out, rows, replicas.div_ceil(COLUMNS), replicas <= MOST_LABELLED_REPLICAS);
    } else if ranks.len() <= MOST_LABELLED {
        out.push_str("<div class=\"heat\">");
        ranks.iter().for_each(|rank| map.cell(out, rank, true));
        out.push_str("</div>\n");
    } else {
        let per_cell = ranks.len().div_ceil(COLUMNS * MOST_ROWS);
        let rows = ranks.chunks(COLUMNS * per_cell).map(|row| (row[0].rank.to_string(), row));
        map.grid(out, rows, per_cell, false);
    }
}

impl Map<'_> {
    fn grid<'r>(
        &self,
        out: &mut String,
        rows: impl Iterator<Item = (String, &'r [&'r RankTime])> + Clone,
        per_cell: usize,
        labelled: bool,
    ) {
        let columns = rows.clone().map(|row| row.1.len().div_ceil(per_cell)).max().unwrap_or(1);
        let class = if labelled { "" } else { " dense" };
        put!(out, "<div class=\"heat grid{class}\" style=\"--columns:{columns}\">");
        for (name, row) in rows {
            put!(out, "\n<span>{name}</span>");
            for ranks in row.chunks(per_cell) {
                let busiest = ranks.iter().max_by(|a, b| a.work_ns.total_cmp(&b.work_ns));
                busiest.inspect(|rank| self.cell(out, rank, labelled));
            }
        }
        out.push_str("</div>\n");
    }

    fn cell(&self, out: &mut String, time: &RankTime, labelled: bool) {
        let heat = (100.0 * (time.work_ns - self.least_ns) / self.scale_ns).round();
        let (rank, work) = (time.rank, duration(time.work_ns as u64));
        put!(
            out,
            "<i class=\"{}{}\" style=\"--v:{heat}\" title=\"rank {rank}: {work}\">",
            self.page.mark_if_slow(rank),
            if heat > 65.0 { " hot" } else { "" },
        );
        if labelled {
            put!(out, "<b>rank {rank}</b>{work}");
        }
        out.push_str("</i>");
    }
}
