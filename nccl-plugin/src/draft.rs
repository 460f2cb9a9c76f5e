//! What the proxy thread has heard of the kernel that is running, gathered without the lock.
//!
//! An op has two events for each of up to 64 channels, and none matters while another channel
//! still runs. So the first thread to report a channel keeps them here, and takes the
//! communicator's lock when the last running channel ends. Any other thread takes it every time.
//!
//! Only that thread writes. It empties the draft only under the lock, and otherwise the draft only
//! grows. So whoever holds the lock may read it at any moment, and reading it twice does no harm.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::handle::Handle;
use crate::kernel::{Channels, channel_bit};
use crate::process::thread_id;

pub(crate) struct Draft {
    /// The thread that writes; 0 until a channel has reported.
    writer: AtomicUsize,
    /// The op's handle; null while the draft is empty.
    op: AtomicU64,
    seen: AtomicU64,
    ended: AtomicU64,
    first_ns: AtomicU64,
    last_ns: AtomicU64,
}

/// What became of a channel's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    /// It is in the draft, and other channels still run.
    Noted,
    /// It is in the draft, which is now to be handed over and cleared.
    Last,
    /// The draft has no place for it.
    Declined,
}

impl Draft {
    /// All zeros, so that unused ones take no memory. Claiming it makes it ready.
    pub const fn new() -> Self {
        Self {
            writer: AtomicUsize::new(0),
            op: AtomicU64::new(0),
            seen: AtomicU64::new(0),
            ended: AtomicU64::new(0),
            first_ns: AtomicU64::new(0),
            last_ns: AtomicU64::new(0),
        }
    }

    /// Notes a channel's start. False if the draft is another thread's, or holds another op.
    #[inline(always)]
    pub fn start(&self, op: Handle, id: u8, gpu_ns: u64) -> bool {
        let held = self.op.load(Relaxed);
        if self.writer.load(Relaxed) != thread_id() || (held != 0 && held != op.bits()) {
            return false;
        }
        let (seen, bit) = (self.seen.load(Relaxed), channel_bit(id));
        if seen & bit == 0 {
            self.op.store(op.bits(), Relaxed);
            self.first_ns.store(self.first_ns.load(Relaxed).min(gpu_ns), Relaxed);
            self.seen.store(seen | bit, Release);
        }
        true
    }

    #[inline(always)]
    pub fn end(&self, channel: Handle, gpu_ns: u64) -> End {
        let (ended, bit) = (self.ended.load(Relaxed), channel_bit(channel.detail()));
        let running = self.seen.load(Relaxed) & !ended;
        let is_mine = self.writer.load(Relaxed) == thread_id();
        if !is_mine || self.op.load(Relaxed) != channel.op().bits() || running & bit == 0 {
            return End::Declined;
        }
        self.last_ns.store(self.last_ns.load(Relaxed).max(gpu_ns), Relaxed);
        self.ended.store(ended | bit, Release);
        if running == bit { End::Last } else { End::Noted }
    }

    /// The op and its channels so far. The caller holds the lock.
    #[inline(always)]
    pub fn read(&self) -> Option<(Handle, Channels)> {
        // In this order, no channel has ended unseen, and each that is there has its time.
        let (ended, seen) = (self.ended.load(Acquire), self.seen.load(Acquire));
        let (first_ns, last_ns) = (self.first_ns.load(Relaxed), self.last_ns.load(Relaxed));
        let op = Handle::from_bits(self.op.load(Relaxed));
        (seen != 0).then_some((op, Channels { seen, ended, first_ns, last_ns }))
    }

    /// The caller holds the lock, and is the writer.
    #[inline(always)]
    pub fn clear(&self) {
        self.op.store(0, Relaxed);
        self.seen.store(0, Relaxed);
        self.ended.store(0, Relaxed);
        self.first_ns.store(u64::MAX, Relaxed);
        self.last_ns.store(0, Relaxed);
    }

    /// Gives this thread an empty draft, unless it is another's. The caller holds the lock.
    pub fn claim(&self) {
        if [0, thread_id()].contains(&self.writer.load(Relaxed)) {
            self.writer.store(thread_id(), Relaxed);
            self.clear();
        }
    }

    /// Frees it for the next communicator's proxy thread.
    pub fn release(&self) {
        self.writer.store(0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::handle::Tag;

    fn op(serial: u64) -> Handle {
        Handle::new(Tag::Op, 3, 0, serial)
    }

    fn with_two_channels() -> Draft {
        let draft = Draft::new();
        assert!(!draft.start(op(7), 4, 120));
        draft.claim();
        assert!(draft.start(op(7), 4, 120) && draft.start(op(7), 5, 100));
        draft
    }

    #[test]
    fn only_the_last_running_channel_needs_the_lock() {
        let draft = with_two_channels();
        assert_eq!(draft.end(op(7).channel(5), 300), End::Noted);
        assert_eq!(draft.end(op(7).channel(5), 900), End::Declined);
        assert_eq!(draft.end(op(7).channel(4), 200), End::Last);
        let channels = Channels { seen: 0x30, ended: 0x30, first_ns: 100, last_ns: 300 };
        assert_eq!(draft.read(), Some((op(7), channels)));
        draft.clear();
        assert_eq!(draft.read(), None);
    }

    #[test]
    fn another_op_or_thread_leaves_it_as_it_is() {
        let draft = with_two_channels();
        let before = draft.read();
        assert!(!draft.start(op(8), 0, 1));
        assert_eq!(draft.end(op(8).channel(4), 1), End::Declined);
        let intrude = || {
            draft.claim();
            (draft.start(op(7), 6, 1), draft.end(op(7).channel(4), 1))
        };
        let outcome = thread::scope(|scope| scope.spawn(intrude).join().unwrap());
        assert_eq!((outcome, draft.read()), ((false, End::Declined), before));
    }
}
