//! Reporters and hooks.
//!
//! The profiler's own cannot be removed, and each of its reporters has a thread. C's come and go
//! with their communicators, so they are kept in two lists here, and each list is one of those.

use std::ffi::{c_char, c_void};
use std::process;
use std::sync::Once;

use collscope_profiler::resident::{self, guarded};
use collscope_profiler::{Hooks, OpInfo, Phase, Reporter, Sample, WorkResult};
use parking_lot::{Mutex, RecursiveRwLock};

use super::codes::*;
use super::comm::{CommKey, collscope_comm};
use super::ffi;
use super::samples::{collscope_sample, sample_for_c};

/// Receives samples in the order of their ends, on a background thread that all reporters share.
/// Ops never wait for it: if it falls more than `sample_capacity` samples behind, it misses some.
#[repr(C)]
pub struct collscope_reporter {
    /// `sizeof(collscope_reporter)`.
    pub struct_size: u32,
    pub user: *mut c_void,
    pub report: Option<unsafe extern "C" fn(user: *mut c_void, sample: *const collscope_sample)>,
    /// Called on `collscope_flush`, at exit, and before `destroy`.
    pub flush: Option<unsafe extern "C" fn(user: *mut c_void)>,
    /// Called once, when its communicator is destroyed or it could not be added.
    pub destroy: Option<unsafe extern "C" fn(user: *mut c_void)>,
}

/// The op that a hook is called for.
#[repr(C)]
pub struct collscope_op_info {
    /// `sizeof(collscope_op_info)`.
    pub struct_size: u32,
    pub rank: u32,
    pub comm_id: u64,
    pub library: *const c_char,
    pub kind: collscope_kind,
    /// See `collscope_op_seq`.
    pub seq: u64,
    /// The library's own count, else `seq`.
    pub op_count: u64,
}

/// Called for traced ops only, on the thread that holds the op, in the order in which the hooks
/// were added. A slow hook slows the op. A hook must not use the op that it is called for.
#[repr(C)]
pub struct collscope_hooks {
    /// `sizeof(collscope_hooks)`.
    pub struct_size: u32,
    pub user: *mut c_void,
    pub op_begin: Option<unsafe extern "C" fn(user: *mut c_void, op: *const collscope_op_info)>,
    pub phase_start: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            op: *const collscope_op_info,
            phase: collscope_phase,
        ),
    >,
    /// The op has left a phase, or ends inside it.
    pub phase_end: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            op: *const collscope_op_info,
            phase: collscope_phase,
        ),
    >,
    pub op_end: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            op: *const collscope_op_info,
            result: collscope_result,
        ),
    >,
    /// Called once, when its communicator is destroyed or it could not be added.
    pub destroy: Option<unsafe extern "C" fn(user: *mut c_void)>,
}

// SAFETY: the comments above say on which threads the callbacks run.
unsafe impl Send for collscope_reporter {}
// SAFETY: as for `Send`.
unsafe impl Sync for collscope_reporter {}
// SAFETY: likewise.
unsafe impl Send for collscope_hooks {}
// SAFETY: likewise.
unsafe impl Sync for collscope_hooks {}

/// Calls a callback if it is set.
macro_rules! call {
    ($callbacks:ident.$name:ident($($argument:expr),*)) => {
        if let Some(function) = $callbacks.$name {
            // SAFETY: the caller's own function, with its own pointer.
            unsafe { function($callbacks.user $(, $argument)*) }
        }
    };
}

impl Drop for collscope_reporter {
    fn drop(&mut self) {
        call!(self.destroy());
    }
}

impl Drop for collscope_hooks {
    fn drop(&mut self) {
        call!(self.destroy());
    }
}

struct Entry<T> {
    /// Its communicator's address and key; `None` for one that sees every op.
    comm: Option<(usize, CommKey)>,
    callbacks: T,
}

struct List<T> {
    entries: RecursiveRwLock<Vec<Entry<T>>>,
    added_to_profiler: Once,
}

impl<T> List<T> {
    fn new() -> Self {
        Self { entries: RecursiveRwLock::default(), added_to_profiler: Once::new() }
    }

    fn add(&self, comm: Option<&collscope_comm>, callbacks: T) {
        let comm = comm.map(|comm| (std::ptr::from_ref(comm).addr(), comm.key.clone()));
        self.entries.write().push(Entry { comm, callbacks });
    }

    fn each(&self, library: &str, id: u64, rank: u32, mut call: impl FnMut(&T)) {
        // A hook may begin another op.
        for entry in self.entries.read().iter() {
            if entry.comm.as_ref().is_none_or(|(_, key)| key.is(library, id, rank)) {
                call(&entry.callbacks);
            }
        }
    }

    fn has_any_of(&self, comm: usize) -> bool {
        self.entries.read().iter().any(|entry| entry.is_of(comm))
    }

    /// Waits for calls in progress.
    fn remove_those_of(&self, comm: usize) {
        let removed =
            Vec::from_iter(self.entries.write().extract_if(.., |entry| entry.is_of(comm)));
        // Their destructors run with the list unlocked.
        drop(removed);
    }
}

impl<T> Entry<T> {
    fn is_of(&self, comm: usize) -> bool {
        self.comm.as_ref().is_some_and(|&(address, _)| address == comm)
    }
}

struct Lists {
    reporters: List<collscope_reporter>,
    hooks: List<collscope_hooks>,
}

/// A forked child has a profiler of its own, and starts with none.
fn lists() -> &'static Lists {
    static LISTS: Mutex<Option<(u32, &'static Lists)>> = Mutex::new(None);
    let mut lists = LISTS.lock();
    lists.take_if(|(pid, _)| *pid != process::id());
    let fresh = || Box::leak(Box::new(Lists { reporters: List::new(), hooks: List::new() }));
    lists.get_or_insert_with(|| (process::id(), fresh())).1
}

impl Reporter for &'static List<collscope_reporter> {
    fn report(&mut self, sample: &Sample) {
        let mut for_c = None;
        self.each(&sample.library, sample.comm_id, sample.rank, |reporter| {
            let sample = for_c.get_or_insert_with(|| sample_for_c(sample));
            call!(reporter.report(sample));
        });
    }

    fn flush(&mut self) {
        for Entry { callbacks, .. } in self.entries.read().iter() {
            call!(callbacks.flush());
        }
    }
}

impl List<collscope_hooks> {
    fn run(&self, op: &OpInfo<'_>, call: impl Fn(&collscope_hooks, &collscope_op_info)) {
        let mut for_c = None;
        let describe = || collscope_op_info {
            struct_size: size_of::<collscope_op_info>() as u32,
            rank: op.rank,
            comm_id: op.comm_id,
            library: ffi::lasting(Some(op.library)),
            kind: op.kind.code(),
            seq: op.seq,
            op_count: op.op_count,
        };
        self.each(op.library, op.comm_id, op.rank, |hooks| {
            call(hooks, for_c.get_or_insert_with(describe));
        });
    }
}

impl Hooks for &'static List<collscope_hooks> {
    fn op_begin(&self, op: &OpInfo<'_>) {
        self.run(op, |hooks, op| call!(hooks.op_begin(op)));
    }

    fn phase_start(&self, op: &OpInfo<'_>, phase: Phase) {
        let phase = phase.code();
        self.run(op, |hooks, op| call!(hooks.phase_start(op, phase)));
    }

    fn phase_end(&self, op: &OpInfo<'_>, phase: Phase) {
        let phase = phase.code();
        self.run(op, |hooks, op| call!(hooks.phase_end(op, phase)));
    }

    fn op_end(&self, op: &OpInfo<'_>, result: WorkResult) {
        let result = result_code(result);
        self.run(op, |hooks, op| call!(hooks.op_end(op, result)));
    }
}

pub fn remove_those_of(comm: *const collscope_comm) {
    let Lists { reporters, hooks } = lists();
    if reporters.has_any_of(comm.addr()) {
        resident::profiler().flush_reporters();
        reporters.remove_those_of(comm.addr());
    }
    if hooks.has_any_of(comm.addr()) {
        hooks.remove_those_of(comm.addr());
    }
}

fn add_reporter(comm: Option<&collscope_comm>, reporter: collscope_reporter) {
    let list = &lists().reporters;
    list.add(comm, reporter);
    list.added_to_profiler.call_once(|| resident::profiler().add_reporter(list));
}

fn add_hooks(comm: Option<&collscope_comm>, hooks: collscope_hooks) {
    let list = &lists().hooks;
    list.add(comm, hooks);
    list.added_to_profiler.call_once(|| resident::profiler().add_hooks(list));
}

/// Adds a reporter for the communicator's samples, until it is destroyed. No callback may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_add_reporter(
    comm: *const collscope_comm,
    reporter: *const collscope_reporter,
) {
    // SAFETY: the header's rules.
    let given = || unsafe { comm.as_ref().zip(ffi::read_struct(reporter, "collscope_reporter")) };
    guarded(|| given().map(|(comm, reporter)| add_reporter(Some(comm), reporter)));
}

/// Adds hooks for the communicator's ops, until it is destroyed. No callback may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_add_hooks(
    comm: *const collscope_comm,
    hooks: *const collscope_hooks,
) {
    // SAFETY: the header's rules.
    let given = || unsafe { comm.as_ref().zip(ffi::read_struct(hooks, "collscope_hooks")) };
    guarded(|| given().map(|(comm, hooks)| add_hooks(Some(comm), hooks)));
}

/// Adds a reporter for the samples of every library in the process, MPI's and NCCL's included.
/// It is never removed, so its code and its `user` must last until the process has exited.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_add_reporter(reporter: *const collscope_reporter) {
    // SAFETY: the header's rules.
    let given = || unsafe { ffi::read_struct(reporter, "collscope_reporter") };
    guarded(|| given().map(|reporter| add_reporter(None, reporter)));
}

/// Adds hooks for the ops of every library in the process. They too are never removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_add_hooks(hooks: *const collscope_hooks) {
    // SAFETY: the header's rules.
    let given = || unsafe { ffi::read_struct(hooks, "collscope_hooks") };
    guarded(|| given().map(|hooks| add_hooks(None, hooks)));
}
