//! The collectives: which algorithm runs, and what each moves where.

mod flow;
pub mod quick;
mod relay;
mod shared;
mod steps;
mod uneven;

use collscope_model::{OpKind, Phase};

use self::flow::{Cut, Flow, Ranks};
use self::relay::Schedule;
pub use self::shared::Peer;
use self::shared::{Lend, Offer, Peers};
use self::steps::Steps;
pub use self::steps::disagreement;
use super::segment::LINE;
use super::simd::{Reducer, Stores};
use super::task::{Args, Rare, Task};
use crate::{Algo, Error};

/// With more than two ranks, a direct allreduce that would have each read more than this takes
/// two shots: each rank reduces a share, and then they gather the shares.
const ONE_SHOT_BYTES: usize = 32 << 10;

#[inline]
fn is_one_shot(bytes: usize, size: usize) -> bool {
    size <= 2 || bytes * size <= ONE_SHOT_BYTES
}

/// The first is the default. Every rank reaches every other's memory, so relaying saves no
/// bandwidth here, and from 2 to 64 ranks it was at best as fast as `direct`.
pub fn algos(kind: OpKind) -> &'static [Algo] {
    match kind {
        OpKind::Other => &[],
        OpKind::AllReduce => &[Algo::Direct, Algo::Ring],
        OpKind::AllGather => &[Algo::Direct, Algo::Ring, Algo::RecursiveDoubling, Algo::Bruck],
        _ => &[Algo::Direct],
    }
}

#[inline]
pub async fn run(task: &Task<'_>) -> Result<(), Error> {
    let (args, mut steps) = (&task.args, Steps::new(task));
    match (args.rare.as_deref(), args.algo) {
        (Some(Rare::Refusal(error)), _) => steps.refuse(error).await,
        (Some(Rare::Counts(counts)), _) => uneven::all_to_all_v(&mut steps, counts).await?,
        (_, Algo::Direct) => direct(&mut steps).await?,
        _ if args.kind == OpKind::AllReduce => {
            let (schedule, share) = (Schedule::RingAllReduce(reducer(task)), share(task));
            let own = args.input.part(task.end.rank * share, share);
            relay::run(&mut steps, schedule, share, own).await?;
        }
        (_, algo) => {
            relay::run(&mut steps, Schedule::AllGather(algo), args.block, args.input).await?
        }
    }
    steps.finish();
    Ok(())
}

#[inline]
fn reducer(task: &Task<'_>) -> Reducer {
    let reducer = Reducer::new(task.args.dtype, task.args.reduction, task.end.size);
    reducer.expect("unsupported reductions are refused")
}

/// Each rank's bytes of an allreduce: whole cache lines, so the last ranks may have fewer or none.
fn share(task: &Task<'_>) -> usize {
    task.args.block.div_ceil(task.end.size).next_multiple_of(LINE)
}

/// The op in one flow.
#[inline]
fn plan(task: &Task<'_>) -> Flow<'static> {
    let Args { kind, block, input, output, peer, .. } = task.args;
    let (all, root, whole, parts) = (Ranks::All, Ranks::Only(peer), Cut::Whole, Cut::Even(block));
    let (givers, source_cut, takers, target_cut) = match kind {
        OpKind::AllReduce | OpKind::Barrier => (all, whole, all, whole),
        OpKind::Reduce => (all, whole, root, whole),
        OpKind::ReduceScatter => (all, parts, all, whole),
        OpKind::Broadcast => (root, whole, all, whole),
        OpKind::Scatter => (root, parts, all, whole),
        OpKind::Gather => (all, whole, root, parts),
        OpKind::AllToAll => (all, parts, all, parts),
        _ => (all, whole, all, parts),
    };
    Flow {
        givers,
        takers,
        source: input,
        source_cut,
        target: output,
        target_cut,
        reducer: kind.reduces().then(|| reducer(task)),
        longest: block,
        stores: Stores::for_output(output.len()),
        mirrors: (&[], 0),
    }
}

#[inline]
async fn direct(steps: &mut Steps<'_, '_>) -> Result<(), Error> {
    let (task, rank, size) = (steps.task, steps.end.rank, steps.end.size);
    let (args, mut flow) = (&task.args, plan(task));
    let all_reduce = args.kind == OpKind::AllReduce;
    let two_shots = all_reduce && !is_one_shot(args.block, size);
    if two_shots {
        let share = share(task);
        flow.source_cut = Cut::Even(share);
        flow.target = args.output.part(rank * share, share);
        (flow.longest, flow.stores) = (share, Stores::Cached);
    }

    let (read, packing) = (flow.read_ranks(size), flow.packing(steps));
    let slot = steps.claim().await;
    // In place, an all-to-all would overwrite what its peers have yet to read.
    let overwrites = args.kind == OpKind::AllToAll && args.input.start() == args.output.start();
    let lend = if all_reduce || args.kind == OpKind::AllGather { Lend::Both } else { Lend::Input };
    let lends = read >> rank & 1 == 1 && !overwrites && !task.ticket.posted;
    let offer = if lends { Offer::of(task, lend, args.input.len()) } else { None };
    match offer {
        Some(offer) => offer.write(slot),
        None if task.ticket.posted => {}
        None => {
            task.enter(Phase::Data);
            flow.fill(steps, packing, 0);
            task.leave(Phase::Data);
        }
    }

    let sharing = steps.open(offer.is_some()).await?;
    if sharing != 0 && sharing == read {
        let peers = Peers::map(steps, sharing)?;
        match args.kind {
            OpKind::AllReduce => shared::all_reduce(steps, &peers, plan(task), share(task)).await,
            OpKind::AllGather if peers.iter().all(|peer| peer.writable) => {
                shared::all_gather(steps, &peers)
            }
            _ => flow.read_shared(steps, &peers),
        }
        return steps.close().await;
    }
    if args.kind == OpKind::Barrier {
        return Ok(());
    }
    task.enter(Phase::Data);
    task.exposed.set(false);
    if sharing == 0 {
        flow.stage_rest(steps, packing).await;
    } else {
        // Only some have shared buffers, and they sent no data: all start again.
        flow.stage(steps).await;
    }
    if two_shots {
        (flow.source, flow.source_cut) = (flow.target, Cut::Whole);
        (flow.target, flow.target_cut) = (args.output, Cut::Even(flow.longest));
        (flow.reducer, flow.stores) = (None, Stores::for_output(args.output.len()));
        flow.stage(steps).await;
    }
    Ok(())
}
