//! Sends and receives. Those with `MPI_PROC_NULL` move nothing and are not recorded.

use std::ffi::c_int;

use collscope_profiler::{CallSite, Op, OpKind};

use crate::abi::StatusBuffer;
use crate::call::Call;
use crate::comms::Comm;
use crate::functions::{Action, Form};
use crate::requests::{Ending, Pending, Persistent, Receive};
use crate::wrapper::Wrapper;

const COMM: usize = 5;

/// A send or a receive that has not begun.
#[derive(Clone, Copy)]
struct Transfer {
    op: Op<'static>,
    receive: Option<Receive>,
}

impl Transfer {
    /// The peer is in the argument `peer_arg`, and the tag in the next.
    #[inline(always)]
    fn of(
        wrapper: &Wrapper,
        call: Call,
        comm: &Comm,
        kind: OpKind,
        [count_arg, peer_arg]: [usize; 2],
        site: CallSite,
    ) -> Option<Self> {
        let (peer, tag) = envelope(wrapper, call, comm, peer_arg, kind == OpKind::Recv)?;
        let (count, dtype) = wrapper.data(call, count_arg)?;
        let op = Op::new(kind, count, dtype).algo(wrapper.algo).call_site(site).message_tag(tag);
        let op = peer.map_or_else(|| op.unmatched(), |peer| op.peer(peer));
        let op = if wrapper.function.form == Form::Blocking { op } else { op.nonblocking() };
        Some(Self { op, receive: (kind == OpKind::Recv).then(|| Receive::new(comm, peer, tag)) })
    }

    #[inline(always)]
    fn of_plain_call(wrapper: &Wrapper, call: Call, comm: &Comm, site: CallSite) -> Option<Self> {
        let Action::Transfer(kind) = wrapper.function.action else { return None };
        Self::of(wrapper, call, comm, kind, [1, 3], site)
    }

    #[inline(always)]
    fn begin(self, wrapper: &Wrapper, comm: &Comm) -> Pending {
        Pending::transfer(comm.begin(&wrapper.mpi.process, self.op), self.receive)
    }
}

/// A call's peer and tag, each `None` for a wildcard. `None` if the call will move nothing.
#[inline(always)]
pub(crate) fn envelope(
    wrapper: &Wrapper,
    call: Call,
    comm: &Comm,
    peer_arg: usize,
    receives: bool,
) -> Option<(Option<u32>, Option<u32>)> {
    let (abi, peer, tag) = (&wrapper.mpi.library.abi, call.int(peer_arg), call.int(peer_arg + 1));
    let peer = if receives && peer == abi.any_source { None } else { Some(comm.peer(peer)?) };
    let tag = if receives && tag == abi.any_tag { None } else { Some(tag.try_into().ok()?) };
    Some((peer, tag))
}

/// Only its status says what a receive got, so one that the program ignores is given ours.
#[inline(always)]
pub(crate) fn want_status(wrapper: &Wrapper, call: Call, arg: usize, ours: *mut StatusBuffer) {
    if call.word(arg) == wrapper.mpi.library.abi.status_ignore {
        call.set(arg, ours as usize);
    }
}

pub(crate) extern "C-unwind" fn blocking(wrapper: &Wrapper, call: Call) -> c_int {
    let mut status = StatusBuffer::default();
    wrapper.around(
        call,
        |site| {
            let comm = wrapper.comm(call, COMM)?;
            let transfer = Transfer::of_plain_call(wrapper, call, comm, site)?;
            transfer.receive.inspect(|_| want_status(wrapper, call, COMM + 1, &raw mut status));
            Some(transfer.begin(wrapper, comm))
        },
        |pending, code| pending.end_blocking(wrapper, call, COMM + 1, Ending::of_call(code, 1)),
    )
}

pub(crate) extern "C-unwind" fn nonblocking(wrapper: &Wrapper, call: Call) -> c_int {
    wrapper.around(
        call,
        |site| {
            let comm = wrapper.comm(call, COMM)?;
            Some(Transfer::of_plain_call(wrapper, call, comm, site)?.begin(wrapper, comm))
        },
        |pending, code| pending.posted(wrapper, call, COMM + 1, code),
    )
}

pub(crate) extern "C-unwind" fn persistent(wrapper: &Wrapper, call: Call) -> c_int {
    let mpi = wrapper.mpi;
    wrapper.around(
        call,
        |site| {
            let comm = mpi.comms.shared(mpi.library, wrapper.handle(call, COMM))?;
            // The request may outlive the handle, which registering needs.
            comm.record(&mpi.process);
            let transfer = Transfer::of_plain_call(wrapper, call, &comm, site)?;
            Some(Persistent::transfer(comm, transfer.op, transfer.receive))
        },
        |persistent, code| persistent.set_up(wrapper, call, COMM + 1, code),
    )
}

/// `MPI_Sendrecv` and its forms: two ops.
pub(crate) extern "C-unwind" fn exchange(wrapper: &Wrapper, call: Call) -> c_int {
    let (function, mut status) = (wrapper.function, StatusBuffer::default());
    let (last, blocks) = (function.comm_arg() + 1, function.form == Form::Blocking);
    let receive_args =
        if function.action == (Action::Exchange { replace: true }) { [1, 5] } else { [6, 8] };
    wrapper.around(
        call,
        |site| {
            let comm = wrapper.comm(call, function.comm_arg())?;
            let begin = |kind, args| {
                Transfer::of(wrapper, call, comm, kind, args, site)
                    .map(|it| it.begin(wrapper, comm))
            };
            let both = [begin(OpKind::Send, [1, 3]), begin(OpKind::Recv, receive_args)];
            if blocks && both[1].is_some() {
                want_status(wrapper, call, last, &raw mut status);
            }
            Some(both)
        },
        |both, code| {
            if !blocks {
                return Pending::posted_together(both, wrapper, call, last, code);
            }
            let sharers = both.iter().flatten().count() as u32;
            let ending = Ending::of_call(code, sharers);
            both.into_iter().flatten().for_each(|it| it.end_blocking(wrapper, call, last, ending));
        },
    )
}
