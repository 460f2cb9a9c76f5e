//! The command's process and those that it starts.

use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::process::{Pid, WaitOptions, getpgid, getpgrp, getpid, set_child_subreaper, wait};

use crate::orphans::die_with_parent;

/// How long a hung job has after SIGTERM, in which a launcher ends its ranks on other hosts.
const GRACE: Duration = Duration::from_secs(5);
/// How long processes that are on their way out get before they count as left behind.
const STRAGGLERS: Duration = Duration::from_millis(300);
const POLL: Duration = Duration::from_millis(50);

pub struct Processes {
    command: u32,
    status: Option<ExitStatus>,
    /// Children of this process that are not the job's.
    excluded: FxHashSet<u32>,
}

impl Processes {
    /// Starts the command. Call it from the main thread, whose end the command does not outlive.
    pub fn start(mut command: Command) -> io::Result<Self> {
        // A shell that execs this command leaves it its children, such as a `tee` for the output.
        let own = fs::read_to_string(format!("/proc/self/task/{}/children", process::id()));
        let own = own.unwrap_or_default();
        let excluded = own.split_whitespace().filter_map(|pid| pid.parse().ok()).collect();
        // Ranks that lose their launcher become children of this process.
        let _ = set_child_subreaper(Some(getpid()));
        let command = die_with_parent(&mut command).spawn()?.id();
        Ok(Self { command, status: None, excluded })
    }

    pub fn pid(&self) -> u32 {
        self.command
    }

    /// Notes a child of this process that is not the job's.
    pub fn exclude(&mut self, pid: u32) {
        self.excluded.insert(pid);
    }

    pub fn signal(&self, signal: i32) {
        if self.status.is_none() {
            kill(self.command, signal);
        }
    }

    pub fn is_in_our_group(&self) -> bool {
        getpgid(Pid::from_raw(self.command as i32)) == Ok(getpgrp())
    }

    /// Collects the children that have ended, and gives the command's status if it is among them.
    pub fn reap(&mut self) -> Option<ExitStatus> {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let pid = pid.as_raw_pid() as u32;
            self.excluded.remove(&pid);
            if pid == self.command {
                self.status.get_or_insert(ExitStatus::from_raw(status.as_raw()));
            }
        }
        self.status
    }

    /// Ends every process of the job on this host, and gives the command's status.
    pub fn end_all(&mut self) -> ExitStatus {
        for pid in self.descendants() {
            kill(pid, libc::SIGTERM);
            if state_and_parent(pid).is_some_and(|(state, _)| state == 'T') {
                kill(pid, libc::SIGCONT);
            }
        }
        // A process that is stuck in a driver survives even SIGKILL.
        let start = Instant::now();
        while !self.remaining_after(GRACE).is_empty() && start.elapsed() < 3 * GRACE {
            self.descendants().into_iter().for_each(|pid| kill(pid, libc::SIGKILL));
        }
        self.reap().unwrap_or(ExitStatus::from_raw(libc::SIGKILL))
    }

    /// The job's processes that go on after the command has ended.
    pub fn outliving(&mut self) -> Vec<u32> {
        self.remaining_after(STRAGGLERS)
    }

    fn remaining_after(&mut self, patience: Duration) -> Vec<u32> {
        let start = Instant::now();
        loop {
            self.reap();
            let remaining = self.descendants();
            if remaining.is_empty() || start.elapsed() >= patience {
                return remaining;
            }
            thread::sleep(POLL);
        }
    }

    /// The job's live processes, parents first.
    fn descendants(&self) -> Vec<u32> {
        let mut children = FxHashMap::<u32, Vec<u32>>::default();
        let all = fs::read_dir("/proc").into_iter().flatten().flatten();
        for pid in all.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
            let is_wanted =
                |&(state, _): &(char, u32)| state != 'Z' && !self.excluded.contains(&pid);
            if let Some((_, parent)) = state_and_parent(pid).filter(is_wanted) {
                children.entry(parent).or_default().push(pid);
            }
        }
        let mut found = children.remove(&process::id()).unwrap_or_default();
        let mut visited = 0;
        while let Some(parent) = found.get(visited) {
            found.extend(children.remove(parent).unwrap_or_default());
            visited += 1;
        }
        found
    }
}

fn state_and_parent(pid: u32) -> Option<(char, u32)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.chars().next()?, fields.next()?.parse().ok()?))
}

fn kill(pid: u32, signal: i32) {
    // SAFETY: takes no pointers. rustix has no safe value for a real-time signal.
    unsafe { libc::kill(pid as i32, signal) };
}
