//! Writes plain data as a Python pickle, protocol 2, with the opcodes that torch's dumps use.

use rustc_hash::FxHashMap;

const PROTO: u8 = 0x80;
const STOP: u8 = b'.';
const MARK: u8 = b'(';
const EMPTY_DICT: u8 = b'}';
const SETITEMS: u8 = b'u';
const EMPTY_LIST: u8 = b']';
const APPENDS: u8 = b'e';
const TUPLE2: u8 = 0x86;
const BINUNICODE: u8 = b'X';
const BINPUT: u8 = b'q';
const LONG_BINPUT: u8 = b'r';
const BINGET: u8 = b'h';
const LONG_BINGET: u8 = b'j';
const BININT1: u8 = b'K';
const BININT: u8 = b'J';
const LONG1: u8 = 0x8a;
const BINFLOAT: u8 = b'G';
const NEWTRUE: u8 = 0x88;
const NEWFALSE: u8 = 0x89;
const NONE: u8 = b'N';

/// A pickle being written. Each method appends one value.
pub(super) struct Pickle {
    bytes: Vec<u8>,
    /// Every entry repeats the same keys, so each string is written once and then referred to.
    memo: FxHashMap<Box<str>, u32>,
}

impl Pickle {
    /// The pickle of the one value that `fill` appends.
    pub fn of(fill: impl FnOnce(&mut Self)) -> Vec<u8> {
        let mut pickle = Self { bytes: vec![PROTO, 2], memo: FxHashMap::default() };
        fill(&mut pickle);
        pickle.bytes.push(STOP);
        pickle.bytes
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        if let Some(&slot) = self.memo.get(text) {
            return self.slot(BINGET, LONG_BINGET, slot);
        }
        self.bytes.push(BINUNICODE);
        self.bytes.extend((text.len() as u32).to_le_bytes());
        self.bytes.extend(text.as_bytes());
        let slot = self.memo.len() as u32;
        self.memo.insert(text.into(), slot);
        self.slot(BINPUT, LONG_BINPUT, slot)
    }

    fn slot(&mut self, short: u8, long: u8, slot: u32) -> &mut Self {
        match u8::try_from(slot) {
            Ok(slot) => self.put(short, &[slot]),
            Err(_) => self.put(long, &slot.to_le_bytes()),
        }
    }

    pub fn int(&mut self, value: impl Into<i128>) -> &mut Self {
        let value = value.into();
        if let Ok(value) = u8::try_from(value) {
            self.put(BININT1, &[value])
        } else if let Ok(value) = i32::try_from(value) {
            self.put(BININT, &value.to_le_bytes())
        } else {
            let length = if i64::try_from(value).is_ok() { 8 } else { 9 };
            self.put(LONG1, &[length]).bytes.extend(&value.to_le_bytes()[..length.into()]);
            self
        }
    }

    pub fn int_or_none(&mut self, value: Option<u64>) -> &mut Self {
        match value {
            Some(value) => self.int(value),
            None => self.put(NONE, &[]),
        }
    }

    pub fn float(&mut self, value: f64) -> &mut Self {
        self.put(BINFLOAT, &value.to_be_bytes())
    }

    pub fn bool(&mut self, value: bool) -> &mut Self {
        self.put(if value { NEWTRUE } else { NEWFALSE }, &[])
    }

    pub fn pair(&mut self, first: &str, second: &str) -> &mut Self {
        self.text(first).text(second).put(TUPLE2, &[])
    }

    /// A list with one value, appended by `fill`, for each item.
    pub fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut fill: impl FnMut(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        self.put(EMPTY_LIST, &[MARK]);
        for item in items {
            fill(self, item);
        }
        self.put(APPENDS, &[])
    }

    /// A dict whose keys and values `fill` appends in turn.
    pub fn dict(&mut self, fill: impl FnOnce(&mut Self)) -> &mut Self {
        fill(self.put(EMPTY_DICT, &[MARK]));
        self.put(SETITEMS, &[])
    }

    fn put(&mut self, opcode: u8, argument: &[u8]) -> &mut Self {
        self.bytes.push(opcode);
        self.bytes.extend(argument);
        self
    }
}
