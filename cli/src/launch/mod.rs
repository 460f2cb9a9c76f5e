//! Runs a command's body on every rank of a job.
//!
//! The command starts copies of itself with the same arguments, unless mpirun, srun or torchrun
//! already has. Each copy comes to [`run`] by the same path, and there finds that it is a rank.

mod children;
mod cores;
mod rank;
mod signals;

use std::ffi::OsString;
use std::process::Command;
use std::time::{Duration, SystemTime};
use std::{env, process};

use anyhow::{Context, Result, bail};
use collscope_algos::Backend;
use collscope_config::{Config, Launcher};

use crate::output::Exit;
pub use rank::Rank;
pub use signals::Signals;

/// Tells a child how to run its ranks: `process`, or `threads` for all of them at once.
const ROLE: &str = "_COLLSCOPE_ROLE";
const MOST_LOCAL_RANKS: u32 = 64;
/// How long ranks get to end after one has failed, beyond the time that they need to notice.
const GRACE: Duration = Duration::from_secs(10);

/// The job to run. Every process of it must make the same plan.
pub struct Plan {
    /// The settings, for the command to adjust.
    pub config: Config,
    /// The library and the name of [`Rank::comm`].
    pub library: String,
    pub name: String,
    /// More variables for the children.
    pub env: Vec<(&'static str, OsString)>,
    /// Binds each rank to a core of its own, if there are enough.
    pub bind: bool,
    /// Ranks must be processes, even where they share a GPU.
    pub needs_processes: bool,
    /// Under another launcher, too, the rank is a child. The launcher then does not see it die,
    /// and leaves the others time to say why.
    pub shield: bool,
    backend: Backend,
    size: u32,
    launcher: Option<Launcher>,
    role: Option<String>,
    job: String,
}

impl Plan {
    /// A job of `ranks`, else as many as the launcher started, else `default_ranks`.
    pub fn new(backend: Backend, ranks: Option<u32>, default_ranks: u32) -> Result<Self> {
        // A container or an interactive allocation may pass for a launcher of one rank.
        let wants_more = ranks.is_some_and(|ranks| ranks > 1) && backend != Backend::Mpi;
        let is_job = |size| size > 1 || !wants_more;
        let launcher = Launcher::detect().filter(|launcher| launcher.size.is_some_and(is_job));
        let launched = launcher.as_ref().and_then(|launcher| launcher.size);
        let size = launched.or(ranks).unwrap_or(default_ranks);
        if let Some(ranks) = ranks.filter(|&ranks| ranks != size) {
            bail!("{ranks} ranks are wanted, but the launcher started {size}");
        }
        if backend == Backend::Mpi && !cfg!(feature = "mpi") {
            bail!("this build has no mpi backend: cargo build -p collscope-cli --features mpi");
        }
        if backend == Backend::Mpi && launcher.is_none() {
            bail!(
                "the mpi backend needs MPI's launcher: put `mpirun -np {size}` before the command"
            );
        }
        if launcher.is_none() && !(1..=MOST_LOCAL_RANKS).contains(&size) {
            bail!("{size} ranks: expected 1 to {MOST_LOCAL_RANKS} on one machine");
        }
        let (mut config, role) = (Config::from_env()?, env::var(ROLE).ok());
        let warnings = config.take_warnings();
        if role.is_none() && launcher.as_ref().is_none_or(|launcher| launcher.rank == 0) {
            warnings.iter().for_each(|warning| log::warn!("{warning}"));
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Ok(Self {
            config,
            library: "nccl".into(),
            name: "world".into(),
            env: Vec::new(),
            bind: false,
            needs_processes: false,
            shield: false,
            backend,
            size,
            launcher,
            role,
            job: format!("collscope-{}-{:x}", process::id(), now.as_micros()),
        })
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// The launcher that started this process, if one did.
    pub fn launcher(&self) -> Option<&Launcher> {
        self.launcher.as_ref()
    }

    /// Whether [`run`] runs the body in this process, rather than in its children.
    pub fn is_rank(&self) -> bool {
        self.role.is_some() || (self.launcher.is_some() && !self.shield)
    }

    /// The id in the records of this run, if it has one.
    pub fn run_id(&self) -> Option<&str> {
        self.config.run_id.as_deref().or(self.launcher.is_none().then_some(&self.job))
    }

    /// How long the other ranks may take to end once one has failed.
    pub fn grace(&self) -> Duration {
        match self.backend {
            Backend::Host | Backend::Cuda => GRACE,
            _ => self.config.timeout.saturating_add(GRACE),
        }
    }

    /// The children to start, each with its rank.
    fn commands(&self) -> Result<Vec<(u32, Command)>> {
        let program = env::current_exe().context("cannot find this program, to start its ranks")?;
        let command = |role: &str| {
            let mut command = Command::new(&program);
            command.args(env::args_os().skip(1)).env(ROLE, role).envs(self.env.clone());
            command.envs(self.config.dir.iter().map(|dir| ("COLLSCOPE_DIR", dir)));
            command
        };
        if let Some(launcher) = &self.launcher {
            return Ok(vec![(launcher.rank, command("process"))]);
        }
        let threads = self.shares_gpus()? && !self.needs_processes;
        let child = |rank: u32| {
            let mut command = command(if threads { "threads" } else { "process" });
            command.env("COLLSCOPE_RANK", rank.to_string()).env("COLLSCOPE_JOB", &self.job);
            command.env("COLLSCOPE_WORLD_SIZE", self.size.to_string());
            // Streams that share a hardware queue would wait for each other's kernels.
            if threads && env::var_os("CUDA_DEVICE_MAX_CONNECTIONS").is_none() {
                command.env("CUDA_DEVICE_MAX_CONNECTIONS", "32");
            }
            (rank, command)
        };
        Ok((0..if threads { 1 } else { self.size }).map(child).collect())
    }

    /// Whether ranks outnumber GPUs. Processes would take turns on one, so they become threads.
    fn shares_gpus(&self) -> Result<bool> {
        let gpus = self.backend.gpus()?;
        // NCCL refuses two ranks on one GPU either way.
        Ok(self.backend == Backend::Cuda && self.size > gpus)
    }
}

/// Runs `body` on every rank, and returns the worst of their ends.
///
/// It returns in the ranks and in the process that started them: see [`Plan::is_rank`]. An error
/// from `body` is logged; it is a fault if it came from the communicator, else unusable input.
pub fn run(plan: &Plan, body: impl Fn(&Rank) -> Result<Exit> + Sync) -> Result<Exit> {
    if plan.is_rank() {
        return Ok(rank::run(plan, plan.role.as_deref() == Some("threads"), &body));
    }
    let signals = Signals::catch();
    children::supervise(plan.commands()?, plan.grace(), plan.config.timeout, &signals)
}

/// The end that says most: unusable input explains the faults that follow from it.
fn worse(a: Exit, b: Exit) -> Exit {
    let order = [Exit::Unusable, Exit::Fault, Exit::CannotTell];
    order.into_iter().find(|exit| [a, b].contains(exit)).unwrap_or(Exit::Done)
}
