//! The process around the profiler: its names and its forks.

use std::cell::Cell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::label::NAMES;
use crate::spin::{Guard, SpinLock};

static FORKS: AtomicU32 = AtomicU32::new(0);

static SETTING_UP: SpinLock<()> = SpinLock::new(());

/// For something that is done once in a process, or under a lock that belongs to the whole process.
/// A child that inherited it half done would wait for it for ever. No other lock of ours may be held.
pub(crate) fn delay_forks() -> Guard<'static, ()> {
    SETTING_UP.lock()
}

/// The process that made something. A forked child must leave such things alone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ForkGeneration(u32);

impl ForkGeneration {
    pub fn now() -> Self {
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_here(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// Runs when the program or library is loaded, since a label can be made before any profiler.
#[used]
#[unsafe(link_section = ".init_array.00200")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn watch_forks() {
        // SAFETY: the handlers are plain functions that do not unwind.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(in_child)) };
    }
    watch_forks
};

// The child may start a profiler of its own, so it must not inherit a lock that is held.
extern "C" fn before_fork() {
    std::mem::forget((SETTING_UP.lock(), NAMES.lock()));
}

extern "C" fn after_fork() {
    // SAFETY: `before_fork` locked them on this thread.
    unsafe {
        NAMES.force_unlock(());
        SETTING_UP.force_unlock(());
    }
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    THREAD_ID.set(0);
    after_fork();
}

thread_local! {
    static THREAD_ID: Cell<u64> = const { Cell::new(0) };
}

/// The kernel's id of this thread.
#[inline]
pub(crate) fn thread_id() -> u64 {
    if THREAD_ID.get() == 0 {
        THREAD_ID.set(rustix::thread::gettid().as_raw_pid() as u64);
    }
    THREAD_ID.get()
}

/// This host's name, fit for a file's.
pub fn host_name() -> String {
    let name = rustix::system::uname().nodename().to_string_lossy().replace('/', "_");
    if name.is_empty() { "localhost".into() } else { name }
}
