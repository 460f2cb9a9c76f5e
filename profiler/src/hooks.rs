//! Callbacks on the op's own thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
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

/// A list that only grows, so that ops read it without a lock.
#[derive(Default)]
pub(crate) struct HookList(OnceLock<Box<Entry>>);

struct Entry {
    hooks: Box<dyn Hooks>,
    broken: AtomicBool,
    rest: HookList,
}

impl HookList {
    pub fn push(&self, hooks: Box<dyn Hooks>) {
        let mut new = Some(Entry { hooks, broken: AtomicBool::new(false), rest: Self::default() });
        let mut list = self;
        while new.is_some() {
            list = &list.0.get_or_init(|| Box::new(new.take().expect("checked above"))).rest;
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.get().is_none()
    }

    pub fn call(&self, hook: &dyn Fn(&dyn Hooks)) {
        let entries = std::iter::successors(self.0.get(), |entry| entry.rest.0.get());
        for entry in entries.filter(|entry| !entry.broken.load(Relaxed)) {
            if catch_unwind(AssertUnwindSafe(|| hook(&*entry.hooks))).is_err()
                && !entry.broken.swap(true, Relaxed)
            {
                warning!("a hook panicked; its hooks are now off");
            }
        }
    }
}
