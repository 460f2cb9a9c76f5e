//! The handle of an op in flight.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use collscope_record::layout::{OpArgs, OpSlot};

use super::ending::End;
use super::live::{Flags, Live};
use crate::clock::Clock;
use crate::{Label, Phase, Timing, WorkResult};

/// An op in flight. It may move to another thread, and ops may end in any order.
///
/// Dropped without a result, it ends as [`WorkResult::Unknown`].
#[must_use = "an op that is dropped ends as Unknown"]
pub struct ActiveOp(pub(crate) Option<Live>);

impl ActiveOp {
    /// The op, unless it is not recorded or belongs to the parent of a fork.
    #[inline]
    pub(super) fn live(&mut self) -> Option<&mut Live> {
        self.0.as_mut().filter(|live| live.state().generation.is_here())
    }

    #[inline(always)]
    pub(super) fn into_live(self) -> Option<Live> {
        ManuallyDrop::new(self).live().copied()
    }

    /// Whether the op is traced, so that costly context is worth gathering.
    #[inline]
    pub fn is_traced(&self) -> bool {
        self.0.as_ref().is_some_and(|live| live.flags.has(Flags::TRACED))
    }

    /// Its position from 0 among the communicator's collectives; for a send or receive, among
    /// those with its peer in its direction. Always 0 while the profiler is disabled.
    #[inline]
    pub fn seq(&self) -> u64 {
        self.0.as_ref().map_or(0, |live| live.seq)
    }

    /// Its result, if a timeout or a reported error has set it already.
    #[inline]
    pub fn result(&self) -> Option<WorkResult> {
        self.0.as_ref()?.slot?.state().result()
    }

    /// It leaves the queue and starts to run. Without this call it runs from its begin.
    #[inline]
    pub fn started(&mut self) {
        self.start(Clock::ticks);
    }

    /// As [`started`](Self::started), at a moment on the clock of
    /// [`Profiler::now_ns`](crate::Profiler::now_ns).
    #[inline(always)]
    pub fn started_at(&mut self, ns: u64) {
        self.start(|clock| clock.ticks_in(ns));
    }

    #[inline(always)]
    fn start(&mut self, when: impl FnOnce(&Clock) -> u64) {
        let Some(live) = self.live() else { return };
        if let Some(slot) = live.slot.filter(|slot| slot.started() == 0) {
            slot.set_started(when(&live.state().clock));
        }
    }

    /// It enters a phase, unless it is in it. Only a traced op reads the clock.
    #[inline]
    pub fn start_phase(&mut self, phase: Phase) {
        let Some(live) = self.live().filter(|live| !live.flags.has(Flags::inside(phase))) else {
            return;
        };
        live.flags = live.flags.and(Flags::inside(phase));
        live.slot.inspect(|slot| slot.set_phase(Some(phase)));
        if live.flags.has(Flags::TRACED) {
            live.time_phase_start(phase);
            live.flags = live.flags.and(Flags::PHASED);
        }
    }

    /// It leaves a phase, if it is in it.
    #[inline]
    pub fn end_phase(&mut self, phase: Phase) {
        let Some(live) = self.live().filter(|live| live.flags.has(Flags::inside(phase))) else {
            return;
        };
        live.flags = live.flags.without(Flags::inside(phase));
        live.slot.inspect(|slot| slot.set_phase(live.flags.latest_phase()));
        if live.flags.has(Flags::TRACED) {
            live.time_phase_end(phase, None);
        }
    }

    /// Enters a phase until the returned guard is dropped. The guard stands in for the op.
    #[inline]
    pub fn phase(&mut self, phase: Phase) -> PhaseScope<'_> {
        self.start_phase(phase);
        PhaseScope { op: self, phase }
    }

    /// It waits for this rank of the communicator. A diagnosis follows these from rank to rank.
    #[inline]
    pub fn waiting_on(&mut self, rank: u32) {
        self.set_waiting_on(Some(rank));
    }

    /// It waits for no rank any more.
    #[inline]
    pub fn not_waiting(&mut self) {
        self.set_waiting_on(None);
    }

    #[inline]
    fn set_waiting_on(&mut self, rank: Option<u32>) {
        if let Some(slot) = self.live().and_then(|live| live.slot) {
            slot.set_waiting_on(rank);
        }
    }

    /// Names an algorithm that is chosen after the begin. Its sample and its record show it; the
    /// statistics are split only by the algorithm that the begin gave.
    pub fn set_algo(&mut self, algo: Label) {
        let Some(live) = self.live() else { return };
        let Some(slot) = live.slot else { return };
        live.state().recorder.need_name(algo.0);
        let args = OpArgs::unpack(slot.held_args());
        let [_, tag, site] = args.label_numbers();
        let labels = args.labels & !OpArgs::labels(!0, !0, !0) | OpArgs::labels(algo.0, tag, site);
        slot.set_args(OpArgs { labels, ..args }.pack());
    }

    /// The place in its communicator's ring, which no other op has until this one ends.
    #[doc(hidden)]
    #[inline]
    pub fn ring_index(&self) -> Option<usize> {
        let live = self.0.as_ref()?;
        let first = live.state().view.slots.as_ptr().addr();
        Some((std::ptr::from_ref(live.slot?).addr() - first) / size_of::<OpSlot>())
    }

    /// Its times cannot be measured, so its sample counts as dropped.
    pub fn drop_sample(&mut self) {
        if let Some(live) = self.live() {
            live.flags = live.flags.and(Flags::UNTIMED);
        }
    }

    /// Ends it, closing any open phase. The result is `Success` unless it was set before: an op
    /// that has timed out stays `Timeout`, and is recorded as having finished late.
    #[inline(always)]
    pub fn finish(self) -> WorkResult {
        let Some(live) = self.into_live() else { return WorkResult::Success };
        live.finish()
    }

    /// As [`finish`](Self::finish), with times that a GPU measured.
    #[inline(always)]
    pub fn finish_timed(self, timing: Timing) -> WorkResult {
        let Some(live) = self.into_live() else { return WorkResult::Success };
        live.finish_timed(&timing)
    }

    /// As [`finish`](Self::finish), for an op that ended at some unknown moment before now.
    /// It gets no duration; if it is traced, its sample counts as dropped.
    pub fn finish_observed(self) -> WorkResult {
        self.end(&End { observed: true, ..End::new(WorkResult::Success) })
    }

    /// Ends it with a result and the library's error code, unless its result was set before.
    /// The first `Timeout` or `CommError` on a communicator is logged and dumped.
    pub fn fail(self, result: WorkResult, code: i32) -> WorkResult {
        self.fail_with(result, code, "")
    }

    /// As [`fail`](Self::fail), with the cause in words. Other ops are left alone.
    pub fn fail_with(self, result: WorkResult, code: i32, message: &str) -> WorkResult {
        self.end(&End { code, message, ..End::new(result) })
    }

    /// Ends it as `CommError` without failing the communicator: for a call that was turned down
    /// for its arguments, after which the job can go on. Nothing is logged or dumped.
    pub fn refuse(self, code: i32) -> WorkResult {
        self.end(&End { code, refused: true, ..End::new(WorkResult::CommError) })
    }

    /// Gives up the handle and leaves the op unfinished in the record. It is no longer watched.
    pub fn abandon(self) {
        if let Some(live) = self.into_live() {
            live.abandon();
        }
    }

    #[inline]
    fn end(self, end: &End<'_>) -> WorkResult {
        self.into_live().map_or(end.result, |live| live.end(end))
    }
}

impl Drop for ActiveOp {
    #[inline]
    fn drop(&mut self) {
        self.live().map(|live| live.end(&End::new(WorkResult::Unknown)));
    }
}

impl fmt::Debug for ActiveOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ActiveOp")
            .field("seq", &self.seq())
            .field("traced", &self.is_traced())
            .finish()
    }
}

/// An op inside a phase, from [`ActiveOp::phase`].
#[derive(Debug)]
#[must_use = "the phase ends when this is dropped"]
pub struct PhaseScope<'a> {
    op: &'a mut ActiveOp,
    phase: Phase,
}

impl Deref for PhaseScope<'_> {
    type Target = ActiveOp;

    fn deref(&self) -> &ActiveOp {
        self.op
    }
}

impl DerefMut for PhaseScope<'_> {
    fn deref_mut(&mut self) -> &mut ActiveOp {
        self.op
    }
}

impl Drop for PhaseScope<'_> {
    #[inline]
    fn drop(&mut self) {
        self.op.end_phase(self.phase);
    }
}

/// For a way in that only observes a library. None of this is promised.
impl ActiveOp {
    /// Its result is `Unknown` from now on, so it cannot time out.
    #[doc(hidden)]
    pub fn stop_watching(&mut self) {
        if let Some(live) = self.live() {
            let _ = live.slot.map(|slot| slot.decide(live.ticket, WorkResult::Unknown));
        }
    }

    /// Takes a provisional op out of the record, and frees its number.
    #[doc(hidden)]
    pub fn withdraw(self) {
        let Some(live) = self.into_live() else { return };
        match live.slot {
            Some(slot) => {
                live.state().unnumber(slot);
                slot.clear();
            }
            None => live.abandon(),
        }
    }
}
