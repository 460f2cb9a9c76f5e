//! The profiler's own messages.

use std::fmt::Arguments;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use log::{Level, LevelFilter};
use rustix::io::retry_on_intr;

/// Logs through `log`. Without a logger, what matters goes to standard error: a timeout that
/// nobody hears of is the worst outcome.
pub(crate) fn say(level: Level, message: Arguments<'_>) {
    if log::max_level() != LevelFilter::Off {
        log::log!(target: "collscope", level, "{message}");
    } else {
        to_stderr(&format!("collscope: {message}\n"));
    }
}

/// Takes no lock, which a forked child could inherit held.
pub(crate) fn to_stderr(text: &str) {
    let mut rest = text.as_bytes();
    let write = |bytes| retry_on_intr(|| rustix::io::write(rustix::stdio::stderr(), bytes));
    while !rest.is_empty()
        && let Ok(written @ 1..) = write(rest)
    {
        rest = &rest[written..];
    }
}

/// For a trouble that gets one warning, however often it comes.
#[derive(Default)]
pub(crate) struct WarnOnce(AtomicBool);

impl WarnOnce {
    pub fn warn(&self, message: Arguments<'_>) {
        if !self.0.swap(true, Relaxed) {
            say(Level::Warn, message);
        }
    }
}

macro_rules! error {
    ($($arg:tt)*) => { $crate::say::say(log::Level::Error, format_args!($($arg)*)) };
}

macro_rules! warning {
    ($($arg:tt)*) => { $crate::say::say(log::Level::Warn, format_args!($($arg)*)) };
}

macro_rules! info {
    ($($arg:tt)*) => { $crate::say::say(log::Level::Info, format_args!($($arg)*)) };
}

pub(crate) use {error, info, warning};
