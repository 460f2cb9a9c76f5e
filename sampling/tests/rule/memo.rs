//! A memo gives the sampler's own answers.

use collscope_sampling::{Memo, Sampler, SamplingMode};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_memo_agrees_with_its_sampler_as_counts_jump_and_weights_change(
        mode in prop::sample::select(vec![SamplingMode::Modulo, SamplingMode::Stratified]),
        base in prop::sample::select(vec![0, (1 << 32) - 50, u64::MAX - 100]),
        weight in -1..20i64,
        steps in prop::collection::vec((0..100u64, 1..30u64, prop::option::of((-1..20i64, 0..100u64))), 1..20),
    ) {
        let (sampler, mut memo) = (Sampler::new(mode, weight), Memo::default());
        for (start, length, change) in steps {
            if let Some((weight, from)) = change {
                sampler.set_weight_from(weight, base + from);
            }
            for count in (start..start + length).map(|offset| base.wrapping_add(offset)) {
                prop_assert_eq!(memo.should_trace(&sampler, count), sampler.should_trace(count));
            }
        }
    }
}
