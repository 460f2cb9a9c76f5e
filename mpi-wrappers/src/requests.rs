//! Ops that outlive their call, and the table from request handles to them.
//!
//! A handle does not identify a request. MPI gives one constant to all sends that completed at once,
//! and hands a completed request's handle to another thread before its wait has returned. So each
//! entry has a serial number, and a wait notes the numbers before it is passed on.

use std::ffi::c_int;
use std::ops::DerefMut;
use std::sync::Arc;

use collscope_profiler::{ActiveOp, CallSite, Moment, Op, SpinLock, Waiting};
use rustc_hash::FxHashMap;

use crate::abi::Handle;
use crate::comms::Comm;
use crate::library::{Library, Status};
use crate::process::Process;

/// More receives than this cannot be between their completion and their waits' return.
const MOST_DISPLACED: usize = 1024;

/// What it takes to make sense of a receive's status.
#[derive(Clone, Copy)]
pub(crate) struct Receive {
    peer_offset: u32,
    peer: Option<u32>,
    tag: Option<u32>,
}

impl Receive {
    #[inline(always)]
    pub fn new(comm: &Comm, peer: Option<u32>, tag: Option<u32>) -> Self {
        Self { peer_offset: comm.peer_offset(), peer, tag }
    }

    /// Tells the op what arrived. Without a status, that is what it asked for.
    #[inline(always)]
    pub fn note(self, op: &mut ActiveOp, library: &Library, status: Option<Status>) {
        let source = status.and_then(|status| u32::try_from(status.source).ok());
        let peer = self.peer.or(source.map(|source| source + self.peer_offset));
        let tag = self.tag.or(status.map(|status| status.tag as u32)).unwrap_or(u32::MAX);
        op.received(peer, tag, status.and_then(|status| library.bytes_received(status)));
    }
}

/// How a call that completes ops ended.
#[derive(Clone, Copy)]
pub(crate) struct Ending {
    pub code: c_int,
    /// When the wait began, if not with the op.
    pub since: Option<Moment>,
    pub now: Moment,
    /// How many ops it completed.
    pub sharers: u32,
}

impl Ending {
    #[inline(always)]
    pub fn of_call(code: c_int, sharers: u32) -> Self {
        Self { code, since: None, now: Moment::now(), sharers }
    }
}

/// An op that has begun.
pub(crate) struct Pending {
    op: ActiveOp,
    receive: Option<Receive>,
    cancelled: bool,
}

impl Pending {
    #[inline(always)]
    pub fn new(op: ActiveOp) -> Self {
        Self::transfer(op, None)
    }

    #[inline(always)]
    pub fn transfer(op: ActiveOp, receive: Option<Receive>) -> Self {
        Self { op, receive, cancelled: false }
    }

    #[inline(always)]
    pub fn end(mut self, library: &Library, status: Option<Status>, ending: Ending) {
        if ending.code != 0 {
            self.op.refuse(ending.code);
        } else if self.cancelled && status.is_none_or(|status| library.was_cancelled(status)) {
            self.op.cancel();
        } else {
            self.receive.inspect(|receive| receive.note(&mut self.op, library, status));
            self.op.finish_wait(ending.since, ending.now, ending.sharers);
        }
    }

    /// Ends an op that nobody waited for.
    fn end_unwaited(self, library: &Library) {
        let now = Moment::now();
        self.end(library, None, Ending { code: 0, since: Some(now), now, sharers: 1 });
    }
    #[inline(always)]
    pub fn is_receive(&self) -> bool {
        self.receive.is_some()
    }
}

/// An op that each `MPI_Start` begins again.
pub(crate) struct Persistent {
    comm: Arc<Comm>,
    op: Op<'static>,
    receive: Option<Receive>,
    /// For a collective: the number of the collective that set it up, and how often it has started.
    starts: Option<(u64, u64)>,
}

impl Persistent {
    pub fn collective(comm: Arc<Comm>, op: Op<'static>, set_up: u64) -> Self {
        Self { comm, op: op.nonblocking(), receive: None, starts: Some((set_up, 0)) }
    }

    pub fn transfer(comm: Arc<Comm>, op: Op<'static>, receive: Option<Receive>) -> Self {
        Self { comm, op, receive, starts: None }
    }

    fn start(&mut self, process: &Process, site: CallSite) -> Pending {
        let mut op = self.op.call_site(site);
        if let Some((set_up, starts)) = &mut self.starts {
            op = op.persistent(*set_up, *starts);
            *starts += 1;
        }
        Pending::transfer(self.comm.begin_rare(process, op), self.receive)
    }
}

#[derive(Default)]
pub(crate) struct Request {
    serial: u64,
    pending: Option<Pending>,
    second: Option<Box<Pending>>,
    persistent: Option<Box<Persistent>>,
}

impl From<Pending> for Request {
    #[inline(always)]
    fn from(pending: Pending) -> Self {
        Self { pending: Some(pending), ..Self::default() }
    }
}

impl From<Persistent> for Request {
    fn from(persistent: Persistent) -> Self {
        Self { persistent: Some(Box::new(persistent)), ..Self::default() }
    }
}

impl Request {
    /// MPICH 4 leaves the status of `MPI_Isendrecv` empty, so the receive is the op that gets none.
    pub fn of_both([pending, second]: [Option<Pending>; 2]) -> Self {
        Self { pending, second: second.map(Box::new), ..Self::default() }
    }

    #[inline(always)]
    fn ops(&mut self) -> impl Iterator<Item = &mut Pending> {
        self.pending.iter_mut().chain(self.second.as_deref_mut())
    }

    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn op_count(&self) -> u32 {
        u32::from(self.pending.is_some()) + u32::from(self.second.is_some())
    }

    /// Whether its end cannot be recorded without its status.
    pub fn needs_status(&self) -> bool {
        self.pending.as_ref().is_some_and(|it| it.receive.is_some() || it.cancelled)
    }

    #[inline(always)]
    pub fn wait(&mut self, how: Waiting, now: Moment) {
        for pending in self.ops() {
            pending.op.wait(how, now);
        }
    }

    pub fn stop_waiting(&mut self) {
        self.ops().for_each(|pending| pending.op.stop_waiting());
    }

    /// Whether that succeeds is known only at its completion.
    pub fn cancel(&mut self) {
        self.ops().for_each(|pending| pending.cancelled = true);
    }

    pub fn start(&mut self, process: &Process, site: CallSite) {
        if let Some(persistent) = &mut self.persistent {
            let earlier = self.pending.replace(persistent.start(process, site));
            earlier.into_iter().for_each(|earlier| earlier.end_unwaited(process.library));
        }
    }

    #[inline(always)]
    pub fn end(self, library: &Library, status: Option<Status>, ending: Ending) {
        self.pending.into_iter().for_each(|it| it.end(library, status, ending));
        self.second.into_iter().for_each(|it| it.end(library, None, ending));
    }

    pub fn end_unwaited(self, library: &Library) {
        let ops = self.pending.into_iter().chain(self.second.map(|second| *second));
        ops.for_each(|pending| pending.end_unwaited(library));
    }
}

#[derive(Default)]
pub(crate) struct Table {
    by_handle: FxHashMap<Handle, Request>,
    /// Completed receives whose handle has gone to another request before their wait returned.
    displaced: Vec<Request>,
    serials: u64,
}

impl Table {
    #[inline(always)]
    pub fn get(&mut self, handle: Handle) -> Option<&mut Request> {
        self.by_handle.get_mut(&handle)
    }

    pub fn remove(&mut self, handle: Handle) -> Option<Request> {
        self.by_handle.remove(&handle)
    }

    /// Takes the ops of a request that has completed. A persistent request itself stays.
    #[inline(always)]
    pub fn take_completed(&mut self, handle: Handle, serial: u64) -> Option<Request> {
        match self.by_handle.entry(handle) {
            std::collections::hash_map::Entry::Occupied(mut entry)
                if entry.get().serial == serial =>
            {
                match entry.get().persistent {
                    Some(_) => entry.get_mut().pending.take().map(Request::from),
                    None => Some(entry.remove()),
                }
            }
            _ => {
                let index = self.displaced.iter().position(|request| request.serial == serial)?;
                Some(self.displaced.swap_remove(index))
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Requests(SpinLock<Table>);

impl Requests {
    /// Make no MPI call, and end no op, while it is locked.
    #[inline(always)]
    pub fn lock(&self) -> impl DerefMut<Target = Table> {
        self.0.lock()
    }

    /// A request that had the same handle has completed.
    pub fn insert(&self, library: &Library, handle: Handle, mut request: Request) {
        let mut table = self.lock();
        table.serials += 1;
        request.serial = table.serials;
        let Some(earlier) = table.by_handle.insert(handle, request) else { return };
        if earlier.needs_status() && table.displaced.len() < MOST_DISPLACED {
            return table.displaced.push(earlier);
        }
        drop(table);
        earlier.end_unwaited(library);
    }

    /// MPI is finalized. Receives that are still posted will never get a message.
    pub fn clear(&self, library: &Library) {
        let table = std::mem::take(&mut *self.lock());
        for mut request in table.by_handle.into_values().chain(table.displaced) {
            request.ops().for_each(|pending| pending.cancelled |= pending.receive.is_some());
            request.end_unwaited(library);
        }
    }
}
