//! Opens a file as plain bytes, whether it is compressed or saved as UTF-16.

use std::io::{self, Cursor, Read};

use encoding_rs_io::DecodeReaderBytes;
use flate2::read::MultiGzDecoder;

use super::limits::{FREE_EXPANSION_BYTES, MAX_EXPANSION};

/// How much of a file is looked at to tell its format.
pub const HEAD_BYTES: u64 = 64 << 10;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// A file's content: its first bytes, and a reader of the rest.
pub struct Content<'a> {
    pub head: Vec<u8>,
    rest: Box<dyn Read + 'a>,
    pub compressed: bool,
}

impl<'a> Content<'a> {
    /// `stored_bytes` is the size on disk, which bounds what a compressed file may expand to.
    pub fn open(raw: impl Read + 'a, stored_bytes: u64) -> Self {
        let stored = Self::peek(raw, GZIP_MAGIC.len() as u64, false);
        let compressed = stored.head == GZIP_MAGIC;
        let bytes: Box<dyn Read> = if compressed {
            // A pipe has no size.
            let left = match stored_bytes {
                0 => u64::MAX,
                bytes => bytes.saturating_mul(MAX_EXPANSION).saturating_add(FREE_EXPANSION_BYTES),
            };
            Box::new(Bounded { inner: MultiGzDecoder::new(stored.into_reader()), left })
        } else {
            Box::new(stored.into_reader())
        };
        Self::peek(DecodeReaderBytes::new(bytes), HEAD_BYTES, compressed)
    }

    fn peek(mut reader: impl Read + 'a, bytes: u64, compressed: bool) -> Self {
        let mut head = Vec::with_capacity(bytes as usize);
        // What came before an error is still of use, so the error waits until that has been read.
        let rest: Box<dyn Read> = match reader.by_ref().take(bytes).read_to_end(&mut head) {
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
