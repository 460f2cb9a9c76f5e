//! Spreads work over threads that end with it. A rank reads records too, and must keep no pool.

use std::sync::{Mutex, PoisonError};
use std::thread;

/// The results of `work`, in the order of the items.
pub(super) fn map<T: Send, R: Send>(
    items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator + Send>,
    threads: usize,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let items = items.into_iter().enumerate();
    let (threads, queue) = (threads.min(items.len()), Mutex::new(items));
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let worker = || Vec::from_iter(std::iter::from_fn(next).map(|(at, item)| (at, work(item))));
    let mut results = thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, worker).ok();
        let helpers: Vec<_> = (1..threads).map_while(spawn).collect();
        let mut results = worker();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_unstable_by_key(|(at, _)| *at);
    results.into_iter().map(|(_, result)| result).collect()
}
