//! NCCL's event descriptors, of any version, as one safe [`Event`].
//!
//! NCCL leaves padding and unused fields uninitialised, so a descriptor is never copied or
//! borrowed whole: each field that the event and version define is read on its own.

use std::ffi::{CStr, c_char, c_int};

use collscope_profiler::{DType, OpKind};

use crate::handle::Handle;
use crate::names;

// Event types, which are also the mask's bits.
const GROUP: u64 = 1 << 0;
const COLL: u64 = 1 << 1;
const P2P: u64 = 1 << 2;
const KERNEL_CH: u64 = 1 << 6;
const GROUP_API: u64 = 1 << 8;
const COLL_API: u64 = 1 << 9;
const P2P_API: u64 = 1 << 10;

/// The events to ask for; their ancestors come unasked. Proxy events stay off: they are costly,
/// and can carry another process's context.
pub(crate) fn mask(kernel_events: bool) -> c_int {
    (COLL | P2P | if kernel_events { KERNEL_CH } else { 0 }) as c_int
}

/// An event that the plugin has a use for.
pub(crate) enum Event<'a> {
    /// The application has opened an `ncclGroupStart` of its own (from v5).
    UserGroup,
    /// The application's call, once even if a graph replays it (from v5).
    Call { group: Handle, dtype: Option<DType>, stream: u64, captured: bool },
    /// One kernel launch, which carries one op or several.
    Launch,
    /// A collective is enqueued.
    Collective { task: Task, seq: u64, root: u32, algo: &'a [u8], protocol: &'a [u8] },
    /// A send or receive is enqueued.
    Transfer { task: Task, peer: u32 },
    /// One channel of an op's kernel has started.
    Channel { op: Handle, id: u8, gpu_ns: u64 },
}

/// What collectives and transfers have in common.
pub(crate) struct Task {
    pub call: Handle,
    pub launch: Handle,
    pub kind: OpKind,
    pub count: usize,
    pub dtype: DType,
    /// How many channels NCCL announced; 0 if it did not say.
    pub channels: u8,
}

/// The head of `ncclProfilerEventDescr_t`. In v4 `kind` is one byte.
#[repr(C)]
pub(crate) struct Descriptor {
    kind: u64,
    parent: Handle,
    rank: c_int,
    body: [u64; 0],
}

#[repr(C)]
struct GroupApi {
    captured: u8,
    depth: c_int,
}

#[repr(C)]
struct CollApi {
    func: *const c_char,
    count: usize,
    dtype: *const c_char,
    root: c_int,
    stream: u64,
    captured: u8,
}

#[repr(C)]
struct P2pApi {
    func: *const c_char,
    count: usize,
    dtype: *const c_char,
    stream: u64,
    captured: u8,
}

#[repr(C)]
struct Coll {
    seq: u64,
    func: *const c_char,
    buffers: [usize; 2],
    count: usize,
    root: u32,
    dtype: *const c_char,
    channels: u8,
    warps: u8,
    algo: *const c_char,
    protocol: *const c_char,
    /// From v5.
    group: Handle,
}

#[repr(C)]
struct P2p {
    func: *const c_char,
    buffer: usize,
    dtype: *const c_char,
    count: usize,
    peer: u32,
    /// Uninitialised when a newer NCCL speaks v4.
    channels: u8,
    /// From v5.
    group: Handle,
}

#[repr(C)]
struct KernelCh {
    id: u8,
    gpu_ns: u64,
}

/// The bytes of a C string; none for a null pointer.
///
/// # Safety
/// `string` is null, or a C string that lasts for `'a`.
#[inline]
pub(crate) unsafe fn text<'a>(string: *const c_char) -> &'a [u8] {
    // SAFETY: as the caller promises.
    if string.is_null() { &[] } else { unsafe { CStr::from_ptr(string) }.to_bytes() }
}

/// # Safety
/// `raw` is null, or a descriptor of this version whose strings last for `'a`.
#[inline(always)]
pub(crate) unsafe fn decode<'a, const VERSION: u8>(raw: *const Descriptor) -> Option<Event<'a>> {
    if raw.is_null() {
        return None;
    }
    // SAFETY: each arm reads only fields that NCCL sets for that type of event in this version.
    unsafe {
        let kind = if VERSION == 4 { u64::from(raw.cast::<u8>().read()) } else { (*raw).kind };
        let body = raw.add(1);
        let call = |dtype, stream, captured: u8| Event::Call {
            group: (*raw).parent,
            dtype: names::dtype(text(dtype)),
            stream,
            captured: captured != 0,
        };
        let task = |group: *const Handle, func, count, dtype, channels| Task {
            call: if VERSION == 4 { Handle::NULL } else { (*raw).parent },
            launch: if VERSION == 4 { (*raw).parent } else { group.read() },
            kind: names::kind(text(func)),
            count,
            // NCCL has no name for ncclUint8.
            dtype: names::dtype(text(dtype)).unwrap_or(DType::U8),
            channels,
        };
        match kind {
            KERNEL_CH => {
                let e = body.cast::<KernelCh>();
                Some(Event::Channel { op: (*raw).parent, id: (*e).id, gpu_ns: (*e).gpu_ns })
            }
            GROUP => Some(Event::Launch),
            // NCCL wraps every call in a group of its own.
            GROUP_API => ((*body.cast::<GroupApi>()).depth > 1).then_some(Event::UserGroup),
            COLL_API => {
                let e = body.cast::<CollApi>();
                Some(call((*e).dtype, (*e).stream, (*e).captured))
            }
            P2P_API => {
                let e = body.cast::<P2pApi>();
                Some(call((*e).dtype, (*e).stream, (*e).captured))
            }
            COLL => {
                let e = body.cast::<Coll>();
                let group = &raw const (*e).group;
                Some(Event::Collective {
                    task: task(group, (*e).func, (*e).count, (*e).dtype, (*e).channels),
                    seq: (*e).seq,
                    root: (*e).root,
                    algo: text((*e).algo),
                    protocol: text((*e).protocol),
                })
            }
            P2P => {
                let e = body.cast::<P2p>();
                let channels = if VERSION == 4 { 0 } else { (*e).channels };
                let task = task(&raw const (*e).group, (*e).func, (*e).count, (*e).dtype, channels);
                Some(Event::Transfer { task, peer: (*e).peer })
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn fields_lie_where_nccl_puts_them() {
        macro_rules! offsets {
            ($body:ty: $($field:ident),+) => {
                [$(size_of::<Descriptor>() + offset_of!($body, $field)),+]
            };
        }
        assert_eq!(offset_of!(Descriptor, parent), 8);
        assert_eq!(offsets!(GroupApi: depth), [28]);
        assert_eq!(offsets!(CollApi: dtype, stream, captured), [40, 56, 64]);
        assert_eq!(offsets!(P2pApi: dtype, stream, captured), [40, 48, 56]);
        assert_eq!(
            offsets!(Coll: seq, func, count, root, dtype, channels, algo, protocol, group),
            [24, 32, 56, 64, 72, 80, 88, 96, 104]
        );
        assert_eq!(
            offsets!(P2p: func, dtype, count, peer, channels, group),
            [24, 40, 48, 56, 60, 64]
        );
        assert_eq!(offsets!(KernelCh: id, gpu_ns), [24, 32]);
    }
}
