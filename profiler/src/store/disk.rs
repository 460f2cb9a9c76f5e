//! Files that are safe to map and write.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::AtomicU64;

use memmap2::MmapRaw;
use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};
use rustix::mm;
use rustix::process::{Resource, getrlimit};

/// Creates a file under a name that nothing has, and the folders above it.
pub(crate) fn create(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    let file = File::options().read(true).write(true).create_new(true).open(path)?;
    // Where writes are copied, as on btrfs, reserved blocks protect only the first one.
    let _ = ioctl_getflags(&file).and_then(|flags| ioctl_setflags(&file, flags | IFlags::NOCOW));
    Ok(file)
}

/// Refuses a size above the process's limit, where the kernel would send a fatal signal.
pub(crate) fn check_size(words: usize) -> io::Result<()> {
    match getrlimit(Resource::Fsize).current.is_some_and(|limit| words as u64 * 8 > limit) {
        true => Err(rustix::io::Errno::FBIG.into()),
        false => Ok(()),
    }
}

/// Whether the process runs under `ulimit -v`.
pub(crate) fn addresses_are_limited() -> bool {
    getrlimit(Resource::As).current.is_some()
}

/// Gives these words of the file their blocks, so that a write to them cannot fail.
pub(crate) fn reserve(file: &File, words: std::ops::Range<usize>) -> io::Result<()> {
    check_size(words.end)?;
    let (start, length) = (words.start as i64 * 8, words.len() as i64 * 8);
    loop {
        // SAFETY: the call takes no pointers. Unlike the system call, it works on any file system.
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
/// The caller keeps the mapping for as long as they are used.
pub(crate) unsafe fn words_of(map: &MmapRaw) -> &'static [AtomicU64] {
    // SAFETY: a mapping is aligned and initialised; the rest is the caller's promise.
    unsafe { std::slice::from_raw_parts(map.as_ptr().cast(), map.len() / 8) }
}

/// Gives advice on the whole pages among these words. `DoneWith` is for file mappings only.
pub(crate) fn advise(words: &[AtomicU64], advice: Advice) {
    let (page, range) = (rustix::param::page_size(), words.as_ptr_range());
    let (start, end) = (range.start.addr().next_multiple_of(page), range.end.addr() / page * page);
    let advice = match advice {
        Advice::AboutToWrite => mm::Advice::LinuxPopulateWrite,
        Advice::DoneWith => mm::Advice::LinuxDontNeed,
        Advice::Sparse => mm::Advice::Random,
    };
    if start < end {
        let first = range.start.with_addr(start).cast_mut().cast();
        // SAFETY: no advice here changes what a shared file mapping reads as.
        let _ = unsafe { mm::madvise(first, end - start, advice) };
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Advice {
    /// Take all their faults in one call.
    AboutToWrite,
    /// Leave them to the page cache.
    DoneWith,
    /// Do not read ahead around a fault.
    Sparse,
}
