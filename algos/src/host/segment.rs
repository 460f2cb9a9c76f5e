//! The shared memory of one communicator. All of it starts as zeros.
//!
//! ```text
//! | Common | Member x n | Channel x n x n | outbox x n | pipe x n x n |
//! ```
//!
//! An outbox is the ring of slots where a rank posts its part of each step of a collective, for
//! any rank to read. A pipe is a smaller ring, for the sends from one rank to another.

use std::ops::Deref;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32, AtomicU64};

use memmap2::MmapRaw;

use super::arena::Arena;
use super::simd::Span;
use super::sys::{self, PAGE};
use super::wait::Bell;
use crate::Error;

pub const OUTBOX_SLOTS: u64 = 8;
pub const PIPE_SLOTS: u64 = 4;
pub const LINE: usize = 64;

/// Keeps a value to itself in the cache. Lines are fetched in pairs.
#[repr(C, align(128))]
pub struct Apart<T>(T);

impl<T> Deref for Apart<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// The ticket of the first op that cannot finish, if there is one. It only ever falls.
#[repr(transparent)]
pub struct Cutoff(AtomicU64);

impl Cutoff {
    pub fn lower_to(&self, ticket: u64) {
        self.0.fetch_max(!ticket, SeqCst);
    }

    #[inline]
    pub fn excludes(&self, ticket: u64) -> bool {
        self.0.load(SeqCst) >= !ticket
    }
}

/// Keeps one rank's ops of one kind in order: each takes a ticket and waits for its turn.
#[repr(C)]
pub struct Lane {
    pub issued: AtomicU64,
    pub finished: AtomicU64,
    /// The steps that this rank is done with. On a sender's lane, those that it has posted.
    pub steps: AtomicU64,
    /// On a receiver's lane, one more than the first step of the last message that it accepted.
    pub accepted: AtomicU64,
}

#[repr(C, align(128))]
pub struct Common {
    pub cutoff: Cutoff,
    /// One more than the rank whose `cause` came first.
    pub first_cause: AtomicU32,
    departed: AtomicU32,
}

/// What one rank tells the others.
#[repr(C)]
pub struct Member {
    /// Rung whenever this rank advances anything that another may wait for.
    pub bell: Apart<Bell>,
    pub collectives: Apart<Lane>,
    /// When a waiting op last showed that it is not frozen, in microseconds.
    pub heartbeat: AtomicU64,
    pub joined: AtomicBool,
    pub closed: AtomicBool,
    /// It has seen a failure, and will issue nothing more.
    pub stopped: AtomicBool,
    pub cause: Cause,
}

/// An error. Each rank has its own, so that dying while writing one harms nobody.
#[repr(C)]
pub struct Cause {
    pub ranks: AtomicU64,
    pub code: AtomicI32,
    pub len: AtomicU32,
    pub text: [AtomicU8; 1600],
}

/// The sends from one rank to another.
#[repr(C)]
pub struct Channel {
    pub sends: Apart<Lane>,
    pub receives: Apart<Lane>,
    pub cutoff: Cutoff,
}

/// The start of a slot.
#[repr(C)]
pub struct Header {
    /// One more than the step that the slot holds. Written last.
    pub stamp: AtomicU64,
    /// In an op's first step, its [`Signature`](super::Signature).
    pub signature: AtomicU64,
}

/// A header and the data after it.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub header: &'a Header,
    /// All that follows the header.
    body: Span,
}

impl Slot<'_> {
    /// The bytes that travel in the header's own cache line.
    pub const INLINE: usize = LINE - size_of::<Header>();

    /// The data of a slot that holds `bytes`. If they need more lines, they start on one.
    #[inline]
    pub fn data(self, bytes: usize) -> Span {
        self.body.part(if bytes <= Self::INLINE { 0 } else { Self::INLINE }, bytes)
    }
}

#[derive(Clone, Copy)]
struct Layout {
    size: usize,
    slot_bytes: usize,
    pipe_slot_bytes: usize,
    channels: usize,
    outboxes: usize,
    pipes: usize,
    end: usize,
}

impl Layout {
    fn of(size: usize) -> Self {
        // With more ranks a slot is cut into more pieces, and a step costs more.
        let slot_bytes = if size <= 2 { 32 << 10 } else { 64 << 10 };
        // Pipes grow with the square of the ranks.
        let pipe_slot_bytes = ((256 << 10) / size.next_power_of_two()).min(32 << 10);
        let channels = size_of::<Common>() + size * size_of::<Member>();
        let outboxes = channels + size * size * size_of::<Channel>();
        let pipes = outboxes + size * OUTBOX_SLOTS as usize * Self::stride(slot_bytes);
        let end = pipes + size * size * PIPE_SLOTS as usize * Self::stride(pipe_slot_bytes);
        let end = end.next_multiple_of(PAGE);
        Self { size, slot_bytes, pipe_slot_bytes, channels, outboxes, pipes, end }
    }

    #[inline]
    fn stride(slot_bytes: usize) -> usize {
        slot_bytes + 2 * LINE
    }
}

pub struct Segment {
    mapping: MmapRaw,
    offset: u64,
    layout: Layout,
}

impl Segment {
    /// Sets aside room for a communicator of `size` ranks, and returns its offset.
    pub fn reserve(arena: &Arena, size: usize) -> Result<u64, Error> {
        arena.reserve_segment(Layout::of(size).end)
    }

    pub fn map(arena: &Arena, offset: u64, size: usize) -> Result<Self, Error> {
        let layout = Layout::of(size);
        Ok(Self { mapping: arena.file.map(offset, layout.end)?, offset, layout })
    }

    /// Called once by each rank. The last frees the memory, since the file may live on.
    pub fn depart(&self, arena: &Arena) {
        if self.common().departed.fetch_add(1, AcqRel) as usize + 1 == self.layout.size {
            // At worst the pages stay until the file is closed.
            let _ = sys::discard(arena.file.fd(), self.offset, self.layout.end);
        }
    }

    /// The most data in a slot of an outbox.
    #[inline]
    pub fn slot_bytes(&self) -> usize {
        self.layout.slot_bytes
    }

    /// The most data in a slot of a pipe.
    pub fn pipe_slot_bytes(&self) -> usize {
        self.layout.pipe_slot_bytes
    }

    #[inline]
    pub fn common(&self) -> &Common {
        self.at(0)
    }

    #[inline]
    pub fn member(&self, rank: usize) -> &Member {
        assert!(rank < self.layout.size);
        self.at(size_of::<Common>() + rank * size_of::<Member>())
    }

    pub fn channel(&self, from: usize, to: usize) -> &Channel {
        self.at(self.layout.channels + self.pair(from, to) * size_of::<Channel>())
    }

    #[inline]
    pub fn outbox(&self, rank: usize, step: u64) -> Slot<'_> {
        assert!(rank < self.layout.size);
        let index = rank * OUTBOX_SLOTS as usize + (step % OUTBOX_SLOTS) as usize;
        self.slot(self.layout.outboxes, index, self.layout.slot_bytes)
    }

    pub fn pipe(&self, from: usize, to: usize, step: u64) -> Slot<'_> {
        let index = self.pair(from, to) * PIPE_SLOTS as usize + (step % PIPE_SLOTS) as usize;
        self.slot(self.layout.pipes, index, self.layout.pipe_slot_bytes)
    }

    /// Whether any rank has reported a failure.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.common().first_cause.load(Relaxed) != 0
    }

    fn pair(&self, from: usize, to: usize) -> usize {
        assert!(from.max(to) < self.layout.size);
        from * self.layout.size + to
    }

    #[inline]
    fn slot(&self, ring: usize, index: usize, bytes: usize) -> Slot<'_> {
        let offset = ring + index * Layout::stride(bytes);
        let body = self.mapping.as_mut_ptr().wrapping_add(offset + size_of::<Header>());
        // SAFETY: it is within the slot, and stamps and releases give each rank its turn.
        Slot { header: self.at(offset), body: unsafe { Span::new(body, Slot::INLINE + bytes) } }
    }

    #[inline]
    fn at<T>(&self, offset: usize) -> &T {
        // SAFETY: the callers above give the aligned offset that the layout has for a `T`. Each
        // such type holds only atomics, for which zeros are a value.
        unsafe { &*self.mapping.as_mut_ptr().add(offset).cast() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_is_aligned_and_64_ranks_stay_near_100_mib() {
        for size in 1..=64 {
            let Layout { channels, outboxes, pipes, end, .. } = Layout::of(size);
            assert_eq!([channels % 128, outboxes % 128, pipes % 128], [0; 3]);
            assert!(end < 104 << 20, "{size} ranks: {end}");
        }
    }
}
