//! The host's side of the kernel's waits: it learns why a kernel gave up, and releases a stuck one.
//!
//! Ranks share their first cause of failure through the host's shared memory. That alone stops no
//! kernel, since an op from before the failure may be about to finish.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};
use std::{slice, thread};

use collscope_profiler::gpu::driver::Mapped;
use parking_lot::Mutex;

use super::layout::{STOP_ABORT, Status, cause};
use super::queue::{Engine, span};
use crate::host::{Host, Signature, mismatch, ranks_text};
use crate::transport::Transport;
use crate::{Error, ErrorKind};

/// How long an op may go on waiting once a peer has failed or gone.
const GRACE: Duration = Duration::from_millis(500);
/// How long an aborted kernel gets to leave. One that takes longer is behind other work.
const RELEASE: Duration = Duration::from_millis(500);
/// How long a peer whose kernel gave up gets to say why.
const EXPLANATION: Duration = Duration::from_secs(1);

/// Pinned memory is never freed, so pages that no kernel can write any more are kept here.
static SPARE_PAGES: Mutex<Vec<Mapped<Status>>> = Mutex::new(Vec::new());

#[derive(Default)]
struct Watch {
    /// The op that is waiting, and since when we have seen it wait.
    waiting: Option<(u64, Instant)>,
    /// When a peer was first seen to have failed or gone.
    trouble: Option<Instant>,
    aborted: Option<Instant>,
}

pub(super) struct Monitor {
    pub host: Arc<Host>,
    name: String,
    rank: u32,
    size: u32,
    timeout: Duration,
    status: Mapped<Status>,
    watch: Mutex<Watch>,
}

impl Monitor {
    /// A context must be current.
    pub fn new(host: Arc<Host>, name: &str, timeout: Duration) -> Result<Self, Error> {
        let spare = SPARE_PAGES.lock().pop();
        // SAFETY: a `Status` is made of atomics.
        let status = spare.map_or_else(|| unsafe { Mapped::<Status>::new() }, Ok)?;
        let words = std::ptr::from_ref(&*status).cast::<AtomicU64>();
        // SAFETY: they are all `AtomicU64`.
        let words = unsafe { slice::from_raw_parts(words, size_of::<Status>() / 8) };
        words.iter().for_each(|word| word.store(0, Relaxed));
        let identity = host.identity();
        let (rank, size) = (identity.rank, identity.size);
        Ok(Self { host, name: name.into(), rank, size, timeout, status, watch: Mutex::default() })
    }

    #[inline]
    pub fn status_address(&self) -> u64 {
        self.status.address_of(&*self.status)
    }

    fn release_kernel(&self, watch: &mut Watch) {
        self.status.stop.fetch_or(STOP_ABORT, Release);
        watch.aborted.get_or_insert_with(Instant::now);
    }

    fn gone(&self) -> Vec<u32> {
        (0..self.size).filter(|&rank| rank != self.rank && self.host.is_gone(rank)).collect()
    }

    fn lost(&self, ranks: Vec<u32>) -> Error {
        let (who, name) = (ranks_text(&ranks), &self.name);
        let message = format!("{who} died, exited or dropped the communicator {name:?}");
        Error::naming(ErrorKind::PeerLost, ranks, message)
    }

    /// Looks after an op that has been waiting for peers.
    fn watch_waiting(&self, watch: &mut Watch) {
        let op = self.status.waiting.iter().map(|op| op.load(Relaxed)).max().filter(|&op| op != 0);
        let Some(op) = op else { return watch.waiting = None };
        let since = watch.waiting.filter(|seen| seen.0 == op).map_or_else(Instant::now, |s| s.1);
        watch.waiting = Some((op, since));
        let gone = self.gone();
        self.status.stop.fetch_or(gone.iter().map(|rank| 1 << rank).sum(), Release);
        if !gone.is_empty() || self.cause().is_some() {
            watch.trouble.get_or_insert_with(Instant::now);
        }
        if watch.trouble.is_some_and(|trouble| trouble.max(since).elapsed() > GRACE) {
            if !gone.is_empty() {
                self.host.fail(self.lost(gone));
            }
            self.release_kernel(watch);
        }
    }

    /// Adds to a timeout the ranks that it is owed to.
    fn timed_out(&self, what: &str) -> Error {
        let absent = self.waiting_on();
        if absent.is_empty() {
            let message =
                format!("{what}; the stream of rank {} may be held up by other work", self.rank);
            return Error::naming(ErrorKind::Timeout, vec![self.rank], message);
        }
        let message = format!("{what}; it was waiting for {}", ranks_text(&absent));
        Error::naming(ErrorKind::Timeout, absent, message)
    }

    /// A graph's replay has no ticket, so nothing else would time it out without the profiler.
    fn time_out_replay(&self, watch: &mut Watch) {
        if watch.waiting.is_some_and(|(_, since)| since.elapsed() > self.timeout) {
            let (name, timeout) = (&self.name, span(self.timeout));
            self.host.fail(
                self.timed_out(&format!("a graph's op on {name:?} timed out after {timeout}")),
            );
            self.release_kernel(watch);
        }
    }

    /// Why the kernel stopped, if no rank has given an earlier cause.
    fn explain(&self) -> Error {
        let status = &*self.status;
        let peer = status.peer.load(Relaxed) as u32;
        match status.cause.load(Relaxed) {
            cause::MISMATCH => {
                let call = |words: &[AtomicU64; 2]| Signature(words[0].load(Relaxed));
                let mut calls = [(self.rank, call(&status.ours)), (peer, call(&status.theirs))];
                calls.sort_by_key(|call| call.0);
                mismatch(&self.name, status.op.load(Relaxed) - 1, &calls)
            }
            cause::OVERLAP => Error::naming(
                ErrorKind::Mismatch,
                vec![peer],
                format!(
                    "rank {peer} ran two collectives on {:?} at once: order a graph's replays \
                     with the communicator's other calls",
                    self.name
                ),
            ),
            cause::PEER_LEFT => {
                let since = Instant::now();
                let silent = || self.cause().is_none() && self.gone().is_empty();
                while silent() && since.elapsed() < EXPLANATION {
                    thread::sleep(Duration::from_millis(1));
                }
                let gone = self.gone();
                if !gone.is_empty() {
                    return self.lost(gone);
                }
                let message = format!("rank {peer} gave up a collective on {:?}", self.name);
                Error::naming(ErrorKind::PeerLost, vec![peer], message)
            }
            _ => self.lost(vec![peer]),
        }
    }
}

impl Engine for Monitor {
    #[inline]
    fn finished(&self) -> u64 {
        self.status.finished.load(Acquire)
    }

    fn watch(&self, thorough: bool, idle: bool) -> Option<Error> {
        if self.status.stopped.load(Acquire) != 0 {
            return Some(self.cause().unwrap_or_else(|| self.host.fail(self.explain())));
        }
        let mut watch = self.watch.lock();
        if thorough {
            self.watch_waiting(&mut watch);
            if idle {
                self.time_out_replay(&mut watch);
            }
        }
        let nothing_runs = idle && watch.waiting.is_none();
        watch.aborted.filter(|at| nothing_runs || at.elapsed() > RELEASE).and_then(|_| self.cause())
    }

    fn abort(&self, error: Error) {
        // An op that is past its time is released whatever else has happened.
        let is_timeout = error.kind() == ErrorKind::Timeout;
        let releases = is_timeout || self.cause().is_none();
        self.host.fail(if is_timeout { self.timed_out(error.message()) } else { error });
        if releases {
            self.release_kernel(&mut self.watch.lock());
        }
    }

    #[inline]
    fn cause(&self) -> Option<Error> {
        self.host.failure()
    }

    fn waiting_on(&self) -> Vec<u32> {
        (0..self.size)
            .filter(|&rank| self.status.waiting[rank as usize].load(Relaxed) != 0)
            .collect()
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if self.cause().is_none() {
            SPARE_PAGES.lock().push(self.status.clone());
        } else {
            self.status.stop.fetch_or(STOP_ABORT, Release);
        }
    }
}
