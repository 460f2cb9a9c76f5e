//! The one shared file of a communicator and all that are split from it.
//!
//! ```text
//! | header | segments, handed out in turn ... | heap of rank 0 | heap of rank 1 | ...
//! ```
//!
//! The file is vast and sparse: only pages in use cost memory, and only parts are mapped. It has
//! no name, so it cannot be left behind. Each rank locks one byte of it, which shows it alive.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use super::heap::Heap;
use super::sys::{self, PAGE};
use crate::Error;

const FILE_LEN: u64 = 1 << 50;

/// Closing any descriptor of a file drops all the process's locks on it. So ranks that are threads
/// pool theirs here, by inode, with a count of their users, and close them together.
static OPEN: Mutex<BTreeMap<u64, (usize, Vec<File>)>> = Mutex::new(BTreeMap::new());

pub struct SharedFile {
    fd: RawFd,
    inode: u64,
    len: u64,
    pid: u32,
}

impl SharedFile {
    pub fn create() -> Result<Self, Error> {
        let len = FILE_LEN.min(sys::file_size_limit());
        let file = sys::anonymous_file(len).and_then(Self::adopt);
        file.map_err(|error| Error::system("create shared memory", error))
    }

    pub fn adopt(fd: OwnedFd) -> io::Result<Self> {
        let file = File::from(fd);
        let (fd, metadata) = (file.as_raw_fd(), file.metadata()?);
        let mut open = OPEN.lock();
        let (users, files) = open.entry(metadata.ino()).or_default();
        *users += 1;
        files.push(file);
        Ok(Self { fd, inode: metadata.ino(), len: metadata.len(), pid: std::process::id() })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `OPEN` keeps the file until its last user, such as `self`, is dropped.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }

    /// Whether this is a forked child, which must leave its parent's shared state alone.
    pub fn is_inherited(&self) -> bool {
        self.pid != std::process::id()
    }

    pub fn map(&self, offset: u64, len: usize) -> Result<MmapRaw, Error> {
        let mapped = MmapOptions::new().offset(offset).len(len).map_raw(self.fd);
        mapped.map_err(|error| Error::system(&format!("map {len} bytes of shared memory"), error))
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        let mut open = OPEN.lock();
        let (users, _) = open.get_mut(&self.inode).expect("entered when it was adopted");
        *users -= 1;
        if *users == 0 {
            open.remove(&self.inode);
        }
    }
}

/// One rank's view of the file. Its ranks are those of the first communicator.
pub struct Arena {
    pub file: SharedFile,
    pub heap: Heap,
    rank: u32,
    /// Holds the bytes handed out to segments so far.
    header: MmapRaw,
    heaps_start: u64,
    heap_len: u64,
    /// For each rank, mappings of the start of its heap. Older, shorter ones may still be in use.
    windows: Box<[Mutex<Vec<MmapRaw>>]>,
}

impl Arena {
    /// Where the first segment goes.
    pub const FIRST_SEGMENT: u64 = PAGE as u64;

    pub fn open(file: SharedFile, rank: u32, ranks: u32) -> Result<Self, Error> {
        let pages = |bytes: u64| bytes & !(PAGE as u64 - 1);
        let heaps_start = pages(file.len / 2);
        let heap_len = pages(heaps_start / u64::from(ranks));
        if heap_len == 0 {
            return Err(too_small(&file));
        }
        sys::lock_byte(file.fd(), rank)
            .map_err(|error| Error::system("lock shared memory", error))?;
        let header = file.map(0, PAGE)?;
        let heap = Heap::new(heaps_start + u64::from(rank) * heap_len, heap_len);
        let windows = (0..ranks).map(|_| Mutex::default()).collect();
        Ok(Self { file, heap, rank, header, heaps_start, heap_len, windows })
    }

    /// Whether this rank's process has gone.
    pub fn is_gone(&self, rank: u32) -> bool {
        rank != self.rank && matches!(sys::byte_is_locked(self.file.fd(), rank), Ok(false))
    }

    /// The offset of `len` bytes that nobody has used.
    pub fn reserve_segment(&self, len: usize) -> Result<u64, Error> {
        // SAFETY: the header is an aligned, live mapping that is only used as this counter.
        let used = unsafe { AtomicU64::from_ptr(self.header.as_mut_ptr().cast()) };
        let offset = Self::FIRST_SEGMENT + used.fetch_add(len as u64, Relaxed);
        if offset + len as u64 > self.heaps_start { Err(too_small(&self.file)) } else { Ok(offset) }
    }

    /// The address here of a range of a rank's heap. It is valid as long as the arena.
    pub fn window(&self, rank: u32, offset: u64, len: usize) -> Result<*mut u8, Error> {
        let end = offset as usize + len;
        let mut windows = self.windows[rank as usize].lock();
        if windows.last().is_none_or(|window| window.len() < end) {
            let len = end.next_power_of_two().max(16 << 20).min(self.heap_len as usize);
            windows.push(self.file.map(self.heaps_start + u64::from(rank) * self.heap_len, len)?);
        }
        Ok(windows[windows.len() - 1].as_mut_ptr().wrapping_add(offset as usize))
    }
}

fn too_small(file: &SharedFile) -> Error {
    let cause = format!("the limit on file size (ulimit -f) allows only {} bytes", file.len);
    Error::system("create shared memory", cause)
}
