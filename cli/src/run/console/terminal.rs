//! Pseudo-terminals.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes};

/// Opens a pseudo-terminal that is set up as `real` is, but leaves newlines for `real` to translate.
/// Gives the end to read and the end to write.
pub fn open_like(real: &File) -> io::Result<(File, OwnedFd)> {
    let mut modes = termios::tcgetattr(real)?;
    modes.output_modes.remove(OutputModes::OPOST);
    let reading = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    pty::unlockpt(&reading)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let writing = rustix::fs::open(pty::ptsname(&reading, Vec::new())?, flags, Mode::empty())?;
    termios::tcsetattr(&writing, OptionalActions::Now, &modes)?;
    let reading = File::from(reading);
    copy_size(real, &reading);
    Ok((reading, writing))
}

pub fn copy_size(from: &File, to: &File) {
    let _ = termios::tcgetwinsize(from).and_then(|size| termios::tcsetwinsize(to, size));
}
