//! The runs in the input: which jobs of different kinds are of one, and which the user means.

use std::path::{Path, PathBuf};

use collscope_analysis::diagnosis::{Verdict, diagnose};
use collscope_model::Job;
use collscope_model::job::{Source, Time};
use collscope_model::runs::{self, Clues, Key};
use rustc_hash::FxHashMap;

use super::combine::{self, source};
use super::files::{File, unix_ns};
use super::records::LargeRun;

/// Runs of different kinds of file are told apart in age only if one is later by this much.
const GAP_NS: u64 = 60_000_000_000;

/// What a list of runs shows of one.
#[derive(Clone, Debug)]
pub struct Run {
    /// From 1, for the oldest.
    pub number: usize,
    /// Its id, if it has one.
    pub id: Option<String>,
    /// How many ranks left a record.
    pub ranks: usize,
    /// When it began, if its records have times.
    pub began: Option<Time>,
    /// When it was last heard of.
    pub ended: Option<Time>,
    /// One of its files.
    pub path: Option<PathBuf>,
    /// It is the one that was read.
    pub chosen: bool,
    /// Its verdict and its culprits, if it was diagnosed.
    pub outcome: Option<(Verdict, Vec<u32>)>,
    /// The way to its ops, if it was read [in parts](super::Options::in_parts).
    pub large: Option<LargeRun>,
}

impl Run {
    /// Whether it is known to have hung or crashed.
    pub fn failed(&self) -> bool {
        self.outcome.as_ref().is_some_and(|(v, _)| v.is_fault() && *v != Verdict::Straggler)
    }

    pub(super) fn judge(&mut self, job: &Job) {
        let diagnosis = diagnose(job);
        self.outcome = Some((diagnosis.verdict, diagnosis.culprits));
    }
}

/// The jobs of one run, with at most one of each kind of file.
pub(super) struct Parts {
    pub jobs: Vec<Job>,
    /// Each job's place among all. Of one kind, the newest is first.
    indexes: Vec<usize>,
    span: Option<(u64, u64)>,
    written: Option<u64>,
}

/// Sorts jobs into runs, newest first. The jobs are in the order of their kinds' worth.
pub(super) fn group(jobs: Vec<Job>, files: &[File]) -> Vec<Parts> {
    let modified: FxHashMap<&Path, _> = files.iter().map(|f| (&*f.path, f.modified)).collect();
    let written = |job: &Job| {
        let paths = job.ranks().iter().filter_map(|rank| rank.path.as_deref());
        paths.filter_map(|path| *modified.get(path)?).max().map(unix_ns)
    };
    let clues = jobs.iter().enumerate().map(|(index, job)| {
        let named = job.ranks().iter().filter(|rank| rank.identified);
        Clues {
            places: vec![(Key::of(source(job)), Key::of(index))],
            world_size: job.world_size(),
            highest_rank: named.map(|rank| rank.rank).max(),
            span: job.span(),
            // Copying a folder gives all its files one time.
            written: job.span().map(|span| span.1).or_else(|| written(job)),
            ..Clues::default()
        }
    });
    let mut clues: Vec<Clues<'_>> = clues.collect();
    let of_kind = |kind| jobs.iter().enumerate().filter(move |(_, job)| source(job) == Some(kind));
    for (at, lines) in of_kind(Source::TorchWatchdog) {
        for (other, _) in
            of_kind(Source::TorchDump).filter(|(_, job)| combine::contradict(job, lines))
        {
            for index in [at, other] {
                clues[index].places.push((Key::of((at, other)), Key::of(index)));
            }
        }
    }
    let indexes = runs::split(&clues);
    let mut ordered: Vec<Parts> = Vec::new();
    for (jobs, indexes) in runs::distribute(jobs, &indexes).into_iter().zip(indexes) {
        let span = jobs.iter().filter_map(Job::span).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        let run = Parts { written: jobs.iter().filter_map(written).max(), span, jobs, indexes };
        let place = ordered.iter().position(|other| run.goes_before(other));
        ordered.insert(place.unwrap_or(ordered.len()), run);
    }
    ordered
}

impl Parts {
    /// Importers know the order of their own runs. Otherwise the kind that tells more goes first,
    /// unless the other is plainly newer.
    fn goes_before(&self, other: &Self) -> bool {
        let kinds = |run: &'_ Self| -> Vec<_> {
            run.jobs.iter().map(source).zip(run.indexes.clone()).collect()
        };
        let theirs = kinds(other);
        let shared = kinds(self).into_iter().find_map(|(kind, own)| {
            theirs.iter().find(|their| their.0 == kind).map(|their| own < their.1)
        });
        shared.unwrap_or_else(|| {
            self.follows(other) || !other.follows(self) && self.indexes[0] < other.indexes[0]
        })
    }

    fn follows(&self, other: &Self) -> bool {
        let has_ops = |job: &Job| job.records() > 0 || source(job) == Some(Source::Collscope);
        let times = match self.span.zip(other.span) {
            Some((own, other)) => Some((own.0, other.1)),
            None => self.written.zip(other.written),
        };
        self.jobs.iter().any(has_ops)
            && times.is_some_and(|(own, other)| own.saturating_sub(other) > GAP_NS)
    }

    pub fn summary(&self, number: usize) -> Run {
        let (began, ended) = self.span.unzip();
        Run {
            number,
            id: self.jobs.iter().find_map(Job::run_id).map(str::to_owned),
            ranks: self.jobs.iter().map(|job| job.ranks().len()).max().unwrap_or(0),
            began: began.and_then(Time::from_unix_ns),
            ended: ended.or(self.written).and_then(Time::from_unix_ns),
            path: self.jobs[0].ranks().iter().find_map(|rank| rank.path.clone()),
            chosen: false,
            outcome: None,
            large: None,
        }
    }
}

/// The place of the run with this number, or of the newest with this id. Numbers count from the
/// oldest, so that a new run changes none.
pub(super) fn find(runs: &[Run], wanted: &str) -> Option<usize> {
    let by_id = runs.iter().position(|run| run.id.as_deref() == Some(wanted));
    runs.iter().position(|run| wanted.parse() == Ok(run.number)).or(by_id)
}

/// The warning that names the runs which were not read.
pub(super) fn left_out(parts: &[Parts], chosen: usize) -> Option<String> {
    let others = parts.iter().enumerate().filter(|&(at, _)| at != chosen);
    let named: Vec<String> =
        others.take(2).map(|(_, run)| combine::describe(&run.jobs[0])).collect();
    let count = parts.len() - 1;
    let (plural, more) = (if count == 1 { "" } else { "s" }, if count > 2 { ", ..." } else { "" });
    (count > 0 && chosen == 0).then(|| {
        format!(
            "read the newest run and left out {count} older run{plural}: {}{more}; \
             `collscope analyze --list-runs` lists them",
            named.join(", ")
        )
    })
}
