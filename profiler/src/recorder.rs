//! What the ops of all communicators write to.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use collscope_config::{Launcher, RecordMode};
use collscope_record::layout::{
    Anchors, FileKind, MAGIC, Marks, Names, Overlay, SampleRing, SampleWords, Section, VERSION,
    Wire, optional,
};
use collscope_record::reader;

use crate::Config;
use crate::clock::Clock;
use crate::hooks::HookList;
use crate::label::NAMES;
use crate::process::{ForkGeneration, host_name};
use crate::say::WarnOnce;
use crate::spin::SpinLock;
use crate::store::call_log::CallLog;
use crate::store::{Store, disk, sigbus};
use crate::threads::ThreadGroup;

pub(crate) const ANCHOR_PERIOD: std::time::Duration = std::time::Duration::from_secs(10);
pub(crate) const HEARTBEAT_PERIOD: std::time::Duration = std::time::Duration::from_millis(50);
const NAME_WORDS: usize = (256 << 10) / 8;

/// The samples that have their disk blocks from the start.
const FIRST_SAMPLES: usize = 128;

/// Where the next sample goes.
pub(crate) struct SampleCursor {
    next: usize,
    /// The entries from this one on are a hole in the file.
    ready: usize,
}

/// A store with the sections that every record has: anchors, names, samples and history.
fn lay_out(store: Store, samples: usize) -> io::Result<(Store, [&'static [AtomicU64]; 4])> {
    let (all, first) = (SampleRing::words(samples), SampleRing::words(samples.min(FIRST_SAMPLES)));
    let sections = [
        store.add_section(Section::Anchors, Anchors::WORDS),
        store.add_sparse_section(Section::Names, NAME_WORDS, 1..NAME_WORDS),
        store.add_sparse_section(Section::Samples, all, first..all),
        store.add_section(Section::History, Marks::WORDS),
    ];
    match sections {
        [Some(anchors), Some(names), Some(samples), Some(marks)] => {
            Ok((store, [anchors, names, samples, marks]))
        }
        _ => Err(store.make_room(0).err().unwrap_or(io::ErrorKind::OutOfMemory.into())),
    }
}

pub(crate) struct Recorder {
    pub generation: ForkGeneration,
    pub clock: Clock,
    pub samples: SampleRing<'static>,
    /// Held while a sample is stored and counted.
    pub sampling: SpinLock<SampleCursor>,
    pub call_log: Option<CallLog>,
    pub hooks: HookList,
    pub watchdog: ThreadGroup,
    /// When the watchdog last saw a new op under MPI's rules, in ticks.
    pub mpi_activity: AtomicU64,
    pub marks: &'static Marks,
    pub launcher: Option<Launcher>,
    pub host: String,
    /// Where snapshots go, when the record itself is not in a file.
    pub snapshot_path: Option<PathBuf>,
    sample_words: &'static [AtomicU64],
    anchors: &'static Anchors,
    names: Names<'static>,
    /// How many of the process's names have been offered to the record.
    names_offered: AtomicU16,
    names_stored: AtomicU16,
    groups: AtomicU32,
    /// Holds the words behind the views above.
    pub store: Store,
}

impl Recorder {
    /// Falls back to memory if `dir` cannot be used. Fails only if there is no memory either.
    pub fn open(
        config: &Config,
        dir: Option<&Path>,
        hooks: HookList,
        warn_once: &WarnOnce,
    ) -> io::Result<Self> {
        let (generation, clock, host) = (ForkGeneration::now(), Clock::get().clone(), host_name());
        NAMES.lock().reserve();
        let max_words = (config.max_record_size.clamp(4 << 20, 16 << 30) / 8) as usize;
        let capacity = config.sample_capacity.clamp(1, max_words / 2 / SampleRing::ENTRY_WORDS);
        if capacity < config.sample_capacity {
            crate::say::warning!(
                "max_record_size has room for a sample_capacity of {capacity} only"
            );
        }
        let pid = std::process::id();
        let nonce = RandomState::new().hash_one((clock.anchor(), pid, &host));
        // By this `collscope run` finds its own processes' records without opening the others.
        let supervisor =
            collscope_config::supervisor().map_or(String::new(), |id| format!("-{id}"));
        let name = format!("{host}-{pid}-{:08x}{supervisor}.record", nonce as u32);
        let path = dir.map(|dir| dir.join(name));

        let mut draft = None;
        let opened = path.as_deref().map(|path| {
            let file = disk::create(draft.insert(path.with_extension("tmp")))?;
            let mapped = match config.record_mode {
                RecordMode::Mapped => true,
                RecordMode::Snapshot => false,
                _ => !reader::is_unsafe_to_map(&file) && !sigbus::is_blocked(),
            };
            mapped.then(|| lay_out(Store::in_file(file, max_words)?, capacity)).transpose()
        });
        let usable = path.clone().filter(|_| matches!(opened, Some(Ok(_))));
        if let (Some(dir), Some(Err(error))) = (dir, &opened) {
            warn_once.warn(format_args!(
                "cannot write to {}: {error}; records stay in memory",
                dir.display()
            ));
        }
        let (store, [anchors, names, sample_words, marks]) = match opened {
            Some(Ok(Some(laid_out))) => laid_out,
            _ => lay_out(Store::in_memory(max_words)?, capacity)?,
        };
        let (Some(anchors), Some(samples), Some(marks)) =
            (Anchors::over(anchors), SampleRing::new(sample_words), Marks::over(marks))
        else {
            unreachable!("sized above")
        };
        let mut recorder = Self {
            generation,
            clock,
            samples,
            sampling: SpinLock::new(SampleCursor { next: 0, ready: FIRST_SAMPLES }),
            call_log: None,
            hooks,
            watchdog: ThreadGroup::default(),
            mpi_activity: AtomicU64::new(0),
            marks,
            launcher: Launcher::detect(),
            host,
            snapshot_path: usable.clone().filter(|_| !store.is_mapped()),
            sample_words,
            anchors,
            names: Names(names),
            names_offered: AtomicU16::new(0),
            names_stored: AtomicU16::new(0),
            groups: AtomicU32::new(0),
            store,
        };
        recorder.write_header(config, nonce);
        recorder.call_log = recorder.open_call_log(config, usable.as_deref(), warn_once);
        recorder.anchor();
        recorder.anchor_log();
        // Only a record that can be read gets a record's name.
        match (draft, usable.filter(|_| recorder.store.is_mapped())) {
            (Some(draft), Some(path)) => std::fs::rename(&draft, &path).unwrap_or_else(|error| {
                warn_once.warn(format_args!("cannot write {}: {error}", path.display()));
            }),
            (Some(draft), None) => drop(std::fs::remove_file(draft)),
            (None, _) => {}
        }
        Ok(recorder)
    }

    fn write_header(&self, config: &Config, nonce: u64) {
        let (header, now, pid) = (self.store.header(), reader::unix_now_ns(), std::process::id());
        header.magic.set(u64::from_le_bytes(MAGIC));
        header.version.set(VERSION);
        header.kind.set(FileKind::Mapped as u64);
        header.nonce.set(nonce);
        header.start.set(now);
        self.store.beat(now);
        header.heartbeat_period.set(HEARTBEAT_PERIOD.as_nanos() as u64);
        header.tick_scale.set(self.clock.scale.0);
        header.pid.set(pid.into());
        if let Some(start) = reader::process_start(pid) {
            header.pid_start.set(start);
            header.pid_space.set(reader::pid_space());
        }
        header
            .launcher_rank
            .set(optional::pack(self.launcher.as_ref().map(|launcher| launcher.rank)));
        header
            .launcher_size
            .set(optional::pack(self.launcher.as_ref().and_then(|launcher| launcher.size)));
        header.host.set(&self.host);
        header.run_id.set(config.run_id.as_deref().unwrap_or_default());
    }

    fn open_call_log(
        &self,
        config: &Config,
        record: Option<&Path>,
        warn_once: &WarnOnce,
    ) -> Option<CallLog> {
        if config.call_log && config.dir.is_none() {
            crate::say::warning!("call_log is off, because no dir is set to keep it in");
        }
        let path = record.filter(|_| config.call_log)?.with_extension("calls");
        let header = self.store.image().words();
        let log =
            disk::create(&path).and_then(|file| CallLog::new(file, self.store.is_mapped(), header));
        log.inspect_err(|error| {
            let _ = std::fs::remove_file(&path);
            warn_once
                .warn(format_args!("cannot write {}: {error}; call_log is off", path.display()));
        })
        .ok()
    }

    /// Ties the ticks to the wall clock once more. Only one thread at a time may.
    pub fn anchor(&self) {
        let anchor = self.clock.anchor();
        self.anchors.push(anchor.0, anchor.1);
    }

    /// The same for the call log, which may wait for the disk.
    pub fn anchor_log(&self) {
        self.call_log.iter().for_each(|log| log.anchor(&self.clock));
    }

    #[inline(always)]
    pub fn push_sample(&self, cursor: &mut SampleCursor, sample: &SampleWords) {
        if cursor.next == cursor.ready {
            self.double_samples(cursor);
        }
        self.samples.push(&mut cursor.next, sample);
    }

    #[cold]
    fn double_samples(&self, cursor: &mut SampleCursor) {
        cursor.ready *= 2;
        let end = SampleRing::words(cursor.ready).min(self.sample_words.len());
        self.store.require(&self.sample_words[..end]);
    }

    /// Stores the names up to this number in the record, and gives the number that it has reached.
    #[cold]
    pub fn need_name(&self, up_to: u16) -> u16 {
        let names = NAMES.lock();
        for before in self.names_offered.load(Relaxed)..up_to {
            // A caller in C can make a number up.
            let Some((text, line)) = names.get(before + 1) else { break };
            // Names are numbered by position, so none may follow one that did not fit.
            let is_next = self.names_stored.load(Relaxed) == before;
            if is_next && self.store.reserve(self.names.after(text)) && self.names.push(text, line)
            {
                self.names_stored.store(before + 1, Relaxed);
            }
            self.names_offered.store(before + 1, Relaxed);
        }
        self.names_offered.load(Relaxed)
    }

    /// A group's number, which is never 0.
    pub fn next_group(&self) -> u32 {
        self.groups.fetch_add(1, Relaxed) % u32::MAX + 1
    }
}
