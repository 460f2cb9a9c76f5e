//! Gives a mapped record its disk blocks page by page, so that unused parts of it stay holes.

use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::mapped::MappedFile;
use super::sigbus;
use crate::spin::SpinLock;

pub(super) struct Pages {
    pub file: MappedFile,
    /// The logarithm of a page's size in words.
    shift: u32,
    /// A bit for each page that is safe to write.
    ready: Box<[AtomicU64]>,
    /// Why the file could not grow, until the user is told. Till then nobody tries again.
    pub error: SpinLock<Option<io::Error>>,
}

impl Pages {
    pub fn new(file: MappedFile) -> Self {
        let shift = (rustix::param::page_size() / 8).ilog2();
        let ready = (0..=file.words.len() >> shift >> 6).map(|_| AtomicU64::new(0)).collect();
        Self { file, shift, ready, error: SpinLock::new(None) }
    }

    /// Whether the word at this offset is safe to write.
    #[inline]
    pub fn is_ready(&self, at: usize) -> bool {
        let page = at >> self.shift;
        self.ready[page / 64].load(Acquire) >> (page % 64) & 1 != 0
    }

    /// The offsets of the first words of the pages that these words touch.
    fn starts(&self, words: &Range<usize>) -> impl Iterator<Item = usize> + use<> {
        (words.start >> self.shift << self.shift..words.end).step_by(1 << self.shift)
    }

    fn mark_ready(&self, start: usize) {
        let page = start >> self.shift;
        self.ready[page / 64].fetch_or(1 << (page % 64), Release);
    }

    /// Makes these words safe to write, unless the disk is full. If they are already, it makes no
    /// system call.
    pub fn reserve(&self, words: Range<usize>) -> bool {
        let Some(first) = self.starts(&words).find(|&at| !self.is_ready(at)) else { return true };
        if self.error.lock().is_some() {
            return false;
        }
        let words = first..words.end.next_multiple_of(1 << self.shift).min(self.file.words.len());
        if let Err(error) = self.file.reserve(words.clone()) {
            *self.error.lock() = Some(error);
            return false;
        }
        self.starts(&words).for_each(|start| self.mark_ready(start));
        true
    }

    /// The same, but on a full disk their pages become memory that the file never sees.
    /// Only one thread at a time may call it for any page.
    pub fn reserve_or_detach(&self, words: Range<usize>) {
        if self.reserve(words.clone()) {
            return;
        }
        for start in self.starts(&words).filter(|&at| !self.is_ready(at)) {
            let address = self.file.words[start..].as_ptr().expose_provenance();
            // SAFETY: it is a page of our mapping that nothing has written to.
            if unsafe { sigbus::replace_pages(address..address + (8 << self.shift)) } {
                self.mark_ready(start);
            }
        }
    }
}
