//! Weights by library.

use collscope_sampling::SamplingMode::Modulo;
use collscope_sampling::{Sampler, SamplingRegistry};
use proptest::prelude::*;

use crate::{counts, modes, seeded};

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn libraries_are_independent(
        mode in modes(), weights in prop::array::uniform3(-1..6i64), count in counts(),
    ) {
        let registry = SamplingRegistry::new(mode, weights[2]);
        let early = ["nccl", "mccl", "other"].map(|library| registry.sampler(library));
        registry.set_weight("nccl", weights[0]);
        registry.set_weight("mccl", weights[1]);
        for (i, library) in ["nccl", "mccl", "other"].into_iter().enumerate() {
            let expected = Sampler::new(mode, weights[i]).should_trace(count);
            prop_assert_eq!(registry.should_trace(library, count), expected);
            prop_assert_eq!(early[i].should_trace(count), expected);
            prop_assert_eq!(registry.sampler(library).should_trace(count), expected);
        }
    }
}

#[test]
fn names_ignore_case_and_punctuation() {
    let registry = SamplingRegistry::new(Modulo, 1);
    registry.set_weight("MY_LIB", 9);
    let weights = ["my-lib", "My_Lib", "mylib"].map(|name| registry.sampler(name).weight_at(0));
    assert_eq!(weights, [9, 9, 1]);
}

#[test]
fn a_samplers_own_weight_stays_its_own_until_the_library_changes() {
    let registry = SamplingRegistry::new(Modulo, 10);
    let (own, sibling) = (registry.sampler("nccl"), registry.sampler("nccl"));
    own.clone().set_weight_from(3, 0);
    registry.set_weight_from("nccl", 50, 1_000);
    let weights = |sampler: &Sampler| [999, 1_000].map(|count| sampler.weight_at(count));
    assert_eq!(weights(&own), [3, 50]);
    assert_eq!(weights(&sibling), [10, 50]);
    assert_eq!(weights(&registry.sampler("nccl")), [10, 50]);
}
