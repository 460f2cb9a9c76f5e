//! Binds a rank to a core, as `mpirun --bind-to core` does.

use std::{fs, mem};

/// Binds this thread to the rank's own CPU, if the process may use one for each rank.
pub fn bind(rank: u32, ranks: u32) {
    // SAFETY: all zeros is the empty set.
    let (mut allowed, mut own): (libc::cpu_set_t, libc::cpu_set_t) = unsafe { mem::zeroed() };
    // SAFETY: the size is the set's.
    unsafe { libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed) };
    // SAFETY: every index is within the set.
    let is_allowed = |&cpu: &usize| unsafe { libc::CPU_ISSET(cpu, &allowed) };
    let mut cpus: Vec<usize> = (0..libc::CPU_SETSIZE as usize).filter(is_allowed).collect();
    if cpus.len() < ranks as usize {
        return;
    }
    cpus.sort_by_cached_key(|&cpu| is_second_thread(cpu));
    // SAFETY: the index came from a set of this size. If the call fails the rank stays unbound.
    unsafe {
        libc::CPU_SET(cpus[rank as usize], &mut own);
        libc::sched_setaffinity(0, size_of_val(&own), &own);
    }
}

/// Whether a CPU with a lower number is on the same core.
fn is_second_thread(cpu: usize) -> bool {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    let siblings = fs::read_to_string(path).unwrap_or_default();
    let first = siblings.trim().split([',', '-']).next().and_then(|first| first.parse().ok());
    first.is_some_and(|first: usize| first != cpu)
}
