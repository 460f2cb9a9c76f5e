//! Adds what PyTorch's watchdog lines tell to a job read from dumps or from NCCL's or RCCL's logs.

use collscope_model::job::{Damage, History, JobBuilder, OpRecord, OpState, Rank, Source};
use collscope_model::{Job, OpKind, WorkResult};
use rustc_hash::FxHashMap;

use super::absorb;

/// Whether an op that timed out is one that its rank's dump shows as complete, or as another op.
pub fn contradict(job: &Job, watchdog: &Job) -> bool {
    let pairs = watchdog.ranks().iter().filter_map(|said| Some((job.rank(said.rank)?, said)));
    let mut pairs =
        pairs.filter(|(dump, said)| dump.source == Source::TorchDump && said.identified);
    pairs.any(|(dump, said)| {
        said.ops.iter().take(16).filter(|op| !op.call.kind.is_p2p() && op.op_count.is_some()).any(
            |failed| {
                let comm = watchdog.comm(said.member_of(failed).comm);
                let same =
                    |id| job.comm(id).id == comm.id && !comm.unidentified && comm.name.is_some();
                let member = dump.members.iter().find(|member| same(member.comm));
                member.is_some_and(|member| {
                    let pending = dump
                        .ops
                        .iter()
                        .any(|op| op.op_count == failed.op_count && !op.state.is_complete());
                    let progress = member.progress;
                    let never_reached =
                        progress.enqueued.is_some_and(|issued| issued <= failed.seq);
                    !pending && (never_reached || progress.completed > Some(failed.seq))
                })
            },
        )
    })
}

/// Marks the ops that timed out, and adds the ranks that only the watchdog lines know.
pub fn merge(job: &mut JobBuilder, watchdog: &Job) {
    let ids: Vec<_> = job.comms().iter().map(|comm| comm.id.clone()).collect();
    let library =
        job.comms().iter().map(|comm| comm.library.clone()).find(|name| &**name == "nccl2");
    let ranks = job.ranks_mut();
    let from_dumps = ranks.iter().all(|rank| rank.source == Source::TorchDump);
    let known = ranks.iter().enumerate().filter(|(_, rank)| rank.identified);
    let known: FxHashMap<u32, usize> = known.map(|(index, rank)| (rank.rank, index)).collect();
    let named = || watchdog.ranks().iter().filter(|said| said.identified);

    let mut located = Vec::new();
    let mut all_located = true;
    for said in named() {
        let Some(&index) = known.get(&said.rank) else { continue };
        for failed in said.ops.iter().take(16) {
            let op = match failed.op_count {
                Some(_) => locate(&ranks[index], said, failed),
                // A line that names no op is about the oldest unfinished one of its group.
                None => ranks[index].ops.iter().position(|op| {
                    let group = &watchdog.comm(said.member_of(failed).comm).id;
                    !op.state.is_complete()
                        && ids[ranks[index].member_of(op).comm.0 as usize] == *group
                }),
            };
            all_located &= op.is_some();
            located.extend(op.map(|op| (index, op, failed)));
        }
    }
    // NCCL's log numbers calls as PyTorch does only while each op is one call. Where that fails
    // for one rank, a match on another is chance.
    let marks = from_dumps || all_located;
    for (index, at, failed) in located.into_iter().filter(|_| marks) {
        let ops = &mut ranks[index].ops;
        let member = ops[at].member;
        ops[at].state = failed.state;
        let before = ops[..at].iter_mut().filter(|op| op.member == member);
        for op in before.filter(|op| op.state == OpState::Unknown && !op.call.kind.is_p2p()) {
            op.state = OpState::Ended(WorkResult::Success);
        }
    }

    let taken: Vec<u32> = ranks.iter().filter(|r| !r.identified).map(|rank| rank.rank).collect();
    for said in named().filter(|said| taken.binary_search(&said.rank).is_err()) {
        let index = known.get(&said.rank).copied();
        let is_blank = |rank: &Rank| {
            rank.ops.is_empty() && rank.members.iter().all(|m| m.history == History::Mentioned)
        };
        let replaces = from_dumps && index.is_some_and(|index| is_blank(&job.ranks_mut()[index]));
        if index.is_some() && marks && !replaces {
            continue;
        }
        let mut said = said.clone();
        for member in &mut said.members {
            let theirs = watchdog.comm(member.comm);
            member.comm = job.comm(library.as_ref().unwrap_or(&theirs.library), &theirs.id);
            let comm = job.comm_mut(member.comm);
            comm.name = comm.name.take().or_else(|| theirs.name.clone());
            comm.unidentified |= theirs.unidentified && comm.size.is_none();
        }
        match index {
            Some(index) if replaces => {
                let blank = &mut job.ranks_mut()[index];
                *blank = Rank { damage: blank.damage.map(|_| Damage::Cut), ..said };
            }
            Some(index) => absorb(&mut job.ranks_mut()[index], said),
            None => job.add_rank(said),
        }
    }
}

/// The one unfinished op of `rank` that a watchdog line describes.
fn locate(rank: &Rank, said: &Rank, failed: &OpRecord) -> Option<usize> {
    fn agree<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
        a.zip(b).is_none_or(|(a, b)| a == b)
    }
    let place = said.member_of(failed).comm_rank;
    let is_it = |op: &OpRecord| {
        let number = match rank.source {
            Source::TorchDump => op.op_count,
            _ => Some(op.seq + 1).filter(|_| !op.call.kind.is_p2p()),
        };
        // The watchdog calls a barrier a one-element allreduce.
        let same_call = match (op.call.kind, failed.call.kind) {
            (_, OpKind::Other) | (OpKind::Barrier, OpKind::AllReduce) => true,
            (own, theirs) => own == theirs && agree(op.call.count, failed.call.count),
        };
        let same_place = agree(rank.member_of(op).comm_rank, place);
        number == failed.op_count && same_call && same_place && !op.state.is_complete()
    };
    let mut found = rank.ops.iter().enumerate().filter(|(_, op)| is_it(op));
    found.next().map(|(index, _)| index).filter(|_| found.next().is_none())
}
