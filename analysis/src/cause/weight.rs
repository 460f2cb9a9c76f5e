//! Tells a process's own failure from what followed from another's.

use collscope_model::job::{ObservationKind, Outcome};
use rustc_hash::FxHashSet;

use ObservationKind::*;

use super::facts::{Fact, Facts};
use crate::sorted;

pub const SIGABRT: i32 = 6;
pub const SIGBUS: i32 = 7;
pub const SIGKILL: i32 = 9;

/// How surely a fact is the failure that ended the job, the surest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    Uncaught,
    Crash,
    /// One rank alone was killed, and not by its launcher.
    Killed,
    UncaughtWithoutRank,
    PerhapsCaught,
    CrashWithoutName,
    /// A signal that a launcher also sends.
    Terminated,
    /// The job seemed to go on after it, but nothing else explains how a process ended.
    SeemedCaught,
}

/// Whether it is a signal that a process brings on itself.
pub fn is_crash(kind: ObservationKind) -> bool {
    matches!(kind, Signal(4..=8 | 11))
}

/// The ends of processes that said nothing of any trouble, and that no launcher brought about.
pub fn unexplained_endings<'a>(facts: &Facts<'a>) -> Vec<Fact<'a>> {
    let was_descheduled = facts.of_kind(Scheduler).next().is_some();
    // A record's signal has no place among a log's lines.
    let was_cancelled = facts.of_kind(Cancelled).next().is_some();
    let mut endings = Vec::new();
    let mut consider = |own: &[Fact<'a>], is_told: bool| {
        for ending in own.iter().filter(|fact| fact.kind.is_ending()) {
            // A process that is told to stop may crash, but more likely it was crashing already.
            let is_explained = match is_crash(ending.kind) {
                true => facts.follows(ending, Scheduler),
                false if ending.line.is_none() && was_cancelled => true,
                false => is_told || was_descheduled || facts.follows(ending, Cancelled),
            };
            endings.extend((!is_explained).then_some(*ending));
        }
    };
    for own in facts.processes().filter(|own| !Facts::has_spoken(own)) {
        if own[0].rank.is_none_or(|rank| facts.recorded_failure(rank).is_none()) {
            consider(own, own.iter().any(|fact| fact.kind == Stopped));
        }
    }
    for nameless in facts.all.iter().filter(|fact| fact.process().is_none()) {
        consider(&[*nameless], false);
    }
    endings.sort_by_key(|ending| ending.index);
    endings
}

/// The errors and the signals that are no consequence of something else.
pub fn own_failures<'a>(facts: &Facts<'a>, endings: &[Fact<'a>]) -> Vec<(Weight, Fact<'a>)> {
    let ended: FxHashSet<u32> = endings.iter().filter_map(|ending| ending.rank).collect();
    let is_heard = |rank: &&u32| ended.contains(rank) || Facts::has_spoken(facts.of_rank(**rank));
    let has_silent_rank = facts.ranks.iter().filter(is_heard).count() < facts.size();
    let mut own = errors(facts, endings, has_silent_rank);
    own.extend(signals(facts, endings, has_silent_rank));
    own
}

fn errors<'a>(
    facts: &Facts<'a>,
    endings: &[Fact<'a>],
    has_silent_rank: bool,
) -> Vec<(Weight, Fact<'a>)> {
    // Where uncaught exceptions are marked, one without the mark was caught.
    let has_marks = facts.all.iter().any(|f| f.raised_at.is_some() && f.outcome == Outcome::Fatal);
    let exits = endings.iter().filter(|ending| matches!(ending.kind, Exit(_)));
    let exits: FxHashSet<_> = exits.map(Fact::process).collect();
    let weigh = |error: &Fact<'a>| match error.outcome {
        _ if is_consequence(facts, error, has_silent_rank) => None,
        Outcome::Fatal if error.rank.is_some() => Some(Weight::Uncaught),
        Outcome::Fatal => Some(Weight::UncaughtWithoutRank),
        Outcome::Unknown => Some(Weight::PerhapsCaught),
        // Output that was buffered comes after the traceback, and looks like progress.
        Outcome::Survived => {
            let has_exited =
                error.process().map_or(!exits.is_empty(), |own| exits.contains(&Some(own)));
            (has_exited && error.raised_at.is_some() && !has_marks).then_some(Weight::SeemedCaught)
        }
    };
    let errors = facts.all.iter().filter(|fact| fact.kind.is_error());
    errors.filter_map(|error| Some((weigh(error)?, *error))).collect()
}

/// Whether an error followed from trouble elsewhere, or did not stop its process.
fn is_consequence<'a>(facts: &Facts<'a>, error: &Fact<'a>, has_silent_rank: bool) -> bool {
    let is_fatal = error.outcome == Outcome::Fatal;
    // The scheduler tells of a kill for memory only when the job is over.
    if error.kind == HostOutOfMemory && is_fatal && error.raised_at.is_none() {
        return false;
    }
    let mut waits = facts.beside(error).iter().filter(|fact| fact.is_wait());
    let went_on_to = |wait: &Fact| !is_fatal && (wait.kind == Timeout || error.kind == Exception);
    // A library raises a timeout in words of its own.
    let is_timeout = error.kind == Exception
        && waits.clone().next().is_none()
        && error.rank.and_then(|rank| facts.recorded_failure(rank)) == Some(Timeout);
    // An aborted collective leaves garbage in its buffers, which may then be taken for a size.
    let may_be_garbage = matches!(error.kind, GpuOutOfMemory | HostOutOfMemory) && has_silent_rank;
    // Launchers and helper threads raise errors of their own as a job is torn down.
    let is_teardown = error.kind == Exception
        && !is_fatal
        && error.rank.is_none()
        && (facts.follows(error, Died) || facts.follows(error, Stopped));
    waits.any(|wait| wait.precedes(error) || went_on_to(wait))
        || is_timeout
        || is_teardown
        || facts.follows(error, Timeout) && (error.process().is_none() || may_be_garbage)
        || facts.follows(error, Scheduler)
        || facts.follows(error, Cancelled) && !(is_fatal && error.rank.is_some())
}

fn signals<'a>(
    facts: &Facts<'a>,
    endings: &[Fact<'a>],
    has_silent_rank: bool,
) -> Vec<(Weight, Fact<'a>)> {
    // PyTorch's watchdog aborts a process that waited in vain, and gloo one that got too much.
    let any_may_abort = facts.has_nameless_victims() || facts.of_kind(Mismatch).next().is_some();
    let has_victims =
        facts.all.iter().any(|f| f.is_wait() || matches!(f.kind, LinkError | LibraryError));
    let killed = endings.iter().filter(|ending| ending.kind == Signal(SIGKILL));
    let one_was_killed = sorted(killed.filter_map(|ending| ending.rank)).len() == 1;
    let one_left = endings.iter().any(|end| matches!(end.kind, Exit(_)) && end.line.is_none());
    let weigh = |ending: &Fact<'a>| {
        let (has_rank, is_late) = (ending.rank.is_some(), facts.follows(ending, Timeout));
        match ending.kind {
            Signal(SIGABRT) if any_may_abort || is_late || has_victims && !has_rank => None,
            // A launcher kills those that outlive the first to time out.
            Signal(_) if is_late && (!has_rank || !is_crash(ending.kind) && has_silent_rank) => {
                None
            }
            kind if is_crash(kind) && ending.process().is_some() => Some(Weight::Crash),
            kind if is_crash(kind) => Some(Weight::CrashWithoutName),
            Signal(SIGKILL) if has_rank && one_was_killed => Some(Weight::Killed),
            // It also kills those that outlive a rank whose own record says that it exited.
            Signal(_) if one_left && !has_rank => None,
            Signal(_) => Some(Weight::Terminated),
            _ => None,
        }
    };
    endings.iter().filter_map(|ending| Some((weigh(ending)?, *ending))).collect()
}
