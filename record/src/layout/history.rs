//! A process's running totals at moments spread over its whole run.
//!
//! Each mark stands alone, so the writer may replace any of them and the reader sorts what it finds.
//!
//! ```text
//! ticks | step + 1, estimated << 63 | ops | ticks in ops | checksum
//! ```

use std::sync::atomic::AtomicU64;

use super::{Overlay, Wire};

/// The totals as an op ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MarkWords {
    /// When that was.
    pub ticks: u64,
    /// The step that began then, plus one; 0 if none did.
    pub step: u64,
    /// How many ops had ended.
    pub ops: u64,
    /// For how long the process had been in at least one.
    pub in_ops: u64,
    /// Some ops left their ring unseen, so `in_ops` is an estimate.
    pub estimated: bool,
}

/// The section. Its first mark is the latest.
#[repr(C)]
pub struct Marks([[AtomicU64; 5]; Self::CAPACITY]);

// SAFETY: `repr(C)`, and atomic words alone.
unsafe impl Overlay for Marks {}

impl Marks {
    /// How many it holds.
    pub const CAPACITY: usize = 2048;
    const ESTIMATED: u64 = 1 << 63;

    /// Never 0 for zeros, so an unused mark is not believed. Nor is one that is half written.
    fn checksum(words: &[u64]) -> u64 {
        words.iter().fold(1, |sum: u64, word| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    /// Replaces a mark. Only one thread at a time may.
    pub fn set(&self, index: usize, mark: &MarkWords) {
        let step = mark.step & !Self::ESTIMATED | (u64::from(mark.estimated) * Self::ESTIMATED);
        let words = [mark.ticks, step, mark.ops, mark.in_ops];
        let values = words.into_iter().chain([Self::checksum(&words)]);
        self.0[index].iter().zip(values).for_each(|(word, value)| word.set(value));
    }

    /// The marks, oldest first.
    pub fn read(&self) -> Vec<MarkWords> {
        let whole = self.0.iter().filter_map(|stored| {
            let [ticks, step, ops, in_ops, checksum] = stored.each_ref().map(Wire::get);
            let estimated = step & Self::ESTIMATED != 0;
            let mark = MarkWords { ticks, step: step & !Self::ESTIMATED, ops, in_ops, estimated };
            (Self::checksum(&[ticks, step, ops, in_ops]) == checksum).then_some(mark)
        });
        let mut marks: Vec<MarkWords> = whole.collect();
        marks.sort_unstable_by_key(|mark| (mark.ops, std::cmp::Reverse(mark.step)));
        marks.dedup_by_key(|mark| mark.ops);
        marks
    }
}
