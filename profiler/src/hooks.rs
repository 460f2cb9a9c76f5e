//! Callbacks on the op's own thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::say::warning;
use crate::{OpKind, Phase, WorkResult};

/// The op that a hook is called for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct OpInfo<'a> {
    /// The library that owns its communicator.
    pub library: &'a str,
    /// The communicator's id.
    pub comm_id: u64,
    /// This rank's place in it.
    pub rank: u32,
    /// What the op does.
    pub kind: OpKind,
    /// Its position: see [`ActiveOp::seq`](crate::ActiveOp::seq).
    pub seq: u64,
    /// The library's own op count, else `seq`.
    pub op_count: u64,
}

/// Called for traced ops only, on the thread that holds the op, so a slow hook slows the op.
/// Hooks that panic are never called again.
#[allow(unused_variables)]
pub trait Hooks: Send + Sync + 'static {
    /// The op has begun.
    fn op_begin(&self, op: &OpInfo<'_>) {}
    /// The op enters a phase.
    fn phase_start(&self, op: &OpInfo<'_>, phase: Phase) {}
    /// The op has left a phase, or ends inside it.
    fn phase_end(&self, op: &OpInfo<'_>, phase: Phase) {}
    /// The op has ended.
    fn op_end(&self, op: &OpInfo<'_>, result: WorkResult) {}
}

#[derive(Default)]
pub(crate) struct HookList(Vec<(Box<dyn Hooks>, AtomicBool)>);

impl HookList {
    pub fn push(&mut self, hooks: Box<dyn Hooks>) {
        self.0.push((hooks, AtomicBool::new(false)));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn call(&self, hook: &dyn Fn(&dyn Hooks)) {
        for (hooks, broken) in self.0.iter().filter(|(_, broken)| !broken.load(Relaxed)) {
            if catch_unwind(AssertUnwindSafe(|| hook(&**hooks))).is_err()
                && !broken.swap(true, Relaxed)
            {
                warning!("a hook panicked; its hooks are now off");
            }
        }
    }
}
