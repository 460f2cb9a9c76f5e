//! Ops that are issued as one batch.

use std::panic::Location;

use collscope_record::layout::calls::Entry;

use crate::comm::GroupState;
use crate::{ActiveOp, Communicator, Op, Profiler};

/// Ops issued as one batch, on any communicators, as between `ncclGroupStart` and `ncclGroupEnd`.
///
/// Its sends and receives share the sampling decision of the first of them; its collectives keep
/// their own. Dropping it ends the batch, not the ops.
#[derive(Debug)]
#[must_use = "the group ends when it is dropped"]
pub struct Group {
    pub(crate) state: GroupState,
    /// Only if the end must be logged.
    profiler: Option<Profiler>,
}

impl Profiler {
    /// Starts a batch of ops.
    pub fn group(&self) -> Group {
        let recorder = self.recorder();
        let logged = recorder.is_some_and(|recorder| recorder.call_log.is_some());
        let number = recorder.map_or(0, |recorder| recorder.next_group());
        let group =
            Group { state: GroupState::new(number), profiler: logged.then(|| self.clone()) };
        group.log(Entry::GroupStart);
        group
    }
}

impl Group {
    /// As [`Communicator::begin`], for an op of this group.
    #[inline(always)]
    #[track_caller]
    pub fn begin(&self, comm: &Communicator, op: Op<'_>) -> ActiveOp {
        comm.begin_in(Some(&self.state), &op, Location::caller())
    }

    fn log(&self, entry: Entry) {
        let Some(recorder) = self.profiler.as_ref().and_then(Profiler::recorder) else { return };
        recorder
            .call_log
            .iter()
            .for_each(|log| log.event(entry, self.state.number, recorder.clock.ticks(), &[]));
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.log(Entry::GroupEnd);
    }
}
