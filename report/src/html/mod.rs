//! The report as one page: plain HTML, CSS and SVG, with no script and nothing to fetch.
//!
//! Every part is capped, so the page's size is bounded whatever the job's.

mod bars;
mod chart;
pub mod compare;
mod heat;
mod links;
mod ranks;
mod stacks;
mod steps;
mod timeline;
mod verdict;

use std::fmt;

use collscope_analysis::diagnosis::{Diagnosis, diagnose};
use collscope_analysis::slowdown::Timing;
use collscope_model::OpKind;
use collscope_model::text::{duration, printable};

use super::sites;
use super::table::Column;
use super::view::View;
use super::words::{self, count, counted};

const MOST_ROWS: usize = 300;
const MOST_SITES: usize = 20;
const MOST_WARNINGS: usize = 20;
/// How many colours the style sheet has, as classes `c0` and up. The last is grey.
const COLOURS: usize = 7;

/// Appends to a `String`, which cannot fail.
macro_rules! put {
    ($out:expr, $($format:tt)+) => {{
        use std::fmt::Write;
        let _ = write!($out, $($format)+);
    }};
}
use put;

/// Text that stays text in an element or a quoted attribute. All text from a job goes through it.
struct Text<T>(T);

impl<T: AsRef<str>> fmt::Display for Text<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        printable(self.0.as_ref()).chars().try_for_each(|c| match c {
            '&' => f.write_str("&amp;"),
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '"' => f.write_str("&#34;"),
            '\'' => f.write_str("&#39;"),
            c => fmt::Write::write_char(f, c),
        })
    }
}

/// What the parts of the page share.
struct Page<'a> {
    view: &'a View<'a>,
    diagnosis: Diagnosis,
    /// The job's kinds of op. Each keeps its colour all down the page.
    ops: Vec<OpKind>,
}

impl Page<'_> {
    fn colour(&self, op: OpKind) -> usize {
        self.ops.iter().position(|&known| known == op).unwrap_or(COLOURS).min(COLOURS - 1)
    }

    /// Whether the verdict names the rank, as a culprit or for lack of one as a suspect.
    fn blames(&self, rank: u32) -> bool {
        let Diagnosis { culprits, suspects, .. } = &self.diagnosis;
        if culprits.is_empty() { suspects } else { culprits }.binary_search(&rank).is_ok()
    }

    /// The class that marks such a rank.
    fn mark(&self, rank: u32) -> &'static str {
        if self.blames(rank) { "blamed" } else { "" }
    }

    /// The same in a picture of the job's speed: a rank that hung it need not be one that was slow.
    fn mark_if_slow(&self, rank: u32) -> &'static str {
        if self.is_hung() { "" } else { self.mark(rank) }
    }
}

/// A section's id, its title and what writes it.
type Section = (&'static str, &'static str, fn(&Page<'_>, &mut String));

const SECTIONS: &[Section] = &[
    ("steps", "Step time over the run", steps::over_the_run),
    ("ranks", "Time by rank", ranks::time_by_rank),
    ("work", "Own work by rank", heat::work_by_rank),
    ("sites", "Call sites", call_sites),
    ("time", "Time by kind of op", bars::time),
    ("sizes", "Latency and bandwidth by size", chart::sizes),
    ("phases", "Phase split", bars::phases),
    ("timeline", "Timeline of the last ops", timeline::last_ops),
    ("rows", "All figures", rows),
];

pub fn render(view: &View<'_>) -> String {
    let mut ops: Vec<OpKind> = Vec::new();
    for (_, row) in view.by_cost() {
        if !ops.contains(&row.kind.op) {
            ops.push(row.kind.op);
        }
    }
    // The costliest get the colours, in an order that holds from one run to the next.
    let coloured = ops.len().min(COLOURS - 1);
    ops[..coloured].sort();
    let page = Page { view, diagnosis: diagnose(view.job), ops };

    let mut out = head(page.diagnosis.verdict.name());
    header(view, &mut out);
    verdict::verdict(&page, &mut out);
    stacks::groups(&page, &mut out);
    figures(view, &mut out);
    out.push_str("<nav>");
    for (id, title, _) in SECTIONS {
        put!(out, "<a href=\"#{id}\">{title}</a>");
    }
    out.push_str("</nav>\n");
    for (id, title, write) in SECTIONS {
        put!(out, "<section id=\"{id}\"><h2>{title}</h2>\n");
        write(&page, &mut out);
        out.push_str("</section>\n");
    }
    links::section(&page, &mut out);
    out + "</body></html>\n"
}

/// The page up to its body's content.
fn head(title: &str) -> String {
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>collscope: {title}</title>\n<style>\n{}</style></head><body>\n",
        include_str!("page.css"),
    )
}

fn header(view: &View<'_>, out: &mut String) {
    let ranks = view.job.ranks();
    put!(out, "<header><b>collscope {}</b>", env!("CARGO_PKG_VERSION"));
    if let Some(run) = view.job.run_id() {
        put!(out, "<span>run {}</span>", Text(words::name(run)));
    }
    let mut hosts: Vec<&str> = ranks.iter().filter_map(|rank| rank.host.as_deref()).collect();
    hosts.sort_unstable();
    hosts.dedup();
    if !hosts.is_empty() {
        put!(out, "<span>{}</span>", counted(hosts.len(), "host"));
    }
    let known = ranks.iter().map(|rank| rank.as_of.or_else(|| rank.ops.last()?.begin));
    if let Some(time) = known.max().flatten() {
        put!(out, "<span>as of {}</span>", words::utc(time));
    }
    out.push_str("</header>\n");
}

/// The totals, and what limits them.
fn figures(view: &View<'_>, out: &mut String) {
    let totals = &view.profile.totals;
    out.push_str("<dl class=\"figures\">");
    let Timing { steps, split, slowdown, .. } = view.timing();
    let hedge = if split.estimated {
        "about "
    } else if split.overlapped {
        "up to "
    } else {
        ""
    };
    let share = |share: Option<f64>| share.map(|_| format!("{hedge}{}", words::percent(share)));
    let figures = [
        ("Median step", steps.as_ref().map(|steps| duration(steps.p50_ns as u64))),
        ("Steps", steps.as_ref().map(|steps| count(steps.count))),
        ("In communication", share(split.communication_share)),
        ("Of that, waiting", share(split.wait_share)),
        ("Slowdown", slowdown.map(|slowdown| format!("{slowdown:.2}x"))),
        ("Records of", Some(view.ranks())),
        ("Ops", Some(count(totals.ops))),
        ("Samples", Some(count(totals.samples))),
        ("Forced", (totals.forced > 0).then(|| count(totals.forced))),
        ("Dropped", (totals.dropped > 0).then(|| count(totals.dropped))),
    ];
    for (name, value) in figures.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))) {
        put!(out, "<div><dt>{name}</dt><dd>{value}</dd></div>");
    }
    out.push_str("</dl>\n");

    let warnings = view.job.warnings();
    let more = warnings.len().saturating_sub(MOST_WARNINGS);
    let more = (more > 0).then(|| format!("And {}.", counted(more, "more warning")));
    for warning in warnings.iter().take(MOST_WARNINGS).chain(&more) {
        put!(out, "<p class=\"note unsure\">{}</p>\n", Text(words::clip(warning, 400)));
    }
}

fn about(out: &mut String, text: &str) {
    put!(out, "<p class=\"about\">{}</p>\n", Text(text));
}

/// A key to colours, from (class, meaning) pairs.
fn legend(out: &mut String, entries: impl IntoIterator<Item = (String, String)>) {
    out.push_str("<div class=\"legend\">");
    for (class, meaning) in entries {
        put!(out, "<span><i class=\"{class}\"></i>{}</span>", Text(meaning));
    }
    out.push_str("</div>\n");
}

fn table(out: &mut String, columns: &[Column], rows: impl IntoIterator<Item = Vec<String>>) {
    let class =
        |column: &Column| if let Column::Figure(_) = column { " class=\"figure\"" } else { "" };
    out.push_str("<div class=\"scroll\"><table><thead><tr>");
    for column @ (Column::Words(title) | Column::Text(title) | Column::Figure(title)) in columns {
        put!(out, "<th{}>{title}", class(column));
    }
    out.push_str("</thead>");
    for row in rows {
        out.push_str("\n<tr>");
        for (column, cell) in columns.iter().zip(row) {
            put!(out, "<td{}>{}", class(column), Text(cell));
        }
    }
    out.push_str("</table></div>\n");
}

fn call_sites(page: &Page<'_>, out: &mut String) {
    let rows = sites::rows(page.view, MOST_SITES);
    if rows.is_empty() {
        return about(out, "This input does not say where its ops were called.");
    }
    let left_out = page.view.sites.len() - rows.len();
    table(out, &sites::COLUMNS, rows);
    if left_out > 0 {
        about(out, &format!("And {}, in report --json.", counted(left_out, "cheaper call site")));
    }
}

fn rows(page: &Page<'_>, out: &mut String) {
    let view = page.view;
    let (rows, left_out) = view.table_rows(MOST_ROWS);
    if rows.is_empty() {
        return about(out, "The input holds no ops.");
    }
    let phases = view.phases();
    let mut titles = vec!["op", "algorithm", "size up to", "ops", "samples"];
    if view.is_timed() {
        titles.extend(["p50", "p99", "max", "bus GB/s", "time"]);
        titles.extend(phases.iter().map(|&phase| words::phase(phase)));
    }
    put!(out, "<div class=\"scroll\"><table><thead><tr><th>{}</thead>\n", titles.join("<th>"));
    let mut current = None;
    for (group, row) in rows {
        if current.replace(group) != Some(group) {
            put!(out, "<tr><th colspan=\"{}\">{}\n", titles.len(), Text(view.heading(group)));
        }
        out.push_str("<tr>");
        view.cells(row, &phases).iter().for_each(|cell| put!(out, "<td>{}", Text(cell)));
        out.push('\n');
    }
    out.push_str("</table></div>\n");
    if left_out > 0 {
        about(out, &format!("And {}, in report --json.", counted(left_out, "cheaper row")));
    }
}
