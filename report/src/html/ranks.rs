//! A bar for each rank: its own work, its waiting and its transfers.

use collscope_analysis::slowdown::RankTime;
use collscope_model::text::duration;

use super::{Page, Text, about, legend, put};
use crate::words::{self, counted};

const MOST_BARS: usize = 16;
/// In a larger job, this many ranks that work the most are shown, with the median and the least.
const BUSIEST: usize = 6;
const PARTS: [(&str, &str); 3] =
    [("c0", "own work"), ("c1", "waiting for a late peer"), ("c2", "transfer")];

pub(super) fn time_by_rank(page: &Page<'_>, out: &mut String) {
    let split = &page.view.timing().split;
    if split.communication_share.is_none() {
        return about(out, "This input does not say when its ops ended.");
    }
    let mut text =
        if split.per_step { "In a mean step." } else { "Over the ops that the input holds." }
            .to_owned();
    let mut shown: Vec<(&RankTime, &str)> = split.ranks.iter().map(|time| (time, "")).collect();
    if shown.len() > MOST_BARS {
        text += &format!(
            " Of {}, these work the most, the median amount and the least.",
            counted(shown.len(), "rank")
        );
        shown.sort_by(|a, b| b.0.work_ns.total_cmp(&a.0.work_ns));
        let others =
            [(shown[shown.len() / 2].0, " (median)"), (shown[shown.len() - 1].0, " (least)")];
        shown.truncate(BUSIEST);
        shown.extend(others);
    }
    about(out, &text);
    legend(out, PARTS.map(|(class, name)| (class.into(), name.into())));
    let longest = shown.iter().map(|(time, _)| time.total_ns()).fold(1.0, f64::max);
    out.push_str("<div class=\"bars\">\n");
    for (time, note) in shown {
        let host = page.view.job.rank(time.rank).and_then(|rank| rank.host.as_deref());
        let stage = time.place.map_or(String::new(), |place| format!(", stage {}", place.stage));
        put!(
            out,
            "<span class=\"{}\" title=\"{}\">rank {}{stage}{note}</span><div>",
            page.mark_if_slow(time.rank),
            Text(words::name(host.unwrap_or_default())),
            time.rank
        );
        let parts = [time.work_ns, time.wait_ns, time.transfer_ns];
        for ((class, _), ns) in PARTS.iter().zip(parts) {
            put!(out, "<i class=\"{class}\" style=\"width:{:.1}%\"></i>", 100.0 * ns / longest);
        }
        let [work, wait, transfer] = parts.map(|ns| duration(ns as u64));
        put!(out, "</div><span><small>{work} + {wait} + {transfer}</small></span>\n");
    }
    out.push_str("</div>\n");
}
