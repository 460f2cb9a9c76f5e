//! The command's process and those that it starts.

use std::os::unix::process::{CommandExt, ExitStatusExt, parent_id};
use std::process::{self, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustc_hash::{FxHashMap, FxHashSet};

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
        // SAFETY: takes no pointers. Ranks that lose their launcher become children of this process.
        unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1) };
        let parent = process::id();
        // SIGKILL cannot be forwarded, so the kernel does it.
        let die_with_parent = move || {
            // SAFETY: takes no pointers.
            unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
            if parent_id() == parent { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        };
        // SAFETY: the closure makes two system calls and allocates nothing.
        let command = unsafe { command.pre_exec(die_with_parent) }.spawn()?.id();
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
        // SAFETY: neither call takes a pointer.
        unsafe { libc::getpgid(self.command as i32) == libc::getpgrp() }
    }

    /// Collects the children that have ended, and gives the command's status if it is among them.
    pub fn reap(&mut self) -> Option<ExitStatus> {
        let mut status = 0;
        // SAFETY: the pointer is to a local.
        while let pid @ 1.. = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
            self.excluded.remove(&(pid as u32));
            if pid as u32 == self.command {
                self.status.get_or_insert(ExitStatus::from_raw(status));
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
    // SAFETY: takes no pointers.
    unsafe { libc::kill(pid as i32, signal) };
}
