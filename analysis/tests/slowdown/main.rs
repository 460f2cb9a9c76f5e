//! Steps, culprits, costs and onsets of simulated jobs.

mod compare;
mod culprits;
mod onset;
mod simulator;
mod steps;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

fn when(late: bool, by: f64) -> f64 {
    if late { by } else { 0.0 }
}

/// Exponential noise with this mean.
fn noise(seed: u64, mean: f64) -> impl FnMut() -> f64 {
    let mut random = StdRng::seed_from_u64(seed);
    move || -mean * random.random_range(1e-9..1.0f64).ln()
}

#[track_caller]
fn assert_within(found: f64, expected: f64, tolerance: f64) {
    assert!((found / expected - 1.0).abs() <= tolerance, "{found}, not {expected}");
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
