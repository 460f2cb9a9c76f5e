//! The watchdog's view of one communicator.

use std::sync::Arc;

use collscope_record::layout::{OP_WORDS, OpArgs, Polled, SlotCopy, Wire};

use crate::WorkResult;
use crate::comm::{CommState, STILL_WHILE_RUNNING};

/// Also keeps the state alive for the ops that hold its slots.
pub(crate) struct Watch {
    pub state: Arc<CommState>,
    /// The newest ticket seen. A quiet communicator costs one load, not a pass over its ring.
    seen: u64,
    /// The tickets that were in flight, oldest first.
    in_flight: Vec<u64>,
}

impl Watch {
    pub fn new(state: Arc<CommState>) -> Self {
        Self { state, seen: 0, in_flight: Vec::new() }
    }

    /// Whether the communicator was destroyed, and left nothing to watch or report.
    pub fn is_over(&self) -> bool {
        self.is_unused() && !self.state.trouble.has_failed()
    }

    fn is_unused(&self) -> bool {
        self.state.is_closed() && !self.state.has_ops_in_flight() && self.state.ring_is_whole()
    }

    /// Sets the result of each op that is past its time. Says whether no op is in flight.
    pub fn look(&mut self) -> bool {
        let (state, slots) = (&*self.state, self.state.view.slots);
        let slot = |ticket: u64| &slots[(ticket - 1) as usize % slots.len()];
        let head = state.view.header.position.head.observe().max(self.seen);
        let known = self.in_flight.len();
        let first = self.seen.max(head.saturating_sub(slots.len() as u64));
        let (before, after) = slots.split_at(first as usize % slots.len());
        // A slot that the ring stepped over holds an older ticket than its place suggests.
        let states =
            after.iter().chain(before).take((head - first) as usize).map(|slot| slot.state());
        let fresh =
            states.filter(|held| held.is_held() && (self.seen + 1..=head).contains(&held.ticket()));
        self.in_flight.extend(fresh.map(|held| held.ticket()));
        self.in_flight[known..].sort_unstable();

        let clock = &state.recorder.clock;
        let now = clock.ticks();
        if std::mem::replace(&mut self.seen, head) != head && state.info.mpi_rules {
            state.recorder.mpi_activity.set(now);
        }
        let mut recovered = true;
        self.in_flight.retain(|&ticket| {
            let op =
                slot(ticket).read().filter(|op| op.state.ticket() == ticket && op.state.is_held());
            let Some(op) = op else { return false };
            let args = OpArgs::unpack(op.args);
            let waited = waited(&op, now, state.recorder.mpi_activity.get());
            let overdue = clock.scale.ns(waited.unwrap_or(0)) / 1_000_000 >= args.timeout_ms;
            if op.state.result().is_some() {
                recovered &= op.state.result() == Some(WorkResult::Success) || waited.is_none();
            } else if overdue || state.trouble.is_broken() {
                let result = state.overdue_result();
                let decide = || slot(ticket).decide(ticket, result).is_ok();
                match result {
                    WorkResult::Timeout => {
                        state.op_timed_out(&op, std::mem::take(&mut recovered), decide)
                    }
                    _ => drop(decide()),
                }
            }
            true
        });
        state
            .view
            .header
            .unfinished
            .set(u64::from(!self.in_flight.is_empty() || state.trouble.has_failed()));
        state.publish_weight();
        state.check_counter(STILL_WHILE_RUNNING);
        self.in_flight.is_empty()
    }
}

/// The ticks that count towards an op's timeout. `None` for one that is merely posted.
fn waited(op: &SlotCopy<OP_WORDS>, now: u64, mpi_activity: u64) -> Option<u64> {
    let args = OpArgs::unpack(op.args);
    let (since, until, polls) = match op.polled {
        _ if !args.has(OpArgs::NONBLOCKING) => (args.begin, now, false),
        _ if op.started == 0 => return None,
        Polled::At(last) => (op.started, last, true),
        _ => (op.started, now, false),
    };
    // A rank may poll between other calls, or have a thread that listens while the others work.
    let excused = polls || args.has(OpArgs::HAS_TAG);
    Some(until.saturating_sub(if excused { since.max(mpi_activity) } else { since }))
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !self.is_unused() {
            std::mem::forget(self.state.clone());
        }
    }
}
