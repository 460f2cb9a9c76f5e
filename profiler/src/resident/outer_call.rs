//! What an outer layer, such as PyTorch, knows of the call that this thread is making.
//!
//! The inner layer records the op, since it knows the timing, and takes the names from here. So
//! a call is one op.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use collscope_record::layout::Wire;

use crate::{CallSite, Communicator, Label, Op};

/// One call of the outer layer.
#[derive(Clone, Copy, Debug)]
pub struct OuterCall {
    /// Its name for the communicator.
    pub comm_name: Label,
    /// This rank's number in the whole job.
    pub global_rank: u32,
    /// How long the op may take, in place of the communicator's timeout.
    pub timeout: Option<Duration>,
    /// The user's line.
    pub site: Option<CallSite>,
    /// The region that the user has named.
    pub tag: Option<Label>,
}

/// Spares a process that has no outer layer the cost of a shared library's thread-local.
static IS_USED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static CURRENT: Cell<Option<OuterCall>> = const { Cell::new(None) };
}

/// The outer layer begins or ends a call on this thread.
pub fn set_outer_call(call: Option<OuterCall>) {
    IS_USED.store(true, Relaxed);
    CURRENT.set(call);
}

/// Whether [`within_outer_call`] may have anything to add.
#[inline(always)]
pub fn has_outer_layer() -> bool {
    IS_USED.load(Relaxed)
}

/// Adds to an op what this thread's outer call knows of it. The first names the communicator.
pub fn within_outer_call<'a>(comm: &Communicator, op: Op<'a>) -> Op<'a> {
    let (Some(call), Some(state)) = (CURRENT.get(), comm.state()) else { return op };
    let header = state.view.header;
    if header.global_rank.get() == 0 {
        comm.set_global_rank(call.global_rank);
        if state.info.name.is_none() {
            header.name.set(call.comm_name.as_str());
        }
    }
    let op = call.site.map_or(op, |site| op.call_site(site));
    let op = call.tag.map_or(op, |tag| op.tag(tag));
    call.timeout.map_or(op, |timeout| op.timeout(timeout))
}
