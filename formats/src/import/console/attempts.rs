//! Keeps the mentions of one attempt at a job, where the logs hold several.

use std::ops::Range;
use std::path::Path;
use std::time::{Duration, SystemTime};

use collscope_model::Job;
use collscope_model::job::{ObservationKind, Outcome, Source};
use rustc_hash::{FxHashMap, FxHashSet};

use super::patterns::Meaning;
use super::torchrun::{self, Report};
use super::{Log, Mention};
use crate::import::files::some_paths;

/// A log is of an earlier run if it was last written this long before the records' first op.
const RUN_GAP: Duration = Duration::from_secs(60);

/// Drops what is of other attempts or other runs, and says so.
pub fn keep_one(logs: &mut Vec<Log>, job: &Job, warnings: &mut Vec<String>) {
    let has_records = job
        .ranks()
        .iter()
        .any(|rank| !matches!(rank.source, Source::TorchWatchdog | Source::NcclLog));
    let mut last_reports = Vec::new();
    for log in logs.iter_mut() {
        let reports = torchrun::complete(&mut log.mentions);
        let attempts = split(&log.mentions, &reports);
        // A restart often fails to find its peers only because of what ended the attempt before.
        let mut started = attempts
            .iter()
            .rev()
            .filter(|attempt| !is_false_start(&log.mentions[(*attempt).clone()]));
        let newest = &attempts[attempts.len() - 1];
        let kept = started.next().filter(|_| !has_records).unwrap_or(newest).clone();
        if attempts.len() > 1 {
            warnings.push(describe(log, &attempts, &kept));
        }
        last_reports
            .push(reports.into_iter().filter(|report| kept.contains(&report.last)).collect());
        log.mentions.truncate(kept.end);
        log.mentions.drain(..kept.start);
    }
    let older = older_logs(logs, &last_reports, job);
    let paths: Vec<&Path> =
        logs.iter().zip(&older).filter(|(_, older)| **older).map(|(log, _)| &*log.path).collect();
    if !paths.is_empty() {
        warnings.push(format!(
            "left out what {} say of failures: that is of an earlier run",
            some_paths(&paths)
        ));
    }
    let mut older = older.into_iter();
    logs.retain(|_| older.next() == Some(false));
}

/// The attempts in one log. Another has begun when a launcher starts after a failure, or reports a
/// second one, or a rank's place is taken by a new process.
fn split(mentions: &[Mention], reports: &[Report]) -> Vec<Range<usize>> {
    let mut starts = vec![0];
    let (mut by_launcher, mut by_node) = (FxHashMap::default(), FxHashMap::default());
    let mut repeated = FxHashSet::default();
    for report in reports {
        let launcher = report.launcher.1.and_then(|_| by_launcher.insert(&report.launcher, report));
        let node = report.node.as_ref().and_then(|node| by_node.insert(node, report));
        repeated.extend(
            launcher
                .or(node)
                .filter(|earlier| earlier.pid != report.pid)
                .map(|earlier| earlier.last),
        );
    }
    let mut has_ended = false;
    let mut places = FxHashMap::default();
    for (index, mention) in mentions.iter().enumerate() {
        let is_new = match mention.meaning {
            Meaning::Launches => true,
            Meaning::Joins => {
                let process = (mention.who.host.clone(), mention.who.pid);
                let earlier = places.insert((mention.who.place, mention.size), process.clone());
                earlier.is_some_and(|earlier| earlier != process)
            }
            _ => false,
        };
        if is_new && has_ended {
            starts.push(index);
            has_ended = false;
        }
        has_ended |= mention.kind().is_ending() || mention.kind() == ObservationKind::Scheduler;
        if repeated.contains(&index) {
            starts.push(index + 1);
            has_ended = false;
        }
    }
    starts.push(mentions.len());
    starts.dedup();
    starts.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

fn is_false_start(attempt: &[Mention]) -> bool {
    let has = |wanted: fn(ObservationKind) -> bool| {
        attempt.iter().any(|m| wanted(m.kind()) && m.observation.outcome != Outcome::Survived)
    };
    has(|kind| kind == ObservationKind::Rendezvous)
        && !has(|kind| kind.is_error() || kind == ObservationKind::Timeout)
}

fn describe(log: &Log, attempts: &[Range<usize>], kept: &Range<usize>) -> String {
    let (path, from) = (log.path.display(), log.mentions[kept.start].line());
    let mut text =
        format!("{path}: the job was started more than once; using the attempt at line {from}");
    let first = &log.mentions[attempts[0].clone()];
    let failure =
        first.iter().find(|m| m.kind().is_error() && m.observation.outcome == Outcome::Fatal);
    if let Some(failure) =
        failure.or(first.iter().find(|m| m.kind().is_ending())).filter(|_| kept.start > 0)
    {
        text += &format!(
            ". The first attempt failed at line {}: {}",
            failure.line(),
            failure.observation.text
        );
    }
    text
}

/// Which logs are of another run than the newest.
fn older_logs(logs: &[Log], reports: &[Vec<Report>], job: &Job) -> Vec<bool> {
    let first_ops = job.ranks().iter().filter_map(|rank| rank.ops.first()?.begin);
    let began =
        first_ops.min().map(|time| SystemTime::UNIX_EPOCH + Duration::from_nanos(time.unix_ns()));
    let last_attempt = logs.iter().filter_map(|log| attempt_folder(&log.path)).max();
    // One node fails once in a run, so of two logs that say so, the later one is of a later run.
    let mut newest = FxHashMap::default();
    let mut by_age: Vec<usize> = (0..logs.len()).collect();
    by_age.sort_by_key(|&index| logs[index].modified);
    for report in by_age.iter().flat_map(|&index| &reports[index]) {
        newest.extend(report.node.as_ref().map(|node| (node.1, report.pid)));
    }
    let is_older = |(log, reports): (&Log, &Vec<Report>)| {
        let is_replaced = |report: &Report| {
            report.node.as_ref().is_some_and(|node| newest[&node.1] != report.pid)
        };
        log.modified.zip(began).is_some_and(|(written, began)| precedes(log, written, began, job))
            || attempt_folder(&log.path).is_some_and(|attempt| Some(attempt) < last_attempt)
            || !reports.is_empty() && reports.iter().all(is_replaced)
    };
    logs.iter().zip(reports).map(is_older).collect()
}

/// Whether the log ended before the job's records began. Its pids settle a close call, but prove
/// nothing alone: a rank may be a child of the process that its launcher knows.
fn precedes(log: &Log, written: SystemTime, began: SystemTime, job: &Job) -> bool {
    let Ok(gap) = began.duration_since(written) else { return false };
    same_pids(log, job).map_or(gap > RUN_GAP, |same| !same)
}

/// Whether the log and the job give any rank the same pid, if both give any rank one.
pub fn same_pids(log: &Log, job: &Job) -> Option<bool> {
    let same_pid = |Mention { who, .. }: &Mention| {
        Some(job.rank(who.rank?).filter(|rank| rank.identified)?.pid? == who.pid?)
    };
    log.mentions.iter().filter_map(same_pid).max()
}

/// The number in torchrun's `attempt_1/`.
fn attempt_folder(path: &Path) -> Option<u32> {
    path.iter().rev().find_map(|part| part.to_str()?.strip_prefix("attempt_")?.parse().ok())
}
