//! Counts NCCL's network events, for each peer and channel.
//!
//! They come on the thread that moves the data, five for each step, so a step only stores its
//! number in its connection's block of the record. The clock is read for sampled ops alone.
//!
//! With PXN the events of another process's op come here, with that process's context and handle.
//! Both are numbers that mean the same everywhere, so such an op needs no special care.
//!
//! ```text
//! tag: 4 bits | block: 16 | timed: 1 | is send: 1 | seq: 15 | steps, or the step's number: 27
//! ```

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use collscope_model::job::LinkProgress;
use collscope_profiler::Profiler;
use collscope_record::layout::{LinkBlock, LinkKey, LinkTable, Wire};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::handle::{Handle, Tag};
use crate::kernel::CHANNELS;
use crate::process::Leaked;

/// 2 MiB of the record, of which only the blocks in use take memory.
const BLOCKS: usize = 1 << 14;
/// A smaller step measures latency, not bandwidth.
const LEAST_TIMED_BYTES: u64 = 8 << 10;
/// Until so many ops are timed, the recent rate is the best of theirs.
const FIRST_OPS: u64 = 3;

const TIMED: u64 = 1 << 43;
const SEND: u64 = 1 << 42;
const STEP_MASK: u64 = (1 << 27) - 1;

// The states of proxy events, each the beginning of a wait.
const SEND_POSTED: i32 = 9;
const RECEIVE_POSTED: i32 = 10;
const RECEIVE_ARRIVED: i32 = 11;
const OP_AT_HEAD: i32 = 19;
const SEND_READY: i32 = 20;

// The words of a block's scratch.
/// When the wire's time was last brought up to date.
const SINCE: usize = 0;
/// The timed steps on the wire: a bit each, or for all channels a count.
const ON_WIRE: usize = 1;
/// The current op's timed bytes and their time.
const OP_BYTES: usize = 2;
const OP_NS: usize = 3;

static LINKS: Leaked<Links> = Leaked::new();

/// An op's share of one connection.
pub(crate) struct ProxyOp {
    pub op: Handle,
    pub rank: u32,
    pub peer: u32,
    pub channel: u8,
    pub steps: u32,
    pub is_send: bool,
}

struct Links {
    blocks: &'static [LinkBlock; BLOCKS],
    table: LinkTable<'static>,
    profiler: &'static Profiler,
    /// By a key's hash, the block that it last had.
    recent: Box<[AtomicU16]>,
    /// For a sender's block, the block of all its channels.
    all_channels: Box<[AtomicU16]>,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    blocks: FxHashMap<LinkKey, u16>,
    /// Those of destroyed communicators, oldest first. They are kept until their room is needed.
    retired: VecDeque<u16>,
}

/// Adds the table to the record, if network events are on.
pub(crate) fn set_up(profiler: &'static Profiler) {
    let links = || {
        let table = profiler.add_link_table(BLOCKS)?;
        let [recent, all_channels] = [(); 2].map(|()| (0..BLOCKS).map(|_| 0.into()).collect());
        let (blocks, index) = (table.blocks.try_into().ok()?, Mutex::default());
        Some(Links { blocks, table, profiler, recent, all_channels, index })
    };
    LINKS.set(profiler.config().network_events.then(links).flatten());
    if profiler.config().network_events && LINKS.get().is_none() {
        log::warn!("the record has no room for network events; raise max_record_size");
    }
}

/// The communicator with this short id is destroyed.
pub(crate) fn retire(comm: u64) {
    let Some(links) = LINKS.get() else { return };
    let Index { blocks, retired } = &mut *links.index.lock();
    retired.extend(blocks.extract_if(|key, _| key.comm == comm).map(|(_, block)| block));
}

impl Links {
    #[inline(always)]
    fn block(&self, handle: Handle) -> &LinkBlock {
        &self.blocks[(handle.bits() >> 44) as usize % BLOCKS]
    }

    #[inline(always)]
    fn find(&self, key: LinkKey) -> Option<u16> {
        let recent = &self.recent[FxBuildHasher.hash_one(key) as usize % BLOCKS];
        let block = recent.load(Relaxed);
        if self.blocks[usize::from(block) % BLOCKS].key() == Some(key) {
            return Some(block);
        }
        self.find_or_add(key).inspect(|&block| recent.store(block, Relaxed))
    }

    #[cold]
    fn find_or_add(&self, key: LinkKey) -> Option<u16> {
        let mut index = self.index.lock();
        let mut find = |key: LinkKey| {
            if let Some(&block) = index.blocks.get(&key) {
                return Some(block);
            }
            let used = self.table.used.get();
            let fresh = (used < BLOCKS as u64).then_some(used as u16);
            let Some(block) = fresh.or_else(|| index.retired.pop_front()) else {
                self.table.left_out.add(1);
                return None;
            };
            self.blocks[usize::from(block)].assign(key);
            self.table.used.publish(used + u64::from(fresh.is_some()));
            index.blocks.insert(key, block);
            Some(block)
        };
        let all_channels = if key.is_send() { find(key.all_channels())? } else { 0 };
        let block = find(key)?;
        self.all_channels[usize::from(block)].store(all_channels, Relaxed);
        Some(block)
    }

    /// A sender's block, and the block of all its channels. Another thread may share the second.
    fn timed_blocks(&self, step: Handle) -> [&LinkBlock; 2] {
        let all = self.all_channels[(step.bits() >> 44) as usize % BLOCKS].load(Relaxed);
        [self.block(step), &self.blocks[usize::from(all) % BLOCKS]]
    }

    #[inline(never)]
    fn time_post(&self, step: Handle, bytes: u64) {
        let ([channel, all], now) = (self.timed_blocks(step), self.profiler.now_ns());
        let on_wire = channel.scratch[ON_WIRE].get();
        if on_wire & step_bit(step) != 0 {
            return;
        }
        channel.scratch[ON_WIRE].set(on_wire | step_bit(step));
        channel.scratch[OP_BYTES].add(bytes);
        for (block, before) in
            [(channel, on_wire), (all, all.scratch[ON_WIRE].fetch_add(1, Relaxed))]
        {
            if before == 0 {
                block.scratch[SINCE].set(now);
            }
            block.timed_bytes.add(bytes);
            block.timed_steps.add(1);
        }
    }

    /// Steps overlap, so the wire's time is that during which any of them was on it.
    #[inline(never)]
    fn time_completion(&self, step: Handle) {
        let [channel, all] = self.timed_blocks(step);
        let on_wire = channel.scratch[ON_WIRE].get();
        if on_wire & step_bit(step) == 0 {
            return;
        }
        let now = self.profiler.now_ns();
        let [ns, _] = [channel, all].map(|block| {
            let ns = now.saturating_sub(block.scratch[SINCE].get());
            block.scratch[SINCE].set(now);
            block.wire_ns.add(ns);
            ns
        });
        channel.scratch[OP_NS].add(ns);
        channel.scratch[ON_WIRE].set(on_wire & !step_bit(step));
        all.scratch[ON_WIRE].fetch_sub(1, Relaxed);
    }
}

fn step_bit(step: Handle) -> u64 {
    1 << (step.bits() % 64)
}

/// `comm` is the communicator's short id.
#[inline(always)]
pub(crate) fn start_op(comm: u64, proxy_op: &ProxyOp) -> Option<Handle> {
    let &ProxyOp { op, rank, peer, channel, steps, is_send } = proxy_op;
    let (links, facts) = (LINKS.get().filter(|_| !op.is_pointer())?, op.facts());
    let key = LinkKey::new(comm, rank, peer, channel % CHANNELS, is_send, facts.is_p2p);
    let flags = if is_send { SEND | if facts.traced { TIMED } else { 0 } } else { 0 };
    let fields = u64::from(links.find(key)?) << 44 | flags | facts.seq << 27;
    Some(Handle::from_bits(fields | u64::from(steps) & STEP_MASK).with_tag(Tag::ProxyOp))
}

/// An op may be taken up long before the ops ahead of it on the connection are done.
pub(crate) fn op_state(op: Handle, state: i32) {
    if let Some(links) = LINKS.get().filter(|_| state == OP_AT_HEAD) {
        let seq = (op.bits() >> 27) as u16 % LinkProgress::SEQ_MODULUS;
        links.block(op).begin_op(seq, (op.bits() & STEP_MASK) as u32);
    }
}

/// Moves the recent rate an eighth towards this op's, which makes it settle at their median. A mean
/// would follow the few ops during which the proxy thread was descheduled.
pub(crate) fn stop_op(op: Handle) {
    let Some(block) = LINKS.get().filter(|_| op.bits() & TIMED != 0).map(|it| it.block(op)) else {
        return;
    };
    let [bytes, ns] = [OP_BYTES, OP_NS].map(|word| block.scratch[word].swap(0, Relaxed));
    let Some(rate) = bytes.saturating_mul(1_000_000_000).checked_div(ns) else { return };
    let recent = block.recent_rate.get();
    block.recent_rate.set(match block.timed_ops.get() {
        ..FIRST_OPS => recent.max(rate),
        _ => rate.clamp(recent - recent / 9, recent.saturating_add(recent / 8 + 1)),
    });
    block.timed_ops.add(1);
}

/// NCCL may start a receive's step many times and stop it once, so nothing is kept for it.
#[inline(always)]
pub(crate) fn start_step(op: Handle, step: u32) -> Option<Handle> {
    let fields = op.bits() & !STEP_MASK | (u64::from(step) + 1) & STEP_MASK;
    op.is(Tag::ProxyOp).then(|| Handle::from_bits(fields).with_tag(Tag::ProxyStep))
}

/// `bytes` is called only in the state in which NCCL gives this step's size.
#[inline(always)]
pub(crate) fn step_state(step: Handle, state: i32, bytes: impl FnOnce() -> u64) {
    let Some(links) = LINKS.get() else { return };
    let (block, reached) = (links.block(step), step.bits() & STEP_MASK);
    if state == SEND_READY || state == RECEIVE_POSTED {
        block.stages[0].set(reached);
    } else if state == RECEIVE_ARRIVED {
        block.stages[1].set(reached);
    } else if state == SEND_POSTED {
        let bytes = bytes();
        block.stages[1].set(reached);
        block.bytes.add(bytes);
        if step.bits() & TIMED != 0 && bytes >= LEAST_TIMED_BYTES {
            links.time_post(step, bytes);
        }
    }
}

/// False if the step is also for [`stop_timed_step`].
#[inline(always)]
pub(crate) fn stop_untimed_step(step: Handle) -> bool {
    let Some(links) = LINKS.get() else { return true };
    links.block(step).stages[2].set(step.bits() & STEP_MASK);
    step.bits() & TIMED == 0
}

pub(crate) fn stop_timed_step(step: Handle) {
    LINKS.get().inspect(|links| links.time_completion(step));
}
