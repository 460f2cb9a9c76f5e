//! The op that a line describes.

use std::sync::Arc;

use collscope_model::job::{
    Call, Frame, MessageTag, Numbering, OpRecord, OpState, PeerCounts, Time, Wait,
};
use collscope_model::{DType, OpKind, WorkResult};

use super::line::{Line, number, text};
use crate::import::torch::call::kind;

/// `intern` gives the shared copy of a call. The member and `seq` are left to the caller.
pub fn op(line: &Line<'_>, intern: impl FnOnce(Call) -> Arc<Call>) -> Result<OpRecord, String> {
    // Another tool's times may count from 0, which here stands for no time.
    let time = |field| number(field).and_then(|ns: u64| Time::from_unix_ns(ns.max(1)));
    let (begin, started) = (time(line.begin_ns), time(line.started_ns));
    let after = |(start, ns): (Time, u64)| Time::from_unix_ns(start.unix_ns().saturating_add(ns));
    let end = time(line.end_ns).or(started.or(begin).zip(number(line.duration_ns)).and_then(after));
    let state = match text(&line.state).map(str::to_ascii_lowercase).as_deref() {
        None if end.is_some() => OpState::Ended(WorkResult::Success),
        None | Some("issued") => OpState::Unknown,
        Some("pending") => OpState::Pending,
        Some("started") => OpState::Started,
        Some("late") => OpState::Late,
        Some("refused") => OpState::Refused,
        Some(result) => OpState::Ended(result.parse().map_err(|_| {
            format!("unknown state {result:?}: expected success, pending, started, timeout or comm_error")
        })?),
    };
    Ok(OpRecord {
        op_count: number(line.op_count),
        group: number(line.group).unwrap_or(0),
        step: number(line.step),
        wait: match text(&line.wait) {
            Some("posted") => Wait::Posted,
            Some("blocked") => Wait::Blocked,
            Some("any_of") => Wait::AnyOf,
            _ => Wait::Unstated,
        },
        phase: text(&line.phase).and_then(|phase| phase.parse().ok()),
        waiting_on: number(line.waiting_on),
        error_code: line.error_code.unwrap_or(0),
        begin: begin.or(started),
        started,
        end,
        end_observed: line.end_observed.unwrap_or(false),
        ..OpRecord::new(intern(call(line)), 0, 0, state)
    })
}

fn call(line: &Line<'_>) -> Call {
    let op = line.op.0.trim();
    let kind = op.parse().unwrap_or_else(|_| kind(op));
    let own_name = (kind == OpKind::Other && !op.eq_ignore_ascii_case("other")).then_some(op);
    let mut dtype = text(&line.dtype).and_then(|dtype| dtype.parse().ok());
    let mut count = number(line.count);
    if let Some(bytes) = number(line.bytes).filter(|_| count.is_none() || dtype.is_none()) {
        let (unit, ranks) =
            (dtype.unwrap_or(DType::U8), number(line.comm_size).unwrap_or(1).max(1));
        (dtype, count) = (Some(unit), Some(bytes / kind.bytes(1, unit, ranks)));
    }
    let counts = line.send_counts.clone().zip(line.recv_counts.clone());
    let tagged = line.mpi_rules == Some(true) && kind.is_p2p();
    Call {
        name: text(&line.name).or(own_name).map(Arc::from),
        count,
        recv_count: number(line.recv_count),
        peer_counts: counts.map(|(send, recv)| Box::new(PeerCounts { send, recv })),
        dtype: dtype.filter(|_| kind != OpKind::Barrier),
        reduction: text(&line.reduction).and_then(|reduction| reduction.parse().ok()),
        peer: number(if kind.has_root() { line.root } else { line.peer }),
        message_tag: number(line.message_tag)
            .map(MessageTag::Is)
            .or(tagged.then_some(MessageTag::Any)),
        numbering: match number(line.persistent) {
            _ if line.unmatched == Some(true) => Numbering::Unmatched,
            Some(set_up) => Numbering::Persistent(set_up),
            None => Numbering::InOrder,
        },
        nonblocking: line.nonblocking.unwrap_or(false),
        uneven: line.uneven.unwrap_or(false),
        algo: text(&line.algo).map(Arc::from),
        tag: text(&line.tag).map(Arc::from),
        stack: text(&line.call_site).map(|site| [frame(site, text(&line.function))].into()),
        stream: text(&line.stream).and_then(|stream| match stream.strip_prefix("0x") {
            Some(hex) => u64::from_str_radix(hex, 16).ok(),
            None => stream.parse().ok(),
        }),
        thread: number(line.thread),
        ..Call::new(kind)
    }
}

fn frame(site: &str, function: Option<&str>) -> Frame {
    let split = site.rsplit_once(':').and_then(|(file, line)| Some((file, line.parse().ok()?)));
    let (file, line) = split.unwrap_or((site, 0));
    Frame { function: function.map(Arc::from), file: file.into(), line }
}
