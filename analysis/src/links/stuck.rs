//! Finds where the data stopped in an op that every rank has entered.
//!
//! A ring backs up within milliseconds, so nearly every connection stands still. Most show only that
//! a GPU is waiting: the sender has nothing to send, or the receiver has no room. The fault is at a
//! connection that could move and does not, or failing that at a GPU that has all it needs.

use std::collections::{BTreeMap, BTreeSet};

use collscope_model::job::{CommId, LinkProgress, Numbering};
use collscope_model::{Job, OpKind};
use rustc_hash::FxHashSet;
use serde::Serialize;

use super::{Node, Nodes, with_ends};
use crate::finding::StuckOp;
use crate::sorted;

/// Where on a link the data stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Side {
    /// Both ends have posted a step, and it has not arrived.
    Network,
    /// The sender has a step ready and the receiver awaits it, but it is not sent or never completes.
    Sender,
    /// The sender has a step ready and the receiver has room, but posts no receive.
    Receiver,
}

/// A link on which data could move and does not.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StuckLink {
    /// The sender.
    pub from: u32,
    /// The receiver.
    pub to: u32,
    /// Where it stopped.
    pub side: Side,
    /// The channels on which it did.
    pub channels: Vec<u8>,
    /// The rank whose proxy thread and NIC send for it, if that is not the sender.
    pub relay: Option<u32>,
    /// How many of the op's steps had arrived, on the first of those channels.
    pub steps_arrived: u32,
    /// How many the op has there.
    pub steps: u32,
}

/// The ends of the chain.
#[derive(Debug, PartialEq)]
pub(super) enum Stop {
    Links(Vec<StuckLink>),
    /// In each set of ranks, a GPU has its input and room for its output, and does nothing.
    Gpus(Vec<Vec<u32>>),
    /// In a tree a rank waits for those that wait for it. The chain ends at one of these.
    OneOf(Vec<u32>),
    /// The stuck ops have no unfinished network transfer that shows more.
    Unseen,
}

/// One connection in a stuck op. An end that has not come to the op has no step in any stage.
struct Connection {
    ends: [u32; 2],
    channel: u8,
    relay: Option<u32>,
    steps: u32,
    /// `None` for an end without a record.
    sender: Option<[u32; 3]>,
    receiver: Option<[u32; 3]>,
}

impl Connection {
    fn stopped_at(&self) -> Option<Side> {
        let ([ready, posted, done], [awaited, arrived, consumed]) = (self.sender?, self.receiver?);
        if posted > arrived && awaited > arrived {
            Some(Side::Network)
        } else if (ready > posted && awaited > posted) || (posted > done && arrived >= posted) {
            Some(Side::Sender)
        } else {
            (ready > arrived && awaited == consumed).then_some(Side::Receiver)
        }
    }

    /// The sender's GPU may have filled all its buffers.
    fn is_backed_up(&self) -> bool {
        self.sender.is_some_and(|[ready, _, done]| ready > done)
    }

    /// The receiver's GPU has consumed all that has come, and more is due.
    fn is_starved(&self) -> bool {
        self.receiver
            .is_none_or(|[_, arrived, consumed]| arrived <= consumed && arrived < self.steps)
    }

    fn is_open(&self, stages: Option<[u32; 3]>) -> bool {
        stages.is_some_and(|stages| stages[2] < self.steps)
    }
}

pub(super) fn find(job: &Job, comm: CommId, stuck: &[StuckOp]) -> Stop {
    let connections = connections(job, comm, stuck);
    let mut links = BTreeMap::<_, StuckLink>::new();
    for connection in &connections {
        let Some(side) = connection.stopped_at() else { continue };
        let &Connection { ends: [from, to], relay, steps, .. } = connection;
        let (channels, steps_arrived) = (Vec::new(), connection.receiver.map_or(0, |it| it[1]));
        let first = StuckLink { from, to, side, channels, relay, steps_arrived, steps };
        links.entry((side, from, to, relay)).or_insert(first).channels.push(connection.channel);
    }
    // An operator can turn the steps' events off and leave the ops' on.
    let has_steps = connections.iter().any(|it| it.receiver.is_some_and(|stages| stages[0] > 0));
    if !links.is_empty() {
        Stop::Links(links.into_values().collect())
    } else if has_steps {
        idle_gpus(job, comm, &connections)
    } else {
        Stop::Unseen
    }
}

/// The connections on which either end has not finished an op that its rank is stuck in.
fn connections(job: &Job, comm: CommId, stuck: &[StuckOp]) -> Vec<Connection> {
    // For a collective: the rank. For a transfer: its sender and receiver.
    let mut running = FxHashSet::<(u32, Option<[u32; 2]>, u16)>::default();
    for of_rank in stuck.chunk_by(|a, b| a.rank == b.rank) {
        let Some(rank) = job.rank(of_rank[0].rank) else { continue };
        let ops = of_rank.iter().map(|stuck| &rank.ops[stuck.op]).filter(|op| {
            rank.member_of(op).comm == comm && op.call.numbering == Numbering::InOrder
        });
        // Ops that are queued behind the first have their receives posted too, which says nothing.
        let group = ops.clone().next().map_or(0, |first| first.group);
        for (_, op) in
            ops.enumerate().filter(|&(at, op)| at == 0 || (group != 0 && op.group == group))
        {
            let peer = op.call.peer.and_then(|peer| job.comm(comm).global_rank(peer));
            let ends = peer.filter(|_| op.call.kind.is_p2p()).map(|peer| match op.call.kind {
                OpKind::Send => [rank.rank, peer],
                _ => [peer, rank.rank],
            });
            running.insert((rank.rank, ends, op.seq as u16 % LinkProgress::SEQ_MODULUS));
        }
    }
    let mut by_key = BTreeMap::<_, ([Option<LinkProgress>; 2], Option<u32>)>::new();
    for (link, ends) in with_ends(job).filter(|(link, _)| link.comm == comm) {
        let Some(channel) = link.channel.filter(|_| link.progress.is_some()) else { continue };
        let (progress, relay) = by_key.entry((ends, link.is_p2p, channel)).or_default();
        progress[usize::from(!link.is_send)] = link.progress;
        *relay = relay.or(link.relay.filter(|_| link.is_send));
    }
    let connection = |((ends, is_p2p, channel), (progress, relay))| {
        let (ends, progress): ([u32; 2], [Option<LinkProgress>; 2]) = (ends, progress);
        let transfer = Some(ends).filter(|_| is_p2p);
        let is_stuck = |end: usize| {
            progress[end]
                .filter(|op| !op.is_complete() && running.contains(&(ends[end], transfer, op.seq)))
        };
        let op = [0, 1]
            .into_iter()
            .filter_map(is_stuck)
            .reduce(|a, b| if is_after(a, b) { b } else { a })?;
        let [sender, receiver] = progress.map(|end| match end? {
            end if end.seq == op.seq => Some(end.stages),
            end => Some([if is_after(end, op) { op.steps } else { 0 }; 3]),
        });
        Some(Connection { ends, channel, relay, steps: op.steps, sender, receiver })
    };
    by_key.into_iter().filter_map(connection).collect()
}

fn is_after(op: LinkProgress, other: LinkProgress) -> bool {
    let ahead = op.seq.wrapping_sub(other.seq) % LinkProgress::SEQ_MODULUS;
    (1..LinkProgress::SEQ_MODULUS / 2).contains(&ahead)
}

/// A node's unfinished connections on one channel. Its GPUs pass data among themselves unseen.
#[derive(Default)]
struct Waits<'a> {
    is_backed_up: bool,
    starved_by: BTreeSet<Node<'a>>,
    owes: BTreeSet<Node<'a>>,
}

fn idle_gpus(job: &Job, comm: CommId, connections: &[Connection]) -> Stop {
    let nodes = Nodes::of(job);
    let mut waits = BTreeMap::<Node<'_>, BTreeMap<u8, Waits<'_>>>::new();
    for connection in connections {
        let [from, to] = connection.ends.map(|rank| nodes.node(rank));
        if connection.is_open(connection.sender) {
            let waits = waits.entry(from).or_default().entry(connection.channel).or_default();
            waits.is_backed_up |= connection.is_backed_up();
            waits.owes.insert(to);
        }
        if connection.is_open(connection.receiver) {
            let waits = waits.entry(to).or_default().entry(connection.channel).or_default();
            waits.starved_by.extend(connection.is_starved().then_some(from));
        }
    }
    let mut ranks = BTreeMap::<Node<'_>, Vec<u32>>::new();
    for &rank in job.comm(comm).ranks.iter().flatten() {
        ranks.entry(nodes.node(rank)).or_default().push(rank);
    }
    let those = |is: &dyn Fn(&BTreeMap<u8, Waits<'_>>) -> bool| -> Vec<Vec<u32>> {
        let chosen = waits.iter().filter(|(_, channels)| is(channels));
        chosen.filter_map(|(node, _)| Some(sorted(ranks.get(node)?.iter().copied()))).collect()
    };
    // A GPU that has stopped has done so on every channel.
    let is_free = |waits: &Waits<'_>| !waits.is_backed_up && waits.starved_by.is_empty();
    let idle = those(&|channels| channels.values().all(is_free));
    let is_end = |waits: &Waits<'_>| {
        !waits.is_backed_up
            && waits.starved_by.len() <= 1
            && waits.starved_by.is_subset(&waits.owes)
    };
    let ends = those(&|channels| channels.values().all(is_end));
    if (1..ranks.len()).contains(&idle.len()) {
        Stop::Gpus(idle)
    } else if (1..ranks.len()).contains(&ends.len()) {
        Stop::OneOf(sorted(ends.into_iter().flatten()))
    } else {
        Stop::Unseen
    }
}
