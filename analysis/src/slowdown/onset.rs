//! The step at which a figure rose and stayed up.

use super::numbers::{median, quantile};
use super::table::Table;

/// The fewest columns before a rise, and after it.
const BEFORE: usize = 3;
pub(super) const AFTER: usize = 5;
/// The same for a rise in step time that no rank accounts for, which has less evidence behind it.
const UNEXPLAINED: usize = 8;
/// By how much the step time must rise.
const NOTICEABLE: f64 = 1.1;

/// The column that best parts lower values before it from higher ones, by least squares.
pub(super) fn rise(table: &Table, values: &[f64]) -> Option<usize> {
    let last = values.len().checked_sub(AFTER).filter(|&last| last >= BEFORE)?;
    let best = |cap: f64| {
        let value = |at: usize| values[at].min(cap);
        let all = 0..values.len();
        let (steps, total) = (table.total(all.clone(), |_| 1.0), table.total(all, value));
        let (mut steps_before, mut before) = (0.0, 0.0);
        let gains = (1..values.len()).map(|split| {
            steps_before += table.total(split - 1..split, |_| 1.0);
            before += table.total(split - 1..split, value);
            let steps_after = steps - steps_before;
            let rise = (total - before) / steps_after - before / steps_before;
            (rise * (steps_before * steps_after).sqrt(), split)
        });
        gains.filter(|gain| gain.0 > 0.0).max_by(|a, b| a.0.total_cmp(&b.0)).map(|gain| gain.1)
    };
    // A few long pauses must not decide, so values are capped: first at one that several reach,
    // then at the level after the rise.
    let rough = best(quantile(values.iter().copied(), last as f64 / (values.len() - 1) as f64))?;
    let level = median(values[rough..].iter().copied());
    let steady = level > 2.0 * median(values[..rough].iter().map(|value| value.abs()));
    let split = if steady { best(level).unwrap_or(rough) } else { rough };
    (BEFORE..=last).contains(&split).then_some(split)
}

/// The number of the step at which the values rose. A column of several steps on either side of
/// the split may hold some of each level, and its mean tells how many.
pub(super) fn step_of(table: &Table, values: &[f64], split: usize) -> u64 {
    let low = median(values[..split].iter().copied());
    let high = median(values[split..].iter().copied());
    let raised = |at: usize| {
        let (steps, part) = (table.columns[at].steps, (values[at] - low) / (high - low));
        let plain = if at < split { 0.0 } else { 1.0 };
        steps as f64 * if steps > 1 && high > low { part.clamp(0.0, 1.0) } else { plain }
    };
    let shift = table.columns[split].steps as f64 - raised(split) - raised(split - 1);
    (table.columns[split].first as f64 + shift.round() * table.stride as f64) as u64
}

/// The column from which steps take longer than before, beyond what noise does. Noise only ever
/// adds time, so the quickest steps must have slowed too, and hardly any may be as quick as before.
/// It must also have lasted far longer than any slow spell before it.
pub(super) fn slower_steps(table: &Table, times: &[f64]) -> Option<usize> {
    let split = rise(table, times)?;
    let (before, after) = times.split_at(split);
    let at = |times: &[f64], fraction| quantile(times.iter().copied(), fraction);
    let rise = at(after, 0.5) - at(before, 0.5);
    let noise = (at(before, 0.75) - at(before, 0.25)).max(at(after, 0.75) - at(after, 0.25));
    let slower = [0.1, 0.5].iter().all(|&part| at(after, part) >= NOTICEABLE * at(before, part));
    let apart = at(after, 0.05) > at(before, 0.8) && rise >= 3.0 * noise;
    let at_half = at(before, 0.5) + rise / 2.0;
    let spells = before.split(|&time| time < at_half).map(<[f64]>::len);
    let lasts = after.len() >= UNEXPLAINED.max(3 * spells.max().unwrap_or(0));
    (before.len() >= UNEXPLAINED && lasts && slower && apart).then_some(split)
}
