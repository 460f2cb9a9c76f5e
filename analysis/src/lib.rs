//! Pure functions of a `Job`: which ops match, the verdict and the statistics.
//!
//! This crate is internal and may change in any release. Depend on `collscope` instead.

#![forbid(unsafe_code)]

mod answer;
pub mod cause;
mod clocks;
pub mod compare;
pub mod diagnosis;
mod finding;
pub mod links;
pub mod matching;
pub mod slowdown;
pub mod stacks;
pub mod stats;
mod threads;
mod words;

/// Sorted, and each once.
fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<T> = items.into_iter().collect();
    items.sort_unstable();
    items.dedup();
    items
}

/// For a slice that is [`sorted`].
trait Sorted<T> {
    fn has(&self, item: T) -> bool;
}

impl<T: Ord> Sorted<T> for [T] {
    fn has(&self, item: T) -> bool {
        self.binary_search(&item).is_ok()
    }
}
