//! Waiting for a counter in shared memory: spin, then yield, then sleep.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};
use std::{hint, thread};

use super::sys;
use super::sys::atomic::{AtomicU32, AtomicU64, fence};

/// A futex that wakes those who wait for its owner. The lowest bit says that someone may sleep.
#[derive(Default)]
#[repr(transparent)]
pub struct Bell(AtomicU32);

impl Bell {
    /// Wakes the sleepers, who are sure to see what was stored before.
    #[inline]
    pub fn ring(&self) {
        fence(SeqCst);
        self.ring_unfenced();
    }

    /// Spares the fence, and so may miss one who lies down in this very microsecond.
    #[inline]
    pub fn ring_unfenced(&self) {
        let value = self.0.load(Relaxed);
        if value & 1 == 1 {
            self.wake(value);
        }
    }

    #[cold]
    fn wake(&self, value: u32) {
        // If this fails, another has rung since and does the waking.
        if self.0.compare_exchange(value, value.wrapping_add(1), SeqCst, Relaxed).is_ok() {
            sys::futex_wake_all(&self.0);
        }
    }

    /// Announces a sleep. Look once more at what is awaited, then give this to the futex.
    pub fn listen(&self) -> (&AtomicU32, u32) {
        let value = self.0.fetch_or(1, SeqCst) | 1;
        fence(SeqCst);
        (&self.0, value)
    }
}

/// A counter that must reach a target, and the bell that rings when it moves.
#[derive(Clone, Copy)]
pub struct Goal<'a> {
    pub counter: &'a AtomicU64,
    pub target: u64,
    pub bell: &'a Bell,
}

impl Goal<'_> {
    #[inline]
    pub fn is_met(&self) -> bool {
        self.counter.load(Acquire) >= self.target
    }
}

/// How long to stay awake before sleeping.
pub struct Pace {
    /// There are more ranks than CPUs, so spinning only keeps the awaited one from running.
    pub crowded: bool,
    /// The number of waits that will not yield, since a yield lost the CPU for long.
    shy: AtomicU32,
    /// What `shy` is set to next time. It grows while yields keep being lost.
    shyness: AtomicU32,
}

impl Pace {
    const SPIN: Duration = Duration::from_micros(30);
    /// Several times what it costs to sleep and be woken.
    const AWAKE: Duration = Duration::from_micros(250);
    /// A yield this long went to unrelated work, which a sleeper would have preempted on waking.
    const LOST_YIELD: Duration = Duration::from_millis(1);
    const MOST_SHY: u32 = 2048;

    pub fn new(crowded: bool) -> Self {
        Self { crowded, shy: AtomicU32::new(0), shyness: AtomicU32::new(0) }
    }

    /// Waits briefly without sleeping, and says whether `ready` came true.
    pub fn linger(&self, ready: impl Fn() -> bool) -> bool {
        let start = Instant::now();
        while !self.crowded && start.elapsed() < Self::SPIN {
            for _ in 0..32 {
                if ready() {
                    return true;
                }
                hint::spin_loop();
            }
        }
        if self.shy.fetch_update(Relaxed, Relaxed, |waits| waits.checked_sub(1)).is_ok() {
            return ready();
        }
        let (mut waited, mut shyness) = (Duration::ZERO, self.shyness.load(Relaxed));
        while waited < Self::AWAKE && !ready() {
            thread::yield_now();
            let before = std::mem::replace(&mut waited, start.elapsed());
            if waited - before > Self::LOST_YIELD {
                self.shy.store(shyness, Relaxed);
                shyness = (4 * shyness + 8).min(Self::MOST_SHY);
            }
            shyness -= shyness.div_ceil(32);
        }
        self.shyness.store(shyness, Relaxed);
        ready()
    }
}
