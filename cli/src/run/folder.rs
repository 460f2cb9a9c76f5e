//! The job's folder. Earlier jobs, other jobs and this job's other `run`s may all share it.

use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, process};

use anyhow::{Context, Result};
use collscope_config::{Config, Launcher};
use collscope_model::Job;
use collscope_profiler::resident::{folder_name, job_id};
use collscope_record::reader::{self, Process, Retention};
use collscope_report::words;

use crate::input::{self, Options};

const NUMBERED: &str = "collscope-run-";
/// How far a file server's clock may be behind this host's.
const CLOCK_SKEW: Duration = Duration::from_secs(2);

pub struct Folder {
    /// Absolute, since the job may change its working folder.
    pub path: PathBuf,
    /// As the user gave it.
    name: PathBuf,
    /// Tells this `run` from all others. It is in the names of its processes' records.
    pub supervisor: String,
    /// The launcher that started this `run`, as one of many.
    pub launcher: Option<Launcher>,
    run_id: Option<String>,
    started: SystemTime,
    is_new: bool,
    is_numbered: bool,
}

impl Folder {
    pub fn create(out: Option<&Path>, config: &Config, launcher: Option<Launcher>) -> Result<Self> {
        let shared_by_ranks = || {
            let id = config.run_id.clone();
            let id = if launcher.is_some() { job_id(config).or(Some("job".into())) } else { id };
            id.map(|id| PathBuf::from(folder_name(&id)))
        };
        let given = out.map(Path::to_owned).or_else(|| config.dir.clone()).or_else(shared_by_ranks);
        let is_new = given.as_ref().is_none_or(|given| !given.exists());
        let is_numbered = given.is_none();
        let name = match given {
            Some(name) => fs::create_dir_all(&name)
                .with_context(|| format!("cannot create the folder {}", name.display()))
                .map(|()| name)?,
            None => create_numbered()?,
        };
        let started = SystemTime::now();
        Ok(Self {
            path: std::path::absolute(&name)?,
            name,
            supervisor: format!("{:012x}", RandomState::new().hash_one(process::id()) >> 16),
            launcher,
            run_id: config.run_id.clone(),
            started,
            is_new,
            is_numbered,
        })
    }

    /// Removes it if this `run` made it and it is empty.
    pub fn remove_if_new(&self) {
        // Inside a launcher, another rank may be about to write to it.
        if self.is_new && self.launcher.is_none() {
            let _ = fs::remove_dir(&self.path);
        }
    }

    /// Applies `max_run_age` and `max_dir_size`: to a numbered folder, together with its siblings.
    pub fn remove_old_runs(&self, config: &Config) {
        let retention = Retention { max_age: config.max_run_age, max_bytes: config.max_dir_size };
        let is_local =
            || fs::File::open(&self.path).is_ok_and(|dir| !reader::is_unsafe_to_map(&dir));
        let is_first_on_host = self.launcher.as_ref().is_some_and(|l| l.local_rank == Some(0));
        if !retention.is_set() || !(self.is_first() || (is_first_on_host && is_local())) {
            return;
        }
        let siblings = || numbered().map(|(_, dir)| dir).filter(|dir| *dir != self.name).collect();
        let dirs = if self.is_numbered { siblings() } else { vec![self.path.clone()] };
        let in_use: Vec<&PathBuf> = dirs.iter().filter(|dir| leftovers(dir).is_none()).collect();
        if let runs @ 1.. = reader::remove_old_runs(&dirs, retention) {
            super::say(&format!("removed {}", words::counted(runs, "old run")));
        }
        // A folder that was empty before may be that of a job which is just starting.
        for dir in in_use.into_iter().filter(|_| self.is_numbered) {
            leftovers(dir).into_iter().flatten().for_each(|file| drop(fs::remove_file(file)));
            let _ = fs::remove_dir(dir);
        }
    }

    /// Whether a file was written since this `run` began.
    pub fn is_recent(&self, file: &Path) -> bool {
        let written = fs::metadata(file).ok().filter(fs::Metadata::is_file);
        let written = written.and_then(|file| file.modified().ok());
        written.is_some_and(|written| written + CLOCK_SKEW >= self.started)
    }

    /// Its name as an argument for a shell.
    pub fn argument(&self) -> String {
        let name = self.name.to_string_lossy();
        let is_plain = name.chars().all(|c| c.is_alphanumeric() || "/._-+@:,=".contains(c));
        if is_plain { name.into_owned() } else { format!("'{}'", name.replace('\'', r"'\''")) }
    }

    /// Whether this `run` is the one of its job that prints the profile.
    pub fn is_first(&self) -> bool {
        self.launcher.as_ref().is_none_or(|launcher| launcher.rank == 0)
    }

    /// The processes that this `run` started and that made a communicator, oldest first.
    pub fn own_processes(&self) -> Vec<Process> {
        let mut files = reader::files_in(&self.path).unwrap_or_default();
        files.retain(|file| self.is_own(file));
        let mut processes = reader::processes(&files, &mut |_| {});
        processes.retain(|process| !process.comms.is_empty());
        processes
    }

    fn is_own(&self, file: &Path) -> bool {
        file.file_name().is_some_and(|name| name.to_string_lossy().contains(&self.supervisor))
    }

    /// A name that all `run`s of this job share, and that other jobs in the folder do not.
    pub fn job_key(&self, own: &[Process]) -> Option<String> {
        let from_records = own.last().map(|process| {
            process.run_id.clone().unwrap_or_else(|| format!("{:x}", process.comms[0].id))
        });
        let id = from_records.or_else(|| self.run_id.clone())?;
        Some(folder_name(&id).replacen("collscope-", "", 1))
    }

    /// Reads the job that `own` are part of, or with none of those, the saved console alone.
    pub fn load(&self, own: &[Process], with_console: bool) -> Option<Job> {
        let mut files = Vec::new();
        for entry in self.path.read_dir().ok()?.flatten() {
            let path = entry.path();
            let is_record = path.extension().is_some_and(|end| end == "record");
            let is_console = entry.file_name().to_string_lossy().starts_with("console");
            let is_recent = || self.is_recent(&path);
            let is_wanted = match (self.is_own(&path), own.is_empty()) {
                _ if is_console && !with_console => false,
                (true, _) => true,
                (false, true) => false,
                (false, false) if is_console => self.launcher.is_some() && is_recent(),
                // The reader tells the runs of records apart.
                (false, false) => is_record || is_recent(),
            };
            files.extend(is_wanted.then_some(path));
        }
        let mut options = Options::for_summary();
        options.records.run_of = own.last().map(|process| process.nonce);
        // A live job replaces and removes files.
        (0..3).find_map(|_| {
            files.retain(|file| file.exists());
            input::load_quietly(&files, &options).ok()
        })
    }
}

/// The folders `collscope-run-N` in the working folder.
fn numbered() -> impl Iterator<Item = (u32, PathBuf)> {
    let entries = fs::read_dir(".").into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).filter_map(|entry| {
        let number = entry.file_name().to_str()?.strip_prefix(NUMBERED)?.parse().ok()?;
        Some((number, entry.file_name().into()))
    })
}

/// A folder's files, if they are only the control file and locks.
fn leftovers(dir: &Path) -> Option<Vec<PathBuf>> {
    let leftover = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let is_lock = name.starts_with("verdict-") && name.ends_with(".lock");
        (is_lock || ["control", "control.lock"].contains(&&*name)).then(|| entry.path())
    };
    dir.read_dir().ok()?.map(|entry| leftover(entry.ok()?)).collect()
}

/// Creates `collscope-run-N` in the working folder, with a number above all that are there.
fn create_numbered() -> Result<PathBuf> {
    let taken = numbered().map(|(number, _)| number).max();
    let mut number = u64::from(taken.unwrap_or(0));
    loop {
        number += 1;
        let name = PathBuf::from(format!("{NUMBERED}{number}"));
        match fs::create_dir(&name) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => {
                let advice = "cannot create a folder for the records here; name one with --out";
                return created.context(advice).map(|()| name);
            }
        }
    }
}
