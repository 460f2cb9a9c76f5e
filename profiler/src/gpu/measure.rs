//! Turns a finished op's events or stamps into its timing.

use std::time::{Duration, Instant};

use collscope_model::{Phase, Timer};

use super::driver::{Entered, Relaxed};
use super::inbox::Pair;
use super::log::{Stamp, between};
use super::timer::Shared;
use crate::{ActiveOp, Communicator, Timing};

const PHASES: [(Phase, Stamp, Stamp); 3] = [
    (Phase::Data, Stamp::PushStart, Stamp::PushEnd),
    (Phase::Ctrl, Stamp::CtrlStart, Stamp::CtrlEnd),
    (Phase::Data, Stamp::DataStart, Stamp::DataEnd),
];

/// Good for one pass of the collector. While it lives, this thread's queries disturb no capture.
pub(super) struct Measurer<'a> {
    comm: &'a Communicator,
    shared: &'a Shared,
    /// One moment, on the system's clock and on the profiler's.
    origin: (Instant, u64),
    inside: Option<(Entered, Relaxed)>,
}

impl<'a> Measurer<'a> {
    pub fn new(comm: &'a Communicator, shared: &'a Shared) -> Self {
        let read = |_| {
            let (before, now_ns) = (Instant::now(), comm.profiler().now_ns());
            (before.elapsed(), (before, now_ns))
        };
        // The thread can lose its core between two readings, but hardly three times.
        let origin = (0..3).map(read).min().expect("three readings").1;
        Self { comm, shared, origin, inside: shared.device.context.enter_beside_captures().ok() }
    }

    fn to_ns(&self, at: Instant) -> u64 {
        let (origin, origin_ns) = self.origin;
        let ns = |span: Duration| span.as_nanos() as u64;
        (origin_ns + ns(at - origin)).saturating_sub(ns(origin - at))
    }

    /// An error counts as stopped, and then costs the sample.
    pub fn has_stopped(&self, pair: &Pair) -> bool {
        self.inside.is_none() || pair.stop.is_done().unwrap_or(true)
    }

    /// When the GPU opened an entry, or now if that is not known.
    pub fn started_ns(&self, entry: u64) -> u64 {
        let stamp = self.shared.log.stamp(entry, Stamp::Start).value();
        let at = stamp.and_then(|stamp| self.stamp_ns(stamp));
        at.unwrap_or(u64::MAX).min(self.comm.profiler().now_ns())
    }

    fn stamp_ns(&self, stamp: u64) -> Option<u64> {
        self.inside.as_ref()?;
        Some(self.to_ns(self.shared.device.clock.lock().of_stamp(stamp)?))
    }

    /// Finishes an op that succeeded. A sample that cannot be measured is counted as dropped.
    pub fn finish(
        &mut self,
        mut op: ActiveOp,
        issued_ns: u64,
        pair: Option<&Pair>,
        entry: Option<u64>,
    ) {
        match op.is_traced().then(|| self.timing(issued_ns, pair, entry)).flatten() {
            Some(timing) => op.finish_timed(timing),
            None => {
                op.drop_sample();
                op.finish_observed()
            }
        };
    }

    fn timing(&self, issued_ns: u64, pair: Option<&Pair>, entry: Option<u64>) -> Option<Timing> {
        let stamp = |stamp| self.shared.log.stamp(entry?, stamp).value();
        let (timer, started_ns, running_ns) = match pair {
            Some(Pair { start, stop }) => {
                self.inside.as_ref()?;
                let running_ns = stop.ns_since(start).ok()?;
                let started = self.shared.device.clock.lock().of_event(start);
                (Timer::GpuEvents, started.map(|at| self.to_ns(at)), running_ns)
            }
            None => {
                let (start, end) = (stamp(Stamp::Start)?, stamp(Stamp::End)?);
                (Timer::GpuClock, self.stamp_ns(start), between(start, end))
            }
        };
        // Whatever the anchor's error, the op ran after it was issued and before now.
        let running_ns = running_ns.max(0) as u64;
        let latest_ns = self.comm.profiler().now_ns().saturating_sub(running_ns);
        let started_ns = started_ns.unwrap_or(u64::MAX).min(latest_ns).max(issued_ns);
        let mut timing = Timing::new(timer, started_ns, running_ns);
        for (phase, from, to) in PHASES {
            if let (Some(start), Some(from), Some(to)) =
                (stamp(Stamp::Start), stamp(from), stamp(to))
            {
                let [from, to] =
                    [from, to].map(|at| between(start, at).clamp(0, running_ns as i64));
                timing = timing.phase(phase, from as u64, (to - from).max(0) as u64);
            }
        }
        Some(timing)
    }
}
