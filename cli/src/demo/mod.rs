//! `collscope demo`.

mod fault;
mod records;
mod training;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use collscope_algos::Backend;
use collscope_analysis::diagnosis::diagnose;
use collscope_config::{Origin, parse_duration};

use crate::launch::{self, Plan, Rank, Signals};
use crate::output::{self, Exit};
use fault::{Fault, Injection};
use records::Scratch;

const EXAMPLES: &str = "\
Examples:
  collscope demo                                   run, check the results and print the profile
  collscope demo --ranks 8 --out run               keep the records, for report, analyze and export
  collscope demo --fault skip --fault-rank 2       hang the job, and see who is named
  mpirun -np 4 collscope demo                      under another launcher

A step is 40 allreduces and allgathers of mixed sizes. Exits with 1 if the job failed or a result
was wrong; a job that is only slow exits with 0.";

const TIMEOUT: Duration = Duration::from_secs(2);
const SHORTEST_CONNECT: Duration = Duration::from_secs(20);

/// Run a training loop in miniature and print its profile, or commit a fault and diagnose it.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// How many ranks [default: 4, or the launcher's].
    #[arg(long)]
    ranks: Option<u32>,
    /// How many training steps.
    #[arg(long, default_value_t = 100, value_parser = steps)]
    steps: u64,
    /// host, cuda, nccl or mpi.
    #[arg(long, default_value = "host")]
    backend: Backend,
    /// The library to record as, which selects the sampling weight.
    #[arg(long, value_name = "NAME", default_value = "nccl")]
    library: String,
    /// Keep the records in this folder.
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// What one rank does wrong.
    #[arg(long, ignore_case = true)]
    fault: Option<Fault>,
    /// The rank that does it [default: the last].
    #[arg(long, value_name = "R", requires = "fault")]
    fault_rank: Option<u32>,
    /// How long one op may take [default: the setting, else 2s].
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

fn steps(text: &str) -> Result<u64, &'static str> {
    text.parse().ok().filter(|&steps| steps > 0).ok_or("expected a whole number above 0")
}

pub fn run(args: Args) -> Result<Exit> {
    let mut plan = plan(&args)?;
    let (size, steps) = (plan.size(), args.steps);
    let injection =
        args.fault.map(|f| Injection::new(f, args.fault_rank, size, steps)).transpose()?;
    let train = |rank: &Rank| training::train(rank, &args.library, steps, injection);
    if plan.is_rank() {
        return launch::run(&plan, train);
    }

    let signals = Signals::catch();
    let needs_scratch = plan.config.dir.is_none() && plan.config.enable;
    let scratch = needs_scratch.then(|| Scratch::new(plan.launcher())).transpose()?;
    plan.config.dir = plan.config.dir.or(scratch.as_ref().map(|scratch| scratch.path().into()));
    let exit = launch::run(&plan, train)?;
    if exit == Exit::Unusable || signals.caught() {
        return Ok(exit);
    }
    let launcher = plan.launcher();
    // Each machine has its own scratch folder.
    let writers = launcher.filter(|_| scratch.is_some()).and_then(|l| l.local_size).unwrap_or(size);
    if launcher.is_none_or(|launcher| launcher.rank == 0) {
        if writers < size {
            log::warn!("only this machine's ranks are shown: give --out a folder that all share");
        }
        return conclude(&args, &plan, exit, writers, &signals);
    }
    if let Some(scratch) = scratch.as_ref().filter(|scratch| scratch.is_ours_to_remove()) {
        let _ = records::once_ended(scratch.path(), &plan, writers, &signals);
    }
    // The launcher will end all ranks once one has failed, and rank 0 has yet to say why.
    let deadline = Instant::now() + plan.grace() + Duration::from_secs(2);
    while exit != Exit::Done && Instant::now() < deadline && !signals.caught() {
        signals.pause(Duration::from_millis(100));
    }
    Ok(exit)
}

fn plan(args: &Args) -> Result<Plan> {
    ensure!(!args.library.trim().is_empty(), "--library needs a name, such as nccl or mccl");
    ensure!(args.timeout != Some(Duration::ZERO), "--timeout: expected a duration above 0");
    let mut plan = Plan::new(args.backend, args.ranks, 4)?;
    let config = &mut plan.config;
    let unset = ["timeout", "connect_timeout"].map(|key| config.origin(key) == Origin::Default);
    config.timeout = args.timeout.unwrap_or(if unset[0] { TIMEOUT } else { config.timeout });
    if unset[1] {
        config.connect_timeout = config.timeout.max(SHORTEST_CONNECT);
    }
    config.dir = args.out.clone().or(config.dir.take());
    (plan.library, plan.name) = (args.library.trim().into(), "dp".into());
    plan.needs_processes = args.fault == Some(Fault::Kill);
    plan.shield = true;
    Ok(plan)
}

/// Prints the profile of a job that finished, and the verdict on one with a fault.
fn conclude(args: &Args, plan: &Plan, exit: Exit, writers: u32, signals: &Signals) -> Result<Exit> {
    if exit == Exit::Done {
        let (ranks, steps, ops) = (plan.size(), args.steps, training::STEP.len());
        let backend = args.backend;
        output::print(&format!(
            "{ranks} ranks ran {steps} steps of {ops} collectives on {backend}; every result was checked.\n\n"
        ))?;
    }
    let Some(dir) = plan.config.dir.as_deref().filter(|_| plan.config.enable) else {
        log::info!("There is no record, since the setting `enable` is false.");
        return Ok(exit);
    };
    let job = match records::once_ended(dir, plan, writers, signals) {
        _ if signals.caught() => return Ok(exit),
        Ok(job) => job,
        Err(error) => {
            log::info!("There is no record to show: {error:#}");
            return Ok(exit);
        }
    };
    job.warnings().iter().for_each(|warning| log::warn!("{warning}"));
    if exit == Exit::Done {
        crate::report::print_profile(&job)?;
    }
    if exit != Exit::Done || args.fault.is_some() {
        output::print(&format!("\n{}\n", diagnose(&job).to_string().trim_end()))?;
    }
    if let Some(out) = args.out.as_deref().map(Path::display) {
        log::info!("The records are in {out}. Next: collscope report {out}, or analyze {out}");
    }
    Ok(exit)
}
