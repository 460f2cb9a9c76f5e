//! A dump's entries, taken one at a time as they are read.

use std::sync::Arc;

use collscope_trace::job::{Call, Frame, OpRecord, OpState, Time};
use collscope_trace::{OpKind, WorkResult};
use rustc_hash::FxHashMap;

use super::call::{self, Name};
use super::dump::{Shared, name};
use crate::import::limits::{MAX_ENTRIES, MAX_FRAMES, MAX_NAME_BYTES};
use crate::import::plain::{Sink, Tree, Value};

/// A process group that entries name.
pub struct Lane {
    pub library: Option<Arc<str>>,
    /// Its name on all ranks. The oldest dumps have none.
    pub name: Option<Arc<str>>,
    pub desc: Option<Arc<str>>,
    /// Its number in this process.
    pub pg_id: Option<i64>,
    /// This rank's place in it, as a send or receive gave it.
    pub own_rank: Option<u32>,
}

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
    lane: u32,
    closes_batch: bool,
}

/// The fields of an entry that are needed.
struct Fields {
    group: Value,
    pg_id: Value,
    name: Value,
    sizes: [Value; 2],
    dtypes: [Value; 2],
    thread: Value,
    timeout: Value,
    frames: Value,
}

/// Collects entries as ops. Until `batches` has run, an op's `member` is its lane.
pub struct Entries<'s> {
    pub lanes: Vec<Lane>,
    pub ops: Vec<OpRecord>,
    pub ids: Vec<Ids>,
    /// How many items were no entries.
    pub malformed: usize,
    shared: &'s Shared,
    lane_index: FxHashMap<(Option<Arc<str>>, Option<Arc<str>>, Option<i64>), u32>,
    shapes: FxHashMap<Box<[u8]>, Shape>,
    stacks: FxHashMap<Box<[u8]>, Arc<[Frame]>>,
    key: Vec<u8>,
    counts: [Vec<u64>; 2],
    /// Work left. A pickle can refer to one large value again and again at no cost to itself.
    budget: usize,
}

impl Sink for Entries<'_> {
    const KEY: &'static [u8] = b"entries";

    fn item(&mut self, tree: &Tree<'_>, item: Value) -> Result<(), String> {
        if self.ops.len() >= MAX_ENTRIES {
            return Err(format!("it has more than the limit of {MAX_ENTRIES} entries"));
        }
        let none = Value::None;
        let mut fields = Fields {
            group: none,
            pg_id: none,
            name: none,
            sizes: [none; 2],
            dtypes: [none; 2],
            thread: none,
            timeout: none,
            frames: none,
        };
        let number = |value| tree.int(value).and_then(|int| u64::try_from(int).ok());
        let time = |value| Time::from_unix_ns(number(value)?);
        let mut ids = Ids::default();
        let (mut seq, mut state, mut duration_ms) = (None, None, None);
        let (mut begin, mut started, mut end) = (None, None, None);
        self.spend(tree.pairs(item).len())?;
        for &[key, value] in tree.pairs(item) {
            match tree.bytes(key).unwrap_or_default() {
                b"record_id" => ids.record = number(value),
                b"collective_seq_id" | b"seq_id" => seq = number(value),
                b"p2p_seq_id" => ids.p2p = number(value).unwrap_or(0),
                b"op_id" => ids.op = number(value),
                b"retired" => ids.retired = value == Value::Bool(true),
                b"state" => state = tree.bytes(value),
                b"time_created_ns" => begin = time(value),
                b"time_discovered_started_ns" => started = time(value),
                b"time_discovered_completed_ns" => end = time(value),
                b"duration_ms" => duration_ms = Some(value),
                b"process_group" => fields.group = value,
                b"pg_id" => fields.pg_id = value,
                b"profiling_name" => fields.name = value,
                b"input_sizes" => fields.sizes[0] = value,
                b"output_sizes" => fields.sizes[1] = value,
                b"input_dtypes" => fields.dtypes[0] = value,
                b"output_dtypes" => fields.dtypes[1] = value,
                b"thread_id" => fields.thread = value,
                b"timeout_ms" => fields.timeout = value,
                b"frames" => fields.frames = value,
                _ => {}
            }
        }
        let (Some(seq), Some(_)) = (seq, tree.bytes(fields.name)) else {
            self.malformed += 1;
            return Ok(());
        };
        let shape = self.shape(tree, &fields)?;
        (ids.collective, ids.closes_batch) = (seq, shape.closes_batch);
        let state = match state {
            Some(b"completed") => OpState::Ended(WorkResult::Success),
            Some(b"started") => OpState::Started,
            Some(b"scheduled") => OpState::Pending,
            _ => OpState::Unknown,
        };
        let mut op = OpRecord::new(shape.call, shape.lane, 0, state);
        (op.begin, op.end, op.end_observed) = (begin, end, end.is_some());
        // The host often notices the start only when it notices the end.
        op.started = started.filter(|_| end.is_none());
        if let (Some(Value::Float(ms @ 0.0..)), Some(begin), Some(end)) = (duration_ms, begin, end)
        {
            // The device measured how long it ran; the host knows only by when it was over.
            let running = (ms * 1e6).round() as u64;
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
            lanes: Vec::new(),
            ops: Vec::new(),
            ids: Vec::new(),
            malformed: 0,
            shared,
            lane_index: FxHashMap::default(),
            shapes: FxHashMap::default(),
            stacks: FxHashMap::default(),
            key: Vec::new(),
            counts: Default::default(),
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
        let stack = self.stack(tree, tree.list(fields.frames))?;
        self.key.clear();
        for side in 0..2 {
            self.counts[side].clear();
            for &tensor in tree.list(fields.sizes[side]) {
                let dims = tree.list(tensor);
                self.spend(dims.len() + 8)?;
                let dims = dims.iter().map(|&dim| tree.int(dim).unwrap_or(0).max(0) as u64);
                let count = dims.fold(1, u64::saturating_mul);
                self.counts[side].push(count);
                self.key.extend_from_slice(&count.to_le_bytes());
            }
            self.key.extend_from_slice(&(self.counts[side].len() as u32).to_le_bytes());
        }
        let (group, desc) = match *tree.list(fields.group) {
            [group, desc, ..] => (group, desc),
            [group] => (group, Value::None),
            [] => (fields.group, Value::None),
        };
        let dtypes = fields.dtypes.map(|list| tree.list(list).first().copied());
        let dtype = dtypes[0].or(dtypes[1]).unwrap_or(Value::None);
        for value in [fields.name, group, fields.pg_id, dtype, fields.thread, fields.timeout] {
            push_key(&mut self.key, tree, value);
        }
        let stack_address = stack.as_ref().map_or(0, |stack| stack.as_ptr().addr());
        self.key.extend_from_slice(&stack_address.to_le_bytes());
        self.spend(self.key.len() / 8)?;
        if let Some(shape) = self.shapes.get(&self.key[..]) {
            return Ok(shape.clone());
        }

        self.spend(self.key.len())?;
        let text = name(tree, fields.name).unwrap_or_default();
        let parsed = Name::parse(&text);
        let lane = self.lane(tree, &parsed, group, desc, fields.pg_id);
        let mut call = call::call(parsed.op, &self.counts[0], &self.counts[1]);
        call.dtype = tree.bytes(dtype).and_then(call::dtype);
        if call.kind == OpKind::Barrier {
            call.dtype = None;
        }
        call.peer = parsed.peer.filter(|_| call.kind.is_p2p());
        call.stack = stack;
        call.thread = tree.int(fields.thread).map(|thread| thread as u64);
        call.timeout_ms = tree.int(fields.timeout).and_then(|ms| u64::try_from(ms).ok());
        // `allreduce_coalesced` with tensors is an op; without any, it only ends a batch.
        let closes_batch = parsed.op == "coalesced"
            || parsed.op.ends_with("coalesced") && self.counts.iter().all(Vec::is_empty);
        let shape = Shape { call: Arc::new(call), lane, closes_batch };
        self.shapes.insert(self.key[..].into(), shape.clone());
        Ok(shape)
    }

    fn lane(
        &mut self,
        tree: &Tree<'_>,
        op: &Name<'_>,
        group: Value,
        desc: Value,
        id: Value,
    ) -> u32 {
        let (group, pg_id) = (name(tree, group).filter(|name| !name.is_empty()), tree.int(id));
        let key = (op.library.map(Arc::from), group.clone(), pg_id.filter(|_| group.is_none()));
        let index = *self.lane_index.entry(key).or_insert_with_key(|(library, ..)| {
            let (library, desc) = (library.clone(), name(tree, desc));
            self.lanes.push(Lane { library, name: group, desc, pg_id, own_rank: None });
            self.lanes.len() as u32 - 1
        });
        let lane = &mut self.lanes[index as usize];
        lane.own_rank = lane.own_rank.or(op.own_rank);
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
                self.key.push(b'#');
                self.key.extend_from_slice(&identity.to_le_bytes());
            } else {
                parts(frame).into_iter().for_each(|part| push_key(&mut self.key, tree, part));
            }
        }
        self.spend(self.key.len() / 8)?;
        if let Some(stack) = self.stacks.get(&self.key[..]) {
            return Ok(Some(stack.clone()));
        }
        self.spend(self.key.len() / 2 + 16 * frames.len())?;
        let frames = frames.iter().map(|&frame| {
            let [function, file, line] = parts(frame);
            let line = tree.int(line).and_then(|line| u32::try_from(line).ok()).unwrap_or(0);
            Frame {
                function: name(tree, function),
                file: name(tree, file).unwrap_or_default(),
                line,
            }
        });
        let stack = self.shared.stack(frames.collect());
        self.stacks.insert(self.key[..].into(), stack.clone());
        Ok(Some(stack))
    }
}

/// Adds a string or a number to a lookup key, so that different values give different keys.
#[inline]
fn push_key(key: &mut Vec<u8>, tree: &Tree<'_>, value: Value) {
    if let Some(text) = tree.bytes(value) {
        let text = &text[..text.len().min(MAX_NAME_BYTES)];
        let [low, high] = (text.len() as u16).to_le_bytes();
        key.extend_from_slice(&[b's', low, high]);
        key.extend_from_slice(text);
    } else if let Value::Int(int) = value {
        key.push(b'i');
        key.extend_from_slice(&int.to_le_bytes());
    } else {
        key.push(b'-');
    }
}
