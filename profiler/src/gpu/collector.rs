//! The thread that finishes every timer's ops.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::GpuError;
use super::pending::PendingOps;
use super::timer::Shared;
use crate::Communicator;
use crate::say::error;
use crate::settle::WAIT_FOR_GPU;
use crate::threads::{ThreadGroup, catch};

/// An op's thread never wakes the collector, which would take a system call. It looks this often
/// while ops come, and less often after `LULL` without any.
const BUSY: Duration = Duration::from_millis(1);
const IDLE: Duration = Duration::from_millis(20);
const LULL: Duration = Duration::from_millis(500);

struct State {
    arrivals: Vec<(Communicator, Arc<Shared>)>,
    /// Passes that were asked for, and the last of those that has been made.
    asked: u64,
    served: u64,
}

static STATE: Mutex<State> = Mutex::new(State { arrivals: Vec::new(), asked: 0, served: 0 });
static WAKE: Condvar = Condvar::new();
static SERVED: Condvar = Condvar::new();
/// The process that has the thread. A forked child has not, and cannot use its parent's CUDA.
static OWNER: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static IS_COLLECTOR: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn follow(comm: Communicator, shared: Arc<Shared>) -> Result<(), GpuError> {
    let mut state = STATE.lock();
    if OWNER.load(Relaxed) == 0 {
        if !ThreadGroup::default().spawn("gpu", run) {
            return Err(GpuError::new(0, "cannot start the thread that collects GPU times"));
        }
        OWNER.store(std::process::id(), Relaxed);
        let _ = WAIT_FOR_GPU.set(settle_until);
    }
    state.arrivals.push((comm, shared));
    WAKE.notify_one();
    Ok(())
}

fn settle_until(deadline: Instant) {
    let owner = OWNER.load(Relaxed);
    if owner != std::process::id() || IS_COLLECTOR.get() {
        return;
    }
    let mut state = STATE.lock();
    state.asked += 1;
    let pass = state.asked;
    WAKE.notify_one();
    let patience = deadline.saturating_duration_since(Instant::now());
    SERVED.wait_while_for(&mut state, |state| state.served < pass, patience);
}

fn run() {
    IS_COLLECTOR.set(true);
    let mut timers = Vec::new();
    let mut last_busy = Instant::now();
    loop {
        let mut state = STATE.lock();
        if state.served == state.asked && state.arrivals.is_empty() {
            match (timers.is_empty(), last_busy.elapsed() < LULL) {
                (true, _) => WAKE.wait(&mut state),
                (false, busy) => _ = WAKE.wait_for(&mut state, if busy { BUSY } else { IDLE }),
            }
        }
        timers.extend(state.arrivals.drain(..).map(|(comm, shared)| PendingOps::new(comm, shared)));
        let pass = state.asked;
        drop(state);

        timers.retain_mut(|pending: &mut PendingOps| {
            match catch(|| pending.collect()) {
                Ok(true) => last_busy = Instant::now(),
                Ok(false) => {}
                Err(panic) => {
                    error!("GPU timing has stopped for one communicator: {panic}");
                    return false;
                }
            }
            !pending.is_over()
        });
        STATE.lock().served = pass;
        SERVED.notify_all();
    }
}
