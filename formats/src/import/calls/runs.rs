//! What logs of calls show of their runs: those that share a communicator's id are of one.

use std::sync::Arc;

use collscope_model::runs::{self, Clues, Key};
use rustc_hash::FxHashMap;

use super::{Ending, Process, What};
use crate::import::files::unix_ns;

/// The processes of each run, newest first.
pub fn split(processes: Vec<Process>) -> Vec<Vec<Process>> {
    let processes = join_fragments(processes);
    let clues: Vec<Clues<'_>> = processes.iter().enumerate().map(clues).collect();
    let indexes = runs::split(&clues);
    runs::distribute(processes, &indexes)
}

fn clues((index, process): (usize, &Process)) -> Clues<'_> {
    let made = || process.inits().filter(|init| init.split.is_none());
    let devices = process.inits().filter_map(|init| Some(Key::of((&process.host, init.bus?))));
    let mut times = process.records.iter().filter_map(|record| Some(record.time?.unix_ns()));
    let first = times.next();
    Clues {
        ids: made().filter_map(|init| init.id).map(Key::of).collect(),
        // With NCCL_COMM_ID, a restarted job has the same ids.
        places: made()
            .take(1)
            .filter_map(|init| Some((Key::of((init.id?, init.size, init.rank)), Key::of(index))))
            .collect(),
        resources: devices.chain(process.pid.map(|pid| Key::of((pid, &process.host)))).collect(),
        span: first.zip(times.next_back().or(first)),
        written: process.modified.map(unix_ns),
        lines: process.lines.map(|lines| (&*process.path, lines)),
        ..Clues::default()
    }
}

/// A process may be in several files: copies of one log, or the pieces of a rotated one.
fn join_fragments(mut fragments: Vec<Process>) -> Vec<Process> {
    fragments.retain(|fragment| !fragment.records.is_empty());
    fragments.sort_by_key(|fragment| (fragment.inits().next().is_none(), fragment.modified));
    let mut processes: Vec<Process> = Vec::new();
    let mut known: FxHashMap<(Option<Arc<str>>, u32), Vec<usize>> = FxHashMap::default();
    for fragment in fragments {
        let Some(pid) = fragment.pid else {
            processes.push(fragment);
            continue;
        };
        let same_name = known.entry((fragment.host.clone(), pid)).or_default();
        let elsewhere = |&index: &usize| processes[index].path != fragment.path;
        let earlier: Vec<usize> =
            same_name.iter().rev().take(64).copied().filter(elsewhere).collect();
        // A log that was saved twice into one file.
        if same_name
            .iter()
            .rev()
            .take(64)
            .any(|&index| processes[index].records == fragment.records)
        {
            continue;
        }
        if let Some(&index) = earlier.iter().find(|&&index| is_copy(&processes[index], &fragment)) {
            let worth = |process: &Process| {
                let ops = process.records.iter().filter(|r| matches!(r.what, What::Op(_)));
                (ops.count(), process.ending == Ending::Exited)
            };
            if worth(&fragment) > worth(&processes[index]) {
                processes[index] = fragment;
            }
        } else if let Some(&index) = earlier.first().filter(|_| fragment.inits().next().is_none()) {
            let process = &mut processes[index];
            if process.ending != Ending::Cut {
                process.records.extend(fragment.records);
                process.ending = fragment.ending;
            }
        } else {
            same_name.push(processes.len());
            processes.push(fragment);
        }
    }
    processes
}

fn is_copy(a: &Process, b: &Process) -> bool {
    let id = |process: &Process| process.inits().find_map(|init| init.id);
    match (id(a), id(b)) {
        (Some(a), Some(b)) => a == b,
        _ => a.records.iter().zip(&b.records).all(|(a, b)| a.what == b.what),
    }
}
