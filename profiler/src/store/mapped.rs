//! A mapped record or call log, which anyone may truncate, overwrite or delete while it is in use.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use collscope_record::layout::{Header, Overlay, Wire};
use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use super::{disk, sigbus};
use crate::spin::SpinLock;

/// What someone else did to a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tampering {
    /// The mapping is as good as before, but nobody can read it.
    Deleted,
    /// The mapping is anonymous memory now, and what it held is gone.
    Overwritten,
}

pub(crate) struct MappedFile {
    /// As many as the file may ever have. Only those that were reserved are safe to touch.
    pub words: &'static [AtomicU64],
    /// Locked while its length changes.
    file: Mutex<File>,
    /// Its length in words.
    len: AtomicUsize,
    /// The heartbeat that we wrote last. Any other in the header shows that the file is not ours.
    heartbeat: SpinLock<u64>,
    /// Dropped before the mapping.
    guard: sigbus::Guard,
    _map: MmapRaw,
}

impl MappedFile {
    /// `heartbeat` is the one that the file's header has, or will have once it is reserved.
    pub fn new(file: File, max_words: usize, heartbeat: u64) -> io::Result<Self> {
        let map = MmapOptions::new().len(max_words * 8).map_raw(&file)?;
        let start = map.as_ptr().expose_provenance();
        // SAFETY: `self` keeps the mapping, whose words are atomics that no pointer is read from.
        let (words, guard) =
            unsafe { (disk::words_of(&map), sigbus::Guard::new(start..start + map.len())) };
        let (file, len, heartbeat) = (file.into(), 0.into(), SpinLock::new(heartbeat));
        Ok(Self { words, file, len, heartbeat, guard, _map: map })
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len.load(Acquire)
    }

    /// Gives these words their blocks, and lengthens the file if they lie beyond its end.
    pub fn reserve(&self, words: Range<usize>) -> io::Result<()> {
        let file = self.file.lock();
        // Growing a truncated file would hide that its words have turned to zeros.
        if self.inspect_locked(&file) != Some(Tampering::Overwritten) {
            disk::reserve(&file, words.clone())?;
        }
        self.len.fetch_max(words.end, Release);
        Ok(())
    }

    /// Gives back the room beyond these words.
    pub fn cut(&self, words: usize) {
        let file = self.file.lock();
        if self.inspect_locked(&file) != Some(Tampering::Overwritten) {
            self.len.store(words, Release);
            let _ = file.set_len(words as u64 * 8);
        }
    }

    /// Asks the file system what has become of the file.
    pub fn inspect(&self) -> Option<Tampering> {
        self.inspect_locked(&self.file.lock())
    }

    fn inspect_locked(&self, file: &File) -> Option<Tampering> {
        let found = file.metadata().ok();
        if found.as_ref().is_some_and(|found| found.len() < self.len() as u64 * 8) {
            self.guard.detach();
        }
        if self.guard.is_detached() {
            return Some(Tampering::Overwritten);
        }
        found.filter(|found| found.nlink() == 0).map(|_| Tampering::Deleted)
    }

    /// Whether what was read from it so far was written by this process. It makes no system call.
    pub fn is_intact(&self) -> bool {
        self.check_heartbeat(None);
        !self.guard.is_detached()
    }

    pub fn beat(&self, unix_ns: u64) {
        sigbus::keep_handler_first();
        self.check_heartbeat(Some(unix_ns));
    }

    fn check_heartbeat(&self, next: Option<u64>) {
        let word = &Header::over(self.words).expect("it has room for a header").heartbeat;
        let mut last = self.heartbeat.lock();
        if word.get() != *last {
            self.guard.detach();
        }
        if let Some(next) = next {
            *last = next;
            word.publish(next);
        }
    }
}
