//! Weights that change while ops are running.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use collscope_sampling::Sampler;
use collscope_sampling::SamplingMode::Modulo;
use proptest::prelude::*;

use crate::{modes, seeded, traced};

fn changes() -> impl Strategy<Value = Vec<(i64, u64)>> {
    prop::collection::vec((-2..12i64, 0..300u64), 0..20)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_count_has_the_last_weight_set_at_or_below_it(mode in modes(), changes in changes()) {
        let sampler = Sampler::new(mode, 5);
        changes.iter().for_each(|&(weight, from)| sampler.set_weight_from(weight, from));
        for count in (0..320).step_by(3) {
            let weight = changes.iter().rfind(|c| c.1 <= count).map_or(5, |c| c.0);
            prop_assert_eq!(sampler.weight_at(count), weight);
        }
        let weight = sampler.weight_at(300);
        prop_assert_eq!(traced(&sampler, 300..400), traced(&Sampler::new(mode, weight), 300..400));
    }

    #[test]
    fn ranks_that_hear_of_a_change_at_different_times_agree(
        mode in modes(), weights in (0..9i64, 0..9i64), heard in (0..=100u64, 0..=100u64),
    ) {
        let rank = |heard: u64| {
            let sampler = Sampler::new(mode, weights.0);
            let before = traced(&sampler, 0..heard);
            sampler.set_weight_from(weights.1, 100);
            [before, traced(&sampler, heard..200)].concat()
        };
        prop_assert_eq!(rank(heard.0), rank(heard.1));
    }
}

#[test]
fn the_last_32_weights_are_remembered() {
    let sampler = Sampler::new(Modulo, 1);
    (2..=1_000).for_each(|n| sampler.set_weight_from(n, n as u64 * 10));
    assert!((969..=1_000).all(|n| sampler.weight_at(n as u64 * 10 + 9) == n));
    assert_eq!(sampler.weight_at(0), 969);
}

#[test]
fn a_reader_never_sees_half_a_change() {
    let sampler = Sampler::new(Modulo, 7);
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for round in 0..100_000 {
                // Count 700 keeps weight 7, and every weight here divides count 210,000.
                sampler.set_weight_from([3, 30, 2_100][round % 3], 1_000 - round as u64 % 200);
            }
            done.store(true, Ordering::Release);
        });
        while !done.load(Ordering::Acquire) {
            assert!(sampler.should_trace(700) && sampler.should_trace(210_000));
            assert!(!sampler.should_trace(210_001));
        }
    });
}
