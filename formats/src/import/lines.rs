//! Splits text into lines, in bounded memory.

use std::borrow::Cow;
use std::io::{self, ErrorKind, Read};
use std::ops::ControlFlow;

use memchr::{memchr_iter, memchr2, memrchr2};

use super::limits::MAX_LINE_BYTES;
use super::needles::Needles;

/// How much is read at once. It stays in the processor's cache for each pass over it.
const BLOCK_BYTES: usize = 128 << 10;

/// How a text ended.
#[derive(Default)]
pub struct End {
    /// How many line feeds it has.
    pub lines: u64,
    /// Its last line had no line break.
    pub unterminated: bool,
    /// How many lines were beyond the limit.
    pub too_long: u64,
    pub error: Option<io::Error>,
}

/// Which line is wanted next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Next {
    Line,
    /// The next that holds a needle.
    Needle,
    Stop,
}

/// Calls `each` with every line that is not empty.
pub fn read(text: impl Read, mut each: impl FnMut(&[u8]) -> ControlFlow<()>) -> End {
    scan(
        text,
        &Needles::new([]),
        |_, line, _| if each(line).is_break() { Next::Stop } else { Next::Line },
    )
}

/// Calls `each` with the first line, those that it then asks for, and a last one that has no line
/// break. It gets the line's number, as an editor counts, and the index of each needle in it, after
/// that needle's position in some buffer.
///
/// A carriage return ends a line too, since progress bars write nothing else. Empty lines are
/// skipped. Of a line beyond the limit, only the end is kept.
pub fn scan(
    mut text: impl Read,
    needles: &Needles,
    mut each: impl FnMut(u64, &[u8], &[(usize, usize)]) -> Next,
) -> End {
    let mut end = End::default();
    let (mut buffer, mut kept, mut shortened) = (vec![0; BLOCK_BYTES], 0, false);
    let (mut found, mut next) = (Vec::new(), Next::Line);
    loop {
        if buffer.len() < kept + BLOCK_BYTES {
            buffer.resize(kept + BLOCK_BYTES, 0);
        }
        let len = match text.read(&mut buffer[kept..kept + BLOCK_BYTES]) {
            Ok(len) => len,
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) => {
                end.error = Some(error);
                0
            }
        };
        let filled = kept + len;
        let whole = match len {
            0 => filled,
            _ => memrchr2(b'\n', b'\r', &buffer[kept..filled]).map_or(0, |at| kept + at + 1),
        };
        if len == 0 {
            (end.unterminated, next) = (kept > 0, Next::Line);
        }
        let block = &buffer[..whole];
        found.clear();
        needles.find(block, |needle, at| found.push((at, needle)));
        found.sort();
        let (mut start, mut ahead) = (0, &found[..]);
        while start < whole {
            if next == Next::Needle {
                let wanted = ahead.first().map_or(whole, |found| found.0);
                let skipped = &block[start..wanted];
                end.lines += memchr_iter(b'\n', skipped).count() as u64;
                start += memrchr2(b'\n', b'\r', skipped).map_or(0, |at| at + 1);
            }
            let stop = memchr2(b'\n', b'\r', &block[start..]).map_or(whole, |at| start + at);
            let within;
            (within, ahead) = ahead.split_at(ahead.iter().take_while(|f| f.0 < stop).count());
            if start < stop {
                next = each(end.lines + 1, &block[start..stop], within);
            }
            if next == Next::Stop {
                return end;
            }
            end.lines += u64::from(block.get(stop) == Some(&b'\n'));
            start = stop + 1;
        }
        if len == 0 {
            return end;
        }
        shortened &= whole == 0;
        let mut from = whole;
        if filled - whole > MAX_LINE_BYTES {
            from = filled - MAX_LINE_BYTES / 16;
            end.too_long += u64::from(!std::mem::replace(&mut shortened, true));
        }
        if from > 0 {
            buffer.copy_within(from..filled, 0);
        }
        kept = filled - from;
    }
}

/// The line as text, without colour codes, and without the no-break spaces of a web page.
pub fn plain(line: &[u8]) -> Cow<'_, str> {
    let mut text = match str::from_utf8(line) {
        Ok(text) => Cow::Borrowed(text),
        Err(_) => String::from_utf8_lossy(line),
    };
    if !text.is_ascii() {
        text = Cow::Owned(text.replace('\u{a0}', " "));
    }
    if !text.contains('\x1b') {
        return text;
    }
    let mut pieces = text.split('\x1b');
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let code = piece.strip_prefix('[').map(|code| {
            let mut rest = code.trim_start_matches(|c| matches!(c, '0'..='?')).chars();
            rest.next();
            rest.as_str()
        });
        plain.push_str(code.unwrap_or(piece));
    }
    Cow::Owned(plain)
}
