//! Conclusions as sentences. Nothing here decides a verdict or a culprit.

mod advice;
mod calls;
mod cycle;
mod frozen;
mod hang;
mod lines;
mod remarks;

use std::time::{Duration, UNIX_EPOCH};

pub use advice::nameless;
pub use remarks::{outlook, remarks};

use super::graph::{Graph, OpenOp};
use super::roots::{RootKind, Subject};
use super::table::Conclusion;
use crate::finding::{Finding, FindingKind};
use crate::{Sorted, sorted, words};

/// A finding's summary and its details.
type Text = (String, Vec<String>);

const NO_MAJORITY: &str = "no side has a majority, so the records cannot say which is wrong";

pub fn finding<'a>(graph: &Graph<'_, 'a>, found: &Conclusion<'a>) -> Finding {
    let (matching, root) = (graph.matching, &found.root);
    let (summary, mut details) = match &root.subject {
        Subject::Op(id) => hang::describe(graph, found, &graph.ops[*id]),
        Subject::Cycle(links) => cycle::describe(graph, found, links),
        Subject::Calls(calls) => calls::describe(matching, root, calls),
        Subject::Freezes(freezes) => frozen::describe(graph, root, freezes),
    };
    let is_vote = matches!(root.subject, Subject::Cycle(_) | Subject::Calls(_))
        && root.kind != RootKind::LooseCycle;
    if found.tie_broken {
        let who = words::who(matching, &lines::records(matching, &found.culprits));
        let is = words::is(found.culprits.len());
        details.insert(0, format!("{who} {is} at odds with other ranks as well"));
    } else if is_vote && !root.decided && !root.ranks.is_empty() {
        details.push(NO_MAJORITY.to_owned());
    }
    let mut finding = Finding::new(found.verdict, summary).with(details);
    if root.kind == RootKind::RiskyOrder {
        finding.kind = FindingKind::RiskyOrder;
        finding.summary.insert_str(0, "unless calls run side by side, ");
    }
    (finding.culprits, finding.suspects) = (found.culprits.clone(), found.suspects.clone());
    finding.assumptions = found.assumptions.clone();
    finding.next_action = advice::next_action(graph, found).filter(|_| found.is_cause);
    place(graph, &mut finding, &root.subject);
    finding
}

/// Says which op a finding is about, and when the first rank began to wait in it by its own clock.
fn place<'a>(graph: &Graph<'_, 'a>, finding: &mut Finding, subject: &Subject<'a>) {
    let matching = graph.matching;
    let of_op = |op: &OpenOp<'a>| {
        let starts = op.ops().filter_map(|(rank, op)| graph.timeline.wait_start(rank, op));
        (Some(matching.job.comm(op.comm)), op.sample, starts.min())
    };
    let (comm, sample, began) = match subject {
        Subject::Op(id) => of_op(&graph.ops[*id]),
        Subject::Cycle(links) => of_op(&graph.ops[links[0].inside]),
        Subject::Calls(calls) => (Some(matching.comm_of(calls.sequence)), Some(calls.sample), None),
        Subject::Freezes(freezes) => {
            let (first, record) = (&freezes[0], matching.rank(freezes[0].rank));
            let op = first.last_op(record);
            let comm = op.map(|op| matching.job.comm(record.member_of(op).comm));
            (comm, op.map(|op| (first.rank, op)), Some(first.from))
        }
    };
    finding.comm = comm.map(|comm| comm.id.to_string());
    finding.comm_name = comm.and_then(|comm| comm.name.as_deref()).map(str::to_owned);
    finding.seq = sample.map(|(rank, op)| matching.rank(rank).number_of(op));
    finding.step = sample.and_then(|(_, op)| op.step);
    let began = began.or(sample.and_then(|(_, op)| op.begin));
    let began = began.map(|time| UNIX_EPOCH + Duration::from_nanos(time.unix_ns()));
    finding.began_at = began.map(|time| humantime::format_rfc3339_seconds(time).to_string());
    let at = |time: &String| format!("at {} UTC", time.trim_end_matches('Z').replace('T', " "));
    let step = finding.step.map(|step| format!("in step {step}"));
    let when: Vec<String> = finding.began_at.iter().map(at).chain(step).collect();
    finding.details.extend((!when.is_empty()).then(|| format!("it began {}", when.join(", "))));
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
    let is_blamed = |rank: usize| blamed.has(graph.matching.rank(rank).rank);
    let others = graph.stuck().filter(|(id, op)| {
        !named.has(*id) && !op.waiters().all(is_blamed) && !op.blockers.is_empty()
    });
    let line = lines::further_up(graph, &others.map(|(_, op)| op).collect::<Vec<_>>());
    // The time comes last.
    let at = causes[0].details.len()
        - usize::from(causes[0].began_at.is_some() || causes[0].step.is_some());
    causes[0].details.splice(at..at, line);
}
