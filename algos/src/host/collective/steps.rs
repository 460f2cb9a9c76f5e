//! The protocol under every collective.
//!
//! All ranks count through the same steps. In each, a rank fills the next slot of its outbox and
//! stamps it, reads the slots of the peers that it needs, and then releases the step. A slot is
//! filled again only when every rank has released what it held.
//!
//! An op's first step, the opening, carries its signature along with its first data, and every
//! rank reads every other's. So no rank acts on data, or returns, before it knows that all agree.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use collscope_model::Phase;

use crate::Error;
use crate::host::SHARED;
use crate::host::endpoint::Endpoint;
use crate::host::segment::{OUTBOX_SLOTS, Slot};
use crate::host::signature::{Signature, mismatch};
use crate::host::task::Task;
use crate::host::wait::Goal;

pub struct Steps<'t, 'a> {
    pub task: &'t Task<'a>,
    pub end: &'a Endpoint,
    /// The step that this rank posts next.
    pub next: u64,
}

impl<'t, 'a> Steps<'t, 'a> {
    /// It must be the task's turn.
    #[inline]
    pub fn new(task: &'t Task<'a>) -> Self {
        Self { task, end: task.end, next: task.end.me().collectives.steps.load(Relaxed) }
    }

    /// The slot to fill for the next step.
    #[inline]
    pub async fn claim(&self) -> Slot<'a> {
        if self.next >= self.end.cleared.load(Relaxed) + OUTBOX_SLOTS {
            self.await_readers().await;
        }
        self.end.segment.outbox(self.end.rank, self.next)
    }

    async fn await_readers(&self) {
        let (target, mut cleared) = (self.next + 1 - OUTBOX_SLOTS, self.next);
        for peer in self.end.peers() {
            let member = self.end.segment.member(peer);
            let counter = &member.collectives.steps;
            self.task.wait(Goal { counter, target, bell: &member.bell }, peer).await;
            cleared = cleared.min(counter.load(Acquire));
        }
        self.end.cleared.store(cleared, Relaxed);
    }

    /// Publishes the claimed slot, and returns its step.
    #[inline]
    pub fn post(&mut self) -> u64 {
        let step = self.next;
        self.next += 1;
        self.end.segment.outbox(self.end.rank, step).header.stamp.store(self.next, Release);
        self.end.ring();
        step
    }

    /// Waits until a peer has posted a step.
    #[inline]
    pub fn fetch(&self, peer: usize, step: u64) -> impl Future<Output = ()> + use<'t, 'a> {
        let counter = &self.slot(peer, step).header.stamp;
        let bell = &*self.end.segment.member(peer).bell;
        self.task.wait(Goal { counter, target: step + 1, bell }, peer)
    }

    #[inline]
    pub fn slot(&self, peer: usize, step: u64) -> Slot<'a> {
        self.end.segment.outbox(peer, step)
    }

    /// This rank has read all that it needs of this step and those before.
    #[inline]
    pub fn release(&self, step: u64) {
        self.end.me().collectives.steps.store(step + 1, Release);
        self.end.ring();
    }

    /// Releases the op's last steps. The task rings the bell.
    #[inline]
    pub fn finish(&self) {
        self.end.me().collectives.steps.store(self.next, Release);
    }

    #[inline]
    fn post_signature(&mut self, word: u64) -> u64 {
        self.slot(self.end.rank, self.next).header.signature.store(word, Relaxed);
        self.post()
    }

    /// Posts the claimed slot as the opening, and waits for all ranks to agree. Returns a bit for
    /// each rank that offers its buffers, as `shared` says this one does, in place of data.
    #[inline]
    pub async fn open(&mut self, shared: bool) -> Result<u64, Error> {
        let (task, signature) = (self.task, self.task.args.signature.0);
        let step = self.post_signature(if shared { signature | SHARED } else { signature });
        task.enter(Phase::Ctrl);
        task.opening.set(Some(step));
        let mut sharing = u64::from(shared) << self.end.rank;
        for peer in self.end.peers() {
            self.fetch(peer, step).await;
            let word = self.slot(peer, step).header.signature.load(Relaxed);
            if word & !SHARED != signature {
                return Err(disagreement(task, step).expect("this peer disagrees"));
            }
            sharing |= u64::from(word & SHARED != 0) << peer;
        }
        task.opening.set(None);
        // All have begun this op, and so are done with the last.
        self.end.cleared.store(step, Relaxed);
        task.leave(Phase::Ctrl);
        Ok(sharing)
    }

    /// An opening that says why this rank goes no further. If all do so, they can carry on.
    pub async fn refuse(&mut self, error: &Error) {
        self.claim().await;
        let (note, text) = (self.end.segment.note(self.end.rank, self.next), error.message());
        let len = text.floor_char_boundary(note.len() - 8);
        note.write_word(0, len as u64);
        note.part(8, len).write(&text.as_bytes()[..len]);
        self.post_signature(self.task.args.signature.refused().0);
    }

    /// A step with no data, which waits for every rank.
    pub async fn barrier(&mut self) {
        self.claim().await;
        let step = self.post();
        for peer in self.end.peers() {
            self.fetch(peer, step).await;
        }
        self.release(step);
    }

    /// Ends an op in which ranks used each other's buffers.
    pub async fn close(&mut self) -> Result<(), Error> {
        self.barrier().await;
        // A rank that gave up has had its buffers back, and may have changed them as they were read.
        fence(SeqCst);
        if self.task.is_cut_off() { Err(self.task.first_cause()) } else { Ok(()) }
    }
}

/// The error, if the ranks that have posted this opening so far do not all agree.
#[cold]
pub fn disagreement(task: &Task<'_>, step: u64) -> Option<Error> {
    let end = task.end;
    let posted = (0..end.size).filter_map(|rank| {
        let header = end.segment.outbox(rank, step).header;
        let signature = || Signature(header.signature.load(Relaxed) & !SHARED);
        (header.stamp.load(Acquire) > step).then(|| (rank as u32, signature()))
    });
    if posted.clone().all(|(_, signature)| signature == task.args.signature) {
        return None;
    }
    let calls: Vec<_> = posted.collect();
    let error = mismatch(&end.name, task.seq(), &calls);
    let Some(&(rank, _)) = calls.iter().find(|call| call.1.is_refused()) else {
        return Some(error);
    };
    let note = end.segment.note(rank as usize, step);
    let text = note.part(8, note.word(0) as usize).to_vec();
    let message = format!("{error} (on rank {rank}, {})", String::from_utf8_lossy(&text));
    Some(Error::naming(error.kind(), error.ranks().to_vec(), message))
}
