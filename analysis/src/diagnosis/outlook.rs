//! The verdict on a job whose graph has no root. Health must be shown like anything else, so lost
//! evidence never gives it.

use collscope_model::job::{History, Liveness, OpRecord, Rank};

use super::bounds::Currency;
use super::graph::Graph;
use super::timeline::LIVE_PATIENCE;
use crate::finding::Verdict;

/// What a job without a root looks like. Ranks are global.
pub enum Outlook {
    /// Everything is known to have finished.
    Finished,
    /// In a rehearsal, every call returns.
    CallsAgree,
    Running,
    NoOps,
    /// Nothing says which ranks share a communicator.
    Unmatched,
    /// These ranks' records are absent or damaged, or lack communicators.
    Lost(Vec<u32>),
    Failed(Vec<u32>),
    /// These ranks wait, but not for long yet.
    JustWaiting(Vec<u32>),
    /// These ranks issued fewer ops than the rest.
    Short(Vec<u32>),
    /// Nothing shows that the last calls finished.
    Unconfirmed,
    /// The records were taken at different moments.
    OutOfStep,
    /// The input mentions only some ops.
    Partial,
}

impl Outlook {
    pub fn verdict(&self) -> Verdict {
        match self {
            Self::Finished | Self::CallsAgree => Verdict::Healthy,
            Self::Running => Verdict::Running,
            _ => Verdict::Inconclusive,
        }
    }
}

pub fn of(graph: &Graph) -> Outlook {
    let (matching, timeline, bounds) = (graph.matching, graph.timeline, graph.bounds);
    let ranks = matching.job.ranks();
    let those =
        |is: &dyn Fn(usize) -> bool| matching.globals((0..ranks.len()).filter(|&rank| is(rank)));
    let mut histories = ranks.iter().flat_map(|rank| &rank.members).map(|member| member.history);
    let partial = histories.clone().any(|history| history == History::Mentioned);
    let incomplete = those(&|rank| ranks[rank].damage.is_some() || ranks[rank].comms_left_out > 0);
    let lost = crate::sorted(incomplete.iter().chain(&matching.ranks_without_record).copied());
    let whole = lost.is_empty() && matching.job.unattributed_files() == 0;
    if !graph.is_recorded() {
        return match unmatched(graph) {
            Some(outlook) => outlook,
            None if !whole => Outlook::Lost(lost),
            None if partial => Outlook::Partial,
            None => Outlook::CallsAgree,
        };
    }

    let waiting = those(&|rank| !graph.waits[rank].is_empty());
    let behind =
        bounds.currency.iter().any(|c| matches!(c, Currency::PossiblyBehind | Currency::Behind));
    let failed = those(&|rank| timeline.ranks[rank].failure.is_some());
    let unconfirmed = graph.ranks.unconfirmed();
    let moved_lately =
        |rank: usize| timeline.quiet(rank).is_some_and(|quiet| quiet < LIVE_PATIENCE);
    // A dump taken on request shows a job in motion as well as a heartbeat does.
    let in_motion = |rank: usize| match ranks[rank].liveness {
        Liveness::Alive => incomplete.is_empty() || moved_lately(rank),
        Liveness::Unknown => (behind || !waiting.is_empty()) && moved_lately(rank),
        Liveness::Exited | Liveness::Silent => false,
    };
    let blind = |&rank: &usize| {
        ranks[rank].ops.last().is_some_and(|op| op.state.is_unreported()) && !moved_lately(rank)
    };
    let may_hang = !unconfirmed.is_empty() && unconfirmed.iter().all(blind);
    if failed.is_empty() && !may_hang && (0..ranks.len()).any(in_motion) {
        return Outlook::Running;
    }

    let collectives =
        (0..matching.sequences.len()).filter(|&s| !matching.sequences[s].is_transfer());
    let short = matching.globals(collectives.flat_map(|sequence| {
        let ids = matching.participant_ids(sequence);
        let most = ids.clone().map(|id| bounds.issued[id].min).max().unwrap_or(0);
        ids.filter(move |&id| bounds.issued[id].max < most).map(|id| matching.participants[id].rank)
    }));
    let timed = |rank: &Rank| rank.ops.last().is_none_or(|op| op.end.is_some());
    let unseen = graph.ranks.states.iter().any(|state| state.may_wait_unseen)
        || ranks.iter().any(ends_unwatched);
    match unmatched(graph) {
        Some(outlook) => outlook,
        None if !failed.is_empty() => Outlook::Failed(failed),
        None if !waiting.is_empty() => Outlook::JustWaiting(waiting),
        None if !short.is_empty() => Outlook::Short(short),
        None if !unconfirmed.is_empty() => Outlook::Unconfirmed,
        None if !whole => Outlook::Lost(lost),
        None if behind => Outlook::OutOfStep,
        None if unseen => Outlook::Unconfirmed,
        None if partial
            && (histories.all(|history| history == History::Mentioned)
                || !ranks.iter().all(timed)) =>
        {
            Outlook::Partial
        }
        None => Outlook::Finished,
    }
}

/// Whether one of the rank's open communicators ends in an op that the NCCL plugin could not watch.
/// That op may hang on its own stream while later ones on other communicators finish.
fn ends_unwatched(rank: &Rank) -> bool {
    let members = rank.members.iter().zip(0..);
    members.filter(|(member, _)| member.unwatched.is_some() && !member.closed).any(|(_, index)| {
        rank.ops.iter().rfind(|op| op.member == index).is_some_and(|op| op.state.is_unreported())
    })
}

/// Why the ranks' calls could not be compared at all, if so.
fn unmatched(graph: &Graph) -> Option<Outlook> {
    let (matching, job) = (graph.matching, graph.matching.job);
    let unidentified = job.ranks().iter().any(|rank| {
        let unknown = |op: &OpRecord| job.comm(rank.member_of(op).comm).unidentified;
        let any = rank.members.iter().any(|member| job.comm(member.comm).unidentified);
        (!rank.identified && !rank.ops.is_empty()) || (any && rank.ops.iter().any(unknown))
    });
    match () {
        () if job.records() == 0 && matching.sequences.is_empty() => Some(Outlook::NoOps),
        () if unidentified => Some(Outlook::Unmatched),
        () if matching.ranks_without_record.len() >= job.ranks().len() => {
            Some(Outlook::Lost(matching.ranks_without_record.clone()))
        }
        () => None,
    }
}
