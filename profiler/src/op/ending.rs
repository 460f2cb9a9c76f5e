//! The end of an op. Letting go of the slot is always the last touch of the communicator's state.

use std::sync::Arc;

use collscope_trace::layout::{Ending, OpArgs, PhaseTicks, SampleWords, Wire, calls};

use super::Live;
use crate::store::totals::{self, Measured};
use crate::{Hooks, OpInfo, Phase, Timer, Timing, WorkResult};

/// How the library says that an op ended.
pub(super) struct End<'a> {
    pub result: WorkResult,
    pub code: i32,
    pub message: &'a str,
    pub timing: Option<&'a Timing>,
    pub observed: bool,
    pub refused: bool,
}

impl End<'_> {
    #[inline]
    pub fn new(result: WorkResult) -> Self {
        Self { result, code: 0, message: "", timing: None, observed: false, refused: false }
    }
}

impl Live {
    #[inline]
    pub(super) fn finish(&mut self) -> WorkResult {
        let now = self.state().recorder.clock.ticks();
        let plain = self.trace.is_none() && self.logged.is_none();
        if plain && self.slot.is_some_and(|slot| slot.succeed(self.ticket, now)) {
            return WorkResult::Success;
        }
        self.finish_at(now)
    }

    #[inline]
    pub(super) fn finish_timed(&mut self, timing: &Timing) -> WorkResult {
        if let (None, None, Some(slot)) = (&self.trace, self.logged, self.slot) {
            let clock = &self.state().recorder.clock;
            let started = clock.ticks_in(timing.started_ns);
            slot.set_started(started);
            if slot.succeed(self.ticket, started + clock.ticks_in(timing.running_ns)) {
                return WorkResult::Success;
            }
        }
        self.end(&End { timing: Some(&{ *timing }), ..End::new(WorkResult::Success) })
    }

    #[inline(never)]
    fn finish_at(&mut self, now: u64) -> WorkResult {
        self.end_at(now, &End::new(WorkResult::Success))
    }

    #[inline(never)]
    pub(super) fn end(&mut self, end: &End<'_>) -> WorkResult {
        self.end_at(self.state().recorder.clock.ticks(), end)
    }

    #[inline(always)]
    fn end_at(&mut self, mut now: u64, end: &End<'_>) -> WorkResult {
        let state = self.state();
        let completed = end.result == WorkResult::Success;
        let asked =
            if end.result == WorkResult::Timeout { state.overdue_result() } else { end.result };
        let earlier = self.slot.and_then(|slot| slot.decide(self.ticket, asked).err().flatten());
        let result = earlier.unwrap_or(asked);

        if self.open != 0 && self.trace.is_some() {
            self.close_phases(now);
        }
        now = now.max(self.begin).max(self.started);
        let mut recorded_end = now;
        if let Some(timing) = end.timing {
            (now, recorded_end) = self.adopt(timing);
        }
        let mut ending =
            Ending::ENDED.and(if completed { Ending::COMPLETED } else { Ending::NONE });
        if end.observed {
            ending = ending.and(Ending::OBSERVED);
        }
        if !completed {
            ending = ending.and(self.note_failure(result, end));
        }
        if self.trace.is_some() {
            self.store_sample(now, result, end);
            self.hook(|hooks, op| hooks.op_end(op, result));
        }
        if let (Some(place), Some(log)) = (self.logged, &state.recorder.call_log) {
            let outcome = calls::outcome(result, completed, end.observed, now - self.begin);
            log.end(
                place,
                if completed { self.started } else { u64::from(end.code as u32) },
                outcome,
            );
        }
        match self.slot {
            Some(slot) => slot.release(recorded_end, ending),
            None => self.drop_count(),
        }
        result
    }

    pub(super) fn abandon(&mut self) {
        if let Some(trace) = self.trace.as_ref().filter(|trace| !trace.forced) {
            let _counting = self.state().ring.lock();
            trace.row.dropped.add(1);
        }
        match self.slot {
            Some(slot) => slot.abandon(),
            None => self.drop_count(),
        }
    }

    #[cold]
    fn drop_count(&mut self) {
        // SAFETY: an op without a slot took this count when it began, and ends only once.
        unsafe { Arc::decrement_strong_count(self.state.as_ptr()) };
    }

    #[inline(never)]
    fn close_phases(&mut self, now: u64) {
        let open = self.open;
        for &phase in Phase::ALL.iter().filter(|phase| open & 1 << phase.code() != 0) {
            self.time_phase_end(phase, now);
        }
    }

    /// Takes a GPU's times in place of the host's, and gives the end for the sample and for the
    /// ring. A sample never starts before its begin; the ring keeps the GPU's own timeline.
    fn adopt(&mut self, timing: &Timing) -> (u64, u64) {
        let clock = &self.state().recorder.clock;
        let given = clock.ticks_in(timing.started_ns);
        let started = given.max(self.begin);
        let after = |ns: u64| started.saturating_add(clock.ticks_in(ns));
        self.started = started;
        self.slot.iter().for_each(|slot| slot.set_started(given));
        for (stored, measured) in
            self.trace.iter_mut().flat_map(|trace| &mut trace.phases).zip(timing.phases)
        {
            if let Some([first, last, total]) = measured {
                *stored = PhaseTicks {
                    first: after(first),
                    last: after(last),
                    total: clock.ticks_in(total),
                };
            }
        }
        let end = after(timing.running_ns);
        (end, end - (started - given))
    }

    #[cold]
    fn note_failure(&self, result: WorkResult, end: &End<'_>) -> Ending {
        self.slot.iter().for_each(|slot| slot.set_error_code(end.code));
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

    #[inline(always)]
    fn store_sample(&self, now: u64, result: WorkResult, end: &End<'_>) {
        let (Some(trace), Some(slot), state) = (&self.trace, self.slot, self.state()) else {
            return;
        };
        let (recorder, started) = (&state.recorder, self.started.max(self.begin));
        let timed = !trace.dropped && !end.observed;
        if timed {
            let args = OpArgs::unpack(slot.held_args());
            let timer = end.timing.map_or(Timer::Host, |timing| timing.timer);
            recorder.samples.push(&SampleWords {
                comm: state.serial.into(),
                outcome: u64::from(result.code())
                    | u64::from(timer.code()) << 8
                    | u64::from(trace.forced) << 16,
                what: args.what,
                labels: args.labels,
                count: args.count,
                recv_count: trace.recv_count,
                seq: args.seq,
                op_count: args.op_count,
                sample_count: trace.sample_count,
                step: args.step,
                begin: self.begin,
                started,
                end: now,
                phases: trace.phases,
            });
        }
        // The time until an op gave up is no latency.
        if trace.forced || (timed && end.result != WorkResult::Success) {
            return;
        }
        let scale = recorder.clock.scale;
        let measured = Measured {
            bytes: trace.bytes,
            queued: scale.ns(started - self.begin),
            running: scale.ns(now - started),
            phases: trace.phases.map(|times| (times.first != 0).then(|| scale.ns(times.total))),
        };
        let _counting = state.ring.lock();
        let store = state.store().filter(|_| timed);
        if store.and_then(|store| totals::add_sample(store, trace.row, &measured)).is_none() {
            trace.row.dropped.add(1);
        }
    }

    /// Calls the hooks of a traced op.
    #[inline]
    pub(super) fn hook(&self, call: impl Fn(&dyn Hooks, &OpInfo<'_>)) {
        if let Some(slot) = self.slot.filter(|_| !self.state().recorder.hooks.is_empty()) {
            self.state().call_hooks(&OpArgs::unpack(slot.held_args()), &call);
        }
    }
}
