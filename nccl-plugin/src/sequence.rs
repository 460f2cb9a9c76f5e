//! A collective's place on its communicator, from NCCL's own numbers.
//!
//! NCCL counts each function apart, and counts whether or not it reports. The sum of those counts
//! is the same on all ranks, and is right again soon after an event was lost on one.

use collscope_profiler::OpKind;

const KINDS: usize = 16;

#[derive(Default)]
pub(crate) struct Sequence {
    next: [u64; KINDS],
    total: u64,
}

impl Sequence {
    /// Whether this is the number that the function had last time.
    #[inline(always)]
    pub fn repeats(&self, kind: OpKind, seq: u64) -> bool {
        self.next[usize::from(kind.code()) % KINDS] == seq.wrapping_add(1)
    }

    /// Whether NCCL has numbered collectives of this function that it did not report.
    #[inline(always)]
    pub fn skips(&self, kind: OpKind, seq: u64) -> bool {
        seq > self.next[usize::from(kind.code()) % KINDS]
    }

    /// How many collectives NCCL has numbered.
    pub fn total(&self) -> u64 {
        self.total
    }

    /// The count to sample this collective on.
    #[inline(always)]
    pub fn advance(&mut self, kind: OpKind, seq: u64) -> u64 {
        let next = &mut self.next[usize::from(kind.code()) % KINDS];
        let counted = match seq.checked_sub(*next) {
            Some(lost) => {
                *next = seq.wrapping_add(1);
                lost.wrapping_add(1)
            }
            // A count that stood still would trace all of these ops, or none.
            None => u64::from(seq + 1 == *next),
        };
        self.total = self.total.wrapping_add(counted);
        self.total.wrapping_sub(1)
    }
}

#[cfg(test)]
mod tests {
    use OpKind::{AllGather, AllReduce};

    use super::*;

    fn counts(events: &[(OpKind, u64)]) -> Vec<u64> {
        let mut sequence = Sequence::default();
        events.iter().map(|&(kind, seq)| sequence.advance(kind, seq)).collect()
    }

    #[test]
    fn functions_share_one_count() {
        let events = [(AllReduce, 0), (AllGather, 0), (AllReduce, 1), (AllGather, 1)];
        assert_eq!(counts(&events), [0, 1, 2, 3]);
    }

    #[test]
    fn the_count_recovers_from_lost_and_late_events() {
        let events = [(AllReduce, 0), (AllReduce, 2), (AllReduce, 1), (AllReduce, 3)];
        assert_eq!(counts(&events), [0, 2, 2, 3]);
    }

    #[test]
    fn a_number_that_stands_still_is_counted_on() {
        assert_eq!(counts(&[(AllReduce, 0); 3]), [0, 1, 2]);
    }
}
