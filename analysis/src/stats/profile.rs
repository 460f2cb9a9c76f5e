//! Merges every rank's counts and times.

use std::collections::BTreeMap;

use collscope_model::job::{Comm, CommId, History, OpRecord, Rank};
use collscope_model::{Job, SizeClass};
use rustc_hash::FxHashMap;

use super::latency::{self, Timed};
use super::{Kind, ProfileRow, Sampling, Totals};

/// A job's counts and times, by communicator and kind of op.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// How many ranks left a record.
    pub ranks: usize,
    /// The sum of all rows. Its [`Totals::estimated_ns`] mixes kinds: use the field below.
    pub totals: Totals,
    /// The running time of all ops on all ranks, summed over the rows that have a timed op.
    pub estimated_ns: f64,
    /// The job issued more ops than are counted, since an imported source kept only some.
    pub partial: bool,
    /// Sorted by communicator, op, size class and algorithm.
    pub rows: Vec<ProfileRow>,
}

impl Profile {
    /// A row's part of [`Self::estimated_ns`], from 0 to 1.
    pub fn share(&self, row: &ProfileRow) -> Option<f64> {
        let estimated_ns = row.totals.estimated_ns()?;
        (self.estimated_ns > 0.0).then(|| estimated_ns / self.estimated_ns)
    }
}

/// The profile of a job.
pub fn profile(job: &Job) -> Profile {
    let mut rows: BTreeMap<(CommId, Kind), ProfileRow> = BTreeMap::new();
    let mut add = |comm: CommId, kind: Kind, sampling: Sampling, totals: &Totals| {
        let row = rows.entry((comm, kind)).or_insert_with_key(|(_, kind)| ProfileRow {
            comm,
            comm_size: job.comm(comm).size,
            kind: kind.clone(),
            sampling,
            totals: Totals::default(),
        });
        row.add(sampling, totals);
    };
    let mut partial = false;
    for rank in job.ranks() {
        for member in &rank.members {
            partial |= member.rows.is_empty() && member.history != History::Whole;
            for row in member.rows.iter().filter(|row| row.ops > 0) {
                let kind =
                    Kind { op: row.kind, size: Some(row.size_class), algo: row.algo.clone() };
                let mut totals = Totals::of(row);
                if job.comm(member.comm).mpi_rules
                    && row.algo.as_deref().is_some_and(is_nonblocking)
                {
                    // Only the wait is timed, which says nothing about bandwidth.
                    totals.latency.bytes = 0;
                }
                add(member.comm, kind, Sampling::of(member), &totals);
            }
        }
        for ((comm, kind), (mut totals, timed)) in count_ops(job, rank) {
            totals.samples = timed.len() as u64;
            if !timed.is_empty() {
                totals.latency = latency::of_ops(&timed);
            }
            add(comm, kind, Sampling::Imported, &totals);
        }
    }

    let mut profile = Profile { ranks: job.ranks().len(), partial, ..Profile::default() };
    for row in rows.into_values() {
        profile.totals.add(&row.totals);
        profile.estimated_ns += row.totals.estimated_ns().unwrap_or(0.0);
        profile.rows.push(row);
    }
    profile
}

/// Whether the data of this MPI function's op may move while the program does something else.
fn is_nonblocking(function: &str) -> bool {
    function.starts_with("MPI_I") || function.ends_with("_init") || function == "MPI_Mprobe"
}

/// An op's size, if it is known. That of an allgather, say, depends on the number of ranks.
pub fn op_bytes(comm: &Comm, op: &OpRecord) -> Option<u64> {
    match comm.size {
        Some(size) => op.call.bytes(size),
        None => op.call.bytes(1).filter(|&bytes| Some(bytes) == op.call.bytes(2)),
    }
}

/// A rank's ops on the communicators for which its source keeps no totals.
pub(super) fn ops_without_totals(rank: &Rank) -> impl Iterator<Item = &OpRecord> {
    let has_totals = |op: &OpRecord| !rank.member_of(op).rows.is_empty();
    rank.ops.iter().filter(move |op| !has_totals(op) && !op.call.is_init_or_finalize())
}

/// Counts those ops.
fn count_ops(job: &Job, rank: &Rank) -> FxHashMap<(CommId, Kind), (Totals, Vec<Timed>)> {
    let mut counted: FxHashMap<_, (Totals, Vec<Timed>)> = FxHashMap::default();
    for op in ops_without_totals(rank) {
        let comm = rank.member_of(op).comm;
        let bytes = op_bytes(job.comm(comm), op);
        let kind =
            Kind { op: op.call.kind, size: bytes.map(SizeClass::of), algo: op.call.algo.clone() };
        let (totals, timed) = counted.entry((comm, kind)).or_default();
        let bytes = bytes.unwrap_or(0);
        totals.ops += 1;
        totals.bytes = totals.bytes.saturating_add(bytes);
        if let Some(running_ns) = op.running_ns() {
            let queued_ns = op.started.zip(op.begin).map_or(0, |(start, begin)| start.since(begin));
            timed.push(Timed { bytes, queued_ns, running_ns });
        }
    }
    counted
}
