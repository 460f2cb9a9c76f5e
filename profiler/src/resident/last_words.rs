//! Keeps in the record the fatal signal, the uncaught exception or the exit code that ends the process.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use collscope_record::layout::{LastWords, Section, name_source_line};
use collscope_record::reader::unix_now_ns;

use crate::Profiler;
use crate::shared::Shared;
use crate::stacks::Registers;

const FATAL: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT, libc::SIGTERM];
/// How long a dying thread waits for its stack to be saved. It may hold a lock that this needs.
const PATIENCE: Duration = Duration::from_secs(2);

struct Listener {
    pid: u32,
    shared: Arc<Shared>,
    words: LastWords<'static>,
    heard: AtomicBool,
}

static LISTENER: AtomicPtr<Listener> = AtomicPtr::new(std::ptr::null_mut());
static EARLIER: OnceLock<[libc::sigaction; FATAL.len()]> = OnceLock::new();

fn listener() -> Option<&'static Listener> {
    // SAFETY: it is null or a leaked box, which is only ever shared.
    unsafe { LISTENER.load(Acquire).as_ref() }.filter(|own| own.pid == std::process::id())
}

/// From now on a fatal signal is noted, with the stacks, before it takes its course.
pub fn keep_last_words(profiler: &Profiler) {
    let Some(shared) = profiler.shared().filter(|_| listener().is_none()).cloned() else { return };
    let section = shared.recorder.store.add_section(Section::LastWords, LastWords::WORDS);
    let Some(words) = section.and_then(LastWords::new) else { return };
    let own = Listener { pid: std::process::id(), shared, words, heard: AtomicBool::new(false) };
    LISTENER.store(Box::into_raw(Box::new(own)), Release);
    let earlier = FATAL.map(action);
    if EARLIER.set(earlier).is_err() {
        return;
    }
    #[cfg(target_env = "gnu")]
    keep_exit_code();
    // A program that handles SIGTERM may go on for long, and must hear of it at once.
    let is_fatal = |(signal, old): &(c_int, libc::sigaction)| {
        *signal != libc::SIGTERM || old.sa_sigaction == libc::SIG_DFL
    };
    for (signal, mut ours) in FATAL.into_iter().zip(earlier).filter(is_fatal) {
        ours.sa_sigaction = on_signal as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        // SAFETY: the handler has the type that the flags announce, and is safe in a signal.
        unsafe { libc::sigaction(signal, &ours, std::ptr::null_mut()) };
    }
}

/// A launcher that kills the other ranks often reports their signal, and not this code.
#[cfg(target_env = "gnu")]
fn keep_exit_code() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn note(status: c_int, _: *mut c_void) {
        listener().inspect(|own| own.words.set_exit_code(status as u8));
    }
    // SAFETY: the handler does not unwind. It is later than the profiler's own, so it runs first.
    unsafe { on_exit(note, std::ptr::null_mut()) };
}

fn action(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeros is a valid action, and the call only writes to it.
    unsafe {
        let mut current = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current);
        current
    }
}

/// Notes the exception that ends the process, and where it was raised. Only the first is kept.
pub fn note_exception(text: &str, file: &str, line: u32, function: &str) {
    let Some(own) = listener() else { return };
    let function = Some(function).filter(|_| !file.is_empty());
    own.words.set_exception(text, &name_source_line(file, line, function), unix_now_ns());
    own.shared.files.publish_snapshot();
}

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // The program has since chosen to handle SIGTERM, and is only being polite to earlier handlers.
    if signal == libc::SIGTERM && action(signal).sa_sigaction != on_signal as *const () as usize {
        return;
    }
    // After a failed op, these two are how libraries and launchers give up.
    let is_sequel = [libc::SIGABRT, libc::SIGTERM].contains(&signal);
    let is_news = |own: &&Listener| !is_sequel || !own.shared.files.had_trouble.load(Relaxed);
    if let Some(own) = listener().filter(is_news).filter(|own| !own.heard.swap(true, Relaxed)) {
        // A launcher's time limit is no fault of the rank's, but the last chance to see where it is.
        if signal != libc::SIGTERM {
            own.words.set_signal(signal, unix_now_ns());
        }
        // SAFETY: the kernel passes the interrupted thread's context.
        let registers = unsafe { registers(&*context.cast()) };
        let thread = rustix::thread::gettid().as_raw_pid();
        let (crash, start) = (&own.shared.files.crash, Instant::now());
        if let Some(registers) = registers.filter(|_| own.shared.files.dir().is_some()) {
            let _ = crash.at.set((thread as u32, registers));
            while !crash.saved.load(Acquire) && start.elapsed() < PATIENCE {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }
    let earlier =
        FATAL.iter().zip(EARLIER.get().into_iter().flatten()).find(|old| *old.0 == signal);
    // SAFETY: the action was this signal's before, and the kernel passes a valid `info`.
    unsafe {
        libc::sigaction(
            signal,
            earlier.map_or(std::ptr::null(), |old| old.1),
            std::ptr::null_mut(),
        );
        // A fault comes again when its instruction does. A signal that was sent does not.
        if info.as_ref().is_none_or(|info| info.si_code <= 0) || signal == libc::SIGTERM {
            libc::raise(signal);
        }
    }
}

#[allow(unreachable_code, unused_variables)]
fn registers(context: &libc::ucontext_t) -> Option<Registers> {
    let saved = &context.uc_mcontext;
    #[cfg(target_arch = "x86_64")]
    {
        let [pc, sp, frame_pointer] =
            [libc::REG_RIP, libc::REG_RSP, libc::REG_RBP].map(|at| saved.gregs[at as usize] as u64);
        return Some(Registers { pc, sp, frame_pointer, link: 0 });
    }
    #[cfg(target_arch = "aarch64")]
    return Some(Registers {
        pc: saved.pc,
        sp: saved.sp,
        frame_pointer: saved.regs[29],
        link: saved.regs[30],
    });
    None
}
