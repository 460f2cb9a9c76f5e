//! The timeline's horizontal axis: time, with long silences cut out so that short ops still show.

/// The width of a cut, in percent.
pub const CUT_WIDTH: f64 = 8.0;
const MOST_CUTS: usize = 2;
/// A silence is cut when it is this many times as long as all the time that is then left.
const CUT_RATIO: u64 = 3;

pub struct Axis {
    pub first: u64,
    last: u64,
    /// The starts and ends of the silences, in order.
    pub cuts: Vec<(u64, u64)>,
    percent_per_ns: f64,
}

impl Axis {
    /// An axis on which these moments take the first `width` percent.
    pub fn new(mut moments: Vec<u64>, width: f64) -> Self {
        moments.sort_unstable();
        moments.dedup();
        let (first, last) =
            (moments.first().copied().unwrap_or(0), moments.last().copied().unwrap_or(0));
        let mut gaps: Vec<(u64, u64)> = moments.windows(2).map(|pair| (pair[0], pair[1])).collect();
        gaps.sort_unstable_by_key(|(from, to)| std::cmp::Reverse(to - from));
        let left = |cuts: usize| {
            last - first - gaps[..cuts].iter().map(|(from, to)| to - from).sum::<u64>()
        };
        let worthwhile = |&cuts: &usize| {
            let (from, to) = gaps[cuts - 1];
            left(cuts) > 0 && (to - from) / CUT_RATIO >= left(cuts)
        };
        let count = (1..=MOST_CUTS.min(gaps.len())).rev().find(worthwhile).unwrap_or(0);
        let percent_per_ns = (width - count as f64 * CUT_WIDTH) / left(count).max(1) as f64;
        gaps.truncate(count);
        gaps.sort_unstable();
        Self { first, last, cuts: gaps, percent_per_ns }
    }

    /// Where a moment is drawn, in percent. Those outside the axis are at its ends.
    pub fn x(&self, moment: u64) -> f64 {
        let moment = moment.clamp(self.first, self.last);
        let (mut shown_ns, mut x) = (moment - self.first, 0.0);
        for &(from, to) in &self.cuts {
            let inside = moment.clamp(from, to) - from;
            shown_ns -= inside;
            x += CUT_WIDTH * inside as f64 / (to - from) as f64;
        }
        x + shown_ns as f64 * self.percent_per_ns
    }

    /// Round times since the first moment to label, up to the first cut.
    pub fn ticks(&self) -> impl Iterator<Item = u64> {
        let least = (14.0 / self.percent_per_ns).max(1.0);
        let unit = 10f64.powf(least.log10().floor());
        let step = [1.0, 2.0, 5.0].map(|n| n * unit).into_iter().find(|&step| step >= least);
        let step = step.unwrap_or(10.0 * unit) as u64;
        let end = self.cuts.first().map_or(self.last, |cut| cut.0) - self.first;
        // A label needs some room to its right.
        let end = end.checked_sub((7.0 / self.percent_per_ns) as u64);
        (0..8).map(move |n| step.saturating_mul(n)).take_while(move |&ns| Some(ns) <= end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_silence_is_cut_and_even_spacing_is_not() {
        let even = Axis::new(vec![100, 200, 300, 400, 500], 100.0);
        assert_eq!((even.cuts.len(), even.x(200), even.x(9_999)), (0, 25.0, 100.0));

        let hung = Axis::new(vec![0, 100, 1_000_000, 1_000_100], 108.0);
        assert_eq!(hung.cuts, [(100, 1_000_000)]);
        assert_eq!([100, 1_000_000, 1_000_100].map(|ns| hung.x(ns)), [50.0, 58.0, 108.0]);
    }
}
