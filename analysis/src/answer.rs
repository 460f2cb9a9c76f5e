//! The whole answer, and how it reads.

use std::fmt;

use collscope_model::Job;
use collscope_model::text::printable;
use serde::Serialize;

use crate::cause::Cause;
use crate::finding::{Assumption, Finding, FindingKind, StuckOp, Verdict};
use crate::links::{SlowLink, StuckLink};
use crate::slowdown::Saving;
use crate::{Sorted, sorted, words};

/// How many findings the text shows. The JSON has them all.
const FINDINGS_SHOWN: usize = 5;

/// What became of a job, and who is to blame. Its `Display` text leads with the answer.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The root cause.
    pub verdict: Verdict,
    /// The global ranks at fault, sorted.
    pub culprits: Vec<u32>,
    /// The global ranks that the evidence points to but cannot convict, sorted.
    pub suspects: Vec<u32>,
    /// The culprits' hosts, where known, sorted.
    pub culprit_hosts: Vec<String>,
    /// What the verdict rests on that the records do not prove, sorted.
    pub assumptions: Vec<Assumption>,
    /// Why the job failed, if a log or a record tells of a failure.
    pub cause: Option<Cause>,
    /// The step time over what it would be with even ranks: 1 or more.
    pub slowdown: Option<f64>,
    /// The step at which a slowdown began.
    pub onset_step: Option<u64>,
    /// What fixing each straggler would save.
    pub savings: Vec<Saving>,
    /// Never empty. The first states the verdict.
    pub findings: Vec<Finding>,
    /// The network links on which a hang's data stopped.
    pub stuck_links: Vec<StuckLink>,
    /// The network links that are far slower than their like.
    pub slow_links: Vec<SlowLink>,
    /// The ops that ranks are stuck in, sorted.
    #[serde(skip)]
    pub stuck: Vec<StuckOp>,
}

impl Diagnosis {
    /// The first of `causes` gives the verdict, and all of them the culprits. `notes` blame nobody.
    pub(crate) fn new(job: &Job, mut causes: Vec<Finding>, mut notes: Vec<Finding>) -> Self {
        let verdict = match causes.first().map(|cause| cause.kind) {
            Some(FindingKind::Verdict(verdict)) => verdict,
            _ => Verdict::Inconclusive,
        };
        let culprits = sorted(causes.iter().flat_map(|cause| &cause.culprits).copied());
        let mut suspects = sorted(causes.iter().flat_map(|cause| &cause.suspects).copied());
        suspects.retain(|rank| !culprits.has(*rank));
        let is_culprit = |rank: u32| culprits.has(rank);
        let recorded = culprits.iter().filter_map(|&rank| job.rank(rank)?.host.as_deref());
        let observed = job.observations().iter().filter(|seen| {
            seen.rank.is_some_and(|rank| is_culprit(rank) && job.rank(rank).is_none())
        });
        let hosts = sorted(recorded.chain(observed.filter_map(|seen| seen.host.as_deref())));
        let assumptions = sorted(causes.iter().flat_map(|cause| &cause.assumptions).copied());
        for note in &mut notes {
            note.suspects = sorted(note.culprits.drain(..).chain(note.suspects.iter().copied()));
        }
        causes.append(&mut notes);
        Self {
            verdict,
            culprits,
            suspects,
            culprit_hosts: hosts.into_iter().map(str::to_owned).collect(),
            assumptions,
            cause: None,
            slowdown: None,
            onset_step: None,
            savings: Vec::new(),
            findings: causes,
            stuck_links: Vec::new(),
            slow_links: Vec::new(),
            stuck: Vec::new(),
        }
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut findings = self.findings.iter();
        let Some(first) = findings.next() else {
            return writeln!(f, "{}", self.verdict);
        };
        if first.culprits != self.culprits {
            let ranks = words::ranks(&self.culprits);
            writeln!(f, "{}: {ranks} {} at fault", self.verdict, words::is(self.culprits.len()))?;
        }
        write_finding(f, "", first, usize::MAX)?;
        for finding in findings.by_ref().take(FINDINGS_SHOWN - 1) {
            let blames = !finding.culprits.is_empty();
            write_finding(f, if blames { "" } else { "also " }, finding, 4)?;
        }
        if findings.len() > 0 {
            writeln!(
                f,
                "and {} more (--json lists them)",
                words::count(findings.len(), "finding")
            )?;
        }
        if !self.suspects.is_empty() {
            writeln!(f, "suspects: {}", words::ranks(&self.suspects))?;
        }
        if !self.culprit_hosts.is_empty() && self.culprits.len() > 1 {
            writeln!(f, "culprits' hosts: {}", printable(&words::list(&self.culprit_hosts, 8)))?;
        }
        for assumption in &self.assumptions {
            writeln!(f, "assumed: {}", assumption.meaning())?;
        }
        if let Some(action) = &first.next_action {
            writeln!(f, "next: {}", printable(action))?;
        }
        Ok(())
    }
}

fn write_finding(f: &mut fmt::Formatter<'_>, lead: &str, of: &Finding, most: usize) -> fmt::Result {
    writeln!(f, "{lead}{}: {}", of.kind, printable(&of.summary))?;
    of.details.iter().take(most).try_for_each(|line| writeln!(f, "  {}", printable(line)))
}
