//! JSON, into the same values as a pickle.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::{Document, Sink, Span, Tree, Value};
use crate::import::limits::MAX_NESTING;

/// Reads JSON of less than 4 GiB.
pub fn read<'a>(input: &'a [u8], sink: &mut impl Sink) -> Document<'a> {
    let tree = Tree { input, ..Tree::default() };
    let mut reader = Reader { tree, stack: Vec::new(), root_len: 0, sink };
    let mut json = serde_json::Deserializer::from_slice(input);
    let seed = Seed { reader: &mut reader, depth: 0, streamed: true };
    match seed.deserialize(&mut json) {
        Ok(root) => {
            let fault = json.end().err().map(|error| error.to_string());
            Document { tree: reader.tree, root, fault }
        }
        Err(error) => {
            let index = reader.tree.container();
            let _ = reader.tree.extend(index, &reader.stack[..reader.root_len]);
            let fault = if error.is_eof() { "it is cut short".into() } else { error.to_string() };
            Document { tree: reader.tree, root: Value::Dict(index), fault: Some(fault) }
        }
    }
}

struct Reader<'a, 's, S> {
    tree: Tree<'a>,
    /// The items of the containers that are open.
    stack: Vec<Value>,
    /// How many of them are the root's whole keys and values.
    root_len: usize,
    sink: &'s mut S,
}

struct Seed<'r, 'a, 's, S> {
    reader: &'r mut Reader<'a, 's, S>,
    depth: usize,
    /// If the value is a list, its items go to the sink.
    streamed: bool,
}

impl<'a, 's, S> Seed<'_, 'a, 's, S> {
    fn inner<E: Error>(&mut self, streamed: bool) -> Result<Seed<'_, 'a, 's, S>, E> {
        if self.depth >= MAX_NESTING {
            let fault = format!("it nests deeper than the limit of {MAX_NESTING} levels");
            return Err(E::custom(fault));
        }
        self.reader.tree.check_room(self.reader.stack.len()).map_err(E::custom)?;
        Ok(Seed { reader: self.reader, depth: self.depth + 1, streamed })
    }

    fn close<E: Error>(self, from: usize) -> Result<u32, E> {
        let Reader { tree, stack, .. } = self.reader;
        let index = tree.container();
        tree.extend(index, &stack[from..]).map_err(E::custom)?;
        stack.truncate(from);
        Ok(index)
    }
}

impl<'a, S: Sink> DeserializeSeed<'a> for Seed<'_, 'a, '_, S> {
    type Value = Value;

    fn deserialize<D: Deserializer<'a>>(self, json: D) -> Result<Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'a, S: Sink> Visitor<'a> for Seed<'_, 'a, '_, S> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::None)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Int(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        // Ids use all 64 bits. As a count or a time, a negative number is refused.
        Ok(Value::Int(value as i64))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(Value::Float(value))
    }

    fn visit_borrowed_str<E>(self, text: &'a str) -> Result<Value, E> {
        let start = text.as_ptr().addr() - self.reader.tree.input.as_ptr().addr();
        Ok(Value::Str(Span::new(start, text.len())))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        let decoded = &mut self.reader.tree.decoded;
        let span = Span::new(decoded.len(), text.len());
        decoded.extend_from_slice(text.as_bytes());
        Ok(Value::Decoded(span))
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<Value, A::Error> {
        let from = self.reader.stack.len();
        let level = self.reader.tree.level();
        while let Some(item) = items.next_element_seed(self.inner(false)?)? {
            let Reader { tree, stack, sink, .. } = self.reader;
            if self.streamed {
                sink.item(tree, item).map_err(Error::custom)?;
                tree.release(level);
            } else {
                stack.push(item);
            }
        }
        self.close(from).map(Value::List)
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut pairs: A) -> Result<Value, A::Error> {
        let from = self.reader.stack.len();
        while let Some(key) = pairs.next_key_seed(self.inner(false)?)? {
            let streamed = self.depth == 0 && self.reader.tree.bytes(key) == Some(S::KEY);
            let value = pairs.next_value_seed(self.inner(streamed)?)?;
            self.reader.stack.extend([key, value]);
            if self.depth == 0 {
                self.reader.root_len = self.reader.stack.len();
            }
        }
        if self.depth == 0 {
            self.reader.root_len = 0;
        }
        self.close(from).map(Value::Dict)
    }
}
