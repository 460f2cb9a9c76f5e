//! Binds a rank to a core, as `mpirun --bind-to core` does.

use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Binds this thread to the rank's own CPU, if the process may use one for each rank.
pub fn bind(rank: u32, ranks: u32) {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mut cpus: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    if cpus.len() < ranks as usize {
        return;
    }
    cpus.sort_by_cached_key(|&cpu| is_second_thread(cpu));
    let mut own = CpuSet::new();
    own.set(cpus[rank as usize]);
    // If the call fails the rank stays unbound.
    let _ = sched_setaffinity(None, &own);
}

/// Whether a CPU with a lower number is on the same core.
fn is_second_thread(cpu: usize) -> bool {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    let siblings = fs::read_to_string(path).unwrap_or_default();
    let first = siblings.trim().split([',', '-']).next().and_then(|first| first.parse().ok());
    first.is_some_and(|first: usize| first != cpu)
}
