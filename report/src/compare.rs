//! Two runs side by side, as text and as JSON.

use collscope_analysis::compare::{Comparison, Key, Row, Side};
use collscope_model::job::Frame;
use collscope_model::{SizeClass, text};
use serde::Serialize;

use super::summary::millis;
use super::table::{self, Column, wrap};
use super::words::{self, ABSENT, counted, percent};

const WIDTH: usize = 100;
const MOST_ROWS: usize = 15;

pub(crate) const COLUMNS: [Column; 8] = [
    Column::Text("called at"),
    Column::Words("op"),
    Column::Figure("size"),
    Column::Figure("ops"),
    Column::Figure("before"),
    Column::Figure("after"),
    Column::Figure("in op"),
    Column::Figure("in work"),
];

/// One word for the outcome, and a sentence.
pub(crate) fn headline(comparison: &Comparison, threshold: f64) -> (&'static str, String) {
    let Some(ratio) = comparison.ratio else {
        return ("inconclusive", "a run has no times, so they cannot be compared".into());
    };
    let beyond = threshold.max(comparison.noise.unwrap_or(0.0));
    let word = match comparison.regressed {
        true => "regressed",
        false if 1.0 - ratio > beyond => "improved",
        false => "unchanged",
    };
    let [before, after] = comparison.times.map(|time| text::duration(time.ns as u64));
    let what = if comparison.per_step { "the mean step takes" } else { "the run takes" };
    let noise = comparison.noise.map_or("unknown".into(), |noise| format!("{:.1}%", 100.0 * noise));
    let (change, threshold) = (100.0 * (ratio - 1.0), (1e4 * threshold).round() / 100.0);
    let figures = format!("{change:+.1}%; noise {noise}, threshold {threshold}%");
    (word, format!("{what} {after} instead of {before} ({figures})"))
}

/// What else differs between the runs.
pub(crate) fn remarks(comparison: &Comparison) -> Vec<String> {
    let mut remarks = Vec::new();
    let splits = comparison.timings.each_ref().map(|timing| &timing.split);
    if splits.iter().all(|split| split.communication_share.is_some()) {
        let [was, is] = splits.map(|split| percent(split.communication_share));
        let [waited, waits] = splits.map(|split| percent(split.wait_share));
        remarks.push(format!(
            "Communication went from {was} to {is} of the time, and waiting from {waited} to {waits} of that."
        ));
    }
    let [before, after] = splits.map(|split| split.ranks.len());
    if before != after {
        remarks.push(format!(
            "The first run has {}, and the second {after}.",
            counted(before, "rank")
        ));
    }
    match comparison.timings.each_ref().map(|timing| timing.steps.as_ref()) {
        [Some(before), Some(after)] if !comparison.per_step => remarks.push(format!(
            "The first run's ops repeat in {}, and the second's in {} that are not like them, so \
             their whole times are compared.",
            counted(before.count, "step"),
            words::count(after.count)
        )),
        [Some(before), Some(after)] if before.count != after.count => remarks.push(format!(
            "The first run has {}, and the second {}.",
            counted(before.count, "step"),
            words::count(after.count)
        )),
        [Some(_), Some(_)] => {}
        _ => remarks
            .push("Steps were not found in both runs, so their whole times are compared.".into()),
    }
    if comparison.timings.iter().any(|timing| !timing.culprits.is_empty()) {
        let [before, after] =
            comparison.timings.each_ref().map(|timing| !timing.culprits.is_empty());
        let which = if before && after {
            "Each run"
        } else if after {
            "The second run"
        } else {
            "The first run"
        };
        remarks.push(format!("{which} has a straggler, which `collscope analyze` names."));
    }
    remarks
}

pub(crate) fn legend(comparison: &Comparison) -> String {
    let unit = if comparison.per_step { "one step" } else { "the whole run" };
    format!(
        "Figures are for {unit} of the mean rank. A row's time is its ops and the work that leads up \
         to them; the last two columns split its change. ~ marks a change within the noise."
    )
}

fn site(key: &Key) -> String {
    let frame = key.file.clone().map(|file| Frame { function: None, file, line: key.line });
    let tag = key.tag.as_deref().map(|tag| format!("[{}]", words::name(tag)));
    let (place, function) = (frame.as_ref().map(words::place), key.function.as_deref());
    // A narrow column cuts the end off, and an address in a library says less than a name.
    let parts = match function.map(words::function) {
        Some(function) if key.line == 0 => {
            [function.rsplit("::").next().map(str::to_owned), tag, place]
        }
        function => [place, tag, function],
    };
    parts
        .into_iter()
        .flatten()
        .reduce(|site, more| format!("{site} {more}"))
        .unwrap_or(ABSENT.into())
}

pub(crate) fn cells(row: &Row) -> Vec<String> {
    let [before, after] = &row.sides;
    let ops = row.sides.each_ref().map(|side| ((side.ops * 100.0).round() / 100.0).to_string());
    let time = |side: &Side| {
        words::duration((side.ops > 0.0).then_some((side.work_ns + side.in_op_ns) as u64))
    };
    let size =
        |size: Option<SizeClass>| size.map_or(ABSENT.into(), |size| text::bytes(size.max_bytes()));
    let change = |ns: f64| {
        let noise = if row.significant == Some(false) { "~" } else { "" };
        format!("{noise}{}{}", if ns < 0.0 { '-' } else { '+' }, text::duration(ns.abs() as u64))
    };
    vec![
        site(&row.key),
        row.key.name.as_deref().map_or(row.key.op.to_string(), |name| words::clip(name, 20)),
        match before.size.filter(|&was| Some(was) != row.key.size) {
            Some(was) => format!("{} to {}", size(Some(was)), size(row.key.size)),
            None => size(row.key.size),
        },
        if ops[0] == ops[1] { ops[0].clone() } else { ops.join(" to ") },
        time(before),
        time(after),
        change(after.in_op_ns - before.in_op_ns),
        change(after.work_ns - before.work_ns),
    ]
}

pub fn text(comparison: &Comparison, threshold: f64) -> String {
    let (word, sentence) = headline(comparison, threshold);
    let mut lines = vec![wrap(&format!("{word}: {sentence}"), WIDTH)];
    lines.extend(remarks(comparison).iter().map(|remark| wrap(remark, WIDTH)));
    let rows: Vec<_> = comparison.rows.iter().take(MOST_ROWS).map(cells).collect();
    if !rows.is_empty() {
        lines.push(String::new());
        lines.extend(table::lines(&COLUMNS, &rows, WIDTH));
        let left_out = comparison.rows.len() - rows.len();
        lines.extend(
            (left_out > 0)
                .then(|| format!("... and {}, in --json", counted(left_out, "smaller change"))),
        );
        lines.extend([String::new(), wrap(&legend(comparison), WIDTH)]);
    }
    lines.join("\n") + "\n"
}

/// Its field names are a promise: add to them, never rename.
#[derive(Serialize)]
pub struct Json<'a> {
    step_ratio: Option<f64>,
    regressed: bool,
    threshold: f64,
    noise: Option<f64>,
    per_step: bool,
    before: Run,
    after: Run,
    rows: Vec<JsonRow<'a>>,
}

#[derive(Serialize)]
struct Run {
    step_ms: f64,
    steps: Option<u64>,
    communication_share: Option<f64>,
    wait_share: Option<f64>,
}

#[derive(Serialize)]
struct JsonRow<'a> {
    function: Option<&'a str>,
    file: Option<&'a str>,
    line: Option<u32>,
    tag: Option<&'a str>,
    op: &'static str,
    name: Option<&'a str>,
    max_bytes: Option<u64>,
    change_us: f64,
    significant: Option<bool>,
    before: JsonSide,
    after: JsonSide,
}

#[derive(Serialize)]
struct JsonSide {
    max_bytes: Option<u64>,
    ops: f64,
    work_us: f64,
    in_op_us: f64,
    wait_us: f64,
}

pub fn json(comparison: &Comparison, threshold: f64) -> Json<'_> {
    let micros = |ns: f64| ns.round() / 1e3;
    let [before, after] = [0, 1].map(|run| {
        let timing = &comparison.timings[run];
        Run {
            step_ms: millis(comparison.times[run].ns),
            steps: timing.steps.as_ref().map(|steps| steps.count),
            communication_share: timing.split.communication_share,
            wait_share: timing.split.wait_share,
        }
    });
    let rows = comparison.rows.iter().map(|Row { key, sides, change_ns, significant }| {
        let [before, after] = sides.each_ref().map(|side| JsonSide {
            max_bytes: side.size.map(|size| size.max_bytes()),
            ops: side.ops,
            work_us: micros(side.work_ns),
            in_op_us: micros(side.in_op_ns),
            wait_us: micros(side.wait_ns),
        });
        JsonRow {
            function: key.function.as_deref(),
            file: key.file.as_deref(),
            line: (key.line != 0).then_some(key.line),
            tag: key.tag.as_deref(),
            op: key.op.name(),
            name: key.name.as_deref(),
            max_bytes: key.size.map(|size| size.max_bytes()),
            change_us: micros(*change_ns),
            significant: *significant,
            before,
            after,
        }
    });
    let Comparison { ratio: step_ratio, regressed, noise, per_step, .. } = *comparison;
    Json { step_ratio, regressed, threshold, noise, per_step, before, after, rows: rows.collect() }
}
