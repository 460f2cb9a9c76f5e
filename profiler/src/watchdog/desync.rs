//! Who is in the op that timed out, and who never came.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use collscope_analysis::diagnosis::diagnose;
use collscope_model::job::JobBuilder;
use collscope_record::layout::Wire;
use collscope_record::reader::{self, LoadOptions};

use crate::say::{error, info};
use crate::shared::Shared;

/// A few tens of MB, however large the job.
const OP_BUDGET: usize = 200_000;
/// A training process reads no more records than this.
const MOST_RECORDS: usize = 256;
const MOST_LINES: usize = 12;

/// Logs the diagnosis of the peers' records, if this is the first rank to ask for it.
pub(super) fn report(shared: &Shared, request: u64) {
    let Some(dir) = shared.files.dir() else { return };
    let Ok(mut lock) = File::create_new(lock_path(dir, request)) else {
        return info!(
            "another rank logs the desync report; `collscope analyze {}` gives it too",
            dir.display()
        );
    };
    let earlier = dir.read_dir().into_iter().flatten().flatten().filter(|entry| {
        let name = entry.file_name();
        let number =
            name.to_str().and_then(|name| name.strip_prefix("desync-")?.strip_suffix(".lock"));
        number.and_then(|number| number.parse::<u64>().ok()).is_some_and(|number| number < request)
    });
    earlier.for_each(|entry| drop(fs::remove_file(entry.path())));
    let files = reader::files_in(dir).unwrap_or_default();
    if files.len() > MOST_RECORDS {
        let (records, dir) = (files.len(), dir.display());
        error!(
            "{records} records are too many to read here; `collscope analyze {dir}` names the cause"
        );
        let _ = lock.write_all(b"reported\n");
        return;
    }
    if !shared.recorder.store.is_mapped() {
        // The peers must see the request and publish what they know first.
        std::thread::sleep(shared.files.answer_time());
    }

    let options = LoadOptions {
        last_ops: Some(64),
        run_of: Some(shared.recorder.store.header().nonce.get()),
        op_budget: Some(OP_BUDGET),
        ..LoadOptions::default()
    };
    let mut job = JobBuilder::default();
    reader::load(&files, &options, &mut job, &|_| {});
    let job = job.finish();
    let (ranks, size) = (job.ranks().len(), job.comms().iter().filter_map(|comm| comm.size).max());
    let caveat = match job.world_size().max(size).filter(|&size| size as usize > ranks) {
        Some(size) => format!(
            "; only {ranks} of {size} ranks have a record there, so if hosts do not share it, \
             gather their folders and run `collscope analyze`"
        ),
        None => String::new(),
    };
    let (verdict, dir) = (diagnose(&job).to_string(), dir.display());
    let mut lines: Vec<String> = verdict.lines().map(str::to_owned).collect();
    if lines.len() > MOST_LINES {
        lines.truncate(MOST_LINES - 1);
        lines.push(format!("`collscope analyze {dir}` has the rest"));
    }
    error!("desync report from {dir}{caveat}:\n{}", lines.join("\n"));
    let _ = lock.write_all(b"reported\n");
}

/// Waits while another rank is still making the report.
pub(super) fn wait_for_report(shared: &Shared, request: u64, patience: Duration) {
    let Some(path) = shared.files.dir().map(|dir| lock_path(dir, request)) else { return };
    let start = Instant::now();
    while fs::read(&path).is_ok_and(|mark| mark.is_empty()) && start.elapsed() < patience {
        std::thread::sleep(shared.files.poll_period());
    }
}

fn lock_path(dir: &Path, request: u64) -> PathBuf {
    dir.join(format!("desync-{request}.lock"))
}
