//! Reads files of every supported format into one [`Job`]. `docs/inputs.md` describes them.

mod calls;
mod combine;
mod files;
mod importer;
mod limits;
mod lines;
mod log;
mod open;
mod plain;
mod rccl;
mod read;
mod records;
mod torch;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use collscope_model::Job;
pub use collscope_record::reader::LoadOptions;

/// What to read.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What to read of collscope's own files.
    pub records: LoadOptions,
}

/// Why there is no job. A damaged file is no error while anything else can be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A path that was asked for cannot be opened.
    #[error("cannot read {}", path.display())]
    Unreadable {
        /// The path.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// No file holds records.
    #[error("no usable records in {paths} ({files} {}); looked for:\n  - {}", if *files == 1 { "file" } else { "files" }, looked_for.join("\n  - "))]
    NothingUsable {
        /// The paths that were searched.
        paths: String,
        /// How many files they hold.
        files: usize,
        /// The formats that are read.
        looked_for: Vec<&'static str>,
        /// What was wrong with some of them.
        warnings: Vec<String>,
    },
}

/// Reads the newest run that the files and folders hold.
///
/// `progress` is called from several threads with the bytes read so far and the bytes in all.
pub fn load(
    paths: &[PathBuf],
    options: &Options,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<Job, Error> {
    let mut warnings = Vec::new();
    let files = files::find(paths, &mut warnings)?;
    let total = files.iter().map(|file| file.bytes).fold(0, u64::saturating_add);
    let done = AtomicU64::new(0);
    let advance = |bytes| progress(done.fetch_add(bytes, Ordering::Relaxed) + bytes, total);

    // From the format that tells the most to the one that tells the least. Any text may be a log.
    let formats = [
        read::format(records::Records { options: &options.records, advance: &advance }),
        read::format(torch::Dumps::default()),
        read::format(rccl::RcclLogs),
        read::format(log::Logs),
    ];
    let jobs = read::jobs(&files, &formats, &advance, &mut warnings);
    combine::job(jobs, &files, warnings).map_err(|warnings| {
        let paths: Vec<&Path> = paths.iter().map(PathBuf::as_path).collect();
        Error::NothingUsable {
            paths: files::some_paths(&paths),
            files: files.len(),
            looked_for: formats.iter().flat_map(|format| format.looks_for()).copied().collect(),
            warnings,
        }
    })
}
