//! One NCCL communicator: it turns NCCL's tasks into the profiler's ops.

use collscope_profiler::{CommInfo, Communicator, DType, Op, OpKind, resident};

use crate::batch;
use crate::descriptor::{Task, Text};
use crate::flight::Flight;
use crate::handle::{Call, Handle, Tag};
use crate::kernel::{CHANNELS, Expected};
use crate::names::{Algos, TypeByte};
use crate::process;
use crate::sequence::Sequence;
use crate::setup::Session;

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
}

/// The application's call behind a task, as far as it is known.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub call: Call,
    pub stream: Option<u64>,
}

pub(crate) struct Comm {
    pub flight: Flight,
    recorder: Communicator,
    rank: u32,
    size: u32,
    kernel_events: bool,
    sequence: Sequence,
    algos: Algos,
    /// The last collective's launch and handle, to tell an event that is sent twice.
    last: (Handle, Option<Handle>),
}

impl Comm {
    /// `tick` is called every so often on the watchdog's thread.
    pub fn new(
        session: &Session,
        identity: &Identity<'_>,
        kernel_events: bool,
        cell: usize,
        first_serial: u64,
        tick: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let &Identity { id, rank, size, name } = identity;
        let (profiler, device) = (&session.profiler, process::cuda_device());
        // No global rank is given: the reader, which sees all processes, is the better judge of
        // whether the launcher's ranks or the largest communicator's tell them apart.
        let mut info = CommInfo::new(LIBRARY, id, rank, size);
        if !name.is_empty() {
            info = info.name(name);
        }
        if let Some(device) = device {
            info = info.device(device);
        }
        let builder = profiler.communicator(info);
        let builder = if kernel_events {
            builder.poll_errors(move || {
                tick();
                None
            })
        } else {
            // There is nothing to time.
            builder.sampling_weight(0)
        };
        Self {
            flight: Flight::new(profiler.clone(), session.clock(device), cell, first_serial),
            recorder: builder.register(),
            rank,
            size,
            kernel_events,
            sequence: Sequence::default(),
            algos: Algos::default(),
            last: (Handle::NULL, None),
        }
    }

    #[inline(always)]
    pub fn collective(
        &mut self,
        task: &Task,
        origin: Origin,
        seq: u64,
        root: u32,
        [algo, protocol]: [Text<'_>; 2],
    ) -> Option<Handle> {
        if task.kind.is_p2p() || self.is_uncounted_replay(origin) {
            return None;
        }
        if self.sequence.repeats(task.kind, seq) {
            // v4 does not say what is a replay, but NCCL gives an uncounted one no new number.
            if !self.kernel_events || (task.launch == self.last.0 && task.launch.is(Tag::Launch)) {
                return self.last.1;
            }
        }
        let (count, dtype) = as_called(task, origin.call);
        let op = Op::new(task.kind, count, dtype);
        let op = if task.kind.has_root() { op.peer(root) } else { op };
        let mut op = op.op_count(seq).sample_count(self.sequence.advance(task.kind, seq));
        if let Some(label) = self.algos.label(algo, protocol) {
            op = op.algo(label);
        }
        let expected = match task.channels {
            channels @ 1..=CHANNELS => Expected::Exactly(channels),
            _ => Expected::Unknown,
        };
        self.last = (task.launch, self.issue(op, origin, Handle::NULL, task.launch, expected));
        self.last.1
    }

    #[inline(never)]
    pub fn transfer(&mut self, task: &Task, origin: Origin, peer: u32) -> Option<Handle> {
        if peer >= self.size || self.is_uncounted_replay(origin) {
            return None;
        }
        let op = match task.kind {
            OpKind::Send => Op::send(task.count, task.dtype, peer),
            OpKind::Recv => Op::recv(task.count, task.dtype, peer),
            _ => return None,
        };
        // NCCL reports only the channels that carry data to another rank.
        let expected = match task.channels {
            _ if task.count == 0 || peer == self.rank => Expected::Nothing,
            channels @ 1..=CHANNELS => Expected::AtMost(channels),
            _ => Expected::Unknown,
        };
        self.issue(op, origin, task.launch, task.launch, expected)
    }

    /// Without kernel events only the ranks with network traffic hear of a replay, and recording
    /// it there would put them out of step with the rest.
    #[inline(always)]
    fn is_uncounted_replay(&self, origin: Origin) -> bool {
        origin.call.captured && !self.kernel_events
    }

    /// `batch` holds for an op outside any group of the application's.
    #[inline(always)]
    fn issue(
        &mut self,
        op: Op<'_>,
        Origin { call, stream }: Origin,
        batch: Handle,
        launch: Handle,
        expected: Expected,
    ) -> Option<Handle> {
        let op = stream.map_or(op, |stream| op.stream(stream)).no_call_site();
        let batch = match call.group {
            0 => batch,
            group => Handle::new(Tag::UserGroup, 0, 0, group),
        };
        // Room is made first, since that also frees slots in the record's ring.
        let watched = self.kernel_events && self.flight.admit(launch);
        if watched && batch == Handle::NULL && !resident::has_outer_layer() {
            return Some(self.flight.add(
                expected,
                #[inline(always)]
                || self.recorder.begin_exclusive(op),
            ));
        }
        // Passing on a copy lets the usual case keep `op` out of memory.
        self.issue_unusual(&{ op }, batch, watched.then_some(expected))
    }

    #[inline(never)]
    fn issue_unusual(
        &mut self,
        op: &Op<'_>,
        batch: Handle,
        watched: Option<Expected>,
    ) -> Option<Handle> {
        let op = resident::within_outer_call(&self.recorder, *op);
        let mut op = batch::begin(batch, &self.recorder, &op);
        if let Some(expected) = watched {
            return Some(self.flight.add(expected, || op));
        }
        // Dropped, it is recorded as issued, with an unknown result.
        op.drop_sample();
        self.kernel_events.then(|| self.flight.overflow())
    }

    pub fn close(self) {
        let profiler = self.recorder.profiler().clone();
        self.flight.close();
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
