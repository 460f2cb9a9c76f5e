//! When a waiting op must give up, and what it then says.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::Duration;

use collscope_model::{OpKind, WorkResult, text};

use super::collective::disagreement;
use super::connect::never_came;
use super::segment::{Channel, Member};
use super::signature::ranks_text;
use super::task::{Rare, Task};
use crate::{Error, ErrorKind};

/// How often a waiting op wakes to show that it lives, and to see that its peers do.
pub const TICK: Duration = Duration::from_millis(50);

impl Task<'_> {
    /// Why this blocked op can never finish, or may wait no longer. Errors come before the clock.
    pub fn trouble(&self, now: Duration) -> Option<Error> {
        self.end.me().heartbeat.store(now.as_micros() as u64, Relaxed);
        let since = self.since.get().unwrap_or(now);
        self.since.set(Some(since));
        let late = now.saturating_sub(since) >= self.timeout();
        let probe = late || now.saturating_sub(self.checked.get().unwrap_or(since)) >= TICK;
        if probe {
            self.checked.set(Some(now));
        }
        let error = match self.end.channel(&self.args) {
            _ if self.is_cut_off() => Some(self.first_cause()),
            Some(channel) => self.transfer_trouble(channel, probe),
            None => self.collective_trouble(now, probe),
        };
        // A peer may have delivered and then gone.
        error.or_else(|| late.then(|| self.timed_out(now))).filter(|_| !self.is_ready())
    }

    /// How long the op may sleep before [`trouble`](Self::trouble) must be asked again.
    pub fn patience(&self, now: Duration) -> Duration {
        let waited = now.saturating_sub(self.since.get().unwrap_or(now));
        self.timeout().saturating_sub(waited).min(TICK)
    }

    fn timeout(&self) -> Duration {
        self.args.timeout.unwrap_or(self.end.timeout)
    }

    fn collective_trouble(&self, now: Duration, probe: bool) -> Option<Error> {
        // The awaited rank may be absent while two others already disagree.
        if let Some(error) = self.opening.get().and_then(|step| disagreement(self, step)) {
            return Some(error);
        }
        // One that has gone is no loss if it finished this op first.
        let lost = self.end.ranks_where(|rank, member| {
            let probe = probe && silence(member, now) > 2 * TICK;
            self.is_gone(rank, probe) && !self.has_finished(member)
        });
        (!lost.is_empty()).then(|| self.lost(lost))
    }

    fn transfer_trouble(&self, channel: &Channel, probe: bool) -> Option<Error> {
        let peer = self.args.peer;
        if self.is_gone(peer, probe) {
            return Some(self.lost(vec![peer as u32]));
        }
        // Others' mismatch does not keep two ranks from finishing what they began before it.
        let first = self.end.segment.has_failed().then(|| self.first_cause())?;
        let stopped = self.end.segment.member(peer).stopped.load(SeqCst);
        let hopeless = stopped || first.kind() != ErrorKind::Mismatch;
        (hopeless && !self.is_matched(channel)).then_some(first)
    }

    fn is_gone(&self, rank: usize, probe: bool) -> bool {
        self.end.segment.member(rank).closed.load(SeqCst) || (probe && self.end.is_dead(rank))
    }

    fn has_finished(&self, member: &Member) -> bool {
        member.collectives.finished.load(Acquire) > self.ticket.number
    }

    /// Whether the peer has issued the other half of this send or receive.
    fn is_matched(&self, channel: &Channel) -> bool {
        let other = if self.args.kind == OpKind::Send { &channel.receives } else { &channel.sends };
        other.issued.load(SeqCst) > self.ticket.number
    }

    /// The op's number in the flight record.
    pub fn seq(&self) -> u64 {
        let unrecorded =
            if self.args.kind.is_p2p() { 0 } else { self.end.unrecorded.load(Relaxed) };
        self.ticket.number.saturating_sub(unrecorded)
    }

    /// Such as `allreduce #12 on "dp"`.
    pub fn title(&self) -> String {
        let (seq, rank, peer, comm) = (self.seq(), self.end.rank, self.args.peer, &self.end.name);
        match self.args.kind {
            OpKind::Send => format!("send #{seq} from rank {rank} to rank {peer} on {comm:?}"),
            OpKind::Recv => format!("recv #{seq} from rank {peer} to rank {rank} on {comm:?}"),
            OpKind::Other => format!("{} of {comm:?}", self.args.signature.name()),
            kind => format!("{kind} #{seq} on {comm:?}"),
        }
    }

    fn lost(&self, ranks: Vec<u32>) -> Error {
        let closed = |&rank: &u32| self.end.segment.member(rank as usize).closed.load(SeqCst);
        let how =
            if ranks.iter().all(closed) { "closed the communicator" } else { "died or exited" };
        let message = format!("{} cannot finish: {} {how}", self.title(), ranks_text(&ranks));
        Error::naming(ErrorKind::PeerLost, ranks, message)
    }

    fn timed_out(&self, now: Duration) -> Error {
        let (end, timeout) = (self.end, self.timeout());
        let absent = match end.channel(&self.args) {
            Some(channel) if self.is_matched(channel) => Vec::new(),
            Some(_) => vec![self.args.peer as u32],
            None => self.absent(now),
        };
        // Rank 0 enters the op that ends connecting only when all the others have come.
        let outside = end.ranks_where(|_, member| !member.joined.load(Acquire));
        if !outside.is_empty() && matches!(self.args.rare.as_deref(), Some(Rare::Connecting)) {
            return never_came(&end.name, timeout, outside);
        }
        let (ranks, why) = match self.args.kind {
            _ if absent.is_empty() => (self.stalled(now), "entered it but did not finish"),
            OpKind::Send => (absent, "never called recv"),
            OpKind::Recv => (absent, "never called send"),
            _ => (absent, "never called it"),
        };
        let (title, who) = (self.title(), ranks_text(&ranks));
        let timeout = text::duration(timeout.as_nanos() as u64);
        let message = format!("{title} timed out after {timeout}: {who} {why}");
        Error::naming(ErrorKind::Timeout, ranks, message)
    }

    /// The ranks that have not called this collective. Those that wait in an earlier one are only
    /// held up, so they are left out if another rank is absent or frozen.
    fn absent(&self, now: Duration) -> Vec<u32> {
        let issued = |m: &Member| m.collectives.issued.load(SeqCst);
        let behind = |m: &Member| issued(m) <= self.ticket.number;
        let held_up = |m: &Member| {
            m.collectives.finished.load(Acquire) < issued(m) && !self.is_silent(m, now)
        };
        let away = self.end.ranks_where(|_, m| behind(m) && !held_up(m));
        if away.is_empty() && self.frozen(now).is_empty() {
            return self.end.ranks_where(|_, m| behind(m));
        }
        away
    }

    fn is_silent(&self, member: &Member, now: Duration) -> bool {
        silence(member, now) > (self.timeout() / 2).max(2 * TICK)
    }

    fn frozen(&self, now: Duration) -> Vec<u32> {
        self.end.ranks_where(|_, m| !self.has_finished(m) && self.is_silent(m, now))
    }

    /// Of ranks that are all in the op, those that are frozen; else the one that is awaited.
    fn stalled(&self, now: Duration) -> Vec<u32> {
        if self.args.kind.is_p2p() {
            return vec![self.args.peer as u32];
        }
        let frozen = self.frozen(now);
        let awaited = self.blocked.get().map_or(self.end.rank, |(_, peer)| peer);
        if frozen.is_empty() { vec![awaited as u32] } else { frozen }
    }

    pub fn finished_too_late(&self, result: WorkResult) -> Error {
        let (title, rank) = (self.title(), self.end.rank);
        if result != WorkResult::Timeout {
            let message = format!("{title} was failed by an error that rank {rank} reported");
            return Error::new(ErrorKind::Aborted, message);
        }
        let timeout = text::duration(self.timeout().as_nanos() as u64);
        let message =
            format!("{title} finished on rank {rank} only after its timeout of {timeout}");
        Error::new(ErrorKind::Timeout, message)
    }
}

fn silence(member: &Member, now: Duration) -> Duration {
    now.abs_diff(Duration::from_micros(member.heartbeat.load(Relaxed)))
}
