//! The edges from ops to ranks: whom an unfinished op waits for.

use collscope_model::job::{Call, CommId, History, MessageTag, OpRecord, OpState, Wait};

use super::waits::{Evidence, RankState, Target, Waiter};
use crate::clocks::SECOND;
use crate::diagnosis::bounds::{UNBOUNDED, is_firm};
use crate::matching::{Participant, SequenceKind, synchronises};
use crate::sorted;

/// How a rank stands to one position of a sequence.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Attendance {
    Finished,
    /// It went on, but nothing shows that the op did its work.
    Left,
    /// It posted its part, or left it in a buffer, and does not wait for it.
    Posted,
    Inside,
    /// It issued the op behind another that it still waits in.
    Queued,
    Absent,
    Unknown,
}

/// An op that not all its ranks have finished.
pub struct OpenOp<'a> {
    pub target: Target,
    pub comm: CommId,
    /// Whether its ranks' ops are matched by their numbers, or only lined up. `None` if by neither.
    pub exact: Option<bool>,
    /// The op as one of its ranks made it.
    pub sample: Option<(usize, &'a OpRecord)>,
    pub inside: Vec<Waiter<'a>>,
    pub finished: Vec<usize>,
    pub left: Vec<usize>,
    pub posted: Vec<usize>,
    /// The ranks that it must wait for: those that never issued it, or have it queued.
    pub blockers: Vec<usize>,
    /// The ranks that it may wait for, since their records do not say.
    pub unknown: Vec<usize>,
    /// How many of its ranks may have left no record.
    pub absent_records: usize,
    /// Any one of the blockers would do.
    pub any_of: bool,
    /// A rank has waited in it for too long.
    pub overdue: bool,
    /// When its ranks began to wait.
    pub onset: Option<i64>,
    /// How long they may wait before it is a hang.
    pub patience: i64,
}

impl<'a> OpenOp<'a> {
    /// `waiters` are the ranks whose waits name it.
    pub fn new(
        evidence: Evidence<'_, 'a>,
        states: &[RankState<'a>],
        target: Target,
        waiters: Vec<Waiter<'a>>,
    ) -> Self {
        let (matching, timeline) = (evidence.matching, evidence.timeline);
        let (comm, exact) = match target {
            Target::Op { sequence, .. } => {
                (matching.sequences[sequence].comm, Some(matching.sequences[sequence].exact))
            }
            Target::Message { comm, .. } | Target::Unnumbered { comm } => (comm, None),
        };
        let mut open = Self {
            target,
            comm,
            exact,
            sample: None,
            inside: Vec::new(),
            finished: Vec::new(),
            left: Vec::new(),
            posted: Vec::new(),
            blockers: Vec::new(),
            unknown: Vec::new(),
            absent_records: 0,
            any_of: false,
            overdue: false,
            onset: None,
            patience: SECOND,
        };
        let mut starts = match target {
            Target::Op { sequence, position } => {
                open.add_participants(evidence, states, sequence, position, &waiters)
            }
            Target::Message { .. } | Target::Unnumbered { .. } => {
                open.inside = waiters;
                open.inside.dedup_by_key(|waiter| waiter.rank);
                open.add_candidates(evidence);
                Vec::new()
            }
        };
        open.absent_records = match open.place() {
            Some((sequence, _)) => matching.absent_count(sequence),
            None => open.ranks_without_record(evidence).0.len(),
        };

        let sample = open.ops().next().or(open.sample);
        let patience = open.ops().chain(sample).map(|(rank, op)| timeline.patience(rank, op)).min();
        (open.sample, open.patience) = (sample, patience.unwrap_or(SECOND));
        open.overdue = open.inside.iter().any(|wait| timeline.is_overdue(wait.rank, wait.op()));
        if !open.inside.is_empty() {
            let start = |(rank, op)| timeline.clocks.moment(rank, timeline.wait_start(rank, op));
            starts = open.ops().filter_map(start).collect();
            // If a peer finished, all had come, whatever their records say.
            if !open.finished.is_empty() && sample.is_none_or(|(_, op)| synchronises(&op.call)) {
                open.blockers.clear();
            }
        }
        starts.sort_unstable();
        open.onset = starts.get(starts.len() / 2).copied();
        open
    }

    /// Sorts the ranks by their attendance, and gives the moments at which they issued the op.
    fn add_participants(
        &mut self,
        evidence: Evidence<'_, 'a>,
        states: &[RankState<'a>],
        sequence: usize,
        position: u64,
        waiters: &[Waiter],
    ) -> Vec<i64> {
        let mut starts = Vec::new();
        for id in evidence.matching.participant_ids(sequence) {
            let participant = &evidence.matching.participants[id];
            let rank = participant.rank;
            let entry = participant.find(position).map(|e| (e.op as usize, participant.op(e)));
            let waits_here = waiters.binary_search_by_key(&rank, |waiter| waiter.rank).is_ok();
            let attendance = attendance(evidence, &states[rank], id, position, waits_here);
            match attendance {
                Attendance::Inside => self.inside.push(Waiter { rank, target: self.target, entry }),
                Attendance::Finished => self.finished.push(rank),
                Attendance::Left => self.left.push(rank),
                Attendance::Posted => self.posted.push(rank),
                Attendance::Queued | Attendance::Absent => self.blockers.push(rank),
                Attendance::Unknown => self.unknown.push(rank),
            }
            if let Some((_, op)) = entry {
                self.sample.get_or_insert((rank, op));
                let begun = evidence.timeline.clocks.moment(rank, op.begin);
                starts.extend(begun.filter(|_| attendance != Attendance::Queued));
            }
        }
        starts
    }

    /// The ranks that an op without a position can be waiting for.
    fn add_candidates(&mut self, evidence: Evidence) {
        let (matching, comm) = (evidence.matching, evidence.matching.job.comm(self.comm));
        let ranks = match self.target {
            Target::Message { peer: Some(place), .. } => {
                Vec::from_iter(matching.global_rank(self.comm, place))
            }
            _ => sorted(comm.ranks.iter().flatten().copied()),
        };
        let ranks = ranks.into_iter().filter_map(|rank| matching.index_of(rank));
        let is_inside =
            |rank: &usize| self.inside.binary_search_by_key(rank, |waiter| waiter.rank).is_ok();
        let Target::Message { peer, .. } = self.target else {
            self.unknown = ranks.filter(|rank| !is_inside(rank)).collect();
            return;
        };
        let senders = ranks.filter(|rank| !(self.inside.len() == 1 && is_inside(rank)));
        (self.unknown, self.blockers) =
            senders.partition(|&rank| evidence.bounds.is_open_ended(rank));
        self.any_of = peer.is_none() && (comm.size != Some(2) || self.inside.len() > 1);
    }

    /// Its ranks that left no record, and whether those are certainly its ranks.
    pub fn ranks_without_record(&self, evidence: Evidence) -> (Vec<u32>, bool) {
        let (matching, all) = (evidence.matching, &evidence.matching.ranks_without_record);
        match self.target {
            _ if all.is_empty() => (Vec::new(), true),
            Target::Op { sequence, .. } => {
                let (ranks, certain) = matching.absent_records(sequence);
                (ranks.into_owned(), certain)
            }
            Target::Message { comm, peer: Some(place) } => {
                match matching.global_rank(comm, place) {
                    Some(rank) => {
                        (Vec::from_iter(matching.index_of(rank).is_none().then_some(rank)), true)
                    }
                    None => (all.clone(), false),
                }
            }
            Target::Message { comm, peer: None } | Target::Unnumbered { comm } => {
                let comm = matching.job.comm(comm);
                let recorded =
                    comm.ranks.iter().flatten().filter(|&&r| matching.index_of(r).is_some());
                let whole = comm.size == Some(recorded.count() as u32);
                (if whole { Vec::new() } else { all.clone() }, false)
            }
        }
    }

    /// A rank's part in its sequence.
    pub fn part<'e>(&self, evidence: Evidence<'e, 'a>, rank: usize) -> Option<&'e Participant<'a>> {
        evidence.matching.participant(self.place()?.0, rank)
    }

    /// Whether it is known what call it is, and that passes a test.
    pub fn is_call(&self, test: impl Fn(&Call) -> bool) -> bool {
        self.sample.is_some_and(|(_, op)| test(&op.call))
    }

    /// Its sequence and position, if it has them.
    pub fn place(&self) -> Option<(usize, u64)> {
        match self.target {
            Target::Op { sequence, position } => Some((sequence, position)),
            _ => None,
        }
    }

    pub fn waiters(&self) -> impl Iterator<Item = usize> {
        self.inside.iter().map(|waiter| waiter.rank)
    }

    /// The ranks inside it whose records hold it, with their ops.
    pub fn ops(&self) -> impl Iterator<Item = (usize, &'a OpRecord)> + Clone {
        self.inside.iter().filter_map(|waiter| Some((waiter.rank, waiter.op()?)))
    }

    /// One rank's own op.
    pub fn op_of(&self, evidence: Evidence<'_, 'a>, rank: usize) -> Option<&'a OpRecord> {
        let inside = self.inside.binary_search_by_key(&rank, |waiter| waiter.rank);
        inside
            .ok()
            .and_then(|at| self.inside[at].op())
            .or_else(|| self.part(evidence, rank)?.at(self.place()?.1))
    }

    /// The global rank that the library says one of its ops was waiting for.
    pub fn named_peer(&self, evidence: Evidence, op: &OpRecord) -> Option<u32> {
        evidence.matching.global_rank(self.comm, op.waiting_on?)
    }

    /// Whether it is only deduced to be unfinished.
    pub fn is_deduced(&self) -> bool {
        self.inside.iter().all(|waiter| waiter.op().is_some_and(|op| op.state.is_unreported()))
    }

    /// Whether its ranks could go on without any one of its blockers.
    pub fn is_optional(&self) -> bool {
        self.any_of || (!self.inside.is_empty() && self.inside.iter().all(Waiter::is_optional))
    }

    /// How many of its ranks the records do not account for.
    pub fn unaccounted(&self) -> usize {
        self.unknown.len() + self.absent_records
    }
}

fn attendance(
    evidence: Evidence,
    state: &RankState,
    id: usize,
    position: u64,
    waits_here: bool,
) -> Attendance {
    let Evidence { matching, timeline, bounds } = evidence;
    let participant = &matching.participants[id];
    let (rank, recorded) = (participant.rank, evidence.is_recorded());
    let (issued, finished) = (bounds.issued[id], bounds.finished[id]);
    let open_ended = bounds.is_open_ended(rank);
    let lost_a_wait = state.waits.first().is_some_and(|wait| wait.entry.is_none());

    let Some(entry) = participant.find(position) else {
        let next = participant.entries_from(position).first();
        return match () {
            () if !recorded && open_ended => Attendance::Unknown,
            () if !recorded && issued.max <= position => Attendance::Absent,
            () if !recorded => Attendance::Left,
            () if waits_here => Attendance::Inside,
            () if position < finished.min => Attendance::Finished,
            () if open_ended => Attendance::Unknown,
            () if position >= issued.min => not_issued(evidence, state, participant, issued.max),
            () if lost_a_wait => Attendance::Queued,
            () if participant.history == History::Mentioned || state.may_wait_unseen => {
                Attendance::Unknown
            }
            () if next.is_some_and(|next| evidence.is_open(participant, next)) => {
                Attendance::Unknown
            }
            () => Attendance::Left,
        };
    };
    let (at, op, times) = (entry.op as usize, participant.op(entry), &timeline.ranks[rank]);
    let behind_a_failure =
        times.failure.is_some() && !open_ended && at >= state.entered && op.state.is_unreported();
    let buffered = participant.sends && matching.comm_of(participant.sequence).mpi_rules;
    match () {
        () if at >= state.came_late.unwrap_or(times.horizon) || behind_a_failure => {
            Attendance::Queued
        }
        () if !evidence.is_open(participant, entry) => match is_firm(matching.rank(rank), entry) {
            true if buffered && recorded => Attendance::Posted,
            true => Attendance::Finished,
            false if open_ended && !op.state.is_complete() => Attendance::Unknown,
            false => Attendance::Left,
        },
        () if open_ended => Attendance::Unknown,
        () if recorded && op.wait != Wait::Unstated && !waits_here => Attendance::Posted,
        () if waits_here || at < state.entered => Attendance::Inside,
        () if recorded && op.state == OpState::Started => Attendance::Inside,
        () => Attendance::Queued,
    }
}

/// The attendance of a rank at a position that its record does not reach.
fn not_issued(
    evidence: Evidence,
    state: &RankState,
    participant: &Participant,
    most: u64,
) -> Attendance {
    let sequence = &evidence.matching.sequences[participant.sequence];
    let takes_it = |op: &&OpRecord| {
        let SequenceKind::Transfers { from, tag, .. } = sequence.kind else { return false };
        evidence.matching.rank(participant.rank).member_of(op).comm == sequence.comm
            && op.call.peer.is_none_or(|peer| Some(peer) == from)
            && [Some(MessageTag::Any), tag.map(MessageTag::Is)].contains(&op.call.message_tag)
    };
    // Without a count, only a record that would list the op shows that it was never issued.
    let would_list = match participant.history {
        History::Mentioned => !state.waits.is_empty(),
        _ => !state.may_wait_unseen,
    };
    match () {
        () if !participant.sends && state.wildcards.iter().any(takes_it) => Attendance::Posted,
        () if most != UNBOUNDED || would_list => Attendance::Absent,
        () => Attendance::Unknown,
    }
}
