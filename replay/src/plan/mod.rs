//! From a job to a program for each rank. It reads no file and runs nothing.
//!
//! | Module | Question |
//! |---|---|
//! | `layout` | Who is in each communicator? |
//! | `meetings` | Which calls of different ranks belong together, and which lack a partner? |
//! | `terms` | What arguments do they use? |
//! | `order` | Where do the splits go, and does it all run? |
//! | `programs` | What does one rank do? |

mod layout;
mod meetings;
mod order;
mod programs;
mod terms;
#[cfg(test)]
mod tests;

use collscope_model::job::{CommId, EventKind};
use collscope_model::{Job, OpKind};

use crate::ledger::Ledger;
use layout::Layout;
use meetings::Meetings;
use order::Order;

/// The calls that will be replayed.
pub struct Schedule<'a> {
    job: &'a Job,
    layout: Layout,
    meetings: Meetings<'a>,
    order: Order,
    /// The communicators to rebuild.
    comms: Vec<CommId>,
    /// The ranks that take part, as indices into the job's. The replay numbers them from 0.
    ranks: Vec<usize>,
    /// Calls were dropped that would have mismatched or deadlocked.
    pub doubtful: bool,
}

impl<'a> Schedule<'a> {
    /// Unless it is to `keep_faults`, the schedule runs to its end whatever the job holds.
    pub fn new(job: &'a Job, keep_faults: bool, ledger: &mut Ledger) -> Self {
        let layout = Layout::new(job, ledger);
        let mut meetings = meetings::find(job, &layout, keep_faults, ledger);
        let mut doubtful = meetings.disagreed;
        let mut order = Order::new(job, &layout, true);
        if !order.rehearse(job, &meetings).1 {
            order = Order::new(job, &layout, false);
            let (met, through) = order.rehearse(job, &meetings);
            if !through && !keep_faults {
                drop_unmet(job, &mut meetings, &met, ledger);
                doubtful = true;
            }
        }

        let mut needed = vec![false; job.comms().len()];
        let used = meetings.terms.iter().map(|terms| terms.comm);
        let split =
            order.wishes.iter().flat_map(|wish| [wish.parent].into_iter().chain(wish.child));
        used.chain(split).for_each(|comm| needed[comm.0 as usize] = true);
        let comms = || layout.whole().filter(|(comm, _)| needed[comm.0 as usize]);
        let mut ranks: Vec<usize> = comms().flat_map(|(_, seats)| seats).map(|s| s.rank).collect();
        ranks.sort_unstable();
        ranks.dedup();
        let comms = comms().map(|(comm, _)| comm).collect();
        note_other_calls(job, ledger);
        Self { job, layout, meetings, order, comms, ranks, doubtful }
    }

    /// The source's number for each rank of the replay.
    pub fn ranks(&self) -> Vec<u32> {
        self.ranks.iter().map(|&rank| self.job.ranks()[rank].rank).collect()
    }

    /// The calls of the busiest rank.
    pub fn calls(&self) -> u64 {
        let calls = self.meetings.of.iter().map(|ops| ops.iter().flatten().count() as u64);
        calls.max().unwrap_or(0)
    }

    /// The ops that it has, each once.
    pub fn kinds(&self) -> Vec<OpKind> {
        let has = |kind: &OpKind| self.meetings.terms.iter().any(|terms| terms.kind == *kind);
        OpKind::ALL.iter().copied().filter(has).collect()
    }
}

fn drop_unmet(job: &Job, meetings: &mut Meetings, met: &[bool], ledger: &mut Ledger) {
    for (record, ops) in job.ranks().iter().zip(&mut meetings.of) {
        for (op, meeting) in record.ops.iter().zip(ops) {
            if meeting.take_if(|&mut meeting| !met[meeting as usize]).is_some() {
                let reason = "in or behind a deadlock, as far as the log tells";
                ledger.skip_call(record.rank, &op.call, reason);
            }
        }
    }
}

fn note_other_calls(job: &Job, ledger: &mut Ledger) {
    for record in job.ranks() {
        for event in &record.events {
            match &event.kind {
                EventKind::Register { .. } => ledger.ignore(record.rank, "register"),
                EventKind::Deregister { .. } => ledger.ignore(record.rank, "deregister"),
                EventKind::Other { name } => ledger.ignore(record.rank, name),
                _ => {}
            }
        }
    }
}
