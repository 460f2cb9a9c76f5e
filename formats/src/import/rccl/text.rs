//! The text form, which only looks like JSON, and the true JSON that AMD's converter makes of it.

use std::hash::BuildHasher;
use std::io::Read;
use std::ops::ControlFlow;

use memchr::memmem::find;

use super::{Log, Raw};
use crate::import::calls::{self, Ending, Record, What};
use crate::import::files::File;
use crate::import::limits::{MAX_NAME_BYTES, MAX_NESTING};
use crate::import::plain::{Sink, Tree, Value, json};
use crate::import::{lines, open};

/// Whether these first bytes open the text form.
pub fn is_text(head: &[u8]) -> bool {
    let head = lines::plain(&head[..head.len().min(256)]);
    let Some(rest) = head.trim_start().strip_prefix('{') else { return false };
    ["version :", "hostname :"].iter().any(|key| rest.trim_start().starts_with(key))
}

/// Whether these first bytes open the converter's JSON.
pub fn is_json(head: &[u8]) -> bool {
    let keys = ["\"version\"", "\"calls\"", "\"graphID\""];
    head.trim_ascii_start().starts_with(b"{")
        && keys.iter().all(|key| find(head, key.as_bytes()).is_some())
}

/// Reads the text form.
pub fn read(text: impl Read, file: &File) -> Log {
    let mut log = Log::new(file);
    let (mut depth, mut number) = (0u64, 0u64);
    // The recorder writes a comma only together with the record after it.
    let mut promises_more = false;
    log.process.ending = Ending::NotExited;
    let end = lines::read(text, |line| {
        number += 1;
        let line = lines::plain(line);
        if let Some(last) = line.trim_end().chars().next_back() {
            promises_more = last == ',';
        }
        match text_line(&mut log, line.trim(), &mut depth) {
            Ok(()) => ControlFlow::Continue(()),
            Err(why) => {
                log.cut(format!("line {number}: {why}"));
                ControlFlow::Break(())
            }
        }
    });
    if let Some(error) = end.error {
        log.cut(open::describe(&error));
    } else if promises_more {
        log.cut("it is cut short".into());
    }
    log.finish()
}

fn text_line(log: &mut Log, line: &str, depth: &mut u64) -> Result<(), String> {
    let mut brace = |what| log.process.records.push(Record { time: None, thread: None, what });
    match line.as_bytes() {
        [] => {}
        [b'{'] | [b'{', b','] => {
            if *depth > MAX_NESTING as u64 {
                return Err("its groups nest deeper than the limit".into());
            }
            (*depth > 0).then(|| brace(What::GroupStart));
            *depth += 1;
        }
        [b'}', ..] => {
            *depth = depth.checked_sub(1).ok_or("it closes a group that is not open")?;
            match depth {
                0 => log.process.ending = Ending::Exited,
                _ => brace(What::GroupEnd),
            }
        }
        _ if line.starts_with("version :") => {}
        _ if line.starts_with("hostname :") => {
            let host = line["hostname :".len()..].split(',').next().unwrap_or_default().trim();
            log.process.host = Some(host[..host.floor_char_boundary(MAX_NAME_BYTES)].into());
        }
        _ => {
            let (name, body) = line.split_once(" : [").ok_or("it is no call")?;
            let is_name =
                name.len() <= 64 && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
            let has_end = body.contains("]]") || body.starts_with("time :") && body.contains(']');
            if !is_name || !has_end {
                return Err("it is cut short or garbled".into());
            }
            // A list's opening bracket sticks to its first key.
            let pairs = body.split(',').filter_map(|pair| {
                let (key, value) = pair.rsplit_once(" : ")?;
                Some((key.rsplit('[').next()?.trim(), value.split(']').next()?.trim()))
            });
            let list = |key: &str| {
                let (numbers, _) = body.split_once(key)?.1.split_once(']')?;
                numbers
                    .split(',')
                    .map(|number| number.trim().parse().ok())
                    .collect::<Option<Vec<u64>>>()
            };
            let sizes = || list("sendcounts : [").zip(list("recvcounts : ["));
            add(log, name, &pairs.collect::<Vec<_>>(), sizes)?;
        }
    }
    Ok(())
}

/// Adds a call from its keys and values. Of two with one key, the first counts.
fn add(
    log: &mut Log,
    name: &str,
    pairs: &[(&str, &str)],
    sizes: impl FnOnce() -> Option<(Vec<u64>, Vec<u64>)>,
) -> Result<(), String> {
    // The converter names the group calls as well as marking them.
    if name.starts_with("Group") {
        return Ok(());
    }
    let get = |key: &str| pairs.iter().find(|pair| pair.0 == key).map(|pair| pair.1);
    let int = |key| get(key)?.parse::<i64>().ok();
    let unsigned = |key| get(key)?.parse::<u64>().ok();
    let address = |key| get(key).map(pointer);
    let mut raw = Raw {
        name,
        pid: int("pid").and_then(|pid| u32::try_from(pid).ok()),
        from_text: get("pid").is_none_or(|pid| pid == "-1"),
        thread: get("thread").map(|thread| thread.parse().unwrap_or_else(|_| pointer(thread))),
        device: int("device").and_then(calls::index),
        time_ms: get("time").and_then(|time| time.parse().ok()).unwrap_or(0.0),
        captured: int("captured") == Some(1),
        // Only the converter writes the context's `pid`, and its opCount is decimal.
        op_count: get("opCount").and_then(|count| {
            u64::from_str_radix(count, if get("pid").is_some() { 10 } else { 16 }).ok()
        }),
        send_buffer: address("addr").unwrap_or(0),
        recv_buffer: ["returned handle", "returned_handle", "handle"]
            .into_iter()
            .find_map(address)
            .unwrap_or(0),
        count: unsigned("count"),
        datatype: int("datatype"),
        op: int("op"),
        root: int("root").or(int("dev")),
        size: int("nranks").or(int("size")),
        comm: address("comm").unwrap_or(0),
        stream: address("stream"),
        rank: int("globalrank").or(int("rank")),
        // A sanitised id is numbered within its own file, so it matches nothing in another.
        id: unsigned("uniqueID"),
    };
    match name {
        "CommSplit" => {
            (raw.id, raw.size, raw.rank) = (Some(raw.comm), int("color"), int("key"));
            raw.comm = address("newcomm").unwrap_or(0);
        }
        "CommRegister" => raw.count = raw.count.or(unsigned("size")),
        _ => {}
    }
    let index = log.process.records.len();
    log.add(&raw)?;
    if let Some((send, recv)) = (name == "AllToAllv").then(sizes).flatten() {
        log.set_peer_counts(index, send, recv);
    }
    Ok(())
}

/// A pointer, or a stand-in for the name that the converter gave it, such as `comm_001`.
fn pointer(text: &str) -> u64 {
    match text {
        "(nil)" => 0,
        _ => {
            let address = text.strip_prefix("0x").and_then(|hex| u64::from_str_radix(hex, 16).ok());
            address.unwrap_or_else(|| {
                (rustc_hash::FxBuildHasher.hash_one(text) | 1 << 63) & !0xffff_ffff
            })
        }
    }
}

/// Reads the converter's JSON.
pub fn read_json(input: &[u8], file: &File) -> Log {
    let mut log = Log::new(file);
    if let Some(fault) = json::read(input, &mut log).fault {
        log.cut(fault);
    }
    log.finish()
}

impl Sink for Log {
    const KEY: &'static [u8] = b"calls";

    fn item(&mut self, tree: &Tree<'_>, item: Value) -> Result<(), String> {
        let text = |value| str::from_utf8(tree.bytes(value)?).ok();
        let name = tree.get(item, b"type").and_then(text).filter(|name| name.len() <= 64);
        let name = name.ok_or("a call has no type")?;
        if let Some(calls) = tree.get(item, b"calls") {
            self.add(&Raw { name: "GroupStart", ..Raw::default() })?;
            tree.list(calls).iter().try_for_each(|call| self.item(tree, *call))?;
            return self.add(&Raw { name: "GroupEnd", ..Raw::default() });
        }
        let inner = tree.pairs(item).iter().flat_map(|&[_, value]| tree.pairs(value));
        let scalar = |&[key, value]: &[Value; 2]| {
            let key = text(key)?;
            let value = match value {
                Value::Int(id) if key == "uniqueID" => (id as u64).to_string(),
                Value::Int(int) => int.to_string(),
                Value::Float(float) => float.to_string(),
                _ => text(value)?.to_owned(),
            };
            Some((key, value))
        };
        let pairs: Vec<_> = tree.pairs(item).iter().chain(inner).filter_map(scalar).collect();
        let pairs: Vec<_> = pairs.iter().map(|(key, value)| (*key, value.as_str())).collect();
        let list = |key: &[u8]| {
            let numbers = tree.list(tree.get(item, key)?).iter();
            numbers
                .map(|&number| u64::try_from(tree.int(number)?).ok())
                .collect::<Option<Vec<u64>>>()
        };
        add(self, name, &pairs, || list(b"sendcounts").zip(list(b"recvcounts")))
    }
}
