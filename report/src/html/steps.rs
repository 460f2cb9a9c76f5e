//! The step time over the run, as SVG.

use collscope_analysis::slowdown::Span;
use collscope_model::text::duration;

use super::chart::{round, round_steps};
use super::{Page, about, legend, put};
use crate::words::count;

/// More spans than this share a point.
const MOST_POINTS: usize = 500;
/// The height of the plot in pixels. Its width is the page's, so places along it are percentages.
const HEIGHT: f64 = 180.0;

pub(super) struct Line {
    class: &'static str,
    /// Where each run of steps begins and ends, and its mean time.
    points: Vec<(u64, u64, f64)>,
}

impl Line {
    pub fn of(class: &'static str, spans: &[Span], value: fn(&Span) -> f64) -> Self {
        let runs = || spans.chunks(spans.len().div_ceil(MOST_POINTS).max(1));
        let nexts = runs().skip(1).map(|run| run[0].first);
        let end = spans.last().map(|last| last.first.saturating_add(last.steps));
        let points = runs().zip(nexts.chain(end)).map(|(run, next)| {
            let steps: f64 = run.iter().map(|span| span.steps as f64).sum();
            let sum: f64 = run.iter().map(|span| value(span) * span.steps as f64).sum();
            (run[0].first, next, sum / steps)
        });
        Self { class, points: points.collect() }
    }
}

pub(super) fn over_the_run(page: &Page<'_>, out: &mut String) {
    let timing = page.view.timing();
    let Some(steps) = &timing.steps else {
        return about(out, "The job gives no steps, and its ops have no period.");
    };
    let mut lines = vec![Line::of("c0", &steps.spans, |span| span.step_ns)];
    let mut names = vec![("c0".into(), "step time".into())];
    if timing.split.communication_share.is_some() && !timing.split.estimated {
        lines.push(Line::of("c1", &steps.spans, |span| span.in_ops_ns));
        names.push(("c1".into(), "the mean rank's time in ops".into()));
    }
    legend(out, names);
    chart(out, &lines, timing.onset.map(|onset| onset.step));
}

pub(super) fn chart(out: &mut String, lines: &[Line], onset: Option<u64>) {
    let points = || lines.iter().flat_map(|line| &line.points);
    let first = points().map(|point| point.0).min().unwrap_or(0);
    let steps = points().map(|point| point.1.saturating_sub(first)).max().unwrap_or(0).max(1);
    let mut times: Vec<f64> = points().map(|point| point.2).collect();
    times.sort_by(f64::total_cmp);
    // One long pause must not flatten the rest, so it runs off the top.
    let high = times.get(times.len() * 9 / 10).map_or(0.0, |usual| 4.0 * usual);
    let ticks = round_steps(times.last().map_or(1.0, |&most| most.min(high).max(1.0)));
    let x = |step: u64| 100.0 * step.saturating_sub(first) as f64 / steps as f64;
    let y = |ns: f64| HEIGHT * (1.0 - ns / ticks[ticks.len() - 1]).max(0.0);

    put!(out, "<svg class=\"steps\" height=\"{HEIGHT}\" role=\"img\" aria-label=\"Step time\">\n");
    for &tick in &ticks {
        let (y, label) =
            (y(tick), if tick > 0.0 { round(&duration(tick as u64)) } else { "0".into() });
        put!(out, "<line x2=\"100%\" y1=\"{y:.1}\" y2=\"{y:.1}\"/>");
        put!(out, "<text x=\"-6\" y=\"{:.1}\" text-anchor=\"end\">{label}</text>\n", y + 4.0);
    }
    let every = (round_steps(steps as f64)[1] as u64).max(1);
    for step in (first.div_ceil(every)..=(first + steps) / every).map(|nth| nth * every) {
        let (x, y) = (x(step), HEIGHT + 18.0);
        put!(out, "<text x=\"{x:.2}%\" y=\"{y}\" text-anchor=\"middle\">{}</text>", count(step));
    }
    put!(
        out,
        "\n<svg viewBox=\"0 0 100 {HEIGHT}\" preserveAspectRatio=\"none\" overflow=\"visible\">"
    );
    for line in lines.iter().rev() {
        put!(out, "<polyline class=\"{}\" points=\"", line.class);
        for &(from, to, ns) in &line.points {
            put!(out, "{:.2},{y:.1} {:.2},{y:.1} ", x(from), x(to), y = y(ns));
        }
        out.push_str("\"/>\n");
    }
    out.push_str("</svg>");
    if let Some(step) = onset {
        let (x, side) =
            (x(step), if x(step) > 50.0 { "dx=\"-6\" text-anchor=\"end\"" } else { "dx=\"6\"" });
        put!(
            out,
            "<g class=\"onset\"><line x1=\"{x:.2}%\" x2=\"{x:.2}%\" y1=\"-16\" y2=\"{HEIGHT}\"/>"
        );
        put!(
            out,
            "<text x=\"{x:.2}%\" y=\"-6\" {side}>slower from step {}</text></g>",
            count(step)
        );
    }
    out.push_str("</svg>\n");
}
