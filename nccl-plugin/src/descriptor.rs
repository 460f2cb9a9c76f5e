//! NCCL's event descriptors, of any version, as one safe [`Event`].
//!
//! NCCL leaves padding and unused fields uninitialised, so a descriptor is never copied or
//! borrowed whole: each field that the event and version define is read on its own.

use std::ffi::{CStr, c_char, c_int};
use std::marker::PhantomData;

use collscope_profiler::{DType, OpKind};

use crate::handle::Handle;
use crate::names::{self, TypeByte};

// Event types, which are also the mask's bits.
pub(crate) const GROUP: u64 = 1 << 0;
pub(crate) const COLL: u64 = 1 << 1;
pub(crate) const P2P: u64 = 1 << 2;
pub(crate) const KERNEL_CH: u64 = 1 << 6;
pub(crate) const GROUP_API: u64 = 1 << 8;
pub(crate) const COLL_API: u64 = 1 << 9;
pub(crate) const P2P_API: u64 = 1 << 10;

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
    Call { group: Handle, dtype: TypeByte, stream: u64, captured: bool },
    /// One kernel launch, which carries one op or several.
    Launch,
    /// A collective is enqueued.
    Collective { task: Task, seq: u64, root: u32, algo: Text<'a>, protocol: Text<'a> },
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

/// One of NCCL's C strings, or null.
#[derive(Clone, Copy)]
pub(crate) struct Text<'a>(*const c_char, PhantomData<&'a CStr>);

impl<'a> Text<'a> {
    /// # Safety
    /// `string` is null, or a C string that lasts for `'a`.
    #[inline]
    pub unsafe fn new(string: *const c_char) -> Self {
        Self(string, PhantomData)
    }

    #[inline]
    pub fn address(self) -> usize {
        self.0.addr()
    }

    pub fn bytes(self) -> &'a [u8] {
        // SAFETY: as promised to `new`.
        if self.0.is_null() { &[] } else { unsafe { CStr::from_ptr(self.0) }.to_bytes() }
    }
}

/// The event's type; 0 if there is no descriptor.
///
/// # Safety
/// `raw` is null, or a descriptor of this version.
#[inline(always)]
pub(crate) unsafe fn kind<const VERSION: u8>(raw: *const Descriptor) -> u64 {
    if raw.is_null() {
        return 0;
    }
    // SAFETY: every descriptor begins with its type.
    unsafe { if VERSION == 4 { raw.cast::<u8>().read().into() } else { (*raw).kind } }
}

/// # Safety
/// `raw` is a descriptor of this version and type, whose strings last for `'a`.
#[inline(always)]
pub(crate) unsafe fn decode<'a, const VERSION: u8, const KIND: u64>(
    raw: *const Descriptor,
) -> Option<Event<'a>> {
    // SAFETY: each arm reads only fields that NCCL sets for that type of event in this version.
    unsafe {
        let body = raw.add(1);
        let call = |dtype, stream, captured: u8| Event::Call {
            group: (*raw).parent,
            dtype,
            stream,
            captured: captured != 0,
        };
        let task = |group: *const Handle, func, count, dtype, channels| Task {
            call: if VERSION == 4 { Handle::NULL } else { (*raw).parent },
            launch: if VERSION == 4 { (*raw).parent } else { group.read() },
            kind: names::kind(Text::new(func)),
            count,
            dtype: TypeByte::of(Text::new(dtype)).dtype(),
            channels,
        };
        match KIND {
            KERNEL_CH => {
                let e = body.cast::<KernelCh>();
                Some(Event::Channel { op: (*raw).parent, id: (*e).id, gpu_ns: (*e).gpu_ns })
            }
            GROUP => Some(Event::Launch),
            // NCCL wraps every call in a group of its own.
            GROUP_API => ((*body.cast::<GroupApi>()).depth > 1).then_some(Event::UserGroup),
            COLL_API => {
                let e = body.cast::<CollApi>();
                let dtype = match names::kind(Text::new((*e).func)) {
                    OpKind::AllGather | OpKind::Broadcast => TypeByte::of(Text::new((*e).dtype)),
                    _ => TypeByte::default(),
                };
                Some(call(dtype, (*e).stream, (*e).captured))
            }
            P2P_API => {
                let e = body.cast::<P2pApi>();
                Some(call(TypeByte::default(), (*e).stream, (*e).captured))
            }
            COLL => {
                let e = body.cast::<Coll>();
                let group = &raw const (*e).group;
                Some(Event::Collective {
                    task: task(group, (*e).func, (*e).count, (*e).dtype, (*e).channels),
                    seq: (*e).seq,
                    root: (*e).root,
                    algo: Text::new((*e).algo),
                    protocol: Text::new((*e).protocol),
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
