//! The profiler's own messages.

use std::fmt::Arguments;
use std::io::Write;

use log::{Level, LevelFilter};

/// Logs through `log`. Without a logger, what matters goes to standard error: a timeout that
/// nobody hears of is the worst outcome.
pub(crate) fn say(level: Level, message: Arguments<'_>) {
    if log::max_level() != LevelFilter::Off {
        log::log!(target: "collscope", level, "{message}");
    } else {
        let _ = std::io::stderr().write_all(format!("collscope: {message}\n").as_bytes());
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
