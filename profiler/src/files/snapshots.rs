//! Snapshots, which stand in for the mapped record on a network file system.

use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use collscope_trace::layout::{FileKind, Header};
use collscope_trace::record::unix_now_ns;

use super::{Files, PERIOD};
use crate::Config;

/// Between snapshots, one word of the file is rewritten this often as the heartbeat.
const BEAT: Duration = Duration::from_secs(2);

pub(super) struct Snapshots {
    interval: Duration,
    beat: Duration,
    file: Option<File>,
    published: Instant,
    beaten: Instant,
    /// A new communicator is not in the file yet.
    outdated: bool,
}

impl Snapshots {
    pub fn new(config: &Config) -> Self {
        let (interval, now) = (config.snapshot_interval, Instant::now());
        Self {
            interval,
            beat: interval.clamp(PERIOD, BEAT),
            file: None,
            published: now,
            beaten: now,
            outdated: false,
        }
    }
}

impl Files {
    /// Publishes a snapshot now, if the record needs them.
    pub fn publish_snapshot(&self) {
        let Some(path) = &self.recorder.snapshot_path else { return };
        let mut snapshots = self.snapshots.lock();
        (snapshots.published, snapshots.outdated) = (Instant::now(), false);
        match self.replace(path, FileKind::Snapshot, snapshots.beat.as_nanos() as u64) {
            Ok(file) => snapshots.file = Some(file),
            Err(error) => {
                self.complaint.make(format_args!("cannot write {}: {error}", path.display()))
            }
        }
    }

    /// Has the next snapshot come early, so that a rank that dies soon is known to its peers.
    pub fn hasten_snapshot(&self) {
        // A snapshot that is being written must not hold up the caller.
        if let Some(mut snapshots) = self.snapshots.try_lock() {
            snapshots.outdated = true;
        }
    }

    pub(super) fn keep_snapshot_fresh(&self) {
        let mut snapshots = self.snapshots.lock();
        if snapshots.beaten.elapsed() + PERIOD / 2 >= snapshots.beat {
            snapshots.beaten = Instant::now();
            let now = unix_now_ns();
            if let Some(file) = &snapshots.file {
                let written =
                    file.write_all_at(&now.to_le_bytes(), offset_of!(Header, heartbeat) as u64);
                let _ = written.and_then(|()| file.sync_data());
            }
            if let Some(log) = self.recorder.call_log.as_ref().filter(|log| !log.is_mapped()) {
                log.beat(now, snapshots.beat.as_nanos() as u64);
            }
        }
        let due = snapshots.outdated || snapshots.published.elapsed() >= snapshots.interval;
        drop(snapshots);
        if due {
            self.publish_snapshot();
        }
    }
}
