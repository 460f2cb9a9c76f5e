//! `collscope export`.

pub mod file;
mod torch;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use collscope_formats::export::{jsonl, perfetto, prometheus};
use collscope_model::Job;
use collscope_model::job::History;

use crate::input::{self, Options};
use crate::output::Exit;
use crate::report::follow;

const EXAMPLES: &str = "\
Examples:
  collscope export records --format perfetto --out trace.json      open it in ui.perfetto.dev
  collscope export records --format prometheus --out job.prom --watch
  collscope export records --format torch --out dumps              then: torchfrtrace dumps
  collscope export records --format jsonl --out - | head";

/// Write a job's records in another tool's format.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Record files, dumps or logs, or folders to search for them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    run: input::RunArg,
    /// What to write
    #[arg(long, ignore_case = true)]
    format: Format,
    /// The file to write, or - for standard output; a folder for torch
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// Write it again at every interval, until interrupted
    #[arg(long)]
    watch: bool,
    /// The time between two writes
    #[arg(long, value_name = "TIME", default_value = "15s", requires = "watch", value_parser = follow::interval)]
    interval: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// Chrome trace JSON: a track per rank and communicator
    Perfetto,
    /// Counters and histograms for node_exporter's textfile collector
    Prometheus,
    /// PyTorch Flight Recorder dumps, for torchfrtrace
    Torch,
    /// Every call as JSON, one a line
    Jsonl,
}

pub fn run(args: Args) -> Result<Exit> {
    let mut options = args.run.pick(Options::default());
    options.records.samples = args.format == Format::Perfetto;
    options.records.call_log = args.format == Format::Jsonl;
    if args.watch {
        return refresh(&args, &options);
    }
    let job = input::load(&args.paths, &options)?;
    write(&args, &job)?;
    let mut members = job.ranks().iter().flat_map(|rank| &rank.members);
    if args.format == Format::Jsonl && members.any(|member| member.history != History::Whole) {
        log::warn!(
            "the input holds only some of the job's calls; COLLSCOPE_CALL_LOG=true keeps them all"
        );
    }
    if !file::is_stdout(&args.out) {
        log::info!("wrote {}", args.out.display());
    }
    Ok(Exit::Done)
}

/// Outlives the job, so that one exporter serves every run that writes to the folder.
fn refresh(args: &Args, options: &Options) -> Result<Exit> {
    ensure!(!file::is_stdout(&args.out), "--watch replaces a file: give --out its path");
    write(args, &follow::first_records(&args.paths, options)?)?;
    log::info!("wrote {}; refreshing it until interrupted", args.out.display());
    let mut trouble = None;
    loop {
        std::thread::sleep(args.interval);
        let result = input::load_quietly(&args.paths, options).and_then(|job| write(args, &job));
        let now = result.err().map(|error| format!("{error:#}"));
        if let Some(message) = now.as_ref().filter(|_| now != trouble) {
            log::warn!("{message}; {} is left as it was", args.out.display());
        }
        trouble = now;
    }
}

fn write(args: &Args, job: &Job) -> Result<()> {
    file::spare_inputs(&args.out, &args.paths, job)?;
    match args.format {
        Format::Perfetto => file::write(&args.out, |out| perfetto::write(job, out)),
        Format::Prometheus => file::write(&args.out, |out| prometheus::write(job, out)),
        Format::Jsonl => file::write(&args.out, |out| jsonl::write(job, out)),
        Format::Torch => torch::write(job, &args.out),
    }
}
