//! Copying and reducing, with the instructions that this CPU has.

mod copy;
mod number;
mod reduce;

use std::mem::MaybeUninit;
use std::ptr;

pub use copy::is_amd;
pub use reduce::Reducer;

use super::MAX_RANKS;

/// Bytes that may be another rank's, so that Rust's references cannot describe them.
///
/// Its methods are safe because of what [`Span::new`] demands.
#[derive(Clone, Copy)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: `new`'s demands do not depend on the thread.
unsafe impl Send for Span {}

impl Span {
    pub const EMPTY: Self = Self { start: ptr::dangling_mut(), len: 0 };

    /// # Safety
    ///
    /// Whenever the span or a part of it is read or written, the bytes must be mapped to allow
    /// that, and the protocol between the ranks must give this one its turn at them.
    #[inline]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    #[inline]
    pub fn start(self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// As much of this range as exists.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.start.wrapping_add(offset), len: len.min(self.len - offset) }
    }

    /// Fills this span from the start of another, which is either the same or apart from it.
    #[inline]
    pub fn copy_from(self, source: Self) {
        assert!(source.len >= self.len);
        if self.start != source.start {
            // SAFETY: both are valid for this length.
            unsafe { copy::cached(self.start, source.start, self.len) }
        }
    }

    /// As [`copy_from`](Self::copy_from), into an op's output.
    #[inline]
    pub fn deliver(self, source: Self, stores: Stores) {
        assert!(source.len >= self.len);
        match stores {
            // SAFETY: both are valid for this length.
            Stores::Streaming if self.start != source.start => unsafe {
                copy::streaming(self.start, source.start, self.len);
            },
            _ => self.copy_from(source),
        }
    }

    /// Fills this span with the reduction of `sources(0..count)`, in that order, so that every
    /// rank that reduces the same data gets the same bits. It may be one of the sources.
    #[inline]
    pub fn reduce_from(self, reducer: Reducer, count: usize, sources: impl Fn(usize) -> Self) {
        self.reduce_with_copy(None, reducer, count, sources);
    }

    /// As [`reduce_from`](Self::reduce_from), and fills a second span in the same pass.
    #[inline]
    pub fn reduce_with_copy(
        self,
        copy: Option<Self>,
        reducer: Reducer,
        count: usize,
        sources: impl Fn(usize) -> Self,
    ) {
        assert!(copy.is_none_or(|copy| copy.len >= self.len));
        let outputs = (self.start, copy.map_or(ptr::null_mut(), Self::start));
        let mut starts = [MaybeUninit::<*const u8>::uninit(); MAX_RANKS];
        for (index, start) in starts[..count].iter_mut().enumerate() {
            let source = sources(index);
            assert!(source.len >= self.len);
            start.write(source.start);
        }
        // SAFETY: the first `count` were written, and each is valid for this length.
        unsafe { reducer.run(outputs, starts[..count].assume_init_ref(), self.len) }
    }

    /// Starts to fetch every line.
    #[inline]
    pub fn prefetch(self) {
        (0..self.len).step_by(64).for_each(|at| copy::prefetch(self.start.wrapping_add(at)));
    }

    /// Lends a span of scratch memory, so small that the CPU overlaps filling and emptying it.
    pub fn with_scratch(work: impl FnOnce(Self)) {
        #[repr(align(64))]
        struct Block(#[allow(dead_code, reason = "used through the span")] [u8; 1024]);
        let mut block = MaybeUninit::<Block>::uninit();
        work(Self { start: block.as_mut_ptr().cast(), len: size_of::<Block>() });
    }

    #[inline]
    pub fn write_word(self, index: usize, value: u64) {
        assert!(index < self.len / 8);
        // SAFETY: in bounds.
        unsafe { self.start.cast::<u64>().add(index).write_unaligned(value) }
    }

    #[inline]
    pub fn word(self, index: usize) -> u64 {
        assert!(index < self.len / 8);
        // SAFETY: in bounds.
        unsafe { self.start.cast::<u64>().add(index).read_unaligned() }
    }

    /// Writes bytes at the start.
    pub fn write(self, bytes: &[u8]) {
        assert!(bytes.len() <= self.len);
        // SAFETY: in bounds, and a shared borrow cannot overlap what may be written.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.start, bytes.len()) }
    }

    pub fn to_vec(self) -> Vec<u8> {
        // SAFETY: valid for its length, and not written during this rank's turn.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }.to_vec()
    }
}

/// How an output is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stores {
    Cached,
    /// Past the caches, which spares reading the old contents. For outputs too large to stay there.
    Streaming,
}

impl Stores {
    const STREAM_FROM: usize = 8 << 20;

    #[inline]
    pub fn for_output(bytes: usize) -> Self {
        if bytes >= Self::STREAM_FROM { Self::Streaming } else { Self::Cached }
    }

    /// For a slot that the reader never writes back. Between AMD's core complexes, fetching each
    /// line back from the reader's cache is several times slower than going through memory.
    #[inline]
    pub fn for_one_way(bytes: usize) -> Self {
        if bytes >= 4096 && copy::is_amd() { Self::Streaming } else { Self::Cached }
    }

    /// Orders the stores so far before a later flag. Cached ones already are.
    #[inline]
    pub fn fence(self) {
        if self == Self::Streaming {
            copy::fence_streaming();
        }
    }
}
