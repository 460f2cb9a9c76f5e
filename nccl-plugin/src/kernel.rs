//! What the channels of one op's kernel have reported.

/// How many channels will report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Expected {
    /// A collective's.
    Exactly(u8),
    /// A transfer's: NCCL leaves out the channels whose share is empty.
    AtMost(u8),
    /// CollNet's, and a transfer's in v4.
    Unknown,
    /// A transfer that is empty, or within one rank.
    #[default]
    Nothing,
}

/// NCCL has at most this many channels, so each is a bit. An op's need not start at 0.
pub(crate) const CHANNELS: u8 = 64;

#[derive(Default)]
pub(crate) struct Kernel {
    pub expected: Expected,
    /// How many of the announced channels have yet to end. Above 0 for good if there is no such number.
    left: i32,
    seen: u64,
    running: u64,
    /// The earliest start and the latest end, on the GPU's clock. A missing time sets the start to 0.
    first_ns: u64,
    last_ns: u64,
}

impl Kernel {
    #[inline(always)]
    pub fn new(expected: Expected) -> Self {
        let left = match expected {
            Expected::Exactly(all) | Expected::AtMost(all) => all,
            Expected::Unknown | Expected::Nothing => u8::MAX,
        };
        Self { expected, left: left.into(), seen: 0, running: 0, first_ns: u64::MAX, last_ns: 0 }
    }

    /// Ignored if the channel has started before.
    #[inline(always)]
    pub fn start(&mut self, id: u8, gpu_ns: u64) {
        let bit = 1 << (id % CHANNELS);
        if self.seen & bit == 0 {
            self.seen |= bit;
            self.running |= bit;
            self.first_ns = self.first_ns.min(gpu_ns);
        }
    }

    /// False if the channel was not running.
    #[inline(always)]
    pub fn end(&mut self, id: u8, gpu_ns: Option<u64>) -> bool {
        let bit = 1 << (id % CHANNELS);
        if self.running & bit == 0 {
            return false;
        }
        self.running &= !bit;
        self.left -= 1;
        match gpu_ns {
            None | Some(0) => self.first_ns = 0,
            Some(ns) => self.last_ns = self.last_ns.max(ns),
        }
        true
    }

    /// When it started, if it has and that is known.
    pub fn first_ns(&self) -> Option<u64> {
        Some(self.first_ns).filter(|&ns| self.seen != 0 && ns != 0)
    }

    /// The latest end so far, or 0.
    #[inline(always)]
    pub fn last_ns(&self) -> u64 {
        self.last_ns
    }

    #[inline(always)]
    pub fn is_running(&self) -> bool {
        self.running != 0
    }

    /// Whether all the channels that NCCL announced have ended.
    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.left <= 0 && !self.is_running()
    }

    /// Whether the channels that have ended may be all there are.
    #[inline(always)]
    pub fn may_be_done(&self) -> bool {
        let loose = !matches!(self.expected, Expected::Exactly(_));
        self.is_done() || (loose && self.seen != 0 && !self.is_running())
    }

    /// Its start and its duration across all channels, unless a time is missing or impossible.
    #[inline(always)]
    pub fn span(&self) -> Option<(u64, u64)> {
        let whole = self.may_be_done() && self.first_ns > 0;
        Some((self.first_ns, self.last_ns.checked_sub(self.first_ns).filter(|_| whole)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ran(expected: Expected, channels: &[(u8, u64, Option<u64>)]) -> Kernel {
        let mut kernel = Kernel::new(expected);
        for &(id, start, end) in channels {
            kernel.start(id, start);
            kernel.end(id, end);
        }
        kernel
    }

    #[test]
    fn the_span_is_from_the_first_start_to_the_last_end() {
        let channels = [(5, 120, Some(300)), (6, 100, Some(150)), (63, 110, Some(200))];
        assert_eq!(ran(Expected::Exactly(3), &channels).span(), Some((100, 200)));
    }

    #[test]
    fn a_channel_that_reports_twice_counts_once() {
        let kernel = ran(Expected::Exactly(2), &[(1, 100, Some(200)); 2]);
        assert!(!kernel.is_done() && !kernel.may_be_done());
    }

    #[test]
    fn only_a_transfer_may_end_with_fewer_channels_than_announced() {
        let one = [(0, 100, Some(200))];
        assert_eq!(ran(Expected::AtMost(2), &one).span(), Some((100, 100)));
        assert_eq!(ran(Expected::Exactly(2), &one).span(), None);
    }

    #[test]
    fn missing_and_impossible_times_give_no_duration() {
        for second in [(1, 100, None), (1, 0, Some(200)), (1, 100, Some(0))] {
            let kernel = ran(Expected::Exactly(2), &[(0, 100, Some(200)), second]);
            assert_eq!((kernel.is_done(), kernel.span()), (true, None));
        }
        assert_eq!(ran(Expected::Exactly(1), &[(0, 200, Some(100))]).span(), None);
    }
}
