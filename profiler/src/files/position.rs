//! Prints the process's position where its folder cannot tell the whole job's story.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use collscope_record::layout::{FileKind, Wire};
use collscope_record::position::{self, Occasion};
use collscope_record::reader::{self, write_copy};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};

use super::Files;

pub(crate) struct Positions {
    pub is_on: bool,
    /// The last line's occasion, and how many ops had begun by then.
    printed: Mutex<Option<(Occasion, u64)>>,
    /// A line was printed and has not been taken back.
    pub stands: AtomicBool,
}

impl Positions {
    pub fn new(is_on: bool) -> Self {
        Self { is_on, printed: Mutex::default(), stands: AtomicBool::new(false) }
    }
}

impl Files {
    pub fn print_position(&self, occasion: Occasion) {
        let mut printed = self.positions.printed.lock();
        let ops = reader::ops_begun(self.recorder.store.image());
        let is_news = match (occasion, *printed) {
            (Occasion::Resumed, _) => true,
            (_, Some((Occasion::Trouble, then))) => ops != then,
            _ => true,
        };
        if !self.positions.is_on || !is_news {
            return;
        }
        let Ok(copy) = self.copy_in_memory() else { return };
        let path = PathBuf::from(format!("/proc/self/fd/{}", copy.as_raw_fd()));
        let Some(own) = reader::processes(std::slice::from_ref(&path), &mut |_| {}).pop() else {
            return;
        };
        let is_alone = own.comms.iter().all(|comm| comm.size == 1);
        let is_shared = || self.dir().is_some_and(|dir| reader::holds_every_rank(dir, &own));
        if occasion != Occasion::Resumed && (is_alone || is_shared()) {
            return;
        }
        *printed = Some((occasion, ops));
        self.positions.stands.store(occasion != Occasion::Resumed, Relaxed);
        // Not to the log, which may go to a file on this host, and which NCCL cuts short.
        for line in position::lines_of(&path, occasion) {
            let _ = io::stderr().write_all((line + "\n").as_bytes());
        }
    }

    /// The record as a file that the reader can open, though the host may have no disk to write to.
    fn copy_in_memory(&self) -> io::Result<File> {
        let (store, image) = (&self.recorder.store, self.recorder.store.image());
        store.is_intact().then_some(()).ok_or(io::ErrorKind::InvalidData)?;
        crate::store::disk::check_size(image.header().used.get() as usize + (1 << 15))?;
        let file = File::from(memfd_create(c"collscope", MemfdFlags::CLOEXEC)?);
        let _copying = store.copying.read();
        write_copy(image, FileKind::Dump, 0, 0, &file)?;
        Ok(file)
    }
}
