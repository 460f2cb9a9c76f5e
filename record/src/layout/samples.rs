//! The ring of a process's latest samples.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::{Wire, Word};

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
    /// `result | timer << 8 | forced << 16`, and `HAS_PHASES`.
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
/// The words before the phases.
const PLAIN: usize = 13;

impl SampleWords {
    /// The bit of `outcome` without which the words of the phases mean nothing.
    pub const HAS_PHASES: u64 = 1 << 17;

    #[inline(always)]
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
        let times = if outcome & Self::HAS_PHASES == 0 { [0; 9] } else { times };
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

/// The oldest sample makes room for the next.
///
/// ```text
/// samples ever added | 7 unused | entry | entry ...        entry: stamp | SampleWords | unused
/// ```
///
/// Sample `n` is in entry `n % capacity`. Its stamp is 0 while it is written, then `n + 1`.
pub struct SampleRing<'a, W = AtomicU64> {
    head: &'a W,
    entries: &'a [[W; SampleRing::ENTRY_WORDS]],
}

impl SampleRing<'_> {
    /// The size of an entry.
    pub const ENTRY_WORDS: usize = 24;
    /// The words before the first entry.
    pub const HEAD_WORDS: usize = 8;

    /// The size of the section for this many samples.
    pub fn words(capacity: usize) -> usize {
        Self::HEAD_WORDS + capacity * Self::ENTRY_WORDS
    }
}

impl<'a, W: Word> SampleRing<'a, W> {
    /// `None` if the section has no room for a sample.
    pub fn new(body: &'a [W]) -> Option<Self> {
        let (entries, _) = body.get(SampleRing::HEAD_WORDS..)?.as_chunks();
        (!entries.is_empty()).then(|| Self { head: &body[0], entries })
    }

    /// The numbers of the samples that it may hold.
    pub fn range(&self) -> std::ops::Range<u64> {
        let head = self.head.observe().min(u64::MAX / 4);
        head.saturating_sub(self.entries.len() as u64)..head
    }

    /// Adds a sample. Only one thread at a time may, and `index` is where it left off.
    #[inline(always)]
    pub fn push(&self, index: &mut usize, sample: &SampleWords) {
        let (number, entry) = (self.head.get(), &self.entries[*index]);
        *index = if *index + 1 == self.entries.len() { 0 } else { *index + 1 };
        entry[0].set(0);
        W::fence(Release);
        let words = sample.pack();
        let (plain, phases) = words.split_at(PLAIN);
        entry[1..].iter().zip(plain).for_each(|(word, &value)| word.set(value));
        if sample.outcome & SampleWords::HAS_PHASES != 0 {
            entry[1 + PLAIN..].iter().zip(phases).for_each(|(word, &value)| word.set(value));
        }
        entry[0].publish(number + 1);
        self.head.publish(number + 1);
    }

    /// Reads one sample of its range, unless a later one has taken its place.
    pub fn get(&self, number: u64) -> Option<SampleWords> {
        let entry = &self.entries[number as usize % self.entries.len()];
        let stamp = entry[0].observe();
        let words = std::array::from_fn(|index| entry[1 + index].get());
        W::fence(Acquire);
        (stamp == number + 1 && entry[0].get() == stamp).then(|| SampleWords::unpack(words))
    }

    /// Writes those of the `most` latest samples that are whole into `out`, a copy of the section.
    pub fn copy_to(&self, out: &mut [u64], most: usize) {
        let range = self.range();
        out.fill(0);
        out[0] = range.end;
        for number in range.rev().take(most) {
            if let Some(sample) = self.get(number) {
                let at = SampleRing::words(number as usize % self.entries.len());
                out[at] = number + 1;
                out[at + 1..][..PAYLOAD].copy_from_slice(&sample.pack());
            }
        }
    }
}
