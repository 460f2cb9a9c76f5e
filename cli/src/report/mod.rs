//! `collscope report`.

mod watch;

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use collscope_model::Job;
use collscope_report::{View, html, json, text};

use crate::input::{self, Options};
use crate::output::{self, Exit};
use crate::{follow, output_file};

const EXAMPLES: &str = "\
Examples:
  collscope report records                        where the time went
  collscope report records --json                 the same, for a script
  collscope report records --html report.html     a page to attach to a bug report
  collscope report records --watch                follow a running job";

/// Show where a job's collective time went.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Record files, dumps or logs, or folders to search for them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    run: input::RunArg,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Write one self-contained page, with the verdict, charts and a timeline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Follow a running job until it ends: rates, percentiles and what is stuck
    #[arg(long, conflicts_with_all = ["json", "html", "run"])]
    watch: bool,
    /// The time between two updates
    #[arg(long, value_name = "TIME", default_value = "1s", requires = "watch", value_parser = follow::interval)]
    interval: Duration,
}

pub fn run(args: Args) -> Result<Exit> {
    if args.watch {
        watch::run(&args.paths, args.interval)?;
        return Ok(Exit::Done);
    }
    let page_on_stdout = args.html.as_deref().is_some_and(output_file::is_stdout);
    ensure!(!(page_on_stdout && args.json), "--json needs standard output: give --html a file");
    let job = input::load(&args.paths, &args.run.pick(Options::for_summary()))?;
    if args.html.is_none() {
        input::require_records(&job)?;
    }
    let view = View::new(&job);
    if let Some(path) = &args.html {
        output_file::spare_inputs(path, &args.paths, &job)?;
        output_file::write(path, |out| out.write_all(html::render(&view).as_bytes()))?;
        if !page_on_stdout {
            log::info!("wrote {}", path.display());
        }
    }
    if args.json {
        output::print_json(&json::report(&view))?;
    } else if args.html.is_none() {
        output::print(&text::render(&view))?;
    }
    Ok(Exit::Done)
}

/// Prints a job's profile, as `collscope report` does.
pub fn print_profile(job: &Job) -> Result<()> {
    output::print(&text::render(&View::new(job)))
}
