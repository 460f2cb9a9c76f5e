//! Which ops of different ranks belong together.
//!
//! A *lane* is a sequence of ops that several ranks must all issue in one order: a communicator's
//! collectives, or the transfers from one rank to another. A *seat* is one rank's part in a lane,
//! and a *position* numbers the lane's ops alike on all its seats. Ranks are known here by their
//! index in [`Job::ranks`].

mod seat;
mod transfers;

use std::ops::Range;

use collscope_model::job::{Call, Comm, CommId, History, MAX_RANKS, OpRecord, OpState, Rank};
use collscope_model::{Job, OpKind, WorkResult};
use rustc_hash::FxHashMap;

pub(super) use seat::Seat;

use super::verdict::sorted;

const NO_SEAT: usize = usize::MAX;

/// A communicator's collectives, or the transfers of one pair in one direction.
pub(super) struct Lane {
    pub comm: CommId,
    /// Its part of [`Index::seats`], in rank order.
    pub seats: Range<usize>,
    pub is_transfer: bool,
    /// The end of a transfer that has no seat, as a rank of the communicator.
    far_end: Option<u32>,
    /// Positions come from the source. If not, the two ends were lined up where they stopped.
    pub exact: bool,
    /// Its transfers show as pending for ever while the ranks go on, so their state says nothing.
    pub mute: bool,
}

/// A job's ops, sorted into lanes.
pub(super) struct Index<'a> {
    pub job: &'a Job,
    pub lanes: Vec<Lane>,
    pub seats: Vec<Seat<'a>>,
    /// The global ranks that must have existed but left no record.
    pub unrecorded: Vec<u32>,
    world: u32,
    /// By rank and member.
    collective_seats: Vec<Vec<usize>>,
    transfer_seats: FxHashMap<End, usize>,
}

/// One end of a transfer lane.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct End {
    rank: usize,
    member: u32,
    peer: u32,
    sends: bool,
}

/// (rank, member, ops) of each rank that has a communicator.
type Holders = Vec<(usize, u32, Vec<u32>)>;

impl<'a> Index<'a> {
    pub fn new(job: &'a Job) -> Self {
        let world = world_size(job);
        let mut index = Self {
            job,
            lanes: Vec::new(),
            seats: Vec::new(),
            unrecorded: Vec::new(),
            world,
            collective_seats: job.ranks().iter().map(|r| vec![NO_SEAT; r.members.len()]).collect(),
            transfer_seats: FxHashMap::default(),
        };
        if job.ranks().iter().all(|rank| rank.identified) {
            index.unrecorded = (0..world).filter(|&rank| job.rank(rank).is_none()).collect();
        }

        let mut holders: Vec<Holders> = vec![Vec::new(); job.comms().len()];
        let mut ends: FxHashMap<End, Vec<u32>> = FxHashMap::default();
        let mut any_source = Vec::new();
        for (rank, record) in job.ranks().iter().enumerate() {
            let mut collectives = vec![Vec::new(); record.members.len()];
            for (op, at) in record.ops.iter().zip(0..) {
                let (member, sends) = (op.member, op.call.kind == OpKind::Send);
                match (op.call.kind.is_p2p(), op.call.peer) {
                    (false, _) => collectives[member as usize].push(at),
                    (true, None) => any_source.push((rank, member)),
                    (true, Some(peer)) => {
                        ends.entry(End { rank, member, peer, sends }).or_default().push(at);
                    }
                }
            }
            for ((member, ops), at) in record.members.iter().zip(collectives).zip(0..) {
                holders[member.comm.0 as usize].push((rank, at, in_order(record, ops)));
            }
        }
        index.add_transfers(ends, &holders, &sorted(any_source));
        for (holders, comm) in holders.into_iter().zip(0..) {
            index.add_collectives(CommId(comm), holders);
        }
        index
    }

    fn add_collectives(&mut self, id: CommId, holders: Holders) {
        let (job, comm, lane) = (self.job, self.job.comm(id), self.lanes.len());
        let in_use = holders.iter().any(|(rank, member, ops)| {
            let progress = job.ranks()[*rank].members[*member as usize].progress;
            !ops.is_empty() || progress.enqueued > Some(0)
        });
        if !in_use || (comm.unidentified && !timed_out_together(job, &holders)) {
            return;
        }
        let holds = |rank: &usize| holders.binary_search_by_key(rank, |holder| holder.0).is_ok();
        let mut silent: Vec<usize> = if comm.size == Some(self.world) && !comm.unidentified {
            (0..job.ranks().len()).collect()
        } else {
            sorted(comm.ranks.iter().flatten().filter_map(|&rank| self.index_of(rank)))
        };
        silent.retain(|rank| !holds(rank));
        silent
            .truncate(comm.size.map_or(usize::MAX, |n| (n as usize).saturating_sub(holders.len())));

        let held = holders.into_iter().map(|(rank, member, ops)| (rank, Some(member), ops));
        let mut all: Vec<_> = held.chain(silent.into_iter().map(|r| (r, None, vec![]))).collect();
        all.sort_by_key(|seat| seat.0);
        let first = self.seats.len();
        for (rank, member, ops) in all {
            let mut seat = Seat::new(job, lane, rank, member, ops);
            if let (Some(at), Some(member)) = (member, seat.member) {
                seat.count(member.progress.enqueued);
                let first = seat.ops.first().filter(|_| seat.history == History::Unfinished);
                let counted = member.progress.completed.or(first.map(|&op| seat.op(op).seq));
                seat.completed = seat.completed.max(counted.unwrap_or(0));
                self.collective_seats[rank][at as usize] = self.seats.len();
            }
            self.seats.push(seat);
        }
        let seats = first..self.seats.len();
        let (far_end, exact, mute) = (None, true, false);
        self.lanes.push(Lane { comm: id, seats, is_transfer: false, far_end, exact, mute });
    }

    pub fn rank(&self, rank: usize) -> &'a Rank {
        &self.job.ranks()[rank]
    }

    /// The global ranks of these records, sorted.
    pub fn globals(&self, ranks: impl IntoIterator<Item = usize>) -> Vec<u32> {
        sorted(ranks.into_iter().map(|rank| self.rank(rank).rank))
    }

    pub fn index_of(&self, global: u32) -> Option<usize> {
        self.job.ranks().binary_search_by_key(&global, |rank| rank.rank).ok()
    }

    pub fn comm_of(&self, lane: usize) -> &'a Comm {
        self.job.comm(self.lanes[lane].comm)
    }

    pub fn seats_of(&self, lane: usize) -> &[Seat<'a>] {
        &self.seats[self.lanes[lane].seats.clone()]
    }

    /// A rank's seat in a lane.
    pub fn seat_in(&self, lane: usize, rank: usize) -> Option<&Seat<'a>> {
        let seats = self.seats_of(lane);
        seats.binary_search_by_key(&rank, |seat| seat.rank).ok().map(|at| &seats[at])
    }

    /// The seat of an op; `None` if the op cannot be matched with any other rank's.
    pub fn seat_of(&self, rank: usize, op: &OpRecord) -> Option<usize> {
        if op.call.kind.is_p2p() {
            let (peer, sends) = (op.call.peer?, op.call.kind == OpKind::Send);
            return self.transfer_seats.get(&End { rank, member: op.member, peer, sends }).copied();
        }
        Some(self.collective_seats[rank][op.member as usize]).filter(|&seat| seat != NO_SEAT)
    }

    /// A rank's seats for collectives.
    pub fn collective_seats(&self, rank: usize) -> impl Iterator<Item = usize> {
        self.collective_seats[rank].iter().copied().filter(|&seat| seat != NO_SEAT)
    }

    /// The global rank at a place in a communicator. A place that no record claims is given to
    /// a rank without a record, if only one fits.
    pub fn global_rank(&self, comm: CommId, place: u32) -> Option<u32> {
        let comm = self.job.comm(comm);
        comm.global_rank(place).or_else(|| match self.unrecorded[..] {
            _ if comm.size.is_none_or(|size| place >= size) => None,
            [only] => Some(only),
            _ if comm.size == Some(self.world) => {
                self.unrecorded.binary_search(&place).ok().map(|_| place)
            }
            _ => None,
        })
    }

    /// The ranks of a lane that left no record, and whether they are certainly its ranks. If not,
    /// the lane has or may have ranks that nobody names, and these are the candidates.
    pub fn strangers(&self, lane: usize) -> (Vec<u32>, bool) {
        let Lane { comm: id, far_end, is_transfer, .. } = self.lanes[lane];
        if is_transfer {
            return match far_end.map(|place| self.global_rank(id, place)) {
                None => (Vec::new(), true),
                Some(Some(rank)) => (vec![rank], true),
                Some(None) => (self.unrecorded.clone(), false),
            };
        }
        let comm = self.job.comm(id);
        let listed = comm.ranks.iter().flatten().copied();
        let listed = sorted(listed.filter(|&rank| self.index_of(rank).is_none()));
        match comm.size.map(|size| (size as usize).saturating_sub(self.seats_of(lane).len())) {
            Some(lacking) if lacking <= listed.len() => (listed, true),
            lacking => (self.unrecorded.clone(), lacking == Some(self.unrecorded.len())),
        }
    }
}

fn world_size(job: &Job) -> u32 {
    let known = job.comms().iter().filter(|comm| !comm.unidentified);
    let sizes = known.flat_map(|comm| {
        let highest = comm.ranks.iter().flatten().max();
        [comm.size, highest.map(|rank| rank.saturating_add(1))]
    });
    let highest = job.ranks().last().map(|rank| rank.rank.saturating_add(1));
    sizes.chain([highest, job.world_size()]).flatten().max().unwrap_or(0).min(MAX_RANKS)
}

/// Sorts by `seq`. Of a batch that shares one, the last entry stands for all.
fn in_order(rank: &Rank, mut ops: Vec<u32>) -> Vec<u32> {
    let seq = |op: &u32| rank.ops[*op as usize].seq;
    if !ops.is_sorted_by(|a, b| seq(a) < seq(b)) {
        ops.reverse();
        ops.sort_by_key(seq);
        ops.dedup_by_key(|op| seq(op));
    }
    ops
}

/// Ranks that all time out at one number are in one op, even if the source names no group.
fn timed_out_together(job: &Job, holders: &Holders) -> bool {
    let ops = holders
        .iter()
        .flat_map(|(rank, _, ops)| ops.first().map(|&op| &job.ranks()[*rank].ops[op as usize]));
    let ends = sorted(ops.map(|op| (op.seq, op.state == OpState::Ended(WorkResult::Timeout))));
    matches!(ends[..], [(_, true)])
}

/// Nobody said whether the op finished.
pub(super) fn is_unreported(state: OpState) -> bool {
    matches!(state, OpState::Unknown | OpState::Ended(WorkResult::Unknown))
}

pub(super) fn has_failed(state: OpState) -> bool {
    matches!(state, OpState::Ended(_)) && !state.is_complete() && !is_unreported(state)
}

/// Whether no rank can finish the call before all have entered it.
pub(super) fn synchronises(call: &Call) -> bool {
    match call.kind {
        OpKind::Barrier => true,
        OpKind::AllReduce | OpKind::AllGather | OpKind::ReduceScatter | OpKind::AllToAll => {
            call.count != Some(0)
        }
        OpKind::AllToAllV => call.peer_counts.is_none() && call.recv_count != Some(0),
        _ => false,
    }
}

/// The index after the batch that an op is in.
pub(super) fn batch_end(ops: &[OpRecord], at: usize) -> usize {
    let group = ops[at].group;
    at + 1 + ops[at + 1..].iter().take_while(|op| group != 0 && op.group == group).count()
}
