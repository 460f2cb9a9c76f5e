//! Fills a folder with Flight Recorder dumps.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use collscope_formats::export::torch::{Dumps, FILE_PREFIX, is_exported};
use collscope_model::Job;

use crate::output_file;

pub fn write(job: &Job, folder: &Path) -> Result<()> {
    let shown = folder.display();
    ensure!(
        !output_file::is_stdout(folder),
        "--format torch writes a file per rank: give --out a folder"
    );
    ensure!(folder.is_dir() || !folder.exists(), "cannot write to {shown}: it is not a folder");
    fs::create_dir_all(folder).with_context(|| format!("cannot create {shown}"))?;
    let earlier = earlier_export(folder)?;

    let dumps = Dumps::new(job);
    let mut written = Vec::new();
    for rank in job.ranks() {
        let path = folder.join(format!("{FILE_PREFIX}{}", rank.rank));
        output_file::write(&path, |out| out.write_all(&dumps.pickle(rank)))?;
        written.push(path);
    }
    // torchfrtrace would take a larger job's leftovers for ranks of this one.
    written.sort();
    for stale in earlier.iter().filter(|path| written.binary_search(path).is_err()) {
        fs::remove_file(stale).with_context(|| format!("cannot remove {}", stale.display()))?;
    }
    match dumps.left_out() {
        0 => {}
        ops => log::warn!("left out {ops} ops that torch has no name or no second rank for"),
    }
    Ok(())
}

/// The dumps that an earlier export left. Any other dump is evidence, and stops this one.
fn earlier_export(folder: &Path) -> Result<Vec<PathBuf>> {
    let unreadable = |path: &Path| format!("cannot read {}", path.display());
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| unreadable(folder))? {
        let entry = entry.with_context(|| unreadable(folder))?;
        if !entry.file_name().to_string_lossy().starts_with(FILE_PREFIX) {
            continue;
        }
        let (path, mut first) = (entry.path(), Vec::new());
        if path.is_file() {
            let read = File::open(&path).and_then(|file| file.take(64).read_to_end(&mut first));
            read.with_context(|| unreadable(&path))?;
        }
        ensure!(
            is_exported(&first),
            "{} was not written by collscope: export to another folder",
            path.display()
        );
        found.push(path);
    }
    Ok(found)
}
