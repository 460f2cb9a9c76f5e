//! Tells a live process from a dead or frozen one.
//!
//! On the process's own host the kernel knows. From elsewhere, clocks cannot be compared, so the
//! reader watches whether the heartbeat moves.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault};
use std::time::{Duration, Instant, SystemTime};

use rustc_hash::FxHasher;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::Process;
use super::file::{HeaderCopy, open_for_seeking};
use crate::layout::{FileKind, Wire};
use collscope_model::job::Liveness;

/// No two clocks of one cluster are this far apart, so an older heartbeat needs no watching.
const LONG_AGO: Duration = Duration::from_secs(24 * 3600);
/// How late a busy host may run the heartbeat's thread.
const GRACE: Duration = Duration::from_millis(700);
/// Bounds the wait when a damaged file gives a wild period.
const MAX_PERIOD: Duration = crate::control::NetworkPace::SLOWEST_HEARTBEAT;

/// The wall clock, in nanoseconds since the Unix epoch.
pub fn unix_now_ns() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64)
}

/// Equal for two processes to which a pid means the same; 0 if that cannot be told.
pub fn pid_space() -> u64 {
    let boot = fs::read("/proc/sys/kernel/random/boot_id");
    match (boot, fs::read_link("/proc/self/ns/pid")) {
        (Ok(boot), Ok(space)) => BuildHasherDefault::<FxHasher>::new().hash_one((boot, space)) | 1,
        _ => 0,
    }
}

/// When a process started, in the kernel's ticks since boot.
pub fn process_start(pid: u32) -> Option<u64> {
    process_state(pid).map(|(_, start)| start)
}

fn process_state(pid: u32) -> Option<(char, u64)> {
    // QEMU makes up a start time when a process reads its own `/proc/<pid>/stat`, but not here.
    let stat = fs::read(format!("/proc/{pid}/task/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.chars().next()?, fields.nth(18)?.parse().ok()?))
}

/// Whether the kernel says that the process is dead or stopped.
fn is_gone(process: &Process) -> bool {
    match process_state(process.pid) {
        Some((state, start)) => start != process.pid_start || matches!(state, 'Z' | 'X' | 'T'),
        // /proc may hide other users' processes; a null signal still finds them.
        None => (i32::try_from(process.pid).ok().and_then(Pid::from_raw))
            .is_none_or(|pid| test_kill_process(pid) == Err(Errno::SRCH)),
    }
}

fn patience(process: &Process) -> Duration {
    2 * Duration::from_nanos(process.heartbeat_period_ns).min(MAX_PERIOD) + GRACE
}

/// Reads the header again, and gives the liveness if it has changed.
fn sign_of_life(process: &Process) -> Option<Liveness> {
    let (header, _) = HeaderCopy::read(&open_for_seeking(&process.path).ok()?).ok()?;
    if header.get().exited.get() != 0 {
        return Some(Liveness::Exited);
    }
    (header.get().heartbeat.get() != process.heartbeat_ns).then_some(Liveness::Alive)
}

/// Sets the liveness of each process that has a heartbeat, unless it is known.
pub fn judge_liveness<'a>(processes: impl IntoIterator<Item = &'a mut Process>) {
    let (here, now) = (pid_space(), unix_now_ns());
    let mut watched = Vec::new();
    for process in processes {
        if process.kind == FileKind::Dump || process.liveness != Liveness::Unknown {
            continue;
        }
        let age = Duration::from_nanos(now.saturating_sub(process.heartbeat_ns));
        let local = here != 0 && process.pid_space == here;
        process.liveness = Liveness::Silent;
        if local && is_gone(process) {
            // It may have exited in good order since its file was read.
            let exited = sign_of_life(process).filter(|&now| now == Liveness::Exited);
            process.liveness = exited.unwrap_or(Liveness::Silent);
        } else if local && age < patience(process) {
            process.liveness = Liveness::Alive;
        } else if age < LONG_AGO {
            watched.push(process);
        }
    }
    let start = Instant::now();
    while !watched.is_empty() {
        let waited = start.elapsed();
        watched.retain_mut(|process| {
            process.liveness = sign_of_life(process).unwrap_or(Liveness::Silent);
            process.liveness == Liveness::Silent && waited < patience(process)
        });
        if !watched.is_empty() {
            std::thread::sleep(Duration::from_millis(20).max(waited / 4));
        }
    }
}
