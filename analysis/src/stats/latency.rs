//! Percentiles of a [`Latency`].
//!
//! A dense histogram takes tens of kilobytes and a large job has thousands of rows, so latencies
//! stay sparse and a histogram exists only while it is read.

use collscope_model::job::Latency;
use hdrhistogram::Histogram;

const SIGNIFICANT_DIGITS: u8 = 2;
/// The most that `hdrhistogram` tracks. Only a damaged record has more: it is 292 years.
const LONGEST_NS: u64 = u64::MAX / 2;

fn empty_up_to(longest_ns: u64) -> Histogram<u64> {
    Histogram::new_with_max(longest_ns.clamp(2, LONGEST_NS), SIGNIFICANT_DIGITS)
        .expect("the bounds are within those that hdrhistogram documents")
}

/// The running times in nanoseconds, as a histogram that others can be added to.
pub fn histogram(latency: &Latency) -> Histogram<u64> {
    let longest = latency.buckets.iter().map(|&(ns, _)| ns).max().unwrap_or(0);
    let mut histogram = empty_up_to(longest);
    // hdrhistogram sums its counts unchecked when it looks for a quantile.
    let mut room = u64::MAX;
    for &(ns, ops) in &latency.buckets {
        let ops = ops.min(room);
        room -= ops;
        if ops > 0 {
            histogram.saturating_record_n(ns.min(LONGEST_NS), ops);
        }
    }
    histogram.auto(true);
    histogram
}

/// The time within which the fraction `q` of the ops finished, or `None` if none was timed.
///
/// It is within 1% of the true value and never outside the exact minimum and maximum, which are
/// what 0 and 1 give.
pub fn quantile_ns(latency: &Latency, q: f64) -> Option<u64> {
    quantiles_ns(latency, [q]).map(|[ns]| ns)
}

/// [`quantile_ns`] for several fractions at the cost of one.
pub fn quantiles_ns<const N: usize>(latency: &Latency, fractions: [f64; N]) -> Option<[u64; N]> {
    let histogram = histogram(latency);
    let ops = histogram.len() as f64;
    (!histogram.is_empty()).then(|| {
        fractions.map(|q| match (q * ops).ceil() {
            position if position >= ops => latency.max_ns,
            position if position <= 1.0 => latency.min_ns,
            _ => {
                let middle = histogram.median_equivalent(histogram.value_at_quantile(q));
                // Not `clamp`, which panics on a record read while its bounds were being written.
                middle.max(latency.min_ns).min(latency.max_ns)
            }
        })
    })
}

/// Adds the ops of `other` to `into`.
pub fn merge(into: &mut Latency, other: &Latency) {
    if other.count == 0 {
        return;
    }
    into.min_ns = if into.count == 0 { other.min_ns } else { into.min_ns.min(other.min_ns) };
    into.max_ns = into.max_ns.max(other.max_ns);
    into.count = into.count.saturating_add(other.count);
    into.bytes = into.bytes.saturating_add(other.bytes);
    into.running_ns = into.running_ns.saturating_add(other.running_ns);
    into.queued_ns = into.queued_ns.saturating_add(other.queued_ns);
    for (sum, more) in into.phase_ns.iter_mut().zip(other.phase_ns) {
        if let Some(more) = more {
            *sum = Some(sum.unwrap_or(0).saturating_add(more));
        }
    }
    into.buckets.extend_from_slice(&other.buckets);
    coalesce(&mut into.buckets);
}

/// Sorts buckets and joins the equal ones. The stable sort is linear on two sorted runs.
fn coalesce(buckets: &mut Vec<(u64, u64)>) {
    buckets.sort_by_key(|&(ns, _)| ns);
    buckets.dedup_by(|later, kept| {
        let same = later.0 == kept.0;
        if same {
            kept.1 = kept.1.saturating_add(later.1);
        }
        same
    });
}

/// One op that was timed.
pub(super) struct Timed {
    pub bytes: u64,
    pub queued_ns: u64,
    pub running_ns: u64,
}

/// The latency of ops whose times are known one by one.
pub(super) fn of_ops(ops: &[Timed]) -> Latency {
    let scale = empty_up_to(0);
    let sum = |part: fn(&Timed) -> u64| ops.iter().map(part).fold(0, u64::saturating_add);
    let times = || ops.iter().map(|op| op.running_ns);
    let mut buckets = times().map(|ns| (scale.lowest_equivalent(ns.min(LONGEST_NS)), 1)).collect();
    coalesce(&mut buckets);
    Latency {
        count: ops.len() as u64,
        bytes: sum(|op| op.bytes),
        running_ns: sum(|op| op.running_ns),
        queued_ns: sum(|op| op.queued_ns),
        min_ns: times().min().unwrap_or(0),
        max_ns: times().max().unwrap_or(0),
        phase_ns: [None; 3],
        buckets,
    }
}
