//! What a job's console output says of how its processes failed.
//!
//! | Module | Job |
//! |---|---|
//! | `patterns`, `template`, `table` | The lines that are known, and what each means |
//! | `speaker`, `traceback`, `reader` | One log's lines, as [`Mention`]s of processes |
//! | `torchrun` | The ranks of the processes that torchrun names by pid alone |
//! | `attempts` | Which mentions are of the attempt that matters |
//! | `identify` | Each process's global rank |
//!
//! The result is the job's observations. Which of them is the cause is left to the analysis.

mod attempts;
mod identify;
mod patterns;
mod reader;
mod speaker;
mod table;
mod template;
mod torchrun;
mod traceback;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use collscope_model::Job;
use collscope_model::job::{JobBuilder, Observation, ObservationKind, Source, Time};

use super::files::File;
use identify::Directory;
use patterns::Meaning;
pub use reader::Reader;
use speaker::{Stamp, Who};
pub use table::phrases;

/// One line about a process whose global rank may not be known yet.
#[derive(Clone, Debug)]
pub struct Mention {
    who: Who,
    meaning: Meaning,
    /// All but who it is about, and when.
    observation: Observation,
    stamp: Option<Stamp>,
    /// A number that tells the speaker's lines from another process's.
    id: Option<u64>,
    /// The line's fields of these names.
    size: Option<u32>,
    bus: Option<u64>,
    peer: Option<Arc<str>>,
    absent: Option<Arc<str>>,
}

impl Mention {
    fn line(&self) -> u64 {
        self.observation.line.unwrap_or_default()
    }

    fn kind(&self) -> ObservationKind {
        self.observation.kind
    }
}

/// The mentions in one file, in its order.
struct Log {
    path: Arc<Path>,
    modified: Option<SystemTime>,
    mentions: Vec<Mention>,
}

/// Whether the file may be console output. A job's folder also holds code, notes and verdicts,
/// which may quote any error.
pub fn is_console(file: &File) -> bool {
    const OTHER: [&str; 22] = [
        "py", "pyi", "ipynb", "sh", "sbatch", "slurm", "c", "cc", "cpp", "cu", "h", "hpp", "rs",
        "md", "rst", "html", "json", "jsonl", "yaml", "yml", "toml", "csv",
    ];
    let name = file.path.file_name().unwrap_or_default().to_string_lossy();
    let is_other = file.path.extension().is_some_and(|end| OTHER.iter().any(|other| end == *other));
    !(name.starts_with("verdict-") && name.ends_with(".txt")) && (file.named || !is_other)
}

/// The logs that have been read so far.
#[derive(Default)]
pub struct Consoles(Mutex<Vec<Log>>);

impl Consoles {
    /// Keeps a file's mentions. Returns whether it is a job's log.
    pub fn add(&self, file: &File, mentions: Vec<Mention>) -> bool {
        let name = file.path.file_name().unwrap_or_default().to_string_lossy();
        let is_named_like_one = name.split('.').any(|part| ["log", "out", "err"].contains(&part));
        let tells = mentions.iter().any(|mention| {
            mention.who != Who::default() || mention.kind() != ObservationKind::Started
        });
        let is_log = tells || !mentions.is_empty() && (file.named || is_named_like_one);
        if is_log {
            let log = Log { path: file.path.as_path().into(), modified: file.modified, mentions };
            self.logs().push(log);
        }
        is_log
    }

    /// Whether the logs hold nothing beyond NCCL's own lines, which have their own reader.
    pub fn is_empty(&self) -> bool {
        self.logs().iter().flat_map(|log| &log.mentions).all(|m| m.meaning == Meaning::Joins)
    }

    fn logs(&self) -> MutexGuard<'_, Vec<Log>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds the observations to the job that the other files gave. The logs' ends are of the
    /// newest run, so an older one gets only the logs that name its processes.
    pub fn add_to(&self, job: Job, is_newest: bool) -> JobBuilder {
        let (mut logs, mut warnings) = (std::mem::take(&mut *self.logs()), Vec::new());
        logs.retain(|log| is_newest || attempts::same_pids(log, &job) == Some(true));
        logs.sort_by(|a, b| a.path.cmp(&b.path));
        attempts::keep_one(&mut logs, &job, &mut warnings);
        let directory = identify::ranks(&mut logs, &job, &mut warnings);
        // Only these sources cannot count the ranks that left nothing.
        let lacks_size = job.world_size().is_none()
            && job.ranks().iter().all(|rank| {
                rank.source == Source::TorchWatchdog && Some(rank.rank) < directory.size
            });

        let mut job = job.into_builder();
        job.observations_mut().iter_mut().for_each(classify);
        if let Some(size) = directory.size.filter(|_| lacks_size) {
            job.set_world_size(size);
        }
        for rank in job.ranks_mut().iter_mut().filter(|rank| rank.identified) {
            let (host, pid) = directory.process(rank.rank);
            (rank.host, rank.pid) = (rank.host.take().or(host), rank.pid.or(pid));
        }
        let year = year(&logs);
        logs.into_iter().for_each(|log| observe(log, year, &directory, &mut job));
        warnings.into_iter().for_each(|warning| job.warn(warning));
        job
    }
}

/// Gives an exception that a record holds the meaning that it would have in a log.
fn classify(seen: &mut Observation) {
    if seen.kind == ObservationKind::Exception
        && let Some((pattern, _)) = table::lookup(&seen.text, true)
        && let Meaning::Says(kind) | Meaning::Dies(kind) | Meaning::Reports(kind) = pattern.meaning
    {
        (seen.kind, seen.advice) = (kind, pattern.advice);
    }
}

/// The year of the stamps that give none: one that another gives, or that of the files.
fn year(logs: &[Log]) -> u64 {
    const SECONDS_PER_YEAR: u64 = 31_556_952;
    let stated = logs.iter().flat_map(|log| &log.mentions).find_map(|mention| mention.stamp?.year);
    let written = logs.iter().filter_map(|log| log.modified).max().unwrap_or_else(SystemTime::now);
    let age = written.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    stated.unwrap_or((1970 + age.as_secs() / SECONDS_PER_YEAR).clamp(1971, 2499))
}

fn observe(log: Log, year: u64, directory: &Directory, job: &mut JobBuilder) {
    let about = |mut seen: Observation, rank: Option<u32>, who: &Who| {
        let (host, pid) = rank.map(|rank| directory.process(rank)).unwrap_or_default();
        let own_host = who.host.as_ref().map(|host| directory.host_name(host));
        (seen.rank, seen.host, seen.pid) = (rank, host.or(own_host), who.pid.or(pid));
        seen
    };
    let mut accused = rustc_hash::FxHashSet::default();
    for Mention { who, mut observation, stamp, peer, absent, .. } in log.mentions {
        let seconds = stamp.map(|stamp| stamp.unix_seconds(stamp.year.unwrap_or(year)));
        observation.time = seconds.and_then(|seconds| Time::from_unix_ns(seconds * 1_000_000_000));
        observation.file = Some(log.path.clone());
        let of_kind = |kind| Observation { kind, raised_at: None, ..observation.clone() };
        let speaker = about(observation.clone(), who.rank, &who);
        let peer = peer.filter(|_| speaker.kind != ObservationKind::Started);
        let peer = peer.and_then(|peer| directory.known_host(&peer));
        let peer = peer.filter(|peer| speaker.host.as_ref().is_some_and(|own| own != peer));
        job.observe(speaker);
        if let Some(host) = peer {
            job.observe(Observation { host: Some(host), ..of_kind(ObservationKind::Unreachable) });
        }
        let absent = absent.filter(|_| directory.places_are_ranks);
        for rank in absent.iter().flat_map(|list| reader::numbers(list)).take(1 << 16) {
            if accused.insert(rank) {
                job.observe(about(of_kind(ObservationKind::Absent), Some(rank), &Who::default()));
            }
        }
    }
}
