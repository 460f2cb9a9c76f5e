//! Calls that move no data.

use super::Time;

/// A call that moves no data.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// How many of the rank's ops came before it.
    pub ops_before: usize,
    /// When it was made.
    pub time: Option<Time>,
    /// The thread that made it.
    pub thread: Option<u64>,
    /// What it was.
    pub kind: EventKind,
}

/// What an [`Event`] was. `member` and `parent` index [`Rank::members`](super::Rank::members).
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "the fields are explained by their variants")]
pub enum EventKind {
    /// A communicator was created.
    CommCreate { member: u32 },
    /// A communicator was split. `color` is `None` when the rank joined no part, and `member` is
    /// the part where that is known.
    CommSplit { parent: u32, color: Option<i64>, key: i64, member: Option<u32> },
    /// A communicator was destroyed.
    CommDestroy { member: u32 },
    /// A buffer was registered.
    Register { member: u32, address: u64, bytes: u64 },
    /// A buffer's registration was dropped.
    Deregister { member: u32, address: u64 },
    /// A group began. Its ops carry the same `group`.
    GroupStart { group: u32 },
    /// A group ended.
    GroupEnd { group: u32 },
    /// A call that has no meaning here, by the source's name for it.
    Other { name: Box<str> },
}
