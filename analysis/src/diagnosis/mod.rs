//! Who hung or slowed the job.
//!
//! The rules are general and know no file format. In the order they run:
//!
//! | Module | Question |
//! |---|---|
//! | `index` | Which ops of different ranks belong together? |
//! | `scene`, `clocks`, `reach` | Where does each rank wait, and is its record current? |
//! | `mismatch`, `terms`, `exchange`, `shift` | Do the ranks agree on their calls? |
//! | `graph`, `doubt` | Who waits for whom? |
//! | `hang`, `cycle`, `crossing` | Which roots and cycles do the records prove? |
//! | `residue`, `all_stuck` | If none, what else explains the hang? |
//! | `lateness`, `straggler` | If all finished, who was late? |
//! | `remarks` | If nobody, is that health or a lack of evidence? |

mod all_stuck;
mod clocks;
mod crossing;
mod cycle;
mod doubt;
mod exchange;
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
mod terms;
mod verdict;
mod words;

use collscope_model::Job;

pub use lateness::Lateness;
pub use verdict::{Diagnosis, Finding, FindingKind, StuckOp, Verdict};

use crossing::Crossing;
use hang::Hang;
use index::Index;
use mismatch::Mismatch;
use scene::{Scene, View};
use verdict::sorted;

/// Says what became of a job, and who is to blame.
pub fn diagnose(job: &Job) -> Diagnosis {
    let index = Index::new(job);
    let scene = Scene::new(&index, View::Recorded);
    let hang = Hang::new(&scene);
    let strict = conclude(&hang);
    // A rank that seems a few ops out of date may just have missed a broadcast that did not wait.
    let doubtful = scene.ranks.iter().any(|stance| stance.barely_behind);
    if strict.verdict == Verdict::Inconclusive && doubtful && !hang.moving {
        let trusting = conclude(&Hang::new(&Scene::trusting(&index)));
        if trusting.verdict.is_fault() && !trusting.stuck.is_empty() {
            return trusting;
        }
    }
    strict
}

fn conclude(hang: &Hang) -> Diagnosis {
    let scene = hang.scene;
    let (mut causes, mut notes, mismatched) = faults(hang);
    if causes.is_empty() {
        causes = hang.residue();
        hang.add_chain(&mut causes);
    } else if !mismatched {
        // A dump that is a moment too early looks the same, so beside a proof it is no charge.
        notes.extend(hang.untimed_stall());
    }
    let mut stuck = if causes.is_empty() { Vec::new() } else { hang.stuck_ops() };
    let crossing = || crossing::find(scene, causes.first().is_some_and(Finding::is_fault));
    // Timeouts that lead to no rank leave the order of the calls to be looked at.
    let blamed = causes.iter().any(|cause| !cause.culprits.is_empty());
    let unexplained = scene.trouble.is_none_or(|trouble| trouble.is_timeout && !blamed);
    match (!mismatched && unexplained).then(crossing).flatten() {
        Some(Crossing::Deadly(cycles, ops)) => (causes, stuck) = (cycles, ops),
        Some(Crossing::Risky(remark)) => notes.push(remark),
        None => {}
    }
    let hung = causes.first().is_some_and(Finding::is_fault);
    match (!hung && scene.trouble.is_none()).then(|| straggler::find(scene.index)).flatten() {
        Some(late) if late.is_fault() => {
            notes.splice(..0, std::mem::replace(&mut causes, vec![late]));
        }
        remark => notes.extend(remark),
    }
    if causes.is_empty() {
        causes.push(remarks::without_a_fault(scene));
    }
    let named = sorted(causes.iter().flat_map(|cause| &cause.culprits).copied());
    notes.extend(remarks::remarks(scene, &named, hung));
    Diagnosis { stuck, ..Diagnosis::new(scene.index.job, causes, notes) }
}

/// Says whether these calls, made in this order, would mismatch or hang, whatever the record says
/// of their completion. `Healthy` means that they would run.
///
/// Each rank makes one call at a time, or one batch of neighbouring ops with the same group, and a
/// send waits for its receive. Where a record is a window, or was taken before its peers', the
/// calls beyond its edges are taken to agree.
pub fn check_calls(job: &Job) -> Diagnosis {
    let index = Index::new(job);
    let scene = Scene::new(&index, View::Rehearsed);
    let hang = Hang::new(&scene);
    let (mut causes, notes, _) = faults(&hang);
    if causes.is_empty() {
        causes.push(remarks::agreement(&scene));
    }
    Diagnosis { stuck: hang.stuck_ops(), ..Diagnosis::new(job, causes, notes) }
}

/// How late each rank was on each communicator, sorted by communicator and rank. Ranks and
/// communicators without timed collectives that synchronise are left out.
pub fn lateness(job: &Job) -> Vec<Lateness> {
    lateness::measure(&Index::new(job)).rows
}

/// The proven faults: those that are causes, those that may only follow from a mismatch, and
/// whether there is one.
fn faults(hang: &Hang) -> (Vec<Finding>, Vec<Finding>, bool) {
    let (scene, index) = (hang.scene, hang.scene.index);
    let mut mismatches = mismatch::find(scene);
    let mut hangs = hang.proven();
    if mismatches.iter().all(|mismatch| mismatch.harmless) {
        hang.add_chain(&mut hangs);
        let mismatched = !mismatches.is_empty();
        hangs.extend(mismatches.into_iter().map(|mismatch| mismatch.finding));
        return (hangs, Vec::new(), mismatched);
    }

    // Without completions, a rank that the mismatch holds up looks as if it had stopped by itself.
    let unconfirmed = index.globals(remarks::unconfirmed(scene));
    hangs.retain(|hang| {
        let absence =
            matches!(hang.kind, FindingKind::Verdict(Verdict::MissingRank | Verdict::Mismatch));
        !absence || hang.culprits.iter().all(|rank| unconfirmed.binary_search(rank).is_err())
    });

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
    let causes = mismatches.into_iter().map(|mismatch| mismatch.finding).chain(apart);
    (causes.collect(), consequences, true)
}
