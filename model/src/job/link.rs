//! Network connections between ranks, as NCCL's proxy threads saw them.

use super::CommId;

/// One end of a network connection.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    /// The communicator.
    pub comm: CommId,
    /// The rank at this end, as a rank of the communicator.
    pub rank: u32,
    /// The rank at the other end.
    pub peer: u32,
    /// This is the sending end.
    pub is_send: bool,
    /// It carries sends and receives, which have connections apart from the collectives'.
    pub is_p2p: bool,
    /// Its channel. `None` for all that the rank sends to the peer, with overlaps counted once.
    pub channel: Option<u8>,
    /// The global rank whose proxy thread and NIC moved the data, if it is another (NCCL's PXN).
    pub relay: Option<u32>,
    /// How far its latest op has got.
    pub progress: Option<LinkProgress>,
    /// What it has sent.
    pub traffic: Traffic,
}

/// How far one op has got on a connection. An op is moved in steps, which pass each stage in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkProgress {
    /// The op's `seq`, modulo [`LinkProgress::SEQ_MODULUS`].
    pub seq: u16,
    /// How many steps the op has.
    pub steps: u32,
    /// How many have reached each stage. For a sender: the GPU has made the data ready, the send is
    /// posted, it has completed. For a receiver: the receive is posted, the data has arrived, the
    /// GPU has consumed it.
    pub stages: [u32; 3],
}

impl LinkProgress {
    /// Only this much of an op's number travels with it to the proxy thread.
    pub const SEQ_MODULUS: u16 = 1 << 15;

    /// Whether all its steps have passed the last stage.
    pub fn is_complete(&self) -> bool {
        self.stages[2] >= self.steps
    }
}

/// What was sent over a connection. Only the large steps of sampled ops are timed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// All bytes. 0 where [`Link::channel`] is `None`.
    pub bytes: u64,
    /// The ops that were timed.
    pub timed_ops: u64,
    /// Their steps.
    pub timed_steps: u64,
    /// Their bytes.
    pub timed_bytes: u64,
    /// For how long any of those steps was posted and had not completed.
    pub wire_ns: u64,
    /// About the median rate of the recent timed ops, in bytes a second.
    pub recent_rate: u64,
}
