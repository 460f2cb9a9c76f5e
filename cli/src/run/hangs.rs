//! Prints the verdict as soon as an op times out.
//!
//! A rank whose op fails asks for dumps through the control file, so that one file is all that is
//! read while the job is well. Of the many `run`s inside a launcher, the first to create
//! `verdict-<job>-<request>.lock` reads the records. The others learn of the hang from that file.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use collscope_analysis::diagnosis::{Verdict, diagnose};
use collscope_model::job::{Liveness, OpState, Source};
use collscope_model::{Job, WorkResult};
use collscope_record::control::Control;
use collscope_record::layout::FileKind;
use collscope_record::reader::{self, Process};

use super::folder::Folder;
use super::{say, summary};

/// How often the control file is read: by a lone `run`, and by each of thousands in a launcher.
const PERIODS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
/// How long the ranks have to dump before their records are read.
const DUMP_PATIENCE: Duration = Duration::from_secs(5);
/// How long ranks go without a second request after one. Meanwhile the records are read again.
const SAME_TROUBLE: Duration = Duration::from_secs(70);
/// What the lock file holds once the verdict is saved.
const HUNG: &[u8] = b"hung\n";

pub struct Hangs {
    folder: Arc<Folder>,
    abort: bool,
    /// The request for dumps that stood before the job began, or that has been dealt with.
    known_request: u64,
    outcome: Arc<Outcome>,
}

#[derive(Default)]
struct Outcome {
    should_abort: AtomicBool,
    printed: Mutex<Printed>,
}

#[derive(Default)]
struct Printed {
    verdict: Option<Verdict>,
    /// The job has ended, so nothing more may be printed.
    is_final: bool,
}

/// The thread that watches.
pub struct Watching {
    outcome: Arc<Outcome>,
    _running: Sender<()>,
}

impl Watching {
    pub fn should_abort(&self) -> bool {
        self.outcome.should_abort.load(Relaxed)
    }

    /// Gives the verdict that was printed, if any. No other is printed afterwards.
    pub fn stop(self) -> Option<Verdict> {
        let mut printed = self.outcome.printed.lock().expect("no printer panics");
        printed.is_final = true;
        printed.verdict
    }
}

impl Hangs {
    /// Call it before the job starts.
    pub fn new(folder: Arc<Folder>, abort: bool) -> Self {
        let known_request = Control::read(&folder.path).unwrap_or_default().dump;
        Self { folder, abort, known_request, outcome: Arc::default() }
    }

    pub fn watch(self) -> io::Result<Watching> {
        let (_running, running) = mpsc::channel();
        let outcome = self.outcome.clone();
        thread::Builder::new().spawn(move || self.run(&running))?;
        Ok(Watching { outcome, _running })
    }

    /// Returns when the job has ended.
    fn run(mut self, running: &Receiver<()>) -> Option<()> {
        let period = PERIODS[usize::from(self.folder.launcher.is_some())];
        let pause =
            |time| (running.recv_timeout(time) == Err(RecvTimeoutError::Timeout)).then_some(());
        loop {
            pause(period)?;
            let Control { dump: request, dump_for_trouble, .. } = self.requests();
            if request == self.known_request {
                continue;
            }
            self.known_request = request;
            let start = Instant::now();
            while !self.have_dumped(request) && start.elapsed() < DUMP_PATIENCE {
                pause(period)?;
            }
            // An operator's request may have taken the place of a rank's, so it gets one look.
            let mut lock = None;
            while !self.look(request, &mut lock)
                && dump_for_trouble
                && start.elapsed() < SAME_TROUBLE
            {
                pause(period.max(start.elapsed() / 4))?;
                if self.requests().dump != request {
                    break;
                }
            }
        }
    }

    fn requests(&self) -> Control {
        Control::read(&self.folder.path).unwrap_or_default()
    }

    fn have_dumped(&self, request: u64) -> bool {
        let mut own = self.folder.own_processes();
        reader::judge_liveness(&mut own);
        own.iter()
            .all(|process| process.dump_done >= request || process.liveness != Liveness::Alive)
    }

    /// Says whether the job is hung, and acts on that. `held` is the lock, once this `run` has it.
    fn look(&self, request: u64, held: &mut Option<PathBuf>) -> bool {
        let own = self.folder.own_processes();
        let Some(key) = self.folder.job_key(&own) else { return false };
        let lock = self.folder.path.join(format!("verdict-{key}-{request}.lock"));
        // The requests are numbered anew once someone has removed the control file.
        if !self.folder.is_recent(&lock) && lock.exists() {
            let _ = fs::remove_file(&lock);
        }
        if held.is_none() && !own.is_empty() && File::create_new(&lock).is_ok() {
            *held = Some(lock.clone());
            wait_for_other_hosts(&self.folder, &own[0]);
        }
        let is_hung = match held {
            Some(lock) => self.diagnose(&own, lock),
            None => fs::read(&lock).is_ok_and(|mark| mark == HUNG),
        };
        self.outcome.should_abort.store(is_hung && self.abort, Relaxed);
        is_hung
    }

    fn diagnose(&self, own: &[Process], lock: &Path) -> bool {
        let Some(job) = self.folder.load(own, true).filter(has_timed_out) else { return false };
        let diagnosis = diagnose(&job);
        if matches!(diagnosis.verdict, Verdict::Healthy | Verdict::Running | Verdict::Straggler) {
            return false;
        }
        let verdict = summary::verdict(&self.folder, &job, &diagnosis);
        let next = match self.abort {
            true => "ending the job, as --abort-on-hang asks",
            false => "the job is left as it is (--abort-on-hang would end it)",
        };
        let mut printed = self.outcome.printed.lock().expect("no printer panics");
        if !printed.is_final {
            summary::save_verdict(&self.folder, &verdict);
            say(&format!("the job hangs\n{verdict}collscope: {next}"));
            printed.verdict = Some(diagnosis.verdict);
            let _ = fs::write(lock, HUNG);
        }
        true
    }
}

/// Ranks on a network file system read the control file once a second, or less often in a large job.
/// Those that do not share the folder print their positions when their own time is up.
fn wait_for_other_hosts(folder: &Folder, own: &Process) {
    if own.kind == FileKind::Snapshot || !reader::holds_every_rank(&folder.path, own) {
        let ranks = own.comms.iter().map(|comm| comm.size).max().unwrap_or(1);
        thread::sleep(Duration::from_millis(2300) * ranks.div_ceil(2048).min(8));
    }
}

fn has_timed_out(job: &Job) -> bool {
    // A line from another host may be out of date.
    let ranks = job.ranks().iter().filter(|rank| rank.source != Source::PositionLine);
    let mut ops = ranks.flat_map(|rank| &rank.ops);
    ops.any(|op| op.state == OpState::Ended(WorkResult::Timeout))
}
