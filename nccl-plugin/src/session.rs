//! What outlives the plugin's communicators: the process's profiler and the GPUs' clocks.

use std::sync::Arc;

use collscope_profiler::Profiler;
use parking_lot::Mutex;

use crate::clock::GpuClock;

pub(crate) struct Session {
    pub profiler: Profiler,
    clocks: Mutex<Vec<(Option<u32>, Arc<GpuClock>)>>,
}

impl Session {
    pub fn new(profiler: Profiler) -> Self {
        Self { profiler, clocks: Mutex::default() }
    }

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
