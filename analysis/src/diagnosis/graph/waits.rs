//! The edges from ranks to ops: what each rank waits in when its record ends.

use collscope_model::OpKind;
use collscope_model::job::{CommId, History, OpRecord, OpState, Wait};
use rustc_hash::FxHashSet;

use crate::diagnosis::bounds::{Bounds, batch_end};
use crate::diagnosis::timeline::{Timeline, View};
use crate::matching::{Entry, Matching, Participant, SequenceKind, synchronises};

/// What a rank can wait in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// A position of a sequence.
    Op { sequence: usize, position: u64 },
    /// A message that has no position yet, such as that of a wildcard receive or a probe. It is to
    /// come from this place in the communicator, or from any.
    Message { comm: CommId, peer: Option<u32> },
    /// Any other op that has no number, so that nothing says which ranks have issued it.
    Unnumbered { comm: CommId },
}

/// One rank's wait in one op. Counters may show it although the op itself is lost.
#[derive(Clone, Copy)]
pub struct Waiter<'a> {
    pub rank: usize,
    pub target: Target,
    /// The op, and its index in the rank's ops.
    pub entry: Option<(usize, &'a OpRecord)>,
}

impl<'a> Waiter<'a> {
    pub fn op(&self) -> Option<&'a OpRecord> {
        self.entry.map(|entry| entry.1)
    }

    /// Whether another op could end the rank's wait just as well.
    pub fn is_optional(&self) -> bool {
        self.op().is_some_and(|op| op.wait == Wait::AnyOf)
    }
}

/// One rank at the end of its record.
#[derive(Default)]
pub struct RankState<'a> {
    /// The ops that it must be waiting for: the oldest unfinished one, and those that run beside it.
    pub waits: Vec<Waiter<'a>>,
    /// Its next op, if all its waits are transfers whose end it may only have failed to notice.
    pub next: Option<Waiter<'a>>,
    /// It may be waiting in an op that its record does not show, or that matches no other rank's.
    pub may_wait_unseen: bool,
    /// It is in the call after which it issues nothing more.
    pub finalizing: bool,
    /// The op that it began only after another rank had given up, when it was in no other.
    pub came_late: Option<usize>,
    /// Its unfinished ops before this have been entered; the others are queued.
    pub entered: usize,
    /// Its wildcard receives that may have taken a message already.
    pub wildcards: Vec<&'a OpRecord>,
}

impl RankState<'_> {
    /// Whether it is in no op that keeps it from issuing another.
    pub fn is_idle(&self) -> bool {
        self.waits.is_empty() || self.finalizing
    }
}

/// The stages before the graph.
#[derive(Clone, Copy)]
pub struct Evidence<'e, 'a> {
    pub matching: &'e Matching<'a>,
    pub timeline: &'e Timeline<'a>,
    pub bounds: &'e Bounds,
}

impl<'a> Evidence<'_, 'a> {
    pub fn is_recorded(&self) -> bool {
        self.timeline.view == View::Recorded
    }

    /// Whether the op is known, or deduced, not to have finished.
    pub fn is_open(&self, participant: &Participant, entry: &Entry) -> bool {
        let (sequence, state) = (participant.sequence, participant.op(entry).state);
        let blocked = entry.position >= self.bounds.blocked[sequence];
        if !self.is_recorded() {
            return blocked;
        }
        if state.is_unreported() || self.matching.sequences[sequence].ends_unreported {
            return blocked && !participant.is_closed();
        }
        // An op whose end was missed shows as pending while later ones of its sequence complete.
        let mut peers = self.matching.participants_of(sequence).iter();
        let missed = entry.position < participant.completed
            && !state.has_failed()
            && participant.op(entry).wait == Wait::Unstated;
        let finished = |peer: &Participant| peer.at(entry.position).is_some_and(is_complete);
        !(state.is_complete() || missed && peers.any(finished))
    }

    pub fn rank_state(&self, rank: usize) -> RankState<'a> {
        let record = self.matching.rank(rank);
        if self.bounds.is_open_ended(rank) {
            return RankState { may_wait_unseen: true, ..RankState::default() };
        }
        let mut state = RankState::default();
        if self.is_recorded() {
            state.may_wait_unseen = record.comms_left_out > 0;
            self.add_lost_waits(rank, &mut state);
            self.add_stated_waits(rank, &mut state);
        }
        self.add_oldest_waits(rank, &mut state);

        let first = state.waits.iter().filter_map(|wait| Some(wait.entry?.0)).min();
        let is_after = |at: usize| self.timeline.is_after_trouble(rank, &record.ops[at]);
        let finalizes = |wait: &Waiter| match wait.target {
            Target::Op { sequence, .. } => {
                self.matching.sequences[sequence].kind == SequenceKind::Finalize
            }
            _ => false,
        };
        state.came_late = first.filter(|&at| is_after(at) && !(at > 0 && is_after(at - 1)));
        if state.came_late.is_some() {
            (state.waits, state.next) = (Vec::new(), None);
        }
        state.finalizing = self.is_recorded() && state.waits.iter().any(finalizes);
        state
    }

    /// The wait in a rank's op; `None` if nothing says which ranks it needs.
    fn waiter(&self, rank: usize, at: usize) -> Option<Waiter<'a>> {
        let record = self.matching.rank(rank);
        let (op, comm) = (&record.ops[at], record.member_of(&record.ops[at]).comm);
        let is_message = op.call.kind.is_p2p() || op.call.message_tag.is_some();
        let target = match self.matching.locate(rank, at) {
            Some((id, position)) => {
                Target::Op { sequence: self.matching.participants[id].sequence, position }
            }
            None if self.matching.job.comm(comm).unidentified => return None,
            None if is_message => Target::Message { comm, peer: op.call.peer },
            None => Target::Unnumbered { comm },
        };
        Some(Waiter { rank, target, entry: Some((at, op)) })
    }

    /// Unfinished ops that the record only counts: a log never named them, or a ring lost them.
    fn add_lost_waits(&self, rank: usize, state: &mut RankState<'a>) {
        let (record, times) = (self.matching.rank(rank), &self.timeline.ranks[rank]);
        // Ops end in order, so a ring whose oldest op is over has lost none that is waited for.
        let ring_is_open = record.ops.first().is_none_or(is_unfinished);
        for &id in self.matching.participations(rank) {
            let participant = &self.matching.participants[id];
            let (sequence, finished) = (participant.sequence, self.bounds.finished[id]);
            let Some(member) = participant.member else { continue };
            let position = finished.min;
            if position >= participant.issued || participant.find(position).is_some() {
                continue;
            }
            let next = participant.entries_from(position).first().map(|e| participant.op(e));
            let unfinished = match participant.history {
                History::Mentioned => participant.entries.is_empty() && times.failure.is_none(),
                _ => next.map_or(
                    ring_is_open || position >= self.bounds.blocked[sequence],
                    is_unfinished,
                ),
            };
            let counted =
                finished.max == position && !self.matching.sequences[sequence].is_transfer();
            if counted && unfinished {
                state.waits.push(Waiter {
                    rank,
                    target: Target::Op { sequence, position },
                    entry: None,
                });
            }
            state.may_wait_unseen |= member.unrecorded > 0;
        }
        let uncounted = record.members.iter().any(|member| {
            member.history == History::Window
                && member.unrecorded == 0
                && !member.all_unfinished_listed
                && member.progress.completed.is_none()
        });
        state.may_wait_unseen |= uncounted;
    }

    /// The waits that the source states, as it does for MPI, where ops do not queue.
    fn add_stated_waits(&self, rank: usize, state: &mut RankState<'a>) {
        let times = &self.timeline.ranks[rank];
        let ops = &self.matching.rank(rank).ops[..times.horizon];
        let last_begun = times.last_done.and_then(|done| ops[done].begin);
        let (mut blocked, mut polled) = (Vec::new(), Vec::new());
        for (at, op) in ops.iter().enumerate() {
            if op.wait == Wait::Unstated || !is_unfinished(op) {
                continue;
            }
            let waiter = self.waiter(rank, at);
            let wildcard = waiter.is_some_and(|w| matches!(w.target, Target::Message { .. }));
            state.wildcards.extend((wildcard && op.call.kind == OpKind::Recv).then_some(op));
            // A thread that listens for any message does not stop the others.
            let listens =
                wildcard && op.wait == Wait::Blocked && last_begun > op.begin.max(op.started);
            match (op.wait, waiter) {
                (Wait::Posted, _) if !op.state.has_failed() => {}
                _ if listens => {}
                (_, None) => state.may_wait_unseen = true,
                (Wait::AnyOf, Some(waiter)) => polled.push(waiter),
                (_, Some(waiter)) => blocked.push(waiter),
            }
        }
        state.waits.extend(if blocked.is_empty() { polled } else { blocked });
    }

    /// Hosts run ahead of devices, so a rank waits in its oldest unfinished op, unless later ops
    /// have overtaken that.
    fn add_oldest_waits(&self, rank: usize, state: &mut RankState<'a>) {
        let (matching, times, recorded) =
            (self.matching, &self.timeline.ranks[rank], self.is_recorded());
        let record = matching.rank(rank);
        let ops = &record.ops[..times.horizon];
        let done = times.last_done.filter(|_| recorded);
        let overtaken_below = done.map_or(0, |done| {
            let batched = |op: &&OpRecord| op.group != 0 && op.group == ops[done].group;
            done - ops[..done].iter().rev().take_while(batched).count()
        });
        let reached = self.first_finished_by_peers(rank);
        let lost = state.waits.iter().any(|wait| wait.entry.is_none());
        let mut entered = if lost { 0 } else { ops.len() };
        let (mut seen, mut next) = (FxHashSet::default(), None);
        for (at, op) in ops.iter().enumerate() {
            if recorded && (op.state.is_complete() || op.wait != Wait::Unstated) {
                continue;
            }
            let Some((id, position)) = matching.locate(rank, at) else {
                if recorded && Some(at) > done && at < entered {
                    let waiter = self.waiter(rank, at).filter(|_| is_unfinished(op));
                    state.waits.extend(waiter);
                    state.may_wait_unseen |=
                        waiter.is_none() && (is_unfinished(op) || at + 1 == ops.len());
                }
                continue;
            };
            let participant = &matching.participants[id];
            let (sequence, overtaken) =
                (participant.sequence, at < overtaken_below && !op.state.has_failed());
            // Some sources never see a batched transfer end, though both sides made it and went on.
            let ends = matching.participants_of(sequence);
            let met = || {
                op.call.kind.is_p2p()
                    && ends.len() == 2
                    && ends.iter().all(|end| end.issued > position)
            };
            if !self.is_open(participant, &Entry { position, op: at as u32 })
                || (overtaken && met())
                || (!matching.sequences[sequence].exact && Some(at) < reached)
            {
                continue;
            }
            let waiter =
                Waiter { rank, target: Target::Op { sequence, position }, entry: Some((at, op)) };
            if at >= entered && (op.state != OpState::Started || !recorded) {
                next.get_or_insert(waiter);
            } else if seen.insert(id) {
                state.waits.push(waiter);
            }
            // Ops that a log only mentions come in no order, so any of them may be the oldest.
            if at < entered && !overtaken && participant.history != History::Mentioned {
                let in_a_row =
                    |other: &&OpRecord| other.call.kind.is_p2p() && other.member == op.member;
                let unmarked =
                    recorded && is_unfinished(op) && record.member_of(op).batches_unmarked;
                let run =
                    ops[at..entered].iter().take_while(|other| unmarked && in_a_row(other)).count();
                entered = entered.min(batch_end(ops, at).max(at + run));
            }
        }
        state.next = next.filter(|_| state.waits.iter().all(|wait| self.is_delivered(wait)));
        state.entered = entered;
    }

    /// Whether the other end of a transfer has finished it.
    fn is_delivered(&self, wait: &Waiter) -> bool {
        let Target::Op { sequence, position } = wait.target else { return false };
        let mut ends =
            self.matching.participants_of(sequence).iter().filter_map(|end| end.at(position));
        self.matching.sequences[sequence].is_transfer() && ends.any(is_complete)
    }

    /// A rank's first unfinished collective that others finished, which they could not have done
    /// unless it had got that far. That is surer than an earlier transfer that was only lined up.
    fn first_finished_by_peers(&self, rank: usize) -> Option<usize> {
        let ids = self.matching.participations(rank).iter().filter(|_| self.is_recorded());
        let passed = ids.map(|&id| &self.matching.participants[id]).filter_map(|participant| {
            let first = participant.entries_from(participant.completed).first()?;
            let op = participant.op(first);
            let passed = first.position < self.bounds.furthest[participant.sequence];
            (passed && synchronises(&op.call) && !op.state.is_unreported())
                .then_some(first.op as usize)
        });
        passed.min()
    }
}

fn is_complete(op: &OpRecord) -> bool {
    op.state.is_complete()
}

/// Whether the record itself says that the op did not finish.
pub fn is_unfinished(op: &OpRecord) -> bool {
    !op.state.is_complete() && !op.state.is_unreported()
}
