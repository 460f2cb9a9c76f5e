//! What NCCL holds in place of pointers.
//!
//! NCCL uses a parent after its stop, on other threads, and for as long as a graph lives. So a
//! handle is an integer that either says all there is to say, or names a table entry by a number
//! that is not used again. A stale handle finds nothing, and none has to be freed.
//!
//! ```text
//! tag: 4 bits | cell: 12 | detail: 8 | number: 40
//! ```
//!
//! An op's handle may reach the proxy thread of another process, so it carries all that network
//! events need to know of the op:
//!
//! ```text
//! detail: traced: 1 | phased: 1 | channel: 6      number: is p2p: 1 | seq: 15 | serial: 24
//! ```

use collscope_model::job::LinkProgress;

use crate::kernel::CHANNELS;
use crate::names::TypeByte;

/// How many communicators can be open at once.
pub(crate) const CELLS: usize = 1 << 12;
/// Numbers count up and wrap to this mask.
const NUMBER_MASK: u64 = (1 << 40) - 1;
/// The same for the serial numbers of ops.
pub(crate) const SERIAL_MASK: u64 = (1 << 24) - 1;

const TRACED: u64 = 1 << 47;
const PHASED: u64 = 1 << 46;
const CHANNEL_MASK: u64 = (CHANNELS as u64 - 1) << 40;
const P2P: u64 = 1 << 39;
const SEQ_MASK: u64 = LinkProgress::SEQ_MODULUS as u64 - 1;

const OP_TO_CHANNEL: u64 = (Tag::Op as u64 ^ Tag::Channel as u64) << 60;

/// An opaque pointer, to NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub(crate) struct Handle(u64);

/// What a handle stands for. A real pointer has tag 0, which is none of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tag {
    /// A communicator. The detail is its cell's generation, and the number its short id.
    Context = 1,
    /// The same, for a communicator that a second plugin follows too.
    SharedContext,
    /// A group that the application opened. The cell is that of its first call.
    UserGroup,
    /// The group that NCCL puts around a call outside any.
    LoneCall,
    /// A [`Call`].
    Call,
    /// A kernel launch.
    Launch,
    /// An op in flight, by its serial number.
    Op,
    /// One channel of that op. The detail is the channel's id.
    Channel,
    /// One phase of that op's kernel. The phase's id takes the channel's place.
    Phase,
    /// An op that found no room. The serial is that of its launch.
    Overflow,
    /// An op whose kernel is not followed.
    Unwatched,
    /// An op's share of one network connection: see `links`.
    ProxyOp,
    /// One step of that.
    ProxyStep,
    /// An event for which a second plugin has a handle too.
    Pair,
}

impl Handle {
    /// Tells NCCL to send no more of this event.
    pub const NULL: Self = Self(0);
    /// The context of a communicator that is not profiled.
    pub const INERT: Self = Self(1);

    #[inline(always)]
    pub fn new(tag: Tag, cell: usize, detail: u8, number: u64) -> Self {
        let cell = (cell % CELLS) as u64;
        Self((tag as u64) << 60 | cell << 48 | u64::from(detail) << 40 | number & NUMBER_MASK)
    }

    /// The handle of one of this op's channels.
    #[inline(always)]
    pub fn channel(self, id: u8) -> Self {
        Self(self.0 ^ OP_TO_CHANNEL | u64::from(id) << 40 & CHANNEL_MASK)
    }

    /// The handle of this channel's op.
    #[inline(always)]
    pub fn op(self) -> Self {
        Self((self.0 ^ OP_TO_CHANNEL) & !CHANNEL_MASK)
    }

    /// The same fields under another tag.
    #[inline(always)]
    pub fn with_tag(self, tag: Tag) -> Self {
        Self(self.0 << 4 >> 4 | (tag as u64) << 60)
    }

    /// An op's handle, with what its children need to know.
    pub fn describing(self, op: OpFacts) -> Self {
        let bit = |is_set, bit| if is_set { bit } else { 0 };
        let flags = bit(op.traced, TRACED) | bit(op.phased, PHASED) | bit(op.is_p2p, P2P);
        Self(self.0 | flags | (op.seq & SEQ_MASK) << 24)
    }

    /// What [`describing`](Self::describing) added.
    #[inline(always)]
    pub fn facts(self) -> OpFacts {
        let [traced, phased, is_p2p] = [TRACED, PHASED, P2P].map(|bit| self.0 & bit != 0);
        OpFacts { traced, phased, is_p2p, seq: self.0 >> 24 & SEQ_MASK }
    }

    /// Whether it has no tag, as a real pointer has not.
    #[inline(always)]
    pub fn is_pointer(self) -> bool {
        self.0 >> 60 == 0
    }

    #[inline(always)]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    #[inline(always)]
    pub fn bits(self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub fn is(self, tag: Tag) -> bool {
        self.0 >> 60 == tag as u64
    }

    #[inline(always)]
    pub fn cell(self) -> usize {
        (self.0 >> 48) as usize % CELLS
    }

    #[inline(always)]
    pub fn detail(self) -> u8 {
        (self.0 >> 40) as u8
    }

    #[inline(always)]
    pub fn number(self) -> u64 {
        self.0 & NUMBER_MASK
    }

    #[inline(always)]
    pub fn serial(self) -> u64 {
        self.0 & SERIAL_MASK
    }
}

/// What an op's handle says of it, where network events or kernel phases are asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OpFacts {
    pub traced: bool,
    /// The phases of its kernel are wanted.
    pub phased: bool,
    pub is_p2p: bool,
    pub seq: u64,
}

/// What only the application's call tells. All of it fits in the handle, so it is still there
/// when a graph replays the call hours later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Call {
    /// The number of the application's group; 0 outside one.
    pub group: u64,
    /// Only where NCCL replaces it with bytes.
    pub dtype: TypeByte,
    /// The stream's index in its communicator's cell; out of range if unknown.
    pub stream: u8,
    pub captured: bool,
}

impl Call {
    /// The usual call needs no handle, which spares NCCL its stop.
    #[inline(always)]
    pub fn pack(self) -> Handle {
        if self == Self::default() {
            return Handle::NULL;
        }
        let flags = usize::from(self.captured) << 8 | usize::from(self.stream);
        Handle::new(Tag::Call, flags, self.dtype.0, self.group)
    }

    #[inline(always)]
    pub fn unpack(handle: Handle) -> Self {
        if !handle.is(Tag::Call) {
            return Self::default();
        }
        let (dtype, flags) = (TypeByte(handle.detail()), handle.cell());
        Self { group: handle.number(), dtype, stream: flags as u8, captured: flags >> 8 != 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_field_spills_into_another() {
        let handle = Handle::new(Tag::Channel, CELLS - 1, 0, u64::MAX);
        assert!(handle.is(Tag::Channel));
        assert_eq!((handle.cell(), handle.detail(), handle.number()), (CELLS - 1, 0, NUMBER_MASK));
    }

    #[test]
    fn an_ops_facts_pass_through_its_channels() {
        let facts = OpFacts { traced: true, phased: false, is_p2p: true, seq: SEQ_MASK };
        let op = Handle::new(Tag::Op, 7, 0, SERIAL_MASK).describing(facts);
        assert_eq!((op.channel(255).op(), op.channel(255).facts()), (op, facts));
        assert_eq!((op.cell(), op.serial()), (7, SERIAL_MASK));
    }

    #[test]
    fn a_call_survives_in_its_handle_and_a_pointer_is_no_call() {
        let call = Call { group: 9, dtype: TypeByte(10), stream: 255, captured: true };
        assert_eq!(Call::unpack(call.pack()), call);
        assert_eq!(Call::unpack(Call::default().pack()), Call::default());
        assert_eq!(Call::unpack(Handle(&raw const call as u64)), Call::default());
    }
}
