//! The labels and call sites that ops refer to by number.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::Wire;
use super::words::pack_bytes;

/// A list of names, numbered from 1.
///
/// ```text
/// words in use | length in bytes, line << 32 | text ... | length, line | text ...
/// ```
///
/// The line is 0 for a label; for call sites, see [`parse_site`](super::parse_site).
#[derive(Clone, Copy)]
pub struct Names<'a>(pub &'a [AtomicU64]);

impl<'a> Names<'a> {
    /// The words of one name.
    pub fn encode(text: &str, line: u32) -> impl Iterator<Item = u64> {
        let prefix = text.len() as u64 | u64::from(line) << 32;
        std::iter::once(prefix).chain(text.as_bytes().chunks(8).map(pack_bytes))
    }

    /// The text and line of the name that `words` begin with.
    pub fn decode(words: &mut impl Iterator<Item = u64>) -> Option<(Arc<str>, u32)> {
        let prefix = words.next()?;
        let length = prefix as u32 as usize;
        let text = words.take(length.div_ceil(8)).flat_map(u64::to_le_bytes);
        let text: Vec<u8> = text.collect();
        Some((String::from_utf8_lossy(text.get(..length)?).into(), (prefix >> 32) as u32))
    }

    /// The words in use.
    pub fn used(self) -> &'a [AtomicU64] {
        self.first(0)
    }

    /// The words that will be in use once this name is added.
    pub fn after(self, text: &str) -> &'a [AtomicU64] {
        self.first(1 + text.len().div_ceil(8))
    }

    fn first(self, more: usize) -> &'a [AtomicU64] {
        let used = self.0.first().map_or(0, Wire::observe) as usize;
        self.0.get(..used.saturating_add(1 + more)).unwrap_or(self.0)
    }

    /// Adds the next name, and says whether it fitted. Only one thread at a time may.
    pub fn push(self, text: &str, line: u32) -> bool {
        let (used, length) = (self.used().len() - 1, 1 + text.len().div_ceil(8));
        let Some(room) = self.0.get(1 + used..1 + used + length) else { return false };
        room.iter().zip(Self::encode(text, line)).for_each(|(word, value)| word.set(value));
        self.0[0].publish((used + length) as u64);
        true
    }

    /// All names, in order.
    pub fn read(self) -> Vec<(Arc<str>, u32)> {
        let used = self.0.first().map_or(0, Wire::observe);
        let mut words = self.0.iter().skip(1).take(used as usize).map(Wire::get);
        std::iter::from_fn(|| Self::decode(&mut words)).take(usize::from(u16::MAX)).collect()
    }
}
