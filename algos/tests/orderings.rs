//! Checks the orderings between `host` ranks with loom.
//!
//! The bell and the wait for a counter are the real code. The outboxes are a model of
//! `collective/steps.rs`, since loom's atomics cannot lie in a mapped file.

#[allow(dead_code)]
#[path = "../src/host/wait.rs"]
mod wait;

mod sys {
    pub use loom::sync::atomic;

    pub fn futex_wake_all(_: &atomic::AtomicU32) {}
}

use std::sync::atomic::Ordering::{Relaxed, Release};

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicU64;
use loom::thread;

use wait::{Bell, Goal};

const SLOTS: u64 = 2;

#[derive(Default)]
struct Rank {
    bell: Bell,
    stamps: [AtomicU64; SLOTS as usize],
    /// loom fails the test if two accesses to one of these are not ordered.
    areas: [UnsafeCell<u64>; SLOTS as usize],
    released: AtomicU64,
}

impl Rank {
    fn wait(&self, counter: &AtomicU64, target: u64) {
        while !(Goal { counter, target, bell: &self.bell }).is_met() {
            thread::yield_now();
        }
    }
}

/// One rank's side of some steps. An opening releases the steps before it without saying so.
fn exchange(ranks: &[Rank; 2], own: usize, are_openings: bool) {
    let (me, peer) = (&ranks[own], &ranks[1 - own]);
    let mut cleared = 0;
    for step in 0..=SLOTS {
        let slot = (step % SLOTS) as usize;
        if step >= cleared + SLOTS {
            peer.wait(&peer.released, step + 1 - SLOTS);
        }
        // A rank writes to the area that it read last time.
        let area = |rank: usize| &ranks[(rank + (step / SLOTS) as usize) % 2].areas[slot];
        // SAFETY: loom checks it.
        area(own).with_mut(|data| unsafe { *data = 10 * step + own as u64 });
        me.stamps[slot].store(step + 1, Release);
        peer.wait(&peer.stamps[slot], step + 1);
        // SAFETY: loom checks it.
        assert_eq!(area(1 - own).with(|data| unsafe { *data }), 10 * step + 1 - own as u64);
        if are_openings { cleared = step } else { me.released.store(step + 1, Release) }
    }
}

#[test]
fn a_slot_is_read_whole_and_filled_again_only_after_that() {
    for are_openings in [true, false] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(2);
        model.check(move || {
            let ranks = Arc::new([Rank::default(), Rank::default()]);
            let other = ranks.clone();
            let other = thread::spawn(move || exchange(&other, 1, are_openings));
            exchange(&ranks, 0, are_openings);
            other.join().unwrap();
        });
    }
}

#[test]
fn a_rank_that_goes_to_sleep_sees_the_counter_or_is_woken() {
    loom::model(|| {
        let rank = Arc::new(Rank::default());
        let owner = rank.clone();
        let owner = thread::spawn(move || {
            owner.released.store(1, Release);
            owner.bell.ring();
        });
        let (word, value) = rank.bell.listen();
        let is_met = Goal { counter: &rank.released, target: 1, bell: &rank.bell }.is_met();
        owner.join().unwrap();
        assert!(is_met || word.load(Relaxed) != value, "the futex would sleep through the ring");
    });
}
