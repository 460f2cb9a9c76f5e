//! What is behind a `Buffer` on the GPU backends.

use std::any::Any;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::allocation::Allocation;
use super::layout::MAX_RANKS;
use super::queue::Queue;
use crate::Error;
use crate::memory::{Memory, Place, Region};

pub(crate) struct DeviceMemory {
    pub allocation: Arc<Allocation>,
    /// The `cuda` communicator whose ranks have mapped it, and where each sees it.
    pub mapped: Option<(u64, [u64; MAX_RANKS])>,
    owner: Weak<Queue>,
    /// The other communicators that have used it.
    borrowers: Mutex<Vec<Weak<Queue>>>,
}

impl DeviceMemory {
    pub fn new(
        owner: &Arc<Queue>,
        allocation: Arc<Allocation>,
        mapped: Option<(u64, [u64; MAX_RANKS])>,
    ) -> Self {
        Self { allocation, mapped, owner: Arc::downgrade(owner), borrowers: Mutex::default() }
    }

    #[inline]
    pub fn of<'a>(region: &Region<'a>) -> Option<&'a Self> {
        let Place::Buffer(memory) = region.place else { return None };
        (&**memory as &dyn Any).downcast_ref()
    }

    #[inline]
    pub fn used_by(&self, queue: &Arc<Queue>) {
        let is_it = |known: &Weak<Queue>| known.as_ptr() == Arc::as_ptr(queue);
        if !is_it(&self.owner) {
            let mut borrowers = self.borrowers.lock();
            borrowers.retain(|known| known.strong_count() > 0 && !is_it(known));
            borrowers.push(Arc::downgrade(queue));
        }
    }

    /// After a failure the contents are not what the calls promised, so that is an error too.
    fn wait_for_users(&self) -> Result<(), Error> {
        let borrowers = self.borrowers.lock().clone();
        let users = borrowers.iter().chain([&self.owner]).filter_map(Weak::upgrade);
        users.into_iter().try_for_each(|queue| queue.wait_for_stream())
    }
}

impl Memory for DeviceMemory {
    fn address(&self) -> u64 {
        self.allocation.address()
    }

    fn on_host(&self) -> bool {
        false
    }

    unsafe fn upload(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.wait_for_users()?;
        let to = self.address() + offset as u64;
        let owner = self.owner.upgrade();
        let own = owner.as_ref().map(|queue| queue.stream);
        // SAFETY: the caller vouches for the range.
        unsafe { self.allocation.gpu().upload(own, to, bytes.as_ptr(), bytes.len()) }
    }

    unsafe fn download(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        self.wait_for_users()?;
        let from = self.address() + offset as u64;
        // SAFETY: the caller vouches for the range.
        unsafe { self.allocation.gpu().download(bytes.as_mut_ptr(), from, bytes.len()) }
    }
}
