//! The one handler behind every ABI version: it takes each event to its communicator.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use crate::abi::guarded;
use crate::comm::{Comm, Identity, Origin};
use crate::descriptor::Event;
use crate::draft::{Draft, End};
use crate::flight::Flight;
use crate::handle::{CELLS, Call, Handle, Tag};
use crate::kernel::Channels;
use crate::lock::Lock;
use crate::setup::Session;
use crate::{batch, names};

/// Calls on a communicator's further streams are recorded without one.
const STREAMS: usize = 10;
/// A thread may be stopped inside a callback while another exits.
const EXIT_PATIENCE: Duration = Duration::from_millis(20);

/// The place of one communicator. It is never freed, so any handle may look into it.
#[repr(align(64))]
struct Cell {
    tenant: Lock<Tenant>,
    launches: AtomicU64,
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
    /// Odd while the cell is taken.
    generation: u64,
    /// Where the next communicator's ops start to count, so that no stale handle names one.
    next_serial: u64,
    comm: Option<Box<Comm>>,
}

static TABLE: [Cell; CELLS] = [const {
    Cell {
        tenant: Lock::new(Tenant { generation: 0, next_serial: 0, comm: None }),
        launches: AtomicU64::new(0),
        streams: [const { AtomicU64::new(0) }; STREAMS],
        proxy: Proxy { draft: Draft::new(), ended: AtomicU64::new(0) },
    }
}; CELLS];

impl Tenant {
    #[inline(always)]
    fn comm(&mut self, context: Handle) -> Option<&mut Comm> {
        self.comm.as_deref_mut().filter(|_| self.generation == context.number())
    }
}

impl Cell {
    /// The communicator's ops, brought up to date with the draft.
    #[inline(always)]
    fn flight<'a>(&self, comm: &'a mut Comm) -> &'a mut Flight {
        if let Some((op, channels)) = self.proxy.draft.read() {
            comm.flight.learn(op.number(), channels);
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
    kernel_events: bool,
) -> Option<Handle> {
    let claim = |(index, cell): (usize, &Cell)| {
        // A cell that is locked is in use, or was when this process was forked.
        let mut tenant = cell.tenant.try_lock().filter(|tenant| tenant.generation % 2 == 0)?;
        tenant.generation += 1;
        Some((Handle::new(Tag::Context, index, 0, tenant.generation), tenant.next_serial))
    };
    let Some((context, first_serial)) = TABLE.iter().enumerate().find_map(claim) else {
        log::warn!("communicator {:#x} is not profiled: {CELLS} are open already", identity.id);
        return None;
    };
    let cell = &TABLE[context.cell()];
    names::forget();
    cell.streams.iter().for_each(|place| place.store(0, Relaxed));
    let tick = move || {
        // The watchdog must not wait for NCCL's threads; the next tick will do as well.
        guarded(|| cell.tenant.try_lock()?.comm(context).map(|comm| cell.flight(comm).tick()));
    };
    let comm = Comm::new(session, identity, kernel_events, context.cell(), first_serial, tick);
    cell.tenant.lock().comm = Some(Box::new(comm));
    Some(context)
}

/// Ends a communicator and flushes the record.
pub(crate) fn close(context: Handle) -> Option<()> {
    let cell = &TABLE[context.cell()];
    let mut tenant = context.is(Tag::Context).then(|| cell.tenant.lock())?;
    tenant.next_serial = cell.flight(tenant.comm(context)?).next_serial();
    cell.proxy.draft.release();
    tenant.generation += 1;
    let comm = tenant.comm.take()?;
    drop(tenant);
    comm.close();
    Some(())
}

/// Ends the ops that were only waiting for a tick. Many jobs exit without destroying anything.
pub(crate) fn before_exit() {
    for cell in &TABLE {
        let once_more = || {
            thread::sleep(EXIT_PATIENCE);
            cell.tenant.try_lock()
        };
        // An unused cell's page is only read, and so never becomes resident.
        if cell.launches.load(Relaxed) > 0
            && let Some(mut tenant) = cell.tenant.try_lock().or_else(once_more)
            && let Some(comm) = &mut tenant.comm
        {
            cell.flight(comm).settle();
        }
    }
}

#[inline(always)]
pub(crate) fn start(context: Handle, event: Event<'_>) -> Option<Handle> {
    if !context.is(Tag::Context) {
        return None;
    }
    let cell = &TABLE[context.cell()];
    match event {
        Event::UserGroup => Some(batch::user_group()),
        Event::Call { group, dtype, stream, captured } => {
            // A graph is replayed outside the group, and on any stream.
            let group = if group.is(Tag::UserGroup) && !captured { group.number() } else { 0 };
            let stream = if captured { u8::MAX } else { cell.stream_index(stream) };
            Some(Call { group, dtype, stream, captured }.pack())
        }
        // Without this handle, or the call's, NCCL would give all replays of a graph one number.
        Event::Launch => {
            // If two threads raced here, two launches would pass for one, which is harmless.
            let number = cell.launches.load(Relaxed) + 1;
            cell.launches.store(number, Relaxed);
            Some(Handle::new(Tag::Launch, context.cell(), 0, number))
        }
        Event::Collective { task, seq, root, algo, protocol } => {
            let origin = cell.origin(task.call);
            cell.tenant.lock().comm(context)?.collective(&task, origin, seq, root, [algo, protocol])
        }
        Event::Transfer { task, peer } => {
            let origin = cell.origin(task.call);
            cell.tenant.lock().comm(context)?.transfer(&task, origin, peer)
        }
        Event::Channel { op, id, gpu_ns } => channel_started(op, id, gpu_ns),
    }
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
            flight.learn(op.number(), Channels::start(id, gpu_ns));
        }
        op.channel(id)
    })
}

/// Most stops say nothing new. An op's own only means that it is enqueued.
#[inline(always)]
pub(crate) fn awaits_stop(handle: Handle) -> bool {
    if handle.is(Tag::Channel) {
        TABLE[handle.cell()].proxy.ended.load(Relaxed) != handle.bits()
    } else {
        batch::may_be_open(handle)
    }
}

pub(crate) fn stop(handle: Handle) {
    if handle.is(Tag::Channel) { channel_ended(handle, 0) } else { batch::end(handle) }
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
        flight.learn(channel.number(), Channels::end(channel.detail(), gpu_ns))
    });
}
