//! One NCCL communicator: it turns NCCL's calls and tasks into the profiler's ops.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use collscope_model::job::Unwatched;
use collscope_profiler::{ActiveOp, CommInfo, Communicator, DType, Op, OpKind, resident};

use crate::descriptor::{self, COLL, Collective, KERNEL_CH, KERNEL_PHASE, P2P, PROXY_OP, Task};
use crate::flight::{Flight, Report};
use crate::handle::{Call, Handle, OpFacts, Tag};
use crate::kernel::{CHANNELS, Expected};
use crate::names::{Algos, TypeByte, UserTags};
use crate::open_call::{self, CallSlot, OpenCall, Provisional};
use crate::release::{Mask, Release, Request};
use crate::sequence::Sequence;
use crate::setup::Session;
use crate::{batch, process};

const LIBRARY: &str = "nccl";

/// What NCCL says of a communicator.
pub(crate) struct Identity<'a> {
    pub id: u64,
    rank: u32,
    size: u32,
    name: &'a str,
}

impl<'a> Identity<'a> {
    pub fn new(id: u64, rank: i32, size: i32, name: &'a str) -> Option<Self> {
        if !(0..size).contains(&rank) {
            log::warn!("communicator {id:#x} is not profiled: it claims rank {rank} of {size}");
            return None;
        }
        Some(Self { id, rank: rank as u32, size: size as u32, name })
    }

    fn info(&self, device: Option<u32>) -> CommInfo {
        // No global rank is given: the reader, which sees all processes, is the better judge of
        // whether the launcher's ranks or the largest communicator's tell them apart.
        let info = CommInfo::new(LIBRARY, self.id, self.rank, self.size);
        let info = if self.name.is_empty() { info } else { info.name(self.name) };
        match device {
            Some(device) => info.device(device),
            None => info,
        }
    }
}

/// The application's call behind a task, as far as it is known.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub call: Call,
    pub stream: Option<u64>,
}

/// Where a communicator lives in the handler's table.
pub(crate) struct Place {
    pub cell: usize,
    pub first_serial: u64,
    pub open_call: &'static CallSlot,
}

/// What is known of a task beside its op.
#[derive(Clone, Copy)]
struct Issue {
    origin: Origin,
    launch: Handle,
    /// Holds for an op outside any group of the application's.
    batch: Handle,
    /// `None` if no channel will report, and nothing else shows when it has ended.
    expected: Option<Expected>,
    is_p2p: bool,
    symmetric: bool,
    user_tag: u64,
}

pub(crate) struct Comm {
    pub flight: Flight,
    recorder: Communicator,
    id: u64,
    rank: u32,
    size: u32,
    request: Request,
    mask: Mask,
    /// The bits of the mask whose loss would be news.
    needed: u64,
    /// Why kernel events are no longer believed, or were never asked for.
    unwatched: Option<Unwatched>,
    /// Ops are watched, and their handles need carry nothing more.
    is_plain: bool,
    /// The launch in which NCCL began to miscount.
    last_watched: Handle,
    open_call: &'static CallSlot,
    provisional: Option<Provisional>,
    latest_call_was_captured: bool,
    sequence: Sequence,
    algos: Algos,
    user_tags: UserTags,
    /// The last collective's launch and handle, to tell an event that is sent twice.
    last: (Handle, Option<Handle>),
}

impl Comm {
    /// `tick` is called every so often on the watchdog's thread.
    pub fn new(
        session: &Session,
        identity: &Identity<'_>,
        (request, mask): (Request, Mask),
        place: &Place,
        tick: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let (profiler, device) = (&session.profiler, process::cuda_device());
        let builder = profiler.communicator(identity.info(device)).poll_errors(move || {
            tick();
            None
        });
        let is_timed = request.mask & (KERNEL_CH | PROXY_OP) != 0;
        let mut comm = Self {
            flight: Flight::new(profiler.clone(), session.clock(device), &request, place),
            recorder: if is_timed { builder } else { builder.sampling_weight(0) }.register(),
            id: identity.id,
            rank: identity.rank,
            size: identity.size,
            request,
            mask,
            needed: KERNEL_CH,
            unwatched: None,
            is_plain: request.mask & PROXY_OP == 0,
            last_watched: Handle::NULL,
            open_call: place.open_call,
            provisional: None,
            latest_call_was_captured: false,
            sequence: Sequence::default(),
            algos: Algos::default(),
            user_tags: UserTags::default(),
            last: (Handle::NULL, None),
        };
        request.unwatched.inspect(|&reason| comm.stop_watching(reason));
        comm
    }

    /// Later ops are recorded as issued, with an unknown result.
    #[cold]
    fn stop_watching(&mut self, reason: Unwatched) {
        static WARNED: AtomicU32 = AtomicU32::new(1 << Unwatched::KernelEventsOff as u32);
        if WARNED.fetch_or(1 << reason as u32, Relaxed) & 1 << reason as u32 == 0 {
            log::warn!("ops on communicator {:#x} are not timed or watched: {reason}", self.id);
        }
        self.recorder.set_unwatched(reason);
        self.unwatched = self.unwatched.max(Some(reason));
        self.is_plain = false;
        self.needed = if self.unwatched == Some(Unwatched::OpsMissed) { 0 } else { COLL | P2P };
    }

    /// From 2.31 NCCL does not count a kernel whose events are off, so turning them on again does
    /// not help.
    #[inline(always)]
    fn check_mask(&mut self) {
        if self.mask.get() & self.needed != self.needed {
            self.mask_changed();
        }
    }

    #[cold]
    fn mask_changed(&mut self) {
        let is_sent = |kind| descriptor::is_sent(kind, self.mask.get());
        let has_tasks = is_sent(COLL) && is_sent(P2P);
        if self.unwatched.is_none() || !has_tasks {
            self.flight.give_up();
            self.stop_watching(if has_tasks {
                Unwatched::MaskChanged
            } else {
                Unwatched::OpsMissed
            });
        }
    }

    /// From 2.31, an operator may turn events off and on again between two ticks.
    #[cold]
    fn collectives_skipped(&mut self) {
        if self.request.release >= Release::V2_31 && self.counts_replays() {
            self.stop_watching(Unwatched::OpsMissed);
        }
    }

    /// A call has come that is captured, or that finds another still open.
    #[inline(never)]
    pub fn unusual_call(&mut self, mut call: OpenCall) {
        self.withdraw_provisional();
        match self.open_call.get() {
            Some(earlier) if earlier.is_overdue_at_next_call() => self.record_unreported(&earlier),
            Some(earlier) if earlier.group.is(Tag::UserGroup) && call.group.is(Tag::UserGroup) => {
                let differs = earlier.arguments != call.arguments || earlier.group != call.group;
                call.has_siblings = earlier.has_siblings || differs;
            }
            _ => {}
        }
        self.latest_call_was_captured = call.arguments.captured;
        if call.arguments.captured {
            open_call::note_capture();
            // Only ranks with network traffic will hear of this graph's replays.
            if self.counts_replays() && self.mask.get() & KERNEL_CH == 0 {
                self.check_mask();
                self.stop_watching(Unwatched::OpsMissed);
            }
        }
        self.open_call.set(call);
    }

    /// Records a collective for which NCCL has sent no task, and never will.
    fn record_unreported(&mut self, call: &OpenCall) {
        let is_broadcast = call.arguments.kind == OpKind::Broadcast;
        if is_broadcast && self.request.release >= Release::V2_29 {
            self.stop_watching(Unwatched::Broadcast);
        }
        self.recorder.set_unwatched(Unwatched::UnreportedKernels);
        let op = call.arguments.op().sample_count(self.sequence.total());
        drop(self.recorder.begin(self.unless_ops_were_missed(op).untraced()));
    }

    #[inline(always)]
    fn withdraw_provisional(&mut self) {
        #[cold]
        fn withdraw(provisional: &mut Option<Provisional>) {
            provisional.take().map(|mut provisional| provisional.withdraw());
        }
        if self.provisional.is_some() {
            withdraw(&mut self.provisional);
        }
    }

    /// What every task does first. False if the task is not to be recorded.
    #[inline(always)]
    fn take_task(&mut self, origin: Origin) -> bool {
        self.withdraw_provisional();
        self.check_mask();
        if origin.call.captured != self.latest_call_was_captured {
            self.graph_and_eager_calls_mixed();
        }
        if origin.call.captured {
            return self.counts_replays();
        }
        self.open_call.clear();
        true
    }

    /// NCCL counts a task by whether its communicator's *latest* call was captured.
    #[inline(never)]
    fn graph_and_eager_calls_mixed(&mut self) {
        if self.request.release.miscounts() && self.unwatched.is_none() {
            self.stop_watching(Unwatched::GraphReplay);
        }
    }

    /// Without kernel events only the ranks with network traffic hear of a replay, and recording
    /// it there would put them out of step with the rest.
    #[inline(always)]
    fn counts_replays(&self) -> bool {
        self.request.unwatched.is_none()
    }

    #[inline(always)]
    pub fn collective(
        &mut self,
        task: &Task,
        origin: Origin,
        collective: &Collective<'_>,
    ) -> Option<Handle> {
        let &Collective { seq, root, algo, protocol, symmetric } = collective;
        if task.kind.is_p2p() || !self.take_task(origin) {
            return None;
        }
        if self.sequence.repeats(task.kind, seq) {
            // v4 does not say what is a replay, but NCCL gives an uncounted one no new number.
            let is_same_launch = task.launch == self.last.0 && task.launch.is(Tag::Launch);
            if !self.counts_replays() || is_same_launch {
                return self.last.1;
            }
        } else if self.sequence.skips(task.kind, seq) {
            self.collectives_skipped();
        }
        let (count, dtype) = as_called(task, origin.call);
        let op = Op::new(task.kind, count, dtype);
        let op = if task.kind.has_root() { op.peer(root) } else { op };
        let mut op = op.op_count(seq).sample_count(self.sequence.advance(task.kind, seq));
        if let Some(label) = self.algos.label(algo, protocol) {
            op = op.algo(label);
        }
        let expected = match task.channels {
            _ if symmetric && origin.call.captured => None,
            channels @ 1..=CHANNELS => Some(Expected::Exactly(channels)),
            // One symmetric kernel runs a group's ops, and reports as the first of them.
            _ if symmetric => Some(Expected::Nothing),
            _ => Some(Expected::Unknown),
        };
        let (launch, batch, user_tag) = (task.launch, Handle::NULL, task.user_tag);
        let issue = Issue { origin, launch, batch, expected, is_p2p: false, symmetric, user_tag };
        self.last = (launch, self.issue(op, issue));
        self.last.1
    }

    #[inline(never)]
    pub fn transfer(&mut self, task: &Task, origin: Origin, peer: u32) -> Option<Handle> {
        if peer >= self.size || !self.take_task(origin) {
            return None;
        }
        let op = match task.kind {
            OpKind::Send => Op::send(task.count, task.dtype, peer),
            OpKind::Recv => Op::recv(task.count, task.dtype, peer),
            _ => return None,
        };
        let miscounts = self.request.release.miscounts();
        if miscounts && peer == self.rank && self.unwatched.is_none() {
            self.last_watched = task.launch;
            self.stop_watching(Unwatched::SelfSend);
        }
        let expected = Some(match task.channels {
            // These releases report only the channels that carry data to another rank.
            _ if miscounts && (task.count == 0 || peer == self.rank) => Expected::Nothing,
            channels @ 1..=CHANNELS if miscounts => Expected::AtMost(channels),
            _ if miscounts => Expected::Unknown,
            channels @ 1..=CHANNELS => Expected::Exactly(channels),
            _ => Expected::Nothing,
        });
        let (launch, user_tag, symmetric) = (task.launch, task.user_tag, false);
        let issue =
            Issue { origin, launch, batch: launch, expected, is_p2p: true, symmetric, user_tag };
        self.issue(op, issue)
    }

    #[inline(always)]
    fn issue(&mut self, op: Op<'_>, issue: Issue) -> Option<Handle> {
        let Origin { call, stream } = issue.origin;
        let op = stream.map_or(op, |stream| op.stream(stream)).no_call_site();
        let is_plain = self.is_plain && call.group == 0 && issue.batch == Handle::NULL;
        if let Some(expected) = issue.expected
            && is_plain
            && !issue.symmetric
            && issue.user_tag == 0
            && !resident::has_outer_layer()
            // Room is made first, since that also frees slots in the record's ring.
            && self.flight.admit(issue.launch)
        {
            return Some(self.flight.add(
                expected,
                Report::Times,
                #[inline(always)]
                || self.recorder.begin_exclusive(op),
            ));
        }
        // Passing on copies lets the usual case keep them out of memory.
        self.issue_unusual(&{ op }, &{ issue })
    }

    #[inline(never)]
    fn issue_unusual(&mut self, op: &Op<'_>, issue: &Issue) -> Option<Handle> {
        let tag = (issue.user_tag != 0).then(|| self.user_tags.label(issue.user_tag)).flatten();
        let op = self.unless_ops_were_missed(tag.map_or(*op, |tag| op.tag(tag)));
        let op = resident::within_outer_call(&self.recorder, op);
        let batch = match issue.origin.call.group {
            0 => issue.batch,
            group => Handle::new(Tag::UserGroup, 0, 0, group),
        };
        // A miscount makes that launch's own events early, never late. So it can still be seen to
        // hang, though not to end.
        let is_doubted = issue.launch == self.last_watched && issue.launch != Handle::NULL;
        let expected = issue.expected.filter(|_| self.unwatched.is_none() || is_doubted);
        if issue.expected.is_none() {
            self.recorder.set_unwatched(Unwatched::UnreportedKernels);
        }
        let is_admitted = expected.is_some() && self.flight.admit(issue.launch);
        let is_timed = !is_doubted && expected.is_some_and(|it| it != Expected::Nothing);
        let mut op =
            batch::begin(batch, &self.recorder, &if is_timed { op } else { op.untraced() });
        let facts = self.facts(&op, issue, is_timed);
        let handle = match expected {
            Some(expected) if is_admitted => {
                let report = match (is_doubted, facts.phased) {
                    (true, _) => Report::Nothing,
                    (_, true) => Report::TimesAndPhases,
                    _ => Report::Times,
                };
                self.flight.add(expected, report, || op)
            }
            // Dropped, it is recorded as issued, with an unknown result.
            Some(_) => {
                op.drop_sample();
                self.flight.overflow()
            }
            None if self.request.mask & PROXY_OP != 0 => Handle::new(Tag::Unwatched, 0, 0, 0),
            None => return None,
        };
        Some(handle.describing(facts))
    }

    fn facts(&self, op: &ActiveOp, issue: &Issue, is_timed: bool) -> OpFacts {
        // The network can be timed even where the kernel cannot.
        let traced = if is_timed { op.is_traced() } else { self.recorder.would_trace(op.seq()) };
        // In other kernels the first phase ends before any peer is waited for.
        let phased = op.is_traced() && issue.symmetric && self.request.mask & KERNEL_PHASE != 0;
        OpFacts { traced, phased, is_p2p: issue.is_p2p, seq: op.seq() }
    }

    /// Ranks miss different ops, so their numbers no longer agree.
    fn unless_ops_were_missed<'a>(&self, op: Op<'a>) -> Op<'a> {
        if self.unwatched == Some(Unwatched::OpsMissed) { op.unmatched() } else { op }
    }

    /// `is_launching` says whether the application is blocked in the launch of a group.
    pub fn tick(&mut self, is_launching: impl Fn(Handle) -> bool) {
        self.check_mask();
        self.flight.tick();
        if self.flight.has_stale_times() && self.unwatched.is_none() {
            self.stop_watching(Unwatched::GraphReplay);
        }
        let Some(mut call) = self.open_call.get() else { return };
        call.has_siblings |= self.unwatched == Some(Unwatched::OpsMissed);
        let now = || Provisional::new(self.recorder.profiler().now_ns());
        let provisional = self.provisional.get_or_insert_with(now);
        provisional.update(&call, is_launching(call.group), &self.recorder);
    }

    /// No more events will come. What has not been reported by now may well have happened.
    pub fn settle(&mut self, is_launching: impl Fn(Handle) -> bool) {
        self.flight.settle();
        self.tick(&is_launching);
        if !self.flight.is_empty() && !self.flight.is_stuck() {
            self.flight.give_up();
            self.recorder.set_unwatched(Unwatched::LeftAtOnce);
        }
        let has_timed_out = self.provisional.as_ref().is_some_and(Provisional::has_timed_out);
        let returned =
            self.open_call.get().filter(|call| !has_timed_out && !is_launching(call.group));
        if let Some(call) = returned.filter(OpenCall::is_overdue_at_next_call) {
            self.withdraw_provisional();
            self.open_call.clear();
            self.record_unreported(&call);
        }
    }

    /// Leaves the ops that are stuck pending in the record.
    pub fn close(mut self) {
        let profiler = self.recorder.profiler().clone();
        self.flight.abandon();
        self.provisional.take().map(Provisional::keep);
        drop(self.recorder);
        profiler.flush_soon();
    }
}

/// NCCL turns what it only copies into bytes. The call still has the application's type.
#[inline(always)]
fn as_called(task: &Task, call: Call) -> (usize, DType) {
    if task.dtype == DType::I8 && call.dtype != TypeByte::default() {
        let dtype = call.dtype.dtype();
        if task.count.is_multiple_of(dtype.size()) {
            return (task.count / dtype.size(), dtype);
        }
    }
    (task.count, task.dtype)
}
