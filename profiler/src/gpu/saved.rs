//! Ops that the collector begins, some time after the library described them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use collscope_record::layout::Wire;

use crate::op::OwnedOp;
use crate::{ActiveOp, Communicator, Group, Op, OpKind};

pub(super) struct SavedOp {
    op: OwnedOp,
    group: Option<u32>,
    /// The library's op count and sample count. A captured op has none: they would never change.
    counts: Option<[Option<u64>; 2]>,
}

/// The group of the op that was begun last.
#[derive(Default)]
pub(super) struct OpenGroup(Option<(u32, u64, Group)>);

impl SavedOp {
    #[track_caller]
    pub fn captured(op: Op<'_>, group: Option<&Group>) -> Self {
        Self { op: OwnedOp::new(op), group: group.map(|group| group.state.number), counts: None }
    }

    #[track_caller]
    pub fn issued(comm: &Communicator, op: Op<'_>, group: Option<&Group>) -> Self {
        let counter = || Some(comm.state()?.counter.as_ref()?.load(Relaxed));
        Self {
            counts: Some([op.op_count, op.sample_count.or_else(counter)]),
            ..Self::captured(op, group)
        }
    }

    pub fn timeout(&self, comm: &Communicator) -> Duration {
        match self.op.get().timeout_ms {
            0 => comm.timeout(),
            ms => Duration::from_millis(ms),
        }
    }

    /// `position` rises through the ops of a group, so one that does not starts another replay.
    pub fn begin(
        &self,
        comm: &Communicator,
        at_ns: u64,
        position: u64,
        open: &mut OpenGroup,
    ) -> ActiveOp {
        let mut op = self.op.get().issued_at(at_ns);
        [op.op_count, op.sample_count] = self.counts.unwrap_or_else(|| [None, next_seq(comm, &op)]);
        let going_on = open
            .0
            .take()
            .filter(|(number, last, _)| self.group == Some(*number) && *last < position);
        let Some(number) = self.group else { return comm.begin(op) };
        let group = going_on.map_or_else(|| comm.profiler().group(), |(.., group)| group);
        open.0.insert((number, position, group)).2.begin(comm, op)
    }
}

fn next_seq(comm: &Communicator, op: &Op<'_>) -> Option<u64> {
    if !op.kind.is_p2p() {
        return Some(comm.next_seq());
    }
    let index = 2 * op.peer? as usize + usize::from(op.kind == OpKind::Recv);
    Some(comm.state()?.view.p2p.get(index)?.get())
}
