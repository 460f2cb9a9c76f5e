//! The end of an op. Letting go of the slot is always the last touch of the communicator's state.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use collscope_record::layout::{Ending, OpArgs, OpSlot, PhaseTicks, SampleWords, Wire, calls};

use super::live::{Flags, Live};
use crate::store::totals::{self, Measured};
use crate::{Phase, Timer, Timing, WorkResult};

/// How the library says that an op ended.
pub(super) struct End<'a> {
    pub result: WorkResult,
    pub code: i32,
    pub message: &'a str,
    pub timing: Option<&'a Timing>,
    pub observed: bool,
    pub refused: bool,
    /// How many ops share its running time.
    pub sharers: u32,
}

impl End<'_> {
    #[inline]
    pub fn new(result: WorkResult) -> Self {
        Self {
            result,
            code: 0,
            message: "",
            timing: None,
            observed: false,
            refused: false,
            sharers: 1,
        }
    }
}

impl Live {
    /// The slot, if it is all that the op's end has to change.
    #[inline(always)]
    pub(super) fn plain_slot(&self) -> Option<&'static OpSlot> {
        self.slot.filter(|_| !self.flags.has(Flags::TRACED) && self.logged.is_none())
    }

    #[inline(always)]
    pub(super) fn finish(self) -> WorkResult {
        let now = self.state().clock.ticks();
        if self.plain_slot().is_some_and(|slot| slot.succeed(self.ticket, now)) {
            return WorkResult::Success;
        }
        // Rebuilt here, so that the path above need not keep it in memory.
        Self { ..self }.finish_at(now)
    }

    #[inline(always)]
    pub(super) fn finish_timed(self, timing: &Timing) -> WorkResult {
        if let Some(slot) = self.plain_slot() {
            let clock = &self.state().clock;
            let started = clock.ticks_in(timing.started_ns);
            slot.set_started(started);
            if slot.succeed(self.ticket, started + clock.ticks_in(timing.running_ns)) {
                return WorkResult::Success;
            }
        }
        Self { ..self }.end(&End { timing: Some(&{ *timing }), ..End::new(WorkResult::Success) })
    }

    #[inline(never)]
    fn finish_at(self, now: u64) -> WorkResult {
        self.end_at(now, &End::new(WorkResult::Success))
    }

    #[inline(never)]
    pub(super) fn end(self, end: &End<'_>) -> WorkResult {
        self.end_at_moment(self.state().clock.ticks(), end)
    }

    #[inline(never)]
    pub(super) fn end_at_moment(self, now: u64, end: &End<'_>) -> WorkResult {
        self.end_at(now, end)
    }

    #[inline(always)]
    fn end_at(self, now: u64, end: &End<'_>) -> WorkResult {
        let state = self.state();
        let completed = end.result == WorkResult::Success;
        let asked =
            if end.result == WorkResult::Timeout { state.overdue_result() } else { end.result };
        let earlier = self.slot.and_then(|slot| slot.decide(self.ticket, asked).err().flatten());
        let result = earlier.unwrap_or(asked);

        if self.flags.has(Flags::PHASED) {
            self.close_phases(now);
        }
        let clock = &state.clock;
        let given = end.timing.map(|timing| clock.ticks_in(timing.started_ns));
        let recorded_start = given.unwrap_or_else(|| self.slot.map_or(0, OpSlot::started));
        // A sample never starts before its begin; the ring keeps a GPU's own timeline.
        let started = recorded_start.max(self.begin);
        let running = end
            .timing
            .map_or(now.saturating_sub(started), |timing| clock.ticks_in(timing.running_ns));

        let mut ending = Ending::ENDED.and(if completed {
            Ending::COMPLETED
        } else {
            self.note_failure(result, end)
        });
        let observed = end.observed || end.refused;
        if observed {
            ending = ending.and(Ending::OBSERVED);
        }
        if self.flags.has(Flags::TRACED) {
            let share = if end.sharers > 1 { running / u64::from(end.sharers) } else { running };
            self.store_sample(started, share, result, end);
            self.hook(|hooks, op| hooks.op_end(op, result));
        }
        if let (Some(place), Some(log)) = (self.logged, &state.recorder.call_log) {
            let outcome =
                calls::outcome(result, completed, observed, started + running - self.begin);
            let start = if recorded_start == 0 { 0 } else { started };
            log.end(place, if completed { start } else { u64::from(end.code as u32) }, outcome);
        }
        match self.slot {
            Some(slot) => {
                slot.set_started(recorded_start);
                slot.release(given.unwrap_or(started) + running, ending);
            }
            None => self.drop_count(),
        }
        result
    }

    pub(super) fn abandon(self) {
        if let Some(row) = self.trace().and_then(|trace| trace.row()) {
            row.dropped.fetch_add((!self.flags.has(Flags::FORCED)).into(), Relaxed);
        }
        match self.slot {
            Some(slot) => slot.abandon(),
            None => self.drop_count(),
        }
    }

    #[cold]
    fn drop_count(self) {
        // SAFETY: an op without a slot took this count when it began, and ends only once.
        unsafe { Arc::decrement_strong_count(self.state.as_ptr()) };
    }

    #[inline(never)]
    fn close_phases(&self, now: u64) {
        for &phase in Phase::ALL.iter().filter(|&&phase| self.flags.has(Flags::inside(phase))) {
            self.time_phase_end(phase, Some(now));
        }
    }

    #[cold]
    fn note_failure(&self, result: WorkResult, end: &End<'_>) -> Ending {
        self.slot.inspect(|slot| slot.set_error_code(end.code));
        if end.refused || !matches!(result, WorkResult::Timeout | WorkResult::CommError) {
            return Ending::NONE;
        }
        let op = self.slot.and_then(|slot| slot.read());
        // The ops that fail after the first must not push it out of the ring.
        if self.state().op_failed(result, end.code, end.message, op) {
            Ending::KEPT
        } else {
            Ending::NONE
        }
    }

    /// The phases that the host timed, and in their place those that a GPU did.
    fn phases(&self, started: u64, timing: Option<&Timing>) -> [PhaseTicks; 3] {
        let timed = self.trace().filter(|_| self.flags.has(Flags::PHASED));
        let mut phases = timed.map(|trace| trace.phases()).unwrap_or_default();
        let ticks = |ns| self.state().clock.ticks_in(ns);
        for (phase, given) in phases.iter_mut().zip(timing.iter().flat_map(|timing| timing.phases))
        {
            if let Some([first, last, total]) = given.map(|times| times.map(ticks)) {
                *phase = PhaseTicks { first: started + first, last: started + last, total };
            }
        }
        phases
    }

    #[inline(always)]
    fn store_sample(&self, started: u64, running: u64, result: WorkResult, end: &End<'_>) {
        if self.flags.has(Flags::PHASED) || end.timing.is_some() {
            self.store(started, running, result, end, Some(self.phases(started, end.timing)));
        } else {
            self.store(started, running, result, end, None);
        }
    }

    #[inline(always)]
    fn store(
        &self,
        started: u64,
        running: u64,
        result: WorkResult,
        end: &End<'_>,
        phases: Option<[PhaseTicks; 3]>,
    ) {
        let (Some(trace), Some(slot), state) = (self.trace(), self.slot, self.state()) else {
            return;
        };
        let Some(row) = trace.row() else { return };
        let (recorder, forced) = (&*state.recorder, self.flags.has(Flags::FORCED));
        if self.flags.has(Flags::UNTIMED) || end.observed {
            row.dropped.fetch_add((!forced).into(), Relaxed);
            return;
        }
        let mut cursor = recorder.sampling.lock();
        let args = OpArgs::unpack(slot.held_args());
        let timer = end.timing.map_or(Timer::Host, |timing| timing.timer);
        let outcome =
            u64::from(result.code()) | u64::from(timer.code()) << 8 | u64::from(forced) << 16;
        let sample = SampleWords {
            comm: state.serial.into(),
            outcome: outcome | phases.map_or(0, |_| SampleWords::HAS_PHASES),
            what: args.what,
            labels: args.labels,
            count: args.count,
            recv_count: trace.recv_count.get(),
            seq: args.seq,
            op_count: args.op_count,
            sample_count: trace.sample_count.get(),
            step: args.step,
            begin: self.begin,
            started,
            end: started + running,
            phases: phases.unwrap_or_default(),
        };
        recorder.push_sample(&mut cursor, &sample);
        // The time until an op gave up is no latency.
        if forced || end.result != WorkResult::Success {
            return;
        }
        let scale = state.clock.scale;
        let measured = Measured {
            bytes: trace.bytes.get(),
            queued: scale.ns(started - self.begin),
            running: scale.ns(running),
            phases: phases
                .map(|all| all.map(|times| (times.first != 0).then(|| scale.ns(times.total)))),
        };
        if state.store().and_then(|store| totals::add_sample(store, row, &measured)).is_none() {
            row.dropped.fetch_add(1, Relaxed);
        } else if let Some(site) = trace.site() {
            site.running.add(measured.running);
            site.timed.publish(site.timed.get() + 1);
        }
    }
}
