//! The host's side of the op log, through which a GPU says what it ran and when.
//!
//! `kernels/log.cuh` writes it. Entries are numbered by a counter on the device, so a graph's
//! replays get new ones although their arguments never change. The order of ops is kept for much
//! longer than their times: a lost time is one dropped sample, but a lost op would leave this
//! rank numbering its ops differently from its peers.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::GpuError;
use super::driver::{Mapped, Stream, call};

const ORDER_ENTRIES: u64 = 1 << 16;
const STAMP_ENTRIES: u64 = 1 << 12;
const SITE_BITS: u32 = 20;
pub(super) const TIME_BITS: u32 = 48;

/// The ops that can be in flight at once. Sites below this are their slots.
pub(super) const SLOTS: u32 = 1 << 14;
/// Sites from [`SLOTS`] up to this are captured ops.
pub(super) const SITES: u32 = 1 << SITE_BITS;
/// Launches that are this many apart share the cell that holds their entry's number.
const CELLS: u64 = 2 * SLOTS as u64;

/// The words of an entry.
#[derive(Clone, Copy)]
pub(super) enum Stamp {
    Start,
    CtrlStart,
    CtrlEnd,
    DataStart,
    DataEnd,
    End,
    PushStart,
    PushEnd,
}

/// A word of a ring, as the reader of one entry finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Word<T> {
    Unwritten,
    Written(T),
    Overwritten,
}

impl<T> Word<T> {
    /// Compares the lap in a word, of which `bits` are kept, with that of the entry.
    fn of(value: T, lap: u64, entry_lap: u64, bits: u32) -> Self {
        match (lap.wrapping_sub(entry_lap + 1) << (64 - bits)) as i64 {
            ..0 => Self::Unwritten,
            0 => Self::Written(value),
            _ => Self::Overwritten,
        }
    }

    pub fn value(self) -> Option<T> {
        if let Self::Written(value) = self { Some(value) } else { None }
    }
}

/// Where a kernel that stamps itself must report. It is `Report` in `log.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Report {
    rings: u64,
    counter: u64,
    entry: u64,
    site: u64,
}

#[repr(C)]
struct Rings {
    order: [AtomicU32; ORDER_ENTRIES as usize],
    stamps: [[AtomicU64; 8]; STAMP_ENTRIES as usize],
    /// The stream writes an op's token to its slot's mark when the op is done.
    marks: [AtomicU32; SLOTS as usize],
}

/// One timer's memory.
#[derive(Clone)]
pub(super) struct Log {
    rings: Mapped<Rings>,
    /// On the device: the counter, then the cells.
    counter: u64,
}

impl Log {
    pub fn new() -> Result<Self, GpuError> {
        let mut counter = 0;
        // SAFETY: the pointer is valid, and the rings are made of atomics.
        unsafe {
            call!(cuMemAlloc_v2(&mut counter, 8 * (1 + CELLS as usize)))?;
            Ok(Self { rings: Mapped::new()?, counter })
        }
    }

    /// Empties it. Nothing may be writing to it.
    pub fn reset(&self, stream: Stream) -> Result<(), GpuError> {
        self.rings.order.iter().chain(&self.rings.marks).for_each(|word| word.store(0, Relaxed));
        self.rings.stamps.as_flattened().iter().for_each(|word| word.store(0, Relaxed));
        // SAFETY: the counter is ours.
        unsafe { call!(cuMemsetD8Async(self.counter, 0, 8, stream.raw()))? };
        stream.synchronize()
    }

    pub fn report(&self, site: u32) -> Report {
        let captured = site.checked_sub(SLOTS);
        let cell = captured.map_or(site, |number| SLOTS + number % SLOTS);
        Report {
            rings: self.rings.address_of(&self.rings.order),
            counter: self.counter,
            entry: self.counter + 8 * (1 + u64::from(cell)),
            site: site.into(),
        }
    }

    pub fn mark_address(&self, slot: u32) -> u64 {
        self.rings.address_of(&self.rings.marks[slot as usize])
    }

    pub fn mark(&self, slot: u32) -> u32 {
        self.rings.marks[slot as usize].load(Acquire)
    }

    /// The site that opened an entry.
    pub fn site(&self, entry: u64) -> Word<u32> {
        let word = self.rings.order[(entry % ORDER_ENTRIES) as usize].load(Acquire);
        Word::of(word % SITES, (word >> SITE_BITS).into(), entry / ORDER_ENTRIES, 32 - SITE_BITS)
    }

    /// The low [`TIME_BITS`] of the GPU's clock.
    pub fn stamp(&self, entry: u64, stamp: Stamp) -> Word<u64> {
        let word =
            self.rings.stamps[(entry % STAMP_ENTRIES) as usize][stamp as usize].load(Acquire);
        Word::of(word % (1 << TIME_BITS), word >> TIME_BITS, entry / STAMP_ENTRIES, 64 - TIME_BITS)
    }
}

/// The time from one stamp to another, across a wrap of their bits.
pub(super) fn between(from: u64, to: u64) -> i64 {
    (to.wrapping_sub(from) << (64 - TIME_BITS)) as i64 >> (64 - TIME_BITS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn laps_compare_across_their_wrap() {
        let seen = |lap, entry_lap| Word::of((), lap, entry_lap, 12);
        assert_eq!([0, 1, 2].map(|lap| seen(lap, 0)), [4095, 0, 1].map(|lap| seen(lap, 4095)));
        assert_eq!(seen(0, 0), Word::Unwritten);
        assert_eq!(seen(1, 0), Word::Written(()));
        assert_eq!(seen(2, 0), Word::Overwritten);
    }

    #[test]
    fn durations_hold_across_the_clocks_wrap() {
        assert_eq!(between((1 << TIME_BITS) - 3, 4), 7);
        assert_eq!(between(4, (1 << TIME_BITS) - 3), -7);
    }
}
