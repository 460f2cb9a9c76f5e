//! What outlives the plugin's communicators: the process's profiler and the GPUs' clocks.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use collscope_profiler::{Profiler, resident};
use parking_lot::Mutex;

use crate::abi::guarded;
use crate::clock::GpuClock;
use crate::{handler, process};

/// How long `finalize` waits for a slow file system.
const FLUSH_PATIENCE: Duration = Duration::from_millis(50);

/// The process that the session belongs to. A forked child starts its own.
static OWNER: AtomicU32 = AtomicU32::new(0);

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
    static SESSION: Mutex<Option<&'static Session>> = Mutex::new(None);
    let mut session = SESSION.lock();
    if OWNER.swap(std::process::id(), Relaxed) != std::process::id() {
        *session = None;
        *session = start(comm_id).map(|started| &*Box::leak(Box::new(started)));
    }
    *session
}

fn start(comm_id: u64) -> Option<Session> {
    let profiler = resident::for_unmodified_program("NCCL", comm_id)?.clone();
    if !profiler.config().kernel_events {
        log::info!("recording only enqueues, as kernel_events is false");
    }
    process::at_exit(before_exit);
    Some(Session { profiler, clocks: Mutex::default() })
}

extern "C" fn before_exit() {
    if OWNER.load(Relaxed) == std::process::id() {
        guarded(handler::before_exit);
    }
}

/// Flushes the record. If that is slow it goes on in the background.
pub(crate) fn flush(profiler: &Profiler) {
    let (flushing, done) = mpsc::channel::<()>();
    let profiler = profiler.clone();
    let flusher = thread::Builder::new().name("collscope-flush".into()).spawn(move || {
        profiler.flush();
        drop(flushing);
    });
    if flusher.is_ok() {
        let _ = done.recv_timeout(FLUSH_PATIENCE);
    }
}
