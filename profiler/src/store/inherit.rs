//! Adds the totals of a destroyed communicator to those of another, and frees their blocks.

use std::sync::atomic::AtomicU64;

use collscope_record::layout::{
    BUCKET_PAGE_WORDS, CommView, LatencyBlock, Overlay, RowBlock, SiteBlock, Wire,
};

use super::totals::{Listed, find};
use super::{Block, Store};

/// Without an heir the totals are dropped.
pub(super) fn hand_over(store: &Store, from: &CommView<'_>, heir: Option<&CommView<'_>>) {
    for (at, first) in from.rows.iter().enumerate() {
        let heirs_first = heir.map(|heir| &heir.rows[at]);
        drain(store, first, |row: &RowBlock| {
            // Without room the ops are still counted, under another algorithm.
            let sum = heirs_first.map(|it| find(Some(store), it, row.algo.get()).unwrap_or(it));
            if let Some(sum) = sum {
                add(row_counts(sum), row_counts(row));
            }
            move_latency(store, &row.latency, sum.map(|sum| &sum.latency));
        });
    }
    for (at, first) in from.sites.iter().enumerate() {
        drain(store, first, |site: &SiteBlock| {
            let first = heir.and_then(|heir| heir.sites.get(at));
            if let Some(sum) = first.and_then(|first| find(Some(store), first, site.key.get())) {
                add([&sum.ops, &sum.running, &sum.timed], [&site.ops, &site.running, &site.timed]);
            }
        });
    }
}

fn row_counts(row: &RowBlock) -> [&AtomicU64; 5] {
    [&row.ops, &row.bytes, &row.samples, &row.forced, &row.dropped]
}

fn add<'a>(
    sums: impl IntoIterator<Item = &'a AtomicU64>,
    parts: impl IntoIterator<Item = &'a AtomicU64>,
) {
    sums.into_iter().zip(parts).for_each(|(sum, part)| sum.add(part.get()));
}

/// Visits the blocks of a list, and frees those after the first.
fn drain<T: Listed>(store: &Store, first: &T, mut visit: impl FnMut(&T)) {
    let (mut next, mut at) = (Some(first), 0);
    while let Some(block) = next.filter(|block| block.key_and_next()[0].get() != 0) {
        visit(block);
        let visited = std::mem::replace(&mut at, block.key_and_next()[1].get());
        store.give_back(Block::Row, visited);
        next = store.image().at(at);
    }
}

/// Moves a block to a place that has none. Else gives both, and the caller frees the first.
fn move_block<'a>(
    store: &'a Store,
    from: &AtomicU64,
    to: Option<&AtomicU64>,
) -> Option<(&'a [AtomicU64], Option<&'a [AtomicU64]>)> {
    let part = store.image().from(from.get())?;
    if let Some(empty) = to.filter(|to| to.get() == 0) {
        empty.publish(from.get());
        return None;
    }
    Some((part, to.and_then(|to| store.image().from(to.get()))))
}

fn move_latency(store: &Store, from: &AtomicU64, to: Option<&AtomicU64>) {
    let Some((part, sum)) = move_block(store, from, to) else { return };
    let (Some(part), sum) = (LatencyBlock::over(part), sum.and_then(LatencyBlock::over)) else {
        return;
    };
    for (at, page) in part.pages.iter().enumerate() {
        if let Some((counts, sums)) = move_block(store, page, sum.map(|sum| &sum.pages[at])) {
            add(sums.into_iter().flatten().take(BUCKET_PAGE_WORDS), counts);
            store.give_back(Block::Page, page.get());
        }
    }
    if let Some(sum) = sum.filter(|_| part.count.get() > 0) {
        let least = if sum.count.get() == 0 { u64::MAX } else { sum.min.get() };
        sum.min.set(least.min(part.min.get()));
        sum.max.set(sum.max.get().max(part.max.get()));
        sum.phases_seen.set(sum.phases_seen.get() | part.phases_seen.get());
        add(&sum.phases, &part.phases);
        add([&sum.bytes, &sum.running, &sum.queued], [&part.bytes, &part.running, &part.queued]);
        sum.count.publish(sum.count.get() + part.count.get());
    }
    store.give_back(Block::Latency, from.get());
}
