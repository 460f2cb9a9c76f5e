//! A bar for each costly kind of op: its share of the time, and its phases.

use collscope_analysis::stats::ProfileRow;
use collscope_model::{Phase, text};

use super::{COLOURS, Page, Text, about, legend, put};
use crate::words::{self, counted, percent};

const MOST_BARS: usize = 12;

fn label(page: &Page<'_>, group: usize, row: &ProfileRow) -> String {
    match &page.view.groups[..] {
        [_] => words::kind(&row.kind),
        groups => {
            format!(
                "{} on {}",
                words::kind(&row.kind),
                words::group_label(page.view.job, &groups[group])
            )
        }
    }
}

pub(super) fn time(page: &Page<'_>, out: &mut String) {
    let view = page.view;
    let timed = view.profile.estimated_ns > 0.0;
    let amount = |row: &ProfileRow| match timed {
        true => row.totals.estimated_ns().unwrap_or(0.0),
        false => row.totals.ops as f64,
    };
    let mut rows = view.by_cost();
    rows.retain(|(_, row)| amount(row) > 0.0);
    let (shown, rest) = rows.split_at(rows.len().min(MOST_BARS));
    let mut bars: Vec<(String, usize, f64)> = (shown.iter())
        .map(|&(group, row)| (label(page, group, row), page.colour(row.kind.op), amount(row)))
        .collect();
    if !rest.is_empty() {
        let sum = rest.iter().map(|(_, row)| amount(row)).sum();
        bars.push((counted(rest.len(), "other kind"), COLOURS - 1, sum));
    }

    about(
        out,
        match (timed, bars.is_empty()) {
            (true, _) => {
                "Exact op counts times the sampled mean, per rank. It includes waiting for late ranks."
            }
            (false, false) => "No op has a time, so the bars count ops.",
            (false, true) => "The input holds no ops.",
        },
    );
    let whole: f64 = bars.iter().map(|bar| bar.2).sum();
    let longest = bars.iter().map(|bar| bar.2).fold(0.0, f64::max);
    out.push_str("<div class=\"bars\">\n");
    for (label, colour, amount) in bars {
        let figure = match timed {
            true => text::duration((amount / view.profile.ranks as f64) as u64),
            false => counted(amount as u64, "op"),
        };
        put!(
            out,
            "<span>{}</span><div><i class=\"c{colour}\" style=\"width:{:.1}%\"></i></div>\
             <span><b>{}</b> <small>{figure}</small></span>\n",
            Text(label),
            100.0 * amount / longest,
            Text(percent(Some(amount / whole))),
        );
    }
    out.push_str("</div>\n");
    for note in &view.notes {
        put!(out, "<p class=\"note unsure\">{}</p>\n", Text(note));
    }
}

pub(super) fn phases(page: &Page<'_>, out: &mut String) {
    let phases = page.view.phases();
    if phases.is_empty() {
        return about(out, "No op in this input has phase times.");
    }
    about(
        out,
        "Shares of each kind's own running time. Phases may overlap, and so add up to more.",
    );
    let look = |phase| match phase {
        Phase::BufReg => ("c4", "buffer registration"),
        Phase::Ctrl => ("c3", "control: waiting for peers"),
        _ => ("c2", "data transfer"),
    };
    legend(out, phases.iter().map(|&phase| look(phase)).map(|(c, text)| (c.into(), text.into())));
    let split = |row: &ProfileRow| -> Vec<(Phase, f64)> {
        phases.iter().filter_map(|&phase| Some((phase, row.totals.phase_share(phase)?))).collect()
    };
    let rows = page.view.by_cost().into_iter().map(|(group, row)| (group, row, split(row)));
    out.push_str("<div class=\"bars\">\n");
    for (group, row, shares) in rows.filter(|(.., shares)| !shares.is_empty()).take(MOST_BARS) {
        let whole = shares.iter().map(|(_, share)| share).sum::<f64>().max(1.0);
        put!(out, "<span>{}</span><div class=\"stack\">", Text(label(page, group, row)));
        let mut figures = Vec::new();
        for (phase, share) in shares {
            put!(
                out,
                "<i class=\"{}\" style=\"width:{:.1}%\"></i>",
                look(phase).0,
                100.0 * share / whole
            );
            figures.push(format!("{} {}", words::phase(phase), percent(Some(share))));
        }
        put!(out, "</div><span><small>{}</small></span>\n", Text(figures.join(", ")));
    }
    out.push_str("</div>\n");
}
