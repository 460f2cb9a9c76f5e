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

use collscope_profiler::{ActiveOp, Phase, Profiler, Timer, Timing};

use crate::clock::{GpuClock, Offset};
use crate::handle::{Handle, SERIAL_MASK, Tag};
use crate::kernel::{Channels, Expected, Kernel};
use crate::queue::Queue;
use crate::release::{Release, Request};

/// The bounds on the ops in flight, which otherwise follow `buffer_size`. CUDA queues about 1,024
/// launches; one all-to-all is two ops for each rank.
const CAPACITY: (usize, usize) = (4096, 65_536);
/// The thread that reports kernels may be behind the GPU, but not by this much.
const STUCK_AFTER_NS: u64 = 1_000_000_000;
/// NCCL's `initial_sync`, `compute` and `final_sync`.
const PHASES: [Phase; 3] = [Phase::Ctrl, Phase::Data, Phase::Ctrl];

/// What the record may take from an op's kernel events.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Report {
    #[default]
    Times,
    TimesAndPhases,
    /// They may be an earlier kernel's, so the op's result is unknown.
    Nothing,
}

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
    report: Report,
    /// The earliest start and the latest end of each phase, if they are to be reported.
    phases: [(u64, u64); 3],
}

impl Entry {
    #[inline(always)]
    fn finish(&mut self) {
        let span = self.kernel.span().filter(|_| self.report == Report::Times);
        let Some(span) = span else { return self.finish_unusually() };
        if let Some(op) = self.op.take() {
            op.finish_timed(self.timing(span));
        }
    }

    #[inline(always)]
    fn timing(&self, (first_ns, running_ns): (u64, u64)) -> Timing {
        Timing::new(Timer::GpuClock, self.offset.host_ns(first_ns), running_ns)
    }

    #[inline(never)]
    fn finish_unusually(&mut self) {
        let Some(mut op) = self.op.take() else { return };
        match self.kernel.span() {
            _ if self.report == Report::Nothing => op.drop_sample(),
            Some(span) => {
                let phases = PHASES.into_iter().zip(self.phases);
                let timing =
                    phases.fold(self.timing(span), |timing, (phase, (start, end))| {
                        match (start.checked_sub(span.0), end.checked_sub(start)) {
                            (Some(offset), Some(ns)) if ns <= span.1 => {
                                timing.phase(phase, offset, ns)
                            }
                            _ => timing,
                        }
                    });
                op.finish_timed(timing);
            }
            None => drop(op.finish_observed()),
        }
    }
}

/// Finds a miscount by its effect: a kernel is reported with no times, or with an earlier one's.
#[derive(Default)]
struct StaleTimes {
    found: bool,
    /// The latest launch that has ended, and the GPU's time then.
    latest: (u64, u64),
}

impl StaleTimes {
    #[inline(never)]
    fn check(&mut self, entry: &mut Entry) {
        let (launch, end_ns) = (entry.launch, entry.kernel.last_ns());
        self.found |= end_ns == 0 || (launch > self.latest.0 && end_ns <= self.latest.1);
        self.latest = self.latest.max((launch, end_ns));
        if self.found {
            entry.report = Report::Nothing;
        }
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
    /// The oldest op at the last tick, and since when it has been that.
    oldest: Option<(u64, u64)>,
    /// Only with NCCL 2.27, which does not say what is a replay.
    stale_times: Option<StaleTimes>,
    clock: Arc<GpuClock>,
    profiler: Profiler,
}

impl Flight {
    pub fn new(
        profiler: Profiler,
        clock: Arc<GpuClock>,
        request: &Request,
        cell: usize,
        first_serial: u64,
    ) -> Self {
        let config = profiler.config();
        let capacity = config.buffer_size.clamp(CAPACITY.0, CAPACITY.1);
        Self {
            entries: Queue::new(
                if request.unwatched.is_none() { capacity } else { 1 },
                first_serial,
            ),
            cell,
            crowded: config.buffer_size.min(capacity) / 2,
            // Numbered like the ops, so that an earlier communicator's are all lower.
            launch: (first_serial, Handle::NULL),
            reached: 0,
            reached_at_last_tick: 0,
            oldest: None,
            stale_times: (request.release == Release::V2_27).then(StaleTimes::default),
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
        Handle::new(Tag::Overflow, self.cell, 0, self.launch.0 & SERIAL_MASK)
    }

    /// Begins an op that was admitted, and gives the handle that its channels will name.
    #[inline(always)]
    pub fn add(
        &mut self,
        expected: Expected,
        report: Report,
        begin: impl FnOnce() -> ActiveOp,
    ) -> Handle {
        let handle = Handle::new(Tag::Op, self.cell, 0, self.entries.next_serial() & SERIAL_MASK);
        let entry = self.entries.push();
        (entry.launch, entry.kernel) = (self.launch.0, Kernel::new(expected));
        (entry.quiet, entry.marked, entry.report) = (false, false, report);
        if report == Report::TimesAndPhases {
            entry.phases = [(u64::MAX, 0); 3];
        }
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
        let age = self.launch.0.wrapping_sub(op.serial()) & SERIAL_MASK;
        self.reached = self.reached.max(self.launch.0.saturating_sub(age));
    }

    pub fn holds(&mut self, serial: u64) -> bool {
        self.entries.get(serial).is_some_and(|entry| entry.op.is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.entries.len() == 0
    }

    pub fn has_stale_times(&self) -> bool {
        self.stale_times.as_ref().is_some_and(|stale| stale.found)
    }

    pub fn phase_began(&mut self, serial: u64, id: u8, gpu_ns: u64) {
        if let Some((start, _)) = self.phase(serial, id) {
            *start = gpu_ns.min(*start);
        }
    }

    pub fn phase_ended(&mut self, serial: u64, id: u8, gpu_ns: u64) {
        if let Some((_, end)) = self.phase(serial, id) {
            *end = gpu_ns.max(*end);
        }
    }

    fn phase(&mut self, serial: u64, id: u8) -> Option<&mut (u64, u64)> {
        self.entries.get(serial)?.phases.get_mut(usize::from(id))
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
        if let Some(stale_times) = &mut self.stale_times {
            stale_times.check(entry);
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
                oldest.finish_unusually();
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
                    && entry.report != Report::Nothing
                    && !std::mem::replace(&mut entry.marked, true)
                {
                    op.started_at(self.clock.offset(ns, || self.profiler.now_ns()).host_ns(ns));
                }
                entry.quiet = seems_done;
                behind_another |= entry.kernel.is_running();
            }
        }
        self.trim();
        let serial = self.entries.next_serial() - self.entries.len() as u64;
        let is_same = |&(known, _): &(u64, u64)| known == serial;
        let fresh = || (!self.is_empty()).then(|| (serial, self.profiler.now_ns()));
        self.oldest = self.oldest.filter(is_same).or_else(fresh);
    }

    /// Whether the oldest op has timed out, or has waited for longer than a report can take.
    pub fn is_stuck(&mut self) -> bool {
        let waited = |(_, since_ns): (u64, u64)| self.profiler.now_ns().saturating_sub(since_ns);
        self.oldest.map(waited).is_some_and(|ns| ns >= STUCK_AFTER_NS)
            || self.entries.nth(0).and_then(|entry| entry.op.as_ref()?.result()).is_some()
    }

    /// Ends the ops in flight with an unknown result, as their events may never come.
    pub fn give_up(&mut self) {
        while let Some(oldest) = self.entries.nth(0) {
            oldest.report = Report::Nothing;
            oldest.finish_unusually();
            self.entries.pop();
        }
    }

    /// Ends all that seem to have ended, for no more events will come.
    pub fn settle(&mut self) {
        self.tick();
        self.tick();
    }

    /// Leaves the unfinished ops pending in the record.
    pub fn abandon(&mut self) {
        let unfinished = (0..self.entries.len()).filter_map(|at| self.entries.nth(at)?.op.take());
        unfinished.for_each(ActiveOp::abandon);
    }
}
