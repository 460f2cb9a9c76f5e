//! What holds for every weight and count.

use std::collections::BTreeSet;

use collscope_sampling::SamplingMode::{Modulo, Stratified};
use collscope_sampling::{Sampler, SamplingRegistry};
use proptest::prelude::*;

use crate::{counts, modes, seeded, traced};

fn weights() -> impl Strategy<Value = i64> {
    prop_oneof![1..300i64, (0..63).prop_map(|bit| 1i64 << bit), 1..=i64::MAX, Just(i64::MAX)]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn modulo_is_the_remainder_over_the_whole_range(weight in weights(), count in counts()) {
        let sampler = Sampler::new(Modulo, weight);
        let multiple = count - count % weight as u64;
        for count in [count, multiple.wrapping_sub(1), multiple, multiple.wrapping_add(1)] {
            prop_assert_eq!(sampler.should_trace(count), count.is_multiple_of(weight as u64));
        }
    }

    #[test]
    fn ranks_agree_in_whatever_order_they_ask(
        mode in modes(), weight in 1..50i64, from in counts(),
    ) {
        let counts = from..=from.saturating_add(300);
        let mut backwards = traced(&Sampler::new(mode, weight), counts.clone().rev());
        backwards.reverse();
        let other = SamplingRegistry::new(mode, weight).sampler("nccl");
        prop_assert_eq!(traced(&other, counts), backwards);
    }

    #[test]
    fn modulo_has_the_exact_number_of_samples_in_any_range(
        weight in 1..300u64, first in counts(), length in 0..2_000u64,
    ) {
        let last = first.saturating_add(length);
        let expected = last / weight - first / weight + u64::from(first.is_multiple_of(weight));
        let found = traced(&Sampler::new(Modulo, weight as i64), first..=last);
        prop_assert_eq!(found.len() as u64, expected);
    }

    #[test]
    fn every_whole_window_has_exactly_one_sample(
        mode in modes(), weight in 1..300u64, near in counts(),
    ) {
        let sampler = Sampler::new(mode, weight as i64);
        let first = (near / weight).min(u64::MAX / weight - 5);
        let found = traced(&sampler, first * weight..(first + 5) * weight);
        let windows: Vec<u64> = found.iter().map(|count| count / weight).collect();
        prop_assert_eq!(windows, (first..first + 5).collect::<Vec<_>>());
    }

    #[test]
    fn the_window_that_two_to_the_64_cuts_has_at_most_one(mode in modes(), weight in 1..300u64) {
        let last = u64::MAX - u64::MAX % weight..=u64::MAX;
        prop_assert!(traced(&Sampler::new(mode, weight as i64), last).len() <= 1);
    }

    #[test]
    fn the_longest_gap_is_the_weight_or_under_twice_that(
        mode in modes(), weight in 1..100u64, near in counts(),
    ) {
        let from = near.min(u64::MAX - 2_000);
        let found = traced(&Sampler::new(mode, weight as i64), from..from + 2_000);
        let longest = found.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap();
        let bound = if mode == Modulo { weight } else { 2 * weight - 1 };
        prop_assert!(longest <= bound, "a gap of {}", longest);
    }

    #[test]
    fn weight_one_traces_all_and_zero_or_less_none(
        mode in modes(), below in prop_oneof![Just(-1), Just(i64::MIN), i64::MIN..0], count in counts(),
    ) {
        prop_assert!(Sampler::new(mode, 1).should_trace(count));
        prop_assert!(!Sampler::new(mode, 0).should_trace(count));
        prop_assert!(!Sampler::new(mode, below).should_trace(count));
    }

    #[test]
    fn a_count_that_repeats_or_jumps_keeps_its_decision(
        mode in modes(), weight in 1..20i64, visits in prop::collection::vec(0..200u64, 1..200),
    ) {
        let in_order = traced(&Sampler::new(mode, weight), 0..200);
        let sampler = Sampler::new(mode, weight);
        for count in visits {
            prop_assert_eq!(sampler.should_trace(count), in_order.contains(&count));
        }
    }

    #[test]
    fn stratified_reaches_every_position_of_a_periodic_workload(
        period in 2..48u64, multiple in 1..4u64, aligned in any::<bool>(), weight in 2..50u64,
    ) {
        // A weight that is a multiple of the period is the worst case: modulo sees one position.
        let weight = if aligned && period < 16 { period * multiple } else { weight };
        let found = traced(&Sampler::new(Stratified, weight as i64), 0..weight * period * 16);
        let positions: BTreeSet<u64> = found.iter().map(|count| count % period).collect();
        prop_assert_eq!(positions.len() as u64, period);
    }
}
