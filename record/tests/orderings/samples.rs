//! The ring of samples.

use std::sync::atomic::Ordering;

use collscope_record::layout::{SampleRing, SampleWords, Word};
use loom::sync::Arc;
use loom::sync::atomic::AtomicU64;
use loom::thread;

use crate::{Checked, model};

/// Only some of an entry's words are checked, or loom would have too many cases to try.
struct Maybe(Option<Checked>);

/// The count of samples, an entry's stamp, and its words `comm` and `end`.
const CHECKED: [usize; 4] = [0, STAMP, STAMP + 1, STAMP + 13];
const STAMP: usize = SampleRing::HEAD_WORDS;

impl Word for Maybe {
    fn load(&self, order: Ordering) -> u64 {
        self.0.as_ref().map_or(0, |word| word.load(order))
    }

    fn store(&self, value: u64, order: Ordering) {
        self.0.iter().for_each(|word| word.store(value, order));
    }

    fn replace(&self, _: u64, _: u64) -> Result<u64, u64> {
        unreachable!("the ring of samples has one writer")
    }

    fn fence(order: Ordering) {
        Checked::fence(order);
    }
}

/// Its first and its last plain word tell which it is.
fn sample(number: u64) -> SampleWords {
    SampleWords { comm: number + 1, end: number + 1, ..SampleWords::default() }
}

/// A ring with room for one sample. It gets one more while `read` goes on.
fn check(before: u64, read: fn(SampleRing<'_, Maybe>)) {
    model(move || {
        let words = (0..SampleRing::words(1))
            .map(|at| Maybe(CHECKED.contains(&at).then(|| Checked(AtomicU64::new(0)))));
        let words = Arc::new(Vec::from_iter(words));
        let ring = SampleRing::new(&words).unwrap();
        (0..before).for_each(|number| ring.push(&mut 0, &sample(number)));
        let reader = thread::spawn({
            let words = words.clone();
            move || read(SampleRing::new(&words).unwrap())
        });
        ring.push(&mut 0, &sample(before));
        reader.join().unwrap();
    });
}

#[test]
fn a_sample_that_the_ring_counts_is_whole() {
    check(0, |ring| ring.range().for_each(|number| assert_eq!(ring.get(number), Some(sample(0)))));
}

#[test]
fn a_reader_never_believes_a_sample_that_is_being_replaced() {
    check(1, |ring| assert!(ring.get(0).is_none_or(|found| found == sample(0))));
}
