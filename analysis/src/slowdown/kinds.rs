//! Which calls play the same part in the program, on whichever rank.

use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, PoisonError};

use collscope_model::job::{OpRecord, Rank};
use collscope_model::{Job, SizeClass};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::stats::op_bytes;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct CallKind {
    /// A hash of the op, its call site and tag, and its communicator's library and size.
    pub site: u64,
    pub size: Option<SizeClass>,
    /// A tag or a call site tells it from other calls of the same op.
    pub named: bool,
}

/// Numbers the kinds as they are met.
#[derive(Default)]
pub(super) struct CallKinds(Mutex<FxHashMap<CallKind, u32>>);

impl CallKinds {
    /// What gives the number of each of a rank's ops.
    pub fn on_rank(&self, job: &Job, rank: &Rank) -> impl FnMut(&OpRecord) -> u32 {
        let mut known = FxHashMap::default();
        move |op| {
            *known.entry((Arc::as_ptr(&op.call), op.member)).or_insert_with(|| {
                let (call, comm) = (&*op.call, job.comm(rank.member_of(op).comm));
                let parts =
                    (call.kind, &call.name, &call.tag, &call.stack, &comm.library, comm.size);
                let kind = CallKind {
                    site: FxBuildHasher.hash_one(parts),
                    size: op_bytes(comm, op).map(SizeClass::of),
                    named: call.tag.is_some() || call.stack.is_some(),
                };
                let mut numbers = self.0.lock().unwrap_or_else(PoisonError::into_inner);
                let next = numbers.len() as u32;
                *numbers.entry(kind).or_insert(next)
            })
        }
    }

    /// The kinds, by number.
    pub fn into_list(self) -> Vec<CallKind> {
        let mut all = Vec::from_iter(self.0.into_inner().unwrap_or_else(PoisonError::into_inner));
        all.sort_unstable_by_key(|(_, number)| *number);
        all.into_iter().map(|(kind, _)| kind).collect()
    }
}
