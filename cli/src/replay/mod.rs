//! `collscope replay`.
//!
//! One process reads the log and plans: the one that starts the ranks, or rank 0 under another
//! launcher. Rank 0 deals out the programs and prints the results.

mod args;
mod prepare;

use std::io::{BufWriter, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::OnceLock;
use std::{env, fs, process};

use anyhow::{Context, Result, bail, ensure};
use collscope_algos::{Backend, Comm};
use collscope_config::Launcher;
use collscope_profiler::Profiler;

use crate::launch::{self, Plan};
use crate::output::{self, Exit};
pub use args::Args;
use collscope_replay::run::{self, Control};
use collscope_replay::summary::{Overview, Summary};
use prepare::{Prepared, Script, prepare};

/// Tells the ranks that we start where their script is.
const SCRIPT: &str = "_COLLSCOPE_REPLAY_SCRIPT";

pub fn run(args: Args) -> Result<Exit> {
    if let Some(path) = env::var_os(SCRIPT) {
        return as_rank(&args, Plan::new(args.backend, None, 1)?, || read_script(path.as_ref()));
    }
    // A container or an interactive allocation may pass for a launcher of one rank.
    let is_job = |size: u32| size > 1 || args.backend == Backend::Mpi;
    let launcher = Launcher::detect().filter(|launcher| launcher.size.is_some_and(is_job));
    match launcher {
        Some(launcher) if args.check && launcher.rank != 0 => Ok(Exit::Done),
        Some(launcher) if !args.check => {
            as_rank(&args, Plan::new(args.backend, None, 1)?, || prepare(&args, Some(&launcher)))
        }
        _ => match prepare(&args, None)? {
            Prepared::Over(exit) => Ok(exit),
            Prepared::Run(script) => start_ranks(&args, *script),
        },
    }
}

fn start_ranks(args: &Args, script: Script) -> Result<Exit> {
    let mut plan = Plan::new(args.backend, Some(script.programs.len() as u32), 1)?;
    // It has no name, so nothing is left behind however we end.
    let file = tempfile::tempfile().context("cannot make a temporary file for the plan")?;
    let mut writer = BufWriter::new(&file);
    let written = serde_json::to_writer(&mut writer, &script).map_err(Into::into);
    written.and_then(|()| writer.flush()).context("cannot write the plan to a temporary file")?;
    drop(script);
    let path = format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd());
    plan.env.push((SCRIPT, path.clone().into()));
    as_rank(args, plan, || read_script(path.as_ref()))
}

fn read_script(path: &Path) -> Result<Prepared> {
    let bytes =
        fs::read(path).with_context(|| format!("cannot read the plan, {}", path.display()))?;
    Ok(Prepared::Run(serde_json::from_slice(&bytes)?))
}

/// Runs this process's ranks, or starts them. Only rank 0 calls `script`.
fn as_rank(
    args: &Args,
    mut plan: Plan,
    script: impl Fn() -> Result<Prepared> + Sync,
) -> Result<Exit> {
    let config = args.config()?;
    // The launch's communicator carries only control messages, so that the records hold only the log's calls.
    plan.config.enable = false;
    plan.name = "control".into();
    plan.library = "collscope".into();
    plan.bind = matches!(args.backend, Backend::Host);
    let profiler = OnceLock::new();
    let exit = launch::run(&plan, |rank| {
        let control = Control(&rank.comm);
        let prepared = if control.leads() { script().map(Some) } else { Ok(None) };
        let prepared = prepared.and_then(|prepared| check_algo(args, &rank.comm, prepared));
        let go_on = control.all(matches!(prepared, Ok(None | Some(Prepared::Run(_)))))?;
        let (overview, programs) = match prepared? {
            Some(Prepared::Over(exit)) => return Ok(exit),
            Some(Prepared::Run(script)) => (Some(script.overview), script.programs),
            None => (None, Vec::new()),
        };
        // Rank 0 alone speaks. A launcher that saw another fail might end it before it has.
        if !go_on {
            return Ok(Exit::Done);
        }
        let program = control.deal(programs)?;
        let profiler = profiler.get_or_init(|| Profiler::new(config.clone()));
        let world = Comm::builder().profiler(profiler).library(&program.library);
        let world = rank.connect(world.name(&program.comms[0].name))?;
        let outcomes = run::run(&control, world, program, args.options())?;
        overview.map_or(Ok(Exit::Done), |overview| report(args, overview, outcomes))
    });
    profiler.get().inspect(|profiler| profiler.flush());
    exit
}

/// An algorithm that no call would use is most likely a mistake.
fn check_algo(args: &Args, comm: &Comm, prepared: Option<Prepared>) -> Result<Option<Prepared>> {
    if let (Some(algo), Some(Prepared::Run(script))) = (args.algo, &prepared) {
        let kinds = &script.overview.kinds;
        let has = |kind: &String| kind.parse().is_ok_and(|kind| comm.algos(kind).contains(&algo));
        let (backend, ops) = (args.backend, kinds.join(", "));
        ensure!(
            kinds.iter().any(has),
            "--algo {algo}: the {backend} backend has it for none of the log's ops ({ops})"
        );
    }
    Ok(prepared)
}

fn report(args: &Args, overview: Overview, outcomes: Vec<run::Outcome>) -> Result<Exit> {
    let mut failures = outcomes.iter().enumerate().filter(|(_, outcome)| !outcome.began);
    if let Some((rank, error)) = failures.find_map(|(rank, o)| Some((rank, o.failure.as_ref()?))) {
        bail!("rank {rank} cannot start: {error}");
    }
    let summary = Summary::of_run(overview, outcomes, args.backend.name(), !args.no_verify);
    if args.json { output::print_json(&summary.json()) } else { output::print(&summary.text()) }?;
    Ok(if summary.succeeded() { Exit::Done } else { Exit::Fault })
}
