//! The process's monotonic clock: the cycle counter where it is steady.

use std::sync::LazyLock;

use collscope_trace::layout::TickScale;

#[derive(Clone)]
pub(crate) struct Clock {
    source: quanta::Clock,
    pub scale: TickScale,
}

static CLOCK: LazyLock<Clock> = LazyLock::new(|| {
    let source = quanta::Clock::new();
    Clock { scale: TickScale(source.delta_as_nanos(0, 1 << 32)), source }
});

impl Clock {
    pub fn get() -> &'static Self {
        &CLOCK
    }

    #[inline]
    pub fn ticks(&self) -> u64 {
        self.source.raw()
    }

    /// Ticks and wall time of one moment. The closest of three tries, in case of a preemption.
    pub fn anchor(&self) -> (u64, u64) {
        let try_once = |_| {
            let (before, wall) = (self.ticks(), collscope_trace::record::unix_now_ns());
            let took = self.ticks().saturating_sub(before);
            (took, before + took / 2, wall)
        };
        let (_, ticks, wall) = (0..3).map(try_once).min().unwrap_or_default();
        (ticks, wall)
    }
}
