//! How much of a GPU a communicator takes, and how an op is spread over that.

use collscope_model::OpKind;

use super::layout::{INBOX_BYTES, INBOX_LANES, MAX_LANES, MAX_THREADS, Program};
use crate::Algo;

/// A rank alone on its GPU is limited by the links, and leaves the rest to the application.
const LANES_WHEN_ALONE: u32 = 32;
/// One-shot allreduce sends the whole input to every peer. Above this in all, two-shot is faster.
const ONE_SHOT_TRAFFIC: u64 = 512 << 10;
/// A lane's share is a multiple of this many elements, so that it starts on a cache line.
const LANE_ALIGN: u64 = 128;

/// The same on every rank of a communicator.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub lanes: u32,
    pub threads: u32,
}

impl Limits {
    /// What one rank can take when `sharers` are on a GPU that holds `resident` blocks at once.
    /// Blocks wait for their peers, so all must be resident together.
    pub fn for_gpu(resident: u32, threads: u32, sharers: u32) -> Self {
        let most = if sharers == 1 { LANES_WHEN_ALONE } else { MAX_LANES };
        Self { lanes: (resident / sharers).min(most), threads: threads.min(MAX_THREADS) }
    }

    pub fn within(self, other: Self) -> Self {
        Self { lanes: self.lanes.min(other.lanes), threads: self.threads.min(other.threads) }
    }

    pub fn slab_bytes(self) -> u32 {
        self.threads * 1024
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub program: Program,
    pub lanes: u32,
    /// Elements for each lane.
    pub lane_count: u64,
}

impl Plan {
    pub const BARRIER: Self = Self { program: Program::Barrier, lanes: 1, lane_count: 0 };

    #[inline]
    pub fn new(
        kind: OpKind,
        algo: Algo,
        count: u64,
        width: u64,
        size: u32,
        limits: Limits,
    ) -> Self {
        let bytes = count * width;
        let ring = algo == Algo::Ring && size > 1;
        let fits_inboxes = bytes <= u64::from(limits.lanes.min(INBOX_LANES)) * INBOX_BYTES;
        let small = size > 1 && fits_inboxes && bytes * u64::from(size - 1) <= ONE_SHOT_TRAFFIC;
        let program = match kind {
            _ if count == 0 => return Self::BARRIER,
            OpKind::AllReduce if ring => Program::AllReduceRing,
            OpKind::AllReduce if small => Program::AllReduceOneShot,
            OpKind::AllReduce => Program::AllReduceTwoShot,
            OpKind::AllGather if ring => Program::AllGatherRing,
            OpKind::AllGather => Program::AllGatherDirect,
            OpKind::ReduceScatter => Program::ReduceScatter,
            _ => Program::Broadcast,
        };
        // A lane is worth its barriers once each of its threads has 16 bytes to move.
        let slices = matches!(program, Program::AllReduceTwoShot | Program::AllReduceRing);
        let least = INBOX_BYTES * if slices { size.into() } else { 1 };
        let lanes = bytes.div_ceil(least).min(limits.lanes.into());
        let lane_count = count.div_ceil(lanes).next_multiple_of(LANE_ALIGN);
        Self { program, lanes: count.div_ceil(lane_count) as u32, lane_count }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_sharing_an_h100_are_resident_together() {
        let blocks = [1, 2, 3, 4, 8].map(|ranks| ranks * Limits::for_gpu(132, 1024, ranks).lanes);
        assert_eq!(blocks, [32, 128, 132, 132, 128]);
    }

    #[test]
    fn lanes_cover_the_op_and_one_shot_fits_its_inboxes() {
        let counts = (0..26).flat_map(|power| [(1 << power), (1 << power) + 1, 3 << power]);
        for (count, size) in counts.flat_map(|count| (1..=8).map(move |size| (count, size))) {
            let limits = Limits::for_gpu(132, 1024, size);
            for width in [1, 2, 4, 8] {
                let plan = Plan::new(OpKind::AllReduce, Algo::Direct, count, width, size, limits);
                assert!(plan.lanes <= limits.lanes);
                assert!(u64::from(plan.lanes) * plan.lane_count >= count);
                if plan.program == Program::AllReduceOneShot {
                    assert!(plan.lanes <= INBOX_LANES && plan.lane_count * width <= INBOX_BYTES);
                }
            }
        }
    }
}
