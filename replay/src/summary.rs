//! What a replay, or its check, has to say: as text and as JSON.

use collscope_model::text::{self, printable};
use collscope_report::table::{self, Column, wrap};
use collscope_report::words::{self, ABSENT, counted};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::deviations::{Deviations, Omission};
use crate::rows::{Row, rows};
use crate::run::Outcome;
use crate::select::Listed;

const WIDTH: usize = 100;
/// Of each list, in the text. The JSON has them all.
const MOST_LINES: usize = 20;

/// What the planner found out.
#[derive(Serialize, Deserialize)]
pub struct Overview {
    /// The check's diagnosis, as `analyze` has one in its JSON.
    pub check: Map<String, Value>,
    /// The check found a fault.
    pub faulty: bool,
    /// The source's number for each rank of the replay.
    pub ranks: Vec<u32>,
    /// The calls of the busiest rank.
    pub planned: u64,
    /// The names of the ops among them.
    pub kinds: Vec<String>,
    pub comms: Vec<Listed>,
    pub deviations: Deviations,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
struct Failure {
    /// As the replay numbers them.
    ranks: Vec<u32>,
    error: String,
}

#[derive(Default, Serialize)]
struct Figures {
    backend: Option<&'static str>,
    calls: u64,
    wrong: u64,
    verified: bool,
    elapsed_us: f64,
    rows: Vec<Row>,
    failures: Vec<Failure>,
}

pub struct Summary {
    overview: Overview,
    figures: Figures,
}

impl Summary {
    /// Of a replay that did not run.
    pub fn of_check(overview: Overview) -> Self {
        Self { overview, figures: Figures::default() }
    }

    pub fn of_run(
        mut overview: Overview,
        outcomes: Vec<Outcome>,
        backend: &'static str,
        verified: bool,
    ) -> Self {
        let rows = rows(&outcomes);
        let wrong = rows.iter().map(|row| row.wrong).sum();
        let mut figures =
            Figures { backend: Some(backend), wrong, verified, rows, ..Figures::default() };
        for (outcome, rank) in outcomes.into_iter().zip(0..) {
            let calls = outcome.tallies.iter().map(|tally| tally.replayed.calls).sum();
            figures.calls = figures.calls.max(calls);
            figures.elapsed_us = figures.elapsed_us.max(outcome.elapsed_ns as f64 / 1e3);
            overview.deviations.absorb(outcome.deviations, overview.ranks[rank as usize]);
            let Some(error) = outcome.failure else { continue };
            match figures.failures.iter_mut().find(|failure| failure.error == error) {
                Some(same) => same.ranks.push(rank),
                None => figures.failures.push(Failure { ranks: vec![rank], error }),
            }
        }
        Self { overview, figures }
    }

    pub fn succeeded(&self) -> bool {
        let Figures { wrong, failures, .. } = &self.figures;
        *wrong == 0 && failures.is_empty()
    }

    pub fn json(&self) -> impl Serialize {
        #[derive(Serialize)]
        struct Json<'a> {
            #[serde(flatten)]
            figures: &'a Figures,
            planned: u64,
            skipped: u64,
            skips: Vec<Omission<'a>>,
            ignored: Vec<Omission<'a>>,
            notes: Vec<&'a String>,
            ranks: usize,
            source_ranks: &'a [u32],
            comms: &'a [Listed],
            #[serde(flatten)]
            check: &'a Map<String, Value>,
            warnings: &'a [String],
        }
        let Overview { check, ranks, planned, comms, deviations, warnings, .. } = &self.overview;
        Json {
            figures: &self.figures,
            planned: *planned,
            skipped: deviations.skipped(),
            skips: deviations.skips(),
            ignored: deviations.ignored(),
            notes: deviations.notes.iter().collect(),
            ranks: ranks.len(),
            source_ranks: ranks,
            comms,
            check,
            warnings,
        }
    }

    /// What a check adds to its verdict.
    pub fn plan_text(&self) -> String {
        let Overview { planned, ranks, deviations, .. } = &self.overview;
        let (calls, ranks) = (counted(*planned, "call"), counted(ranks.len(), "rank"));
        let skipped = words::count(deviations.skipped());
        format!("would replay {calls} on {ranks}; {skipped} skipped\n{}", remarks(deviations))
    }

    pub fn text(&self) -> String {
        let Figures { backend, calls, wrong, verified, elapsed_us, rows, failures } = &self.figures;
        let Overview { planned, ranks, deviations, faulty, .. } = &self.overview;
        let mut lines = Vec::new();
        match (faulty, self.succeeded()) {
            (true, true) => lines.push("the fault did not show in this replay".to_owned()),
            (true, _) => lines.push("reproduced: the replay failed too".to_owned()),
            (false, _) if !failures.is_empty() => lines.push("the replay failed".to_owned()),
            _ => {}
        }
        let failure = |Failure { ranks, error }: &Failure| {
            format!("  {}: {}", words::ranks(ranks, 8), printable(error))
        };
        lines.extend(at_most(failures.iter().map(failure)));

        let calls = match failures.is_empty() {
            true => counted(*calls, "call"),
            false => format!("{} of {}", words::count(*calls), counted(*planned, "call")),
        };
        let results = match (verified, wrong) {
            (false, _) => "results not verified".to_owned(),
            (true, 0) => "no wrong results".to_owned(),
            (true, wrong) => counted(*wrong, "WRONG result"),
        };
        lines.push(format!(
            "replayed {calls} on {} ({}) in {}: {results}, {} skipped",
            counted(ranks.len(), "rank"),
            backend.unwrap_or_default(),
            text::duration((elapsed_us * 1e3) as u64),
            words::count(deviations.skipped()),
        ));
        if !rows.is_empty() {
            lines.push(String::new());
            lines.extend(table_of(rows));
        }
        let remarks = remarks(deviations);
        lines.join("\n") + if remarks.is_empty() { "\n" } else { "\n\n" } + &remarks
    }
}

fn table_of(rows: &[Row]) -> Vec<String> {
    let has_recorded = rows.iter().any(|row| row.recorded_time_us.is_some());
    let has_wrong = rows.iter().any(|row| row.wrong > 0);
    let mut columns = vec![Column::Words("op"), Column::Words("algo")];
    columns.extend(["ranks", "size", "calls", "time", "algbw", "busbw"].map(Column::Figure));
    columns.extend(["recorded", "busbw"].map(Column::Figure).into_iter().filter(|_| has_recorded));
    columns.extend(has_wrong.then_some(Column::Figure("wrong")));
    let time = |us: f64| text::duration((us * 1e3).round() as u64);
    let rate = |gbs: f64| if gbs < 1.0 { format!("{gbs:.3}") } else { format!("{gbs:.2}") };
    let cells = |row: &Row| {
        let mut cells = vec![
            format!("{}{}", row.op, if row.grouped { "*" } else { "" }),
            row.algo.clone(),
            row.ranks.to_string(),
            size(row),
            words::count(row.calls),
            time(row.time_us),
            rate(row.algbw_gbs),
            rate(row.busbw_gbs),
        ];
        let recorded = [row.recorded_time_us.map(time), row.recorded_busbw_gbs.map(rate)];
        let recorded = recorded.map(|cell| cell.unwrap_or(ABSENT.to_owned()));
        cells.extend(recorded.into_iter().filter(|_| has_recorded));
        cells.extend(has_wrong.then(|| words::count(row.wrong)));
        cells
    };
    let mut lines = table::lines(&columns, &rows.iter().map(cells).collect::<Vec<_>>(), WIDTH);
    let mut legend = "Times are means over calls and ranks; bandwidths are in GB/s.".to_owned();
    if rows.iter().any(|row| row.grouped) {
        legend += " * In a group, with the whole group's time.";
    }
    if rows.iter().any(|row| row.mixed_sizes) {
        legend += " ~ The mean of several sizes.";
    }
    if !has_recorded {
        legend += " The source has no durations.";
    }
    lines.extend([String::new(), wrap(&legend, WIDTH)]);
    lines
}

/// Exact, so that rows of nearly the same size can be told apart.
fn size(row: &Row) -> String {
    match text::bytes(row.bytes) {
        about if row.mixed_sizes => format!("~{about}"),
        about if about.contains('.') => format!("{} B", words::count(row.bytes)),
        exact => exact,
    }
}

/// What was skipped, ignored and assumed, a line each.
pub fn remarks(deviations: &Deviations) -> String {
    let skip = |Omission { op, reason, calls, ranks }: Omission| {
        let (calls, ranks) = (words::count(calls), words::ranks(&ranks, 4));
        format!("skipped: {calls} {} on {ranks}: {}", words::name(op), printable(reason))
    };
    let mut lines: Vec<String> = at_most(deviations.skips().into_iter().map(skip)).collect();
    let ignored = deviations.ignored();
    if !ignored.is_empty() {
        let each =
            ignored.iter().map(|o| format!("{} {}", words::count(o.calls), words::name(o.op)));
        let each = at_most(each).collect::<Vec<_>>().join(", ");
        lines.push(format!("note: calls that move no data were left out: {each}"));
    }
    lines.extend(deviations.notes.iter().map(|note| format!("note: {note}")));
    lines.iter().map(|line| wrap(line, WIDTH) + "\n").collect()
}

fn at_most(lines: impl ExactSizeIterator<Item = String>) -> impl Iterator<Item = String> {
    let more = lines.len().saturating_sub(MOST_LINES);
    lines.take(MOST_LINES).chain((more > 0).then(|| format!("and {more} more, in --json")))
}
