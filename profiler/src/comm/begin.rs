//! The begin of an op: the path that every op takes.

use std::panic::Location;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use collscope_trace::SizeClass;
use collscope_trace::layout::{OpArgs, OpSlot, RowBlock, Wire, row_index};

use super::CommState;
use crate::label::site_number;
use crate::op::{Flags, Live, Site};
use crate::store::totals;
use crate::{ActiveOp, Group, Op, OpKind};

impl CommState {
    #[inline(always)]
    pub fn begin(
        self: &Arc<Self>,
        op: &Op<'_>,
        group: Option<&Group>,
        caller: &'static Location<'static>,
    ) -> ActiveOp {
        let (recorder, view) = (&*self.recorder, &self.view);
        let position = &view.header.position;
        let begin = match op.issued_at {
            Some(ns) => recorder.clock.ticks_in(ns),
            None => recorder.clock.ticks(),
        };
        let site = match op.site {
            Site::Caller => site_number(caller),
            Site::At(location) => site_number(location),
            Site::Nowhere => 0,
        };
        recorder.need_name(site.max(op.algo).max(op.tag));
        let bytes = op.kind.bytes(op.count, op.dtype, view.size());
        let supplied =
            op.sample_count.or_else(|| self.counter.as_ref().map(|counter| counter.load(Relaxed)));
        let is_p2p = op.kind.is_p2p();
        // A peer outside the communicator has no count; such a call is recorded as number 0.
        let issued = match is_p2p {
            true => op.peer.and_then(|peer| {
                view.p2p.get(2 * peer as usize + usize::from(op.kind == OpKind::Recv))
            }),
            false => Some(&position.collectives),
        };

        let mut cursor = self.ring.lock();
        let seq = issued.map_or(0, Wire::get);
        let op_count = op.op_count.unwrap_or(seq);
        let args = OpArgs {
            what: OpArgs::what(op.kind, op.dtype, op.reduction, op.peer)
                | op.stream.map_or(0, |_| OpArgs::HAS_STREAM),
            labels: OpArgs::labels(op.algo, op.tag, site),
            count: op.count,
            stream: op.stream.unwrap_or(0),
            timeout_ms: if op.timeout_ms == 0 { self.timeout_ms } else { op.timeout_ms },
            seq,
            op_count,
            begin,
            step: self.step.load(Relaxed),
            group: group.map_or(0, |group| group.number.into()),
            peer_sizes: op.sizes.map_or(0, |(send, recv)| view.push_peer_sizes(send, recv)),
        };
        let taken = cursor.next(view.slots);
        match taken {
            Some((slot, ticket)) => {
                slot.fill(ticket, args.pack());
                position.head.publish(ticket);
            }
            None => position.unrecorded.add(1),
        }
        issued.inspect(|issued| issued.publish(seq + 1));
        let row = totals::row_of(
            || self.store(),
            &view.rows[row_index(op.kind, SizeClass::of(bytes))],
            op.algo,
        );
        row.ops.add(1);
        row.bytes.add(bytes);

        let count = supplied.unwrap_or(op_count);
        let (sample_count, chosen) = if is_p2p {
            position.p2p_count.set(position.p2p_count.get().max(count));
            let decide = || (count, self.samplers[1].should_trace(count));
            group.map_or_else(decide, |group| *group.decision.get_or_init(decide))
        } else {
            position.collective_count.set(count);
            (count, self.samplers[0].should_trace(count))
        };
        let wanted = chosen | op.force | self.is_forced();
        let (slot, ticket) = taken.unzip();
        let live = Live { state: NonNull::from(&**self), slot, ticket: ticket.unwrap_or(0), seq, begin, logged: None, flags: Flags::NONE };
        if !wanted && !self.logs && slot.is_some() {
            return ActiveOp(Some(live));
        }

        let mut flags = Flags::NONE;
        if wanted && self.reports.load(Relaxed) {
            flags = self.begin_trace(slot, row, chosen, [sample_count, bytes], op.sizes);
        }
        let logged = recorder.call_log.as_ref().and_then(|log| log.begin(self.serial, &{ args }, op.sizes));
        drop(cursor);
        let state = if slot.is_some() { live.state } else { self.share() };
        let live = Live { state, logged, flags, ..live };
        if flags.has(Flags::TRACED) {
            live.hook(|hooks, op| hooks.op_begin(op));
        }
        ActiveOp(Some(live))
    }

    #[inline(always)]
    fn begin_trace(
        &self,
        slot: Option<&OpSlot>,
        row: &RowBlock,
        chosen: bool,
        [sample_count, bytes]: [u64; 2],
        sizes: Option<(&[usize], &[usize])>,
    ) -> Flags {
        if chosen { &row.samples } else { &row.forced }.add(1);
        let Some(slot) = slot else {
            row.dropped.fetch_add(chosen.into(), Relaxed);
            return Flags::NONE;
        };
        let sum = |counts: &[usize]| counts.iter().fold(0, |sum: u64, &n| sum.saturating_add(n as u64));
        self.trace_of(slot).begin(row, sample_count, bytes, sizes.map_or(0, |(_, recv)| sum(recv)));
        if chosen { Flags::TRACED } else { Flags::TRACED.and(Flags::FORCED) }
    }

    /// A pointer that owns a reference count.
    #[cold]
    fn share(self: &Arc<Self>) -> NonNull<Self> {
        NonNull::new(Arc::into_raw(self.clone()).cast_mut()).expect("it came from an Arc")
    }

    #[cold]
    pub fn call_hooks(&self, args: &OpArgs, call: &dyn Fn(&dyn crate::Hooks, &crate::OpInfo<'_>)) {
        let op = crate::OpInfo {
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
