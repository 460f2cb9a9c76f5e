//! Keeps children from outliving this process.

use std::io;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::Command;

use rustix::process::{Signal, set_parent_process_death_signal};

/// Has the kernel kill the command when the thread that starts it ends, since SIGKILL cannot be
/// forwarded.
pub fn die_with_parent(command: &mut Command) -> &mut Command {
    let parent = std::process::id();
    let arrange = move || {
        let _ = set_parent_process_death_signal(Some(Signal::KILL));
        if parent_id() == parent { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    };
    // SAFETY: the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(arrange) }
}
