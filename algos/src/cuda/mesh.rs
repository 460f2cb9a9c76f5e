//! Memory that every rank of a communicator can address: directly within a context, by peer access
//! within a process, and by IPC between processes. Ranks arrange it over the host's shared memory.

use std::sync::{Arc, OnceLock, Weak};

use collscope_profiler::gpu::driver::{call, check, status, sys};
use parking_lot::Mutex;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::allocation::{Allocation, LocalRanks};
use super::gpu::Gpu;
use super::layout::MAX_RANKS;
use crate::host::Host;
use crate::id::random_id;
use crate::transport::Transport;
use crate::{Error, ErrorKind};

/// Smaller allocations share pages, which IPC would hand to the peers along with them.
const IPC_GRANULE: usize = 2 << 20;
/// How many dropped buffers a rank can announce with each new one.
const ANNOUNCED: usize = 16;

/// Every rank's value, in rank order.
pub(super) fn gather<T>(host: &Host, mine: &T) -> Result<Vec<T>, Error>
where
    T: FromBytes + IntoBytes + Immutable,
{
    let all = host.exchange(mine.as_bytes())?;
    let read = |bytes| T::read_from_bytes(bytes).expect("a chunk of its size");
    Ok(all.chunks_exact(size_of::<T>()).map(read).collect())
}

/// Where a rank runs.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Placement {
    process: u64,
    uuid: [u8; 16],
    ordinal: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Offer {
    /// 0 if the rank could not allocate.
    address: u64,
    handle: [u8; 64],
}

/// What one collective allocation gave a rank.
pub(super) struct Shared {
    pub own: Arc<Allocation>,
    /// Where each rank sees ours.
    pub theirs_to_ours: [u64; MAX_RANKS],
    /// Where we see each rank's.
    pub ours_to_theirs: [u64; MAX_RANKS],
}

#[derive(Default)]
struct Book {
    /// Ours. They are held until the peers have been told to let go.
    exported: Vec<Arc<Allocation>>,
    /// The peers', by rank and by the address that the rank has for it.
    imported: Vec<(usize, u64, Allocation)>,
}

pub(super) struct Mesh {
    gpu: &'static Gpu,
    rank: usize,
    placements: Vec<Placement>,
    book: Mutex<Book>,
    /// The windows of the ranks in this process, which outlive a rank that leaves early.
    neighbours: Vec<Arc<Allocation>>,
    pub local_ranks: LocalRanks,
}

impl Mesh {
    pub fn connect(host: &Host, gpu: &'static Gpu) -> Result<Self, Error> {
        // Ranks in different containers can have the same pid.
        static PROCESS: OnceLock<u64> = OnceLock::new();
        let process = *PROCESS.get_or_init(random_id);
        let placements =
            gather(host, &Placement { process, uuid: gpu.uuid()?, ordinal: gpu.ordinal.into() })?;
        let here = || placements.iter().filter(|placement| placement.process == process);
        for placement in here().filter(|placement| placement.ordinal != u64::from(gpu.ordinal)) {
            enable_peer_access(gpu, Gpu::get(placement.ordinal as u32)?)?;
        }
        let local_ranks = LocalRanks::join(here().count() as u32);
        let rank = host.identity().rank as usize;
        Ok(Self {
            gpu,
            rank,
            placements,
            book: Mutex::default(),
            neighbours: Vec::new(),
            local_ranks,
        })
    }

    fn count(&self, like: impl Fn(&Placement, &Placement) -> bool) -> u32 {
        self.placements
            .iter()
            .filter(|placement| like(placement, &self.placements[self.rank]))
            .count() as u32
    }

    pub fn ranks_on_gpu(&self) -> u32 {
        self.count(|placement, own| placement.uuid == own.uuid)
    }

    pub fn ranks_in_context(&self) -> u32 {
        self.count(|placement, own| {
            (placement.process, placement.ordinal) == (own.process, own.ordinal)
        })
    }

    fn is_remote(&self, rank: usize) -> bool {
        self.placements[rank].process != self.placements[self.rank].process
    }

    /// As [`allocate`](Self::allocate), for memory that peers write without being asked to.
    pub fn allocate_window(&mut self, host: &Host, bytes: usize) -> Result<Shared, Error> {
        static WINDOWS: Mutex<Vec<Weak<Allocation>>> = Mutex::new(Vec::new());
        let window = self.allocate(host, bytes)?;
        WINDOWS.lock().push(Arc::downgrade(&window.own));
        gather(host, &0u8)?;
        let mut windows = WINDOWS.lock();
        windows.retain(|window| window.strong_count() > 0);
        let live = windows.iter().filter_map(Weak::upgrade);
        self.neighbours = live.filter(|it| window.ours_to_theirs.contains(&it.address())).collect();
        Ok(window)
    }

    /// A collective. If a rank is out of memory, all fail and the communicator stays usable.
    pub fn allocate(&self, host: &Host, bytes: usize) -> Result<Shared, Error> {
        let mut book = self.book.lock();
        self.release_dropped(host, &mut book)?;
        let own = self.offer(bytes);
        let nothing = Offer { address: 0, handle: [0; 64] };
        let offers = gather(host, own.as_ref().map_or(&nothing, |(_, offer)| offer))?;
        let own = Arc::new(own?.0);
        if let Some(rank) = offers.iter().position(|offer| offer.address == 0) {
            let message = format!("rank {rank} could not allocate device memory");
            return Err(Error::naming(ErrorKind::System, vec![rank as u32], message));
        }

        let mut ours_to_theirs = [0; MAX_RANKS];
        for (rank, offer) in offers.iter().enumerate() {
            ours_to_theirs[rank] = offer.address;
            if self.is_remote(rank) {
                let mapped = Allocation::import(self.gpu, offer.handle).map_err(|error| {
                    let doing = format!("map the memory of rank {rank} into rank {}", self.rank);
                    host.fail(Error::system(&doing, error))
                })?;
                ours_to_theirs[rank] = mapped.address();
                book.imported.push((rank, offer.address, mapped));
            }
        }
        let mut theirs_to_ours = [0; MAX_RANKS];
        for (rank, view) in gather(host, &ours_to_theirs)?.iter().enumerate() {
            theirs_to_ours[rank] = view[self.rank];
        }
        book.exported.push(own.clone());
        Ok(Shared { own, theirs_to_ours, ours_to_theirs })
    }

    fn offer(&self, bytes: usize) -> Result<(Allocation, Offer), Error> {
        let exports = (0..self.placements.len()).any(|rank| self.is_remote(rank));
        let granule = if exports { IPC_GRANULE } else { 1 };
        let own = Allocation::zeroed(self.gpu, bytes.next_multiple_of(granule))?;
        let handle = if exports { own.export()? } else { [0; 64] };
        let address = own.address();
        Ok((own, Offer { address, handle }))
    }

    /// Frees the buffers that ranks have dropped, each after the others have unmapped it.
    fn release_dropped(&self, host: &Host, book: &mut Book) -> Result<(), Error> {
        let unused = book.exported.extract_if(.., |buffer| Arc::strong_count(buffer) == 1);
        let unused: Vec<_> = unused.take(ANNOUNCED).collect();
        let mut addresses = [0; ANNOUNCED];
        addresses.iter_mut().zip(&unused).for_each(|(to, buffer)| *to = buffer.address());
        let dropped = gather(host, &addresses)?;
        book.imported.retain(|(rank, address, _)| !dropped[*rank].contains(address));
        self.local_ranks.free_dropped();
        gather(host, &0u8)?;
        drop(unused);
        self.local_ranks.free_dropped();
        Ok(())
    }
}

fn enable_peer_access(gpu: &Gpu, peer: &Gpu) -> Result<(), Error> {
    let _inside = gpu.context.enter_beside_captures()?;
    let mut possible = 0;
    // SAFETY: the pointer is valid.
    unsafe { call!(cuDeviceCanAccessPeer(&mut possible, gpu.device, peer.device))? };
    if possible == 0 {
        let (from, to) = (gpu.ordinal, peer.ordinal);
        let message = format!("GPU {from} has no peer access to GPU {to}: use the nccl backend");
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    let enabled_already = sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as i32;
    // SAFETY: both contexts are alive.
    match unsafe { status!(cuCtxEnablePeerAccess(peer.context.raw(), 0)) } {
        result if result == enabled_already => Ok(()),
        result => Ok(check("cuCtxEnablePeerAccess", result)?),
    }
}
