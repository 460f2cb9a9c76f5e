//! A communicator's ops from their enqueue until their kernels have ended.
//!
//! An op normally ends with the last channel that NCCL announced. The rest must neither leak nor
//! pass for a hang, and some wait for the watchdog's tick:
//!
//! - An op for which no channel reports ends when all before it have.
//! - A transfer may use fewer channels than announced. It has ended once it has been quiet for a
//!   tick.
//! - NCCL runs a communicator's kernels one after another, so an op whose events are missing has
//!   ended once a later launch has. Channels report out of order, so this too waits for a tick.

use std::sync::Arc;

use collscope_profiler::{ActiveOp, Profiler, Timer, Timing};

use crate::clock::{GpuClock, Offset};
use crate::handle::{Handle, Tag};
use crate::kernel::{Channels, Expected, Kernel};
use crate::queue::Queue;

/// The bounds on the ops in flight, which otherwise follow `buffer_size`. CUDA queues about 1,024
/// launches; one all-to-all is two ops for each rank.
const CAPACITY: (usize, usize) = (4096, 65_536);

#[derive(Default)]
struct Entry {
    /// `None` once it has ended.
    op: Option<ActiveOp>,
    launch: u64,
    kernel: Kernel,
    offset: Offset,
    /// It seemed done at the last tick, and nothing has happened since.
    quiet: bool,
    /// The record says that it has started. Most ops end before a tick has to say so.
    marked: bool,
}

impl Entry {
    #[inline(always)]
    fn finish(&mut self) {
        let Some((first_ns, running_ns)) = self.kernel.span() else { return self.finish_untimed() };
        let timing = Timing::new(Timer::GpuClock, self.offset.host_ns(first_ns), running_ns);
        if let Some(op) = self.op.take() {
            op.finish_timed(timing);
        }
    }

    #[inline(never)]
    fn finish_untimed(&mut self) {
        self.op.take().map(ActiveOp::finish_observed);
    }
}

pub(crate) struct Flight {
    entries: Queue<Entry>,
    cell: usize,
    /// With this many, the record's ring is filling up and overtaken ops cannot wait for a tick.
    crowded: usize,
    /// The latest launch, as counted here and as NCCL knows it.
    launch: (u64, Handle),
    /// The launches below this one have ended.
    reached: u64,
    reached_at_last_tick: u64,
    clock: Arc<GpuClock>,
    profiler: Profiler,
}

impl Flight {
    pub fn new(profiler: Profiler, clock: Arc<GpuClock>, cell: usize, first_serial: u64) -> Self {
        let config = profiler.config();
        let capacity = config.buffer_size.clamp(CAPACITY.0, CAPACITY.1);
        Self {
            entries: Queue::new(if config.kernel_events { capacity } else { 1 }, first_serial),
            cell,
            crowded: config.buffer_size.min(capacity) / 2,
            // Numbered like the ops, so that an earlier communicator's are all lower.
            launch: (first_serial, Handle::NULL),
            reached: 0,
            reached_at_last_tick: 0,
            clock,
            profiler,
        }
    }

    /// A number above that of any op or launch so far.
    pub fn next_serial(&self) -> u64 {
        self.entries.next_serial().max(self.launch.0 + 1)
    }

    /// Notes the launch of the next op, and says whether there is room for it. The oldest ops are
    /// the evidence of a hang, so it is the newest that goes unwatched.
    #[inline(always)]
    pub fn admit(&mut self, launch: Handle) -> bool {
        if launch != self.launch.1 || !launch.is(Tag::Launch) {
            self.launch = (self.launch.0 + 1, launch);
        }
        self.entries.len() < self.crowded || self.make_room()
    }

    /// The handle of an op that was not admitted.
    pub fn overflow(&self) -> Handle {
        Handle::new(Tag::Overflow, self.cell, 0, self.launch.0)
    }

    /// Begins an op that was admitted, and gives the handle that its channels will name.
    #[inline(always)]
    pub fn add(&mut self, expected: Expected, begin: impl FnOnce() -> ActiveOp) -> Handle {
        let handle = Handle::new(Tag::Op, self.cell, 0, self.entries.next_serial());
        let entry = self.entries.push();
        (entry.launch, entry.kernel) = (self.launch.0, Kernel::new(expected));
        (entry.quiet, entry.marked) = (false, false);
        // The place is empty. With nothing to drop, the op's handle is built where it will stay.
        std::mem::forget(entry.op.replace(begin()));
        if expected == Expected::Nothing {
            self.trim();
        }
        handle
    }

    #[inline(never)]
    fn make_room(&mut self) -> bool {
        while self.entries.len() >= self.crowded
            && let Some(oldest) = self.entries.nth(0).filter(|op| op.launch < self.reached)
        {
            oldest.finish();
            self.trim();
        }
        !self.entries.is_full()
    }

    /// A channel has started of an op that was not admitted.
    pub fn overflow_started(&mut self, op: Handle) {
        if op.number() <= self.launch.0 {
            self.reached = self.reached.max(op.number());
        }
    }

    /// Takes news of the channels of the op with this serial number.
    #[inline(always)]
    pub fn learn(&mut self, serial: u64, news: Channels) {
        let Some(entry) = self.entries.get(serial) else { return };
        if !entry.kernel.learn(news) {
            return;
        }
        entry.quiet = false;
        if entry.kernel.is_running() {
            return;
        }
        self.reached = self.reached.max(entry.launch);
        entry.offset = self.clock.offset(entry.kernel.last_ns(), || self.profiler.now_ns());
        if entry.kernel.is_done() {
            entry.finish();
            // It is nearly always the oldest.
            if self.entries.is_oldest(serial) {
                self.entries.pop();
                self.trim();
            }
        }
    }

    /// Removes the ended ops from the front.
    #[inline(always)]
    fn trim(&mut self) {
        while let Some(oldest) = self.entries.nth(0) {
            if oldest.op.is_some() {
                if oldest.kernel.expected != Expected::Nothing {
                    return;
                }
                oldest.finish_untimed();
            }
            self.entries.pop();
        }
    }

    /// Ends the ops that already seemed to have ended at the last tick, and marks those that run.
    pub fn tick(&mut self) {
        let reached = std::mem::replace(&mut self.reached_at_last_tick, self.reached);
        let mut behind_another = false;
        for index in 0..self.entries.len() {
            let Some(entry) = self.entries.nth(index).filter(|e| e.op.is_some()) else { continue };
            // Channels that were announced may be waiting their turn behind another op's.
            let may_wait = behind_another && entry.kernel.expected != Expected::Unknown;
            let seems_done = entry.kernel.may_be_done() && !may_wait;
            if entry.launch < reached || (seems_done && entry.quiet) {
                entry.finish();
            } else {
                if let (Some(op), Some(ns)) = (&mut entry.op, entry.kernel.first_ns())
                    && !std::mem::replace(&mut entry.marked, true)
                {
                    op.started_at(self.clock.offset(ns, || self.profiler.now_ns()).host_ns(ns));
                }
                entry.quiet = seems_done;
                behind_another |= entry.kernel.is_running();
            }
        }
        self.trim();
    }

    /// Ends all that seem to have ended, for no more events will come.
    pub fn settle(&mut self) {
        self.tick();
        self.tick();
    }

    /// Leaves the unfinished ops pending in the record.
    pub fn close(mut self) {
        self.settle();
        let unfinished = (0..self.entries.len()).filter_map(|at| self.entries.nth(at)?.op.take());
        unfinished.for_each(ActiveOp::abandon);
    }
}
