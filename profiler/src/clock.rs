//! The process's monotonic clock: the cycle counter where it is steady.

use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use collscope_record::layout::TickScale;

#[derive(Clone)]
pub(crate) struct Clock {
    source: quanta::Clock,
    /// quanta reads the time-stamp counter, so that can be done here without a call.
    is_tsc: bool,
    pub scale: TickScale,
    /// With 60 fractional bits, so that no op pays for a division.
    ticks_per_ns: u64,
}

static CLOCK: OnceLock<Clock> = OnceLock::new();

fn calibrate() -> Clock {
    let source = quanta::Clock::new();
    let start = Instant::now();
    let scale = measure_scale(|| source.raw(), || start.elapsed().as_nanos() as u64);
    let ticks_per_ns = u64::try_from((1u128 << 92) / u128::from(scale.0)).unwrap_or(u64::MAX);
    let is_tsc = [tsc(), Some(source.raw()), tsc()].is_sorted();
    Clock { source, is_tsc, scale, ticks_per_ns }
}

/// quanta's own calibration is thrown off if the thread is preempted in it.
fn measure_scale(ticks: impl Fn() -> u64, now_ns: impl Fn() -> u64) -> TickScale {
    let first = together(&ticks, &now_ns);
    thread::sleep(Duration::from_millis(1));
    let last = together(&ticks, &now_ns);
    let (ticks, ns) = (last.0.saturating_sub(first.0).max(1), last.1.saturating_sub(first.1));
    let scale = (u128::from(ns) << 32) / u128::from(ticks);
    TickScale(u64::try_from(scale).unwrap_or(u64::MAX).max(1))
}

/// Two clocks' readings of one moment. The closest of three tries, in case of a preemption.
fn together(ticks: impl Fn() -> u64, now_ns: impl Fn() -> u64) -> (u64, u64) {
    let try_once = |_| {
        let (before, ns) = (ticks(), now_ns());
        let took = ticks().saturating_sub(before);
        (took, before + took / 2, ns)
    };
    let (_, ticks, ns) = (0..3).map(try_once).min().unwrap_or_default();
    (ticks, ns)
}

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
        CLOCK.get().unwrap_or_else(|| {
            let _no_fork = crate::process::delay_forks();
            CLOCK.get_or_init(calibrate)
        })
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

    /// Ticks and wall time of one moment.
    pub fn anchor(&self) -> (u64, u64) {
        together(|| self.ticks(), collscope_record::reader::unix_now_ns)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_preemption_at_any_reading_leaves_the_scale_right() {
        for preempted in 0..18 {
            let readings = Cell::new(0u64);
            let now_ns = || {
                let reading = readings.replace(readings.get() + 1);
                20 * reading + if reading >= preempted { 4_000_000 } else { 0 }
            };
            assert_eq!(measure_scale(|| 4 * now_ns(), now_ns).0, 1 << 30, "at {preempted}");
        }
    }
}
