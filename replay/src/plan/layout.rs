//! Which record has each place of each communicator.

use collscope_model::Job;
use collscope_model::job::{Comm, CommId, Member};
use collscope_report::words;

use crate::deviations::Deviations;

/// A place in a communicator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Membership {
    /// An index into [`Job::ranks`].
    pub rank: usize,
    /// `None` when the rank's record does not mention the communicator.
    pub member: Option<u32>,
}

impl Membership {
    pub fn member_in(self, job: &Job) -> Option<&Member> {
        Some(&job.ranks()[self.rank].members[self.member? as usize])
    }
}

pub struct Layout {
    /// Each communicator's memberships, or why it cannot be rebuilt.
    comms: Vec<Result<Vec<Membership>, String>>,
    /// By rank and member.
    places: Vec<Vec<Option<u32>>>,
}

impl Layout {
    pub fn new(job: &Job, deviations: &mut Deviations) -> Self {
        let mut holders = vec![Vec::new(); job.comms().len()];
        let mut used = vec![false; job.comms().len()];
        for (rank, record) in job.ranks().iter().enumerate() {
            for (member, at) in record.members.iter().zip(0..) {
                holders[member.comm.0 as usize].push(Membership { rank, member: Some(at) });
            }
            record.ops.iter().for_each(|op| used[record.member_of(op).comm.0 as usize] = true);
        }
        let mut places: Vec<_> = job.ranks().iter().map(|r| vec![None; r.members.len()]).collect();
        let mut comms = Vec::new();
        for ((comm, holders), used) in job.comms().iter().zip(holders).zip(used) {
            let memberships = membership(job, comm, &holders);
            for (membership, place) in memberships.iter().flatten().zip(0..) {
                if let Some(member) = membership.member {
                    places[membership.rank][member as usize] = Some(place);
                }
            }
            if used && memberships.is_ok() {
                note_guesses(job, comm, &holders, deviations);
            }
            comms.push(memberships);
        }
        Self { comms, places }
    }

    pub fn memberships(&self, comm: CommId) -> Result<&[Membership], &str> {
        self.comms[comm.0 as usize].as_deref().map_err(String::as_str)
    }

    /// The communicators that can be rebuilt.
    pub fn whole(&self) -> impl Iterator<Item = (CommId, &[Membership])> {
        (0..self.comms.len() as u32)
            .filter_map(|id| Some((CommId(id), self.memberships(CommId(id)).ok()?)))
    }

    /// A rank's place in a communicator that can be rebuilt.
    pub fn place(&self, rank: usize, member: u32) -> Option<u32> {
        self.places[rank][member as usize]
    }
}

fn membership(job: &Job, comm: &Comm, holders: &[Membership]) -> Result<Vec<Membership>, String> {
    let name = words::name(comm.label());
    let stated =
        |membership: &Membership| membership.member_in(job)?.comm_rank.map(|place| place as usize);
    let least = holders.iter().filter_map(stated).map(|place| place + 1).max().unwrap_or(0);
    let size = comm.size.map_or(least.max(holders.len()), |size| size as usize);
    let contradiction = || format!("the records contradict each other on the ranks of {name:?}");
    if size == 0
        || least > size
        || holders.len() > size
        || !holders.is_sorted_by(|a, b| a.rank < b.rank)
    {
        return Err(contradiction());
    }
    let lacking = |have: usize| {
        let size = words::counted(size, "rank");
        format!("{name:?} has {size}, but the log has the calls of only {have}")
    };
    if holders.len() + comm.ranks.len() < size {
        return Err(lacking(holders.len()));
    }

    let mut memberships: Vec<Option<Membership>> = vec![None; size];
    for (holder, place) in holders.iter().filter_map(|holder| Some((holder, stated(holder)?))) {
        if memberships[place].replace(*holder).is_some() {
            return Err(contradiction());
        }
    }
    let mut unplaced: Vec<Membership> =
        holders.iter().copied().filter(|h| stated(h).is_none()).collect();
    for (membership, global) in
        memberships.iter_mut().zip(&comm.ranks).filter(|(membership, _)| membership.is_none())
    {
        let rank = global.and_then(|n| job.ranks().binary_search_by_key(&n, |r| r.rank).ok());
        let Some(rank) = rank else { continue };
        match unplaced.binary_search_by_key(&rank, |holder| holder.rank) {
            Ok(at) => *membership = Some(unplaced.remove(at)),
            Err(_) => *membership = Some(Membership { rank, member: None }),
        }
    }
    let mut unplaced = unplaced.into_iter();
    let memberships: Vec<Membership> =
        memberships.into_iter().filter_map(|s| s.or_else(|| unplaced.next())).collect();
    let mut ranks: Vec<usize> = memberships.iter().map(|membership| membership.rank).collect();
    ranks.sort_unstable();
    if unplaced.next().is_some() || !ranks.is_sorted_by(|a, b| a < b) {
        return Err(contradiction());
    }
    if memberships.len() < size { Err(lacking(memberships.len())) } else { Ok(memberships) }
}

fn note_guesses(job: &Job, comm: &Comm, holders: &[Membership], deviations: &mut Deviations) {
    let placed =
        |membership: &Membership| membership.member_in(job).is_some_and(|m| m.comm_rank.is_some());
    if comm.unidentified {
        deviations.note(
            "the log does not say which ranks share a communicator: assumed from sizes and order",
        );
    } else if comm.size.is_none() {
        deviations
            .note("the log does not list every group's ranks: assumed to be those that used it");
    }
    if !holders.iter().all(placed) && comm.ranks.iter().flatten().count() < holders.len() {
        deviations
            .note("the log lacks ranks' places in a communicator: assumed to be in rank order");
    }
}
