//! What an op's thread hands to the collector, and the pools that it draws on.

use std::collections::VecDeque;

use collscope_model::WorkResult;

use super::GpuError;
use super::driver::Event;
use super::log::SLOTS;
use super::saved::SavedOp;
use crate::ActiveOp;

/// The events around a sampled op.
pub(super) struct Pair {
    pub start: Event,
    pub stop: Event,
}

/// How an op's end becomes known.
#[derive(Clone, Copy)]
pub(super) enum Signal {
    /// Its slot's mark takes this value.
    Mark(u32),
    /// The library's [`Progress`](super::Progress) reaches this ticket.
    Ticket(u64),
    /// It does not: nothing was launched, or the driver refused the mark.
    Never,
}

/// Why an op did not succeed.
#[derive(Clone)]
pub enum Verdict {
    /// With this result, code and message.
    Failed(WorkResult, i32, String),
    /// The library refused its arguments, which leaves the communicator usable.
    Refused(i32),
}

impl Verdict {
    pub(super) fn apply(&self, op: ActiveOp) {
        match self {
            Self::Failed(result, code, message) => _ = op.fail_with(*result, *code, message),
            Self::Refused(code) => _ = op.refuse(*code),
        }
    }
}

pub(super) enum Message {
    /// An op that was begun on its own thread.
    Launched { slot: u32, op: ActiveOp, issued_ns: u64, signal: Signal, pair: Option<Pair> },
    /// An op that is to be begun in its place among the replays of graphs.
    Deferred { slot: u32, op: SavedOp, issued_ns: u64 },
    /// What became of the launch of a deferred op.
    Concluded { slot: u32, signal: Signal, verdict: Option<Verdict> },
    /// The op of the next site of a graph.
    Captured(SavedOp),
    /// A captured op whose launch failed, so that its replays run nothing.
    Voided { site: u32 },
    /// A slot and events that turned out not to be needed.
    Unused { slot: u32, pair: Option<Pair> },
}

pub(super) struct Inbox {
    /// It has room for all that the slots allow, so a push does not allocate.
    pub messages: Vec<Message>,
    /// In the order of their release, so that a late word from the GPU finds its slot idle.
    pub slots: VecDeque<u32>,
    pub pairs: Vec<Pair>,
    /// The number of ops captured so far.
    pub sites: u32,
    /// Tells one use of a slot from the one before. Never 0.
    pub token: u32,
    /// The first reason why an op could not be followed, until the collector has logged it.
    pub trouble: Option<Trouble>,
}

pub(super) enum Trouble {
    TooManyInFlight,
    TooManyCaptured,
    Driver(GpuError),
}

impl Inbox {
    pub fn new(pairs: usize) -> Result<Self, GpuError> {
        let pair = |_| Ok(Pair { start: Event::timed()?, stop: Event::timed()? });
        Ok(Self {
            messages: Self::buffer(),
            slots: (0..SLOTS).collect(),
            pairs: (0..pairs.min(SLOTS as usize)).map(pair).collect::<Result<_, GpuError>>()?,
            sites: 0,
            token: 0,
            trouble: None,
        })
    }

    pub fn buffer() -> Vec<Message> {
        Vec::with_capacity(2 * SLOTS as usize)
    }

    pub fn take_slot(&mut self) -> Option<(u32, u32)> {
        let slot = self.slots.pop_front();
        if slot.is_none() {
            self.trouble.get_or_insert(Trouble::TooManyInFlight);
        }
        self.token = self.token.checked_add(1).unwrap_or(1);
        Some((slot?, self.token))
    }
}
