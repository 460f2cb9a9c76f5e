//! What the counters of network connections show: each link's traffic, and which is stuck or slow.
//!
//! A *link* is all that one rank sends to another over the network. Ranks here are global ranks.

mod slow;
mod stuck;
#[cfg(test)]
mod tests;
mod wording;

use std::collections::BTreeMap;

use collscope_model::Job;
use collscope_model::job::Link;
use rustc_hash::FxHashSet;
use serde::Serialize;

pub use slow::SlowLink;
pub use stuck::{Side, StuckLink};
pub(crate) use wording::{explain_hang, slow_findings};

/// What one rank has sent to another, over all channels and communicators.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LinkTraffic {
    /// The sender.
    pub from: u32,
    /// The receiver.
    pub to: u32,
    /// All bytes, with those of NCCL's protocols.
    pub bytes: u64,
    /// The sampled bytes over their time on the wire, in GB/s.
    pub gbs: Option<f64>,
}

/// Every link that has carried data, by sender and receiver.
pub fn traffic(job: &Job) -> Vec<LinkTraffic> {
    // The proxies of several processes may each carry some of a link's channels, side by side.
    let mut on_comm = BTreeMap::<_, (u64, f64, f64)>::new();
    for (link, ends) in with_ends(job).filter(|(link, _)| link.is_send) {
        let (bytes, timed_bytes, gbs) = on_comm.entry((ends, link.comm)).or_default();
        *bytes = bytes.saturating_add(link.traffic.bytes);
        if link.channel.is_none() && link.traffic.wire_ns > 0 {
            *timed_bytes += link.traffic.timed_bytes as f64;
            *gbs += link.traffic.timed_bytes as f64 / link.traffic.wire_ns as f64;
        }
    }
    let mut all = BTreeMap::<_, (u64, f64, f64)>::new();
    for ((ends, _), (bytes, timed_bytes, gbs)) in on_comm {
        let sum = all.entry(ends).or_default();
        let ns = if gbs > 0.0 { timed_bytes / gbs } else { 0.0 };
        *sum = (sum.0.saturating_add(bytes), sum.1 + timed_bytes, sum.2 + ns);
    }
    let link = |([from, to], (bytes, timed_bytes, ns)): ([u32; 2], (u64, f64, f64))| {
        (bytes > 0).then(|| LinkTraffic {
            from,
            to,
            bytes,
            gbs: (ns > 0.0).then(|| timed_bytes / ns),
        })
    };
    all.into_iter().filter_map(link).collect()
}

/// The links that are far slower than comparable ones, by sender and receiver.
pub fn slow(job: &Job) -> Vec<SlowLink> {
    slow::find(job)
}

/// Each end of a connection, with its sender and its receiver.
fn with_ends(job: &Job) -> impl Iterator<Item = (&Link, [u32; 2])> {
    job.links().iter().filter_map(|link| {
        let comm = job.comm(link.comm);
        let (own, peer) = (comm.global_rank(link.rank)?, comm.global_rank(link.peer)?);
        Some((link, if link.is_send { [own, peer] } else { [peer, own] }))
    })
}

/// Ranks that reach each other without the network, and so without any event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Node<'a> {
    Host(&'a str),
    /// Its host is unknown, or the ranks there use the network among themselves.
    Rank(u32),
}

struct Nodes<'a> {
    job: &'a Job,
    with_inner_links: FxHashSet<&'a str>,
}

impl<'a> Nodes<'a> {
    fn of(job: &'a Job) -> Self {
        let inner = with_ends(job).filter_map(|(_, [from, to])| {
            host_of(job, from).filter(|&host| host_of(job, to) == Some(host))
        });
        Self { job, with_inner_links: inner.collect() }
    }

    fn node(&self, rank: u32) -> Node<'a> {
        let host = host_of(self.job, rank).filter(|host| !self.with_inner_links.contains(host));
        host.map_or(Node::Rank(rank), Node::Host)
    }
}

fn host_of(job: &Job, rank: u32) -> Option<&str> {
    job.rank(rank)?.host.as_deref()
}
