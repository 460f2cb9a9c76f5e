//! One call, from when it is posted until it ends or is given up.
//!
//! | The call's memory | What MPI is shown | If the call is given up |
//! |---|---|---|
//! | Borrowed | A staging copy | The copy is leaked |
//! | A `Buffer` of this backend | The buffer | It is leaked, and refuses all access |
//! | Owned, by an asynchronous call | That memory | It is leaked |
//! | Any, in a blocking call | That memory | It never is |

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, ptr};

use collscope_model::{DType, OpKind, Phase, ReduceOp, text};
use collscope_profiler::ActiveOp;
use mpi::ffi::{self, MPI_Request, MPI_Status};

use super::memory::Block;
use super::post::{Counts, post};
use super::runtime::check;
use super::{Link, types};
use crate::memory::{Memory, Place, Region};
use crate::transport::Request;
use crate::{Error, ErrorKind};

/// How a call is made.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Manner {
    /// The caller polls it to its end within the borrow of its memory.
    Polled,
    /// It owns its memory, which the caller must leak when [`PostedCall::holds_memory`] says so.
    Owning,
    /// MPI has finished it when it has been posted. Only for collectives.
    Blocking,
}

/// What MPI is shown for an input or an output.
enum Shown {
    Owned(*mut u8),
    Buffer(*mut u8, Arc<dyn Memory>),
    Copy(Block),
}

impl Shown {
    /// The region itself, if it can be kept.
    fn direct(region: Region<'_>, dtype: DType, manner: Manner) -> Option<Self> {
        // The dangling address of an empty region could be that of MPI_IN_PLACE.
        if region.bytes == 0 || !region.ptr().addr().is_multiple_of(dtype.size()) {
            return None;
        }
        match region.place {
            _ if manner == Manner::Blocking => Some(Self::Owned(region.ptr())),
            Place::Buffer(memory) if Block::behind(&**memory).is_some() => {
                Some(Self::Buffer(region.ptr(), memory.clone()))
            }
            // A raw address may be of memory that the call does not own.
            Place::Raw => None,
            _ => (manner == Manner::Owning).then(|| Self::Owned(region.ptr())),
        }
    }

    fn ptr(&self) -> *mut u8 {
        match self {
            Self::Owned(start) | Self::Buffer(start, _) => *start,
            Self::Copy(block) => block.ptr(),
        }
    }

    fn block(&self) -> Option<&Block> {
        match self {
            Self::Owned(_) => None,
            Self::Buffer(_, memory) => Block::behind(&**memory),
            Self::Copy(block) => Some(block),
        }
    }
}

pub(super) struct PostedCall {
    link: Arc<Link>,
    handle: MPI_Request,
    /// `None` once the call has ended.
    op: Option<ActiveOp>,
    /// The input and the output, while MPI may use them.
    shown: Option<[Shown; 2]>,
    counts: Counts,
    /// Where the result belongs, and its bytes.
    output: (*mut u8, usize),
    kind: OpKind,
    dtype: DType,
    averages: bool,
    peer: u32,
    began: Instant,
    timeout: Duration,
}

// SAFETY: only a call that owns its buffers changes threads, and then MPI allows all threads.
unsafe impl Send for PostedCall {}

impl PostedCall {
    /// Records and posts a call.
    pub fn begin(link: &Arc<Link>, request: &Request<'_>, manner: Manner) -> Result<Self, Error> {
        // A blocking collective must not hold up another thread's sends and receives.
        let _order = (manner != Manner::Blocking).then(|| link.order.lock());
        let mut op = request.begin();
        op.started();
        op.start_phase(Phase::Data);
        if request.kind.is_p2p() {
            op.waiting_on(request.peer);
        }
        let mut posted = Self {
            link: link.clone(),
            // SAFETY: the shim's constants never change.
            handle: unsafe { ffi::RSMPI_REQUEST_NULL },
            op: Some(op),
            shown: None,
            counts: Counts::default(),
            output: (request.output.ptr(), request.output.bytes),
            kind: request.kind,
            dtype: request.dtype,
            averages: request.kind.reduces() && request.reduction == ReduceOp::Avg,
            peer: request.peer,
            began: Instant::now(),
            timeout: request.timeout(),
        };
        match link.healthy().and_then(|()| posted.post(link, request, manner)) {
            Ok(()) => Ok(posted),
            // The peers may have posted theirs, which our next call must not be paired with.
            Err(error) => Err(posted.give_up(error)),
        }
    }

    fn post(&mut self, link: &Link, request: &Request<'_>, manner: Manner) -> Result<(), Error> {
        let Request { input, output, dtype, .. } = *request;
        self.counts = Counts::of(request)?;
        let show = |region: Region<'_>, must_copy: bool| {
            let direct = Shown::direct(region, dtype, manner).filter(|_| !must_copy);
            direct.map_or_else(|| link.staging.take(region.bytes).map(Shown::Copy), Ok)
        };
        // MPI_IN_PLACE has no portable value, so the smaller of two that overlap is copied.
        let end = |region: Region<'_>| region.address + region.bytes as u64;
        let overlap = input.address < end(output) && output.address < end(input);
        let into = show(output, overlap && output.bytes < input.bytes)?;
        let from = match request.kind {
            // `post` copies it to the output, and MPI never sees it.
            OpKind::Broadcast => Shown::Owned(input.ptr()),
            _ => show(input, overlap && !matches!(into, Shown::Copy(_)))?,
        };
        if let Shown::Copy(block) = &from {
            // SAFETY: the block is ours and large enough, and the request's input is readable.
            unsafe { ptr::copy_nonoverlapping(input.ptr(), block.ptr(), input.bytes) };
        }
        let (comm, buffers) = (link.comm.handle, [from.ptr(), into.ptr()]);
        let _turn = link.comm.runtime.enter()?;
        let handle = (manner != Manner::Blocking).then_some(&mut self.handle);
        // SAFETY: it is this thread's turn, and `self` keeps all until MPI is done.
        let code = unsafe { post(comm, request, buffers, &self.counts, handle) };
        check("make the MPI call", code)?;
        self.shown = Some([from, into]);
        Ok(())
    }

    /// Lets MPI make progress. Returns the outcome, once, when the call ends or is given up.
    pub fn poll(&mut self, now: Instant) -> Option<Result<(), Error>> {
        let error = match self.test() {
            Ok(true) => {
                self.finish();
                return Some(Ok(()));
            }
            Err(error) => error,
            Ok(false) if now.duration_since(self.began) > self.timeout => self.timed_out(),
            Ok(false) => self.link.healthy().err()?,
        };
        Some(Err(self.give_up(error)))
    }

    /// Whether MPI may still use the call's memory.
    pub fn holds_memory(&self) -> bool {
        self.shown.is_some()
    }

    fn test(&mut self) -> Result<bool, Error> {
        let _turn = self.link.comm.runtime.enter()?;
        // SAFETY: a status is plain integers.
        let (mut done, mut status) = (0, unsafe { mem::zeroed::<MPI_Status>() });
        // SAFETY: the request is live, and it is this thread's turn.
        let code = unsafe { ffi::MPI_Test(&mut self.handle, &mut done, &mut status) };
        check("finish the MPI call", code)?;
        if done != 0 && self.kind == OpKind::Recv {
            let (mut count, expected) = (0, self.counts.each);
            // SAFETY: the status is that of a finished receive.
            unsafe { ffi::MPI_Get_count(&status, types::datatype(self.dtype), &mut count) };
            if count != expected {
                let (peer, dtype) = (self.peer, self.dtype);
                let message = format!("recv: rank {peer} sent less than {expected} {dtype}");
                return Err(Error::naming(ErrorKind::Mismatch, vec![peer], message));
            }
        }
        Ok(done != 0)
    }

    /// Ends a call that MPI has finished.
    pub fn finish(&mut self) {
        let ((to, bytes), shown) = (self.output, self.shown.take().expect("polled to one end"));
        if self.averages {
            let ranks = self.link.comm.identity.size;
            // SAFETY: what MPI is shown is aligned, and MPI is done with it.
            unsafe { types::divide(shown[1].ptr(), bytes, self.dtype, ranks) };
        }
        if let Shown::Copy(block) = &shown[1] {
            // SAFETY: the output is still borrowed or owned, and the block is at least as large.
            unsafe { ptr::copy_nonoverlapping(block.ptr(), to, bytes) };
        }
        for side in shown {
            if let Shown::Copy(block) = side {
                self.link.staging.put(block);
            }
        }
        self.op.take().map(ActiveOp::finish);
    }

    #[cold]
    fn timed_out(&self) -> Error {
        let (kind, name, peer) = (self.kind, &self.link.comm.name, self.peer);
        let limit = text::duration(self.timeout.as_nanos() as u64);
        if kind.is_p2p() {
            let message = format!("{kind} with rank {peer} on {name:?} timed out after {limit}");
            return Error::naming(ErrorKind::Timeout, vec![peer], message);
        }
        let seq = self.op.as_ref().map_or(0, ActiveOp::seq);
        Error::new(ErrorKind::Timeout, format!("{kind} #{seq} on {name:?} timed out after {limit}"))
    }

    /// Fails the communicator, and returns its first cause.
    #[cold]
    fn give_up(&mut self, error: Error) -> Error {
        let error = self.link.fail(error);
        if let Some(op) = self.op.take() {
            op.fail_with(error.result(), error.code(), error.message());
        }
        error
    }
}

impl Drop for PostedCall {
    fn drop(&mut self) {
        if let Some(shown) = &self.shown {
            shown.iter().filter_map(Shown::block).for_each(Block::forfeit);
            mem::forget(mem::take(&mut self.counts));
        }
    }
}
