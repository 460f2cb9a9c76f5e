//! Probes, and the receives of messages that a probe has matched.
//!
//! A program may poll millions of times, so the failed probes on a communicator share one op, which
//! stays open until a probe succeeds.

use std::ffi::c_int;

use collscope_profiler::{CallSite, DType, Moment, Op, OpKind, Waiting};

use crate::abi::StatusBuffer;
use crate::call::Call;
use crate::comms::Comm;
use crate::functions::{Action, Form};
use crate::open_probe::{Envelope, OpenProbe};
use crate::requests::{Ending, Pending, Receive};
use crate::transfers::{envelope, want_status};
use crate::wrapper::{Wrapper, end};

const COMM: usize = 2;

fn probe_op(wrapper: &Wrapper, site: CallSite, (peer, tag): Envelope) -> Op<'static> {
    let op = wrapper.named_op(site).unmatched().message_tag(tag);
    peer.map_or(op, |peer| op.peer(peer))
}

fn takes_message(wrapper: &Wrapper) -> bool {
    wrapper.function.action == Action::Probe { matched: true }
}

/// `(source, tag, comm, [message], status)`
pub(crate) extern "C-unwind" fn blocking(wrapper: &Wrapper, call: Call) -> c_int {
    let mut status = StatusBuffer::default();
    wrapper.around(
        call,
        |site| {
            let comm = wrapper.comm(call, COMM)?;
            let wanted = envelope(wrapper, call, comm, 0, true)?;
            if takes_message(wrapper) {
                want_status(wrapper, call, 4, &raw mut status);
            }
            Some((comm.begin_rare(&wrapper.mpi.process, probe_op(wrapper, site, wanted)), site))
        },
        |(op, site), code| {
            end(op, code);
            (code == 0).then(|| note_message(wrapper, call, 3, site));
        },
    )
}

/// `(source, tag, comm, flag, [message], status)`
pub(crate) extern "C-unwind" fn polling(wrapper: &Wrapper, call: Call) -> c_int {
    let mut status = StatusBuffer::default();
    wrapper.around(
        call,
        |site| {
            if takes_message(wrapper) {
                want_status(wrapper, call, 5, &raw mut status);
            }
            Some(site)
        },
        |site, code| {
            // No thread may free a communicator that another is polling.
            let Some(comm) = (code == 0).then(|| wrapper.comm(call, COMM)).flatten() else {
                return;
            };
            let Some(wanted) = envelope(wrapper, call, comm, 0, true) else { return };
            note_poll(wrapper, comm, site, wanted, call.flag(3));
            call.flag(3).then(|| note_message(wrapper, call, 4, site));
        },
    )
}

fn note_poll(wrapper: &Wrapper, comm: &Comm, site: CallSite, wanted: Envelope, found: bool) {
    let mut open = comm.open_probe.lock();
    // A rank that asks for several envelopes in turn waits for any of them.
    let widen = |open: &OpenProbe| {
        let (peer, tag) = open.wanted;
        (peer.filter(|_| peer == wanted.0), tag.filter(|_| tag == wanted.1))
    };
    let wanted = open.as_ref().map_or(wanted, widen);
    if open.as_ref().is_none_or(|open| !found && open.wanted != wanted) {
        let op = probe_op(wrapper, site, wanted).nonblocking();
        let op = if open.is_some() { op.uncounted() } else { op };
        *open = Some(OpenProbe { wanted, op: Some(comm.begin_rare(&wrapper.mpi.process, op)) });
    }
    match open.as_mut().and_then(|open| open.op.as_mut()) {
        Some(op) if !found => op.wait(Waiting::Polling, Moment::now()),
        _ => *open = None,
    }
}

/// A matched message has its place in its sender's order from now on, so its receive begins here.
fn note_message(wrapper: &Wrapper, call: Call, message_arg: usize, site: CallSite) -> Option<()> {
    let mpi = takes_message(wrapper).then_some(wrapper.mpi)?;
    let (comm, status) = (wrapper.comm(call, COMM)?, mpi.library.status(call, message_arg + 1, 0)?);
    let (peer, tag) = (comm.peer(status.source)?, Some(status.tag as u32));
    let op = Op::new(OpKind::Recv, 0, DType::U8).peer(peer).message_tag(tag).nonblocking();
    let mut op = comm.begin_rare(&mpi.process, op.algo(wrapper.algo).call_site(site));
    Receive::new(comm, Some(peer), tag).note(&mut op, mpi.library, Some(status));
    let message = wrapper.handle_behind(call, message_arg).unwrap_or(0);
    mpi.messages.insert(mpi.library, message, Pending::new(op).into());
    Some(())
}

/// `(buffer, count, datatype, message, status or request)`
pub(crate) extern "C-unwind" fn receive_matched(wrapper: &Wrapper, call: Call) -> c_int {
    let (mpi, blocks) = (wrapper.mpi, wrapper.function.form == Form::Blocking);
    wrapper.around(
        call,
        |_| {
            let mut request = mpi.messages.lock().remove(wrapper.handle_behind(call, 3)?)?;
            if blocks {
                request.wait(Waiting::Blocked, Moment::now());
            }
            Some(request)
        },
        |request, code| match blocks {
            true => request.end(mpi.library, None, Ending::of_call(code, 1)),
            false => request.posted(wrapper, call, 4, code),
        },
    )
}
