//! The process's one profiler.

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use collscope_profiler::Config;
use collscope_profiler::resident::{self, guarded};

use super::ffi::{self, UserData};

/// Levels of the log.
pub const COLLSCOPE_LOG_ERROR: i32 = 1;
pub const COLLSCOPE_LOG_WARNING: i32 = 2;
pub const COLLSCOPE_LOG_INFO: i32 = 3;

/// Takes one line of the log, on any thread.
pub type collscope_logger =
    Option<unsafe extern "C" fn(user: *mut c_void, level: i32, line: *const c_char)>;

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn collscope_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Starts the profiler with defaults of your own: a list of "key=value" that ends in null. The
/// environment and the settings file win over them. Any other call starts it without these.
///
/// Gives false, with the reason in `collscope_last_error`, for a bad setting, or if the process's
/// profiler was running already. Nothing has changed then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_start(settings: *const *const c_char) -> bool {
    let start = || {
        let mut defaults = Vec::new();
        // SAFETY: the list ends in null, and is read no further.
        let next = |at: usize| unsafe { ffi::text(*settings.as_ref().map(|_| settings.add(at))?) };
        for setting in (0..).map_while(next) {
            let (key, value) = ffi::or_last_error(
                setting.split_once('=').ok_or_else(|| format!("{setting:?}: expected key=value")),
            )?;
            ffi::or_last_error(Config::default().set(key, value))?;
            defaults.push((key.to_owned(), value.to_owned()));
        }
        let started = resident::start_with_defaults(&defaults).then_some(());
        ffi::or_last_error(started.ok_or("the process's profiler is running already"))
    };
    guarded(start).flatten().is_some()
}

/// Sends the log to a function in place of standard error. Only the first call in a process does,
/// and gives true. The function and `user` must last until the process has exited.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_set_logger(logger: collscope_logger, user: *mut c_void) -> bool {
    static LOGGER: OnceLock<(collscope_logger, UserData)> = OnceLock::new();
    fn sink(level: log::Level, line: &str) -> bool {
        let Some(&(Some(logger), user)) = LOGGER.get() else { return false };
        let level = match level {
            log::Level::Error => COLLSCOPE_LOG_ERROR,
            log::Level::Warn => COLLSCOPE_LOG_WARNING,
            _ => COLLSCOPE_LOG_INFO,
        };
        // SAFETY: the caller's own function, with its own pointer.
        unsafe { logger(user.get(), level, ffi::c_string(line).as_ptr()) };
        true
    }
    let is_first = logger.is_some() && LOGGER.set((logger, UserData(user))).is_ok();
    is_first && guarded(|| resident::add_log_sink(sink)).is_some()
}

/// Whether anything is recorded, which the `enable` setting decides.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_is_enabled() -> bool {
    guarded(|| resident::profiler().is_enabled()).unwrap_or(false)
}

/// The training step that the ops of all communicators belong to from now on.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_set_step(step: u64) {
    guarded(|| resident::profiler().set_step(step));
}

/// Changes a library's sampling weight from a count on, for its communicators that have no weight
/// of their own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_set_weight_from(
    library: *const c_char,
    weight: i64,
    from_count: u64,
) {
    // SAFETY: the header's rules.
    let Some(library) = (unsafe { ffi::text(library) }) else { return };
    guarded(|| resident::profiler().sampling().set_weight_from(&library, weight, from_count));
}

/// Nanoseconds on the profiler's monotonic clock, from an arbitrary start.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_now_ns() -> u64 {
    guarded(resident::now_ns).unwrap_or(0)
}

/// Hands the samples so far to the reporters, waiting two seconds for them at most, and brings the
/// files up to date.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_flush() {
    guarded(|| resident::profiler().flush());
}

/// Writes a dump of this process's record. Gives its path, which is valid until the thread's next
/// call, or null with the reason in `collscope_last_error`.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_dump() -> *const c_char {
    let path = || ffi::or_last_error(resident::profiler().dump());
    guarded(|| path().map(|path| ffi::until_next_call(&path.to_string_lossy())))
        .flatten()
        .unwrap_or_default()
}

/// Changes where dumps go, as the `dump_file` setting does. Gives false for a bad template, with
/// the reason in `collscope_last_error`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_set_dump_file(path_template: *const c_char) -> bool {
    // SAFETY: the header's rules.
    let template = unsafe { ffi::text(path_template) }.unwrap_or_default();
    guarded(|| ffi::or_last_error(resident::profiler().set_dump_file(&template)))
        .flatten()
        .is_some()
}
