//! Why the job failed, from what was observed of its processes.
//!
//! | Module | Question |
//! |---|---|
//! | `facts` | What came before what, and which ranks only waited for another? |
//! | `weight` | Which failures are a process's own, and how surely? |
//! | `failure` | Which of those was the first, and who had it? |
//! | `fallback` | If none did, what else ended the job, and who is missing? |
//! | `join` | Does that outrank what the [diagnosis](crate::diagnosis) makes of the ops? |
//! | `wording` | How is it said? |

mod facts;
mod failure;
mod fallback;
mod join;
mod weight;
mod wording;

use collscope_model::Job;
use collscope_model::job::{Observation, ObservationKind};
use serde::Serialize;

pub(crate) use self::join::join;
use crate::sorted;
use facts::Facts;

/// The most lines that are given as evidence.
const MOST_EVIDENCE: usize = 16;

/// What sort of thing ended a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CauseKind {
    /// A GPU's memory ran out.
    OutOfMemory,
    /// A host's memory ran out.
    HostOutOfMemory,
    /// The program raised an error, or aborted the job.
    Exception,
    /// A signal ended a process.
    Signal,
    /// A GPU, or a kernel on it, failed.
    GpuError,
    /// A link or an adapter failed.
    Network,
    /// `/dev/shm` ran out.
    SharedMemory,
    /// The scheduler ended the job.
    Scheduler,
    /// Ranks made different calls.
    Mismatch,
    /// The ranks never all found each other.
    Rendezvous,
    /// The job failed, and nothing says why.
    Unknown,
}

/// A line that shows the cause.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evidence {
    /// The line without its prefixes. It is the user's text: escape it for its medium.
    pub text: String,
    /// The log or record that holds it.
    pub file: Option<String>,
    /// Its number in that log, from 1.
    pub line: Option<u64>,
    /// The global rank that it is about.
    pub rank: Option<u32>,
    /// That process's host.
    pub host: Option<String>,
}

/// Why a job failed.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Cause {
    /// What sort of thing it was.
    pub kind: CauseKind,
    /// The lines that show it, the most telling first.
    pub evidence: Vec<Evidence>,
    /// The global ranks that only timed out or lost a connection, sorted.
    pub victims: Vec<u32>,
}

/// How an [`Explanation`] was reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Basis {
    /// A process had an error of its own, or crashed.
    Failed,
    /// So did all, or most, in the same way.
    FailedEverywhere,
    /// A process ended before the others and did not say why.
    Left,
    /// The scheduler, or someone, stopped the job.
    Stopped,
    Link,
    CallsDiffer,
    /// Ranks waited at the start for one that never came.
    NeverMet,
    /// A rank names those that it waited for.
    Named,
    /// Ranks name a host as the one that they lost.
    HostVanished,
    /// The library failed, and does not say why.
    Library,
    /// There are only victims, and perhaps ranks that printed nothing.
    Silence,
}

/// What the observations alone say of a job that failed.
pub(crate) struct Explanation<'a> {
    pub basis: Basis,
    pub kind: CauseKind,
    /// Never empty. The first is the most telling.
    pub evidence: Vec<&'a Observation>,
    pub culprits: Vec<u32>,
    pub suspects: Vec<u32>,
    /// The ranks that waited in vain, and what each saw first.
    pub victims: Vec<(u32, ObservationKind)>,
    /// The other ranks that a launcher stopped.
    pub stopped: Vec<u32>,
}

impl<'a> Explanation<'a> {
    fn new(
        basis: Basis,
        kind: CauseKind,
        evidence: impl IntoIterator<Item = &'a Observation>,
    ) -> Self {
        let mut lines: Vec<&Observation> = Vec::new();
        for seen in evidence {
            let repeats = |other: &&Observation| {
                other.text == seen.text && (seen.rank.is_none() || other.rank == seen.rank)
            };
            if lines.len() < MOST_EVIDENCE && !lines.iter().any(repeats) {
                lines.push(seen);
            }
        }
        let (culprits, suspects, victims, stopped) = Default::default();
        Self { basis, kind, evidence: lines, culprits, suspects, victims, stopped }
    }

    fn blaming(self, ranks: impl IntoIterator<Item = u32>) -> Self {
        Self { culprits: sorted(ranks), ..self }
    }

    fn suspecting(self, ranks: impl IntoIterator<Item = u32>) -> Self {
        Self { suspects: sorted(ranks), ..self }
    }

    pub fn cause(&self) -> Cause {
        let line = |seen: &&Observation| Evidence {
            text: seen.text.to_string(),
            file: seen.file.as_ref().map(|file| file.display().to_string()),
            line: seen.line,
            rank: seen.rank,
            host: seen.host.as_deref().map(str::to_owned),
        };
        Cause {
            kind: self.kind,
            evidence: self.evidence.iter().map(line).collect(),
            victims: self.victims.iter().map(|victim| victim.0).collect(),
        }
    }
}

/// Nothing, if no observation shows that the job failed.
pub(crate) fn explain(job: &Job) -> Option<Explanation<'_>> {
    if job.observations().is_empty() {
        return None;
    }
    let facts = Facts::new(job);
    let mut found = failure::first(&facts).or_else(|| fallback::find(&facts))?;
    found.suspects.retain(|rank| found.culprits.binary_search(rank).is_err());
    let is_accused = |rank: &u32| {
        found.culprits.binary_search(rank).or(found.suspects.binary_search(rank)).is_ok()
    };
    let victims: Vec<_> = facts.victims().filter(|victim| !is_accused(&victim.0)).collect();
    let stopped = facts.of_kind(ObservationKind::Stopped).filter_map(|fact| fact.rank);
    let stopped =
        sorted(stopped.filter(|rank| !is_accused(rank) && facts.first_wait(*rank).is_none()));
    Some(Explanation { victims, stopped, ..found })
}
