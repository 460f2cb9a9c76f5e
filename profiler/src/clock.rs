//! The process's monotonic clock: the cycle counter where it is steady.

use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use collscope_record::layout::TickScale;

#[derive(Clone)]
pub(crate) struct Clock {
    /// Where the ticks count from if they are the system's nanoseconds. `None` if they are cycles.
    system_start: Option<Instant>,
    pub scale: TickScale,
    /// With 60 fractional bits, so that no op pays for a division.
    ticks_per_ns: u64,
}

static CLOCK: OnceLock<Clock> = OnceLock::new();

/// It sleeps for a millisecond. The crates for this spin for up to 200 ms, in every rank of a job.
fn calibrate() -> Clock {
    let start = Instant::now();
    let system_start = (!has_steady_counter()).then_some(start);
    let unscaled = Clock { system_start, scale: TickScale(1 << 32), ticks_per_ns: 0 };
    let scale = measure_scale(|| unscaled.ticks(), || start.elapsed().as_nanos() as u64);
    let ticks_per_ns = u64::try_from((1u128 << 92) / u128::from(scale.0)).unwrap_or(u64::MAX);
    Clock { system_start, scale, ticks_per_ns }
}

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

/// Whether the cycle counter runs at one rate, whatever the processor's speed and sleep state.
fn has_steady_counter() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid;
        const POWER_LEAF: u32 = 0x8000_0007;
        const INVARIANT_TSC: u32 = 1 << 8;
        !cfg!(miri)
            && __cpuid(0x8000_0000).eax >= POWER_LEAF
            && __cpuid(POWER_LEAF).edx & INVARIANT_TSC != 0
    }
    #[cfg(not(target_arch = "x86_64"))]
    cfg!(target_arch = "aarch64")
}

#[inline(always)]
fn cycle_counter() -> u64 {
    cfg_select! {
        // SAFETY: every x86-64 processor has the instruction.
        target_arch = "x86_64" => unsafe { std::arch::x86_64::_rdtsc() },
        target_arch = "aarch64" => {
            let ticks;
            // SAFETY: Linux lets every process read this register.
            unsafe { std::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nostack)) };
            ticks
        }
        _ => 0,
    }
}

/// Never 0 or 1, which a record keeps for other meanings.
#[cold]
fn system_ticks(start: Instant) -> u64 {
    start.elapsed().as_nanos() as u64 + 2
}

impl Clock {
    #[inline]
    pub fn get() -> &'static Self {
        CLOCK.get().unwrap_or_else(|| {
            let _no_fork = crate::process::delay_forks();
            CLOCK.get_or_init(calibrate)
        })
    }

    #[inline(always)]
    pub fn ticks(&self) -> u64 {
        self.system_start.map_or_else(cycle_counter, system_ticks)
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
