//! `collscope analyze`: name the rank that hung or slowed the job.

mod runs;

use std::path::PathBuf;

use anyhow::Result;
use collscope_analysis::diagnosis::{Diagnosis, Verdict, diagnose};
use collscope_analysis::stacks::{self, StackGroups};
use collscope_formats::import::Run;
use collscope_model::Job;
use serde::Serialize;

use crate::input::{self, Options};
use crate::output::{self, Exit};

const EXAMPLES: &str = "\
Examples:
  collscope analyze records/                  collscope's own records, of a live or an ended job
  collscope analyze ~/.cache/torch/           PyTorch Flight Recorder dumps
  collscope analyze slurm-4121.out.gz         a job's console log: why it failed
  kubectl logs job | collscope analyze -      the same, from standard input
  collscope analyze records/ --run 2          an earlier run, as --list-runs numbers them
  collscope analyze dumps/ --json | jq -r '.culprit_hosts[]'

Verdicts:
  healthy, running     no fault (exit 0)
  mismatch             ranks disagree about one op (exit 1, as for all below)
  missing_rank         others wait for ranks that never issued the op
  dead_rank            others wait for ranks that died, froze or left no record
  stalled_rank         a rank is stuck in an op that its peers have finished
  deadlock             ranks wait for each other in a cycle
  all_stuck            all entered and none finished: the library or the network
  straggler            the same ranks keep the others waiting
  inconclusive         the input cannot tell (exit 3)";

/// Name the rank that crashed, hung or slowed a job, and say why.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Records, dumps or logs: files, folders, archives, or - for standard input. Formats are told by content
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    run: input::RunArg,
    /// List the runs in the input, with their verdicts
    #[arg(long, conflicts_with = "run")]
    list_runs: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Answer<'a> {
    #[serde(flatten)]
    diagnosis: &'a Diagnosis,
    stacks: StackGroups,
    warnings: &'a [String],
    records: usize,
    ranks: Vec<Process<'a>>,
    runs: Vec<runs::Row<'a>>,
}

#[derive(Serialize)]
struct Process<'a> {
    rank: u32,
    host: Option<&'a str>,
    pid: Option<u32>,
    device: Option<u32>,
}

pub fn run(args: Args) -> Result<Exit> {
    let mut options = args.run.pick(Options::for_summary());
    options.records.rows_optional = true;
    options.judged_runs = if args.list_runs { usize::MAX } else { runs::JUDGED };
    let (job, mut runs) = input::load_with_runs(&args.paths, &options)?;
    let diagnosis = diagnose(&job);
    runs::note_verdict(&mut runs, &diagnosis);
    if args.list_runs {
        return runs::print_list(&runs, args.json);
    }
    if args.json {
        output::print_json(&answer(&job, &diagnosis, &runs))?;
    } else {
        print_verdict(&diagnosis)?;
        output::print(&stacks::group(&job, &diagnosis.culprits).to_string())?;
        output::print(&runs::other_failures(&runs))?;
    }
    // The process ends here, and freeing millions of ops one by one would only delay that.
    std::mem::forget(job);
    Ok(exit_for(diagnosis.verdict))
}

/// Prints a verdict as `analyze` does, and gives its exit code.
pub fn print_verdict(diagnosis: &Diagnosis) -> Result<Exit> {
    output::print(&diagnosis.to_string())?;
    Ok(exit_for(diagnosis.verdict))
}

/// The exit code that goes with a verdict.
pub fn exit_for(verdict: Verdict) -> Exit {
    match verdict {
        Verdict::Inconclusive => Exit::CannotTell,
        verdict if verdict.is_fault() => Exit::Fault,
        _ => Exit::Done,
    }
}

fn answer<'a>(job: &'a Job, diagnosis: &'a Diagnosis, runs: &'a [Run]) -> Answer<'a> {
    let ranks = job.ranks().iter().map(|rank| Process {
        rank: rank.rank,
        host: rank.host.as_deref(),
        pid: rank.pid,
        device: rank.device,
    });
    Answer {
        diagnosis,
        stacks: stacks::group(job, &diagnosis.culprits),
        warnings: job.warnings(),
        records: job.records(),
        ranks: ranks.collect(),
        runs: runs::rows(runs),
    }
}
