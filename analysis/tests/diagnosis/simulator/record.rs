//! What each kind of source would have kept of a run.

use std::collections::HashMap;
use std::sync::Arc;

use collscope_model::job::{
    Call, CommId, History, JobBuilder, Liveness, Member, OpRecord, OpState, Rank, Source, Time,
};
use collscope_model::{Job, OpKind, WorkResult};
use rand::RngExt;
use rand::rngs::StdRng;

use super::program::Program;
use super::run::{MS, Run};

const EPOCH: u64 = 1_750_000_000_000 * MS;
const TIMEOUT_MS: u64 = 5_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Style {
    /// Heartbeats, results, and a ring for each communicator.
    Own,
    /// One ring, and no time of the dump.
    Dump,
    /// A dump of the unfinished ops alone.
    Unfinished,
    /// Every call, and no completions.
    Log,
}

/// How a hung job with its own records comes to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Live,
    /// Someone kills all its ranks.
    Killed,
    /// The first op to time out brings the launcher down on the rest.
    TimedOut,
    /// The library notices a peer's death, and then the launcher does.
    PeerError,
}

#[derive(Debug)]
pub struct Observer {
    pub style: Style,
    pub ending: Ending,
    pub ring: usize,
    pub lost: Vec<usize>,
    /// The ranks whose record is from before the end, and when it was taken.
    pub early: HashMap<usize, u64>,
    /// The job is still running, and is read rank by rank.
    pub in_flight: bool,
    /// The ranks that exit once they have made all their calls.
    pub exits: Vec<bool>,
}

/// What had become of a rank when its record ends.
struct Fate {
    until: u64,
    liveness: Liveness,
    as_of: Option<u64>,
    /// When and how its stuck op failed, and the peer that the library named.
    failure: Option<(u64, WorkResult, Option<usize>)>,
}

impl Observer {
    pub fn record(&self, program: &Program, run: &Run, rng: &mut StdRng) -> Job {
        let world = program.steps.len();
        let per_host = [1, 2, 4, 8, 64][rng.random_range(0..5)];
        let skews: Vec<u64> = (0..world).map(|_| rng.random_range(0..600_000 * MS)).collect();
        let mut job = JobBuilder::default();
        for (at, ranks) in program.comms.iter().enumerate() {
            let id = job.comm("sim", &format!("c{at}"));
            job.comm_mut(id).size = Some(ranks.len() as u32);
            if matches!(self.style, Style::Dump | Style::Unfinished) {
                job.comm_mut(id).ranks = ranks.iter().map(|&rank| Some(rank as u32)).collect();
            }
        }
        for rank in (0..world).filter(|rank| !self.lost.contains(rank)) {
            let fate = self.fate(program, run, rank, rng);
            let mut record = self.rank(program, run, rank, &fate, EPOCH + skews[rank / per_host]);
            if matches!(self.style, Style::Own | Style::Log) {
                record.host = Some(format!("node{}", rank / per_host).into());
            }
            job.add_rank(record);
        }
        job.finish()
    }

    fn fate(&self, program: &Program, run: &Run, rank: usize, rng: &mut StdRng) -> Fate {
        let fate = |until, liveness, as_of| Fate { until, liveness, as_of, failure: None };
        let killed = |at: u64, rng: &mut StdRng| {
            fate(at, Liveness::Silent, Some(at.saturating_sub(rng.random_range(0..50 * MS)).max(1)))
        };
        let times = &run.times[rank];
        let done = times.iter().try_fold(0, |last, t| Some(t.ended?.max(last)));
        let exit = done.filter(|_| self.exits[rank]).map(|at| at + MS);
        let early = self.early.get(&rank).copied();
        let death = run.deaths.get(&rank).copied();
        let until = early.or(death).unwrap_or(u64::MAX);
        match (self.style, exit.filter(|&at| at <= until)) {
            (Style::Own, Some(at)) => return fate(at, Liveness::Exited, Some(at)),
            (Style::Log, Some(at)) => return fate(at, Liveness::Exited, None),
            (Style::Own, None) => {}
            _ => return fate(until, Liveness::Unknown, None),
        }
        if let Some(at) = early {
            let liveness = if self.in_flight { Liveness::Alive } else { Liveness::Unknown };
            return fate(at, liveness, Some(at));
        }
        if let Some(at) = death {
            return killed(at, rng);
        }

        let since =
            |rank: usize| run.stuck_in(rank).next().and_then(|at| run.times[rank][at].started);
        let first_wait =
            (0..run.times.len()).filter(|r| !run.deaths.contains_key(r)).filter_map(since).min();
        let first_death = run.deaths.iter().map(|(&rank, &at)| (at, rank)).min();
        let (end, failure) = match (self.ending, first_wait, first_death) {
            (Ending::PeerError, Some(first), Some((death, dead))) => {
                let shares =
                    |at: usize| program.comms[program.steps[rank][at].comm].contains(&dead);
                let noticed = since(rank).filter(|_| run.stuck_in(rank).any(shares));
                let noticed = noticed.map(|since| since.max(death) + rng.random_range(MS..30 * MS));
                let end = first.max(death) + 500 * MS;
                (end, noticed.map(|at| (at, WorkResult::CommError, Some(dead))))
            }
            (Ending::TimedOut, Some(first), _) => {
                let own =
                    since(rank).map(|since| (since + TIMEOUT_MS * MS, WorkResult::Timeout, None));
                (first + TIMEOUT_MS * MS, own)
            }
            (Ending::Live, ..) => {
                let now = run.last_event() + 3_000 * MS + rng.random_range(0..50 * MS);
                return fate(now, Liveness::Alive, Some(now));
            }
            _ => (run.last_event() + 3_000 * MS, None),
        };
        let end = end + rng.random_range(0..400 * MS);
        match failure.filter(|failure| failure.0 < end) {
            Some((at, ..)) if rng.random_bool(0.5) => {
                Fate { failure, ..fate(at, Liveness::Exited, Some(at + MS)) }
            }
            failure => Fate { failure, ..killed(end, rng) },
        }
    }

    fn rank(&self, program: &Program, run: &Run, rank: usize, fate: &Fate, zero: u64) -> Rank {
        let source = match self.style {
            Style::Own => Source::Collscope,
            Style::Dump | Style::Unfinished => Source::TorchDump,
            Style::Log => Source::RcclLog,
        };
        let mut record = Rank::new(rank as u32, source);
        let clock = |at: u64| Time::from_unix_ns(zero + at);
        (record.liveness, record.as_of) = (fate.liveness, fate.as_of.and_then(clock));
        record.may_be_stale = self.style == Style::Own && fate.liveness == Liveness::Unknown;
        let own: Vec<usize> =
            (0..program.comms.len()).filter(|&c| program.comms[c].contains(&rank)).collect();
        let place = |comm: usize, rank: usize| program.comms[comm].iter().position(|&r| r == rank);
        for &comm in &own {
            let place = place(comm, rank).map(|place| place as u32);
            let mut member = Member::new(CommId(comm as u32), place, History::Whole);
            member.closed = fate.liveness == Liveness::Exited;
            record.members.push(member);
        }

        let past = |at: Option<u64>| at.filter(|&at| at <= fate.until);
        for ((step, times), key) in
            program.steps[rank].iter().zip(&run.times[rank]).zip(&run.keys[rank])
        {
            let Some(issued) = past(times.issued) else { break };
            let mut call = Call { timeout_ms: Some(TIMEOUT_MS), ..step.call.clone() };
            if source == Source::TorchDump {
                call.peer_counts = None;
            }
            let member = own.iter().position(|&comm| comm == step.comm).unwrap() as u32;
            let mut op = OpRecord::new(Arc::new(call), member, key.2, OpState::Pending);
            (op.group, op.begin) = (step.batch, clock(issued));
            match (self.style, past(times.ended), fate.failure) {
                (Style::Log, ..) if fate.liveness == Liveness::Exited => {
                    op.state = OpState::Ended(WorkResult::Success);
                }
                (Style::Log, ..) => op.state = OpState::Unknown,
                (_, Some(ended), _) => {
                    op.state = OpState::Ended(WorkResult::Success);
                    (op.started, op.end) = (times.started.and_then(clock), clock(ended));
                }
                (_, None, Some((at, result, peer))) if issued <= at => {
                    (op.state, op.end) = (OpState::Ended(result), clock(at));
                    op.waiting_on = peer.and_then(|peer| place(step.comm, peer)).map(|p| p as u32);
                }
                _ => {}
            }
            record.ops.push(op);
        }
        self.forget(&mut record);
        record
    }

    /// Drops the ops that the source has no room for, and keeps the counts that it would.
    fn forget(&self, record: &mut Rank) {
        if self.style == Style::Log {
            return;
        }
        let mut transfers: HashMap<(u32, u32), (u64, u64)> = HashMap::new();
        for member in &mut record.members {
            (member.progress.enqueued, member.progress.completed) = (Some(0), Some(0));
        }
        for op in &record.ops {
            let progress = &mut record.members[op.member as usize].progress;
            match (op.call.kind, op.call.peer) {
                (OpKind::Send, Some(peer)) => {
                    transfers.entry((op.member, peer)).or_default().0 += 1
                }
                (OpKind::Recv, Some(peer)) => {
                    transfers.entry((op.member, peer)).or_default().1 += 1
                }
                _ => {
                    progress.enqueued = Some(op.seq + 1);
                    progress.completed =
                        progress.completed.max(op.state.is_complete().then_some(op.seq + 1));
                }
            }
        }

        let mut held = vec![0; record.members.len()];
        let mut kept: Vec<OpRecord> = Vec::new();
        for op in record.ops.drain(..).rev() {
            let member = &mut record.members[op.member as usize];
            held[op.member as usize] += 1;
            let (keep, history) = match self.style {
                Style::Own => (
                    held[op.member as usize] <= self.ring || !op.state.is_complete(),
                    History::Window,
                ),
                Style::Dump => (kept.len() < self.ring, History::Window),
                _ => (!op.state.is_complete(), History::Unfinished),
            };
            member.all_unfinished_listed &= keep || op.state.is_complete();
            if keep { kept.push(op) } else { member.history = history }
        }
        record.ops = kept.into_iter().rev().collect();

        let wrapped = record.members.iter().map(|m| m.history).find(|&h| h != History::Whole);
        for (member, at) in record.members.iter_mut().zip(0..) {
            let with = transfers.iter().filter(|(key, _)| key.0 == at);
            let with: Vec<_> = with.map(|(key, counts)| (key.1, counts.0, counts.1)).collect();
            if self.style == Style::Own {
                member.p2p_enqueued = Some(with);
            } else if let Some(history) = wrapped {
                (member.history, member.p2p_seq_exact) = (history, false);
                // PyTorch counts transfers and collectives together.
                if !with.is_empty() {
                    member.progress = Default::default();
                }
            }
        }
        let mut firsts = HashMap::new();
        for op in record.ops.iter_mut().filter(|op| op.call.kind.is_p2p()) {
            if !record.members[op.member as usize].p2p_seq_exact {
                op.seq -= *firsts.entry((op.member, op.call.kind, op.call.peer)).or_insert(op.seq);
            }
        }
    }
}
