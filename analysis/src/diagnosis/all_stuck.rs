//! Ops that every rank entered and none finished.

use collscope_model::WorkResult;
use collscope_model::job::{History, OpState};

use super::graph::{Meeting, Role};
use super::hang::Hang;
use super::index::has_failed;
use super::scene::timed_out;
use super::verdict::{Finding, Verdict, sorted};
use super::{tell, words};

impl Hang<'_, '_, '_> {
    /// Whether every rank is known to have entered a meeting, and none to have finished it.
    pub fn is_full(&self, meeting: &Meeting) -> bool {
        let index = self.scene.index;
        let gave_up = |&rank: &usize| self.graph.roles[rank] == Role::Late;
        let seats = index.seats_of(meeting.lane).len();
        let whole = index.lanes[meeting.lane].is_transfer
            || index
                .comm_of(meeting.lane)
                .size
                .map_or(seats == index.job.ranks().len(), |n| n as usize <= seats);
        let alone = seats < 2 && index.comm_of(meeting.lane).size != Some(1);
        meeting.overdue
            && !meeting.is_deduced()
            && meeting.blockers.iter().all(gave_up)
            && meeting.unknown.is_empty()
            && meeting.finished.is_empty()
            && whole
            && !alone
            && !self.has_strangers(meeting)
    }

    /// Full meetings whose ranks wait for nothing older, which explains any rank without a record.
    pub fn stuck_on_their_own(&self) -> Vec<Finding> {
        let own = self.ends().filter(|&(id, meeting)| {
            self.is_full(meeting)
                && self.scene.index.lanes[meeting.lane].exact
                && meeting.waiters().all(|rank| self.graph.waits[rank].first() == Some(&id))
        });
        // An error spreads to ops that have nothing to do with its cause.
        let blocked = self.ends().any(|(_, meeting)| !self.is_full(meeting));
        let own = own.filter(|_| !(self.began_with_an_error() && blocked));
        own.filter(|_| !self.moving).map(|(_, meeting)| self.all_stuck(meeting)).collect()
    }

    pub fn stuck_at_all(&self) -> Vec<Finding> {
        let full = self.ends().filter(|(_, meeting)| self.is_full(meeting));
        full.filter(|_| !self.moving).map(|(_, meeting)| self.all_stuck(meeting)).collect()
    }

    /// What may be wrong. A log that mentions only some ranks and ops leaves more than one choice.
    fn causes(&self, meeting: &Meeting) -> Vec<String> {
        let (index, graph) = (self.scene.index, &self.graph);
        let seats = index.seats_of(meeting.lane);
        let mentioned = seats.iter().all(|seat| seat.history == History::Mentioned);
        let sized = index.comm_of(meeting.lane).size.or(index.job.world_size()).is_some();
        let elsewhere = |&id: &usize| graph.meetings[id].lane != meeting.lane;
        let unordered = meeting.waiters().any(|rank| graph.waits[rank].iter().any(elsewhere));
        let others = [
            (!sized, "or a higher rank never came: the input does not give the job's size"),
            (
                unordered,
                "or ranks issued their ops in different orders: the input does not show it",
            ),
        ];
        let others = others.into_iter().filter(|other| mentioned && other.0).map(|other| other.1);
        let others: Vec<&str> = others.collect();
        let first = if others.is_empty() {
            "the fault is inside the library or the network, not in the calls"
        } else {
            "the fault is inside the library or the network"
        };
        [first].into_iter().chain(others).map(str::to_owned).collect()
    }

    fn all_stuck(&self, meeting: &Meeting) -> Finding {
        let (scene, index) = (self.scene, self.scene.index);
        let ops = || meeting.inside.iter().filter_map(|&(rank, op)| Some((rank, op?)));
        let those = |is: fn(OpState) -> bool| {
            let ranks = index.globals(ops().filter(|(_, op)| is(op.state)).map(|(rank, _)| rank));
            Some(ranks).filter(|ranks| !ranks.is_empty() && ranks.len() < meeting.inside.len())
        };
        let waits: Vec<(u32, u32)> = ops()
            .filter_map(|(rank, op)| {
                Some((index.rank(rank).rank, tell::waits_on(scene, meeting, op)?))
            })
            .collect();
        let waited_on = sorted(waits.iter().map(|wait| wait.1));
        let mut chain_ends = waited_on.clone();
        chain_ends.retain(|peer| waits.binary_search_by_key(peer, |wait| wait.0).is_err());
        let some_started =
            ops().any(|(_, op)| op.state == OpState::Started || op.started.is_some());
        let unstarted =
            ops().filter(|(_, op)| op.state == OpState::Pending && op.started.is_none());
        let unstarted = index.globals(unstarted.filter(|_| some_started).map(|(rank, _)| rank));
        let clues = [
            (those(|state| state == OpState::Ended(WorkResult::CommError)), "reported an error"),
            (Some(unstarted), "never started it"),
            (Some(chain_ends), "kept others waiting while waiting on nobody"),
            (
                Some(waited_on).filter(|peers| 2 * peers.len() <= meeting.inside.len()),
                "kept most waiting",
            ),
        ];
        let clue = clues
            .into_iter()
            .find_map(|(ranks, why)| Some((ranks.filter(|r| !r.is_empty())?, why)));

        let failed = ops().any(|(_, op)| has_failed(op.state) && !timed_out(op));
        let end = if failed { "it failed" } else { "none finished" };
        let summary = format!("all ranks entered {}, and {end}", tell::op(scene, meeting));
        let finding = Finding::new(Verdict::AllStuck, summary)
            .with(tell::attendance(scene, meeting, &[]))
            .with(tell::progress(scene, meeting))
            .with(clue.iter().map(|(ranks, why)| format!("{} {why}", words::ranks(ranks))))
            .with(self.causes(meeting));
        tell::about(scene, meeting, finding.suspecting(clue.into_iter().flat_map(|clue| clue.0)))
    }
}
