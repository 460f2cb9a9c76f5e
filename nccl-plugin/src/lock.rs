//! A communicator's lock.
//!
//! Every op takes it twice or more, each for a few nanoseconds. A mutex needs a second atomic
//! exchange to unlock, and may make NCCL's thread wake another through the kernel.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;
use std::{hint, thread};

use parking_lot::lock_api::{self, RawMutex};

const SPINS: usize = 256;
/// Sleeping, unlike yielding, lets a holder of any priority run.
const NAP: Duration = Duration::from_micros(20);

pub(crate) type Lock<T> = lock_api::Mutex<Flag, T>;

pub(crate) struct Flag(AtomicBool);

impl Flag {
    #[cold]
    fn contend(&self) {
        let taken = |_| {
            hint::spin_loop();
            !self.is_locked() && self.try_lock().is_some()
        };
        while !(0..SPINS).any(taken) {
            thread::sleep(NAP);
        }
    }
}

// SAFETY: only the thread that turns the flag from false to true holds the lock, and it acquires
// what the last holder released.
unsafe impl RawMutex for Flag {
    const INIT: Self = Self(AtomicBool::new(false));
    type Guard = ();

    #[inline]
    fn lock(&self) {
        if self.try_lock().is_none() {
            self.contend();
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
