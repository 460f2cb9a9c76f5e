//! The figures for one kind of op.

use std::sync::Arc;

use collscope_model::job::{CommId, Latency, Member, Row};
use collscope_model::{OpKind, Phase, SizeClass};

use super::latency::merge;

/// What the ops of one row have in common, besides their communicator.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kind {
    /// What they do.
    pub op: OpKind,
    /// Their size class, where the source gives sizes.
    pub size: Option<SizeClass>,
    /// Their algorithm.
    pub algo: Option<Arc<str>>,
}

/// How ops were chosen for timing. Where ranks differ, the greatest describes their row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sampling {
    /// The source does not sample: its ops are counted one by one, with whatever times it has.
    #[default]
    Imported,
    /// Sampling is off.
    Off,
    /// Every op is chosen.
    Every,
    /// One op in each window of this many, at a hashed offset.
    Stratified(u64),
    /// The ops whose count is a multiple of this.
    Modulo(u64),
}

impl Sampling {
    pub(super) fn of(member: &Member) -> Self {
        match member.sampling_weight {
            0 => Self::Off,
            1 => Self::Every,
            weight if member.stratified => Self::Stratified(weight),
            weight => Self::Modulo(weight),
        }
    }
}

/// Counts and times, summed over ranks. An op counts once for each rank that issued it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Totals {
    /// Exactly how many ops began.
    pub ops: u64,
    /// Exactly how many bytes they had.
    pub bytes: u64,
    /// How many of them the sampling rule chose; for an imported job, how many have a time.
    pub samples: u64,
    /// How many more were traced on request. They are in no statistic.
    pub forced: u64,
    /// How many chosen samples were lost before they were stored.
    pub dropped: u64,
    /// What the stored samples measured.
    pub latency: Latency,
}

impl Totals {
    pub(super) fn of(row: &Row) -> Self {
        let Row { ops, bytes, samples, forced, dropped, .. } = *row;
        Self { ops, bytes, samples, forced, dropped, latency: row.latency.clone() }
    }

    /// Adds the ops of `other`.
    pub fn add(&mut self, other: &Self) {
        self.ops = self.ops.saturating_add(other.ops);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.samples = self.samples.saturating_add(other.samples);
        self.forced = self.forced.saturating_add(other.forced);
        self.dropped = self.dropped.saturating_add(other.dropped);
        merge(&mut self.latency, &other.latency);
    }

    /// The mean running time of the timed ops.
    pub fn mean_ns(&self) -> Option<f64> {
        ratio(self.latency.running_ns, self.latency.count)
    }

    /// The mean time that the timed ops spent queued.
    pub fn mean_queued_ns(&self) -> Option<f64> {
        ratio(self.latency.queued_ns, self.latency.count)
    }

    /// The running time of all the ops: the exact count times the sampled mean.
    ///
    /// The weight would not do as a factor. It may have changed, ops that share a value of a
    /// supplied counter share a decision, and modulo sampling favours some kinds of op.
    pub fn estimated_ns(&self) -> Option<f64> {
        Some(self.mean_ns()? * self.ops as f64)
    }

    /// The timed ops' bytes over their running time, in GB/s.
    pub fn algbw_gbs(&self) -> Option<f64> {
        ratio(self.latency.bytes, self.latency.running_ns).filter(|_| self.latency.bytes > 0)
    }

    /// A phase's time as a fraction of the running time. Phases overlap, so these may exceed 1.
    pub fn phase_share(&self, phase: Phase) -> Option<f64> {
        ratio(self.latency.phase_ns[phase as usize]?, self.latency.running_ns)
    }
}

fn ratio(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

/// One kind of op on one communicator, merged across ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct ProfileRow {
    /// The communicator. In a [`CommGroup`](super::CommGroup), the first of those folded.
    pub comm: CommId,
    /// How many ranks it has.
    pub comm_size: Option<u32>,
    /// The op, size class and algorithm.
    pub kind: Kind,
    /// How its ops were chosen for timing.
    pub sampling: Sampling,
    /// Its counts and times.
    pub totals: Totals,
}

impl ProfileRow {
    /// Bus bandwidth in GB/s, as nccl-tests defines it.
    pub fn busbw_gbs(&self) -> Option<f64> {
        let ranks = if self.kind.op.is_p2p() { 2 } else { self.comm_size? };
        Some(self.totals.algbw_gbs()? * self.kind.op.bus_factor(ranks))
    }

    /// Whether ops of this kind ran and a rule that samples only some has chosen none of them.
    pub fn is_missed(&self) -> bool {
        let partial = matches!(self.sampling, Sampling::Modulo(_) | Sampling::Stratified(_));
        partial && self.totals.ops > 0 && self.totals.samples == 0
    }

    pub(super) fn add(&mut self, sampling: Sampling, totals: &Totals) {
        self.sampling = self.sampling.max(sampling);
        self.totals.add(totals);
    }
}
