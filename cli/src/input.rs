//! Reads the PATH arguments of a command into a job.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::Result;
pub use collscope_formats::import::Options;
use collscope_formats::import::{self, Error, Run};
use collscope_model::Job;
use indicatif::{ProgressBar, ProgressStyle};

/// A read that is over sooner shows no bar.
const PATIENCE: Duration = Duration::from_millis(300);

/// The flag that picks a run.
#[derive(clap::Args)]
pub struct RunArg {
    /// Read this run, not the newest: its number or id, as `analyze --list-runs` shows them
    #[arg(long, value_name = "RUN")]
    run: Option<String>,
}

impl RunArg {
    pub fn pick(&self, options: Options) -> Options {
        Options { run: self.run.clone(), ..options }
    }
}

/// Reads a job, with a progress bar if that takes long and standard error is a terminal, and logs
/// what was wrong with its files.
pub fn load(paths: &[PathBuf], options: &Options) -> Result<Job> {
    Ok(load_with_runs(paths, options)?.0)
}

/// Like [`load`], and also lists all runs in the input, newest first.
pub fn load_with_runs(paths: &[PathBuf], options: &Options) -> Result<(Job, Vec<Run>)> {
    let start = Instant::now();
    let bar = OnceLock::new();
    let result = import::load_with_runs(paths, options, &|done, total| {
        if start.elapsed() > PATIENCE {
            bar.get_or_init(|| progress_bar(total)).set_position(done);
        }
    });
    if let Some(bar) = bar.get() {
        bar.finish_and_clear();
    }
    let warnings = match &result {
        Ok((job, _)) => job.warnings(),
        Err(Error::NothingUsable { warnings, .. }) => warnings,
        Err(_) => &[],
    };
    warnings.iter().for_each(|warning| log::warn!("{warning}"));
    Ok(result?)
}

/// Fails for a job of which there is only console output.
pub fn require_records(job: &Job) -> Result<()> {
    anyhow::ensure!(
        !job.ranks().is_empty(),
        "no usable records: the log shows no collectives; `collscope analyze` says how the job ended"
    );
    Ok(())
}

/// Reads a job and prints nothing, for a view that is drawn again and again.
pub fn load_quietly(paths: &[PathBuf], options: &Options) -> Result<Job> {
    Ok(import::load(paths, options, &|_, _| {})?)
}

fn progress_bar(total: u64) -> ProgressBar {
    let template = "reading {wide_bar} {bytes}/{total_bytes}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(total).with_style(style)
}
