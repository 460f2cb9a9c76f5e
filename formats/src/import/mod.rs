//! Reads files of every supported format into one [`Job`]. `docs/inputs.md` describes them.

mod calls;
mod combine;
mod files;
mod limits;
mod lines;
mod log;
mod open;
mod plain;
mod rccl;
mod read;
mod torch;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use collscope_model::Job;
pub use collscope_record::reader::LoadOptions;
use rayon::prelude::*;

/// What is looked for, for the error that says that none of it was found.
const FORMATS: &str = "\
looked for:
  - collscope's record files, dumps and call logs (set COLLSCOPE_DIR)
  - PyTorch Flight Recorder dumps, pickle or JSON (set TORCH_FR_DUMP_TEMP_FILE)
  - logs with PyTorch's \"Watchdog caught collective operation timeout\" lines
  - logs with NCCL's calls (set NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=INIT,COLL)
  - RCCL's structured logs, text or binary (set RCCL_REPLAY_FILE)";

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
    #[error("no usable records in {paths} ({files} {}); {FORMATS}", if *files == 1 { "file" } else { "files" })]
    NothingUsable {
        /// The paths that were searched.
        paths: String,
        /// How many files they hold.
        files: usize,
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

    let shared = torch::Shared::default();
    let read = |buffer: &mut Vec<u8>, file| read::file(file, &shared, buffer, &advance);
    let outcomes: Vec<read::Outcome> = files.par_iter().map_init(Vec::new, read).collect();
    let found = read::sort(&files, outcomes, &mut warnings);
    combine::job(found, options, &advance, warnings).map_err(|warnings| {
        let paths: Vec<&Path> = paths.iter().map(PathBuf::as_path).collect();
        Error::NothingUsable { paths: files::some_paths(&paths), files: files.len(), warnings }
    })
}
