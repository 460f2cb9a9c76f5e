//! Puts the dumps of one run together.

use std::sync::Arc;

use collscope_model::job::{CommId, History, JobBuilder, Member, OpState, Progress, Rank, Source};
use rustc_hash::{FxHashMap, FxHashSet};

use super::dump::{Dump, Group};
use super::identity::place_in;
use crate::import::combine::absorb;

/// What all the dumps together tell of a group.
#[derive(Default)]
struct Facts {
    ranks: Option<Arc<[u32]>>,
    is_world: bool,
    has_entries: bool,
    has_p2p: bool,
    /// The fewest ops that a rank's status shows as enqueued, and the most as completed.
    least_enqueued: Option<i64>,
    most_completed: i64,
}

impl Facts {
    /// Whether its statuses count collectives. They hold the number of the last op of any kind, so
    /// sends and receives spoil them; one rank finishing what another never began betrays those.
    fn status_counts_collectives(&self) -> bool {
        let consistent = self.least_enqueued.is_none_or(|least| least >= self.most_completed);
        !self.has_p2p && (self.has_entries || consistent)
    }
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
    // Statuses hold op ids from 0 in some releases, and sequence numbers from 1 in the others.
    let zero_based = dumps.iter().flat_map(|dump| &dump.groups).any(|group| {
        group.tally.zero_based || group.status.is_some_and(|status| status.enqueued == 0)
    });
    let presumed = dumps.iter().any(|dump| dump.success_presumed);

    let mut unused_rank =
        dumps.iter().filter_map(|dump| dump.rank).max().map_or(0, |rank| rank + 1);
    let mut ranks: Vec<Rank> = Vec::new();
    let mut lists_all_groups = FxHashSet::default();
    for (dump, comms) in dumps.into_iter().zip(comms) {
        let number = dump.rank.unwrap_or(unused_rank);
        unused_rank += u32::from(dump.rank.is_none());
        let mut rank = Rank::new(number, Source::TorchDump);
        let member = |(group, comm)| member(&dump, group, comm, &facts[&comm], zero_based);
        rank.members = dump.groups.iter().zip(comms).map(member).collect();
        if dump.history == History::Whole || dump.all_statuses_known && dump.fault.is_none() {
            lists_all_groups.extend(dump.rank);
        }
        rank.identified = dump.rank.is_some();
        // A dump says neither when it was taken nor whether the job went on.
        rank.may_be_stale = true;
        (rank.path, rank.host, rank.ops) = (Some(dump.path), dump.host, dump.ops);
        match ranks.last_mut() {
            Some(same) if same.rank == rank.rank => {
                absorb(same, rank);
                same.ops.sort_by_key(|op| op.begin);
            }
            _ => ranks.push(rank),
        }
    }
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
    if comm.name.is_none() {
        comm.name = group.desc.clone().filter(|desc| !matches!(&**desc, "" | "undefined"));
    }
    // A `pg_id` differs between ranks, and so does a sequence that sends and receives take part in.
    comm.unidentified |= group.name.is_none() && !group.is_world();
    comm.unidentified |= group.tally.taken_by_p2p > 0 && !group.tally.from_first;
    facts.is_world |= group.is_world();
    facts.has_entries |= group.tally.seen;
    facts.has_p2p |= group.tally.has_p2p;
    if let Some(status) = group.status {
        let least = facts.least_enqueued.unwrap_or(i64::MAX);
        facts.least_enqueued = Some(least.min(status.enqueued));
        facts.most_completed = facts.most_completed.max(status.completed);
    }
    if let (None, Some(ranks)) = (&facts.ranks, &group.ranks) {
        facts.ranks = Some(ranks.clone());
        comm.size = Some(ranks.len() as u32);
        comm.ranks = ranks.iter().copied().map(Some).collect();
        if group.is_world() {
            job.set_world_size(ranks.len() as u32);
        }
    }
    id
}

fn member(dump: &Dump, group: &Group, comm: CommId, facts: &Facts, zero_based: bool) -> Member {
    let place = match (&facts.ranks, dump.rank) {
        (Some(ranks), Some(rank)) => place_in(ranks, rank),
        (None, Some(rank)) if facts.is_world => Some(rank),
        _ => group.own_rank,
    };
    let tally = group.tally;
    let never_used = !tally.seen && group.status.is_none() && dump.all_statuses_known;
    let history = match dump.history {
        History::Window if tally.from_first || never_used => History::Whole,
        history => history,
    };
    let count = |number: i64| u64::try_from(number.saturating_add(zero_based.into())).unwrap_or(0);
    let status = group.status.filter(|_| facts.status_counts_collectives());
    let by_status = status.map(|status| (count(status.enqueued), count(status.completed)));
    let (enqueued, completed) = match history {
        History::Whole => (Some(tally.enqueued), Some(tally.completed.unwrap_or(0))),
        History::Mentioned => by_status.unzip(),
        _ if never_used => (Some(0), Some(0)),
        _ if !tally.seen => by_status.unzip(),
        History::Unfinished => {
            let enqueued = tally.enqueued.max(by_status.map_or(0, |status| status.0));
            (Some(enqueued), Some(tally.oldest_unfinished.unwrap_or(enqueued)))
        }
        _ => {
            let by_entries = tally.completed.or(by_status.map(|status| status.1));
            (
                Some(tally.enqueued),
                by_entries.or(tally.oldest_unfinished.is_none().then_some(tally.enqueued)),
            )
        }
    };
    Member { progress: Progress { enqueued, completed }, ..Member::new(comm, place, history) }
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
