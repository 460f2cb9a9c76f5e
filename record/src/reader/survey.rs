//! The first look at the files: who wrote them, and which communicators they hold.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use rustc_hash::FxHashMap;

use super::file::{HeaderCopy, RecordFile, open_for_seeking};
use super::{RecordError, call_log, parallel};
use crate::layout::{
    CommHeader, CommView, FileKind, Header, Overlay, Section, Wire, comm_flags, optional,
};
use collscope_model::job::{Damage, Liveness, MAX_RANKS};

/// What a file says of one communicator.
#[derive(Clone, Debug)]
pub struct CommFacts {
    /// The library that owns it.
    pub library: Arc<str>,
    /// The id that its ranks share.
    pub id: u64,
    /// This rank's place in it.
    pub rank: u32,
    /// How many ranks it has.
    pub size: u32,
    /// This rank's global rank, if the library gave it.
    pub global_rank: Option<u32>,
    /// The counts on which collectives, and sends and receives, were last sampled.
    pub counts: [u64; 2],
    /// Whether it was destroyed.
    pub closed: bool,
    pub(super) serial: u64,
    pub(super) parent: u64,
    pub(super) device: Option<u32>,
    pub(super) thread: u64,
    pub(super) unfinished: bool,
    /// The most ops that its ring can hold by now.
    pub(super) ops_held: usize,
    pub(super) mpi_rules: bool,
}

impl CommFacts {
    /// `None` if the header is being filled or makes no sense.
    pub(super) fn of(header: &CommHeader) -> Option<Self> {
        let serial = header.serial.observe();
        let size = u32::try_from(header.size.get()).ok().filter(|&size| size <= MAX_RANKS)?;
        let rank = u32::try_from(header.rank.get()).ok().filter(|&rank| rank < size)?;
        (serial != 0).then(|| Self {
            library: header.library.get().unwrap_or_default().into(),
            id: header.id.get(),
            rank,
            size,
            global_rank: optional::unpack(header.global_rank.get()).filter(|&r| r < MAX_RANKS),
            counts: [header.position.collective_count.get(), header.position.p2p_count.get()],
            closed: header.closed.get() != 0,
            serial,
            parent: header.parent.get(),
            device: optional::unpack(header.device.get()),
            thread: header.thread.get(),
            unfinished: header.unfinished.get() != 0,
            ops_held: header.position.head.get().min(header.capacity.get()) as usize,
            mpi_rules: header.flags.get() & comm_flags::MPI_RULES != 0,
        })
    }

    pub(super) fn has_members(header: &CommHeader) -> bool {
        header.flags.get() & comm_flags::HAS_MEMBERS != 0
    }
}

/// One profiler's files. A process has one for each copy of collscope in it.
#[derive(Clone, Debug)]
pub struct Process {
    /// The file that knows most.
    pub path: PathBuf,
    /// What kind it is.
    pub kind: FileKind,
    /// Tells this profiler from all others.
    pub nonce: u64,
    /// Its host.
    pub host: Option<Arc<str>>,
    /// Its process.
    pub pid: u32,
    /// When it started, in nanoseconds since the Unix epoch.
    pub start_ns: u64,
    /// When the file was last current.
    pub as_of_ns: u64,
    /// What became of it.
    pub liveness: Liveness,
    /// The last request in the control file that it carried out.
    pub control_done: u64,
    /// The last dump request for which it wrote a dump.
    pub dump_done: u64,
    /// Its communicators, in the order of their creation.
    pub comms: Vec<CommFacts>,
    pub(super) call_log: Option<PathBuf>,
    /// The id of its run, if a setting or its launcher gave one.
    pub run_id: Option<String>,
    pub(super) pid_start: u64,
    pub(super) pid_space: u64,
    pub(super) launcher_rank: Option<u32>,
    pub(super) launcher_size: Option<u32>,
    pub(super) heartbeat_ns: u64,
    pub(super) heartbeat_period_ns: u64,
    /// The start and the end of its last freeze.
    pub(super) frozen_ns: [u64; 2],
    pub(super) comms_left_out: u64,
    pub(super) damage: Option<Damage>,
}

impl Process {
    /// Equal for the profilers of one process.
    pub(super) fn identity(&self) -> (u64, u32, u64) {
        (self.pid_space, self.pid, self.pid_start)
    }

    fn new(path: &Path, kind: FileKind, header: &Header, mut comms: Vec<CommFacts>) -> Self {
        comms.sort_by_key(|comm| comm.serial);
        comms.dedup_by_key(|comm| comm.serial);
        let rank = |word: u64| optional::unpack(word).filter(|&rank| rank <= MAX_RANKS);
        let is_copy = matches!(kind, FileKind::Snapshot | FileKind::Dump);
        Self {
            path: path.to_owned(),
            kind,
            nonce: header.nonce.get(),
            host: header.host.get().map(Arc::from),
            pid: header.pid.get() as u32,
            start_ns: header.start.get(),
            as_of_ns: if is_copy { &header.taken } else { &header.heartbeat }.get(),
            liveness: if header.exited.get() != 0 { Liveness::Exited } else { Liveness::Unknown },
            control_done: header.control_done.get(),
            dump_done: header.dump_done.get(),
            comms,
            call_log: (kind == FileKind::Calls).then(|| path.to_owned()),
            run_id: header.run_id.get(),
            pid_start: header.pid_start.get(),
            pid_space: header.pid_space.get(),
            launcher_rank: rank(header.launcher_rank.get()),
            launcher_size: rank(header.launcher_size.get()),
            heartbeat_ns: header.heartbeat.get(),
            heartbeat_period_ns: header.heartbeat_period.get(),
            frozen_ns: [header.frozen_from.get(), header.frozen_until.get()],
            comms_left_out: header.comms_left_out.get(),
            damage: None,
        }
    }

    /// Higher for the file that knows more. The live record goes before a dump of the same
    /// moment, since it has the heartbeat; the call log has no totals.
    fn worth(&self) -> (bool, u64) {
        let head_start = match (self.damage, self.kind) {
            (Some(_), _) => 0,
            (None, FileKind::Dump) => 1_000_000_000,
            (None, _) => 2_000_000_000,
        };
        (self.kind != FileKind::Calls, self.as_of_ns.saturating_add(head_start))
    }
}

/// What the files' headers tell.
pub(super) struct Survey {
    /// One for each profiler that wrote any of the files, oldest first.
    pub processes: Vec<Process>,
    /// When each file was last written that does not even tell its process.
    pub unreadable: Vec<u64>,
}

pub(super) fn survey(files: &[PathBuf], threads: usize, warn: &mut dyn FnMut(String)) -> Survey {
    let mut best = FxHashMap::<u64, Process>::default();
    let mut unreadable = Vec::new();
    for (path, found) in files.iter().zip(parallel::map(files, threads, |path| read(path))) {
        let found = match found {
            Ok(found) => found,
            Err(error) => {
                warn(format!("cannot read {}: {error}", path.display()));
                unreadable.push(path);
                continue;
            }
        };
        let path = path.display();
        match found.damage {
            Some(Damage::Unreadable) => warn(format!(
                "cannot read {path}: it is damaged: it is cut short or corrupt before its first \
                 communicator"
            )),
            Some(_) => {
                warn(format!("{path} is cut short or corrupt; what is whole in it was read"))
            }
            None => {}
        }
        let Some(known) = best.get_mut(&found.nonce) else {
            best.insert(found.nonce, found);
            continue;
        };
        let call_log = known.call_log.take().or(found.call_log.clone());
        if found.worth() > known.worth() {
            *known = found;
        }
        known.call_log = call_log;
    }
    let mut processes: Vec<Process> = best.into_values().collect();
    for process in processes.iter_mut().filter(|process| process.kind == FileKind::Calls) {
        if !add_logged_comms(process, warn) {
            process.damage = Some(Damage::Unreadable);
        }
    }
    processes.sort_by_key(|process| (process.start_ns, process.nonce));
    let mut by_nonce: FxHashMap<u32, &mut Process> =
        processes.iter_mut().map(|process| (process.nonce as u32, process)).collect();
    let unreadable = unreadable.into_iter().filter_map(|path| {
        // Its dump or its call log may be whole, but is not its last word.
        let nonce = nonces_in_name(path).find(|nonce| by_nonce.contains_key(nonce));
        if let Some(process) = nonce.and_then(|nonce| by_nonce.get_mut(&nonce)) {
            if process.kind == FileKind::Dump {
                process.damage.get_or_insert(Damage::Cut);
            }
            return None;
        }
        let written = path.metadata().and_then(|metadata| metadata.modified()).ok()?;
        Some(written.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |at| at.as_nanos() as u64))
    });
    let unreadable = unreadable.collect();
    Survey { processes, unreadable }
}

/// From `<host>-<pid>-<nonce>.record`, to which `collscope run` adds a number of its own.
fn nonces_in_name(path: &Path) -> impl Iterator<Item = u32> {
    let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".record"));
    stem.unwrap_or_default()
        .rsplit('-')
        .take(2)
        .filter_map(|word| u32::from_str_radix(word, 16).ok())
}

fn read(path: &Path) -> Result<Process, RecordError> {
    let file = open_for_seeking(path)?;
    let (header, kind) = HeaderCopy::read(&file)?;
    if kind == FileKind::Calls {
        return Ok(Process::new(path, kind, header.get(), Vec::new()));
    }
    let mut file = RecordFile::with_header(file, &header, kind)?;
    let mut damaged = file.image().is_cut_short();
    // A live file may grow at any moment after it was mapped, so one look that finds it whole counts.
    for _ in 0..3 {
        if !damaged {
            break;
        }
        file = RecordFile::open(path)?;
        damaged = file.image().is_cut_short();
    }
    let image = file.image();
    let mut comms = Vec::new();
    for (_, body) in image.sections(Section::Comm) {
        let filled = CommHeader::over(body).is_none_or(|header| header.serial.observe() != 0);
        let facts = CommView::new(body).and_then(|view| CommFacts::of(view.header));
        damaged |= filled && facts.is_none();
        comms.extend(facts);
    }
    let damage = damaged.then_some(if comms.is_empty() { Damage::Unreadable } else { Damage::Cut });
    Ok(Process { damage, ..Process::new(path, kind, image.header(), comms) })
}

/// Completes a process with the communicators in its call log, and says whether that worked.
pub(super) fn add_logged_comms(process: &mut Process, warn: &mut dyn FnMut(String)) -> bool {
    let Some(path) = &process.call_log else { return false };
    match call_log::comms(path) {
        Ok(logged) => {
            process.comms.extend(logged);
            process.comms.sort_by_key(|comm| comm.serial);
            process.comms.dedup_by_key(|comm| comm.serial);
            true
        }
        Err(error) => {
            warn(format!("cannot read {}: {error}", path.display()));
            false
        }
    }
}
