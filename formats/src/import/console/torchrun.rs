//! Ties together what one torchrun prints as its workers end.
//!
//! It names the workers that it stops by pid alone, and the one that failed first by its local rank.
//! Only its summary gives global ranks and the host.

use std::sync::Arc;

use collscope_model::job::ObservationKind;
use rustc_hash::FxHashMap;

use super::Mention;
use super::patterns::Meaning;
use super::speaker::Who;

/// One launcher's report that its workers failed.
pub struct Report {
    /// The launcher's own prefix and number.
    pub launcher: (Who, Option<u64>),
    /// Its host, and the global rank of its first worker.
    pub node: Option<(Arc<str>, u32)>,
    /// The pid of the worker that failed first.
    pub pid: u32,
    /// The index of its last mention.
    pub last: usize,
}

/// Gives the workers their ranks, as far as those follow. Returns the reports in order.
pub fn complete(mentions: &mut [Mention]) -> Vec<Report> {
    let node = |who: &Who| Some((who.host.clone()?, who.rank?.checked_sub(who.local?)?));
    let mut by_pid: FxHashMap<u32, Vec<usize>> = FxHashMap::default();
    let mut by_node: FxHashMap<_, Vec<usize>> = FxHashMap::default();
    for (index, mention) in mentions.iter().enumerate().filter(|(_, m)| m.meaning == Meaning::Ended)
    {
        if let Some((pid, node)) = mention.who.pid.zip(node(&mention.who)) {
            by_pid.entry(pid).or_default().push(index);
            by_node.entry(node).or_default().push(index);
        }
    }

    let mut stopped: FxHashMap<_, Vec<usize>> = FxHashMap::default();
    let mut reports = Vec::new();
    for first in 0..mentions.len() {
        let Mention { who, meaning, id, .. } = &mentions[first];
        let (Some(pid), launcher) = (who.pid, (who.node(), *id)) else { continue };
        if *meaning == Meaning::Reports(ObservationKind::Stopped) && who.rank.is_none() {
            stopped.entry(launcher).or_default().push(first);
            continue;
        } else if *meaning != Meaning::EndedFirst {
            continue;
        }
        let is_same = |&index: &usize| {
            let other = &mentions[index].who;
            (other.local, other.task) == (who.local, who.task)
                && who.host.as_ref().is_none_or(|host| Some(host) == other.host.as_ref())
        };
        let after = |indices: &Vec<usize>| {
            indices[indices.partition_point(|&i| i < first)..]
                .iter()
                .take(256)
                .copied()
                .collect::<Vec<_>>()
        };
        let root = by_pid.get(&pid).and_then(|indices| after(indices).into_iter().find(is_same));
        let node = root.and_then(|root| node(&mentions[root].who));
        let mut workers = stopped.remove(&launcher).unwrap_or_default();
        workers.push(first);
        // The first failure is the summary's last entry, which has two lines about it.
        let last = root.map_or(first, |root| {
            root + usize::from(
                mentions.get(root + 1).is_some_and(|next| next.who == mentions[root].who),
            )
        });
        let listed = node.as_ref().map(|node| after(&by_node[node])).unwrap_or_default();
        workers.extend(listed.into_iter().filter(|&index| index <= last));
        number(mentions, &workers, node.as_ref());
        reports.push(Report { launcher, node, pid, last });
    }
    reports
}

/// torchrun starts its workers in the order of their local ranks, so their pids rise. That holds
/// here if it fits each local rank that is known: a worker that ended well is not listed.
fn number(mentions: &mut [Mention], workers: &[usize], node: Option<&(Arc<str>, u32)>) {
    let mut pids: Vec<u32> = workers.iter().filter_map(|&index| mentions[index].who.pid).collect();
    pids.sort_unstable();
    pids.dedup();
    let place = |who: &Who| pids.binary_search(&who.pid?).ok().map(|place| place as u32);
    let fits = |who: &Who| who.local.is_none() || who.local == place(who);
    let in_order = workers.iter().all(|&index| fits(&mentions[index].who));
    for &index in workers {
        let who = &mut mentions[index].who;
        who.local = who.local.or(place(who).filter(|_| in_order));
        if let Some((host, base)) = node {
            who.rank = who.local.map(|local| base + local);
            who.host = Some(host.clone());
        }
    }
}
