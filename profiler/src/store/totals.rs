//! Keeps the exact counts and the histograms. Rows are found under the communicator's lock, and
//! samples are added under the recorder's.

use std::sync::atomic::AtomicU64;

use collscope_record::layout::{
    BUCKET_PAGE_WORDS, CommView, LatencyBlock, Overlay, RowBlock, Wire, bucket_of,
};

use super::{Block, Store};

/// What one sample measured, in nanoseconds.
pub(crate) struct Measured {
    pub bytes: u64,
    pub queued: u64,
    pub running: u64,
    pub phases: Option<[Option<u64>; 3]>,
}

/// The row of an algorithm among those that hang from `first`.
#[inline(always)]
pub(crate) fn row_of<'a>(
    store: impl FnOnce() -> Option<&'a Store>,
    first: &'a RowBlock,
    algo: u16,
) -> &'a RowBlock {
    let key = u64::from(algo) + 1;
    if first.algo.get() == key { first } else { find_row(store(), first, key) }
}

#[cold]
fn find_row<'a>(store: Option<&'a Store>, first: &'a RowBlock, key: u64) -> &'a RowBlock {
    let mut row = first;
    while row.algo.get() != key {
        if row.algo.get() == 0 {
            row.algo.publish(key);
            break;
        }
        // Without room the op is still counted, under another algorithm.
        let next = store.and_then(|store| follow(store, &row.next, Block::Row));
        let Some(next) = next.and_then(RowBlock::over) else { return first };
        row = next;
    }
    row
}

/// The block that a word points to, which is added if there is none.
#[inline(always)]
fn follow<'a>(store: &'a Store, pointer: &AtomicU64, block: Block) -> Option<&'a [AtomicU64]> {
    if pointer.get() == 0 {
        pointer.publish(store.take_block(block)?);
    }
    store.words.get(pointer.get() as usize..)
}

/// Adds a sample to a row. `None` if there was no room for it.
#[inline(always)]
pub(crate) fn add_sample(store: &Store, row: &RowBlock, sample: &Measured) -> Option<()> {
    let latency = LatencyBlock::over(follow(store, &row.latency, Block::Latency)?)?;
    let bucket = bucket_of(sample.running);
    let page = follow(store, &latency.pages[bucket / BUCKET_PAGE_WORDS], Block::Page)?;
    page[bucket % BUCKET_PAGE_WORDS].add(1);
    let count = latency.count.get();
    latency.min.set(if count == 0 {
        sample.running
    } else {
        latency.min.get().min(sample.running)
    });
    latency.max.set(latency.max.get().max(sample.running));
    latency.bytes.add(sample.bytes);
    latency.running.add(sample.running);
    latency.queued.add(sample.queued);
    for (index, time) in sample.phases.iter().flatten().enumerate() {
        if let Some(ns) = *time {
            latency.phases[index].add(ns);
            latency.phases_seen.set(latency.phases_seen.get() | 1 << index);
        }
    }
    latency.count.publish(count + 1);
    Some(())
}

/// Frees the blocks of a communicator whose section is about to be reused.
pub(super) fn give_back_blocks(store: &Store, section: &[AtomicU64]) {
    let image = store.image();
    let free_latency = |row: &RowBlock| {
        let Some(latency) = image.at::<LatencyBlock>(row.latency.get()) else { return };
        let pages = latency.pages.iter().map(Wire::get).filter(|&page| page != 0);
        pages.for_each(|page| store.give_back(Block::Page, page));
        store.give_back(Block::Latency, row.latency.get());
    };
    for first in CommView::new(section).iter().flat_map(|view| view.rows) {
        free_latency(first);
        let mut at = first.next.get();
        while let Some(row) = image.at::<RowBlock>(at) {
            free_latency(row);
            let next = row.next.get();
            store.give_back(Block::Row, at);
            at = next;
        }
    }
}
