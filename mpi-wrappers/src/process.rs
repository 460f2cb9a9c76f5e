//! What every op needs to know of its process.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use collscope_profiler::Profiler;

use crate::library::Library;

pub(crate) struct Process {
    pub library: &'static Library,
    pub profiler: &'static Profiler,
    /// Known once MPI is initialised.
    pub world_rank: OnceLock<u32>,
    /// Several threads may be inside MPI at once.
    pub thread_multiple: AtomicBool,
}

impl Process {
    pub fn new(library: &'static Library, profiler: &'static Profiler) -> Self {
        Self { library, profiler, world_rank: OnceLock::new(), thread_multiple: true.into() }
    }

    /// The number of the calling thread, if others may be inside MPI too.
    #[inline(always)]
    pub fn thread(&self) -> Option<u32> {
        static THREADS: AtomicU32 = AtomicU32::new(0);
        thread_local!(static NUMBER: Cell<u32> = Cell::new(THREADS.fetch_add(1, Relaxed)));
        self.thread_multiple.load(Relaxed).then(|| NUMBER.get())
    }
}
