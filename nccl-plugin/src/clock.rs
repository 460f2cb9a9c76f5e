//! Places a GPU's timestamps on the profiler's clock.
//!
//! Durations and the gaps between ops are the GPU's own; only the offset is estimated. The host
//! hears of a timestamp some time after it was taken, so each observation is an upper bound on the
//! offset. The offset follows those bounds slowly, so that the host's delays do not bend the gaps.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The host's clock is read at most once in this much of the GPU's time.
const OBSERVE_EVERY_NS: u64 = 10_000_000;
/// An offset that is too large is certainly wrong, and shrinks by one part in this many.
const FALL: u64 = 500;
/// One that seems too small is mostly the host's delay. It grows just fast enough for any drift.
const RISE: u64 = 10_000;
/// A larger error means that the GPU's clock was set.
const JUMP_NS: u64 = 60_000_000_000;

/// One GPU's clock. Threads that race here lose an observation at worst.
#[derive(Default)]
pub(crate) struct GpuClock {
    /// The host's time less the GPU's, wrapping.
    offset: AtomicU64,
    /// The GPU's time at the last observation; 0 before the first.
    observed: AtomicU64,
}

impl GpuClock {
    /// The offset that holds for a timestamp which has just arrived.
    #[inline(always)]
    pub fn offset(&self, gpu_ns: u64, now_ns: impl FnOnce() -> u64) -> Offset {
        let observed = self.observed.load(Acquire);
        if observed == 0 || gpu_ns.abs_diff(observed) >= OBSERVE_EVERY_NS {
            self.observe(observed, gpu_ns, now_ns());
        }
        Offset(self.offset.load(Relaxed))
    }

    #[cold]
    fn observe(&self, observed: u64, gpu_ns: u64, now_ns: u64) {
        if gpu_ns == 0 {
            return;
        }
        let (offset, bound) = (self.offset.load(Relaxed), now_ns.wrapping_sub(gpu_ns));
        let error = bound.wrapping_sub(offset) as i64;
        if observed == 0 || error.unsigned_abs() > JUMP_NS {
            self.offset.store(bound, Relaxed);
        } else if let Some(elapsed) = gpu_ns.checked_sub(observed) {
            let step = error.clamp(-((elapsed / FALL) as i64), (elapsed / RISE) as i64);
            self.offset.store(offset.wrapping_add_signed(step), Relaxed);
        } else {
            // Another communicator's older news.
            return;
        }
        self.observed.store(gpu_ns, Release);
    }
}

/// The offset at one moment. All of an op's times use the same one.
#[derive(Clone, Copy, Default)]
pub(crate) struct Offset(u64);

impl Offset {
    #[inline(always)]
    pub fn host_ns(self, gpu_ns: u64) -> u64 {
        (gpu_ns.wrapping_add(self.0) as i64).max(0) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EPOCH: u64 = 1_750_000_000_000_000_000;
    const MS: u64 = 1_000_000;

    /// How far off each placed time is, for an op every 5 ms that the host hears of late.
    fn errors(gpu: impl Fn(u64) -> u64, delay: impl Fn(u64) -> u64) -> Vec<u64> {
        let clock = GpuClock::default();
        let error = |op: u64| {
            let host = 1000 * MS + op * 5 * MS;
            clock.offset(gpu(host), || host + delay(op)).host_ns(gpu(host)).abs_diff(host)
        };
        (0..100_000).map(error).collect()
    }

    fn worst(errors: &[u64]) -> u64 {
        *errors.iter().max().unwrap()
    }

    #[test]
    fn drift_and_a_busy_host_leave_times_within_microseconds() {
        let delay = |op| if op % 10 == 0 { 2_000 } else { 3 * MS };
        assert!(worst(&errors(|host| EPOCH + host + host / 20_000, delay)) < 20_000);
        assert!(worst(&errors(|host| EPOCH + host - host / 20_000, delay)) < 20_000);
    }

    #[test]
    fn a_late_first_observation_is_worked_off() {
        let errors = errors(|host| EPOCH + host, |op| if op == 0 { 4 * MS } else { 0 });
        assert_eq!((errors[0], worst(&errors[500..])), (4 * MS, 0));
    }

    #[test]
    fn a_clock_that_is_set_is_followed_at_once() {
        let set_back = |host| if host < 9000 * MS { EPOCH + host } else { host };
        assert_eq!(worst(&errors(set_back, |_| 0)), 0);
    }
}
