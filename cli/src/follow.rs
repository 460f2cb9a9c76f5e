//! What `report --watch` and `export --watch` share.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use collscope_model::Job;

use crate::input::{self, Options};

/// How long a job that was started at the same moment is given to create its folder.
const GRACE: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(250);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);

/// Parses `--interval`.
pub fn interval(text: &str) -> Result<Duration, String> {
    let interval = collscope_config::parse_duration(text)?;
    if interval < SHORTEST_INTERVAL {
        return Err(format!("expected at least {SHORTEST_INTERVAL:?}"));
    }
    Ok(interval)
}

/// Waits for a job's first records, for as long as it takes if the paths are folders.
pub fn first_records(paths: &[PathBuf], options: &Options) -> Result<Job> {
    let start = Instant::now();
    let mut told = false;
    loop {
        let result = input::load_quietly(paths, options);
        if result.is_ok() {
            return result;
        }
        if start.elapsed() >= GRACE {
            if !paths.iter().all(|path| path.is_dir()) {
                return input::load(paths, options);
            }
            if !std::mem::replace(&mut told, true) {
                log::info!("waiting for records in {}", paths[0].display());
            }
        }
        std::thread::sleep(RETRY);
    }
}
