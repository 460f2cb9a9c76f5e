//! One NCCL communicator: it turns NCCL's calls and tasks into the profiler's ops.

mod tasks;
mod unwatched;

use collscope_model::job::Unwatched;
use collscope_profiler::{CommInfo, Communicator, OpKind};

use crate::descriptor::{KERNEL_CH, PROXY_OP};
use crate::flight::Flight;
use crate::handle::{Call, Handle, Tag};
use crate::names::{Algos, UserTags};
use crate::open_call::{self, CallSlot, OpenCall, Provisional};
use crate::process;
use crate::release::{Mask, Release, Request};
use crate::sequence::Sequence;
use crate::session::Session;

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
            flight: Flight::new(
                profiler.clone(),
                session.clock(device),
                &request,
                place.cell,
                place.first_serial,
            ),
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
        if let Some(provisional) = &mut self.provisional {
            provisional.withdraw();
            self.provisional = None;
        }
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
        if let Some(provisional) = self.provisional {
            provisional.keep();
        }
        drop(self.recorder);
        profiler.flush_soon();
    }
}
