//! From a job to a program for each rank. It reads no file and runs nothing.
//!
//! | Module | Question |
//! |---|---|
//! | `layout` | Who is in each communicator? |
//! | `assumed` | What must be assumed before the analysis can match the ranks' calls? |
//! | `selection` | Which matched ops do all their ranks have? |
//! | `arguments` | What arguments do they use? |
//! | `order` | Where do the splits go, and does it all run? |
//! | `programs` | What does one rank do? |

mod arguments;
mod assumed;
mod layout;
mod order;
mod programs;
mod selection;
#[cfg(test)]
mod tests;

use collscope_model::job::{CommId, EventKind};
use collscope_model::{Job, OpKind};

use crate::deviations::Deviations;
use layout::Layout;
use order::Order;
use selection::Selection;

/// The calls that will be replayed.
pub struct Schedule<'a> {
    job: &'a Job,
    layout: Layout,
    selection: Selection<'a>,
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
    pub fn new(job: &'a Job, keep_faults: bool, deviations: &mut Deviations) -> Self {
        let layout = Layout::new(job, deviations);
        let mut selection = selection::select(job, &layout, keep_faults, deviations);
        let mut doubtful = selection.disagreed;
        let mut order = Order::new(job, &layout, true);
        if !order.rehearse(job, &selection).1 {
            order = Order::new(job, &layout, false);
            let (met, through) = order.rehearse(job, &selection);
            if !through && !keep_faults {
                drop_unmet(job, &mut selection, &met, deviations);
                doubtful = true;
            }
        }

        let mut needed = vec![false; job.comms().len()];
        let used = selection.arguments.iter().map(|arguments| arguments.comm);
        let split = order
            .split_calls
            .iter()
            .flat_map(|split_call| [split_call.parent].into_iter().chain(split_call.child));
        used.chain(split).for_each(|comm| needed[comm.0 as usize] = true);
        let comms = || layout.whole().filter(|(comm, _)| needed[comm.0 as usize]);
        let mut ranks: Vec<usize> =
            comms().flat_map(|(_, memberships)| memberships).map(|s| s.rank).collect();
        ranks.sort_unstable();
        ranks.dedup();
        let comms = comms().map(|(comm, _)| comm).collect();
        note_other_calls(job, deviations);
        Self { job, layout, selection, order, comms, ranks, doubtful }
    }

    /// The source's number for each rank of the replay.
    pub fn ranks(&self) -> Vec<u32> {
        self.ranks.iter().map(|&rank| self.job.ranks()[rank].rank).collect()
    }

    /// The calls of the busiest rank.
    pub fn calls(&self) -> u64 {
        let calls = self.selection.of.iter().map(|ops| ops.iter().flatten().count() as u64);
        calls.max().unwrap_or(0)
    }

    /// The ops that it has, each once.
    pub fn kinds(&self) -> Vec<OpKind> {
        let has = |kind: &OpKind| {
            self.selection.arguments.iter().any(|arguments| arguments.kind == *kind)
        };
        OpKind::ALL.iter().copied().filter(has).collect()
    }
}

fn drop_unmet(job: &Job, selection: &mut Selection, met: &[bool], deviations: &mut Deviations) {
    for (record, ops) in job.ranks().iter().zip(&mut selection.of) {
        for (op, planned) in record.ops.iter().zip(ops) {
            if planned.take_if(|&mut planned| !met[planned as usize]).is_some() {
                let reason = "in or behind a deadlock, as far as the log tells";
                deviations.skip_call(record.rank, &op.call, reason);
            }
        }
    }
}

fn note_other_calls(job: &Job, deviations: &mut Deviations) {
    for record in job.ranks() {
        for event in &record.events {
            match &event.kind {
                EventKind::Register { .. } => deviations.ignore(record.rank, "register"),
                EventKind::Deregister { .. } => deviations.ignore(record.rank, "deregister"),
                EventKind::Other { name } => deviations.ignore(record.rank, name),
                _ => {}
            }
        }
    }
}
