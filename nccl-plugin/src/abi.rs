//! The exported symbols. Every call returns success and no panic leaves it.

use std::ffi::{c_char, c_int};
use std::sync::atomic::AtomicI32;

use collscope_profiler::resident;
use collscope_profiler::resident::guarded;

use crate::comm::Identity;
use crate::descriptor::{self, Descriptor};
use crate::handle::{Handle, Tag};
use crate::interface::{InitArguments, InitV4, InitV5, NAME, Plugin};
use crate::logger::{self, NcclLogger};
use crate::release::{Mask, Release, Request};
use crate::text::Text;
use crate::{handler, links, second, setup};

const SUCCESS: c_int = 0;

// The states of events, other than the network's.
const KERNEL_CH_STOP: c_int = 22;
const GROUP_END_BEGINS: c_int = 24;
const KERNEL_PHASE_STOP: c_int = 31;

const fn plugin<const VERSION: u8, Init>(init: Init) -> Plugin<Init> {
    let (name, start_event) = (NAME.as_ptr(), start_event::<VERSION>);
    Plugin { name, init, start_event, stop_event, record_event_state, finalize }
}

#[unsafe(export_name = "ncclProfiler_v4")]
static V4: Plugin<InitV4> = plugin::<4, InitV4>(init_v4);
#[unsafe(export_name = "ncclProfiler_v5")]
static V5: Plugin<InitV5> = plugin::<5, InitV5>(init::<5>);
#[unsafe(export_name = "ncclProfiler_v6")]
static V6: Plugin<InitV5> = plugin::<6, InitV5>(init::<6>);
#[unsafe(export_name = "ncclProfiler_v7")]
static V7: Plugin<InitV5> = plugin::<7, InitV5>(init::<7>);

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
    nodes: c_int,
    size: c_int,
    rank: c_int,
    log: Option<NcclLogger>,
) -> c_int {
    if context.is_null() || mask.is_null() {
        return SUCCESS;
    }
    // SAFETY: it points to NCCL's process-wide mask, which NCCL loads atomically. It is used only
    // while a communicator is open, and so NCCL is loaded.
    let mask = Mask(unsafe { AtomicI32::from_ptr(mask) });
    let opened = guarded(|| {
        logger::attach(log);
        let session = setup::session(id)?;
        let request = Request::new(Release::of_abi(VERSION), session.profiler.config());
        mask.set(request.mask | second::joint_mask());
        // SAFETY: the name is null or a C string that lasts for this call.
        let name = String::from_utf8_lossy(unsafe { Text::new(name) }.bytes());
        let opened = Identity::new(id, rank, size, &name)
            .and_then(|identity| handler::open(session, &identity, (request, mask)));
        Some((opened.unwrap_or(Handle::INERT), request.mask))
    });
    let ours = opened.flatten().unwrap_or((Handle::INERT, 0));
    let shared = guarded(|| {
        let second = resident::profiler().config().nccl_second_plugin.as_deref()?;
        let arguments = InitArguments { id, name, nodes, size, rank, log };
        // SAFETY: they are NCCL's.
        unsafe { second::open(second, VERSION, &arguments, ours, mask) }
    });
    // SAFETY: NCCL passes the place where it keeps this communicator's context.
    unsafe { context.write(shared.flatten().unwrap_or(ours.0)) };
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
        if !context.is(Tag::Context) {
            return start_shared::<VERSION>(context, handle, descriptor);
        }
        let kind = descriptor::kind::<VERSION>(descriptor);
        macro_rules! dispatch {
            ($($kind:ident => $start:ident,)+) => {$(
                if kind & descriptor::$kind != 0 {
                    if kind != descriptor::$kind {
                        return SUCCESS;
                    }
                    return $start::<VERSION, { descriptor::$kind }>(context, handle, descriptor);
                }
            )+};
        }
        dispatch! {
            PROXY_STEP => start,
            KERNEL_CH => start_apart,
            GROUP_API => start,
            GROUP => start,
            COLL_API => start_apart,
            COLL => start_apart,
            P2P_API => start_apart,
            P2P => start_apart,
            PROXY_OP => start_apart,
            KERNEL_PHASE => start_apart,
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
) -> c_int {
    // SAFETY: as the caller promises.
    guarded(|| unsafe {
        handle.write(handler::start(context, descriptor::decode::<VERSION, KIND>(descriptor)?)?);
        Some(())
    });
    SUCCESS
}

/// The functions that are kept apart have the C ABI so that a call of one is a jump.
///
/// # Safety
/// As for `start`.
#[inline(never)]
unsafe extern "C" fn start_apart<const VERSION: u8, const KIND: u64>(
    context: Handle,
    handle: *mut Handle,
    descriptor: *const Descriptor,
) -> c_int {
    // SAFETY: as the caller promises.
    unsafe { start::<VERSION, KIND>(context, handle, descriptor) }
}

/// # Safety
/// As for `start_event`.
#[inline(never)]
unsafe extern "C" fn start_shared<const VERSION: u8>(
    context: Handle,
    handle: *mut Handle,
    descriptor: *const Descriptor,
) -> c_int {
    if context.is(Tag::SharedContext) {
        // SAFETY: as the caller promises.
        guarded(|| unsafe {
            second::start::<VERSION>(context, descriptor, start_event::<VERSION>)
                .map(|h| handle.write(h))
        });
    }
    SUCCESS
}

/// Most stops say nothing new. An op's own only means that it is enqueued.
extern "C" fn stop_event(handle: Handle) -> c_int {
    #[inline(never)]
    extern "C" fn stop_apart(handle: Handle) -> c_int {
        if handle.is_pointer() || handle.is(Tag::Pair) {
            let ours = guarded(|| second::stop(handle)).flatten();
            return ours.filter(|&ours| ours != Handle::NULL).map_or(SUCCESS, |h| stop_event(h));
        }
        guarded(|| handler::stop(handle));
        SUCCESS
    }
    if handler::stop_if_quick(handle) { SUCCESS } else { stop_apart(handle) }
}

unsafe extern "C" fn record_event_state(handle: Handle, state: c_int, args: *const u64) -> c_int {
    // SAFETY: NCCL passes null or the arguments of this state.
    unsafe {
        if handle.is(Tag::LoneCall) {
            SUCCESS
        } else if handle.is(Tag::Channel) {
            channel_state(handle, state, args)
        } else if handle.is(Tag::ProxyStep) {
            guarded(|| links::step_state(handle, state, || argument(args)));
            SUCCESS
        } else {
            other_state(handle, state, args)
        }
    }
}

/// # Safety
/// `args` is null, or the arguments of a state that has a time or a size.
#[inline(always)]
unsafe fn argument(args: *const u64) -> u64 {
    // SAFETY: as the caller promises.
    unsafe { args.as_ref() }.map_or(0, |&argument| argument)
}

/// # Safety
/// As for `record_event_state`.
#[inline(never)]
unsafe extern "C" fn channel_state(channel: Handle, state: c_int, args: *const u64) -> c_int {
    if state == KERNEL_CH_STOP {
        // SAFETY: with this state the argument is the GPU's time.
        guarded(|| handler::channel_ended(channel, unsafe { argument(args) }));
    }
    SUCCESS
}

/// # Safety
/// As for `record_event_state`.
#[inline(never)]
unsafe extern "C" fn other_state(handle: Handle, state: c_int, args: *const u64) -> c_int {
    // SAFETY: as the caller promises, and a phase's stop has the GPU's time.
    guarded(|| unsafe {
        if handle.is(Tag::ProxyOp) {
            links::op_state(handle, state);
        } else if handle.is(Tag::UserGroup) && state == GROUP_END_BEGINS {
            handler::group_end_begins(handle);
        } else if handle.is(Tag::Phase) && state == KERNEL_PHASE_STOP {
            handler::phase_ended(handle, argument(args));
        } else if handle.is_pointer() || handle.is(Tag::Pair) {
            let ours = second::record_state(handle, state, args);
            ours.filter(|&ours| ours != Handle::NULL).map(|h| record_event_state(h, state, args));
        }
    });
    SUCCESS
}

extern "C" fn finalize(context: Handle) -> c_int {
    let shared = context.is(Tag::SharedContext).then(|| guarded(|| second::close(context))?);
    guarded(|| handler::close(shared.flatten().unwrap_or(context)));
    guarded(logger::detach);
    SUCCESS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_symbol_is_six_pointers() {
        assert_eq!([size_of_val(&V4), size_of_val(&V7)], [48; 2]);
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
