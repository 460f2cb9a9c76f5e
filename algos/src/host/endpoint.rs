//! One rank's end of a communicator, and the failure that all ends share.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

use super::arena::Arena;
use super::collective::Peer;
use super::segment::{Member, Segment};
use super::simd::Span;
use super::wait::Pace;
use crate::{Error, ErrorKind};

const NAMED_RANKS: usize = 8;

pub struct Endpoint {
    pub rank: usize,
    pub size: usize,
    pub segment: Segment,
    pub pace: Pace,
    /// Every rank is known to be done with the steps before this one.
    pub cleared: AtomicU64,
    /// Room for the list of buffers of a collective that needs no staging.
    pub spare_peers: Mutex<Vec<Peer>>,
    /// Collectives that took a ticket but are not in the record, which numbers only the others.
    pub unrecorded: AtomicU64,
    pub arena: Arc<Arena>,
    /// Each rank's number in the arena.
    pub arena_ranks: Box<[u32]>,
    /// The global rank of each rank; empty until the ranks have met.
    pub members: Vec<u32>,
    pub name: String,
    pub timeout: Duration,
    /// Whether this rank's `Cause` has been written.
    offered: Mutex<bool>,
}

impl Endpoint {
    /// Joins the segment at `offset`.
    pub fn join(
        arena: Arc<Arena>,
        offset: u64,
        rank: usize,
        arena_ranks: Box<[u32]>,
        name: &str,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let size = arena_ranks.len();
        let segment = Segment::map(&arena, offset, size)?;
        segment.member(rank).joined.store(true, Release);
        Ok(Self {
            rank,
            size,
            segment,
            pace: Pace::new(true),
            cleared: AtomicU64::new(0),
            spare_peers: Mutex::default(),
            unrecorded: AtomicU64::new(0),
            arena,
            arena_ranks,
            members: Vec::new(),
            name: name.into(),
            timeout,
            offered: Mutex::new(false),
        })
    }

    #[inline]
    pub fn me(&self) -> &Member {
        self.segment.member(self.rank)
    }

    /// The other ranks, starting with the next, so that not all ranks turn to the same one at once.
    #[inline]
    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let (rank, size) = (self.rank, self.size);
        (rank + 1..rank + size).map(move |peer| if peer < size { peer } else { peer - size })
    }

    /// The ranks that pass a test, in order.
    pub fn ranks_where(&self, test: impl Fn(usize, &Member) -> bool) -> Vec<u32> {
        let ranks = (0..self.size).filter(|&rank| test(rank, self.segment.member(rank)));
        ranks.map(|rank| rank as u32).collect()
    }

    /// Wakes those who wait for this rank.
    #[inline]
    pub fn ring(&self) {
        // With a CPU each, ranks rarely sleep, and a short first nap covers a missed ring.
        if self.pace.crowded { self.me().bell.ring() } else { self.me().bell.ring_unfenced() }
    }

    /// Whether a rank's process has gone. Costs a system call.
    pub fn is_dead(&self, rank: usize) -> bool {
        self.segment.member(rank).joined.load(Acquire) && self.arena.is_gone(self.arena_ranks[rank])
    }

    /// A buffer that a rank has offered, by its place in that rank's heap.
    pub fn window(&self, rank: usize, offset: u64, len: usize) -> Result<Span, Error> {
        if len == 0 {
            return Ok(Span::EMPTY);
        }
        let start = self.arena.window(self.arena_ranks[rank], offset, len)?;
        // SAFETY: it stays mapped as long as the arena, and its owner lends it for the op.
        Ok(unsafe { Span::new(start, len) })
    }

    /// The first failure that any rank has reported.
    pub fn failure(&self) -> Option<Error> {
        let first = self.segment.common().first_cause.load(SeqCst).checked_sub(1)?;
        let cause = &self.segment.member(first as usize).cause;
        let text = cause.text.iter().take(cause.len.load(Relaxed) as usize);
        let text: Vec<u8> = text.map(|byte| byte.load(Relaxed)).collect();
        let ranks = self.ranks_where(|rank, _| cause.ranks.load(Relaxed) >> rank & 1 == 1);
        let kind = ErrorKind::from_code(cause.code.load(Relaxed));
        Some(Error::naming(kind, ranks, String::from_utf8_lossy(&text)))
    }

    /// Publishes a cause unless one came earlier, and returns the first.
    pub fn offer_cause(&self, error: &Error) -> Error {
        let mut offered = self.offered.lock();
        if !std::mem::replace(&mut *offered, true) {
            let (cause, text) = (&self.me().cause, self.with_global_ranks(error));
            let text = &text.as_bytes()[..text.floor_char_boundary(cause.text.len())];
            cause.text.iter().zip(text).for_each(|(to, &byte)| to.store(byte, Relaxed));
            cause.len.store(text.len() as u32, Relaxed);
            cause.code.store(error.code(), Relaxed);
            let ranks = error.ranks().iter().filter_map(|&rank| 1u64.checked_shl(rank));
            cause.ranks.store(ranks.fold(0, |all, rank| all | rank), Relaxed);
            let first = &self.segment.common().first_cause;
            let _ = first.compare_exchange(0, self.rank as u32 + 1, SeqCst, SeqCst);
        }
        self.failure().expect("a cause has been offered")
    }

    /// An error counts ranks within its communicator. Where the job's numbers differ, it adds them.
    fn with_global_ranks(&self, error: &Error) -> String {
        let global = |&rank: &u32| Some((rank, *self.members.get(rank as usize)?));
        let pairs: Vec<(u32, u32)> = error.ranks().iter().filter_map(global).collect();
        if pairs.iter().all(|(rank, global)| rank == global) {
            return error.message().to_owned();
        }
        let named =
            pairs.iter().map(|(rank, global)| format!("its rank {rank} is global {global}"));
        let more = if pairs.len() > NAMED_RANKS { ", ..." } else { "" };
        format!("{error} ({}{more})", Vec::from_iter(named.take(NAMED_RANKS)).join(", "))
    }

    /// Gives up this rank's collectives from `ticket` on, and all that it has not issued.
    /// The cause must have been offered.
    pub fn stop(&self, ticket: u64) {
        self.me().stopped.store(true, SeqCst);
        let issued = self.me().collectives.issued.load(SeqCst);
        self.segment.common().cutoff.lower_to(ticket.min(issued));
        self.wake_all();
    }

    /// Fails the communicator, with the ops in flight, and returns its first cause.
    pub fn fail(&self, error: &Error) -> Error {
        let first = self.offer_cause(error);
        self.stop(self.me().collectives.finished.load(SeqCst));
        first
    }

    fn wake_all(&self) {
        (0..self.size).for_each(|rank| self.segment.member(rank).bell.ring());
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if !self.arena.file.is_inherited() {
            self.me().closed.store(true, SeqCst);
            self.me().bell.ring();
            self.segment.depart(&self.arena);
        }
    }
}
