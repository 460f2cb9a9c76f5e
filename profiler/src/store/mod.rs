//! The memory that holds a process's record: a mapped file, or anonymous pages.
//!
//! The address range for the largest size allowed is mapped once, so nothing ever moves. The file
//! is kept a little ahead of what is used, so the op's path can take a block with no system call.

pub(crate) mod call_log;
pub(crate) mod disk;
pub(crate) mod totals;

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};

use collscope_record::layout::{
    BUCKET_PAGE_WORDS, CommHeader, HEADER_WORDS, Header, Image, LatencyBlock, Overlay, RowBlock,
    Section, Wire,
};
use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use crate::spin::SpinLock;

/// Room for about 1,000 pages of buckets between two visits of the background thread.
const HEADROOM_WORDS: usize = (1 << 20) / 8;
const LINE_WORDS: usize = 8;

/// The sizes of block that rows take.
#[derive(Clone, Copy)]
pub(crate) enum Block {
    Row,
    Latency,
    Page,
}

impl Block {
    fn words(self) -> usize {
        [RowBlock::WORDS, LatencyBlock::WORDS, BUCKET_PAGE_WORDS][self as usize]
    }
}

pub(crate) struct Store {
    words: &'static [AtomicU64],
    /// Locked while it grows.
    file: Option<Mutex<File>>,
    /// The words that are safe to touch.
    reserved: AtomicUsize,
    /// For each size of block, the first free one; each holds the offset of the next.
    free: SpinLock<[u64; 3]>,
    /// The sections of destroyed communicators, oldest first.
    retired: Mutex<VecDeque<&'static [AtomicU64]>>,
    _map: MmapRaw,
}

impl Store {
    pub fn in_memory(max_words: usize) -> io::Result<Self> {
        let map = MmapOptions::new().len(max_words * 8).no_reserve_swap().map_anon()?;
        // Huge pages would make all of a sparse record resident.
        let _ = map.advise(memmap2::Advice::NoHugePage);
        Ok(Self::new(map.into(), None, max_words))
    }

    /// `first_words` are reserved at once.
    pub fn in_file(file: File, max_words: usize, first_words: usize) -> io::Result<Self> {
        let reserved = (first_words + HEADROOM_WORDS).min(max_words);
        disk::reserve(&file, 0..reserved)?;
        let store =
            Self::new(MmapOptions::new().len(max_words * 8).map_raw(&file)?, Some(file), reserved);
        disk::advise(store.words, disk::Advice::Sparse);
        Ok(store)
    }

    fn new(map: MmapRaw, file: Option<File>, reserved: usize) -> Self {
        let store = Self {
            // SAFETY: `self` keeps the mapping, and `image` and `append` stop at `reserved`.
            // Whoever holds words from `append` also holds the store.
            words: unsafe { disk::words_of(&map) },
            file: file.map(Mutex::new),
            reserved: reserved.into(),
            free: SpinLock::new([0; 3]),
            retired: Mutex::default(),
            _map: map,
        };
        store.header().used.set(HEADER_WORDS as u64);
        store
    }

    pub fn is_mapped(&self) -> bool {
        self.file.is_some()
    }

    #[inline]
    pub fn image(&self) -> Image<'_> {
        Image::new(&self.words[..self.reserved.load(Acquire)]).expect("the header is reserved")
    }

    pub fn header(&self) -> &Header {
        self.image().header()
    }

    /// Grows the file so that `words` more fit, with headroom if the limit allows.
    pub fn make_room(&self, words: usize) -> io::Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        let file = file.lock();
        let (reserved, needed) =
            (self.reserved.load(Acquire), self.header().used.get() as usize + words);
        let target = (needed + HEADROOM_WORDS).min(self.words.len());
        if reserved < target && reserved < needed + HEADROOM_WORDS * 3 / 4 {
            disk::reserve(&file, reserved..target)?;
            self.reserved.store(target, Release);
        }
        Ok(())
    }

    /// Adds a section of zeros that starts on a cache line. The words live as long as the store.
    pub fn add_section(&self, kind: Section, words: usize) -> Option<&'static [AtomicU64]> {
        let _appending = self.free.lock();
        let used = self.header().used.get() as usize;
        if used + 2 * LINE_WORDS + words > self.reserved.load(Acquire) {
            return None;
        }
        let padding = (used + 2).next_multiple_of(LINE_WORDS) - (used + 2);
        self.append(Section::Padding, padding)?;
        let at = self.append(kind, words)?;
        Some(&self.words[at..at + words])
    }

    /// The offset of a block of zeros. Makes no system call.
    #[cold]
    pub fn take_block(&self, block: Block) -> Option<u64> {
        let mut free = self.free.lock();
        match free[block as usize] {
            0 => self.append(Section::Block, block.words()).map(|at| at as u64),
            at => {
                free[block as usize] = self.words[at as usize].get();
                self.words[at as usize].set(0);
                Some(at)
            }
        }
    }

    pub fn give_back(&self, block: Block, at: u64) {
        let words = &self.words[at as usize..][..block.words()];
        words.iter().for_each(|word| word.set(0));
        let mut free = self.free.lock();
        words[0].set(std::mem::replace(&mut free[block as usize], at));
    }

    fn append(&self, kind: Section, words: usize) -> Option<usize> {
        let used = &self.header().used;
        let (at, end) = (used.get() as usize, used.get() as usize + 1 + words);
        if end > self.reserved.load(Acquire) {
            return None;
        }
        self.words[at].publish(kind.prefix(words));
        used.publish(end as u64);
        Some(at + 1)
    }

    /// A section for a communicator. Near the limit, the oldest destroyed one gives up its own.
    pub fn comm_section(&self, words: usize) -> Option<&'static [AtomicU64]> {
        // The last eighth is left to the histograms.
        let fits = self.header().used.get() as usize + words <= self.words.len() / 8 * 7;
        let add = || self.add_section(Section::Comm, words);
        fits.then(add).flatten().or_else(|| self.reuse(words)).or_else(add)
    }

    fn reuse(&self, words: usize) -> Option<&'static [AtomicU64]> {
        let mut retired = self.retired.lock();
        let oldest = retired.iter().position(|section| section.len() >= words)?;
        let section = retired.remove(oldest)?;
        CommHeader::over(section)?.serial.set(0);
        fence(Release);
        totals::give_back_blocks(self, section);
        section.iter().filter(|word| word.get() != 0).for_each(|word| word.set(0));
        self.header().comms_replaced.add(1);
        Some(section)
    }

    /// Keeps a destroyed communicator's record until its room is needed.
    pub fn retire(&self, section: &'static [AtomicU64]) {
        if self.is_mapped() {
            disk::advise(section, disk::Advice::DoneWith);
        }
        self.retired.lock().push_back(section);
    }
}
