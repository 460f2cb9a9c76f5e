//! The statistics of this process, read from inside it.

use std::sync::Arc;

use collscope_analysis::stats::quantile_ns;
use collscope_model::job::Row;
use collscope_record::layout::{Image, Wire};
use collscope_record::reader::{CommFacts, SampleReader, read_rows};

use crate::{OpKind, Phase, Sample};

/// What the profiler has gathered so far, from [`Profiler::snapshot`](crate::Profiler::snapshot).
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    stats: Vec<OpStats>,
    samples: Vec<Sample>,
    unreported: u64,
}

impl Snapshot {
    pub(crate) fn of(image: Image<'_>) -> Self {
        let of_comm = |(comm, rows): (CommFacts, Vec<Row>)| {
            let comm = Arc::new(comm);
            rows.into_iter().map(move |row| OpStats { comm: comm.clone(), row })
        };
        Self {
            stats: read_rows(image).into_iter().flat_map(of_comm).collect(),
            samples: SampleReader::recent(image).into_iter().map(|(_, sample)| sample).collect(),
            unreported: image.header().unreported.get(),
        }
    }

    /// The totals for each communicator, kind of op, algorithm and size class.
    pub fn stats(&self) -> &[OpStats] {
        &self.stats
    }

    /// The latest `sample_capacity` samples, oldest first, forced ones included.
    pub fn samples(&self) -> &[Sample] {
        &self.samples
    }

    /// How many samples reporters have missed.
    pub fn unreported(&self) -> u64 {
        self.unreported
    }
}

/// One rank's totals for a communicator, kind of op, algorithm and size class.
///
/// Times are those of the ops that the sampling rule chose and that completed, and are `None`
/// without any.
#[derive(Clone, Debug)]
pub struct OpStats {
    comm: Arc<CommFacts>,
    row: Row,
}

impl OpStats {
    /// The library that owns the communicator.
    pub fn library(&self) -> &str {
        &self.comm.library
    }

    /// The communicator's id.
    pub fn comm_id(&self) -> u64 {
        self.comm.id
    }

    /// This rank's place in it.
    pub fn rank(&self) -> u32 {
        self.comm.rank
    }

    /// The kind of op.
    pub fn kind(&self) -> OpKind {
        self.row.kind
    }

    /// The algorithm.
    pub fn algo(&self) -> Option<&str> {
        self.row.algo.as_deref()
    }

    /// The size class: ops of more than half this many bytes, up to this many.
    pub fn max_bytes(&self) -> u64 {
        self.row.size_class.max_bytes()
    }

    /// Exactly how many ops began.
    pub fn ops(&self) -> u64 {
        self.row.ops
    }

    /// Exactly how many bytes they had.
    pub fn bytes(&self) -> u64 {
        self.row.bytes
    }

    /// How many ops the sampling rule chose.
    pub fn samples(&self) -> u64 {
        self.row.samples
    }

    /// How many more were traced on request.
    pub fn forced(&self) -> u64 {
        self.row.forced
    }

    /// How many of the chosen ones were lost before they were stored.
    pub fn dropped(&self) -> u64 {
        self.row.dropped
    }

    /// A quantile of the running time, within 1%: 0.5 is the median and 1.0 the maximum.
    pub fn quantile_ns(&self, quantile: f64) -> Option<u64> {
        quantile_ns(&self.row.latency, quantile)
    }

    /// The mean running time.
    pub fn mean_ns(&self) -> Option<u64> {
        self.row.latency.running_ns.checked_div(self.row.latency.count)
    }

    /// The mean time in the queue.
    pub fn mean_queued_ns(&self) -> Option<u64> {
        self.row.latency.queued_ns.checked_div(self.row.latency.count)
    }

    /// The mean time in a phase, or `None` if no op entered it.
    pub fn mean_phase_ns(&self, phase: Phase) -> Option<u64> {
        self.row.latency.phase_ns[phase as usize]?.checked_div(self.row.latency.count)
    }
}
