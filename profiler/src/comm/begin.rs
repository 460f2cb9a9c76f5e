//! The begin of an op: the path that every op takes.

use std::panic::Location;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use collscope_record::layout::{Cursor, OpArgs, OpSlot, RowBlock, Wire, optional};
use collscope_sampling::Memo;

use super::live::{Flags, Live};
use super::{CommState, GroupState};
use crate::label::site_number;
use crate::op::Site;
use crate::spin::Guard;
use crate::store::call_log::Place;
use crate::store::totals::{self, Counted};
use crate::{ActiveOp, DType, Hooks, Op, OpInfo, OpKind};

/// What only the thread that is beginning an op may touch.
#[derive(Default)]
pub(crate) struct BeginState {
    cursor: Cursor,
    /// The record has the names up to this number.
    names: u16,
    /// One for each sampler.
    memos: [Memo; 2],
}

/// The bits of `CommState::extras`: the reasons why an op that the rule passes over needs more.
pub(crate) mod extra {
    pub const FORCE_FLAG: u8 = 1;
    pub const FORCED_STEP: u8 = 2;
    pub const FORCED: u8 = FORCE_FLAG | FORCED_STEP;
    pub const LOGGED: u8 = 4;
}

type Sizes<'a> = Option<(&'a [usize], &'a [usize])>;

impl CommState {
    /// Inlined, so that whatever a call site leaves out of its op costs nothing.
    #[inline(always)]
    pub fn begin<'a>(
        &'a self,
        lock: impl FnOnce() -> Guard<'a, BeginState>,
        op: &Op<'_>,
        group: Option<&GroupState>,
        caller: &'static Location<'static>,
    ) -> ActiveOp {
        let view = &self.view;
        let begin = op.issued_at.map_or_else(|| self.clock.ticks(), |ns| self.clock.ticks_in(ns));
        let mut begins = lock();
        let site = match op.site {
            Site::Caller => site_number(caller),
            Site::At(location) => site_number(location),
            Site::Interned(number) => number,
            Site::Nowhere => 0,
        };
        if site.max(op.algo).max(op.tag) > begins.names {
            begins.names = self.recorder.need_name(site.max(op.algo).max(op.tag));
        }
        let taken = begins.cursor.next(view.slots);
        // A receive without a slot has nowhere to keep what a later count would need.
        let counted = (!op.uncounted || (taken.is_none() && op.kind == OpKind::Recv)).then(|| {
            let bytes = op.kind.bytes(op.count, op.dtype, view.size());
            totals::count(|| self.store(), view, op.kind, bytes, [op.algo, site])
        });

        let position = &view.header.position;
        let in_order = op.flags & (OpArgs::UNMATCHED | OpArgs::PERSISTENT) == 0;
        // A peer outside the communicator has no count; such a call is recorded as number 0.
        let issued = match op.kind.is_p2p() {
            _ if !in_order => None,
            true => op.peer.and_then(|peer| self.transfers_with(peer, op.kind == OpKind::Recv)),
            false => Some(&position.collectives),
        };
        let start = op.op_count.filter(|_| op.flags & OpArgs::PERSISTENT != 0);
        let seq = issued.map_or(start.unwrap_or(0), Wire::get);
        let op_count = op.op_count.unwrap_or(seq);
        let supplied =
            op.sample_count.or_else(|| self.counter.as_ref().map(|counter| counter.load(Relaxed)));
        if let (Some(count), Some((_, 1))) = (supplied, taken) {
            self.first_supplied.get_or_init(|| count);
        }
        let (sample_count, chosen) = match counted {
            None => (0, false),
            Some(_) if in_order => {
                self.decide(&mut begins, op.kind, supplied.unwrap_or(op_count), group)
            }
            Some(counted) => {
                let count = supplied.or(op.op_count).unwrap_or(counted.row.ops.get() - 1);
                (count, self.samplers[0].should_trace(count))
            }
        };

        let counted = counted.filter(|_| !op.untraced);

        let args = OpArgs {
            what: OpArgs::what(op.kind, op.dtype, op.reduction, op.peer) | op.flags,
            labels: OpArgs::labels(op.algo, op.tag, site),
            count: op.count,
            stream: op.stream,
            timeout_ms: if op.timeout_ms == 0 { self.timeout_ms } else { op.timeout_ms },
            seq,
            op_count,
            begin,
            step: self.step.load(Relaxed),
            group: group.map_or(0, |group| group.number.into()),
            peer_sizes: op.sizes.map_or(0, |(send, recv)| self.push_peer_sizes(send, recv)),
        };
        let live = Live {
            state: NonNull::from(self),
            slot: None,
            ticket: 0,
            seq,
            begin,
            logged: None,
            flags: Flags::NONE,
        };
        let Some((slot, ticket)) = taken else {
            std::hint::cold_path();
            self.spare.fill(0, args.pack());
            issued.inspect(|issued| issued.publish(seq + 1));
            let (state, logged) =
                self.begin_without_slot(op.sizes, counted.filter(|_| chosen).map(|c| c.row));
            return ActiveOp(Some(Live { state, logged, ..live }));
        };
        slot.fill(ticket, args.pack());
        let mut live = Live { slot: Some(slot), ticket, ..live };
        position.head.publish(ticket);
        issued.inspect(|issued| issued.publish(seq + 1));
        let extras = self.extras.load(Relaxed);
        if !chosen && !op.force && extras == 0 {
            return ActiveOp(Some(live));
        }

        std::hint::cold_path();
        if let Some(counted) = counted.filter(|_| chosen || op.force || extras & extra::FORCED != 0)
        {
            live.flags = self.begin_trace(slot, counted, chosen, sample_count, op.sizes);
        }
        if extras & extra::LOGGED != 0 && !op.provisional {
            live.logged = self.log_op(slot, op.sizes);
        }
        drop(begins);
        if live.flags.has(Flags::TRACED) {
            live.hook(|hooks, op| hooks.op_begin(op));
        }
        ActiveOp(Some(live))
    }

    /// Gives a receive under MPI's rules what its message had, and only now counts and samples it.
    pub fn count_receive(&self, live: &mut Live, peer: Option<u32>, tag: u32, bytes: Option<u64>) {
        let Some(slot) = live.slot else { return };
        let mut args = OpArgs::unpack(slot.held_args());
        let size = args.dtype().unwrap_or(DType::U8).size() as u64;
        args.count = bytes.map_or(args.count, |bytes| bytes.div_ceil(size));
        args.stream = args.stream >> 32 << 32 | u64::from(tag);
        let [algo, _, site] = args.label_numbers();

        let mut begins = self.begins.lock();
        let wildcard = peer.filter(|_| args.has(OpArgs::UNMATCHED));
        let issued = wildcard.and_then(|peer| self.transfers_with(peer, true));
        if let Some(issued) = issued {
            let kept = args.what & u64::from(u32::MAX) & !OpArgs::UNMATCHED;
            args.what = kept | optional::pack(peer) << 32;
            (args.seq, args.op_count) = (issued.get(), issued.get());
        }
        slot.set_args(args.pack());
        issued.inspect(|issued| issued.publish(args.seq + 1));
        let bytes = args.count.saturating_mul(size);
        let counted = totals::count(|| self.store(), &self.view, OpKind::Recv, bytes, [algo, site]);
        let count = if args.has(OpArgs::UNMATCHED) { counted.row.ops.get() - 1 } else { args.seq };
        let (count, chosen) = self.decide(&mut begins, OpKind::Recv, count, None);
        if chosen || self.is_forced() {
            live.flags = self.begin_trace(slot, counted, chosen, count, None);
        }
        drop(begins);
        if live.flags.has(Flags::TRACED) {
            live.hook(|hooks, op| hooks.op_begin(op));
        }
    }

    /// Takes a cancelled op out of its order. Its number is free again unless a later op has taken
    /// the next.
    pub fn unnumber(&self, slot: &OpSlot) {
        let args = OpArgs::unpack(slot.held_args());
        let _begins = self.begins.lock();
        let receives = args.kind() == OpKind::Recv;
        let issued = match args.kind().is_p2p() {
            _ if args.has(OpArgs::UNMATCHED) => None,
            true => args.peer().and_then(|peer| self.transfers_with(peer, receives)),
            false => Some(&self.view.header.position.collectives),
        };
        issued.filter(|issued| issued.get() == args.seq + 1).inspect(|issued| issued.set(args.seq));
        slot.set_args(OpArgs { what: args.what | OpArgs::UNMATCHED, ..args }.pack());
    }

    /// The count that decides whether an op is traced, and the decision.
    #[inline(always)]
    fn decide(
        &self,
        begins: &mut BeginState,
        kind: OpKind,
        count: u64,
        group: Option<&GroupState>,
    ) -> (u64, bool) {
        let position = &self.view.header.position;
        if !kind.is_p2p() {
            position.collective_count.set(count);
            return (count, begins.memos[0].should_trace(&self.samplers[0], count));
        }
        position.p2p_count.set(position.p2p_count.get().max(count));
        let mut decide = || (count, begins.memos[1].should_trace(&self.samplers[1], count));
        match group {
            Some(group) => *group.decision.get_or_init(decide),
            None => decide(),
        }
    }

    #[inline(always)]
    fn begin_trace(
        &self,
        slot: &OpSlot,
        counted: Counted<'_>,
        chosen: bool,
        sample_count: u64,
        sizes: Sizes<'_>,
    ) -> Flags {
        if !self.reports.load(Relaxed) {
            return Flags::NONE;
        }
        if chosen { &counted.row.samples } else { &counted.row.forced }.add(1);
        let sum =
            |counts: &[usize]| counts.iter().fold(0, |sum: u64, &n| sum.saturating_add(n as u64));
        self.trace_of(slot).begin(counted, sample_count, sizes.map_or(0, |(_, recv)| sum(recv)));
        if chosen { Flags::TRACED } else { Flags::TRACED.and(Flags::FORCED) }
    }

    #[inline(never)]
    fn log_op(&self, slot: &OpSlot, sizes: Sizes<'_>) -> Option<Place> {
        self.recorder.call_log.as_ref()?.begin(
            self.serial,
            &OpArgs::unpack(slot.held_args()),
            sizes,
        )
    }

    /// Unfinished ops fill the ring. The pointer owns a reference count.
    #[cold]
    fn begin_without_slot(
        &self,
        sizes: Sizes<'_>,
        chosen: Option<&RowBlock>,
    ) -> (NonNull<Self>, Option<Place>) {
        self.view.header.position.unrecorded.add(1);
        if let Some(row) = chosen.filter(|_| self.reports.load(Relaxed)) {
            row.samples.add(1);
            row.dropped.fetch_add(1, Relaxed);
        }
        let shared = self.own.upgrade().and_then(|own| NonNull::new(Arc::into_raw(own).cast_mut()));
        (shared.expect("a communicator holds its state"), self.log_op(&self.spare, sizes))
    }

    #[cold]
    pub fn call_hooks(&self, args: &OpArgs, call: &dyn Fn(&dyn Hooks, &OpInfo<'_>)) {
        let op = OpInfo {
            library: &self.info.library,
            comm_id: self.info.id,
            rank: self.info.rank,
            kind: args.kind(),
            seq: args.seq,
            op_count: args.op_count,
        };
        self.recorder.hooks.call(&|hooks| call(hooks, &op));
    }
}
