//! Starts a profiler's threads, and ends them when its last handle is gone or the process exits.

use std::sync::atomic::Ordering::{AcqRel, Release};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::comm::STILL_AT_END;
use crate::hooks::HookList;
use crate::process::delay_forks;
use crate::shared::Shared;
use crate::spin::SpinLock;
use crate::threads::{ThreadGroup, catch};
use crate::watchdog::{self, Polling};
use crate::{Config, Reporter};

/// How long an exit waits, for everything together.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);
/// The part of it that is kept for the last snapshot.
const LAST_WRITE: Duration = Duration::from_secs(1);

/// When an exit stops waiting.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Instant);

impl Deadline {
    pub fn from_now() -> Self {
        Self(Instant::now() + EXIT_PATIENCE)
    }
}

pub(crate) fn start(
    config: &Config,
    hooks: HookList,
    reporters: Vec<Box<dyn Reporter>>,
) -> Option<Arc<Shared>> {
    let shared = Arc::new(Shared::new(config, hooks, reporters)?);
    close_at_exit(&shared);
    let own = shared.clone();
    shared.recorder.watchdog.spawn("watch", move || {
        watchdog::run(&own);
        close(&own, Deadline::from_now());
    });
    shared.files.remove_old_runs(config, &shared.incidents);
    if shared.files.need_tending() {
        let own = shared.clone();
        shared
            .keeper
            .spawn("files", move || own.files.tend(&own.closing, |to| own.change_weight(to)));
    }
    if shared.files.need_heartbeat() {
        let own = shared.clone();
        shared.keeper.spawn("beat", move || own.files.beat(&own.closing));
    }
    Some(shared)
}

/// The last handle is gone. Ops that are still in flight keep the watchdog going.
pub(crate) fn release(shared: &Arc<Shared>) {
    if shared.comms().iter().any(|state| state.has_ops_in_flight()) {
        shared.orphaned.store(true, Release);
        shared.flush();
    } else {
        close(shared, Deadline::from_now());
    }
}

/// Finishes what is under way and marks the record as ended in good order. What is not done by
/// the deadline is left to its thread.
pub(crate) fn close(shared: &Arc<Shared>, Deadline(deadline): Deadline) {
    if !shared.recorder.generation.is_here() || shared.is_closing() {
        return;
    }
    shared.files.stacks.stop();
    let before_files = deadline - LAST_WRITE;
    crate::settle::gpu_ops_until(before_files);
    // The heartbeat goes on while a failure is dumped, so that this rank does not look dead.
    let _ = catch(|| watchdog::patrol(shared, Polling::Off));
    shared.comms().iter().for_each(|state| state.check_counter(STILL_AT_END));
    shared.reporters.close(before_files);
    shared.incidents.join(before_files);
    if shared.closing.swap(true, AcqRel) {
        return;
    }
    shared.keeper.wake();
    shared.recorder.watchdog.join(before_files);
    shared.keeper.join(before_files);
    shared.incidents.join(before_files);
    let (writer, own) = (ThreadGroup::default(), shared.clone());
    if !writer.spawn("close", move || own.close_files()) {
        shared.close_files();
    }
    writer.join(deadline);
}

/// `None` until the exit handler is installed.
static RUNNING: SpinLock<Option<Vec<Weak<Shared>>>> = SpinLock::new(None);

fn close_at_exit(shared: &Arc<Shared>) {
    let _no_fork = delay_forks();
    let mut running = RUNNING.lock();
    let running = running.get_or_insert_with(|| {
        // SAFETY: the handler is a plain function that does not unwind.
        unsafe { libc::atexit(at_exit) };
        Vec::new()
    });
    running.retain(|other| other.strong_count() > 0);
    running.push(Arc::downgrade(shared));
}

extern "C" fn at_exit() {
    let running = {
        let _no_fork = delay_forks();
        RUNNING.lock().as_mut().map(std::mem::take)
    };
    let deadline = Deadline::from_now();
    for shared in running.iter().flatten().filter_map(Weak::upgrade) {
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| close(&shared, deadline)));
    }
}
