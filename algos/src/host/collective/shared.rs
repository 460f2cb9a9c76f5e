//! Collectives on buffers from the communicator's allocator, which peers use where they lie.

use std::ops::Deref;

use collscope_model::Phase;

use super::flow::{Cut, Flow};
use super::steps::Steps;
use crate::Error;
use crate::host::SHARE_FROM;
use crate::host::endpoint::Endpoint;
use crate::host::segment::Slot;
use crate::host::simd::{Span, Stores, is_amd};
use crate::host::task::Task;

/// An AMD core that reads a line takes it from the core that wrote it, which must fetch it back to
/// write its next input. While inputs fit the caches, a copy through the outboxes costs less.
const HAND_OVER_BELOW: usize = 4 << 20;

/// Which of a rank's buffers an algorithm lets the peers use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lend {
    Input,
    Output,
    /// They read the input, and write the output if it has its own pages.
    Both,
}

/// Where a rank's buffers are, as it says in its opening.
#[derive(Clone, Copy)]
pub struct Offer([u64; 5]);

impl Offer {
    /// `None` if a buffer is private, or the op is so small that staging is faster.
    #[inline]
    pub fn of(task: &Task<'_>, lend: Lend, bytes: usize) -> Option<Self> {
        if bytes < SHARE_FROM || task.end.arena.heap.is_unused() {
            return None;
        }
        task.enter(Phase::BufReg);
        let offer = Self::locate(task, lend);
        task.leave(Phase::BufReg);
        offer
    }

    fn locate(task: &Task<'_>, lend: Lend) -> Option<Self> {
        let locate = |buffer: Span, lent: bool| match buffer.len() {
            len if lent && len > 0 => {
                let found = task.end.arena.heap.locate(buffer.start(), len)?;
                Some((found.offset, len as u64, found.own_pages))
            }
            _ => Some((0, 0, false)),
        };
        let (input, input_len, _) = locate(task.args.input, lend != Lend::Output)?;
        let (output, output_len, own_pages) = locate(task.args.output, lend != Lend::Input)?;
        task.exposed.set(lend == Lend::Both && own_pages);
        Some(Self([input, input_len, output, output_len, task.exposed.get().into()]))
    }

    pub fn write(self, slot: Slot<'_>) {
        let data = slot.data(size_of::<Self>());
        self.0.into_iter().enumerate().for_each(|(index, word)| data.write_word(index, word));
    }
}

/// A rank's buffers, at their addresses in this process.
#[derive(Clone, Copy)]
pub struct Peer {
    pub input: Span,
    pub output: Span,
    pub writable: bool,
}

/// Every rank's buffers. The list is the endpoint's, so that an op allocates nothing.
pub struct Peers<'a> {
    list: Vec<Peer>,
    end: &'a Endpoint,
}

impl<'a> Peers<'a> {
    /// Maps what the ranks with a bit in `sharing` offered in the opening, which has just ended.
    pub fn map(steps: &Steps<'_, 'a>, sharing: u64) -> Result<Self, Error> {
        let (task, end) = (steps.task, steps.end);
        task.enter(Phase::BufReg);
        let mut list = std::mem::take(&mut *end.spare_peers.lock());
        list.clear();
        for rank in 0..end.size {
            let offer = steps.slot(rank, steps.next - 1).data(size_of::<Offer>());
            let window = |at| end.window(rank, offer.word(at), offer.word(at + 1) as usize);
            list.push(if rank == end.rank {
                Peer {
                    input: task.args.input,
                    output: task.args.output,
                    writable: task.exposed.get(),
                }
            } else if sharing >> rank & 1 == 1 {
                Peer { input: window(0)?, output: window(2)?, writable: offer.word(4) != 0 }
            } else {
                Peer { input: Span::EMPTY, output: Span::EMPTY, writable: false }
            });
        }
        task.leave(Phase::BufReg);
        task.enter(Phase::Data);
        Ok(Self { list, end })
    }
}

impl Deref for Peers<'_> {
    type Target = [Peer];

    fn deref(&self) -> &[Peer] {
        &self.list
    }
}

impl Drop for Peers<'_> {
    fn drop(&mut self) {
        *self.end.spare_peers.lock() = std::mem::take(&mut self.list);
    }
}

/// Each rank reduces its `share` of all inputs and writes it to all outputs. So every byte is
/// read once and written once, and only by one rank, which makes it safe in place.
pub async fn all_reduce(steps: &mut Steps<'_, '_>, peers: &[Peer], whole: Flow<'_>, share: usize) {
    let (end, own) = (steps.end, peers[steps.end.rank]);
    let flow = Flow {
        source_cut: Cut::Even(share),
        target: own.output.part(end.rank * share, share),
        longest: share,
        mirrors: (peers, end.rank * share),
        ..whole
    };
    if own.input.len() < HAND_OVER_BELOW && is_amd() && !end.pace.crowded {
        flow.stage(steps).await;
    } else {
        flow.read_shared(steps, peers);
    }
    if !peers.iter().all(|peer| peer.writable) {
        steps.barrier().await;
        for peer in end.peers().filter(|_| !own.writable) {
            let share_of = |buffer: Span| buffer.part(peer * share, share);
            share_of(own.output).deliver(share_of(peers[peer].output), flow.stores);
        }
        flow.stores.fence();
    }
}

/// Each rank writes its input to all outputs, so that no input leaves its owner's cache.
pub fn all_gather(steps: &Steps<'_, '_>, peers: &[Peer]) {
    const BLOCK: usize = 8 << 10;
    let (rank, own) = (steps.end.rank, peers[steps.end.rank]);
    let stores = Stores::for_output(own.output.len());
    for at in (0..own.input.len()).step_by(BLOCK) {
        let block = own.input.part(at, BLOCK);
        for peer in peers {
            peer.output.part(rank * own.input.len() + at, block.len()).deliver(block, stores);
        }
    }
    stores.fence();
}
