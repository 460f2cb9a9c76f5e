//! Exact counts and latency histograms.
//!
//! The buckets are counted in the file itself, so that they outlive the process and no sample
//! waits in a queue. They come in pages of one power of two, added as times first reach them.

use std::sync::atomic::AtomicU64;

use super::Overlay;
use collscope_model::{OpKind, SizeClass};

const KINDS: usize = 13;
const SIZE_CLASSES: usize = 66;

/// The size of a communicator's table of first rows.
pub const ROW_TABLE_WORDS: usize = KINDS * SIZE_CLASSES * RowBlock::WORDS;

/// Where the first row of a kind and size class is. Rows of further algorithms hang from it.
#[inline]
pub fn row_index(kind: OpKind, class: SizeClass) -> usize {
    usize::from(kind.code()) * SIZE_CLASSES + usize::from(class.code())
}

/// The totals of one kind, size class and algorithm.
#[repr(C)]
pub struct RowBlock {
    /// The number of the algorithm's label plus one; 0 while the row is unused.
    pub algo: AtomicU64,
    /// The offset of the row of another algorithm.
    pub next: AtomicU64,
    /// The ops begun.
    pub ops: AtomicU64,
    /// Their bytes.
    pub bytes: AtomicU64,
    /// The ops that the sampling rule chose.
    pub samples: AtomicU64,
    /// Other ops that were traced.
    pub forced: AtomicU64,
    /// Chosen ops whose times were lost.
    pub dropped: AtomicU64,
    /// The offset of its [`LatencyBlock`].
    pub latency: AtomicU64,
}

// SAFETY: `repr(C)`, and atomic words alone.
unsafe impl Overlay for RowBlock {}

/// The sampled times of a row, in nanoseconds.
#[repr(C)]
pub struct LatencyBlock {
    /// How many ops were timed.
    pub count: AtomicU64,
    /// Their bytes.
    pub bytes: AtomicU64,
    /// Their running times.
    pub running: AtomicU64,
    /// Their times in the queue.
    pub queued: AtomicU64,
    /// The shortest running time.
    pub min: AtomicU64,
    /// The longest.
    pub max: AtomicU64,
    /// A bit for each phase that one of them entered.
    pub phases_seen: AtomicU64,
    /// Their times in each phase.
    pub phases: [AtomicU64; 3],
    /// The offsets of the pages of buckets.
    pub pages: [AtomicU64; 42],
}

// SAFETY: `repr(C)`, and atomic words alone.
unsafe impl Overlay for LatencyBlock {}

/// The buckets in a page.
pub const BUCKET_PAGE_WORDS: usize = 128;

/// The bucket of a time, as in an HDR histogram with two significant digits.
/// Times above 78 hours share the last.
#[inline]
pub fn bucket_of(ns: u64) -> usize {
    let ns = ns.min((1 << 48) - 1);
    let shift = (ns | 0xff).ilog2() - 7;
    shift as usize * BUCKET_PAGE_WORDS + (ns >> shift) as usize
}

/// The lowest time in a bucket.
pub fn bucket_floor(bucket: usize) -> u64 {
    let shift = (bucket / BUCKET_PAGE_WORDS).saturating_sub(1);
    ((bucket - shift * BUCKET_PAGE_WORDS) as u64) << shift
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_those_of_hdrhistogram() {
        let hdr = hdrhistogram::Histogram::<u64>::new_with_max(1 << 48, 2).unwrap();
        let times =
            (0..48).flat_map(|power| (0..300).map(move |n| ((1 << power) * (n + 299)) / 300));
        for ns in times {
            assert_eq!(bucket_floor(bucket_of(ns)), hdr.lowest_equivalent(ns), "{ns}");
        }
        assert_eq!(bucket_of(u64::MAX), 42 * BUCKET_PAGE_WORDS - 1);
    }

    #[test]
    fn every_kind_has_rows() {
        let last = row_index(*OpKind::ALL.last().unwrap(), SizeClass::of(u64::MAX));
        assert_eq!((last + 1) * RowBlock::WORDS, ROW_TABLE_WORDS);
    }
}
