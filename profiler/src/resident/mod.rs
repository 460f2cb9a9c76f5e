//! The one profiler of a process that has loaded `libcollscope.so`.
//!
//! The C API, the NCCL plugin and the MPI wrappers are all in that library, and all come here, so
//! the process has one record and one watchdog whichever of them is used first. The library has its
//! own copies of `log` and `std`, so the logger and the panic hook that are set here are not the
//! application's. A Rust program that links this crate must not call this module.

mod last_words;
mod logger;
mod outer_call;
mod per_process;

use std::env;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::OnceLock;

pub use last_words::{keep_last_words, note_exception};
pub use logger::{LogSink, add_log_sink};
pub use outer_call::{OuterCall, has_outer_layer, set_outer_call, within_outer_call};
pub use per_process::PerProcess;

use crate::lifecycle::{self, Deadline};
pub use crate::process::host_name;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub use crate::stacks::LoadedFile;
pub use crate::stacks::MAX_FRAMES;
use crate::{Config, Profiler};

/// What schedulers call a job whose processes no launcher has numbered.
const SCHEDULER_JOB_IDS: [&str; 3] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"];

/// The profiler for a library that embeds it. Without the `dir` setting, and unless
/// [`for_unmodified_program`] came first, its record is in memory.
///
/// A bad setting is a warning. A forked child gets a profiler of its own.
pub fn profiler() -> &'static Profiler {
    of_this_process().get_or_init(|| Profiler::new(settings()))
}

/// Starts [`profiler`] with values for the keys that no variable or file sets. Says whether it did:
/// the process may have its profiler already.
pub fn start_with_defaults(defaults: &[(String, String)]) -> bool {
    let mut has_started = false;
    of_this_process().get_or_init(|| {
        let mut config = settings();
        defaults.iter().for_each(|(key, value)| config.set_default(key, value));
        has_started = true;
        Profiler::new(config)
    });
    has_started
}

/// As [`Profiler::now_ns`], without the system call that finding the profiler takes.
pub fn now_ns() -> u64 {
    let clock = crate::clock::Clock::get();
    clock.scale.ns(clock.ticks())
}

/// The profiler for a way in that the program knows nothing of, or `None` if profiling is off.
///
/// Nobody can ask such a program for its record, so `dir` has a default: `collscope-<job id>` in
/// the working folder. `fallback_id` stands in when no launcher or scheduler has named the job, and
/// should be the same on all ranks. `way_in` is a name for the log, such as `"NCCL"`.
pub fn for_unmodified_program(way_in: &str, fallback_id: u64) -> Option<&'static Profiler> {
    let profiler = of_this_process().get_or_init(|| {
        let mut config = settings();
        let dir = config.dir.take().unwrap_or_else(|| default_dir(&config, fallback_id));
        config.dir = Some(std::path::absolute(&dir).unwrap_or(dir));
        Profiler::new(config)
    });
    if !profiler.is_enabled() {
        log::info!("profiling is off");
        return None;
    }
    match profiler.config().dir.as_ref().map(|dir| dir.display()) {
        Some(dir) => {
            log::info!("recording to {dir}; read {way_in}'s ops with: collscope analyze {dir}");
        }
        None => log::warn!(
            "{way_in}'s ops are recorded only in memory, because a library in this process started \
             the profiler without a folder; set COLLSCOPE_DIR"
        ),
    }
    Some(profiler)
}

/// Adds the stacks of an interpreter that runs in this process to those that a dump saves.
pub fn set_interpreter_stacks(read: fn() -> Vec<collscope_record::layout::SavedStack>) {
    let _ = crate::stacks::INTERPRETER.set(read);
}

/// Ends the record in good order, for a process that is about to leave without running `atexit`.
pub fn close(profiler: &Profiler) {
    profiler.shared().inspect(|shared| lifecycle::close(shared, Deadline::from_now()));
}

/// Runs a call from C, which a panic must not unwind into. The panic hook has logged what stopped it.
#[inline(always)]
pub fn guarded<T>(call: impl FnOnce() -> T) -> Option<T> {
    // Dropping a panic's payload could panic again.
    catch_unwind(AssertUnwindSafe(call)).map_err(std::mem::forget).ok()
}

/// The job's id from its settings or its scheduler.
pub fn job_id(config: &Config) -> Option<String> {
    let set = |name: &&str| env::var(name).ok().filter(|id| !id.trim().is_empty());
    config.run_id.clone().or_else(|| SCHEDULER_JOB_IDS.iter().find_map(set))
}

/// The folder for a job's files when no setting names one.
pub fn folder_name(job_id: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '_' };
    format!("collscope-{}", job_id.trim().chars().map(plain).take(200).collect::<String>())
}

fn default_dir(config: &Config, fallback_id: u64) -> PathBuf {
    folder_name(&job_id(config).unwrap_or_else(|| format!("{fallback_id:x}"))).into()
}

fn settings() -> Config {
    logger::install();
    let mut config = Config::from_env_lenient();
    config.take_warnings().iter().for_each(|warning| log::warn!("{warning}"));
    config
}

fn of_this_process() -> &'static OnceLock<Profiler> {
    static PROFILER: PerProcess<OnceLock<Profiler>> = PerProcess::new();
    PROFILER.get()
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
