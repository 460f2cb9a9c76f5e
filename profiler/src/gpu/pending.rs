//! One timer's unfinished ops, as the collector follows them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use collscope_model::WorkResult;

use super::driver::sys::CUresult::CUDA_ERROR_DEINITIALIZED;
use super::inbox::{Inbox, Message, Pair, Signal, Trouble, Verdict};
use super::log::{SLOTS, Stamp, Word};
use super::measure::Measurer;
use super::saved::{OpenGroup, SavedOp};
use super::timer::Shared;
use crate::say::warning;
use crate::{ActiveOp, Communicator};

/// How often to ask whether a fault has stopped the device, while ops are unfinished.
const FAULT_CHECK: Duration = Duration::from_millis(20);

#[derive(Default)]
struct PendingOp {
    /// `None` while it is deferred.
    op: Option<ActiveOp>,
    issued_ns: u64,
    /// `None` for a replay, whose end shows in its entry.
    slot: Option<u32>,
    entry: Option<u64>,
    /// `None` until the launch has ended.
    signal: Option<Signal>,
    pair: Option<Pair>,
    verdict: Option<Verdict>,
    done: bool,
}

pub(super) struct PendingOps {
    comm: Communicator,
    shared: Arc<Shared>,
    /// By order of arrival.
    pending: BTreeMap<u64, PendingOp>,
    arrivals: u64,
    /// Ops that the GPU has not started, in the order of their issue.
    deferred: VecDeque<(u64, SavedOp)>,
    /// For a slot: its deferred op, and the entry that it opened.
    deferred_in: HashMap<u32, u64>,
    entry_of: HashMap<u32, u64>,
    /// `None` where the captured launch failed.
    sites: Vec<Option<SavedOp>>,
    group: OpenGroup,
    next_entry: u64,
    messages: Vec<Message>,
    released: Vec<(u32, Option<Pair>)>,
    last_fault_check: Instant,
    /// The GPU may write to the log for an op that we no longer follow.
    log_is_tainted: bool,
    timer_is_gone: bool,
    warned: bool,
}

impl PendingOps {
    pub fn new(comm: Communicator, shared: Arc<Shared>) -> Self {
        Self {
            comm,
            shared,
            pending: BTreeMap::new(),
            arrivals: 0,
            deferred: VecDeque::new(),
            deferred_in: HashMap::new(),
            entry_of: HashMap::new(),
            sites: Vec::new(),
            group: OpenGroup::default(),
            next_entry: 0,
            messages: Inbox::buffer(),
            released: Vec::new(),
            last_fault_check: Instant::now(),
            log_is_tainted: false,
            timer_is_gone: false,
            warned: false,
        }
    }

    pub fn is_over(&self) -> bool {
        self.timer_is_gone && self.pending.is_empty()
    }

    /// Makes one pass, which waits for nothing. Returns whether there was anything to follow.
    pub fn collect(&mut self) -> bool {
        let (before, timer_was_gone) = ((self.arrivals, self.next_entry), self.timer_is_gone);
        self.timer_is_gone = self.shared.dropped.load(Relaxed);
        self.receive();
        // Ends are read before the log, so that the entry of every ended op is in it.
        let failure = self.failure();
        self.note_ends();
        if !timer_was_gone {
            self.read_log();
        }
        if !self.pending.is_empty() {
            self.begin_unstarted(failure.is_some());
            self.finish(failure.as_ref());
        }
        if !self.released.is_empty() {
            let mut inbox = self.shared.inbox.lock();
            for (slot, pair) in self.released.drain(..) {
                inbox.slots.push_back(slot);
                inbox.pairs.extend(pair);
            }
        }
        (self.arrivals, self.next_entry) != before || !self.pending.is_empty()
    }

    fn add(&mut self, pending: PendingOp) -> u64 {
        self.arrivals += 1;
        self.pending.insert(self.arrivals, pending);
        self.arrivals
    }

    fn receive(&mut self) {
        let mut inbox = self.shared.inbox.lock();
        let mut messages = mem::replace(&mut inbox.messages, mem::take(&mut self.messages));
        let trouble = inbox.trouble.take();
        drop(inbox);
        for message in messages.drain(..) {
            match message {
                Message::Launched { slot, op, issued_ns, signal, pair } => {
                    let (op, slot, signal) = (Some(op), Some(slot), Some(signal));
                    self.add(PendingOp {
                        op,
                        issued_ns,
                        slot,
                        signal,
                        pair,
                        ..PendingOp::default()
                    });
                }
                Message::Deferred { slot, op, issued_ns } => {
                    let id =
                        self.add(PendingOp { issued_ns, slot: Some(slot), ..PendingOp::default() });
                    self.deferred.push_back((id, op));
                    self.deferred_in.insert(slot, id);
                }
                Message::Concluded { slot, signal, verdict } => {
                    let id = self.deferred_in.get(&slot);
                    if let Some(pending) = id.and_then(|id| self.pending.get_mut(id)) {
                        (pending.signal, pending.verdict) = (Some(signal), verdict);
                    }
                }
                Message::Captured(op) => self.sites.push(Some(op)),
                Message::Voided { site } => self.sites[(site - SLOTS) as usize] = None,
                Message::Unused { slot, pair } => {
                    self.log_is_tainted = true;
                    self.released.push((slot, pair));
                }
            }
        }
        self.messages = messages;
        match trouble {
            Some(Trouble::TooManyInFlight) => self.warn(&format!("over {SLOTS} are in flight")),
            Some(Trouble::TooManyCaptured) => self.warn("too many have been captured into graphs"),
            Some(Trouble::Driver(error)) => self.warn(&error.to_string()),
            None => {}
        }
    }

    fn warn(&mut self, why: &str) {
        self.log_is_tainted = true;
        if !mem::replace(&mut self.warned, true) {
            warning!("the records of some GPU ops are incomplete: {why}");
        }
    }

    /// What every op that has not finished by now must fail with.
    fn failure(&mut self) -> Option<Verdict> {
        if let Some(progress) = &self.shared.progress {
            return progress.failure();
        }
        if self.pending.is_empty() || self.last_fault_check.elapsed() < FAULT_CHECK {
            return None;
        }
        self.last_fault_check = Instant::now();
        let device = self.shared.device;
        let query =
            device.context.enter_beside_captures().and_then(|_inside| device.stream.is_idle());
        // The driver shuts down as the process exits, which is no fault.
        let error =
            query.err().filter(|error| error.code() != Some(CUDA_ERROR_DEINITIALIZED as i32))?;
        let (code, message) = (error.code().unwrap_or(0), format!("the GPU failed: {error}"));
        Some(Verdict::Failed(WorkResult::CommError, code, message))
    }

    fn note_ends(&mut self) {
        let log = &self.shared.log;
        let succeeded = self.shared.progress.as_ref().map_or(0, |progress| progress.succeeded());
        for pending in self.pending.values_mut() {
            pending.done = match (pending.signal, pending.slot) {
                (Some(Signal::Mark(token)), Some(slot)) => log.mark(slot) == token,
                (Some(Signal::Ticket(ticket)), _) => ticket <= succeeded,
                (Some(Signal::Never), _) => true,
                _ => false,
            };
        }
    }

    /// Begins the ops that the GPU has started, in its order.
    fn read_log(&mut self) {
        let (shared, first) = (self.shared.clone(), self.next_entry);
        let sites = (first..).map(|entry| shared.log.site(entry));
        let sites: Vec<_> = sites.take_while(|site| *site != Word::Unwritten).collect();
        if sites.is_empty() {
            return;
        }
        self.next_entry += sites.len() as u64;
        // Whatever the GPU has started was announced before its launch.
        self.receive();
        let (comm, mut measurer) = (self.comm.clone(), None);
        for (entry, site) in (first..).zip(sites) {
            let Word::Written(site) = site else {
                self.warn("graphs were replayed faster than they could be collected");
                continue;
            };
            let Some(number) = site.checked_sub(SLOTS) else {
                self.entry_of.insert(site, entry);
                self.begin_deferred(self.deferred_in.get(&site).copied().unwrap_or(0));
                continue;
            };
            let Some(Some(op)) = self.sites.get(number as usize) else { continue };
            let measurer = measurer.get_or_insert_with(|| Measurer::new(&comm, &shared));
            let issued_ns = measurer.started_ns(entry);
            let mut op = op.begin(&comm, issued_ns, number.into(), &mut self.group);
            // A backlog of replays, all begun at once, would not fit in the flight record.
            if shared.log.stamp(entry, Stamp::End) == Word::Unwritten {
                op.started_at(issued_ns);
                self.add(PendingOp {
                    op: Some(op),
                    issued_ns,
                    entry: Some(entry),
                    ..PendingOp::default()
                });
            } else {
                measurer.finish(op, issued_ns, None, Some(entry));
            }
        }
    }

    /// Begins deferred ops up to this one: streams may start them out of order, but peers agree
    /// on the order of their issue.
    fn begin_deferred(&mut self, last: u64) {
        while let Some((id, op)) = self.deferred.pop_front_if(|(id, _)| *id <= last) {
            let pending = self.pending.get_mut(&id).expect("an op ends only once begun");
            pending.op = Some(op.begin(&self.comm, pending.issued_ns, id, &mut self.group));
        }
    }

    /// Begins the deferred ops that will not reach the log, or not before they time out.
    fn begin_unstarted(&mut self, failed: bool) {
        let now_ns = self.comm.profiler().now_ns();
        let last = self.deferred.iter().rfind(|(id, op)| {
            let pending = &self.pending[id];
            let waited = Duration::from_nanos(now_ns.saturating_sub(pending.issued_ns));
            failed || pending.done || waited > op.timeout(&self.comm)
        });
        self.begin_deferred(last.map_or(0, |(id, _)| *id));
    }

    fn finish(&mut self, failure: Option<&Verdict>) {
        let shared = self.shared.clone();
        let mut measurer = Measurer::new(&self.comm, &shared);
        let mut ended = Vec::new();
        for (&id, pending) in &mut self.pending {
            if let (Some(entry), None) = (pending.entry, pending.slot) {
                // Only an op that has ended is lapped, unless it hangs while thousands pass it.
                pending.done = shared.log.stamp(entry, Stamp::End) != Word::Unwritten;
            }
            // The stop event follows the kernel that gave the ticket.
            let measurable = || pending.pair.as_ref().is_none_or(|pair| measurer.has_stopped(pair));
            let is_launched = pending.signal.is_some() || pending.slot.is_none();
            let succeeded = pending.done && (failure.is_some() || measurable());
            if pending.op.is_some() && is_launched && (succeeded || failure.is_some()) {
                ended.push(id);
            }
        }
        for id in ended {
            let PendingOp { op, issued_ns, slot, entry, signal, pair, verdict, done } =
                self.pending.remove(&id).expect("just seen");
            let mut op = op.expect("just seen");
            let entry = entry.or_else(|| self.entry_of.remove(&slot?));
            if let Some(verdict) = verdict.as_ref().or(failure.filter(|_| !done)) {
                self.log_is_tainted = true;
                verdict.apply(op);
            } else if matches!(signal, Some(Signal::Never)) {
                op.drop_sample();
            } else {
                measurer.finish(op, issued_ns, pair.as_ref(), entry);
            }
            if let Some(slot) = slot {
                self.deferred_in.remove(&slot);
                self.released.push((slot, pair));
            }
        }
        let oldest = self.pending.values_mut().find_map(|pending| pending.op.as_mut());
        if let (Some(op), Some(progress)) = (oldest, &shared.progress) {
            match progress.waiting_on() {
                Some(rank) => op.waiting_on(rank),
                None => op.not_waiting(),
            }
        }
    }
}

impl Drop for PendingOps {
    fn drop(&mut self) {
        // A graph keeps the log's address for as long as it lives, which we cannot know.
        if self.is_over() && !self.log_is_tainted && !self.shared.has_graphs.load(Relaxed) {
            self.shared.device.spare_logs.lock().push(self.shared.log.clone());
        }
    }
}
