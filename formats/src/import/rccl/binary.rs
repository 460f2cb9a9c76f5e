//! The binary form: 160-byte records with no header, and trailers after two kinds of record.

use std::collections::VecDeque;
use std::io::{self, BufReader, Read};

use super::{Log, NAMES, Raw};
use crate::import::calls;
use crate::import::files::File;
use crate::import::open::describe;

const RECORD_BYTES: usize = 160;
/// The bytes that tell a record from anything else.
const CONTEXT_BYTES: usize = 40;
/// The pid of records that AMD's converter made from text.
const NO_PID: i64 = -1;

fn int(record: &[u8], offset: usize) -> i64 {
    record[offset..].first_chunk().map_or(0, |bytes| i32::from_le_bytes(*bytes).into())
}

fn long(record: &[u8], offset: usize) -> u64 {
    record[offset..].first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
}

/// Whether the bytes begin as a record does. The format has no magic number.
pub fn is_record(bytes: &[u8]) -> bool {
    let is_id = |id| (1..=1 << 22).contains(&id);
    bytes.len() >= CONTEXT_BYTES
        && (is_id(int(bytes, 0)) || int(bytes, 0) == NO_PID)
        && is_id(int(bytes, 4))
        && (-1..4096).contains(&int(bytes, 8))
        && (-1..4096).contains(&int(bytes, 12))
        && (1e6..1e14).contains(&f64::from_bits(long(bytes, 16)))
        && (-1..=1).contains(&int(bytes, 32))
        && (0..NAMES.len() as i64).contains(&int(bytes, 36))
}

fn raw(record: &[u8]) -> Raw<'static> {
    let int = |offset| Some(int(record, offset));
    Raw {
        name: NAMES[self::int(record, 36) as usize],
        pid: int(0).and_then(|pid| u32::try_from(pid).ok()),
        from_text: int(0) == Some(NO_PID),
        thread: int(4).map(|thread| thread as u64),
        device: int(8).and_then(calls::index),
        time_ms: f64::from_bits(long(record, 16)),
        captured: int(32) == Some(1),
        op_count: Some(long(record, 40)),
        send_buffer: long(record, 48),
        recv_buffer: long(record, 56),
        count: Some(long(record, 104)),
        datatype: int(112),
        op: int(116),
        root: int(120),
        size: int(124),
        comm: long(record, 128),
        stream: Some(long(record, 136)),
        rank: int(148),
        id: Some(long(record, 152)),
    }
}

/// Data that follows a record, perhaps after other threads' records.
struct Trailer {
    bytes: usize,
    /// The record whose sizes it holds, and the bytes in each number.
    sizes_of: Option<(usize, usize)>,
}

/// The input, with the bytes that have been looked at but not used.
struct Window<R> {
    input: BufReader<R>,
    ahead: Vec<u8>,
}

impl<R: Read> Window<R> {
    /// The next `len` bytes, or fewer at the end.
    fn peek(&mut self, len: usize) -> io::Result<&[u8]> {
        let missing = len.saturating_sub(self.ahead.len());
        self.input.by_ref().take(missing as u64).read_to_end(&mut self.ahead)?;
        Ok(&self.ahead[..len.min(self.ahead.len())])
    }
}

/// Reads a file that begins with a record.
pub fn read(input: impl Read, file: &File) -> Log {
    let mut log = Log::new(file);
    let mut window = Window { input: BufReader::with_capacity(64 << 10, input), ahead: Vec::new() };
    if let Err(fault) = records(&mut window, &mut log) {
        log.cut(fault);
    }
    log.finish()
}

fn records(window: &mut Window<impl Read>, log: &mut Log) -> Result<(), String> {
    let mut trailers: VecDeque<Trailer> = VecDeque::new();
    let (mut offset, mut pid) = (0, None);
    loop {
        let next = window.peek(RECORD_BYTES).map_err(|error| describe(&error))?;
        if next.is_empty() && trailers.is_empty() {
            return Ok(());
        }
        let used = if is_record(next) && *pid.get_or_insert(int(next, 0)) == int(next, 0) {
            if next.len() < RECORD_BYTES {
                return Err("it is cut short".into());
            }
            let raw = raw(next);
            let index = log.process.records.len();
            log.add(&raw)?;
            if raw.name == "AllToAllv" {
                // The converter writes these numbers in 32 bits.
                let width = if pid == Some(NO_PID) { 4 } else { 8 };
                let size = raw.size.and_then(calls::size).unwrap_or(0) as usize;
                trailers
                    .push_back(Trailer { bytes: 4 * size * width, sizes_of: Some((index, width)) });
            } else if raw.name == "CommInitAll" && raw.send_buffer != 0 {
                let devices = raw.root.and_then(calls::size).unwrap_or(0) as usize;
                trailers.push_back(Trailer { bytes: 4 * devices, sizes_of: None });
            }
            RECORD_BYTES
        } else if let Some(Trailer { bytes, sizes_of }) = trailers.pop_front() {
            let trailer = window.peek(bytes).map_err(|error| describe(&error))?;
            if trailer.len() < bytes {
                return Err("it is cut short".into());
            }
            if let Some((record, width)) = sizes_of {
                // It has four arrays: send counts, their offsets, receive counts and theirs.
                let array = |nth: usize| {
                    let numbers = trailer[nth * bytes / 4..][..bytes / 4].chunks(width);
                    numbers
                        .map(|n| if width == 4 { int(n, 0).max(0) as u64 } else { long(n, 0) })
                        .collect()
                };
                log.set_peer_counts(record, array(0), array(2));
            }
            bytes
        } else if next.len() < CONTEXT_BYTES {
            return Err("it is cut short".into());
        } else if offset == RECORD_BYTES {
            log.process.records.clear();
            return Err(format!(
                "its records are not the {RECORD_BYTES} bytes of RCCL 2.28; log as text instead"
            ));
        } else {
            return Err(format!("byte {offset} does not begin a record"));
        };
        window.ahead.drain(..used);
        offset += used;
    }
}
