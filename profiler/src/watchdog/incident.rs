//! What follows a timeout or an error: the log, the dumps, the desync report and the policy.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use collscope_config::Policy;

use super::desync;
use crate::WorkResult;
use crate::comm::{CommState, Incident};
use crate::say::error;
use crate::shared::Shared;
use crate::threads::catch;

/// How long the policy waits for a disk that hangs.
const PATIENCE: Duration = Duration::from_secs(15);
/// How long the dump waits for its cause to be logged first. Standard error may be a full pipe.
const LOG_PATIENCE: Duration = Duration::from_secs(1);

pub(super) fn handle(shared: &Arc<Shared>, state: Arc<CommState>, incident: Incident) {
    let Incident { failure, report } = incident;
    let (logged, is_logged) = mpsc::channel::<()>();
    let line = report.clone();
    let log = move || {
        error!("{line}");
        drop(logged);
    };
    if !shared.incidents.spawn("log", log) {
        error!("{report}");
    }
    let (dumped, is_dumped) = mpsc::channel::<()>();
    let (reported, is_reported) = mpsc::channel::<()>();
    let (own, rank, timed_out) =
        (shared.clone(), state.global_rank(), failure.result == WorkResult::Timeout);
    shared.incidents.spawn("dump", move || {
        let _ = is_logged.recv_timeout(LOG_PATIENCE);
        let request = own.files.dump_for_trouble(rank);
        drop(dumped);
        // Under `collscope run`, that prints the verdict, and no rank reads its peers' records.
        let is_supervised = collscope_config::supervisor().is_some();
        if let Some(request) = request.filter(|_| timed_out && !is_supervised)
            && let Err(panic) = catch(|| desync::report(&own, request))
        {
            error!("the desync report panicked: {panic}");
        }
        // The first abort makes the launcher end the job, so the peers' evidence must be safe.
        if let Some(request) = request.filter(|_| own.config.on_timeout == Policy::AbortProcess) {
            std::thread::sleep(own.files.answer_time());
            desync::wait_for_report(&own, request, PATIENCE);
        }
        drop(reported);
    });
    let policy = shared.config.on_timeout;
    if policy == Policy::Report {
        return;
    }
    let answer_time = shared.files.answer_time();
    let apply = move || {
        let _ = is_dumped.recv_timeout(PATIENCE);
        if policy == Policy::AbortProcess {
            let _ = is_reported.recv_timeout(PATIENCE + answer_time);
            error!("aborting the process, as on_timeout says");
            log::logger().flush();
            std::process::abort();
        }
        if let Err(panic) = catch(|| state.trouble.abort(&failure)) {
            error!("the library's abort callback panicked: {panic}");
        }
    };
    if !shared.incidents.spawn("abort", apply) && policy == Policy::AbortProcess {
        std::process::abort();
    }
}

pub(super) fn dump_after_panic(shared: &Arc<Shared>, panic: String) {
    let own = shared.clone();
    shared.incidents.spawn("dump", move || {
        error!("the watchdog panicked, and carries on: {panic}");
        own.files.dump_or_complain(None);
    });
}
