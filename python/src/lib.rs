//! The part of `libcollscope.so` that the Python package calls: what must be fast, and what must
//! go on while another thread holds the GIL. `collscope/_native.py` describes each function.
//!
//! This crate has no Rust API.
//!
//! | Module | Job |
//! |---|---|
//! | `cpython` | The interpreter's C API, found at run time, so that one library serves every version |
//! | `call_sites` | The user's line behind an op |
//! | `groups` | PyTorch's process groups as communicators |
//! | `hooks` | PyTorch's hooks around each op of gloo's |
//! | `tensors` | How much data an op has |
//! | `ops` | gloo's ops, from their issue until they are seen to end |
//! | `work` | Whether a `Work` has completed, without the GIL |
//! | `stacks` | Python's stacks, without the GIL |

mod call_sites;
mod cpython;
mod groups;
mod hooks;
mod ops;
mod stacks;
mod tensors;
mod work;

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use collscope_profiler::{Label, Profiler, resident};
use parking_lot::Mutex;

use cpython::{Args, Object, Owned, function};

/// All that belongs to one process. Python is never called while one of its locks is held.
struct Session {
    profiler: &'static Profiler,
    groups: Mutex<groups::Groups>,
    ops: Mutex<ops::Ops>,
    call_sites: call_sites::CallSites,
    dtypes: tensors::DTypes,
    tag: Mutex<Option<Label>>,
}

static SESSION: AtomicPtr<Session> = AtomicPtr::new(std::ptr::null_mut());

fn session() -> Option<&'static Session> {
    // SAFETY: it is null or a leaked box, which is only ever shared.
    unsafe { SESSION.load(Acquire).as_ref() }
}

/// Gives a new dictionary of functions, or null if this interpreter lacks something.
///
/// # Safety
/// The calling thread holds the GIL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_python_functions() -> *mut Object {
    let functions = [
        function!(c"start", start),
        function!(c"forget", forget),
        function!(c"close", close),
        function!(c"set_step", set_step),
        function!(c"set_tag", set_tag),
        function!(c"note_exception", note_exception),
        function!(c"add_group", groups::add),
        function!(c"remove_group", groups::remove),
        function!(c"enter", groups::enter),
        function!(c"leave", groups::leave),
        function!(c"before_gloo", hooks::before_gloo),
        function!(c"post_hook", hooks::post_hook),
        function!(c"issued", ops::issued),
        function!(c"begin_barrier", ops::begin_barrier),
        function!(c"end_barrier", ops::end_barrier),
        function!(c"watch_waits", ops::watch_waits),
        function!(c"settle", ops::settle),
    ];
    let dictionary = resident::guarded(|| cpython::load().and_then(|()| cpython::dict(&functions)));
    dictionary.flatten().map_or(std::ptr::null_mut(), Owned::into_raw)
}

fn start(args: Args<'_>) -> Option<Owned> {
    let profiler = resident::for_unmodified_program("PyTorch", args.int(0)? as u64)?;
    let call_sites = call_sites::CallSites::new(args.get(1)?, args.int(2)? != 0)?;
    resident::keep_last_words(profiler);
    resident::set_interpreter_stacks(stacks::of_process_and_children);
    let (groups, ops, dtypes, tag) = Default::default();
    let session = Session { profiler, groups, ops, call_sites, dtypes, tag };
    SESSION.store(Box::leak(Box::new(session)), Release);
    let dir = profiler.config().dir.as_deref().map(|dir| dir.to_string_lossy());
    Owned::text(&dir.unwrap_or_default())
}

/// In a forked child, whose parent's threads may have held the locks.
fn forget(_: Args<'_>) -> Option<Owned> {
    SESSION.store(std::ptr::null_mut(), Release);
    None
}

fn close(_: Args<'_>) -> Option<Owned> {
    resident::close(session()?.profiler);
    None
}

fn set_step(args: Args<'_>) -> Option<Owned> {
    session()?.profiler.set_step(args.int(0)?.try_into().ok()?);
    None
}

fn set_tag(args: Args<'_>) -> Option<Owned> {
    let name = args.text(0)?;
    *session()?.tag.lock() = (!name.is_empty()).then(|| Label::new(&name));
    None
}

fn note_exception(args: Args<'_>) -> Option<Owned> {
    resident::note_exception(&args.text(0)?, &args.text(1)?, args.int(2)? as u32, &args.text(3)?);
    None
}
