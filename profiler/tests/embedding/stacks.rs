//! The stacks that a process saves of itself.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use collscope_model::job::{Rank, Stacks, ThreadRole};
use collscope_profiler::{CommInfo, Profiler};
use collscope_record::control::Control;

use crate::support::*;

fn stacks_after_a_request(dir: &Path) -> Vec<Rank> {
    Control::update(dir, |control| control.request_dump(false)).unwrap();
    wait_until("it has dumped", || !files(dir, "dump").is_empty());
    load(dir).ranks().to_vec()
}

/// Whether the rank's own thread is inside a function, which must be short.
fn is_in(stacks: &Stacks, function: usize) -> bool {
    // SAFETY: all zeros is a valid `Dl_info`, and the call only writes to it.
    let base = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(function as *const _, &mut info);
        info.dli_fbase as usize
    };
    let (start, program) = ((function - base) as u64, std::env::current_exe().unwrap());
    let main = stacks.threads.iter().find(|stack| stack.role == ThreadRole::Main).unwrap();
    let mut addresses = main.frames.iter().filter_map(|frame| frame.address.as_ref());
    addresses
        .any(|at| Path::new(&*at.module) == program && (start..start + 96).contains(&at.offset))
}

#[inline(never)]
fn spin(until: &AtomicBool) {
    while !until.load(Relaxed) {}
}

#[inline(never)]
fn block(fd: i32) -> isize {
    // SAFETY: the buffer has the length given.
    std::hint::black_box(unsafe { libc::read(fd, [0u8].as_mut_ptr().cast(), 1) })
}

#[test]
fn each_rank_that_is_a_thread_gets_its_own_stack_and_is_not_interrupted() {
    use std::io::Write;
    use std::os::fd::AsRawFd;
    let dir = folder();
    let profiler = in_dir(dir.path(), &[]);
    let (stop, ready) = (AtomicBool::new(false), AtomicUsize::new(0));
    let (reader, mut writer) = std::io::pipe().unwrap();
    let join = |profiler: &Profiler, rank| {
        let comm = profiler.communicator(CommInfo::new("nccl", 1, rank, 2).global_rank(rank));
        let comm = comm.register();
        ready.fetch_add(1, Relaxed);
        comm
    };
    let (ranks, read) = std::thread::scope(|scope| {
        let blocked = scope.spawn(|| (join(&profiler, 0), block(reader.as_raw_fd())).1);
        scope.spawn(|| drop((join(&profiler, 1), spin(&stop))));
        wait_until("both have joined", || ready.load(Relaxed) == 2);
        std::thread::sleep(Duration::from_millis(50));
        let ranks = stacks_after_a_request(dir.path());
        stop.store(true, Relaxed);
        writer.write_all(b"x").unwrap();
        (ranks, blocked.join().unwrap())
    });
    assert_eq!(read, 1);
    assert!(is_in(ranks[0].stacks.as_ref().unwrap(), block as *const () as usize));
    assert!(is_in(ranks[1].stacks.as_ref().unwrap(), spin as *const () as usize));
}

#[test]
fn stacks_are_outdated_once_the_rank_issues_another_op() {
    let dir = folder();
    let own = comm(&in_dir(dir.path(), &[]));
    assert!(!stacks_after_a_request(dir.path())[0].stacks.as_ref().unwrap().outdated);
    run_ops(&own, 1);
    assert!(load(dir.path()).ranks()[0].stacks.as_ref().unwrap().outdated);
}

#[test]
fn an_overdue_op_saves_them_unless_the_setting_says_not() {
    for (setting, saved) in [("true", true), ("false", false)] {
        let dir = folder();
        let own = comm(&in_dir(dir.path(), &[("timeout", "10ms"), ("stacks", setting)]));
        let _op = own.begin(allreduce());
        wait_until("it has dumped", || !files(dir.path(), "dump").is_empty());
        assert_eq!(load(dir.path()).ranks()[0].stacks.is_some(), saved);
    }
}
