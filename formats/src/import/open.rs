//! Opens a file as plain bytes, whether it is compressed or saved as UTF-16.

use std::io::{self, BufReader, Cursor, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use encoding_rs_io::DecodeReaderBytes;
use flate2::read::MultiGzDecoder;
use lzma_rust2::XzReader;

use super::limits::{FREE_EXPANSION_BYTES, MAX_EXPANSION, MAX_WINDOW_BYTES};

/// How much of a file is looked at to tell its format.
pub const HEAD_BYTES: u64 = 64 << 10;

/// The length of the longest magic number of a compressed file.
const MAGIC_BYTES: u64 = 6;

/// How much a file may expand to, with all that is packed in it.
#[derive(Clone, Debug, Default)]
pub struct Allowance(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    stored: AtomicU64,
    expanded: AtomicU64,
}

impl Allowance {
    /// Notes that the file has at least this size. That of a pipe shows only as it is read.
    pub fn store(&self, bytes: u64) {
        self.0.stored.fetch_max(bytes, Ordering::Relaxed);
    }

    pub fn spend(&self, bytes: u64) -> io::Result<()> {
        let expanded = self.0.expanded.fetch_add(bytes, Ordering::Relaxed).saturating_add(bytes);
        let earned = self.0.stored.load(Ordering::Relaxed).saturating_mul(MAX_EXPANSION);
        if expanded.saturating_sub(FREE_EXPANSION_BYTES) <= earned {
            return Ok(());
        }
        Err(beyond_limit(format!("it expands beyond the limit of {MAX_EXPANSION} times its size")))
    }
}

/// The error for an input that is refused, as opposed to a damaged one.
pub fn beyond_limit(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::QuotaExceeded, why)
}

/// A file's content: its first bytes, and a reader of the rest.
pub struct Content<'a> {
    pub head: Vec<u8>,
    rest: Box<dyn Read + 'a>,
    pub compressed: bool,
}

impl<'a> Content<'a> {
    pub fn open(raw: impl Read + 'a, allowance: &Allowance) -> Self {
        let stored = Self::peek(raw, MAGIC_BYTES, false);
        let expanding = |inner: Box<dyn Read + 'a>| -> (Box<dyn Read + 'a>, bool) {
            (Box::new(Bounded { inner, allowance: allowance.clone() }), true)
        };
        let (bytes, compressed) = match stored.head[..] {
            [0x1f, 0x8b, ..] => expanding(Box::new(MultiGzDecoder::new(stored.into_reader()))),
            [0xfd, b'7', b'z', b'X', b'Z', 0] => {
                let stored = BufReader::new(stored.into_reader());
                expanding(Box::new(XzReader::new_mem_limit(stored, true, MAX_WINDOW_BYTES >> 10)))
            }
            // pzstd begins with a frame that decoders skip.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50, 0x2a, 0x4d, 0x18, ..] => {
                match zstd::Decoder::new(stored.into_reader()) {
                    Ok(decoder) => expanding(Box::new(decoder)),
                    Err(error) => expanding(Box::new(Failed(Some(error)))),
                }
            }
            _ => (Box::new(stored.into_reader()) as Box<dyn Read>, false),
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
    allowance: Allowance,
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.inner.read(into)?;
        self.allowance.spend(len as u64).map(|()| len)
    }
}
