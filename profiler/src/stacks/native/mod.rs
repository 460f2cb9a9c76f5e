//! The native stacks of this process's threads.
//!
//! No signal is sent to them, since that would cut a `sleep` short. The kernel tells where a
//! blocked thread is; one that runs is paused with ptrace, where that is allowed.

mod modules;
mod pause;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use collscope_record::layout::{SavedStack, SiteName, StackKind, name_address};
use framehop::{CacheNative, MayAllocateDuringUnwind, UnwindRegsNative, Unwinder, UnwinderNative};

use super::{MAX_FRAMES, Reason, Registers};
pub use modules::LoadedFile;
use modules::Module;

const STACK_BYTES: usize = 1 << 20;

/// `interpreted` says that an interpreter's frames tell most, so a blocked thread is never paused.
pub(super) fn stacks(
    mut threads: BTreeSet<u32>,
    reason: Reason,
    interpreted: bool,
) -> Vec<SavedStack> {
    let Some(mut copy) = StackCopy::new() else { return Vec::new() };
    if let Reason::Crash(thread, _) = reason {
        threads.insert(thread);
    }
    let take = |thread_id: u32| {
        let name = fs::read_to_string(format!("/proc/self/task/{thread_id}/comm")).ok()?;
        let known = match reason {
            Reason::Crash(thread, registers) if thread == thread_id => Some(registers),
            _ => blocked_at(thread_id),
        };
        let mut unwound = known.map(|registers| {
            copy.fill(registers.sp);
            unwind(registers, &copy)
        });
        if unwound.as_ref().is_none_or(|(_, whole)| !whole && !interpreted)
            && let Some(registers) = pause::and_copy(thread_id, &mut copy)
        {
            let again = unwind(registers, &copy);
            unwound = unwound.filter(|_| matches!(reason, Reason::Crash(..))).or(Some(again));
        }
        let name = name.trim_end().to_owned();
        Some(SavedStack { kind: StackKind::Native, thread_id, name, frames: unwound?.0 })
    };
    threads.into_iter().filter_map(take).collect()
}

/// Where a thread is, unless it runs. The kernel does not tell the frame pointer.
fn blocked_at(thread: u32) -> Option<Registers> {
    let text = fs::read_to_string(format!("/proc/self/task/{thread}/syscall")).ok()?;
    let mut last = text.split_whitespace().rev().map(|word| hex(word.strip_prefix("0x")?));
    let (pc, sp) = (last.next()??, last.next()??);
    // A frame that needs it fails to unwind. With 0 it would pass for the outermost.
    Some(Registers { pc, sp, frame_pointer: 1, link: 0 })
}

fn hex(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits, 16).ok()
}

/// The used part of one thread's stack.
struct StackCopy {
    memory: File,
    mappings: Vec<Range<u64>>,
    start: u64,
    length: usize,
    bytes: Vec<u8>,
}

impl StackCopy {
    fn new() -> Option<Self> {
        let maps = fs::read("/proc/self/maps").ok()?;
        let maps = String::from_utf8_lossy(&maps);
        let ranges = maps.lines().filter_map(|line| line.split(' ').next()?.split_once('-'));
        let mappings = ranges.filter_map(|(start, end)| Some(hex(start)?..hex(end)?)).collect();
        let memory = File::open("/proc/self/mem").ok()?;
        Some(Self { memory, mappings, start: 0, length: 0, bytes: vec![0; STACK_BYTES] })
    }

    /// Copies from a stack pointer to the end of its stack. It does not allocate.
    fn fill(&mut self, sp: u64) {
        let end = self.mappings.iter().find(|range| range.contains(&sp)).map_or(sp, |own| own.end);
        let wanted = ((end - sp) as usize).min(STACK_BYTES);
        self.start = sp;
        self.length = self.memory.read_at(&mut self.bytes[..wanted], sp).unwrap_or(0);
    }

    fn word(&self, address: u64) -> Option<u64> {
        let rest = self.bytes[..self.length].get(address.checked_sub(self.start)? as usize..)?;
        rest.first_chunk().map(|&bytes| u64::from_ne_bytes(bytes))
    }
}

/// The frames, and whether they reach the start of the thread.
fn unwind(from: Registers, stack: &StackCopy) -> (Vec<SiteName>, bool) {
    #[cfg(target_arch = "x86_64")]
    let registers = UnwindRegsNative::new(from.pc, from.sp, from.frame_pointer);
    #[cfg(target_arch = "aarch64")]
    let registers = UnwindRegsNative::new(from.link, from.sp, from.frame_pointer);
    modules::while_loaded(|modules: &[Module<'_>]| {
        let mut unwinder = UnwinderNative::<&[u8], MayAllocateDuringUnwind>::new();
        modules.iter().for_each(|module| unwinder.add_module(module.for_unwinding()));
        let mut cache = CacheNative::<MayAllocateDuringUnwind>::new();
        let mut read = |address| stack.word(address).ok_or(());
        let mut steps = unwinder.iter_frames(from.pc, registers, &mut cache, &mut read);
        let mut frames = Vec::new();
        while frames.len() < MAX_FRAMES {
            let address = match steps.next() {
                // All are stored as return addresses are: just past their instruction.
                Ok(Some(address)) => address.address_for_lookup() + 1,
                end => return (frames, end.is_ok()),
            };
            // Code that is in no file was generated, or the stack is not what it seems.
            let Some(found) = modules.iter().find_map(|module| module.locate(address)) else {
                return (frames, false);
            };
            frames.push(name_address(&found));
        }
        (frames, true)
    })
    .unwrap_or_default()
}
