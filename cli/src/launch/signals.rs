//! Puts off Ctrl-C until the children and temporary files are gone.

use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

const ENDING: [i32; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

static CAUGHT: AtomicI32 = AtomicI32::new(0);
static GUARDS: AtomicU32 = AtomicU32::new(0);

/// While one lives, a signal to end the process is only noted. It takes effect when the last drops.
pub struct Signals(());

extern "C" fn note(signal: i32) {
    if signal != libc::SIGCHLD {
        CAUGHT.store(signal, SeqCst);
    }
}

fn handle(signal: i32, handler: libc::sighandler_t) -> libc::sighandler_t {
    // SAFETY: the only function given here is `note`, which just stores to an atomic.
    unsafe { libc::signal(signal, handler) }
}

impl Signals {
    pub fn catch() -> Self {
        GUARDS.fetch_add(1, SeqCst);
        for signal in ENDING.into_iter().chain([libc::SIGCHLD]) {
            let before = handle(signal, note as extern "C" fn(i32) as libc::sighandler_t);
            if signal == libc::SIGHUP && before == libc::SIG_IGN {
                // We run under nohup.
                handle(signal, libc::SIG_IGN);
            }
        }
        Self(())
    }

    /// Whether the process has been told to end.
    pub fn caught(&self) -> bool {
        CAUGHT.load(SeqCst) != 0
    }

    /// Sleeps until a signal comes, a child changes state, or the time is up.
    pub fn pause(&self, longest: Duration) {
        let _ = rustix::event::poll(&mut [], longest.try_into().ok().as_ref());
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        if GUARDS.fetch_sub(1, SeqCst) > 1 {
            return;
        }
        for signal in ENDING {
            if handle(signal, libc::SIG_DFL) == libc::SIG_IGN {
                handle(signal, libc::SIG_IGN);
            }
        }
        // Ending by the signal itself lets a shell's loop around us stop too.
        if self.caught() {
            // SAFETY: takes no pointers.
            unsafe { libc::raise(CAUGHT.load(SeqCst)) };
        }
    }
}
