//! What a profiler's handles and its background threads share.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use collscope_record::control::WeightChange;
use collscope_record::layout::{HEADER_WORDS, Section, Wire};
use collscope_sampling::library_key;
use parking_lot::Mutex;

use crate::comm::{CommState, STILL_AT_END};
use crate::files::{self, Files};
use crate::hooks::HookList;
use crate::recorder::Recorder;
use crate::reporter::Reporters;
use crate::say::{WarnOnce, error, info};
use crate::store::Store;
use crate::threads::{ThreadGroup, catch};
use crate::watchdog::{self, History, Polling, Watch};
use crate::{Config, Reporter};

/// How long an exit waits, for everything together.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);
/// The part of it that is kept for the last snapshot.
const LAST_WRITE: Duration = Duration::from_secs(1);

/// When an exit stops waiting.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Instant);

impl Deadline {
    pub fn from_now() -> Self {
        Self(Instant::now() + EXIT_PATIENCE)
    }
}

pub(crate) struct Shared {
    pub config: Config,
    pub recorder: Arc<Recorder>,
    pub files: Files,
    pub watches: Mutex<Vec<Watch>>,
    pub history: Mutex<History>,
    pub incidents: ThreadGroup,
    pub reporters: Reporters,
    keeper: ThreadGroup,
    /// What later communicators start with. Locked while one is added.
    defaults: Mutex<Defaults>,
    serials: AtomicU32,
    /// Every handle is gone, but ops were still in flight.
    orphaned: AtomicBool,
    closing: AtomicBool,
}

#[derive(Default)]
struct Defaults {
    step: Option<u64>,
    weights: Vec<WeightChange>,
    first_comm: Option<u64>,
}

impl Shared {
    pub fn start(
        config: &Config,
        hooks: HookList,
        reporters: Vec<Box<dyn Reporter>>,
    ) -> Option<Arc<Self>> {
        // The job may change its working folder later.
        let dir =
            config.dir.as_ref().map(|dir| std::path::absolute(dir).unwrap_or_else(|_| dir.clone()));
        let warn_once = WarnOnce::default();
        let recorder = Recorder::open(config, dir.as_deref(), hooks, &warn_once);
        let recorder = recorder
            .map_err(|error| error!("the profiler is off: no memory for its record: {error}"));
        let recorder = Arc::new(recorder.ok()?);
        let shared = Arc::new(Self {
            config: config.clone(),
            files: Files::new(config, dir, recorder.clone(), warn_once),
            reporters: Reporters::start(recorder.clone(), reporters),
            history: History::new(recorder.marks).into(),
            recorder,
            watches: Mutex::default(),
            incidents: ThreadGroup::default(),
            keeper: ThreadGroup::default(),
            defaults: Mutex::default(),
            serials: AtomicU32::new(0),
            orphaned: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        });
        crate::process::close_at_exit(&shared);
        let own = shared.clone();
        shared.recorder.watchdog.spawn("watch", move || watchdog::run(&own));
        files::old_runs::remove_in_background(&shared);
        if shared.files.need_tending() {
            let own = shared.clone();
            shared.keeper.spawn("files", move || files::tend(&own));
        }
        if shared.files.need_heartbeat() {
            let own = shared.clone();
            shared.keeper.spawn("beat", move || files::beat(&own));
        }
        Some(shared)
    }

    pub fn next_serial(&self) -> u32 {
        self.serials.fetch_add(1, Relaxed) + 1
    }

    /// Words for a communicator: in the record, or else in a store of their own.
    pub fn comm_section(
        &self,
        words: usize,
        hole: Range<usize>,
    ) -> Option<(&'static [AtomicU64], Option<Store>)> {
        self.files.make_room();
        // The watchdog would let go of destroyed communicators only at its next look.
        self.watches.lock().retain(|watch| !watch.is_over());
        // With snapshots a destroyed communicator stays in the job's memory, not in the page cache.
        let most_retired =
            if self.recorder.snapshot_path.is_some() { (4 << 20) / 8 } else { usize::MAX };
        if let Some(section) = self.recorder.store.comm_section(words, hole, most_retired) {
            return Some((section, None));
        }
        self.files.make_room();
        self.recorder.store.header().comms_left_out.fetch_add(1, Relaxed);
        self.files.warn_once.warn(format_args!(
            "the record is full, so new communicators are watched but left out of it; raise max_record_size"
        ));
        let annex = Store::in_memory(HEADER_WORDS + words + 32).ok()?;
        Some((annex.add_section(Section::Comm, words)?, Some(annex)))
    }

    pub fn watch(&self, state: &Arc<CommState>) {
        let mut defaults = self.defaults.lock();
        defaults.step.inspect(|&step| state.set_step(step));
        defaults.weights.iter().for_each(|change| apply(change, state));
        self.watches.lock().push(Watch::new(state.clone()));
        // A place in some later communicator is no guess at the global rank.
        let is_first = *defaults.first_comm.get_or_insert(state.info.id) == state.info.id;
        drop(defaults);
        self.files.note_job_size(state.info.size);
        if is_first || state.given_global_rank().is_some() {
            self.files.add_rank(state.global_rank());
        }
        // A rank that dies before any snapshot shows its place could not be matched to its peers.
        if is_first { self.files.publish_snapshot() } else { self.files.hasten_snapshot() }
    }

    pub fn comms(&self) -> Vec<Arc<CommState>> {
        self.watches.lock().iter().map(|watch| watch.state.clone()).collect()
    }

    pub fn set_step(&self, step: u64) {
        let mut defaults = self.defaults.lock();
        defaults.step = Some(step);
        self.watches.lock().iter().for_each(|watch| watch.state.set_step(step));
    }

    pub fn change_weight(&self, change: &WeightChange) {
        let mut defaults = self.defaults.lock();
        defaults
            .weights
            .retain(|other| change.library.is_some() && other.library != change.library);
        defaults.weights.push(change.clone());
        self.comms().iter().for_each(|state| apply(change, state));
        drop(defaults);
        let library = change.library.as_deref().unwrap_or("every library");
        info!(
            "the sampling weight of {library} changes to {}, as the control file asks",
            change.weight
        );
    }

    pub fn flush_reporters(&self) {
        settle_gpu();
        self.reporters.flush();
    }

    pub fn flush(&self) {
        self.flush_reporters();
        self.files.publish_snapshot();
    }

    /// As `flush`, but the snapshot is left to the background thread, and hardly waited for.
    pub fn flush_soon(&self) {
        self.files.await_snapshot(|| self.keeper.wake());
    }

    /// The last handle is gone. Ops that are still in flight keep the watchdog going.
    pub fn release(self: &Arc<Self>) {
        if self.comms().iter().any(|state| state.has_ops_in_flight()) {
            self.orphaned.store(true, Release);
            self.flush();
        } else {
            self.close(Deadline::from_now());
        }
    }

    pub fn is_abandoned(&self) -> bool {
        self.orphaned.load(Acquire) && self.watches.lock().is_empty()
    }

    pub fn is_closing(&self) -> bool {
        self.closing.load(Acquire)
    }

    /// Finishes what is under way and marks the record as ended in good order. What is not done by
    /// the deadline is left to its thread.
    pub fn close(self: &Arc<Self>, Deadline(deadline): Deadline) {
        if !self.recorder.generation.is_here() || self.is_closing() {
            return;
        }
        self.files.stacks.stop();
        let before_files = deadline - LAST_WRITE;
        #[cfg(feature = "cuda")]
        crate::gpu::settle_until(before_files);
        // The heartbeat goes on while a failure is dumped, so that this rank does not look dead.
        let _ = catch(|| watchdog::patrol(self, Polling::Off));
        self.comms().iter().for_each(|state| state.check_counter(STILL_AT_END));
        self.reporters.close(before_files);
        self.incidents.join(before_files);
        if self.closing.swap(true, AcqRel) {
            return;
        }
        self.keeper.wake();
        self.recorder.watchdog.join(before_files);
        self.keeper.join(before_files);
        self.incidents.join(before_files);
        let (writer, own) = (ThreadGroup::default(), self.clone());
        if !writer.spawn("close", move || own.close_files()) {
            self.close_files();
        }
        writer.join(deadline);
    }

    fn close_files(&self) {
        self.recorder.anchor();
        self.recorder.store.beat(collscope_record::reader::unix_now_ns());
        self.recorder.store.header().exited.publish(1);
        self.recorder.anchor_log();
        self.recorder.call_log.iter().for_each(|log| log.close());
        self.files.close();
    }
}

fn apply(change: &WeightChange, state: &CommState) {
    if change
        .library
        .as_ref()
        .is_none_or(|library| library_key(library) == library_key(&state.info.library))
    {
        let library = library_key(&state.info.library);
        let from =
            change.from.iter().find(|start| start.id == state.info.id && start.library == library);
        state.set_weight_from(change.weight, from.map_or([0; 2], |start| start.counts));
    }
}

pub(crate) fn settle_gpu() {
    #[cfg(feature = "cuda")]
    crate::gpu::settle();
}
