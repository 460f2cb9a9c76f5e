//! The exported symbols. Every call returns success and no panic leaves it.

use std::ffi::{c_char, c_int};
use std::sync::atomic::{AtomicI32, Ordering};

pub(crate) use collscope_profiler::resident::guarded;

use crate::comm::Identity;
use crate::descriptor::{self, Descriptor, Text};
use crate::handle::{Handle, Tag};
use crate::logger::{self, NcclLogger};
use crate::{handler, release, setup};

const SUCCESS: c_int = 0;
const KERNEL_CH_STOP: c_int = 22;

type InitV4 = unsafe extern "C" fn(
    *mut Handle,
    *mut c_int,
    *const c_char,
    u64,
    c_int,
    c_int,
    c_int,
    Option<NcclLogger>,
) -> c_int;

type InitV5 = unsafe extern "C" fn(
    *mut Handle,
    u64,
    *mut c_int,
    *const c_char,
    c_int,
    c_int,
    c_int,
    Option<NcclLogger>,
) -> c_int;

/// NCCL's `ncclProfiler_t`.
#[repr(C)]
struct Plugin<Init> {
    name: &'static [u8; 10],
    init: Init,
    start_event: unsafe extern "C" fn(Handle, *mut Handle, *const Descriptor) -> c_int,
    stop_event: extern "C" fn(Handle) -> c_int,
    record_event_state: unsafe extern "C" fn(Handle, c_int, *const u64) -> c_int,
    finalize: extern "C" fn(Handle) -> c_int,
}

const fn plugin<const VERSION: u8, Init>(init: Init) -> Plugin<Init> {
    let (name, start_event) = (b"collscope\0", start_event::<VERSION>);
    Plugin { name, init, start_event, stop_event, record_event_state, finalize }
}

#[unsafe(export_name = "ncclProfiler_v4")]
static V4: Plugin<InitV4> = plugin::<4, InitV4>(init_v4);
#[unsafe(export_name = "ncclProfiler_v5")]
static V5: Plugin<InitV5> = plugin::<5, InitV5>(init::<5>);
#[unsafe(export_name = "ncclProfiler_v6")]
static V6: Plugin<InitV5> = plugin::<6, InitV5>(init::<6>);

unsafe extern "C" fn init_v4(
    context: *mut Handle,
    mask: *mut c_int,
    name: *const c_char,
    id: u64,
    nodes: c_int,
    size: c_int,
    rank: c_int,
    log: Option<NcclLogger>,
) -> c_int {
    // SAFETY: the same arguments in another order.
    unsafe { init::<4>(context, id, mask, name, nodes, size, rank, log) }
}

/// Never fails: NCCL would release the library twice, and go on sending events.
unsafe extern "C" fn init<const VERSION: u8>(
    context: *mut Handle,
    id: u64,
    mask: *mut c_int,
    name: *const c_char,
    _nodes: c_int,
    size: c_int,
    rank: c_int,
    log: Option<NcclLogger>,
) -> c_int {
    if context.is_null() {
        return SUCCESS;
    }
    let opened = guarded(|| {
        logger::attach(log);
        let session = setup::session(id)?;
        let kernel_events = release::allow_kernel_events(VERSION, session.profiler.config());
        if !mask.is_null() {
            let wanted = descriptor::mask(kernel_events);
            // SAFETY: it points to NCCL's process-wide mask, which NCCL loads atomically.
            unsafe { AtomicI32::from_ptr(mask) }.store(wanted, Ordering::Relaxed);
        }
        // SAFETY: the name is null or a C string that lasts for this call.
        let name = String::from_utf8_lossy(unsafe { Text::new(name) }.bytes());
        handler::open(session, &Identity::new(id, rank, size, &name)?, kernel_events)
    });
    // SAFETY: NCCL passes the place where it keeps this communicator's context.
    unsafe { context.write(opened.flatten().unwrap_or(Handle::INERT)) };
    SUCCESS
}

/// The heavy events have a function each, so that the light ones do not pay for their stack
/// frames. Testing bits, unlike a `match`, needs no indirect jump.
unsafe extern "C" fn start_event<const VERSION: u8>(
    context: Handle,
    handle: *mut Handle,
    descriptor: *const Descriptor,
) -> c_int {
    if handle.is_null() {
        return SUCCESS;
    }
    // SAFETY: NCCL passes the place where it keeps this event's handle, and a descriptor of the
    // version that it chose, both valid for this call.
    unsafe {
        // NCCL does not clear the place between events.
        handle.write(Handle::NULL);
        let kind = descriptor::kind::<VERSION>(descriptor);
        macro_rules! dispatch {
            ($($kind:ident => $start:ident,)+) => {$(
                if kind & descriptor::$kind != 0 {
                    if kind == descriptor::$kind {
                        $start::<VERSION, { descriptor::$kind }>(context, handle, descriptor);
                    }
                    return SUCCESS;
                }
            )+};
        }
        dispatch! {
            KERNEL_CH => start_apart,
            GROUP_API => start,
            GROUP => start,
            COLL_API => start_apart,
            COLL => start_apart,
            P2P_API => start_apart,
            P2P => start_apart,
        }
    }
    SUCCESS
}

/// # Safety
/// As for `start_event`, and the descriptor is of type `KIND`.
#[inline(always)]
unsafe fn start<const VERSION: u8, const KIND: u64>(
    context: Handle,
    handle: *mut Handle,
    descriptor: *const Descriptor,
) {
    // SAFETY: as the caller promises.
    guarded(|| unsafe {
        handle.write(handler::start(context, descriptor::decode::<VERSION, KIND>(descriptor)?)?);
        Some(())
    });
}

/// # Safety
/// As for `start`.
#[inline(never)]
unsafe fn start_apart<const VERSION: u8, const KIND: u64>(
    context: Handle,
    handle: *mut Handle,
    descriptor: *const Descriptor,
) {
    // SAFETY: as the caller promises.
    unsafe { start::<VERSION, KIND>(context, handle, descriptor) }
}

extern "C" fn stop_event(handle: Handle) -> c_int {
    #[inline(never)]
    fn stop(handle: Handle) {
        guarded(|| handler::stop(handle));
    }
    if handler::awaits_stop(handle) {
        stop(handle);
    }
    SUCCESS
}

unsafe extern "C" fn record_event_state(handle: Handle, state: c_int, args: *const u64) -> c_int {
    if state == KERNEL_CH_STOP && handle.is(Tag::Channel) && !args.is_null() {
        // SAFETY: with this state the arguments are the GPU's time.
        let gpu_ns = unsafe { args.read() };
        guarded(|| handler::channel_ended(handle, gpu_ns));
    }
    SUCCESS
}

extern "C" fn finalize(context: Handle) -> c_int {
    guarded(|| handler::close(context));
    guarded(logger::detach);
    SUCCESS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_symbol_is_six_pointers() {
        assert_eq!([size_of_val(&V4), size_of_val(&V5), size_of_val(&V6)], [48; 3]);
    }

    #[test]
    fn a_panic_stays_inside_even_if_its_payload_panics_too() {
        struct Bomb;
        impl Drop for Bomb {
            fn drop(&mut self) {
                panic!("again");
            }
        }
        assert_eq!(guarded(|| -> u8 { std::panic::panic_any(Bomb) }), None);
        assert_eq!(guarded(|| 7), Some(7));
    }
}
