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

#[inline(always)]
pub(crate) fn channel_bit(id: u8) -> u64 {
    1 << (id % CHANNELS)
}

/// The channels that have started and those of them that have ended, a bit each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Channels {
    pub seen: u64,
    pub ended: u64,
    /// The earliest start and the latest end, on the GPU's clock. A missing time sets the start to 0.
    pub first_ns: u64,
    pub last_ns: u64,
}

impl Channels {
    pub fn start(id: u8, gpu_ns: u64) -> Self {
        Self { seen: channel_bit(id), first_ns: gpu_ns, ..Self::default() }
    }

    /// The time is 0 if NCCL gave none.
    pub fn end(id: u8, gpu_ns: u64) -> Self {
        Self { ended: channel_bit(id), last_ns: gpu_ns, ..Self::default() }
    }
}

#[derive(Default)]
pub(crate) struct Kernel {
    pub expected: Expected,
    heard: Channels,
}

impl Kernel {
    #[inline(always)]
    pub fn new(expected: Expected) -> Self {
        Self { expected, heard: Channels { first_ns: u64::MAX, ..Channels::default() } }
    }

    /// False if it knew of them all. The first word on a channel's start, or its end, stands.
    #[inline(always)]
    pub fn learn(&mut self, news: Channels) -> bool {
        let heard = &mut self.heard;
        let started = news.seen & !heard.seen;
        if started != 0 {
            heard.seen |= started;
            heard.first_ns = heard.first_ns.min(news.first_ns);
        }
        let ended = news.ended & heard.seen & !heard.ended;
        if ended != 0 {
            heard.ended |= ended;
            heard.last_ns = heard.last_ns.max(news.last_ns);
            if news.last_ns == 0 {
                heard.first_ns = 0;
            }
        }
        started | ended != 0
    }

    /// When it started, if it has and that is known.
    pub fn first_ns(&self) -> Option<u64> {
        Some(self.heard.first_ns).filter(|&ns| self.heard.seen != 0 && ns != 0)
    }

    /// The latest end so far, or 0.
    #[inline(always)]
    pub fn last_ns(&self) -> u64 {
        self.heard.last_ns
    }

    #[inline(always)]
    pub fn is_running(&self) -> bool {
        self.heard.seen != self.heard.ended
    }

    /// Whether all the channels that NCCL announced have ended.
    #[inline(always)]
    pub fn is_done(&self) -> bool {
        let (Expected::Exactly(all) | Expected::AtMost(all)) = self.expected else { return false };
        !self.is_running() && self.heard.ended.count_ones() >= all.into()
    }

    /// Whether the channels that have ended may be all there are.
    #[inline(always)]
    pub fn may_be_done(&self) -> bool {
        let loose = !matches!(self.expected, Expected::Exactly(_));
        self.is_done() || (loose && self.heard.seen != 0 && !self.is_running())
    }

    /// Its start and its duration across all channels, unless a time is missing or impossible.
    #[inline(always)]
    pub fn span(&self) -> Option<(u64, u64)> {
        let Channels { first_ns, last_ns, .. } = self.heard;
        let whole = self.may_be_done() && first_ns > 0;
        Some((first_ns, last_ns.checked_sub(first_ns).filter(|_| whole)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ran(expected: Expected, channels: &[(u8, u64, Option<u64>)]) -> Kernel {
        let mut kernel = Kernel::new(expected);
        for &(id, start, end) in channels {
            kernel.learn(Channels::start(id, start));
            kernel.learn(Channels::end(id, end.unwrap_or(0)));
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
    fn a_draft_that_is_read_twice_is_news_once() {
        let mut kernel = Kernel::new(Expected::Exactly(2));
        let half = Channels { seen: 3, ended: 1, first_ns: 100, last_ns: 150 };
        assert!(kernel.learn(half) && !kernel.learn(half) && kernel.is_running());
        assert!(kernel.learn(Channels { ended: 3, last_ns: 200, ..half }));
        assert_eq!(kernel.span(), Some((100, 100)));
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
