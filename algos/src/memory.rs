//! Allocations, and the parts of memory that a call reads and writes.

// Some of this serves only backends that are behind features.
#![cfg_attr(not(all(feature = "nccl", feature = "mpi")), allow(dead_code))]

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, ptr};

use collscope_model::DType;

use crate::Error;

/// An allocation behind a `Buffer`. Dropping it frees it.
pub(crate) trait Memory: Any + Send + Sync {
    fn address(&self) -> u64;

    /// Whether the CPU may use the address. If not, override `upload` and `download`.
    fn on_host(&self) -> bool;

    /// # Safety
    ///
    /// The range must be in bounds and not otherwise borrowed.
    unsafe fn upload(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        let to = ptr::with_exposed_provenance_mut(self.address() as usize + offset);
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    /// # Safety
    ///
    /// The range must be in bounds and not mutably borrowed.
    unsafe fn download(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let from = ptr::with_exposed_provenance(self.address() as usize + offset);
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }
}

/// A call's input or output. After a cast, it may not be aligned for its type.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    pub address: u64,
    pub bytes: usize,
    pub place: Place<'a>,
}

/// Where a region's memory came from.
#[derive(Clone, Copy)]
pub(crate) enum Place<'a> {
    /// A Rust slice.
    Host,
    /// A raw address that the caller vouches for, or an unused buffer.
    Raw,
    /// A `Buffer`, of any communicator and backend. Clone the handle to keep it from being freed.
    Buffer(&'a Arc<dyn Memory>),
}

impl Region<'_> {
    #[inline]
    pub fn ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// Whether it lies in a `Buffer` that the CPU cannot reach.
    #[inline]
    pub fn on_device(&self) -> bool {
        matches!(self.place, Place::Buffer(memory) if !memory.on_host())
    }
}

impl fmt::Debug for Region<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:#x}", self.bytes, self.address)
    }
}

impl<'a> Region<'a> {
    pub(crate) const EMPTY: Self = Self { address: 1, bytes: 0, place: Place::Raw };

    #[inline]
    pub fn raw(address: u64, len: usize, dtype: DType) -> Self {
        Self { address, bytes: len.saturating_mul(dtype.size()), place: Place::Raw }
    }

    #[inline]
    pub fn host<T>(start: *const T, len: usize) -> Self {
        let address = start.expose_provenance() as u64;
        Self { address, bytes: len * size_of::<T>(), place: Place::Host }
    }

    #[inline]
    pub fn whole_elements(self, dtype: DType) -> Self {
        Self { bytes: self.bytes & !(dtype.size() - 1), ..self }
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn elements(self, Range { start, end }: Range<usize>, dtype: DType) -> Self {
        let len = self.bytes >> dtype.size().trailing_zeros();
        if start > end || end > len {
            out_of_bounds(start, end, len);
        }
        let address = self.address + (start * dtype.size()) as u64;
        Self { address, bytes: (end - start) * dtype.size(), place: self.place }
    }
}

#[cold]
#[track_caller]
fn out_of_bounds(start: usize, end: usize, len: usize) -> ! {
    panic!("range {start}..{end} of a buffer of {len} elements");
}
