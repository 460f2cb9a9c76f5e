//! What a process notes of itself when it is in trouble: its stacks, and why it ends.
//!
//! Both hold [`Names`], and write a frame as they do a call site.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::{Names, Wire};

/// The text and line of a [call site](super::parse_site).
pub type SiteName = (String, u32);

/// What a saved stack shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StackKind {
    /// The machine code of one of the process's threads.
    Native = 1,
    /// Python's main thread.
    PythonMain = 2,
    /// Another Python thread.
    PythonThread = 3,
    /// Python's main thread in a child process.
    PythonChild = 4,
}

/// One thread's stack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SavedStack {
    /// What it shows.
    pub kind: StackKind,
    /// The kernel's id of the thread, or 0.
    pub thread_id: u32,
    /// The thread's name.
    pub name: String,
    /// Innermost first.
    pub frames: Vec<SiteName>,
}

/// The latest stacks of a process.
///
/// ```text
/// when taken | ops begun by then | names: ("", kind) (thread's name, its id) frame ... ("", kind) ...
/// ```
///
/// The first word is nanoseconds since the Unix epoch, and 0 while the rest is being replaced.
#[derive(Clone, Copy)]
pub struct StackSection<'a>(&'a [AtomicU64]);

impl<'a> StackSection<'a> {
    /// The size that this release gives it.
    pub const WORDS: usize = (256 << 10) / 8;
    /// The words that tell how many more are in use.
    pub const HEAD_WORDS: usize = 3;

    /// `None` if the words are too few.
    pub fn new(words: &'a [AtomicU64]) -> Option<Self> {
        (words.len() >= Self::HEAD_WORDS).then_some(Self(words))
    }

    /// The words in use.
    pub fn used(self) -> &'a [AtomicU64] {
        &self.0[..(self.0[2].get() as usize).saturating_add(Self::HEAD_WORDS).min(self.0.len())]
    }

    /// The words that writing these stacks may touch.
    pub fn room_for(self, stacks: &[SavedStack]) -> &'a [AtomicU64] {
        let texts = stacks.iter().flat_map(|stack| {
            ["", &stack.name].into_iter().chain(stack.frames.iter().map(|(text, _)| &**text))
        });
        let words: usize = texts.map(|text| 1 + text.len().div_ceil(8)).sum();
        self.0.get(..Self::HEAD_WORDS + words).unwrap_or(self.0)
    }

    /// Replaces the stacks with as many of these as fit. Only one thread at a time may.
    pub fn write(self, taken_ns: u64, ops: u64, stacks: &[SavedStack]) {
        self.0[0].set(0);
        fence(Release);
        self.0[1].set(ops);
        let names = Names(&self.0[2..]);
        names.0[0].set(0);
        let push = |stack: &SavedStack| {
            names.push("", stack.kind as u32)
                && names.push(&stack.name, stack.thread_id)
                && stack
                    .frames
                    .iter()
                    .all(|(text, line)| text.is_empty() || names.push(text, *line))
        };
        let _all_fit = stacks.iter().all(push);
        self.0[0].publish(taken_ns);
    }

    /// The arguments of the last [`write`](Self::write), unless one is under way.
    pub fn read(self) -> Option<(u64, u64, Vec<SavedStack>)> {
        use StackKind::{Native, PythonChild, PythonMain, PythonThread};
        let (taken_ns, ops) = (self.0[0].observe(), self.0[1].get());
        let mut names = Names(&self.0[2..]).read().into_iter().peekable();
        let mut stacks = Vec::new();
        while let (Some((_, code)), Some((name, thread_id))) = (names.next(), names.next()) {
            let frames = std::iter::from_fn(|| names.next_if(|(text, _)| !text.is_empty()));
            let frames = frames.map(|(text, line)| (text.to_string(), line)).collect();
            let kinds = [Native, PythonMain, PythonThread, PythonChild];
            if let Some(kind) = kinds.into_iter().find(|&kind| kind as u32 == code) {
                stacks.push(SavedStack { kind, thread_id, name: name.to_string(), frames });
            }
        }
        fence(Acquire);
        (taken_ns != 0 && self.0[0].get() == taken_ns).then_some((taken_ns, ops, stacks))
    }
}

/// The fatal signal, the uncaught exception and the exit code of a process.
///
/// ```text
/// signal | when it came | when the exception came | exit code | names: the exception's text, where it was raised
/// ```
#[derive(Clone, Copy)]
pub struct LastWords<'a>(&'a [AtomicU64]);

impl<'a> LastWords<'a> {
    /// The size that this release gives it.
    pub const WORDS: usize = 512;
    const MAX_TEXT_BYTES: usize = 2048;

    /// `None` if the words are too few.
    pub fn new(words: &'a [AtomicU64]) -> Option<Self> {
        (words.len() > 4).then_some(Self(words))
    }

    /// Notes a signal. A signal handler may call this.
    pub fn set_signal(self, signal: i32, unix_ns: u64) {
        self.0[1].set(unix_ns);
        self.0[0].publish(signal as u64);
    }

    /// The signal, and when it came.
    pub fn signal(self) -> Option<(i32, u64)> {
        let signal = i32::try_from(self.0[0].observe()).ok().filter(|&signal| signal != 0)?;
        Some((signal, self.0[1].get()))
    }

    /// Notes the code with which the process exits.
    pub fn set_exit_code(self, code: u8) {
        self.0[3].publish(code.into());
    }

    /// The exit code, unless it is 0.
    pub fn exit_code(self) -> Option<u8> {
        u8::try_from(self.0[3].observe()).ok().filter(|&code| code != 0)
    }

    /// Notes an exception, unless one has been.
    pub fn set_exception(self, text: &str, (site, line): &SiteName, unix_ns: u64) {
        if self.0[2].get() == 0 {
            let names = Names(&self.0[4..]);
            names.push(&text[..text.floor_char_boundary(Self::MAX_TEXT_BYTES)], 0);
            names.push(site, *line);
            self.0[2].publish(unix_ns);
        }
    }

    /// The exception's text, where it was raised, and when.
    pub fn exception(self) -> Option<(String, Option<SiteName>, u64)> {
        let unix_ns = Some(self.0[2].observe()).filter(|&ns| ns != 0)?;
        let mut names = Names(&self.0[4..]).read().into_iter();
        let text = names.next()?.0.to_string();
        let site = names.find(|(site, _)| !site.is_empty());
        Some((text, site.map(|(site, line)| (site.to_string(), line)), unix_ns))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(count: usize) -> Vec<AtomicU64> {
        (0..count).map(|_| AtomicU64::new(0)).collect()
    }

    fn stack(kind: StackKind, name: &str, depth: u32) -> SavedStack {
        let frames = (1..=depth).map(|line| ("train.py\0main".to_owned(), line)).collect();
        SavedStack { kind, thread_id: 7, name: name.to_owned(), frames }
    }

    #[test]
    fn later_stacks_replace_earlier_ones() {
        let words = words(200);
        let section = StackSection::new(&words).unwrap();
        assert_eq!(section.read(), None);
        section.write(1, 2, &[stack(StackKind::Native, "a", 20)]);
        let later = [stack(StackKind::PythonMain, "", 0), stack(StackKind::PythonChild, "b", 3)];
        section.write(3, 4, &later);
        assert_eq!(section.read(), Some((3, 4, later.to_vec())));
    }

    #[test]
    fn a_stack_that_does_not_fit_keeps_its_innermost_frames() {
        let words = words(16);
        let section = StackSection::new(&words).unwrap();
        section.write(1, 0, &[stack(StackKind::Native, "a", 20), stack(StackKind::Native, "b", 1)]);
        assert_eq!(section.read().unwrap().2, [stack(StackKind::Native, "a", 3)]);
    }

    #[test]
    fn the_first_exception_is_kept_however_long() {
        let words = words(LastWords::WORDS);
        let last = LastWords::new(&words).unwrap();
        let site = ("data.py\0read".to_owned(), 88);
        last.set_exception(&"é".repeat(9999), &site, 5);
        last.set_exception("later", &site, 6);
        assert_eq!(last.exception(), Some(("é".repeat(1024), Some(site), 5)));
    }
}
