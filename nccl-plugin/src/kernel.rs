//! What the channels of one op's kernel have reported.

/// How many channels will report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expected {
    /// A collective's.
    Exactly(u8),
    /// A transfer's: NCCL leaves out the channels whose share is empty.
    AtMost(u8),
    /// CollNet's, and a transfer's in v4.
    Unknown,
    /// A transfer that is empty, or within one rank.
    Nothing,
}

/// A set of channel ids, which need not start at 0.
#[derive(Default)]
struct Channels([u64; 4]);

impl Channels {
    #[inline]
    fn contains(&self, id: u8) -> bool {
        self.0[usize::from(id / 64)] >> (id % 64) & 1 != 0
    }

    #[inline]
    fn toggle(&mut self, id: u8) {
        self.0[usize::from(id / 64)] ^= 1 << (id % 64);
    }
}

pub(crate) struct Kernel {
    pub expected: Expected,
    seen: Channels,
    running: Channels,
    started: u16,
    ended: u16,
    /// The earliest start and the latest end, on the GPU's clock.
    first_ns: u64,
    last_ns: u64,
    /// No channel has ended without a time.
    timed: bool,
}

impl Kernel {
    #[inline]
    pub fn new(expected: Expected) -> Self {
        let (seen, running) = Default::default();
        let (first_ns, last_ns) = (u64::MAX, 0);
        Self { expected, seen, running, started: 0, ended: 0, first_ns, last_ns, timed: true }
    }

    /// False if the channel had started already.
    #[inline]
    pub fn start(&mut self, id: u8, gpu_ns: u64) -> bool {
        if self.seen.contains(id) {
            return false;
        }
        self.seen.toggle(id);
        self.running.toggle(id);
        self.started += 1;
        self.first_ns = self.first_ns.min(gpu_ns);
        true
    }

    /// False if the channel was not running.
    #[inline]
    pub fn end(&mut self, id: u8, gpu_ns: Option<u64>) -> bool {
        if !self.running.contains(id) {
            return false;
        }
        self.running.toggle(id);
        self.ended += 1;
        self.last_ns = self.last_ns.max(gpu_ns.unwrap_or(0));
        self.timed &= gpu_ns.is_some_and(|ns| ns > 0);
        true
    }

    #[inline]
    pub fn has_started(&self) -> bool {
        self.started > 0
    }

    #[inline]
    pub fn is_running(&self) -> bool {
        self.ended < self.started
    }

    /// Whether all the channels that NCCL announced have ended.
    #[inline]
    pub fn is_done(&self) -> bool {
        let (Expected::Exactly(all) | Expected::AtMost(all)) = self.expected else { return false };
        self.ended >= u16::from(all) && !self.is_running()
    }

    /// Whether the channels that have ended may be all there are.
    #[inline]
    pub fn may_be_done(&self) -> bool {
        match self.expected {
            Expected::Exactly(_) => self.is_done(),
            _ => self.has_started() && !self.is_running(),
        }
    }

    /// Its start and its duration across all channels, unless a time is missing or impossible.
    #[inline]
    pub fn span(&self) -> Option<(u64, u64)> {
        let whole = self.may_be_done() && self.timed && self.first_ns > 0;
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
        let channels = [(5, 120, Some(300)), (69, 100, Some(150)), (255, 110, Some(200))];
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
