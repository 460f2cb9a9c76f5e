//! Gets rank 0's unique id to the other ranks.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use super::library::Library;
use super::stable_hash;
use crate::cuda::span;
use crate::host::{self, Host, ranks_text};
use crate::id::random_id;
use crate::transport::Setup;
use crate::{Error, ErrorKind};

const ID_BYTES: usize = 128;
type Id = [u8; ID_BYTES];

pub(super) fn unique_id(library: &Library, setup: &Setup) -> Result<Id, Error> {
    let (rank, size) = setup.place()?;
    if let Some(id) = setup.nccl_unique_id {
        return Ok(id);
    } else if size == 1 {
        return library.new_unique_id();
    }
    let folder = shared_folder(setup, size)?;
    let own = if rank == 0 { library.new_unique_id()? } else { [0; ID_BYTES] };
    let Some(folder) = folder else {
        let rendezvous = format!("{}/nccl", setup.rendezvous);
        let ids = Host::connect(&Setup { rendezvous, ..setup.clone() })?.exchange(&own)?;
        return Ok(*ids.first_chunk().expect("rank 0's"));
    };
    let folder = folder.join(format!("nccl-{:016x}.tmp", stable_hash(job_key(setup).as_bytes())));
    let store = FileStore { folder, size, timeout: setup.connect_timeout, since: Instant::now() };
    if rank == 0 { store.publish(&own).map(|()| own) } else { store.fetch(rank) }
}

/// `None` if the ranks can meet in this machine's memory.
fn shared_folder(setup: &Setup, size: u32) -> Result<Option<PathBuf>, Error> {
    let config = setup.profiler.config();
    let here = setup.launcher.as_ref().and_then(|launcher| launcher.local_size);
    let here = here.or(setup.threads.then_some(size));
    let spans = here.is_some_and(|here| here < size) || size as usize > host::MAX_RANKS;
    match (&config.rendezvous_dir, &config.dir) {
        (Some(folder), _) => Ok(Some(folder.clone())),
        (None, Some(folder)) if spans || here.is_none() => Ok(Some(folder.clone())),
        (None, None) if spans => Err(Error::invalid(
            "ranks on several machines need NCCL's unique id: set COLLSCOPE_RENDEZVOUS_DIR to a \
             folder that they all see, or give the id to the builder",
        )),
        _ => Ok(None),
    }
}

/// The rendezvous, with what is particular to this machine replaced by the run's id.
fn job_key(setup: &Setup) -> String {
    let parent = || format!("parent-{}", std::os::unix::process::parent_id());
    let local = setup.launcher.as_ref().map_or_else(parent, |launcher| launcher.local_key());
    let rest = setup.rendezvous.strip_prefix(&local).unwrap_or(&setup.rendezvous);
    let run = &setup.profiler.config().run_id;
    // A launcher's run id has the count of restarts, which torchrun keeps for each machine.
    let launcher = setup.launcher.as_ref().filter(|launcher| launcher.run_id() == *run);
    let job = launcher.map_or(run, |launcher| &launcher.job);
    format!("{}{rest}", job.as_deref().unwrap_or_default())
}

/// A rendezvous in a folder that may hold the files of an earlier run.
///
/// Each rank leaves a file with a random number. Rank 0 writes the id along with the numbers it has
/// seen, and a rank believes only an id that comes with its own. It then removes its file.
struct FileStore {
    folder: PathBuf,
    size: u32,
    timeout: Duration,
    since: Instant,
}

impl FileStore {
    fn publish(&self, id: &Id) -> Result<(), Error> {
        let mut seen = BTreeMap::new();
        let result = loop {
            let waiting = self.waiting_ranks();
            if waiting.is_empty() && seen.len() + 1 == self.size as usize {
                break Ok(());
            }
            if waiting.iter().any(|(rank, number)| seen.get(rank) != Some(number)) {
                seen.extend(&waiting);
                let numbers = seen.values().flat_map(|number: &[u8; 8]| number);
                self.write("id", &id.iter().chain(numbers).copied().collect::<Vec<_>>())?;
            }
            if !self.pause() {
                let absent = |rank: &u32| !seen.contains_key(rank) || waiting.contains_key(rank);
                break Err(self.timed_out((1..self.size).filter(absent).collect()));
            }
        };
        let _ = fs::remove_file(self.folder.join("id"));
        let _ = fs::remove_dir(&self.folder);
        result
    }

    fn fetch(&self, rank: u32) -> Result<Id, Error> {
        let (name, number) = (rank.to_string(), random_id().to_le_bytes());
        self.write(&name, &number)?;
        let result = loop {
            // Listing the folder makes a network file system look again.
            let _ = fs::read_dir(&self.folder).map(|mut entries| entries.next());
            let published = fs::read(self.folder.join("id")).unwrap_or_default();
            if let Some((id, numbers)) = published.split_first_chunk()
                && numbers.chunks(number.len()).any(|seen| seen == number)
            {
                break Ok(*id);
            } else if !self.pause() {
                break Err(self.timed_out(vec![0]));
            }
        };
        let _ = fs::remove_file(self.folder.join(name));
        result
    }

    fn waiting_ranks(&self) -> BTreeMap<u32, [u8; 8]> {
        let read = |path: &Path| {
            let rank = path.file_name()?.to_str()?.parse().ok()?;
            (1..self.size).contains(&rank).then_some((rank, fs::read(path).ok()?.try_into().ok()?))
        };
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| read(&entry.path())).collect()
    }

    fn write(&self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let write = || -> io::Result<()> {
            let partial = self.folder.join(format!("{name}.tmp"));
            fs::create_dir_all(&self.folder)?;
            fs::write(&partial, bytes)?;
            fs::rename(partial, self.folder.join(name))
        };
        write()
            .map_err(|error| Error::system(&format!("write to {}", self.folder.display()), error))
    }

    /// Returns false when the time is up.
    fn pause(&self) -> bool {
        let waited = self.since.elapsed();
        thread::sleep((waited / 10).clamp(Duration::from_millis(2), Duration::from_millis(250)));
        waited < self.timeout
    }

    fn timed_out(&self, absent: Vec<u32>) -> Error {
        let (who, folder, timeout) =
            (ranks_text(&absent), self.folder.display(), span(self.timeout));
        let message = format!("{who} did not come to {folder} within {timeout}");
        Error::naming(ErrorKind::Timeout, absent, message)
    }
}
