//! Splits text into lines, in bounded memory.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::ops::ControlFlow;

use super::limits::MAX_LINE_BYTES;

/// How a text ended.
#[derive(Default)]
pub struct End {
    /// Its last line had no line break.
    pub unterminated: bool,
    /// How many lines were beyond the limit.
    pub too_long: u64,
    pub error: Option<io::Error>,
}

/// Calls `each` with every line that is not empty. A carriage return ends a line too, since
/// progress bars write nothing else. Of a line beyond the limit, only the end is kept.
pub fn read(text: impl Read, mut each: impl FnMut(&[u8]) -> ControlFlow<()>) -> End {
    let mut text = BufReader::with_capacity(128 << 10, text);
    let mut end = End::default();
    let (mut partial, mut shortened) = (Vec::new(), false);
    loop {
        let chunk = match text.fill_buf() {
            Ok([]) => break,
            Ok(chunk) => chunk,
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) => {
                end.error = Some(error);
                break;
            }
        };
        let mut start = 0;
        for stop in memchr::memchr2_iter(b'\n', b'\r', chunk) {
            let mut line = &chunk[start..stop];
            if !partial.is_empty() {
                partial.extend_from_slice(line);
                line = &partial;
            }
            if !line.is_empty() && each(line).is_break() {
                return end;
            }
            partial.clear();
            (start, shortened) = (stop + 1, false);
        }
        partial.extend_from_slice(&chunk[start..]);
        if partial.len() > MAX_LINE_BYTES {
            partial.drain(..partial.len() - MAX_LINE_BYTES / 16);
            end.too_long += u64::from(!std::mem::replace(&mut shortened, true));
        }
        let len = chunk.len();
        text.consume(len);
    }
    end.unterminated = !partial.is_empty();
    if end.unterminated {
        let _ = each(&partial);
    }
    end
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
