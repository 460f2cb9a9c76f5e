//! The ring of a communicator's latest ops.
//!
//! A slot belongs to its op from begin to end: the ring steps over a slot that is still held. So
//! an unfinished op is never overwritten, and an op's end never lands in another op's slot.
//! Readers take no lock; they read a slot's state before and after its contents.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Word, optional};
use collscope_model::{Phase, WorkResult};

/// A slot's first word: `ticket << 16 | flags << 8 | result + 1`. 0 while empty or being filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State(u64);

impl State {
    const RESULT: u64 = 0xff;
    const HELD: u64 = 1 << 8;

    /// The op's number among the slots tried, from 1. Slot `(ticket - 1) % capacity` holds it.
    #[inline]
    pub fn ticket(self) -> u64 {
        self.0 >> 16
    }

    /// Its result, once set.
    #[inline]
    pub fn result(self) -> Option<WorkResult> {
        let code = (self.0 & Self::RESULT).checked_sub(1)?;
        Some(WorkResult::from_code(code as u8).unwrap_or(WorkResult::Unknown))
    }

    /// Whether the op still has a handle.
    #[inline]
    pub fn is_held(self) -> bool {
        self.0 & Self::HELD != 0
    }

    /// Whether the op ended with all these flags.
    #[inline]
    pub fn has(self, ending: Ending) -> bool {
        self.0 & ending.0 == ending.0
    }

    #[inline]
    fn open(ticket: u64) -> u64 {
        ticket << 16 | Self::HELD
    }

    #[inline]
    fn result_bits(result: WorkResult) -> u64 {
        u64::from(result.code()) + 1
    }
}

/// Flags that say how an op let go of its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending(u64);

impl Ending {
    /// No flag.
    pub const NONE: Self = Self(0);
    /// The slot is never reused.
    pub const KEPT: Self = Self(1 << 9);
    /// The end time is set.
    pub const ENDED: Self = Self(1 << 10);
    /// The op did its work, in time or not.
    pub const COMPLETED: Self = Self(1 << 11);
    /// The end time is only when the host noticed. On an op that failed: it was refused.
    pub const OBSERVED: Self = Self(1 << 12);

    /// Both sets of flags.
    #[inline]
    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// How a thread waits for a nonblocking op that has started. Stored as 0, 1 or the ticks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    /// It is blocked until the op completes.
    No,
    /// It is blocked until any one of several ops completes.
    BlockedOnAny,
    /// It last asked about the op at these ticks.
    At(u64),
}

impl Polled {
    #[inline]
    fn pack(self) -> u64 {
        match self {
            Self::No => 0,
            Self::BlockedOnAny => 1,
            Self::At(ticks) => ticks,
        }
    }

    #[inline]
    fn unpack(word: u64) -> Self {
        match word {
            0 => Self::No,
            1 => Self::BlockedOnAny,
            ticks => Self::At(ticks),
        }
    }
}

/// One op.
///
/// ```text
/// state | progress | started | end | N words of arguments | polled
/// ```
///
/// `progress` is `error code << 32 | (phase + 1) << 24 | (awaited rank + 1)`. Times are ticks.
#[repr(C)]
pub struct Slot<W, const N: usize> {
    state: W,
    progress: W,
    started: W,
    end: W,
    args: [W; N],
    polled: W,
}

/// A slot's contents, all of one op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotCopy<const N: usize> {
    /// Its state.
    pub state: State,
    progress: u64,
    /// When it started to run, or 0.
    pub started: u64,
    /// When it ended, or 0.
    pub end: u64,
    /// Its arguments.
    pub args: [u64; N],
    /// Means nothing unless the op is nonblocking and has started.
    pub polled: Polled,
}

impl<const N: usize> SlotCopy<N> {
    /// The phase that it was last in.
    pub fn phase(&self) -> Option<Phase> {
        Phase::from_code(((self.progress >> 24) as u8).checked_sub(1)?)
    }

    /// The rank that it last waited for.
    pub fn waiting_on(&self) -> Option<u32> {
        optional::unpack(self.progress & 0xff_ffff)
    }

    /// The library's error code.
    pub fn error_code(&self) -> i32 {
        (self.progress >> 32) as i32
    }

    /// The slot's words.
    pub fn words(&self) -> impl Iterator<Item = u64> {
        let first = [self.state.0, self.progress, self.started, self.end];
        first.into_iter().chain(self.args).chain([self.polled.pack()])
    }
}

impl<W: Word, const N: usize> Slot<W, N> {
    /// An empty slot.
    pub fn new(zero: impl Fn() -> W) -> Self {
        let args = std::array::from_fn(|_| zero());
        Self { state: zero(), progress: zero(), started: zero(), end: zero(), args, polled: zero() }
    }

    /// Its state now.
    #[inline]
    pub fn state(&self) -> State {
        let state = self.state.load(Relaxed);
        W::fence(Acquire);
        State(state)
    }

    /// Its contents, unless it is empty or changed hands while it was read.
    pub fn read(&self) -> Option<SlotCopy<N>> {
        let state = self.state();
        if state.ticket() == 0 {
            return None;
        }
        let copy = SlotCopy {
            state,
            progress: self.progress.load(Relaxed),
            started: self.started.load(Relaxed),
            end: if state.has(Ending::ENDED) { self.end.load(Relaxed) } else { 0 },
            args: std::array::from_fn(|index| self.args[index].load(Relaxed)),
            polled: self.polled(),
        };
        W::fence(Acquire);
        (State(self.state.load(Relaxed)).ticket() == state.ticket()).then_some(copy)
    }

    /// Gives a slot that [`Cursor::next`] returned to a new op.
    #[inline(always)]
    pub fn fill(&self, ticket: u64, args: [u64; N]) {
        self.state.store(0, Relaxed);
        W::fence(Release);
        self.progress.store(0, Relaxed);
        self.started.store(0, Relaxed);
        for (word, value) in self.args.iter().zip(args) {
            word.store(value, Relaxed);
        }
        self.state.store(State::open(ticket), Release);
    }

    /// For the op's handle: its arguments.
    #[inline]
    pub fn held_args(&self) -> [u64; N] {
        std::array::from_fn(|index| self.args[index].load(Relaxed))
    }

    /// For the op's handle: replaces its arguments. The first word, which says what the others
    /// mean, goes last.
    #[inline]
    pub fn set_args(&self, args: [u64; N]) {
        self.args.iter().zip(args).rev().for_each(|(word, value)| word.store(value, Release));
    }

    /// How a thread waits for it.
    #[inline]
    pub fn polled(&self) -> Polled {
        Polled::unpack(self.polled.load(Relaxed))
    }

    /// For the op's handle: notes how a thread waits for it.
    #[inline]
    pub fn set_polled(&self, polled: Polled) {
        self.polled.store(polled.pack(), Relaxed);
    }

    /// For the op's handle: when it started to run, or 0.
    #[inline]
    pub fn started(&self) -> u64 {
        self.started.load(Relaxed)
    }

    /// For the op's handle: notes the phase that it is in.
    #[inline]
    pub fn set_phase(&self, phase: Option<Phase>) {
        self.set_progress(0xff << 24, phase.map_or(0, |phase| u64::from(phase.code()) + 1) << 24);
    }

    /// For the op's handle: notes the rank that it waits for.
    #[inline]
    pub fn set_waiting_on(&self, rank: Option<u32>) {
        self.set_progress(0xff_ffff, optional::pack(rank).min(0xff_ffff));
    }

    /// For the op's handle: notes the library's error code.
    pub fn set_error_code(&self, code: i32) {
        self.set_progress(u64::MAX << 32, u64::from(code as u32) << 32);
    }

    #[inline]
    fn set_progress(&self, mask: u64, bits: u64) {
        self.progress.store(self.progress.load(Relaxed) & !mask | bits, Relaxed);
    }

    /// For the op's handle: notes when it started to run.
    #[inline]
    pub fn set_started(&self, ticks: u64) {
        self.started.store(ticks, Relaxed);
    }

    /// For the op's handle: ends it as a success and lets go of the slot, in one step.
    /// False if it has a result already; the slot is then still held.
    #[inline]
    pub fn succeed(&self, ticket: u64, end: u64) -> bool {
        self.end.store(end, Relaxed);
        let flags = Ending::ENDED.and(Ending::COMPLETED).0;
        let done = ticket << 16 | flags | State::result_bits(WorkResult::Success);
        self.state.replace(State::open(ticket), done).is_ok()
    }

    /// For anyone: sets the op's result, unless it has one or has left the slot.
    /// The error is the result that it has, if it still holds the slot.
    #[inline]
    pub fn decide(&self, ticket: u64, result: WorkResult) -> Result<(), Option<WorkResult>> {
        let open = State::open(ticket);
        match self.state.replace(open, open | State::result_bits(result)).map_err(State) {
            Ok(_) => Ok(()),
            Err(state) => Err(state.result().filter(|_| state.ticket() == ticket)),
        }
    }

    /// For the op's handle: lets go of the slot once its result is set.
    #[inline]
    pub fn release(&self, end: u64, ending: Ending) {
        self.end.store(end, Relaxed);
        // Nobody else changes a state that has a result.
        self.state.store(self.state.load(Relaxed) & !State::HELD | ending.0, Release);
    }

    /// For the op's handle: lets go of the slot and leaves it empty.
    pub fn clear(&self) {
        self.state.store(0, Release);
    }

    /// For the op's handle: lets go of the slot and leaves the op in it, unfinished, for good.
    pub fn abandon(&self) {
        let mut state = self.state.load(Relaxed);
        while let Err(now) = self.state.replace(state, state & !State::HELD | Ending::KEPT.0) {
            state = now;
        }
    }

    #[inline]
    fn is_free(&self) -> bool {
        self.state.load(Acquire) & (State::HELD | Ending::KEPT.0) == 0
    }
}

/// Where the next op goes. Only one thread at a time begins ops.
#[derive(Debug, Default)]
pub struct Cursor {
    ticket: u64,
    index: usize,
    /// After a search finds the ring full, this many ops look at one slot only.
    skip_searches: u32,
}

impl Cursor {
    /// The next free slot and its ticket, or `None` if unfinished ops fill the ring.
    #[inline(always)]
    pub fn next<'a, W: Word, const N: usize>(
        &mut self,
        slots: &'a [Slot<W, N>],
    ) -> Option<(&'a Slot<W, N>, u64)> {
        let mut slot = &slots[self.index];
        if !slot.is_free() {
            slot = self.search(slots)?;
        }
        self.index = if self.index + 1 == slots.len() { 0 } else { self.index + 1 };
        self.ticket += 1;
        Some((slot, self.ticket))
    }

    #[cold]
    fn search<'a, W: Word, const N: usize>(
        &mut self,
        slots: &'a [Slot<W, N>],
    ) -> Option<&'a Slot<W, N>> {
        if self.skip_searches > 0 {
            self.skip_searches -= 1;
            return None;
        }
        let free = (1..slots.len()).find(|step| slots[(self.index + step) % slots.len()].is_free());
        let Some(step) = free else {
            self.skip_searches = (slots.len() / 32) as u32;
            return None;
        };
        self.index = (self.index + step) % slots.len();
        self.ticket += step as u64;
        Some(&slots[self.index])
    }
}
