//! The direct algorithm: each rank reads what it needs from every other, chunk by chunk.

use super::shared::Peer;
use super::steps::Steps;
use crate::host::MAX_RANKS;
use crate::host::segment::{LINE, Slot};
use crate::host::simd::{Reducer, Span, Stores};

/// How a buffer is divided among the ranks.
#[derive(Clone, Copy)]
pub enum Cut<'c> {
    /// All of it is for, or from, each rank.
    Whole,
    /// Into parts of this many bytes, as far as the buffer goes.
    Even(usize),
    /// At these offsets, from 0 to its length.
    At(&'c [usize]),
}

impl Cut<'_> {
    #[inline]
    pub fn part(self, buffer: Span, rank: usize) -> Span {
        match self {
            Self::Whole => buffer,
            Self::Even(len) => buffer.part(rank * len, len),
            Self::At(offsets) => buffer.part(offsets[rank], offsets[rank + 1] - offsets[rank]),
        }
    }
}

/// Which ranks give, or take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ranks {
    All,
    Only(usize),
}

impl Ranks {
    #[inline]
    fn has(self, rank: usize) -> bool {
        self == Self::All || self == Self::Only(rank)
    }
}

/// One movement of data from the givers' sources to the takers' targets.
pub struct Flow<'c> {
    pub givers: Ranks,
    pub takers: Ranks,
    pub source: Span,
    pub source_cut: Cut<'c>,
    pub target: Span,
    pub target_cut: Cut<'c>,
    /// Combines what the givers give. Without one, each has its part of the target.
    pub reducer: Option<Reducer>,
    /// The most bytes that go from one rank to another, which all ranks must know.
    pub longest: usize,
    pub stores: Stores,
    /// Ranks whose outputs, where they allow it, get a copy of a reduction at this offset.
    pub mirrors: (&'c [Peer], usize),
}

/// How a flow's chunks lie in a slot.
#[derive(Clone, Copy)]
pub struct Packing {
    /// The bytes from one rank to another in a step.
    piece: usize,
    /// Each taker has a piece of its own.
    apart: bool,
}

impl Packing {
    #[inline]
    fn piece(self, steps: &Steps<'_, '_>, step: u64, giver: usize, taker: usize) -> Span {
        let slot = steps.slot(giver, step);
        if !self.apart {
            slot.data(self.piece)
        } else if self.piece * steps.end.size <= Slot::INLINE {
            slot.inline.part(taker * self.piece, self.piece)
        } else {
            steps.end.segment.cell(giver, taker, step, self.piece.next_multiple_of(LINE))
        }
    }
}

impl Flow<'_> {
    /// A bit for each rank whose source another reads.
    #[inline]
    pub fn read_ranks(&self, size: usize) -> u64 {
        let all = if size == 1 { 0 } else { u64::MAX >> (64 - size) };
        match (self.givers, self.takers) {
            (Ranks::Only(root), _) => all & 1 << root,
            (_, Ranks::Only(root)) => all & !(1 << root),
            _ => all,
        }
    }

    #[inline]
    pub fn packing(&self, steps: &Steps<'_, '_>) -> Packing {
        let (room, size) = (steps.end.segment.slot_bytes(), steps.end.size);
        let apart = !matches!(self.source_cut, Cut::Whole);
        let room = if apart { room / size / LINE * LINE } else { room };
        Packing { piece: self.longest.min(room), apart }
    }

    /// Stages the chunk at `offset` of what this rank gives, for the step that it has claimed.
    #[inline]
    pub fn fill(&self, steps: &Steps<'_, '_>, packing: Packing, offset: usize) {
        let end = steps.end;
        let one_way = self.givers != self.takers && !end.pace.crowded;
        let stores = if one_way { Stores::for_one_way(packing.piece) } else { Stores::Cached };
        let stage = |taker| {
            let chunk = self.source_cut.part(self.source, taker).part(offset, packing.piece);
            let piece = packing.piece(steps, steps.next, end.rank, taker);
            piece.part(0, chunk.len()).deliver(chunk, stores);
        };
        match self.source_cut {
            _ if self.read_ranks(end.size) >> end.rank & 1 == 0 => {}
            Cut::Whole => stage(0),
            _ => end.peers().for_each(stage),
        }
        stores.fence();
    }

    /// Takes the bytes at `offset..offset + len` of each part, given where the peers' are.
    #[inline]
    fn drain(
        &self,
        steps: &Steps<'_, '_>,
        offset: usize,
        len: usize,
        from: impl Fn(usize) -> Span,
    ) {
        let rank = steps.end.rank;
        if !self.takers.has(rank) {
            return;
        }
        let own = self.source_cut.part(self.source, rank).part(offset, len);
        let from = |giver| if giver == rank { own } else { from(giver) };
        let copy = |giver| {
            let chunk = self.target_cut.part(self.target, giver).part(offset, len);
            chunk.deliver(from(giver), self.stores);
        };
        match (self.reducer, self.givers) {
            (Some(reducer), _) => self.reduce(steps, reducer, offset, len, from),
            (None, Ranks::Only(root)) => copy(root),
            (None, Ranks::All) => std::iter::once(rank).chain(steps.end.peers()).for_each(copy),
        }
    }

    fn reduce(
        &self,
        steps: &Steps<'_, '_>,
        reducer: Reducer,
        offset: usize,
        len: usize,
        from: impl Fn(usize) -> Span,
    ) {
        let (chunk, size, (peers, start)) =
            (self.target.part(offset, len), steps.end.size, self.mirrors);
        let mirrors = || {
            let writable =
                steps.end.peers().filter_map(|peer| peers.get(peer).filter(|peer| peer.writable));
            writable.map(|peer| peer.output.part(start + offset, chunk.len()))
        };
        if self.stores == Stores::Cached && mirrors().nth(1).is_none() {
            return chunk.reduce_with_copy(mirrors().next(), reducer, size, from);
        }
        let mut sources = [Span::EMPTY; MAX_RANKS];
        (0..size).for_each(|giver| sources[giver] = from(giver));
        Span::with_scratch(|scratch| {
            for at in (0..chunk.len()).step_by(scratch.len()) {
                let total = scratch.part(0, chunk.len() - at);
                total.reduce_from(reducer, size, |giver| sources[giver].part(at, total.len()));
                chunk.part(at, total.len()).deliver(total, self.stores);
                mirrors()
                    .for_each(|mirror| mirror.part(at, total.len()).deliver(total, self.stores));
            }
        });
    }

    /// Runs the flow through the outboxes.
    pub async fn stage(&self, steps: &mut Steps<'_, '_>) {
        let packing = self.packing(steps);
        steps.claim().await;
        self.fill(steps, packing, 0);
        steps.post();
        self.stage_rest(steps, packing).await;
    }

    /// Goes on from the first chunk, which has just been posted. Each later one is posted a step
    /// early, so that a rank rarely waits for a peer that is a little behind.
    #[inline]
    pub async fn stage_rest(&self, steps: &mut Steps<'_, '_>, packing: Packing) {
        let (rank, mut step, mut offset) = (steps.end.rank, steps.next - 1, 0);
        loop {
            let more = offset + packing.piece < self.longest;
            if more {
                steps.claim().await;
                self.fill(steps, packing, offset + packing.piece);
                steps.post();
            }
            if self.takers.has(rank) {
                for peer in steps.end.peers().filter(|&peer| self.givers.has(peer)) {
                    steps.fetch(peer, step).await;
                }
            }
            let from = |giver| packing.piece(steps, step, giver, rank);
            self.drain(steps, offset, packing.piece, from);
            if packing.piece > Slot::INLINE {
                steps.end.segment.turn(step);
            }
            if !more {
                return self.stores.fence();
            }
            steps.release(step);
            (step, offset) = (step + 1, offset + packing.piece);
        }
    }

    /// Runs the flow straight from the peers' inputs, which are cut as this rank's is.
    pub fn read_shared(&self, steps: &Steps<'_, '_>, peers: &[Peer]) {
        let from = |giver: usize| self.source_cut.part(peers[giver].input, steps.end.rank);
        self.drain(steps, 0, self.longest, from);
        self.stores.fence();
    }
}
