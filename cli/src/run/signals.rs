//! Passes signals on, so that the job gets each exactly once.
//!
//! The job stays in this process's group, which keeps the terminal and job control working. So a
//! signal to the group, such as Ctrl-C or what `timeout` sends, reaches the job by itself, and
//! forwarding it would be a second one: mpirun then skips its clean-up. Nothing in a signal says
//! whom it was sent to. An idle process in the group, the witness, shows whether it got it too.

use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{fs, ptr, thread};

use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};

use super::processes::Processes;

const TAKEN: [i32; 9] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGCHLD];

/// How long a sender that signals processes one by one, as Slurm does, has to reach the witness.
const SENDER_PATIENCE: Duration = Duration::from_millis(40);

/// While it lives, the signals in `TAKEN` wait for [`next`](Self::next). No handler is installed,
/// so a signal that is ignored, as under `nohup`, is ignored by the job too.
pub struct Signals {
    inherited_mask: libc::sigset_t,
    witness: Option<Child>,
}

pub fn asks_to_stop(signal: i32) -> bool {
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM].contains(&signal) && !is_ignored(signal)
}

fn is_ignored(signal: i32) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only fills in the old one, and zeroes are a valid one.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

fn set_of(signals: &[i32]) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for &signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}

impl Signals {
    pub fn block() -> Self {
        let mut inherited_mask = set_of(&[]);
        // SAFETY: both sets are valid. Were SIGCHLD ignored, the job's exit status would be lost.
        unsafe {
            libc::signal(SIGCHLD, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_BLOCK, &set_of(&TAKEN), &mut inherited_mask);
        }
        Self { inherited_mask, witness: None }
    }

    /// Has a command start with the mask that this process started with.
    pub fn unblock_in(&self, command: &mut Command) {
        start_with_mask(command, self.inherited_mask);
    }

    /// Starts a fresh witness. It inherits the mask, so signals to it stay pending, and it ends
    /// when its input does, which is at the latest when this process ends.
    pub fn witness(&mut self, job: &mut Processes) {
        let mut cat = Command::new("cat");
        let fresh = cat.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        self.witness = fresh.inspect(|witness| job.exclude(witness.id())).ok();
    }

    /// Waits for a signal.
    pub fn next(&self, longest: Duration) -> Option<i32> {
        let (tv_sec, tv_nsec) = (longest.as_secs() as _, longest.subsec_nanos().into());
        let longest = libc::timespec { tv_sec, tv_nsec };
        // SAFETY: the set and the time are valid, and the signal's details are optional.
        let signal = unsafe { libc::sigtimedwait(&set_of(&TAKEN), ptr::null_mut(), &longest) };
        (signal > 0).then_some(signal)
    }

    /// Sends the job a signal that this process got, unless the job got it too.
    pub fn forward(&mut self, signal: i32, job: &mut Processes) {
        thread::sleep(SENDER_PATIENCE);
        let pending = self.pending_in_witness();
        let was_sent_to_group = |signal: i32| pending & (1 << (signal - 1)) != 0;
        if !(was_sent_to_group(signal) && job.is_in_our_group()) {
            job.signal(signal);
        }
        if was_sent_to_group(signal) {
            // The next witness knows nothing of what has come meanwhile, so that is settled here.
            let others = TAKEN.into_iter().filter(|&other| was_sent_to_group(other));
            for other in others.filter(|&other| take_pending(other)) {
                if other != signal && !job.is_in_our_group() {
                    job.signal(other);
                }
            }
            self.witness(job);
        }
    }

    fn pending_in_witness(&self) -> u64 {
        let read = |witness: &Child| {
            let status = fs::read_to_string(format!("/proc/{}/status", witness.id())).ok()?;
            let mask = status.lines().find_map(|line| line.strip_prefix("ShdPnd:"))?;
            u64::from_str_radix(mask.trim(), 16).ok()
        };
        self.witness.as_ref().and_then(read).unwrap_or(0)
    }

    /// Waits until the sender of `work` is dropped, or for a moment more after a signal to stop.
    pub fn wait_unless_interrupted(&self, work: &Receiver<()>) {
        while work.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
            if self.next(Duration::ZERO).is_some_and(asks_to_stop) {
                let _ = work.recv_timeout(Duration::from_millis(800));
                return;
            }
        }
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.witness.take().map(|mut witness| witness.wait());
    }
}

/// Has a command start with no signal blocked.
pub fn unblock_all_in(command: &mut Command) {
    start_with_mask(command, set_of(&[]));
}

fn start_with_mask(command: &mut Command, mask: libc::sigset_t) {
    // SAFETY: the closure makes one system call, on a valid set.
    unsafe {
        command.pre_exec(move || {
            libc::sigprocmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
            Ok(())
        })
    };
}

fn take_pending(signal: i32) -> bool {
    let now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the set and the time are valid, and the signal's details are optional.
    unsafe { libc::sigtimedwait(&set_of(&[signal]), ptr::null_mut(), &now) > 0 }
}

/// Ends this process by the signal that ended the job, so that a shell's loop around it stops too.
pub fn die_by(signal: i32) -> ! {
    // A core of this process could overwrite the job's.
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
    // SAFETY: the pointers are to valid values.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set_of(&[signal]), ptr::null_mut());
        libc::raise(signal);
    }
    // A container's first process cannot be killed from inside.
    process::exit(128 + signal)
}
