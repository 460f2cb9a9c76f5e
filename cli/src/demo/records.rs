//! The folder that the ranks record into, and reading it once they have ended.

use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use collscope_config::Launcher;
use collscope_model::Job;
use collscope_model::job::Liveness;

use crate::input;
use crate::launch::{Plan, Signals};

/// A temporary folder that the job's ranks on this machine share.
pub struct Scratch {
    path: PathBuf,
    remove: bool,
}

impl Scratch {
    pub fn new(launcher: Option<&Launcher>) -> Result<Self> {
        const PREFIX: &str = "collscope-demo-";
        let made = match launcher {
            None => tempfile::Builder::new().prefix(PREFIX).tempdir().map(|folder| folder.keep()),
            Some(launcher) => {
                let job = BuildHasherDefault::<DefaultHasher>::new().hash_one(launcher.local_key());
                let path = env::temp_dir().join(format!("{PREFIX}{job:016x}"));
                make_or_join(&path).map(|()| path)
            }
        };
        let parent = env::temp_dir();
        let path = made.with_context(|| format!("cannot make a folder in {}", parent.display()))?;
        Ok(Self { path, remove: launcher.is_none_or(|l| l.local_rank.unwrap_or(l.rank) == 0) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_ours_to_remove(&self) -> bool {
        self.remove
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // A rank that another launcher is still ending may add a file while we remove them.
        for _ in 0..3 {
            if !self.remove || fs::remove_dir_all(&self.path).is_ok() {
                break;
            }
        }
    }
}

/// The name can be guessed, so one that exists must be this user's own folder.
fn make_or_join(path: &Path) -> io::Result<()> {
    let Err(error) = DirBuilder::new().mode(0o700).create(path) else { return Ok(()) };
    let user = fs::metadata("/proc/self")?.uid();
    let ours = fs::symlink_metadata(path).is_ok_and(|found| found.is_dir() && found.uid() == user);
    if ours { Ok(()) } else { Err(error) }
}

/// This run's records, once `writers` ranks have ended or had the time to.
pub fn once_ended(dir: &Path, plan: &Plan, writers: u32, signals: &Signals) -> Result<Job> {
    let deadline = Instant::now() + plan.grace();
    loop {
        let job = input::load_quietly(&[dir.into()], &input::Options::default())?;
        let earlier = plan.run_id().is_some_and(|run| job.run_id() != Some(run));
        ensure!(!earlier, "{} has only other runs' records", dir.display());
        // Our own children have all ended, so a record that is missing will not come.
        let all_there = plan.launcher().is_none() || job.ranks().len() >= writers as usize;
        let ended = all_there && job.ranks().iter().all(|rank| rank.liveness != Liveness::Alive);
        if ended || Instant::now() > deadline || signals.caught() {
            return Ok(job);
        }
        signals.pause(Duration::from_millis(100));
    }
}
