//! The top of the page: the answer, and where each rank stopped.

use collscope_analysis::diagnosis::Verdict;
use collscope_model::text::rank_ranges;

use super::{Page, Text, about, put};
use crate::whereabouts::places;
use crate::words::{self, ABSENT, counted};

const MOST_LINES: usize = 60;
const MOST_PLACES: usize = 16;

impl Page<'_> {
    /// Whether the job's unfinished ops are stuck, and not merely in flight.
    pub(super) fn is_hung(&self) -> bool {
        use Verdict::{Healthy, Inconclusive, Running, Straggler};
        !matches!(self.diagnosis.verdict, Healthy | Running | Straggler | Inconclusive)
    }
}

pub(super) fn verdict(page: &Page<'_>, out: &mut String) {
    let tone = match page.diagnosis.verdict {
        Verdict::Healthy | Verdict::Running => "good",
        Verdict::Inconclusive => "unsure",
        _ => "bad",
    };
    let text = page.diagnosis.to_string();
    let mut lines = text.trim_end().lines().map(|line| words::clip(line, 400));
    let headline = lines.next().unwrap_or_default();
    let (name, answer) = headline.split_at(headline.find(':').unwrap_or(0));
    put!(
        out,
        "<section id=\"verdict\" class=\"{tone}\"><h1><b>{}</b>{}</h1>\n",
        Text(name),
        Text(answer)
    );
    let details: Vec<_> =
        lines.by_ref().take(MOST_LINES).map(|line| Text(line).to_string()).collect();
    if !details.is_empty() {
        let more =
            if lines.next().is_some() { "\n... collscope analyze prints the rest" } else { "" };
        put!(out, "<pre>{}{more}</pre>\n", details.join("\n"));
    }
    if page.is_hung() {
        whereabouts(page, out);
    }
    out.push_str("</section>\n");
}

fn whereabouts(page: &Page<'_>, out: &mut String) {
    let job = page.view.job;
    let mut places = places(job, |rank| page.blames(rank));
    places.sort_by_key(|place| !page.blames(place.ranks[0]));
    let absent: Vec<u32> =
        (0..job.world_size().unwrap_or(0)).filter(|&rank| job.rank(rank).is_none()).collect();

    let known = |text: &str| (!text.is_empty() && text != ABSENT).then(|| text.to_owned());
    let mut rows: Vec<(&str, [Option<String>; 6])> = Vec::new();
    if let Some(&first) = absent.first() {
        let (ranks, what) = (known(&rank_ranges(&absent, 6)), known("left no record"));
        rows.push((page.mark(first), [ranks, what, None, None, None, None]));
    }
    rows.extend(places.iter().take(MOST_PLACES).map(|place| {
        let cells = [
            known(&rank_ranges(&place.ranks, 6)),
            known(&place.words),
            known(&words::duration(place.waited_ns)),
            known(&rank_ranges(&place.awaited, 4)),
            place.position.op().and_then(words::call_site),
            known(words::liveness(place.position.rank.liveness)),
        ];
        (page.mark(place.ranks[0]), cells)
    }));

    let titles = ["Ranks", "Where they are", "For", "Waiting on", "Called at", "Process"];
    let used = || (0..titles.len()).filter(|&at| rows.iter().any(|(_, cells)| cells[at].is_some()));
    out.push_str("<div class=\"scroll\"><table><thead><tr>");
    used().for_each(|at| put!(out, "<th>{}", titles[at]));
    out.push_str("</thead>\n");
    for (mark, cells) in &rows {
        put!(out, "<tr class=\"{mark}\">");
        used().for_each(|at| put!(out, "<td>{}", Text(cells[at].as_deref().unwrap_or(""))));
        out.push('\n');
    }
    out.push_str("</table></div>\n");
    if places.len() > MOST_PLACES {
        let ranks: usize = places[MOST_PLACES..].iter().map(|place| place.ranks.len()).sum();
        about(out, &format!("And {} elsewhere: see the timeline.", counted(ranks, "rank")));
    }
}
