//! What the handle of an op holds.

use std::ptr::NonNull;

use collscope_record::layout::{OpArgs, OpSlot};

use super::CommState;
use super::trace::Trace;
use crate::store::call_log::Place;
use crate::{Hooks, OpInfo, Phase};

/// A few words that stay in registers: all else is in the op's slot, or in the slot's [`Trace`].
///
/// A held slot keeps the communicator's state alive, since the watchdog lets go of it only when no
/// slot is held. An op without a slot owns a reference count instead.
#[derive(Clone, Copy)]
pub(crate) struct Live {
    pub state: NonNull<CommState>,
    pub slot: Option<&'static OpSlot>,
    pub ticket: u64,
    pub seq: u64,
    pub begin: u64,
    pub logged: Option<Place>,
    pub flags: Flags,
}

// SAFETY: `CommState` is `Sync`, and lives as long as the handle, as explained above.
unsafe impl Send for Live {}
// SAFETY: as for `Send`.
unsafe impl Sync for Live {}

/// The lowest three bits are the open phases.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Flags(u64);

impl Flags {
    pub const NONE: Self = Self(0);
    /// Only an op with a slot is.
    pub const TRACED: Self = Self(1 << 3);
    /// Traced although the rule did not choose it.
    pub const FORCED: Self = Self(1 << 4);
    /// Its times will not be known.
    pub const UNTIMED: Self = Self(1 << 5);
    /// The phases in its `Trace` are its own.
    pub const PHASED: Self = Self(1 << 6);

    #[inline]
    pub fn inside(phase: Phase) -> Self {
        Self(1 << phase.code())
    }

    #[inline]
    pub fn latest_phase(self) -> Option<Phase> {
        Phase::from_code((self.0 & 7).checked_ilog2()? as u8)
    }

    #[inline]
    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }

    #[inline]
    pub fn and(self, flag: Self) -> Self {
        Self(self.0 | flag.0)
    }

    #[inline]
    pub fn without(self, flag: Self) -> Self {
        Self(self.0 & !flag.0)
    }
}

impl Live {
    /// Not to be used once the slot is let go.
    #[inline]
    pub fn state<'a>(&self) -> &'a CommState {
        // SAFETY: see the type's comment.
        unsafe { self.state.as_ref() }
    }

    #[inline]
    pub(super) fn trace<'a>(&self) -> Option<&'a Trace> {
        self.slot.filter(|_| self.flags.has(Flags::TRACED)).map(|slot| self.state().trace_of(slot))
    }

    #[inline(never)]
    pub(super) fn time_phase_start(self, phase: Phase) {
        let Some(trace) = self.trace() else { return };
        if !self.flags.has(Flags::PHASED) {
            trace.clear_phases();
        }
        self.hook(|hooks, op| hooks.phase_start(op, phase));
        trace.enter(phase, self.state().clock.ticks());
    }

    #[inline(never)]
    pub(super) fn time_phase_end(self, phase: Phase, at: Option<u64>) {
        let Some(trace) = self.trace() else { return };
        trace.leave(phase, at.unwrap_or_else(|| self.state().clock.ticks()));
        self.hook(|hooks, op| hooks.phase_end(op, phase));
    }

    /// Calls the hooks of a traced op.
    #[inline(always)]
    pub fn hook(&self, call: impl Fn(&dyn Hooks, &OpInfo<'_>)) {
        if let Some(slot) = self.slot.filter(|_| !self.state().recorder.hooks.is_empty()) {
            self.state().call_hooks(&OpArgs::unpack(slot.held_args()), &call);
        }
    }
}
