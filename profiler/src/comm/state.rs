//! A communicator's state, shared by its handles, its ops and the watchdog.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use collscope_model::job::MAX_RANKS;
use collscope_model::text::printable;
use collscope_record::layout::calls::Entry;
use collscope_record::layout::{
    CommHeader, CommView, OpSlot, Overlay, ROW_TABLE_WORDS, Wire, comm_flags, optional,
};
use collscope_sampling::{Sampler, SamplingMode, SamplingRegistry};

use super::CommInfo;
use super::Options;
use super::begin::{BeginState, extra};
use super::trace::Traces;
use super::trouble::Trouble;
use crate::Config;
use crate::clock::Clock;
use crate::process::{ForkGeneration, thread_id};
use crate::recorder::Recorder;
use crate::say::{WarnOnce, error};
use crate::spin::SpinLock;
use crate::store::{Destroyed, Store, disk};

/// The first communicators get their rings' pages at once, not by a fault every 32 ops. A job may
/// have dozens more that are hardly used, and their pages would be wasted.
const PREFAULTED_COMMS: u32 = 8;
const PREFAULTED_SLOTS: usize = 4096;
/// Up to this many ranks, all sections have one size, so that any can take another's room. Beyond
/// it, the tables per peer are holes in the file until they are used.
const FEW_RANKS: usize = 256;
/// How many ops a supplied counter may stand still for. It may count steps, and a step has many.
pub(crate) const STILL_WHILE_RUNNING: u64 = 1000;
/// The same once no op can follow.
pub(crate) const STILL_AT_END: u64 = 100;

pub(crate) struct CommState {
    pub generation: ForkGeneration,
    /// Held while an op begins.
    pub begins: SpinLock<BeginState>,
    pub clock: Clock,
    /// Its words live in the recorder's store, or in `annex`.
    pub view: CommView<'static>,
    /// One for each slot.
    pub traces: Traces,
    pub recorder: Arc<Recorder>,
    /// Holds the arguments of an op that has no slot, while it begins.
    pub spare: OpSlot,
    pub own: Weak<Self>,
    /// For collectives, and for sends and receives.
    pub samplers: [Sampler; 2],
    pub counter: Option<Arc<AtomicU64>>,
    /// The count that the library supplied for its first op.
    pub first_supplied: OnceLock<u64>,
    stuck_counter: WarnOnce,
    pub timeout_ms: u64,
    /// The step plus one.
    pub step: AtomicU64,
    /// The rank filter lets this rank trace.
    pub reports: AtomicBool,
    pub extras: AtomicU8,
    step_interval: u64,
    pub serial: u32,
    pub info: CommInfo,
    pub trouble: Trouble,
    closed: AtomicBool,
    /// The record was intact when it was registered.
    began_intact: bool,
    /// Its tables per peer have holes.
    is_sparse: bool,
    section: &'static [AtomicU64],
    /// Holds the section when the record has no room, so that its ops are still watched.
    annex: Option<Store>,
}

/// The profiler that a new communicator belongs to.
pub(crate) struct Home<'a> {
    pub config: &'a Config,
    pub registry: &'a SamplingRegistry,
    pub recorder: Arc<Recorder>,
    /// How many communicators it has had.
    pub serials: &'a AtomicU32,
}

impl CommState {
    /// `take_section` gives this many words, of which a part may stay a hole.
    pub fn new(
        home: Home<'_>,
        take_section: impl FnOnce(usize, Range<usize>) -> Option<(&'static [AtomicU64], Option<Store>)>,
        mut info: CommInfo,
        options: Options,
        timeout: Duration,
    ) -> Option<Arc<Self>> {
        if info.rank >= info.size || info.size > MAX_RANKS {
            let (library, rank, size) = (printable(&info.library), info.rank, info.size);
            error!(
                "{library} communicator {:#x} is not recorded: it cannot have rank {rank} of {size}",
                info.id
            );
            return None;
        }
        let Home { config, registry, recorder, serials } = home;
        let members = std::mem::take(&mut info.members);
        let members = if members.len() == info.size as usize { members } else { Vec::new() };
        info.global_rank = info.global_rank.or(members.get(info.rank as usize).copied());
        let capacity = config.buffer_size.clamp(1, 1 << 24);
        let (size, began_intact) = (info.size as usize, recorder.store.is_intact());
        let words = CommView::words(capacity, size.max(FEW_RANKS));
        let hole = if size > FEW_RANKS { CommView::per_peer_words(capacity, size) } else { 0..0 };
        let (section, annex) = take_section(words, hole)?;
        let header = CommHeader::over(section)?;
        header.size.set(info.size.into());
        header.capacity.set(capacity as u64);
        header.row_words.set(ROW_TABLE_WORDS as u64);
        let sampler = || match options.weight {
            Some(weight) => Sampler::new(config.sampling_mode, weight),
            None => registry.sampler(&info.library),
        };
        let mut state = Self {
            generation: recorder.generation,
            begins: SpinLock::new(BeginState::default()),
            clock: recorder.clock.clone(),
            view: CommView::new(section)?,
            traces: Traces::new(capacity)?,
            spare: OpSlot::new(AtomicU64::default),
            own: Weak::new(),
            samplers: [sampler(), sampler()],
            counter: options.counter,
            first_supplied: OnceLock::new(),
            stuck_counter: WarnOnce::default(),
            timeout_ms: crate::op::timeout_ms(timeout),
            step: AtomicU64::new(0),
            reports: AtomicBool::new(false),
            extras: AtomicU8::new(if recorder.call_log.is_some() { extra::LOGGED } else { 0 }),
            step_interval: config.step_interval_for(&info.library).max(0) as u64,
            serial: serials.fetch_add(1, Relaxed) + 1,
            trouble: Trouble::new(options.on_abort, options.poll_errors),
            recorder,
            info,
            closed: AtomicBool::new(false),
            began_intact,
            is_sparse: size > FEW_RANKS && annex.is_none(),
            section,
            annex,
        };
        if state.serial <= PREFAULTED_COMMS {
            let ring = CommHeader::WORDS + capacity.min(PREFAULTED_SLOTS) * OpSlot::WORDS;
            disk::advise(&section[..ring], disk::Advice::AboutToWrite);
        }
        if state.is_sparse && state.recorder.store.holes_cost_to_read {
            state.recorder.store.require(state.view.p2p);
        }
        state.publish(&members);
        state.reports.store(config.reports_rank(&state.info.library, state.global_rank()), Relaxed);
        state.publish_weight();
        Some(Arc::new_cyclic(|own| {
            state.own = own.clone();
            state
        }))
    }

    fn publish(&self, members: &[u32]) {
        let (header, info) = (self.view.header, &self.info);
        let (parent, color, key) = info.split.unwrap_or_default();
        header.id.set(info.id);
        header.rank.set(info.rank.into());
        header.global_rank.set(optional::pack(info.global_rank));
        header.device.set(optional::pack(info.device));
        header.thread.set(thread_id());
        header.parent.set(parent.into());
        header.created.set(self.recorder.clock.ticks());
        header.library.set(&info.library);
        header.name.set(info.name.as_deref().unwrap_or_default());
        let stratified = self.samplers[0].mode() == SamplingMode::Stratified;
        let flags = (u64::from(stratified) * comm_flags::STRATIFIED)
            | (u64::from(info.mpi_rules) * comm_flags::MPI_RULES);
        let in_order =
            self.is_sparse && !members.is_empty() && members.iter().copied().eq(0..info.size);
        let has_room = || !self.is_sparse || self.recorder.store.reserve(self.view.members);
        let listed = if !in_order && !members.is_empty() && has_room() { members } else { &[] };
        let flags = flags | (u64::from(in_order) * comm_flags::MEMBERS_IN_ORDER);
        header.flags.set(flags | (u64::from(!listed.is_empty()) * comm_flags::HAS_MEMBERS));
        self.view
            .members
            .iter()
            .zip(listed)
            .for_each(|(word, &rank)| word.set(optional::pack(Some(rank))));
        header.serial.publish(self.serial.into());
        if self.recorder.call_log.is_some() {
            let stored = self.section[..CommHeader::WORDS].iter().map(Wire::get);
            let members = members.iter().map(|&rank| optional::pack(Some(rank)));
            let words =
                Vec::from_iter([color as u64, key as u64].into_iter().chain(stored).chain(members));
            self.log(Entry::CommCreate, &words);
        }
    }

    /// Shows readers the weight that is in force.
    pub fn publish_weight(&self) {
        let weight = self.samplers[0].weight_at(self.view.header.position.collective_count.get());
        self.view.header.weight.set(if self.reports.load(Relaxed) {
            weight.max(0) as u64
        } else {
            0
        });
    }

    /// Warns, once, if the count that the library supplies has stood still for this many ops.
    pub fn check_counter(&self, ops: u64) {
        let (Some(&first), position) = (self.first_supplied.get(), &self.view.header.position)
        else {
            return;
        };
        let (begun, count) = match &self.counter {
            Some(counter) => (position.head.observe(), counter.load(Relaxed)),
            None => (position.collectives.observe(), position.collective_count.get()),
        };
        if begun >= ops && count == first {
            let which = if self.samplers[0].should_trace(count) { "every" } else { "no" };
            self.stuck_counter.warn(format_args!(
                "the sample counter of {} communicator {:#x} has stayed at {count} for {begun} \
                 ops, so {which} op is traced whatever the weight; advance it as ops are issued",
                printable(&self.info.library),
                self.info.id
            ));
        }
    }

    /// The count of sends to a peer, or of receives from it. For the thread that holds `begins`.
    #[inline(always)]
    pub fn transfers_with(&self, peer: u32, receives: bool) -> Option<&AtomicU64> {
        let count = self.view.p2p.get(2 * peer as usize + usize::from(receives))?;
        if self.is_sparse {
            self.recorder.store.require(std::slice::from_ref(count));
        }
        Some(count)
    }

    /// As [`CommView::push_peer_sizes`].
    pub fn push_peer_sizes(&self, send: &[usize], recv: &[usize]) -> u64 {
        let has_room = !self.is_sparse || self.recorder.store.reserve(self.view.peer_sizes);
        if has_room { self.view.push_peer_sizes(send, recv) } else { 0 }
    }

    /// The store for its histograms.
    #[inline]
    pub fn store(&self) -> Option<&Store> {
        self.annex.is_none().then(|| &self.recorder.store)
    }

    pub fn given_global_rank(&self) -> Option<u32> {
        optional::unpack(self.view.header.global_rank.get())
    }

    /// The best guess at the global rank from inside the process.
    pub fn global_rank(&self) -> u32 {
        let launched = self.recorder.launcher.as_ref().map(|launcher| launcher.rank);
        self.given_global_rank().or(launched).unwrap_or(self.info.rank)
    }

    #[inline]
    pub fn is_forced(&self) -> bool {
        self.extras.load(Relaxed) & extra::FORCED != 0
    }

    pub fn set_extra(&self, bit: u8, on: bool) {
        match on {
            true => self.extras.fetch_or(bit, Relaxed),
            false => self.extras.fetch_and(!bit, Relaxed),
        };
    }

    pub fn set_step(&self, step: u64) {
        self.step.store(step.saturating_add(1), Relaxed);
        self.set_extra(
            extra::FORCED_STEP,
            self.step_interval != 0 && step.is_multiple_of(self.step_interval),
        );
    }

    pub fn set_weight_from(&self, weight: i64, from: [u64; 2]) {
        self.samplers
            .iter()
            .zip(from)
            .for_each(|(sampler, from)| sampler.set_weight_from(weight, from));
    }

    pub fn log(&self, entry: Entry, words: &[u64]) {
        if let Some(log) = &self.recorder.call_log {
            log.event(entry, self.serial, self.recorder.clock.ticks(), words);
        }
    }

    /// Its last handle is gone.
    pub fn close(&self) {
        self.trouble.forget_callbacks();
        self.check_counter(STILL_AT_END);
        self.publish_weight();
        self.log(Entry::CommDestroy, &[]);
        self.view.header.closed.publish(self.recorder.clock.ticks());
        self.closed.store(true, Release);
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Acquire)
    }

    /// Whether an op still holds one of its slots.
    pub fn has_ops_in_flight(&self) -> bool {
        let used = self.view.header.position.head.observe() as usize;
        self.view.slots.iter().take(used).any(|slot| slot.state().is_held())
    }

    /// Whether its slots, as read so far, show all its ops. They do not once the file is overwritten.
    pub fn ring_is_whole(&self) -> bool {
        !self.began_intact || self.annex.is_some() || self.recorder.store.is_intact()
    }
}

impl Drop for CommState {
    fn drop(&mut self) {
        let destroyed =
            Destroyed::new(self.section, self.view, &self.info.library, self.info.name.as_deref());
        match self.annex {
            None => self.recorder.store.retire(destroyed),
            Some(_) => self.recorder.store.keep_counts_of(&destroyed),
        }
    }
}
