//! The observations, by process and in order.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::Path;

use collscope_model::job::{Observation, ObservationKind, OpState, Outcome, Source, Time};
use collscope_model::{Job, WorkResult};
use rustc_hash::FxHashMap;

use ObservationKind::{Cancelled, Died, Scheduler, Stopped, Timeout};

use crate::sorted;

/// Stamps closer than this may be in either order: clocks differ, and output is buffered.
const SLACK_NS: u64 = 5_000_000_000;

/// An observation, and its place among the others.
#[derive(Clone, Copy)]
pub struct Fact<'a> {
    pub seen: &'a Observation,
    pub index: usize,
    /// The latest that it can have happened: a traceback has no time, but a later line has.
    pub latest: Option<Time>,
}

impl<'a> Deref for Fact<'a> {
    type Target = &'a Observation;

    fn deref(&self) -> &Self::Target {
        &self.seen
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Process<'a> {
    Rank(u32),
    Pid(Option<&'a str>, u32),
}

impl<'a> Fact<'a> {
    pub fn process(&self) -> Option<Process<'a>> {
        let by_pid = self.pid.map(|pid| Process::Pid(self.seen.host.as_deref(), pid));
        self.rank.map(Process::Rank).or(by_pid)
    }

    /// Whether it is known to have happened before the other. Logs of several hosts may have been
    /// put end to end, so their times overrule their order.
    pub fn precedes(&self, other: &Self) -> bool {
        let is_earlier = |a: &Self, b: &Self| {
            let one_clock = a.line.is_some() == b.line.is_some();
            one_clock && a.latest.zip(b.time).is_some_and(|(a, b)| b.since(a) > SLACK_NS)
        };
        match self.file == other.file {
            true if self.index < other.index => {
                self.process().is_some() && self.process() == other.process()
                    || !is_earlier(other, self)
            }
            true => self.process() != other.process() && is_earlier(self, other),
            false => is_earlier(self, other),
        }
    }

    /// It waited in vain, and more than a warning says so.
    pub fn is_wait(&self) -> bool {
        self.kind.is_waiting() && self.outcome != Outcome::Survived
    }
}

pub struct Facts<'a> {
    pub job: &'a Job,
    pub all: Vec<Fact<'a>>,
    by_process: BTreeMap<Process<'a>, Vec<Fact<'a>>>,
    /// In each file, the first fact of each kind that later ones may follow from.
    landmarks: FxHashMap<(Option<&'a Path>, ObservationKind), Fact<'a>>,
    /// The ranks that are known to have been part of the job, sorted.
    pub ranks: Vec<u32>,
}

impl<'a> Facts<'a> {
    pub fn new(job: &'a Job) -> Self {
        let fact =
            |(index, seen): (usize, &'a Observation)| Fact { seen, index, latest: seen.time };
        let mut all: Vec<Fact> = job.observations().iter().enumerate().map(fact).collect();
        for index in (1..all.len()).rev() {
            if all[index - 1].file == all[index].file {
                all[index - 1].latest = all[index - 1].latest.or(all[index].latest);
            }
        }
        let (mut by_process, mut landmarks) = (BTreeMap::<_, Vec<_>>::new(), FxHashMap::default());
        for fact in &all {
            if let Some(process) = fact.process() {
                by_process.entry(process).or_default().push(*fact);
            }
            let kind = if fact.kind.is_ending() && fact.rank.is_some() { Died } else { fact.kind };
            let is_landmark = matches!(kind, Timeout | Scheduler | Cancelled | Stopped)
                || kind == Died && fact.rank.is_some();
            if is_landmark && fact.outcome != Outcome::Survived {
                landmarks.entry((fact.seen.file.as_deref(), kind)).or_insert(*fact);
            }
        }
        let recorded = job.ranks().iter().filter(|rank| rank.identified).map(|rank| rank.rank);
        let ranks = sorted(all.iter().filter_map(|fact| fact.rank).chain(recorded));
        Self { job, all, by_process, landmarks, ranks }
    }

    /// Those of one kind, without mere warnings.
    pub fn of_kind(&self, kind: ObservationKind) -> impl Iterator<Item = &Fact<'a>> + Clone {
        self.all.iter().filter(move |fact| fact.kind == kind && fact.outcome != Outcome::Survived)
    }

    pub fn of_rank(&self, rank: u32) -> &[Fact<'a>] {
        self.by_process.get(&Process::Rank(rank)).map_or(&[], Vec::as_slice)
    }

    /// The facts of each process that has a name.
    pub fn processes(&self) -> impl Iterator<Item = &[Fact<'a>]> {
        self.by_process.values().map(Vec::as_slice)
    }

    /// All that is known of a fact's process; nothing, if that has no name.
    pub fn beside(&self, fact: &Fact<'a>) -> &[Fact<'a>] {
        fact.process().map_or(&[], |process| &self.by_process[&process])
    }

    /// Whether the first fact of this kind in its file came before it. `Died` stands for any bad
    /// end of a rank.
    pub fn follows(&self, fact: &Fact<'a>, kind: ObservationKind) -> bool {
        self.landmarks
            .get(&(fact.seen.file.as_deref(), kind))
            .is_some_and(|first| first.precedes(fact))
    }

    /// How the first op that failed in a rank's record or dump ended.
    pub fn recorded_failure(&self, rank: u32) -> Option<ObservationKind> {
        let record = self
            .job
            .rank(rank)
            .filter(|rank| rank.identified && rank.source != Source::TorchWatchdog)?;
        let failed = record.ops.iter().find(|op| op.state.has_failed())?;
        Some(if failed.state == OpState::Ended(WorkResult::Timeout) {
            Timeout
        } else {
            ObservationKind::PeerLost
        })
    }

    /// Whether a watchdog had warned before a fact of a timeout that the rank's record still shows.
    pub fn had_timed_out(&self, before: &Fact<'a>) -> bool {
        let stands = |rank: u32| self.recorded_failure(rank) == Some(Timeout);
        let mut warnings = self.all.iter().filter(|fact| fact.kind == Timeout);
        warnings.any(|fact| fact.precedes(before) && fact.rank.is_some_and(stands))
    }

    /// How a rank first showed that it was waiting for another.
    pub fn first_wait(&self, rank: u32) -> Option<ObservationKind> {
        let logged = self.of_rank(rank).iter().find(|fact| fact.is_wait()).map(|fact| fact.kind);
        logged.or_else(|| self.recorded_failure(rank))
    }

    pub fn victims(&self) -> impl Iterator<Item = (u32, ObservationKind)> {
        self.ranks.iter().filter_map(|&rank| Some((rank, self.first_wait(rank)?)))
    }

    /// The ranks that are no victims, if at least twice as many are.
    pub fn few_that_never_waited(&self) -> Vec<u32> {
        if self.victims().count() * 3 < self.size() * 2 {
            return Vec::new();
        }
        (0..self.size() as u32).filter(|&rank| self.first_wait(rank).is_none()).collect()
    }

    /// Whether lines of victims have no name, so that any process that ended may be one of them.
    pub fn has_nameless_victims(&self) -> bool {
        use ObservationKind::{LibraryError, Mismatch, Rendezvous};
        let victims = self.all.iter().filter(|fact| {
            let is_victim =
                fact.kind.is_waiting() || matches!(fact.kind, LibraryError | Mismatch | Rendezvous);
            is_victim && fact.outcome != Outcome::Survived
        });
        // Where ranks name themselves, a line without a name is a repeat, or a launcher's.
        victims.clone().any(|fact| fact.process().is_none())
            && !victims.clone().any(|fact| fact.rank.is_some() && fact.outcome == Outcome::Fatal)
    }

    /// Whether a process said anything of trouble, its own or another's.
    pub fn has_spoken(facts: &[Fact<'a>]) -> bool {
        use ObservationKind::{LibraryError, LinkError, Mismatch, Rendezvous};
        let tells = |kind: ObservationKind| {
            kind.is_error()
                || kind.is_waiting()
                || matches!(kind, LibraryError | LinkError | Mismatch | Rendezvous)
        };
        facts.iter().any(|fact| tells(fact.kind) && fact.outcome != Outcome::Survived)
    }

    /// How many ranks the job had, at least.
    pub fn size(&self) -> usize {
        let seen = self.ranks.last().map_or(0, |&last| last as usize + 1);
        self.job.world_size().map_or(seen, |size| seen.max(size as usize))
    }

    /// The ranks on a host.
    pub fn ranks_on(&self, host: &str) -> Vec<u32> {
        let on_host = self.all.iter().filter(|fact| fact.host.as_deref() == Some(host));
        sorted(on_host.filter_map(|fact| fact.rank))
    }
}
