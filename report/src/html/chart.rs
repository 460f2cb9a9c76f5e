//! Latency percentiles and bus bandwidth against size, as SVG.

use std::collections::BTreeMap;

use collscope_analysis::stats::{ProfileRow, quantile_ns};
use collscope_model::{OpKind, text};

use super::{COLOURS, Page, Text, about, legend, put};
use crate::words;

const MOST_SERIES: usize = COLOURS - 1;
/// The edges of the plot inside a 540 by 250 picture.
const LEFT: f64 = 58.0;
const RIGHT: f64 = 516.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 224.0;

/// One op on one group of communicators.
struct Series {
    label: String,
    colour: usize,
    /// By the power of two that tops the size class, with all algorithms together.
    points: BTreeMap<u32, ProfileRow>,
}

/// A figure that is drawn as a line through each series.
struct Line {
    class: &'static str,
    name: &'static str,
    value: fn(&ProfileRow) -> Option<f64>,
}

/// A vertical axis.
struct Scale {
    /// The values that have a grid line, ascending. The first and last are the edges.
    ticks: Vec<f64>,
    /// What is linear on the axis.
    transform: fn(f64) -> f64,
    format: fn(f64) -> String,
}

impl Scale {
    fn latency(least: f64, most: f64) -> Self {
        let low = least.log10().floor() as i32;
        let high = (most.log10().ceil() as i32).max(low + 1);
        let ticks = (low..=high).map(|power| 10f64.powi(power)).collect();
        Self { ticks, transform: f64::log10, format: |ns| text::duration(ns as u64) }
    }

    fn bandwidth(_least: f64, most: f64) -> Self {
        let ticks = round_steps(most.max(0.05));
        Self { ticks, transform: |gbs| gbs, format: |gbs| words::bandwidth(Some(gbs)) }
    }

    fn y(&self, value: f64) -> f64 {
        let [low, high, value] =
            [self.ticks[0], self.ticks[self.ticks.len() - 1], value].map(self.transform);
        BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low)
    }
}

pub(super) fn sizes(page: &Page<'_>, out: &mut String) {
    let series = series(page);
    if series.is_empty() {
        return about(out, "No op in this input has both a size and a time.");
    }
    legend(out, series.iter().map(|one| (format!("c{}", one.colour), one.label.clone())));
    fn time(row: &ProfileRow, q: f64) -> Option<f64> {
        quantile_ns(&row.totals.latency, q).map(|ns| ns.max(1) as f64)
    }
    let percentiles = [
        Line { class: "tail", name: "p99", value: |row| time(row, 0.99) },
        Line { class: "", name: "p50", value: |row| time(row, 0.5) },
    ];
    let bandwidth = [Line { class: "", name: "bus GB/s", value: ProfileRow::busbw_gbs }];
    out.push_str("<div class=\"pair\">");
    chart(out, "Latency: p50 solid, p99 dashed", &series, &percentiles, Scale::latency);
    chart(out, "Bus bandwidth, GB/s", &series, &bandwidth, Scale::bandwidth);
    out.push_str("</div>\n");
}

/// The costliest series.
fn series(page: &Page<'_>) -> Vec<Series> {
    let view = page.view;
    let mut found: Vec<((usize, OpKind), Series)> = Vec::new();
    for (group, row) in view.by_cost().into_iter().filter(|(_, row)| row.totals.latency.count > 0) {
        let Some(power) = row.kind.size.and_then(|class| class.max_bytes().checked_ilog2()) else {
            continue;
        };
        let (op, key) = (row.kind.op, (group, row.kind.op));
        if found.len() < MOST_SERIES && found.iter().all(|(known, _)| *known != key) {
            let label = match &view.groups[..] {
                [_] => op.to_string(),
                groups => format!("{op} on {}", words::group_label(view.job, &groups[group])),
            };
            // The op's own colour, unless another communicator has it; then one that few ops have.
            let free = |colour: &usize| found.iter().all(|(_, other)| other.colour != *colour);
            let mut colours = [page.colour(op)].into_iter().chain((0..COLOURS).rev());
            let colour = colours.find(free).unwrap_or_default();
            found.push((key, Series { label, colour, points: BTreeMap::new() }));
        }
        if let Some((_, series)) = found.iter_mut().find(|(known, _)| *known == key) {
            let point = series.points.entry(power);
            point.and_modify(|sum| sum.totals.add(&row.totals)).or_insert_with(|| row.clone());
        }
    }
    found.into_iter().map(|(_, series)| series).collect()
}

fn chart(
    out: &mut String,
    title: &str,
    series: &[Series],
    lines: &[Line],
    scale: fn(f64, f64) -> Scale,
) {
    let points = || series.iter().flat_map(|one| &one.points);
    let values = points().flat_map(|(_, row)| lines.iter().filter_map(|line| (line.value)(row)));
    let bounds = values.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    let Some((least, most)) = bounds else { return };
    let scale = scale(least, most);
    let first = points().map(|(&power, _)| power).min().unwrap_or(0);
    let last = points().map(|(&power, _)| power).max().unwrap_or(0);
    // Half a step of margin on each side, which also centres a lone size.
    let x = |power: u32| {
        LEFT + (RIGHT - LEFT) * (f64::from(power - first) + 0.5) / f64::from(last - first + 1)
    };

    put!(
        out,
        "<div><h3>{title}</h3><svg viewBox=\"0 0 540 250\" role=\"img\" aria-label=\"{title}\">\n"
    );
    for &tick in &scale.ticks {
        let (y, label) = (scale.y(tick), (scale.format)(tick));
        put!(out, "<line x1=\"{LEFT}\" x2=\"{RIGHT}\" y1=\"{y:.1}\" y2=\"{y:.1}\"/>");
        put!(
            out,
            "<text x=\"{}\" y=\"{:.1}\" text-anchor=\"end\">{}</text>\n",
            LEFT - 6.0,
            y + 4.0,
            round(&label)
        );
    }
    for power in (first..=last).rev().step_by((last - first) as usize / 7 + 1) {
        let (x, label) = (x(power), text::bytes(1 << power));
        put!(
            out,
            "<text x=\"{x:.1}\" y=\"{}\" text-anchor=\"middle\">{label}</text>",
            BOTTOM + 18.0
        );
    }
    for (line, one) in lines.iter().flat_map(|line| series.iter().map(move |one| (line, one))) {
        let (mut path, mut dots) = (String::new(), String::new());
        for (&power, row) in &one.points {
            let Some(value) = (line.value)(row) else { continue };
            let (x, y) = (x(power), scale.y(value));
            let tip = format!(
                "{}, {}: {} {}",
                one.label,
                words::size(&row.kind),
                line.name,
                (scale.format)(value)
            );
            put!(path, "{x:.1},{y:.1} ");
            put!(
                dots,
                "<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3\"><title>{}</title></circle>",
                Text(tip)
            );
        }
        put!(
            out,
            "\n<g class=\"c{} {}\"><polyline points=\"{path}\"/>{dots}</g>",
            one.colour,
            line.class
        );
    }
    out.push_str("</svg></div>\n");
}

/// At most six round numbers, evenly apart, from 0 to `most` or beyond. `most` is above 0.
pub(super) fn round_steps(most: f64) -> Vec<f64> {
    let unit = 10f64.powf((most / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0].map(|n| n * unit).into_iter().find(|step| most / step <= 5.0);
    let step = step.unwrap_or(10.0 * unit);
    (0..=(most / step).ceil() as u32).map(|n| f64::from(n) * step).collect()
}

/// A round figure without its needless zeros: `1.00 ms` becomes `1 ms`.
pub(super) fn round(label: &str) -> String {
    let (number, unit) = label.split_at(label.find(' ').unwrap_or(label.len()));
    number.parse::<f64>().map_or(label.into(), |number| format!("{number}{unit}"))
}
