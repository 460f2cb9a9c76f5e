//! Turns a process's ticks into wall time.

use crate::layout::{Anchors, Image, Overlay, Section, TickScale, Wire};
use collscope_model::job::Time;

/// A process's clock, tied to the wall clock by its anchors.
#[derive(Clone, Debug)]
pub(super) struct WallClock {
    pub scale: TickScale,
    anchors: Vec<(u64, u64)>,
}

impl WallClock {
    pub fn new(scale: TickScale, mut anchors: Vec<(u64, u64)>) -> Self {
        anchors.sort_unstable();
        Self { scale, anchors }
    }

    pub fn of(image: Image<'_>) -> Self {
        let anchors = image.section(Section::Anchors).and_then(Anchors::over);
        let scale = TickScale(image.header().tick_scale.get());
        Self::new(scale, anchors.map(Anchors::read).unwrap_or_default())
    }

    /// The wall time of a tick count.
    pub fn time(&self, ticks: u64) -> Option<Time> {
        let index = self.anchors.partition_point(|anchor| anchor.0 <= ticks).saturating_sub(1);
        let &(base, base_ns) = self.anchors.get(index)?;
        if ticks < base {
            return Time::from_unix_ns(base_ns.saturating_sub(self.scale.ns(base - ticks)));
        }
        let mut since = self.scale.ns(ticks - base);
        if let Some(&(next, next_ns)) = self.anchors.get(index + 1) {
            // Spread the drift over the interval, unless somebody set the wall clock in it.
            let (ours, theirs) = (self.scale.ns(next - base), next_ns.saturating_sub(base_ns));
            if ours > 0 && ours.abs_diff(theirs) < ours / 100 {
                since = (u128::from(since) * u128::from(theirs) / u128::from(ours)) as u64;
            }
        }
        Time::from_unix_ns(base_ns.saturating_add(since))
    }

    /// Another moment of an op that began at `begin`, which a GPU's clock may even put before it.
    /// Durations never follow the wall clock.
    pub fn later(&self, begin: Option<Time>, begin_ticks: u64, ticks: u64) -> Option<Time> {
        let begin = begin.filter(|_| ticks != 0)?.unix_ns();
        let apart = self.scale.ns(ticks.abs_diff(begin_ticks));
        let moment = if ticks < begin_ticks {
            begin.saturating_sub(apart)
        } else {
            begin.saturating_add(apart)
        };
        Time::from_unix_ns(moment)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(anchors: &[(u64, u64)], ticks: u64) -> u64 {
        WallClock::new(TickScale(1 << 32), anchors.to_vec()).time(ticks).unwrap().unix_ns()
    }

    #[test]
    fn drift_is_spread_between_anchors() {
        let anchors = [(1_000, 5_000), (1_001_000, 1_006_000)];
        assert_eq!([0, 501_000, 1_001_500].map(|t| at(&anchors, t)), [4_000, 505_500, 1_006_500]);
    }

    #[test]
    fn a_step_of_the_wall_clock_does_not_stretch_earlier_times() {
        assert_eq!(at(&[(0, 5_000), (1_000, 9_000_000)], 500), 5_500);
    }
}
