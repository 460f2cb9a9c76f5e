//! Order statistics, which a few long pauses do not move.

/// The value below which this fraction of them lie, rounding down; 0 if there are none.
pub(crate) fn quantile(values: impl IntoIterator<Item = f64>, fraction: f64) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    let Some(last) = values.len().checked_sub(1) else { return 0.0 };
    *values.select_nth_unstable_by((last as f64 * fraction) as usize, f64::total_cmp).1
}

/// The lower median, so that of two ranks, or of two halves, the slower stands out.
pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}

/// The same for (value, weight) pairs.
pub(crate) fn weighted_quantile(mut values: Vec<(f64, f64)>, fraction: f64) -> f64 {
    values.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    let mut left = fraction * values.iter().map(|value| value.1).sum::<f64>();
    let reached = values.iter().find(|value| {
        left -= value.1;
        left <= 0.0
    });
    reached.or(values.last()).map_or(0.0, |value| value.0)
}

/// The distance between the quartiles.
pub(crate) fn spread(values: impl IntoIterator<Item = f64> + Clone) -> f64 {
    -quantile(values.clone().into_iter().map(|value| -value), 0.25) - quantile(values, 0.25)
}

/// A part over its whole; 0 if that is nothing.
pub(crate) fn share(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}
