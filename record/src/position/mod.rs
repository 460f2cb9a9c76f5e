//! A rank's position in one line of text, for jobs whose hosts share nothing but a log collector.
//!
//! ```text
//! collscope-position rank=3 state=trouble of=4 host=n1 pid=41 since=1798514634623000 at=1798514640100000
//!   comm=mccl:0x5eed place=3 size=4 name=dp issued=1207 op=allreduce seq=1206 is=timeout count=4096 ... end
//! ```
//!
//! It is a list of `key=value` words. Those after `comm=` describe that communicator, and those
//! after `op=` that op. Readers skip keys that they do not know, and lines that lack the `end`.
//! `docs/file-formats.md` lists the keys.

mod parse;
mod write;

use std::path::Path;

use collscope_model::WorkResult;
use collscope_model::job::{Comm, JobBuilder, OpState, Rank, Wait};

use crate::reader::{self, LoadOptions};

/// What every such line holds before its first word.
pub const MARKER: &str = "collscope-position";

/// Why a line was printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// An op has timed out or failed, on this rank or on one that shares its folder.
    Trouble,
    /// The rank has begun no op for as long as an op may take, so its peers may be waiting for it.
    Idle,
    /// Its process was killed or is frozen.
    Silent,
    /// Its process exited, and the job failed.
    Exited,
    /// It has gone on, so its earlier line no longer holds.
    Resumed,
}

const OCCASIONS: [(Occasion, &str); 5] = [
    (Occasion::Trouble, "trouble"),
    (Occasion::Idle, "idle"),
    (Occasion::Silent, "silent"),
    (Occasion::Exited, "exited"),
    (Occasion::Resumed, "resumed"),
];

const STATES: [(OpState, &str); 9] = [
    (OpState::Pending, "pending"),
    (OpState::Started, "started"),
    (OpState::Ended(WorkResult::Success), "done"),
    (OpState::Ended(WorkResult::Timeout), "timeout"),
    (OpState::Ended(WorkResult::CommError), "error"),
    (OpState::Ended(WorkResult::Unknown), "dropped"),
    (OpState::Late, "late"),
    (OpState::Refused, "refused"),
    (OpState::Unknown, "unknown"),
];

const WAITS: [(Wait, &str); 3] =
    [(Wait::Posted, "posted"), (Wait::Blocked, "blocked"), (Wait::AnyOf, "any")];

/// What one line says.
#[derive(Clone, Debug)]
pub struct Position {
    /// Why it was printed.
    pub occasion: Occasion,
    /// The run's id.
    pub run_id: Option<String>,
    /// How many ranks the job has.
    pub world_size: Option<u32>,
    /// The communicator of each of the rank's members, in their order.
    pub comms: Vec<Comm>,
    /// The rank. Its members' `comm` mean nothing until [`add_to`](Self::add_to).
    pub rank: Rank,
}

impl Position {
    /// Adds the rank to a job, whose communicators it shares by their ids.
    pub fn add_to(mut self, job: &mut JobBuilder) {
        self.world_size.into_iter().for_each(|size| job.set_world_size(size));
        self.run_id.iter().for_each(|id| job.set_run_id(id));
        for (member, comm) in self.rank.members.iter_mut().zip(&self.comms) {
            member.comm = job.join_comm(comm);
        }
        job.add_rank(self.rank);
    }
}

/// The line of each rank in one process's record.
pub fn lines_of(record: &Path, occasion: Occasion) -> Vec<String> {
    let options = LoadOptions { last_ops: Some(4), ..LoadOptions::default() };
    let mut job = JobBuilder::default();
    reader::load(&[record.to_owned()], &options, &mut job, &|_| {});
    let job = job.finish();
    let ranks = job.ranks().iter().filter(|rank| rank.identified && rank.damage.is_none());
    ranks.map(|rank| write::line(&job, rank, occasion)).collect()
}

#[cfg(test)]
mod tests;
