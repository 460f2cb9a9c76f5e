//! Sends the profiler's log to NCCL's.

use std::ffi::{CString, c_char, c_int, c_ulong};
use std::sync::Once;

use collscope_profiler::resident;
use log::Level;
use parking_lot::Mutex;

/// `ncclDebugLogger_t`: level, subsystems, file, line and a `printf` format.
pub(crate) type NcclLogger =
    unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

const WARN: c_int = 2;
const INFO: c_int = 3;
/// PROFILE, and INIT because that is among the subsystems that NCCL shows by default.
const SUBSYSTEMS: c_ulong = 0x4000 | 0x1;

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

/// NCCL's logger and how many communicators there are. After the last, NCCL may be unloaded.
static NCCL: resident::PerProcess<Mutex<(Option<NcclLogger>, usize)>> = resident::PerProcess::new();

/// Notes a new communicator.
pub(crate) fn attach(logger: Option<NcclLogger>) {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| resident::add_log_sink(to_nccl));
    let mut nccl = NCCL.get().lock();
    *nccl = (logger.or(nccl.0), nccl.1 + 1);
}

/// Notes that a communicator has gone.
pub(crate) fn detach() {
    let mut nccl = NCCL.get().lock();
    let left = nccl.1.saturating_sub(1);
    *nccl = (nccl.0.filter(|_| left > 0), left);
}

/// NCCL prints nothing unless `NCCL_DEBUG` asks for it, and the watchdog's report must be seen.
fn nccl_shows_warnings() -> bool {
    let level = std::env::var("NCCL_DEBUG").unwrap_or_default();
    ["warn", "info", "abort", "trace"].iter().any(|shown| level.eq_ignore_ascii_case(shown))
}

fn to_nccl(level: Level, line: &str) -> bool {
    let logger = NCCL.get().lock().0;
    let (Some(logger), Ok(line)) = (logger, CString::new(line.replace('\0', " "))) else {
        return false;
    };
    let (level, file) = (if level <= Level::Warn { WARN } else { INFO }, c"collscope".as_ptr());
    // SAFETY: NCCL's logger may be called on any thread, and the format takes exactly the one C
    // string that follows it.
    unsafe { logger(level, SUBSYSTEMS, file, 0, c"%s".as_ptr(), line.as_ptr()) };
    if level == WARN {
        // NCCL does not flush its log, and the process may be about to abort or be killed.
        // SAFETY: `stdout` is the C library's own stream.
        unsafe { libc::fflush(stdout) };
    }
    nccl_shows_warnings()
}
