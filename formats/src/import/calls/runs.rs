//! Sorts processes into runs. Those that share a communicator's id are of one run.

use std::cmp::Reverse;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use collscope_model::job::{JobBuilder, Time};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Ending, Process, What};
use crate::import::files::some_paths;

/// Something that two processes of one run cannot both have, unless they take turns.
#[derive(PartialEq, Eq, Hash)]
enum Seat {
    Process(Option<Arc<str>>, u32),
    Device(Option<Arc<str>>, u64),
}

/// Processes that are known to belong together.
#[derive(Default)]
struct Cluster<'a> {
    processes: Vec<usize>,
    seats: FxHashSet<Seat>,
    has_ids: bool,
    /// One of its files holds other processes too.
    shares_files: bool,
    times: Option<(Time, Time)>,
    lines: FxHashMap<&'a Path, (u64, u64)>,
    last: (Option<SystemTime>, Option<&'a Path>, u64),
}

fn hull<T: Ord + Copy>(a: Option<(T, T)>, b: Option<(T, T)>) -> Option<(T, T)> {
    a.zip(b).map(|(a, b)| (a.0.min(b.0), a.1.max(b.1))).or(a).or(b)
}

fn overlap<T: Ord>(a: (T, T), b: (T, T)) -> bool {
    a.0 <= b.1 && b.0 <= a.1
}

impl<'a> Cluster<'a> {
    fn of(index: usize, process: &'a Process, shares_file: bool) -> Self {
        let host = || process.host.clone();
        let devices = process.inits().filter_map(|init| Some(Seat::Device(host(), init.bus?)));
        let mut times = process.records.iter().filter_map(|record| record.time);
        let first = times.next();
        Self {
            processes: vec![index],
            seats: devices.chain(process.pid.map(|pid| Seat::Process(host(), pid))).collect(),
            has_ids: process.inits().any(|init| init.id.is_some()),
            shares_files: shares_file,
            times: first.zip(times.next_back().or(first)),
            lines: process.lines.map(|lines| (&*process.path, lines)).into_iter().collect(),
            last: (process.modified, Some(&process.path), process.lines.map_or(0, |l| l.1)),
        }
    }

    fn merge(&mut self, other: Self) {
        self.processes.extend(other.processes);
        self.seats.extend(other.seats);
        self.has_ids |= other.has_ids;
        self.shares_files |= other.shares_files;
        self.times = hull(self.times, other.times);
        self.last = self.last.max(other.last);
        for (path, lines) in other.lines {
            let known = self.lines.entry(path).or_insert(lines);
            *known = (known.0.min(lines.0), known.1.max(lines.1));
        }
    }

    /// Whether the two ran side by side, where their times or their lines tell.
    fn concurrent(&self, other: &Self) -> Option<bool> {
        let by_lines = other
            .lines
            .iter()
            .filter_map(|(path, &lines)| Some(overlap(*self.lines.get(path)?, lines)));
        self.times.zip(other.times).map(|(a, b)| overlap(a, b)).or(by_lines.max())
    }

    /// Whether a cluster with no id in common is of the same run all the same.
    fn admits(&self, other: &Self) -> bool {
        let seats_free = || other.seats.iter().all(|seat| !self.seats.contains(seat));
        let unlinkable = !self.has_ids || !other.has_ids;
        match self.concurrent(other) {
            Some(true) => true,
            Some(false) => unlinkable && other.times.is_none() && seats_free(),
            None => (unlinkable || !self.shares_files && !other.shares_files) && seats_free(),
        }
    }
}

/// The processes of the newest run. The others are mentioned in a warning.
pub fn newest(processes: Vec<Process>, job: &mut JobBuilder) -> Vec<Process> {
    let processes = join_fragments(processes);
    let mut per_file: FxHashMap<&Path, usize> = FxHashMap::default();
    processes.iter().for_each(|process| *per_file.entry(&process.path).or_default() += 1);

    let mut leaders: Vec<usize> = (0..processes.len()).collect();
    let mut first_with_id = FxHashMap::default();
    for (index, process) in processes.iter().enumerate() {
        for id in process.inits().filter(|init| init.split.is_none()).filter_map(|init| init.id) {
            let other = leader(&mut leaders, *first_with_id.entry(id).or_insert(index));
            let own = leader(&mut leaders, index);
            leaders[own] = other;
        }
    }
    let mut clusters: FxHashMap<usize, Cluster<'_>> = FxHashMap::default();
    for (index, process) in processes.iter().enumerate() {
        let cluster = Cluster::of(index, process, per_file[&*process.path] > 1);
        clusters.entry(leader(&mut leaders, index)).or_default().merge(cluster);
    }
    let mut clusters: Vec<Cluster<'_>> = clusters.into_values().collect();
    clusters.sort_by_key(|c| Reverse((c.times.map(|times| times.1), c.last, c.processes[0])));

    let mut clusters = clusters.into_iter();
    let mut run = clusters.next().unwrap_or_default();
    let mut older: Vec<&Path> = Vec::new();
    for cluster in clusters {
        if run.admits(&cluster) {
            run.merge(cluster);
        } else {
            older.extend(cluster.processes.iter().map(|&index| &*processes[index].path));
        }
    }
    if !older.is_empty() {
        let count = older.len();
        older.sort();
        older.dedup();
        let paths = some_paths(&older);
        job.warn(format!("using the newest run; left out {count} older processes in {paths}"));
    }
    let kept: FxHashSet<usize> = run.processes.into_iter().collect();
    let processes = processes.into_iter().enumerate();
    processes.filter(|(index, _)| kept.contains(index)).map(|(_, process)| process).collect()
}

fn leader(leaders: &mut [usize], mut index: usize) -> usize {
    while leaders[index] != index {
        leaders[index] = leaders[leaders[index]];
        index = leaders[index];
    }
    index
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
