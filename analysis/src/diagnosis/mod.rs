//! Who hung or slowed the job.
//!
//! The rules are general and know no file format. In the order they run:
//!
//! | Module | Question |
//! |---|---|
//! | `index` | Which ops of different ranks belong together? |
//! | `scene`, `clocks`, `reach` | Where does each rank wait, and is its record current? |
//! | `mismatch`, `shift` | Do the ranks agree on their calls? |
//! | `graph`, `hang`, `cycle` | Who waits for whom, and which roots do the records prove? |
//! | `residue` | If none, what else explains the hang? |
//! | `lateness`, `straggler` | If all finished, who was late? |
//! | `remarks` | If nobody, is that health or a lack of evidence? |

mod clocks;
mod cycle;
mod graph;
mod hang;
mod index;
mod lateness;
mod mismatch;
mod reach;
mod remarks;
mod residue;
mod scene;
mod shift;
mod straggler;
mod tell;
mod verdict;
mod words;

use collscope_trace::Job;
use collscope_trace::job::Source;

pub use lateness::Lateness;
pub use verdict::{Diagnosis, Finding, FindingKind, StuckOp, Verdict};

use hang::Hang;
use index::Index;
use mismatch::Mismatch;
use scene::{Scene, View};
use verdict::sorted;

/// How many calls a host may have got past a deadlock that the record does not show directly.
const RUN_AHEAD: usize = 8;

/// Says what became of a job, and who is to blame.
pub fn diagnose(job: &Job) -> Diagnosis {
    let index = Index::new(job);
    let scene = Scene::new(&index, View::Recorded);
    let hang = Hang::new(&scene);
    let (mut causes, mut notes) = faults(&hang);
    if causes.is_empty() {
        causes = hang.residue();
        hang.add_chain(&mut causes);
    }
    let is_fault =
        |finding: &Finding| matches!(finding.kind, FindingKind::Verdict(v) if v.is_fault());
    let hung = causes.first().is_some_and(is_fault);
    let stuck = if causes.is_empty() { Vec::new() } else { stuck_ops(&hang) };
    if !hung && scene.trouble.is_none() {
        let found = crossed_order(&scene).into_iter().chain(straggler::find(&index));
        let (found, remarks): (Vec<_>, Vec<_>) = found.partition(is_fault);
        notes.extend(remarks);
        if !found.is_empty() {
            notes.splice(..0, std::mem::replace(&mut causes, found));
        }
    }
    if causes.is_empty() {
        causes.push(remarks::without_a_fault(&scene));
    }
    let named = sorted(causes.iter().flat_map(|cause| &cause.culprits).copied());
    notes.extend(remarks::remarks(&scene, &named, hung));
    Diagnosis { stuck, ..Diagnosis::new(job, causes, notes) }
}

/// Says whether these calls, made in this order, would mismatch or hang, whatever the record says
/// of their completion. `Healthy` means that they would run.
///
/// Each rank makes one call at a time, or one batch of neighbouring ops with the same group, and a
/// send waits for its receive. Where a record is a window, or was taken before its peers', the calls
/// beyond its edges are taken to agree.
pub fn check_calls(job: &Job) -> Diagnosis {
    let index = Index::new(job);
    let scene = Scene::new(&index, View::Rehearsed);
    let hang = Hang::new(&scene);
    let (mut causes, notes) = faults(&hang);
    if causes.is_empty() {
        causes.push(remarks::agreement(&scene));
    }
    Diagnosis { stuck: stuck_ops(&hang), ..Diagnosis::new(job, causes, notes) }
}

/// How late each rank was on each communicator, sorted by communicator and rank. Ranks and
/// communicators without timed collectives that synchronise are left out.
pub fn lateness(job: &Job) -> Vec<Lateness> {
    lateness::measure(&Index::new(job)).rows
}

/// The proven faults: those that are causes, and those that may only follow from a mismatch.
fn faults(hang: &Hang) -> (Vec<Finding>, Vec<Finding>) {
    let (scene, index) = (hang.scene, hang.scene.index);
    let mut mismatches = mismatch::find(index, |rank| scene.ranks[rank].own_horizon);
    let mut hangs = hang.proven();
    if mismatches.iter().all(|mismatch| mismatch.harmless) {
        hang.add_chain(&mut hangs);
        hangs.extend(mismatches.into_iter().map(|mismatch| mismatch.finding));
        return (hangs, Vec::new());
    }

    let comms = sorted(mismatches.iter().map(|mismatch| mismatch.finding.comm.clone()));
    let elsewhere = hangs.iter_mut().filter(|hang| comms.binary_search(&hang.comm).is_err());
    mismatch::break_ties(index, mismatches.iter_mut().map(|m| &mut m.finding).chain(elsewhere));
    mismatches.sort_by_key(|mismatch| (mismatch.finding.culprits.is_empty(), mismatch.harmless));
    let seats = |mismatch: &Mismatch| index.seats_of(mismatch.lane).iter().map(|seat| seat.rank);
    let involved = index.globals(mismatches.iter().flat_map(seats));
    let (apart, consequences): (Vec<_>, Vec<_>) = hangs.into_iter().partition(|hang| {
        let outside = hang.culprits.iter().all(|rank| involved.binary_search(rank).is_err());
        outside && !hang.culprits.is_empty() && hang.kind != Verdict::Deadlock.into()
    });
    (mismatches.into_iter().map(|mismatch| mismatch.finding).chain(apart).collect(), consequences)
}

/// Where the source shows no completions, calls that all ranks made may still be in a deadly order.
/// That is the hang if the ranks stopped there; if they went on, the calls ran side by side.
fn crossed_order(recorded: &Scene) -> Option<Finding> {
    let index = recorded.index;
    let unreported = |&rank: &usize| {
        index.rank(rank).ops.last().is_some_and(|op| index::is_unreported(op.state))
    };
    remarks::unconfirmed(recorded).into_iter().find(unreported)?;
    let scene = Scene::new(index, View::Rehearsed);
    let hang = Hang::new(&scene);
    let mut cycle =
        hang.proven().into_iter().find(|found| found.kind == Verdict::Deadlock.into())?;
    let stuck = stuck_ops(&hang);
    let records = || stuck.iter().filter_map(|at| Some((index.job.rank(at.rank)?, at.op)));
    // NCCL's own lines do not show which sends and receives were batched.
    if records().any(|(rank, op)| rank.source == Source::NcclLog && rank.ops[op].call.kind.is_p2p())
    {
        return None;
    }
    let stopped_there = records().all(|(rank, op)| {
        let settled =
            index.index_of(rank.rank).is_some_and(|at| recorded.is_overdue(at, rank.ops.last()));
        rank.ops.len() - op <= RUN_AHEAD && !rank.ops[op].state.is_complete() && settled
    });
    if !stopped_there {
        cycle.kind = FindingKind::RiskyOrder;
        cycle.summary = format!("unless calls run side by side, {}", cycle.summary);
    }
    Some(cycle)
}

fn stuck_ops(hang: &Hang) -> Vec<StuckOp> {
    let index = hang.scene.index;
    sorted(hang.graph.stuck().flat_map(|(_, meeting)| {
        meeting.waiters().filter_map(|rank| {
            let op = index.seat_in(meeting.lane, rank)?.find(meeting.position)?;
            Some(StuckOp { rank: index.rank(rank).rank, op: op as usize })
        })
    }))
}
