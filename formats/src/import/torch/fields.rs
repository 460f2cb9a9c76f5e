//! Fast access to an entry's fields.
//!
//! A pickle stores each string once and refers to it afterwards, so where a string lies in the
//! input says which it is. That spares comparing and hashing the same bytes for every entry.

use std::ops::Index;

use rustc_hash::FxHashMap;

use crate::import::limits::MAX_NAME_BYTES;
use crate::import::plain::{Tree, Value};

/// The slots of a [`Cache`].
const SLOTS: usize = 256;

/// The keys of an entry that are needed.
#[derive(Clone, Copy, Default)]
pub enum Field {
    Record,
    Seq,
    P2pSeq,
    OpId,
    Retired,
    State,
    Created,
    Started,
    Completed,
    Duration,
    Group,
    PgId,
    Name,
    InputSizes,
    OutputSizes,
    InputDtypes,
    OutputDtypes,
    Thread,
    Timeout,
    Frames,
    #[default]
    Unused,
}

impl Field {
    fn of(key: &[u8]) -> Self {
        match key {
            b"record_id" => Self::Record,
            b"collective_seq_id" | b"seq_id" => Self::Seq,
            b"p2p_seq_id" => Self::P2pSeq,
            b"op_id" => Self::OpId,
            b"retired" => Self::Retired,
            b"state" => Self::State,
            b"time_created_ns" => Self::Created,
            b"time_discovered_started_ns" => Self::Started,
            b"time_discovered_completed_ns" => Self::Completed,
            b"duration_ms" => Self::Duration,
            b"process_group" => Self::Group,
            b"pg_id" => Self::PgId,
            b"profiling_name" => Self::Name,
            b"input_sizes" => Self::InputSizes,
            b"output_sizes" => Self::OutputSizes,
            b"input_dtypes" => Self::InputDtypes,
            b"output_dtypes" => Self::OutputDtypes,
            b"thread_id" => Self::Thread,
            b"timeout_ms" => Self::Timeout,
            b"frames" => Self::Frames,
            _ => Self::Unused,
        }
    }
}

/// An entry's values, by field. One that it lacks is `None`.
pub struct Fields([Value; Field::Unused as usize + 1]);

impl Index<Field> for Fields {
    type Output = Value;

    #[inline]
    fn index(&self, field: Field) -> &Value {
        &self.0[field as usize]
    }
}

/// Remembers what was worked out for the strings at recent places. No string lies at place 0.
struct Cache<T>(Box<[(u32, T); SLOTS]>);

impl<T: Copy + Default> Default for Cache<T> {
    fn default() -> Self {
        Self(Box::new([(0, T::default()); SLOTS]))
    }
}

impl<T: Copy> Cache<T> {
    #[inline]
    fn get(&mut self, place: Option<u32>, work_out: impl FnOnce() -> T) -> T {
        let slot = &mut self.0[(place.unwrap_or(0).wrapping_mul(0x9e37_79b1) >> 24) as usize];
        if Some(slot.0) != place {
            *slot = (place.unwrap_or(0), work_out());
        }
        slot.1
    }
}

/// Knows which field each key is.
#[derive(Default)]
pub struct Layout(Cache<Field>);

impl Layout {
    #[inline]
    pub fn fields(&mut self, tree: &Tree<'_>, entry: Value) -> Fields {
        let mut fields = Fields([Value::None; _]);
        for &[key, value] in tree.pairs(entry) {
            let field =
                self.0.get(tree.place(key), || Field::of(tree.bytes(key).unwrap_or_default()));
            fields.0[field as usize] = value;
        }
        fields
    }
}

/// Turns values into the words of a lookup key: equal strings give equal words.
#[derive(Default)]
pub struct Words {
    recent: Cache<u32>,
    all: FxHashMap<Box<[u8]>, u32>,
}

impl Words {
    /// The word for a dict with this identity.
    pub fn of_dict(identity: u32) -> u64 {
        u64::from(identity) << 2 | 3
    }

    #[inline]
    pub fn of(&mut self, tree: &Tree<'_>, value: Value) -> u64 {
        let number = || {
            let text = tree.bytes(value).unwrap_or_default();
            let text = &text[..text.len().min(MAX_NAME_BYTES)];
            let next = self.all.len() as u32;
            self.all
                .get(text)
                .copied()
                .unwrap_or_else(|| *self.all.entry(text.into()).or_insert(next))
        };
        match value {
            Value::Int(int) => (int as u64) << 2 | 1,
            Value::Str(_) | Value::Decoded(_) => {
                u64::from(self.recent.get(tree.place(value), number)) << 2 | 2
            }
            _ => 0,
        }
    }
}
