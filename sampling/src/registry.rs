//! A weight for each library.

use parking_lot::RwLock;

use crate::rule::SamplingMode;
use crate::sampler::{Sampler, WeakSampler};

/// Holds a sampling weight for each library, and answers whether an op is traced.
///
/// Library names ignore case, and any punctuation stands for `_`, as it must in the name of an
/// environment variable.
#[derive(Debug)]
pub struct SamplingRegistry {
    default: Sampler,
    libraries: RwLock<Vec<Library>>,
}

#[derive(Debug)]
struct Library {
    key: String,
    weights: Sampler,
    followers: Vec<WeakSampler>,
}

impl Library {
    fn is_named(&self, name: &str) -> bool {
        self.key == name || self.key.chars().eq(key_chars(name))
    }
}

impl SamplingRegistry {
    /// A registry in which every library has `default_weight` until it is given another.
    pub fn new(mode: SamplingMode, default_weight: i64) -> Self {
        Self { default: Sampler::new(mode, default_weight), libraries: RwLock::default() }
    }

    /// Sets a library's weight for all counts.
    pub fn set_weight(&self, library: &str, weight: i64) {
        self.set_weight_from(library, weight, 0);
    }

    /// Sets a library's weight from a count on, as [`Sampler::set_weight_from`] does.
    pub fn set_weight_from(&self, library: &str, weight: i64, from_count: u64) {
        self.change(library, |library| {
            library.weights.set_weight_from(weight, from_count);
            for follower in library.followers.iter().filter_map(WeakSampler::upgrade) {
                follower.set_weight_from(weight, from_count);
            }
        });
    }

    /// Whether the library's op with this count is traced.
    ///
    /// This looks the library up under a lock. On an op's path, keep a [`sampler`](Self::sampler).
    pub fn should_trace(&self, library: &str, count: u64) -> bool {
        let libraries = self.libraries.read();
        let found = libraries.iter().find(|known| known.is_named(library));
        found.map_or(&self.default, |library| &library.weights).should_trace(count)
    }

    /// A new sampler that follows the library's changes. Its own changes affect only itself.
    pub fn sampler(&self, library: &str) -> Sampler {
        self.change(library, |library| {
            let sampler = library.weights.detached();
            library.followers.retain(|follower| follower.upgrade().is_some());
            library.followers.push(sampler.downgrade());
            sampler
        })
    }

    fn change<T>(&self, name: &str, change: impl FnOnce(&mut Library) -> T) -> T {
        let mut libraries = self.libraries.write();
        let index = libraries.iter().position(|known| known.is_named(name)).unwrap_or_else(|| {
            let weights = self.default.detached();
            libraries.push(Library { key: library_key(name), weights, followers: Vec::new() });
            libraries.len() - 1
        });
        change(&mut libraries[index])
    }
}

/// The form in which library names are compared: `My-Lib` is `my_lib`.
pub fn library_key(name: &str) -> String {
    key_chars(name).collect()
}

fn key_chars(name: &str) -> impl Iterator<Item = char> {
    name.trim().chars().map(|c| if c.is_alphanumeric() { c.to_ascii_lowercase() } else { '_' })
}
