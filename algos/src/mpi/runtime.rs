//! The process's MPI: starting it, ending it, and who may call it when.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use mpi::ffi;
use parking_lot::{Mutex, MutexGuard};

use crate::{Error, ErrorKind};

/// The process that must finalise MPI when it exits, or 0. A forked child must not.
static FINALIZER: AtomicU32 = AtomicU32::new(0);

/// Proof that MPI has been initialised.
pub(super) struct Runtime {
    threads: Threads,
    turn: Mutex<()>,
}

/// Which threads may call MPI.
#[derive(PartialEq)]
enum Threads {
    Main,
    OneAtATime,
    All,
}

impl Runtime {
    /// Initialises MPI, unless the application has.
    pub fn get() -> Result<&'static Self, Error> {
        static RUNTIME: OnceLock<Result<Runtime, Error>> = OnceLock::new();
        if is_finalized() {
            return Err(Error::new(ErrorKind::Unavailable, "MPI has been finalised"));
        }
        RUNTIME.get_or_init(Self::start).as_ref().map_err(Error::clone)
    }

    fn start() -> Result<Self, Error> {
        let (mut started, mut level) = (0, 0);
        // SAFETY: MPI is initialised at most once, every pointer is to a local or may be null, and
        // the shim's constants never change.
        let threads = unsafe {
            ffi::MPI_Initialized(&mut started);
            if started == 0 {
                let wanted = ffi::RSMPI_THREAD_MULTIPLE;
                let code = ffi::MPI_Init_thread(null_mut(), null_mut(), wanted, &mut level);
                check("start MPI", code)?;
                // Open MPI 4 raises a non-blocking collective's error on the world, whichever
                // communicator it was on.
                ffi::MPI_Comm_set_errhandler(ffi::RSMPI_COMM_WORLD, ffi::RSMPI_ERRORS_RETURN);
                finalize_at_exit();
            }
            ffi::MPI_Query_thread(&mut level);
            match level {
                _ if level == ffi::RSMPI_THREAD_MULTIPLE => Threads::All,
                _ if level == ffi::RSMPI_THREAD_SERIALIZED => Threads::OneAtATime,
                _ => Threads::Main,
            }
        };
        Ok(Self { threads, turn: Mutex::new(()) })
    }

    /// Lets this thread call MPI while the result lives.
    #[inline]
    pub fn enter(&self) -> Result<Option<MutexGuard<'_, ()>>, Error> {
        if self.threads == Threads::All {
            return Ok(None);
        }
        let mut is_main = 0;
        // SAFETY: any thread may ask this.
        unsafe { ffi::MPI_Is_thread_main(&mut is_main) };
        if self.threads == Threads::Main && is_main == 0 {
            return Err(needs_threads("a call on another thread than the one that started MPI"));
        }
        Ok(Some(self.turn.lock()))
    }

    /// Whether a thread of ours may call MPI behind the application's back.
    pub fn allows_threads(&self) -> Result<(), Error> {
        if self.threads == Threads::All {
            Ok(())
        } else {
            Err(needs_threads("an asynchronous call"))
        }
    }
}

#[cold]
fn needs_threads(what: &str) -> Error {
    let message = format!("{what} needs MPI initialised with MPI_THREAD_MULTIPLE");
    Error::new(ErrorKind::Unsupported, message)
}

pub(super) fn is_finalized() -> bool {
    let mut finalized = 0;
    // SAFETY: any thread may ask this, at any time.
    unsafe { ffi::MPI_Finalized(&mut finalized) };
    finalized != 0
}

/// `MPI_Finalize` waits for every rank, so after a failure it would hang.
pub(super) fn forgo_finalize() {
    FINALIZER.store(0, Relaxed);
}

fn finalize_at_exit() {
    unsafe extern "C" {
        /// glibc's `atexit` with the exit status.
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn finalize(status: c_int, _: *mut c_void) {
        // A rank that fails should end now, so that the launcher ends the job.
        if status == 0 && FINALIZER.load(Relaxed) == std::process::id() && !is_finalized() {
            // SAFETY: we initialised MPI, and no call was given up.
            unsafe { ffi::MPI_Finalize() };
        }
    }
    FINALIZER.store(std::process::id(), Relaxed);
    // SAFETY: the function ignores its argument.
    unsafe { on_exit(finalize, null_mut()) };
}

/// MPI's return code as an error. `doing` completes "cannot ...".
#[inline]
pub(super) fn check(doing: &str, code: c_int) -> Result<(), Error> {
    if code == ffi::MPI_SUCCESS as c_int { Ok(()) } else { Err(describe(doing, code)) }
}

#[cold]
fn describe(doing: &str, code: c_int) -> Error {
    let mut text = [0 as c_char; ffi::MPI_MAX_ERROR_STRING as usize + 1];
    let (mut length, mut class) = (0, 0);
    // SAFETY: the buffer has the size that MPI asks for, and a zero after that.
    let text = unsafe {
        ffi::MPI_Error_string(code, text.as_mut_ptr(), &mut length);
        ffi::MPI_Error_class(code, &mut class);
        CStr::from_ptr(text.as_ptr()).to_string_lossy()
    };
    let too_long = class == ffi::MPI_ERR_TRUNCATE as c_int;
    let kind = if too_long { ErrorKind::Mismatch } else { ErrorKind::System };
    Error::new(kind, format!("cannot {doing}: {text}"))
}
