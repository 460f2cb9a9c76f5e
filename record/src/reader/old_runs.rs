//! Removes the files of old runs.
//!
//! A file is ours if it has the name and the header of a record, a dump or a call log, or the name
//! that `collscope run` gives a console or a verdict. Nothing else is touched, and no link is followed.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use collscope_model::job::Liveness;
use collscope_model::runs;
use rustc_hash::FxHashMap;

use super::file::{HeaderCopy, open_for_seeking};
use super::{Process, judge_liveness, pid_space, process_start, survey};
use crate::layout::Wire;

/// A failed run is kept this many times as long as one that ended well.
const FAILED_AGE_FACTOR: u32 = 4;
/// A console without its last line is taken to be a live job's until it has been still this long.
const CONSOLE_PATIENCE: Duration = Duration::from_secs(24 * 3600);

/// What may be kept. With neither, all is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Retention {
    /// The time since a run ended.
    pub max_age: Option<Duration>,
    /// The bytes on disk of all runs together.
    pub max_bytes: Option<u64>,
}

impl Retention {
    /// Whether it sets any limit.
    pub fn is_set(&self) -> bool {
        self.max_age.is_some() || self.max_bytes.is_some()
    }
}

struct OwnFile {
    path: PathBuf,
    bytes: u64,
    written: SystemTime,
}

#[derive(Default)]
struct StoredRun {
    files: Vec<OwnFile>,
    is_live: bool,
    has_failed: bool,
    /// A mapped file's own time can be much earlier.
    last_heartbeat_ns: u64,
}

impl StoredRun {
    fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.bytes).sum()
    }

    fn age(&self) -> Duration {
        let heard = SystemTime::UNIX_EPOCH + Duration::from_nanos(self.last_heartbeat_ns);
        let ended = self.files.iter().map(|file| file.written).fold(heard, SystemTime::max);
        ended.elapsed().unwrap_or_default()
    }

    /// Adds the console and the verdict of one `collscope run`.
    fn add_console(&mut self, mut files: Vec<OwnFile>) {
        files.sort_by(|a, b| a.path.cmp(&b.path));
        let last = files.iter().rfind(|file| file.path.extension().is_some_and(|end| end == "log"));
        let ending = last.and_then(|file| last_line(&file.path)).unwrap_or_default();
        let has_ended = ending.starts_with("collscope: ")
            && [") exited with code ", ") was killed by signal "]
                .iter()
                .any(|w| ending.contains(w));
        let has_verdict =
            files.iter().any(|file| file.path.extension().is_some_and(|e| e == "txt"));
        self.has_failed |= has_verdict || !ending.ends_with(") exited with code 0");
        self.files.extend(files);
        // The job may have yet to make its first call, or be past its last.
        self.is_live |= !has_ended && self.age() < CONSOLE_PATIENCE;
    }
}

/// Removes runs from these folders until the rest are within the limits, and says how many. Those
/// that ended well go first, oldest first. A run with a live process stays.
pub fn remove_old_runs(dirs: &[PathBuf], retention: Retention) -> usize {
    if !retention.is_set() {
        return 0;
    }
    let mut runs: Vec<StoredRun> = dirs.iter().flat_map(|dir| runs_in(dir)).collect();
    let mut bytes: u64 = runs.iter().map(StoredRun::bytes).sum();
    runs.retain(|run| !run.is_live);
    runs.sort_by_cached_key(|run| (run.has_failed, std::cmp::Reverse(run.age())));
    let is_too_old = |run: &StoredRun| {
        let factor = if run.has_failed { FAILED_AGE_FACTOR } else { 1 };
        retention.max_age.is_some_and(|age| run.age() > age.saturating_mul(factor))
    };
    let (expired, others): (Vec<_>, Vec<_>) = runs.into_iter().partition(is_too_old);
    let mut removed = 0;
    for (index, run) in expired.iter().chain(&others).enumerate() {
        if index >= expired.len() && retention.max_bytes.is_none_or(|most| bytes <= most) {
            break;
        }
        run.files.iter().for_each(|file| drop(fs::remove_file(&file.path)));
        (bytes, removed) = (bytes - run.bytes(), removed + 1);
    }
    removed
}

fn runs_in(dir: &Path) -> Vec<StoredRun> {
    let mut by_profiler = FxHashMap::<u64, Vec<OwnFile>>::default();
    let mut by_supervisor = FxHashMap::<String, Vec<OwnFile>>::default();
    for entry in dir.read_dir().into_iter().flatten().flatten() {
        let Some(found) = entry.metadata().ok().filter(fs::Metadata::is_file) else { continue };
        let written = found.modified().unwrap_or_else(|_| SystemTime::now());
        let file = OwnFile { path: entry.path(), bytes: found.blocks() * 512, written };
        if let Some(nonce) = profiler_of(&file.path) {
            by_profiler.entry(nonce).or_default().push(file);
        } else if let Some(id) = supervisor_of_console(&file.path) {
            by_supervisor.entry(id.to_owned()).or_default().push(file);
        }
    }

    let paths = by_profiler.values().flatten().map(|file| file.path.clone());
    let mut processes = survey::survey(&Vec::from_iter(paths), 1, &mut |_| {}).processes;
    judge_liveness(&mut processes);
    let indexes = runs::split(&Vec::from_iter(processes.iter().map(super::runs::clues)));
    let mut stored = Vec::new();
    for processes in runs::distribute(processes, &indexes) {
        let mut run = StoredRun::default();
        for process in &processes {
            let files = by_profiler.remove(&process.nonce).unwrap_or_default();
            run.is_live |= process.liveness == Liveness::Alive || is_frozen_here(process);
            run.has_failed |= process.liveness != Liveness::Exited
                || process.comms.iter().any(|comm| comm.unfinished);
            run.last_heartbeat_ns = run.last_heartbeat_ns.max(process.heartbeat_ns);
            run.files.extend(files);
        }
        let ids: Vec<String> =
            run.files.iter().filter_map(|file| supervisor_of(&file.path)).map(Into::into).collect();
        ids.iter()
            .filter_map(|id| by_supervisor.remove(id))
            .for_each(|files| run.add_console(files));
        stored.push(run);
    }
    for files in by_supervisor.into_values() {
        stored.push(StoredRun::default());
        stored.last_mut().expect("it was just added").add_console(files);
    }
    stored
}

/// A process that is stopped has no heartbeat, but may go on.
fn is_frozen_here(process: &Process) -> bool {
    process.liveness != Liveness::Exited
        && process.pid_space == pid_space()
        && process_start(process.pid) == Some(process.pid_start)
}

/// The nonce of the profiler that wrote a file.
fn profiler_of(path: &Path) -> Option<u64> {
    path.extension().filter(|end| ["record", "dump", "calls"].iter().any(|ours| end == ours))?;
    let (header, _) = HeaderCopy::read(&open_for_seeking(path).ok()?).ok()?;
    Some(header.get().nonce.get())
}

/// The id of a `collscope run`, which ends the names of its files but for their extensions.
fn supervisor_of(path: &Path) -> Option<&str> {
    let id = path.file_name()?.to_str()?.rsplit_once('-')?.1.split('.').next()?;
    (id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(id)
}

fn supervisor_of_console(path: &Path) -> Option<&str> {
    let name = path.file_name()?.to_str()?;
    let has = |start: &str, end: &str| name.starts_with(start) && name.ends_with(end);
    supervisor_of(path).filter(|_| has("console-", ".log") || has("verdict-", ".txt"))
}

fn last_line(path: &Path) -> Option<String> {
    let mut file = File::open(path).ok()?;
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(512))).ok()?;
    let mut tail = Vec::new();
    file.take(512).read_to_end(&mut tail).ok()?;
    String::from_utf8_lossy(&tail).lines().next_back().map(str::to_owned)
}
