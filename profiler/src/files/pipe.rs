//! The named pipes that ask for a dump.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::io::Errno;

use crate::Config;
use crate::say::{info, warning};

pub(super) struct Pipes {
    stem: Option<PathBuf>,
    /// For each rank of the process, its pipe if that could be made.
    ranks: Vec<(u32, Option<(PathBuf, File)>)>,
}

impl Pipes {
    pub fn new(config: &Config) -> Self {
        Self { stem: config.dump_pipe.clone(), ranks: Vec::new() }
    }

    pub fn is_on(&self) -> bool {
        self.stem.is_some()
    }

    pub fn open(&mut self, rank: u32) {
        let Some(stem) =
            self.stem.clone().filter(|_| self.ranks.iter().all(|known| known.0 != rank))
        else {
            return;
        };
        let mut path = stem.into_os_string();
        path.push(format!("{rank}.pipe"));
        let path = PathBuf::from(path);
        let pipe = make(&path);
        match &pipe {
            Ok(_) => info!("rank {rank} dumps its record when {} is written to", path.display()),
            Err(error) => warning!("the dump pipe {} is off: {error}", path.display()),
        }
        self.ranks.push((rank, pipe.ok().map(|file| (path, file))));
    }

    /// The ranks whose pipes have been written to.
    pub fn poll(&mut self) -> Vec<u32> {
        let mut asked = Vec::new();
        for (rank, pipe) in &mut self.ranks {
            // As much as a pipe holds, so that one write is one request.
            if pipe
                .as_mut()
                .is_some_and(|(_, file)| file.read(&mut [0; 1 << 16]).is_ok_and(|read| read > 0))
            {
                asked.push(*rank);
            }
        }
        asked
    }

    pub fn close(&mut self) {
        self.stem = None;
        self.ranks
            .drain(..)
            .filter_map(|(_, pipe)| pipe)
            .for_each(|(path, _)| drop(fs::remove_file(path)));
    }
}

/// Makes the pipe, or takes over one that an earlier run left.
fn make(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    match mkfifoat(CWD, path, Mode::from(0o666)) {
        Err(Errno::EXIST) if fs::symlink_metadata(path)?.file_type().is_fifo() => {}
        Err(Errno::EXIST) => {
            return Err(io::Error::other("something that is not a pipe has that name"));
        }
        made => made?,
    }
    // Open for writing too, so that it never reads as closed.
    File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW)
        .open(path)
}
