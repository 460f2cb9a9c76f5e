//! Each op as calls to NCCL. Those that only a recent NCCL has are made of sends and receives.

use std::ffi::c_int;

use collscope_model::{DType, OpKind, ReduceOp};

use super::library::{Library, RawComm};
use crate::Error;
use crate::cuda::Submission;
use crate::transport::Request;

/// Whether every NCCL that we accept has this type.
pub(super) fn is_native(dtype: DType) -> bool {
    dtype.code() <= DType::BF16.code()
}

/// One rank's place, and a word of its device's memory for barriers to reduce.
#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub rank: u32,
    pub size: u32,
    pub barrier_word: u64,
}

/// # Safety
///
/// The communicator must be alive, and the call must be inside an NCCL group.
pub(super) unsafe fn issue(
    library: &Library,
    comm: RawComm,
    Caller { rank, size, barrier_word }: Caller,
    request: &Request<'_>,
    &Submission { input, output, stream, .. }: &Submission<'_>,
) -> Result<(), Error> {
    // Other types are only ever moved, so they can go as bytes.
    let (dtype, scale) = if is_native(request.dtype) {
        (request.dtype, 1)
    } else {
        (DType::U8, request.dtype.size())
    };
    let (count, bytes) = (request.count * scale, (request.count * request.dtype.size()) as u64);
    let (dtype, reduction) = (c_int::from(dtype.code()), c_int::from(request.reduction.code()));
    let (root, stream) = (request.peer as c_int, stream.raw().cast());
    let check = |code| library.check(request.kind.name(), code);
    // SAFETY: the caller's promise, and `Comm` has checked that the buffers have the op's sizes.
    unsafe {
        let send = |from, count, peer: u32| {
            check((library.send)(from, count, dtype, peer as c_int, comm, stream))
        };
        let recv = |to, count, peer: u32| {
            check((library.recv)(to, count, dtype, peer as c_int, comm, stream))
        };
        let part = |buffer: u64, peer: u32| buffer + u64::from(peer) * bytes;
        let at_root = rank == request.peer;
        // NCCL checks pointers that it does not use, so a rank without one gives its other.
        let (root_input, root_output) = if at_root { (input, output) } else { (output, input) };
        let Library { all_reduce, all_gather, reduce_scatter, broadcast, reduce, .. } = library;
        match request.kind {
            OpKind::AllReduce => {
                check(all_reduce(input, output, count, dtype, reduction, comm, stream))
            }
            OpKind::AllGather => check(all_gather(input, output, count, dtype, comm, stream)),
            OpKind::ReduceScatter => {
                check(reduce_scatter(input, output, count, dtype, reduction, comm, stream))
            }
            OpKind::Broadcast => {
                check(broadcast(root_input, output, count, dtype, root, comm, stream))
            }
            OpKind::Reduce => {
                check(reduce(input, root_output, count, dtype, reduction, root, comm, stream))
            }
            OpKind::Barrier => {
                let (dtype, max) = (DType::I32.code().into(), ReduceOp::Max.code().into());
                check(all_reduce(barrier_word, barrier_word, 1, dtype, max, comm, stream))
            }
            OpKind::Send => send(input, count, request.peer),
            OpKind::Recv => recv(output, count, request.peer),
            OpKind::Gather => {
                let senders = if at_root { 0..size } else { 0..0 };
                send(input, count, request.peer)?;
                senders.into_iter().try_for_each(|peer| recv(part(output, peer), count, peer))
            }
            OpKind::Scatter => {
                let receivers = if at_root { 0..size } else { 0..0 };
                receivers.into_iter().try_for_each(|peer| send(part(input, peer), count, peer))?;
                recv(output, count, request.peer)
            }
            _ => {
                let (mut from, mut to) = (input, output);
                for peer in 0..size {
                    let of_peer = |counts: [&[usize]; 2]| counts.map(|each| each[peer as usize]);
                    let [sent, received] = request.counts.map_or([request.count; 2], of_peer);
                    send(from, sent * scale, peer)?;
                    recv(to, received * scale, peer)?;
                    from += (sent * request.dtype.size()) as u64;
                    to += (received * request.dtype.size()) as u64;
                }
                Ok(())
            }
        }
    }
}
