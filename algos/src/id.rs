//! Ids for communicators and rendezvous.

use std::hash::{BuildHasher, RandomState};

/// A number that no other job will draw.
pub(crate) fn random_id() -> u64 {
    // A forked child has its parent's keys.
    RandomState::new().hash_one(std::process::id())
}
