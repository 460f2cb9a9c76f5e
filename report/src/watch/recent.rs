//! What a job did between two readings.

use std::sync::Arc;
use std::time::Instant;

use collscope_analysis::stats::{CommGroup, Kind, Position, Totals};
use collscope_model::Job;
use collscope_model::job::Latency;
use rustc_hash::FxHashMap;

use crate::view::View;

/// Names a row in a way that holds from one reading to the next, as a `CommId` does not.
type RowKey = (Arc<str>, Arc<str>, usize, Kind);

fn row_key(job: &Job, group: &CommGroup, kind: &Kind) -> RowKey {
    let comm = job.comm(group.comms[0]);
    (comm.library.clone(), comm.id.clone(), group.comms.len(), kind.clone())
}

/// The counts at one reading.
pub struct Baseline {
    at: Instant,
    run_id: Option<String>,
    ops: u64,
    groups: usize,
    rows: FxHashMap<RowKey, Totals>,
    issued: FxHashMap<u32, u64>,
}

impl Baseline {
    pub fn new(view: &View<'_>, at: Instant) -> Self {
        let job = view.job;
        let row = |(group, row): (usize, &collscope_analysis::stats::ProfileRow)| {
            (row_key(job, &view.groups[group], &row.kind), row.totals.clone())
        };
        Self {
            at,
            run_id: job.run_id().map(str::to_owned),
            ops: view.profile.totals.ops,
            groups: view.groups.iter().map(|group| group.comms.len()).sum(),
            rows: view.by_cost().into_iter().map(row).collect(),
            issued: job
                .ranks()
                .iter()
                .map(|rank| (rank.rank, Position::of(rank).issued()))
                .collect(),
        }
    }

    /// The span from here to a later reading, unless that has other ranks or communicators.
    pub fn until(self, view: &View<'_>, now: Instant) -> Option<Recent> {
        let same = self.run_id.as_deref() == view.job.run_id()
            && self.ops <= view.profile.totals.ops
            && self.issued.len() == view.profile.ranks
            && self.groups == view.groups.iter().map(|group| group.comms.len()).sum::<usize>();
        let seconds = now.duration_since(self.at).as_secs_f64();
        (same && seconds > 0.0).then_some(Recent { before: self, seconds })
    }
}

/// The span between two readings.
pub struct Recent {
    before: Baseline,
    pub seconds: f64,
}

impl Recent {
    fn rate(&self, now: u64, before: u64) -> f64 {
        now.saturating_sub(before) as f64 / self.seconds
    }

    /// The ops per second of all ranks together.
    pub fn job_rate(&self, view: &View<'_>) -> f64 {
        self.rate(view.profile.totals.ops, self.before.ops)
    }

    /// One rank's ops per second.
    pub fn rank_rate(&self, position: &Position<'_>) -> f64 {
        self.rate(
            position.issued(),
            self.before.issued.get(&position.rank.rank).copied().unwrap_or(0),
        )
    }

    /// A row's ops per second, and the times of those sampled in the span.
    pub fn row(&self, job: &Job, group: &CommGroup, kind: &Kind, now: &Totals) -> (f64, Latency) {
        let nothing = Totals::default();
        let before = self.before.rows.get(&row_key(job, group, kind)).unwrap_or(&nothing);
        let earlier = |ns: u64| {
            let buckets = &before.latency.buckets;
            buckets.binary_search_by_key(&ns, |&(ns, _)| ns).map_or(0, |at| buckets[at].1)
        };
        let buckets: Vec<(u64, u64)> = (now.latency.buckets.iter())
            .map(|&(ns, ops)| (ns, ops.saturating_sub(earlier(ns))))
            .filter(|&(_, ops)| ops > 0)
            .collect();
        // The exact bounds are the whole run's; the span's are known to a bucket.
        let bound =
            |bucket: Option<&(u64, u64)>| bucket.map_or(0, |&(ns, _)| ns.max(now.latency.min_ns));
        let (min_ns, max_ns) = (bound(buckets.first()), bound(buckets.last()));
        (self.rate(now.ops, before.ops), Latency { min_ns, max_ns, buckets, ..Latency::default() })
    }
}
