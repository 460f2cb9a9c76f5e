//! Times that something other than the host's clock measured.

use crate::{Phase, Timer};

/// When an op ran, for [`ActiveOp::finish_timed`](crate::ActiveOp::finish_timed).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Timing {
    pub(crate) timer: Timer,
    pub(crate) started_ns: u64,
    pub(crate) running_ns: u64,
    /// The first start, the last end and the total.
    pub(crate) phases: [Option<[u64; 3]>; 3],
}

impl Timing {
    /// `started_ns` is on the clock of [`Profiler::now_ns`](crate::Profiler::now_ns).
    /// A start before the op's begin counts as no time in the queue.
    #[inline]
    pub fn new(timer: Timer, started_ns: u64, running_ns: u64) -> Self {
        Self { timer, started_ns, running_ns, phases: [None; 3] }
    }

    /// Adds time in a phase, which began `offset_ns` after the op started to run.
    pub fn phase(mut self, phase: Phase, offset_ns: u64, duration_ns: u64) -> Self {
        let end = offset_ns.saturating_add(duration_ns);
        let [first, last, total] = self.phases[phase as usize].unwrap_or([offset_ns, end, 0]);
        self.phases[phase as usize] =
            Some([first.min(offset_ns), last.max(end), total.saturating_add(duration_ns)]);
        self
    }
}
