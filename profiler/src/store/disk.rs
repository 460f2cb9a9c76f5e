//! Files that are safe to map and write.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::AtomicU64;

use memmap2::MmapRaw;

/// Creates a file under a name that nothing has, and the folders above it.
pub(crate) fn create(path: &Path) -> io::Result<File> {
    const NO_COPY_ON_WRITE: libc::c_long = 0x0080_0000;
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    let file = File::options().read(true).write(true).create_new(true).open(path)?;
    // Where writes are copied, as on btrfs, reserved blocks protect only the first one.
    let mut flags: libc::c_long = 0;
    // SAFETY: both calls take a pointer to the flags; a file system without them refuses.
    unsafe {
        if libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETFLAGS, &mut flags) == 0 {
            libc::ioctl(file.as_raw_fd(), libc::FS_IOC_SETFLAGS, &(flags | NO_COPY_ON_WRITE));
        }
    }
    Ok(file)
}

/// Refuses a size above the process's limit, where the kernel would send a fatal signal.
pub(crate) fn check_size(words: usize) -> io::Result<()> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the call only writes to `limit`.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    match words as u64 * 8 > limit.rlim_cur {
        true => Err(io::Error::from_raw_os_error(libc::EFBIG)),
        false => Ok(()),
    }
}

/// Whether the process runs under `ulimit -v`.
pub(crate) fn addresses_are_limited() -> bool {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the call only writes to `limit`.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
    limit.rlim_cur != libc::RLIM_INFINITY
}

/// Gives these words of the file their blocks, so that a write to them cannot fail.
pub(crate) fn reserve(file: &File, words: std::ops::Range<usize>) -> io::Result<()> {
    check_size(words.end)?;
    let (start, length) = (words.start as i64 * 8, words.len() as i64 * 8);
    loop {
        // SAFETY: the call takes no pointers.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), start, length) } {
            0 => return Ok(()),
            libc::EINTR => {}
            code => return Err(io::Error::from_raw_os_error(code)),
        }
    }
}

/// The words of a mapping.
///
/// # Safety
/// The caller keeps the mapping for as long as they are used, and where a file backs it, touches
/// only words that were reserved.
pub(crate) unsafe fn words_of(map: &MmapRaw) -> &'static [AtomicU64] {
    // SAFETY: a mapping is aligned and initialised; the rest is the caller's promise.
    unsafe { std::slice::from_raw_parts(map.as_ptr().cast(), map.len() / 8) }
}

/// Gives advice on the whole pages among these words. `DoneWith` is for file mappings only.
pub(crate) fn advise(words: &[AtomicU64], advice: Advice) {
    // SAFETY: the call takes no pointers.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let range = words.as_ptr_range();
    let (start, end) = (range.start.addr().next_multiple_of(page), range.end.addr() / page * page);
    if start < end {
        // SAFETY: no advice here changes what a shared file mapping reads as.
        unsafe {
            libc::madvise(
                range.start.with_addr(start).cast_mut().cast(),
                end - start,
                advice as i32,
            )
        };
    }
}

#[derive(Clone, Copy)]
#[repr(i32)]
pub(crate) enum Advice {
    /// Take all their faults in one call.
    AboutToWrite = libc::MADV_POPULATE_WRITE,
    /// Leave them to the page cache.
    DoneWith = libc::MADV_DONTNEED,
    /// Do not read ahead around a fault.
    Sparse = libc::MADV_RANDOM,
}
