//! The sections of destroyed communicators, which give their room to new ones.
//!
//! No count is lost with one: its totals go to an *heir*, an older destroyed communicator of the same
//! library, name and size where there is one. Reports and metrics add those up anyway.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::AtomicU64;

use collscope_record::layout::{CommView, Wire};

/// How many of the oldest are searched for one that has an heir of its own kind.
const SEARCHED: usize = 128;

#[derive(Clone, Copy)]
pub(crate) struct Destroyed {
    pub section: &'static [AtomicU64],
    pub view: CommView<'static>,
    /// Hashes of what an heir should share with it: all, and at least.
    kinds: [u64; 2],
}

impl Destroyed {
    pub fn new(
        section: &'static [AtomicU64],
        view: CommView<'static>,
        library: &str,
        name: Option<&str>,
    ) -> Self {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let owner = (library, view.header.global_rank.get());
        let kinds = [hasher.hash_one((owner, name, view.size())), hasher.hash_one(owner)];
        Self { section, view, kinds }
    }
}

/// The worst heir that will do.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Heir {
    Alike,
    OfSameLibrary,
    AnyOrNone,
}

/// Oldest first.
#[derive(Default)]
pub(super) struct Retired {
    all: Vec<Destroyed>,
    /// The room that they take.
    pub words: usize,
}

impl Retired {
    pub fn push(&mut self, destroyed: Destroyed) {
        self.words += destroyed.section.len();
        self.all.push(destroyed);
    }

    /// Takes out one that has this much room. The one with the best heir goes first.
    pub fn take(&mut self, words: usize, worst: Heir) -> Option<Destroyed> {
        let all = &self.all;
        let large = || (0..all.len()).filter(|&at| all[at].section.len() >= words);
        let follows_its_like = |level: usize| {
            let mut oldest = large().take(SEARCHED);
            oldest.find(|&at| all[..at].iter().any(|it| it.kinds[level] == all[at].kinds[level]))
        };
        let related = || follows_its_like(1).filter(|_| worst >= Heir::OfSameLibrary);
        let any = || large().next().filter(|_| worst == Heir::AnyOrNone);
        let taken = self.all.remove(follows_its_like(0).or_else(related).or_else(any)?);
        self.words -= taken.section.len();
        Some(taken)
    }

    pub fn heir(&self, of: &Destroyed) -> Option<&Destroyed> {
        let like = |level: usize| self.all.iter().find(|it| it.kinds[level] == of.kinds[level]);
        like(0).or_else(|| like(1)).or(self.all.first())
    }
}
