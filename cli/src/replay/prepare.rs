//! Everything before a rank starts: reading, checking, planning and refusing.

use std::fs;

use anyhow::{Result, bail, ensure};
use collscope_algos::Backend;
use collscope_analysis::diagnosis::{Diagnosis, Verdict};
use collscope_config::Launcher;
use collscope_model::{Job, text};
use collscope_report::words::{self, counted};
use serde::{Deserialize, Serialize};

use super::args::Args;
use crate::analyze::{exit_for, print_verdict};
use crate::input::{self, Options};
use crate::launch::Plan;
use crate::output::{self, Exit};
use collscope_replay::deviations::Deviations;
use collscope_replay::memory;
use collscope_replay::plan::Schedule;
use collscope_replay::program::{Demand, Program};
use collscope_replay::summary::{self, Overview, Summary};
use collscope_replay::{check, select};

/// A replay that is ready to run.
#[derive(Serialize, Deserialize)]
pub struct Script {
    pub overview: Overview,
    pub programs: Vec<Program>,
}

pub enum Prepared {
    Run(Box<Script>),
    /// The answer has been printed.
    Over(Exit),
}

/// `launcher` is the one that has started the ranks, if any has.
pub fn prepare(args: &Args, launcher: Option<&Launcher>) -> Result<Prepared> {
    let mut options = args.run.pick(Options::default());
    options.records.call_log = true;
    let mut job = input::load(&args.paths, &options)?;
    input::require_records(&job)?;
    let warnings = job.warnings().to_vec();
    if let Some(wanted) = &args.comm {
        job = select::only(job, wanted)?;
    }
    let mut deviations = Deviations::default();
    let (job, mut diagnosis) = check::check(job, &mut deviations);
    let faulty = diagnosis.verdict.is_fault();
    let schedule = Schedule::new(&job, faulty && args.reproduce, &mut deviations);
    let (ranks, planned) = (schedule.ranks(), schedule.calls());
    qualify(&mut diagnosis, &schedule, &job);
    if !ranks.iter().copied().eq(0..ranks.len() as u32) {
        let (source, last) = (words::ranks(&ranks, 8), ranks.len() - 1);
        deviations.note(format!("the replay numbers the log's {source} from 0 to {last}"));
    }
    let serde_json::Value::Object(check) = serde_json::to_value(&diagnosis)? else {
        unreachable!("a diagnosis is a struct")
    };
    let kinds = schedule.kinds().iter().map(ToString::to_string).collect();
    let comms = select::comms(&job);
    let mut overview =
        Overview { check, faulty, ranks, planned, kinds, comms, deviations, warnings };

    if args.check || faulty && !args.reproduce {
        let summary = Summary::of_check(overview);
        if args.json {
            output::print_json(&summary.json())?;
        } else if print_verdict(&diagnosis)? != Exit::Fault {
            output::print(&summary.plan_text())?;
        }
        if !args.check {
            log::error!("nothing was replayed; --reproduce runs these calls under a timeout");
        }
        return Ok(Prepared::Over(exit_for(diagnosis.verdict)));
    }

    let headline = diagnosis.findings.first().map_or("", |finding| &finding.summary);
    if planned == 0 {
        let on = if args.comm.is_some() { " on this communicator" } else { "" };
        ensure!(job.records() > 0, "the log holds no calls{on}");
        bail!(
            "none of the log's calls{on} can be replayed\n{}",
            summary::remarks(&overview.deviations)
        );
    }
    check_ranks(args, launcher, &job, overview.ranks.len())?;
    match diagnosis.verdict {
        Verdict::Healthy => {}
        Verdict::Inconclusive => {
            overview.deviations.note(format!("the check cannot tell: {headline}"))
        }
        verdict => log::info!("reproducing {verdict}: {headline}"),
    }
    let programs = schedule.programs(args.pace, &mut overview.deviations);
    check_memory(args.backend, launcher, &programs)?;
    warn_of_mixing(args)?;
    Ok(Prepared::Run(Box::new(Script { overview, programs })))
}

/// Brings a clean verdict into line with what planning found.
fn qualify(diagnosis: &mut Diagnosis, schedule: &Schedule, job: &Job) {
    let (Verdict::Healthy, Some(finding)) = (diagnosis.verdict, diagnosis.findings.first_mut())
    else {
        return;
    };
    if schedule.doubtful {
        diagnosis.verdict = Verdict::Inconclusive;
        finding.kind = Verdict::Inconclusive.into();
        finding.summary = "some calls could not be matched with the other ranks'".to_owned();
    } else {
        // With --comm, the job's other ranks are there and empty.
        let ranks = job.ranks().iter().filter(|rank| !rank.members.is_empty()).count();
        finding.summary = format!("the calls of {} agree", counted(ranks, "rank"));
    }
}

fn check_ranks(args: &Args, launcher: Option<&Launcher>, job: &Job, needed: usize) -> Result<()> {
    let problem = match launcher.and_then(|launcher| launcher.size) {
        Some(started) if started as usize == needed => return Ok(()),
        Some(started) => format!("the launcher started {started}"),
        None => match Plan::new(args.backend, Some(needed as u32), 1) {
            Ok(_) => match args.backend.gpus()? {
                gpus if args.backend == Backend::Nccl && needed > gpus as usize => {
                    format!("NCCL needs a GPU for each, and this machine has {gpus}")
                }
                _ => return Ok(()),
            },
            Err(error) => format!("they cannot be started here ({error:#})"),
        },
    };
    let mut message = format!("the replay needs {needed} ranks, but {problem}");
    if job.comms().iter().any(|comm| comm.size.is_none_or(|size| (size as usize) < needed))
        && args.comm.is_none()
    {
        message +=
            &format!("\n--comm ID replays one communicator alone:\n{}", select::listing(job));
    }
    bail!(message)
}

/// Refuses what the kernel would grant, and then kill some process for. A device refuses by itself.
fn check_memory(backend: Backend, launcher: Option<&Launcher>, programs: &[Program]) -> Result<()> {
    let mut needs: Vec<u64> = programs.iter().map(|program| Demand::of(program).bytes()).collect();
    needs.sort_unstable_by(|a, b| b.cmp(a));
    let here = match launcher {
        Some(launcher) if backend != Backend::Host => launcher.local_size.unwrap_or(1) as usize,
        _ => needs.len(),
    };
    let needed = needs.iter().take(here).fold(0u64, |sum, &need| sum.saturating_add(need));
    let on_device = matches!(backend, Backend::Cuda | Backend::Nccl);
    let available = memory::available().filter(|_| !on_device).unwrap_or(isize::MAX as u64);
    ensure!(
        needed <= available,
        "the replay needs {} of memory for the buffers of {} (up to {} each), but {} is available",
        text::bytes(needed),
        counted(here.min(needs.len()), "rank"),
        text::bytes(needs[0]),
        text::bytes(available),
    );
    Ok(())
}

/// `COLLSCOPE_DIR` is easily left set from recording the job.
fn warn_of_mixing(args: &Args) -> Result<()> {
    let config = args.config()?;
    let Some(dir) = config.dir.as_deref().filter(|_| config.enable) else { return Ok(()) };
    let existing = std::path::absolute(dir)?.ancestors().find_map(|dir| fs::canonicalize(dir).ok());
    let mut inputs = args.paths.iter().filter_map(|path| fs::canonicalize(path).ok());
    if inputs.any(|input| existing.as_ref().is_some_and(|dir| dir.starts_with(input))) {
        log::warn!("the replay records into {}, and will be the input's newest run", dir.display());
    }
    Ok(())
}
