//! Sends the profiler's log to NCCL's.

use std::ffi::{CString, c_char, c_int, c_ulong};
use std::io::Write;
use std::sync::Once;

use log::{Level, LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;

/// `ncclDebugLogger_t`: level, subsystems, file, line and a `printf` format.
pub(crate) type NcclLogger =
    unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

const WARN: c_int = 2;
const INFO: c_int = 3;
/// PROFILE, and INIT because that is among the subsystems that NCCL shows by default.
const SUBSYSTEMS: c_ulong = 0x4000 | 0x1;

/// NCCL's logger and how many communicators there are. After the last, NCCL may be unloaded.
static NCCL: Mutex<(Option<NcclLogger>, usize)> = Mutex::new((None, 0));

/// Notes a new communicator.
pub(crate) fn attach(logger: Option<NcclLogger>) {
    static INSTALL: Once = Once::new();
    // The library has its own copies of `log` and `std`, so neither is the application's.
    INSTALL.call_once(|| {
        if log::set_logger(&Bridge).is_ok() {
            log::set_max_level(LevelFilter::Info);
        }
        std::panic::set_hook(Box::new(|panic| {
            static REPORT: Once = Once::new();
            REPORT.call_once(|| log::error!("a bug; the record may be incomplete: {panic}"));
        }));
    });
    let mut nccl = NCCL.lock();
    *nccl = (logger.or(nccl.0), nccl.1 + 1);
}

/// Notes that a communicator has gone.
pub(crate) fn detach() {
    let mut nccl = NCCL.lock();
    let left = nccl.1.saturating_sub(1);
    *nccl = (nccl.0.filter(|_| left > 0), left);
}

/// NCCL prints nothing unless `NCCL_DEBUG` asks for it, and the watchdog's report must be seen.
fn nccl_shows_warnings() -> bool {
    let level = std::env::var("NCCL_DEBUG").unwrap_or_default();
    ["warn", "info", "abort", "trace"].iter().any(|shown| level.eq_ignore_ascii_case(shown))
}

struct Bridge;

impl Log for Bridge {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Info
    }

    fn log(&self, record: &Record<'_>) {
        let warns = record.level() <= Level::Warn;
        let logger = NCCL.lock().0;
        let to_stderr = warns && (logger.is_none() || !nccl_shows_warnings());
        // NCCL cuts a message off at about 1,000 bytes, and a report has many lines.
        for line in record.args().to_string().lines() {
            let line = format!("collscope: {line}\n");
            if to_stderr {
                let _ = std::io::stderr().write_all(line.as_bytes());
            }
            if let Some(logger) = logger
                && let Ok(line) = CString::new(line.trim_end().replace('\0', " "))
            {
                let (level, file) = (if warns { WARN } else { INFO }, c"collscope".as_ptr());
                // SAFETY: NCCL's logger may be called on any thread, and the format takes exactly
                // the one C string that follows it.
                unsafe { logger(level, SUBSYSTEMS, file, 0, c"%s".as_ptr(), line.as_ptr()) };
            }
        }
    }

    fn flush(&self) {}
}
