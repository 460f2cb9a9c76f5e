//! The ops that C holds, as checked integers: one that is stale or made up finds nothing.
//!
//! An op in flight has a slot of its communicator's ring to itself. So it also has the entry with
//! that index in the communicator's table, and takes it with no lock and no atomic exchange.
//! Tables are reused but never freed, which keeps a handle safe after its communicator is gone.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use collscope_profiler::ActiveOp;

// From the lowest bit: traced, live, the entry, the table, and how often the entry has been used.
const LIVE: u64 = 1 << 1;
const ENTRY_SHIFT: u32 = 2;
const TABLE_SHIFT: u32 = ENTRY_SHIFT + 24;
const USES_SHIFT: u32 = TABLE_SHIFT + 14;
const MOST_TABLES: usize = 1 << (USES_SHIFT - TABLE_SHIFT);
const OP_WORDS: usize = size_of::<ActiveOp>() / size_of::<usize>();

static TABLES: [Table; MOST_TABLES] =
    [const { Table { entries: OnceLock::new(), is_taken: AtomicBool::new(false) } }; MOST_TABLES];

struct Table {
    entries: OnceLock<Box<[Entry]>>,
    is_taken: AtomicBool,
}

struct Entry {
    /// The handle last given out, without `LIVE` once its op has ended.
    handle: AtomicU64,
    op: UnsafeCell<MaybeUninit<ActiveOp>>,
}

// SAFETY: only the thread that holds the op's slot, or its handle, touches `op`.
unsafe impl Sync for Entry {}

/// One communicator's table.
pub struct Handles {
    number: usize,
    entries: &'static [Entry],
}

impl Handles {
    /// `None` if too many communicators are alive.
    pub fn new(ring_size: usize) -> Option<Self> {
        // SAFETY: zeros are a valid entry. Pages that no op touches cost nothing.
        let allocate = || unsafe { Box::<[Entry]>::new_zeroed_slice(ring_size).assume_init() };
        TABLES.iter().enumerate().find_map(|(number, table)| {
            if table.is_taken.load(Relaxed) || table.is_taken.swap(true, Acquire) {
                return None;
            }
            let taken = Self { number, entries: table.entries.get_or_init(allocate) };
            // An op may outlive its communicator.
            let is_free = |entry: &Entry| entry.handle.load(Acquire) & LIVE == 0;
            (taken.entries.len() >= ring_size && taken.entries.iter().all(is_free)).then_some(taken)
        })
    }

    /// Gives 0 for an op that is not recorded.
    #[inline(always)]
    pub fn insert(&self, op: ActiveOp) -> u64 {
        let place = op.ring_index().and_then(|index| Some((index, self.entries.get(index)?)));
        let Some((index, entry)) = place else {
            std::hint::cold_path();
            op.abandon();
            return 0;
        };
        let uses = (entry.handle.load(Relaxed) >> USES_SHIFT) + 1;
        let place = (self.number as u64) << TABLE_SHIFT | (index as u64) << ENTRY_SHIFT;
        let handle = uses << USES_SHIFT | place | LIVE | u64::from(op.is_traced());
        // SAFETY: the op that had this slot before left the entry before it let go of the slot.
        unsafe { (*entry.op.get()).write(op) };
        entry.handle.store(handle, Release);
        handle
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        TABLES[self.number].is_taken.store(false, Release);
    }
}

#[inline(always)]
fn entry_of(handle: u64) -> Option<&'static Entry> {
    let table = TABLES[(handle >> TABLE_SHIFT) as usize % MOST_TABLES].entries.get()?;
    let entry = table.get(((handle % (1 << TABLE_SHIFT)) >> ENTRY_SHIFT) as usize)?;
    (handle & LIVE != 0 && entry.handle.load(Acquire) == handle).then_some(entry)
}

/// # Safety
/// No other thread uses this handle meanwhile, and nor does `call`.
#[inline(always)]
pub unsafe fn with_op<T>(handle: u64, call: impl FnOnce(&mut ActiveOp) -> T) -> Option<T> {
    // SAFETY: a live entry holds an op, which the caller has to itself.
    entry_of(handle).map(|entry| call(unsafe { (*entry.op.get()).assume_init_mut() }))
}

/// # Safety
/// No other thread uses this handle meanwhile.
#[inline(always)]
pub unsafe fn take_op(handle: u64) -> Option<ActiveOp> {
    let entry = entry_of(handle)?;
    // Word by word, as it was written: a wider load would stall until both its stores are done.
    let words = entry.op.get().cast::<MaybeUninit<usize>>();
    // SAFETY: a live entry holds an op, which is this many words, and is not live afterwards.
    let op = unsafe {
        let words = std::array::from_fn(|at| words.add(at).read_volatile());
        std::mem::transmute::<[MaybeUninit<usize>; OP_WORDS], ActiveOp>(words)
    };
    entry.handle.store(handle & !LIVE, Release);
    Some(op)
}
