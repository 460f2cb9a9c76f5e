//! For a way in that only observes a library, such as the NCCL plugin. None of this is promised.

use collscope_model::job::Unwatched;
use collscope_record::layout::{LinkTable, Section, Wire};

use crate::{Communicator, Op, Profiler};

impl Op<'_> {
    /// It cannot be timed, so it is never sampled.
    #[doc(hidden)]
    #[inline]
    pub fn untraced(self) -> Self {
        Self { untraced: true, ..self }
    }

    /// It stands in for an op that the library has yet to report, until it is
    /// [withdrawn](crate::ActiveOp::withdraw). It is watched, but neither counted nor logged.
    #[doc(hidden)]
    #[inline]
    pub fn provisional(self) -> Self {
        Self { provisional: true, uncounted: true, ..self }
    }
}

impl Communicator {
    /// Notes why some of its ops have no known end.
    #[doc(hidden)]
    pub fn set_unwatched(&self, reason: Unwatched) {
        if let Some(word) = self.state().map(|state| &state.view.header.unwatched) {
            word.set(word.get().max(reason as u64));
        }
    }
}

impl Profiler {
    /// Adds the record's table of network connections. `None` if there is no room.
    #[doc(hidden)]
    pub fn add_link_table(&self, blocks: usize) -> Option<LinkTable<'_>> {
        let (shared, words) = (self.shared()?, LinkTable::words(blocks));
        shared.files.make_room();
        LinkTable::new(shared.recorder.store.add_section(Section::Links, words)?)
    }
}
