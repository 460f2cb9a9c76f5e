//! What the launcher's variables say about this process and its job.

use std::fs;

use crate::ConfigError;
use crate::environment::Environment;

/// Slurm numbers the batch script, the interactive shell and its other non-steps from here.
const SLURM_SPECIAL_STEPS: u32 = 0xffff_fff0;

const MOST_RANKS: u32 = 1 << 20;

/// Set by `collscope run` to an id of its own.
pub const SUPERVISOR_VARIABLE: &str = "COLLSCOPE_SUPERVISOR";

/// The id of the `collscope run` that watches this process, if one does.
pub fn supervisor() -> Option<String> {
    let is_id = |id: &String| id.len() <= 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    std::env::var(SUPERVISOR_VARIABLE).ok().filter(|id| !id.is_empty()).filter(is_id)
}

/// The program that started this process as one rank of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LauncherKind {
    /// The `collscope` command.
    Collscope,
    /// torchrun, or anything else that sets `RANK` and `WORLD_SIZE`.
    Torchrun,
    /// Open MPI's mpirun.
    OpenMpi,
    /// MPICH's mpirun, or another that speaks PMI.
    Mpich,
    /// Slurm's srun.
    Srun,
}

/// This process's place in its job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launcher {
    /// Which launcher it is.
    pub kind: LauncherKind,
    /// The global rank.
    pub rank: u32,
    /// How many ranks the job has.
    pub size: Option<u32>,
    /// The rank among those on this machine.
    pub local_rank: Option<u32>,
    /// How many ranks are on this machine.
    pub local_size: Option<u32>,
    /// The job and step, the same on all ranks. `None` when nothing tells it from the next job.
    pub job: Option<String>,
    /// How often the job has been restarted.
    pub restart: u32,
    /// Tells this job from others of the same name that run on this machine now.
    instance: String,
}

impl Launcher {
    /// The innermost launcher of this process, if it has one.
    pub fn detect() -> Option<Self> {
        Self::from_environment(&Environment::of_process())
    }

    /// Like [`detect`](Self::detect), with these variables in place of the process's.
    #[doc(hidden)]
    pub fn from_vars(vars: &[(&str, &str)]) -> Option<Self> {
        Self::from_environment(&Environment::new(vars.iter().copied()))
    }

    /// The job, step and restart count as one id. torchrun counts restarts on each machine apart,
    /// so its count is left out unless the job has only one.
    pub fn run_id(&self) -> Option<String> {
        let job = self.job.as_ref()?;
        let counts =
            self.restart > 0 && (self.kind != LauncherKind::Torchrun || self.on_one_machine());
        Some(if counts { format!("{job}-r{}", self.restart) } else { job.clone() })
    }

    /// Text that this job's ranks on this machine share, and no other job that runs here now.
    pub fn local_key(&self) -> String {
        format!("{}/{}/{}", self.job.as_deref().unwrap_or_default(), self.restart, self.instance)
    }

    pub(crate) fn from_environment(env: &Environment) -> Option<Self> {
        // Cluster schedulers set RANK for a whole container, in which mpirun may then run. A
        // launcher of single ranks also sets LOCAL_RANK.
        let per_process = env.get("LOCAL_RANK").is_some();
        ours(env)
            .or_else(|| torchrun(env).filter(|_| per_process))
            .or_else(|| open_mpi(env))
            .or_else(|| mpich(env))
            .or_else(|| srun(env))
            .or_else(|| torchrun(env))
    }

    /// `names` are the variables of the rank, the size, the local rank and the local size.
    fn read(kind: LauncherKind, env: &Environment, names: [&str; 4]) -> Option<Self> {
        let [rank, size, local_rank, local_size] = names.map(|name| env.number::<u32>(name));
        let (rank, job, instance) = (rank?, None, String::new());
        let found = Self { kind, rank, size, local_rank, local_size, job, restart: 0, instance };
        size.is_none_or(|size| rank < size).then_some(found)
    }

    fn on_one_machine(&self) -> bool {
        self.size.is_some() && self.size == self.local_size
    }
}

/// People set our own variables by hand, so a bad one is an error. Others' may be anyone's.
pub(crate) fn check_ours(env: &Environment) -> Result<(), ConfigError> {
    let read = |name: &str, range: std::ops::Range<u32>| {
        let Some(text) = env.get(name) else { return Ok(None) };
        let (first, last) = (range.start, range.end - 1);
        let bad =
            || ConfigError(format!("{name}={text:?}: expected a number from {first} to {last}"));
        text.parse().ok().filter(|number| range.contains(number)).map(Some).ok_or_else(bad)
    };
    let size = read("COLLSCOPE_WORLD_SIZE", 1..MOST_RANKS + 1)?;
    read("COLLSCOPE_RANK", 0..size.unwrap_or(MOST_RANKS)).map(drop)
}

fn ours(env: &Environment) -> Option<Launcher> {
    let (rank, size) = ("COLLSCOPE_RANK", "COLLSCOPE_WORLD_SIZE");
    let found = Launcher::read(LauncherKind::Collscope, env, [rank, size, rank, size])?;
    let job = env.get("COLLSCOPE_JOB").map(str::to_owned);
    let instance = if job.is_some() { None } else { launching_process(rank) };
    Some(Launcher { job, instance: instance.unwrap_or_default(), ..found })
}

fn torchrun(env: &Environment) -> Option<Launcher> {
    let names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"];
    let found = Launcher::read(LauncherKind::Torchrun, env, names).filter(|l| l.size.is_some())?;
    let run = env.get("TORCHELASTIC_RUN_ID");
    // Without --rdzv-id every run is called "none".
    let named = run.filter(|&run| run != "none").map(str::to_owned);
    let agent = || (run.is_some() && found.on_one_machine()).then(|| launching_process("RANK"))?;
    let job = named.or_else(|| agent().map(|agent| format!("torchrun-{agent}")));
    let store = env.get("MASTER_PORT").map(|port| format!("port {port}"));
    Some(Launcher {
        job: job.or_else(|| slurm_step(env)),
        restart: restarts(env, "TORCHELASTIC_RESTART_COUNT"),
        instance: store.or_else(|| launching_process("RANK")).unwrap_or_default(),
        ..found
    })
}

fn open_mpi(env: &Environment) -> Option<Launcher> {
    let names =
        ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"].map(|n| format!("OMPI_COMM_WORLD_{n}"));
    let found = Launcher::read(LauncherKind::OpenMpi, env, names.each_ref().map(String::as_str))?;
    let id = env.get("PMIX_NAMESPACE").or_else(|| env.get("OMPI_MCA_ess_base_jobid"));
    // Open MPI 4's job ids have only 16 bits that vary, but this key is random for each job.
    let key = env.get("OMPI_MCA_orte_precondition_transports").and_then(|key| key.get(..8));
    let job = id.map(|id| key.map_or_else(|| id.to_owned(), |key| format!("{id}-{key}")));
    let instance = if job.is_some() { None } else { launching_process(&names[0]) };
    Some(Launcher { job, instance: instance.unwrap_or_default(), ..found })
}

fn mpich(env: &Environment) -> Option<Launcher> {
    let names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"];
    let found = Launcher::read(LauncherKind::Mpich, env, names)?;
    // srun --mpi=pmi2 sets PMI_RANK too, and knows more.
    if found.local_rank.is_none() && srun(env).is_some_and(|srun| srun.rank == found.rank) {
        return None;
    }
    // Hydra tells its job's name only over the PMI socket.
    let proxy = launching_process("PMI_RANK");
    let local = proxy.as_ref().filter(|_| found.on_one_machine());
    let job = local.map(|proxy| format!("mpich-{proxy}")).or_else(|| slurm_step(env));
    Some(Launcher {
        job,
        restart: restarts(env, "SLURM_RESTART_COUNT"),
        instance: proxy.unwrap_or_default(),
        ..found
    })
}

fn srun(env: &Environment) -> Option<Launcher> {
    let size = env.get("SLURM_STEP_NUM_TASKS").map_or("SLURM_NTASKS", |_| "SLURM_STEP_NUM_TASKS");
    let names = ["SLURM_PROCID", size, "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"];
    let found = Launcher::read(LauncherKind::Srun, env, names)?;
    // A list such as 4(x2),3 has a count for each node.
    let listed = || tasks_on_node(env.get(names[3])?, env.number("SLURM_NODEID")?);
    // A batch script has SLURM_PROCID too, but no step: it is not a rank.
    let job = Some(slurm_step(env)?);
    let local_size = found.local_size.or_else(listed);
    Some(Launcher { job, local_size, restart: restarts(env, "SLURM_RESTART_COUNT"), ..found })
}

fn tasks_on_node(list: &str, mut node: u32) -> Option<u32> {
    for item in list.split(',') {
        let (tasks, nodes) = item.trim_end_matches(')').split_once("(x").unwrap_or((item, "1"));
        match node.checked_sub(nodes.parse().ok()?) {
            Some(later) => node = later,
            None => return tasks.parse().ok(),
        }
    }
    None
}

fn slurm_step(env: &Environment) -> Option<String> {
    let job = env.get("SLURM_JOB_ID").or_else(|| env.get("SLURM_JOBID"))?;
    let step: u32 = env.number("SLURM_STEP_ID").or_else(|| env.number("SLURM_STEPID"))?;
    (step < SLURM_SPECIAL_STEPS).then(|| format!("{job}.{step}"))
}

fn restarts(env: &Environment, name: &str) -> u32 {
    env.number(name).unwrap_or(0)
}

/// The id and start time of the nearest ancestor that was not itself started with the rank's
/// variable, so that a wrapper script between the launcher and the rank is passed over.
fn launching_process(rank_variable: &str) -> Option<String> {
    let entry = format!("{rank_variable}=");
    let mut pid = std::os::unix::process::parent_id();
    loop {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let (parent, started) = (fields.get(1)?.parse().ok()?, fields.get(19)?);
        let environ = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        if parent == 0 || !environ.split(|&b| b == 0).any(|var| var.starts_with(entry.as_bytes())) {
            return Some(format!("{pid}-{started}"));
        }
        pid = parent;
    }
}
