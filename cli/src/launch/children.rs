//! Starts the ranks' processes and sees to it that every one ends.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};

use super::{Signals, worse};
use crate::orphans::die_with_parent;
use crate::output::Exit;

const TICK: Duration = Duration::from_millis(100);

/// A rank's process. Dropped, it is killed and reaped.
struct Process {
    rank: u32,
    child: Child,
}

impl Process {
    fn start(rank: u32, mut command: Command) -> io::Result<Self> {
        Ok(Self { rank, child: die_with_parent(&mut command).stdin(Stdio::null()).spawn()? })
    }

    fn is_stopped(&self) -> bool {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.child.id()));
        stat.is_ok_and(|stat| stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with('T')))
    }

    fn ended_as(&self, status: ExitStatus) -> Exit {
        if status.signal().is_some() {
            log::error!("rank {} (pid {}) ended by {status}", self.rank, self.child.id());
        }
        let known = [Exit::Done, Exit::Unusable, Exit::CannotTell];
        known.into_iter().find(|&exit| status.code() == Some(exit as i32)).unwrap_or(Exit::Fault)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs the commands to their end. After one has failed the others have `grace`; those that are
/// stopped, with none left running, have `timeout`, or no time at all after a failure.
pub fn supervise(
    commands: Vec<(u32, Command)>,
    grace: Duration,
    timeout: Duration,
    signals: &Signals,
) -> Result<Exit> {
    let start = |(rank, command)| {
        Process::start(rank, command).with_context(|| format!("cannot start rank {rank}"))
    };
    let mut running = commands.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    let mut worst = Exit::Done;
    // Counted in ticks, so that the time for which the whole job was suspended is left out.
    let (mut since_failure, mut all_stopped) = (Duration::ZERO, Duration::ZERO);
    loop {
        running.retain_mut(|process| {
            let Some(status) = process.child.try_wait().transpose() else { return true };
            if !signals.caught() {
                worst = worse(worst, status.map_or(Exit::Fault, |status| process.ended_as(status)));
            }
            false
        });
        if signals.caught() {
            return Ok(Exit::Fault);
        }
        if running.is_empty() || worst == Exit::Unusable {
            return Ok(worst);
        }
        let failed = worst == Exit::Fault;
        let stopped = running.iter().all(Process::is_stopped);
        if since_failure > grace || (stopped && (failed || all_stopped > timeout)) {
            for process in &running {
                let state = if process.is_stopped() { "is stopped" } else { "does not end" };
                let (rank, pid) = (process.rank, process.child.id());
                log::error!("rank {rank} (pid {pid}) {state}; killing it");
            }
            return Ok(Exit::Fault);
        }
        let before = std::time::Instant::now();
        signals.pause(TICK);
        let passed = before.elapsed().min(TICK);
        since_failure += if failed { passed } else { Duration::ZERO };
        all_stopped = if stopped { all_stopped + passed } else { Duration::ZERO };
    }
}
