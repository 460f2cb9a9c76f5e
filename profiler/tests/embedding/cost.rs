//! What the profiler must not do on the op's path, and what it may hold.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use collscope_profiler::{DType, Label, Op, Phase};

use crate::child::Child;
use crate::support::*;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it only counts, and leaves the rest to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn no_op_allocates_not_even_the_first_of_its_kind() {
    for settings in [[("sampling_weight", "1")], [("sampling_weight", "0")], [("call_log", "on")]] {
        let dir = folder();
        let profiler = in_dir(dir.path(), &settings);
        let (comm, algos) = (comm(&profiler), ["one", "two"].map(Label::new));
        let before = ALLOCATIONS.get();
        for n in 0..5000 {
            let mut op = comm.begin(Op::all_reduce(1 << (n % 21), DType::F32).algo(algos[n % 2]));
            op.started();
            op.start_phase(Phase::Data);
            op.waiting_on(1);
            op.finish();
            profiler.group().begin(&comm, Op::send(n, DType::U8, 2)).finish();
            comm.begin(Op::all_to_all_v(&[n; 4], &[1; 4], DType::U8)).finish();
        }
        assert_eq!(ALLOCATIONS.get(), before);
    }
}

#[test]
fn a_disabled_profiler_starts_no_thread() {
    let dir = folder();
    let child = Child::start("idle", dir.path(), &[("COLLSCOPE_ENABLE", "false")]);
    assert_eq!(std::fs::read_dir(format!("/proc/{}/task", child.pid())).unwrap().count(), 1);
}
