//! What `analyze` says of the runs in its input.

use std::fmt::Write;

use anyhow::Result;
use collscope_analysis::diagnosis::Diagnosis;
use collscope_formats::import::Run;
use collscope_model::job::Time;
use collscope_model::text::{self, printable};
use collscope_report::utc;
use serde::Serialize;

use crate::output::{self, Exit};

/// How many other runs are diagnosed unasked.
pub const JUDGED: usize = 20;
/// How many of them are named if they failed.
const MOST_NAMED: usize = 3;

#[derive(Serialize)]
pub struct Row<'a> {
    number: usize,
    id: Option<&'a str>,
    chosen: bool,
    ranks: usize,
    began_unix_ns: Option<u64>,
    ended_unix_ns: Option<u64>,
    path: Option<String>,
    verdict: Option<&'static str>,
    culprits: &'a [u32],
}

/// The runs for JSON, oldest first.
pub fn rows(runs: &[Run]) -> Vec<Row<'_>> {
    let rows = runs.iter().rev().map(|run| Row {
        number: run.number,
        id: run.id.as_deref(),
        chosen: run.chosen,
        ranks: run.ranks,
        began_unix_ns: run.began.map(Time::unix_ns),
        ended_unix_ns: run.ended.map(Time::unix_ns),
        path: run.path.as_ref().map(|path| path.display().to_string()),
        verdict: run.outcome.as_ref().map(|(verdict, _)| verdict.name()),
        culprits: run.outcome.as_ref().map_or(&[], |(_, culprits)| culprits),
    });
    rows.collect()
}

/// Gives the run that was read its verdict.
pub fn note_verdict(runs: &mut [Run], diagnosis: &Diagnosis) {
    for run in runs.iter_mut().filter(|run| run.chosen) {
        run.outcome = Some((diagnosis.verdict, diagnosis.culprits.clone()));
    }
}

/// Such as `missing_rank (rank 2)`.
fn outcome(run: &Run) -> String {
    let Some((verdict, culprits)) = &run.outcome else { return String::new() };
    let (verdict, ranks) = (verdict.name(), text::rank_ranges(culprits, 4));
    match culprits.len() {
        0 => verdict.to_owned(),
        1 => format!("{verdict} (rank {ranks})"),
        _ => format!("{verdict} (ranks {ranks})"),
    }
}

pub fn print_list(runs: &[Run], json: bool) -> Result<Exit> {
    if json {
        output::print_json(&serde_json::json!({ "runs": rows(runs) }))?;
        return Ok(Exit::Done);
    }
    let width = runs.iter().map(|run| outcome(run).len()).max().unwrap_or(0).max("verdict".len());
    let mut list =
        format!("run  ranks  {:23}  {:width$}  id or file\n", "last heard of", "verdict");
    for run in runs.iter().rev() {
        let path = run.path.as_ref().map(|path| path.display().to_string());
        let name = run.id.clone().or(path).unwrap_or_default();
        let (when, name) = (run.ended.map(utc).unwrap_or_default(), printable(&name));
        writeln!(
            list,
            "{:3}  {:5}  {when:23}  {:width$}  {name}",
            run.number,
            run.ranks,
            outcome(run)
        )?;
    }
    output::print(&list)?;
    Ok(Exit::Done)
}

/// Points out the earlier runs that failed: after a restart, those are what the user came for.
pub fn other_failures(runs: &[Run]) -> String {
    let earlier = runs.iter().skip_while(|run| !run.chosen).skip(1);
    let failed: Vec<&Run> = earlier.filter(|run| run.failed()).collect();
    let mut text = String::new();
    for run in failed.iter().take(MOST_NAMED) {
        let when = run.ended.map(|time| format!(", last heard of at {}", utc(time)));
        let (number, when) = (run.number, when.unwrap_or_default());
        text += &format!(
            "\nAn earlier run failed: {}{when}. Add `--run {number}` to see it.",
            outcome(run)
        );
    }
    if failed.len() > MOST_NAMED {
        text += "\nMore runs failed; `--list-runs` lists them.";
    }
    if text.is_empty() { text } else { text + "\n" }
}
