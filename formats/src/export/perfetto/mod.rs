//! Chrome trace JSON, for Perfetto: a process for each rank and a track for each communicator.

mod span;

use std::borrow::Borrow;
use std::io::{self, Write};

use collscope_analysis::stats::{is_unfinished, state_name};
use collscope_model::Job;
use collscope_model::job::{Comm, OpState, Rank};
use serde_json::{Map, Value, json};

use self::span::{Axis, Span};
use super::{call_site, op_bytes};

/// Writes the job's ops, with the phases of those that were sampled.
pub fn write(job: &Job, out: &mut impl Write) -> io::Result<()> {
    write_on(Axis::of(job.ranks()), job, [job], out)
}

/// Writes a job that is held a few ranks at a time. `overview` has all ranks, with or without ops.
pub fn write_parts(
    overview: &Job,
    parts: impl Iterator<Item = Job>,
    out: &mut impl Write,
) -> io::Result<()> {
    let (first, last) = overview.span().unwrap_or_default();
    write_on(Axis::between(first, last), overview, parts, out)
}

fn write_on(
    axis: Axis,
    overview: &Job,
    parts: impl IntoIterator<Item = impl Borrow<Job>>,
    out: &mut impl Write,
) -> io::Result<()> {
    let about = match axis {
        Axis::Clock { first, .. } => json!({ "start_unix_ns": first.to_string() }),
        Axis::Order { .. } => json!({ "times": "not recorded: ops are placed in their order" }),
    };
    write!(out, r#"{{"displayTimeUnit":"ns","otherData":{about},"traceEvents":["#)?;
    let mut events = Events { out, separator: "\n", origin: axis.first(), pid: 0, tid: 0 };
    // Perfetto takes a thread id to be unique across processes, and one equal to a pid as special.
    let mut next_tid = overview.ranks().last().map_or(0, |rank| u64::from(rank.rank)) + 1;
    for part in parts {
        write_ranks(part.borrow(), axis, &mut events, &mut next_tid)?;
    }
    events.out.write_all(b"\n]}\n")
}

fn write_ranks(
    job: &Job,
    axis: Axis,
    events: &mut Events<'_, impl Write>,
    next_tid: &mut u64,
) -> io::Result<()> {
    for rank in job.ranks() {
        (events.pid, events.tid) = (rank.rank, rank.rank.into());
        let host = rank.host.as_ref().map_or(String::new(), |host| format!(" ({host})"));
        events.metadata("process_name", json!({ "name": format!("rank {}{host}", rank.rank) }))?;
        events.metadata("process_sort_index", json!({ "sort_index": rank.rank }))?;
        for (member, spans) in rank.members.iter().zip(span::spans(rank, axis)) {
            let comm = job.comm(member.comm);
            let lanes = spans.iter().map(|span| span.lane + 1).max().unwrap_or(1);
            for lane in 0..lanes {
                events.tid = *next_tid + lane as u64;
                events.metadata("thread_name", json!({ "name": track_name(comm, lane) }))?;
            }
            for span in &spans {
                events.tid = *next_tid + span.lane as u64;
                events.op(job, rank, comm, span)?;
            }
            *next_tid += lanes as u64;
        }
    }
    Ok(())
}

fn track_name(comm: &Comm, lane: usize) -> String {
    match lane {
        0 => format!("{} {}", comm.library, comm.label()),
        _ => format!("{} {} (concurrent {lane})", comm.library, comm.label()),
    }
}

/// The array of events, written to one track at a time.
struct Events<'a, W> {
    out: &'a mut W,
    separator: &'static str,
    /// Times count from here, since a double cannot hold Unix time to the nanosecond.
    origin: u64,
    pid: u32,
    tid: u64,
}

impl<W: Write> Events<'_, W> {
    fn open(&mut self, kind: char, name: &str) -> io::Result<()> {
        let separator = std::mem::replace(&mut self.separator, ",\n");
        let (pid, tid) = (self.pid, self.tid);
        write!(self.out, r#"{separator}{{"ph":"{kind}","pid":{pid},"tid":{tid},"name":"#)?;
        Ok(serde_json::to_writer(&mut *self.out, name)?)
    }

    fn metadata(&mut self, name: &str, args: Value) -> io::Result<()> {
        self.open('M', name)?;
        write!(self.out, r#","args":{args}}}"#)
    }

    fn slice(&mut self, category: &str, name: &str, at: [u64; 2], args: Value) -> io::Result<()> {
        let micros = |ns: u64| format!("{}.{:03}", ns / 1_000, ns % 1_000);
        let (ts, dur) = (micros(at[0].saturating_sub(self.origin)), micros(at[1] - at[0]));
        self.open('X', name)?;
        write!(self.out, r#","cat":"{category}","ts":{ts},"dur":{dur},"args":{args}}}"#)
    }

    fn op(&mut self, job: &Job, rank: &Rank, comm: &Comm, span: &Span<'_>) -> io::Result<()> {
        let Some(kind) = span.op.map(|op| op.call.kind).or(span.sample.map(|s| s.kind)) else {
            return Ok(());
        };
        let (category, name) = match span.op.filter(|op| is_unfinished(op)) {
            Some(op) if matches!(op.state, OpState::Ended(_)) => {
                ("unfinished", format!("{kind} ({})", state_name(op.state)))
            }
            Some(_) => ("unfinished", format!("{kind} (unfinished)")),
            None => ("op", kind.to_string()),
        };
        self.slice(category, &name, [span.start, span.end], arguments(job, rank, comm, span))?;
        for piece in span.pieces() {
            let time = span.sample.and_then(|sample| sample.phase(piece.phase));
            let args = json!({ "total_ns": time.map(|time| time.total_ns) });
            self.slice("phase", piece.phase.name(), [piece.start, piece.end], args)?;
        }
        Ok(())
    }
}

fn arguments(job: &Job, rank: &Rank, comm: &Comm, span: &Span<'_>) -> Value {
    let mut args = Map::new();
    let mut set = |key: &str, value: Value| {
        if !value.is_null() {
            args.insert(key.into(), value);
        }
    };
    if let Some(sample) = span.sample {
        set("seq", json!(sample.seq));
        set("bytes", json!(sample.bytes));
        set("dtype", json!(sample.dtype.name()));
        set("algo", json!(sample.algo.as_deref()));
        set("tag", json!(sample.tag.as_deref()));
        set("peer", json!(sample.peer));
        set("step", json!(sample.step));
        set("state", json!(sample.result.name()));
        set("queued_ns", json!(sample.queued_ns));
        set("timer", json!(sample.timer.name()));
        set("forced", json!(sample.forced.then_some(true)));
    }
    if let Some(op) = span.op {
        set("seq", json!(op.seq));
        set("name", json!(op.call.name.as_deref()));
        set("bytes", json!(op_bytes(job, rank, op)));
        set("dtype", json!(op.call.dtype.map(|dtype| dtype.name())));
        set("algo", json!(op.call.algo.as_deref()));
        set("tag", json!(op.call.tag.as_deref()));
        set("peer", json!(op.call.peer));
        set("step", json!(op.step));
        set("state", json!(state_name(op.state)));
        set("call_site", json!(call_site(op)));
        set("end_only_observed", json!(op.end_observed.then_some(true)));
        if is_unfinished(op) {
            set("phase", json!(op.phase.map(|phase| phase.name())));
            set("waiting_on_rank", json!(op.waiting_on.and_then(|peer| comm.global_rank(peer))));
        }
    }
    Value::Object(args)
}
