//! One op in flight. Its algorithm is a future that is pending while it waits for a peer, so that
//! one thread can drive many ops, and can abandon one at any wait.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::hint;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::task::Poll;
use std::time::Duration;

use collscope_model::{DType, OpKind, Phase, ReduceOp, WorkResult};
use collscope_profiler::ActiveOp;

use super::endpoint::Endpoint;
use super::segment::{Channel, Sequence};
use super::signature::Signature;
use super::simd::Span;
use super::wait::Goal;
use super::{collective, transfer};
use crate::transport::{Request, fail_op};
use crate::{Algo, Error};

/// How often a rank with a CPU of its own looks for a peer before it starts to keep time.
pub const SPINS: u32 = 256;

/// An op's arguments, without the lifetimes that would keep it on one thread.
pub struct Args {
    pub kind: OpKind,
    pub dtype: DType,
    pub reduction: ReduceOp,
    pub algo: Algo,
    pub peer: usize,
    /// The bytes of `count` elements.
    pub block: usize,
    pub input: Span,
    pub output: Span,
    pub signature: Signature,
    pub timeout: Option<Duration>,
    pub rare: Option<Box<Rare>>,
}

/// What few ops have, kept apart so that the others stay small.
pub enum Rare {
    /// An all-to-all-v's elements to and from each rank.
    Counts([Vec<usize>; 2]),
    /// Why this rank will not run the op.
    Refusal(Error),
    /// The op ends connecting, so a rank that is absent has never come.
    Connecting,
}

impl Args {
    /// # Safety
    ///
    /// The request's buffers must stay borrowed until the op has ended.
    #[inline]
    pub unsafe fn of(request: &Request<'_>) -> Self {
        let &Request { kind, dtype, reduction, algo, input, output, .. } = request;
        Self {
            kind,
            dtype,
            reduction,
            algo,
            peer: request.peer as usize,
            block: request.count.wrapping_mul(dtype.size()),
            // SAFETY: the caller's promise. Algorithms write only to the output.
            input: unsafe { Span::new(input.ptr(), input.bytes) },
            // SAFETY: as above.
            output: unsafe { Span::new(output.ptr(), output.bytes) },
            signature: Signature::of(request),
            timeout: request.own_timeout,
            rare: request.counts.map(|counts| Box::new(Rare::Counts(counts.map(<[_]>::to_vec)))),
        }
    }
}

/// An op's place in its sequence.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub number: u64,
    /// This rank had seen a failure before the op was issued.
    pub void: bool,
    /// The quick path has posted the op's opening.
    pub posted: bool,
}

impl Endpoint {
    /// The channel of a send or receive.
    pub fn channel(&self, args: &Args) -> Option<&Channel> {
        match args.kind {
            OpKind::Send => Some(self.segment.channel(self.rank, args.peer)),
            OpKind::Recv => Some(self.segment.channel(args.peer, self.rank)),
            _ => None,
        }
    }

    #[inline]
    fn sequence(&self, args: &Args) -> &Sequence {
        match args.kind {
            OpKind::Send => &self.segment.channel(self.rank, args.peer).sends,
            OpKind::Recv => &self.segment.channel(args.peer, self.rank).receives,
            _ => &self.me().collectives,
        }
    }

    #[inline]
    pub fn take_ticket(&self, args: &Args) -> Ticket {
        let number = self.sequence(args).issued.fetch_add(1, SeqCst);
        Ticket { number, void: self.me().stopped.load(SeqCst), posted: false }
    }
}

pub struct Task<'a> {
    pub end: &'a Endpoint,
    pub args: Args,
    pub ticket: Ticket,
    /// The thread has no other op to turn to.
    alone: bool,
    op: RefCell<Option<ActiveOp>>,
    /// What the future waits for, and from which rank.
    pub blocked: Cell<Option<(Goal<'a>, usize)>>,
    /// The collective's first step, while the peers' signatures are awaited.
    pub opening: Cell<Option<u64>>,
    /// Peers have been told that they may write to the output.
    pub exposed: Cell<bool>,
    /// When the op first had to wait for long, so that a quick one never reads the clock.
    pub since: Cell<Option<Duration>>,
    /// When the peers were last checked for life.
    pub checked: Cell<Option<Duration>>,
}

impl<'a> Task<'a> {
    #[inline]
    pub fn new(
        end: &'a Endpoint,
        args: Args,
        ticket: Ticket,
        op: Option<ActiveOp>,
        alone: bool,
    ) -> Self {
        Self {
            end,
            args,
            ticket,
            alone,
            op: RefCell::new(op),
            blocked: Cell::new(None),
            opening: Cell::new(None),
            exposed: Cell::new(false),
            since: Cell::new(None),
            checked: Cell::new(None),
        }
    }

    /// The whole op. Its outcome, or the reason to abandon it, goes to [`end`](Self::end).
    pub async fn run(&self) -> Result<(), Error> {
        let (sequence, bell) = (self.end.sequence(&self.args), &*self.end.me().bell);
        if !self.ticket.posted && self.is_cut_off() {
            return Err(self.first_cause());
        }
        let turn = Goal { counter: &sequence.finished, target: self.ticket.number, bell };
        let queued = !self.alone || !turn.is_met();
        self.wait(turn, self.end.rank).await;
        // This reads the clock, and an op that is not told runs from its begin.
        if queued {
            self.record(|op| op.started());
        }
        match self.args.kind {
            OpKind::Send => transfer::send(self).await?,
            OpKind::Recv => transfer::receive(self).await?,
            _ => collective::run(self).await?,
        }
        sequence.finished.store(self.ticket.number + 1, Release);
        self.end.ring();
        Ok(())
    }

    /// Whether some rank has given this op up.
    #[inline]
    pub fn is_cut_off(&self) -> bool {
        let Ticket { number, void, .. } = self.ticket;
        match self.args.kind.is_p2p() {
            true => void || self.end.channel(&self.args).is_some_and(|c| c.cutoff.excludes(number)),
            false => self.end.segment.common().cutoff.excludes(number),
        }
    }

    #[cold]
    pub fn first_cause(&self) -> Error {
        self.end.failure().expect("a cause is published before any op is cut off")
    }

    #[inline]
    pub fn wait(&self, goal: Goal<'a>, peer: usize) -> impl Future<Output = ()> {
        poll_fn(move |_| {
            let spins = if self.alone && !self.end.pace.crowded { SPINS } else { 0 };
            for _ in 0..spins {
                if goal.is_met() {
                    return Poll::Ready(());
                }
                hint::spin_loop();
            }
            if goal.is_met() { Poll::Ready(()) } else { self.block(goal, peer) }
        })
    }

    #[cold]
    fn block(&self, goal: Goal<'a>, peer: usize) -> Poll<()> {
        if peer != self.end.rank {
            self.record(|op| op.waiting_on(peer as u32));
        }
        self.blocked.set(Some((goal, peer)));
        Poll::Pending
    }

    /// Whether polling the future would get it further.
    pub fn is_ready(&self) -> bool {
        self.blocked.get().is_none_or(|(goal, _)| goal.is_met())
    }

    /// Called before the future is polled again.
    pub fn unblock(&self) {
        if self.blocked.take().is_some() {
            self.record(|op| op.not_waiting());
        }
    }

    #[inline]
    fn record(&self, note: impl FnOnce(&mut ActiveOp)) {
        if let Some(op) = &mut *self.op.borrow_mut() {
            note(op);
        }
    }

    #[inline]
    pub fn enter(&self, phase: Phase) {
        self.record(|op| op.start_phase(phase));
    }

    #[inline]
    pub fn leave(&self, phase: Phase) {
        self.record(|op| op.end_phase(phase));
    }

    /// Records the outcome. A failure is published, and the communicator's first is returned.
    #[inline]
    pub fn end(&self, outcome: Result<(), Error>) -> Result<(), Error> {
        match outcome {
            Ok(()) => match self.op.take().map(ActiveOp::finish) {
                None | Some(WorkResult::Success) => Ok(()),
                Some(result) => Err(self.overruled(result)),
            },
            Err(error) => Err(self.fail(&error)),
        }
    }

    /// The data arrived, but the watchdog had already recorded a failure, which stands.
    #[cold]
    pub fn overruled(&self, result: WorkResult) -> Error {
        let first = self.end.offer_cause(&self.finished_too_late(result));
        self.end.stop(u64::MAX);
        first
    }

    #[cold]
    fn fail(&self, error: &Error) -> Error {
        let first = self.end.offer_cause(error);
        match self.end.channel(&self.args) {
            Some(channel) => {
                channel.cutoff.lower_to(self.ticket.number);
                self.end.stop(u64::MAX);
            }
            None => self.end.stop(self.ticket.number),
        }
        if self.exposed.get() {
            let output = self.args.output;
            // SAFETY: only an output with its own pages is exposed, and the op still borrows it.
            unsafe { self.end.arena.heap.withdraw(output.start(), output.len()) };
        }
        // The record then shows whom the op was lost to, not whom it happened to be awaiting.
        if let Some(&rank) = first.ranks().first()
            && first.kind().blames_peers()
            && rank as usize != self.end.rank
            && !self.args.kind.is_p2p()
        {
            self.record(|op| op.waiting_on(rank));
        }
        if let Some(op) = self.op.take() {
            fail_op(op, &first);
        }
        first
    }
}
