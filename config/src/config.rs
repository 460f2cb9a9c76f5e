//! [`Config`]: every setting, typed and checked.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use collscope_sampling::{SamplingMode, SamplingRegistry, library_key};

use crate::error::Origin;
use crate::{Policy, RankSet, RecordMode};

/// Every setting. Each field is a TOML key and an environment variable `COLLSCOPE_<KEY>`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// When false, nothing is recorded and no thread starts.
    pub enable: bool,
    /// Where the record files go. Without it the record is in memory.
    pub dir: Option<PathBuf>,
    /// Trace one op in this many; 0 or less, none. A library may have its own.
    pub sampling_weight: i64,
    /// Which one op in N is traced.
    pub sampling_mode: SamplingMode,
    /// Trace every op of each Nth training step; 0 or less, of none. A library may have its own.
    pub step_interval: i64,
    /// The global ranks that trace. A library may have its own.
    pub report_ranks: RankSet,
    /// Ring entries per communicator, from 1 to 2^24.
    pub buffer_size: usize,
    /// Recent samples kept per process, from 1 to 2^24.
    pub sample_capacity: usize,
    /// How long one op may take.
    pub timeout: Duration,
    /// What the watchdog does about an op that timed out.
    pub on_timeout: Policy,
    /// The path of a dump, with `{rank}`, `{host}`, `{pid}` and `{time}` filled in.
    pub dump_file: Option<String>,
    /// A write to the named pipe `<dump_pipe><rank>.pipe` asks for a dump.
    pub dump_pipe: Option<PathBuf>,
    /// How many dumps a process keeps.
    pub max_dumps: usize,
    /// Whether a dump on trouble or on request saves the stacks of the process's threads.
    pub stacks: bool,
    /// How the record gets into its file.
    pub record_mode: RecordMode,
    /// The time between snapshots, when the record is not mapped.
    pub snapshot_interval: Duration,
    /// The most bytes that a process's record takes, in memory and in its file.
    pub max_record_size: u64,
    /// At its start, a job removes the runs in `dir` that ended longer ago than this.
    pub max_run_age: Option<Duration>,
    /// At its start, a job removes old runs until those in `dir` take at most this many bytes.
    pub max_dir_size: Option<u64>,
    /// On trouble, a rank whose folder lacks some of its peers prints its position.
    pub position_lines: bool,
    /// Tells one run's files from another's. By default, the launcher's job, step and restart.
    pub run_id: Option<String>,
    /// Keep every call, for replay. The log grows with the job.
    pub call_log: bool,
    /// How long a rank waits for the others when a communicator is made.
    pub connect_timeout: Duration,
    /// A folder that all ranks share, through which the `nccl` backend passes its unique id.
    pub rendezvous_dir: Option<PathBuf>,
    /// `direct` or `ring`; `None` chooses by size.
    pub allreduce_algo: Option<String>,
    /// `direct`, `ring`, `recursive_doubling` or `bruck`; `None` chooses by size.
    pub allgather_algo: Option<String>,
    /// How many ops a GPU timer can time at once.
    pub gpu_event_pool: usize,
    /// Whether the NCCL plugin asks for kernel events, which give completions and durations.
    pub kernel_events: bool,
    /// Whether the NCCL plugin asks for network events, which show a stuck or slow link.
    pub network_events: bool,
    /// Another NCCL profiler plugin to load beside ours, named as in `NCCL_PROFILER_PLUGIN`.
    pub nccl_second_plugin: Option<String>,
    pub(crate) libraries: BTreeMap<String, Library>,
    pub(crate) origins: BTreeMap<String, Origin>,
    pub(crate) warnings: Vec<String>,
}

/// What a library sets for itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Library {
    pub sampling_weight: Option<i64>,
    pub step_interval: Option<i64>,
    pub report_ranks: Option<RankSet>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            enable: true,
            dir: None,
            sampling_weight: 1,
            sampling_mode: SamplingMode::default(),
            step_interval: 0,
            report_ranks: RankSet::default(),
            buffer_size: 2048,
            sample_capacity: 8192,
            timeout: Duration::from_secs(600),
            on_timeout: Policy::default(),
            dump_file: None,
            dump_pipe: None,
            max_dumps: 8,
            stacks: true,
            record_mode: RecordMode::default(),
            snapshot_interval: Duration::from_secs(10),
            max_record_size: 256 << 20,
            max_run_age: None,
            max_dir_size: None,
            position_lines: true,
            run_id: None,
            call_log: false,
            connect_timeout: Duration::from_secs(60),
            rendezvous_dir: None,
            allreduce_algo: None,
            allgather_algo: None,
            gpu_event_pool: 256,
            kernel_events: true,
            network_events: false,
            nccl_second_plugin: None,
            libraries: BTreeMap::new(),
            origins: BTreeMap::new(),
            warnings: Vec::new(),
        }
    }
}

impl Config {
    /// What was ignored while loading: unknown names and, if lenient, bad values.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Takes the warnings, for a caller that shows them itself.
    #[doc(hidden)]
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    /// A library's sampling weight.
    pub fn weight_for(&self, library: &str) -> i64 {
        self.library(library).and_then(|own| own.sampling_weight).unwrap_or(self.sampling_weight)
    }

    /// A library's step interval.
    pub fn step_interval_for(&self, library: &str) -> i64 {
        self.library(library).and_then(|own| own.step_interval).unwrap_or(self.step_interval)
    }

    /// Whether this global rank traces the library's ops.
    pub fn reports_rank(&self, library: &str, global_rank: u32) -> bool {
        let own = self.library(library).and_then(|own| own.report_ranks.as_ref());
        own.unwrap_or(&self.report_ranks).contains(global_rank)
    }

    /// A new registry with every library's weight.
    pub fn registry(&self) -> SamplingRegistry {
        let registry = SamplingRegistry::new(self.sampling_mode, self.sampling_weight);
        for library in self.libraries.keys() {
            registry.set_weight(library, self.weight_for(library));
        }
        registry
    }

    /// Where a key's value was read from. An assignment to the field leaves no trace here.
    #[doc(hidden)]
    pub fn origin(&self, key: &str) -> Origin {
        self.origins.get(key).cloned().unwrap_or_default()
    }

    fn library(&self, name: &str) -> Option<&Library> {
        self.libraries.get(&library_key(name))
    }
}
