//! Whether the records that were kept can convict a faulty rank. This looks only at what truly
//! happened and at which records survive, never at the analysis.

use super::Case;
use super::program::Fault;
use super::record::Style;
use super::run::agree;

impl Case {
    /// The faulty ranks that must be named.
    pub fn decidable(&self) -> Vec<usize> {
        self.faulty.iter().copied().filter(|&rank| self.convicts(rank)).collect()
    }

    fn convicts(&self, rank: usize) -> bool {
        let observer = &self.observer;
        if observer.lost.contains(&rank) {
            // Then it must be the only rank that is unaccounted for.
            let alone =
                observer.lost == [rank] && observer.early.is_empty() && self.faulty == [rank];
            let finishes =
                self.program.steps.len() > 2 && observer.style != Style::Log && !self.part_way;
            let in_sight =
                self.witnesses().all(|w| self.run.stuck_in(w).all(|at| self.holds(w, at)));
            return self.fault == Fault::Kill
                && alone
                && in_sight
                && finishes
                && self.is_awaited(rank);
        }
        match self.fault {
            Fault::None | Fault::Network => false,
            Fault::Stop | Fault::Exit => self.is_missed(rank),
            Fault::Kill => self.run.deaths.contains_key(&rank) && self.is_awaited(rank),
            Fault::Stall => {
                self.is_passed(rank) && (observer.style == Style::Own || self.is_awaited(rank))
            }
            Fault::Slow => self.is_timed_against_others(rank),
            Fault::Differ | Fault::Skip | Fault::Extra | Fault::Swap => {
                self.is_outvoted(rank)
                    || self.is_alone_in_a_cycle(rank)
                    || (self.is_missed(rank) && self.all_agreed())
            }
        }
    }

    /// An innocent rank whose record shows how the job ended.
    fn is_witness(&self, rank: usize) -> bool {
        let observer = &self.observer;
        !(self.faulty.contains(&rank)
            || observer.lost.contains(&rank)
            || observer.early.contains_key(&rank))
    }

    fn witnesses(&self) -> impl Iterator<Item = usize> {
        (0..self.program.steps.len()).filter(|&rank| self.is_witness(rank))
    }

    /// Whether a dump that was taken early lacks more than a few collectives that another shows as
    /// finished, on a communicator whose collectives are counted.
    pub fn is_lapped(&self, rank: usize) -> bool {
        let moment = |rank: usize| self.observer.early.get(&rank).copied().unwrap_or(u64::MAX);
        let steps = &self.program.steps[rank];
        let counted =
            |comm: usize| steps.iter().all(|step| step.comm != comm || !step.call.kind.is_p2p());
        let lacking = (0..steps.len()).filter(|&at| {
            let finished = |&(peer, theirs): &(usize, usize)| {
                !self.observer.lost.contains(&peer)
                    && self.run.times[peer][theirs].ended.is_some_and(|at| at <= moment(peer))
            };
            self.run.times[rank][at].issued > Some(moment(rank))
                && self.run.meetings[&self.run.keys[rank][at]].iter().any(finished)
        });
        let mut comms: Vec<usize> = lacking.map(|at| steps[at].comm).collect();
        comms.sort_unstable();
        comms.chunk_by(|a, b| a == b).any(|same| same.len() > 4 && counted(same[0]))
    }

    /// Whether a rank's record holds one of its calls.
    fn holds(&self, rank: usize, at: usize) -> bool {
        let (times, steps) = (&self.run.times[rank], &self.program.steps[rank]);
        let later = (at..times.len()).filter(|&later| times[later].issued.is_some());
        times[at].issued.is_some()
            && match self.observer.style {
                Style::Own => {
                    later.filter(|&l| steps[l].comm == steps[at].comm).count() <= self.observer.ring
                        || times[at].ended.is_none()
                }
                Style::Dump => later.count() <= self.observer.ring,
                Style::Unfinished => times[at].ended.is_none(),
                Style::Log => true,
            }
    }

    /// Whether a rank's record holds one of its unfinished calls, or has a counter that shows it.
    fn shows(&self, rank: usize, at: usize) -> bool {
        let steps = &self.program.steps[rank];
        self.holds(rank, at)
            || steps.iter().all(|step| step.comm != steps[at].comm || !step.call.kind.is_p2p())
    }

    /// Whether a rank is in no op and awaited. If only one rank waits, and in its last call, that
    /// call may as well be one too many, unless a heartbeat shows that the other never finished.
    fn is_missed(&self, rank: usize) -> bool {
        let stuck: Vec<(usize, usize)> =
            self.witnesses().flat_map(|w| self.run.stuck_in(w).map(move |at| (w, at))).collect();
        let is_last = |(w, at): (usize, usize)| {
            self.run.times[w].get(at + 1).is_none_or(|next| next.issued.is_none())
        };
        let lives_on = self.observer.style == Style::Own && self.fault == Fault::Stop;
        let one_against_one = matches!(stuck[..], [only] if is_last(only)) && !lives_on;
        // In a log, a rank that waits for one whose lines are lost looks as if it had stopped.
        let may_be_held = self.observer.style == Style::Log
            && self.fault != Fault::Exit
            && !self.observer.lost.is_empty();
        self.is_idle(rank) && self.is_awaited(rank) && !one_against_one && !may_be_held
    }

    fn is_idle(&self, rank: usize) -> bool {
        self.run.times[rank].iter().all(|times| times.ended.is_some())
    }

    /// Whether `waiter` is stuck in an op that `rank` belongs to and has not got through.
    fn waits_for(&self, waiter: usize, rank: usize) -> bool {
        self.run.stuck_in(waiter).any(|at| {
            let key = self.run.keys[waiter][at];
            let belongs = match key.1 {
                Some((sender, receiver)) => sender == rank || receiver == rank,
                None => self.program.comms[key.0].contains(&rank),
            };
            let own = self.run.meetings[&key].iter().find(|part| part.0 == rank);
            let own = own.map(|part| self.run.times[rank][part.1]).unwrap_or_default();
            let dead = self.run.deaths.contains_key(&rank);
            belongs
                && self.shows(waiter, at)
                && if dead { own.ended.is_none() } else { own.started.is_none() }
        })
    }

    fn is_awaited(&self, rank: usize) -> bool {
        self.witnesses().any(|witness| self.waits_for(witness, rank))
    }

    /// Whether witnesses finished the op that a rank is stuck in, no fewer than are stuck there.
    /// A peer whose record is lost may have died part-way, which leaves the same records.
    fn is_passed(&self, rank: usize) -> bool {
        self.run.stuck_in(rank).any(|at| {
            let parts = &self.run.meetings[&self.run.keys[rank][at]];
            let ended = |&&(rank, at): &&(usize, usize)| self.run.times[rank][at].ended.is_some();
            let finished =
                parts.iter().filter(ended).filter(|part| self.is_witness(part.0)).count();
            let seen =
                |part: &(usize, usize)| self.is_witness(part.0) || self.faulty.contains(&part.0);
            finished >= parts.len() - parts.iter().filter(ended).count()
                && parts.iter().all(seen)
                && self.shows(rank, at)
                // If no ring holds it, it may be a broadcast that the rank has not reached.
                && parts.iter().any(|part| self.holds(part.0, part.1))
        })
    }

    fn contradictions(&self, rank: usize, at: usize) -> impl Iterator<Item = (usize, usize)> {
        let parts = self.run.meetings[&self.run.keys[rank][at]].iter().copied();
        let call = |rank: usize, at: usize| &self.program.steps[rank][at].call;
        parts.filter(move |&(peer, theirs)| !agree(call(rank, at), call(peer, theirs)))
    }

    /// Whether two witnesses or more contradict one of a rank's calls.
    fn is_outvoted(&self, rank: usize) -> bool {
        (0..self.program.steps[rank].len()).filter(|&at| self.holds(rank, at)).any(|at| {
            let against = self.contradictions(rank, at);
            against
                .filter(|&(peer, theirs)| self.is_witness(peer) && self.holds(peer, theirs))
                .count()
                >= 2
        })
    }

    fn all_agreed(&self) -> bool {
        let mut calls = self
            .faulty
            .iter()
            .flat_map(|&r| (0..self.program.steps[r].len()).map(move |at| (r, at)));
        calls.all(|(rank, at)| self.contradictions(rank, at).next().is_none())
    }

    /// Whether a rank waits for two witnesses or more that wait for it, all in one op.
    fn is_alone_in_a_cycle(&self, rank: usize) -> bool {
        let mutual =
            |&witness: &usize| self.waits_for(witness, rank) && self.waits_for(rank, witness);
        let op =
            |witness: usize| self.run.stuck_in(witness).map(|at| self.run.keys[witness][at]).next();
        let mut ops: Vec<_> = self.witnesses().filter(mutual).map(op).collect();
        ops.sort_unstable();
        ops.windows(2).any(|pair| pair[0] == pair[1])
    }

    /// Whether the records time a slow rank against punctual ones, for a fair part of the run.
    fn is_timed_against_others(&self, rank: usize) -> bool {
        let timed = matches!(self.observer.style, Style::Own | Style::Dump);
        let compared = (0..self.program.steps[rank].len()).filter(|&at| {
            let (kind, key) = (self.program.steps[rank][at].call.kind, self.run.keys[rank][at]);
            let parts = &self.run.meetings[&key];
            let punctual =
                parts.iter().filter(|part| self.is_witness(part.0) && self.holds(part.0, part.1));
            !kind.is_p2p()
                && !kind.has_root()
                && self.holds(rank, at)
                && 2 * punctual.count() >= parts.len()
        });
        let whole = self.holds(rank, 0);
        timed
            && whole
            && compared.count() >= 16
            && 2 * self.faulty.len() < self.program.steps.len() + 1
    }
}
