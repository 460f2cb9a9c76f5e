//! The arguments of an op.

use std::panic::Location;
use std::time::Duration;

use collscope_record::layout::OpArgs;

use crate::{CallSite, DType, Label, OpKind, ReduceOp};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Site {
    Caller,
    At(&'static Location<'static>),
    Interned(u16),
    Nowhere,
}

/// What an op does. Counts are elements, and mean what they do in NCCL: see [`OpKind`].
#[derive(Clone, Copy, Debug)]
#[must_use = "an op is recorded only when it is begun"]
pub struct Op<'a> {
    pub(crate) kind: OpKind,
    pub(crate) dtype: DType,
    pub(crate) count: u64,
    pub(crate) reduction: Option<ReduceOp>,
    pub(crate) peer: Option<u32>,
    pub(crate) algo: u16,
    pub(crate) tag: u16,
    pub(crate) site: Site,
    /// Bits of `OpArgs::what`.
    pub(crate) flags: u64,
    /// As `OpArgs::stream`.
    pub(crate) stream: u64,
    /// It is left out of the counts and the samples, or counted at its end.
    pub(crate) uncounted: bool,
    pub(crate) untraced: bool,
    pub(crate) provisional: bool,
    pub(crate) op_count: Option<u64>,
    pub(crate) sample_count: Option<u64>,
    /// 0 for the communicator's.
    pub(crate) timeout_ms: u64,
    pub(crate) force: bool,
    pub(crate) issued_at: Option<u64>,
    pub(crate) sizes: Option<(&'a [usize], &'a [usize])>,
}

/// A timeout in whole milliseconds, at least one.
#[inline]
pub(crate) fn timeout_ms(timeout: Duration) -> u64 {
    let part = u64::from(timeout.subsec_nanos().div_ceil(1_000_000));
    timeout.as_secs().saturating_mul(1000).saturating_add(part).max(1)
}

macro_rules! constructors {
    ($($(#[$doc:meta])* $name:ident($($peer:ident)?) => $kind:ident;)+) => {
        $(
            $(#[$doc])*
            #[inline]
            pub fn $name(count: usize, dtype: DType $(, $peer: u32)?) -> Self {
                Self::new(OpKind::$kind, count, dtype)$(.peer($peer))?
            }
        )+
    };
}

impl<'a> Op<'a> {
    /// An op of any kind.
    #[inline]
    pub fn new(kind: OpKind, count: usize, dtype: DType) -> Self {
        Self {
            kind,
            dtype,
            count: count as u64,
            reduction: None,
            peer: None,
            algo: 0,
            tag: 0,
            site: Site::Caller,
            flags: 0,
            stream: 0,
            uncounted: false,
            untraced: false,
            provisional: false,
            op_count: None,
            sample_count: None,
            timeout_ms: 0,
            force: false,
            issued_at: None,
            sizes: None,
        }
    }

    constructors! {
        /// An allreduce of `count` elements.
        all_reduce() => AllReduce;
        /// An allgather to which each rank contributes `count` elements.
        all_gather() => AllGather;
        /// A reduce-scatter from which each rank receives `count` elements.
        reduce_scatter() => ReduceScatter;
        /// An all-to-all that sends `count` elements to each rank.
        all_to_all() => AllToAll;
        /// A broadcast of `count` elements.
        broadcast(root) => Broadcast;
        /// A reduce of `count` elements.
        reduce(root) => Reduce;
        /// A gather to which each rank contributes `count` elements.
        gather(root) => Gather;
        /// A scatter from which each rank receives `count` elements.
        scatter(root) => Scatter;
        /// A send of `count` elements.
        send(peer) => Send;
        /// A receive of `count` elements.
        recv(peer) => Recv;
    }

    /// A barrier.
    #[inline]
    pub fn barrier() -> Self {
        Self::new(OpKind::Barrier, 0, DType::U8)
    }

    /// An all-to-all with its own element counts to and from each rank.
    pub fn all_to_all_v(send: &'a [usize], recv: &'a [usize], dtype: DType) -> Self {
        let count = send.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
        Self { sizes: Some((send, recv)), ..Self::new(OpKind::AllToAllV, count, dtype) }
    }

    /// The root of a rooted collective, or the peer of a send or receive, as a rank of the
    /// communicator.
    #[inline]
    pub fn peer(self, rank: u32) -> Self {
        Self { peer: Some(rank), ..self }
    }

    /// How it reduces.
    #[inline]
    pub fn reduction(self, reduction: ReduceOp) -> Self {
        Self { reduction: Some(reduction), ..self }
    }

    /// Its algorithm. Each algorithm has statistics of its own.
    #[inline]
    pub fn algo(self, algo: Label) -> Self {
        Self { algo: algo.0, ..self }
    }

    /// What it is for, such as `gradients`. Tags tell ops of equal size apart in a diagnosis.
    #[inline]
    pub fn tag(self, tag: Label) -> Self {
        Self { tag: tag.0, ..self }
    }

    /// Its call site, in place of the line that begins it.
    #[inline]
    pub fn caller(self, location: &'static Location<'static>) -> Self {
        Self { site: Site::At(location), ..self }
    }

    /// Its call site, where the caller is not Rust code.
    #[inline]
    pub fn call_site(self, site: CallSite) -> Self {
        Self { site: Site::Interned(site.0), ..self }
    }

    /// It is local to this rank: it takes no place among the communicator's collectives or
    /// transfers, and is compared with no other rank's op. Its [`seq`](crate::ActiveOp::seq) is 0.
    #[inline]
    pub fn unmatched(self) -> Self {
        Self { flags: self.flags | OpArgs::UNMATCHED, ..self }
    }

    /// Records no call site, where it would be the same for every op.
    #[inline]
    pub fn no_call_site(self) -> Self {
        Self { site: Site::Nowhere, ..self }
    }

    /// The handle of the stream that it runs on.
    #[inline]
    pub fn stream(self, stream: u64) -> Self {
        Self { flags: self.flags | OpArgs::HAS_STREAM, stream, ..self }
    }

    /// The library's own op count, so that records match its logs. Sampling then uses it too,
    /// unless the communicator has a counter.
    #[inline]
    pub fn op_count(self, count: u64) -> Self {
        Self { op_count: Some(count), ..self }
    }

    /// The count to sample this op on, in place of any other.
    #[inline]
    pub fn sample_count(self, count: u64) -> Self {
        Self { sample_count: Some(count), ..self }
    }

    /// How long it may take from its begin, in place of the communicator's timeout.
    #[inline]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout_ms: timeout_ms(timeout), ..self }
    }

    /// Traces it whatever the sampling rule says.
    #[inline]
    pub fn force_trace(self) -> Self {
        Self { force: true, ..self }
    }

    /// When it was issued, by [`Profiler::now_ns`](crate::Profiler::now_ns), for an op that is
    /// reported after the fact.
    #[inline]
    pub fn issued_at(self, ns: u64) -> Self {
        Self { issued_at: Some(ns), ..self }
    }
}

/// An op that is kept to be begun later, perhaps many times.
#[cfg(feature = "cuda")]
#[derive(Clone, Debug)]
pub(crate) struct OwnedOp {
    op: Op<'static>,
    sizes: Option<(Vec<usize>, Vec<usize>)>,
}

#[cfg(feature = "cuda")]
impl OwnedOp {
    /// Keeps the call site, and forgets what holds for one run only.
    #[track_caller]
    pub fn new(op: Op<'_>) -> Self {
        let site =
            if matches!(op.site, Site::Caller) { Site::At(Location::caller()) } else { op.site };
        let Op { reduction, peer, algo, tag, flags, stream, timeout_ms, force, .. } = op;
        let plain = Op::new(op.kind, op.count as usize, op.dtype);
        Self {
            op: Op { reduction, peer, algo, tag, site, flags, stream, timeout_ms, force, ..plain },
            sizes: op.sizes.map(|(send, recv)| (send.to_vec(), recv.to_vec())),
        }
    }

    pub fn get(&self) -> Op<'_> {
        Op { sizes: self.sizes.as_ref().map(|(send, recv)| (&send[..], &recv[..])), ..self.op }
    }
}
