//! Waiting for MPI, which moves data only while it is being called.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use parking_lot::{Condvar, Mutex};

use super::posted::PostedCall;
use crate::Error;
use crate::transport::Completion;

/// Until then the peer is probably running, and a system call would only add latency.
const SPIN: Duration = Duration::from_micros(200);
/// Until then data may be flowing, and a sleep would hold it up.
const YIELD: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_micros(50);
const POLLS_PER_CLOCK_READ: u32 = 16;

/// The pauses between polls, which grow as the wait does.
pub(super) struct Backoff {
    since: Instant,
    now: Instant,
    polls: u32,
}

impl Backoff {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { since: now, now, polls: 0 }
    }

    /// The time, as of a few polls ago.
    pub fn now(&self) -> Instant {
        self.now
    }

    pub fn waited(&self) -> Duration {
        self.now - self.since
    }

    pub fn wait(&mut self) {
        self.polls = self.polls.wrapping_add(1);
        if !self.polls.is_multiple_of(POLLS_PER_CLOCK_READ) {
            return;
        }
        match self.waited() {
            waited if waited < SPIN => {}
            waited if waited < YIELD => thread::yield_now(),
            _ => thread::sleep(NAP),
        }
        self.now = Instant::now();
    }
}

/// The thread that polls a communicator's asynchronous calls. It starts with the first.
#[derive(Default)]
pub(super) struct Background(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    new: Vec<(PostedCall, Completion)>,
    unfinished: usize,
    running: bool,
}

impl Background {
    pub fn ready(&self) -> Result<(), Error> {
        let mut state = self.0.state.lock();
        if !state.running {
            let shared = self.0.clone();
            let thread = thread::Builder::new().name("collscope-mpi".into());
            thread.spawn(move || shared.serve()).map_err(|e| Error::system("start a thread", e))?;
            state.running = true;
        }
        Ok(())
    }

    pub fn add(&self, posted: PostedCall, done: Completion) {
        let mut state = self.0.state.lock();
        state.new.push((posted, done));
        state.unfinished += 1;
        self.0.changed.notify_all();
    }

    /// Waits until every call has ended.
    pub fn drain(&self) {
        self.0.changed.wait_while(&mut self.0.state.lock(), |state| state.unfinished > 0);
    }

    pub fn stop(&self) {
        self.drain();
        self.0.state.lock().running = false;
        self.0.changed.notify_all();
    }
}

impl Shared {
    fn serve(&self) {
        let (mut calls, mut backoff) = (Vec::new(), Backoff::new());
        loop {
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, |state| state.running && state.unfinished == 0);
            if !state.running {
                return;
            }
            if !state.new.is_empty() {
                calls.append(&mut state.new);
                backoff = Backoff::new();
            }
            drop(state);
            let mut index = 0;
            while index < calls.len() {
                match calls[index].0.poll(backoff.now()) {
                    Some(outcome) => self.end(calls.remove(index), outcome),
                    None => index += 1,
                }
            }
            backoff.wait();
        }
    }

    fn end(&self, (posted, done): (PostedCall, Completion), outcome: Result<(), Error>) {
        let held = posted.holds_memory();
        drop(posted);
        match outcome {
            Err(error) if held => {
                done.fail_early(error);
                mem::forget(done);
            }
            outcome => done.finish(outcome),
        }
        self.state.lock().unfinished -= 1;
        self.changed.notify_all();
    }
}
