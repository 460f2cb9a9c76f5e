//! The first process to fail by itself.

use collscope_model::job::{ObservationKind, Outcome};

use ObservationKind::*;

use super::facts::{Fact, Facts};
use super::weight::{self, SIGABRT, SIGBUS, SIGKILL, Weight};
use super::{Basis, CauseKind, Explanation};
use crate::sorted;

/// The failures that are no consequence of another, and the ends that nothing explains.
struct Failures<'f, 'a> {
    facts: &'f Facts<'a>,
    own: Vec<(Weight, Fact<'a>)>,
    endings: Vec<Fact<'a>>,
}

pub fn first<'a>(facts: &Facts<'a>) -> Option<Explanation<'a>> {
    let endings = weight::unexplained_endings(facts);
    let failures = Failures { facts, own: weight::own_failures(facts, &endings), endings };
    let weight = failures.own.iter().map(|own| own.0).min()?;
    let first = failures.of_weight(weight).reduce(|a, b| if b.precedes(&a) { b } else { a })?;
    // A GPU that fails takes its peers' kernels with it, so an error that says more goes first.
    let is_specific = |other: &Fact| other.kind == GpuError && other.advice.is_some();
    let specific = failures.of_weight(weight).find(is_specific);
    let first =
        specific.filter(|_| first.kind == GpuError && !is_specific(&first)).unwrap_or(first);
    Some(failures.explain(weight, first))
}

impl<'a> Failures<'_, 'a> {
    fn of_weight(&self, weight: Weight) -> impl Iterator<Item = Fact<'a>> + Clone {
        self.own.iter().filter(move |own| own.0 == weight).map(|own| own.1)
    }

    fn errors(&self) -> impl DoubleEndedIterator<Item = Fact<'a>> + Clone {
        self.own.iter().map(|own| own.1).filter(|fact| fact.kind.is_error())
    }

    /// The line that says the most about a failure. It may be another of the process's own, or one
    /// that names no rank, as when Slurm tells of a kill for memory.
    fn most_telling(&self, first: Fact<'a>) -> Fact<'a> {
        let is_own = |error: &Fact| {
            let is_chained = first.process().is_some() || error.outcome == first.outcome;
            first.kind == Exception && error.process() == first.process() && is_chained
        };
        let own = self.errors().filter(is_own);
        let specific = own.clone().find(|error| error.kind != Exception);
        let nameless =
            self.errors().filter(|error| error.rank.is_none() && explains(error, &first));
        let nameless = nameless.min_by_key(|error| error.kind == Exception);
        // Of a chain of exceptions, the last is the one that ended the process.
        let is_like_first = |error: &Fact| {
            first.process().is_some()
                && (error.outcome, &error.file) == (first.outcome, &first.file)
                && error.raised_at.is_some() == first.raised_at.is_some()
        };
        let last = own.clone().rfind(is_like_first);
        // A process prints its error and then aborts the job.
        let raised =
            own.clone().rfind(|error| first.raised_at.is_none() && error.raised_at.is_some());
        specific.or(raised).or(nameless).or(last).unwrap_or(first)
    }

    /// The ends that may be those of a process whose error has no rank.
    fn endings_after(&self, error: &Fact<'a>) -> Vec<Fact<'a>> {
        let fits = |ending: &&Fact| match ending.kind {
            Signal(SIGKILL) => error.kind == HostOutOfMemory,
            Exit(_) | Died => error.kind.is_error() || ending.kind == Died,
            _ => false,
        };
        self.endings.iter().filter(fits).copied().collect()
    }

    fn explain(&self, weight: Weight, first: Fact<'a>) -> Explanation<'a> {
        let facts = self.facts;
        let lead = self.most_telling(first);
        let alike = self.of_weight(weight).filter(|other| is_alike(other, &first));
        let mut ranks = sorted(alike.clone().filter_map(|fact| fact.rank));
        let (mut copies, mut doubtful, mut endings) = (ranks.len(), Vec::new(), Vec::new());
        if ranks.is_empty() {
            endings = self.endings_after(&first);
            ranks = sorted(endings.iter().filter_map(|ending| ending.rank));
            let raised = alike.clone().filter(|f| f.raised_at.is_some() && f.text == first.text);
            copies = ranks.len().max(raised.count());
            if let Some(host) = first.host.as_deref().filter(|_| ranks.is_empty()) {
                doubtful = facts.ranks_on(host);
                doubtful.retain(|&rank| facts.first_wait(rank).is_none());
            } else if copies > ranks.len() || facts.has_nameless_victims() {
                doubtful.append(&mut ranks);
            }
            if ranks.is_empty() && doubtful.is_empty() {
                doubtful = facts.few_that_never_waited();
            }
        }
        copies += alike.clone().map(|fact| fact.hidden_repeats as usize).max().unwrap_or(0);
        let failed = ranks.clone();
        let has_failed = |rank: u32| failed.binary_search(&rank).is_ok();
        // Which process finds /dev/shm full while the library starts is chance.
        if lead.kind == SharedMemory && first.outcome != Outcome::Fatal && first.raised_at.is_none()
        {
            doubtful.append(&mut ranks);
        }
        // Another rank's error may be a victim's, in words that no pattern knows.
        let others = self.of_weight(weight).filter(|_| weight <= Weight::Crash);
        let others = others.filter(|other| other.rank.is_some_and(|rank| !has_failed(rank)));
        let (later, unordered): (Vec<_>, Vec<_>) =
            others.partition(|other| first.precedes(other) || other.precedes(&first));
        doubtful.extend(later.iter().filter_map(|fact| fact.rank));
        ranks.extend(unordered.iter().filter_map(|fact| fact.rank));

        let was_stopped = facts.beside(&first).iter().any(|fact| fact.kind == Stopped);
        let own = facts.beside(&first).iter().copied().filter(|fact| {
            fact.kind.is_error() && fact.outcome != Outcome::Survived
                || fact.kind.is_ending() && !was_stopped
        });
        let same_kind = self.own.iter().map(|own| own.1);
        let same_kind = same_kind.filter(|fact| fact.kind == lead.kind && lead.kind != Exception);
        let evidence = [lead, first].into_iter().chain(own).chain(same_kind).chain(alike);
        let evidence = evidence.chain(unordered).chain(endings).map(|fact| fact.seen);
        let found = Explanation::new(Basis::Failed, cause_kind(lead.kind), evidence);

        // A launcher stops the ranks that have not got as far as the error yet.
        let mut waits = facts.all.iter().filter(|fact| fact.is_wait());
        let has_victims = waits.any(|wait| !wait.rank.is_some_and(has_failed));
        let is_everywhere = failed.len() >= facts.size() && !failed.is_empty()
            || !has_victims && copies * 2 > facts.size();
        match copies > 1 && is_everywhere {
            true => Explanation { basis: Basis::FailedEverywhere, ..found },
            false => found.blaming(ranks).suspecting(doubtful),
        }
    }
}

/// Whether an error that names no rank is what lies behind a failure.
fn explains(error: &Fact<'_>, failure: &Fact<'_>) -> bool {
    let on_one_host = error.host.as_ref().zip(failure.host.as_ref()).is_none_or(|(a, b)| a == b);
    let is_raised = error.raised_at.is_some();
    let fits = match failure.kind {
        Signal(SIGKILL) => error.kind == HostOutOfMemory,
        Signal(SIGBUS) => error.kind == SharedMemory,
        Signal(SIGABRT) => error.kind != Exception || !is_raised,
        // A call that aborts the job follows the traceback of the reason.
        Exception if failure.raised_at.is_none() => is_raised && error.index < failure.index,
        // A loader's worker dies of what the kernel or the worker's own handler reports.
        Exception => {
            matches!(error.kind, HostOutOfMemory | SharedMemory)
                && !is_raised
                && failure.text.contains("worker")
        }
        _ => false,
    };
    on_one_host && fits
}

/// Whether two failures are of one kind, and two exceptions of one class.
fn is_alike(one: &Fact<'_>, other: &Fact<'_>) -> bool {
    let class = |fact: &Fact| {
        fact.text.split(':').next().unwrap_or_default().replace(|c: char| c.is_ascii_digit(), "")
    };
    match one.kind {
        _ if one.kind != other.kind => false,
        Exception => class(one) == class(other),
        GpuError => one.advice == other.advice,
        _ => true,
    }
}

fn cause_kind(kind: ObservationKind) -> CauseKind {
    match kind {
        GpuOutOfMemory => CauseKind::OutOfMemory,
        HostOutOfMemory => CauseKind::HostOutOfMemory,
        GpuError => CauseKind::GpuError,
        SharedMemory => CauseKind::SharedMemory,
        Signal(_) => CauseKind::Signal,
        _ => CauseKind::Exception,
    }
}
