//! Totals for one kind of op, algorithm and size class on one rank of a communicator.

use std::sync::Arc;

use super::Call;
use crate::{OpKind, SizeClass};

/// The running times of the ops that the sampling rule chose and that completed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Latency {
    /// How many ops were timed.
    pub count: u64,
    /// Their sizes, summed.
    pub bytes: u64,
    /// Their running times, summed.
    pub running_ns: u64,
    /// Their times in the queue, summed.
    pub queued_ns: u64,
    /// The shortest running time.
    pub min_ns: u64,
    /// The longest.
    pub max_ns: u64,
    /// The time in each [`Phase`](crate::Phase), summed; `None` if no op entered it.
    pub phase_ns: [Option<u64>; 3],
    /// (lowest time in ns, ops) for each occupied bucket, ascending. The buckets are those of an
    /// HDR histogram with two significant digits.
    pub buckets: Vec<(u64, u64)>,
}

/// Totals since a communicator began.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// The kind of op.
    pub kind: OpKind,
    /// The algorithm.
    pub algo: Option<Arc<str>>,
    /// The size class.
    pub size_class: SizeClass,
    /// Exactly how many ops began.
    pub ops: u64,
    /// Exactly how many bytes they had.
    pub bytes: u64,
    /// How many of them the sampling rule chose, stored or not.
    pub samples: u64,
    /// How many more were traced on request.
    pub forced: u64,
    /// How many chosen samples were lost before they were stored.
    pub dropped: u64,
    /// What the stored samples measured.
    pub latency: Latency,
}

/// The totals of one call site since a communicator began.
#[derive(Clone, Debug, PartialEq)]
pub struct SiteRow {
    /// The kind, the algorithm and the call site. It has no other argument.
    pub call: Arc<Call>,
    /// Exactly how many ops began there.
    pub ops: u64,
    /// How many of them were timed.
    pub timed: u64,
    /// Their running times, summed.
    pub running_ns: u64,
}
