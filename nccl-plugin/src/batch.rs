//! Ops that were issued together.
//!
//! From v5 a batch is the application's `ncclGroupStart` to `ncclGroupEnd`, which may span
//! communicators. Where that is unknown (v4, graph replays, all-to-all), it is one kernel launch.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use collscope_profiler::{ActiveOp, Communicator, Group, Op};
use parking_lot::Mutex;

use crate::handle::{Handle, Tag};

/// A thread has one batch open at a time. Beyond this many the oldest is ended: its stop was
/// lost, or came before its ops.
const MAX_OPEN: usize = 64;

struct Batches {
    open: Mutex<Vec<(Handle, Group)>>,
    /// The length of `open`, so that a lone collective's stop takes no lock.
    count: AtomicUsize,
}

static USER_GROUPS: Batches = Batches::new();
static LAUNCHES: Batches = Batches::new();

impl Batches {
    const fn new() -> Self {
        Self { open: Mutex::new(Vec::new()), count: AtomicUsize::new(0) }
    }

    #[inline]
    fn of(batch: Handle) -> Option<&'static Self> {
        let launches = batch.is(Tag::Launch).then_some(&LAUNCHES);
        launches.or(batch.is(Tag::UserGroup).then_some(&USER_GROUPS))
    }

    #[inline(never)]
    fn begin(&self, batch: Handle, comm: &Communicator, op: &Op<'_>) -> ActiveOp {
        let mut open = self.open.lock();
        let index = open.iter().rposition(|(handle, _)| *handle == batch).unwrap_or_else(|| {
            if open.len() == MAX_OPEN {
                drop(open.remove(0));
            }
            open.push((batch, comm.profiler().group()));
            self.count.store(open.len(), Relaxed);
            open.len() - 1
        });
        open[index].1.begin(comm, *op)
    }
}

/// The handle of a new group of the application's.
pub(crate) fn user_group(cell: usize) -> Handle {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    Handle::new(Tag::UserGroup, cell, 0, NEXT.fetch_add(1, Relaxed))
}

/// Begins an op, as part of `batch` if that is one.
#[inline(always)]
pub(crate) fn begin(batch: Handle, comm: &Communicator, op: &Op<'_>) -> ActiveOp {
    match Batches::of(batch) {
        Some(batches) => batches.begin(batch, comm, op),
        None => comm.begin(*op),
    }
}

#[inline(always)]
pub(crate) fn may_be_open(batch: Handle) -> bool {
    Batches::of(batch).is_some_and(|batches| batches.count.load(Relaxed) > 0)
}

/// Ends `batch`, if that is an open one.
pub(crate) fn end(batch: Handle) {
    if let Some(batches) = Batches::of(batch) {
        let mut open = batches.open.lock();
        open.retain(|(handle, _)| *handle != batch);
        batches.count.store(open.len(), Relaxed);
    }
}
