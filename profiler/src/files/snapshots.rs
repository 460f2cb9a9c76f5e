//! Snapshots, which stand in for the mapped record on a network file system.

use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use collscope_record::layout::{FileKind, Header};
use collscope_record::reader::unix_now_ns;
use parking_lot::Mutex;

use super::{Files, PERIOD};
use crate::Config;
use crate::shared::Shared;

/// Between snapshots, one word of the file is rewritten this often as the heartbeat.
const BEAT: Duration = Duration::from_secs(2);

pub(super) struct Snapshots {
    interval: Duration,
    beat: Duration,
    /// When the last was begun. Locked while one is written.
    published: Mutex<Instant>,
    file: Mutex<Option<Arc<File>>>,
    /// A new communicator is not in the file yet.
    outdated: AtomicBool,
}

impl Snapshots {
    pub fn new(config: &Config) -> Self {
        Self {
            interval: config.snapshot_interval,
            beat: config.snapshot_interval.clamp(PERIOD, BEAT),
            published: Mutex::new(Instant::now()),
            file: Mutex::default(),
            outdated: AtomicBool::new(false),
        }
    }
}

impl Files {
    /// Publishes a snapshot now, if the record needs them.
    pub fn publish_snapshot(&self) {
        let Some(path) = &self.recorder.snapshot_path else { return };
        let mut published = self.snapshots.published.lock();
        *published = Instant::now();
        self.snapshots.outdated.store(false, Relaxed);
        match self.replace(path, FileKind::Snapshot, self.snapshots.beat.as_nanos() as u64) {
            Ok(file) => *self.snapshots.file.lock() = Some(Arc::new(file)),
            Err(error) => {
                self.warn_once.warn(format_args!("cannot write {}: {error}", path.display()))
            }
        }
    }

    /// Has the next snapshot come early, so that a rank that dies soon is known to its peers.
    pub fn hasten_snapshot(&self) {
        self.snapshots.outdated.store(true, Relaxed);
    }

    pub(super) fn keep_snapshot_fresh(&self) {
        let age = self.snapshots.published.lock().elapsed();
        if self.snapshots.outdated.load(Relaxed) || age >= self.snapshots.interval {
            self.publish_snapshot();
        }
    }

    /// Whether a file is not mapped, so that its heartbeat has to be written.
    pub fn need_heartbeat(&self) -> bool {
        self.recorder.snapshot_path.is_some()
            || self.recorder.call_log.as_ref().is_some_and(|log| !log.is_mapped())
    }
}

/// Writes the heartbeat. It has its own thread, so that a rank whose dump is slow does not look dead.
pub(crate) fn beat(shared: &Shared) {
    let snapshots = &shared.files.snapshots;
    while !shared.is_closing() {
        let (now, file) = (unix_now_ns(), snapshots.file.lock().clone());
        if let Some(file) = file {
            let written =
                file.write_all_at(&now.to_le_bytes(), offset_of!(Header, heartbeat) as u64);
            let _ = written.and_then(|()| file.sync_data());
        }
        if let Some(log) = shared.recorder.call_log.as_ref().filter(|log| !log.is_mapped()) {
            log.beat(now, snapshots.beat.as_nanos() as u64);
        }
        std::thread::park_timeout(snapshots.beat);
    }
}
