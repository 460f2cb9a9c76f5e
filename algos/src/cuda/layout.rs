//! What the host and the kernel share. It mirrors `kernels/layout.cuh`, which describes each field.

use std::sync::atomic::AtomicU64;

use collscope_profiler::gpu::Report;

pub(crate) const MAX_RANKS: usize = 8;
pub(super) const MAX_LANES: u32 = 64;
pub(super) const MAX_THREADS: u32 = 512;
pub(super) const INBOX_LANES: u32 = 32;
pub(super) const INBOX_BYTES: u64 = 8192;
pub(super) const WINDOW_BYTES: usize = 4_262_016;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Program {
    Barrier,
    AllReduceOneShot,
    AllReduceTwoShot,
    AllReduceRing,
    AllGatherDirect,
    AllGatherRing,
    ReduceScatter,
    Broadcast,
}

/// Why a kernel gave up.
pub(super) mod cause {
    pub const MISMATCH: u64 = 1;
    pub const PEER_LEFT: u64 = 2;
    pub const OVERLAP: u64 = 5;
}

pub(super) const STOP_ABORT: u64 = 1 << MAX_RANKS;

#[repr(C)]
pub(super) struct Status {
    pub stop: AtomicU64,
    unused: [AtomicU64; 6],
    pub op: AtomicU64,
    pub finished: AtomicU64,
    pub stopped: AtomicU64,
    pub cause: AtomicU64,
    pub peer: AtomicU64,
    pub ours: [AtomicU64; 2],
    pub theirs: [AtomicU64; 2],
    pub waiting: [AtomicU64; MAX_RANKS],
}

#[repr(C)]
pub(super) struct Params {
    pub window: [u64; MAX_RANKS],
    pub input: [u64; MAX_RANKS],
    pub output: [u64; MAX_RANKS],
    pub status: u64,
    pub report: Report,
    pub call: u64,
    pub count: u64,
    pub ticket: u64,
    pub lane_count: u64,
    pub slab_bytes: u32,
    pub rank: u32,
    pub size: u32,
    pub root: u32,
    pub program: Program,
    pub dtype: u32,
    pub dtype_bytes: u32,
    pub reduction: u32,
}

const _: () = assert!(size_of::<Status>() == 192 && size_of::<Params>() == 296);
