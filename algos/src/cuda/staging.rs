//! Host memory in a GPU's op: copied to the device before the launch, and back after the op.

use std::ptr;

use collscope_profiler::gpu::driver::Stream;
use parking_lot::Mutex;

use super::allocation::Allocation;
use super::gpu::Gpu;
use crate::Error;
use crate::memory::{Place, Region};

/// Device memory for those copies, kept for reuse. Each size is a power of two.
#[derive(Default)]
pub(super) struct Scratch(Mutex<Vec<(usize, Allocation)>>);

impl Scratch {
    fn take(&self, gpu: &'static Gpu, bytes: usize) -> Result<(usize, Allocation), Error> {
        let size = bytes.next_power_of_two().max(4096);
        let mut spare = self.0.lock();
        match spare.iter().position(|(spare, _)| *spare == size) {
            Some(index) => Ok(spare.swap_remove(index)),
            None => Ok((size, Allocation::private(gpu, size)?)),
        }
    }
}

#[inline]
pub(super) fn on_host(region: &Region<'_>) -> bool {
    match region.place {
        Place::Host => region.bytes > 0,
        Place::Buffer(memory) => region.bytes > 0 && memory.on_host(),
        Place::Raw => false,
    }
}

/// The device's copies of an op's host buffers.
#[derive(Default)]
pub(super) struct Staged {
    copies: [Option<(usize, Allocation)>; 2],
    /// The host's address and length of the output.
    output: (u64, usize),
}

impl Staged {
    #[inline]
    pub fn new(
        gpu: &'static Gpu,
        stream: Stream,
        scratch: &Scratch,
        [input, output]: [&Region<'_>; 2],
    ) -> Result<Self, Error> {
        let copy_of = |region| on_host(region).then(|| scratch.take(gpu, region.bytes)).transpose();
        let copies = [copy_of(input)?, copy_of(output)?];
        if let Some((_, copy)) = &copies[0] {
            // SAFETY: the call borrows the input, and the copy is at least as long.
            unsafe { gpu.upload(Some(stream), copy.address(), input.ptr(), input.bytes)? };
        }
        Ok(Self { copies, output: (output.address, output.bytes) })
    }

    /// Where the device finds the input and the output.
    #[inline]
    pub fn addresses(&self, regions: [&Region<'_>; 2]) -> [u64; 2] {
        [0, 1].map(|i| self.copies[i].as_ref().map_or(regions[i].address, |copy| copy.1.address()))
    }

    pub fn is_used(&self) -> bool {
        self.copies.iter().any(Option::is_some)
    }

    /// # Safety
    ///
    /// The op must have succeeded, and its output must still be lent to it.
    pub unsafe fn finish(self, gpu: &Gpu, scratch: &Scratch) -> Result<(), Error> {
        if let Some((_, copy)) = &self.copies[1] {
            let to = ptr::with_exposed_provenance_mut(self.output.0 as usize);
            // SAFETY: the caller's promise.
            unsafe { gpu.download(to, copy.address(), self.output.1)? };
        }
        if self.is_used() {
            scratch.0.lock().extend(self.copies.into_iter().flatten());
        }
        Ok(())
    }
}
