//! The shared library's logger and panic hook.

use std::sync::{Once, OnceLock};

use log::{Level, LevelFilter, Log, Metadata, Record};

/// Takes one line of the log, which starts with `collscope: `, and says whether a user will see it.
pub type LogSink = fn(Level, &str) -> bool;

/// One for each way in. They are read without a lock, which a forked child could inherit held.
static SINKS: [OnceLock<LogSink>; 4] = [const { OnceLock::new() }; 4];

/// Sends the log to a sink from now on. A way in calls this once. Warnings that no sink shows go
/// to standard error.
pub fn add_log_sink(sink: LogSink) {
    install();
    let _ = SINKS.iter().find(|place| place.set(sink).is_ok());
}

pub(super) fn install() {
    static INSTALL: Once = Once::new();
    let _no_fork = crate::process::delay_forks();
    INSTALL.call_once(|| {
        if log::set_logger(&Logger).is_ok() {
            log::set_max_level(LevelFilter::Info);
        }
        std::panic::set_hook(Box::new(|panic| {
            static REPORT: Once = Once::new();
            REPORT.call_once(|| log::error!("a bug; the record may be incomplete: {panic}"));
        }));
    });
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // What the crates that we depend on log is for their own developers.
        metadata.level() <= Level::Info && metadata.target().starts_with("collscope")
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        // NCCL cuts a message off at about 1,000 bytes, and a report has many lines.
        for line in record.args().to_string().lines() {
            let line = format!("collscope: {line}\n");
            let mut is_shown = false;
            for sink in SINKS.iter().filter_map(OnceLock::get) {
                is_shown |= sink(record.level(), line.trim_end());
            }
            if !is_shown && record.level() <= Level::Warn {
                crate::say::to_stderr(&line);
            }
        }
    }

    fn flush(&self) {}
}
