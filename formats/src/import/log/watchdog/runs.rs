//! What watchdog lines show of their runs: a process times out only once.

use std::path::Path;

use collscope_model::Job;
use collscope_model::runs::{self, Clues, Key};
use rustc_hash::FxHashMap;

use super::Report;
use super::assemble::{self, Line};
use super::pairing::alike;
use crate::import::files::{File, unix_ns};

const SECOND_NS: u64 = 1_000_000_000;

/// The lines of one process in one log, and those beside them that name no process.
struct Process<'a> {
    file: &'a File,
    /// Indexes into the log's reports.
    lines: Vec<usize>,
    reports: &'a [Report],
    timeout: Option<&'a Report>,
}

/// A job for each run in the logs, newest first.
pub fn jobs(logs: Vec<(File, Vec<Report>)>) -> Vec<Job> {
    let processes: Vec<Process<'_>> =
        logs.iter().flat_map(|(file, reports)| processes(file, reports)).collect();
    let indexes = runs::split(&processes.iter().map(Process::clues).collect::<Vec<_>>());
    let job = |run: Vec<Process<'_>>| {
        let mut lines: Vec<(&Path, usize, &Report)> = Vec::new();
        for Process { file, lines: own, reports, .. } in &run {
            lines.extend(own.iter().map(|&at| (&*file.path, at, &reports[at])));
        }
        lines.sort_by_key(|&(path, at, _)| (path, at));
        assemble::job(
            lines.into_iter().map(|(path, _, report)| (path, report)).collect::<Vec<Line<'_>>>(),
        )
    };
    runs::distribute(processes, &indexes).into_iter().map(job).collect()
}

fn ran_ms(report: &Report) -> Option<u64> {
    report.work.as_ref()?.ran_ms
}

/// When the op that timed out began.
fn began(report: &Report) -> Option<u64> {
    Some(report.stamp?.saturating_sub(ran_ms(report)? / 1000))
}

fn processes<'a>(file: &'a File, reports: &'a [Report]) -> Vec<Process<'a>> {
    let mut all: Vec<Process<'a>> = Vec::new();
    let (mut of_rank, mut previous) = (FxHashMap::<u32, usize>::default(), None);
    for (at, report) in reports.iter().enumerate() {
        let known = match report.speaker.global {
            Some(rank) => {
                of_rank.get(&rank).copied().filter(|&known| !all[known].ended_before(report))
            }
            None => previous,
        };
        let index = known.unwrap_or(all.len());
        if known.is_none() {
            all.push(Process { file, lines: Vec::new(), reports, timeout: None });
        }
        all[index].lines.push(at);
        if let Some(rank) = report.speaker.global {
            of_rank.insert(rank, index);
            all[index].timeout = all[index].timeout.or(ran_ms(report).map(|_| report));
        }
        previous = Some(index);
    }
    all
}

impl Process<'_> {
    /// A rank whose op began after its own earlier timeout, or that fails again in a place that it
    /// had passed, has been restarted.
    fn ended_before(&self, new: &Report) -> bool {
        let (Some(old), Some(ran)) = (self.timeout, ran_ms(new)) else { return false };
        let repeats = (old.failed, ran_ms(old)) == (new.failed, Some(ran))
            && old.stamp.zip(new.stamp).is_none_or(|(old, new)| old.abs_diff(new) <= ran / 1000);
        // Two groups may be at the same number.
        let same_op = new.failed.is_some()
            && new.failed == old.failed
            && old.work.as_deref().zip(new.work.as_deref()).is_some_and(|(a, b)| alike(a, b));
        let is_later = began(new).zip(old.stamp).map(|(began, timed_out)| began > timed_out);
        // A log of several runs may itself be there twice.
        let is_earlier =
            began(old).zip(new.stamp).is_some_and(|(began, timed_out)| began > timed_out);
        !repeats && (is_later.unwrap_or(same_op) || is_earlier)
    }

    fn clues(&self) -> Clues<'_> {
        let lines = (self.lines[0] as u64, self.lines[self.lines.len() - 1] as u64);
        let holder = |line: &Report| Key::of((line.failed, ran_ms(line), line.stamp));
        let place = self.timeout.map(|line| (Key::of(line.speaker.global), holder(line)));
        let any_stamp = self.lines.iter().find_map(|&at| self.reports[at].stamp);
        let span = self.timeout.and_then(|line| began(line).zip(line.stamp));
        let span = span.or(any_stamp.zip(any_stamp));
        Clues {
            job: Some(Key::of(&self.file.path)),
            places: place.into_iter().collect(),
            span: span.map(|(began, ended)| (began * SECOND_NS, ended * SECOND_NS)),
            written: self.file.modified.map(unix_ns),
            lines: Some((&self.file.path, lines)),
            ..Clues::default()
        }
    }
}
