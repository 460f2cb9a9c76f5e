//! The algorithms that pass data on from rank to rank: ring, recursive doubling and Bruck.
//!
//! The output is cut into a block for each rank. In each hop a rank offers some blocks that it
//! has, and takes some from one peer.

use collscope_model::Phase;

use super::shared::{Lend, Offer, Peers};
use super::steps::Steps;
use crate::host::segment::LINE;
use crate::host::simd::{Reducer, Span};
use crate::{Algo, Error};

/// Consecutive blocks, which wrap round after the last.
#[derive(Clone, Copy)]
struct Blocks {
    first: usize,
    count: usize,
}

struct Hop {
    offer: Blocks,
    from: usize,
    /// The first of what `from` offers.
    take: Blocks,
    /// Combines what is taken with this rank's input.
    reducer: Option<Reducer>,
}

#[derive(Clone, Copy)]
pub enum Schedule {
    AllGather(Algo),
    /// A reduce-scatter round the ring, and then an allgather.
    RingAllReduce(Reducer),
}

impl Schedule {
    fn hops(self, size: usize) -> usize {
        match self {
            Self::AllGather(Algo::Ring) => size - 1,
            Self::AllGather(_) => size.next_power_of_two().trailing_zeros() as usize,
            Self::RingAllReduce(_) => 2 * (size - 1),
        }
    }

    /// The most blocks in one hop.
    fn widest(self, size: usize) -> usize {
        match self {
            Self::AllGather(Algo::Ring) | Self::RingAllReduce(_) => 1,
            Self::AllGather(_) => size.next_power_of_two().div_ceil(2),
        }
    }

    fn hop(self, index: usize, rank: usize, size: usize) -> Hop {
        let behind = |distance: usize| (rank + 2 * size - distance) % size;
        let ring = |reducer| Hop {
            offer: Blocks { first: behind(index), count: 1 },
            from: behind(1),
            take: Blocks { first: behind(index + 1), count: 1 },
            reducer,
        };
        match self {
            Self::RingAllReduce(reducer) if index + 2 < size => ring(Some(reducer.partial())),
            Self::RingAllReduce(reducer) if index + 2 == size => ring(Some(reducer)),
            Self::RingAllReduce(_) | Self::AllGather(Algo::Ring) => ring(None),
            Self::AllGather(Algo::Bruck) => {
                let distance = 1 << index;
                let (from, count) = ((rank + distance) % size, distance.min(size - distance));
                let (offer, take) = (Blocks { first: rank, count }, Blocks { first: from, count });
                Hop { offer, from, take, reducer: None }
            }
            Self::AllGather(_) => {
                let distance = 1 << index;
                let group = |member: usize| {
                    let first = member & !(distance - 1);
                    Blocks { first, count: distance.min(size.saturating_sub(first)) }
                };
                let (offer, take) = (group(rank), group(rank ^ distance));
                // In a last group that is short, any member stands in for one that is missing.
                let from =
                    (rank % distance).checked_rem(take.count).map_or(rank, |n| take.first + n);
                Hop { offer, from, take, reducer: None }
            }
        }
    }
}

/// Runs a schedule on blocks of `block` bytes. `own` is what this rank's block starts as.
pub async fn run(
    steps: &mut Steps<'_, '_>,
    schedule: Schedule,
    block: usize,
    own: Span,
) -> Result<(), Error> {
    let (task, end) = (steps.task, steps.end);
    let (rank, size, input, output) = (end.rank, end.size, task.args.input, task.args.output);
    let (slot, offer) = (steps.claim().await, Offer::of(task, Lend::Output, output.len()));
    if let Some(offer) = offer {
        offer.write(slot);
    }
    let sharing = steps.open(offer.is_some()).await?;
    let peers =
        (sharing.count_ones() as usize == size).then(|| Peers::map(steps, sharing)).transpose()?;
    steps.release(steps.next - 1);
    task.enter(Phase::Data);

    let widest = schedule.widest(size);
    let piece = match peers {
        Some(_) => block,
        None => block.min(end.segment.slot_bytes() / widest / LINE * LINE),
    };
    // One slice of every block makes all the hops before the next, and so stays in the cache.
    for offset in (0..block).step_by(piece.max(1)) {
        let slice = |buffer: Span, index: usize| {
            buffer.part(index % size * block, block).part(offset, piece)
        };
        slice(output, rank).copy_from(own.part(offset, piece));
        for index in 0..schedule.hops(size) {
            let Hop { offer, from, take, reducer } = schedule.hop(index, rank, size);
            let data = steps.claim().await.data(widest * piece * usize::from(peers.is_none()));
            for nth in (0..offer.count).filter(|_| peers.is_none()) {
                let chunk = slice(output, offer.first + nth);
                data.part(nth * piece, chunk.len()).copy_from(chunk);
            }
            let step = steps.post();
            steps.fetch(from, step).await;
            for nth in 0..take.count {
                let taken = match &peers {
                    Some(peers) => slice(peers[from].output, take.first + nth),
                    None => steps.slot(from, step).data(widest * piece).part(nth * piece, piece),
                };
                let chunk = slice(output, take.first + nth);
                match reducer {
                    Some(reducer) => {
                        let sources = [taken, slice(input, take.first + nth)];
                        chunk.reduce_from(reducer, 2, |index| sources[index]);
                    }
                    None => chunk.copy_from(taken),
                }
            }
            if peers.is_none() {
                end.segment.turn(step);
            }
            steps.release(step);
        }
    }
    if peers.is_some() { steps.close().await } else { Ok(()) }
}
