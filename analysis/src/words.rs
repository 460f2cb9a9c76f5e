//! Ranks, ops and call sites as the findings name them.

use std::borrow::Borrow;

use collscope_model::OpKind;
use collscope_model::job::{CommId, Frame, MessageTag, Numbering, OpRecord, Rank};
use collscope_model::text::{duration, rank_ranges};

use crate::matching::Matching;
use crate::sorted;

const RANGES_SHOWN: usize = 8;
const FRAMES_SHOWN: usize = 3;
const SIDES_SHOWN: usize = 4;

/// `rank 3` or `ranks 0-2,5`, from sorted ranks.
pub(crate) fn ranks(ranks: &[u32]) -> String {
    format!("rank{} {}", plural(ranks.len()), rank_ranges(ranks, RANGES_SHOWN))
}

/// The same for ranks that are given by their records.
pub(crate) fn names(matching: &Matching, of: impl IntoIterator<Item: Borrow<usize>>) -> String {
    ranks(&matching.globals(of))
}

/// `1 op` or `2 ops`.
pub(crate) fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", plural(count))
}

fn plural(count: usize) -> &'static str {
    if count == 1 { "" } else { "s" }
}

/// The form of a word that agrees with so many ranks.
pub(crate) fn agree<'w>(count: usize, one: &'w str, many: &'w str) -> &'w str {
    if count == 1 { one } else { many }
}

pub(crate) fn is(count: usize) -> &'static str {
    agree(count, "is", "are")
}

pub(crate) fn time(ns: i64) -> String {
    duration(ns.max(0) as u64)
}

/// The first few items, and how many more there are.
pub(crate) fn list(items: &[String], most: usize) -> String {
    let shown = items[..items.len().min(most)].join(", ");
    match items.len().saturating_sub(most) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Ranks, with the host, process and device of a single one or the host that several share.
pub(crate) fn who(matching: &Matching, of: &[usize]) -> String {
    let hosts = sorted(of.iter().map(|&rank| matching.rank(rank).host.as_deref()));
    let mut parts = Vec::new();
    if let [Some(host)] = hosts[..] {
        parts.push(host.to_owned());
    }
    if let [only] = of {
        parts.extend(matching.rank(*only).pid.map(|pid| format!("pid {pid}")));
        parts.extend(matching.rank(*only).device.map(|device| format!("device {device}")));
    }
    let ranks = names(matching, of);
    if parts.is_empty() { ranks } else { format!("{ranks} ({})", parts.join(", ")) }
}

pub(crate) fn kind(op: &OpRecord) -> &str {
    match op.call.kind {
        OpKind::Other => op.call.name.as_deref().unwrap_or("op"),
        kind => kind.name(),
    }
}

/// `allreduce #12`, or `send #3 to rank 1`.
pub(crate) fn op(matching: &Matching, rank: usize, op: &OpRecord) -> String {
    let record = matching.rank(rank);
    let numbered = op.call.numbering != Numbering::Unmatched;
    let number = if numbered { format!(" #{}", record.number_of(op)) } else { String::new() };
    format!("{}{number}{}", kind(op), route(matching, record, op))
}

/// ` to rank 1`, ` from any rank with tag 7`, or nothing for a collective.
fn route(matching: &Matching, rank: &Rank, op: &OpRecord) -> String {
    let tag = match op.call.message_tag {
        Some(MessageTag::Is(tag)) => format!(" with tag {tag}"),
        Some(MessageTag::Any) => " with any tag".to_owned(),
        None if op.call.kind.is_p2p() => String::new(),
        None => return String::new(),
    };
    let direction = if op.call.kind == OpKind::Send { "to" } else { "from" };
    format!(" {direction} {}{tag}", place(matching, rank, op, op.call.peer))
}

/// `allreduce #12 on "dp"`.
pub(crate) fn op_on(matching: &Matching, rank: usize, of: &OpRecord) -> String {
    let comm = matching.job.comm(matching.rank(rank).member_of(of).comm);
    format!("{} on \"{}\"", op(matching, rank, of), comm.label())
}

/// A rank of an op's communicator, by its global rank where that is known.
fn place(matching: &Matching, rank: &Rank, op: &OpRecord, place: Option<u32>) -> String {
    match place.map(|place| (place, matching.global_rank(rank.member_of(op).comm, place))) {
        Some((_, Some(global))) => format!("rank {global}"),
        Some((place, None)) => format!("the communicator's rank {place}"),
        None => "any rank".to_owned(),
    }
}

/// `"dp" (4 ranks)`, with the library if the job has several.
pub(crate) fn comm(matching: &Matching, comm: CommId) -> String {
    let comm = matching.job.comm(comm);
    let ends = [matching.job.comms().first(), matching.job.comms().last()];
    let several = ends.into_iter().flatten().any(|other| other.library != comm.library);
    let mut parts = Vec::from_iter(several.then(|| comm.library.to_string()));
    parts.extend(comm.size.map(|size| count(size as usize, "rank")));
    match &parts[..] {
        [] => format!("\"{}\"", comm.label()),
        _ => format!("\"{}\" ({})", comm.label(), parts.join(", ")),
    }
}

/// An op with its arguments: `allreduce of 256 f32, sum`.
pub(crate) fn call(matching: &Matching, rank: usize, op: &OpRecord) -> String {
    let (call, record) = (&op.call, matching.rank(rank));
    let mut text = format!("{}{}", if call.nonblocking { "nonblocking " } else { "" }, kind(op));
    match (call.count, call.dtype) {
        _ if call.kind == OpKind::Barrier => {}
        (Some(0), _) if call.kind == OpKind::Other => {}
        (Some(count), Some(dtype)) => text += &format!(" of {count} {dtype}"),
        (Some(count), None) => text += &format!(" of {count} elements"),
        (None, Some(dtype)) => text += &format!(" of {dtype}"),
        (None, None) => {}
    }
    if let Some(reduction) = call.reduction.filter(|_| call.kind.reduces()) {
        text += &format!(", {reduction}");
    }
    match call.kind {
        kind if kind.has_root() && call.peer.is_some() => {
            text + ", root " + &place(matching, record, op, call.peer)
        }
        _ => text + &route(matching, record, op),
    }
}

fn frame(frame: &Frame) -> String {
    let function = frame.function.as_ref().map(|name| format!(" in {name}"));
    frame.place() + &function.unwrap_or_default()
}

/// ` [tag] at train.rs:88`, or nothing.
pub(crate) fn site(op: &OpRecord) -> String {
    let tag = op.call.tag.as_ref().map(|tag| format!(" [{tag}]"));
    let at = op.call.frames().first().map(|first| format!(" at {}", frame(first)));
    tag.into_iter().chain(at).collect()
}

/// The callers of an op's call site, as continuation lines.
pub(crate) fn callers(op: &OpRecord) -> impl Iterator<Item = String> {
    op.call
        .frames()
        .iter()
        .take(FRAMES_SHOWN)
        .skip(1)
        .map(|caller| format!("  from {}", frame(caller)))
}

/// One line for each distinct text, about the ranks that share it, the largest group first.
pub(crate) fn by_text(
    texts: impl IntoIterator<Item = (String, usize)>,
    line: impl Fn(&[usize], &str) -> Vec<String>,
) -> Vec<String> {
    let texts = sorted(texts);
    let mut groups: Vec<_> = texts.chunk_by(|a, b| a.0 == b.0).collect();
    groups.sort_by_key(|group| (std::cmp::Reverse(group.len()), group[0].1));
    let ranks = |group: &[(String, usize)]| group.iter().map(|text| text.1).collect::<Vec<_>>();
    let shown = groups.iter().take(SIDES_SHOWN);
    let mut lines: Vec<String> = shown.flat_map(|group| line(&ranks(group), &group[0].0)).collect();
    let rest: usize = groups.iter().skip(SIDES_SHOWN).map(|group| group.len()).sum();
    if rest > 0 {
        lines.push(format!("and {}", count(rest, "other rank")));
    }
    lines
}
