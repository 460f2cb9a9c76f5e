//! The process's monotonic clock: the cycle counter where it is steady.

use std::sync::LazyLock;

use collscope_trace::layout::TickScale;

#[derive(Clone)]
pub(crate) struct Clock {
    source: quanta::Clock,
    /// quanta reads the time-stamp counter, so that can be done here without a call.
    is_tsc: bool,
    pub scale: TickScale,
    /// With 60 fractional bits, so that no op pays for a division.
    ticks_per_ns: u64,
}

static CLOCK: LazyLock<Clock> = LazyLock::new(|| {
    let source = quanta::Clock::new();
    let scale = TickScale(source.delta_as_nanos(0, 1 << 32).max(1));
    let ticks_per_ns = u64::try_from((1u128 << 92) / u128::from(scale.0)).unwrap_or(u64::MAX);
    let is_tsc = [tsc(), Some(source.raw()), tsc()].is_sorted();
    Clock { source, is_tsc, scale, ticks_per_ns }
});

#[inline(always)]
fn tsc() -> Option<u64> {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    let ticks = Some(unsafe { std::arch::x86_64::_rdtsc() });
    #[cfg(not(target_arch = "x86_64"))]
    let ticks = None;
    ticks
}

impl Clock {
    pub fn get() -> &'static Self {
        &CLOCK
    }

    #[inline(always)]
    pub fn ticks(&self) -> u64 {
        self.is_tsc.then(tsc).flatten().unwrap_or_else(|| self.ticks_by_call())
    }

    #[cfg_attr(target_arch = "x86_64", cold)]
    fn ticks_by_call(&self) -> u64 {
        self.source.raw()
    }

    /// Nanoseconds as ticks, rounded up. Never 0, which stands for no time at all.
    #[inline]
    pub fn ticks_in(&self, ns: u64) -> u64 {
        let ticks = (u128::from(ns) * u128::from(self.ticks_per_ns)) >> 60;
        ticks.min(u128::from(u64::MAX / 4)) as u64 + 1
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
