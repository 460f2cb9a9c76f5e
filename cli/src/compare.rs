//! `collscope compare`: what changed between two runs.

use std::io::Write;
use std::path::PathBuf;
use std::slice;

use anyhow::{Result, ensure};
use collscope_analysis::compare::compare;
use collscope_report::{compare as words, html};

use crate::input::{self, Options};
use crate::output::{self, Exit};
use crate::output_file;

const EXAMPLES: &str = "\
Examples:
  collscope compare main/ branch/                   what changed, largest first
  collscope compare main/ branch/ --threshold 2%    fail a CI job on a smaller regression

Exit codes: 1 if AFTER is slower by more than the threshold and more than the noise, else 0.
3 if a run has no times.";

/// Set two runs side by side, and fail if the second is slower.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The run to compare with: a file, or a folder to search
    before: PathBuf,
    /// The new run
    after: PathBuf,
    /// By how much slower it may be
    #[arg(long, value_name = "PERCENT", default_value = "5%", value_parser = percentage, allow_hyphen_values = true)]
    threshold: f64,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

/// As a fraction. A bare `0.05` could mean 5% or 0.05%, so it is refused.
fn percentage(text: &str) -> Result<f64, String> {
    let bare = text.trim().strip_suffix('%');
    match bare.unwrap_or(text).trim().parse::<f64>() {
        Ok(number) if bare.is_none() && number > 0.0 && number < 1.0 => Err(format!(
            "write it with a percent sign: {number}% or {}%",
            (1e6 * number).round() / 1e4
        )),
        Ok(number) if number >= 0.0 && number.is_finite() => Ok(number / 100.0),
        _ => Err("expected a percentage from 0 up, such as 5% or 2.5%".into()),
    }
}

pub fn run(args: Args) -> Result<Exit> {
    let page_on_stdout = args.html.as_deref().is_some_and(output_file::is_stdout);
    ensure!(!(page_on_stdout && args.json), "--json needs standard output: give --html a file");
    let load = |path| input::load(slice::from_ref(path), &Options::default());
    let (before, after) = (load(&args.before)?, load(&args.after)?);
    let comparison = compare(&before, &after, args.threshold);
    if let Some(path) = &args.html {
        output_file::spare_inputs(path, slice::from_ref(&args.before), &before)?;
        output_file::spare_inputs(path, slice::from_ref(&args.after), &after)?;
        let page = html::compare::render(&comparison, args.threshold);
        output_file::write(path, |out| out.write_all(page.as_bytes()))?;
    }
    if args.json {
        output::print_json(&words::json(&comparison, args.threshold))?;
    } else if !page_on_stdout {
        output::print(&words::text(&comparison, args.threshold))?;
    }
    Ok(match comparison.ratio {
        None => Exit::CannotTell,
        Some(_) if comparison.regressed => Exit::Fault,
        Some(_) => Exit::Done,
    })
}
