//! What a profiler's handles and its background threads share.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use collscope_record::control::WeightChange;
use collscope_record::layout::{HEADER_WORDS, Section, Wire};
use collscope_sampling::{SamplingRegistry, library_key};
use parking_lot::Mutex;

use crate::comm::{CommInfo, CommState, Home, Options};
use crate::files::Files;
use crate::history::History;
use crate::hooks::HookList;
use crate::recorder::Recorder;
use crate::reporter::Reporters;
use crate::say::{WarnOnce, error, info};
use crate::settle;
use crate::store::Store;
use crate::threads::ThreadGroup;
use crate::watch::Watch;
use crate::{Config, Reporter};

pub(crate) struct Shared {
    pub config: Config,
    pub recorder: Arc<Recorder>,
    pub files: Files,
    pub watches: Mutex<Vec<Watch>>,
    pub history: Mutex<History>,
    pub incidents: ThreadGroup,
    pub reporters: Reporters,
    pub keeper: ThreadGroup,
    /// What later communicators start with. Locked while one is added.
    defaults: Mutex<Defaults>,
    serials: AtomicU32,
    /// Every handle is gone, but ops were still in flight.
    pub orphaned: AtomicBool,
    pub closing: AtomicBool,
}

#[derive(Default)]
struct Defaults {
    step: Option<u64>,
    weights: Vec<WeightChange>,
    first_comm: Option<u64>,
}

impl Shared {
    pub fn new(
        config: &Config,
        hooks: HookList,
        reporters: Vec<Box<dyn Reporter>>,
    ) -> Option<Self> {
        // The job may change its working folder later.
        let dir =
            config.dir.as_ref().map(|dir| std::path::absolute(dir).unwrap_or_else(|_| dir.clone()));
        let warn_once = WarnOnce::default();
        let recorder = Recorder::open(config, dir.as_deref(), hooks, &warn_once);
        let recorder = recorder
            .map_err(|error| error!("the profiler is off: no memory for its record: {error}"));
        let recorder = Arc::new(recorder.ok()?);
        Some(Self {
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
        })
    }

    /// Starts a communicator's record, and has it watched.
    pub fn add_comm(
        &self,
        registry: &SamplingRegistry,
        info: CommInfo,
        options: Options,
        timeout: Duration,
    ) -> Option<Arc<CommState>> {
        let (config, recorder, serials) = (&self.config, self.recorder.clone(), &self.serials);
        let home = Home { config, registry, recorder, serials };
        let take_section = |words, hole| self.comm_section(words, hole);
        CommState::new(home, take_section, info, options, timeout)
            .inspect(|state| self.watch(state))
    }

    /// Words for a communicator: in the record, or else in a store of their own.
    fn comm_section(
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

    fn watch(&self, state: &Arc<CommState>) {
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
        settle::gpu_ops();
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

    pub fn is_abandoned(&self) -> bool {
        self.orphaned.load(Acquire) && self.watches.lock().is_empty()
    }

    pub fn is_closing(&self) -> bool {
        self.closing.load(Acquire)
    }

    pub fn close_files(&self) {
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
