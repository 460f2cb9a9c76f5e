//! Makes one job of what several kinds of file hold.
//!
//! They describe the same ops under different names, so one kind gives the ops. The others add
//! what it lacks: hosts, timeouts, and the ranks that left nothing else.

mod timeouts;

use std::path::Path;
use std::time::{Duration, SystemTime};

use collscope_model::Job;
use collscope_model::job::{JobBuilder, Rank, Source, Time};
use rustc_hash::FxHashMap;

use super::files::{File, some_paths};

/// Files of two kinds are of different runs only if one is later by this much.
const RUN_GAP: Duration = Duration::from_secs(60);

/// The newest run in one kind of file.
struct Part {
    job: Job,
    /// When the last of those files was written.
    modified: Option<SystemTime>,
}

impl Part {
    fn source(&self) -> Option<Source> {
        self.job.ranks().first().map(|rank| rank.source)
    }

    /// When its first op began, and when it was last heard of.
    fn span(&self) -> Option<(Time, Time)> {
        let ranks = || self.job.ranks().iter();
        let first = ranks().filter_map(|rank| rank.ops.first()?.begin).min()?;
        let last = ranks().map(|rank| rank.as_of.max(rank.ops.last().and_then(|op| op.begin)));
        Some((first, last.max()??))
    }

    fn was_written_after(&self, other: &Self) -> bool {
        let gap = self.modified.zip(other.modified).and_then(|(a, b)| a.duration_since(b).ok());
        gap > Some(RUN_GAP)
    }

    /// Whether it is plainly of a later run.
    fn follows(&self, other: &Self) -> bool {
        match (self.span(), other.span()) {
            (Some(own), Some(other)) => Duration::from_nanos(own.0.since(other.1)) > RUN_GAP,
            _ => !self.fits(other) && self.was_written_after(other),
        }
    }

    /// Whether the two can have had the same ranks.
    fn fits(&self, other: &Self) -> bool {
        let holds = |job: &Job, other: &Job| {
            let mut ranks = other.ranks().iter().filter(|rank| rank.identified);
            job.world_size().is_none_or(|size| {
                other.world_size().is_none_or(|own| own == size) && ranks.all(|r| r.rank < size)
            })
        };
        holds(&self.job, &other.job) && holds(&other.job, &self.job)
    }

    fn describe(&self) -> String {
        let kind = match self.source() {
            Some(Source::TorchDump) => "PyTorch's dumps",
            Some(Source::TorchWatchdog) => "the watchdog lines",
            Some(Source::NcclLog) => "NCCL's lines",
            Some(Source::RcclLog) => "RCCL's logs",
            _ => "collscope's records",
        };
        let mut paths: Vec<&Path> =
            self.job.ranks().iter().filter_map(|r| r.path.as_deref()).collect();
        paths.sort();
        paths.dedup();
        format!("{kind} ({})", some_paths(&paths))
    }
}

/// The job, or else the warnings that explain why there is none.
pub fn job(jobs: Vec<Job>, files: &[File], mut warnings: Vec<String>) -> Result<Job, Vec<String>> {
    let written: FxHashMap<&Path, _> = files.iter().map(|f| (&*f.path, f.modified)).collect();
    let parts = jobs.into_iter().map(|job| {
        let paths = job.ranks().iter().filter_map(|rank| rank.path.as_deref());
        Part { modified: paths.filter_map(|path| *written.get(path)?).max(), job }
    });
    let is_usable = |part: &Part| {
        let is_ours = matches!(part.source(), Some(Source::Collscope | Source::CallLog));
        is_ours || part.job.ranks().iter().any(|rank| !rank.members.is_empty())
    };
    let (mut parts, unusable): (Vec<Part>, Vec<Part>) = parts.partition(is_usable);
    warnings.extend(unusable.iter().flat_map(|part| part.job.warnings()).cloned());
    if parts.is_empty() {
        return Err(warnings);
    }

    let is_named = |part: &Part| part.job.ranks().iter().any(|rank| rank.identified);
    parts.sort_by_key(|part| (part.job.records() == 0, !is_named(part)));
    let mut parts = parts.into_iter();
    let mut main = parts.next().expect("there is a part");
    for mut other in parts {
        let has_ops = other.job.records() > 0;
        let is_watchdog = other.source() == Some(Source::TorchWatchdog);
        let same_run = main.fits(&other) && !main.follows(&other) && !other.follows(&main);
        let contradicts = is_watchdog && timeouts::contradict(&main.job, &other.job);
        if !same_run || contradicts {
            if has_ops && (other.follows(&main) || contradicts && other.was_written_after(&main)) {
                std::mem::swap(&mut main, &mut other);
            }
            let (used, left) = (main.describe(), other.describe());
            warnings.push(format!("using {used}; left out {left}, which are of another run"));
            continue;
        }
        let merges =
            is_watchdog && !matches!(main.source(), Some(Source::Collscope | Source::CallLog));
        if has_ops && !merges {
            warnings.push(format!(
                "the ops are from {}, not from {}",
                main.describe(),
                other.describe()
            ));
        }
        // Watchdog lines do not show ranks that printed nothing, but NCCL's init lines count them.
        let size = other.job.world_size().filter(|_| main.source() == Some(Source::TorchWatchdog));
        let mut job = std::mem::take(&mut main.job).into_builder();
        if let Some(size) = size {
            job.set_world_size(size);
        }
        if merges {
            timeouts::merge(&mut job, &other.job);
            other.job.warnings().iter().for_each(|warning| job.warn(warning));
        }
        add_places(&mut job, &other.job);
        main.job = job.finish();
    }
    if warnings.is_empty() {
        return Ok(main.job);
    }
    let mut job = main.job.into_builder();
    warnings.into_iter().for_each(|warning| job.warn(warning));
    Ok(job.finish())
}

/// Fills in where each rank ran.
fn add_places(job: &mut JobBuilder, other: &Job) {
    for rank in job.ranks_mut().iter_mut().filter(|rank| rank.identified) {
        if let Some(same) = other.rank(rank.rank).filter(|same| same.identified) {
            rank.host = rank.host.take().or_else(|| same.host.clone());
            rank.pid = rank.pid.or(same.pid);
            rank.device = rank.device.or(same.device);
        }
    }
}

/// Adds to a rank's record the communicators and ops of another record of the same process.
pub fn absorb(rank: &mut Rank, other: Rank) {
    let offset = rank.members.len() as u32;
    let groups = rank.ops.iter().map(|op| op.group).max().unwrap_or(0);
    rank.members.extend(other.members);
    for mut op in other.ops {
        op.member += offset;
        op.group += if op.group == 0 { 0 } else { groups };
        rank.ops.push(op);
    }
}
