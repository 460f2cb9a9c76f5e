//! Stuck and slow links as findings.

use std::collections::BTreeMap;

use collscope_model::Job;

use super::stuck::{self, Side, Stop, StuckLink};
use super::{Node, Nodes, SlowLink, host_of};
use crate::finding::{Finding, FindingKind, StuckOp, Verdict};
use crate::{sorted, words};

const LINKS_SHOWN: usize = 4;

/// Adds to a finding of a hang inside the library where the data stopped, and gives those links.
pub(crate) fn explain_hang(job: &Job, stuck: &[StuckOp], finding: &mut Finding) -> Vec<StuckLink> {
    let is_all_stuck = finding.kind == Verdict::AllStuck.into();
    let mut comms = stuck.iter().filter_map(|stuck| {
        let rank = job.rank(stuck.rank)?;
        Some(rank.member_of(&rank.ops[stuck.op]).comm)
    });
    let comm = comms.find(|&comm| Some(&*job.comm(comm).id) == finding.comm.as_deref());
    let is_inside = is_all_stuck || finding.kind == Verdict::StalledRank.into();
    let Some(comm) = comm.filter(|&comm| is_inside && &*job.comm(comm).library == "nccl") else {
        return Vec::new();
    };
    let (mut lines, mut culprits, mut suspects) = (Vec::new(), Vec::new(), Vec::new());
    let (mut links, mut action) = (Vec::new(), None);
    match stuck::find(job, comm, stuck) {
        Stop::Unseen if job.links().is_empty() => lines.push(
            "to find the link or GPU that stopped, run again with COLLSCOPE_NETWORK_EVENTS=true"
                .into(),
        ),
        Stop::Unseen => lines.push("no network link is seen to have stopped".into()),
        Stop::OneOf(ranks) => {
            lines.push(format!("no link has stopped, and the waits end at {}", who(job, &ranks)));
            (suspects, action) = (ranks, Some("check those ranks' GPUs and NVLinks".to_owned()));
        }
        Stop::Gpus(nodes) => {
            for ranks in &nodes {
                let (gpu, to) = match ranks.len() {
                    1 => ("the GPU", &mut culprits),
                    _ => ("a GPU or NVLink", &mut suspects),
                };
                lines.push(format!(
                    "{gpu} of {} stopped producing: it waits for no data and has room to send",
                    who(job, ranks)
                ));
                to.extend(ranks);
            }
            lines.truncate(LINKS_SHOWN);
            let ranks = who(job, &sorted(nodes.into_iter().flatten()));
            action =
                Some(format!("check the GPU of {ranks}: nvidia-smi, and dmesg for Xid errors"));
        }
        Stop::Links(found) => {
            lines.extend(found.iter().take(LINKS_SHOWN).map(|link| stuck_line(job, link)));
            if found.len() > LINKS_SHOWN {
                lines.push(format!("and {}", words::count(found.len() - LINKS_SHOWN, "more link")));
            }
            let shared = shared_end(job, &found);
            lines.extend(
                shared.iter().map(|ranks| format!("they all have {} at one end", who(job, ranks))),
            );
            for link in &found {
                let sender = link.relay.unwrap_or(link.from);
                match link.side {
                    Side::Network if shared.is_none() => suspects.extend([sender, link.to]),
                    Side::Network => {}
                    Side::Sender => culprits.push(sender),
                    Side::Receiver => culprits.push(link.to),
                }
            }
            culprits.extend(shared.into_iter().flatten());
            let ranks = who(job, &sorted(culprits.iter().chain(&suspects).copied()));
            action = Some(format!("check the NICs, cables and switch ports of {ranks}"));
            links = found;
        }
    }
    finding.details.splice(..0, lines);
    if is_all_stuck && action.is_some() {
        (finding.culprits, finding.suspects) = (sorted(culprits), sorted(suspects));
        finding.next_action = action;
    }
    links
}

/// The ranks of the one node that is an end of all these links, if they lead to several others.
fn shared_end(job: &Job, links: &[StuckLink]) -> Option<Vec<u32>> {
    let nodes = Nodes::of(job);
    let ends = |link: &StuckLink| [link.relay.unwrap_or(link.from), link.to];
    let touches = |link: &StuckLink, node| ends(link).iter().any(|&rank| nodes.node(rank) == node);
    let mut shared = sorted(ends(links.first()?).map(|rank| nodes.node(rank)));
    shared.retain(|&node| links.iter().all(|link| touches(link, node)));
    let [node] = shared[..] else { return None };
    Some(sorted(links.iter().flat_map(ends).filter(|&rank| nodes.node(rank) == node)))
}

fn stuck_line(job: &Job, link: &StuckLink) -> String {
    let what = match link.side {
        Side::Network => "stopped in the network or a NIC: both ends have posted",
        Side::Sender => {
            "stopped at the sender's proxy thread or NIC: the data is ready and awaited"
        }
        Side::Receiver => "stopped at the receiver, which has room and posts no receive",
    };
    let (name, StuckLink { steps_arrived, steps, .. }) =
        (name(job, link.from, link.to, link.relay), link);
    format!(
        "{name} {what} ({}; {steps_arrived} of {steps} steps arrived)",
        channels(&link.channels)
    )
}

/// A finding for each slow host, and for each slow link that no host explains.
pub(crate) fn slow_findings(job: &Job, slow: &[SlowLink]) -> Vec<Finding> {
    let rate = |link: &SlowLink| {
        format!(
            "{} runs at {:.0}% of the usual rate ({}: {:.3} GB/s against {:.3})",
            name(job, link.from, link.to, link.relay),
            100.0 * link.channel_gbs / link.usual_channel_gbs,
            channels(&link.channels),
            link.channel_gbs,
            link.usual_channel_gbs,
        )
    };
    let (nodes, mut alone) = (Nodes::of(job), Vec::new());
    let mut by_node = BTreeMap::<Node<'_>, Vec<&SlowLink>>::new();
    for link in slow {
        match link.slow_end {
            Some(rank) => by_node.entry(nodes.node(rank)).or_default().push(link),
            None => alone.push(link),
        }
    }
    let hosts = by_node.into_values().map(|links| {
        let ranks = sorted(links.iter().filter_map(|link| link.slow_end));
        let summary = format!(
            "{} slow links with other hosts meet at {}, so look at that host or its NIC",
            links.len(),
            who(job, &ranks)
        );
        let lines = links.into_iter().take(LINKS_SHOWN).map(rate);
        Finding::new(FindingKind::SlowHost, summary).suspecting(ranks).with(lines)
    });
    let links = alone.into_iter().map(|link| {
        let ends = [link.relay.unwrap_or(link.from), link.to];
        Finding::new(FindingKind::SlowLink, rate(link)).suspecting(ends)
    });
    hosts.chain(links).collect()
}

fn name(job: &Job, from: u32, to: u32, relay: Option<u32>) -> String {
    let through = relay.map_or(String::new(), |relay| format!(" through rank {relay}'s NIC"));
    format!("the link from {}{through} to {}", who(job, &[from]), who(job, &[to]))
}

fn who(job: &Job, ranks: &[u32]) -> String {
    let hosts = sorted(ranks.iter().filter_map(|&rank| host_of(job, rank).map(str::to_owned)));
    let hosts =
        if hosts.is_empty() { String::new() } else { format!(" ({})", words::list(&hosts, 3)) };
    format!("{}{hosts}", words::ranks(ranks))
}

fn channels(channels: &[u8]) -> String {
    let numbers: Vec<String> = channels.iter().map(u8::to_string).collect();
    format!("{} {}", words::agree(channels.len(), "channel", "channels"), words::list(&numbers, 8))
}
