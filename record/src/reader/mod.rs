//! Reads collscope's own files: records, snapshots, dumps and call logs.

mod assemble;
mod call_log;
mod consensus;
mod contents;
mod copy;
mod decode;
mod file;
mod links;
mod liveness;
mod old_runs;
mod ops;
mod parallel;
mod ranks;
mod runs;
mod sanity;
mod scratch;
mod sharing;
mod stacks;
mod survey;
mod totals;
mod wall_clock;

use std::path::{Path, PathBuf};

pub use copy::write_copy;
pub use decode::{SampleReader, read_rows};
pub use file::{RecordError, is_in_memory, is_record, is_record_file, is_unsafe_to_map};
pub use liveness::{judge_liveness, pid_space, process_start, unix_now_ns};
pub use old_runs::{Retention, remove_old_runs};
pub use runs::{Run, find_runs};
pub use sharing::holds_every_rank;
pub use stacks::ops_begun;
pub use survey::{CommFacts, Process};

use collscope_model::job::JobBuilder;

/// What to read.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    /// Read the recent samples too.
    pub samples: bool,
    /// Take the ops from call logs where there are any, not from the rings.
    pub call_log: bool,
    /// Read only this many of each ring's latest ops, and its unfinished ones.
    pub last_ops: Option<usize>,
    /// Read the run of the profiler with this nonce, not the newest.
    pub run_of: Option<u64>,
    /// Read only what explains a hang, and about this many ops in all: no rows, few counts
    /// per peer, and in a large job only the communicators on which some rank has an unfinished op.
    pub op_budget: Option<usize>,
    /// If the rings hold more ops than this, read only the latest and the unfinished of each.
    pub max_ops: Option<usize>,
    /// Leave out the totals and histograms, where `max_ops` has left out ops.
    pub rows_optional: bool,
    /// Read only who took part: no ring, and no heartbeat.
    pub headers_only: bool,
    /// Read only these ranks, which are sorted. The others get no more than `headers_only` gives.
    pub ranks: Option<Vec<u32>>,
    /// How many threads may read. 0 means one.
    pub threads: usize,
}

/// Adds the ranks of the newest run in `files` to a job. Files that cannot be read and other runs
/// become warnings. `progress` hears of each process's file once it is read.
pub fn load(
    files: &[PathBuf],
    options: &LoadOptions,
    into: &mut JobBuilder,
    progress: &(dyn Fn(&Path) + Sync),
) {
    let runs = find_runs(files, options, &mut |warning| into.warn(warning));
    if let (others @ 1.., None) = (runs.len().saturating_sub(1), options.run_of) {
        let plural = if others == 1 { "" } else { "s" };
        into.warn(format!("read the newest run and left out {others} older run{plural}"));
    }
    runs.iter().take(1).for_each(|run| run.load(options, into, progress));
}

/// The processes of every run in `files`, without their ops. Until [`judge_liveness`], those that
/// have not exited have an unknown liveness.
pub fn processes(files: &[PathBuf], warn: &mut dyn FnMut(String)) -> Vec<Process> {
    survey::survey(files, 1, warn).processes
}

/// The record files and snapshots that profilers with this `dir` have written.
pub fn files_in(dir: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in dir.read_dir()? {
        let path = entry?.path();
        if path.extension().is_some_and(|end| end == "record") {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
