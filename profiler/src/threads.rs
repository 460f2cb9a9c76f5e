//! The profiler's background threads.

use std::backtrace::Backtrace;
use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::say::warning;

/// Threads that are waited for together.
#[derive(Default)]
pub(crate) struct ThreadGroup(Mutex<Vec<JoinHandle<()>>>);

impl ThreadGroup {
    /// Says whether the thread started.
    pub fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> bool {
        let builder = thread::Builder::new().name(format!("collscope-{name}"));
        match without_signals(|| builder.spawn(work)) {
            Ok(handle) => {
                let mut handles = self.0.lock();
                handles.retain(|other| !other.is_finished());
                handles.push(handle);
                true
            }
            Err(error) => {
                warning!("cannot start the {name} thread, so its work is off: {error}");
                false
            }
        }
    }

    /// Ends the threads' naps.
    pub fn wake(&self) {
        self.0.lock().iter().for_each(|handle| handle.thread().unpark());
    }

    /// Waits for the threads to end, and leaves behind those that take too long.
    pub fn join(&self, deadline: Instant) {
        let handles = std::mem::take(&mut *self.0.lock());
        for handle in handles.into_iter().filter(|handle| !is_current(handle)) {
            handle.thread().unpark();
            while !handle.is_finished() && Instant::now() < deadline {
                thread::sleep(Duration::from_micros(200));
            }
            if handle.is_finished() {
                let _ = handle.join();
            }
        }
    }
}

// `thread::current` is not available while the process exits.
fn is_current(handle: &JoinHandle<()>) -> bool {
    use std::os::unix::thread::JoinHandleExt;
    // SAFETY: the call has no arguments and cannot fail.
    handle.as_pthread_t() == unsafe { libc::pthread_self() }
}

/// A thread started inside `spawn` takes none of the application's signals.
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: both sets are initialised before they are read, and the old mask is put back.
    unsafe {
        let (mut all, mut old) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            libc::sigdelset(&mut all, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut old);
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &old, std::ptr::null_mut());
        spawned
    }
}

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static CAUGHT: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Runs `work`, and turns a panic into its message and backtrace.
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    static HOOK: Once = Once::new();
    if cfg!(panic = "unwind") && !HOOK.is_completed() && !thread::panicking() {
        let _no_fork = crate::process::delay_forks();
        // Only a hook sees the stack before it unwinds. Other panics go where they went before.
        HOOK.call_once(|| {
            let earlier = panic::take_hook();
            panic::set_hook(Box::new(move |info| match CATCHING.get() {
                true => {
                    let report = format!("{info}\n{}", Backtrace::force_capture());
                    let _ = CAUGHT.try_with(|caught| caught.replace(Some(report)));
                }
                false => earlier(info),
            }));
        });
    }
    let outer = CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(outer);
    result.map_err(|_| {
        let caught = CAUGHT.try_with(RefCell::take).ok().flatten();
        caught.unwrap_or_else(|| {
            format!("see the panic hook's output\n{}", Backtrace::force_capture())
        })
    })
}
