//! Builds a job from watchdog lines. They mention only the ops that failed.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use collscope_model::job::{
    Call, CommId, History, JobBuilder, Member, OpRecord, OpState, Progress, Rank, Source,
};
use collscope_model::{Job, OpKind, WorkResult};
use rustc_hash::{FxHashMap, FxHashSet};

use super::pairing::Failures;
use super::{Report, Speaker};
use crate::import::limits::MAX_MEMBERSHIPS;

/// The name of the default group.
const WORLD: &str = "0";

pub type Line<'a> = (&'a Path, &'a Report);

/// A process, by the best name that its lines give.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Who {
    Global(u32),
    /// It is known only by what tells its lines from the others'.
    Unknown(Option<Arc<str>>, Option<u32>, Option<u32>, Option<u64>),
}

/// The lines of one process, and the failed ops that they describe.
struct Process<'a> {
    who: Who,
    lines: Vec<Line<'a>>,
    failures: Failures<'a>,
}

/// The job that printed the lines.
pub fn job(lines: Vec<Line<'_>>) -> Job {
    let mut job = JobBuilder::default();
    let processes = processes(lines, &mut job);
    let known = |who: &Who| if let Who::Global(rank) = who { Some(*rank) } else { None };
    let mut unused =
        processes.iter().filter_map(|process| known(&process.who)).max().map_or(0, |rank| rank + 1);
    // A line that names no group is of the default one if every such rank has its own place in it.
    let all_in_world = processes.iter().all(|Process { who, lines, failures }| {
        let mut bare = lines
            .iter()
            .filter(|(_, r)| r.tag.is_none() && r.failed.is_none_or(|n| failures.tag(n).is_none()));
        bare.all(|(_, r)| {
            known(who).is_some_and(|rank| local_rank(r).is_none_or(|place| place == rank))
        })
    });
    if let Some(size) = world_size(&processes).filter(|&size| size >= unused) {
        job.set_world_size(size);
    }
    let mut untagged: FxHashSet<CommId> = FxHashSet::default();
    for Process { who, lines, failures } in processes {
        let mut rank = Rank::new(known(&who).unwrap_or(unused), Source::TorchWatchdog);
        rank.identified = known(&who).is_some();
        unused += u32::from(!rank.identified);
        rank.may_be_stale = true;
        rank.path = Some(lines[0].0.to_owned());
        rank.host = lines.iter().find_map(|(_, report)| report.speaker.host.clone());
        rank.pid = lines.iter().find_map(|(_, report)| report.speaker.pid);
        fill(&mut rank, &lines, &failures, all_in_world, &mut untagged, &mut job);
        job.add_rank(rank);
    }
    check_groups(&untagged, &mut job);
    job.finish()
}

fn processes<'a>(lines: Vec<Line<'a>>, job: &mut JobBuilder) -> Vec<Process<'a>> {
    let mut by_who: BTreeMap<Who, Vec<Line<'a>>> = BTreeMap::new();
    for (who, line) in identify(&lines, job).into_iter().zip(lines) {
        by_who.entry(who).or_default().push(line);
    }
    let process = |(who, lines): (Who, Vec<Line<'a>>)| {
        let failures = Failures::new(lines.iter().map(|line| line.1));
        Process { who, lines, failures }
    };
    by_who.into_iter().map(process).collect()
}

/// The size of the default group, if its ops show one and agree on it.
fn world_size(processes: &[Process<'_>]) -> Option<u32> {
    let mut sizes = Vec::new();
    for Process { who, lines, failures } in processes {
        let Who::Global(_) = who else { return None };
        sizes.extend(lines.iter().filter_map(|(_, report)| {
            let tag = report.tag.as_ref().filter(|tag| &*tag.id == WORLD)?;
            failures.work(report.failed?, Some(tag))?.group_size
        }));
    }
    sizes.first().copied().filter(|first| sizes.iter().all(|size| size == first))
}

fn local_rank(report: &Report) -> Option<u32> {
    report.tag.as_ref().map(|tag| tag.rank).or(report.work.as_ref()?.rank)
}

/// Who printed each line. Without `[rankN]:`, the rank in a line is its place in some group; that
/// is the global rank only if no two processes claim it and no line names another group.
fn identify(lines: &[Line<'_>], job: &mut JobBuilder) -> Vec<Who> {
    // A message is repeated without the prefix when its exception ends the process.
    let message = |report: &Report| {
        let work = report.work.as_ref()?;
        Some((report.failed, work.rank, work.ran_ms?))
    };
    let mut said: FxHashMap<_, u32> = FxHashMap::default();
    let mut named: FxHashMap<(u32, Option<&str>), u32> = FxHashMap::default();
    for (_, report) in lines {
        let Speaker { global: Some(global), host, pid, .. } = &report.speaker else { continue };
        said.extend(message(report).map(|message| (message, *global)));
        named.extend(pid.map(|pid| ((pid, host.as_deref()), *global)));
    }
    let global = |report: &Report| {
        let Speaker { global, host, pid, .. } = &report.speaker;
        let by_pid = || named.get(&((*pid)?, host.as_deref())).copied();
        global.or_else(by_pid).or_else(|| said.get(&message(report)?).copied())
    };

    let nameless: Vec<&Report> =
        lines.iter().map(|line| line.1).filter(|r| global(r).is_none()).collect();
    let mut claims: FxHashMap<Option<u32>, _> = FxHashMap::default();
    let unique =
        nameless.iter().filter_map(|r| message(r)).all(|m| *claims.entry(m.1).or_insert(m) == m);
    let in_world = nameless.iter().all(|r| r.tag.as_ref().is_none_or(|tag| &*tag.id == WORLD));
    let is_global = unique && in_world && said.is_empty();
    if !nameless.is_empty() {
        job.warn(if is_global {
            "the watchdog lines have no [rankN] prefix; each [Rank N] is taken as a global rank"
        } else {
            "some watchdog lines have no [rankN] prefix, and [Rank N] is only a place in a group"
        });
    }
    let who = |&(_, report): &Line<'_>| {
        let own = local_rank(report);
        global(report).or(own.filter(|_| is_global)).map(Who::Global).unwrap_or_else(|| {
            let Speaker { host, pid, label, .. } = report.speaker.clone();
            match pid {
                Some(_) => Who::Unknown(host, pid, None, None),
                None => Who::Unknown(host, label, own, report.failed),
            }
        })
    };
    lines.iter().map(who).collect()
}

/// Gives the rank the groups and ops that its lines mention.
fn fill(
    rank: &mut Rank,
    lines: &[Line<'_>],
    failures: &Failures<'_>,
    all_in_world: bool,
    untagged: &mut FxHashSet<CommId>,
    job: &mut JobBuilder,
) {
    let mut members: FxHashMap<CommId, usize> = FxHashMap::default();
    let mut seen = FxHashSet::default();
    for (_, report) in lines {
        let tag = report.tag.as_ref().or_else(|| failures.tag(report.failed?));
        let place = tag.map(|tag| tag.rank).or(local_rank(report));
        let comm = match tag {
            Some(tag) => job.comm("nccl", &tag.id),
            None if all_in_world => job.comm("nccl", WORLD),
            None => job.comm("nccl", "unknown"),
        };
        match tag {
            Some(tag) if tag.desc.is_some() => job.comm_mut(comm).name = tag.desc.clone(),
            Some(_) => {}
            None => _ = untagged.insert(comm),
        }
        let index = *members.entry(comm).or_insert_with(|| {
            rank.members.push(Member::new(comm, place, History::Mentioned));
            rank.members.len() - 1
        });
        let member = &mut rank.members[index];
        if let Some((enqueued, completed)) = report.status {
            member.progress.enqueued = member.progress.enqueued.max(Some(enqueued));
            member.progress.completed = member.progress.completed.max(Some(completed));
        }
        let unnumbered = report.work.as_deref().filter(|_| report.failed.is_none());
        if report.failed.is_none() && unnumbered.is_none() || !seen.insert((comm, report.failed)) {
            continue;
        }
        let work = unnumbered.or_else(|| failures.work(report.failed?, tag));
        let error = work.and_then(|work| work.error.clone());
        let result = if error.is_some() { WorkResult::CommError } else { WorkResult::Timeout };
        member.error = member.error.take().or(error);
        let call = Arc::new(work.map_or(Call::new(OpKind::Other), |work| work.call.clone()));
        let mut op = OpRecord::new(
            call,
            index as u32,
            report.failed.unwrap_or(0).saturating_sub(1),
            OpState::Ended(result),
        );
        op.op_count = report.failed;
        rank.ops.push(op);
    }
    rank.ops.sort_by_key(|op| (op.member, op.seq));
}

/// Marks the groups whose ranks or numbers cannot be matched.
fn check_groups(untagged: &FxHashSet<CommId>, job: &mut JobBuilder) {
    let mut places = FxHashSet::default();
    let mut doubtful = FxHashSet::default();
    let mut with_transfers = FxHashSet::default();
    let mut with_batches = FxHashSet::default();
    let mut numbers: FxHashMap<CommId, (u64, u64)> = FxHashMap::default();
    let mut lengths: FxHashMap<CommId, u32> = FxHashMap::default();
    let mut memberships = 0;
    for rank in job.ranks_mut() {
        for member in &mut rank.members {
            // A group's list of ranks grows to the highest place that a line claims.
            let (listed, place) =
                (lengths.entry(member.comm).or_default(), member.comm_rank.unwrap_or(0));
            memberships += place.saturating_sub(*listed) as usize;
            *listed = place.max(*listed);
            member.comm_rank = member.comm_rank.filter(|_| memberships <= MAX_MEMBERSHIPS);
            if !rank.identified
                || member.comm_rank.is_some() && !places.insert((member.comm, member.comm_rank))
            {
                doubtful.insert(member.comm);
            }
        }
        let mut firsts = FxHashSet::default();
        for op in rank.ops.iter().filter(|op| firsts.insert(op.member)) {
            let comm = rank.members[op.member as usize].comm;
            with_transfers.extend(op.call.kind.is_p2p().then_some(comm));
            with_batches.extend((op.call.name.as_deref() == Some("coalesced")).then_some(comm));
            let (least, most) = numbers.entry(comm).or_insert((op.seq, op.seq));
            (*least, *most) = (op.seq.min(*least), op.seq.max(*most));
        }
    }
    // Sends and receives are numbered apart from collectives, and differently on each rank.
    for member in job.ranks_mut().iter_mut().flat_map(|rank| &mut rank.members) {
        if with_transfers.contains(&member.comm) {
            member.progress = Progress::default();
        }
    }
    for (comm, (least, most)) in numbers {
        let assumed =
            untagged.contains(&comm) && (&*job.comm_mut(comm).id != WORLD || most - least > 1);
        doubtful.extend((assumed || with_batches.contains(&comm) && least != most).then_some(comm));
    }
    doubtful.into_iter().for_each(|comm| job.comm_mut(comm).unidentified = true);
}
