//! Keeps the matched ops that all their ranks have.
//!
//! A *planned op* is one collective on all its ranks, or one send with its receive. Calls are only
//! ever dropped by whole planned ops, which cannot make the others mismatch or deadlock.

use collscope_analysis::matching::{Matching, OpRef, Participant, SequenceKind};
use collscope_model::job::{Call, CommId, History, OpRecord, OpState};
use collscope_model::{Job, OpKind};
use rustc_hash::FxHashMap;

use super::arguments::{Arguments, Obstacle};
use super::assumed;
use super::layout::Layout;
use crate::deviations::Deviations;
use crate::program::TURNS;

const OUTSIDE: &str = "outside the window that all ranks have";
const BEYOND: &str = "beyond the end of another rank's record";
const WINDOW: &str = "the log holds only a window of the job: what all ranks have is replayed";

#[derive(Clone, Copy)]
pub struct PlannedOp {
    /// An index into [`Selection::arguments`].
    pub arguments: u32,
    pub turn: u8,
    /// How many calls it is made of.
    pub calls: u32,
}

pub struct Selection<'a> {
    pub arguments: Vec<Arguments<'a>>,
    pub all: Vec<PlannedOp>,
    /// By rank and op; `None` for those that are skipped.
    pub of: Vec<Vec<Option<u32>>>,
    /// Calls were dropped since their ranks disagree.
    pub disagreed: bool,
}

/// Where in which sequence some ops are.
struct Position<'m> {
    comm: CommId,
    size: usize,
    participants: &'m [Participant<'m>],
    /// How many calls make one op here.
    needed: usize,
    position: u64,
    turn: u8,
}

struct Selector<'a, 'd> {
    job: &'a Job,
    /// Keeps the calls that mismatch or have no partner.
    keep_faults: bool,
    deviations: &'d mut Deviations,
    known: FxHashMap<Arguments<'a>, u32>,
    found: Selection<'a>,
    /// Those of one position. Kept to save an allocation for each op.
    calls: Vec<&'a Call>,
}

pub fn select<'a>(
    job: &'a Job,
    layout: &Layout,
    keep_faults: bool,
    deviations: &mut Deviations,
) -> Selection<'a> {
    let assumed = assumed::job(job, layout, deviations);
    let matching = Matching::new(&assumed);
    let of = job.ranks().iter().map(|rank| vec![None; rank.ops.len()]).collect();
    let found = Selection { arguments: Vec::new(), all: Vec::new(), of, disagreed: false };
    let (known, calls) = Default::default();
    let mut selector = Selector { job, keep_faults, deviations, known, found, calls };
    let batches = selector.list_unusable(&matching, layout);

    let mut present = Vec::new();
    for (id, sequence) in matching.sequences.iter().enumerate() {
        let (comm, participants) = (sequence.comm, matching.participants_of(id));
        let Ok(size) = layout.memberships(comm).map(<[_]>::len) else { continue };
        let (needed, first_turn) = match sequence.kind {
            SequenceKind::Transfers { from: Some(from), to: Some(to), .. }
                if (from.max(to) as usize) < size =>
            {
                (2, to)
            }
            SequenceKind::Transfers { .. } => continue,
            _ => (size, 0),
        };
        for matched in matching.matched_ops(id).iter() {
            let position = matched.position;
            let turn = (position.wrapping_add(first_turn.into()) % u64::from(TURNS)) as u8;
            let at = Position { comm, size, participants, needed, position, turn };
            // The calls of a batch share a position, and the last stands for all.
            let rest = |last: &OpRef| batches.get(last).map_or(&[][..], Vec::as_slice);
            let longest = matched.ops.iter().map(|last| rest(last).len()).max().unwrap_or(0);
            for nth in 0..=longest {
                let nth_of = |last: &OpRef| rest(last).iter().chain([last]).nth(nth).copied();
                present.clear();
                present.extend(matched.ops.iter().filter_map(nth_of));
                present.retain(|&op| selector.op(op).state != OpState::Refused);
                present.sort_unstable_by_key(|&at| match selector.op(at) {
                    op if op.call.kind.is_p2p() => Some(u32::from(op.call.kind == OpKind::Recv)),
                    op => layout.place(at.rank as usize, op.member),
                });
                selector.choose(&at, &present);
            }
        }
    }
    selector.found
}

impl<'a> Selector<'a, '_> {
    fn op(&self, at: OpRef) -> &'a OpRecord {
        &self.job.ranks()[at.rank as usize].ops[at.op as usize]
    }

    fn skip(&mut self, at: OpRef, reason: &str) {
        let rank = self.job.ranks()[at.rank as usize].rank;
        self.deviations.skip_call(rank, &self.op(at).call, reason);
    }

    /// Lists the calls that cannot be replayed, whatever the other ranks made. Returns, for the last
    /// collective of each batch that shares one number, the earlier ones.
    fn list_unusable(
        &mut self,
        matching: &Matching,
        layout: &Layout,
    ) -> FxHashMap<OpRef, Vec<OpRef>> {
        let mut batches: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for (record, rank) in self.job.ranks().iter().zip(0..) {
            let mut last_matched = vec![None; record.members.len()];
            for (index, op) in record.ops.iter().enumerate().rev() {
                let at = OpRef { rank, op: index as u32 };
                let (is_p2p, last) = (op.call.kind.is_p2p(), &mut last_matched[op.member as usize]);
                let is_matched = matching.locate(rank as usize, index).is_some();
                if is_matched && !is_p2p {
                    *last = Some((op.seq, at));
                }
                let batch = last.filter(|&(seq, _)| seq == op.seq && !is_p2p);
                match (layout.memberships(record.member_of(op).comm), batch) {
                    _ if op.state == OpState::Refused => {
                        self.skip(at, "the job's library refused its arguments");
                    }
                    (Err(reason), _) => self.skip(at, reason),
                    (Ok(all), _)
                        if is_p2p && op.call.peer.is_none_or(|p| p as usize >= all.len()) =>
                    {
                        self.skip(at, "the log does not name a rank as the peer");
                    }
                    _ if is_matched => {}
                    _ if op.call.kind == OpKind::Other => self.skip(at, "no backend has this op"),
                    (_, Some((_, last))) => batches.entry(last).or_default().push(at),
                    _ => self.skip(at, "the log does not say which calls it belongs with"),
                }
            }
            if record.ops.iter().any(|op| record.member_of(op).history != History::Whole) {
                self.deviations.note(WINDOW);
            }
        }
        batches.values_mut().for_each(|batch| batch.reverse());
        batches
    }

    /// Plans the ops at one position, which are in the order of their places, or skips them.
    fn choose(&mut self, at: &Position, present: &[OpRef]) {
        let mut calls = std::mem::take(&mut self.calls);
        calls.clear();
        calls.extend(present.iter().map(|&op| &*self.op(op).call));
        let settled = match present.len() < at.needed {
            true if self.were_lost(at, present) => Err((OUTSIDE, false)),
            true => Err((BEYOND, true)),
            false => match Arguments::settle(at.comm, at.size, &calls, None, self.deviations) {
                Ok(arguments) => Ok(arguments),
                Err(Obstacle::Unusable(reason)) => Err((reason, false)),
                Err(Obstacle::Disagreement) => {
                    self.found.disagreed = true;
                    Err(("the ranks disagree about the call", true))
                }
            },
        };
        match settled {
            Ok(arguments) => self.plan(arguments, at.turn, present),
            Err((reason, is_fault)) => {
                let hint = calls.iter().find_map(|call| call.dtype);
                for (&op, &call) in present.iter().zip(&calls) {
                    let keep = is_fault && self.keep_faults;
                    let alone =
                        || Arguments::settle(at.comm, at.size, &[call], hint, self.deviations);
                    match keep.then(alone) {
                        Some(Ok(arguments)) => self.plan(arguments, at.turn, &[op]),
                        Some(Err(Obstacle::Unusable(reason))) => self.skip(op, reason),
                        _ => self.skip(op, reason),
                    }
                }
            }
        }
        self.calls = calls;
    }

    /// Whether the calls that a position lacks were made, and only their records are gone.
    fn were_lost(&self, at: &Position, present: &[OpRef]) -> bool {
        let issued = at.participants.iter().filter(|it| it.issued > at.position).count();
        let uncounted = at.participants.len() < at.needed
            || at.participants.iter().any(|it| !it.counted && it.entries.is_empty());
        issued > present.len()
            || uncounted && present.iter().any(|&op| self.op(op).state.is_complete())
    }

    fn plan(&mut self, arguments: Arguments<'a>, turn: u8, ops: &[OpRef]) {
        let found = &mut self.found;
        let arguments = *self.known.entry(arguments).or_insert_with_key(|arguments| {
            found.arguments.push(arguments.clone());
            found.arguments.len() as u32 - 1
        });
        for at in ops {
            found.of[at.rank as usize][at.op as usize] = Some(found.all.len() as u32);
        }
        found.all.push(PlannedOp { arguments, turn, calls: ops.len() as u32 });
    }
}
