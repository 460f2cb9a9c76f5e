//! The watchdog's thread: the heartbeat, and the search for ops past their time.
//!
//! It never waits for a file, the log or the library's abort callback, so that a rank whose disk
//! hangs does not look dead. Those run on other threads.

mod desync;
mod idleness;
mod incident;

use std::sync::Arc;
use std::time::{Duration, Instant};

use collscope_record::reader::unix_now_ns;

use crate::recorder::{ANCHOR_PERIOD, HEARTBEAT_PERIOD};
use crate::shared::Shared;
use crate::threads::catch;

/// Returns when the profiler closes, or once nothing is left to watch for a profiler that is gone.
pub(crate) fn run(shared: &Arc<Shared>) {
    let mut anchored = Instant::now();
    let mut idleness = idleness::Idleness::new();
    let mut panicked: Option<Instant> = None;
    while !shared.is_closing() && !shared.is_abandoned() {
        std::thread::park_timeout(HEARTBEAT_PERIOD);
        if let Err(panic) = catch(|| patrol(shared, Polling::On))
            && panicked
                .replace(Instant::now())
                .is_none_or(|last| last.elapsed() > Duration::from_secs(60))
        {
            incident::dump_after_panic(shared, panic);
        }
        idleness.look(shared);
        if anchored.elapsed() > ANCHOR_PERIOD {
            anchored = Instant::now();
            shared.recorder.anchor();
        }
    }
}

/// Whether the libraries are asked for errors. At exit they may be half torn down.
#[derive(PartialEq)]
pub(crate) enum Polling {
    On,
    Off,
}

/// One look at every communicator.
pub(crate) fn patrol(shared: &Arc<Shared>, polling: Polling) {
    let (recorder, now) = (&shared.recorder, unix_now_ns());
    recorder.store.beat(now);
    if let Some(log) = recorder.call_log.as_ref().filter(|log| log.is_mapped()) {
        log.beat(now, HEARTBEAT_PERIOD.as_nanos() as u64);
    }
    // The library's callback may register or drop a communicator, so the list is not locked.
    if polling == Polling::On {
        shared.comms().iter().for_each(|state| state.poll_errors());
    }
    shared.history.lock().look(&shared.comms());
    let mut incidents = Vec::new();
    shared.watches.lock().retain_mut(|watch| {
        let closed = watch.state.is_closed();
        let idle = watch.look();
        incidents.extend(
            watch.state.trouble.take_incident().map(|incident| (watch.state.clone(), incident)),
        );
        !(closed && idle)
    });
    for (state, found) in incidents {
        incident::handle(shared, state, found);
    }
}
