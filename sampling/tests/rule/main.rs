//! The sampling rule, its weight changes and the registry.

mod changes;
mod memo;
mod properties;
mod registry;

use collscope_sampling::Sampler;
use collscope_sampling::SamplingMode::{self, Modulo, Stratified};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(2067), failure_persistence: None, ..<_>::default() }
}

fn modes() -> impl Strategy<Value = SamplingMode> {
    prop_oneof![Just(Modulo), Just(Stratified)]
}

/// Counts anywhere, and often where a narrower or a signed integer would wrap.
fn counts() -> impl Strategy<Value = u64> {
    let near = |edge: u64| edge - 2_000..edge + 2_000;
    let top = u64::MAX - 4_000..=u64::MAX;
    prop_oneof![0..4_000u64, near(1 << 31), near(1 << 32), near(1 << 63), top, any::<u64>()]
}

fn traced(sampler: &Sampler, counts: impl IntoIterator<Item = u64>) -> Vec<u64> {
    counts.into_iter().filter(|&count| sampler.should_trace(count)).collect()
}

#[test]
fn modulo_gives_ctrans_table() {
    let traced = |weight, counts: &[u64]| traced(&Sampler::new(Modulo, weight), counts.to_vec());
    assert_eq!(traced(-1, &[0, 1, 100]), []);
    assert_eq!(traced(0, &[0, 1, 100]), []);
    assert_eq!(traced(1, &[0, 1, 999]), [0, 1, 999]);
    assert_eq!(traced(20, &[0, 1, 19, 20, 100, 101]), [0, 20, 100]);
    assert_eq!(traced(10, &[5, 7, 10, 20]), [10, 20]);
}

#[test]
fn sampling_continues_past_two_to_the_31() {
    let around = (1 << 31) - 100..(1 << 31) + 100;
    assert_eq!(traced(&Sampler::new(Modulo, 100), around), [2_147_483_600, 2_147_483_700]);
}

/// Ranks of different releases must agree, so these values may never be updated.
#[test]
fn the_stratified_hash_never_changes() {
    let traced = |weight, from: u64, n| traced(&Sampler::new(Stratified, weight), from..from + n);
    assert_eq!(traced(2, 0, 16), [0, 3, 5, 6, 8, 10, 12, 15]);
    assert_eq!(traced(100, 0, 800), [9, 178, 290, 341, 434, 541, 622, 766]);
    assert_eq!(traced(1000, 4_294_967_000, 3000), [4_294_967_209, 4_294_968_050, 4_294_969_881]);
    assert_eq!(
        traced(7, 18_446_744_073_709_551_593, 14),
        [18_446_744_073_709_551_597, 18_446_744_073_709_551_600]
    );
    assert!(Sampler::new(Stratified, i64::MAX).should_trace(16_487_268_277_051_014_594));
}

#[test]
fn stratified_estimates_a_periodic_workload_that_modulo_misses() {
    let cost = |count: u64| 1 + (count % 40).pow(2);
    let total: u64 = (0..400_000).map(cost).sum();
    let error = |mode| {
        let sampled: u64 = traced(&Sampler::new(mode, 100), 0..400_000).into_iter().map(cost).sum();
        (sampled as f64 * 100.0 / total as f64 - 1.0).abs()
    };
    assert!(error(Stratified) < 0.05, "{}", error(Stratified));
    assert!(error(Modulo) > 0.5, "{}", error(Modulo));
}
