//! Reads the PATH arguments of a command into a job.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::Result;
pub use collscope_formats::import::Options;
use collscope_formats::import::{self, Error};
use collscope_model::Job;
use indicatif::{ProgressBar, ProgressStyle};

/// A read that is over sooner shows no bar.
const PATIENCE: Duration = Duration::from_millis(300);

/// Reads a job, with a progress bar if that takes long and standard error is a terminal, and logs
/// what was wrong with its files.
pub fn load(paths: &[PathBuf], options: &Options) -> Result<Job> {
    let start = Instant::now();
    let bar = OnceLock::new();
    let result = import::load(paths, options, &|done, total| {
        if start.elapsed() > PATIENCE {
            bar.get_or_init(|| progress_bar(total)).set_position(done);
        }
    });
    if let Some(bar) = bar.get() {
        bar.finish_and_clear();
    }
    let warnings = match &result {
        Ok(job) => job.warnings(),
        Err(Error::NothingUsable { warnings, .. }) => warnings,
        Err(Error::Unreadable { .. }) => &[],
    };
    warnings.iter().for_each(|warning| log::warn!("{warning}"));
    Ok(result?)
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
