//! Hands samples to the library's reporters, each on a thread of its own.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use collscope_record::reader::SampleReader;
use parking_lot::Mutex;

use crate::Sample;
use crate::recorder::Recorder;
use crate::say::warning;
use crate::threads::{ThreadGroup, catch};

const PERIOD: Duration = Duration::from_millis(20);
/// How long a flush waits for slow reporters.
const PATIENCE: Duration = Duration::from_secs(2);
const STOPPED: u64 = u64::MAX;

/// Receives every sample, in the order of their ends, on a thread of its own.
///
/// Ops never wait for it. If it falls more than `sample_capacity` samples behind, it misses some,
/// which [`Snapshot::unreported`](crate::Snapshot::unreported) counts; the statistics still have
/// them. Once it has panicked it misses all the rest. A flush waits two seconds for it at most.
pub trait Reporter: Send + 'static {
    /// Takes one sample.
    fn report(&mut self, sample: &Sample);

    /// Writes out whatever it holds. Called on [`Profiler::flush`](crate::Profiler::flush) and at exit.
    fn flush(&mut self) {}
}

impl<F: FnMut(&Sample) + Send + 'static> Reporter for F {
    fn report(&mut self, sample: &Sample) {
        self(sample);
    }
}

#[derive(Default)]
struct Progress {
    /// The next sample to report; `STOPPED` once the rest has been counted as missed.
    next: AtomicU64,
    flushes_asked: AtomicU64,
    flushes_done: AtomicU64,
}

pub(crate) struct Reporters {
    recorder: Arc<Recorder>,
    progress: Mutex<Vec<Arc<Progress>>>,
    threads: ThreadGroup,
}

impl Reporters {
    pub fn start(recorder: Arc<Recorder>, reporters: Vec<Box<dyn Reporter>>) -> Self {
        let all = Self { recorder, progress: Mutex::default(), threads: ThreadGroup::default() };
        reporters.into_iter().for_each(|reporter| all.add(reporter));
        all
    }

    /// The reporter gets the samples that end from now on.
    pub fn add(&self, reporter: Box<dyn Reporter>) {
        let next = self.recorder.samples.range().end.into();
        let progress = Arc::new(Progress { next, ..Progress::default() });
        let recorder = self.recorder.clone();
        let feed = Feed { reporter, recorder, progress: progress.clone(), panicked: false };
        if self.threads.spawn("report", move || feed.run()) {
            self.progress.lock().push(progress);
        }
    }

    pub fn flush(&self) {
        self.flush_until(Instant::now() + PATIENCE);
    }

    fn flush_until(&self, deadline: Instant) {
        let progress = self.progress.lock().clone();
        let asked: Vec<u64> =
            progress.iter().map(|own| own.flushes_asked.fetch_add(1, AcqRel)).collect();
        self.threads.wake();
        for (own, asked) in progress.iter().zip(asked) {
            let is_done =
                || own.flushes_done.load(Acquire) > asked || own.next.load(Relaxed) == STOPPED;
            while !is_done() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    }

    pub fn close(&self, deadline: Instant) {
        self.flush_until(deadline.min(Instant::now() + PATIENCE));
        for own in self.progress.lock().iter() {
            let missed =
                self.recorder.samples.range().end.saturating_sub(own.next.swap(STOPPED, AcqRel));
            self.recorder.store.header().unreported.fetch_add(missed, Relaxed);
        }
        self.threads.join(deadline.min(Instant::now() + Duration::from_millis(100)));
        let missed = self.recorder.store.header().unreported.load(Relaxed);
        if missed > 0 {
            warning!("reporters missed {missed} samples; the statistics still have them");
        }
    }
}

struct Feed {
    reporter: Box<dyn Reporter>,
    recorder: Arc<Recorder>,
    progress: Arc<Progress>,
    panicked: bool,
}

impl Feed {
    fn run(mut self) {
        while self.progress.next.load(Acquire) != STOPPED {
            let asked = self.progress.flushes_asked.load(Acquire);
            self.catch_up();
            if asked > self.progress.flushes_done.load(Relaxed) {
                self.guard(|reporter| reporter.flush());
                self.progress.flushes_done.store(asked, Release);
            }
            std::thread::park_timeout(PERIOD);
        }
    }

    fn catch_up(&mut self) {
        let recorder = self.recorder.clone();
        let (ring, store) = (&recorder.samples, &recorder.store);
        let (end, mut next) = (ring.range().end, self.progress.next.load(Acquire));
        // Made after `end` was read, it knows all that these samples refer to.
        let mut reader: Option<SampleReader> = None;
        while next < end {
            let (sample, after) = match ring.get(next) {
                Some(words) => (
                    reader.get_or_insert_with(|| SampleReader::new(store.image())).decode(&words),
                    next + 1,
                ),
                None => (None, ring.range().start.max(next + 1)),
            };
            if self.progress.next.compare_exchange(next, after, AcqRel, Acquire).is_err() {
                return;
            }
            if !sample.is_some_and(|sample| self.guard(|reporter| reporter.report(&sample))) {
                store.header().unreported.fetch_add(after - next, Relaxed);
            }
            next = after;
        }
    }

    /// Says whether the call was made and returned.
    fn guard(&mut self, call: impl FnOnce(&mut dyn Reporter)) -> bool {
        if self.panicked {
            return false;
        }
        let result = catch(|| call(&mut *self.reporter));
        if let Err(panic) = &result {
            self.panicked = true;
            warning!("a reporter panicked, and gets no more samples: {panic}");
        }
        result.is_ok()
    }
}
