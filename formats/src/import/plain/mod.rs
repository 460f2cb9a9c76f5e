//! Plain data (numbers, strings, lists and dicts), read from a pickle or from JSON.
//!
//! Both readers stream: each item of the root's one long list, or of a root that is a list, goes
//! to a [`Sink`] as soon as it is whole, and its memory is used again for the next.

pub mod json;
pub mod pickle;

use super::limits::MAX_VALUES;

/// One value. Strings and containers point into a [`Tree`].
#[derive(Clone, Copy, Debug, PartialEq)]
// With the tag as wide as the data, a value is copied as two words and not in pieces.
#[repr(u64)]
pub enum Value {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// A string in the input.
    Str(Span),
    /// A string that had to be decoded.
    Decoded(Span),
    /// A list or a tuple.
    List(u32),
    /// Its items are keys and values in turn.
    Dict(u32),
}

/// A range of bytes or of values.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Span {
    start: u32,
    len: u32,
}

impl Span {
    fn new(start: usize, len: usize) -> Self {
        Self { start: start as u32, len: len as u32 }
    }

    #[inline]
    fn of<T>(self, all: &[T]) -> &[T] {
        let start = self.start as usize;
        all.get(start..start + self.len as usize).unwrap_or_default()
    }
}

/// Takes the streamed items. An error ends the read.
pub trait Sink {
    /// The root's key for the list that is streamed.
    const KEY: &'static [u8];

    fn item(&mut self, tree: &Tree<'_>, item: Value) -> Result<(), String>;
}

/// What a reader got: all of the input, or what came before a fault.
pub struct Document<'a> {
    pub tree: Tree<'a>,
    /// The root, without the items that were streamed.
    pub root: Value,
    pub fault: Option<String>,
}

/// Holds the strings and containers that values point to. Nothing in it is recursive, so a
/// container that holds itself does no harm.
#[derive(Default)]
pub struct Tree<'a> {
    input: &'a [u8],
    decoded: Vec<u8>,
    containers: Vec<Span>,
    items: Vec<Value>,
    /// Containers below this index are never released.
    kept: u32,
}

/// How much a [`Tree`] held at some moment.
#[derive(Clone, Copy, Default)]
struct Level {
    decoded: usize,
    containers: usize,
    items: usize,
}

impl Tree<'_> {
    /// A string's bytes.
    #[inline]
    pub fn bytes(&self, value: Value) -> Option<&[u8]> {
        match value {
            Value::Str(span) => Some(span.of(self.input)),
            Value::Decoded(span) => Some(span.of(&self.decoded)),
            _ => None,
        }
    }

    /// A number for a string that no other string of this input has, if it lies in the input.
    #[inline]
    pub fn place(&self, value: Value) -> Option<u32> {
        match value {
            Value::Str(span) => Some(span.start),
            _ => None,
        }
    }

    /// A whole number, also where it is written as text.
    #[inline]
    pub fn int(&self, value: Value) -> Option<i64> {
        match value {
            Value::Int(int) => Some(int),
            Value::None => None,
            _ => self.int_in_disguise(value),
        }
    }

    fn int_in_disguise(&self, value: Value) -> Option<i64> {
        match value {
            Value::Float(float) if float.fract() == 0.0 => Some(float as i64),
            _ => {
                let digits = self.bytes(value).filter(|digits| digits.len() <= 20)?;
                str::from_utf8(digits).ok()?.parse().ok()
            }
        }
    }

    /// A list's items; none if the value is no list.
    #[inline]
    pub fn list(&self, value: Value) -> &[Value] {
        match value {
            Value::List(index) => self.contents(index),
            _ => &[],
        }
    }

    /// A dict's keys and values; none if the value is no dict.
    #[inline]
    pub fn pairs(&self, value: Value) -> &[[Value; 2]] {
        match value {
            Value::Dict(index) => self.contents(index).as_chunks().0,
            _ => &[],
        }
    }

    /// The value of a key among a dict's first keys, which are all that a real dump has.
    pub fn get(&self, dict: Value, key: &[u8]) -> Option<Value> {
        let mut pairs = self.pairs(dict).iter().take(256);
        pairs.find(|[name, _]| self.bytes(*name) == Some(key)).map(|[_, value]| *value)
    }

    /// A number for a dict that later items may share, which no other dict will get.
    #[inline]
    pub fn identity(&self, value: Value) -> Option<u32> {
        match value {
            Value::Dict(index) if index < self.kept => Some(index),
            _ => None,
        }
    }

    #[inline]
    fn contents(&self, index: u32) -> &[Value] {
        self.containers.get(index as usize).map_or(&[], |span| span.of(&self.items))
    }

    #[inline]
    fn container(&mut self) -> u32 {
        self.containers.push(Span::default());
        self.containers.len() as u32 - 1
    }

    #[inline(always)]
    fn extend(&mut self, index: u32, values: &[Value]) -> Result<(), String> {
        let Some(span) = self.containers.get_mut(index as usize) else { return Ok(()) };
        let (start, len) = (span.start as usize, span.len as usize);
        if start + len != self.items.len() {
            span.start = self.items.len() as u32;
            if len > 0 {
                self.items.extend_from_within(start..start + len);
            }
        }
        span.len += values.len() as u32;
        match values {
            [one] => self.items.push(*one),
            [one, two] => self.items.extend([*one, *two]),
            _ => self.items.extend_from_slice(values),
        }
        self.check_room(0)
    }

    #[inline]
    fn check_room(&self, held_elsewhere: usize) -> Result<(), String> {
        #[cold]
        fn refusal() -> String {
            format!("it holds more than the limit of {MAX_VALUES} values")
        }
        let held = self.items.len() + self.containers.len() + held_elsewhere;
        if held > MAX_VALUES { Err(refusal()) } else { Ok(()) }
    }

    /// Keeps all that is held now, whatever is released later.
    fn keep(&mut self) {
        self.kept = self.containers.len() as u32;
    }

    fn level(&self) -> Level {
        Level {
            decoded: self.decoded.len(),
            containers: self.containers.len(),
            items: self.items.len(),
        }
    }

    /// Frees what was added since `level`, unless some of it is to be kept.
    fn release(&mut self, level: Level) {
        if self.kept as usize <= level.containers {
            self.decoded.truncate(level.decoded);
            self.containers.truncate(level.containers);
            self.items.truncate(level.items);
        }
    }
}
