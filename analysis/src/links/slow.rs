//! Finds the links that are far slower than their like, and the hosts that they have in common.

use std::collections::{BTreeMap, BTreeSet};

use collscope_model::Job;
use collscope_model::job::Link;
use serde::Serialize;

use super::{Node, Nodes, with_ends};
use crate::sorted;

/// A channel is slow below this part of the usual rate.
const SLOW_BELOW: f64 = 0.5;
/// The median of fewer ops is noise.
const LEAST_OPS: u64 = 8;
/// Among so few nodes, a slow one has most of the links, and so sets their median.
const FEW_NODES: usize = 4;

/// A link with channels that run at less than half the usual rate.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SlowLink {
    /// The sender.
    pub from: u32,
    /// The receiver.
    pub to: u32,
    /// Its slow channels.
    pub channels: Vec<u8>,
    /// The recent rate of the slowest, in GB/s.
    pub channel_gbs: f64,
    /// That of a channel on comparable links.
    pub usual_channel_gbs: f64,
    /// The rank whose proxy thread and NIC sent for that channel, if it is not the sender.
    pub relay: Option<u32>,
    /// The end whose host has slow links to other hosts too. `None` if only this link is at fault.
    pub slow_end: Option<u32>,
}

pub(super) fn find(job: &Job) -> Vec<SlowLink> {
    // A rate depends on the size of the steps, and on how many connections share the NIC.
    let mut alike = BTreeMap::<_, Vec<(&Link, [u32; 2])>>::new();
    for (link, ends) in with_ends(job).filter(|(link, _)| link.traffic.timed_ops >= LEAST_OPS) {
        let step = link.traffic.timed_bytes / link.traffic.timed_steps.max(1);
        let size_class = step.saturating_add(step / 2).checked_ilog2();
        let key = (job.comm(link.comm).size, link.is_p2p, size_class);
        alike.entry(key).or_default().push((link, ends));
    }
    let nodes = Nodes::of(job);
    let mut slow = BTreeMap::<[u32; 2], SlowLink>::new();
    for channels in alike.values_mut() {
        channels.sort_by_key(|(link, _)| link.traffic.recent_rate);
        let ends = sorted(channels.iter().flat_map(|(_, ends)| ends.map(|rank| nodes.node(rank))));
        let usual = channels.len() * if ends.len() <= FEW_NODES { 3 } else { 2 } / 4;
        let gbs = |link: &Link| link.traffic.recent_rate as f64 / 1e9;
        let usual_channel_gbs = gbs(channels[usual].0);
        let is_slow = |(link, _): &&(&Link, _)| gbs(link) < SLOW_BELOW * usual_channel_gbs;
        for &(link, [from, to]) in channels.iter().take_while(is_slow) {
            let (channels, channel_gbs, relay, slow_end) =
                (Vec::new(), gbs(link), link.relay, None);
            let first =
                SlowLink { from, to, channels, channel_gbs, usual_channel_gbs, relay, slow_end };
            let known = slow.entry([from, to]).or_insert(first);
            known.channels = sorted(known.channels.drain(..).chain(link.channel));
        }
    }
    let mut slow: Vec<SlowLink> = slow.into_values().collect();
    blame_hosts(&mut slow, &nodes);
    slow
}

/// One fault on a host explains its slow links with several others. The host with most comes first.
fn blame_hosts(slow: &mut [SlowLink], nodes: &Nodes<'_>) {
    let mut at_node = BTreeMap::<Node<'_>, Vec<(usize, u32, Node<'_>)>>::new();
    for (index, link) in slow.iter().enumerate() {
        for (own, other) in [(link.from, link.to), (link.to, link.from)] {
            at_node.entry(nodes.node(own)).or_default().push((index, own, nodes.node(other)));
        }
    }
    let mut at_node: Vec<_> = at_node.into_values().collect();
    at_node.sort_by_key(|links| std::cmp::Reverse(links.len()));
    for mut links in at_node {
        links.retain(|&(index, ..)| slow[index].slow_end.is_none());
        if links.iter().map(|link| link.2).collect::<BTreeSet<_>>().len() >= 2 {
            links.iter().for_each(|&(index, own, _)| slow[index].slow_end = Some(own));
        }
    }
}
