//! Pauses one thread for as long as it takes to copy its registers and stack.
//!
//! A process cannot trace its own threads, so a short-lived child does, which shares its memory.
//! The child sends no SIGCHLD and is invisible to the program's `wait`.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use super::{Registers, StackCopy};

const CHILD_STACK_BYTES: usize = 64 << 10;
/// A thread stops when it next has a processor. One that is stuck in the kernel never does.
const LOOKS: u32 = 2000;
const BETWEEN_LOOKS: Duration = Duration::from_micros(200);

struct Task<'a> {
    thread: libc::pid_t,
    copy: &'a mut StackCopy,
    refused: bool,
    registers: Option<Registers>,
}

/// `None` if ptrace is not allowed.
pub(super) fn and_copy(thread: u32, copy: &mut StackCopy) -> Option<Registers> {
    let mut task = Task { thread: thread as libc::pid_t, copy, refused: false, registers: None };
    run_child(&mut task);
    // By default Yama lets only ancestors trace. This lets in the process's own descendants.
    // SAFETY: these calls take numbers only.
    let allow = |pid: u32| unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(pid)) };
    if task.refused && allow(std::process::id()) == 0 {
        run_child(&mut task);
        allow(0);
    }
    task.registers
}

fn run_child(task: &mut Task<'_>) {
    extern "C" fn child(task: *mut c_void) -> c_int {
        // SAFETY: it is the task below, whose owner is suspended until this process ends.
        trace(unsafe { &mut *task.cast::<Task<'_>>() });
        0
    }
    let mut stack = vec![0u128; CHILD_STACK_BYTES / 16];
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::CLONE_UNTRACED;
    // SAFETY: the child has a stack of its own, and this thread's blocked signals. It only makes
    // system calls, and has ended when `clone` returns.
    unsafe {
        let top = stack.as_mut_ptr_range().end.cast();
        let pid = libc::clone(child, top, flags, std::ptr::from_mut(task).cast());
        if pid > 0 {
            libc::waitpid(pid, null_mut(), libc::__WALL);
        }
    }
}

/// Runs in the child, whose end lets the thread go on whatever happens here.
fn trace(task: &mut Task<'_>) {
    let (thread, none) = (task.thread, null_mut::<c_void>());
    // SAFETY: the kernel writes only to `status` and, within its size, to `raw`.
    unsafe {
        task.refused = libc::ptrace(libc::PTRACE_SEIZE, thread, none, none) != 0;
        if task.refused || libc::ptrace(libc::PTRACE_INTERRUPT, thread, none, none) != 0 {
            return;
        }
        let mut status = 0;
        let stopped = (0..LOOKS).any(|_| {
            std::thread::sleep(BETWEEN_LOOKS);
            libc::waitpid(thread, &mut status, libc::__WALL | libc::WNOHANG) != 0
        });
        if !stopped || !libc::WIFSTOPPED(status) {
            return;
        }
        let mut raw: libc::user_regs_struct = std::mem::zeroed();
        let mut into = libc::iovec { iov_base: (&raw mut raw).cast(), iov_len: size_of_val(&raw) };
        let general = libc::NT_PRSTATUS as usize;
        if libc::ptrace(libc::PTRACE_GETREGSET, thread, general, &raw mut into) == 0 {
            #[cfg(target_arch = "x86_64")]
            let [pc, sp, frame_pointer, link] = [raw.rip, raw.rsp, raw.rbp, 0];
            #[cfg(target_arch = "aarch64")]
            let [pc, sp, frame_pointer, link] = [raw.pc, raw.sp, raw.regs[29], raw.regs[30]];
            task.copy.fill(sp);
            task.registers = Some(Registers { pc, sp, frame_pointer, link });
        }
        // If a signal stopped the thread first, it is the program's.
        let signal = if status >> 16 == 0 { libc::WSTOPSIG(status) } else { 0 };
        libc::ptrace(libc::PTRACE_DETACH, thread, none, signal as usize);
    }
}
