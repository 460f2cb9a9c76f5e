//! Prints the process's position where its folder cannot tell the whole job's story.
//!
//! Without a shared folder nothing tells the rank that the others wait for that they do. So a rank
//! also speaks when it has begun no op for as long as one may take, and again when it goes on.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use collscope_record::layout::{FileKind, Wire};
use collscope_record::position::{self, Occasion};
use collscope_record::reader::{self, write_copy};
use parking_lot::Mutex;

use super::Files;
use crate::shared::Shared;

/// Lets a rank that is stuck in an op report its timeout first.
const MARGIN: Duration = Duration::from_millis(150);

pub(super) struct Positions {
    is_on: bool,
    /// The last line's occasion, and how many ops had begun by then.
    printed: Mutex<Option<(Occasion, u64)>>,
    /// A line was printed and has not been taken back.
    stands: AtomicBool,
}

impl Positions {
    pub fn new(is_on: bool) -> Self {
        Self { is_on, printed: Mutex::default(), stands: AtomicBool::new(false) }
    }
}

/// The watchdog's count of how long no op has begun.
pub(crate) struct Idleness {
    ops: u64,
    since: Instant,
    is_reported: bool,
}

impl Idleness {
    pub fn new() -> Self {
        Self { ops: 0, since: Instant::now(), is_reported: false }
    }

    pub fn look(&mut self, shared: &Arc<Shared>) {
        if !shared.files.positions.is_on {
            return;
        }
        let (mut ops, mut shortest_timeout_ms) = (0u64, u64::MAX);
        for state in shared.watches.lock().iter().map(|watch| &watch.state) {
            // The one tells a new communicator from none.
            ops = ops.wrapping_add(state.view.header.position.head.get() + 1);
            shortest_timeout_ms = shortest_timeout_ms.min(state.timeout_ms);
        }
        let limit = Duration::from_millis(shortest_timeout_ms).saturating_add(MARGIN);
        let occasion = if ops != self.ops {
            *self = Self { ops, ..Self::new() };
            // After a timeout a program may go on issuing ops, which is no recovery.
            let stands = &shared.files.positions.stands;
            let is_well = || shared.comms().iter().all(|state| state.has_recovered());
            (stands.load(Relaxed) && is_well() && stands.swap(false, Relaxed))
                .then_some(Occasion::Resumed)
        } else {
            let is_due = !self.is_reported && self.since.elapsed() > limit;
            self.is_reported |= is_due;
            is_due.then_some(Occasion::Idle)
        };
        if let Some(occasion) = occasion {
            let own = shared.clone();
            shared.incidents.spawn("position", move || own.files.print_position(occasion));
        }
    }
}

impl Files {
    pub(super) fn print_position(&self, occasion: Occasion) {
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
        // SAFETY: the name is a C string, and on success the descriptor is new.
        let file = match unsafe { libc::memfd_create(c"collscope".as_ptr(), libc::MFD_CLOEXEC) } {
            ..0 => return Err(io::Error::last_os_error()),
            // SAFETY: as above.
            descriptor => unsafe { File::from_raw_fd(descriptor) },
        };
        let _copying = store.copying.read();
        write_copy(image, FileKind::Dump, 0, 0, &file)?;
        Ok(file)
    }
}
