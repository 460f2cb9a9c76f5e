//! Starts the plugin in a process, and ends its ops when the process exits.

use std::sync::OnceLock;

use collscope_profiler::resident::{self, PerProcess, guarded};

use crate::session::Session;
use crate::{handler, links, process};

static SESSION: PerProcess<OnceLock<Option<Session>>> = PerProcess::new();

/// The session, which the first communicator starts. `None` if profiling is off.
pub(crate) fn session(comm_id: u64) -> Option<&'static Session> {
    SESSION.get().get_or_init(|| start(comm_id)).as_ref()
}

fn start(comm_id: u64) -> Option<Session> {
    let profiler = resident::for_unmodified_program("NCCL", comm_id)?;
    links::set_up(profiler);
    process::at_exit(before_exit);
    Some(Session::new(profiler.clone()))
}

extern "C" fn before_exit() {
    if SESSION.get().get().is_some() {
        guarded(handler::before_exit);
    }
}
