//! Puts the dumps of one run together.

use std::sync::Arc;

use collscope_model::job::{
    CommId, Damage, History, JobBuilder, Member, OpState, Progress, Rank, Source,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::dump::{Dump, Group};
use super::identity::place_in;
use super::progress::{self, Statuses};
use super::sanity::majority;
use super::status::Leftover;
use crate::import::combine::absorb;

/// What all the dumps together tell of a group.
#[derive(Default)]
struct Facts {
    ranks: Option<Arc<[u32]>>,
    is_world: bool,
    /// Each rank's list of the group's ranks.
    lists: Vec<Arc<[u32]>>,
    statuses: Statuses,
}

/// Adds the dumps to the job.
pub fn add(mut dumps: Vec<Dump>, job: &mut JobBuilder) {
    dumps.sort_by(|a, b| {
        (a.rank.is_none(), a.rank, &a.path).cmp(&(b.rank.is_none(), b.rank, &b.path))
    });
    let usual_library = dumps.iter().find_map(|dump| dump.library.clone());
    let usual_library = usual_library.unwrap_or_else(|| "gloo".into());
    let mut libraries: FxHashMap<Arc<str>, Arc<str>> = FxHashMap::default();
    for group in dumps.iter().flat_map(|dump| &dump.groups) {
        if let (Some(name), Some(library)) = (&group.name, &group.library) {
            libraries.entry(name.clone()).or_insert_with(|| library.clone());
        }
    }
    let own_libraries: FxHashSet<_> =
        dumps.iter().filter_map(|dump| dump.library.clone()).collect();

    let mut facts: FxHashMap<CommId, Facts> = FxHashMap::default();
    let mut comms: Vec<Vec<CommId>> = Vec::new();
    for dump in &dumps {
        let comm_of = |group: &Group| {
            // With a recorder for each backend, a group is of its dump's library.
            let own = dump.library.as_ref().filter(|_| own_libraries.len() > 1);
            let named = || libraries.get(group.name.as_ref()?);
            let library = group.library.as_ref().or(own).or_else(named).unwrap_or(&usual_library);
            note_group(group, library, &mut facts, job)
        };
        comms.push(dump.groups.iter().map(comm_of).collect());
    }
    let groups = || dumps.iter().zip(&comms).flat_map(|(dump, ids)| dump.groups.iter().zip(ids));
    let with_op_ids = groups().filter(|(group, _)| progress::shows_op_ids(group));
    let with_op_ids: FxHashSet<CommId> = with_op_ids.map(|(_, &id)| id).collect();
    let with_op_ids: FxHashSet<_> =
        with_op_ids.into_iter().map(|id| job.comm_mut(id).library.clone()).collect();
    for (&id, facts) in &mut facts {
        facts.statuses.hold_op_ids = with_op_ids.contains(&job.comm_mut(id).library);
        settle_ranks(id, facts, job);
    }
    let presumed = dumps.iter().any(|dump| dump.success_presumed);

    let mut unused_rank =
        dumps.iter().filter_map(|dump| dump.rank).max().map_or(0, |rank| rank + 1);
    let mut ranks: Vec<Rank> = Vec::new();
    let mut lists_all_groups = FxHashSet::default();
    let mut backends = FxHashMap::<u32, usize>::default();
    for (dump, comms) in dumps.into_iter().zip(comms) {
        let number = dump.rank.unwrap_or(unused_rank);
        unused_rank += u32::from(dump.rank.is_none());
        let mut rank = Rank::new(number, Source::TorchDump);
        let member = |(group, comm)| {
            let facts = &facts[&comm];
            progress::member(&dump, group, comm, place(&dump, group, facts), &facts.statuses)
        };
        rank.members = dump.groups.iter().zip(comms).map(member).collect();
        let has_every_group = dump.history == History::Whole || dump.leftover == Leftover::None;
        if has_every_group && dump.damage.is_none() {
            lists_all_groups.extend(dump.rank);
        }
        // `pg_config` has every group that was used, except where it is nameless.
        let has_config =
            dump.groups.iter().all(|group| group.ranks.is_some() && group.desc.is_some());
        rank.all_comms_listed = has_every_group || has_config;
        if dump.damage.is_some() && dump.rank.is_none() {
            job.add_unattributed_file();
        }
        *backends.entry(number).or_default() += 1;
        rank.identified = dump.rank.is_some();
        // A dump says neither when it was taken nor whether the job went on.
        rank.may_be_stale = true;
        (rank.path, rank.host, rank.ops) = (Some(dump.path), dump.host, dump.ops);
        dump.damage.into_iter().for_each(|damage| rank.mark_damaged(damage));
        match ranks.last_mut() {
            Some(same) if same.rank == rank.rank => {
                same.all_comms_listed &= rank.all_comms_listed;
                same.damage = same.damage.or(rank.damage).map(|_| Damage::Cut);
                absorb(same, rank);
                same.ops.sort_by_key(|op| op.begin);
            }
            _ => ranks.push(rank),
        }
    }
    for rank in &mut ranks {
        rank.all_comms_listed &= backends[&rank.rank] >= own_libraries.len();
    }
    doubt_late_statuses(&mut ranks);
    if own_libraries.len() <= 1 {
        add_idle_members(&mut ranks, &facts, &lists_all_groups);
    }
    if presumed {
        doubt_last_ops(&mut ranks, &facts);
        job.warn(
            "these gloo dumps (torch 2.9) show a failed or timed-out op as finished; \
             an op counts as complete only if every rank of its group issued it",
        );
    }
    job.ranks_mut().extend(ranks);
}

fn note_group(
    group: &Group,
    library: &str,
    facts: &mut FxHashMap<CommId, Facts>,
    job: &mut JobBuilder,
) -> CommId {
    let id = match &group.name {
        Some(name) => job.comm(library, name),
        None => job.comm(library, &group.pg_id.unwrap_or(0).to_string()),
    };
    let (comm, facts) = (job.comm_mut(id), facts.entry(id).or_default());
    comm.aborts_on_mismatch = library == "gloo";
    if comm.name.is_none() {
        comm.name = group.desc.clone().filter(|desc| !matches!(&**desc, "" | "undefined"));
    }
    // A `pg_id` differs between ranks, and so does a sequence that sends and receives take part in.
    comm.unidentified |= group.name.is_none() && !group.is_world();
    comm.unidentified |= group.tally.taken_by_p2p > 0 && !group.tally.from_first;
    facts.is_world |= group.is_world();
    facts.statuses.note(group);
    facts.lists.extend(group.ranks.clone());
    id
}

/// Gives a group the ranks that most dumps list for it.
fn settle_ranks(id: CommId, facts: &mut Facts, job: &mut JobBuilder) {
    let lists = std::mem::take(&mut facts.lists);
    let usual = majority(lists.iter().map(SameList)).map(|list| list.0);
    let Some(ranks) = usual.or(lists.first()) else { return };
    let comm = job.comm_mut(id);
    comm.unidentified |= usual.is_none();
    comm.size = Some(ranks.len() as u32);
    comm.ranks = ranks.iter().copied().map(Some).collect();
    if facts.is_world {
        job.set_world_size(ranks.len() as u32);
    }
    facts.ranks = Some(ranks.clone());
}

/// Compares lists by their address first, since the dumps share one copy of each.
#[derive(Clone)]
struct SameList<'a>(&'a Arc<[u32]>);

impl PartialEq for SameList<'_> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.0, other.0) || self.0 == other.0
    }
}

fn place(dump: &Dump, group: &Group, facts: &Facts) -> Option<u32> {
    match (&facts.ranks, dump.rank) {
        (Some(ranks), Some(rank)) => place_in(ranks, rank),
        (None, Some(rank)) if facts.is_world => Some(rank),
        _ => group.own_rank,
    }
}

/// A watchdog thread updates the status some time after an op ends. So an op that only the status
/// shows as unfinished, and that a peer has finished, may well be over.
fn doubt_late_statuses(ranks: &mut [Rank]) {
    let mut furthest = FxHashMap::<CommId, Option<u64>>::default();
    for member in ranks.iter().flat_map(|rank| &rank.members) {
        let most = furthest.entry(member.comm).or_default();
        *most = member.progress.completed.max(*most);
    }
    for member in ranks.iter_mut().flat_map(|rank| &mut rank.members) {
        let is_from_status = member.history == History::Window && !member.all_unfinished_listed;
        if is_from_status && member.progress.completed < furthest[&member.comm] {
            member.progress.completed = None;
        }
    }
}

/// A rank may list a group only once it has used it. Where its dump shows all that it used, it
/// has issued nothing in the other groups that it belongs to.
fn add_idle_members(ranks: &mut [Rank], facts: &FxHashMap<CommId, Facts>, sure: &FxHashSet<u32>) {
    let listed = ranks.iter().flat_map(|rank| rank.members.iter().map(|m| (rank.rank, m.comm)));
    let listed: FxHashSet<(u32, CommId)> = listed.collect();
    let everyone: Vec<u32> = ranks.iter().map(|rank| rank.rank).collect();
    let mut comms: Vec<_> = facts.iter().collect();
    comms.sort_by_key(|(comm, _)| **comm);
    for (&comm, facts) in comms {
        let (members, by_place) = match &facts.ranks {
            Some(members) => (&members[..], true),
            None if facts.is_world => (&everyone[..], false),
            None => continue,
        };
        for (&number, place) in members.iter().zip(0..) {
            if sure.contains(&number)
                && !listed.contains(&(number, comm))
                && let Ok(index) = everyone.binary_search(&number)
            {
                let place = if by_place { place } else { number };
                let mut member = Member::new(comm, Some(place), History::Whole);
                member.progress = Progress { enqueued: Some(0), completed: Some(0) };
                ranks[index].members.push(member);
            }
        }
    }
}

/// Where a retired op may have failed, one that some rank is not known to have issued did.
fn doubt_last_ops(ranks: &mut [Rank], facts: &FxHashMap<CommId, Facts>) {
    // For each group: how many of its ranks are counted, and the fewest ops that one issued.
    let mut issued: FxHashMap<CommId, (usize, u64)> = FxHashMap::default();
    for member in ranks.iter().flat_map(|rank| &rank.members) {
        if let Some(enqueued) = member.progress.enqueued {
            let (counted, least) = issued.entry(member.comm).or_insert((0, u64::MAX));
            (*counted, *least) = (*counted + 1, enqueued.min(*least));
        }
    }
    for Rank { ops, members, .. } in ranks {
        for op in ops.iter_mut().filter(|op| op.state.is_complete()) {
            let member = &mut members[op.member as usize];
            let Some(&(counted, least)) = issued.get(&member.comm) else { continue };
            let absent = facts[&member.comm].ranks.as_ref().is_some_and(|all| counted < all.len());
            let is_last = Some(op.seq + 1) == member.progress.enqueued;
            if op.seq >= least || absent && is_last {
                op.state = OpState::Unknown;
                member.progress.completed = member.progress.completed.min(Some(op.seq));
            }
        }
    }
}
