//! Opens a file as plain bytes, whether it is compressed or saved as UTF-16.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::read::MultiGzDecoder;

use super::limits::{FREE_EXPANSION_BYTES, MAX_EXPANSION};

/// How much of a file is looked at to tell its format.
const HEAD_BYTES: u64 = 64 << 10;

/// A file's content: its first bytes, and a reader of the rest.
pub struct Content<'a> {
    pub head: Vec<u8>,
    rest: Box<dyn Read + 'a>,
    pub compressed: bool,
}

impl<'a> Content<'a> {
    /// `stored_bytes` is the size on disk, which bounds what a compressed file may expand to.
    pub fn open(raw: impl Read + 'a, stored_bytes: u64) -> Self {
        let mut content = Self::peek(raw, false);
        if content.head.starts_with(&[0x1f, 0x8b]) {
            // A pipe has no size.
            let limit = match stored_bytes {
                0 => u64::MAX,
                bytes => bytes.saturating_mul(MAX_EXPANSION).saturating_add(FREE_EXPANSION_BYTES),
            };
            let inner = MultiGzDecoder::new(content.into_reader());
            content = Self::peek(Bounded { inner, left: limit }, true);
        }
        let compressed = content.compressed;
        match content.head[..] {
            [0xef, 0xbb, 0xbf, ..] => _ = content.head.drain(..3),
            [first @ 0xff, 0xfe, ..] | [first @ 0xfe, 0xff, ..] => {
                content.head.drain(..2);
                let inner = BufReader::new(content.into_reader());
                content = Self::peek(Utf16 { inner, big_endian: first == 0xfe }, compressed);
            }
            _ => {}
        }
        content
    }

    fn peek(mut reader: impl Read + 'a, compressed: bool) -> Self {
        let mut head = Vec::with_capacity(HEAD_BYTES as usize);
        // What came before an error is still of use, so the error waits until that has been read.
        let rest: Box<dyn Read> = match reader.by_ref().take(HEAD_BYTES).read_to_end(&mut head) {
            Ok(_) => Box::new(reader),
            Err(error) => Box::new(Failed(Some(error))),
        };
        Self { head, rest, compressed }
    }

    pub fn into_reader(self) -> impl Read + 'a {
        Cursor::new(self.head).chain(self.rest)
    }
}

/// Why a file could not be read to its end, as the rest of a sentence.
pub fn describe(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "it is cut short".into(),
        _ => error.to_string(),
    }
}

struct Failed(Option<io::Error>);

impl Read for Failed {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().map_or(Ok(0), Err)
    }
}

struct Bounded<R> {
    inner: R,
    left: u64,
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.inner.read(into)?;
        self.left = self.left.checked_sub(len as u64).ok_or_else(|| {
            io::Error::other(format!(
                "it expands beyond the limit of {MAX_EXPANSION} times its size"
            ))
        })?;
        Ok(len)
    }
}

/// UTF-16 as ASCII. No format that is read here depends on any other character.
struct Utf16<R> {
    inner: R,
    big_endian: bool,
}

impl<R: BufRead> Read for Utf16<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        for (len, byte) in into.iter_mut().enumerate() {
            if self.inner.fill_buf()?.is_empty() {
                return Ok(len);
            }
            let mut unit = [0; 2];
            self.inner.read_exact(&mut unit)?;
            let unit =
                if self.big_endian { u16::from_be_bytes(unit) } else { u16::from_le_bytes(unit) };
            *byte = u8::try_from(unit).ok().filter(u8::is_ascii).unwrap_or(b'?');
        }
        Ok(into.len())
    }
}
