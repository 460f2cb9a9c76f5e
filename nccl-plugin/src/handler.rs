//! The one handler behind every ABI version: it takes each event to its communicator.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use collscope_profiler::resident::guarded;
use collscope_profiler::{OpKind, SpinLock};
use collscope_record::layout::LinkKey;

use crate::comm::{Comm, Identity, Origin, Place};
use crate::descriptor::Event;
use crate::draft::{Draft, End};
use crate::flight::Flight;
use crate::handle::{CELLS, Call, Handle, Tag};
use crate::kernel::Channels;
use crate::names::TypeByte;
use crate::open_call::{CallSlot, OpenCall};
use crate::release::{Mask, Request};
use crate::session::Session;
use crate::{batch, links, names};

/// Calls on a communicator's further streams are recorded without one.
const STREAMS: usize = 10;
/// How long an exit waits for NCCL's threads to report the kernels that have just ended.
const EXIT_PATIENCE: Duration = Duration::from_millis(100);

/// The place of one communicator. It is never freed, so any handle may look into it.
#[repr(align(64))]
struct Cell {
    tenant: SpinLock<Tenant>,
    /// The tenant's context, for an event that takes no lock.
    context: AtomicU64,
    launches: AtomicU64,
    open_call: CallSlot,
    /// One more than each stream's address; 0 is free.
    streams: [AtomicU64; STREAMS],
    proxy: Proxy,
}

/// What the proxy thread writes, on a cache line that the launching thread leaves alone.
#[repr(align(64))]
struct Proxy {
    draft: Draft,
    /// The channel that ended last. Its stop follows at once, and so needs no lock.
    ended: AtomicU64,
}

struct Tenant {
    /// Null while the cell is free.
    context: Handle,
    /// How many communicators it has had.
    generation: u8,
    /// Where the next communicator's ops start to count, so that no stale handle names one.
    next_serial: u64,
    comm: Option<Box<Comm>>,
}

static TABLE: [Cell; CELLS] = [const {
    Cell {
        tenant: SpinLock::new(Tenant {
            context: Handle::NULL,
            generation: 0,
            next_serial: 0,
            comm: None,
        }),
        context: AtomicU64::new(0),
        launches: AtomicU64::new(0),
        open_call: CallSlot::new(),
        streams: [const { AtomicU64::new(0) }; STREAMS],
        proxy: Proxy { draft: Draft::new(), ended: AtomicU64::new(0) },
    }
}; CELLS];

impl Tenant {
    #[inline(always)]
    fn comm(&mut self, context: Handle) -> Option<&mut Comm> {
        self.comm.as_deref_mut().filter(|_| self.context == context)
    }
}

impl Cell {
    /// The communicator's ops, brought up to date with the draft.
    #[inline(always)]
    fn flight<'a>(&self, comm: &'a mut Comm) -> &'a mut Flight {
        if let Some((op, channels)) = self.proxy.draft.read() {
            comm.flight.learn(op.serial(), channels);
        }
        &mut comm.flight
    }

    /// Takes the lock, for an event that the draft has no place for.
    fn with_flight<T>(&self, work: impl FnOnce(&mut Flight) -> T) -> Option<T> {
        Some(work(self.flight(self.tenant.lock().comm.as_mut()?)))
    }

    #[inline(never)]
    fn hand_over_draft(&self) {
        let mut tenant = self.tenant.lock();
        if let Some(comm) = &mut tenant.comm {
            self.flight(comm);
        }
        self.proxy.draft.clear();
    }

    #[inline(always)]
    fn stream_index(&self, stream: u64) -> u8 {
        let stored = stream.wrapping_add(1);
        if self.streams[0].load(Relaxed) == stored { 0 } else { self.find_stream(stored) }
    }

    #[inline(never)]
    fn find_stream(&self, stored: u64) -> u8 {
        let holds = |place: &AtomicU64| match place.load(Relaxed) {
            0 => place.compare_exchange(0, stored, Relaxed, Relaxed).is_ok(),
            known => known == stored,
        };
        self.streams.iter().position(holds).map_or(u8::MAX, |index| index as u8)
    }

    #[inline(always)]
    fn origin(&self, call: Handle) -> Origin {
        let call = Call::unpack(call);
        let place = self.streams.get(usize::from(call.stream));
        Origin { call, stream: place.and_then(|place| place.load(Relaxed).checked_sub(1)) }
    }
}

/// Starts to profile a communicator, and gives its context.
pub(crate) fn open(
    session: &Session,
    identity: &Identity<'_>,
    events: (Request, Mask),
) -> Option<Handle> {
    let claim = |(index, cell): (usize, &Cell)| {
        // A cell that is locked is in use, or was when this process was forked.
        let mut tenant = cell.tenant.try_lock().filter(|tenant| tenant.context == Handle::NULL)?;
        tenant.generation = tenant.generation.wrapping_add(1);
        let id = LinkKey::short_id(identity.id);
        tenant.context = Handle::new(Tag::Context, index, tenant.generation, id);
        Some((tenant.context, tenant.next_serial))
    };
    let Some((context, first_serial)) = TABLE.iter().enumerate().find_map(claim) else {
        log::warn!("communicator {:#x} is not profiled: {CELLS} are open already", identity.id);
        return None;
    };
    let cell = &TABLE[context.cell()];
    names::forget();
    cell.streams.iter().for_each(|place| place.store(0, Relaxed));
    cell.open_call.clear();
    cell.context.store(context.bits(), Relaxed);
    let tick = move || {
        // The watchdog must not wait for NCCL's threads; the next tick will do as well.
        guarded(|| {
            let mut tenant = cell.tenant.try_lock()?;
            let comm = tenant.comm(context)?;
            cell.flight(comm);
            comm.tick(is_launching);
            Some(())
        });
    };
    let place = Place { cell: context.cell(), first_serial, open_call: &cell.open_call };
    let comm = Comm::new(session, identity, events, &place, tick);
    cell.tenant.lock().comm = Some(Box::new(comm));
    Some(context)
}

/// Ends a communicator and flushes the record.
pub(crate) fn close(context: Handle) -> Option<()> {
    let cell = &TABLE[context.cell()];
    let mut tenant = context.is(Tag::Context).then(|| cell.tenant.lock())?;
    tenant.next_serial = cell.flight(tenant.comm(context)?).next_serial();
    tenant.comm(context)?.settle(is_launching);
    cell.proxy.draft.release();
    tenant.context = Handle::NULL;
    let comm = tenant.comm.take()?;
    drop(tenant);
    links::retire(context.number());
    comm.close();
    Some(())
}

/// Does what closing would do for the record. Many jobs exit without destroying anything.
pub(crate) fn before_exit() {
    let deadline = Instant::now() + EXIT_PATIENCE;
    // An unused cell's page is only read, and so never becomes resident.
    let is_used = |cell: &&Cell| cell.launches.load(Relaxed) > 0 || !cell.open_call.is_empty();
    for cell in TABLE.iter().filter(is_used) {
        loop {
            let is_late = Instant::now() >= deadline;
            // A thread may be stopped inside a callback, and a forked child inherits its lock.
            if let Some(mut tenant) = cell.tenant.try_lock() {
                let Some(comm) = &mut tenant.comm else { break };
                cell.flight(comm).tick();
                if is_late || comm.flight.is_empty() {
                    break comm.settle(is_launching);
                }
            } else if is_late {
                break;
            }
            thread::sleep(EXIT_PATIENCE / 20);
        }
    }
}

/// Whether the application is blocked in the launch of this group.
fn is_launching(group: Handle) -> bool {
    TABLE[group.cell()].open_call.is_launching(group)
}

/// Whether this is the handle of an op that has not ended, or of one of its channels.
pub(crate) fn is_in_flight(handle: Handle) -> bool {
    let holds = |flight: &mut Flight| flight.holds(handle.serial());
    (handle.is(Tag::Op) || handle.is(Tag::Channel))
        && TABLE[handle.cell()].with_flight(holds).unwrap_or(false)
}

/// The context has its tag, but may be stale, or another process's.
#[inline(always)]
pub(crate) fn start(context: Handle, event: Event<'_>) -> Option<Handle> {
    let cell = &TABLE[context.cell()];
    match event {
        Event::Entry { in_user_group: true } => Some(batch::user_group(context.cell())),
        Event::Entry { in_user_group: false } => {
            let group = Handle::new(Tag::LoneCall, context.cell(), 0, 0);
            cell.open_call.set_launching(group);
            Some(group)
        }
        Event::Call { group, arguments, stream } => {
            let (call, captured) =
                (OpenCall { arguments, group, has_siblings: false }, arguments.captured);
            let is_current = cell.context.load(Relaxed) == context.bits();
            if is_current && cell.open_call.is_empty() && !captured {
                cell.open_call.set(call);
            } else {
                unusual_call(context, &{ call });
            }
            // A graph is replayed outside the group, and on any stream.
            let group = if group.is(Tag::UserGroup) && !captured { group.number() } else { 0 };
            let stream = if captured { u8::MAX } else { cell.stream_index(stream) };
            let in_bytes = matches!(arguments.kind, OpKind::AllGather | OpKind::Broadcast);
            let dtype = if in_bytes { arguments.dtype } else { TypeByte::default() };
            Some(Call { group, dtype, stream, captured }.pack())
        }
        // Without this handle, or the call's, NCCL would give all replays of a graph one number.
        Event::Launch => {
            // If two threads raced here, two launches would pass for one, which is harmless.
            let number = cell.launches.load(Relaxed) + 1;
            cell.launches.store(number, Relaxed);
            Some(Handle::new(Tag::Launch, context.cell(), 0, number))
        }
        Event::Collective { task, collective } => {
            let origin = cell.origin(task.call);
            cell.tenant.lock().comm(context)?.collective(&task, origin, &collective)
        }
        Event::Transfer { task, peer } => {
            let origin = cell.origin(task.call);
            cell.tenant.lock().comm(context)?.transfer(&task, origin, peer)
        }
        Event::Channel { op, id, gpu_ns } => channel_started(op, id, gpu_ns),
        Event::Phase { channel, id, gpu_ns } => {
            (channel.is(Tag::Channel) && channel.facts().phased).then_some(())?;
            let cell = &TABLE[channel.cell()];
            cell.with_flight(|flight| flight.phase_began(channel.serial(), id, gpu_ns));
            Some(Handle::new(Tag::Phase, channel.cell(), id, channel.serial()))
        }
        Event::ProxyOp(op) => links::start_op(context.number(), &op),
        Event::ProxyStep { proxy_op, step } => links::start_step(proxy_op, step),
    }
}

#[inline(never)]
fn unusual_call(context: Handle, call: &OpenCall) {
    if let Some(comm) = TABLE[context.cell()].tenant.lock().comm(context) {
        comm.unusual_call(*call);
    }
}

/// The application has called `ncclGroupEnd`.
pub(crate) fn group_end_begins(group: Handle) {
    TABLE[group.cell()].open_call.set_launching(group);
}

pub(crate) fn phase_ended(phase: Handle, gpu_ns: u64) {
    let cell = &TABLE[phase.cell()];
    cell.with_flight(|flight| flight.phase_ended(phase.serial(), phase.detail(), gpu_ns));
}

#[inline(always)]
fn channel_started(op: Handle, id: u8, gpu_ns: u64) -> Option<Handle> {
    let cell = &TABLE[op.cell()];
    if op.is(Tag::Op) && cell.proxy.draft.start(op, id, gpu_ns) {
        return Some(op.channel(id));
    }
    channel_started_under_lock(cell, op, id, gpu_ns)
}

#[inline(never)]
fn channel_started_under_lock(cell: &Cell, op: Handle, id: u8, gpu_ns: u64) -> Option<Handle> {
    if op.is(Tag::Overflow) {
        cell.with_flight(|flight| flight.overflow_started(op));
    }
    op.is(Tag::Op).then_some(())?;
    cell.with_flight(|flight| {
        cell.proxy.draft.claim();
        if !cell.proxy.draft.start(op, id, gpu_ns) {
            flight.learn(op.serial(), Channels::start(id, gpu_ns));
        }
        op.channel(id)
    })
}

/// Takes a stop that needs no lock. False if it is for [`stop`], or is a second plugin's.
#[inline(always)]
pub(crate) fn stop_if_quick(handle: Handle) -> bool {
    if handle.is(Tag::Channel) {
        TABLE[handle.cell()].proxy.ended.load(Relaxed) == handle.bits()
    } else if handle.is(Tag::ProxyStep) {
        links::stop_untimed_step(handle)
    } else if handle.is(Tag::LoneCall) {
        TABLE[handle.cell()].open_call.set_launching(Handle::NULL);
        true
    } else {
        handle.is(Tag::Op) || (handle.is(Tag::Launch) && !batch::may_be_open(handle))
    }
}

pub(crate) fn stop(handle: Handle) {
    if handle.is(Tag::Channel) {
        channel_ended(handle, 0);
    } else if handle.is(Tag::ProxyStep) {
        links::stop_timed_step(handle);
    } else if handle.is(Tag::ProxyOp) {
        links::stop_op(handle);
    } else if handle.is(Tag::UserGroup) {
        TABLE[handle.cell()].open_call.set_launching(Handle::NULL);
        batch::end(Handle::new(Tag::UserGroup, 0, 0, handle.number()));
    } else {
        batch::end(handle);
    }
}

/// NCCL says so twice: first with the GPU's time, then with a stop, for which the time is 0.
#[inline(always)]
pub(crate) fn channel_ended(channel: Handle, gpu_ns: u64) {
    let cell = &TABLE[channel.cell()];
    cell.proxy.ended.store(channel.bits(), Relaxed);
    match if gpu_ns == 0 { End::Declined } else { cell.proxy.draft.end(channel, gpu_ns) } {
        End::Noted => {}
        End::Last => cell.hand_over_draft(),
        End::Declined => channel_ended_under_lock(cell, channel, gpu_ns),
    }
}

#[inline(never)]
fn channel_ended_under_lock(cell: &Cell, channel: Handle, gpu_ns: u64) {
    cell.with_flight(|flight| {
        flight.learn(channel.serial(), Channels::end(channel.detail(), gpu_ns))
    });
}
