//! Our own duplicate of an MPI communicator, and the exchanges that set one up.

use std::ffi::c_int;
use std::time::Duration;
use std::{mem, ptr};

use collscope_model::text;
use mpi::ffi::{self, MPI_Comm, MPI_Request};

use super::progress::Backoff;
use super::runtime::{self, Runtime, check};
use crate::id::random_id;
use crate::transport::{Identity, Setup};
use crate::{Error, ErrorKind};

pub(super) struct Communicator {
    pub runtime: &'static Runtime,
    pub handle: MPI_Comm,
    pub identity: Identity,
    pub name: String,
    /// Collectives that are run alone use MPI's blocking calls.
    pub blocking: bool,
    connect_timeout: Duration,
}

// SAFETY: a handle is only a name, and `Runtime::enter` decides which threads may use it.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// A duplicate has its own error handler, and none of its messages can match the application's.
    pub fn connect(setup: &Setup) -> Result<Self, Error> {
        if setup.threads {
            let message = "the ranks of the mpi backend are processes: start them with mpirun";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let runtime = Runtime::get()?;
        // SAFETY: the shim's constants never change.
        let (world, null) = unsafe { (ffi::RSMPI_COMM_WORLD, ffi::RSMPI_COMM_NULL) };
        let parent = setup.mpi_comm.map_or(world, from_raw);
        if parent == null || setup.mpi_comm == Some(0) {
            return Err(Error::invalid("the MPI communicator is MPI_COMM_NULL"));
        }
        let turn = runtime.enter()?;
        let (rank, size) = place_in(parent);
        let global_rank = setup.global_rank.unwrap_or_else(|| place_in(world).0);
        drop(turn);
        let expected = setup.place.filter(|_| setup.mpi_comm.is_none());
        if let Some((said, of)) = expected.filter(|&place| place != (rank, size)) {
            return Err(Error::invalid(format!(
                "this should be rank {said} of {of}, but MPI says {rank} of {size}: use the \
                 launcher of the MPI that this program was built with"
            )));
        }

        let mut comm = Self {
            runtime,
            handle: parent,
            identity: Identity { id: 0, rank, size, device: None, members: None, stream: None },
            name: setup.name.clone(),
            blocking: setup.blocking_mpi,
            connect_timeout: setup.connect_timeout,
        };
        comm.handle = *comm.run_in_time("connect", Box::new(null), |duplicate, request| {
            // SAFETY: the builder's caller vouches for the parent, and `run_in_time` keeps the box.
            unsafe { ffi::MPI_Comm_idup(parent, &mut **duplicate, request) }
        })?;
        let turn = runtime.enter()?;
        // SAFETY: the handle is ours and live.
        unsafe { ffi::MPI_Comm_set_errhandler(comm.handle, ffi::RSMPI_ERRORS_RETURN) };
        drop(turn);
        let all =
            comm.exchange("connect", [random_id(), global_rank.into(), comm.blocking.into()])?;
        if let Some(other) = all.iter().position(|theirs| theirs[2] != all[0][2]) {
            // SAFETY: the duplicate is not used again.
            unsafe { comm.free() };
            let message = format!("ranks 0 and {other} disagree about `blocking_mpi`");
            return Err(Error::naming(ErrorKind::Mismatch, vec![other as u32], message));
        }
        comm.identity.id = all[0][0];
        comm.identity.members = Some(all.iter().map(|&[_, global, _]| global as u32).collect());
        Ok(comm)
    }

    pub fn split(&self, name: &str, color: Option<u32>, key: i64) -> Result<Option<Self>, Error> {
        // MPI's split has no non-blocking form, and narrower colors and keys. After this exchange
        // every rank is known to be here, and can work out its place.
        let own = color.map_or(u64::MAX, u64::from);
        let all = self.exchange("split", [own, key as u64, random_id()])?;
        let mut part: Vec<usize> = (0..all.len()).filter(|&rank| all[rank][0] == own).collect();
        let lowest = part[0];
        part.sort_by_key(|&rank| all[rank][1] as i64);
        let rank = part.iter().take_while(|&&rank| rank != self.identity.rank as usize).count();

        let mut handle = self.handle;
        let _turn = self.runtime.enter()?;
        // SAFETY: the handle is ours and live.
        let code = unsafe {
            let color = color.map_or(ffi::RSMPI_UNDEFINED, |_| lowest as c_int);
            ffi::MPI_Comm_split(self.handle, color, rank as c_int, &mut handle)
        };
        check("split the MPI communicator", code)?;
        let members = self.identity.members.as_ref();
        let identity = Identity {
            id: all[lowest][2],
            rank: rank as u32,
            size: part.len() as u32,
            members: members.map(|global| part.iter().map(|&rank| global[rank]).collect()),
            ..self.identity
        };
        Ok(color.map(|_| Self { handle, identity, name: name.into(), ..*self }))
    }

    /// Every rank's numbers. It leaves no record.
    fn exchange<const N: usize>(&self, why: &str, mine: [u64; N]) -> Result<Vec<[u64; N]>, Error> {
        let buffers = (Box::new(mine), vec![[0; N]; self.identity.size as usize]);
        let (_, all) = self.run_in_time(why, buffers, |(mine, all), request| {
            let (mine, all, n) = (mine.as_ptr().cast(), all.as_mut_ptr().cast(), N as c_int);
            // SAFETY: the buffers have these sizes, and `run_in_time` keeps them.
            unsafe {
                let word = ffi::RSMPI_UINT64_T;
                ffi::MPI_Iallgather(mine, n, word, all, n, word, self.handle, request)
            }
        })?;
        Ok(all)
    }

    /// Posts a call on heap `memory`, and gives that back only if the call ends in time.
    fn run_in_time<T>(
        &self,
        why: &str,
        memory: T,
        post: impl FnOnce(&mut T, &mut MPI_Request) -> c_int,
    ) -> Result<T, Error> {
        let mut memory = mem::ManuallyDrop::new(memory);
        // SAFETY: the shim's constants never change.
        let (mut request, ignore) = unsafe { (ffi::RSMPI_REQUEST_NULL, ffi::RSMPI_STATUS_IGNORE) };
        let turn = self.runtime.enter()?;
        check(why, post(&mut memory, &mut request))?;
        drop(turn);
        let mut backoff = Backoff::new();
        while backoff.waited() < self.connect_timeout {
            let (turn, mut done) = (self.runtime.enter()?, 0);
            // SAFETY: the request is live.
            check(why, unsafe { ffi::MPI_Test(&mut request, &mut done, ignore) })?;
            drop(turn);
            if done != 0 {
                return Ok(mem::ManuallyDrop::into_inner(memory));
            }
            backoff.wait();
        }
        runtime::forgo_finalize();
        let (size, name) = (self.identity.size, &self.name);
        let limit = text::duration(self.connect_timeout.as_nanos() as u64);
        let message = format!("not all {size} ranks came to {why} {name:?} within {limit}");
        Err(Error::new(ErrorKind::Timeout, message))
    }

    /// # Safety
    ///
    /// The handle must not be used again.
    pub unsafe fn free(&self) {
        if let Some(Ok(_turn)) = (!runtime::is_finalized()).then(|| self.runtime.enter()) {
            let mut handle = self.handle;
            // SAFETY: the caller's promise.
            unsafe { ffi::MPI_Comm_free(&mut handle) };
        }
    }
}

fn place_in(comm: MPI_Comm) -> (u32, u32) {
    let (mut rank, mut size) = (0, 0);
    // SAFETY: the communicator is the world, or one that the builder's caller vouches for.
    unsafe {
        ffi::MPI_Comm_rank(comm, &mut rank);
        ffi::MPI_Comm_size(comm, &mut size);
    }
    (rank as u32, size as u32)
}

/// A handle is a pointer in Open MPI and an `int` in MPICH.
fn from_raw(handle: usize) -> MPI_Comm {
    const { assert!(cfg!(target_endian = "little") && size_of::<MPI_Comm>() <= size_of::<usize>()) };
    let pointer = ptr::with_exposed_provenance_mut::<u8>(handle);
    // SAFETY: the low bytes are the handle, and any bits are a value of either type.
    unsafe { mem::transmute_copy(&pointer) }
}
