//! The verdict on a job in which no fault was found, and the remarks that go with any verdict.

use collscope_model::job::{History, Liveness, OpRecord, OpState, Rank};

use super::index::{has_failed, is_unreported};
use super::scene::{LIVE_PATIENCE, Scene};
use super::verdict::{Finding, FindingKind, Verdict, sorted};
use super::{tell, words};

const ERRORS_SHOWN: usize = 3;

fn extent(scene: &Scene) -> String {
    let job = scene.index.job;
    let mut members = job.ranks().iter().flat_map(|rank| &rank.members);
    let wrapped = members.any(|member| member.history == collscope_model::job::History::Window);
    let (ops, ranks) = (words::count(job.records(), "op"), words::count(job.ranks().len(), "rank"));
    format!("{}{ops} on {ranks}", if wrapped && job.records() > 1 { "the last " } else { "" })
}

fn cannot_tell(scene: &Scene, why: String) -> Finding {
    Finding::new(Verdict::Inconclusive, why).with(words::advice(scene.index.job))
}

/// Why the ranks' calls could not all be compared, if so.
fn unmatched(scene: &Scene) -> Option<Finding> {
    let (index, job) = (scene.index, scene.index.job);
    let unidentified = job.ranks().iter().any(|rank| {
        let unknown = |op: &OpRecord| job.comm(rank.member_of(op).comm).unidentified;
        let any = rank.members.iter().any(|member| job.comm(member.comm).unidentified);
        (!rank.identified && !rank.ops.is_empty()) || (any && rank.ops.iter().any(unknown))
    });
    let why = if job.records() == 0 && index.lanes.is_empty() {
        "the input holds no ops".to_owned()
    } else if unidentified {
        "the input does not say which ranks share a communicator, so calls cannot be matched"
            .to_owned()
    } else if index.unrecorded.len() >= job.ranks().len() {
        format!("the records of {} are missing", words::ranks(&index.unrecorded))
    } else {
        return None;
    };
    Some(cannot_tell(scene, why))
}

fn is_partial(scene: &Scene) -> bool {
    let mut members = scene.index.job.ranks().iter().flat_map(|rank| &rank.members);
    members.any(|member| member.history == History::Mentioned)
}

/// The verdict of a rehearsal in which nothing went wrong.
pub(super) fn agreement(scene: &Scene) -> Finding {
    let unrecorded = &scene.index.unrecorded;
    unmatched(scene).unwrap_or_else(|| {
        if !unrecorded.is_empty() {
            cannot_tell(scene, format!("the calls of {} are missing", words::ranks(unrecorded)))
        } else if is_partial(scene) {
            cannot_tell(scene, "the input mentions only some of the calls".to_owned())
        } else {
            Finding::new(Verdict::Healthy, format!("the calls agree: {}", extent(scene)))
        }
    })
}

/// The ranks with ops that they made last and that nothing shows to have finished.
pub(super) fn unconfirmed(scene: &Scene) -> Vec<usize> {
    let unconfirmed = |&rank: &usize| {
        let (record, stance) = (scene.index.rank(rank), &scene.ranks[rank]);
        let mut last = record.ops[stance.last_done.map_or(0, |done| done + 1)..].iter();
        let destroyed = |op: &OpRecord| op.state == OpState::Unknown && record.member_of(op).closed;
        !stance.behind && last.any(|op| !op.state.is_complete() && !destroyed(op))
    };
    (0..scene.ranks.len()).filter(unconfirmed).collect()
}

/// `healthy`, `running` or `inconclusive`.
pub(super) fn without_a_fault(scene: &Scene) -> Finding {
    let (index, ranks) = (scene.index, scene.index.job.ranks());
    let all = || 0..ranks.len();
    let named = |ranks: &[usize]| words::ranks(&index.globals(ranks.iter().copied()));
    let waiting: Vec<usize> = all().filter(|&rank| !scene.ranks[rank].waits.is_empty()).collect();
    let behind: Vec<usize> = all().filter(|&rank| scene.ranks[rank].behind).collect();
    let unconfirmed = unconfirmed(scene);
    let failed = all().filter(|&r| ranks[r].ops.iter().any(|op| has_failed(op.state)));
    let failed: Vec<usize> = if scene.trouble.is_some() { failed.collect() } else { Vec::new() };

    // A dump taken on request shows a job in motion as well as a heartbeat does.
    let in_motion = |rank: usize| match ranks[rank].liveness {
        Liveness::Alive => true,
        Liveness::Unknown => {
            let unsettled = !(waiting.is_empty() && behind.is_empty());
            unsettled && scene.quiet(rank).is_some_and(|quiet| quiet < LIVE_PATIENCE)
        }
        Liveness::Exited | Liveness::Silent => false,
    };
    let blind = |&rank: &usize| {
        ranks[rank].ops.last().is_some_and(|op| is_unreported(op.state))
            && scene.quiet(rank).is_none_or(|quiet| quiet >= LIVE_PATIENCE)
    };
    let may_hang = !unconfirmed.is_empty() && unconfirmed.iter().all(blind);
    if failed.is_empty() && !may_hang && all().any(in_motion) {
        let summary = format!("the job is live and nothing is stuck; {} agree", extent(scene));
        return Finding::new(Verdict::Running, summary);
    }
    if let Some(finding) = unmatched(scene) {
        return finding;
    }

    let uneven =
        (0..index.lanes.len()).filter(|&lane| !index.lanes[lane].is_transfer).flat_map(|lane| {
            let most = index.seats_of(lane).iter().map(|seat| seat.issued).max().unwrap_or(0);
            let short =
                index.seats_of(lane).iter().filter(move |seat| seat.counted && seat.issued < most);
            short.map(|seat| seat.rank)
        });
    let short = sorted(uneven.filter(|&rank| !scene.ranks[rank].behind));
    let others_exited =
        all().all(|r| scene.ranks[r].behind || ranks[r].liveness == Liveness::Exited);
    let trusted = |rank: usize| ranks[rank].ops.last().is_none_or(|op| op.end.is_some());
    let (why, suspects) = if !failed.is_empty() {
        (format!("an op failed on {}, and nothing shows why", named(&failed)), Vec::new())
    } else if !waiting.is_empty() {
        (
            format!("the records end while {} had only just begun to wait", named(&waiting)),
            Vec::new(),
        )
    } else if !short.is_empty() {
        (
            format!("{} issued fewer ops than the rest, yet nobody is seen to wait", named(&short)),
            short,
        )
    } else if !unconfirmed.is_empty() {
        (
            format!("the calls agree ({}), but nothing shows that they finished", extent(scene)),
            Vec::new(),
        )
    } else if !behind.is_empty() && !others_exited {
        ("nothing is stuck, but the records were taken at different moments".to_owned(), Vec::new())
    } else if is_partial(scene) && (job_is_only_mentioned(scene) || !all().all(trusted)) {
        ("the input mentions only some of the calls".to_owned(), Vec::new())
    } else if !index.unrecorded.is_empty() && !all().all(|rank| trusted(rank) || others_exited) {
        let lost = words::ranks(&index.unrecorded);
        (
            format!(
                "{lost} left no record, and the others' do not tell a failed op from a finished one"
            ),
            vec![],
        )
    } else {
        return Finding::new(Verdict::Healthy, format!("{} finished, in agreement", extent(scene)));
    };
    let details = tell::whereabouts(scene, if failed.is_empty() { &suspects } else { &failed });
    let mut finding = cannot_tell(scene, why).suspecting(index.globals(suspects));
    finding.details.splice(..0, details);
    finding
}

fn job_is_only_mentioned(scene: &Scene) -> bool {
    let mut members = scene.index.job.ranks().iter().flat_map(|rank| &rank.members);
    members.all(|member| member.history == History::Mentioned)
}

/// What else a reader should know, apart from what is said of the `named` global ranks.
pub(super) fn remarks(scene: &Scene, named: &[u32], hung: bool) -> Vec<Finding> {
    let (index, ranks) = (scene.index, scene.index.job.ranks());
    let unnamed = |mut ranks: Vec<u32>| {
        ranks.retain(|rank| named.binary_search(rank).is_err());
        ranks
    };
    let those =
        |is: &dyn Fn(usize) -> bool| index.globals((0..ranks.len()).filter(|&rank| is(rank)));
    let remark = |kind: FindingKind, ranks: Vec<u32>, what: &str| {
        let summary = format!("{} {what}", words::ranks(&ranks));
        (!ranks.is_empty()).then(|| Finding::new(kind, summary))
    };
    let silent = those(&|rank| !hung && ranks[rank].liveness == Liveness::Silent);
    let late = those(&|rank| !hung && ranks[rank].ops.iter().any(|op| op.state == OpState::Late));
    // The records of a live job are read one after another, so some are always a few ops behind.
    let is_live = |rank: &Rank| rank.liveness == Liveness::Alive && !rank.may_be_stale;
    let behind = those(&|rank| scene.ranks[rank].behind && !is_live(&ranks[rank]));
    let errors = ranks.iter().enumerate().flat_map(|(at, rank)| {
        rank.members.iter().filter_map(move |member| Some((member.error.as_deref()?, at)))
    });
    let errors = sorted(errors);
    let mut errors: Vec<_> = errors.chunk_by(|a, b| a.0 == b.0).collect();
    errors.sort_by_key(|same| std::cmp::Reverse(same.len()));
    let errors = errors.into_iter().take(ERRORS_SHOWN).map(|same| {
        let reporters = index.globals(same.iter().map(|error| error.1));
        remark(FindingKind::LibraryError, reporters, &format!("reported: {}", same[0].0))
    });
    let remarks = [
        remark(FindingKind::NoRecord, unnamed(index.unrecorded.clone()), "left no record"),
        remark(FindingKind::StaleRecord, behind, "went on after the record that is here was taken"),
        remark(FindingKind::NoHeartbeat, unnamed(silent), "stopped without shutting down"),
        remark(FindingKind::FinishedLate, late, "had ops that finished only after their timeout"),
    ];
    remarks.into_iter().chain(errors).flatten().collect()
}
