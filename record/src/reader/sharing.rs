//! Whether a job's ranks all write to one folder.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustc_hash::FxHashMap;

use super::{LoadOptions, Process, find_runs};

/// A record that was last written this long before a process began is not of its run.
const EARLIER: Duration = Duration::from_secs(3600);
/// No host runs more ranks.
const MOST_ON_ONE_HOST: usize = 1024;

/// Whether `dir` holds the records of all the ranks of a process's job. It opens at most one host's.
pub fn holds_every_rank(dir: &Path, of: &Process) -> bool {
    let is_networked = || std::fs::File::open(dir).is_ok_and(|dir| super::is_unsafe_to_map(&dir));
    let (is_networked, own_host) =
        (is_networked(), format!("{}-", of.host.as_deref().unwrap_or("")));
    let began = SystemTime::UNIX_EPOCH + Duration::from_nanos(of.start_ns);
    let mut files: Vec<PathBuf> = Vec::new();
    for entry in dir.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name();
        let name = name.to_string_lossy();
        let written = || entry.metadata().and_then(|file| file.modified());
        if !name.ends_with(".record") || written().is_ok_and(|written| written + EARLIER < began) {
            continue;
        }
        if (is_networked && !name.starts_with(&own_host)) || files.len() == MOST_ON_ONE_HOST {
            return true;
        }
        files.push(entry.path());
    }
    let options = LoadOptions { run_of: Some(of.nonce), ..LoadOptions::default() };
    let run = find_runs(&files, &options, &mut |_| {}).into_iter().next().unwrap_or_default();
    // Ranks may be threads of one process.
    let mut holders = FxHashMap::<_, usize>::default();
    for comm in run.processes.iter().flat_map(|process| &process.comms) {
        *holders.entry((&comm.library, comm.id)).or_default() += 1;
    }
    let processes = run.processes.iter().filter(|process| !process.comms.is_empty()).count();
    let size = of.comms.iter().map(|comm| comm.size).chain(of.launcher_size).max().unwrap_or(1);
    size == 1 || holders.into_values().fold(processes, usize::max) >= size as usize
}
