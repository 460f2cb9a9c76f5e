//! Keeps the exact counts and the histograms. Rows are found under the communicator's lock, and
//! samples are added under the recorder's.

use std::sync::atomic::AtomicU64;

use collscope_model::{OpKind, SizeClass};
use collscope_record::layout::{
    BUCKET_PAGE_WORDS, CommView, LatencyBlock, Overlay, RowBlock, SiteBlock, Wire, bucket_of,
    row_index,
};

use super::{Block, Store};

/// What one sample measured, in nanoseconds.
pub(crate) struct Measured {
    pub bytes: u64,
    pub queued: u64,
    pub running: u64,
    pub phases: Option<[Option<u64>; 3]>,
}

/// Where an op was counted.
#[derive(Clone, Copy)]
pub(crate) struct Counted<'a> {
    pub row: &'a RowBlock,
    pub site: Option<&'a SiteBlock>,
    pub bytes: u64,
}

/// Counts an op in its row, and at its call site if it has one.
#[inline(always)]
pub(crate) fn count<'a>(
    store: impl Fn() -> Option<&'a Store>,
    view: &CommView<'a>,
    kind: OpKind,
    bytes: u64,
    [algo, site]: [u16; 2],
) -> Counted<'a> {
    let first = &view.rows[row_index(kind, SizeClass::of(bytes))];
    // Without room the op is still counted, under another algorithm.
    let row = block_of(&store, first, u64::from(algo) + 1).unwrap_or(first);
    row.ops.add(1);
    row.bytes.add(bytes);
    let first = view.sites.get(SiteBlock::head(site, kind)).filter(|_| site != 0);
    let site = first.and_then(|first| block_of(&store, first, SiteBlock::key(site, algo, kind)));
    site.inspect(|site| site.ops.add(1));
    Counted { row, site, bytes }
}

/// A block in a list: it has the size of a row, and starts with its key and the next one's offset.
pub(super) trait Listed: Overlay {
    fn key_and_next(&self) -> [&AtomicU64; 2];
}

const _: () = assert!(SiteBlock::WORDS == RowBlock::WORDS);

impl Listed for RowBlock {
    #[inline(always)]
    fn key_and_next(&self) -> [&AtomicU64; 2] {
        [&self.algo, &self.next]
    }
}

impl Listed for SiteBlock {
    #[inline(always)]
    fn key_and_next(&self) -> [&AtomicU64; 2] {
        [&self.key, &self.next]
    }
}

/// The block with this key among those that hang from `first`. `None` if there is no room for it.
#[inline(always)]
fn block_of<'a, T: Listed>(
    store: impl FnOnce() -> Option<&'a Store>,
    first: &'a T,
    key: u64,
) -> Option<&'a T> {
    if first.key_and_next()[0].get() == key { Some(first) } else { find(store(), first, key) }
}

#[cold]
pub(super) fn find<'a, T: Listed>(
    store: Option<&'a Store>,
    mut block: &'a T,
    key: u64,
) -> Option<&'a T> {
    loop {
        let [own, next] = block.key_and_next();
        if own.get() == 0 {
            own.publish(key);
        }
        if own.get() == key {
            return Some(block);
        }
        block = T::over(follow(store?, next, Block::Row)?)?;
    }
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
    page.get(bucket % BUCKET_PAGE_WORDS)?.add(1);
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
