//! The ring of a process's latest samples.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::Wire;

/// An op's times in one phase, in ticks. `first` is 0 if it never entered the phase.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PhaseTicks {
    /// When it was first entered.
    pub first: u64,
    /// When it was last left.
    pub last: u64,
    /// The time inside it.
    pub total: u64,
}

/// One sample, in the order of its words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SampleWords {
    /// The serial of its communicator.
    pub comm: u64,
    /// `result | timer << 8 | forced << 16`.
    pub outcome: u64,
    /// As [`OpArgs::what`](super::OpArgs::what).
    pub what: u64,
    /// As [`OpArgs::labels`](super::OpArgs::labels).
    pub labels: u64,
    /// Its element count.
    pub count: u64,
    /// The elements that an all-to-all-v received.
    pub recv_count: u64,
    /// Its position.
    pub seq: u64,
    /// The library's op count.
    pub op_count: u64,
    /// The count that the sampling rule saw.
    pub sample_count: u64,
    /// The step plus one.
    pub step: u64,
    /// When it began, in ticks.
    pub begin: u64,
    /// When it started to run.
    pub started: u64,
    /// When it ended.
    pub end: u64,
    /// Its phases.
    pub phases: [PhaseTicks; 3],
}

const PAYLOAD: usize = 22;

impl SampleWords {
    #[inline]
    fn pack(&self) -> [u64; PAYLOAD] {
        let Self { comm, outcome, what, labels, count, recv_count, seq, op_count, .. } = *self;
        let Self { sample_count, step, begin, started, end, phases: [a, b, c], .. } = *self;
        #[rustfmt::skip]
        let words = [
            comm, outcome, what, labels, count, recv_count, seq, op_count, sample_count, step,
            begin, started, end,
            a.first, a.last, a.total, b.first, b.last, b.total, c.first, c.last, c.total,
        ];
        words
    }

    fn unpack(words: [u64; PAYLOAD]) -> Self {
        let [comm, outcome, what, labels, count, recv_count, seq, op_count, rest @ ..] = words;
        let [sample_count, step, begin, started, end, times @ ..] = rest;
        let phases = [0, 3, 6].map(|at| PhaseTicks {
            first: times[at],
            last: times[at + 1],
            total: times[at + 2],
        });
        #[rustfmt::skip]
        let sample = Self {
            comm, outcome, what, labels, count, recv_count, seq, op_count, sample_count, step,
            begin, started, end, phases,
        };
        sample
    }
}

/// What a reader found for one sample number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "nearly always the large one, and short-lived")]
pub enum Taken {
    /// The sample.
    Sample(SampleWords),
    /// Its writer has not finished.
    NotYet,
    /// A later sample has its place.
    Gone,
}

/// Any thread may add a sample, and the oldest makes room.
///
/// ```text
/// samples ever added | 7 unused | entry | entry ...        entry: stamp | SampleWords | unused
/// ```
///
/// Sample `n` is in entry `n % capacity`. Its stamp is `2n + 1` while it is written, then `2n + 2`.
#[derive(Clone, Copy)]
pub struct SampleRing<'a> {
    head: &'a AtomicU64,
    entries: &'a [[AtomicU64; SampleRing::ENTRY_WORDS]],
}

impl SampleRing<'_> {
    /// The size of an entry.
    pub const ENTRY_WORDS: usize = 24;
    /// The words before the first entry.
    pub const HEAD_WORDS: usize = 8;
}

impl<'a> SampleRing<'a> {
    /// The size of the section for this many samples.
    pub fn words(capacity: usize) -> usize {
        Self::HEAD_WORDS + capacity * Self::ENTRY_WORDS
    }

    /// `None` if the section has no room for a sample.
    pub fn new(body: &'a [AtomicU64]) -> Option<Self> {
        let (entries, _) = body.get(Self::HEAD_WORDS..)?.as_chunks();
        (!entries.is_empty()).then(|| Self { head: &body[0], entries })
    }

    /// The numbers of the samples that it may hold.
    pub fn range(&self) -> std::ops::Range<u64> {
        let head = self.head.observe().min(u64::MAX / 4);
        head.saturating_sub(self.entries.len() as u64)..head
    }

    /// Adds a sample.
    #[inline]
    pub fn push(&self, sample: &SampleWords) {
        let number = self.head.fetch_add(1, Relaxed);
        let entry = self.entry(number);
        let stamp = entry[0].load(Relaxed);
        // A writer that slept through a whole lap must not mix its words with another's.
        let free = stamp.is_multiple_of(2) && stamp <= 2 * number;
        if free && entry[0].compare_exchange(stamp, 2 * number + 1, Acquire, Relaxed).is_ok() {
            fence(Release);
            entry[1..].iter().zip(sample.pack()).for_each(|(word, value)| word.set(value));
            entry[0].publish(2 * number + 2);
        }
    }

    /// Reads one sample.
    pub fn take(&self, number: u64) -> Taken {
        let entry = self.entry(number);
        let stamp = entry[0].observe();
        if stamp < 2 * number + 2 {
            return Taken::NotYet;
        }
        let words = std::array::from_fn(|index| entry[1 + index].get());
        fence(Acquire);
        match stamp == 2 * number + 2 && entry[0].get() == stamp {
            true => Taken::Sample(SampleWords::unpack(words)),
            false => Taken::Gone,
        }
    }

    /// Writes the samples that are whole into `out`, a copy of the section.
    pub fn copy_to(&self, out: &mut [u64]) {
        let range = self.range();
        out.fill(0);
        out[0] = range.end;
        for number in range {
            if let Taken::Sample(sample) = self.take(number) {
                let at = Self::words(number as usize % self.entries.len());
                out[at] = 2 * number + 2;
                out[at + 1..][..PAYLOAD].copy_from_slice(&sample.pack());
            }
        }
    }

    #[inline]
    fn entry(&self, number: u64) -> &'a [AtomicU64; SampleRing::ENTRY_WORDS] {
        &self.entries[number as usize % self.entries.len()]
    }
}
