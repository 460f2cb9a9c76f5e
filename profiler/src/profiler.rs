//! The profiler's handle.

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::{fmt, io};

use collscope_sampling::SamplingRegistry;

use crate::clock::Clock;
use crate::hooks::HookList;
use crate::lifecycle;
use crate::process::delay_forks;
use crate::recorder::Recorder;
use crate::say::warning;
use crate::settle;
use crate::shared::Shared;
use crate::spin::SpinLock;
use crate::{Config, ConfigError, Hooks, Reporter, Snapshot};

/// Records a process's ops, watches them, and writes its files.
///
/// Clones share it. It flushes and stops when the last clone and communicator are dropped, or when
/// the process exits. In a forked child it does nothing; make a new one there.
#[derive(Clone)]
pub struct Profiler(Arc<Owner>);

struct Owner {
    config: Config,
    registry: SamplingRegistry,
    /// `None` while disabled.
    shared: Option<Arc<Shared>>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        match self.shared.take() {
            Some(shared) if shared.recorder.generation.is_here() => lifecycle::release(&shared),
            inherited => std::mem::forget(inherited),
        }
    }
}

impl Profiler {
    /// The profiler that the environment and its TOML file describe. Libraries in one process that
    /// call this share one.
    ///
    /// # Errors
    /// If a setting has a bad value, or the file cannot be read.
    pub fn from_env() -> Result<Self, ConfigError> {
        static LATEST: SpinLock<Weak<Owner>> = SpinLock::new(Weak::new());
        let config = Config::from_env()?;
        let running = {
            let _no_fork = delay_forks();
            LATEST.lock().upgrade().map(Self)
        };
        if let Some(running) =
            running.filter(|running| running.is_enabled() && *running.config() == config)
        {
            return Ok(running);
        }
        let profiler = Self::new(config);
        let _no_fork = delay_forks();
        *LATEST.lock() = Arc::downgrade(&profiler.0);
        Ok(profiler)
    }

    /// A profiler with these settings. A `dir` that cannot be used gets a warning, and the record
    /// stays in memory.
    pub fn new(config: Config) -> Self {
        Self::builder(config).build()
    }

    /// A profiler with these settings, and reporters or hooks.
    pub fn builder(config: Config) -> ProfilerBuilder {
        ProfilerBuilder { config, hooks: HookList::default(), reporters: Vec::new() }
    }

    pub(crate) fn shared(&self) -> Option<&Arc<Shared>> {
        self.0.shared.as_ref().filter(|shared| shared.recorder.generation.is_here())
    }

    pub(crate) fn recorder(&self) -> Option<&Recorder> {
        self.shared().map(|shared| &*shared.recorder)
    }

    /// Its settings.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// Whether it records anything.
    pub fn is_enabled(&self) -> bool {
        self.shared().is_some()
    }

    /// The weight of each library. Changes reach the communicators that have no weight of their own.
    pub fn sampling(&self) -> &SamplingRegistry {
        &self.0.registry
    }

    /// Adds a reporter to a running profiler, such as the one that libraries share. It gets the
    /// samples of every library that end from now on, and cannot be removed.
    pub fn add_reporter(&self, reporter: impl Reporter) {
        if let Some(shared) = self.shared() {
            shared.reporters.add(Box::new(reporter));
        }
    }

    /// Adds hooks to a running profiler. They run for the traced ops of every library, after those
    /// added earlier, and cannot be removed.
    pub fn add_hooks(&self, hooks: impl Hooks) {
        if let Some(recorder) = self.recorder() {
            recorder.hooks.push(Box::new(hooks));
        }
    }

    /// The training step that the ops of all communicators belong to from now on.
    pub fn set_step(&self, step: u64) {
        self.shared().inspect(|shared| shared.set_step(step));
    }

    /// Nanoseconds on its monotonic clock, from an arbitrary start.
    pub fn now_ns(&self) -> u64 {
        let clock = Clock::get();
        clock.scale.ns(clock.ticks())
    }

    /// The statistics and recent samples of this process.
    pub fn snapshot(&self) -> Snapshot {
        let Some(recorder) = self.recorder() else { return Snapshot::default() };
        settle::gpu_ops();
        Snapshot::of(recorder.store.image())
    }

    /// Hands the samples so far to the reporters, and brings the files up to date.
    pub fn flush(&self) {
        self.shared().inspect(|shared| shared.flush());
    }

    /// As [`flush`](Self::flush), but leaves the files alone.
    #[doc(hidden)]
    pub fn flush_reporters(&self) {
        self.shared().inspect(|shared| shared.flush_reporters());
    }

    /// Has the files brought up to date in the background. For callers that must not wait for a
    /// file server, however often they call.
    #[doc(hidden)]
    pub fn flush_soon(&self) {
        self.shared().inspect(|shared| shared.flush_soon());
    }

    /// Writes a dump, and says where.
    ///
    /// # Errors
    /// If the file cannot be written, or the profiler is disabled.
    pub fn dump(&self) -> io::Result<PathBuf> {
        let shared = self.shared().ok_or_else(|| io::Error::other("the profiler is disabled"))?;
        shared.files.dump(None)
    }

    /// Changes where dumps go, as the `dump_file` setting does.
    ///
    /// # Errors
    /// If the template has a field other than `{rank}`, `{host}`, `{pid}` and `{time}`.
    pub fn set_dump_file(&self, template: &str) -> Result<(), ConfigError> {
        let mut checked = Config::default();
        checked.set("dump_file", template)?;
        if let (Some(shared), Some(template)) = (self.shared(), &checked.dump_file) {
            shared.files.set_dump_template(template);
        }
        Ok(())
    }
}

impl fmt::Debug for Profiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profiler").field("config", self.config()).finish_non_exhaustive()
    }
}

/// A profiler's reporters and hooks, from [`Profiler::builder`].
#[must_use = "call `build`"]
pub struct ProfilerBuilder {
    config: Config,
    hooks: HookList,
    reporters: Vec<Box<dyn Reporter>>,
}

impl ProfilerBuilder {
    /// Adds a reporter.
    pub fn reporter(mut self, reporter: impl Reporter) -> Self {
        self.reporters.push(Box::new(reporter));
        self
    }

    /// Adds hooks.
    pub fn hooks(self, hooks: impl Hooks) -> Self {
        self.hooks.push(Box::new(hooks));
        self
    }

    /// Starts the profiler, and logs the settings' [warnings](Config::warnings).
    pub fn build(self) -> Profiler {
        let Self { mut config, hooks, reporters } = self;
        config.check_fields();
        config.warnings().iter().for_each(|text| warning!("{text}"));
        let shared = config.enable.then(|| lifecycle::start(&config, hooks, reporters)).flatten();
        Profiler(Arc::new(Owner { registry: config.registry(), config, shared }))
    }
}

impl fmt::Debug for ProfilerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProfilerBuilder").field("config", &self.config).finish_non_exhaustive()
    }
}
