//! Finds the global rank of each process that the logs mention.
//!
//! A pid, a local rank, a launcher's task and a place in a group each stand for a global rank only
//! where the logs show that they do, or show nothing against it.

use std::path::Path;
use std::sync::Arc;

use collscope_model::Job;
use collscope_model::job::{MAX_RANKS, ObservationKind};
use rustc_hash::{FxHashMap, FxHashSet};

use super::patterns::Meaning;
use super::speaker::Who;
use super::{Log, Mention};
use crate::import::files::Pattern;

/// Where the job's ranks ran.
#[derive(Default)]
pub struct Directory {
    /// How many ranks there are, if a line says so.
    pub size: Option<u32>,
    /// No line shows a group whose places differ from the global ranks.
    pub places_are_ranks: bool,
    processes: FxHashMap<u32, (Option<Arc<str>>, Option<u32>)>,
    /// Each host's name, by that name without its domain, and by its addresses.
    hosts: FxHashMap<Arc<str>, Arc<str>>,
}

impl Directory {
    /// A rank's host and pid.
    pub fn process(&self, rank: u32) -> (Option<Arc<str>>, Option<u32>) {
        self.processes.get(&rank).cloned().unwrap_or_default()
    }

    /// The name of a host of the job.
    pub fn known_host(&self, host: &str) -> Option<Arc<str>> {
        self.hosts.get(without_domain(host)).cloned()
    }

    pub fn host_name(&self, host: &Arc<str>) -> Arc<str> {
        self.known_host(host).unwrap_or_else(|| host.clone())
    }

    fn add_host(&mut self, alias: &str, name: &Arc<str>) {
        let name = self.host_name(name);
        self.hosts.entry(without_domain(alias).into()).or_insert(name);
    }
}

fn is_address(host: &str) -> bool {
    host.parse::<std::net::IpAddr>().is_ok()
}

fn without_domain(host: &str) -> &str {
    host.split('.').next().filter(|_| !is_address(host)).unwrap_or(host)
}

/// An address that no line ties to a name may be any host's.
fn may_be_one(host: &str, other: &str) -> bool {
    host == other || is_address(host) != is_address(other)
}

fn all(logs: &[Log]) -> impl Iterator<Item = &Mention> + Clone {
    logs.iter().flat_map(|log| &log.mentions)
}

fn nameless(logs: &mut [Log]) -> impl Iterator<Item = &mut Mention> {
    logs.iter_mut().flat_map(|log| &mut log.mentions).filter(|mention| mention.who.rank.is_none())
}

/// Fills in every rank that can be told.
pub fn ranks(logs: &mut [Log], job: &Job, warnings: &mut Vec<String>) -> Directory {
    let mut directory = Directory::default();
    let recorded: Vec<Who> = job
        .ranks()
        .iter()
        .filter(|rank| rank.identified)
        .map(|rank| Who {
            rank: Some(rank.rank),
            host: rank.host.clone(),
            pid: rank.pid,
            ..Who::default()
        })
        .collect();
    for mention in all(logs).filter(|mention| mention.meaning == Meaning::HasAddress) {
        if let Some((address, host)) = mention.peer.as_ref().zip(mention.who.host.as_ref()) {
            directory.add_host(address, host);
        }
    }
    for host in recorded.iter().chain(all(logs).map(|m| &m.who)).filter_map(|who| who.host.as_ref())
    {
        directory.add_host(host, host);
    }

    let stated = all(logs).filter(|m| m.meaning != Meaning::Joins).filter_map(|m| m.size).max();
    directory.size = stated.or(by_communicator(logs, job)).filter(|&size| size <= MAX_RANKS);
    by_bus(logs, &directory);
    by_pid(logs, &recorded, &directory);
    by_task(logs, &directory);
    by_file(logs);
    by_local_rank(logs, warnings);
    by_pid(logs, &recorded, &directory);
    directory.places_are_ranks = by_place(logs);

    for who in recorded.iter().chain(all(logs).map(|mention| &mention.who)) {
        let Some(rank) = who.rank else { continue };
        let host = who.host.as_ref().map(|host| directory.host_name(host));
        let known = directory.processes.entry(rank).or_default();
        *known = (known.0.take().or(host), known.1.or(who.pid));
    }
    directory
}

/// Places in NCCL's largest communicator are global ranks, if it spans the job. Returns its size.
fn by_communicator(logs: &mut [Log], job: &Job) -> Option<u32> {
    let size = all(logs).filter(|m| m.meaning == Meaning::Joins).filter_map(|m| m.size).max()?;
    let is_widest =
        |mention: &Mention| mention.meaning == Meaning::Joins && mention.size == Some(size);
    let mut holders = FxHashMap::default();
    let spans = job.world_size().is_none_or(|known| known == size)
        && all(logs).all(|mention| mention.who.rank < Some(size))
        && all(logs).filter(|mention| is_widest(mention)).all(|Mention { who, .. }| {
            let process = (who.host.clone(), who.pid);
            who.rank.is_none_or(|rank| who.place == Some(rank))
                && *holders.entry(who.place).or_insert(process.clone()) == process
        });
    for mention in nameless(logs).filter(|mention| spans && is_widest(mention)) {
        mention.who.rank = mention.who.place.filter(|&place| place < size);
    }
    spans.then_some(size)
}

/// The kernel names a GPU by its address, which is the same on hosts of one make.
fn by_bus(logs: &mut [Log], directory: &Directory) {
    let host = |who: &Who| who.host.as_ref().map(|host| directory.host_name(host));
    let mut users: FxHashMap<_, FxHashSet<u32>> = FxHashMap::default();
    for mention in all(logs) {
        if let Some((bus, rank)) = mention.bus.zip(mention.who.rank) {
            users.entry((bus, host(&mention.who))).or_default().insert(rank);
            users.entry((bus, None)).or_default().insert(rank);
        }
    }
    for mention in nameless(logs).filter(|mention| mention.meaning != Meaning::Joins) {
        let users = mention.bus.and_then(|bus| users.get(&(bus, host(&mention.who))));
        mention.who.rank =
            users.filter(|all| all.len() == 1).and_then(|all| all.iter().next().copied());
    }
}

/// A pid names the one rank that is known to have it. Containers give the same pids on every host.
fn by_pid(logs: &mut [Log], recorded: &[Who], directory: &Directory) {
    type Holder = (Option<usize>, Option<Arc<str>>, Option<u32>, u32);
    let mut holders: FxHashMap<u32, FxHashSet<Holder>> = FxHashMap::default();
    let host = |who: &Who| who.host.as_ref().map(|host| directory.host_name(host));
    let logged = logs
        .iter()
        .enumerate()
        .flat_map(|(i, log)| log.mentions.iter().map(move |m| (Some(i), &m.who)));
    for (file, who) in recorded.iter().map(|who| (None, who)).chain(logged) {
        if let Some((pid, rank)) = who.pid.zip(who.rank) {
            holders.entry(pid).or_default().insert((file, host(who), who.task, rank));
        }
    }
    for (file, log) in logs.iter_mut().enumerate() {
        let mut known: FxHashMap<Who, Option<u32>> = FxHashMap::default();
        for Mention { who, .. } in
            log.mentions.iter_mut().filter(|mention| mention.who.rank.is_none())
        {
            let Some(holders) = who.pid.and_then(|pid| holders.get(&pid)) else { continue };
            let own_host = host(who);
            let only = |same_file: bool| {
                let fitting = holders.iter().filter(|(other_file, host, task, _)| {
                    (!same_file || *other_file == Some(file))
                        && host
                            .as_ref()
                            .zip(own_host.as_ref())
                            .is_none_or(|(a, b)| may_be_one(a, b))
                        && task.zip(who.task).is_none_or(|(a, b)| a == b)
                });
                let mut ranks = fitting.map(|holder| holder.3);
                ranks.next().filter(|&first| ranks.all(|rank| rank == first))
            };
            let rank =
                *known.entry(who.clone()).or_insert_with(|| only(true).or_else(|| only(false)));
            who.rank = rank;
        }
    }
}

/// A task is a rank, unless tasks are seen to start ranks of their own.
fn by_task(logs: &mut [Log], directory: &Directory) {
    let host = |who: &Who| who.host.as_ref().map(|host| directory.host_name(host));
    let hosts: FxHashMap<u32, Arc<str>> =
        all(logs).filter_map(|m| m.who.rank.zip(host(&m.who))).collect();
    let are_ranks = all(logs).all(|Mention { who, meaning, .. }| {
        let is_elsewhere =
            |task| hosts.get(&task).zip(host(who)).is_some_and(|(a, b)| !may_be_one(a, &b));
        let starts_ranks = *meaning == Meaning::EndedFirst
            || *meaning == Meaning::Reports(ObservationKind::Stopped)
                && who.pid.is_some()
                && who.rank.is_none();
        !starts_ranks
            && who.task.is_none_or(|task| who.rank.map_or(!is_elsewhere(task), |rank| rank == task))
    });
    for Mention { who, .. } in
        nameless(logs).filter(|mention| are_ranks && mention.who.local.is_none())
    {
        who.rank = who.task;
    }
}

/// A file with one process's output is named for it, or is one of several with one speaker each.
fn by_file(logs: &mut [Log]) {
    let is_own = |mention: &Mention| {
        matches!(mention.meaning, Meaning::Says(_) | Meaning::Dies(_) | Meaning::Crashes)
    };
    let speakers = |log: &Log| -> Option<FxHashSet<u32>> {
        let has_launcher = log
            .mentions
            .iter()
            .any(|m| m.who.local.is_some() && !is_own(m) || m.meaning == Meaning::Launches);
        (!has_launcher).then(|| log.mentions.iter().filter_map(|m| m.who.rank).collect())
    };
    let speakers: Vec<_> = logs.iter().map(speakers).collect();
    let sole: FxHashSet<u32> =
        speakers.iter().flatten().filter(|ranks| ranks.len() == 1).flatten().copied().collect();
    let one_each = sole.len() > 1
        && speakers.iter().all(|ranks| ranks.as_ref().is_some_and(|ranks| ranks.len() <= 1));
    for (log, speakers) in logs.iter_mut().zip(speakers) {
        let Some(speakers) = speakers.filter(|ranks| ranks.len() <= 1) else { continue };
        let (speaker, named) = (speakers.into_iter().next(), named_by(&log.path));
        let rank = match (speaker, named.rank) {
            (Some(speaker), Some(named)) => (speaker == named).then_some(named),
            (speaker, named) => named.or(speaker.filter(|_| one_each)),
        };
        for Mention { who, .. } in log.mentions.iter_mut().filter(|mention| is_own(mention)) {
            who.local = who.local.or(named.local);
            who.rank = who.rank.or(rank).or(speaker.filter(|_| named.local.is_some()));
        }
    }
}

/// The process that a path names: `rank3.log`, or torchrun's `attempt_0/3/stderr.log`.
fn named_by(path: &Path) -> Who {
    let pattern = Pattern::of(path);
    let number =
        |place: usize| u32::try_from(pattern.numbers[place]).ok().filter(|&n| n < MAX_RANKS);
    let near =
        |place: &usize| pattern.is_in_file_name(*place) || place + 1 == pattern.numbers.len();
    let rank = (0..pattern.numbers.len()).rev().filter(near).find(|&place| pattern.is_rank(place));
    let is_local =
        pattern.text.rsplit_once('/').is_some_and(|(folder, _)| folder.ends_with("attempt_\0/\0"));
    let local = path.parent().and_then(|folder| folder.file_name()?.to_str()?.parse().ok());
    Who {
        rank: rank.and_then(number),
        local: local.filter(|&n| is_local && n < MAX_RANKS),
        ..Who::default()
    }
}

/// A host, and the global rank of its local rank 0.
type Base = (Option<Arc<str>>, u32);

/// A local rank is counted from its node's first rank, which any line with both numbers gives.
fn by_local_rank(logs: &mut [Log], warnings: &mut Vec<String>) {
    // torchrun's folder of logs has a node's files two levels down.
    let node = |log: &Log| {
        let in_folder = named_by(&log.path).local.is_some();
        log.path.ancestors().nth(if in_folder { 2 } else { 0 }).map(Arc::<Path>::from)
    };
    let mut bases: FxHashMap<_, FxHashSet<Base>> = FxHashMap::default();
    for log in logs.iter() {
        let folder = node(log);
        for Mention { who, .. } in log.mentions.iter().filter(|mention| mention.who.local.is_some())
        {
            let base = who.rank.zip(who.local).and_then(|(rank, local)| rank.checked_sub(local));
            bases
                .entry((folder.clone(), who.task))
                .or_default()
                .extend(base.map(|base| (who.host.clone(), base)));
        }
    }
    // With no such line, only a job that shows no sign of a second node has them start at 0.
    let highest_local = all(logs).filter_map(|mention| mention.who.local).max().unwrap_or(0);
    let hosts: FxHashSet<&str> =
        all(logs).filter_map(|m| Some(without_domain(m.who.host.as_deref()?))).collect();
    let launchers = all(logs).filter(|mention| mention.meaning == Meaning::EndedFirst).count();
    let stated: FxHashSet<u32> = bases.values().flatten().map(|base| base.1).collect();
    let is_one_node = hosts.len() <= 1
        && launchers <= 1
        && (stated.len() == 1 && stated.contains(&0) && bases.len() <= 2
            || stated.is_empty()
                && bases.len() == 1
                && all(logs)
                    .filter_map(|m| m.who.rank.or(m.who.place))
                    .min()
                    .is_none_or(|least| least <= highest_local + 1));
    let mut assumed = false;
    for log in logs {
        let folder = node(log);
        for Mention { who, .. } in
            log.mentions.iter_mut().filter(|mention| mention.who.rank.is_none())
        {
            let Some(local) = who.local else { continue };
            let known = &bases[&(folder.clone(), who.task)];
            let fitting = known
                .iter()
                .filter(|(host, _)| who.host.is_none() || host.is_none() || *host == who.host);
            let mut fitting = fitting.map(|base| base.1);
            let base = fitting.next().filter(|&first| fitting.all(|base| base == first));
            assumed |= is_one_node && stated.is_empty();
            who.rank = base
                .or(is_one_node.then_some(0))
                .map(|base| base + local)
                .filter(|&rank| rank < MAX_RANKS);
        }
    }
    if assumed {
        warnings.push(
            "the log gives only local ranks and shows one node, so they are taken as global ranks"
                .into(),
        );
    }
}

/// A place in a group is a global rank if no line shows otherwise, and no two processes claim one.
fn by_place(logs: &mut [Log]) -> bool {
    let placed = || all(logs).filter(|m| m.who.place.is_some() && m.meaning != Meaning::Joins);
    let mut claims = FxHashMap::default();
    let are_ranks = placed().all(|mention| match mention.who.rank {
        Some(rank) => mention.who.place == Some(rank),
        None if mention.kind() != ObservationKind::Timeout || mention.id.is_none() => true,
        None => *claims.entry(mention.who.place).or_insert(mention.id) == mention.id,
    });
    for mention in nameless(logs).filter(|mention| are_ranks && mention.meaning != Meaning::Joins) {
        mention.who.rank = mention.who.place;
    }
    are_ranks
}
