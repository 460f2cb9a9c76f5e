//! Describing a communicator and connecting it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, thread};

use collscope_config::Launcher;
use collscope_profiler::Profiler;

use crate::comm::Lineage;
use crate::id::random_id;
use crate::set_up::SetUp;
use crate::transport::{Setup, Transport};
use crate::{Backend, Comm, Error};

/// Describes a [`Comm`]. What is left out comes from the launcher and the settings.
#[derive(Clone, Default)]
#[must_use = "a builder does nothing until it connects"]
pub struct CommBuilder {
    backend: Backend,
    place: Option<(u32, u32)>,
    rendezvous: Option<String>,
    library: Option<String>,
    name: Option<String>,
    global_rank: Option<u32>,
    profiler: Option<Profiler>,
    timeout: Option<Duration>,
    connect_timeout: Option<Duration>,
    sampling_weight: Option<i64>,
    always_spin: bool,
    device: Option<u32>,
    stream: Option<u64>,
    mpi_comm: Option<usize>,
    blocking_mpi: bool,
    nccl_unique_id: Option<[u8; 128]>,
}

impl Comm {
    /// Starts to describe a communicator.
    pub fn builder() -> CommBuilder {
        CommBuilder::default()
    }

    /// Connects all the ranks that mpirun, srun, torchrun or `collscope` started, on `host`.
    #[track_caller]
    pub fn from_env() -> Result<Self, Error> {
        Self::builder().connect()
    }

    /// Makes every rank of a `host` communicator, to be handed to one thread each.
    pub fn threads(size: u32) -> Result<Vec<Self>, Error> {
        Self::builder().connect_threads(size)
    }
}

impl CommBuilder {
    /// What moves the data. The default is `host`.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    /// This rank and the number of ranks. The default is the launcher's.
    pub fn rank(self, rank: u32, size: u32) -> Self {
        Self { place: Some((rank, size)), ..self }
    }

    /// Tells this job from all others on the machine. Ranks meet when it, the library and the
    /// name agree. The default is the launcher's job, else the parent process.
    pub fn rendezvous(self, rendezvous: impl Into<String>) -> Self {
        Self { rendezvous: Some(rendezvous.into()), ..self }
    }

    /// The library in records, which also selects the sampling weight. The default is `nccl`.
    pub fn library(self, library: impl Into<String>) -> Self {
        Self { library: Some(library.into()), ..self }
    }

    /// The communicator's name in records and errors. The default is `world`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// This rank in the whole job. The default is the launcher's rank, else the rank.
    pub fn global_rank(self, global_rank: u32) -> Self {
        Self { global_rank: Some(global_rank), ..self }
    }

    /// The profiler that records the calls. The default is one per process, set up from the
    /// environment.
    pub fn profiler(self, profiler: &Profiler) -> Self {
        Self { profiler: Some(profiler.clone()), ..self }
    }

    /// How long a call may take. The default is the setting `timeout`.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How long to wait for the other ranks. The default is the setting `connect_timeout`.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: Some(timeout), ..self }
    }

    /// Traces one op in `weight`, whatever the settings say.
    pub fn sampling_weight(self, weight: i64) -> Self {
        Self { sampling_weight: Some(weight), ..self }
    }

    /// Lets tests on a small machine take the paths of a large one. All ranks must agree.
    #[doc(hidden)]
    pub fn assume_a_cpu_each(self, assume: bool) -> Self {
        Self { always_spin: assume, ..self }
    }

    /// The CUDA device. The default follows from the rank.
    pub fn device(self, device: u32) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Orders the calls on the application's `CUstream` rather than on a new one.
    ///
    /// # Safety
    ///
    /// The stream must belong to the device's primary context, and outlive the communicator
    /// and its buffers.
    pub unsafe fn stream(self, stream: u64) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// Selects `mpi`, over the ranks of the application's `MPI_Comm`.
    ///
    /// # Safety
    ///
    /// The handle must be a live intracommunicator of the MPI that this crate was built with,
    /// and MPI must stay initialised while the communicator lives.
    pub unsafe fn mpi_comm(self, handle: usize) -> Self {
        Self { backend: Backend::Mpi, mpi_comm: Some(handle), ..self }
    }

    /// On `mpi`, makes collectives with MPI's blocking calls and on the caller's own memory, so
    /// that they cost little more than in MPI itself. All ranks must agree.
    ///
    /// Such a call cannot return at its timeout. The watchdog still reports it and dumps, and
    /// `on_timeout = "abort_process"` ends the job. Groups and [`Comm::start`] stay non-blocking, and
    /// MPI does not match the two forms: make each collective in the same way on all ranks.
    pub fn blocking_mpi(self, blocking_mpi: bool) -> Self {
        Self { blocking_mpi, ..self }
    }

    /// Selects `nccl`, with an `ncclUniqueId` that the application has given to every rank.
    pub fn nccl_unique_id(self, id: [u8; 128]) -> Self {
        Self { backend: Backend::Nccl, nccl_unique_id: Some(id), ..self }
    }

    /// Waits for the other ranks, and connects to them.
    #[track_caller]
    pub fn connect(self) -> Result<Comm, Error> {
        self.connect_one(Launcher::detect(), false)
    }

    /// Makes all `size` ranks in this process, to be handed to one thread each.
    pub fn connect_threads(self, size: u32) -> Result<Vec<Comm>, Error> {
        if !(1..=crate::host::MAX_RANKS as u32).contains(&size) {
            let most = crate::host::MAX_RANKS;
            return Err(Error::invalid(format!("{size} ranks as threads: expected 1 to {most}")));
        }
        let all = self.rendezvous(format!("threads-{:016x}", random_id()));
        thread::scope(|scope| {
            let spawn = |rank| {
                let mut one = all.clone().rank(rank, size);
                one.global_rank = Some(all.global_rank.unwrap_or(0).saturating_add(rank));
                thread::Builder::new().spawn_scoped(scope, || one.connect_one(None, true))
            };
            let ranks: Vec<_> = (0..size).map(spawn).collect();
            let ranks = ranks.into_iter().map(|rank| {
                let rank = rank.map_err(|error| Error::system("start a thread", error))?;
                rank.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            ranks.collect()
        })
    }

    #[track_caller]
    fn connect_one(self, launcher: Option<Launcher>, threads: bool) -> Result<Comm, Error> {
        let place = self.place.or_else(|| launcher.as_ref().and_then(|l| Some((l.rank, l.size?))));
        if let Some((rank, size)) = place.filter(|(rank, size)| rank >= size) {
            return Err(Error::invalid(format!("there is no rank {rank} among {size} ranks")));
        }
        let profiler = self.profiler.map_or_else(process_profiler, Ok)?;
        let library = self.library.unwrap_or_else(|| "nccl".into());
        let name = self.name.unwrap_or_else(|| "world".into());
        let job = self.rendezvous.unwrap_or_else(|| job_name(launcher.as_ref()));
        let setup = Setup {
            place,
            rendezvous: format!("{job}/{library}/{name}"),
            name,
            global_rank: self.global_rank.or(launcher.as_ref().map(|launcher| launcher.rank)),
            launcher,
            threads,
            always_spin: self.always_spin,
            timeout: self.timeout.unwrap_or(profiler.config().timeout),
            connect_timeout: self.connect_timeout.unwrap_or(profiler.config().connect_timeout),
            profiler,
            device: self.device,
            stream: self.stream,
            mpi_comm: self.mpi_comm,
            blocking_mpi: self.blocking_mpi,
            nccl_unique_id: self.nccl_unique_id,
        };
        if setup.timeout.is_zero() {
            return Err(Error::invalid("the timeout must be above 0"));
        }
        let set_up = SetUp::begin("connect", &setup.profiler);
        let transport = open(self.backend, &setup)
            .inspect_err(|error| set_up.failed_to_connect(&setup, &library, error))?;
        let lineage = Lineage {
            backend: self.backend,
            library,
            global_rank: setup.global_rank,
            profiler: setup.profiler,
            timeout: setup.timeout,
            sampling_weight: self.sampling_weight,
        };
        Comm::register(transport, lineage, &setup.name, None)
    }
}

fn open(backend: Backend, setup: &Setup) -> Result<Arc<dyn Transport>, Error> {
    match backend {
        Backend::Host => Ok(Arc::new(crate::host::Host::connect(setup)?)),
        #[cfg(feature = "cuda")]
        Backend::Cuda => crate::cuda::connect(setup),
        #[cfg(feature = "nccl")]
        Backend::Nccl => crate::nccl::connect(setup),
        #[cfg(feature = "mpi")]
        Backend::Mpi => crate::mpi::connect(setup),
        #[allow(unreachable_patterns, reason = "reachable unless every feature is on")]
        _ => Err(Error::new(
            crate::ErrorKind::Unavailable,
            format!("this build has no {backend} backend: build with `--features {backend}`"),
        )),
    }
}

/// Ranks that were started by hand are still the children of one process.
fn job_name(launcher: Option<&Launcher>) -> String {
    let parent = || format!("parent-{}", std::os::unix::process::parent_id());
    launcher.map_or_else(parent, Launcher::local_key)
}

/// One for all communicators, so that the process writes one set of files.
fn process_profiler() -> Result<Profiler, Error> {
    static PROFILER: OnceLock<Result<Profiler, Error>> = OnceLock::new();
    let make = || Profiler::from_env().map_err(|error| Error::invalid(error.to_string()));
    PROFILER.get_or_init(make).clone()
}

impl fmt::Debug for CommBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("CommBuilder").field("backend", &self.backend))
            .field("place", &self.place)
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
