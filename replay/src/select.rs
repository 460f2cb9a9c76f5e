//! `--comm`: cuts a job down to one communicator.

use anyhow::{Result, bail};
use collscope_model::Job;
use collscope_model::job::{Comm, CommId, EventKind, JobBuilder, Rank};
use collscope_report::words;
use serde::{Deserialize, Serialize};

const MOST_LISTED: usize = 20;

/// The job with only the calls on the communicator that has this id or name.
pub fn only(job: Job, wanted: &str) -> Result<Job> {
    let id = find(&job, wanted)?;
    let comm = job.comm(id).clone();
    let mut ranks = std::mem::take(job.into_builder().ranks_mut());
    let mut builder = JobBuilder::default();
    let kept = builder.comm(&comm.library, &comm.id);
    ranks.iter_mut().for_each(|rank| keep(rank, id, kept));

    // Ranks keep their numbers, so that a diagnosis names the right ones. It must not take the
    // gaps between them for lost records, unless the communicator does lack some.
    let holders = ranks.iter().filter(|rank| !rank.members.is_empty()).count();
    if comm.size.is_none_or(|size| holders >= size as usize) {
        let (highest, source) = ranks.last().map(|rank| (rank.rank, rank.source)).unzip();
        let absent = |number: &u32| ranks.binary_search_by_key(number, |rank| rank.rank).is_err();
        let gaps = (0..highest.unwrap_or(0)).filter(absent);
        builder.ranks_mut().extend(gaps.filter_map(|number| Some(Rank::new(number, source?))));
    }
    builder.ranks_mut().extend(ranks);
    *builder.comm_mut(kept) = Comm { parent: None, ..comm };
    Ok(builder.finish())
}

fn keep(rank: &mut Rank, comm: CommId, as_comm: CommId) {
    let kept = rank.members.iter().position(|member| member.comm == comm).map(|at| at as u32);
    rank.members = kept.map(|at| rank.members.swap_remove(at as usize)).into_iter().collect();
    rank.members.iter_mut().for_each(|member| member.comm = as_comm);
    rank.ops.retain(|op| Some(op.member) == kept);
    rank.ops.iter_mut().for_each(|op| op.member = 0);
    // Only to be counted. The rest is about communicators that are no longer there.
    rank.events.retain(|event| match event.kind {
        EventKind::Register { member, .. } | EventKind::Deregister { member, .. } => {
            Some(member) == kept
        }
        _ => false,
    });
}

fn find(job: &Job, wanted: &str) -> Result<CommId> {
    let plain = |id: &str| {
        let id = id.trim().to_ascii_lowercase();
        id.strip_prefix("0x").unwrap_or(&id).trim_start_matches('0').to_owned()
    };
    let in_library = |comm: &Comm| wanted.strip_prefix(&*comm.library)?.strip_prefix(':');
    let tests: [&dyn Fn(&Comm) -> bool; 4] = [
        &|comm| *comm.id == *wanted,
        &|comm| comm.name.as_deref() == Some(wanted),
        &|comm| in_library(comm).is_some_and(|rest| *comm.id == *rest || comm.label() == rest),
        &|comm| !plain(wanted).is_empty() && plain(&comm.id) == plain(wanted),
    ];
    for test in tests {
        let found = job.comms().iter().zip(0..).filter(|(comm, _)| test(comm));
        match &found.map(|(_, id)| CommId(id)).collect::<Vec<_>>()[..] {
            [] => {}
            [only] => return Ok(*only),
            _ => {
                bail!("--comm {wanted:?} could be any of these; give its id:\n{}", list(job, test))
            }
        }
    }
    bail!("--comm {wanted:?}: there is no such communicator. The log has:\n{}", listing(job))
}

/// A communicator, as the user is told of it.
#[derive(Serialize, Deserialize)]
pub struct Listed {
    library: String,
    id: String,
    name: Option<String>,
    size: usize,
    /// Those that left a record.
    ranks: Vec<u32>,
}

/// The job's communicators, in its order.
pub fn comms(job: &Job) -> Vec<Listed> {
    let mut ranks = vec![Vec::new(); job.comms().len()];
    for rank in job.ranks() {
        rank.members.iter().for_each(|member| ranks[member.comm.0 as usize].push(rank.rank));
    }
    let listed = |(comm, ranks): (&Comm, Vec<u32>)| Listed {
        library: comm.library.to_string(),
        id: comm.id.to_string(),
        name: comm.name.as_deref().map(str::to_owned),
        size: comm.size.map_or(ranks.len(), |size| size as usize),
        ranks,
    };
    job.comms().iter().zip(ranks).map(listed).collect()
}

/// A few of the job's communicators of each size and name, a line each.
pub fn listing(job: &Job) -> String {
    list(job, |_| true)
}

fn list(job: &Job, wanted: impl Fn(&Comm) -> bool) -> String {
    let all = comms(job).into_iter().zip(job.comms()).filter(|(_, comm)| wanted(comm));
    let mut all: Vec<Listed> = all.map(|(listed, _)| listed).collect();
    all.sort_by(|a, b| (b.size, &a.name, &a.ranks).cmp(&(a.size, &b.name, &b.ranks)));
    let families: Vec<_> = all.chunk_by(|a, b| (a.size, &a.name) == (b.size, &b.name)).collect();
    let share = if all.len() > MOST_LISTED { MOST_LISTED / families.len() } else { all.len() };
    let line = |comm: &Listed| {
        let shared = job.comms().iter().filter(|other| *other.id == comm.id).count() > 1;
        let library = if shared { format!("{}:", comm.library) } else { String::new() };
        let name = comm.name.as_deref().map(|name| format!(" ({})", words::name(name)));
        let (size, ranks) = (words::counted(comm.size, "rank"), words::ranks(&comm.ranks, 4));
        format!(
            "  {library}{}{}: {size}, with records of {ranks}",
            comm.id,
            name.unwrap_or_default()
        )
    };
    let shown = families.iter().flat_map(|family| family.iter().take(share.max(1)));
    let mut lines: Vec<String> = shown.take(MOST_LISTED).map(line).collect();
    if let more @ 1.. = all.len() - lines.len() {
        lines.push(format!("  and {} more, in --check --json", words::count(more as u64)));
    }
    lines.join("\n")
}
