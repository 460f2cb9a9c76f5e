//! Every call as one JSON object a line: rank after rank, each in the order issued.
//!
//! What the source does not know is left out. The field names are a promise: add, never rename.

use std::io::{self, Write};

use collscope_analysis::stats::state_name;
use collscope_model::Job;
use collscope_model::job::{Event, EventKind, MessageTag, Numbering, OpRecord, Rank, Time, Wait};
use serde::Serialize;

use super::{call_site, op_bytes};

/// Writes the job's ops and its other calls.
pub fn write(job: &Job, out: &mut impl Write) -> io::Result<()> {
    let mut emit = |line: Line<'_>| {
        serde_json::to_writer(&mut *out, &line)?;
        out.write_all(b"\n")
    };
    for rank in job.ranks() {
        let mut events = rank.events.iter().peekable();
        for (before, op) in rank.ops.iter().enumerate() {
            while let Some(event) = events.next_if(|event| event.ops_before <= before) {
                emit(event_line(job, rank, event))?;
            }
            emit(op_line(job, rank, op))?;
        }
        events.try_for_each(|event| emit(event_line(job, rank, event)))?;
    }
    Ok(())
}

/// Declares `Line`, whose listed fields are optional and left out when unknown.
macro_rules! line {
    ($($field:ident: $type:ty,)+) => {
        #[derive(Default, Serialize)]
        struct Line<'a> {
            rank: u32,
            op: &'a str,
            $(#[serde(skip_serializing_if = "Option::is_none")] $field: Option<$type>,)+
        }
    };
}

line! {
    host: &'a str,
    name: &'a str,
    library: &'a str,
    comm: &'a str,
    comm_name: &'a str,
    comm_rank: u32,
    comm_size: u32,
    mpi_rules: bool,
    seq: u64,
    op_count: u64,
    count: u64,
    recv_count: u64,
    send_counts: &'a [u64],
    recv_counts: &'a [u64],
    dtype: &'static str,
    bytes: u64,
    reduction: &'static str,
    root: u32,
    peer: u32,
    message_tag: u32,
    nonblocking: bool,
    uneven: bool,
    unmatched: bool,
    persistent: u32,
    algo: &'a str,
    tag: &'a str,
    call_site: String,
    function: &'a str,
    group: u32,
    step: u32,
    stream: String,
    thread: u64,
    color: i64,
    key: i64,
    new_comm: &'a str,
    address: String,
    state: &'static str,
    error_code: i32,
    phase: &'static str,
    waiting_on: u32,
    wait: &'static str,
    begin_ns: u64,
    started_ns: u64,
    end_ns: u64,
    end_observed: bool,
    duration_ns: u64,
}

/// A line for a call on one of the rank's communicators.
fn on<'a>(job: &'a Job, rank: &'a Rank, member: u32, op: &'a str) -> Line<'a> {
    let member = rank.members.get(member as usize);
    let comm = member.map(|member| job.comm(member.comm));
    Line {
        rank: rank.rank,
        op,
        host: rank.host.as_deref(),
        mpi_rules: comm.and_then(|comm| flag(comm.mpi_rules)),
        library: comm.map(|comm| &*comm.library),
        comm: comm.map(|comm| &*comm.id),
        comm_name: comm.and_then(|comm| comm.name.as_deref()),
        comm_rank: member.and_then(|member| member.comm_rank),
        comm_size: comm.and_then(|comm| comm.size),
        ..Line::default()
    }
}

fn op_line<'a>(job: &'a Job, rank: &'a Rank, op: &'a OpRecord) -> Line<'a> {
    let call = &*op.call;
    let unfinished = !op.state.is_complete();
    Line {
        name: call.name.as_deref(),
        seq: Some(op.seq),
        op_count: op.op_count,
        count: call.count,
        recv_count: call.recv_count,
        send_counts: call.peer_counts.as_ref().map(|counts| &counts.send[..]),
        recv_counts: call.peer_counts.as_ref().map(|counts| &counts.recv[..]),
        dtype: call.dtype.map(|dtype| dtype.name()),
        bytes: op_bytes(job, rank, op),
        reduction: call.reduction.map(|reduction| reduction.name()),
        root: call.peer.filter(|_| call.kind.has_root()),
        peer: call.peer.filter(|_| call.kind.is_p2p()),
        message_tag: match call.message_tag {
            Some(MessageTag::Is(tag)) => Some(tag),
            _ => None,
        },
        nonblocking: flag(call.nonblocking),
        uneven: flag(call.uneven),
        unmatched: flag(call.numbering == Numbering::Unmatched),
        persistent: match call.numbering {
            Numbering::Persistent(set_up) => Some(set_up),
            _ => None,
        },
        algo: call.algo.as_deref(),
        tag: call.tag.as_deref(),
        call_site: call_site(op),
        function: call.stack.as_deref().and_then(|stack| stack.first()?.function.as_deref()),
        group: (op.group != 0).then_some(op.group),
        step: op.step,
        stream: call.stream.map(hex),
        thread: call.thread,
        state: Some(state_name(op.state)),
        error_code: (op.error_code != 0).then_some(op.error_code),
        phase: op.phase.filter(|_| unfinished).map(|phase| phase.name()),
        waiting_on: op.waiting_on.filter(|_| unfinished),
        wait: match op.wait {
            Wait::Unstated => None,
            Wait::Posted => Some("posted"),
            Wait::Blocked => Some("blocked"),
            Wait::AnyOf => Some("any_of"),
        },
        end_observed: flag(op.end_observed),
        begin_ns: op.begin.map(Time::unix_ns),
        started_ns: op.started.map(Time::unix_ns),
        end_ns: op.end.map(Time::unix_ns),
        duration_ns: op.running_ns(),
        ..on(job, rank, op.member, call.kind.name())
    }
}

fn event_line<'a>(job: &'a Job, rank: &'a Rank, event: &'a Event) -> Line<'a> {
    let plain = |op| Line { rank: rank.rank, op, ..Line::default() };
    let on = |member, op| on(job, rank, member, op);
    let line = match event.kind {
        EventKind::CommCreate { member } => on(member, "comm_create"),
        EventKind::CommSplit { parent, color, key, member } => Line {
            color,
            key: Some(key),
            new_comm: member.and_then(|member| on(member, "").comm),
            ..on(parent, "comm_split")
        },
        EventKind::CommDestroy { member } => on(member, "comm_destroy"),
        EventKind::Register { member, address, bytes } => {
            Line { address: Some(hex(address)), bytes: Some(bytes), ..on(member, "register") }
        }
        EventKind::Deregister { member, address } => {
            Line { address: Some(hex(address)), ..on(member, "deregister") }
        }
        EventKind::GroupStart { group } => Line { group: Some(group), ..plain("group_start") },
        EventKind::GroupEnd { group } => Line { group: Some(group), ..plain("group_end") },
        EventKind::Other { ref name } => Line { name: Some(name), ..plain("other_call") },
    };
    Line { thread: event.thread, begin_ns: event.time.map(Time::unix_ns), ..line }
}

/// A flag is left out unless it is set.
fn flag(set: bool) -> Option<bool> {
    set.then_some(true)
}

/// Handles are text, since a reader that holds numbers as doubles would change them.
fn hex(handle: u64) -> String {
    format!("{handle:#x}")
}
