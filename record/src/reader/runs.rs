//! The runs among a set of files.

use std::path::{Path, PathBuf};

use collscope_model::job::JobBuilder;
use collscope_model::runs::{self, Clues, Key};

use super::survey::{self, Survey};
use super::{LoadOptions, Process, assemble, judge_liveness};
use crate::layout::FileKind;

/// A file that was last written this long before a run began is not that run's.
const CLOCK_SKEW_NS: u64 = 60_000_000_000;

/// The processes of one run, as their files' headers describe them.
#[derive(Clone, Debug, Default)]
pub struct Run {
    /// Oldest first.
    pub processes: Vec<Process>,
    /// How many files may be of this run, but are too damaged to tell.
    unattributed: usize,
    /// How many ranks started after it had ended, and made no communicator.
    unconnected: usize,
}

impl Run {
    /// Adds its ranks to a job. `progress` hears of each process's file once it is read.
    pub fn load(
        &self,
        options: &LoadOptions,
        into: &mut JobBuilder,
        progress: &(dyn Fn(&Path) + Sync),
    ) {
        if self.unconnected > 0 && options.run_of.is_none() {
            into.warn(format!(
                "after this run ended, {} more ranks started and made no communicator: a restart \
                 may have failed while connecting",
                self.unconnected
            ));
        }
        let mut processes = self.processes.clone();
        if options.call_log {
            // The log also has the communicators that the record had no room for.
            for process in processes.iter_mut().filter(|process| process.kind != FileKind::Calls) {
                survey::add_logged_comms(process, &mut |_| {});
            }
        }
        if !options.headers_only {
            judge_liveness(&mut processes);
        }
        (0..self.unattributed).for_each(|_| into.add_unattributed_file());
        assemble::assemble(&processes, options, into, progress);
    }

    fn has_comms(&self) -> bool {
        self.processes.iter().any(|process| !process.comms.is_empty() || process.comms_left_out > 0)
    }
}

/// The runs that wrote the files, newest first. One that made no communicator counts only if no
/// run made any, or if it is the one asked for.
pub fn find_runs(
    files: &[PathBuf],
    options: &LoadOptions,
    warn: &mut dyn FnMut(String),
) -> Vec<Run> {
    let Survey { processes, unreadable } = survey::survey(files, options.threads, warn);
    let idle = processes.iter().filter(|p| p.comms.is_empty() && p.launcher_rank.is_some());
    let idle_starts: Vec<u64> = idle.map(|process| process.start_ns).collect();
    let indexes = runs::split(&processes.iter().map(clues).collect::<Vec<_>>());
    let run = |processes: Vec<Process>| {
        let began = processes[0].start_ns.saturating_sub(CLOCK_SKEW_NS);
        let unattributed = unreadable.iter().filter(|&&written| written >= began).count();
        Run { processes, unattributed, unconnected: 0 }
    };
    let mut runs: Vec<Run> = runs::distribute(processes, &indexes).into_iter().map(run).collect();
    let is_wanted = |run: &Run| run.processes.iter().any(|p| Some(p.nonce) == options.run_of);
    if runs.iter().any(Run::has_comms) {
        runs.retain(|run| run.has_comms() || is_wanted(run));
    }
    runs.sort_by_key(|run| !is_wanted(run));
    if let Some(newest) = runs.first_mut() {
        let took_part = newest.processes.iter().filter(|process| !process.comms.is_empty());
        let ended = took_part.map(|process| process.heartbeat_ns).max().unwrap_or(u64::MAX);
        newest.unconnected = idle_starts.iter().filter(|&&start| start > ended).count();
    }
    runs
}

pub(super) fn clues(process: &Process) -> Clues<'static> {
    let (identity, profiler) = (Key::of(process.identity()), Key::of(process.nonce));
    let comms = || process.comms.iter();
    let in_comms = comms().map(|comm| (Key::of((&comm.library, comm.id, comm.rank)), profiler));
    let ranks = comms().filter_map(|comm| Some((Key::of(comm.global_rank?), identity)));
    // A rank's children inherit its variables, so the launcher's rank may have two holders at once.
    let launched = process.launcher_rank.filter(|_| !process.comms.is_empty());
    Clues {
        job: process.run_id.as_ref().map(Key::of),
        ids: comms().map(|comm| Key::of((&comm.library, comm.id))).chain([identity]).collect(),
        all_ids: process.damage.is_none() && process.comms_left_out == 0,
        places: in_comms.chain(ranks).collect(),
        resources: launched.map(Key::of).into_iter().collect(),
        span: Some((process.start_ns, process.heartbeat_ns.max(process.start_ns))),
        ..Clues::default()
    }
}
