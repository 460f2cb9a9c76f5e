//! Zeroed memory that holds the parts of a file which have been read.
//!
//! Fresh pages for each of thousands of files would cost more than reading them, so a thread wipes
//! its memory and uses it again.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::layout::Wire;

/// Larger memory is given back, so that a thread keeps no more than this.
const MOST_KEPT_BYTES: usize = 64 << 20;
const BUFFER_WORDS: usize = 4096;

struct Memory {
    words: MmapRaw,
    buffer: RefCell<Vec<[u8; 8]>>,
    /// All words outside these are zero.
    written: RefCell<Vec<Range<usize>>>,
}

thread_local! {
    static SPARE: Cell<Option<Memory>> = const { Cell::new(None) };
}

pub(super) struct Scratch {
    /// `None` only while it is dropped.
    memory: Option<Memory>,
    length: usize,
}

impl Scratch {
    pub fn new(words: usize) -> io::Result<Self> {
        let memory = match SPARE.take().filter(|spare| spare.words.len() >= words * 8) {
            Some(spare) => spare,
            None => {
                let bytes = (words * 8).next_power_of_two();
                let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?;
                let _ = map.advise(Advice::NoHugePage);
                let buffer = RefCell::new(vec![[0; 8]; BUFFER_WORDS]);
                Memory { words: map.into(), buffer, written: RefCell::default() }
            }
        };
        Ok(Self { memory: Some(memory), length: words })
    }

    fn memory(&self) -> &Memory {
        self.memory.as_ref().expect("it is not being dropped")
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, at least this long, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.memory().words.as_ptr().cast(), self.length) }
    }

    /// Reads a range of words from the same place in a file.
    pub fn read(&self, file: &File, range: Range<usize>) -> io::Result<()> {
        let (mut buffer, mut at) = (self.memory().buffer.borrow_mut(), range.start);
        for words in self.words()[range].chunks(BUFFER_WORDS) {
            let read = &mut buffer[..words.len()];
            file.read_exact_at(read.as_flattened_mut(), at as u64 * 8)?;
            // Zeros at either end are left untouched, and so take no memory.
            let is_set = |word: &[u8; 8]| *word != [0; 8];
            if let Some((first, last)) =
                read.iter().position(is_set).zip(read.iter().rposition(is_set))
            {
                self.memory().written.borrow_mut().push(at + first..at + last + 1);
                let pairs = words[first..=last].iter().zip(&read[first..=last]);
                pairs.for_each(|(word, &bytes)| word.set(u64::from_le_bytes(bytes)));
            }
            at += words.len();
        }
        Ok(())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let Some(mut memory) = self.memory.take() else { return };
        if memory.words.len() <= MOST_KEPT_BYTES {
            let start = memory.words.as_mut_ptr().cast::<u64>();
            for range in memory.written.get_mut().drain(..) {
                // SAFETY: the range is within the mapping, which nothing borrows any more.
                unsafe { start.add(range.start).write_bytes(0, range.len()) };
            }
            let _ = SPARE.try_with(|spare| spare.set(Some(memory)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_is_used_again_holds_nothing_of_the_last_file() {
        let file = tempfile::tempfile().unwrap();
        let values = (0..10_000u64).map(|index| index % 3);
        file.write_all_at(&values.clone().flat_map(u64::to_le_bytes).collect::<Vec<_>>(), 0)
            .unwrap();
        let first = Scratch::new(10_000).unwrap();
        first.read(&file, 0..10_000).unwrap();
        assert!(first.words().iter().map(Wire::get).eq(values));
        let address = first.words().as_ptr();
        drop(first);
        let second = Scratch::new(9_999).unwrap();
        assert_eq!(second.words().as_ptr(), address);
        assert!(second.words().iter().all(|word| word.get() == 0));
    }
}
