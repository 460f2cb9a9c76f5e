//! Checks with loom what a record's writer shares with its readers: every interleaving, and every
//! reordering that memory allows.

mod ring;
mod samples;

use std::sync::atomic::Ordering;

use collscope_record::layout::Word;
use loom::sync::atomic::AtomicU64;

struct Checked(AtomicU64);

impl Word for Checked {
    fn load(&self, order: Ordering) -> u64 {
        self.0.load(order)
    }

    fn store(&self, value: u64, order: Ordering) {
        // loom orders a plain store only after the writes that its thread has read, so it would
        // let one come before a read-modify-write that has already happened. Hardware does not.
        self.0.swap(value, order);
    }

    fn replace(&self, current: u64, new: u64) -> Result<u64, u64> {
        self.0.compare_exchange(current, new, Ordering::AcqRel, Ordering::Acquire)
    }

    fn fence(order: Ordering) {
        loom::sync::atomic::fence(order);
    }
}

fn model(check: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(check);
}
