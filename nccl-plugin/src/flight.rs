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

use std::collections::VecDeque;
use std::sync::Arc;

use collscope_profiler::{ActiveOp, Profiler, Timer, Timing};

use crate::clock::{GpuClock, Offset};
use crate::handle::{Handle, NUMBER_MASK, Tag};
use crate::kernel::{Expected, Kernel};

/// The bounds on the ops in flight, which otherwise follow `buffer_size`. CUDA queues about 1,024
/// launches; one all-to-all is two ops for each rank.
const CAPACITY: (usize, usize) = (4096, 65_536);

struct Entry {
    /// `None` once it has ended.
    op: Option<ActiveOp>,
    launch: u64,
    kernel: Kernel,
    offset: Offset,
    /// It seemed done at the last tick, and nothing has happened since.
    quiet: bool,
}

impl Entry {
    #[inline(always)]
    fn finish(&mut self) {
        let Some(op) = self.op.take() else { return };
        match self.kernel.span() {
            Some((first_ns, running_ns)) => {
                let started_ns = self.offset.host_ns(first_ns);
                op.finish_timed(Timing::new(Timer::GpuClock, started_ns, running_ns));
            }
            None => {
                op.finish_observed();
            }
        }
    }
}

pub(crate) struct Flight {
    /// Oldest first, with consecutive serial numbers. It never grows beyond its first capacity.
    entries: VecDeque<Entry>,
    first_serial: u64,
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
            entries: VecDeque::with_capacity(if config.kernel_events { capacity } else { 0 }),
            first_serial,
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
        (self.first_serial + self.entries.len() as u64).max(self.launch.0 + 1)
    }

    /// Takes an op that was enqueued, and gives the handle that its channels will name.
    #[inline(always)]
    pub fn add(&mut self, op: ActiveOp, launch: Handle, expected: Expected) -> Handle {
        if launch != self.launch.1 || !launch.is(Tag::Launch) {
            self.launch = (self.launch.0 + 1, launch);
        }
        if self.entries.len() >= self.crowded && !self.make_room() {
            return self.overflow(op);
        }
        let serial = self.first_serial + self.entries.len() as u64;
        self.entries.push_back(Entry {
            op: Some(op),
            launch: self.launch.0,
            kernel: Kernel::new(expected),
            offset: Offset::default(),
            quiet: false,
        });
        if expected == Expected::Nothing {
            self.trim();
        }
        Handle::new(Tag::Op, self.cell, 0, serial)
    }

    #[inline(never)]
    fn make_room(&mut self) -> bool {
        while self.entries.len() >= self.crowded
            && let Some(oldest) = self.entries.front_mut().filter(|op| op.launch < self.reached)
        {
            oldest.finish();
            self.trim();
        }
        self.entries.len() < self.entries.capacity()
    }

    /// The oldest ops are the evidence of a hang, so it is the newest that goes unwatched.
    #[cold]
    fn overflow(&self, mut op: ActiveOp) -> Handle {
        op.drop_sample();
        Handle::new(Tag::Overflow, self.cell, 0, self.launch.0)
    }

    #[inline(always)]
    pub fn channel_started(&mut self, op: Handle, id: u8, gpu_ns: u64) -> Option<Handle> {
        if !op.is(Tag::Op) {
            if op.is(Tag::Overflow) && op.number() <= self.launch.0 {
                self.reached = self.reached.max(op.number());
            }
            return None;
        }
        let index = self.index(op);
        let entry = self.entries.get_mut(index)?;
        let active = entry.op.as_mut()?;
        let first = !entry.kernel.has_started();
        entry.quiet &= !entry.kernel.start(id, gpu_ns);
        if first && gpu_ns > 0 {
            entry.offset = self.clock.offset(gpu_ns, || self.profiler.now_ns());
            active.started_at(entry.offset.host_ns(gpu_ns));
        }
        Some(Handle::new(Tag::Channel, self.cell, id, op.number()))
    }

    #[inline(always)]
    pub fn channel_ended(&mut self, channel: Handle, gpu_ns: Option<u64>) {
        let index = self.index(channel);
        let Some(entry) = self.entries.get_mut(index) else { return };
        if entry.kernel.end(channel.detail(), gpu_ns) {
            self.reached = self.reached.max(entry.launch);
            if entry.kernel.is_done() {
                entry.finish();
                self.trim();
            }
        }
    }

    /// Out of bounds for a stale handle.
    #[inline]
    fn index(&self, handle: Handle) -> usize {
        (handle.number().wrapping_sub(self.first_serial) & NUMBER_MASK) as usize
    }

    #[inline(always)]
    fn trim(&mut self) {
        while let Some(oldest) = self.entries.front_mut() {
            if oldest.op.is_some() {
                if oldest.kernel.expected != Expected::Nothing {
                    return;
                }
                oldest.finish();
            }
            self.entries.pop_front();
            self.first_serial += 1;
        }
        // This rewinds the buffer, so that only as much of it is touched as is needed at once.
        self.entries.clear();
    }

    /// Ends the ops that already seemed to have ended at the last tick.
    pub fn tick(&mut self) {
        let reached = std::mem::replace(&mut self.reached_at_last_tick, self.reached);
        let mut behind_another = false;
        for entry in self.entries.iter_mut().filter(|entry| entry.op.is_some()) {
            // Channels that were announced may be waiting their turn behind another op's.
            let may_wait = behind_another && entry.kernel.expected != Expected::Unknown;
            let seems_done = entry.kernel.may_be_done() && !may_wait;
            if entry.launch < reached || (seems_done && entry.quiet) {
                entry.finish();
            } else {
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
        self.entries.into_iter().filter_map(|entry| entry.op).for_each(ActiveOp::abandon);
    }
}
