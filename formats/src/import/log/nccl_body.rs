//! What follows `NCCL INFO` on a line, for every release of NCCL and RCCL.

use std::sync::Arc;

use collscope_model::OpKind;

use super::scan::{after, around, decimal, decimal_after, hex, hex_after};
use crate::import::calls::{self, Calls, Init, Op, SplitFrom, What};
use crate::import::limits::MAX_NAME_BYTES;
use crate::import::torch;

/// What a line's body turned out to be.
pub enum Body {
    Call(What),
    /// It is one of the many lines that say nothing of calls.
    Irrelevant,
    /// It is the line of a call that moves data, with parts missing.
    Garbled,
}

/// Whether this is the beginning of a call's line, without its end.
pub fn is_unfinished(body: &str) -> bool {
    let body = body.trim();
    if body.contains("opCount") && !body.contains("sendbuff") && body.len() > 60 {
        return false;
    }
    if let Some(fields) = after(body, "opCount ") {
        let stream = after(fields, "stream").and_then(hex);
        let in_suffix = |rest: &str| {
            let rest = rest.trim();
            !rest.is_empty() && "task".starts_with(rest)
                || rest.starts_with("task") && decimal_after(rest, "globalrank").is_none()
        };
        return stream.is_none_or(|(_, rest)| in_suffix(rest));
    }
    if after(body, "comm 0x").is_some() && (body.contains("nranks") || body.len() < 64) {
        return !body.contains("START") && !body.contains("COMPLETE");
    }
    // A lone word, or a name and the start of `opCount`.
    let (name, rest) = body.split_once(' ').unwrap_or((body, ""));
    !body.is_empty()
        && (rest.is_empty()
            || name.ends_with(':') && "opCount".starts_with(rest)
            || name == "comm" && "0x".starts_with(rest)
            || name.starts_with("nccl") && "comm 0x".starts_with(rest))
}

/// Parses a body. `device` and `thread` are from the line's prefix.
pub fn parse(body: &str, device: Option<u32>, thread: Option<u64>, calls: &mut Calls) -> Body {
    if let Some((name, fields)) = around(body, "opCount") {
        let name = name.trim_end();
        let Some(name) = name.strip_suffix(':').or(name.is_empty().then_some("")) else {
            return Body::Irrelevant;
        };
        let name =
            name.rsplit(|c: char| !c.is_ascii_alphanumeric() && c != '_').next().unwrap_or("");
        return match op(name, fields, device, thread, calls) {
            Some(what) => Body::Call(what),
            // Other lines have an opCount too, but no buffers.
            None if fields.contains("sendbuff") || fields.len() < 32 => Body::Garbled,
            None => Body::Irrelevant,
        };
    }
    lifecycle(body).map_or(Body::Irrelevant, Body::Call)
}

fn op(
    name: &str,
    fields: &str,
    device: Option<u32>,
    thread: Option<u64>,
    calls: &mut Calls,
) -> Option<What> {
    let (op_count, rest) = hex(fields)?;
    let (count, rest) = decimal(after(after(rest, "recvbuff")?, "count")?)?;
    let (datatype, rest) = decimal(after(rest, "datatype")?)?;
    let (op, rest) = decimal(rest.trim_start().strip_prefix("op")?)?;
    let root = rest.trim_start().strip_prefix("root").and_then(decimal);
    let rest = root.map_or(rest, |(_, rest)| rest);
    let (comm, rest) = hex(rest.trim_start().strip_prefix("comm")?)?;
    let (size, rest) = decimal(rest.trim_start().strip_prefix("[nranks=")?)?;
    let (size, rest) = (calls::size(size)?, rest.strip_prefix(']')?);
    // One-sided calls take no place in the communicator's sequence.
    if name.ends_with("Signal") {
        return Some(What::Other(name[..name.len().min(MAX_NAME_BYTES)].into()));
    }
    let kind = match torch::call::kind(name) {
        OpKind::AllToAllV if !name.ends_with(['v', 'V']) => OpKind::AllToAll,
        OpKind::Other if name.ends_with("Bcast") => OpKind::Broadcast,
        kind => kind,
    };
    // One tree prints the count as 32 bits, so it may have come out negative.
    let count = u64::try_from(count).ok().filter(|_| kind != OpKind::AllToAllV);
    let mut call = calls::call(kind, count, [Some(datatype), Some(op), root.map(|root| root.0)]);
    if kind == OpKind::Other && !name.is_empty() {
        call.name = Some(Arc::from(&name[..name.len().min(MAX_NAME_BYTES)]));
    }
    (call.stream, call.thread) = (hex_after(rest, "stream"), thread);
    let suffix = |key| decimal_after(rest, key).and_then(calls::index);
    Some(What::Op(Op {
        call: calls.share(call),
        comm,
        size: Some(size),
        rank: suffix("globalrank").filter(|&rank| rank < size),
        device,
        op_count: Some(op_count),
        task: suffix("task"),
    }))
}

/// The lines that end in `- Init START`, `- Destroy COMPLETE` and the like.
fn lifecycle(body: &str) -> Option<What> {
    let (comm, fields) = hex(after(body, "comm 0x")?)?;
    let mut stage = fields.match_indices('-').map(|(dash, _)| fields[dash + 1..].trim_start());
    let (action, finished) = stage.find_map(|stage| {
        let action =
            ["Init", "Destroy", "Abort"].into_iter().find(|action| stage.starts_with(action))?;
        let moment = stage[action.len()..].trim_start();
        let finished = moment.starts_with("COMPLETE");
        (finished || moment.starts_with("START")).then_some((action, finished))
    })?;
    match action {
        "Destroy" => return finished.then_some(What::Destroy { comm, returned: true }),
        "Abort" => return finished.then_some(What::Abort { comm }),
        _ => {}
    }
    let size = calls::size(decimal_after(fields, "nranks")?)?;
    let split = hex_after(fields, "parent").filter(|&parent| parent != 0).and_then(|parent| {
        let count = decimal_after(fields, "splitCount").or(decimal_after(fields, "childCount"));
        let (color, key) = (decimal_after(fields, "color")?, decimal_after(fields, "key")?);
        Some(SplitFrom { parent, count: count.map(|count| count as u64), color, key })
    });
    Some(What::Init(Box::new(Init {
        comm: Some(comm),
        id: hex_after(fields, "commId"),
        size,
        rank: calls::index(decimal_after(fields, "rank")?).filter(|&rank| rank < size)?,
        device: decimal_after(fields, "cudaDev").and_then(calls::index),
        bus: hex_after(fields, "busId"),
        unfinished: !finished,
        split,
    })))
}
