//! The shared memory of one communicator. All of it starts as zeros.
//!
//! ```text
//! | Common | Member x n | Channel x n x n | outbox x n | areas x n | pipe x n x n |
//! ```
//!
//! An outbox is the ring of slots where a rank posts its part of each step of a collective, for
//! any rank to read. A pipe is a ring for the sends from one rank to another.
//!
//! Data that does not fit beside a slot's stamp goes in an area. After each use, a rank moves
//! on to the areas that it has just read. Their lines are then in its own cache, so each crosses
//! between cores once a use and not twice, which is what bounds the bandwidth.

use std::ops::Deref;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32, AtomicU64};

use memmap2::MmapRaw;

use super::arena::Arena;
use super::simd::Span;
use super::sys::{self, PAGE};
use super::wait::Bell;
use crate::Error;

pub const OUTBOX_SLOTS: u64 = 4;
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
pub struct Sequence {
    pub issued: AtomicU64,
    pub finished: AtomicU64,
    /// The steps that this rank is done with. On a sender's sequence, those that it has posted.
    pub steps: AtomicU64,
    /// On a receiver's sequence, one more than the first step of the last message that it accepted.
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
    pub collectives: Apart<Sequence>,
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
    pub sends: Apart<Sequence>,
    pub receives: Apart<Sequence>,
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

/// A header and its data.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub header: &'a Header,
    /// The rest of the header's cache line.
    pub inline: Span,
    area: Span,
}

impl Slot<'_> {
    pub const INLINE: usize = LINE - size_of::<Header>();

    /// The data of a slot that holds `bytes`.
    #[inline]
    pub fn data(self, bytes: usize) -> Span {
        if bytes <= Self::INLINE { self.inline } else { self.area }.part(0, bytes)
    }
}

/// The room for a header and, in an outbox, for a note on lines of its own.
const HEADER_BYTES: usize = 2 * LINE;
const NOTE_BYTES: usize = 4 * LINE;

#[derive(Clone, Copy)]
struct Layout {
    size: usize,
    slot_bytes: usize,
    pipe_slot_bytes: usize,
    channels: usize,
    outboxes: usize,
    areas: usize,
    pipes: usize,
    end: usize,
}

impl Layout {
    fn of(size: usize) -> Self {
        // With more ranks a slot is cut into more pieces, and a step costs more.
        let slot_bytes = if size <= 2 { 32 << 10 } else { 128 << 10 };
        // Pipes grow with the square of the ranks.
        let pipe_slot_bytes = ((256 << 10) / size.next_power_of_two()).min(32 << 10);
        let slots = size * OUTBOX_SLOTS as usize;
        let channels = size_of::<Common>() + size * size_of::<Member>();
        let outboxes = channels + size * size * size_of::<Channel>();
        let areas = (outboxes + slots * (HEADER_BYTES + NOTE_BYTES)).next_multiple_of(4096);
        let pipes = areas + slots * slot_bytes;
        let end = pipes + size * size * PIPE_SLOTS as usize * (HEADER_BYTES + pipe_slot_bytes);
        let end = end.next_multiple_of(PAGE);
        Self { size, slot_bytes, pipe_slot_bytes, channels, outboxes, areas, pipes, end }
    }
}

pub struct Segment {
    mapping: MmapRaw,
    offset: u64,
    layout: Layout,
    /// For each place in the ring, how often its areas have been used, modulo twice the ranks.
    /// Every rank keeps the same count.
    turns: [AtomicU8; OUTBOX_SLOTS as usize],
}

impl Segment {
    /// Sets aside room for a communicator of `size` ranks, and returns its offset.
    pub fn reserve(arena: &Arena, size: usize) -> Result<u64, Error> {
        arena.reserve_segment(Layout::of(size).end)
    }

    pub fn map(arena: &Arena, offset: u64, size: usize) -> Result<Self, Error> {
        let layout = Layout::of(size);
        Ok(Self {
            mapping: arena.file.map(offset, layout.end)?,
            offset,
            layout,
            turns: Default::default(),
        })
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
        let (size, turns) = (self.layout.size, self.turns(step));
        let turned = if turns < size { turns } else { turns - size };
        let area = if rank >= turned { rank - turned } else { rank + size - turned };
        self.slot(self.header_offset(rank, step), self.area(area, step))
    }

    /// Moves on to other areas. Every rank must call it after each step that used them.
    #[inline]
    pub fn turn(&self, step: u64) {
        let next = self.turns(step) + 1;
        let next = if next < 2 * self.layout.size { next as u8 } else { 0 };
        self.turns[(step % OUTBOX_SLOTS) as usize].store(next, Relaxed);
    }

    #[inline]
    fn turns(&self, step: u64) -> usize {
        self.turns[(step % OUTBOX_SLOTS) as usize].load(Relaxed).into()
    }

    /// Room for text that no other rank overwrites, even one that is running another op.
    pub fn note(&self, rank: usize, step: u64) -> Span {
        self.span(self.header_offset(rank, step) + HEADER_BYTES, NOTE_BYTES)
    }

    /// A step's areas as a matrix, with `bytes` for each pair of ranks. It is transposed each turn,
    /// so here too a rank writes where it has just read.
    #[inline]
    pub fn cell(&self, from: usize, to: usize, step: u64, bytes: usize) -> Span {
        let (row, column) =
            if self.turns(step).is_multiple_of(2) { (from, to) } else { (to, from) };
        self.area(row, step).part(column * bytes, bytes)
    }

    pub fn pipe(&self, from: usize, to: usize, step: u64) -> Slot<'_> {
        let index = self.pair(from, to) * PIPE_SLOTS as usize + (step % PIPE_SLOTS) as usize;
        let offset = self.layout.pipes + index * (HEADER_BYTES + self.layout.pipe_slot_bytes);
        self.slot(offset, self.span(offset + HEADER_BYTES, self.layout.pipe_slot_bytes))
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
    fn slot_index(&self, rank: usize, step: u64) -> usize {
        assert!(rank < self.layout.size);
        rank * OUTBOX_SLOTS as usize + (step % OUTBOX_SLOTS) as usize
    }

    #[inline]
    fn header_offset(&self, rank: usize, step: u64) -> usize {
        self.layout.outboxes + self.slot_index(rank, step) * (HEADER_BYTES + NOTE_BYTES)
    }

    #[inline]
    fn area(&self, index: usize, step: u64) -> Span {
        let Layout { areas, slot_bytes, .. } = self.layout;
        self.span(areas + self.slot_index(index, step) * slot_bytes, slot_bytes)
    }

    #[inline]
    fn slot(&self, offset: usize, area: Span) -> Slot<'_> {
        let inline = self.span(offset + size_of::<Header>(), Slot::INLINE);
        Slot { header: self.at(offset), inline, area }
    }

    #[inline]
    fn span(&self, offset: usize, len: usize) -> Span {
        // SAFETY: the callers above give a range that the layout has for data, and stamps and
        // releases give each rank its turn at it.
        unsafe { Span::new(self.mapping.as_mut_ptr().add(offset), len) }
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
