//! A static that a forked child does not inherit.

use std::marker::PhantomData;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// A child gets a fresh value, since another thread of its parent may have held the old one's lock.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>, PhantomData<T>);

impl<T: Default> PerProcess<T> {
    /// Makes no value yet.
    #[allow(clippy::new_without_default, reason = "it is only ever a static")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    /// This process's value. It takes a system call.
    pub fn get(&self) -> &T {
        let pid = std::process::id();
        loop {
            let seen = self.0.load(Acquire);
            // SAFETY: it is null or a leaked box, which is only ever shared.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|(owner, _)| *owner == pid) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((pid, T::default())));
            let _ = self.0.compare_exchange(seen, fresh, AcqRel, Acquire);
        }
    }
}
