//! `collscope export`.

mod torch;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use collscope_config::{RankSet, parse_duration};
use collscope_formats::export::selection::select;
use collscope_formats::export::{jsonl, perfetto, prometheus};
use collscope_formats::import::LargeRun;
use collscope_model::Job;
use collscope_model::job::History;

use crate::input::{self, Options};
use crate::output::Exit;
use crate::{follow, output_file};

const EXAMPLES: &str = "\
Examples:
  collscope export records --format perfetto --out trace.json      open it in ui.perfetto.dev
  collscope export records --format perfetto --out end.json --ranks 0-7 --last 30s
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
    /// Only these ranks, such as 0,8-15
    #[arg(long, value_name = "RANKS", default_value = "all")]
    ranks: RankSet,
    /// Only from this long after the job began
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    from: Option<Duration>,
    /// Only up to this long after the job began
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    to: Option<Duration>,
    /// Only this long before the job was last heard of
    #[arg(long, value_name = "TIME", value_parser = parse_duration, conflicts_with_all = ["from", "to"])]
    last: Option<Duration>,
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
    // Traces and calls are written a few ranks at a time. The other two formats need all at once.
    let streams = matches!(args.format, Format::Perfetto | Format::Jsonl) && !args.watch;
    let mut options = args.run.pick(match streams {
        true => Options { in_parts: true, ..Options::default() },
        false => Options::for_summary(),
    });
    options.records.samples = args.format == Format::Perfetto;
    options.records.call_log = args.format == Format::Jsonl;
    if args.watch {
        return refresh(&args, &options);
    }
    let (job, runs) = input::load_with_runs(&args.paths, &options)?;
    input::require_records(&job)?;
    let has_all_calls = write(&args, job, runs.iter().find_map(|run| run.large.as_ref()))?;
    if args.format == Format::Jsonl && !has_all_calls {
        log::warn!(
            "the input holds only some of the job's calls; COLLSCOPE_CALL_LOG=true keeps them all"
        );
    }
    if !output_file::is_stdout(&args.out) {
        log::info!("wrote {}", args.out.display());
    }
    Ok(Exit::Done)
}

/// Outlives the job, so that one exporter serves every run that writes to the folder.
fn refresh(args: &Args, options: &Options) -> Result<Exit> {
    ensure!(!output_file::is_stdout(&args.out), "--watch replaces a file: give --out its path");
    write(args, follow::first_records(&args.paths, options)?, None)?;
    log::info!("wrote {}; refreshing it until interrupted", args.out.display());
    let mut trouble = None;
    loop {
        std::thread::sleep(args.interval);
        let result =
            input::load_quietly(&args.paths, options).and_then(|job| write(args, job, None));
        let now = result.err().map(|error| format!("{error:#}"));
        if let Some(message) = now.as_ref().filter(|_| now != trouble) {
            log::warn!("{message}; {} is left as it was", args.out.display());
        }
        trouble = now;
    }
}

/// The stretch of time that the flags ask for, in nanoseconds since the Unix epoch.
fn window(args: &Args, job: &Job) -> Result<Option<(u64, u64)>> {
    if args.from.or(args.to).or(args.last).is_none() {
        return Ok(None);
    }
    ensure!(
        args.format != Format::Prometheus,
        "Prometheus gets the totals of the whole run, not of a part"
    );
    ensure!(args.to.is_none() || args.from < args.to, "--from must be before --to");
    let (began, ended) = job.span().context("the input has no times to select by")?;
    let ns = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
    let after_start = |time| began.saturating_add(ns(time));
    let from = args.last.map(|last| ended.saturating_sub(ns(last))).or(args.from.map(after_start));
    Ok(Some((from.unwrap_or(0), args.to.map_or(u64::MAX, after_start))))
}

/// With `large`, the job only gives an overview. Says whether the input had every call.
fn write(args: &Args, job: Job, large: Option<&LargeRun>) -> Result<bool> {
    output_file::spare_inputs(&args.out, &args.paths, &job)?;
    let window = window(args, &job)?;
    let mut has_all_calls = true;
    let mut selected = |job: Job| {
        let job = select(job, |rank| args.ranks.contains(rank), window);
        let mut members = job.ranks().iter().flat_map(|rank| &rank.members);
        has_all_calls &= members.all(|member| member.history == History::Whole);
        job
    };
    let job = if large.is_some() {
        select(job, |rank| args.ranks.contains(rank), None)
    } else {
        selected(job)
    };
    let ranks: Vec<u32> = job.ranks().iter().map(|rank| rank.rank).collect();
    ensure!(!ranks.is_empty(), "the input has no record of ranks {}", args.ranks);
    let parts = large.map(|run| run.parts(&ranks).map(selected));
    match (args.format, parts) {
        (Format::Perfetto, Some(parts)) => {
            output_file::write(&args.out, |out| perfetto::write_parts(&job, parts, out))
        }
        (Format::Perfetto, None) => output_file::write(&args.out, |out| perfetto::write(&job, out)),
        (Format::Jsonl, Some(mut parts)) => {
            output_file::write(&args.out, |out| parts.try_for_each(|part| jsonl::write(&part, out)))
        }
        (Format::Jsonl, None) => output_file::write(&args.out, |out| jsonl::write(&job, out)),
        (Format::Prometheus, _) => {
            output_file::write(&args.out, |out| prometheus::write(&job, out))
        }
        (Format::Torch, _) => torch::write(&job, &args.out),
    }?;
    Ok(has_all_calls)
}
