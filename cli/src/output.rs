//! What every command shares: exit codes, standard output, and the log on standard error.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use collscope_model::text::printable;
use log::{Level, LevelFilter, Log, Metadata, Record};
use serde::Serialize;

/// How a command ended. A command that returns an error ends as `Unusable`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// Done, and no fault was found.
    Done = 0,
    /// A fault was found, the job failed, or a result was wrong.
    Fault = 1,
    /// The arguments, settings or input cannot be used.
    Unusable = 2,
    /// The input does not tell.
    CannotTell = 3,
}

/// Writes to standard output. A reader that has left, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Writes the fields of `body` as one JSON object, with the schema's version.
pub fn print_json(body: &impl Serialize) -> Result<()> {
    #[derive(Serialize)]
    struct Versioned<T> {
        schema: u32,
        #[serde(flatten)]
        body: T,
    }
    print(&(serde_json::to_string_pretty(&Versioned { schema: 1, body })? + "\n"))
}

/// Sends log messages to standard error.
pub fn log_to_stderr() {
    if log::set_logger(&Stderr).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record<'_>) {
        let label = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            _ => "",
        };
        let message = record.args().to_string();
        let lines: Vec<_> = message.lines().map(printable).collect();
        // One write, so that the lines of several ranks do not mix.
        let _ = io::stderr().write_all(format!("{label}{}\n", lines.join("\n")).as_bytes());
    }

    fn flush(&self) {}
}
