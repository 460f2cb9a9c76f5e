//! The verdict table's rows for what was observed of processes, as in a log.
//!
//! Ops show who waited for whom; a log shows who failed, and why. Each row says which findings about
//! the ops outrank an observed cause. The loser stays in the answer, but blames nobody.

use collscope_model::Job;
use collscope_model::job::{ObservationKind, Outcome, Source};

use super::{Basis, Cause, CauseKind, Explanation, explain, wording};
use crate::Sorted;
use crate::finding::Verdict::{
    self, AllStuck, DeadRank, Deadlock, Healthy, Inconclusive, Mismatch, MissingRank, Running,
    StalledRank, Straggler,
};
use crate::finding::{Finding, FindingKind};

/// Calls that cannot match make innocent ranks fail.
const BAD_CALLS: &[Verdict] = &[Mismatch, Deadlock];
/// A job that hangs is stopped sooner or later. The stop itself leaves ranks dead.
const HANGS: &[Verdict] = &[Mismatch, Deadlock, MissingRank, StalledRank, AllStuck];
/// Whatever points at a rank.
const ANY_RANK: &[Verdict] = &[Mismatch, Deadlock, MissingRank, StalledRank, DeadRank];
const ANY: &[Verdict] = &[Mismatch, Deadlock, MissingRank, StalledRank, DeadRank, AllStuck];

/// An observed cause's own verdict, and the verdicts of the ops that outrank it.
fn row(found: &Explanation<'_>) -> (Verdict, &'static [Verdict]) {
    let is_named = !found.culprits.is_empty();
    let lead = found.evidence[0];
    let is_sent = is_sent(found);
    let is_own_error = lead.kind.is_error() && lead.raised_at.is_some();
    match found.basis {
        Basis::Failed if is_named && is_own_error => (DeadRank, &[]),
        Basis::Failed if is_named && is_sent => (DeadRank, HANGS),
        Basis::Failed if is_named => (DeadRank, BAD_CALLS),
        Basis::Failed => (DeadRank, ANY_RANK),
        Basis::FailedEverywhere if is_sent => (DeadRank, ANY),
        Basis::FailedEverywhere => (DeadRank, BAD_CALLS),
        Basis::Left if is_named && lead.kind == ObservationKind::Exit(0) => (MissingRank, ANY_RANK),
        Basis::Left if is_named => (DeadRank, ANY_RANK),
        Basis::Stopped => (DeadRank, HANGS),
        Basis::Link => (AllStuck, &[DeadRank, Mismatch]),
        Basis::CallsDiffer => (Mismatch, if is_named { &[] } else { BAD_CALLS }),
        Basis::NeverMet | Basis::Named => (MissingRank, ANY_RANK),
        Basis::HostVanished => (DeadRank, ANY_RANK),
        Basis::Library => (AllStuck, ANY_RANK),
        Basis::Left | Basis::Silence => (Inconclusive, ANY),
    }
}

/// Whether it is a signal that comes from another process.
fn is_sent(found: &Explanation<'_>) -> bool {
    matches!(found.evidence[0].kind, ObservationKind::Signal(1 | 2 | 9 | 15))
}

/// Joins what was observed to the findings about the ops, of which the first gives the verdict.
/// `predates_stop`: that finding is a death or a freeze which the job's being stopped cannot explain.
pub(crate) fn join(
    job: &Job,
    predates_stop: bool,
    awaited_and_idle: impl FnOnce() -> Vec<u32>,
    causes: &mut Vec<Finding>,
    notes: &mut Vec<Finding>,
) -> Option<Cause> {
    let FindingKind::Verdict(verdict) = causes.first()?.kind else { return None };
    let went_well = matches!(verdict, Healthy | Running | Straggler);
    let Some(found) = explain(job).filter(|found| !went_well || is_certain(found)) else {
        if job.records() == 0 && !has_own_records(job) && !job.observations().is_empty() {
            let timed_out = job.observations().iter().any(|it| it.kind == ObservationKind::Timeout);
            let summary = match timed_out {
                true => "the log warns of timeouts, but does not show where the other ranks were",
                false => "the log shows no failure and no collective",
            };
            causes[0] = Finding::new(Inconclusive, summary.into());
            causes[0].next_action = Some(wording::RECORD_NEXT_TIME.into());
        }
        return None;
    };
    // A rank that the library ends for a message that does not fit need not be the one at fault.
    let calls_differ = job.observations().iter().any(|seen| seen.kind == ObservationKind::Mismatch);
    if verdict == Mismatch && calls_differ && found.basis == Basis::Failed {
        return Some(support(&found, verdict, &mut causes[0]));
    }
    let is_stop = found.basis == Basis::Stopped || is_sent(&found);
    let is_own_end = !found.culprits.is_empty() && found.culprits == causes[0].culprits;
    if predates_stop && (found.basis == Basis::Silence || is_stop && !is_own_end) {
        return Some(support(&found, verdict, &mut causes[0]));
    }
    let (own_verdict, outranking) = row(&found);
    // A rank that was killed is dead, however its absence looks to the ops.
    let is_why_missing = verdict == MissingRank
        && found.evidence[0].kind == ObservationKind::Signal(9)
        && is_own_end;
    if outranking.contains(&verdict) && !is_why_missing && is_credible(job, &causes[0], &found) {
        return Some(support(&found, verdict, &mut causes[0]));
    }

    let mut finding = Finding::new(own_verdict, wording::summary(&found))
        .blaming(found.culprits.iter().copied())
        .suspecting(found.suspects.iter().copied())
        .with(wording::quotes(&found))
        .with(wording::victims(&found));
    finding.next_action = Some(wording::advice(&found).into());
    if found.basis == Basis::Failed && found.culprits.is_empty() && found.suspects.is_empty() {
        // A launcher that kills the other ranks at once leaves only this trace of the first.
        finding.suspects = awaited_and_idle();
        finding.details.extend(wording::awaited(&finding.suspects));
    }
    let mut outranked = std::mem::replace(causes, vec![finding]);
    if own_verdict == Inconclusive {
        let suspects =
            outranked.iter().flat_map(|other| other.culprits.iter().chain(&other.suspects));
        let suspects = suspects.filter(|rank| job.rank(**rank).is_none_or(|rank| rank.identified));
        if found.suspects.is_empty() {
            causes[0].suspects =
                crate::sorted(suspects.copied().filter(|rank| !is_victim(&found, *rank)));
        }
        outranked.retain(|other| has_own_records(job) || other.is_fault());
    } else {
        // What the ops show is of use where it adds to the cause, not where it guesses at another.
        let adds =
            |other: &Finding| other.culprits.iter().all(|rank| found.culprits.contains(rank));
        outranked.retain(|other| other.is_fault() && has_own_records(job) && adds(other));
    }
    notes.retain(|note| has_own_records(job) || note.kind == FindingKind::RiskyOrder);
    notes.splice(..0, outranked);
    Some(found.cause())
}

/// Whether it holds even though every op finished.
fn is_certain(found: &Explanation<'_>) -> bool {
    let is_fatal = found.evidence.iter().any(|seen| seen.outcome == Outcome::Fatal);
    is_fatal && !matches!(found.basis, Basis::Silence | Basis::Left)
}

fn is_victim(found: &Explanation<'_>, rank: u32) -> bool {
    found.victims.binary_search_by_key(&rank, |victim| victim.0).is_ok()
}

/// Whether the ranks left more than the lines of a log.
fn has_own_records(job: &Job) -> bool {
    job.ranks().iter().any(|rank| !matches!(rank.source, Source::TorchWatchdog | Source::NcclLog))
}

/// A finding that rests on a rank's leaving nothing falls if the log tells what became of it.
fn is_credible(job: &Job, finding: &Finding, found: &Explanation<'_>) -> bool {
    let is_dead = finding.kind == DeadRank.into();
    let was_stopped = |rank: &u32| found.stopped.has(*rank);
    let is_cleared = |rank: &u32| match job.rank(*rank) {
        None => {
            is_victim(found, *rank)
                || found.basis != Basis::Silence
                    && !found.culprits.contains(rank)
                    && (was_stopped(rank) || !found.culprits.is_empty())
        }
        Some(_) => is_dead && found.basis != Basis::Silence && was_stopped(rank),
    };
    let says_more = !finding.culprits.is_empty()
        || has_own_records(job) && found.culprits.is_empty()
        || found.basis == Basis::Silence && found.suspects.is_empty();
    says_more && !finding.culprits.iter().any(is_cleared)
}

/// Adds the observed cause to the finding that outranks it.
fn support(found: &Explanation<'_>, verdict: Verdict, finding: &mut Finding) -> Cause {
    let mut cause = found.cause();
    cause.victims.retain(|rank| !finding.culprits.contains(rank));
    let agrees = found.culprits.iter().all(|rank| finding.culprits.contains(rank));
    let explains = agrees
        && matches!(found.basis, Basis::Failed | Basis::NeverMet)
        && !BAD_CALLS.contains(&verdict);
    if explains {
        finding.details.splice(..0, wording::quotes(found));
        finding.next_action = Some(wording::advice(found).into());
        return cause;
    }
    if found.basis != Basis::Silence {
        finding.details.push(format!("{}:", wording::summary(found)));
        finding.details.extend(wording::quotes(found).into_iter().map(|line| format!("  {line}")));
    }
    let kind = if verdict == Mismatch { CauseKind::Mismatch } else { CauseKind::Unknown };
    Cause { kind, ..cause }
}
