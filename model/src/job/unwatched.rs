//! Why a record has ops whose end is unknown.

use std::fmt;

/// Why the NCCL plugin could not see some of a communicator's ops end. The codes are stored in
/// files, and of two reasons the later one here is kept. It displays as the cause and the remedy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Unwatched {
    /// The process left right after its last ops.
    LeftAtOnce = 1,
    /// Some calls ran as kernels that NCCL does not report.
    UnreportedKernels,
    /// The `kernel_events` setting is false.
    KernelEventsOff,
    /// NCCL 2.27's kernel events can fail the job.
    KernelEventsUnsafe,
    /// NCCL does not count the kernels of broadcasts.
    Broadcast,
    /// NCCL did not count a send to the rank itself.
    SelfSend,
    /// NCCL did not count a replay of a graph.
    GraphReplay,
    /// An operator turned kernel events off.
    MaskChanged,
    /// An operator turned the ops' own events off, so the record lacks some ops.
    OpsMissed,
}

impl Unwatched {
    /// The reason with this code.
    pub fn from_code(code: u64) -> Option<Self> {
        let all = [
            Self::LeftAtOnce,
            Self::UnreportedKernels,
            Self::KernelEventsOff,
            Self::KernelEventsUnsafe,
            Self::Broadcast,
            Self::SelfSend,
            Self::GraphReplay,
            Self::MaskChanged,
            Self::OpsMissed,
        ];
        all.into_iter().find(|&reason| reason as u64 == code)
    }
}

impl fmt::Display for Unwatched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LeftAtOnce => {
                "a rank exited or destroyed its communicator before NCCL had reported the end of \
                 its last ops; if the job hung, let the hang last for longer"
            }
            Self::UnreportedKernels => {
                "NCCL does not report the end of copy-engine collectives, or of symmetric-memory \
                 kernels in a graph or before 2.31; set NCCL_WIN_ENABLE=0 to use ordinary kernels"
            }
            Self::KernelEventsOff => {
                "kernel_events is false, so no op is seen to end; set COLLSCOPE_KERNEL_EVENTS=true"
            }
            Self::KernelEventsUnsafe => {
                "kernel events can fail a job's sends and receives on NCCL 2.27, so they are off; \
                 use NCCL 2.28.3 or later, or set COLLSCOPE_KERNEL_EVENTS=true"
            }
            Self::Broadcast => {
                "a broadcast makes NCCL miscount its kernels; export NCCL_ALLGATHERV_ENABLE=0"
            }
            Self::SelfSend => {
                "NCCL before 2.31 miscounts its kernels after a send to the rank itself, as in an \
                 all-to-all, gather or scatter; use NCCL 2.31 or later"
            }
            Self::GraphReplay => {
                "NCCL before 2.31 miscounts its kernels when graph replays and other calls are \
                 mixed; use NCCL 2.31 or later"
            }
            Self::MaskChanged => {
                "NCCL's profiler mask was changed to leave out kernel events; keep KernelCh in it"
            }
            Self::OpsMissed => {
                "NCCL's profiler mask was changed, and some ops went unseen; keep Coll, P2p and \
                 KernelCh in it"
            }
        })
    }
}
