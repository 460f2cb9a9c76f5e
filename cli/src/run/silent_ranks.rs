//! Prints the position of a rank that can no longer do so itself, where hosts share no folder.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use collscope_model::job::Liveness;
use collscope_record::position::{self, Occasion};
use collscope_record::reader;
use rustc_hash::FxHashSet;

use super::folder::Folder;

/// The time between two looks grows with the job's age, from the first to the second.
const PERIODS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(10)];

pub struct SilentRanks {
    has_failed: Sender<bool>,
    thread: JoinHandle<()>,
}

impl SilentRanks {
    /// `save` adds a line to the saved console.
    pub fn watch(folder: Arc<Folder>, save: impl Fn(&str) + Send + 'static) -> io::Result<Self> {
        let (has_failed, ending) = mpsc::channel();
        let watch = move || {
            let (start, mut printed) = (Instant::now(), FxHashSet::default());
            loop {
                let ended =
                    ending.recv_timeout((start.elapsed() / 20).clamp(PERIODS[0], PERIODS[1]));
                if ended == Err(RecvTimeoutError::Disconnected) {
                    return;
                }
                let Some(lines) = look(&folder, &mut printed, ended == Ok(true)) else { return };
                for line in lines.into_iter().map(|line| line + "\n") {
                    let _ = io::stderr().write_all(line.as_bytes());
                    save(&line);
                }
                if ended.is_ok() {
                    return;
                }
            }
        };
        Ok(Self { has_failed, thread: thread::Builder::new().spawn(watch)? })
    }

    /// Takes a last look. After a failure, that includes the ranks that exited by themselves.
    pub fn finish(self, has_failed: bool) {
        let _ = self.has_failed.send(has_failed);
        let _ = self.thread.join();
    }
}

/// The lines to print; `None` once the folder has turned out to hold every rank.
fn look(folder: &Folder, printed: &mut FxHashSet<u64>, has_failed: bool) -> Option<Vec<String>> {
    let mut own = folder.own_processes();
    if own.last().is_some_and(|process| reader::holds_every_rank(&folder.path, process)) {
        return None;
    }
    reader::judge_liveness(&mut own);
    let lines = own.iter().flat_map(|process| {
        let occasion = match process.liveness {
            Liveness::Silent if printed.insert(process.nonce) => Occasion::Silent,
            Liveness::Alive if printed.remove(&process.nonce) => Occasion::Resumed,
            Liveness::Exited if has_failed => Occasion::Exited,
            _ => return Vec::new(),
        };
        position::lines_of(&process.path, occasion)
    });
    Some(lines.collect())
}
