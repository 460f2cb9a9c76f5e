//! Polls ops on the current thread until they end.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::sys;
use super::task::Task;
use super::wait::Goal;
use crate::Error;

/// Bounds the cost of a ring that was missed: see `Bell::ring_unfenced`.
const FIRST_NAP: Duration = Duration::from_millis(2);

/// Runs one op.
#[inline]
pub fn run_alone(task: &Task<'_>) -> Result<(), Error> {
    let mut future = pin!(task.run());
    let outcome = loop {
        if let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            break outcome;
        }
        if let Some((_, error)) = idle(std::iter::once(task), None) {
            break Err(error);
        }
        task.unblock();
    };
    task.end(outcome)
}

/// Waits until a task can go on or `other` is met, or returns a task that must give up, and why.
#[inline(never)]
fn idle<'t, 'a: 't>(
    tasks: impl Iterator<Item = &'t Task<'a>> + Clone,
    other: Option<Goal<'_>>,
) -> Option<(usize, Error)> {
    let ready = || tasks.clone().any(Task::is_ready) || other.is_some_and(|goal| goal.is_met());
    let pace = &tasks.clone().next().expect("something to wait for").end.pace;
    if pace.linger(ready) {
        return None;
    }
    let mut nap = if pace.crowded { Duration::MAX } else { FIRST_NAP };
    let mut words = Vec::new();
    loop {
        let goals = tasks.clone().filter_map(|task| Some(task.blocked.get()?.0));
        words.clear();
        words.extend(
            goals.map(|goal| goal.bell.listen()).chain(other.map(|goal| goal.bell.listen())),
        );
        let now = sys::now();
        let failed = first_in_trouble(tasks.clone(), now);
        if failed.is_some() || ready() {
            return failed;
        }
        sys::futex_wait_any(
            &words,
            tasks.clone().fold(nap, |nap, task| nap.min(task.patience(now))),
        );
        if ready() {
            return None;
        }
        nap = Duration::MAX;
    }
}

fn first_in_trouble<'t, 'a: 't>(
    tasks: impl Iterator<Item = &'t Task<'a>>,
    now: Duration,
) -> Option<(usize, Error)> {
    tasks.enumerate().find_map(|(index, task)| Some((index, task.trouble(now)?)))
}

/// Ops that make progress together. Each has a `T`, to say whose it is.
pub struct Batch<'a, T> {
    running: Vec<Running<'a, T>>,
    /// When the blocked ops were last asked about trouble, which busy ones must not put off.
    asked: Duration,
}

struct Running<'a, T> {
    future: Pin<Box<dyn Future<Output = Result<(), Error>> + 'a>>,
    task: std::rc::Rc<Task<'a>>,
    owner: T,
}

impl<'a, T> Batch<'a, T> {
    pub fn new() -> Self {
        Self { running: Vec::new(), asked: sys::now() }
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub fn push(&mut self, task: Task<'a>, owner: T) {
        let task = std::rc::Rc::new(task);
        let own = task.clone();
        self.running.push(Running {
            future: Box::pin(async move { own.run().await }),
            task,
            owner,
        });
    }

    /// Advances every op that can, or else waits for one or for `other`. Reports those that end.
    pub fn turn(&mut self, other: Option<Goal<'_>>, mut ended: impl FnMut(T, Result<(), Error>)) {
        let mut end = |running: Running<'a, T>, outcome| {
            let Running { future, task, owner } = running;
            drop(future);
            ended(owner, task.end(outcome));
        };
        let (mut index, mut advanced) = (0, false);
        while let Some(Running { future, task, .. }) = self.running.get_mut(index) {
            if task.is_ready() {
                advanced = true;
                task.unblock();
                if let Poll::Ready(outcome) =
                    future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
                {
                    end(self.running.remove(index), outcome);
                    continue;
                }
            }
            index += 1;
        }
        if self.is_empty() {
            return;
        }
        let (tasks, now) = (self.running.iter().map(|running| &*running.task), sys::now());
        let failed = if now - self.asked > FIRST_NAP {
            let failed = first_in_trouble(tasks, now);
            if failed.is_none() {
                self.asked = now;
            }
            failed
        } else if advanced {
            None
        } else {
            idle(tasks, other)
        };
        if let Some((index, error)) = failed {
            end(self.running.remove(index), Err(error));
        }
    }
}
