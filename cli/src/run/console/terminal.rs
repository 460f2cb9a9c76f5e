//! Pseudo-terminals.

use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{io, ptr};

/// Opens a pseudo-terminal that is set up as `real` is, but leaves newlines for `real` to translate.
/// Gives the end to read and the end to write.
pub fn open_like(real: &File) -> io::Result<(File, OwnedFd)> {
    let check = |status: i32| if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    let (mut reading, mut writing) = (0, 0);
    let mut modes = MaybeUninit::<libc::termios>::zeroed();
    // SAFETY: the pointers are to locals or null where that is allowed, and on success the two
    // descriptors are new.
    let (reading, writing) = unsafe {
        check(libc::tcgetattr(real.as_raw_fd(), modes.as_mut_ptr()))?;
        modes.assume_init_mut().c_oflag &= !libc::OPOST;
        let no_name = ptr::null_mut();
        check(libc::openpty(&mut reading, &mut writing, no_name, modes.as_ptr(), ptr::null()))?;
        (File::from_raw_fd(reading), OwnedFd::from_raw_fd(writing))
    };
    copy_size(real, &reading);
    // Unlike these, the copies are closed when a command starts.
    Ok((reading.try_clone()?, writing.try_clone()?))
}

pub fn copy_size(from: &File, to: &File) {
    let mut size = MaybeUninit::<libc::winsize>::zeroed();
    // SAFETY: both requests take a pointer to a `winsize`.
    unsafe {
        if libc::ioctl(from.as_raw_fd(), libc::TIOCGWINSZ, size.as_mut_ptr()) == 0 {
            libc::ioctl(to.as_raw_fd(), libc::TIOCSWINSZ, size.as_ptr());
        }
    }
}
