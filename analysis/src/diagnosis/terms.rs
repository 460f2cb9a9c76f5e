//! What the ranks of one op must agree on.

use std::hash::BuildHasher;

use collscope_model::job::{Call, OpRecord, OpState, Source};
use collscope_model::{DType, OpKind, ReduceOp, WorkResult};
use rustc_hash::FxBuildHasher;

use super::scene::{Scene, View};

/// The arguments that are compared. `None` agrees with anything.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Terms {
    kind: Option<OpKind>,
    name: Option<u64>,
    count: Option<u64>,
    dtype: Option<DType>,
    reduction: Option<ReduceOp>,
    root: Option<u32>,
}

impl Terms {
    pub fn of(call: &Call) -> Self {
        use OpKind::{AllToAll, AllToAllV, Barrier, Gather, Other, Recv, Scatter, Send};
        let kind = call.kind;
        let uneven = matches!(kind, AllToAllV | Gather | Scatter | Barrier | Other);
        let name = call.own_name();
        Self {
            kind: match kind {
                AllToAllV => Some(AllToAll),
                Recv => Some(Send),
                Other if name.is_none() => None,
                kind => Some(kind),
            },
            name: name.map(|name| FxBuildHasher.hash_one(name)),
            count: call.count.filter(|_| !uneven && (kind.is_p2p() || call.recv_count.is_none())),
            dtype: call.dtype.filter(|_| !matches!(kind, Barrier | Other)),
            reduction: call.reduction.filter(|_| kind.reduces()),
            root: call.peer.filter(|_| kind.has_root()),
        }
    }

    /// The same, with the size of a gather or scatter where that is known to be one for all ranks:
    /// in NCCL's calls, in calls that are to be made on a `Comm`, and in those that one refused.
    pub fn in_context(scene: &Scene, rank: usize, op: &OpRecord) -> Self {
        let terms = Self::of(&op.call);
        let even = matches!(op.call.kind, OpKind::Gather | OpKind::Scatter)
            && match scene.index.rank(rank).source {
                Source::NcclLog | Source::RcclLog => true,
                Source::Collscope | Source::CallLog => {
                    scene.view == View::Rehearsed
                        || op.state == OpState::Ended(WorkResult::CommError)
                }
                _ => false,
            };
        if even { Self { count: op.call.count, ..terms } } else { terms }
    }

    /// What both say together, or the first thing that they disagree on.
    pub fn merge(self, other: Self) -> Result<Self, &'static str> {
        fn one<T: PartialEq>(
            a: Option<T>,
            b: Option<T>,
            what: &'static str,
        ) -> Result<Option<T>, &'static str> {
            if a.is_some() && b.is_some() && a != b { Err(what) } else { Ok(a.or(b)) }
        }
        Ok(Self {
            kind: one(self.kind, other.kind, "op")?,
            name: one(self.name, other.name, "op")?,
            dtype: one(self.dtype, other.dtype, "dtype")?,
            count: one(self.count, other.count, "size")?,
            reduction: one(self.reduction, other.reduction, "reduction")?,
            root: one(self.root, other.root, "root")?,
        })
    }
}
