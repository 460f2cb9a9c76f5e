//! Fabrics that the plugin's tests cannot play on one machine: hosts with several GPUs, and trees.

use std::sync::Arc;

use collscope_model::OpKind;
use collscope_model::job::{
    Call, CommId, History, JobBuilder, LinkProgress, Member, OpRecord, OpState, Rank, Source,
    Traffic,
};

use super::stuck::Stop;
use super::*;
use crate::finding::StuckOp;

const COMM: CommId = CommId(0);
const SEQ: u16 = LinkProgress::SEQ_MODULUS - 1;
/// A sender's and a receiver's stages, of 20 steps.
const STARVED: [[u32; 3]; 2] = [[5, 5, 5], [9, 5, 5]];
const BACKED_UP: [[u32; 3]; 2] = [[13, 9, 9], [9, 9, 5]];
const CUT: [[u32; 3]; 2] = [[9, 9, 5], [9, 5, 5]];

/// All ranks are stuck in one allreduce.
fn job(ranks: u32, per_host: u32, links: impl IntoIterator<Item = Link>) -> Job {
    let mut job = JobBuilder::default();
    let comm = job.comm("nccl", "0x1");
    job.comm_mut(comm).size = Some(ranks);
    for number in 0..ranks {
        let mut rank = Rank::new(number, Source::Collscope);
        rank.host = Some(format!("node{}", number / per_host).into());
        rank.members.push(Member::new(comm, Some(number), History::Window));
        let call = Arc::new(Call::new(OpKind::AllReduce));
        rank.ops.push(OpRecord::new(call, 0, u64::from(SEQ) + (1 << 20), OpState::Started));
        job.add_rank(rank);
    }
    job.add_links(links);
    job.finish()
}

fn end(rank: u32, peer: u32, is_send: bool, channel: u8) -> Link {
    let (channel, traffic) = (Some(channel), Traffic::default());
    Link {
        comm: COMM,
        rank,
        peer,
        is_send,
        is_p2p: false,
        channel,
        relay: None,
        progress: None,
        traffic,
    }
}

fn connection(from: u32, to: u32, channel: u8, [sent, received]: [[u32; 3]; 2]) -> [Link; 2] {
    let progress = |stages| Some(LinkProgress { seq: SEQ, steps: 20, stages });
    [
        Link { progress: progress(sent), ..end(from, to, true, channel) },
        Link { progress: progress(received), ..end(to, from, false, channel) },
    ]
}

fn stop(ranks: u32, per_host: u32, connections: &[[Link; 2]]) -> Stop {
    let stuck: Vec<StuckOp> = (0..ranks).map(|rank| StuckOp { rank, op: 0 }).collect();
    stuck::find(&job(ranks, per_host, connections.concat()), COMM, &stuck)
}

fn stuck_links(stop: Stop) -> Vec<(u32, u32, Side)> {
    let Stop::Links(links) = stop else { panic!("{stop:?}") };
    links.iter().map(|link| (link.from, link.to, link.side)).collect()
}

#[test]
fn a_gpu_inside_a_host_is_placed_on_that_host() {
    let ring = [
        connection(3, 4, 0, BACKED_UP),
        connection(7, 8, 0, STARVED),
        connection(11, 0, 0, STARVED),
    ];
    assert_eq!(stop(12, 4, &ring), Stop::Gpus(vec![vec![4, 5, 6, 7]]));
}

#[test]
fn the_next_ops_receives_do_not_excuse_a_gpu() {
    let mut next = connection(2, 1, 0, [[0; 3], [4, 0, 0]]);
    next.iter_mut().flat_map(|link| &mut link.progress).for_each(|progress| progress.seq = 0);
    let ring = [
        connection(0, 1, 0, BACKED_UP),
        connection(1, 2, 0, STARVED),
        connection(2, 0, 0, STARVED),
        next,
    ];
    assert_eq!(stop(3, 1, &ring), Stop::Gpus(vec![vec![1]]));
}

#[test]
fn a_sender_that_has_gone_on_to_the_next_op_has_sent_all_of_this_one() {
    let mut cut = connection(0, 1, 0, [[0; 3], [20, 19, 19]]);
    cut[0].progress.as_mut().unwrap().seq = 0;
    assert_eq!(stuck_links(stop(2, 1, &[cut])), [(0, 1, Side::Network)]);
}

#[test]
fn a_cut_on_one_channel_is_found_among_channels_that_only_wait() {
    let ring = |channel, middle| {
        [
            connection(0, 1, channel, BACKED_UP),
            connection(1, 2, channel, middle),
            connection(2, 0, channel, STARVED),
        ]
    };
    let connections = [ring(0, STARVED), ring(1, CUT)].concat();
    assert_eq!(stuck_links(stop(3, 1, &connections)), [(1, 2, Side::Network)]);
}

#[test]
fn in_two_trees_only_the_stopped_rank_ends_both_chains() {
    // Each pair is a child and its parent. From rank 3 up to the root, both directions starve.
    let trees = [[(3, 1), (1, 0), (2, 1)], [(3, 0), (0, 2), (1, 0)]];
    let edges = trees.iter().zip(0..).flat_map(|(tree, channel)| {
        tree.iter().zip([STARVED, STARVED, BACKED_UP]).flat_map(move |(&(child, parent), up)| {
            [connection(child, parent, channel, up), connection(parent, child, channel, STARVED)]
        })
    });
    assert_eq!(stop(4, 1, &edges.collect::<Vec<_>>()), Stop::OneOf(vec![3]));
}

#[test]
fn nothing_is_blamed_without_the_steps_events_or_the_other_end() {
    assert_eq!(stop(2, 1, &[connection(0, 1, 0, [[0; 3]; 2])]), Stop::Unseen);
    let [_, receiver] = connection(0, 1, 0, CUT);
    assert_eq!(stop(2, 1, &[[receiver.clone(), receiver]]), Stop::Unseen);
}

fn measured(from: u32, to: u32, step_bytes: u64, gbs: f64) -> Link {
    let (timed_bytes, recent_rate) = (100 * step_bytes, (gbs * 1e9) as u64);
    let traffic =
        Traffic { timed_ops: 50, timed_steps: 100, timed_bytes, recent_rate, ..Traffic::default() };
    Link { traffic, ..end(from, to, true, 0) }
}

/// Six hosts of two ranks, each rank sending to its like on the next host.
fn slow_among(gbs: impl Fn(u32) -> f64, more: &[Link]) -> Vec<(u32, u32, Option<u32>)> {
    let rails = (0..12).map(|from| measured(from, (from + 2) % 12, 1 << 20, gbs(from)));
    let slow = slow(&job(12, 2, rails.chain(more.iter().cloned())));
    slow.iter().map(|link| (link.from, link.to, link.slow_end)).collect()
}

#[test]
fn slow_links_to_one_host_are_links_and_to_several_are_their_hosts() {
    let slow_from =
        |ranks: &[u32]| slow_among(|from| if ranks.contains(&from) { 4.0 } else { 20.0 }, &[]);
    assert_eq!(slow_from(&[4, 5]), [(4, 6, None), (5, 7, None)]);
    assert_eq!(slow_from(&[2, 5]), [(2, 4, Some(4)), (5, 7, Some(5))]);
}

#[test]
fn neither_an_uneven_fabric_nor_smaller_steps_make_a_link_slow() {
    let small_steps = measured(0, 6, 16 << 10, 1.0);
    assert_eq!(slow_among(|from| [14.0, 20.0, 45.0][from as usize % 3], &[small_steps]), []);
}

#[test]
fn channels_through_two_relays_add_up() {
    let traffic = Traffic { timed_bytes: 4000, wire_ns: 1000, ..Traffic::default() };
    let all = |relay| Link { channel: None, relay, traffic, ..end(0, 1, true, 0) };
    let channel = Link { traffic: Traffic { bytes: 9000, ..traffic }, ..end(0, 1, true, 0) };
    let found = super::traffic(&job(3, 1, [all(None), all(Some(2)), channel]));
    assert_eq!(found, [LinkTraffic { from: 0, to: 1, bytes: 9000, gbs: Some(8.0) }]);
}
