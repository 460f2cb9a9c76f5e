//! A call from the moment that it enters NCCL until NCCL reports its op.
//!
//! Usually that is microseconds, and the call is only noted here. But the first use of an algorithm
//! or a peer connects inside the call, which waits for the peers; a non-blocking communicator does
//! that after the call has returned; and for some kernels no op is ever reported. So the watchdog's
//! tick puts a call that stays open into the record, provisionally.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use collscope_profiler::{ActiveOp, Communicator, Label, Op, OpKind, WorkResult};

use crate::handle::{Handle, Tag};
use crate::names::TypeByte;

/// A call that is open for this long gets into the record.
const PATIENCE_NS: u64 = 100_000_000;

/// The process has captured a call in a graph. From then on NCCL may report any op late, behind
/// the replays that were launched before it, so an open call's place among the ops is not known.
static HAS_GRAPHS: AtomicBool = AtomicBool::new(false);

/// What the application passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Arguments {
    pub kind: OpKind,
    pub count: usize,
    pub dtype: TypeByte,
    pub root: u32,
    pub captured: bool,
}

impl Arguments {
    pub fn op(&self) -> Op<'static> {
        let op = Op::new(self.kind, self.count, self.dtype.dtype()).no_call_site();
        if self.kind.has_root() { op.peer(self.root) } else { op }
    }
}

/// A call for which no op has been reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OpenCall {
    pub arguments: Arguments,
    /// The application's group, or NCCL's own around a lone call.
    pub group: Handle,
    /// It is one of several that differ. NCCL orders those as it likes.
    pub has_siblings: bool,
}

impl OpenCall {
    /// Whether it is sure to be the communicator's next collective.
    fn is_next(&self) -> bool {
        !self.arguments.kind.is_p2p() && !self.has_siblings && !HAS_GRAPHS.load(Relaxed)
    }

    /// Whether its op would have been reported before the communicator's next call. A group of the
    /// application's is no proof of that, since NCCL reports the end of an inner one.
    pub fn is_overdue_at_next_call(&self) -> bool {
        self.is_next() && self.group.is(Tag::LoneCall)
    }
}

pub(crate) fn note_capture() {
    HAS_GRAPHS.store(true, Relaxed);
}

/// A communicator's open call. The calling thread fills it without a lock when it is empty, and
/// all other changes are made under the communicator's lock.
pub(crate) struct CallSlot {
    /// `1 | captured << 1 | has siblings << 2 | kind << 8 | type << 16 | root << 32`, or 0.
    what: AtomicU64,
    count: AtomicU64,
    group: AtomicU64,
    /// The group that began with a call on this communicator, while NCCL is launching it; else 0.
    launching: AtomicU64,
}

impl CallSlot {
    pub const fn new() -> Self {
        let [what, count, group, launching] = [const { AtomicU64::new(0) }; 4];
        Self { what, count, group, launching }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.what.load(Relaxed) == 0
    }

    #[inline(always)]
    pub fn set(&self, OpenCall { arguments, group, has_siblings }: OpenCall) {
        let Arguments { kind, count, dtype, root, captured } = arguments;
        self.count.store(count as u64, Relaxed);
        self.group.store(group.bits(), Relaxed);
        let flags = 1 | u64::from(captured) << 1 | u64::from(has_siblings) << 2;
        let names = u64::from(kind.code()) << 8 | u64::from(dtype.0) << 16;
        self.what.store(flags | names | u64::from(root) << 32, Release);
    }

    #[inline(always)]
    pub fn clear(&self) {
        self.what.store(0, Relaxed);
    }

    pub fn get(&self) -> Option<OpenCall> {
        let what = Some(self.what.load(Acquire)).filter(|&what| what != 0)?;
        let arguments = Arguments {
            kind: OpKind::from_code((what >> 8) as u8)?,
            count: self.count.load(Relaxed) as usize,
            dtype: TypeByte((what >> 16) as u8),
            root: (what >> 32) as u32,
            captured: what & 2 != 0,
        };
        let group = Handle::from_bits(self.group.load(Relaxed));
        Some(OpenCall { arguments, group, has_siblings: what & 4 != 0 })
    }

    /// A null handle says that the call has returned.
    #[inline(always)]
    pub fn set_launching(&self, group: Handle) {
        self.launching.store(group.bits(), Relaxed);
    }

    pub fn is_launching(&self, group: Handle) -> bool {
        group != Handle::NULL && self.launching.load(Relaxed) == group.bits()
    }
}

/// An open call that the tick has seen, and what stands for it in the record.
pub(crate) struct Provisional {
    since_ns: u64,
    /// The op, and whether the application was blocked in the call.
    recorded: Option<(ActiveOp, bool)>,
}

impl Provisional {
    pub fn new(now_ns: u64) -> Self {
        Self { since_ns: now_ns, recorded: None }
    }

    /// Records the call once it is old. Only one that blocks the application can time out: of
    /// another, nothing shows whether it is connecting or finished long ago.
    pub fn update(&mut self, call: &OpenCall, is_blocked: bool, recorder: &Communicator) {
        let is_old = recorder.profiler().now_ns().saturating_sub(self.since_ns) >= PATIENCE_NS;
        // A call that timed out returns when the communicator is aborted, and is still the evidence.
        if self.has_timed_out() && !call.arguments.captured {
            return;
        }
        if !is_old || self.recorded.as_ref().is_some_and(|recorded| recorded.1 == is_blocked) {
            return;
        }
        self.withdraw();
        if call.arguments.captured && !is_blocked {
            return;
        }
        let op = call.arguments.op().provisional().issued_at(self.since_ns);
        let op = if call.is_next() { op } else { op.unmatched() };
        let mut op = recorder.begin(if is_blocked { op.tag(Label::new("connecting")) } else { op });
        if !is_blocked {
            op.stop_watching();
        }
        self.recorded = Some((op, is_blocked));
    }

    pub fn has_timed_out(&self) -> bool {
        self.recorded.as_ref().is_some_and(|(op, _)| op.result() == Some(WorkResult::Timeout))
    }

    #[cold]
    pub fn withdraw(&mut self) {
        if let Some((op, _)) = self.recorded.take() {
            op.withdraw();
        }
    }

    /// Leaves it in the record for good.
    pub fn keep(self) {
        if let Some((op, _)) = self.recorded {
            op.abandon();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_comes_out_of_the_slot_as_it_went_in() {
        let (kind, dtype) = (OpKind::Broadcast, TypeByte(9));
        let arguments = Arguments { kind, count: usize::MAX, dtype, root: 70_000, captured: true };
        let group = Handle::new(Tag::UserGroup, 3, 0, 5);
        let (slot, call) = (CallSlot::new(), OpenCall { arguments, group, has_siblings: true });
        slot.set(call);
        assert_eq!(slot.get(), Some(call));
        slot.clear();
        assert_eq!(slot.get(), None);
    }
}
