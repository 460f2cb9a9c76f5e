//! Memory from a communicator's allocator.

use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, slice};

use collscope_profiler::Communicator;

use crate::memory::{Memory, Place, Region};
use crate::{Element, Error, Input, Output};

/// Memory from [`Comm::alloc`](crate::Comm::alloc), which the backend uses with no staging copy.
///
/// On `host` it is shared with the peers; on `cuda` and `nccl` it is on the device. It starts
/// zeroed, is aligned for any element type, and may outlive its communicator.
pub struct Buffer<T> {
    memory: Arc<dyn Memory>,
    address: u64,
    len: usize,
    recorder: Communicator,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    pub(crate) fn new(memory: Arc<dyn Memory>, len: usize, recorder: &Communicator) -> Self {
        let address = memory.address();
        recorder.buffer_registered(address, (len * size_of::<T>()) as u64);
        Self { memory, address, len, recorder: recorder.clone(), element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where it starts: a device pointer on `cuda` and `nccl`.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The elements, unless they are on a device or an `mpi` call that timed out holds them.
    #[inline]
    pub fn as_slice(&self) -> Option<&[T]> {
        // SAFETY: host `Memory` is aligned, initialised and this long, and any bits are a `T`.
        self.memory
            .on_host()
            .then(|| unsafe { slice::from_raw_parts(self.region().ptr().cast(), self.len) })
    }

    /// The elements, unless they are on a device or an `mpi` call that timed out holds them.
    #[inline]
    pub fn as_mut_slice(&mut self) -> Option<&mut [T]> {
        let start = self.region().ptr().cast();
        // SAFETY: as in `as_slice`, and the borrow is exclusive.
        self.memory.on_host().then(|| unsafe { slice::from_raw_parts_mut(start, self.len) })
    }

    /// The whole buffer as a call's input, to be sliced or cast.
    #[inline]
    pub fn input(&self) -> Input<'_> {
        self.into()
    }

    /// The whole buffer as a call's output, to be sliced or cast.
    #[inline]
    pub fn output(&mut self) -> Output<'_> {
        self.into()
    }

    /// Copies `values` in, from element `offset` on, after the calls already made.
    pub fn upload(&mut self, offset: usize, values: &[T]) -> Result<(), Error> {
        self.check_range(offset, values.len())?;
        // SAFETY: elements have no padding.
        let bytes = unsafe { slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) };
        // SAFETY: the range is in bounds, and the borrow is exclusive.
        unsafe { self.memory.upload(offset * size_of::<T>(), bytes) }
    }

    /// Fills `values` from element `offset` on, once the calls already made have finished.
    pub fn download(&self, offset: usize, values: &mut [T]) -> Result<(), Error> {
        self.check_range(offset, values.len())?;
        let len = size_of_val(values);
        // SAFETY: elements have no padding, and any bits are a `T`.
        let bytes = unsafe { slice::from_raw_parts_mut(values.as_mut_ptr().cast(), len) };
        // SAFETY: the range is in bounds, and nothing on the host writes while it is borrowed.
        unsafe { self.memory.download(offset * size_of::<T>(), bytes) }
    }

    /// Downloads every element.
    pub fn to_vec(&self) -> Result<Vec<T>, Error> {
        let mut values = vec![T::default(); self.len];
        self.download(0, &mut values)?;
        Ok(values)
    }

    fn check_range(&self, offset: usize, len: usize) -> Result<(), Error> {
        if offset.checked_add(len).is_some_and(|end| end <= self.len) {
            return Ok(());
        }
        let have = self.len;
        Err(Error::invalid(format!("{len} elements at {offset} do not fit a buffer of {have}")))
    }

    #[inline]
    pub(crate) fn region(&self) -> Region<'_> {
        let bytes = self.len * size_of::<T>();
        Region { address: self.address, bytes, place: Place::Buffer(&self.memory) }
    }
}

impl<'a, T: Element> From<&'a Buffer<T>> for Input<'a> {
    #[inline]
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self { region: buffer.region(), dtype: Some(T::DTYPE) }
    }
}

impl<'a, T: Element> From<&'a mut Buffer<T>> for Output<'a> {
    #[inline]
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        Self::new(buffer.region(), T::DTYPE)
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        self.recorder.buffer_deregistered(self.address);
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} {} at {:#x})", self.len, T::DTYPE, self.address)
    }
}
