//! The memory that holds a process's record: a mapped file, or anonymous pages.
//!
//! The address range for the largest size allowed is mapped once, so nothing ever moves. A page of
//! the file gets its disk blocks before its first write, and most get them ahead of need. Anyone can
//! overwrite the file, so nothing that is read from it is trusted to be in range.

pub(crate) mod call_log;
pub(crate) mod disk;
mod freeze;
mod inherit;
mod mapped;
mod pages;
mod retired;
pub(crate) mod sigbus;
pub(crate) mod totals;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use collscope_record::layout::{
    BUCKET_PAGE_WORDS, HEADER_WORDS, Header, Image, LatencyBlock, Overlay, RowBlock, Section, Wire,
};
use memmap2::{MmapOptions, MmapRaw};
use parking_lot::{Mutex, RwLock};

use self::freeze::LastBeat;
use self::mapped::MappedFile;
pub(crate) use self::mapped::Tampering;
use self::pages::Pages;
pub(crate) use self::retired::Destroyed;
use self::retired::{Heir, Retired};
use crate::spin::SpinLock;

/// Room for about 100 pages of buckets between two visits of the background thread.
const HEADROOM_WORDS: usize = (128 << 10) / 8;
const LINE_WORDS: usize = 8;
/// How long a new communicator waits for a copy of the record before it takes an old one's room.
const COPY_PATIENCE: Duration = Duration::from_millis(500);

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

enum Memory {
    Anonymous { _map: MmapRaw },
    File(Pages),
}

struct Space {
    used: usize,
    /// For each size of block, the first free one; each holds the offset of the next.
    free: [u64; 3],
}

pub(crate) struct Store {
    words: &'static [AtomicU64],
    space: SpinLock<Space>,
    retired: Mutex<Retired>,
    last_beat: SpinLock<LastBeat>,
    /// Shared while the record is copied, since a copy must not see totals on their way to an heir.
    pub copying: RwLock<()>,
    /// Reading a hole of its file takes room, as on tmpfs.
    pub holes_cost_to_read: bool,
    memory: Memory,
}

impl Store {
    pub fn in_memory(max_words: usize) -> io::Result<Self> {
        let map = MmapOptions::new().len(max_words * 8).no_reserve_swap().map_anon()?;
        // Huge pages would make all of a sparse record resident.
        let _ = map.advise(memmap2::Advice::NoHugePage);
        let map = MmapRaw::from(map);
        // SAFETY: the store keeps the mapping, and whoever holds its words also holds the store.
        Ok(Self::new(unsafe { disk::words_of(&map) }, Memory::Anonymous { _map: map }))
    }

    pub fn in_file(file: File, max_words: usize) -> io::Result<Self> {
        let holes_cost_to_read = collscope_record::reader::is_in_memory(&file);
        let pages = Pages::new(MappedFile::new(file, max_words, 0)?);
        disk::advise(pages.file.words, disk::Advice::Sparse);
        pages.reserve(0..HEADER_WORDS);
        if let Some(error) = pages.error.lock().take() {
            return Err(error);
        }
        Ok(Self { holes_cost_to_read, ..Self::new(pages.file.words, Memory::File(pages)) })
    }

    fn new(words: &'static [AtomicU64], memory: Memory) -> Self {
        let space = SpinLock::new(Space { used: HEADER_WORDS, free: [0; 3] });
        let (retired, copying) = Default::default();
        let last_beat = SpinLock::new(LastBeat::default());
        let store =
            Self { words, space, retired, last_beat, copying, holes_cost_to_read: false, memory };
        store.header().used.set(HEADER_WORDS as u64);
        store
    }

    #[inline]
    fn pages(&self) -> Option<&Pages> {
        if let Memory::File(pages) = &self.memory { Some(pages) } else { None }
    }

    pub fn is_mapped(&self) -> bool {
        self.pages().is_some()
    }

    #[inline]
    pub fn image(&self) -> Image<'_> {
        let len = self.pages().map_or(self.words.len(), |pages| pages.file.len());
        Image::new(&self.words[..len]).expect("the header is reserved")
    }

    pub fn header(&self) -> &Header {
        self.image().header()
    }

    /// Writes the heartbeat.
    pub fn beat(&self, unix_ns: u64) {
        self.last_beat.lock().advance(self.header(), unix_ns);
        match self.pages() {
            Some(pages) => pages.file.beat(unix_ns),
            None => self.header().heartbeat.publish(unix_ns),
        }
    }

    /// False for good once someone has truncated or overwritten its file.
    pub fn is_intact(&self) -> bool {
        self.pages().is_none_or(|pages| pages.file.is_intact())
    }

    pub fn tampering(&self) -> Option<Tampering> {
        self.pages()?.file.inspect()
    }

    /// Grows the file so that `words` more fit, with headroom if the limit allows. The error is
    /// that of any growth since the last call.
    pub fn make_room(&self, words: usize) -> io::Result<()> {
        let Some(pages) = self.pages() else { return Ok(()) };
        let earlier = pages.error.lock().take();
        let used = self.space.lock().used;
        pages.reserve(used..(used + words + HEADROOM_WORDS).min(self.words.len()));
        earlier.or(pages.error.lock().take()).map_or(Ok(()), Err)
    }

    fn offsets(&self, words: &[AtomicU64]) -> Range<usize> {
        let start = (words.as_ptr().addr() - self.words.as_ptr().addr()) / 8;
        start..start + words.len()
    }

    fn reserve_at(&self, words: Range<usize>) -> bool {
        words.is_empty() || self.pages().is_none_or(|pages| pages.reserve(words))
    }

    /// Makes words of a hole safe to write, and says whether the disk had room for them.
    pub fn reserve(&self, words: &[AtomicU64]) -> bool {
        self.reserve_at(self.offsets(words))
    }

    /// The same for words that cannot be done without. On a full disk, only this process sees them.
    pub fn require(&self, words: &[AtomicU64]) {
        self.pages().inspect(|pages| pages.reserve_or_detach(self.offsets(words)));
    }

    /// Adds a section of zeros that starts on a cache line. The words live as long as the store.
    pub fn add_section(&self, kind: Section, words: usize) -> Option<&'static [AtomicU64]> {
        self.add_sparse_section(kind, words, 0..0)
    }

    /// The same, but a part of it is a hole until it is [reserved](Self::reserve).
    pub fn add_sparse_section(
        &self,
        kind: Section,
        words: usize,
        hole: Range<usize>,
    ) -> Option<&'static [AtomicU64]> {
        let mut space = self.space.lock();
        let at = (space.used + 2).next_multiple_of(LINE_WORDS);
        // Readers look at the word after the last section.
        let (end, padding) = (at + words + 1, at - space.used - 2);
        let fits = end <= self.words.len()
            && self.reserve_at(space.used..at + hole.start)
            && self.reserve_at((at + hole.end).min(end - 2)..end);
        fits.then(|| {
            self.append(&mut space, Section::Padding, padding);
            self.append(&mut space, kind, words);
            &self.words[at..at + words]
        })
    }

    /// The offset of a block of zeros.
    #[cold]
    pub fn take_block(&self, block: Block) -> Option<u64> {
        let mut space = self.space.lock();
        let (free, end) = (space.free[block as usize], space.used + block.words() + 2);
        if (1..space.used as u64).contains(&free) {
            space.free[block as usize] = self.words[free as usize].get();
            self.words[free as usize].set(0);
            return Some(free);
        }
        (end <= self.words.len() && self.reserve_at(space.used..end))
            .then(|| self.append(&mut space, Section::Block, block.words()) as u64)
    }

    fn give_back(&self, block: Block, at: u64) {
        let Some(words) = self.image().from(at).and_then(|rest| rest.get(..block.words())) else {
            return;
        };
        words.iter().for_each(|word| word.set(0));
        words[0].set(std::mem::replace(&mut self.space.lock().free[block as usize], at));
    }

    fn append(&self, space: &mut Space, kind: Section, words: usize) -> usize {
        let at = space.used;
        space.used += 1 + words;
        self.words[at].publish(kind.prefix(words));
        self.header().used.publish(space.used as u64);
        at + 1
    }

    /// A section for a communicator. Destroyed ones give way once they fill an eighth of the record,
    /// or half if no two are alike, and whenever there is no other room. Those that are alike also
    /// give way once they fill `most_retired` words.
    pub fn comm_section(
        &self,
        words: usize,
        hole: Range<usize>,
        most_retired: usize,
    ) -> Option<&'static [AtomicU64]> {
        let eighth = self.words.len() / 8;
        let retired = self.retired.lock().words;
        // The last eighth is left to the histograms.
        let fits = self.space.lock().used + words <= 7 * eighth;
        let add = || self.add_sparse_section(Section::Comm, words, hole.clone());
        let reuse = |heir| self.reuse(words, &hole, heir);
        let early = match retired / eighth {
            0 if retired < most_retired => None,
            0..4 => reuse(Heir::Alike),
            _ => reuse(Heir::OfSameLibrary),
        };
        early
            .or_else(|| fits.then(add).flatten())
            .or_else(|| reuse(Heir::OfSameLibrary))
            .or_else(add)
            .or_else(|| reuse(Heir::AnyOrNone))
    }

    fn reuse(&self, words: usize, hole: &Range<usize>, heir: Heir) -> Option<&'static [AtomicU64]> {
        if self.retired.lock().words == 0 {
            return None;
        }
        let _no_copy = self.copying.try_write_for(COPY_PATIENCE);
        let mut retired = self.retired.lock();
        let old = retired.take(words, heir)?;
        if !(self.reserve(&old.section[..hole.start])
            && self.reserve(&old.section[hole.end..words]))
        {
            retired.push(old);
            return None;
        }
        let heir = retired.heir(&old).map(|heir| &heir.view);
        let mark_heir = || {
            fence(Release);
            heir.inspect(|heir| heir.header.inheriting.add(1));
            fence(Release);
        };
        self.header().comms_replaced.add(1);
        mark_heir();
        old.view.header.serial.set(0);
        fence(Release);
        inherit::hand_over(self, &old.view, heir);
        mark_heir();
        let is_written = |&at: &usize| self.pages().is_none_or(|pages| pages.is_ready(at));
        let written = self.offsets(old.section).filter(is_written).map(|at| &self.words[at]);
        written.filter(|word| word.get() != 0).for_each(|word| word.set(0));
        Some(old.section)
    }

    /// Keeps a destroyed communicator's record until its room is needed.
    pub fn retire(&self, destroyed: Destroyed) {
        if self.is_mapped() {
            disk::advise(destroyed.section, disk::Advice::DoneWith);
        }
        self.retired.lock().push(destroyed);
    }

    /// Keeps the counts of a destroyed communicator that the record had no room for.
    pub fn keep_counts_of(&self, left_out: &Destroyed) {
        let retired = self.retired.lock();
        retired
            .heir(left_out)
            .inspect(|heir| inherit::hand_over(self, &left_out.view, Some(&heir.view)));
    }
}
