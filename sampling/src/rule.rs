//! The rule: a pure function of the mode, the weight and the count.

use std::fmt;

/// Which one of every N counts is traced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SamplingMode {
    /// The multiples of N, as in CTRAN. A periodic workload may always be sampled at the same
    /// places.
    #[default]
    Modulo,
    /// One count in each window `k * N..(k + 1) * N`, at an offset hashed from `k`.
    Stratified,
}

impl SamplingMode {
    /// The name used in settings and output.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Modulo => "modulo",
            Self::Stratified => "stratified",
        }
    }
}

impl fmt::Display for SamplingMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A weight with its reciprocal, since a 64-bit division costs more than the rest of the rule.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Weight {
    pub value: i64,
    /// `u64::MAX / value`, or 0 when nothing is traced.
    pub reciprocal: u64,
}

impl Weight {
    pub fn new(value: i64) -> Self {
        Self { value, reciprocal: if value > 0 { u64::MAX / value as u64 } else { 0 } }
    }

    #[inline]
    pub fn traces(self, mode: SamplingMode, count: u64) -> bool {
        if self.value <= 0 {
            return false;
        }
        let weight = self.value as u64;
        // The reciprocal is rounded down, so this is never above the quotient. It is the quotient
        // while `count * weight` fits 64 bits, and mostly beyond.
        let mut window = high_product(count.wrapping_add(1), self.reciprocal);
        let mut place = count - window * weight;
        if place >= weight {
            std::hint::cold_path();
            (window, place) = (count / weight, count % weight);
        }
        match mode {
            SamplingMode::Modulo => place == 0,
            SamplingMode::Stratified => place == high_product(hash(window), weight),
        }
    }
}

impl Weight {
    /// The verdict on `count`, and how many counts from it on are sure to get the same.
    pub fn run_from(self, mode: SamplingMode, count: u64) -> (bool, u64) {
        if self.value <= 1 {
            return (self.value == 1, u64::MAX);
        }
        let weight = self.value as u64;
        let (window, place) = (count / weight, count % weight);
        let traced = match mode {
            SamplingMode::Modulo => 0,
            SamplingMode::Stratified => high_product(hash(window), weight),
        };
        match place.cmp(&traced) {
            std::cmp::Ordering::Less => (false, traced - place),
            std::cmp::Ordering::Equal => (true, 1),
            std::cmp::Ordering::Greater => (false, weight - place),
        }
    }
}

#[inline]
fn high_product(a: u64, b: u64) -> u64 {
    ((u128::from(a) * u128::from(b)) >> 64) as u64
}

/// Never change this: ranks that run different releases must trace the same ops.
#[inline]
fn hash(window: u64) -> u64 {
    let mixed = window.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ (mixed >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93)
}
