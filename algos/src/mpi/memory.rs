//! Memory that MPI can be left to keep.

use std::alloc::{self, Layout};
use std::any::Any;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use collscope_model::text;
use parking_lot::Mutex;

use crate::memory::Memory;
use crate::{Error, ErrorKind};

const PAGE: usize = 4096;
/// How many idle staging blocks a communicator keeps.
const IDLE_BLOCKS: usize = 8;

/// The memory of a `Buffer`, or of a staging copy.
pub(super) struct Block {
    start: NonNull<u8>,
    layout: Layout,
    /// A call that was given up may still use it, so nobody else may, and it is never freed.
    forfeit: AtomicBool,
}

// SAFETY: it owns the memory, and its users see to it that their accesses do not overlap.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    pub fn zeroed(bytes: usize) -> Result<Self, Error> {
        let alignment = if bytes < PAGE { 64 } else { PAGE };
        let layout = Layout::from_size_align(bytes.max(1), alignment).ok();
        // SAFETY: the size is not zero.
        let start = layout.and_then(|layout| NonNull::new(unsafe { alloc::alloc_zeroed(layout) }));
        let Some((start, layout)) = start.zip(layout) else {
            let doing = format!("allocate {}", text::bytes(bytes as u64));
            return Err(Error::system(&doing, "out of memory"));
        };
        Ok(Self { start, layout, forfeit: AtomicBool::new(false) })
    }

    /// The block behind a `Buffer`, if this backend made it.
    pub fn behind(memory: &dyn Memory) -> Option<&Self> {
        (memory as &dyn Any).downcast_ref()
    }

    pub fn ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn forfeit(&self) {
        self.forfeit.store(true, Relaxed);
    }

    fn usable(&self) -> Result<(), Error> {
        let message = "MPI may still use this buffer, for a call that failed or timed out";
        if self.on_host() { Ok(()) } else { Err(Error::new(ErrorKind::Aborted, message)) }
    }
}

impl Memory for Block {
    fn address(&self) -> u64 {
        self.ptr().expose_provenance() as u64
    }

    fn on_host(&self) -> bool {
        !self.forfeit.load(Relaxed)
    }

    unsafe fn upload(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.usable()?;
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.ptr().add(offset), bytes.len()) };
        Ok(())
    }

    unsafe fn download(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        self.usable()?;
        // SAFETY: the caller's promise.
        unsafe { self.ptr().add(offset).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.on_host() {
            // SAFETY: it was allocated with this layout, and MPI is done with it.
            unsafe { alloc::dealloc(self.ptr(), self.layout) };
        }
    }
}

/// Staging blocks between calls, smallest first, so that a call pays for no page faults.
#[derive(Default)]
pub(super) struct Pool(Mutex<Vec<Block>>);

impl Pool {
    /// The smallest idle block that is large enough, else a new one in place of the largest.
    pub fn take(&self, bytes: usize) -> Result<Block, Error> {
        let mut idle = self.0.lock();
        let fitting = idle.partition_point(|block| block.layout.size() < bytes);
        if fitting < idle.len() {
            return Ok(idle.remove(fitting));
        }
        idle.pop();
        Block::zeroed(bytes)
    }

    pub fn put(&self, block: Block) {
        let mut idle = self.0.lock();
        let place = idle.partition_point(|other| other.layout.size() <= block.layout.size());
        idle.insert(place, block);
        if idle.len() > IDLE_BLOCKS {
            idle.remove(0);
        }
    }
}
