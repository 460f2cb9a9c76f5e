//! Looks for hundreds of phrases at once, at nearly the speed of reading.
//!
//! Only every fourth position is looked at. A phrase of eleven bytes or more that lies anywhere in
//! the text covers the eight bytes at one of those, so those bytes are looked up in a table of each
//! phrase's first four such runs. The cost does not grow with the number of phrases. A shorter
//! phrase takes a pass of its own.

use memchr::memmem::Finder;
use rustc_hash::FxHashMap;

const STRIDE: usize = 4;
const GRAM: usize = size_of::<u64>();
/// A phrase this long costs nothing more to look for.
pub const CHEAP_LEN: usize = GRAM + STRIDE - 1;
/// How many positions are ruled out with one branch.
const BATCH: usize = 8;

/// A set of phrases, each known by its index.
pub struct Needles {
    phrases: Vec<&'static str>,
    /// Whether any gram has this hash.
    filter: Box<[bool; 1 << 16]>,
    /// The phrases that hold a gram, and at what offset.
    grams: FxHashMap<u64, Vec<(usize, usize)>>,
    short: Vec<(usize, Finder<'static>)>,
}

fn gram(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*bytes.first_chunk().expect("a gram's bytes are there"))
}

fn hash(gram: u64) -> usize {
    (gram.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as usize
}

impl Needles {
    pub fn new(phrases: impl IntoIterator<Item = &'static str>) -> Self {
        let phrases: Vec<&str> = phrases.into_iter().collect();
        let mut filter = Box::new([false; 1 << 16]);
        let (mut grams, mut short) = (FxHashMap::<_, Vec<_>>::default(), Vec::new());
        for (index, phrase) in phrases.iter().map(|phrase| phrase.as_bytes()).enumerate() {
            if phrase.len() < CHEAP_LEN {
                short.push((index, Finder::new(phrase)));
                continue;
            }
            for offset in 0..STRIDE {
                let gram = gram(&phrase[offset..]);
                filter[hash(gram)] = true;
                grams.entry(gram).or_default().push((index, offset));
            }
        }
        Self { phrases, filter, grams, short }
    }

    /// Calls `found` with the index and the position of every phrase in the text, in no order.
    pub fn find(&self, text: &[u8], mut found: impl FnMut(usize, usize)) {
        for (index, finder) in &self.short {
            finder.find_iter(text).for_each(|start| found(*index, start));
        }
        if self.grams.is_empty() {
            return;
        }
        let mut confirm = |at: usize| {
            for &(index, offset) in self.grams.get(&gram(&text[at..])).into_iter().flatten() {
                if at >= offset && text[at - offset..].starts_with(self.phrases[index].as_bytes()) {
                    found(index, at - offset);
                }
            }
        };
        let passes = |bytes: &[u8]| self.filter[hash(gram(bytes))];
        let mut at = 0;
        while let Some(batch) = text[at..].first_chunk::<{ (BATCH - 1) * STRIDE + GRAM }>() {
            let offsets = || (0..BATCH).map(|step| step * STRIDE);
            if offsets().fold(false, |any, offset| any | passes(&batch[offset..])) {
                offsets().filter(|&offset| passes(&batch[offset..])).for_each(|o| confirm(at + o));
            }
            at += BATCH * STRIDE;
        }
        let rest = (at..(text.len() + 1).saturating_sub(GRAM)).step_by(STRIDE);
        rest.filter(|&at| passes(&text[at..])).for_each(confirm);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_phrase_is_found_once_wherever_it_lies() {
        let phrases = ["NCCL", "eleven long", "a much longer phrase"];
        let needles = Needles::new(phrases);
        for (index, phrase) in phrases.into_iter().enumerate() {
            for (before, after) in (0..80).flat_map(|before| [0, 1, 50].map(|n| (before, n))) {
                let text = format!("{}{phrase}{}", "e".repeat(before), "l".repeat(after));
                let mut found = Vec::new();
                needles.find(text.as_bytes(), |index, at| found.push((index, at)));
                assert_eq!(found, [(index, before)]);
            }
        }
    }
}
