//! The profiler's files other than the mapped record, and the thread that tends them.

mod dump;
mod old_runs;
mod pipe;
mod position;
mod requests;
mod snapshots;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use collscope_record::control::{NetworkPace, WeightChange};
use parking_lot::Mutex;

use crate::Config;
use crate::recorder::{ANCHOR_PERIOD, Recorder};
use crate::say::{WarnOnce, error};
use crate::stacks::{Crash, Reason, StackTaker};
use crate::store::Tampering;
use crate::threads::catch;

const PERIOD: Duration = Duration::from_millis(100);

pub(crate) struct Files {
    recorder: Arc<Recorder>,
    dir: Option<PathBuf>,
    pub warn_once: WarnOnce,
    dumps: Mutex<dump::Dumps>,
    pipes: Mutex<pipe::Pipes>,
    requests: Mutex<requests::Requests>,
    snapshots: snapshots::Snapshots,
    pub stacks: StackTaker,
    pub positions: position::Positions,
    pub crash: Crash,
    /// An op has failed or is overdue, here or on another rank.
    pub had_trouble: AtomicBool,
    /// The rank that names the process's dumps, once a communicator has given one.
    rank: Mutex<Option<u32>>,
    /// The most ranks that the launcher or a communicator has told of.
    job_size: AtomicU32,
}

impl Files {
    pub fn new(
        config: &Config,
        dir: Option<PathBuf>,
        recorder: Arc<Recorder>,
        warn_once: WarnOnce,
    ) -> Self {
        let files = Self {
            warn_once,
            dumps: Mutex::new(dump::Dumps::new(config)),
            pipes: Mutex::new(pipe::Pipes::new(config)),
            requests: Mutex::new(requests::Requests::new(dir.as_deref(), &recorder)),
            snapshots: snapshots::Snapshots::new(config),
            stacks: StackTaker::new(recorder.clone(), config.stacks),
            positions: position::Positions::new(config.position_lines),
            crash: Crash::default(),
            had_trouble: AtomicBool::new(false),
            rank: Mutex::default(),
            job_size: recorder.launcher.as_ref().and_then(|it| it.size).unwrap_or(1).into(),
            recorder,
            dir,
        };
        files.publish_snapshot();
        files
    }

    pub fn dir(&self) -> Option<&Path> {
        self.dir.as_deref()
    }

    /// Whether there is anything for the thread to do.
    pub fn need_tending(&self) -> bool {
        self.dir.is_some() || self.pipes.lock().is_on()
    }

    /// How often the control file is read.
    pub fn poll_period(&self) -> Duration {
        if self.recorder.store.is_mapped() { PERIOD } else { self.pace().poll() }
    }

    pub fn note_job_size(&self, ranks: u32) {
        self.job_size.fetch_max(ranks, Relaxed);
    }

    fn pace(&self) -> NetworkPace {
        NetworkPace::of_job(self.job_size.load(Relaxed))
    }

    /// How long the peers need to see a request and answer it.
    pub fn answer_time(&self) -> Duration {
        2 * self.poll_period() + Duration::from_millis(300)
    }

    /// The process is, among others perhaps, this rank.
    pub fn add_rank(&self, rank: u32) {
        self.rank.lock().get_or_insert(rank);
        self.pipes.lock().open(rank);
    }

    /// Grows the record's file ahead of need.
    pub fn make_room(&self) {
        if let (Err(error), Some(dir)) = (self.recorder.store.make_room(0), self.dir()) {
            self.warn_once.warn(format_args!(
                "the record in {} cannot grow: {error}; what does not fit is dropped and counted",
                dir.display()
            ));
        }
    }

    pub fn close(&self) {
        self.check_for_tampering();
        self.check_call_log();
        self.pipes.lock().close();
        self.publish_snapshot();
    }

    /// The work of the thread that tends the files, until the profiler is `closing`.
    pub fn tend(&self, closing: &AtomicBool, change_weight: impl Fn(&WeightChange)) {
        let (mut polled, mut anchored) = (Instant::now(), Instant::now());
        while !closing.load(Acquire) {
            let round = catch(|| {
                self.answer_crash();
                self.check_for_tampering();
                self.make_room();
                self.recorder.call_log.iter().for_each(|log| log.prepare());
                self.check_call_log();
                self.keep_snapshot_fresh();
                if anchored.elapsed() > ANCHOR_PERIOD {
                    anchored = Instant::now();
                    self.recorder.anchor_log();
                }
                if polled.elapsed() + PERIOD / 2 >= self.poll_period() {
                    polled = Instant::now();
                    self.carry_out_requests(&change_weight);
                }
                let asked = self.pipes.lock().poll();
                asked.into_iter().for_each(|rank| self.dump_or_complain(Some(rank)));
            });
            if let Err(panic) = round {
                return error!("the thread that tends the files panicked, and stops: {panic}");
            }
            std::thread::park_timeout(PERIOD);
        }
    }

    fn answer_crash(&self) {
        let crash = self.crash.at.get().filter(|_| !self.crash.saved.load(Relaxed));
        if let Some(&(thread, registers)) = crash {
            self.stacks.take(Reason::Crash(thread, registers));
            self.publish_snapshot();
            self.crash.saved.store(true, Release);
        }
    }

    fn check_for_tampering(&self) {
        let log = self.recorder.call_log.as_ref().and_then(|log| log.tampering());
        for (file, found) in [("record", self.recorder.store.tampering()), ("call log", log)] {
            let (Some(found), Some(dir)) = (found, self.dir().map(Path::display)) else { continue };
            let what = match found {
                Tampering::Deleted => "deleted; the job goes on, and only a dump can show its ops",
                Tampering::Overwritten => "truncated or overwritten; the job goes on without it",
            };
            self.warn_once.warn(format_args!("the {file} in {dir} was {what}"));
        }
    }

    fn check_call_log(&self) {
        if let Some(error) = self.recorder.call_log.as_ref().and_then(|log| log.take_error()) {
            self.warn_once
                .warn(format_args!("the call log stops here, and the job goes on: {error}"));
        }
    }
}
