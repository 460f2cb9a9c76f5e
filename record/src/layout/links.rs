//! The counters of a process's network connections.

use std::sync::atomic::AtomicU64;

use collscope_model::job::LinkProgress;

use super::{Overlay, Wire};

/// What tells one end of a connection from all others in the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkKey {
    /// See [`LinkKey::short_id`].
    pub comm: u64,
    /// `rank | peer << 20 | channel << 40 | is_send << 48 | is_p2p << 49 | 1 << 63`.
    pub ends: u64,
}

impl LinkKey {
    const ALL_CHANNELS: u8 = u8::MAX;
    const RANK_MASK: u64 = (1 << 20) - 1;

    /// A communicator's id in 40 bits, which is all of it that reaches another rank's proxy thread.
    #[inline]
    pub fn short_id(id: u64) -> u64 {
        (id ^ id >> 40) & ((1 << 40) - 1)
    }

    /// `comm` is a [short id](Self::short_id).
    #[inline]
    pub fn new(comm: u64, rank: u32, peer: u32, channel: u8, is_send: bool, is_p2p: bool) -> Self {
        let [rank, peer] = [rank, peer].map(|rank| u64::from(rank) & Self::RANK_MASK);
        let flags = u64::from(is_send) | u64::from(is_p2p) << 1;
        Self { comm, ends: rank | peer << 20 | u64::from(channel) << 40 | flags << 48 | 1 << 63 }
    }

    /// The key of all that this rank sends to this peer.
    pub fn all_channels(self) -> Self {
        Self::new(self.comm, self.rank(), self.peer(), Self::ALL_CHANNELS, true, false)
    }

    /// The rank at this end.
    pub fn rank(self) -> u32 {
        (self.ends & Self::RANK_MASK) as u32
    }

    /// The rank at the other.
    pub fn peer(self) -> u32 {
        (self.ends >> 20 & Self::RANK_MASK) as u32
    }

    /// `None` for [all of them](Self::all_channels).
    pub fn channel(self) -> Option<u8> {
        Some((self.ends >> 40) as u8).filter(|&channel| channel != Self::ALL_CHANNELS)
    }

    /// Whether this is the sending end.
    pub fn is_send(self) -> bool {
        self.ends >> 48 & 1 != 0
    }

    /// Whether it carries sends and receives.
    pub fn is_p2p(self) -> bool {
        self.ends >> 49 & 1 != 0
    }
}

/// One end of a connection, in two cache lines. The fields are those of
/// [`Link`](collscope_model::job::Link).
#[repr(C)]
#[allow(missing_docs, reason = "the model explains them")]
pub struct LinkBlock {
    comm: AtomicU64,
    /// 0 while the block is unused.
    ends: AtomicU64,
    /// `steps | seq << 32 | 1 << 63`; 0 before the first op.
    op: AtomicU64,
    pub stages: [AtomicU64; 3],
    pub bytes: AtomicU64,
    pub timed_ops: AtomicU64,
    pub timed_steps: AtomicU64,
    pub timed_bytes: AtomicU64,
    pub wire_ns: AtomicU64,
    pub recent_rate: AtomicU64,
    /// For the writer's own use.
    pub scratch: [AtomicU64; 4],
}

// SAFETY: `repr(C)`, and atomic words alone.
unsafe impl Overlay for LinkBlock {}

impl LinkBlock {
    /// Whose it is, unless it is unused.
    #[inline]
    pub fn key(&self) -> Option<LinkKey> {
        let ends = self.ends.observe();
        (ends != 0).then(|| LinkKey { comm: self.comm.get(), ends })
    }

    /// Gives it to a connection, with all counts at 0.
    pub fn assign(&self, key: LinkKey) {
        self.ends.set(0);
        let counts = [&self.op, &self.bytes, &self.timed_ops, &self.timed_steps];
        let times = [&self.timed_bytes, &self.wire_ns, &self.recent_rate];
        let all = counts.into_iter().chain(times).chain(&self.stages).chain(&self.scratch);
        all.for_each(|word| word.publish(0));
        self.comm.set(key.comm);
        self.ends.publish(key.ends);
    }

    /// An op has reached the head of the connection.
    #[inline]
    pub fn begin_op(&self, seq: u16, steps: u32) {
        self.stages.iter().for_each(|stage| stage.set(0));
        self.op.publish(u64::from(steps) | u64::from(seq) << 32 | 1 << 63);
    }

    /// How far the latest op has got.
    pub fn progress(&self) -> Option<LinkProgress> {
        let op = self.op.observe();
        // From the last stage to the first, so that a live one never has more in a later stage.
        let [third, second, first] = [2, 1, 0].map(|stage| self.stages[stage].observe() as u32);
        let stages = [first, second, third];
        (op != 0).then_some(LinkProgress { seq: (op >> 32) as u16, steps: op as u32, stages })
    }
}

/// The section of links.
///
/// ```text
/// blocks in use | proxy ops that found no room | 14 reserved words | blocks
/// ```
#[derive(Clone, Copy)]
pub struct LinkTable<'a> {
    /// How many blocks have been given out.
    pub used: &'a AtomicU64,
    /// How often an op's connection found no block.
    pub left_out: &'a AtomicU64,
    /// All blocks.
    pub blocks: &'a [LinkBlock],
}

impl<'a> LinkTable<'a> {
    /// The size of a section with this many blocks.
    pub fn words(blocks: usize) -> usize {
        (blocks + 1) * LinkBlock::WORDS
    }

    /// `None` if the section is too short.
    pub fn new(body: &'a [AtomicU64]) -> Option<Self> {
        let (head, rest) = body.split_at_checked(LinkBlock::WORDS)?;
        let blocks = LinkBlock::array(rest, rest.len() / LinkBlock::WORDS)?;
        Some(Self { used: &head[0], left_out: &head[1], blocks })
    }
}
