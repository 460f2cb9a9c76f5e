//! One op in a rank's record.

use std::num::NonZeroU64;
use std::sync::Arc;

use crate::{DType, OpKind, Phase, ReduceOp, WorkResult};

/// A moment on one host's wall clock. Clocks of different hosts may be far apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Time(NonZeroU64);

impl Time {
    /// From nanoseconds since the Unix epoch; 0 means unknown.
    pub fn from_unix_ns(ns: u64) -> Option<Self> {
        NonZeroU64::new(ns).map(Self)
    }

    /// Nanoseconds since the Unix epoch.
    pub fn unix_ns(self) -> u64 {
        self.0.get()
    }

    /// Nanoseconds since an earlier moment, or 0 if that is later.
    pub fn since(self, earlier: Self) -> u64 {
        self.unix_ns().saturating_sub(earlier.unix_ns())
    }
}

/// One level of a call stack.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The function, where the source names it.
    pub function: Option<Arc<str>>,
    /// The source file. Without a line: the program or library, and the offset in it.
    pub file: Arc<str>,
    /// The line in it; 0 where the binary has no line table.
    pub line: u32,
}

impl Frame {
    /// Whether it is of PyTorch itself, or of what Python puts between PyTorch and its caller.
    fn is_torchs(&self) -> bool {
        const PARTS: [&str; 9] =
            ["distributed/", "nn/", "autograd/", "csrc/", "optim/", "utils/", "amp/", "cuda/", "_"];
        let in_torch = self.file.match_indices("torch/").any(|(at, name)| {
            let (before, rest) = (&self.file[..at], &self.file[at + name.len()..]);
            before.ends_with("-packages/")
                || (at == 0 || before.ends_with('/'))
                    && PARTS.iter().any(|part| rest.starts_with(part))
        });
        // C++ frames without symbols have no file.
        in_torch || self.file.ends_with("contextlib.py") || matches!(&*self.file, "" | "??")
    }

    /// `file:line`, or the file alone if the line is not known.
    pub fn place(&self) -> String {
        match self.line {
            0 => self.file.to_string(),
            line => format!("{}:{line}", self.file),
        }
    }
}

/// A return address in a program or shared library.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CodeAddress {
    /// The file's path on the rank's host.
    pub module: Arc<str>,
    /// The file's GNU build id in hex; empty if it has none.
    pub build_id: Arc<str>,
    /// The address, as it is in the file.
    pub offset: u64,
}

impl CodeAddress {
    /// What can be said of it without the file.
    pub fn frame(&self) -> Frame {
        let name = self.module.rsplit('/').next().unwrap_or_default();
        Frame { function: None, file: format!("{name}+{:#x}", self.offset).into(), line: 0 }
    }
}

/// The elements that an all-to-all sends to and receives from each rank of its communicator.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PeerCounts {
    /// Sent to each rank.
    pub send: Vec<u64>,
    /// Received from each rank.
    pub recv: Vec<u64>,
}

/// The tag that pairs a message with its receive, under MPI's rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MessageTag {
    /// A receive or probe that takes any tag, and has not been matched yet.
    Any,
    /// This tag.
    Is(u32),
}

/// What an op's [`seq`](OpRecord::seq) counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Numbering {
    /// Its communicator's collectives, or the transfers with its peer in its direction.
    #[default]
    InOrder,
    /// The starts of one persistent collective, which the collective with this `seq` set up.
    /// Different ones may start in any order, and no counter outlives their records.
    Persistent(u32),
    /// Nothing: no op of another rank has its number. It is local to the rank, a probe, a receive
    /// from any rank that has not been matched yet, or a cancelled transfer.
    Unmatched,
}

/// The arguments of an op. A job repeats the same few calls, so its records share them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    /// What it does.
    pub kind: OpKind,
    /// The source's own name for it, where that says more than `kind`.
    pub name: Option<Arc<str>>,
    /// Its element count: see [`OpKind`].
    pub count: Option<u64>,
    /// All the elements that this rank receives, where they may differ between ranks.
    pub recv_count: Option<u64>,
    /// Sizes per peer.
    pub peer_counts: Option<Box<PeerCounts>>,
    /// The type of its elements.
    pub dtype: Option<DType>,
    /// How it reduces.
    pub reduction: Option<ReduceOp>,
    /// The root of a rooted collective, or the peer of a send or receive, as a rank of the
    /// communicator. Under MPI's rules, a receive or probe without one takes any rank's message.
    pub peer: Option<u32>,
    /// The tag of a send, receive or probe under MPI's rules. Once a receive has completed, its
    /// peer, tag and count are those of the message; until then the count is the most it takes.
    pub message_tag: Option<MessageTag>,
    /// What its `seq` counts.
    pub numbering: Numbering,
    /// The call returned at once, and the program waits for the op later: see [`Wait`].
    /// Under MPI's rules such a collective never matches a blocking one.
    pub nonblocking: bool,
    /// Its count is this rank's own, and may differ from its peers', as in `MPI_Gatherv`.
    pub uneven: bool,
    /// The algorithm.
    pub algo: Option<Arc<str>>,
    /// The library's tag.
    pub tag: Option<Arc<str>>,
    /// Where it was called, innermost first.
    pub stack: Option<Arc<[Frame]>>,
    /// The address that `stack` stands for, where the source kept only that.
    pub return_address: Option<Arc<CodeAddress>>,
    /// The stream that it runs on.
    pub stream: Option<u64>,
    /// The thread that issued it.
    pub thread: Option<u64>,
    /// How long it was given.
    pub timeout_ms: Option<u64>,
}

impl Call {
    /// The name of the collective after which a rank issues nothing more: `MPI_Finalize`.
    pub const FINALIZE: &str = "finalize";
    /// The name of the collective that starts the library: `MPI_Init`.
    pub const INIT: &str = "init";

    /// A call of which only the kind is known.
    pub fn new(kind: OpKind) -> Self {
        Self {
            kind,
            name: None,
            count: None,
            recv_count: None,
            peer_counts: None,
            dtype: None,
            reduction: None,
            peer: None,
            message_tag: None,
            numbering: Numbering::InOrder,
            nonblocking: false,
            uneven: false,
            algo: None,
            tag: None,
            stack: None,
            return_address: None,
            stream: None,
            thread: None,
            timeout_ms: None,
        }
    }

    /// Its stack from the call site outwards. PyTorch's own frames are the same for any call, so the
    /// site is the first outside them, if there is one.
    pub fn frames(&self) -> &[Frame] {
        let stack = self.stack.as_deref().unwrap_or_default();
        let site = stack.iter().position(|frame| !frame.is_torchs());
        // With C++ frames, what lies inside the innermost of PyTorch's Python frames is PyTorch's too.
        let python = stack.iter().position(|frame| frame.file.ends_with(".py"));
        let in_python = python.and_then(|from| {
            let is_users = |frame: &Frame| frame.file.ends_with(".py") && !frame.is_torchs();
            stack[from]
                .is_torchs()
                .then(|| Some(from + stack[from..].iter().position(is_users)?))?
        });
        &stack[in_python.filter(|_| python > Some(0)).or(site).unwrap_or(0)..]
    }

    /// The name that its source gives it, if it is of no known kind.
    pub fn own_name(&self) -> Option<&str> {
        self.name.as_deref().filter(|_| self.kind == OpKind::Other)
    }

    /// Whether it starts or ends the library. Such a call is no part of a profile or a step.
    pub fn is_init_or_finalize(&self) -> bool {
        matches!(self.own_name(), Some(Self::INIT | Self::FINALIZE))
    }

    /// The bytes of its larger buffer on a communicator of this size.
    pub fn bytes(&self, ranks: u32) -> Option<u64> {
        match self.kind {
            OpKind::Barrier => Some(0),
            kind => Some(kind.bytes(self.count?, self.dtype?, ranks)),
        }
    }
}

/// How far an op got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OpState {
    /// It was issued; the source cannot tell whether it finished.
    Unknown,
    /// It is known to be unfinished. It may be running, or queued behind others.
    Pending,
    /// It is known to be running.
    Started,
    /// It has a result. With `Timeout` it is still unfinished, or was given up.
    Ended(WorkResult),
    /// It timed out, and then finished after all.
    Late,
    /// Every rank refused it for its arguments, and went on.
    Refused,
}

impl OpState {
    /// Whether the op is known to be over, with no rank left waiting in it.
    pub fn is_complete(self) -> bool {
        matches!(self, Self::Ended(WorkResult::Success) | Self::Late | Self::Refused)
    }

    /// Whether nobody said if the op finished.
    pub fn is_unreported(self) -> bool {
        matches!(self, Self::Unknown | Self::Ended(WorkResult::Unknown))
    }

    /// Whether the op timed out or ended with an error.
    pub fn has_failed(self) -> bool {
        matches!(self, Self::Ended(_)) && !self.is_complete() && !self.is_unreported()
    }
}

/// Whether the program waits for an unfinished op.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Wait {
    /// The source does not say, as with ops on a GPU's stream.
    #[default]
    Unstated,
    /// It is posted and nobody waits for it, which may go on for hours. It may well be complete.
    Posted,
    /// A thread is blocked until it completes. Where a thread has several such ops, as in
    /// `MPI_Waitall`, some of them may be complete already.
    Blocked,
    /// A thread is blocked in, or keeps polling, this op or a set of ops, of which any one would
    /// let it go on.
    AnyOf,
}

/// One op of one rank.
#[derive(Clone, Debug, PartialEq)]
pub struct OpRecord {
    /// Its arguments.
    pub call: Arc<Call>,
    /// Its communicator: an index into [`Rank::members`](super::Rank::members).
    pub member: u32,
    /// Its position, from 0: among the communicator's collectives, or for a send or receive among
    /// the transfers with that peer in that direction.
    /// See [`Member::p2p_seq_exact`](super::Member::p2p_seq_exact).
    pub seq: u64,
    /// The number that the source's own logs give it, where that is not `seq`.
    pub op_count: Option<u64>,
    /// Ops of one rank with the same group were issued as one batch. 0: in none.
    pub group: u32,
    /// The training step.
    pub step: Option<u32>,
    /// How far it got.
    pub state: OpState,
    /// Whether the program waits for it: since `started`, else since `begin`.
    pub wait: Wait,
    /// The innermost phase that it was in when last seen.
    pub phase: Option<Phase>,
    /// The rank of the communicator that it was last waiting for.
    pub waiting_on: Option<u32>,
    /// The library's error code; 0 for none.
    pub error_code: i32,
    /// When it was issued.
    pub begin: Option<Time>,
    /// When it started to run, where that is known apart from `begin`.
    pub started: Option<Time>,
    /// When it ended.
    pub end: Option<Time>,
    /// `end` is only when the host noticed, so no duration follows from it.
    pub end_observed: bool,
}

impl OpRecord {
    /// An op with no times, in no group.
    pub fn new(call: Arc<Call>, member: u32, seq: u64, state: OpState) -> Self {
        Self {
            call,
            member,
            seq,
            op_count: None,
            group: 0,
            step: None,
            state,
            wait: Wait::Unstated,
            phase: None,
            waiting_on: None,
            error_code: 0,
            begin: None,
            started: None,
            end: None,
            end_observed: false,
        }
    }

    /// How long it ran, if it completed and that was measured.
    pub fn running_ns(&self) -> Option<u64> {
        let measured = self.state.is_complete() && !self.end_observed;
        Some(self.end.filter(|_| measured)?.since(self.started.or(self.begin)?))
    }
}
