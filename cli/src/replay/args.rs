//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use collscope_algos::{Algo, Backend};
use collscope_config::{Config, parse_duration};

use collscope_replay::memory::Buffers;
use collscope_replay::run::Options;

const EXAMPLES: &str = "\
Examples:
  COLLSCOPE_CALL_LOG=true collscope demo --out job    record every call
  collscope replay job                                replay it, beside the recorded times
  collscope replay job --algo ring --pace             another algorithm, with the recorded gaps
  collscope replay slurm-4121.out --check             would the calls in NCCL's lines run?
  collscope replay dumps/ --comm 17                   one process group of a large PyTorch job
  collscope replay hung --reproduce --out again       make it hang again, keeping the records
  mpirun -np 8 collscope replay job --backend mpi

Exit codes: 0 done; 1 the calls would mismatch or deadlock, a call failed or a result was wrong;
2 the input is unusable or needs more than the machine has; 3 --check cannot tell.";

/// How long a fault that is being reproduced may hang, unless the user says.
const REPRODUCE_TIMEOUT: Duration = Duration::from_secs(10);

/// Make a job's calls again without the job, verified and timed.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Call logs, records, RCCL or NCCL logs, or Flight Recorder dumps: files, or folders to search
    #[arg(required = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    #[command(flatten)]
    pub run: crate::input::RunArg,
    /// Only check the ranks against each other, and run nothing
    #[arg(long, conflicts_with_all = ["reproduce", "out"])]
    pub check: bool,
    /// Replay only the communicator with this id or name, on as many ranks as it has
    #[arg(long, value_name = "ID")]
    pub comm: Option<String>,
    /// host, cuda, nccl or mpi
    #[arg(long, default_value = "host")]
    pub backend: Backend,
    /// For the ops that have it: direct, ring, recursive_doubling or bruck [default: the
    /// settings', else the recorded one]
    #[arg(long, value_name = "NAME")]
    pub algo: Option<Algo>,
    /// Keep the recorded gaps between calls
    #[arg(long)]
    pub pace: bool,
    /// Run calls that mismatch or deadlock all the same, under the timeout
    #[arg(long)]
    pub reproduce: bool,
    /// How long one call may take [default: 10s with --reproduce, else the settings']
    #[arg(long, value_name = "DURATION", value_parser = timeout)]
    timeout: Option<Duration>,
    /// Where the buffers come from [default: private on host, else shared]
    #[arg(long, ignore_case = true)]
    buffers: Option<Buffers>,
    /// Leave the results unread, so that nothing runs between calls
    #[arg(long)]
    pub no_verify: bool,
    /// Record the replay in this folder, with a call log
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

fn timeout(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?).filter(|time| !time.is_zero()).ok_or("expected more than 0".into())
}

impl Args {
    /// The settings under which the calls are made.
    pub fn config(&self) -> Result<Config> {
        let mut config = Config::from_env()?;
        // The launch shows them, once for all ranks.
        config.take_warnings();
        if let Some(out) = &self.out {
            (config.enable, config.call_log, config.dir) = (true, true, Some(out.clone()));
        }
        let usual =
            if self.reproduce { config.timeout.min(REPRODUCE_TIMEOUT) } else { config.timeout };
        config.timeout = self.timeout.unwrap_or(usual);
        Ok(config)
    }

    pub fn options(&self) -> Options {
        let Self { algo, buffers, reproduce, .. } = *self;
        Options { algo, buffers, verify: !self.no_verify, reproduce }
    }
}
