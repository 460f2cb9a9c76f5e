//! NCCL's event descriptors, of any version, as one safe [`Event`].
//!
//! NCCL leaves padding and unused fields uninitialised, so a descriptor is never
//! borrowed whole: each field that the event and version define is read on its own.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use collscope_profiler::{DType, OpKind};

use crate::handle::Handle;
use crate::links::ProxyOp;
use crate::names::{self, TypeByte};
use crate::open_call::Arguments;
use crate::text::Text;

// Event types, which are also the mask's bits.
pub(crate) const GROUP: u64 = 1 << 0;
pub(crate) const COLL: u64 = 1 << 1;
pub(crate) const P2P: u64 = 1 << 2;
pub(crate) const PROXY_OP: u64 = 1 << 3;
pub(crate) const PROXY_STEP: u64 = 1 << 4;
pub(crate) const PROXY_CTRL: u64 = 1 << 5;
pub(crate) const KERNEL_CH: u64 = 1 << 6;
const NET_PLUGIN: u64 = 1 << 7;
pub(crate) const GROUP_API: u64 = 1 << 8;
pub(crate) const COLL_API: u64 = 1 << 9;
pub(crate) const P2P_API: u64 = 1 << 10;
const COPY_ENGINE_COLL: u64 = 1 << 12;
const COPY_ENGINE: u64 = 7 << 12;
pub(crate) const KERNEL_PHASE: u64 = 1 << 15;

/// Whether NCCL sends events of this type under this mask. An event's ancestors come unasked.
pub(crate) fn is_sent(kind: u64, mask: u64) -> bool {
    const BELOW_TASK: u64 = PROXY_OP | PROXY_STEP | NET_PLUGIN | KERNEL_CH | KERNEL_PHASE;
    let descendants = match kind {
        GROUP_API => !PROXY_CTRL,
        COLL_API => COLL | BELOW_TASK | COPY_ENGINE,
        P2P_API => P2P | BELOW_TASK,
        GROUP => COLL | P2P | BELOW_TASK,
        COLL | P2P => BELOW_TASK,
        PROXY_OP => PROXY_STEP | NET_PLUGIN,
        PROXY_STEP => NET_PLUGIN,
        KERNEL_CH => KERNEL_PHASE,
        COPY_ENGINE_COLL => COPY_ENGINE,
        _ => 0,
    };
    mask & (kind | descendants) != 0
}

/// An event that the plugin has a use for.
pub(crate) enum Event<'a> {
    /// The application has entered NCCL, in an `ncclGroupStart` of its own or not (from v5).
    Entry { in_user_group: bool },
    /// The application's call, once even if a graph replays it (from v5).
    Call { group: Handle, arguments: Arguments, stream: u64 },
    /// One kernel launch, which carries one op or several.
    Launch,
    /// A collective is enqueued.
    Collective { task: Task, collective: Collective<'a> },
    /// A send or receive is enqueued.
    Transfer { task: Task, peer: u32 },
    /// One channel of an op's kernel has started.
    Channel { op: Handle, id: u8, gpu_ns: u64 },
    /// A phase of that channel began (v7).
    Phase { channel: Handle, id: u8, gpu_ns: u64 },
    /// A proxy thread has taken up an op's share of one network connection.
    ProxyOp(ProxyOp),
    /// One step of that begins.
    ProxyStep { proxy_op: Handle, step: u32 },
}

/// What only a collective has.
pub(crate) struct Collective<'a> {
    pub seq: u64,
    pub root: u32,
    pub algo: Text<'a>,
    pub protocol: Text<'a>,
    /// It runs as a symmetric-memory kernel (v7).
    pub symmetric: bool,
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
    /// The application's `userProfilerTag`; 0 for none (v7).
    pub user_tag: u64,
}

/// The head of `ncclProfilerEventDescr_t`. In v4 `kind` is one byte.
#[repr(C)]
pub(crate) struct Descriptor {
    kind: u64,
    parent: Handle,
    rank: u32,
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
    root: u32,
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
    /// From v7.
    variant: *const c_char,
    symmetric: u8,
    user_tag: u64,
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
    /// From v7.
    user_tag: u64,
}

#[repr(C)]
struct KernelCh {
    id: u8,
    gpu_ns: u64,
}

#[repr(C)]
struct KernelPhase {
    channel: u8,
    id: u8,
    name: *const c_char,
    gpu_ns: u64,
}

#[repr(C)]
struct Proxy {
    pid: u32,
    channel: u8,
    peer: u32,
    steps: u32,
    chunk: u32,
    is_send: c_int,
}

/// A descriptor's bytes, whose handles can be changed for one plugin or the other.
#[derive(Clone, Copy)]
pub(crate) struct DescriptorCopy([MaybeUninit<u64>; 17]);

impl DescriptorCopy {
    /// # Safety
    /// `raw` is a descriptor of this version.
    pub unsafe fn of<const VERSION: u8>(raw: *const Descriptor) -> Self {
        let words = match VERSION {
            4 => 13,
            5 | 6 => 14,
            _ => 17,
        };
        let mut copy = [MaybeUninit::new(0); 17];
        // SAFETY: that is the size of this version's descriptor.
        unsafe { std::ptr::copy_nonoverlapping(raw.cast(), copy.as_mut_ptr(), words) };
        Self(copy)
    }

    pub fn as_ptr(&self) -> *const Descriptor {
        self.0.as_ptr().cast()
    }

    pub fn parent(&mut self) -> &mut Handle {
        // SAFETY: every descriptor has one.
        unsafe { &mut (*self.0.as_mut_ptr().cast::<Descriptor>()).parent }
    }

    /// The launch of a task, which from v5 is not its parent.
    ///
    /// # Safety
    /// `kind` is its type, and its version is 5 or later.
    pub unsafe fn launch(&mut self, kind: u64) -> Option<&mut Handle> {
        // SAFETY: NCCL sets the field in these.
        unsafe {
            let body = self.0.as_mut_ptr().cast::<Descriptor>().add(1);
            match kind {
                COLL => Some(&mut (*body.cast::<Coll>()).group),
                P2P => Some(&mut (*body.cast::<P2p>()).group),
                _ => None,
            }
        }
    }

    /// Whether it is a call that is captured in a graph.
    ///
    /// # Safety
    /// `kind` is its type.
    pub unsafe fn is_captured_call(&self, kind: u64) -> bool {
        // SAFETY: NCCL sets the field in these.
        unsafe {
            let body = self.as_ptr().add(1);
            (kind == COLL_API && (*body.cast::<CollApi>()).captured != 0)
                || (kind == P2P_API && (*body.cast::<P2pApi>()).captured != 0)
        }
    }

    /// Whether it is a proxy op that another process issued.
    ///
    /// # Safety
    /// `kind` is its type.
    pub unsafe fn is_foreign(&self, kind: u64) -> bool {
        // SAFETY: NCCL sets the field in that.
        kind == PROXY_OP
            && unsafe { (*self.as_ptr().add(1).cast::<Proxy>()).pid } != std::process::id()
    }

    /// The number of a proxy step.
    ///
    /// # Safety
    /// `kind` is its type.
    pub unsafe fn step(&self, kind: u64) -> Option<u32> {
        // SAFETY: it is the only field of that.
        (kind == PROXY_STEP).then(|| unsafe { self.as_ptr().add(1).cast::<u32>().read() })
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
        let call = |func, count, dtype, root, stream, captured: u8| {
            let (kind, dtype) = (names::kind(Text::new(func)), TypeByte::of(Text::new(dtype)));
            let arguments = Arguments { kind, count, dtype, root, captured: captured != 0 };
            Event::Call { group: (*raw).parent, arguments, stream }
        };
        let task = |group: *const Handle, func, count, dtype, channels, user_tag| Task {
            call: if VERSION == 4 { Handle::NULL } else { (*raw).parent },
            launch: if VERSION == 4 { (*raw).parent } else { group.read() },
            kind: names::kind(Text::new(func)),
            count,
            dtype: TypeByte::of(Text::new(dtype)).dtype(),
            channels,
            user_tag,
        };
        match KIND {
            KERNEL_CH => {
                let e = body.cast::<KernelCh>();
                Some(Event::Channel { op: (*raw).parent, id: (*e).id, gpu_ns: (*e).gpu_ns })
            }
            KERNEL_PHASE => {
                let e = body.cast::<KernelPhase>();
                Some(Event::Phase { channel: (*raw).parent, id: (*e).id, gpu_ns: (*e).gpu_ns })
            }
            PROXY_OP => {
                let e = body.cast::<Proxy>();
                Some(Event::ProxyOp(ProxyOp {
                    op: (*raw).parent,
                    rank: (*raw).rank,
                    peer: (*e).peer,
                    channel: (*e).channel,
                    steps: (*e).steps,
                    is_send: (*e).is_send != 0,
                }))
            }
            PROXY_STEP => {
                Some(Event::ProxyStep { proxy_op: (*raw).parent, step: body.cast::<u32>().read() })
            }
            GROUP => Some(Event::Launch),
            // NCCL wraps every call in a group of its own.
            GROUP_API => Some(Event::Entry { in_user_group: (*body.cast::<GroupApi>()).depth > 1 }),
            COLL_API => {
                let e = body.cast::<CollApi>();
                Some(call((*e).func, (*e).count, (*e).dtype, (*e).root, (*e).stream, (*e).captured))
            }
            P2P_API => {
                let e = body.cast::<P2pApi>();
                Some(call((*e).func, (*e).count, (*e).dtype, 0, (*e).stream, (*e).captured))
            }
            COLL => {
                let e = body.cast::<Coll>();
                let group = &raw const (*e).group;
                let tag = if VERSION >= 7 { (*e).user_tag } else { 0 };
                let task = task(group, (*e).func, (*e).count, (*e).dtype, (*e).channels, tag);
                let collective = Collective {
                    seq: (*e).seq,
                    root: (*e).root,
                    algo: Text::new((*e).algo),
                    protocol: Text::new((*e).protocol),
                    symmetric: VERSION >= 7 && (*e).symmetric != 0,
                };
                Some(Event::Collective { task, collective })
            }
            P2P => {
                let e = body.cast::<P2p>();
                let channels = if VERSION == 4 { 0 } else { (*e).channels };
                let tag = if VERSION >= 7 { (*e).user_tag } else { 0 };
                let group = &raw const (*e).group;
                let task = task(group, (*e).func, (*e).count, (*e).dtype, channels, tag);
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
        assert_eq!(offsets!(Coll: variant, symmetric, user_tag), [112, 120, 128]);
        assert_eq!(offsets!(P2p: user_tag), [72]);
        assert_eq!(offsets!(KernelPhase: channel, id, name, gpu_ns), [24, 25, 32, 40]);
        assert_eq!(offsets!(Proxy: pid, channel, peer, steps, is_send), [24, 28, 32, 36, 44]);
    }
}
