//! Snapshots, which stand in for the mapped record on a network file system.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use collscope_record::layout::{FileKind, Header, Wire};
use collscope_record::reader::unix_now_ns;
use parking_lot::Mutex;

use super::{Files, PERIOD};
use crate::Config;

/// Early snapshots take at most about one part in this many of the background thread's time.
const EARLY_SHARE: u32 = 10;
/// How long `await_snapshot` waits at a time, and in all beyond a hundredth of the process's life.
const ONE_WAIT: Duration = Duration::from_millis(50);
const ALL_WAITS: Duration = Duration::from_millis(200);

pub(super) struct Snapshots {
    interval: Duration,
    /// When the last was begun, and how long it took. Locked while one is written.
    published: Mutex<(Instant, Duration)>,
    /// The last, and the period of the heartbeat that its header promises.
    file: Mutex<Option<(Arc<File>, Duration)>>,
    /// How many early ones have been asked for, how many of those are waited for, and how many the
    /// file answers.
    asked: AtomicU64,
    awaited: AtomicU64,
    answered: AtomicU64,
    /// The time spent in `await_snapshot`, and since when.
    waited: Mutex<(Duration, Instant)>,
}

impl Snapshots {
    pub fn new(config: &Config) -> Self {
        let (file, asked, awaited, answered) = Default::default();
        Self {
            interval: config.snapshot_interval,
            published: Mutex::new((Instant::now(), Duration::ZERO)),
            waited: Mutex::new((Duration::ZERO, Instant::now())),
            file,
            asked,
            awaited,
            answered,
        }
    }
}

impl Files {
    fn snapshot_interval(&self) -> Duration {
        self.snapshots.interval.saturating_mul(self.pace().stretch)
    }

    /// Between snapshots, one word of the file is rewritten this often as the heartbeat.
    fn heartbeat_period(&self) -> Duration {
        self.snapshot_interval().clamp(PERIOD, self.pace().heartbeat())
    }

    /// Publishes a snapshot now, if the record needs them.
    pub fn publish_snapshot(&self) {
        let Some(path) = &self.recorder.snapshot_path else { return };
        let snapshots = &self.snapshots;
        let mut published = snapshots.published.lock();
        let (since, asked) = (Instant::now(), snapshots.asked.load(Acquire));
        let (beat, is_first) = (self.heartbeat_period(), snapshots.file.lock().is_none());
        if !is_first && path.try_exists().is_ok_and(|exists| !exists) {
            self.warn_once
                .warn(format_args!("{} was deleted; it is written again", path.display()));
        }
        match self.replace(path, FileKind::Snapshot, beat.as_nanos() as u64) {
            Ok(file) => *snapshots.file.lock() = Some((Arc::new(file), beat)),
            Err(error) => {
                self.warn_once.warn(format_args!("cannot write {}: {error}", path.display()))
            }
        }
        *published = (since, since.elapsed());
        snapshots.answered.store(asked, Release);
    }

    /// Has the next snapshot come early, so that a rank that dies soon is known to its peers.
    pub fn hasten_snapshot(&self) {
        self.snapshots.asked.fetch_add(1, Release);
    }

    /// The same, and waits a little for it unless such waits have cost too much already.
    pub fn await_snapshot(&self, wake_writer: impl FnOnce()) {
        let (snapshots, since) = (&self.snapshots, Instant::now());
        let request = snapshots.asked.fetch_add(1, Release) + 1;
        let (waited, start) = *snapshots.waited.lock();
        if self.recorder.snapshot_path.is_none() || waited > ALL_WAITS + start.elapsed() / 100 {
            return;
        }
        snapshots.awaited.fetch_max(request, Relaxed);
        wake_writer();
        while snapshots.answered.load(Acquire) < request && since.elapsed() < ONE_WAIT {
            std::thread::sleep(Duration::from_micros(200));
        }
        snapshots.waited.lock().0 += since.elapsed();
    }

    pub(super) fn keep_snapshot_fresh(&self) {
        let snapshots = &self.snapshots;
        let (since, took) = *snapshots.published.lock();
        let is_open =
            |request: &AtomicU64| request.load(Relaxed) > snapshots.answered.load(Relaxed);
        let early = EARLY_SHARE * took * self.pace().stretch;
        if is_open(&snapshots.awaited)
            || (is_open(&snapshots.asked) && since.elapsed() >= early)
            || since.elapsed() >= self.snapshot_interval()
        {
            self.publish_snapshot();
        }
    }

    /// Whether a file is not mapped, so that its heartbeat has to be written.
    pub fn need_heartbeat(&self) -> bool {
        self.recorder.snapshot_path.is_some()
            || self.recorder.call_log.as_ref().is_some_and(|log| !log.is_mapped())
    }

    /// A freeze goes with it, since a rank that has just woken may not live to its next snapshot.
    fn write_heartbeat(&self, file: &File, now: u64) -> io::Result<()> {
        let store = &self.recorder.store;
        store.beat(now);
        let write = |at: usize, word: u64| file.write_all_at(&word.to_le_bytes(), at as u64);
        if store.header().frozen_until.get() != 0 {
            write(offset_of!(Header, frozen_from), store.header().frozen_from.get())?;
            write(offset_of!(Header, frozen_until), store.header().frozen_until.get())?;
        }
        write(offset_of!(Header, heartbeat), now)?;
        file.sync_data()
    }

    /// Writes the heartbeat. It has its own thread, so that a rank whose dump is slow does not look dead.
    pub fn beat(&self, closing: &AtomicBool) {
        while !closing.load(Acquire) {
            let (now, file) = (unix_now_ns(), self.snapshots.file.lock().clone());
            let period = file.as_ref().map_or_else(|| self.heartbeat_period(), |file| file.1);
            if let Some((file, _)) = file {
                let _ = self.write_heartbeat(&file, now);
            }
            if let Some(log) = self.recorder.call_log.as_ref().filter(|log| !log.is_mapped()) {
                log.beat(now, period.as_nanos() as u64);
            }
            std::thread::park_timeout(period);
        }
    }
}
