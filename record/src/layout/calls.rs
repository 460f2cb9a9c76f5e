//! The call log: a [`Header`](super::Header), then entries until a zero word.
//!
//! An entry's first word is `kind | length << 8 | subject << 32`, with the length of the rest in
//! words. It is written last, so an entry is whole or absent. Times are ticks. Readers skip kinds
//! that they do not know, and words after those that they know.

use collscope_model::WorkResult;

/// What an entry is, with its subject and then its words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Entry {
    /// An op. Its shape; begin, start or error code, [`outcome`]; and if any is set, op count,
    /// step plus one, group.
    Op = 1,
    /// Arguments that ops share, numbered from 0. Its communicator's serial; thread, then the
    /// first five words of [`OpArgs`](super::OpArgs); then any sizes per peer, sent and received.
    Shape = 2,
    /// The next name, as in [`Names`](super::Names).
    Name = 3,
    /// Ticks and wall time.
    Anchor = 4,
    /// A communicator's creation. Its serial; time, thread, colour, key, its
    /// [`CommHeader`](super::CommHeader), then any members plus one.
    CommCreate = 5,
    /// A split in which this rank joined no part. The parent's serial; time, thread, key.
    SplitAway = 6,
    /// A communicator's destruction. Its serial; time, thread.
    CommDestroy = 7,
    /// A buffer's registration. The serial; time, thread, address, bytes.
    Register = 8,
    /// The end of a registration. The serial; time, thread, address.
    Deregister = 9,
    /// The start of a group. The group; time, thread.
    GroupStart = 10,
    /// The end of a group. The group; time, thread.
    GroupEnd = 11,
    /// A global rank given after creation. The serial; time, thread, rank.
    GlobalRank = 12,
}

/// The most words that may follow an entry's first.
pub const MAX_LENGTH: usize = (1 << 24) - 1;

impl Entry {
    /// An entry's first word.
    #[inline]
    pub fn prefix(self, length: usize, subject: u32) -> u64 {
        self as u64 | (length as u64) << 8 | u64::from(subject) << 32
    }

    /// The kind, if known, the length and the subject in a first word.
    pub fn parse(prefix: u64) -> (Option<Self>, usize, u32) {
        use Entry::*;
        #[rustfmt::skip]
        const ALL: [Entry; 12] = [
            Op, Shape, Name, Anchor, CommCreate, SplitAway, CommDestroy, Register, Deregister,
            GroupStart, GroupEnd, GlobalRank,
        ];
        let kind = ALL.get(usize::from(prefix as u8).wrapping_sub(1)).copied();
        (kind, (prefix >> 8) as usize & MAX_LENGTH, (prefix >> 32) as u32)
    }
}

/// How an op ended: `result + 1 | completed << 8 | observed << 9 | ticks since begin << 10`.
/// The word is 0 until then. An op that did not complete has its error code in place of its start,
/// and is `observed` if it was refused.
#[inline]
pub fn outcome(result: WorkResult, completed: bool, observed: bool, ticks: u64) -> u64 {
    let flags = u64::from(completed) << 8 | u64::from(observed) << 9;
    (u64::from(result.code()) + 1) | flags | ticks.min(u64::MAX >> 10) << 10
}

/// The arguments of [`outcome`] again, unless the op has not ended.
pub fn parse_outcome(word: u64) -> Option<(WorkResult, bool, bool, u64)> {
    let result = WorkResult::from_code((word as u8).checked_sub(1)?);
    Some((
        result.unwrap_or(WorkResult::Unknown),
        word & 1 << 8 != 0,
        word & 1 << 9 != 0,
        word >> 10,
    ))
}
