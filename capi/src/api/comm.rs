//! A communicator.

use std::ffi::{CString, c_char, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use collscope_profiler::resident::{self, guarded};
use collscope_profiler::{CommInfo, Communicator, CommunicatorBuilder, Failure};

use super::callbacks;
use super::codes::{collscope_result, result_code};
use super::ffi::{self, UserData};
use super::handles::Handles;

/// Flags of `collscope_comm_args`. Its `device` is set.
pub const COLLSCOPE_COMM_HAS_DEVICE: u32 = 1;
/// Its `global_rank` is set.
pub const COLLSCOPE_COMM_HAS_GLOBAL_RANK: u32 = 2;
/// Its `sampling_weight` is set.
pub const COLLSCOPE_COMM_HAS_SAMPLING_WEIGHT: u32 = 4;

/// One rank's part in a communicator. Any thread may use it.
pub struct collscope_comm {
    pub(super) inner: Communicator,
    pub(super) handles: Handles,
    pub(super) size: usize,
    pub(super) key: CommKey,
    counter: *const AtomicU64,
    failure_message: OnceLock<CString>,
}

/// What tells a communicator's samples from those of the others in the process.
#[derive(Clone)]
pub struct CommKey {
    library: String,
    id: u64,
    rank: u32,
}

impl CommKey {
    pub fn is(&self, library: &str, id: u64, rank: u32) -> bool {
        (self.id, self.rank) == (id, rank) && self.library == library
    }
}

/// A timeout or an error on a communicator.
#[repr(C)]
pub struct collscope_failure {
    /// `sizeof(collscope_failure)`.
    pub struct_size: u32,
    /// `COLLSCOPE_TIMEOUT` or `COLLSCOPE_COMM_ERROR`.
    pub result: collscope_result,
    /// The library's error code; 0 for a timeout that the watchdog found.
    pub code: i32,
    pub message: *const c_char,
}

/// What identifies a communicator, and its options.
#[repr(C)]
pub struct collscope_comm_args {
    /// `sizeof(collscope_comm_args)`.
    pub struct_size: u32,
    /// Any of the `COLLSCOPE_COMM_HAS_` flags.
    pub flags: u32,
    /// The library that owns it, such as "mccl". It selects the sampling weight.
    pub library: *const c_char,
    /// The same on all its ranks, and different from the library's other communicators in the job.
    pub id: u64,
    pub rank: u32,
    pub size: u32,
    /// A name for people, such as "dp".
    pub name: *const c_char,
    /// The ordinal of its device.
    pub device: u32,
    /// This rank's number in the whole job. Without it, the launcher's is used.
    pub global_rank: u32,
    /// The global rank of each of its `size` ranks, so that one that leaves no record can be named.
    pub members: *const u32,
    /// Its own sampling weight, in place of its library's.
    pub sampling_weight: i64,
    /// A counter to sample on in place of the op count. The library advances it, alike on all
    /// ranks. It is read atomically as each op begins, and must outlive the communicator.
    pub sample_counter: *const u64,
    /// How long an op may take, in place of the `timeout` setting.
    pub timeout_ms: u64,
    /// The communicator that it was split from, with the colour and the key.
    pub parent: *const collscope_comm,
    pub split_color: i64,
    pub split_key: i64,
    /// What the two callbacks get. Neither is called once `collscope_comm_destroy` has returned.
    pub user: *mut c_void,
    /// Called once, on a background thread, after the first failure has been dumped, unless
    /// `on_timeout` is `report`. It should release the ops that are stuck.
    pub on_abort:
        Option<unsafe extern "C" fn(user: *mut c_void, failure: *const collscope_failure)>,
    /// Asked by the watchdog every 50 ms, and must not block. Gives 0, or an asynchronous error's
    /// code. It may point `*message` to a text, which is copied at once.
    pub poll_errors:
        Option<unsafe extern "C" fn(user: *mut c_void, message: *mut *const c_char) -> i32>,
}

impl collscope_comm {
    #[inline(always)]
    pub(super) fn sample_count(&self) -> Option<u64> {
        // SAFETY: the counter outlives the communicator, as its field says.
        unsafe { self.counter.as_ref() }.map(|counter| counter.load(Relaxed))
    }
}

fn failure_for_c(failure: &Failure, message: &CString) -> collscope_failure {
    collscope_failure {
        struct_size: size_of::<collscope_failure>() as u32,
        result: result_code(failure.result()),
        code: failure.code(),
        message: message.as_ptr(),
    }
}

impl collscope_comm_args {
    fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// # Safety
    /// Its pointers are null or valid.
    unsafe fn info(&self, library: &str) -> CommInfo {
        // SAFETY: the caller's promise.
        let (name, members, parent) = unsafe {
            (
                ffi::text(self.name),
                ffi::items(self.members, self.size as usize),
                self.parent.as_ref(),
            )
        };
        let mut info = CommInfo::new(library, self.id, self.rank, self.size).members(members);
        if let Some(name) = name {
            info = info.name(&name);
        }
        if self.has(COLLSCOPE_COMM_HAS_DEVICE) {
            info = info.device(self.device);
        }
        if self.has(COLLSCOPE_COMM_HAS_GLOBAL_RANK) {
            info = info.global_rank(self.global_rank);
        }
        match parent {
            Some(parent) => info.split_from(&parent.inner, self.split_color, self.split_key),
            None => info,
        }
    }

    fn options(&self, mut builder: CommunicatorBuilder) -> CommunicatorBuilder {
        let user = UserData(self.user);
        if self.has(COLLSCOPE_COMM_HAS_SAMPLING_WEIGHT) {
            builder = builder.sampling_weight(self.sampling_weight);
        }
        if self.timeout_ms != 0 {
            builder = builder.timeout(Duration::from_millis(self.timeout_ms));
        }
        if let Some(abort) = self.on_abort {
            builder = builder.on_abort(move |failure| {
                let message = ffi::c_string(failure.message());
                // SAFETY: the caller's own function, with its own pointer.
                unsafe { abort(user.get(), &failure_for_c(failure, &message)) }
            });
        }
        if let Some(poll) = self.poll_errors {
            builder = builder.poll_errors(move || {
                let mut message = ptr::null();
                // SAFETY: likewise, and it leaves `message` null or a string.
                let (code, text) = unsafe { (poll(user.get(), &mut message), ffi::text(message)) };
                (code != 0).then(|| (code, text.unwrap_or_default().into_owned()))
            });
        }
        builder
    }
}

/// Runs a call on a communicator that may be null.
unsafe fn with<T: Default>(
    comm: *const collscope_comm,
    call: impl FnOnce(&Communicator) -> T,
) -> T {
    // SAFETY: the header's rules.
    unsafe { comm.as_ref() }.and_then(|comm| guarded(|| call(&comm.inner))).unwrap_or_default()
}

/// Starts a communicator's record, and the process's profiler if this is its first use.
///
/// Gives null if profiling is off or the arguments make no sense, and `collscope_last_error` says
/// which. There is no need to check, since every function takes null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_create(
    args: *const collscope_comm_args,
) -> *mut collscope_comm {
    let create = || {
        let profiler = resident::profiler();
        // SAFETY: the header's rules.
        let args = unsafe { ffi::read_struct(args, "collscope_comm_args") }?;
        // SAFETY: likewise.
        let library = unsafe { ffi::text(args.library) }.unwrap_or_default().into_owned();
        let refuse = |why: &str| {
            let message = format!("{library:?} communicator {:#x} is not recorded: {why}", args.id);
            profiler.is_enabled().then(|| log::warn!("{message}"));
            ffi::set_last_error(&message);
            None
        };
        let handles = match Handles::new(profiler.config().buffer_size) {
            _ if !profiler.is_enabled() => return refuse("profiling is off"),
            _ if library.is_empty() => return refuse("it names no library"),
            _ if args.rank >= args.size || args.size > 1 << 20 => {
                return refuse(&format!("it cannot have rank {} of {}", args.rank, args.size));
            }
            _ if !args.sample_counter.cast::<AtomicU64>().is_aligned() => {
                return refuse("its sample_counter is not aligned to 8 bytes");
            }
            None => return refuse("too many communicators are alive"),
            Some(handles) => handles,
        };
        // SAFETY: likewise.
        let inner = args.options(profiler.communicator(unsafe { args.info(&library) })).register();
        Some(Box::into_raw(Box::new(collscope_comm {
            inner,
            handles,
            size: args.size as usize,
            key: CommKey { library, id: args.id, rank: args.rank },
            counter: args.sample_counter.cast(),
            failure_message: OnceLock::new(),
        })))
    };
    guarded(create).flatten().unwrap_or_default()
}

/// Records the communicator's destruction and frees it. Its reporters get their last samples first.
/// Its ops may end later. No callback may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_destroy(comm: *mut collscope_comm) {
    if !comm.is_null() {
        guarded(|| callbacks::remove_those_of(comm));
        // SAFETY: it came from `collscope_comm_create`.
        guarded(|| drop(unsafe { Box::from_raw(comm) }));
    }
}

/// The training step that the communicator's ops belong to from now on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_set_step(comm: *const collscope_comm, step: u64) {
    // SAFETY: the header's rules.
    unsafe { with(comm, |comm| comm.set_step(step)) }
}

/// Traces every op from the next, whatever the sampling rule says, until it is turned off again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_set_force_trace(comm: *const collscope_comm, on: bool) {
    // SAFETY: the header's rules.
    unsafe { with(comm, |comm| comm.set_force_trace(on)) }
}

/// Changes the sampling weight from a count on. Give all ranks the same count, ahead of time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_set_weight_from(
    comm: *const collscope_comm,
    weight: i64,
    from_count: u64,
) {
    // SAFETY: the header's rules.
    unsafe { with(comm, |comm| comm.set_weight_from(weight, from_count)) }
}

/// Whether a collective that is sampled on this count would be traced now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_would_trace(
    comm: *const collscope_comm,
    count: u64,
) -> bool {
    // SAFETY: the header's rules.
    unsafe { with(comm, |comm| comm.would_trace(count)) }
}

/// The position that the communicator's next collective will have.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_next_seq(comm: *const collscope_comm) -> u64 {
    // SAFETY: the header's rules.
    unsafe { with(comm, Communicator::next_seq) }
}

/// Gives this rank's number in the whole job, where that is learnt late.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_set_global_rank(comm: *const collscope_comm, rank: u32) {
    // SAFETY: the header's rules.
    unsafe { with(comm, |comm| comm.set_global_rank(rank)) }
}

/// Reports an asynchronous error: every unfinished op gets `COLLSCOPE_COMM_ERROR`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_report_error(
    comm: *const collscope_comm,
    code: i32,
    message: *const c_char,
) {
    // SAFETY: the header's rules.
    unsafe { with(comm, |comm| comm.report_error(code, &ffi::text(message).unwrap_or_default())) }
}

/// Says whether the communicator has had a timeout or an error, and fills `failure`, which may be
/// null, with the first. The message lives as long as the communicator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_failure(
    comm: *const collscope_comm,
    failure: *mut collscope_failure,
) -> bool {
    let read = || {
        // SAFETY: the header's rules.
        let comm = unsafe { comm.as_ref() }?;
        let first = comm.inner.failure()?;
        let message = comm.failure_message.get_or_init(|| ffi::c_string(first.message()));
        // SAFETY: likewise.
        Some(unsafe {
            ffi::write_struct(failure, &failure_for_c(&first, message), "collscope_failure")
        })
    };
    guarded(read).flatten().is_some()
}

/// Calls `split`, during which the record shows that this rank waits in a split of the
/// communicator, and gives what it gives: 0 for success. With a null communicator it is called too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_splitting(
    comm: *const collscope_comm,
    split: Option<unsafe extern "C" fn(user: *mut c_void) -> i32>,
    user: *mut c_void,
) -> i32 {
    // SAFETY: the caller's own function, with its own pointer.
    let split = || split.map_or(0, |split| unsafe { split(user) });
    // SAFETY: the header's rules.
    let Some(comm) = (unsafe { comm.as_ref() }) else { return split() };
    let outcome = || Some(split()).filter(|&code| code != 0).map_or(Ok(()), Err);
    guarded(|| comm.inner.splitting(outcome).err()).flatten().unwrap_or(0)
}

/// Notes in the call log a split of the communicator in which this rank joined no part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_split_without_joining(
    comm: *const collscope_comm,
    key: i64,
) {
    // SAFETY: the header's rules.
    unsafe { with(comm, |comm| comm.split_without_joining(key)) }
}

/// Notes in the call log that a buffer was registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_buffer_registered(
    comm: *const collscope_comm,
    address: *const c_void,
    bytes: u64,
) {
    // SAFETY: the header's rules.
    unsafe { with(comm, |comm| comm.buffer_registered(address.addr() as u64, bytes)) }
}

/// Notes in the call log that a buffer's registration was dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_comm_buffer_deregistered(
    comm: *const collscope_comm,
    address: *const c_void,
) {
    // SAFETY: the header's rules.
    unsafe { with(comm, |comm| comm.buffer_deregistered(address.addr() as u64)) }
}
