//! Typed views of an array of atomic words.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};

use super::{HEADER_WORDS, Header, Section};

/// A struct that can be laid over words.
///
/// # Safety
/// It is `repr(C)` or `repr(transparent)` and consists of `AtomicU64`s alone.
pub unsafe trait Overlay: Sized {
    /// Its size in words.
    const WORDS: usize = size_of::<Self>() / 8;

    /// The struct at the start of `words`, if they are enough.
    #[inline]
    fn over(words: &[AtomicU64]) -> Option<&Self> {
        Self::array(words, 1).map(|one| &one[0])
    }

    /// `count` structs at the start of `words`, if they are enough.
    #[inline]
    fn array(words: &[AtomicU64], count: usize) -> Option<&[Self]> {
        let words = words.get(..count.checked_mul(Self::WORDS)?)?;
        // SAFETY: `Self` is `WORDS` atomic words with their alignment, and there are enough.
        Some(unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), count) })
    }
}

/// An atomic word. What readers share with a writer is generic over it, so that loom can check the
/// same code.
pub trait Word {
    /// As `AtomicU64::load`.
    fn load(&self, order: Ordering) -> u64;
    /// As `AtomicU64::store`.
    fn store(&self, value: u64, order: Ordering);
    /// As `AtomicU64::compare_exchange`, acquiring and releasing.
    fn replace(&self, current: u64, new: u64) -> Result<u64, u64>;
    /// As `std::sync::atomic::fence`.
    fn fence(order: Ordering);
}

impl Word for AtomicU64 {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline]
    fn replace(&self, current: u64, new: u64) -> Result<u64, u64> {
        self.compare_exchange(current, new, AcqRel, Acquire)
    }

    #[inline]
    fn fence(order: Ordering) {
        std::sync::atomic::fence(order);
    }
}

/// Plain access to a word. Loads are relaxed, which is also all that read-only memory allows.
pub trait Wire {
    /// Reads it.
    fn get(&self) -> u64;
    /// Writes it.
    fn set(&self, value: u64);
    /// Reads it, and then sees all that was written before it was published.
    fn observe(&self) -> u64;
    /// Writes it after everything written so far.
    fn publish(&self, value: u64);

    /// Adds to it. Only one thread at a time may.
    #[inline]
    fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }
}

impl<W: Word> Wire for W {
    #[inline]
    fn get(&self) -> u64 {
        self.load(Relaxed)
    }

    #[inline]
    fn set(&self, value: u64) {
        self.store(value, Relaxed);
    }

    #[inline]
    fn observe(&self) -> u64 {
        let value = self.load(Relaxed);
        W::fence(Acquire);
        value
    }

    #[inline]
    fn publish(&self, value: u64) {
        self.store(value, Release);
    }
}

/// A number that may be absent is stored plus one, so that 0 means absent.
pub mod optional {
    /// The stored form.
    #[inline]
    pub fn pack(value: Option<u32>) -> u64 {
        value.map_or(0, |value| u64::from(value) + 1)
    }

    /// The number.
    #[inline]
    pub fn unpack(word: u64) -> Option<u32> {
        u32::try_from(word.checked_sub(1)?).ok()
    }
}

/// UTF-8 text in `N` words, padded with zeros.
#[repr(transparent)]
pub struct Text<const N: usize>([AtomicU64; N]);

impl<const N: usize> Text<N> {
    /// Stores as much of the text as fits.
    pub fn set(&self, text: &str) {
        // Backwards, so that a reader finds the text empty until it is whole.
        let text = &text.as_bytes()[..text.floor_char_boundary(N * 8)];
        for (word, chunk) in self.0.iter().zip(text.chunks(8)).rev() {
            word.publish(pack_bytes(chunk));
        }
    }

    /// The text, unless it is empty.
    pub fn get(&self) -> Option<String> {
        let bytes = self.0.iter().flat_map(|word| word.observe().to_le_bytes());
        let bytes: Vec<u8> = bytes.take_while(|&byte| byte != 0).collect();
        (!bytes.is_empty()).then(|| String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// Up to eight bytes as a word.
pub(super) fn pack_bytes(chunk: &[u8]) -> u64 {
    let mut bytes = [0; 8];
    bytes[..chunk.len()].copy_from_slice(chunk);
    u64::from_le_bytes(bytes)
}

/// The words of one record file.
#[derive(Clone, Copy)]
pub struct Image<'a>(&'a [AtomicU64]);

impl<'a> Image<'a> {
    /// `None` if there are too few words for a header.
    pub fn new(words: &'a [AtomicU64]) -> Option<Self> {
        (words.len() >= HEADER_WORDS).then_some(Self(words))
    }

    /// All its words.
    pub fn words(self) -> &'a [AtomicU64] {
        self.0
    }

    /// Its header.
    pub fn header(self) -> &'a Header {
        Header::over(self.0).expect("checked in `new`")
    }

    /// The struct at an offset that the file gave.
    #[inline]
    pub fn at<T: Overlay>(self, offset: u64) -> Option<&'a T> {
        T::over(self.from(offset)?)
    }

    /// The words from an offset that the file gave.
    #[inline]
    pub fn from(self, offset: u64) -> Option<&'a [AtomicU64]> {
        self.0.get(usize::try_from(offset).ok().filter(|&offset| offset != 0)?..)
    }

    /// Whether sections that the header promises are missing or broken.
    pub fn is_cut_short(self) -> bool {
        let used = self.header().used.observe();
        let end = self.walk().last().map_or(HEADER_WORDS, |(_, at, body)| at + body.len());
        (end as u64) < used
    }

    /// The offset and body of each section of one kind.
    pub fn sections(self, kind: Section) -> impl Iterator<Item = (usize, &'a [AtomicU64])> {
        self.walk().filter(move |found| found.0 == kind as u16).map(|(_, at, body)| (at, body))
    }

    /// The body of the first section of one kind.
    pub fn section(self, kind: Section) -> Option<&'a [AtomicU64]> {
        self.sections(kind).next().map(|(_, body)| body)
    }

    fn walk(self) -> impl Iterator<Item = (u16, usize, &'a [AtomicU64])> {
        let mut at = HEADER_WORDS;
        std::iter::from_fn(move || {
            let prefix = self.0.get(at)?.observe();
            let start = at + 1;
            let body =
                self.0.get(start..start + (prefix >> 16) as usize).filter(|_| prefix != 0)?;
            at = start + body.len();
            Some((prefix as u16, start, body))
        })
    }
}
