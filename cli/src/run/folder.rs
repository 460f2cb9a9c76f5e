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
use collscope_record::reader::{self, Process};

use crate::input::{self, Options};

const NUMBERED: &str = "collscope-run-";
/// In a job of more processes, only the latest ops are read. `analyze` reads all.
const FEW_PROCESSES: usize = 256;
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
        })
    }

    /// Removes it if this `run` made it and it is empty.
    pub fn remove_if_new(&self) {
        // Inside a launcher, another rank may be about to write to it.
        if self.is_new && self.launcher.is_none() {
            let _ = fs::remove_dir(&self.path);
        }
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
    pub fn load(&self, own: &[Process]) -> Option<Job> {
        let mut files = Vec::new();
        let mut records = 0;
        for entry in self.path.read_dir().ok()?.flatten() {
            let path = entry.path();
            let is_record = path.extension().is_some_and(|end| end == "record");
            let is_console = entry.file_name().to_string_lossy().starts_with("console");
            let is_recent = || {
                let written = entry.metadata().ok().filter(fs::Metadata::is_file);
                let written = written.and_then(|file| file.modified().ok());
                written.is_some_and(|written| written + CLOCK_SKEW >= self.started)
            };
            let is_wanted = match (self.is_own(&path), own.is_empty()) {
                (true, _) => true,
                (false, true) => false,
                (false, false) if is_console => self.launcher.is_some() && is_recent(),
                // The reader tells the runs of records apart.
                (false, false) => is_record || is_recent(),
            };
            records += usize::from(is_record && is_wanted);
            files.extend(is_wanted.then_some(path));
        }
        let mut options = Options::default();
        options.records.run_of = own.last().map(|process| process.nonce);
        options.records.last_ops = (records > FEW_PROCESSES).then_some(64);
        // A live job replaces and removes files.
        (0..3).find_map(|_| {
            files.retain(|file| file.exists());
            input::load_quietly(&files, &options).ok()
        })
    }
}

/// Creates `collscope-run-N` in the working folder, with a number above all that are there.
fn create_numbered() -> Result<PathBuf> {
    let number = |entry: fs::DirEntry| -> Option<u32> {
        entry.file_name().to_str()?.strip_prefix(NUMBERED)?.parse().ok()
    };
    let taken = fs::read_dir(".").into_iter().flatten().flatten().filter_map(number).max();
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
