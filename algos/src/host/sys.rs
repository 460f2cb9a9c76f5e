//! The system calls that `std` lacks.

use std::io::{self, Error};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{mem, ptr};

/// The largest page size of the systems that we run on.
pub const PAGE: usize = 64 << 10;

fn check<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() { Err(Error::last_os_error()) } else { Ok(result) }
}

/// A file with no name, in memory. The kernel frees it with its last user, however that ends.
pub fn anonymous_file(len: u64) -> io::Result<OwnedFd> {
    // SAFETY: the name is a C string.
    let fd = check(unsafe { libc::memfd_create(c"collscope".as_ptr(), libc::MFD_CLOEXEC) })?;
    // SAFETY: the descriptor is new and ours.
    let file = unsafe { std::fs::File::from_raw_fd(fd) };
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    file.set_len(len)?;
    Ok(file.into())
}

/// Gives a range's pages back. They read as zeros afterwards.
pub fn discard(fd: RawFd, offset: u64, len: usize) -> io::Result<()> {
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    // SAFETY: takes no pointers.
    check(unsafe { libc::fallocate(fd, mode, offset as i64, len as i64) }).map(drop)
}

fn byte_lock(byte: u32) -> libc::flock {
    let (l_type, l_whence) = (libc::F_WRLCK as i16, libc::SEEK_SET as i16);
    libc::flock { l_type, l_whence, l_start: byte.into(), l_len: 1, l_pid: 0 }
}

/// Locks a byte until this process dies or closes the file. A forked child does not inherit it.
pub fn lock_byte(fd: RawFd, byte: u32) -> io::Result<()> {
    // SAFETY: the pointer is to a live `flock`.
    check(unsafe { libc::fcntl(fd, libc::F_SETLK, &byte_lock(byte)) }).map(drop)
}

/// Whether any process holds that lock, this one included.
pub fn byte_is_locked(fd: RawFd, byte: u32) -> io::Result<bool> {
    let mut lock = byte_lock(byte);
    // SAFETY: the pointer is to a live `flock`.
    check(unsafe { libc::fcntl(fd, libc::F_OFD_GETLK, &mut lock) })?;
    Ok(lock.l_type != libc::F_UNLCK as i16)
}

/// The size past which growing a file raises SIGXFSZ.
pub fn file_size_limit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: u64::MAX, rlim_max: u64::MAX };
    // SAFETY: the pointer is to a live `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur
}

/// The machine's memory and swap, in bytes.
pub fn total_memory() -> u64 {
    // SAFETY: zeros are a `sysinfo`, and the pointer is to a live one.
    let (result, info) = unsafe {
        let mut info: libc::sysinfo = mem::zeroed();
        (libc::sysinfo(&mut info), info)
    };
    let units = info.totalram.saturating_add(info.totalswap);
    check(result).map_or(u64::MAX, |_| units.saturating_mul(info.mem_unit.into()))
}

/// A bit for each CPU that this thread may run on; all of them if that is unknown.
pub fn allowed_cpus() -> [u8; 128] {
    let mut mask = [0u64; 16];
    // SAFETY: the buffer has the size and alignment of a `cpu_set_t`.
    if unsafe { libc::sched_getaffinity(0, size_of_val(&mask), mask.as_mut_ptr().cast()) } < 0 {
        mask.fill(u64::MAX);
    }
    zerocopy::transmute!(mask)
}

pub fn user() -> u32 {
    // SAFETY: always safe.
    unsafe { libc::geteuid() }
}

/// The user at the other end of a socket, as the kernel vouches.
pub fn peer_user(socket: &UnixStream) -> io::Result<u32> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (fd, value) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the pointers are to a live `ucred` and its length.
    check(unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len) })?;
    Ok(peer.uid)
}

/// Returns when there is something to read, the limit has passed, or a signal has come.
pub fn await_readable(fd: RawFd, limit: Duration) {
    let mut poll = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one live `pollfd`.
    unsafe { libc::poll(&mut poll, 1, limit.as_millis().min(1000) as i32) };
}

/// A control message that carries one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    fd: RawFd,
}

impl Rights {
    const LEN: usize = size_of::<libc::cmsghdr>() + size_of::<RawFd>();

    /// Calls `transfer` with a message made of these bytes and this control message.
    fn with_message(
        &mut self,
        (start, len): (*mut u8, usize),
        transfer: impl FnOnce(&mut libc::msghdr) -> isize,
    ) -> io::Result<usize> {
        let mut data = libc::iovec { iov_base: start.cast(), iov_len: len };
        // SAFETY: zeros are a `msghdr`.
        let mut message: libc::msghdr = unsafe { mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (&mut data, 1);
        (message.msg_control, message.msg_controllen) =
            (ptr::from_mut(self).cast(), Self::LEN as _);
        check(transfer(&mut message)).map(|len| len as usize)
    }

    fn new(fd: RawFd) -> Self {
        // SAFETY: zeros are a `cmsghdr`.
        let mut header: libc::cmsghdr = unsafe { mem::zeroed() };
        (header.cmsg_level, header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        header.cmsg_len = Self::LEN as _;
        Self { header, fd }
    }
}

/// Sends a short message, perhaps with a descriptor. A closed socket is an error, not SIGPIPE.
pub fn send(socket: &UnixStream, bytes: &[u8], fd: Option<RawFd>) -> io::Result<()> {
    let send = |message: &mut libc::msghdr| {
        if fd.is_none() {
            message.msg_controllen = 0;
        }
        // SAFETY: the message points at live buffers, which are only read.
        unsafe { libc::sendmsg(socket.as_raw_fd(), message, libc::MSG_NOSIGNAL) }
    };
    let bytes = (bytes.as_ptr().cast_mut(), bytes.len());
    Rights::new(fd.unwrap_or(-1)).with_message(bytes, send).map(drop)
}

/// Receives what [`send`] sent: its length, and the descriptor unless none could be opened.
pub fn receive_file(socket: &UnixStream, bytes: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut rights = Rights::new(-1);
    // SAFETY: the message points at live, writable buffers.
    let receive =
        |m: &mut _| unsafe { libc::recvmsg(socket.as_raw_fd(), m, libc::MSG_CMSG_CLOEXEC) };
    let len = rights.with_message((bytes.as_mut_ptr(), bytes.len()), receive)?;
    let given = rights.header.cmsg_type == libc::SCM_RIGHTS && rights.fd >= 0;
    // SAFETY: the kernel has just made the descriptor for us.
    Ok((len, given.then(|| unsafe { OwnedFd::from_raw_fd(rights.fd) })))
}

/// Replaces mapped pages with a private copy, in one step.
///
/// # Safety
///
/// The range must be whole pages of one of our mappings, which no other thread is using.
pub unsafe fn make_private(start: *mut u8, len: usize) -> io::Result<()> {
    let copy = memmap2::MmapRaw::from(memmap2::MmapMut::map_anon(len)?);
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: both ranges are `len` long and ours, and the move keeps `start` mapped and unchanged.
    let moved = unsafe {
        ptr::copy_nonoverlapping(start, copy.as_mut_ptr(), len);
        libc::mremap(copy.as_mut_ptr().cast(), len, len, flags, start)
    };
    if moved == libc::MAP_FAILED {
        return Err(Error::last_os_error());
    }
    mem::forget(copy);
    Ok(())
}

/// The size of a page on this system.
pub fn page_size() -> usize {
    // SAFETY: always safe.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(PAGE)
}

/// The monotonic clock that all processes on the machine share.
pub fn now() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn timespec(time: Duration) -> libc::timespec {
    libc::timespec { tv_sec: time.as_secs() as i64, tv_nsec: time.subsec_nanos().into() }
}

pub fn futex_wake_all(word: &AtomicU32) {
    // SAFETY: the word is live.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}

/// Sleeps while the word has this value, for at most `limit`. May return early.
pub fn futex_wait(word: &AtomicU32, value: u32, limit: Duration) {
    let limit = timespec(limit);
    // SAFETY: the word and the timespec are live.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, &limit) };
}

/// As [`futex_wait`], until any of the words changes.
pub fn futex_wait_any(words: &[(&AtomicU32, u32)], limit: Duration) {
    /// `struct futex_waitv`: the value, the address, and the flag for 32 bits.
    #[repr(C)]
    struct Waiter(u64, u64, u32, u32);
    const MOST: usize = 128;
    const NAP: Duration = Duration::from_micros(200);
    static REFUSED: AtomicBool = AtomicBool::new(false);

    if (2..=MOST).contains(&words.len()) && !REFUSED.load(Relaxed) {
        let waiter =
            |&(word, value): &(&AtomicU32, u32)| Waiter(value.into(), word.as_ptr() as u64, 2, 0);
        let waiters: Vec<Waiter> = words.iter().map(waiter).collect();
        let (list, until) = (waiters.as_ptr(), timespec(now() + limit));
        // SAFETY: the list, the words in it and the timespec are live.
        let result = check(unsafe {
            libc::syscall(
                libc::SYS_futex_waitv,
                list,
                words.len(),
                0,
                &until,
                libc::CLOCK_MONOTONIC,
            )
        });
        match result.map_err(|error| error.raw_os_error()) {
            Ok(_) | Err(Some(libc::EAGAIN | libc::ETIMEDOUT | libc::EINTR)) => return,
            // Linux before 5.16, or a seccomp filter: watch one word and poll the others.
            Err(_) => REFUSED.store(true, Relaxed),
        }
    }
    let (word, value) = words[0];
    futex_wait(word, value, if words.len() == 1 { limit } else { limit.min(NAP) });
}
