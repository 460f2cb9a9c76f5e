//! What outlives the plugin's communicators: the process's profiler and the GPUs' clocks.

use std::sync::{Arc, OnceLock};

use collscope_profiler::Profiler;
use collscope_profiler::resident::{self, PerProcess, guarded};
use parking_lot::Mutex;

use crate::clock::GpuClock;
use crate::{handler, links, process};

static SESSION: PerProcess<OnceLock<Option<Session>>> = PerProcess::new();

pub(crate) struct Session {
    pub profiler: Profiler,
    clocks: Mutex<Vec<(Option<u32>, Arc<GpuClock>)>>,
}

impl Session {
    /// The clock that a device's communicators share, so that their ops lie on one timeline.
    pub fn clock(&self, device: Option<u32>) -> Arc<GpuClock> {
        let mut clocks = self.clocks.lock();
        let index = clocks.iter().position(|clock| clock.0 == device).unwrap_or_else(|| {
            clocks.push((device, Arc::default()));
            clocks.len() - 1
        });
        clocks[index].1.clone()
    }
}

/// The session, which the first communicator starts. `None` if profiling is off.
pub(crate) fn session(comm_id: u64) -> Option<&'static Session> {
    SESSION.get().get_or_init(|| start(comm_id)).as_ref()
}

fn start(comm_id: u64) -> Option<Session> {
    let profiler = resident::for_unmodified_program("NCCL", comm_id)?;
    links::set_up(profiler);
    process::at_exit(before_exit);
    Some(Session { profiler: profiler.clone(), clocks: Mutex::default() })
}

extern "C" fn before_exit() {
    if SESSION.get().get().is_some() {
        guarded(handler::before_exit);
    }
}
