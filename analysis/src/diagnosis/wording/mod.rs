//! Conclusions as sentences. Nothing here decides a verdict or a culprit.

mod advice;
mod calls;
mod cycle;
mod hang;
mod lines;
mod remarks;

use std::time::{Duration, UNIX_EPOCH};

use collscope_model::job::{CommId, OpRecord, Time};

pub use advice::nameless;
pub use remarks::{outlook, remarks};

use super::graph::{Graph, OpenOp};
use super::roots::{RootKind, Subject};
use super::table::Conclusion;
use crate::finding::{Finding, FindingKind};
use crate::{sorted, words};

const NO_MAJORITY: &str = "no side has a majority, so the records cannot say which is wrong";

pub fn finding<'a>(graph: &Graph<'_, 'a>, found: &Conclusion<'a>) -> Finding {
    let (matching, root) = (graph.evidence.matching, &found.root);
    let (summary, mut details) = match &root.subject {
        Subject::Op(id) => hang::describe(graph, found, &graph.ops[*id]),
        Subject::Cycle(links) => cycle::describe(graph, found, links),
        Subject::Calls(calls) => calls::describe(matching, root, calls),
    };
    if found.tie_broken {
        let who = words::who(matching, &lines::records(matching, &found.culprits));
        details.insert(
            0,
            format!("{who} {} at odds with other ranks as well", words::is(found.culprits.len())),
        );
    } else if !matches!(root.subject, Subject::Op(_))
        && !root.decided
        && !root.ranks.is_empty()
        && root.kind != RootKind::LooseCycle
    {
        details.push(NO_MAJORITY.to_owned());
    }
    let finding = match root.kind {
        RootKind::RiskyOrder => Finding::new(
            FindingKind::RiskyOrder,
            format!("unless calls run side by side, {summary}"),
        ),
        _ => Finding::new(found.verdict, summary),
    };
    let mut finding = finding
        .blaming(found.culprits.iter().copied())
        .suspecting(found.suspects.iter().copied())
        .with(details);
    let of_op = |op: &OpenOp<'a>| (op.comm, op.sample, began(graph, op));
    let (comm, sample, began) = match &root.subject {
        Subject::Op(id) => of_op(&graph.ops[*id]),
        Subject::Cycle(links) => of_op(&graph.ops[links[0].inside]),
        Subject::Calls(calls) => {
            (matching.sequences[calls.sequence].comm, Some(calls.sample), calls.sample.1.begin)
        }
    };
    place(graph, &mut finding, comm, sample, began);
    finding.assumptions = found.assumptions.clone();
    finding.next_action = advice::next_action(graph, found).filter(|_| found.is_cause);
    finding
}

/// When the first rank began to wait in an op, by its own clock.
fn began(graph: &Graph, op: &OpenOp) -> Option<Time> {
    let starts = op.ops().filter_map(|(rank, op)| graph.evidence.timeline.wait_start(rank, op));
    starts.min().or(op.sample.and_then(|(_, op)| op.begin))
}

/// Says which op a finding is about, and when that was.
fn place(
    graph: &Graph,
    finding: &mut Finding,
    comm: CommId,
    sample: Option<(usize, &OpRecord)>,
    began: Option<Time>,
) {
    let matching = graph.evidence.matching;
    let comm = matching.job.comm(comm);
    finding.comm = Some(comm.id.to_string());
    finding.comm_name = comm.name.as_deref().map(str::to_owned);
    finding.seq = sample.map(|(rank, op)| matching.rank(rank).number_of(op));
    finding.step = sample.and_then(|(_, op)| op.step);
    let began = began.map(|time| UNIX_EPOCH + Duration::from_nanos(time.unix_ns()));
    finding.began_at = began.map(|time| humantime::format_rfc3339_seconds(time).to_string());
    let at = finding
        .began_at
        .iter()
        .map(|time| format!("at {} UTC", time.trim_end_matches('Z').replace('T', " ")));
    let when: Vec<String> = at.chain(finding.step.map(|step| format!("in step {step}"))).collect();
    if !when.is_empty() {
        finding.details.push(format!("it began {}", when.join(", ")));
    }
}

/// Adds to the first cause who else is held up.
pub fn add_chain(graph: &Graph, conclusions: &[Conclusion], causes: &mut [Finding]) {
    let conclusions = &conclusions[..causes.len()];
    let op_of =
        |found: &Conclusion| if let Subject::Op(id) = found.root.subject { Some(id) } else { None };
    if conclusions.first().and_then(op_of).is_none() {
        return;
    }
    let named = sorted(conclusions.iter().filter_map(op_of));
    let blamed = sorted(
        causes.iter().flat_map(|cause| cause.culprits.iter().chain(&cause.suspects)).copied(),
    );
    let is_blamed =
        |rank: usize| blamed.binary_search(&graph.evidence.matching.rank(rank).rank).is_ok();
    let others = graph.stuck().filter(|(id, op)| {
        named.binary_search(id).is_err() && !op.waiters().all(is_blamed) && !op.blockers.is_empty()
    });
    let line = lines::further_up(graph, &others.map(|(_, op)| op).collect::<Vec<_>>());
    // The time comes last.
    let at = causes[0].details.len()
        - usize::from(causes[0].began_at.is_some() || causes[0].step.is_some());
    causes[0].details.splice(at..at, line);
}
