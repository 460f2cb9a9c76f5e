//! Makes a rank's line.

use std::cmp::Reverse;
use std::fmt::{Display, Write};

use collscope_model::Job;
use collscope_model::job::{Comm, MessageTag, Numbering, OpRecord, Rank, Time};

use super::{MARKER, OCCASIONS, Occasion, STATES, WAITS};

/// A write of under 4 KiB to a pipe is never mixed with another's.
const MOST_BYTES: usize = 3900;
/// Of a communicator's unfinished ops, only the oldest are listed.
const MOST_OPS: usize = 6;
const MOST_PEERS: usize = 32;
/// Of a longer name, the end is kept.
const MOST_CHARS: usize = 64;

#[derive(Default)]
struct Words(String);

impl Words {
    fn add(&mut self, key: &str, value: impl Display) {
        let _ = write!(self.0, " {key}={value}");
    }

    fn maybe(&mut self, key: &str, value: Option<impl Display>) {
        value.into_iter().for_each(|value| self.add(key, value));
    }

    fn flag(&mut self, key: &str, is_set: bool) {
        self.maybe(key, is_set.then_some(1));
    }

    fn text(&mut self, key: &str, text: Option<&str>) {
        self.maybe(key, text.map(|text| escaped(text, MOST_CHARS)));
    }
}

/// Text that is one word, and that no log collector has reason to change.
fn escaped(text: &str, most_chars: usize) -> String {
    let start = text.char_indices().rev().nth(most_chars - 1).map_or(0, |(at, _)| at);
    text[start..].bytes().fold(String::new(), |mut word, byte| {
        match byte.is_ascii_alphanumeric() || b"._-+/:#@".contains(&byte) {
            true => word.push(byte.into()),
            false => drop(write!(word, "%{byte:02x}")),
        }
        word
    })
}

fn name_of<T: PartialEq>(names: &[(T, &'static str)], value: T) -> Option<&'static str> {
    names.iter().find(|(known, _)| *known == value).map(|&(_, name)| name)
}

pub(super) fn line(job: &Job, rank: &Rank, occasion: Occasion) -> String {
    let micros = |time: Time| time.unix_ns() / 1000;
    let mut words = Words(MARKER.to_owned());
    words.add("rank", rank.rank);
    words.maybe("state", name_of(&OCCASIONS, occasion));
    words.maybe("of", job.world_size());
    words.text("host", rank.host.as_deref());
    words.maybe("pid", rank.pid);
    words.maybe("device", rank.device);
    words.text("run", job.run_id());
    words.maybe("since", rank.since.map(micros));
    words.maybe("at", rank.as_of.map(micros));
    if occasion == Occasion::Resumed {
        return words.0 + " end";
    }

    // If not all fit, those that it waits in come first, and then those that it used last.
    let mut order: Vec<usize> = (0..rank.members.len()).collect();
    order.sort_by_cached_key(|&member| {
        let ops = || rank.ops.iter().enumerate().filter(|(_, op)| op.member as usize == member);
        let is_busy = ops().any(|(_, op)| is_open(op));
        Reverse((is_busy, !rank.members[member].closed, ops().next_back().map(|(at, _)| at)))
    });
    let (mut comms, mut is_partial, mut hides_waits) =
        (String::new(), !rank.all_comms_listed, false);
    for member in order {
        let (comm, is_busy) = communicator(job, rank, member);
        if words.0.len() + comms.len() + comm.len() < MOST_BYTES {
            comms += &comm;
        } else {
            (is_partial, hides_waits) = (true, hides_waits || is_busy);
        }
    }
    words.flag("more_comms", is_partial);
    words.flag("more_waits", hides_waits || rank.comms_left_out > 0);
    words.0 + &comms + " end"
}

fn is_open(op: &OpRecord) -> bool {
    !op.state.is_complete() && !op.state.is_unreported()
}

/// Its words, and whether it has an unfinished op.
fn communicator(job: &Job, rank: &Rank, index: usize) -> (String, bool) {
    let member = &rank.members[index];
    let comm = job.comm(member.comm);
    let ops: Vec<&OpRecord> = rank.ops.iter().filter(|op| op.member as usize == index).collect();
    let open: Vec<&OpRecord> =
        ops.iter().copied().filter(|op| is_open(op)).take(MOST_OPS).collect();
    let is_among = |list: &[&OpRecord], op: &OpRecord| list.iter().any(|&o| std::ptr::eq(o, op));
    // A peer may be stuck in the op that this rank got through last, with other arguments.
    let last_ended = ops.iter().copied().rfind(|op| !is_open(op)).filter(|&op| {
        let is_ranks_last = rank.ops.last().is_some_and(|last| std::ptr::eq(last, op));
        is_ranks_last || !open.is_empty() || op.state.is_unreported()
    });
    let is_listed = |op: &OpRecord| is_among(&open, op) || is_among(last_ended.as_slice(), op);

    let mut words = Words::default();
    words.add("comm", format_args!("{}:{}", escaped(&comm.library, 255), escaped(&comm.id, 255)));
    words.maybe("place", member.comm_rank);
    words.maybe("size", comm.size);
    words.text("name", comm.name.as_deref());
    words.flag("mpi", comm.mpi_rules);
    let spacing = evenly_spaced(comm).filter(|_| !open.is_empty());
    words.maybe("members", spacing.map(|(first, step)| format!("{first}+{step}")));
    words.maybe("issued", member.progress.enqueued);
    words.maybe("completed", member.progress.completed);
    let peers = member.p2p_enqueued.as_deref().filter(|peers| peers.len() <= MOST_PEERS);
    let counts = |&(peer, sends, receives): &(u32, u64, u64)| format!("{peer}:{sends}:{receives}");
    let peers =
        peers.map_or("unknown".into(), |all| Vec::from_iter(all.iter().map(counts)).join(","));
    words.maybe("p2p", Some(peers).filter(|peers| !peers.is_empty()));
    words.flag("closed", member.closed);
    // A message says what happened first, and its details last.
    let error = member.error.as_ref().map(|it| String::from_iter(it.chars().take(MOST_CHARS)));
    words.text("error", error.as_deref());
    words.maybe("unrecorded", Some(member.unrecorded).filter(|&ops| ops > 0));
    let hides_ops = ops.iter().any(|op| !op.state.is_complete() && !is_listed(op));
    words.flag("more_ops", hides_ops || !member.all_unfinished_listed);
    ops.iter().filter(|op| is_listed(op)).for_each(|op| add_op(&mut words, op, rank.as_of));
    (words.0, !open.is_empty())
}

/// The first global rank and the step, if those give all its members, as they do for most groups.
fn evenly_spaced(comm: &Comm) -> Option<(u32, u32)> {
    let first = comm.global_rank(0)?;
    let step = comm.global_rank(1)?.checked_sub(first)?;
    let expected = (0..comm.size?).map(|place| first.checked_add(place.checked_mul(step)?));
    comm.ranks.iter().copied().eq(expected).then_some((first, step))
}

fn add_op(words: &mut Words, op: &OpRecord, now: Option<Time>) {
    let call = &op.call;
    let micros_ago = |time: Option<Time>| Some(now?.since(time?) / 1000);
    words.add("op", call.kind);
    words.add("seq", op.seq);
    words.maybe("is", name_of(&STATES, op.state));
    words.text("called", call.name.as_deref());
    words.maybe("count", call.count);
    words.maybe("type", call.dtype);
    words.maybe("reduce", call.reduction);
    words.maybe("peer", call.peer);
    words.maybe("began", micros_ago(op.begin));
    words.maybe("started", micros_ago(op.started));
    words.maybe("ended", micros_ago(op.end));
    words.text("tag", call.tag.as_deref());
    words.text("file", call.frames().first().map(|frame| &*frame.file));
    words.maybe("line", call.frames().first().map(|frame| frame.line).filter(|&line| line != 0));
    match call.numbering {
        Numbering::InOrder => {}
        Numbering::Persistent(init) => words.add("persistent", init),
        Numbering::Unmatched => words.flag("unmatched", true),
    }
    match call.message_tag {
        Some(MessageTag::Any) => words.add("mpi_tag", "any"),
        Some(MessageTag::Is(tag)) => words.add("mpi_tag", tag),
        None => {}
    }
    words.flag("nonblocking", call.nonblocking);
    words.flag("uneven", call.uneven);
    if op.state.is_complete() {
        return;
    }
    words.maybe("limit_ms", call.timeout_ms);
    words.maybe("wait", name_of(&WAITS, op.wait));
    words.maybe("phase", op.phase);
    words.maybe("waiting_on", op.waiting_on);
    words.maybe("group", Some(op.group).filter(|&group| group != 0));
    words.maybe("thread", call.thread);
    words.maybe("stream", call.stream);
    words.maybe("code", Some(op.error_code).filter(|&code| code != 0));
}
