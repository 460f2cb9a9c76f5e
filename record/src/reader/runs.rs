//! Tells the runs in a folder apart.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::Process;
use collscope_model::text;

/// The processes of the run that holds `nonce`, else of the newest. `processes` are oldest first.
pub(super) fn choose(
    processes: Vec<Process>,
    nonce: Option<u64>,
    warn: &mut dyn FnMut(String),
) -> Vec<Process> {
    let mut by_id = BTreeMap::<Option<String>, Vec<Process>>::new();
    for process in processes {
        by_id.entry(process.run_id.clone()).or_default().push(process);
    }
    let jobs = by_id.into_iter().flat_map(|(id, all)| match id {
        Some(_) => vec![all],
        None => connected(all),
    });
    let mut runs: Vec<Vec<Process>> = jobs.flat_map(restarts).collect();
    let has_comms = |run: &[Process]| run.iter().any(|process| !process.comms.is_empty());
    runs.sort_by_key(|run| {
        let wanted = run.iter().any(|process| Some(process.nonce) == nonce);
        (wanted, has_comms(run), run.last().map(|process| process.start_ns))
    });
    let chosen = runs.pop().unwrap_or_default();
    let took_part = chosen.iter().filter(|process| !process.comms.is_empty());
    let ended = took_part.map(|process| process.heartbeat_ns).max().unwrap_or(u64::MAX);
    let later = runs.iter().flatten().chain(&chosen).filter(|process| {
        process.comms.is_empty() && process.launcher_rank.is_some() && process.start_ns > ended
    });
    if let (count @ 1.., None) = (later.count(), nonce) {
        warn(format!(
            "after this run ended, {count} more ranks started and made no communicator: a \
             restart may have failed while connecting"
        ));
    }
    runs.retain(|run| has_comms(run));
    if !runs.is_empty() && nonce.is_none() {
        let named: Vec<String> =
            runs.iter().rev().take(3).map(|run| describe(run, &chosen)).collect();
        let more = if runs.len() > named.len() { ", ..." } else { "" };
        let count = if runs.len() == 1 {
            "1 older run".into()
        } else {
            format!("{} older runs", runs.len())
        };
        warn(format!("read the newest run and left out {count}: {}{more}", named.join(", ")));
    }
    chosen
}

fn describe(run: &[Process], newest: &[Process]) -> String {
    let earlier = text::duration(newest[0].start_ns.saturating_sub(run[0].start_ns));
    let name = run[0].run_id.clone().unwrap_or_else(|| run[0].path.display().to_string());
    format!("{name} ({earlier} earlier)")
}

/// Groups processes that share a communicator id, directly or through others.
fn connected(processes: Vec<Process>) -> Vec<Vec<Process>> {
    fn root(parents: &mut [usize], mut index: usize) -> usize {
        while parents[index] != index {
            parents[index] = parents[parents[index]];
            index = parents[index];
        }
        index
    }
    let mut parents: Vec<usize> = (0..processes.len()).collect();
    let (mut with_comm, mut in_process) = (FxHashMap::default(), FxHashMap::default());
    for (index, process) in processes.iter().enumerate() {
        let comms = process.comms.iter();
        let sharers = comms.map(|comm| *with_comm.entry((&comm.library, comm.id)).or_insert(index));
        for other in sharers.chain([*in_process.entry(process.identity()).or_insert(index)]) {
            let joined = root(&mut parents, index);
            parents[joined] = root(&mut parents, other);
        }
    }
    let mut groups = BTreeMap::<usize, Vec<Process>>::new();
    for (index, process) in processes.into_iter().enumerate() {
        groups.entry(root(&mut parents, index)).or_default().push(process);
    }
    groups.into_values().collect()
}

/// Splits a job that was started again under the same ids. Two processes that claim the same place
/// are of different runs, and the longest pause between their starts is where the second run began.
fn restarts(mut processes: Vec<Process>) -> Vec<Vec<Process>> {
    let mut runs = Vec::new();
    while let Some((earlier, later)) = first_clash(&processes) {
        let pause = |&index: &usize| processes[index].start_ns - processes[index - 1].start_ns;
        let cut = (earlier + 1..=later).max_by_key(pause).unwrap_or(later);
        runs.push(processes.drain(..cut).collect());
    }
    runs.push(processes);
    runs
}

fn first_clash(processes: &[Process]) -> Option<(usize, usize)> {
    let (mut places, mut ranks) = (FxHashMap::default(), FxHashMap::default());
    let mut launched = FxHashMap::default();
    for (index, process) in processes.iter().enumerate() {
        let is_other = |&other: &usize| processes[other].identity() != process.identity();
        let mut clash = None;
        for comm in &process.comms {
            let place = places.insert((&comm.library, comm.id, comm.rank), index);
            clash = clash.max(place.filter(|&other| other != index));
            let rank = comm.global_rank.and_then(|rank| ranks.insert(rank, index));
            clash = clash.max(rank.filter(is_other));
        }
        // A rank's children inherit its variables, so only a process that had ended clashes.
        if let Some(rank) = process.launcher_rank.filter(|_| !process.comms.is_empty()) {
            let ended = |&other: &usize| processes[other].heartbeat_ns < process.start_ns;
            let shares_nothing = |&other: &usize| {
                let theirs = &processes[other].comms;
                process.comms.iter().all(|comm| theirs.iter().all(|their| their.id != comm.id))
            };
            let other = launched.insert(rank, index);
            clash = clash.max(other.filter(is_other).filter(ended).filter(shares_nothing));
        }
        if let Some(earlier) = clash {
            return Some((earlier, index));
        }
    }
    None
}
