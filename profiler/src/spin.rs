//! A lock for the op's path.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};
use std::{hint, thread};

use parking_lot::lock_api::{self, RawMutex, RawMutexTimed};

/// Costs one atomic exchange where a mutex costs two, never makes its holder wake a thread, and can
/// be held across `fork`. For data that threads rarely want at once.
pub type SpinLock<T> = lock_api::Mutex<RawSpinLock, T>;
pub(crate) type Guard<'a, T> = lock_api::MutexGuard<'a, RawSpinLock, T>;

/// The flag inside a [`SpinLock`].
pub struct RawSpinLock(AtomicBool);

impl RawSpinLock {
    #[cold]
    fn contend(&self, deadline: Option<Instant>) -> Option<()> {
        for tries in 0u64.. {
            if !self.is_locked() && self.try_lock().is_some() {
                break;
            }
            match tries {
                0..200 => hint::spin_loop(),
                200..220 => thread::yield_now(),
                _ if deadline.is_some_and(|deadline| Instant::now() > deadline) => return None,
                // The holder may have a lower priority, which yielding would not let run.
                _ => thread::sleep(Duration::from_micros(50)),
            }
        }
        Some(())
    }
}

// SAFETY: only the thread that turns the flag from false to true holds the lock, and it acquires
// what the last holder released.
unsafe impl RawMutex for RawSpinLock {
    const INIT: Self = Self(AtomicBool::new(false));
    type Guard = ();

    #[inline]
    fn lock(&self) {
        if self.try_lock().is_none() {
            self.contend(None);
        }
    }

    #[inline]
    fn try_lock(&self) -> Option<()> {
        (!self.0.swap(true, Acquire)).then_some(())
    }

    fn is_locked(&self) -> bool {
        self.0.load(Relaxed)
    }

    #[inline]
    unsafe fn unlock(&self, (): ()) {
        self.0.store(false, Release);
    }
}

// SAFETY: both take the lock as `lock` does.
unsafe impl RawMutexTimed for RawSpinLock {
    type Duration = Duration;
    type Instant = Instant;

    fn try_lock_for(&self, patience: Duration) -> Option<()> {
        self.try_lock_until(Instant::now() + patience)
    }

    fn try_lock_until(&self, deadline: Instant) -> Option<()> {
        self.contend(Some(deadline))
    }
}
