//! When NCCL's kernel events can no longer be believed, and what becomes of later ops.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use collscope_model::job::Unwatched;
use collscope_profiler::Op;

use super::Comm;
use crate::descriptor::{self, COLL, P2P};
use crate::release::Release;

impl Comm {
    /// Later ops are recorded as issued, with an unknown result.
    #[cold]
    pub(super) fn stop_watching(&mut self, reason: Unwatched) {
        static WARNED: AtomicU32 = AtomicU32::new(1 << Unwatched::KernelEventsOff as u32);
        if WARNED.fetch_or(1 << reason as u32, Relaxed) & 1 << reason as u32 == 0 {
            log::warn!("ops on communicator {:#x} are not timed or watched: {reason}", self.id);
        }
        self.recorder.set_unwatched(reason);
        self.unwatched = self.unwatched.max(Some(reason));
        self.is_plain = false;
        self.needed = if self.unwatched == Some(Unwatched::OpsMissed) { 0 } else { COLL | P2P };
    }

    /// From 2.31 NCCL does not count a kernel whose events are off, so turning them on again does
    /// not help.
    #[inline(always)]
    pub(super) fn check_mask(&mut self) {
        if self.mask.get() & self.needed != self.needed {
            self.mask_changed();
        }
    }

    #[cold]
    fn mask_changed(&mut self) {
        let is_sent = |kind| descriptor::is_sent(kind, self.mask.get());
        let has_tasks = is_sent(COLL) && is_sent(P2P);
        if self.unwatched.is_none() || !has_tasks {
            self.flight.give_up();
            self.stop_watching(if has_tasks {
                Unwatched::MaskChanged
            } else {
                Unwatched::OpsMissed
            });
        }
    }

    /// From 2.31, an operator may turn events off and on again between two ticks.
    #[cold]
    pub(super) fn collectives_skipped(&mut self) {
        if self.request.release >= Release::V2_31 && self.counts_replays() {
            self.stop_watching(Unwatched::OpsMissed);
        }
    }

    /// NCCL counts a task by whether its communicator's *latest* call was captured.
    #[inline(never)]
    pub(super) fn graph_and_eager_calls_mixed(&mut self) {
        if self.request.release.miscounts() && self.unwatched.is_none() {
            self.stop_watching(Unwatched::GraphReplay);
        }
    }

    /// Without kernel events only the ranks with network traffic hear of a replay, and recording
    /// it there would put them out of step with the rest.
    #[inline(always)]
    pub(super) fn counts_replays(&self) -> bool {
        self.request.unwatched.is_none()
    }

    /// Ranks miss different ops, so their numbers no longer agree.
    pub(super) fn unless_ops_were_missed<'a>(&self, op: Op<'a>) -> Op<'a> {
        if self.unwatched == Some(Unwatched::OpsMissed) { op.unmatched() } else { op }
    }
}
