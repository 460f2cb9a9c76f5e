//! Who hung or slowed the job.
//!
//! The diagnosis knows no file format. Each stage is a pure function of those before it:
//!
//! | Stage | Question |
//! |---|---|
//! | [`matching`](crate::matching) | Which ops of different ranks belong together? |
//! | `timeline`, `bounds` | When did the trouble begin, and how far can each rank have got? |
//! | `graph` | Who must, and who may, wait for whom? |
//! | `roots` | Where do the waits end? |
//! | `table`, `outlook` | Which roots are the causes? If there is none, is that health? |
//! | [`cause`] | Does a log show a cause that outranks them, or explains them? |
//! | `wording` | How is it said? This stage decides nothing |

mod bounds;
mod graph;
mod outlook;
mod roots;
mod table;
mod timeline;
mod wording;

use collscope_model::Job;
use collscope_model::job::{History, Rank};

pub use crate::answer::Diagnosis;
pub use crate::finding::{Assumption, Finding, FindingKind, StuckOp, Verdict};

use crate::matching::Matching;
use crate::slowdown::Timing;
use crate::{cause, links, sorted};
use bounds::Bounds;
use graph::{Evidence, Graph};
use roots::{RootKind, Subject};
use table::Conclusion;
use timeline::{LONGEST_GRACE, Timeline, View};

/// Says what became of a job, and who is to blame.
pub fn diagnose(job: &Job) -> Diagnosis {
    let matching = Matching::new(job);
    with_graph(&matching, View::Recorded, |graph| {
        let mut roots = roots::find(graph);
        let calls_agree = roots.iter().all(|root| !matches!(root.subject, Subject::Calls(_)));
        if !(calls_agree && roots::may_be_crossed(graph)) {
            return report(graph, graph, &table::conclude(graph, roots));
        }
        with_graph(&matching, View::Rehearsed, |rehearsed| {
            roots.extend(roots::crossed_order(graph, rehearsed, roots::find(rehearsed)));
            report(graph, rehearsed, &table::conclude(graph, roots))
        })
    })
}

/// Says whether these calls, made in this order, would mismatch or hang, whatever the record says
/// of their completion. `Healthy` means that they would run.
///
/// Each rank makes one call at a time, or one batch of neighbouring ops with the same group, and a
/// send waits for its receive. Where a record is a window, or was taken before its peers', the
/// calls beyond its edges are taken to agree.
pub fn check_calls(job: &Job) -> Diagnosis {
    with_graph(&Matching::new(job), View::Rehearsed, |graph| {
        report(graph, graph, &table::conclude(graph, roots::find(graph)))
    })
}

fn with_graph<'a, T>(
    matching: &Matching<'a>,
    view: View,
    then: impl FnOnce(&Graph<'_, 'a>) -> T,
) -> T {
    let timeline = Timeline::new(matching, view);
    let bounds = Bounds::new(matching, &timeline);
    then(&Graph::new(Evidence { matching, timeline: &timeline, bounds: &bounds }))
}

/// Puts the findings together. Roots of crossed orders refer to the `rehearsed` graph.
fn report<'a>(
    graph: &Graph<'_, 'a>,
    rehearsed: &Graph<'_, 'a>,
    conclusions: &[Conclusion<'a>],
) -> Diagnosis {
    let (matching, recorded) = (graph.matching, graph.is_recorded());
    let is_rehearsed = |found: &Conclusion| {
        use RootKind::{CrossedOrder, CrossedOrderTimedOut, RiskyOrder};
        matches!(found.root.kind, CrossedOrder | CrossedOrderTimedOut | RiskyOrder)
    };
    let (mut causes, mut notes) = (Vec::new(), Vec::new());
    for found in conclusions {
        let finding = match is_rehearsed(found) {
            true => wording::finding(rehearsed, found),
            false => wording::finding(graph, found),
        };
        if found.is_cause { causes.push(finding) } else { notes.push(finding) }
    }
    wording::add_chain(graph, conclusions, &mut causes);
    let stuck = match conclusions.first().filter(|first| first.is_cause) {
        Some(first) if is_rehearsed(first) => stuck_ops(rehearsed),
        Some(_) => stuck_ops(graph),
        None => Vec::new(),
    };

    let explain = |cause: &mut Finding| links::explain_hang(matching.job, &stuck, cause);
    let stuck_links = causes.first_mut().filter(|_| recorded).map(explain).unwrap_or_default();
    let slow_links = if recorded { links::slow(matching.job) } else { Vec::new() };
    notes.extend(links::slow_findings(matching.job, &slow_links));

    let hung = causes.first().is_some_and(Finding::is_fault);
    let all_went_well = recorded && !hung && graph.timeline.trouble.is_none();
    let timing = (all_went_well && can_be_timed(matching.job)).then(|| Timing::of(matching));
    for finding in timing.iter().flat_map(|timing| timing.findings(matching)) {
        if finding.is_fault() {
            notes.splice(..0, std::mem::replace(&mut causes, vec![finding]));
        } else {
            notes.push(finding);
        }
    }
    if causes.is_empty() {
        causes.push(wording::outlook(graph, outlook::of(graph)));
    }
    let identified = |&rank: &u32| matching.job.rank(rank).is_none_or(|rank| rank.identified);
    if !causes.iter().flat_map(|cause| cause.culprits.iter().chain(&cause.suspects)).all(identified)
    {
        notes.splice(..0, std::mem::replace(&mut causes, vec![wording::nameless(matching.job)]));
    }
    if recorded {
        notes.extend(wording::remarks(graph, &causes));
    }
    let predates_stop = hung && conclusions.first().is_some_and(|it| predates_stop(graph, it));
    let awaited = || graph.awaited_and_idle();
    let cause = recorded
        .then(|| cause::join(matching.job, predates_stop, awaited, &mut causes, &mut notes))
        .flatten();
    let timing = timing.unwrap_or_default();
    let (slowdown, savings) = (timing.slowdown, timing.savings(matching));
    let onset_step = timing.onset.map(|onset| onset.step);
    Diagnosis {
        stuck,
        cause,
        stuck_links,
        slow_links,
        slowdown,
        onset_step,
        savings,
        ..Diagnosis::new(matching.job, causes, notes)
    }
}

/// Whether ranks froze or died too early for a launcher that was stopping the job to have done it.
fn predates_stop(graph: &Graph, found: &Conclusion) -> bool {
    let timeline = graph.timeline;
    let as_of = |&rank: &u32| timeline.as_of(graph.matching.index_of(rank)?);
    let outlived_by = || Some(timeline.end? - found.culprits.iter().filter_map(as_of).max()?);
    match found.root.kind {
        RootKind::Froze => true,
        RootKind::Died => outlived_by() > Some(LONGEST_GRACE),
        _ => false,
    }
}

/// Whether the ranks' work can be compared. Time in the ops that a damaged record has lost would
/// pass for work, and so would the chance differences among the last few ops of a short ring.
fn can_be_timed(job: &Job) -> bool {
    const FEWEST_OPS: usize = 16;
    let is_short = |rank: &Rank| {
        rank.ops.len() < FEWEST_OPS
            && rank.members.iter().any(|m| m.history == History::Window && m.rows.is_empty())
    };
    job.ranks().iter().all(|rank| rank.damage.is_none()) && !job.ranks().iter().all(is_short)
}

fn stuck_ops(graph: &Graph) -> Vec<StuckOp> {
    let waiters = graph.stuck().flat_map(|(_, op)| &op.inside);
    let global = |rank: usize| graph.matching.rank(rank).rank;
    sorted(
        waiters
            .filter_map(|waiter| Some(StuckOp { rank: global(waiter.rank), op: waiter.entry?.0 })),
    )
}
