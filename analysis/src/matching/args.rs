//! What the ranks of one op must agree on.

use std::hash::BuildHasher;

use collscope_model::job::{Call, Comm, OpRecord, OpState};
use collscope_model::{DType, OpKind, ReduceOp, WorkResult};
use rustc_hash::FxBuildHasher;

/// What two calls disagree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument {
    /// The op itself, or under MPI's rules whether it blocks.
    Op,
    /// The type of the elements.
    Dtype,
    /// Their number, or under MPI's rules their bytes.
    Size,
    /// How they are reduced.
    Reduction,
    /// The root.
    Root,
}

/// The arguments that are compared. One that is unknown, or that may differ, agrees with anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CallArgs {
    kind: Option<OpKind>,
    name: Option<u64>,
    nonblocking: Option<bool>,
    size: Option<u64>,
    dtype: Option<DType>,
    reduction: Option<ReduceOp>,
    root: Option<u32>,
}

impl CallArgs {
    /// Those of a call on a communicator.
    pub fn of(call: &Call, comm: &Comm) -> Self {
        Self::new(call, comm.mpi_rules, comm.even_gathers || comm.mpi_rules)
    }

    /// The same for a recorded op. A library that failed a gather may have wanted one size.
    pub fn of_op(op: &OpRecord, comm: &Comm) -> Self {
        match op.state {
            OpState::Ended(WorkResult::CommError) => Self::new(&op.call, comm.mpi_rules, true),
            _ => Self::of(&op.call, comm),
        }
    }

    fn new(call: &Call, mpi_rules: bool, even_gathers: bool) -> Self {
        use OpKind::{AllToAll, AllToAllV, Barrier, Gather, Other, Recv, Scatter, Send};
        let (kind, name) = (call.kind, call.own_name());
        let one_size = !call.uneven
            && match kind {
                AllToAllV | Barrier | Other => false,
                Gather | Scatter => even_gathers,
                _ => kind.is_p2p() || call.recv_count.is_none(),
            };
        let width = if mpi_rules { call.dtype.map(|dtype| dtype.size() as u64) } else { Some(1) };
        let size = call.count.zip(width).map(|(count, width)| count.saturating_mul(width));
        let untyped = mpi_rules && (call.dtype == Some(DType::U8) || call.count == Some(0));
        Self {
            kind: match kind {
                AllToAllV if !mpi_rules => Some(AllToAll),
                Recv => Some(Send),
                Other if name.is_none() => None,
                kind => Some(kind),
            },
            name: name.map(|name| FxBuildHasher.hash_one(name)),
            nonblocking: (mpi_rules && !kind.is_p2p()).then_some(call.nonblocking),
            size: size.filter(|_| one_size),
            dtype: call.dtype.filter(|_| !untyped && !matches!(kind, Barrier | Other)),
            reduction: call.reduction.filter(|_| kind.reduces()),
            root: call.peer.filter(|_| kind.has_root()),
        }
    }

    /// What both say together, or the first thing that they disagree on.
    pub fn merge(self, other: Self) -> Result<Self, Argument> {
        fn one<T: PartialEq>(
            a: Option<T>,
            b: Option<T>,
            of: Argument,
        ) -> Result<Option<T>, Argument> {
            if a.is_some() && b.is_some() && a != b { Err(of) } else { Ok(a.or(b)) }
        }
        Ok(Self {
            kind: one(self.kind, other.kind, Argument::Op)?,
            name: one(self.name, other.name, Argument::Op)?,
            nonblocking: one(self.nonblocking, other.nonblocking, Argument::Op)?,
            dtype: one(self.dtype, other.dtype, Argument::Dtype)?,
            size: one(self.size, other.size, Argument::Size)?,
            reduction: one(self.reduction, other.reduction, Argument::Reduction)?,
            root: one(self.root, other.root, Argument::Root)?,
        })
    }

    /// What a send and its receive disagree on. A message may arrive in a larger buffer under
    /// MPI's rules, and wherever the record shows that it did.
    pub fn transfer_conflict(send: &OpRecord, recv: &OpRecord, comm: &Comm) -> Option<Argument> {
        let (sent, expected) = (Self::of(&send.call, comm), Self::of(&recv.call, comm));
        let fits = (comm.mpi_rules || recv.state.is_complete()) && sent.size <= expected.size;
        sent.merge(expected).err().filter(|&what| !(what == Argument::Size && fits))
    }
}

/// Whether no rank can finish the call before all have entered it.
pub fn synchronises(call: &Call) -> bool {
    match call.kind {
        OpKind::Barrier => true,
        OpKind::AllReduce | OpKind::AllGather | OpKind::ReduceScatter | OpKind::AllToAll => {
            call.count != Some(0) && !call.uneven
        }
        OpKind::AllToAllV => {
            call.peer_counts.is_none() && call.recv_count != Some(0) && !call.uneven
        }
        _ => false,
    }
}
