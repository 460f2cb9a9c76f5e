//! Builds the job from the processes' records.

use std::sync::Arc;

use collscope_model::job::{
    Call, CommId, Damage, Event, EventKind, History, JobBuilder, Liveness, Member, OpRecord,
    OpState, Rank, Source,
};
use collscope_model::{OpKind, WorkResult};
use rustc_hash::{FxHashMap, FxHashSet};

use super::handles::{Handle, Local, Origin};
use super::identity::Plan;
use super::{Ending, Op, Record, What};
use crate::import::limits::MAX_MEMBERSHIPS;

/// A handle's rank, as an index into the plan's ranks, and its member there.
type Home = (usize, u32);

/// Adds the processes to the job.
pub fn add(locals: Vec<Local>, plan: &Plan, source: Source, job: &mut JobBuilder) {
    let mut unused =
        plan.ranks.iter().filter_map(|planned| Some(planned.rank? + 1)).max().max(plan.world_size);
    let mut ranks: Vec<Rank> = Vec::new();
    let logs_inits = locals.iter().any(|local| local.process.inits().next().is_some());
    for planned in &plan.ranks {
        let process = &locals[planned.process].process;
        let number =
            planned.rank.unwrap_or_else(|| unused.replace(unused.unwrap_or(0) + 1).unwrap_or(0));
        let mut rank = Rank::new(number, source);
        (rank.path, rank.host) = (Some(process.path.clone()), process.host.clone());
        (rank.pid, rank.identified) = (process.pid, planned.rank.is_some());
        if process.ending == Ending::Exited {
            rank.liveness = Liveness::Exited;
        }
        // Where NCCL logs creations, a communicator without one shows that the log's start is lost.
        let mut handles = locals[planned.process].handles.iter();
        let has_start =
            handles.all(|handle| handle.origin != Origin::Unknown || handle.same_as.is_some());
        let is_cut =
            process.ending == Ending::Cut || source == Source::NcclLog && logs_inits && !has_start;
        rank.damage = is_cut.then_some(Damage::Cut);
        rank.all_comms_listed = has_start && !is_cut;
        if is_cut && !rank.identified {
            job.add_unattributed_file();
        }
        ranks.push(rank);
    }
    let mut records = locals.iter().flat_map(|local| &local.process.records);
    let logs_ops = source != Source::NcclLog || records.any(|r| matches!(r.what, What::Op(_)));

    let library = if source == Source::RcclLog { "rccl" } else { "nccl" };
    let mut memberships = 0;
    let mut joined: Vec<(Home, Handle, Ending)> = Vec::new();
    for (local, places) in locals.into_iter().zip(&plan.places) {
        let mut homes: Vec<Option<Home>> = Vec::new();
        let mut indices = places.iter().flatten().map(|place| place.rank_index);
        let is_one_rank =
            indices.next().is_none_or(|first| indices.all(|rank_index| rank_index == first));
        let has_tasks = local.process.records.iter().find_map(|record| match &record.what {
            What::Op(op) => Some(op.task.is_some()),
            _ => None,
        }) == Some(true);
        for (handle, place) in local.handles.iter().zip(places) {
            let Some(place) = place else {
                homes.push(handle.same_as.and_then(|made| homes[made]));
                continue;
            };
            let id = job.comm(library, &place.id);
            let parent = match handle.origin {
                Origin::Split { parent, .. } => homes[parent],
                _ => None,
            };
            let comm = job.comm_mut(id);
            comm.parent =
                parent.map(|(rank_index, member)| ranks[rank_index].members[member as usize].comm);
            comm.unidentified |= !place.certain;
            comm.even_gathers = true;
            if let (None, Some(size)) = (comm.size, handle.size.or(handle.rank.map(|r| r + 1))) {
                memberships += size as usize;
                comm.size = handle.size;
            }
            if memberships > MAX_MEMBERSHIPS {
                let path = local.process.path.display();
                let why =
                    format!("its communicators exceed the limit of {MAX_MEMBERSHIPS} ranks in all");
                return job.warn(format!("{path}: left out: {why}"));
            }
            let rank = &mut ranks[place.rank_index];
            let history = match () {
                () if local.process.ending == Ending::Cut || !logs_ops => History::Mentioned,
                () if handle.head_missing => History::Window,
                () => History::Whole,
            };
            // An op's line has the thread's current device, which may be any of the process's.
            rank.device = rank
                .device
                .or(handle.device.filter(|_| is_one_rank || handle.origin != Origin::Unknown));
            let batches_unmarked = !local.process.shows_groups && !has_tasks;
            rank.members.push(Member { batches_unmarked, ..Member::new(id, handle.rank, history) });
            rank.all_comms_listed &= logs_ops && !handle.head_missing;
            let home = (place.rank_index, rank.members.len() as u32 - 1);
            homes.push(Some(home));
            joined.push((home, handle.clone(), local.process.ending));
        }
        Writer::new(&mut ranks, &homes, &local).write_all();
    }
    settle(&mut ranks, &joined, logs_ops, job);
    if let Some(size) = plan.world_size {
        job.set_world_size(size);
    }
    job.ranks_mut().extend(ranks);
}

/// Writes one process's records into its ranks.
struct Writer<'a> {
    ranks: &'a mut [Rank],
    homes: &'a [Option<Home>],
    local: &'a Local,
    /// The handle that each record made.
    made: FxHashMap<usize, usize>,
    /// For each thread, its depth in groups and the ranks that have ops in the outermost.
    open: FxHashMap<Option<u64>, (u32, FxHashMap<usize, u32>)>,
    groups: u32,
    transfers: FxHashMap<(Home, OpKind, Option<u32>), u64>,
    buffers: FxHashMap<u64, u64>,
}

impl<'a> Writer<'a> {
    fn new(ranks: &'a mut [Rank], homes: &'a [Option<Home>], local: &'a Local) -> Self {
        let made = local.handles.iter().enumerate().filter(|(_, h)| h.origin != Origin::Unknown);
        let made = made.map(|(index, handle)| (handle.first_record, index)).collect();
        let (open, transfers, buffers) = Default::default();
        Self { ranks, homes, local, made, open, groups: 0, transfers, buffers }
    }

    fn write_all(mut self) {
        let first_index = self.homes.iter().flatten().next().map(|home| home.0);
        for (index, record) in self.local.process.records.iter().enumerate() {
            let home = self.local.subjects[index].and_then(|handle| self.homes[handle as usize]);
            let made = self.made.get(&index).copied();
            let part = made.and_then(|made| self.homes[made]).map(|home| home.1);
            let kind = match (&record.what, home) {
                (What::Op(op), Some(home)) => {
                    self.op(record, op, home);
                    continue;
                }
                (What::GroupStart, _) => {
                    self.open.entry(record.thread).or_default().0 += 1;
                    continue;
                }
                (What::GroupEnd, _) => {
                    self.end_group(record);
                    continue;
                }
                (What::Init(_), Some((_, member))) => {
                    match made.map(|made| self.local.handles[made].origin) {
                        Some(Origin::Split { parent, color, key, .. }) => {
                            let Some((_, parent)) = self.homes[parent] else { continue };
                            EventKind::CommSplit { parent, color: Some(color), key, member: part }
                        }
                        Some(_) => EventKind::CommCreate { member },
                        None => continue,
                    }
                }
                (&What::Split { color, key, .. }, Some((_, parent))) => {
                    EventKind::CommSplit { parent, color, key, member: part }
                }
                (What::Destroy { .. }, Some((_, member))) => EventKind::CommDestroy { member },
                (What::Abort { .. }, _) => EventKind::Other { name: "CommAbort".into() },
                (&What::Register { address, bytes, handle, .. }, Some((_, member))) => {
                    self.buffers.insert(handle, address);
                    EventKind::Register { member, address, bytes }
                }
                (What::Deregister { handle, .. }, Some((_, member))) => {
                    match self.buffers.remove(handle) {
                        Some(address) => EventKind::Deregister { member, address },
                        None => EventKind::Other { name: "CommDeregister".into() },
                    }
                }
                (What::Other(name), _) => EventKind::Other { name: name.clone() },
                _ => continue,
            };
            if let Some(rank_index) = home.map(|home| home.0).or(first_index) {
                push_event(&mut self.ranks[rank_index], record, kind);
            }
        }
    }

    fn op(&mut self, record: &Record, op: &Op, home: Home) {
        let (rank_index, member) = home;
        let rank = &mut self.ranks[rank_index];
        let next = match op.call.kind {
            kind if kind.is_p2p() => self.transfers.entry((home, kind, op.call.peer)).or_default(),
            _ => rank.members[member as usize].progress.enqueued.get_or_insert(0),
        };
        let seq = std::mem::replace(next, *next + 1);
        let mut made = OpRecord::new(op.call.clone(), member, seq, OpState::Unknown);
        (made.begin, made.op_count) = (record.time, op.op_count);
        // The text form of RCCL's log does not say which thread opened a group.
        let thread = if self.open.contains_key(&record.thread) { record.thread } else { None };
        if let Some((1.., touched)) = self.open.get_mut(&thread) {
            made.group = *touched.entry(rank_index).or_insert_with(|| {
                self.groups += 1;
                push_event(rank, record, EventKind::GroupStart { group: self.groups });
                self.groups
            });
        } else if let Some(last) = rank.ops.last_mut().filter(|_| !self.local.process.shows_groups)
        {
            // Calls of one group share an opCount. Where that never rises, transfers in a row may
            // or may not be one group, and taking them as one raises no false deadlock.
            let transfers = last.call.kind.is_p2p() && op.call.kind.is_p2p();
            let by_count = transfers && last.op_count == op.op_count;
            if last.member == member && op.task.map_or(by_count, |task| task > 0) {
                if last.group == 0 {
                    self.groups += 1;
                    last.group = self.groups;
                }
                made.group = last.group;
            }
        }
        rank.ops.push(made);
    }

    fn end_group(&mut self, record: &Record) {
        let Some((depth @ 1.., touched)) = self.open.get_mut(&record.thread) else { return };
        *depth -= 1;
        if *depth == 0 {
            for (rank_index, group) in std::mem::take(touched) {
                push_event(&mut self.ranks[rank_index], record, EventKind::GroupEnd { group });
            }
        }
    }
}

fn push_event(rank: &mut Rank, record: &Record, kind: EventKind) {
    rank.events.push(Event {
        ops_before: rank.ops.len(),
        time: record.time,
        thread: record.thread,
        kind,
    });
}

/// Draws what follows from how each communicator ended. No log has a completion record.
fn settle(
    ranks: &mut [Rank],
    joined: &[(Home, Handle, Ending)],
    logs_ops: bool,
    job: &mut JobBuilder,
) {
    // For each communicator: the ranks that began to destroy it, and how many ops they had issued.
    let mut leavers: FxHashMap<CommId, (u32, FxHashSet<u64>)> = FxHashMap::default();
    let mut created: FxHashSet<CommId> = FxHashSet::default();
    for &((rank_index, member), ref handle, ending) in joined {
        let member = &ranks[rank_index].members[member as usize];
        if handle.destroyed && (handle.drained || ending == Ending::Open) {
            let (count, issued) = leavers.entry(member.comm).or_default();
            *count += 1;
            issued.insert(member.progress.enqueued.unwrap_or(0));
        }
        created.extend((!handle.unfinished).then_some(member.comm));
    }
    let init = Arc::new(Call { name: Some(Call::INIT.into()), ..Call::new(OpKind::Other) });
    for &((rank_index, index), ref handle, ending) in joined {
        let rank = &mut ranks[rank_index];
        let member = &mut rank.members[index as usize];
        let all_left = leavers.get(&member.comm).is_some_and(|(count, issued)| {
            Some(*count) == job.comm_mut(member.comm).size && issued.len() == 1
        });
        member.closed = handle.drained || all_left;
        let issued = member.progress.enqueued.take().unwrap_or(0);
        if member.history == History::Whole {
            member.progress.enqueued = Some(issued);
            member.progress.completed = member.closed.then_some(issued);
        }
        // Creating a communicator waits for all its ranks, as a collective does.
        if !created.contains(&member.comm) && ending != Ending::Cut {
            (member.history, member.all_unfinished_listed) = (History::Whole, true);
            member.progress.enqueued = Some(1);
            rank.ops.push(OpRecord::new(init.clone(), index, 0, OpState::Pending));
        }
    }
    for Rank { ops, members, liveness, may_be_stale, damage, .. } in ranks {
        for op in ops.iter_mut().filter(|op| members[op.member as usize].closed) {
            op.state = OpState::Ended(WorkResult::Success);
        }
        if damage.is_none() && members.iter().all(|member| member.closed) {
            *liveness = Liveness::Exited;
        }
        *may_be_stale = *liveness != Liveness::Exited;
    }
    if !logs_ops && !joined.is_empty() {
        job.warn("NCCL logged its communicators but no calls: set NCCL_DEBUG_SUBSYS=INIT,COLL");
    }
}
