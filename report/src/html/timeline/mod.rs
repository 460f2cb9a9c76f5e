//! The last ops of each rank, with the stuck ones marked.

mod axis;
mod lane;

use collscope_analysis::stats::{Position, op_bytes};
use collscope_model::job::{Liveness, OpState, Rank};
use collscope_model::text;
use rustc_hash::FxHashMap;

use self::axis::{Axis, CUT_WIDTH};
use self::lane::{Bar, Lane};
use super::{Page, Text, about, legend, put};
use crate::whereabouts::places;
use crate::words::{self, counted};

/// Up to this many ranks are all in view. Of more, a few that tell the story are.
const MOST_IN_VIEW: usize = 32;
const CHOSEN: usize = 16;
const OPS_IN_VIEW: usize = 40;
/// The limits of the lanes that are folded away.
const MOST_FOLDED_LANES: usize = 2_048;
const MOST_FOLDED_BARS: usize = 12_288;
/// The part of the axis, in percent, that is kept for ops that never end and for remarks.
const TAIL: f64 = 26.0;

pub(super) fn last_ops(page: &Page<'_>, out: &mut String) {
    let job = page.view.job;
    if job.records() == 0 {
        return about(out, "The input holds no ops.");
    }
    let timed = lane::is_timed(job);
    about(
        out,
        match timed {
            true => {
                "Each bar is one op; point at it for details. A long wait is not drawn to scale."
            }
            false => "This source has no times, so ops are in the order issued.",
        },
    );
    let all = positions(page);
    let mut in_view = all.clone();
    if all.len() > MOST_IN_VIEW {
        let chosen = chosen(page);
        in_view.retain(|at| chosen.contains(&at.rank.rank));
    }
    let lanes = lane::lanes(&in_view, OPS_IN_VIEW, timed);
    key(page, out, &lanes);
    draw(page, out, &lanes, timed, true);
    if in_view.len() == all.len() {
        return;
    }
    let folded = &all[..all.len().min(MOST_FOLDED_LANES)];
    let which = if folded.len() == all.len() { "all" } else { "the first" };
    put!(out, "<details><summary>Show {which} {}</summary>\n", counted(folded.len(), "rank"));
    let most = (MOST_FOLDED_BARS / folded.len()).min(OPS_IN_VIEW);
    draw(page, out, &lane::lanes(folded, most, timed), timed, false);
    out.push_str("</details>\n");
}

/// Where each rank is. If its source records no completions, only the verdict can tell.
fn positions<'a>(page: &Page<'a>) -> Vec<Position<'a>> {
    let stuck: FxHashMap<u32, usize> =
        page.diagnosis.stuck.iter().map(|at| (at.rank, at.op)).collect();
    let position = |rank: &'a Rank| match (Position::of(rank), stuck.get(&rank.rank)) {
        (Position { oldest: None, .. }, Some(&op)) => {
            Position { rank, oldest: Some(op), unfinished: 1 }
        }
        (position, _) => position,
    };
    page.view.job.ranks().iter().map(position).collect()
}

/// The colours that these lanes use.
fn key(page: &Page<'_>, out: &mut String, lanes: &[Lane<'_>]) {
    let finished = |op| {
        let mut bars = lanes.iter().flat_map(|lane| &lane.bars);
        bars.any(|bar| bar.op.call.kind == op && bar.end.is_some())
    };
    let ops = page.ops.iter().filter(|&&op| finished(op));
    let any = |blamed| {
        let mut inside = lanes.iter().map(|lane| lane.position).filter(|at| at.unfinished > 0);
        inside.any(|at| page.blames(at.rank.rank) == blamed)
    };
    let states = [
        ("bad", "stuck, and named above", page.is_hung() && any(true)),
        ("waiting", "stuck", page.is_hung() && any(false)),
        ("flying", "in flight", !page.is_hung() && (any(true) || any(false))),
        ("queued", "queued behind it", lanes.iter().any(|lane| lane.position.unfinished > 1)),
    ];
    let states = states.into_iter().filter(|&(.., used)| used);
    let ops = ops.map(|&op| (format!("c{}", page.colour(op)), op.to_string()));
    legend(out, ops.chain(states.map(|(class, meaning, _)| (class.into(), meaning.into()))));
}

/// The ranks that the verdict names, one from each place that ranks are in, and their neighbours.
fn chosen(page: &Page<'_>) -> Vec<u32> {
    let job = page.view.job;
    let mut places = places(job, |_| false);
    places.sort_by_key(|place| place.ranks.len());
    let numbers = || job.ranks().iter().map(|rank| rank.rank);
    let blamed: Vec<u32> = numbers().filter(|&rank| page.blames(rank)).take(CHOSEN / 2).collect();
    let neighbours =
        blamed.iter().flat_map(|&rank| [rank.saturating_sub(1), rank.saturating_add(1)]);
    let spread = numbers().step_by(job.ranks().len() / CHOSEN);
    let wanted = blamed.iter().copied().chain(places.iter().map(|place| place.ranks[0]));
    let mut chosen: Vec<u32> = Vec::new();
    for rank in wanted.chain(neighbours).chain(spread).filter(|&rank| job.rank(rank).is_some()) {
        if chosen.len() < CHOSEN && !chosen.contains(&rank) {
            chosen.push(rank);
        }
    }
    chosen
}

fn draw(page: &Page<'_>, out: &mut String, lanes: &[Lane<'_>], timed: bool, detailed: bool) {
    let bars = || lanes.iter().flat_map(|lane| &lane.bars);
    let has_tail = page.is_hung() || bars().any(|bar| bar.end.is_none());
    let moments = bars().flat_map(|bar| [Some(bar.start), bar.end]).flatten().collect();
    let axis = Axis::new(moments, if has_tail { 100.0 - TAIL } else { 99.8 });

    out.push_str("<div class=\"lanes\">\n");
    for lane in lanes {
        let rank = lane.position.rank;
        let host = Text(rank.host.as_deref().map(words::name).unwrap_or_default());
        let (number, mark) = (rank.rank, page.mark(rank.rank));
        put!(out, "<span class=\"{mark}\" title=\"{host}\">rank {number}</span><div>");
        for bar in &lane.bars {
            draw_bar(page, out, &axis, lane, bar, detailed);
        }
        if page.is_hung() && lane.position.oldest.is_none() {
            put!(out, "<em class=\"{mark}\">{}</em>", idle(rank));
        }
        out.push_str("</div>\n");
    }
    if timed {
        out.push_str("<span></span><div class=\"axis\">");
        for ns in axis.ticks() {
            let label = if ns == 0 { "0".into() } else { text::duration(ns) };
            put!(out, "<em style=\"left:{:.1}%\">{label}</em>", axis.x(axis.first + ns));
        }
        for &(from, to) in &axis.cuts {
            let (x, length) = (axis.x(from), text::duration(to - from));
            put!(out, "<i class=\"cut\" style=\"left:{x:.1}%;width:{CUT_WIDTH}%\">{length}</i>");
        }
        out.push_str("</div>\n");
    }
    out.push_str("</div>\n");
}

/// What a rank of a hung job that has no unfinished op is doing.
fn idle(rank: &Rank) -> &'static str {
    match (rank.liveness, rank.ops.last().map(|op| op.state)) {
        (Liveness::Silent, _) => "silent, in no op",
        (Liveness::Exited, _) => "exited, in no op",
        (_, Some(OpState::Unknown)) => "issued no more",
        _ => "in no op",
    }
}

fn draw_bar(
    page: &Page<'_>,
    out: &mut String,
    axis: &Axis,
    lane: &Lane<'_>,
    bar: &Bar<'_>,
    detailed: bool,
) {
    let (job, rank) = (page.view.job, lane.position.rank);
    let mut tip = vec![words::op(rank, bar.op)];
    if detailed {
        tip[0] = words::op_on_comm(job, rank, bar.op);
        let bytes = op_bytes(job.comm(rank.member_of(bar.op).comm), bar.op);
        tip.extend(bytes.map(text::bytes));
        tip.extend(bar.op.running_ns().map(text::duration));
        tip.extend(words::call_site(bar.op));
    }
    let (tip, x) = (Text(tip.join(", ")), axis.x(bar.start));
    let is_oldest = lane.position.inside().is_some_and(|op| std::ptr::eq(op, bar.op));
    if let Some(end) = bar.end {
        let (colour, width) = (page.colour(bar.op.call.kind), axis.x(end) - x);
        put!(
            out,
            "<i class=\"c{colour}\" style=\"left:{x:.1}%;width:{width:.1}%\" title=\"{tip}\"></i>"
        );
    } else if is_oldest {
        let class = if page.is_hung() { "stuck" } else { "flying" };
        let mut label = vec![words::op(rank, bar.op)];
        label.extend(lane.position.waited_ns().map(text::duration));
        label.extend((rank.liveness == Liveness::Silent).then(|| "silent".into()));
        let behind = lane.position.unfinished - 1;
        label.extend((behind > 0).then(|| format!("{behind} queued")));
        let label = Text(label.join(", "));
        put!(out, "<i class=\"open {class}\" style=\"left:{x:.1}%\" title=\"{tip}\">{label}</i>");
    } else {
        put!(out, "<i class=\"queued\" style=\"left:{x:.1}%\" title=\"{tip}, queued\"></i>");
    }
}
