//! A [`Timing`] in words, and its savings as scripts read them. This decides nothing.

use serde::Serialize;

use super::numbers::share;
use super::{Culprit, Kind, Loss, Onset, Pattern, Timing, apparent};
use crate::finding::{Finding, FindingKind, Verdict};
use crate::matching::{Matching, OpRef};
use crate::words;

const HOSTS_SHOWN: usize = 4;

/// What fixing a culprit would save. Its field names are a promise: add to them, never rename.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Saving {
    /// The global ranks.
    pub ranks: Vec<u32>,
    /// `rank`, `host` or `stage`.
    pub kind: &'static str,
    /// In each step since the onset; `None` if the job has no steps.
    pub saving_ms: Option<f64>,
    /// The same as a share of the time.
    pub share: f64,
    /// The step at which these ranks turned slow.
    pub onset_step: Option<u64>,
}

impl Timing {
    /// One for each culprit.
    pub fn savings(&self, matching: &Matching) -> Vec<Saving> {
        let saving = |culprit: &Culprit| Saving {
            ranks: matching.globals(culprit.ranks.iter().copied()),
            kind: match culprit.kind {
                Kind::Ranks => "rank",
                Kind::Hosts(_) => "host",
                Kind::Stages(_) => "stage",
            },
            saving_ms: self.steps.as_ref().map(|_| culprit.saving_ns.round() / 1e6),
            share: share(culprit.saving_ns, culprit.step_ns),
            onset_step: culprit.onset_step,
        };
        self.culprits.iter().map(saving).collect()
    }

    /// A `straggler` verdict if there is a culprit, and then remarks on time that is lost otherwise.
    pub fn findings(&self, matching: &Matching) -> Vec<Finding> {
        let mut findings = Vec::from_iter(self.straggler(matching));
        let unexplained = self.culprits.iter().all(|culprit| culprit.onset_step.is_none());
        findings.extend(self.onset.filter(|_| unexplained).map(slower_steps));
        findings.extend(self.losses.iter().map(|loss| lost_time(matching, loss)));
        if self.split.communication_share.is_none() {
            findings.extend(apparent_lateness(matching));
        }
        findings
    }

    fn straggler(&self, matching: &Matching) -> Option<Finding> {
        let worst = self.culprits.first()?;
        let ranks = words::ranks(&matching.globals(worst.ranks.iter().copied()));
        let named = |noun: &str, names: Vec<String>, state: &str| {
            let (count, names) = (names.len(), words::list(&names, HOSTS_SHOWN));
            let plural = words::agree(count, "", "s");
            format!("{noun}{plural} {names} ({ranks}) {} {state}", words::is(count))
        };
        let who = match &worst.kind {
            Kind::Ranks => format!("{ranks} {} slow", words::is(worst.ranks.len())),
            Kind::Hosts(hosts) => named("host", hosts.clone(), "slow"),
            Kind::Stages(stages) => {
                let stages = stages.iter().map(u32::to_string).collect();
                named("pipeline stage", stages, "heavier than the others")
            }
        };
        let since = worst.onset_step.map_or(String::new(), |step| format!(" since step {step}"));
        let summary = format!("{who}{since}, which costs {}", self.cost(worst));

        let mut details = Vec::new();
        for (nth, culprit) in self.culprits.iter().enumerate() {
            details.extend(self.evidence(matching, culprit, nth == 0));
        }
        details.extend(self.slowdown.map(|slowdown| {
            let what = if self.steps.is_some() { "steps take" } else { "the job takes" };
            format!("{what} {slowdown:.2} times as long as with the work spread evenly")
        }));
        let culprits = self.culprits.iter().flat_map(|culprit| &culprit.ranks).copied();
        let mut finding = Finding::new(Verdict::Straggler, summary);
        finding.next_action = Some(advice(&worst.kind).to_owned());
        Some(finding.blaming(matching.globals(culprits)).with(details))
    }

    /// Such as `44% of the step time (32.3 ms of 74.2 ms)`.
    fn cost(&self, culprit: &Culprit) -> String {
        let hedge = match (self.split.overlapped, culprit.replayed) {
            (true, _) => "up to ",
            (false, true) => "",
            (false, false) => "about ",
        };
        let part = percent(share(culprit.saving_ns, culprit.step_ns));
        match self.steps {
            Some(_) => {
                let (saving, step) = (time(culprit.saving_ns), time(culprit.step_ns));
                format!("{hedge}{part} of the step time ({saving} of {step})")
            }
            None => format!("{hedge}{part} of the time"),
        }
    }

    fn evidence(&self, matching: &Matching, culprit: &Culprit, is_first: bool) -> Vec<String> {
        let count = culprit.ranks.len();
        let (who, works) =
            (words::who(matching, &culprit.ranks), words::agree(count, "works", "work"));
        let peers = match culprit.kind {
            Kind::Stages(_) => "the median stage",
            _ => words::agree(count, "its peers", "their peers"),
        };
        let mut line = match self.steps {
            Some(_) => {
                format!("{who} {works} {} longer in a step than {peers}", time(culprit.excess_ns))
            }
            None => {
                let part = percent(share(culprit.excess_ns, culprit.step_ns));
                format!("{who} {works} longer than {peers}, by {part} of the time")
            }
        };
        if !is_first {
            line += &format!("; fixing that too would save {}", self.cost(culprit));
        }
        let mut lines = vec![line];
        lines
            .extend(culprit.before.map(|op| format!("  most of it before {}", call(matching, op))));
        if !culprit.waiting.is_empty() {
            let ranks = |ranks: &[usize]| words::ranks(&matching.globals(ranks.iter().copied()));
            let wait = words::agree(culprit.waiting.len(), "waits", "wait");
            let them = words::agree(count, "it", "them");
            let mut line = format!("  {} {wait} for {them}", ranks(&culprit.waiting));
            if !culprit.waiting_in_turn.is_empty() {
                line += &format!(", and so in turn {}", ranks(&culprit.waiting_in_turn));
            }
            lines.push(line);
        }
        lines
    }
}

fn advice(kind: &Kind) -> &'static str {
    match kind {
        Kind::Ranks => {
            "profile that rank's own work; if it moves with the device, replace the device"
        }
        Kind::Hosts(_) => "look for throttling or another job on that host, or run without it",
        Kind::Stages(_) => "move layers from that stage to the others",
    }
}

fn slower_steps(onset: Onset) -> Finding {
    let Onset { step, step_ns: [before, after], in_ops_ns } = onset;
    let (was, is) = (time(before), time(after));
    let summary = format!("since step {step}, steps take {is} instead of {was}");
    let in_ops = share(in_ops_ns[1] - in_ops_ns[0], after - before).clamp(0.0, 1.0);
    let (in_ops, work) = (percent(in_ops), percent(1.0 - in_ops));
    let detail = format!("{in_ops} of the rise is in ops, and {work} in the ranks' own work");
    Finding::new(FindingKind::SlowerSteps, summary).with([detail])
}

fn lost_time(matching: &Matching, loss: &Loss) -> Finding {
    let lost = percent(loss.share);
    let rotating = |who: &str, detail: &str| {
        let summary = format!("waiting for a late rank costs {lost} of the time, {who}");
        Finding::new(FindingKind::RotatingLateness, summary).with([detail.to_owned()])
    };
    match &loss.pattern {
        Pattern::Pauses => rotating(
            "but it is not always the same",
            "ranks pause one at a time, as for garbage collection; pausing together would save it",
        ),
        Pattern::UnevenWork => rotating(
            "but it is not always the same",
            "the ranks' work differs in every step, as with uneven batches or a crowded machine",
        ),
        &Pattern::Mostly(rank) => rotating(
            &format!("mostly {}", words::who(matching, &[rank])),
            "it is late in bursts, not steadily enough for a straggler",
        ),
        &Pattern::SlowCore(rank) => rotating(
            &format!("mostly {}", words::who(matching, &[rank])),
            "all its work was slower alike, as on a shared core; a longer run would show if that lasts",
        ),
        Pattern::SlowTransfers { op, ranks } => {
            let summary = format!(
                "transfers that take longer than is usual for them cost {lost} of the time"
            );
            let ranks =
                (!ranks.is_empty()).then(|| format!(", on {}", words::who(matching, ranks)));
            let detail =
                format!("most of it in {}{}", call(matching, *op), ranks.unwrap_or_default());
            Finding::new(FindingKind::SlowTransfers, summary).with([detail])
        }
    }
}

fn apparent_lateness(matching: &Matching) -> Option<Finding> {
    let (ranks, by) = apparent::late_by_the_clock(matching)?;
    let ranks = matching.globals(ranks);
    let summary =
        format!("{} issued each op about {} after the rest", words::ranks(&ranks), time(by));
    let caveat =
        "the input has no durations, so this is either a straggler or a clock that is ahead";
    Some(
        Finding::new(FindingKind::ApparentLateness, summary)
            .suspecting(ranks)
            .with([caveat.to_owned()]),
    )
}

/// Such as `allreduce of 256 f32 on "dp" at train.py:88`.
fn call(matching: &Matching, OpRef { rank, op }: OpRef) -> String {
    let (record, rank) = (matching.rank(rank as usize), rank as usize);
    let op = &record.ops[op as usize];
    let comm = matching.job.comm(record.member_of(op).comm).label();
    format!("{} on \"{comm}\"{}", words::call(matching, rank, op), words::site(op))
}

fn time(ns: f64) -> String {
    words::time(ns as i64)
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}
