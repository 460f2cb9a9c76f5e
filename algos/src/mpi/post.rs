//! The MPI call for each op.

use std::ffi::c_int;
use std::{mem, ptr};

use collscope_model::OpKind;
use mpi::ffi::{self, MPI_Comm, MPI_Request};

use super::types;
use crate::transport::Request;
use crate::{Error, ErrorKind};

/// Messages between two ranks match in order, so one tag serves all.
const TAG: c_int = 0;
const POLLED: &str = "sends and receives are always polled";

/// A call's counts, as MPI takes them.
#[derive(Default)]
pub(super) struct Counts {
    pub each: c_int,
    /// An all-to-all-v's send counts, send offsets, receive counts and receive offsets.
    lists: Vec<c_int>,
}

impl Counts {
    pub fn of(request: &Request<'_>) -> Result<Self, Error> {
        let narrow = |count: usize| {
            c_int::try_from(count).map_err(|_| {
                let kind = request.kind;
                let message = format!("{kind}: MPI takes under 2^31 elements, not {count}");
                Error::new(ErrorKind::Unsupported, message)
            })
        };
        let mut lists = Vec::new();
        for counts in request.counts.into_iter().flatten() {
            narrow(counts.iter().sum())?;
            let counts = counts.iter().map(|&count| count as c_int);
            lists.extend(counts.clone());
            lists.extend(counts.scan(0, |end, count| Some(mem::replace(end, *end + count))));
        }
        Ok(Self { each: narrow(request.count)?, lists })
    }
}

/// Starts the call, and returns MPI's code. Without a handle, it makes the whole of a collective.
///
/// # Safety
///
/// This thread must be allowed to call MPI. The buffers must have the request's sizes and not
/// overlap, except that a broadcast's may be the same. They and `counts` must outlive the call.
pub(super) unsafe fn post(
    comm: MPI_Comm,
    request: &Request<'_>,
    [input, output]: [*mut u8; 2],
    counts: &Counts,
    handle: Option<&mut MPI_Request>,
) -> c_int {
    let (from, into) = (input.cast_const().cast(), output.cast());
    let (n, t, peer) = (counts.each, types::datatype(request.dtype), request.peer as c_int);
    // SAFETY: the caller's promise.
    let op = || unsafe { types::operator(request.dtype, request.reduction) };
    let list = |index: usize| counts.lists[index * counts.lists.len() / 4..].as_ptr();
    macro_rules! call {
        ($blocking:ident, $immediate:ident, $($argument:expr),*) => {
            match handle {
                Some(handle) => ffi::$immediate($($argument),*, handle),
                None => ffi::$blocking($($argument),*),
            }
        };
    }
    // SAFETY: the caller's promise.
    unsafe {
        match request.kind {
            OpKind::AllReduce => call!(MPI_Allreduce, MPI_Iallreduce, from, into, n, t, op(), comm),
            OpKind::AllGather => call!(MPI_Allgather, MPI_Iallgather, from, n, t, into, n, t, comm),
            OpKind::ReduceScatter => {
                call!(
                    MPI_Reduce_scatter_block,
                    MPI_Ireduce_scatter_block,
                    from,
                    into,
                    n,
                    t,
                    op(),
                    comm
                )
            }
            OpKind::Broadcast => {
                if input != output {
                    ptr::copy_nonoverlapping(input, output, request.input.bytes);
                }
                call!(MPI_Bcast, MPI_Ibcast, into, n, t, peer, comm)
            }
            OpKind::Reduce => call!(MPI_Reduce, MPI_Ireduce, from, into, n, t, op(), peer, comm),
            OpKind::Gather => call!(MPI_Gather, MPI_Igather, from, n, t, into, n, t, peer, comm),
            OpKind::Scatter => call!(MPI_Scatter, MPI_Iscatter, from, n, t, into, n, t, peer, comm),
            OpKind::AllToAll => call!(MPI_Alltoall, MPI_Ialltoall, from, n, t, into, n, t, comm),
            OpKind::AllToAllV => {
                let [sends, at, receives, to] = [0, 1, 2, 3].map(list);
                call!(
                    MPI_Alltoallv,
                    MPI_Ialltoallv,
                    from,
                    sends,
                    at,
                    t,
                    into,
                    receives,
                    to,
                    t,
                    comm
                )
            }
            OpKind::Barrier => call!(MPI_Barrier, MPI_Ibarrier, comm),
            OpKind::Send => ffi::MPI_Isend(from, n, t, peer, TAG, comm, handle.expect(POLLED)),
            OpKind::Recv => ffi::MPI_Irecv(into, n, t, peer, TAG, comm, handle.expect(POLLED)),
            other => unreachable!("{other} is not among this backend's ops"),
        }
    }
}
