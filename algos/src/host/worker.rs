//! The thread that drives a communicator's asynchronous ops. It starts with the first of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Release};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use collscope_profiler::ActiveOp;
use parking_lot::{Condvar, Mutex};

use super::drive::Batch;
use super::endpoint::Endpoint;
use super::task::{Args, Task, Ticket};
use super::wait::{Bell, Goal};
use crate::Error;
use crate::transport::Completion;

pub struct Job {
    pub args: Args,
    pub ticket: Ticket,
    pub op: ActiveOp,
    pub issued: Duration,
    pub done: Completion,
}

pub struct Worker {
    inbox: Arc<Inbox>,
    thread: JoinHandle<()>,
}

#[derive(Default)]
struct Inbox {
    state: Mutex<State>,
    changed: Condvar,
    /// Counts the jobs, so that the thread can await one and its peers at once.
    submitted: AtomicU64,
    bell: Bell,
}

#[derive(Default)]
struct State {
    jobs: Vec<Job>,
    unfinished: usize,
    closing: bool,
}

impl Worker {
    pub fn spawn(end: Arc<Endpoint>) -> Result<Self, Error> {
        let inbox = Arc::<Inbox>::default();
        let own = inbox.clone();
        let thread = thread::Builder::new().name("collscope-host".into());
        let thread = thread.spawn(move || own.serve(&end));
        Ok(Self { inbox, thread: thread.map_err(|error| Error::system("start a thread", error))? })
    }

    pub fn submit(&self, job: Job) {
        let mut state = self.inbox.state.lock();
        state.jobs.push(job);
        state.unfinished += 1;
        self.inbox.submitted.fetch_add(1, Release);
        drop(state);
        self.inbox.changed.notify_all();
        self.inbox.bell.ring();
    }

    /// Waits until no job is unfinished.
    pub fn drain(&self) {
        // An executor may run the code that awaits a `Work` on the thread that ends it.
        if !self.is_current_thread() {
            self.inbox
                .changed
                .wait_while(&mut self.inbox.state.lock(), |state| state.unfinished > 0);
        }
    }

    /// Lets the jobs finish, and ends the thread.
    pub fn close(self) {
        self.inbox.state.lock().closing = true;
        self.inbox.changed.notify_all();
        if !self.is_current_thread() {
            // A panic has been printed, and its jobs have ended as `Unknown`.
            let _ = self.thread.join();
        }
    }

    fn is_current_thread(&self) -> bool {
        self.thread.thread().id() == thread::current().id()
    }
}

impl Inbox {
    fn serve(&self, end: &Endpoint) {
        let (mut batch, mut taken) = (Batch::new(), 0);
        loop {
            let news = Goal { counter: &self.submitted, target: taken + 1, bell: &self.bell };
            if batch.is_empty() || news.is_met() {
                let mut state = self.state.lock();
                self.changed
                    .wait_while(&mut state, |state| state.jobs.is_empty() && !state.closing);
                if state.jobs.is_empty() {
                    return;
                }
                for Job { args, ticket, op, issued, done } in state.jobs.drain(..) {
                    let task = Task::new(end, args, ticket, Some(op), false);
                    task.since.set(Some(issued));
                    batch.push(task, done);
                    taken += 1;
                }
                continue;
            }
            batch.turn(Some(news), |done: Completion, outcome| self.finish(done, outcome));
        }
    }

    fn finish(&self, done: Completion, outcome: Result<(), Error>) {
        // This runs the user's waker and destructors, whose panic must not strand the other ops.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| done.finish(outcome)));
        let mut state = self.state.lock();
        state.unfinished -= 1;
        if state.unfinished == 0 {
            self.changed.notify_all();
        }
    }
}
