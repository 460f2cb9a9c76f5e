//! Ops under MPI's rules, for the MPI wrappers alone. None of this is promised.
//!
//! A nonblocking op is *queued* while it is merely posted, and *running* while a thread waits for
//! it. Only a running op can time out. A receive is counted and sampled once its message is known.

use collscope_record::layout::{OpArgs, Polled};

use super::ending::End;
use crate::clock::Clock;
use crate::{ActiveOp, Op, OpKind, WorkResult};

/// A rank that tests a request less often than this is at work, not polling.
const LONGEST_POLL_GAP_NS: u64 = 5_000_000_000;

/// A reading of the profiler's clock, which several ops can share.
#[derive(Clone, Copy, Debug)]
pub struct Moment(u64);

impl Moment {
    /// Reads the clock.
    #[inline]
    pub fn now() -> Self {
        Self(Clock::get().ticks())
    }
}

/// How a thread waits for a nonblocking op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiting {
    /// It is blocked until the op completes.
    Blocked,
    /// It is blocked until any one of several ops completes.
    ForAny,
    /// It asks whether the op has completed.
    Polling,
}

impl Op<'_> {
    /// MPI's rules hold, and the thread with this number makes the call.
    #[doc(hidden)]
    #[inline]
    pub fn mpi(self, thread: u32) -> Self {
        let flags = self.flags | OpArgs::MPI;
        let uncounted = self.uncounted || self.kind == OpKind::Recv;
        Self { flags, uncounted, stream: self.stream | u64::from(thread) << 32, ..self }
    }

    /// The tag of its message; `None` for any.
    #[doc(hidden)]
    #[inline]
    pub fn message_tag(self, tag: Option<u32>) -> Self {
        let stream = self.stream | u64::from(tag.unwrap_or(OpArgs::ANY_TAG));
        Self { flags: self.flags | OpArgs::HAS_TAG, stream, ..self }
    }

    /// The call returns at once, and the program waits for the op later.
    #[doc(hidden)]
    #[inline]
    pub fn nonblocking(self) -> Self {
        Self { flags: self.flags | OpArgs::NONBLOCKING, ..self }
    }

    /// Its count may differ from its peers'.
    #[doc(hidden)]
    #[inline]
    pub fn uneven(self) -> Self {
        Self { flags: self.flags | OpArgs::UNEVEN, ..self }
    }

    /// It is a start of the persistent collective that collective number `set_up` made.
    #[doc(hidden)]
    #[inline]
    pub fn persistent(self, set_up: u64, start: u64) -> Self {
        let stream = self.stream | u64::from(set_up as u32);
        Self { flags: self.flags | OpArgs::PERSISTENT, stream, op_count: Some(start), ..self }
    }

    /// It is recorded and watched, but is no part of the profile.
    #[doc(hidden)]
    #[inline]
    pub fn uncounted(self) -> Self {
        Self { uncounted: true, ..self }
    }

    /// It starts or ends the library, so it is uncounted, and its time is no part of the job's.
    #[doc(hidden)]
    #[inline]
    pub fn setup(self) -> Self {
        Self { flags: self.flags | OpArgs::SETUP, uncounted: true, ..self }
    }
}

impl ActiveOp {
    /// A thread waits for it from now on.
    #[doc(hidden)]
    #[inline]
    pub fn wait(&mut self, how: Waiting, now: Moment) {
        let Some(live) = self.live() else { return };
        let Some(slot) = live.slot else { return };
        let goes_on = |last: u64| {
            live.state().clock.scale.ns(now.0.saturating_sub(last)) < LONGEST_POLL_GAP_NS
        };
        let (since, polled) = match (how, slot.polled()) {
            (Waiting::Blocked, _) => (now.0, Polled::No),
            (Waiting::ForAny, _) => (now.0, Polled::BlockedOnAny),
            (Waiting::Polling, Polled::At(last)) if slot.started() != 0 && goes_on(last) => {
                (slot.started(), Polled::At(now.0))
            }
            (Waiting::Polling, _) => (now.0, Polled::At(now.0)),
        };
        slot.set_polled(polled);
        slot.set_started(since);
    }

    /// The wait is over, and the op is not.
    #[doc(hidden)]
    #[inline]
    pub fn stop_waiting(&mut self) {
        self.live().and_then(|live| live.slot).inspect(|slot| slot.set_started(0));
    }

    /// This receive got a message. `bytes` is `None` if its size is not known.
    #[doc(hidden)]
    #[inline]
    pub fn received(&mut self, peer: Option<u32>, tag: u32, bytes: Option<u64>) {
        if let Some(live) = self.live() {
            live.state().count_receive(live, peer, tag, bytes);
        }
    }

    /// Ends it after a wait that began at `since`, or else at its begin. The wait ended `sharers`
    /// ops, so only that part of it counts for this one in the profile.
    #[doc(hidden)]
    #[inline]
    pub fn finish_wait(self, since: Option<Moment>, now: Moment, sharers: u32) {
        let Some(live) = self.into_live() else { return };
        live.slot.zip(since).inspect(|(slot, since)| slot.set_started(since.0));
        if !live.plain_slot().is_some_and(|slot| slot.succeed(live.ticket, now.0)) {
            live.end_at_moment(now.0, &End { sharers, ..End::new(WorkResult::Success) });
        }
    }

    /// Ends a transfer that was cancelled, so that it pairs with nothing.
    #[doc(hidden)]
    pub fn cancel(mut self) {
        if let Some(live) = self.live() {
            live.slot.inspect(|slot| live.state().unnumber(slot));
        }
        self.finish_wait(Some(Moment::now()), Moment::now(), 1);
    }
}
