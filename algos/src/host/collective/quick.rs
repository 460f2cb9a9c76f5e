//! The direct algorithm for a blocking op that fits its opening, in straight-line code.
//!
//! Such an op takes about as long as a cache miss, and a task would double that. This is only the
//! case where all goes well: at anything else the op is handed to a task, which carries on.

use std::hint;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use collscope_model::{OpKind, Phase, WorkResult};
use collscope_profiler::ActiveOp;

use super::is_one_shot;
use crate::host::SHARE_FROM;
use crate::host::drive::run_alone;
use crate::host::endpoint::Endpoint;
use crate::host::segment::{LINE, OUTBOX_SLOTS, Slot};
use crate::host::signature::Signature;
use crate::host::simd::{Reducer, Span};
use crate::host::task::{Args, SPINS, Task, Ticket};
use crate::transport::Request;
use crate::{Algo, Error};

/// Up to this many bytes are fetched while their stamp is awaited, which saves a miss in a row.
/// More would take lines from a peer that is still writing them.
const EARLY_FETCH: usize = 2 * LINE;

#[inline]
pub fn suits(end: &Endpoint, request: &Request<'_>) -> bool {
    let bytes = request.input.bytes;
    let in_one_step = match request.kind {
        OpKind::AllReduce => is_one_shot(bytes, end.size),
        OpKind::AllGather | OpKind::Barrier => true,
        _ => false,
    };
    in_one_step && request.algo == Algo::Direct && bytes < SHARE_FROM && !end.pace.crowded
}

/// # Safety
///
/// The request's buffers must be valid.
#[inline]
pub unsafe fn run(end: &Endpoint, request: &Request<'_>) -> Result<(), Error> {
    let (segment, sequence) = (&end.segment, &*end.me().collectives);
    let number = sequence.issued.fetch_add(1, SeqCst);
    let mut op = request.begin();
    // SAFETY: the caller's promise.
    let task =
        |op, posted| unsafe { task(end, request, Ticket { number, void: false, posted }, op) };
    let our_turn = sequence.finished.load(Acquire) == number;
    let step = sequence.steps.load(Relaxed);
    let slot_is_free = step < end.cleared.load(Relaxed) + OUTBOX_SLOTS;
    if !our_turn || !slot_is_free || segment.common().cutoff.excludes(number) {
        return hand_over(task(Some(op), false));
    }

    // SAFETY: the caller's promise.
    let [input, output] =
        [request.input, request.output].map(|r| unsafe { Span::new(r.ptr(), r.bytes) });
    let (bytes, signature) = (input.len(), Signature::of(request).0);
    let slot = segment.outbox(end.rank, step);
    let inline = bytes <= Slot::INLINE;
    if !inline {
        op.start_phase(Phase::Data);
    }
    slot.data(bytes).copy_from(input);
    slot.header.signature.store(signature, Relaxed);
    slot.header.stamp.store(step + 1, Release);

    // What follows, up to the wait, is done while the stamps travel.
    end.ring();
    let part = |rank: usize| output.part(rank * bytes, bytes);
    let reducer = match request.kind {
        OpKind::AllReduce => Reducer::new(request.dtype, request.reduction, end.size),
        _ => None,
    };
    if reducer.is_none() {
        part(end.rank).copy_from(input);
    }
    if !inline {
        op.end_phase(Phase::Data);
    }
    op.start_phase(Phase::Ctrl);
    for peer in end.peers() {
        let (slot, mut spins) = (segment.outbox(peer, step), SPINS);
        let early = slot.data(bytes).part(0, if inline || bytes > EARLY_FETCH { 0 } else { bytes });
        while slot.header.stamp.load(Acquire) <= step && spins > 0 {
            early.prefetch();
            hint::spin_loop();
            spins -= 1;
        }
        if spins == 0 || slot.header.signature.load(Relaxed) != signature {
            op.end_phase(Phase::Ctrl);
            return hand_over(task(Some(op), true));
        }
    }
    op.end_phase(Phase::Ctrl);

    let from = |rank| if rank == end.rank { input } else { segment.outbox(rank, step).data(bytes) };
    if request.kind != OpKind::Barrier {
        op.start_phase(Phase::Data);
    }
    match reducer {
        Some(reducer) => output.reduce_from(reducer, end.size, from),
        None => end.peers().for_each(|peer| part(peer).copy_from(from(peer))),
    }
    if !inline {
        segment.turn(step);
    }
    end.cleared.store(step, Relaxed);
    sequence.steps.store(step + 1, Release);
    sequence.finished.store(number + 1, Release);
    end.ring();
    match op.finish() {
        WorkResult::Success => Ok(()),
        result => Err(task(None, true).overruled(result)),
    }
}

#[cold]
#[inline(never)]
unsafe fn task<'a>(
    end: &'a Endpoint,
    request: &Request<'_>,
    ticket: Ticket,
    op: Option<ActiveOp>,
) -> Task<'a> {
    // SAFETY: the caller's promise, as in `run`.
    Task::new(end, unsafe { Args::of(request) }, ticket, op, true)
}

#[cold]
#[inline(never)]
fn hand_over(task: Task<'_>) -> Result<(), Error> {
    run_alone(&task)
}
