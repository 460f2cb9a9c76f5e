//! The arguments of an op, and the names in them.

use std::ffi::c_char;
use std::time::Duration;

use collscope_profiler::resident::{self, guarded};
use collscope_profiler::{CallSite, DType, Group, Label, Op, OpKind, ReduceOp};

use super::codes::{collscope_dtype, collscope_kind, collscope_reduction};
use super::comm::collscope_comm;
use super::ffi;

/// The name of an algorithm, or a tag. 0 is none.
pub type collscope_label = u16;
/// A place in the source. 0 is none.
pub type collscope_call_site = u16;

/// Flags of `collscope_op_args`. Its `op_count` is set.
pub const COLLSCOPE_OP_HAS_OP_COUNT: u16 = 1;
/// Its `stream` is set.
pub const COLLSCOPE_OP_HAS_STREAM: u16 = 2;
/// The op is traced whatever the sampling rule says.
pub const COLLSCOPE_OP_FORCE_TRACE: u16 = 4;
/// The op is local to this rank, or stands for a batch of transfers. It takes no place among the
/// communicator's collectives, and is compared with no other rank's op.
pub const COLLSCOPE_OP_UNMATCHED: u16 = 8;

/// Ops that are issued as one batch, as between `ncclGroupStart` and `ncclGroupEnd`.
pub struct collscope_group(Group);

/// What an op does.
#[repr(C)]
pub struct collscope_op_args {
    /// `sizeof(collscope_op_args)`.
    pub struct_size: u32,
    /// Any of the `COLLSCOPE_OP_` flags.
    pub flags: u16,
    pub kind: collscope_kind,
    pub dtype: collscope_dtype,
    /// Elements, not bytes.
    pub count: u64,
    /// The root or the peer, as a rank of the communicator. Read only for the kinds that have one.
    pub peer: u32,
    /// How long it may take, in place of the communicator's timeout.
    pub timeout_ms: u32,
    /// Each algorithm has statistics of its own.
    pub algo: collscope_label,
    /// What the op is for, such as "gradients".
    pub tag: collscope_label,
    pub call_site: collscope_call_site,
    /// Read only for the kinds that reduce.
    pub reduction: collscope_reduction,
    /// The library's own count, so that records match its logs. Sampling uses it too, unless the
    /// communicator has a counter.
    pub op_count: u64,
    /// The handle of the stream that it runs on.
    pub stream: u64,
    /// When it was issued, by `collscope_now_ns`, for an op that is reported after the fact.
    pub issued_at_ns: u64,
    /// For `COLLSCOPE_ALLTOALLV`: the elements sent to each rank of the communicator.
    pub send_counts: *const usize,
    /// Likewise, the elements received from each.
    pub recv_counts: *const usize,
    /// The batch that it is part of.
    pub group: *const collscope_group,
}

// GCC zeroes a larger struct with `rep stos`, which takes half as long as the whole op.
const _: () = assert!(size_of::<collscope_op_args>() <= 80);

/// Zero only if the field is. The caller has just zeroed the struct with stores that may split the
/// field, and one load across two stores would stall until both have reached the cache.
#[inline(always)]
fn set_bits<T>(field: &T) -> u32 {
    let halves = std::ptr::from_ref(field).cast::<u32>();
    // SAFETY: the fields given here are integers or pointers, of 4 or 8 bytes.
    (0..size_of::<T>() / 4).fold(0, |bits, at| bits | unsafe { halves.add(at).read_volatile() })
}

impl collscope_op_args {
    /// Whether [`common_op`](Self::common_op) covers it, unless it is an all-to-all-v.
    #[inline(always)]
    pub fn is_common(&self) -> bool {
        let flags = u32::from(self.flags & !COLLSCOPE_OP_HAS_OP_COUNT);
        flags | self.timeout_ms | set_bits(&self.issued_at_ns) | set_bits(&self.group) == 0
    }

    #[inline(always)]
    pub fn common_op(&self, kind: u8, comm: &collscope_comm) -> Op<'static> {
        let kind = OpKind::from_code(kind).unwrap_or(OpKind::Other);
        self.with_common(Op::new(kind, self.count as usize, self.dtype()), kind, comm)
    }

    #[inline(always)]
    fn dtype(&self) -> DType {
        DType::from_code(self.dtype).unwrap_or(DType::U8)
    }

    #[inline(always)]
    fn with_common<'a>(&self, op: Op<'a>, kind: OpKind, comm: &collscope_comm) -> Op<'a> {
        let mut op = op
            .algo(Label::from_number(self.algo))
            .tag(Label::from_number(self.tag))
            .call_site(CallSite::from_number(self.call_site));
        if let Some(reduction) = ReduceOp::from_code(self.reduction).filter(|_| kind.reduces()) {
            op = op.reduction(reduction);
        }
        if kind.has_root() || kind.is_p2p() {
            op = op.peer(self.peer);
        }
        if self.flags & COLLSCOPE_OP_HAS_OP_COUNT != 0 {
            op = op.op_count(self.op_count);
        }
        comm.sample_count().map_or(op, |count| op.sample_count(count))
    }

    /// # Safety
    /// Its pointers are null or valid, and the arrays have the communicator's size.
    pub unsafe fn op(&self, comm: &collscope_comm) -> (Op<'_>, Option<&Group>) {
        // SAFETY: the caller's promise.
        let (send, recv, group) = unsafe {
            let counts = |counts| ffi::items(counts, comm.size);
            (counts(self.send_counts), counts(self.recv_counts), self.group.as_ref())
        };
        let has_counts =
            self.kind == OpKind::AllToAllV.code() && !send.is_empty() && !recv.is_empty();
        let mut op = match has_counts {
            true => self.with_common(
                Op::all_to_all_v(send, recv, self.dtype()),
                OpKind::AllToAllV,
                comm,
            ),
            false => self.common_op(self.kind, comm),
        };
        let has = |flag: u16| self.flags & flag != 0;
        if has(COLLSCOPE_OP_HAS_STREAM) {
            op = op.stream(self.stream);
        }
        if has(COLLSCOPE_OP_FORCE_TRACE) {
            op = op.force_trace();
        }
        if has(COLLSCOPE_OP_UNMATCHED) {
            op = op.unmatched();
        }
        if self.timeout_ms != 0 {
            op = op.timeout(Duration::from_millis(self.timeout_ms.into()));
        }
        if self.issued_at_ns != 0 {
            op = op.issued_at(self.issued_at_ns);
        }
        (op, group.map(|group| &group.0))
    }
}

/// Interns `length` bytes of text for the life of the process. Equal texts give equal labels.
/// It takes a lock and a search, so keep the label if you can.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_label_new(
    text: *const c_char,
    length: usize,
) -> collscope_label {
    // SAFETY: the header's rules.
    let bytes = unsafe { ffi::items(text.cast::<u8>(), length) };
    guarded(|| Label::new(&String::from_utf8_lossy(bytes)).number()).unwrap_or(0)
}

/// Interns a place in the source. `function` may be null. Make each once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_call_site_new(
    file: *const c_char,
    line: u32,
    function: *const c_char,
) -> collscope_call_site {
    // SAFETY: the header's rules.
    let (file, function) = unsafe { (ffi::text(file), ffi::text(function)) };
    let site = |file: &str| match &function {
        Some(function) => CallSite::with_function(file, line, function),
        None => CallSite::new(file, line),
    };
    file.and_then(|file| guarded(|| site(&file).number())).unwrap_or(0)
}

/// Starts a batch. Its sends and receives share one sampling decision, and a diagnosis knows that
/// they run side by side. It may span communicators.
#[unsafe(no_mangle)]
pub extern "C" fn collscope_group_start() -> *mut collscope_group {
    let start = || Box::into_raw(Box::new(collscope_group(resident::profiler().group())));
    guarded(start).unwrap_or_default()
}

/// Ends a batch and frees it. Its ops go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collscope_group_end(group: *mut collscope_group) {
    // SAFETY: it came from `collscope_group_start`.
    guarded(|| (!group.is_null()).then(|| drop(unsafe { Box::from_raw(group) })));
}
