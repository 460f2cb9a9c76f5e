//! Communicators: what each is, and the table from handles to them.

use std::ffi::c_int;
use std::hash::{BuildHasher, Hash, RandomState};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use collscope_profiler::{ActiveOp, CommInfo, Communicator, Op};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::abi::Handle;
use crate::library::{Library, Place};
use crate::open_probe::OpenProbe;
use crate::process::Process;

const LIBRARY: &str = "mpi";
const CACHED: usize = 1024;

/// Who is in a communicator. An intercommunicator is recorded as one group that holds both of its.
#[derive(Clone)]
pub(crate) struct Members {
    pub place: Place,
    /// Where the local and the remote group start in that one group.
    local_start: u32,
    remote_start: u32,
    /// Each one's world rank. Empty if that is its rank here, or if one has none.
    world_ranks: Arc<[u32]>,
    /// `None` if the members cannot be told, so that no other rank would find the same id.
    pub hash: Option<u64>,
}

impl Members {
    pub fn of_world(place: Place) -> Self {
        Self { hash: Some(place.size.into()), ..Self::unknown(place) }
    }

    fn unknown(place: Place) -> Self {
        let remote_start = place.remote_size.map_or(0, |_| place.size);
        Self { place, local_start: 0, remote_start, world_ranks: Arc::default(), hash: None }
    }

    /// Asks MPI, with no message. Members outside `MPI_COMM_WORLD` leave them all unknown.
    pub fn of(library: &Library, comm: Handle, in_world: bool) -> Option<Self> {
        let place = library.place_in(comm)?;
        let known = || {
            let local = library.world_ranks(comm, false, place.size)?;
            let remote = place.remote_size.map(|size| library.world_ranks(comm, true, size));
            let (local_start, remote_start, all) = match remote {
                None => (0, 0, local),
                Some(None) => return None,
                Some(Some(remote)) if local < remote => (0, place.size, [local, remote].concat()),
                Some(Some(remote)) => (remote.len() as u32, 0, [remote, local].concat()),
            };
            let hash = Some(id_from((&all, local_start.max(remote_start))));
            Some(Self { place, local_start, remote_start, world_ranks: all.into(), hash })
        };
        Some(in_world.then(known).flatten().unwrap_or_else(|| Self::unknown(place)))
    }
}

/// A hash that is the same in every process of a job.
pub(crate) fn id_from(parts: impl Hash) -> u64 {
    std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::default().hash_one(parts)
}

pub(crate) struct Comm {
    handle: Handle,
    /// `None` if the ranks cannot agree on one. Its ops are then compared with no other rank's.
    pub id: Option<u64>,
    /// For people, unless the program names it.
    name: String,
    pub members: Members,
    /// How many communicators have been made from it.
    pub children: AtomicU64,
    pub open_probe: Mutex<Option<OpenProbe>>,
    /// Made at the first op, as programs make many communicators that they never use.
    record: OnceLock<Communicator>,
}

impl Comm {
    pub fn new(handle: Handle, id: Option<u64>, name: String, members: Members) -> Self {
        let (children, open_probe, record) = Default::default();
        Self { handle, id, name, members, children, open_probe, record }
    }

    pub fn world(library: &Library, place: Place) -> Self {
        let name = "MPI_COMM_WORLD";
        // Worlds of one rank are many, as under a launcher that is not MPI's.
        let id = id_from((name, place.size, (place.size == 1).then(std::process::id)));
        Self::new(library.abi.comm_world, Some(id), name.to_owned(), Members::of_world(place))
    }

    /// This rank's place in the record.
    pub fn rank(&self) -> u32 {
        self.members.local_start + self.members.place.rank
    }

    #[inline(always)]
    pub fn is_inter(&self) -> bool {
        self.members.place.remote_size.is_some()
    }

    /// How many ranks a peer or a root can name.
    #[inline(always)]
    pub fn peers(&self) -> u32 {
        self.members.place.remote_size.unwrap_or(self.members.place.size)
    }

    /// What turns a peer's rank into its place in the record.
    #[inline(always)]
    pub fn peer_offset(&self) -> u32 {
        self.members.remote_start
    }

    /// A peer's place in the record. `None` for `MPI_PROC_NULL`, a wildcard or a mistake.
    #[inline(always)]
    pub fn peer(&self, rank: c_int) -> Option<u32> {
        ((rank as u32) < self.peers()).then(|| rank as u32 + self.peer_offset())
    }

    #[inline(always)]
    pub fn begin(&self, process: &Process, op: Op<'_>) -> ActiveOp {
        let op = if self.id.is_some() { op } else { op.unmatched() };
        let thread = process.thread();
        // SAFETY: below `MPI_THREAD_MULTIPLE` the program makes one call at a time, and ops on this
        // communicator are begun and counted only inside its calls.
        unsafe {
            self.record(process).begin_unlocked_if(thread.is_none(), op.mpi(thread.unwrap_or(0)))
        }
    }

    /// The same, out of line, for calls that are rare or slow anyway.
    #[inline(never)]
    pub fn begin_rare(&self, process: &Process, op: Op<'_>) -> ActiveOp {
        self.begin(process, op)
    }

    pub fn is_recorded(&self) -> bool {
        self.record.get().is_some()
    }

    #[inline(always)]
    pub fn record(&self, process: &Process) -> &Communicator {
        self.record.get().unwrap_or_else(|| self.register(process))
    }

    #[cold]
    fn register(&self, process: &Process) -> &Communicator {
        let (library, Members { place, world_ranks, hash, .. }) = (process.library, &self.members);
        let is_world = self.handle == library.abi.comm_world;
        let name = (!is_world).then(|| library.comm_name(self.handle)).flatten();
        let id = self.id.unwrap_or_else(|| RandomState::new().hash_one(std::process::id()));
        let size = place.size + place.remote_size.unwrap_or(0);
        let info = CommInfo::new(LIBRARY, id, self.rank(), size).mpi_rules().members(world_ranks);
        let info = info.name(name.as_ref().unwrap_or(&self.name));
        let world_rank = match world_ranks.get(self.rank() as usize) {
            _ if hash.is_none() => process.world_rank.get().copied(),
            listed => listed.copied().or(Some(self.rank())),
        };
        let info = match world_rank {
            Some(rank) => info.global_rank(rank),
            None => info,
        };
        self.record.get_or_init(|| process.profiler.communicator(info).register())
    }
}

/// A slot is filled only while it is empty, and emptied only when its communicator is freed, which
/// MPI forbids while another thread is about to use it. So a look-up that hits needs no lock.
#[derive(Default)]
struct Cached {
    handle: AtomicUsize,
    comm: AtomicPtr<Comm>,
}

pub(crate) struct Comms {
    cache: [Cached; CACHED],
    all: Mutex<FxHashMap<Handle, Arc<Comm>>>,
    /// How often each id has been asked for, where no parent keeps the count.
    repeats: Mutex<FxHashMap<u64, u64>>,
}

impl Comms {
    pub fn new() -> Self {
        let (all, repeats) = Default::default();
        Self { cache: std::array::from_fn(|_| Cached::default()), all, repeats }
    }

    #[inline(always)]
    fn slot(&self, handle: Handle) -> &Cached {
        &self.cache[handle.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - CACHED.ilog2())]
    }

    /// The result may be used until the call that names the communicator is passed on.
    #[inline(always)]
    pub fn get(&self, library: &Library, handle: Handle) -> Option<&Comm> {
        let slot = self.slot(handle);
        let comm = match slot.handle.load(Acquire) == handle && handle != 0 {
            true => slot.comm.load(Relaxed),
            false => {
                self.shared(library, handle).map_or(null_mut(), |it| Arc::as_ptr(&it).cast_mut())
            }
        };
        // SAFETY: `all` holds it until the program frees it; see `Cached`.
        unsafe { comm.as_ref() }
    }

    /// The communicator, to keep. One whose making was not seen is added now.
    #[cold]
    pub fn shared(&self, library: &Library, handle: Handle) -> Option<Arc<Comm>> {
        if let Some(comm) = self.all.lock().get(&handle) {
            return Some(comm.clone());
        }
        let is_world = handle == library.abi.comm_world;
        // Only sessions make communicators before `MPI_Init`, and theirs are not predefined.
        let usable = if is_world { library.is_running() } else { !library.is_finalized() };
        if handle == 0 || handle == library.abi.comm_null || !usable {
            return None;
        }
        let place = library.place_in(handle)?;
        let comm = match is_world {
            true => Comm::world(library, place),
            false => Comm::new(handle, None, String::new(), Members::unknown(place)),
        };
        let mut all = self.all.lock();
        let comm = all.entry(handle).or_insert_with(|| Arc::new(comm));
        self.cache(comm);
        Some(comm.clone())
    }

    fn cache(&self, comm: &Arc<Comm>) {
        let slot = self.slot(comm.handle);
        if [0, comm.handle].contains(&slot.handle.load(Relaxed)) {
            slot.comm.store(Arc::as_ptr(comm).cast_mut(), Relaxed);
            slot.handle.store(comm.handle, Release);
        }
    }

    pub fn insert(&self, comm: Arc<Comm>) {
        let mut all = self.all.lock();
        self.cache(&comm);
        let stale = all.insert(comm.handle, comm);
        drop((all, stale));
    }

    /// Takes a freed communicator out, unless another thread has been given its handle since.
    pub fn forget(&self, comm: &Arc<Comm>) {
        let (handle, mut all) = (comm.handle, self.all.lock());
        if all.get(&handle).is_some_and(|listed| Arc::ptr_eq(listed, comm)) {
            let _ = self.slot(handle).handle.compare_exchange(handle, 0, Relaxed, Relaxed);
            all.remove(&handle);
        }
    }

    pub fn clear(&self) {
        let all = Vec::from_iter(self.all.lock().values().cloned());
        all.iter().for_each(|comm| self.forget(comm));
    }

    /// An id for the next of the communicators that share these parts.
    pub fn next_id(&self, parts: impl Hash) -> u64 {
        let (key, mut repeats) = (id_from(parts), self.repeats.lock());
        let count = repeats.entry(key).or_default();
        *count += 1;
        id_from((key, *count))
    }
}
