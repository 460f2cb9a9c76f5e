//! What each call site costs, over all ranks and communicators.

use std::sync::Arc;

use collscope_model::job::{Call, Frame, Member};
use collscope_model::{Job, OpKind};
use rustc_hash::FxHashMap;

use super::profile::ops_without_totals;

/// The ops of one kind and algorithm that were called in one place.
#[derive(Clone, Debug, PartialEq)]
pub struct SiteCost {
    /// The place. `None` for the ops whose site was not recorded.
    pub frame: Option<Frame>,
    /// What the ops do.
    pub op: OpKind,
    /// Their algorithm.
    pub algo: Option<Arc<str>>,
    /// Exactly how many began.
    pub ops: u64,
    /// How many of them were timed.
    pub timed: u64,
    /// The running times of those, summed.
    pub running_ns: u64,
}

impl SiteCost {
    /// The running time of all the ops: the exact count times the sampled mean.
    pub fn estimated_ns(&self) -> Option<f64> {
        (self.timed > 0).then(|| self.running_ns as f64 / self.timed as f64 * self.ops as f64)
    }
}

type Key<'a> = (Option<&'a Frame>, OpKind, Option<&'a Arc<str>>);
/// Ops, timed ops and their running time.
type Sums = [u64; 3];

/// A job's call sites, the costliest first, then the most frequent.
pub fn call_sites(job: &Job) -> Vec<SiteCost> {
    let mut sums: FxHashMap<Key<'_>, Sums> = FxHashMap::default();
    for rank in job.ranks() {
        for member in &rank.members {
            for site in &member.sites {
                add(
                    sums.entry(key(&site.call)).or_default(),
                    [site.ops, site.timed, site.running_ns],
                );
            }
            for (key, rest) in without_site(member) {
                add(sums.entry(key).or_default(), rest);
            }
        }
        // An imported source has no totals, only its ops.
        for op in ops_without_totals(rank) {
            let running = op.running_ns();
            let counted = [1, running.is_some().into(), running.unwrap_or(0)];
            add(sums.entry(key(&op.call)).or_default(), counted);
        }
    }
    let cost = |((frame, op, algo), [ops, timed, running_ns]): (Key<'_>, Sums)| SiteCost {
        frame: frame.cloned(),
        op,
        algo: algo.cloned(),
        ops,
        timed,
        running_ns,
    };
    let mut sites: Vec<SiteCost> = sums.into_iter().map(cost).filter(|site| site.ops > 0).collect();
    sites.sort_by_cached_key(|site| {
        let place = site.frame.as_ref().map(|frame| (frame.file.clone(), frame.line));
        let cost = std::cmp::Reverse((site.estimated_ns().unwrap_or(0.0) as u64, site.ops));
        (cost, place, site.op, site.algo.clone())
    });
    sites
}

fn key(call: &Call) -> Key<'_> {
    (call.frames().first(), call.kind, call.algo.as_ref())
}

fn add(sums: &mut Sums, more: Sums) {
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum = sum.saturating_add(more));
}

/// What a communicator's rows hold and its sites do not.
fn without_site(member: &Member) -> FxHashMap<Key<'_>, Sums> {
    let mut rest: FxHashMap<Key<'_>, Sums> = FxHashMap::default();
    for row in &member.rows {
        let counted = [row.ops, row.latency.count, row.latency.running_ns];
        add(rest.entry((None, row.kind, row.algo.as_ref())).or_default(), counted);
    }
    for site in &member.sites {
        if let Some(sums) = rest.get_mut(&(None, site.call.kind, site.call.algo.as_ref())) {
            let counted = [site.ops, site.timed, site.running_ns];
            sums.iter_mut().zip(counted).for_each(|(sum, part)| *sum = sum.saturating_sub(part));
        }
    }
    rest
}
