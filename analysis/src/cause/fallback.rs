//! What ended a job in which no process is seen to fail by itself.

use std::collections::BTreeMap;

use collscope_model::job::{Observation, ObservationKind, Outcome};

use ObservationKind::*;

use super::facts::{Fact, Facts};
use super::weight::unexplained_endings;
use super::{Basis, CauseKind, Explanation};
use crate::sorted;

type Rule = for<'a> fn(&Facts<'a>) -> Option<Explanation<'a>>;

/// From the evidence that says the most to that which says the least.
const RULES: [Rule; 10] = [
    mismatch,
    scheduler,
    left_early,
    link,
    rendezvous,
    named,
    vanished_host,
    library,
    cancelled,
    silence,
];

pub fn find<'a>(facts: &Facts<'a>) -> Option<Explanation<'a>> {
    RULES.iter().filter_map(|rule| rule(facts)).find(|found| !found.evidence.is_empty())
}

fn lines<'a, 'f>(
    facts: impl IntoIterator<Item = &'f Fact<'a>>,
) -> impl Iterator<Item = &'a Observation>
where
    'a: 'f,
{
    facts.into_iter().map(|fact| fact.seen)
}

fn ranks<'a: 'f, 'f>(facts: impl IntoIterator<Item = &'f Fact<'a>>) -> Vec<u32> {
    sorted(facts.into_iter().filter_map(|fact| fact.rank))
}

/// Each rank says what it was calling. The odd one names an innocent rank, so they vote.
fn mismatch<'a>(facts: &Facts<'a>) -> Option<Explanation<'a>> {
    let is_stated = facts.of_kind(Mismatch).next().is_some();
    let said = facts.of_kind(if is_stated { Mismatch } else { Timeout });
    let mut calls: BTreeMap<u32, &Fact> = BTreeMap::new();
    for (rank, fact) in
        said.clone().filter(|fact| fact.call.is_some()).filter_map(|f| Some((f.rank?, f)))
    {
        calls.entry(rank).or_insert(fact);
    }
    let mut sides: BTreeMap<_, Vec<&Fact>> = BTreeMap::new();
    calls.values().for_each(|fact| sides.entry(fact.call.as_deref()).or_default().push(fact));
    let mut sides: Vec<Vec<&Fact>> = sides.into_values().collect();
    sides.sort_by_key(Vec::len);
    // Timeouts differ for other reasons while a rank is missing, and in a send and its receive.
    let is_transfer = |fact: &&Fact| matches!(fact.call.as_deref(), Some("SEND" | "RECV"));
    if !is_stated
        && (sides.len() < 2 || calls.len() < facts.size() || calls.values().any(is_transfer))
    {
        return None;
    }
    let evidence = lines(sides.iter().flatten().copied().chain(said.clone().filter(|_| is_stated)));
    let found = Explanation::new(Basis::CallsDiffer, CauseKind::Mismatch, evidence);
    Some(match &sides[..] {
        [odd @ .., most] if !odd.is_empty() && most.len() * 2 > calls.len() => {
            found.blaming(ranks(odd.iter().flatten().copied()))
        }
        [_, _, ..] => found.suspecting(calls.into_keys()),
        _ => found,
    })
}

/// A job that hung before its time ran out is a hang.
fn scheduler<'a>(facts: &Facts<'a>) -> Option<Explanation<'a>> {
    let first = facts.of_kind(Scheduler).next()?;
    let had_hung =
        facts.of_kind(Timeout).chain(facts.of_kind(LinkError)).any(|fact| fact.precedes(first));
    (!had_hung && !facts.had_timed_out(first)).then(|| {
        Explanation::new(Basis::Stopped, CauseKind::Scheduler, lines(facts.of_kind(Scheduler)))
    })
}

/// A rank ended, well or badly, without a word, and others went on to wait for it.
fn left_early<'a>(facts: &Facts<'a>) -> Option<Explanation<'a>> {
    let has_victims = facts.victims().next().is_some();
    let mut left = unexplained_endings(facts);
    left.retain(|ending| !matches!(ending.kind, Signal(_)));
    let is_clean = left.iter().all(|ending| ending.rank.is_none());
    if is_clean {
        let quiet = |fact: &&Fact<'a>| has_victims && !Facts::has_spoken(facts.beside(fact));
        left = facts.of_kind(Exit(0)).filter(quiet).copied().collect();
    }
    left.retain(|ending| ending.rank.is_some() && !facts.follows(ending, Timeout));
    let has_other_signs = [LinkError, Rendezvous, LibraryError]
        .iter()
        .any(|&kind| facts.of_kind(kind).next().is_some());
    if facts.has_nameless_victims() && (!is_clean || has_other_signs) {
        return None;
    }
    let found = Explanation::new(Basis::Left, CauseKind::Unknown, lines(&left));
    // Any exception ends Python with 1, so a victim whose output went elsewhere looks the same.
    let is_certain = has_victims || left.iter().all(|ending| ending.kind != Exit(1));
    Some(match ranks(&left) {
        all if all.len() > 1 && all.len() >= facts.size() => found,
        some if is_certain => found.blaming(some),
        some => found.suspecting(some),
    })
}

/// The ranks on the far side of lost connections, if their whole host has fallen silent.
fn lost_ranks<'a>(facts: &Facts<'a>) -> (Vec<u32>, Vec<&'a Observation>) {
    let heard =
        facts.all.iter().filter(|fact| !matches!(fact.kind, Started | Unreachable | Absent));
    let heard = sorted(heard.filter_map(|fact| fact.host.as_deref()));
    let is_silent =
        |fact: &&Fact| fact.host.as_deref().is_some_and(|host| heard.binary_search(&host).is_err());
    let named: Vec<&Observation> = lines(facts.of_kind(Unreachable).filter(is_silent)).collect();
    let hosts = sorted(named.iter().filter_map(|seen| seen.host.as_deref()));
    let on_hosts = facts
        .all
        .iter()
        .filter(|fact| fact.host.as_deref().is_some_and(|h| hosts.binary_search(&h).is_ok()));
    let mut lost = ranks(on_hosts);
    lost.retain(|&rank| facts.first_wait(rank).is_none());
    (lost, named)
}

/// Either end of a link may be the faulty one, or neither.
fn link<'a>(facts: &Facts<'a>) -> Option<Explanation<'a>> {
    let is_first = |error: &&Fact<'a>| {
        !facts.follows(error, Timeout)
            && !facts.beside(error).iter().any(|f| f.kind == Timeout && f.precedes(error))
    };
    let errors: Vec<&Fact> = facts.of_kind(LinkError).filter(is_first).collect();
    let found = Explanation::new(Basis::Link, CauseKind::Network, lines(errors.iter().copied()));
    Some(match (lost_ranks(facts).0, ranks(errors)) {
        (lost, _) if !lost.is_empty() => found.suspecting(lost),
        (_, ends) if ends.len() < facts.size() => found.suspecting(ends),
        _ => found,
    })
}

fn rendezvous<'a>(facts: &Facts<'a>) -> Option<Explanation<'a>> {
    // Launchers lose each other after any failure, so theirs counts only if no rank got further.
    let got_further = facts.victims().next().is_some();
    let is_first =
        |fact: &&Fact<'a>| (fact.rank.is_some() || !got_further) && !facts.follows(fact, Timeout);
    let mut failed: Vec<&Fact> = facts.of_kind(Rendezvous).filter(is_first).collect();
    failed.sort_by_key(|fact| fact.advice.is_none());
    let mut absent = ranks(facts.of_kind(Absent));
    absent.retain(|&rank| !Facts::has_spoken(facts.of_rank(rank)));
    Some(Explanation::new(Basis::NeverMet, CauseKind::Rendezvous, lines(failed)).blaming(absent))
}

fn named<'a>(facts: &Facts<'a>) -> Option<Explanation<'a>> {
    let absent = facts.of_kind(Absent);
    Some(
        Explanation::new(Basis::Named, CauseKind::Unknown, lines(absent.clone()))
            .blaming(ranks(absent)),
    )
}

fn vanished_host<'a>(facts: &Facts<'a>) -> Option<Explanation<'a>> {
    let (lost, evidence) = lost_ranks(facts);
    // Only this log may be missing, so the ranks are suspects.
    (!lost.is_empty() && facts.all.iter().any(is_failure)).then(|| {
        Explanation::new(Basis::HostVanished, CauseKind::Unknown, evidence).suspecting(lost)
    })
}

fn library<'a>(facts: &Facts<'a>) -> Option<Explanation<'a>> {
    let mut errors: Vec<&Fact> = facts.of_kind(LibraryError).collect();
    errors.sort_by_key(|fact| fact.advice.is_none());
    let is_all = errors.first()?.advice.is_some() || !facts.all.iter().any(Fact::is_wait);
    is_all.then(|| Explanation::new(Basis::Library, CauseKind::Exception, lines(errors)))
}

/// Stopping a job is also how srun cleans up, and how a user ends a hang.
fn cancelled<'a>(facts: &Facts<'a>) -> Option<Explanation<'a>> {
    let first = facts.of_kind(Cancelled).next()?;
    let had_failed = facts
        .all
        .iter()
        .any(|fact| (fact.is_wait() || fact.kind.is_ending()) && fact.precedes(first));
    (!had_failed && !facts.had_timed_out(first)).then(|| {
        Explanation::new(Basis::Stopped, CauseKind::Signal, lines(facts.of_kind(Cancelled)))
    })
}

/// Whether it shows that the job failed. Connections are also lost as a sound job shuts down.
fn is_failure(fact: &Fact<'_>) -> bool {
    match fact.kind {
        _ if fact.outcome == Outcome::Survived => false,
        PeerLost => {
            fact.outcome == Outcome::Fatal
                || fact.raised_at.is_some()
                || fact.text.contains("WorkNCCL")
        }
        kind => kind.is_waiting() || kind.is_ending(),
    }
}

/// A rank that others waited for, and that printed nothing, may just have been stopped too soon.
fn silence<'a>(facts: &Facts<'a>) -> Option<Explanation<'a>> {
    facts.all.iter().find(|fact| is_failure(fact) || fact.is_wait() && facts.job.records() == 0)?;
    let mut evidence: Vec<&Fact> =
        facts.all.iter().filter(|fact| fact.is_wait() || fact.kind.is_ending()).collect();
    evidence.sort_by_key(|fact| !fact.is_wait());

    let is_silent =
        |rank: &u32| facts.first_wait(*rank).is_none() && !Facts::has_spoken(facts.of_rank(*rank));
    let aborted = |rank: &u32| {
        facts.of_rank(*rank).iter().any(|fact| matches!(fact.kind, Exit(1) | Signal(6)))
    };
    let has_nameless = facts.has_nameless_victims();
    let mut silent: Vec<u32> = facts.ranks.iter().copied().filter(is_silent).collect();
    if silent.is_empty() {
        silent = (0..facts.size() as u32)
            .filter(|rank| facts.ranks.binary_search(rank).is_err())
            .collect();
    } else if has_nameless || !silent.iter().all(aborted) {
        silent.retain(|rank| !aborted(rank));
    }
    let waited = facts.victims().count().max(if has_nameless {
        facts.size().saturating_sub(silent.len())
    } else {
        0
    });
    let stands_out = (waited >= 2 * silent.len() || waited == 1 && facts.size() == 2)
        && evidence[0].is_wait()
        && evidence.iter().all(|fact| fact.hidden_repeats == 0);
    let found = Explanation::new(Basis::Silence, CauseKind::Unknown, lines(evidence));
    Some(if stands_out { found.suspecting(silent) } else { found })
}
