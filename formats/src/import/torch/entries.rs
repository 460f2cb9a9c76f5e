//! A dump's entries, taken one at a time as they are read.

use std::sync::Arc;

use collscope_model::job::{Call, Frame, OpRecord, OpState, Time};
use collscope_model::{OpKind, WorkResult};
use rustc_hash::{FxHashMap, FxHashSet};

use super::call::{self, Name};
use super::dump::{Shared, name};
use super::fields::{Field, Fields, Layout, Words};
use crate::import::limits::{MAX_ENTRIES, MAX_FRAMES};
use crate::import::plain::{Sink, Tree, Value};

/// A process group that entries name.
pub struct NamedGroup {
    pub library: Option<Arc<str>>,
    /// Its name on all ranks. The oldest dumps have none.
    pub name: Option<Arc<str>>,
    pub desc: Option<Arc<str>>,
    /// Its number in this process.
    pub pg_id: Option<i64>,
    /// This rank's place in it, as a send or receive gave it.
    pub own_rank: Option<u32>,
}

/// A library, and a group's name or else its `pg_id`.
type GroupKey = (Option<Arc<str>>, Option<Arc<str>>, Option<i64>);

/// The numbers of an entry, which decide its op's `seq` once all are known.
#[derive(Clone, Copy, Default)]
pub struct Ids {
    pub record: Option<u64>,
    pub collective: u64,
    pub p2p: u64,
    pub op: Option<u64>,
    pub retired: bool,
    /// It only closes a batch, and carries the batch's state.
    pub closes_batch: bool,
}

/// What all entries with the same arguments share.
#[derive(Clone)]
struct Shape {
    call: Arc<Call>,
    member: u32,
    closes_batch: bool,
}

/// Collects entries as ops. Until `batches` has run, an op's `member` is its index in `groups`.
pub struct Entries<'s> {
    pub groups: Vec<NamedGroup>,
    pub ops: Vec<OpRecord>,
    pub ids: Vec<Ids>,
    /// The ops' names, such as `nccl:send`.
    pub names: FxHashSet<Box<str>>,
    /// How many items were no entries.
    pub malformed: usize,
    shared: &'s Shared,
    group_indices: FxHashMap<GroupKey, u32>,
    shapes: FxHashMap<Box<[u64]>, Shape>,
    stacks: FxHashMap<Box<[u64]>, Arc<[Frame]>>,
    key: Vec<u64>,
    layout: Layout,
    words: Words,
    /// Work left. A pickle can refer to one large value again and again at no cost to itself.
    budget: usize,
}

impl Sink for Entries<'_> {
    const KEY: &'static [u8] = b"entries";

    fn item(&mut self, tree: &Tree<'_>, item: Value) -> Result<(), String> {
        if self.ops.len() >= MAX_ENTRIES {
            return Err(format!("it has more than the limit of {MAX_ENTRIES} entries"));
        }
        self.spend(tree.pairs(item).len())?;
        let fields = self.layout.fields(tree, item);
        let number = |field| tree.int(fields[field]).and_then(|int| u64::try_from(int).ok());
        let time = |field| Time::from_unix_ns(number(field)?);
        let (Some(collective), Some(_)) = (number(Field::Seq), tree.bytes(fields[Field::Name]))
        else {
            self.malformed += 1;
            return Ok(());
        };
        let shape = self.shape(tree, &fields)?;
        let ids = Ids {
            record: number(Field::Record),
            collective,
            p2p: number(Field::P2pSeq).unwrap_or(0),
            op: number(Field::OpId),
            retired: fields[Field::Retired] == Value::Bool(true),
            closes_batch: shape.closes_batch,
        };
        let (begin, started, end) =
            (time(Field::Created), time(Field::Started), time(Field::Completed));
        let state = match tree.bytes(fields[Field::State]) {
            Some(b"completed") => OpState::Ended(WorkResult::Success),
            Some(b"started") => OpState::Started,
            Some(b"scheduled") => OpState::Pending,
            _ => OpState::Unknown,
        };
        let mut op = OpRecord::new(shape.call, shape.member, 0, state);
        (op.begin, op.end, op.end_observed) = (begin, end, end.is_some());
        // The host often notices the start only when it notices the end.
        op.started = started.filter(|_| end.is_none());
        if let (Value::Float(ms @ 0.0..), Some(begin), Some(end)) =
            (fields[Field::Duration], begin, end)
        {
            // The device measured how long it ran; the host knows only by when it was over.
            let running = (ms * 1e6 + 0.5) as u64;
            let start = end.unix_ns().saturating_sub(running).max(begin.unix_ns());
            op.started = Time::from_unix_ns(start);
            op.end = Time::from_unix_ns(start.saturating_add(running));
            op.end_observed = false;
        }
        self.ops.push(op);
        self.ids.push(ids);
        Ok(())
    }
}

impl<'s> Entries<'s> {
    pub fn new(shared: &'s Shared, input_bytes: usize) -> Self {
        Self {
            groups: Vec::new(),
            ops: Vec::new(),
            ids: Vec::new(),
            names: FxHashSet::default(),
            malformed: 0,
            shared,
            group_indices: FxHashMap::default(),
            shapes: FxHashMap::default(),
            stacks: FxHashMap::default(),
            key: Vec::new(),
            layout: Layout::default(),
            words: Words::default(),
            budget: 16 * input_bytes + (1 << 16),
        }
    }

    #[inline]
    pub fn spend(&mut self, work: usize) -> Result<(), String> {
        let left = self.budget.checked_sub(work);
        self.budget = left.ok_or("it repeats far more data than its size can hold")?;
        Ok(())
    }

    fn shape(&mut self, tree: &Tree<'_>, fields: &Fields) -> Result<Shape, String> {
        let stack = self.stack(tree, tree.list(fields[Field::Frames]))?;
        self.key.clear();
        let mut tensors = [0; 2];
        for (side, field) in [Field::InputSizes, Field::OutputSizes].into_iter().enumerate() {
            tensors[side] = tree.list(fields[field]).len();
            for &tensor in tree.list(fields[field]) {
                let dims = tree.list(tensor);
                self.spend(dims.len() + 8)?;
                let dims = dims.iter().map(|&dim| tree.int(dim).unwrap_or(0).max(0) as u64);
                self.key.push(dims.fold(1, u64::saturating_mul));
            }
        }
        let (group, desc) = match *tree.list(fields[Field::Group]) {
            [group, desc, ..] => (group, desc),
            [group] => (group, Value::None),
            [] => (fields[Field::Group], Value::None),
        };
        let first = |field| tree.list(fields[field]).first().copied();
        let dtype = first(Field::InputDtypes).or(first(Field::OutputDtypes)).unwrap_or(Value::None);
        let output_dtype = first(Field::OutputDtypes).unwrap_or(dtype);
        let (pg_id, thread, timeout) =
            (fields[Field::PgId], fields[Field::Thread], fields[Field::Timeout]);
        for value in [fields[Field::Name], group, pg_id, dtype, output_dtype, thread, timeout] {
            self.key.push(self.words.of(tree, value));
        }
        let stack_address = stack.as_ref().map_or(0, |stack| stack.as_ptr().addr());
        self.key.extend_from_slice(&[tensors[0] as u64, stack_address as u64]);
        if let Some(shape) = self.shapes.get(&self.key[..]) {
            return Ok(shape.clone());
        }

        let (inputs, outputs) = self.key[..tensors[0] + tensors[1]].split_at(tensors[0]);
        let text = name(tree, fields[Field::Name]).unwrap_or_default();
        let parsed = Name::parse(&text);
        self.names.insert(text.split(' ').next().unwrap_or_default().into());
        let mut call = call::call(parsed.op, inputs, outputs);
        self.spend(8 * self.key.len() + text.len())?;
        let member = self.group_index(tree, &parsed, group, desc, pg_id);
        call.dtype = tree.bytes(dtype).and_then(call::dtype);
        if call.kind == OpKind::Barrier || tree.bytes(dtype) != tree.bytes(output_dtype) {
            call.dtype = None;
        }
        call.peer = parsed.peer.filter(|_| call.kind.is_p2p());
        call.stack = stack;
        call.thread = tree.int(thread).map(|thread| thread as u64);
        call.timeout_ms = tree.int(timeout).and_then(|ms| u64::try_from(ms).ok());
        // `allreduce_coalesced` with tensors is an op; without any, it only ends a batch.
        let closes_batch =
            parsed.op == "coalesced" || parsed.op.ends_with("coalesced") && tensors == [0, 0];
        let shape = Shape { call: Arc::new(call), member, closes_batch };
        self.shapes.insert(self.key[..].into(), shape.clone());
        Ok(shape)
    }

    fn group_index(
        &mut self,
        tree: &Tree<'_>,
        op: &Name<'_>,
        group: Value,
        desc: Value,
        id: Value,
    ) -> u32 {
        let (group, pg_id) = (name(tree, group).filter(|name| !name.is_empty()), tree.int(id));
        let key = (op.library.map(Arc::from), group.clone(), pg_id.filter(|_| group.is_none()));
        let index = *self.group_indices.entry(key).or_insert_with_key(|(library, ..)| {
            let (library, desc) = (library.clone(), name(tree, desc));
            self.groups.push(NamedGroup { library, name: group, desc, pg_id, own_rank: None });
            self.groups.len() as u32 - 1
        });
        let named = &mut self.groups[index as usize];
        named.own_rank = named.own_rank.or(op.own_rank);
        index
    }

    fn stack(&mut self, tree: &Tree<'_>, all: &[Value]) -> Result<Option<Arc<[Frame]>>, String> {
        let frames = &all[..all.len().min(MAX_FRAMES)];
        if frames.is_empty() {
            return Ok(None);
        }
        let parts = |frame| {
            [&b"name"[..], b"filename", b"line"]
                .map(|key| tree.get(frame, key).unwrap_or(Value::None))
        };
        self.key.clear();
        for &frame in frames {
            if let Some(identity) = tree.identity(frame) {
                self.key.push(Words::of_dict(identity));
            } else {
                self.spend(3 * tree.pairs(frame).len().min(256))?;
                self.key.extend(parts(frame).map(|part| self.words.of(tree, part)));
            }
        }
        self.spend(self.key.len())?;
        if let Some(stack) = self.stacks.get(&self.key[..]) {
            return Ok(Some(stack.clone()));
        }
        self.spend(16 * frames.len())?;
        let frames = frames.iter().map(|&frame| {
            let [function, file, line] = parts(frame);
            let line = tree.int(line).and_then(|line| u32::try_from(line).ok()).unwrap_or(0);
            Frame {
                function: name(tree, function).filter(|function| !function.is_empty()),
                file: name(tree, file).unwrap_or_default(),
                line,
            }
        });
        let stack = self.shared.stack(frames.collect());
        self.stacks.insert(self.key[..].into(), stack.clone());
        Ok(Some(stack))
    }
}
