//! The system calls that `std` lacks.

use std::io::{self, Error, IoSlice, IoSliceMut};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FallocateFlags, MemfdFlags, Mode, fallocate, fchmod, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::mm::{MremapFlags, mremap_fixed};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::{Resource, geteuid, getrlimit};
use rustix::thread::{futex, sched_getaffinity};
use rustix::time::{ClockId, Timespec, clock_gettime};

pub use rustix::param::page_size;
// `tests/orderings.rs` puts loom's in their place.
pub use std::sync::atomic;

/// The largest page size of the systems that we run on.
pub const PAGE: usize = 64 << 10;

fn check(result: i32) -> io::Result<()> {
    if result < 0 { Err(Error::last_os_error()) } else { Ok(()) }
}

/// A file with no name, in memory. The kernel frees it with its last user, however that ends.
pub fn anonymous_file(len: u64) -> io::Result<OwnedFd> {
    let file = memfd_create(c"collscope", MemfdFlags::CLOEXEC)?;
    fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    ftruncate(&file, len)?;
    Ok(file)
}

/// Gives a range's pages back. They read as zeros afterwards.
pub fn discard(fd: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<()> {
    Ok(fallocate(fd, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len as u64)?)
}

fn byte_lock(byte: u32) -> libc::flock {
    let (l_type, l_whence) = (libc::F_WRLCK as i16, libc::SEEK_SET as i16);
    libc::flock { l_type, l_whence, l_start: byte.into(), l_len: 1, l_pid: 0 }
}

/// Locks a byte until this process dies or closes the file. A forked child does not inherit it.
pub fn lock_byte(fd: BorrowedFd<'_>, byte: u32) -> io::Result<()> {
    // SAFETY: the pointer is to a live `flock`.
    check(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_SETLK, &byte_lock(byte)) })
}

/// Whether any process holds that lock, this one included.
pub fn byte_is_locked(fd: BorrowedFd<'_>, byte: u32) -> io::Result<bool> {
    let mut lock = byte_lock(byte);
    // SAFETY: the pointer is to a live `flock`.
    check(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_OFD_GETLK, &mut lock) })?;
    Ok(lock.l_type != libc::F_UNLCK as i16)
}

/// The size past which growing a file raises SIGXFSZ.
pub fn file_size_limit() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// The machine's memory and swap, in bytes.
pub fn total_memory() -> u64 {
    let info = rustix::system::sysinfo();
    info.totalram.saturating_add(info.totalswap).saturating_mul(info.mem_unit.into())
}

/// A bit for each CPU that this thread may run on; all of them if that is unknown.
pub fn allowed_cpus() -> [u8; 128] {
    let Ok(allowed) = sched_getaffinity(None) else { return [u8::MAX; 128] };
    std::array::from_fn(|at| (0..8).map(|bit| u8::from(allowed.is_set(8 * at + bit)) << bit).sum())
}

pub fn user() -> u32 {
    geteuid().as_raw()
}

/// The user at the other end of a socket, as the kernel vouches.
pub fn peer_user(socket: &UnixStream) -> io::Result<u32> {
    // rustix has no value for the pid of a peer in another namespace.
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (fd, value) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the pointers are to a live `ucred` and its length.
    check(unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len) })?;
    Ok(peer.uid)
}

/// Returns when there is something to read, the limit has passed, or a signal has come.
pub fn await_readable(fd: impl AsFd, limit: Duration) {
    let _ = poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timespec(limit)));
}

/// Sends a short message, perhaps with a descriptor. A closed socket is an error, not SIGPIPE.
pub fn send(socket: &UnixStream, bytes: &[u8], fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    if fd.is_some() {
        control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    Ok(sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)?)
}

/// Receives what [`send`] sent: its length, and the descriptor unless none could be opened.
pub fn receive_file(socket: &UnixStream, bytes: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let data = &mut [IoSliceMut::new(bytes)];
    let len = recvmsg(socket, data, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((len, file))
}

/// Replaces mapped pages with a private copy, in one step. Other processes may be writing to them.
///
/// # Safety
///
/// The range must be whole pages of one of our mappings, which no other thread is using.
pub unsafe fn make_private(start: *mut u8, len: usize) -> io::Result<()> {
    let mut copy = memmap2::MmapMut::map_anon(len)?;
    // SAFETY: the caller's promise, and pages are aligned.
    let shared = unsafe { std::slice::from_raw_parts(start.cast::<AtomicU64>(), len / 8) };
    for (to, from) in copy.as_chunks_mut().0.iter_mut().zip(shared) {
        *to = from.load(Relaxed).to_ne_bytes();
    }
    // SAFETY: both ranges are `len` long and ours, and the move keeps `start` mapped and unchanged.
    unsafe {
        mremap_fixed(copy.as_mut_ptr().cast(), len, len, MremapFlags::MAYMOVE, start.cast())
    }?;
    mem::forget(copy);
    Ok(())
}

/// The monotonic clock that all processes on the machine share.
pub fn now() -> Duration {
    let time = clock_gettime(ClockId::Monotonic);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn timespec(time: Duration) -> Timespec {
    Timespec { tv_sec: time.as_secs() as i64, tv_nsec: time.subsec_nanos().into() }
}

pub fn futex_wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}

/// Sleeps while each word has its value, for at most `limit`. May return early.
pub fn futex_wait_any(words: &[(&AtomicU32, u32)], limit: Duration) {
    const MOST: usize = 128;
    const NAP: Duration = Duration::from_micros(200);
    static REFUSED: AtomicBool = AtomicBool::new(false);

    if (2..=MOST).contains(&words.len()) && !REFUSED.load(Relaxed) {
        let waiter = |&(word, value): &(&AtomicU32, u32)| {
            let mut waiter = futex::Wait::new();
            (waiter.val, waiter.flags) = (value.into(), futex::WaitFlags::SIZE_U32);
            waiter.uaddr = futex::WaitPtr::new(word.as_ptr().cast());
            waiter
        };
        let (waiters, until) = (Vec::from_iter(words.iter().map(waiter)), timespec(now() + limit));
        match futex::waitv(
            &waiters,
            futex::WaitvFlags::empty(),
            Some(&until),
            futex::ClockId::Monotonic,
        ) {
            Ok(_) | Err(Errno::AGAIN | Errno::TIMEDOUT | Errno::INTR) => return,
            // Linux before 5.16, or a seccomp filter: watch one word and poll the others.
            Err(_) => REFUSED.store(true, Relaxed),
        }
    }
    let ((word, value), limit) = (words[0], if words.len() == 1 { limit } else { limit.min(NAP) });
    let _ = futex::wait(word, futex::Flags::empty(), value, Some(&timespec(limit)));
}
