//! What a traced op reports.

use std::sync::Arc;

use crate::{DType, OpKind, Phase, Timer, WorkResult};

/// The time that an op spent in one phase. Offsets are from the op's begin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PhaseTime {
    /// When the phase was first entered.
    pub start_ns: u64,
    /// When it was last left.
    pub end_ns: u64,
    /// The sum over all the times it was entered.
    pub total_ns: u64,
}

/// One traced op. Durations are nanoseconds on a monotonic clock.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// The library that owns the communicator.
    pub library: Arc<str>,
    /// The communicator's id.
    pub comm_id: u64,
    /// The communicator's name, if it has one.
    pub comm_name: Option<Arc<str>>,
    /// This rank's place in the communicator.
    pub rank: u32,
    /// This rank's number in the whole job, if the library or the launcher gave it.
    pub global_rank: Option<u32>,
    /// The communicator's device.
    pub device: Option<u32>,
    /// What the op did.
    pub kind: OpKind,
    /// The algorithm, if the library named one.
    pub algo: Option<Arc<str>>,
    /// The library's tag for the op.
    pub tag: Option<Arc<str>>,
    /// Where it was called, as `file:line`; for an address, as `file+0xoffset`.
    pub call_site: Option<Arc<str>>,
    /// The type of its elements.
    pub dtype: DType,
    /// Its element count: see [`OpKind`].
    pub count: u64,
    /// The peer of a send or receive, or the root of a rooted collective.
    pub peer: Option<u32>,
    /// The op's size: the bytes of its larger buffer.
    pub bytes: u64,
    /// The bytes of its input on this rank.
    pub bytes_sent: u64,
    /// The bytes of its output on this rank.
    pub bytes_received: u64,
    /// Its position among the communicator's collectives, or among the transfers with its peer
    /// in its direction.
    pub seq: u64,
    /// The library's own op count, else `seq`.
    pub op_count: u64,
    /// The count that the sampling rule saw: the supplied counter, else `op_count`.
    pub sample_count: u64,
    /// The training step, if one was set.
    pub step: Option<u64>,
    /// Traced on request although the rule did not choose it. Left out of the statistics.
    pub forced: bool,
    /// How it ended.
    pub result: WorkResult,
    /// What measured `running_ns`.
    pub timer: Timer,
    /// When it began, in nanoseconds since the Unix epoch.
    pub begin_unix_ns: u64,
    /// From begin until it started to run.
    pub queued_ns: u64,
    /// From then until it ended.
    pub running_ns: u64,
    phases: [Option<PhaseTime>; 3],
}

impl Sample {
    /// A sample with nothing measured, for readers to fill in.
    #[doc(hidden)]
    pub fn blank(library: Arc<str>, kind: OpKind) -> Self {
        Self {
            library,
            comm_id: 0,
            comm_name: None,
            rank: 0,
            global_rank: None,
            device: None,
            kind,
            algo: None,
            tag: None,
            call_site: None,
            dtype: DType::U8,
            count: 0,
            peer: None,
            bytes: 0,
            bytes_sent: 0,
            bytes_received: 0,
            seq: 0,
            op_count: 0,
            sample_count: 0,
            step: None,
            forced: false,
            result: WorkResult::Success,
            timer: Timer::Host,
            begin_unix_ns: 0,
            queued_ns: 0,
            running_ns: 0,
            phases: [None; 3],
        }
    }

    #[doc(hidden)]
    pub fn set_phase(&mut self, phase: Phase, start_ns: u64, end_ns: u64, total_ns: u64) {
        self.phases[phase as usize] = Some(PhaseTime { start_ns, end_ns, total_ns });
    }

    /// The time in a phase, or `None` if the op never entered it.
    pub fn phase(&self, phase: Phase) -> Option<PhaseTime> {
        self.phases[phase as usize]
    }

    /// From begin to end.
    pub fn total_ns(&self) -> u64 {
        self.queued_ns.saturating_add(self.running_ns)
    }

    /// From the end of the data phase to the end of the op.
    pub fn after_data_ns(&self) -> Option<u64> {
        let data = self.phase(Phase::Data)?;
        Some(self.total_ns().saturating_sub(data.end_ns))
    }
}
