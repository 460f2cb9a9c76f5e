//! The process around the profiler: its names, its forks and its exit.

use std::cell::Cell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crate::label::NAMES;
use crate::profiler::Owner;
use crate::shared::{Deadline, Shared};
use crate::spin::{Guard, SpinLock};

static FORKS: AtomicU32 = AtomicU32::new(0);

pub(crate) struct Live {
    profilers: Vec<Weak<Shared>>,
    pub from_env: Weak<Owner>,
    has_exit_handler: bool,
}

pub(crate) static LIVE: SpinLock<Live> =
    SpinLock::new(Live { profilers: Vec::new(), from_env: Weak::new(), has_exit_handler: false });

static SETTING_UP: SpinLock<()> = SpinLock::new(());

/// For something that is done once in a process. A child that inherited it half done would wait for
/// it for ever. No other lock of ours may be held.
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

/// Has the profiler closed when the process exits.
pub(crate) fn close_at_exit(shared: &Arc<Shared>) {
    let mut live = LIVE.lock();
    if !std::mem::replace(&mut live.has_exit_handler, true) {
        // SAFETY: the handler is a plain function that does not unwind.
        unsafe { libc::atexit(at_exit) };
    }
    live.profilers.retain(|other| other.strong_count() > 0);
    live.profilers.push(Arc::downgrade(shared));
}

extern "C" fn at_exit() {
    let profilers = std::mem::take(&mut LIVE.lock().profilers);
    let deadline = Deadline::from_now();
    for shared in profilers.iter().filter_map(Weak::upgrade) {
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| shared.close(deadline)));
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
    std::mem::forget((SETTING_UP.lock(), LIVE.lock(), NAMES.lock()));
}

extern "C" fn after_fork() {
    // SAFETY: `before_fork` locked them on this thread.
    unsafe {
        NAMES.force_unlock(());
        LIVE.force_unlock(());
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
