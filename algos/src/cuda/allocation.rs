//! Device memory, and when it is safe to free.
//!
//! Freeing waits for every kernel on the device. A rank that frees while another rank of its
//! process has launched the next collective would wait for a kernel that is waiting for it. So
//! dropped memory is only set aside, and freed at moments when no kernel can be waiting for us.

use std::mem;

use collscope_profiler::gpu::driver::{call, status, sys};
use parking_lot::Mutex;

use super::gpu::Gpu;
use crate::Error;

#[derive(Clone, Copy)]
struct Block {
    gpu: &'static Gpu,
    address: u64,
    imported: bool,
}

struct Ledger {
    dropped: Vec<Block>,
    /// For each live rank, how many of its communicator's ranks are in this process.
    local_rank_counts: Vec<u32>,
}

static LEDGER: Mutex<Ledger> =
    Mutex::new(Ledger { dropped: Vec::new(), local_rank_counts: Vec::new() });

/// Device memory of our own, or another process's mapped into ours.
pub(crate) struct Allocation(Block);

impl Allocation {
    /// Memory that peers can map. Allocating may wait for the device, as freeing does.
    pub fn zeroed(gpu: &'static Gpu, bytes: usize) -> Result<Self, Error> {
        let (mut address, bytes) = (0, bytes.max(1));
        let _inside = gpu.context.enter_beside_captures()?;
        // SAFETY: the pointer is valid.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) }.map_err(|error| {
            Error::system(&format!("allocate {bytes} bytes on GPU {}", gpu.ordinal), error)
        })?;
        let allocation = Self(Block { gpu, address, imported: false });
        // SAFETY: the range is the allocation.
        gpu.on_copy_stream(|on| unsafe { call!(cuMemsetD8Async(address, 0, bytes, on)) })?;
        Ok(allocation)
    }

    /// Memory for this device alone. Allocating it never waits for other streams.
    pub fn private(gpu: &'static Gpu, bytes: usize) -> Result<Self, Error> {
        let pools = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
        if gpu.attribute(pools)? == 0 {
            return Self::zeroed(gpu, bytes);
        }
        let mut address = 0;
        // SAFETY: the pointer is valid.
        gpu.on_copy_stream(|on| unsafe { call!(cuMemAllocAsync(&mut address, bytes, on)) })?;
        Ok(Self(Block { gpu, address, imported: false }))
    }

    pub fn import(gpu: &'static Gpu, handle: [u8; 64]) -> Result<Self, Error> {
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let mut address = 0;
        let _inside = gpu.context.enter_beside_captures()?;
        // SAFETY: the pointer is valid, and the driver checks the handle.
        unsafe { call!(cuIpcOpenMemHandle_v2(&mut address, handle, flags))? };
        Ok(Self(Block { gpu, address, imported: true }))
    }

    pub fn export(&self) -> Result<[u8; 64], Error> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        let _inside = self.0.gpu.context.enter_beside_captures()?;
        // SAFETY: the pointer is valid, and the allocation is alive.
        unsafe { call!(cuIpcGetMemHandle(&mut handle, self.0.address))? };
        Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]))
    }

    pub fn address(&self) -> u64 {
        self.0.address
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.0.gpu
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        LEDGER.lock().dropped.push(self.0);
        free_dropped(0);
    }
}

/// Frees what was dropped, unless a communicator has more ranks in this process than `gathered`,
/// the number known to be launching nothing now.
fn free_dropped(gathered: u32) {
    let mut ledger = LEDGER.lock();
    if ledger.local_rank_counts.iter().any(|&local_ranks| local_ranks > gathered) {
        return;
    }
    let dropped = mem::take(&mut ledger.dropped);
    drop(ledger);
    for Block { gpu, address, imported } in dropped {
        let Ok(_inside) = gpu.context.enter_beside_captures() else { continue };
        // SAFETY: the block was ours and is no longer used. After a fault these fail, harmlessly.
        unsafe {
            if imported {
                status!(cuIpcCloseMemHandle(address))
            } else {
                status!(cuMemFree_v2(address))
            };
        }
    }
}

/// A live rank's say in when memory is freed.
pub(crate) struct LocalRanks {
    ranks: u32,
    /// After a failure, the device may never become idle.
    pub free_on_drop: bool,
}

impl LocalRanks {
    /// `ranks` of the communicator are in this process.
    pub fn join(ranks: u32) -> Self {
        LEDGER.lock().local_rank_counts.push(ranks);
        Self { ranks, free_on_drop: true }
    }

    /// Call this while all those ranks are inside one host-side collective.
    pub fn free_dropped(&self) {
        free_dropped(self.ranks);
    }
}

impl Drop for LocalRanks {
    fn drop(&mut self) {
        let mut ledger = LEDGER.lock();
        let ours =
            ledger.local_rank_counts.iter().position(|&local_ranks| local_ranks == self.ranks);
        ledger.local_rank_counts.swap_remove(ours.expect("joined"));
        drop(ledger);
        if self.free_on_drop {
            free_dropped(1);
        }
    }
}
