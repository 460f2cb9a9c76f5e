//! Connecting and splitting are no ops, but one that fails is recorded as one: ranks wait for each
//! other in them too.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::Location;

use collscope_model::{DType, OpKind};
use collscope_profiler::{CommInfo, Communicator, Label, Op, Profiler};

use crate::Error;
use crate::transport::{Setup, fail_op};

pub(crate) struct SetUp {
    name: &'static str,
    since_ns: u64,
    caller: &'static Location<'static>,
}

impl SetUp {
    #[track_caller]
    pub fn begin(name: &'static str, profiler: &Profiler) -> Self {
        Self { name, since_ns: profiler.now_ns(), caller: Location::caller() }
    }

    pub fn failed(&self, recorder: &Communicator, error: &Error) {
        let op = Op::new(OpKind::Other, 0, DType::U8).tag(Label::new(self.name));
        let mut op = recorder.begin(op.issued_at(self.since_ns).caller(self.caller));
        if let Some(&rank) = error.ranks().first().filter(|_| error.kind().blames_peers()) {
            op.waiting_on(rank);
        }
        fail_op(op, error);
    }

    /// Records the communicator that did not come about, if its peers are why and there are files.
    pub fn failed_to_connect(&self, setup: &Setup, library: &str, error: &Error) {
        let blames_peers = error.kind().blames_peers();
        let has_files = setup.profiler.config().dir.is_some();
        let Some((rank, size)) = setup.place.filter(|_| blames_peers && has_files) else { return };
        let mut id = DefaultHasher::new();
        (&setup.name, size, &setup.profiler.config().run_id).hash(&mut id);
        let info = CommInfo::new(library, id.finish(), rank, size).name(&setup.name);
        let info = info.global_rank(setup.global_rank.unwrap_or(rank));
        let builder = setup.profiler.communicator(info).timeout(setup.connect_timeout);
        self.failed(&builder.register(), error);
    }
}
