//! The start of every file: who wrote it, whether it lives, and how its ticks map to time.

use std::sync::atomic::AtomicU64;

use super::{Overlay, Text, Wire};

/// The first eight bytes of every file.
pub const MAGIC: [u8; 8] = *b"COLLSCOP";

/// The format that this release writes. It changes only when an older reader would misread.
pub const VERSION: u64 = 1;

/// The size of the header.
pub const HEADER_WORDS: usize = Header::WORDS;

/// How a file came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// The process's own memory: current up to its last instruction.
    Mapped = 1,
    /// A periodic copy.
    Snapshot = 2,
    /// A copy made on trouble or on request.
    Dump = 3,
    /// The call log.
    Calls = 4,
}

impl FileKind {
    /// The kind with this code.
    pub fn from_code(code: u64) -> Option<Self> {
        let all = [Self::Mapped, Self::Snapshot, Self::Dump, Self::Calls];
        all.into_iter().find(|&kind| kind as u64 == code)
    }
}

/// The first 128 words of a file. Times are nanoseconds since the Unix epoch.
#[repr(C)]
pub struct Header {
    /// [`MAGIC`].
    pub magic: AtomicU64,
    /// [`VERSION`].
    pub version: AtomicU64,
    /// A [`FileKind`].
    pub kind: AtomicU64,
    /// The words in use, this header included.
    pub used: AtomicU64,
    /// Random, and the same in all files of one profiler.
    pub nonce: AtomicU64,
    /// When the profiler started.
    pub start: AtomicU64,
    /// A [`TickScale`].
    pub tick_scale: AtomicU64,
    /// The process.
    pub pid: AtomicU64,
    /// When the process started, in the kernel's ticks since boot.
    pub pid_start: AtomicU64,
    /// A hash of the boot and of the namespace in which `pid` has its meaning.
    pub pid_space: AtomicU64,
    /// The rank that the launcher gave, if any, plus one.
    pub launcher_rank: AtomicU64,
    /// The launcher's number of ranks, if any, plus one.
    pub launcher_size: AtomicU64,
    /// The last sign of life.
    pub heartbeat: AtomicU64,
    /// The nanoseconds between two heartbeats in this file.
    pub heartbeat_period: AtomicU64,
    /// When a snapshot or dump was taken.
    pub taken: AtomicU64,
    /// 1 once the profiler has shut down in good order.
    pub exited: AtomicU64,
    /// The serial number of the last request in the control file that was carried out.
    pub control_done: AtomicU64,
    /// The serial number of the last dump request for which a dump was written.
    pub dump_done: AtomicU64,
    /// Samples that a reporter was too slow to see.
    pub unreported: AtomicU64,
    /// Communicators for which there was no room.
    pub comms_left_out: AtomicU64,
    /// Destroyed communicators whose room was given to newer ones.
    pub comms_replaced: AtomicU64,
    /// In a call log: the calls that came after it could no longer grow.
    pub calls_lost: AtomicU64,
    /// When the last long gap between two heartbeats began, if there was one.
    pub frozen_from: AtomicU64,
    /// When it ended.
    pub frozen_until: AtomicU64,
    reserved: [AtomicU64; 40],
    /// The host's name.
    pub host: Text<32>,
    /// The run's id.
    pub run_id: Text<32>,
}

// SAFETY: `repr(C)`, and atomic words alone.
unsafe impl Overlay for Header {}

/// Nanoseconds per tick of a process's clock, with 32 fractional bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TickScale(pub u64);

impl TickScale {
    /// Ticks as nanoseconds.
    #[inline]
    pub fn ns(self, ticks: u64) -> u64 {
        ((u128::from(ticks) * u128::from(self.0)) >> 32) as u64
    }
}

/// Pairs of ticks and wall time: the first, and a ring of the latest.
#[repr(C)]
pub struct Anchors {
    count: AtomicU64,
    first: [AtomicU64; 2],
    latest: [[AtomicU64; 2]; 256],
}

// SAFETY: `repr(C)`, and atomic words alone.
unsafe impl Overlay for Anchors {}

impl Anchors {
    /// Adds a pair. Only one thread at a time may.
    pub fn push(&self, ticks: u64, unix_ns: u64) {
        let count = self.count.get();
        let pair = self.pair(count);
        pair[0].publish(ticks);
        pair[1].publish(unix_ns);
        self.count.publish(count + 1);
    }

    /// The pairs, oldest first.
    pub fn read(&self) -> Vec<(u64, u64)> {
        let count = self.count.observe();
        // The oldest few are left out: the writer may be replacing them.
        let oldest = count.saturating_sub(self.latest.len() as u64 - 8).max(1);
        let pairs = (0..count.min(1)).chain(oldest..count).map(|index| self.pair(index));
        pairs.map(|pair| (pair[0].get(), pair[1].get())).collect()
    }

    fn pair(&self, index: u64) -> &[AtomicU64; 2] {
        match index {
            0 => &self.first,
            _ => &self.latest[index as usize % self.latest.len()],
        }
    }
}
