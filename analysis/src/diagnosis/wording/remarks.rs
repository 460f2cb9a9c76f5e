//! The words for a job without a fault, and the remarks that go with any verdict.

use collscope_model::WorkResult;
use collscope_model::job::{History, Liveness, OpState, Rank};

use super::{advice, lines};
use crate::diagnosis::bounds::Currency;
use crate::diagnosis::graph::Graph;
use crate::diagnosis::outlook::Outlook;
use crate::finding::{Finding, FindingKind as Kind, Verdict};
use crate::{Sorted, sorted, words};

const ERRORS_SHOWN: usize = 3;
const UNSTUCK: &str = "nothing is seen to be stuck, but";

pub fn outlook(graph: &Graph, outlook: Outlook) -> Finding {
    let (matching, job) = (graph.matching, graph.matching.job);
    let mut members = job.ranks().iter().flat_map(|rank| &rank.members);
    let wrapped = job.records() > 1 && members.any(|member| member.history == History::Window);
    let (ops, ranks) = (words::count(job.records(), "op"), words::count(job.ranks().len(), "rank"));
    let extent = format!("{}{ops} on {ranks}", if wrapped { "the last " } else { "" });
    let (mut described, mut suspects): (&[u32], &[u32]) = (&[], &[]);
    let summary = match &outlook {
        Outlook::Finished => format!("{extent} finished, in agreement"),
        Outlook::CallsAgree => format!("the calls agree: {extent}"),
        Outlook::Running => format!("the job is live and nothing is stuck; {extent} agree"),
        Outlook::NoOps => "the input holds no ops".into(),
        Outlook::Unmatched => {
            "the input does not say which ranks share a communicator, so calls cannot be matched"
                .into()
        }
        Outlook::Lost(ranks) if ranks.is_empty() => format!("{UNSTUCK} some files cannot be read"),
        Outlook::Lost(ranks) => {
            format!("{UNSTUCK} the records of {} are missing or incomplete", words::ranks(ranks))
        }
        Outlook::Failed(ranks) => {
            described = ranks;
            format!("an op failed on {}, and nothing shows why", words::ranks(ranks))
        }
        Outlook::JustWaiting(ranks) => {
            format!("the records end while {} had only just begun to wait", words::ranks(ranks))
        }
        Outlook::Short(ranks) => {
            (described, suspects) = (ranks, ranks);
            let who = words::ranks(ranks);
            format!("{who} issued fewer ops than the rest, yet nobody is seen to wait")
        }
        Outlook::Unconfirmed => {
            format!("the calls agree ({extent}), but nothing shows that they finished")
        }
        Outlook::OutOfStep => {
            "nothing is stuck, but the records were taken at different moments".into()
        }
        Outlook::Partial => "the input mentions only some of the calls".into(),
    };
    let finding = Finding::new(outlook.verdict(), summary).suspecting(suspects.iter().copied());
    if outlook.verdict() != Verdict::Inconclusive {
        return finding;
    }
    let whereabouts = lines::whereabouts(graph, &lines::records(matching, described));
    finding.with(whereabouts).with(advice::what_to_record(job))
}

/// What else a reader should know, apart from what the `causes` say.
pub fn remarks(graph: &Graph, causes: &[Finding]) -> Vec<Finding> {
    let (matching, ranks) = (graph.matching, graph.matching.job.ranks());
    let hung = causes
        .first()
        .is_some_and(|first| first.is_fault() && first.kind != Verdict::Straggler.into());
    let named = sorted(causes.iter().flat_map(|cause| &cause.culprits).copied());
    let unnamed = |mut ranks: Vec<u32>| {
        ranks.retain(|rank| !named.has(*rank));
        ranks
    };
    let those = |is: &dyn Fn(&Rank) -> bool| {
        ranks.iter().filter(|rank| is(rank)).map(|rank| rank.rank).collect()
    };
    let remark = |kind: Kind, ranks: Vec<u32>, what: &str| {
        (!ranks.is_empty()).then(|| Finding::new(kind, format!("{} {what}", words::ranks(&ranks))))
    };
    // The records of a live job are read one after another, so some are always a few ops behind.
    let is_live = |rank: &Rank| rank.liveness == Liveness::Alive && !rank.may_be_stale;
    let behind = (0..ranks.len())
        .filter(|&at| graph.bounds.currency[at] == Currency::Behind && !is_live(&ranks[at]));
    let behind = matching.globals(behind);
    let full = those(&|rank| {
        rank.comms_left_out > 0 || rank.members.iter().any(|member| member.unrecorded > 0)
    });
    let silent = those(&|rank| !hung && rank.liveness == Liveness::Silent);
    let late = those(&|rank| !hung && rank.ops.iter().any(|op| op.state == OpState::Late));
    let damaged = those(&|rank| rank.damage.is_some());
    let remarks = [
        remark(Kind::NoRecord, unnamed(matching.ranks_without_record.clone()), "left no record"),
        remark(
            Kind::IncompleteRecord,
            damaged,
            "left a damaged record, which is not held against it",
        ),
        remark(Kind::IncompleteRecord, full, "had no room to record everything"),
        remark(Kind::StaleRecord, behind, "went on after the record that is here was taken"),
        remark(Kind::NoHeartbeat, unnamed(silent), "stopped without shutting down"),
        remark(Kind::FinishedLate, late, "had ops that finished only after their timeout"),
        dropped(graph),
    ];

    let errors = ranks.iter().flat_map(|rank| {
        rank.members.iter().filter_map(|member| Some((member.error.as_deref()?, rank.rank)))
    });
    let errors = sorted(errors);
    let mut errors: Vec<_> = errors.chunk_by(|a, b| a.0 == b.0).collect();
    errors.sort_by_key(|same| std::cmp::Reverse(same.len()));
    let errors = errors.into_iter().take(ERRORS_SHOWN).map(|same| {
        let ranks = same.iter().map(|error| error.1).collect();
        remark(Kind::LibraryError, ranks, &format!("reported: {}", same[0].0))
    });
    remarks.into_iter().chain(errors).flatten().collect()
}

/// Ops that ended without a result, on ranks whose other ops have one.
fn dropped(graph: &Graph) -> Option<Finding> {
    let matching = graph.matching;
    let firsts = matching.job.ranks().iter().enumerate().filter_map(|(at, rank)| {
        graph.timeline.ranks[at].last_done?;
        let mut watched = rank.ops.iter().filter(|op| rank.member_of(op).unwatched.is_none());
        let op = watched.find(|op| op.state == OpState::Ended(WorkResult::Unknown))?;
        Some((words::op_on(matching, at, op) + &words::site(op), at))
    });
    let firsts: Vec<(String, usize)> = firsts.collect();
    firsts.first()?;
    let who = words::names(matching, firsts.iter().map(|first| first.1));
    let line = |ranks: &[usize], op: &str| vec![format!("{}: {op}", words::names(matching, ranks))];
    let summary = format!("{who} dropped ops that were not seen to finish");
    Some(Finding::new(Kind::DroppedOp, summary).with(words::by_text(firsts, line)))
}
