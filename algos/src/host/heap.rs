//! The allocator of buffers that peers can reach.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use collscope_model::text;
use memmap2::MmapRaw;
use parking_lot::Mutex;

use super::arena::Arena;
use super::sys;
use crate::Error;
use crate::memory::Memory;

/// This rank's part of the arena. Offsets are from its start.
pub struct Heap {
    start: u64,
    page: usize,
    used: AtomicBool,
    state: Mutex<State>,
}

struct State {
    /// The lengths of the free ranges, by offset.
    free: BTreeMap<u64, u64>,
    /// The blocks that peers can reach, by address.
    shared: BTreeMap<usize, Extent>,
}

#[derive(Clone, Copy)]
struct Extent {
    offset: u64,
    bytes: usize,
}

/// Where a buffer lies in the heap.
#[derive(Clone, Copy)]
pub struct Located {
    pub offset: u64,
    /// It shares no page with other data, so it can be [`withdraw`](Heap::withdraw)n.
    pub own_pages: bool,
}

impl Heap {
    pub fn new(start: u64, len: u64) -> Self {
        let state = State { free: BTreeMap::from([(0, len)]), shared: BTreeMap::new() };
        Self {
            start,
            page: sys::page_size(),
            used: AtomicBool::new(false),
            state: Mutex::new(state),
        }
    }

    /// Whether nothing was ever allocated, which spares an op the search.
    #[inline]
    pub fn is_unused(&self) -> bool {
        !self.used.load(Relaxed)
    }

    /// Finds a range of addresses, if it lies in one block.
    pub fn locate(&self, start: *const u8, bytes: usize) -> Option<Located> {
        let (base, extent) = self.state.lock().block_at(start.addr())?;
        let (from, to) = (start.addr() - base, start.addr() - base + bytes);
        let on_boundary = |at: usize| at & (self.page - 1) == 0;
        let own_pages = on_boundary(from) && (on_boundary(to) || to == extent.bytes);
        (to <= extent.bytes).then_some(Located { offset: extent.offset + from as u64, own_pages })
    }

    /// Takes a buffer out of the peers' reach for good, keeping its address and contents. After a
    /// failed op, a peer that was frozen may yet wake and write to where it was.
    ///
    /// # Safety
    ///
    /// The buffer must have its own pages, and no other thread may be using it.
    pub unsafe fn withdraw(&self, start: *mut u8, bytes: usize) {
        let mut state = self.state.lock();
        if let Some((base, _)) = state.block_at(start.addr()) {
            state.shared.remove(&base);
        }
        drop(state);
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { sys::make_private(start, bytes.next_multiple_of(self.page)) } {
            log::warn!("a peer may still write to the output of the op that failed: {error}");
        }
    }
}

impl State {
    fn block_at(&self, address: usize) -> Option<(usize, Extent)> {
        let (&base, &extent) = self.shared.range(..=address).next_back()?;
        (address - base < extent.bytes).then_some((base, extent))
    }

    fn take(&mut self, len: u64) -> Option<u64> {
        let (&offset, &free) = self.free.iter().find(|&(_, &free)| free >= len)?;
        self.free.remove(&offset);
        if free > len {
            self.free.insert(offset + len, free - len);
        }
        Some(offset)
    }

    fn give_back(&mut self, offset: u64, len: u64) {
        let len = len + self.free.remove(&(offset + len)).unwrap_or(0);
        match self.free.range_mut(..offset).next_back() {
            Some((&before, free)) if before + *free == offset => *free += len,
            _ => drop(self.free.insert(offset, len)),
        }
    }
}

/// One allocation.
pub struct Block {
    arena: Arc<Arena>,
    mapping: MmapRaw,
    offset: u64,
}

impl Block {
    pub fn new(arena: &Arc<Arena>, bytes: usize) -> Result<Self, Error> {
        let refuse =
            |cause| Error::system(&format!("allocate {}", text::bytes(bytes as u64)), cause);
        // Pages come only when touched, so nothing else would refuse before the OOM killer.
        let total = sys::total_memory();
        if bytes as u64 > total {
            return Err(refuse(format!("the machine has {}", text::bytes(total))));
        }
        let heap = &arena.heap;
        let len = bytes.max(1).next_multiple_of(heap.page);
        let mut state = heap.state.lock();
        let offset =
            state.take(len as u64).ok_or_else(|| refuse("the shared heap is full".into()))?;
        let mapping = arena.file.map(heap.start + offset, len);
        let mapping = mapping.inspect_err(|_| state.give_back(offset, len as u64))?;
        state.shared.insert(mapping.as_ptr().addr(), Extent { offset, bytes });
        heap.used.store(true, Relaxed);
        Ok(Self { arena: arena.clone(), mapping, offset })
    }
}

impl Memory for Block {
    fn address(&self) -> u64 {
        self.mapping.as_mut_ptr().expose_provenance() as u64
    }

    fn on_host(&self) -> bool {
        true
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Arena { file, heap, .. } = &*self.arena;
        if file.is_inherited() {
            return;
        }
        let zeroed = sys::discard(file.fd(), heap.start + self.offset, self.mapping.len()).is_ok();
        let mut state = heap.state.lock();
        // A block that was withdrawn is no longer listed, and its range is never used again.
        if state.shared.remove(&self.mapping.as_ptr().addr()).is_some() && zeroed {
            state.give_back(self.offset, self.mapping.len() as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_merge_in_any_order() {
        for order in [[0, 1, 2], [2, 1, 0], [0, 2, 1], [1, 0, 2]] {
            let mut state = Heap::new(0, 35).state.into_inner();
            let offsets = [10, 10, 10].map(|len| state.take(len).unwrap());
            assert_eq!(state.take(10), None);
            order.into_iter().for_each(|index| state.give_back(offsets[index], 10));
            assert_eq!(state.free, BTreeMap::from([(0, 35)]));
        }
    }
}
