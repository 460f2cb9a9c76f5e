//! Send and receive. A send ends when its receive has, so that both sides see a mismatch.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use collscope_model::Phase;

use super::segment::{PIPE_SLOTS, Slot};
use super::signature::Signature;
use super::simd::{Span, Stores};
use super::task::Task;
use super::wait::Goal;
use super::{SHARE_FROM, SHARED};
use crate::{Error, ErrorKind};

pub async fn send(task: &Task<'_>) -> Result<(), Error> {
    let (end, peer, input) = (task.end, task.args.peer, task.args.input);
    let (channel, piece) = (end.segment.channel(end.rank, peer), end.segment.pipe_slot_bytes());
    let bell = &*end.segment.member(peer).bell;
    let taken = |target| task.wait(Goal { counter: &channel.receives.steps, target, bell }, peer);
    let post = |slot: Slot<'_>, step: u64, flags: u64| {
        slot.header.signature.store(task.args.signature.0 | flags, Relaxed);
        slot.header.stamp.store(step + 1, Release);
        end.ring();
    };
    let first = channel.sends.steps.load(Relaxed);

    let mut located = None;
    if input.len() >= SHARE_FROM && !end.arena.heap.is_unused() {
        task.enter(Phase::BufReg);
        located = end.arena.heap.locate(input.start(), input.len());
        task.leave(Phase::BufReg);
    }
    let steps = if located.is_some() { 1 } else { input.len().div_ceil(piece).max(1) as u64 };
    task.enter(Phase::Data);
    // The last send has ended, so the whole pipe is free.
    let ahead = steps.min(PIPE_SLOTS);
    for (index, step) in (first..first + steps).enumerate() {
        taken((step + 1).saturating_sub(PIPE_SLOTS)).await;
        let slot = end.segment.pipe(end.rank, peer, step);
        if let Some(located) = located {
            slot.data(8).write_word(0, located.offset);
            post(slot, step, SHARED);
        } else {
            let chunk = input.part(index * piece, piece);
            let stores =
                if end.pace.crowded { Stores::Cached } else { Stores::for_one_way(chunk.len()) };
            slot.data(chunk.len()).deliver(chunk, stores);
            stores.fence();
            post(slot, step, 0);
        }
        if index as u64 + 1 == ahead {
            task.leave(Phase::Data);
            task.enter(Phase::Ctrl);
            task.wait(Goal { counter: &channel.receives.accepted, target: first + 1, bell }, peer)
                .await;
            task.leave(Phase::Ctrl);
            task.enter(Phase::Data);
        }
    }
    taken(first + steps).await;
    channel.sends.steps.store(first + steps, Relaxed);
    Ok(())
}

pub async fn receive(task: &Task<'_>) -> Result<(), Error> {
    let (end, peer, output) = (task.end, task.args.peer, task.args.output);
    let (channel, piece) = (end.segment.channel(peer, end.rank), end.segment.pipe_slot_bytes());
    let (bell, stores) = (&*end.segment.member(peer).bell, Stores::for_output(output.len()));
    let posted = |step: u64| {
        let counter = &end.segment.pipe(peer, end.rank, step).header.stamp;
        task.wait(Goal { counter, target: step + 1, bell }, peer)
    };
    let release = |step: u64| {
        channel.receives.steps.store(step + 1, Release);
        end.ring();
    };
    let first = channel.receives.steps.load(Relaxed);

    task.enter(Phase::Ctrl);
    posted(first).await;
    let slot = end.segment.pipe(peer, end.rank, first);
    let word = slot.header.signature.load(Relaxed);
    if word & !SHARED != task.args.signature.0 {
        return Err(mismatch(task, Signature(word & !SHARED)));
    }
    channel.receives.accepted.store(first + 1, Release);
    task.leave(Phase::Ctrl);

    if word & SHARED != 0 {
        end.ring();
        task.enter(Phase::BufReg);
        let source: Span = end.window(peer, slot.data(8).word(0), output.len())?;
        task.leave(Phase::BufReg);
        task.enter(Phase::Data);
        output.deliver(source, stores);
        stores.fence();
        // A sender that gave up has had its buffer back, and may have changed it meanwhile.
        fence(SeqCst);
        if task.is_cut_off() {
            return Err(task.first_cause());
        }
        release(first);
        return Ok(());
    }
    task.enter(Phase::Data);
    for (index, step) in (first..).take(output.len().div_ceil(piece).max(1)).enumerate() {
        posted(step).await;
        let chunk = output.part(index * piece, piece);
        chunk.deliver(end.segment.pipe(peer, end.rank, step).data(chunk.len()), stores);
        release(step);
    }
    stores.fence();
    Ok(())
}

#[cold]
fn mismatch(task: &Task<'_>, sent: Signature) -> Error {
    let (from, to) = (task.args.peer as u32, task.end.rank as u32);
    let (seq, comm, expected) = (task.seq(), &task.end.name, task.args.signature.elements());
    let message = format!(
        "ranks disagree about message #{seq} from rank {from} to rank {to} on {comm:?}: \
         rank {from} sends {}; rank {to} expects {expected}",
        sent.elements(),
    );
    Error::naming(ErrorKind::Mismatch, vec![from, to], message)
}
