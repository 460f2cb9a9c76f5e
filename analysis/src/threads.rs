//! Spreads the work on a large job over the cores. A small one is not worth a thread, and a job's
//! own process, which diagnoses after a timeout, should not be left with a pool of them.

use std::num::NonZero;
use std::panic::resume_unwind;
use std::thread;

use collscope_model::Job;

const LARGE_OPS: usize = 500_000;
const MOST_THREADS: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Threads(usize);

impl Threads {
    pub fn for_job(job: &Job) -> Self {
        let cores = || thread::available_parallelism().map_or(1, NonZero::get);
        Self(if job.records() < LARGE_OPS { 1 } else { cores().min(MOST_THREADS) })
    }

    pub fn join<A: Send, B>(self, a: impl FnOnce() -> A + Send, b: impl FnOnce() -> B) -> (A, B) {
        if self.0 == 1 {
            return (a(), b());
        }
        thread::scope(|scope| {
            let (a, b) = (scope.spawn(a), b());
            (a.join().unwrap_or_else(|panic| resume_unwind(panic)), b)
        })
    }

    pub fn map<T: Send, U: Send>(
        self,
        mut items: Vec<T>,
        each: &(impl Fn(T) -> U + Sync),
    ) -> Vec<U> {
        if self.0 == 1 {
            return items.into_iter().map(each).collect();
        }
        let (early, late) = (Self(self.0 / 2), Self(self.0 - self.0 / 2));
        let rest = items.split_off(items.len() * early.0 / self.0);
        let (mut done, rest) = self.join(|| early.map(items, each), || late.map(rest, each));
        done.extend(rest);
        done
    }
}
