//! Pickles of plain data, protocols 2 to 5.
//!
//! The opcodes that name or call Python objects are refused, so nothing is ever executed.

use super::{Document, Level, Sink, Span, Tree, Value};
use crate::import::limits::{MAX_NESTING, MAX_VALUES};

const CUT_SHORT: &str = "it is cut short";

/// Whether these first bytes open a pickle.
pub fn is_pickle(head: &[u8]) -> bool {
    matches!(head, [0x80, 2..=5, ..])
}

/// Reads a pickle of less than 4 GiB.
pub fn read<'a, S: Sink>(input: &'a [u8], sink: &mut S) -> Document<'a> {
    let mut machine = Machine { tree: Tree { input, ..Tree::default() }, ..Machine::default() };
    match machine.run(sink) {
        Ok(root) => {
            let tree = machine.tree;
            let rest = tree.list(tree.get(root, S::KEY).unwrap_or(root));
            let fault = rest.iter().try_for_each(|item| sink.item(&tree, *item)).err();
            Document { tree, root, fault }
        }
        Err(fault) => {
            let root = machine.unfinished_root();
            Document { tree: machine.tree, root, fault: Some(fault) }
        }
    }
}

#[derive(Default)]
struct Machine<'a> {
    tree: Tree<'a>,
    stack: Vec<Value>,
    /// The stack's height at each open mark.
    marks: Vec<usize>,
    memo: Vec<Value>,
    /// The tree's level before the item that is being streamed.
    item_level: Level,
}

/// The input that is still to be read.
struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], &'static str> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(CUT_SHORT)?;
        self.0 = rest;
        Ok(*bytes)
    }

    /// An unsigned little-endian number of `N` bytes.
    #[inline]
    fn size<const N: usize>(&mut self) -> Result<usize, &'static str> {
        let mut wide = [0; 8];
        wide[..N].copy_from_slice(&self.array::<N>()?);
        Ok(usize::try_from(u64::from_le_bytes(wide)).unwrap_or(usize::MAX))
    }

    #[inline]
    fn take(&mut self, len: usize) -> Result<&'a [u8], &'static str> {
        self.0.split_off(..len).ok_or(CUT_SHORT)
    }

    #[inline]
    fn string<const N: usize>(&mut self, input: &[u8]) -> Result<Value, &'static str> {
        let len = self.size::<N>()?;
        let span = Span::new(input.len() - self.0.len(), len);
        self.take(len).map(|_| Value::Str(span))
    }
}

impl Machine<'_> {
    fn run(&mut self, sink: &mut impl Sink) -> Result<Value, String> {
        let input = self.tree.input;
        let mut at = Cursor(input);
        loop {
            let [opcode] = at.array()?;
            // Half of a dump's opcodes fetch a string, so that one skips the jump table.
            let value = if opcode == b'h' {
                self.recall(at.size::<1>()?)?
            } else {
                match opcode {
                    b'j' => self.recall(at.size::<4>()?)?,
                    b'K' => Value::Int(at.size::<1>()? as i64),
                    b'M' => Value::Int(at.size::<2>()? as i64),
                    b'J' => Value::Int(i32::from_le_bytes(at.array()?).into()),
                    0x8a => {
                        let len = at.size::<1>()?;
                        long(at.take(len)?)
                    }
                    b'G' => Value::Float(f64::from_be_bytes(at.array()?)),
                    b'N' => Value::None,
                    0x88 => Value::Bool(true),
                    0x89 => Value::Bool(false),
                    0x8c | b'U' | b'C' => at.string::<1>(input)?,
                    b'X' | b'T' | b'B' => at.string::<4>(input)?,
                    0x8d | 0x8e => at.string::<8>(input)?,
                    b']' | b')' => Value::List(self.tree.container()),
                    b'}' => {
                        self.stream(sink)?;
                        Value::Dict(self.tree.container())
                    }
                    0x85..=0x87 => self.tuple(self.below_top(usize::from(opcode) - 0x84)?)?,
                    b't' | b'l' => {
                        let from = self.close_mark()?;
                        self.tuple(from)?
                    }
                    b'.' => return self.stop(),
                    _ => {
                        match opcode {
                            b'(' => self.open_mark()?,
                            b'e' | b'u' => {
                                let from = self.close_mark()?;
                                self.fill(from, opcode == b'u')?;
                            }
                            b'a' => self.fill(self.below_top(1)?, false)?,
                            b's' => self.fill(self.below_top(2)?, true)?,
                            b'q' => self.memorise(at.size::<1>()?)?,
                            b'r' => self.memorise(at.size::<4>()?)?,
                            0x94 => self.memorise(self.memo.len())?,
                            0x80 => _ = at.take(1)?,
                            0x95 => _ = at.take(8)?,
                            _ => return Err(refusal(opcode, input.len() - at.0.len() - 1)),
                        }
                        continue;
                    }
                }
            };
            if self.stack.len() == self.stack.capacity() {
                self.tree.check_room(self.stack.len())?;
            }
            self.stack.push(value);
        }
    }

    /// As a dict begins: if it is to be streamed, the one before it is whole and can go.
    #[inline]
    fn stream<S: Sink>(&mut self, sink: &mut S) -> Result<(), String> {
        let (list, mark) = match (&self.marks[..], &self.stack[..]) {
            ([1], [list, ..]) => (*list, 1),
            (&[1, mark], stack) if mark >= 3 && mark <= stack.len() => {
                if self.tree.bytes(stack[mark - 2]) != Some(S::KEY) {
                    return Ok(());
                }
                (stack[mark - 1], mark)
            }
            _ => return Ok(()),
        };
        // Once the list itself holds items, later ones must wait their turn behind them.
        if !matches!(list, Value::List(_)) || !self.tree.list(list).is_empty() {
            return Ok(());
        }
        if let [item] = self.stack[mark..] {
            sink.item(&self.tree, item)?;
            self.stack.pop();
            if item == Value::Dict(self.item_level.containers as u32) {
                self.tree.release(self.item_level);
            }
        }
        self.item_level = self.tree.level();
        Ok(())
    }

    #[inline]
    fn recall(&self, slot: usize) -> Result<Value, &'static str> {
        self.memo.get(slot).copied().ok_or("it refers to a value that it never stored")
    }

    fn memorise(&mut self, slot: usize) -> Result<(), String> {
        let value = self.stack[self.below_top(1)?];
        if matches!(value, Value::List(_) | Value::Dict(_)) {
            self.tree.keep();
        }
        // Picklers number their slots in order, from 0 or 1.
        if slot > self.memo.len() + 256 || slot >= MAX_VALUES {
            return Err(format!("it stores a value in slot {slot}, far beyond the last"));
        }
        if slot >= self.memo.len() {
            self.memo.resize(slot + 1, Value::None);
        }
        self.memo[slot] = value;
        Ok(())
    }

    #[inline]
    fn open_mark(&mut self) -> Result<(), String> {
        if self.marks.len() >= MAX_NESTING {
            return Err(format!("it nests deeper than the limit of {MAX_NESTING} levels"));
        }
        self.marks.push(self.stack.len());
        Ok(())
    }

    #[inline]
    fn close_mark(&mut self) -> Result<usize, &'static str> {
        self.marks.pop().ok_or("it closes a container that it never opened")
    }

    /// Where the top `count` values begin. They may not reach below the open mark.
    #[inline]
    fn below_top(&self, count: usize) -> Result<usize, &'static str> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let from = self.stack.len().checked_sub(count).filter(|&from| from >= floor);
        from.ok_or("it uses a value that is not there")
    }

    #[inline]
    fn tuple(&mut self, from: usize) -> Result<Value, String> {
        let index = self.tree.container();
        self.tree.extend(index, &self.stack[from..])?;
        self.stack.truncate(from);
        Ok(Value::List(index))
    }

    /// Moves the values from `from` upwards into the container below them.
    #[inline(always)]
    fn fill(&mut self, from: usize, pairs: bool) -> Result<(), String> {
        let (below, values) = self.stack.split_at(from);
        let index = match below.last() {
            Some(&Value::List(index)) if !pairs => index,
            Some(&Value::Dict(index)) if pairs && values.len() % 2 == 0 => index,
            _ => return Err("it adds to something that is not a list or a dict".into()),
        };
        if (index as usize) < self.item_level.containers {
            self.tree.keep();
        }
        self.tree.extend(index, values)?;
        self.stack.truncate(from);
        Ok(())
    }

    fn stop(&self) -> Result<Value, String> {
        match (&self.stack[..], &self.marks[..]) {
            ([root], []) => Ok(*root),
            _ => Err("it ends with containers still open".into()),
        }
    }

    /// A dict of the root's keys that were whole when the read failed.
    fn unfinished_root(&mut self) -> Value {
        let ([Value::Dict(_), ..], [1, inner @ ..]) = (&self.stack[..], &self.marks[..]) else {
            return Value::None;
        };
        // The last value may be a container that is only partly filled.
        let end = inner.first().map_or(self.stack.len(), |mark| mark - 1).max(1);
        let index = self.tree.container();
        let _ = self.tree.extend(index, &self.stack[1..end]);
        Value::Dict(index)
    }
}

/// A little-endian signed number. One that does not fit is of no use here.
#[inline]
fn long(bytes: &[u8]) -> Value {
    if let Ok(eight) = bytes.try_into() {
        return Value::Int(i64::from_le_bytes(eight));
    }
    let negative = bytes.last().is_some_and(|&top| top >= 0x80);
    let mut wide = [if negative { 0xff } else { 0 }; 8];
    match wide.get_mut(..bytes.len()) {
        Some(low) => low.copy_from_slice(bytes),
        None => return Value::None,
    }
    Value::Int(i64::from_le_bytes(wide))
}

#[cold]
fn refusal(opcode: u8, offset: usize) -> String {
    format!("byte {offset} ({opcode:#04x}) is not plain data, and nothing else is ever loaded")
}
