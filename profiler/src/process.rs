//! The process around the profiler: its names, its forks and its exit.

use std::cell::Cell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once, Weak};

use crate::label::NAMES;
use crate::profiler::Owner;
use crate::shared::Shared;
use crate::spin::SpinLock;

static FORKS: AtomicU32 = AtomicU32::new(0);

pub(crate) struct Live {
    profilers: Vec<Weak<Shared>>,
    pub from_env: Weak<Owner>,
}

pub(crate) static LIVE: SpinLock<Live> =
    SpinLock::new(Live { profilers: Vec::new(), from_env: Weak::new() });

/// The process that made something. A forked child must leave such things alone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ForkGeneration(u32);

impl ForkGeneration {
    pub fn now() -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers are plain functions that do not unwind.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(in_child));
            libc::atexit(at_exit);
        });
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
    live.profilers.retain(|other| other.strong_count() > 0);
    live.profilers.push(Arc::downgrade(shared));
}

extern "C" fn at_exit() {
    let profilers = std::mem::take(&mut LIVE.lock().profilers);
    for shared in profilers.iter().filter_map(Weak::upgrade) {
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| shared.close()));
    }
}

// The child may start a profiler of its own, so it must not inherit a lock that is held.
extern "C" fn before_fork() {
    std::mem::forget((LIVE.lock(), NAMES.lock()));
}

extern "C" fn after_fork() {
    // SAFETY: `before_fork` locked both on this thread.
    unsafe {
        NAMES.force_unlock();
        LIVE.force_unlock();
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
        // SAFETY: the call has no arguments and cannot fail.
        THREAD_ID.set(unsafe { libc::syscall(libc::SYS_gettid) } as u64);
    }
    THREAD_ID.get()
}

/// This host's name, fit for a file's.
pub fn host_name() -> String {
    let mut name = [0u8; 256];
    // SAFETY: the buffer has the length given.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) };
    let name = name.split(|&byte| byte == 0).next().filter(|name| !name.is_empty());
    String::from_utf8_lossy(name.unwrap_or(b"localhost")).replace('/', "_")
}
