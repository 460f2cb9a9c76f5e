//! What only a traced op has. It lies beside the op's slot, so that the handle stays small.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64};

use collscope_record::layout::{OpSlot, PhaseTicks, RowBlock, SiteBlock, Wire};
use memmap2::{MmapOptions, MmapRaw};

use super::CommState;
use crate::Phase;
use crate::store::totals::Counted;

/// Only the op that holds the slot uses it.
#[repr(C, align(64))]
pub(crate) struct Trace {
    row: AtomicPtr<RowBlock>,
    site: AtomicPtr<SiteBlock>,
    pub sample_count: AtomicU64,
    pub bytes: AtomicU64,
    pub recv_count: AtomicU64,
    /// The fields of `PhaseTicks`. While a phase is open, the second is when it was entered.
    phases: [[AtomicU64; 3]; 3],
}

impl Trace {
    #[inline]
    pub fn begin(&self, counted: Counted<'_>, sample_count: u64, recv_count: u64) {
        let Counted { row, site, bytes } = counted;
        self.row.store(std::ptr::from_ref(row).cast_mut(), Relaxed);
        self.site.store(site.map_or(std::ptr::null(), std::ptr::from_ref).cast_mut(), Relaxed);
        self.sample_count.set(sample_count);
        self.bytes.set(bytes);
        self.recv_count.set(recv_count);
    }

    #[inline]
    pub fn row(&self) -> Option<&RowBlock> {
        // SAFETY: it is null or a row of the communicator that owns `self`.
        unsafe { self.row.load(Relaxed).as_ref() }
    }

    #[inline]
    pub fn site(&self) -> Option<&SiteBlock> {
        // SAFETY: as for the row.
        unsafe { self.site.load(Relaxed).as_ref() }
    }

    pub fn clear_phases(&self) {
        self.phases.as_flattened().iter().for_each(|word| word.set(0));
    }

    pub fn enter(&self, phase: Phase, now: u64) {
        let [first, last, _] = &self.phases[phase as usize];
        if first.get() == 0 {
            first.set(now);
        }
        last.set(now);
    }

    pub fn leave(&self, phase: Phase, now: u64) {
        let [_, last, total] = &self.phases[phase as usize];
        total.add(now.saturating_sub(last.get()));
        last.set(now.max(last.get()));
    }

    pub fn phases(&self) -> [PhaseTicks; 3] {
        let read = |[first, last, total]: &[AtomicU64; 3]| PhaseTicks {
            first: first.get(),
            last: last.get(),
            total: total.get(),
        };
        self.phases.each_ref().map(read)
    }
}

/// A `Trace` for each slot of a ring. Pages that no traced op touches cost nothing.
pub(crate) struct Traces(MmapRaw);

impl Traces {
    pub fn new(capacity: usize) -> Option<Self> {
        let map =
            MmapOptions::new().len(capacity * size_of::<Trace>()).no_reserve_swap().map_anon();
        map.ok().map(|map| Self(map.into()))
    }
}

impl CommState {
    /// # Panics
    /// If the slot is not one of its own.
    #[inline]
    pub fn trace_of(&self, slot: &OpSlot) -> &Trace {
        let map = &self.traces.0;
        // SAFETY: the mapping is aligned, and zeros are a valid `Trace`.
        let traces: &[Trace] = unsafe {
            std::slice::from_raw_parts(map.as_ptr().cast(), map.len() / size_of::<Trace>())
        };
        &traces[std::ptr::from_ref(slot).addr().wrapping_sub(self.view.slots.as_ptr().addr())
            / size_of::<OpSlot>()]
    }
}
