//! A lock for the op's path.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Costs one atomic exchange where a mutex costs two, and can be held across `fork`.
/// For data that threads rarely want at once.
pub(crate) struct SpinLock<T> {
    locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the flag lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for SpinLock<T> {}

pub(crate) struct Guard<'a, T>(&'a SpinLock<T>);

impl<T> SpinLock<T> {
    pub const fn new(value: T) -> Self {
        Self { locked: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        if self.locked.swap(true, Acquire) {
            self.wait();
        }
        Guard(self)
    }

    /// # Safety
    /// No other thread uses it until the guard is dropped.
    #[inline]
    pub unsafe fn unlocked(&self) -> Guard<'_, T> {
        Guard(self)
    }

    pub fn lock_within(&self, patience: std::time::Duration) -> Option<Guard<'_, T>> {
        let start = std::time::Instant::now();
        while self.locked.swap(true, Acquire) {
            if start.elapsed() > patience {
                return None;
            }
            std::thread::yield_now();
        }
        Some(Guard(self))
    }

    #[cold]
    fn wait(&self) {
        for tries in 0u64.. {
            if !self.locked.load(Relaxed) && !self.locked.swap(true, Acquire) {
                return;
            }
            match tries {
                0..200 => std::hint::spin_loop(),
                200..220 => std::thread::yield_now(),
                // The holder may have a lower priority, which yielding would not let run.
                _ => std::thread::sleep(std::time::Duration::from_micros(50)),
            }
        }
    }

    /// # Safety
    /// The caller locked it and forgot the guard.
    pub unsafe fn force_unlock(&self) {
        self.locked.store(false, Release);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.locked.store(false, Release);
    }
}
