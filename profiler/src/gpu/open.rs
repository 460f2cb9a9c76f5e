//! What goes on the stream before and after a launch. This runs on the op's thread.

use std::sync::atomic::Ordering::Relaxed;

use super::GpuError;
use super::driver::Stream;
use super::inbox::{Message, Pair, Signal, Trouble, Verdict};
use super::log::{Report, SITES, SLOTS};
use super::saved::SavedOp;
use super::timer::Shared;
use crate::{ActiveOp, Communicator, Group, Op};

impl Shared {
    #[cold]
    pub fn note(&self, error: GpuError) {
        self.inbox.lock().trouble.get_or_insert(Trouble::Driver(error));
    }

    /// Makes a driver call in the timer's context. Returns whether it worked.
    #[inline]
    fn attempt(&self, call: impl FnOnce() -> Result<(), GpuError>) -> bool {
        let result = self.device.context.enter().and_then(|_inside| call());
        result.map_err(|error| self.note(error)).is_ok()
    }
}

#[track_caller]
#[inline]
pub(super) fn begin(comm: &Communicator, op: Op<'_>, group: Option<&Group>) -> ActiveOp {
    match group {
        Some(group) => group.begin(comm, op),
        None => comm.begin(op),
    }
}

#[derive(Clone, Copy)]
pub(super) struct How {
    pub stream: Stream,
    pub capturing: bool,
    pub ticket: Option<u64>,
    pub stamps_itself: bool,
}

#[allow(clippy::large_enum_variant, reason = "a box would allocate on the op's path")]
enum Kind {
    Direct { op: ActiveOp, issued_ns: u64, pair: Option<Pair> },
    Deferred,
    Captured,
}

pub(super) struct Open<'a> {
    shared: &'a Shared,
    how: How,
    /// The op's slot, or its number among the captured ones.
    site: u32,
    token: u32,
    kind: Kind,
    /// Whether the GPU will write the op to the log.
    logged: bool,
}

impl<'a> Open<'a> {
    #[track_caller]
    #[inline]
    pub fn new(
        comm: &Communicator,
        shared: &'a Shared,
        op: Op<'_>,
        group: Option<&Group>,
        how: How,
    ) -> Option<Self> {
        if how.capturing || shared.has_graphs.load(Relaxed) {
            return Self::logged(comm, shared, op, group, how);
        }
        let mut op = begin(comm, op, group);
        let mut inbox = shared.inbox.lock();
        let Some((site, token)) = inbox.take_slot() else {
            drop(inbox);
            op.drop_sample();
            return None;
        };
        let mut pair = op.is_traced().then(|| inbox.pairs.pop()).flatten();
        drop(inbox);
        let issued_ns = if pair.is_some() { comm.profiler().now_ns() } else { 0 };
        if let Some(failed) = pair.take_if(|pair| !shared.attempt(|| pair.start.record(how.stream)))
        {
            shared.inbox.lock().pairs.push(failed);
        }
        if op.is_traced() && pair.is_none() {
            op.drop_sample();
        }
        let logged = how.stamps_itself && pair.is_some();
        Some(Self { shared, how, site, token, kind: Kind::Direct { op, issued_ns, pair }, logged })
    }

    /// An op that the collector begins when the GPU starts it. The application launches graphs
    /// without telling us, so only the GPU knows the order of replays and other ops.
    #[track_caller]
    fn logged(
        comm: &Communicator,
        shared: &'a Shared,
        op: Op<'_>,
        group: Option<&Group>,
        how: How,
    ) -> Option<Self> {
        let mut inbox = shared.inbox.lock();
        let (site, token, kind) = if how.capturing {
            if SLOTS + inbox.sites == SITES {
                inbox.trouble.get_or_insert(Trouble::TooManyCaptured);
                return None;
            }
            shared.has_graphs.store(true, Relaxed);
            inbox.messages.push(Message::Captured(SavedOp::captured(op, group)));
            inbox.sites += 1;
            (SLOTS + inbox.sites - 1, 0, Kind::Captured)
        } else {
            let (slot, token) = inbox.take_slot()?;
            let (op, issued_ns) = (SavedOp::issued(comm, op, group), comm.profiler().now_ns());
            inbox.messages.push(Message::Deferred { slot, op, issued_ns });
            (slot, token, Kind::Deferred)
        };
        drop(inbox);
        let (kernel, report) = (shared.device.op_begin, shared.log.report(site));
        // SAFETY: the kernel takes a report.
        let stamp = || unsafe { kernel.launch(how.stream, (1, 1), &report) };
        let logged = how.stamps_itself || shared.attempt(stamp);
        Some(Self { shared, how, site, token, kind, logged })
    }

    #[inline]
    pub fn report(&self) -> Option<Report> {
        self.logged.then(|| self.shared.log.report(self.site))
    }

    #[inline]
    pub fn close(self, failure: Option<Verdict>) {
        let Self { shared, how: How { stream, ticket, .. }, site: slot, token, .. } = self;
        if self.logged && !self.how.stamps_itself {
            // SAFETY: the kernel takes a report.
            let stamp =
                || unsafe { shared.device.op_end.launch(stream, (1, 1), &shared.log.report(slot)) };
            shared.attempt(stamp);
        }
        let signal = || {
            // SAFETY: it is the address of a mark.
            let mark =
                || unsafe { shared.device.mark(stream, shared.log.mark_address(slot), token) };
            match ticket {
                Some(ticket) => Signal::Ticket(ticket),
                None if shared.attempt(mark) => Signal::Mark(token),
                None => Signal::Never,
            }
        };
        let message = match (self.kind, failure) {
            (Kind::Direct { op, pair, .. }, Some(verdict)) => {
                verdict.apply(op);
                Message::Unused { slot, pair }
            }
            (Kind::Direct { mut op, issued_ns, mut pair }, None) => {
                if let Some(failed) =
                    pair.take_if(|pair| !shared.attempt(|| pair.stop.record(stream)))
                {
                    shared.inbox.lock().pairs.push(failed);
                    op.drop_sample();
                }
                Message::Launched { slot, op, issued_ns, signal: signal(), pair }
            }
            (Kind::Deferred, verdict) => Message::Concluded { slot, signal: signal(), verdict },
            (Kind::Captured, Some(_)) => Message::Voided { site: slot },
            (Kind::Captured, None) => return,
        };
        shared.inbox.lock().messages.push(message);
    }
}
