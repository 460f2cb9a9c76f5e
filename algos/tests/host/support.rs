//! Running ranks as threads.

use std::thread;
use std::time::Duration;

use collscope_algos::{Comm, CommBuilder};
use collscope_config::Config;
use collscope_profiler::Profiler;
use proptest::test_runner::{self, RngSeed};

/// Long enough for an overloaded machine, and short enough that a hang fails the test.
pub const PATIENT: Duration = Duration::from_secs(60);
/// For ops that are meant to time out.
pub const BRIEF: Duration = Duration::from_millis(300);

/// A builder whose profiler is off, so that failures leave no dumps behind.
pub fn builder() -> CommBuilder {
    let mut config = Config::default();
    config.enable = false;
    Comm::builder().profiler(&Profiler::new(config)).timeout(PATIENT)
}

pub fn world(size: u32) -> Vec<Comm> {
    builder().connect_threads(size).unwrap()
}

/// Runs every rank on a thread of its own. The communicators outlive them all.
pub fn on_each<T: Send>(comms: &[Comm], rank: impl Fn(&Comm) -> T + Sync) -> Vec<T> {
    /// Spares the peers of a failed assertion their timeout.
    struct AbortOnPanic<'a>(&'a Comm);
    impl Drop for AbortOnPanic<'_> {
        fn drop(&mut self) {
            if thread::panicking() {
                self.0.abort("its test panicked");
            }
        }
    }
    thread::scope(|scope| {
        let rank = &rank;
        let spawn = |comm| scope.spawn(move || rank(AbortOnPanic(comm).0));
        let threads: Vec<_> = comms.iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn seeded(cases: u32) -> test_runner::Config {
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(2067), None);
    test_runner::Config { cases, rng_seed, failure_persistence, ..Default::default() }
}

#[track_caller]
pub fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    parts.iter().for_each(|part| assert!(text.contains(part), "{text:?} lacks {part:?}"));
}
