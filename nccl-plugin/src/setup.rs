//! The process's one profiler, which outlives its communicators, and its settings.

use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, thread};

use collscope_config::{Config, Policy};
use collscope_profiler::Profiler;
use parking_lot::Mutex;

use crate::abi::guarded;
use crate::clock::GpuClock;
use crate::{handler, process};

/// How long `finalize` waits for a slow file system.
const FLUSH_PATIENCE: Duration = Duration::from_millis(50);
/// What schedulers call a job whose processes no launcher has numbered.
const SCHEDULER_JOB_IDS: [&str; 3] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"];

/// The process that the session belongs to. A forked child starts its own.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub(crate) struct Session {
    pub profiler: Profiler,
    clocks: Mutex<Vec<(Option<u32>, Arc<GpuClock>)>>,
}

impl Session {
    /// The clock that a device's communicators share, so that their ops lie on one timeline.
    pub fn clock(&self, device: Option<u32>) -> Arc<GpuClock> {
        let mut clocks = self.clocks.lock();
        let index = clocks.iter().position(|clock| clock.0 == device).unwrap_or_else(|| {
            clocks.push((device, Arc::default()));
            clocks.len() - 1
        });
        clocks[index].1.clone()
    }
}

/// The session, which the first communicator starts. `None` if profiling is off.
pub(crate) fn session(comm_id: u64) -> Option<&'static Session> {
    static SESSION: Mutex<Option<&'static Session>> = Mutex::new(None);
    let mut session = SESSION.lock();
    if OWNER.swap(std::process::id(), Relaxed) != std::process::id() {
        *session = None;
        *session = start(comm_id).map(|started| &*Box::leak(Box::new(started)));
    }
    *session
}

fn start(comm_id: u64) -> Option<Session> {
    let mut config = Config::from_env_lenient();
    config.take_warnings().iter().for_each(|warning| log::warn!("{warning}"));
    if !config.enable {
        log::info!("profiling is off: enable is false");
        return None;
    }
    // A plugin cannot abort a communicator, and the job must not be told that one has failed.
    if config.on_timeout == Policy::AbortComm {
        config.on_timeout = Policy::Report;
    }
    let dir = config.dir.take().unwrap_or_else(|| default_dir(&config, comm_id));
    // The job may change its working directory.
    let dir = std::path::absolute(&dir).unwrap_or(dir);
    let what = if config.kernel_events { "recording" } else { "recording only enqueues" };
    log::info!("{what} to {0}; read it with: collscope analyze {0}", dir.display());
    config.dir = Some(dir);
    let profiler = Profiler::new(config);
    process::at_exit(before_exit);
    Some(Session { profiler, clocks: Mutex::default() })
}

extern "C" fn before_exit() {
    if OWNER.load(Relaxed) == std::process::id() {
        guarded(handler::before_exit);
    }
}

/// Without any job id, the first communicator's id is what the ranks have in common.
fn default_dir(config: &Config, comm_id: u64) -> PathBuf {
    let set = |name: &&str| env::var(name).ok().filter(|id| !id.trim().is_empty());
    let job = config.run_id.clone().or_else(|| SCHEDULER_JOB_IDS.iter().find_map(set));
    folder_name(&job.unwrap_or_else(|| format!("{comm_id:x}"))).into()
}

fn folder_name(job: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '_' };
    format!("collscope-{}", job.trim().chars().map(plain).take(200).collect::<String>())
}

/// Flushes the record. If that is slow it goes on in the background.
pub(crate) fn flush(profiler: &Profiler) {
    let (flushing, done) = mpsc::channel::<()>();
    let profiler = profiler.clone();
    let flusher = thread::Builder::new().name("collscope-flush".into()).spawn(move || {
        profiler.flush();
        drop(flushing);
    });
    if flusher.is_ok() {
        let _ = done.recv_timeout(FLUSH_PATIENCE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_job_id_names_one_folder() {
        assert_eq!(folder_name("4711.0-r1"), "collscope-4711.0-r1");
        assert_eq!(folder_name(" ../prterun-a@1 "), "collscope-.._prterun-a_1");
        assert_eq!(folder_name(&"x".repeat(999)).len(), 210);
    }
}
