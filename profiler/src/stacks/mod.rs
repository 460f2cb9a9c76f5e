//! Saves in the record where the process's threads are.
//!
//! All of it runs on a thread of the profiler's, and reads memory through the kernel, so a thread
//! that holds a lock, or changes its stack meanwhile, can neither block nor crash it.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod native;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub use native::LoadedFile;

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use collscope_record::layout::{
    CommHeader, Overlay, SavedStack, Section, StackKind, StackSection, Wire,
};
use collscope_record::reader::{ops_begun, unix_now_ns};
use parking_lot::Mutex;

use crate::recorder::Recorder;
use crate::say::warning;
use crate::threads::{ThreadGroup, catch};

/// How long a dump waits for the stacks. They are saved whenever they come.
const PATIENCE: Duration = Duration::from_secs(3);
const MAX_THREADS: usize = 256;
/// Of a deeper stack, the innermost frames are kept.
pub const MAX_FRAMES: usize = 128;

/// Gives the stacks of the interpreter that runs in this process.
pub(crate) static INTERPRETER: OnceLock<fn() -> Vec<SavedStack>> = OnceLock::new();

/// What unwinding starts from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub frame_pointer: u64,
    /// Only some processors have one.
    #[cfg_attr(not(target_arch = "aarch64"), expect(dead_code))]
    pub link: u64,
}

/// Why stacks are wanted.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Reason {
    /// Someone asked for a dump.
    Request,
    /// An op has failed or is overdue, here or on another rank.
    Trouble,
    /// This thread had a fatal signal with these registers.
    Crash(u32, Registers),
}

/// What a signal handler, which can do little itself, asks of the thread that tends the files.
#[derive(Default)]
pub(crate) struct Crash {
    /// The thread, and its registers.
    pub at: OnceLock<(u32, Registers)>,
    pub saved: AtomicBool,
}

pub(crate) struct StackTaker {
    recorder: Arc<Recorder>,
    enabled: bool,
    /// How many ops had begun when stacks were last taken for trouble. Locked while any are taken.
    troubled_at: Arc<Mutex<Option<u64>>>,
    is_too_late: Arc<AtomicBool>,
    threads: ThreadGroup,
}

impl StackTaker {
    pub fn new(recorder: Arc<Recorder>, enabled: bool) -> Self {
        let (troubled_at, is_too_late, threads) = Default::default();
        Self { recorder, enabled, troubled_at, is_too_late, threads }
    }

    /// The process has begun to shut the profiler down, and its stacks would show only that.
    pub fn stop(&self) {
        self.is_too_late.store(true, SeqCst);
    }

    pub fn take(&self, reason: Reason) {
        if !self.enabled {
            return;
        }
        let (recorder, troubled_at) = (self.recorder.clone(), self.troubled_at.clone());
        let is_too_late = self.is_too_late.clone();
        let (taking, taken) = mpsc::channel::<()>();
        self.threads.spawn("stacks", move || {
            let _taking = taking;
            let Some(mut troubled_at) = troubled_at.try_lock_for(PATIENCE) else { return };
            let ops = ops_begun(recorder.store.image());
            // Later failures follow from the first, and would show only how the job fell apart.
            if matches!(reason, Reason::Trouble) && troubled_at.replace(ops) == Some(ops) {
                return;
            }
            if let Err(panic) = catch(|| save(&recorder, reason, ops, &is_too_late)) {
                warning!("cannot take the stacks: {panic}");
            }
        });
        let _ = taken.recv_timeout(PATIENCE);
    }
}

fn save(recorder: &Recorder, reason: Reason, ops: u64, is_too_late: &AtomicBool) {
    let (store, taken_ns) = (&recorder.store, unix_now_ns());
    let mut stacks = INTERPRETER.get().map(|read| read()).unwrap_or_default();
    let mut threads = BTreeSet::from([std::process::id()]);
    if stacks.is_empty() {
        let comms = store.image().sections(Section::Comm);
        let makers =
            comms.filter_map(|(_, body)| Some(CommHeader::over(body)?.thread.get() as u32));
        threads.extend(makers.take(MAX_THREADS));
    }
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    stacks.extend(native::stacks(threads, reason, !stacks.is_empty()));
    if is_too_late.load(SeqCst) && !matches!(reason, Reason::Crash(..)) {
        return;
    }
    // What matters most comes first, in case they do not all fit.
    stacks.sort_by_key(|stack| {
        (stack.kind != StackKind::PythonMain, stack.kind != StackKind::Native)
    });

    let section = store.image().section(Section::Stacks).or_else(|| {
        let hole = StackSection::HEAD_WORDS..StackSection::WORDS;
        store.add_sparse_section(Section::Stacks, StackSection::WORDS, hole)
    });
    let has_room = |section: &StackSection<'_>| store.reserve(section.room_for(&stacks));
    match section.and_then(StackSection::new).filter(has_room) {
        Some(section) => section.write(taken_ns, ops, &stacks),
        None => warning!("the record has no room for the stacks; raise max_record_size"),
    }
}
