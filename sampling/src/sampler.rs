//! The rule with a weight that can change while ops are running.

use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI64, AtomicU64, fence};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::rule::{SamplingMode, Weight};

/// How many weights a sampler remembers.
const SPANS: usize = 32;

/// Decides which of a communicator's ops are traced. Clones share their weight.
///
/// A weight of N traces one count in N; 0 or less traces none.
#[derive(Clone)]
pub struct Sampler(Arc<Shared>);

/// A writer fills the table that is not in use and then switches, so that a reader never waits
/// for a writer that was preempted, or that a fork left behind.
struct Shared {
    mode: SamplingMode,
    /// Its low bit is the table in use.
    version: AtomicU64,
    tables: [[Slot; SPANS]; 2],
    /// What the table in use holds: the latest span first, and last one that begins at 0.
    spans: Mutex<Vec<Span>>,
}

/// The weight of the counts from `from` up to the next span.
#[derive(Clone, Copy, Debug)]
struct Span {
    from: u64,
    weight: i64,
}

#[derive(Default)]
struct Slot {
    from: AtomicU64,
    weight: AtomicI64,
    reciprocal: AtomicU64,
}

impl Slot {
    #[inline]
    fn weight(&self) -> Weight {
        Weight { value: self.weight.load(Relaxed), reciprocal: self.reciprocal.load(Relaxed) }
    }
}

impl Sampler {
    /// A sampler with one weight for all counts.
    pub fn new(mode: SamplingMode, weight: i64) -> Self {
        Self::with_spans(mode, vec![Span { from: 0, weight }])
    }

    fn with_spans(mode: SamplingMode, spans: Vec<Span>) -> Self {
        let (version, tables) = Default::default();
        let shared = Shared { mode, version, tables, spans: Mutex::new(spans) };
        shared.publish(&shared.spans.lock());
        Self(Arc::new(shared))
    }

    /// Whether the op with this count is traced. The same on every rank. Takes no lock.
    #[inline]
    pub fn should_trace(&self, count: u64) -> bool {
        self.0.weight_at(count).traces(self.0.mode, count)
    }

    /// The weight that holds for this count.
    #[inline]
    pub fn weight_at(&self, count: u64) -> i64 {
        self.0.weight_at(count).value
    }

    /// The rule that picks one count in N.
    pub fn mode(&self) -> SamplingMode {
        self.0.mode
    }

    /// Sets the weight of all counts from `from_count` on; those below keep theirs.
    ///
    /// Ranks stay in agreement if each makes the call before it reaches `from_count`. The last 32
    /// weights are remembered; counts from before those take the oldest of them.
    pub fn set_weight_from(&self, weight: i64, from_count: u64) {
        let mut spans = self.0.spans.lock();
        spans.retain(|span| span.from < from_count);
        if spans.first().is_none_or(|latest| latest.weight != weight) {
            spans.insert(0, Span { from: from_count, weight });
        }
        if spans.len() > SPANS {
            spans.truncate(SPANS);
            spans[SPANS - 1].from = 0;
        }
        self.0.publish(&spans);
    }

    /// A sampler with the same weights that shares nothing with this one.
    pub(crate) fn detached(&self) -> Self {
        Self::with_spans(self.0.mode, self.0.spans.lock().clone())
    }

    pub(crate) fn downgrade(&self) -> WeakSampler {
        WeakSampler(Arc::downgrade(&self.0))
    }
}

/// A sampler's last answer, which holds for a run of counts. With it, most ops pay two comparisons
/// for the rule. Use it with one sampler only.
#[derive(Debug, Default)]
pub struct Memo {
    version: u64,
    from: u64,
    length: u64,
    traced: bool,
}

impl Memo {
    /// The same as [`Sampler::should_trace`].
    #[inline(always)]
    pub fn should_trace(&mut self, sampler: &Sampler, count: u64) -> bool {
        if count.wrapping_sub(self.from) >= self.length
            || sampler.0.version.load(Relaxed) != self.version
        {
            self.renew(&sampler.0, count);
        }
        self.traced
    }

    #[cold]
    fn renew(&mut self, shared: &Shared, count: u64) {
        // A change that comes meanwhile leaves the version behind, so the next op asks again.
        let version = shared.version.load(Acquire);
        let (traced, length) = shared.weight_at(count).run_from(shared.mode, count);
        let starts = shared.tables[version as usize % 2].iter().map(|slot| slot.from.load(Relaxed));
        let end = starts.take_while(|&from| from > count).last().unwrap_or(u64::MAX);
        *self = Self { version, from: count, length: length.min(end - count), traced };
    }
}

impl fmt::Debug for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sampler").field("mode", &self.0.mode).field("spans", &self.0.spans).finish()
    }
}

#[derive(Debug)]
pub(crate) struct WeakSampler(Weak<Shared>);

impl WeakSampler {
    pub fn upgrade(&self) -> Option<Sampler> {
        self.0.upgrade().map(Sampler)
    }
}

impl Shared {
    #[inline]
    fn weight_at(&self, count: u64) -> Weight {
        let version = self.version.load(Acquire);
        let latest = &self.tables[version as usize % 2][0];
        let (from, weight) = (latest.from.load(Relaxed), latest.weight());
        if count >= from && self.is_still(version) { weight } else { self.search(count) }
    }

    #[cold]
    fn search(&self, count: u64) -> Weight {
        loop {
            let version = self.version.load(Acquire);
            let table = &self.tables[version as usize % 2];
            let found = table.iter().find(|slot| slot.from.load(Relaxed) <= count);
            if let Some(weight) = found.map(Slot::weight)
                && self.is_still(version)
            {
                return weight;
            }
        }
    }

    /// Whether what was read since `version` was loaded is whole.
    #[inline]
    fn is_still(&self, version: u64) -> bool {
        fence(Acquire);
        self.version.load(Relaxed) == version
    }

    /// The caller holds the lock on `spans`.
    fn publish(&self, spans: &[Span]) {
        let next = self.version.load(Relaxed).wrapping_add(1);
        // A slow reader of this table that sees any store below must also see that it is retired.
        fence(Release);
        for (slot, span) in self.tables[next as usize % 2].iter().zip(spans) {
            slot.from.store(span.from, Relaxed);
            slot.weight.store(span.weight, Relaxed);
            slot.reciprocal.store(Weight::new(span.weight).reciprocal, Relaxed);
        }
        self.version.store(next, Release);
    }
}
