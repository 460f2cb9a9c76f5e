//! Matches the ops of different ranks, and keeps those that all their ranks have.
//!
//! A *meeting* is one collective on all its ranks, or one send with its receive. Calls are only
//! ever dropped by whole meetings, which cannot make the others mismatch or deadlock.

use collscope_model::job::{CommId, History, OpRecord, OpState};
use collscope_model::{Job, OpKind};
use rustc_hash::FxHashMap;

use super::layout::{Layout, Seat};
use super::terms::{Flaw, Terms};
use crate::ledger::Ledger;
use crate::program::TURNS;

const OUTSIDE: &str = "outside the window that all ranks have";
const BEYOND: &str = "beyond the end of another rank's record";
const WINDOW: &str = "the log holds only a window of the job: what all ranks have is replayed";

#[derive(Clone, Copy)]
pub struct Meeting {
    /// An index into [`Meetings::terms`].
    pub terms: u32,
    pub turn: u8,
    /// How many calls it is made of.
    pub calls: u32,
}

pub struct Meetings<'a> {
    pub terms: Vec<Terms<'a>>,
    pub all: Vec<Meeting>,
    /// By rank and op; `None` for those that are skipped.
    pub of: Vec<Vec<Option<u32>>>,
    /// Calls were dropped since their ranks disagree.
    pub disagreed: bool,
}

/// One rank's ops in a sequence that several ranks share.
struct Side {
    seat: Seat,
    /// Each op's position in the sequence, rising, and its index in the rank's record.
    ops: Vec<(u64, u32)>,
    /// The rank made all the calls below this position, although its record may lack them.
    made: Option<u64>,
}

/// A communicator, and the places of a sender and a receiver.
type Route = (CommId, u32, u32);

struct Matcher<'a, 'l> {
    job: &'a Job,
    /// Keeps the calls that mismatch or have no partner.
    keep_faults: bool,
    ledger: &'l mut Ledger,
    known: FxHashMap<Terms<'a>, u32>,
    found: Meetings<'a>,
}

pub fn find<'a>(
    job: &'a Job,
    layout: &Layout,
    keep_faults: bool,
    ledger: &mut Ledger,
) -> Meetings<'a> {
    let of = job.ranks().iter().map(|rank| vec![None; rank.ops.len()]).collect();
    let found = Meetings { terms: Vec::new(), all: Vec::new(), of, disagreed: false };
    let mut matcher = Matcher { job, keep_faults, ledger, known: FxHashMap::default(), found };

    let mut collectives: Vec<Vec<Vec<(u64, u32)>>> = Vec::new();
    let mut transfers: FxHashMap<Route, [Vec<(u64, u32)>; 2]> = FxHashMap::default();
    for (rank, record) in job.ranks().iter().enumerate() {
        let mut own = vec![Vec::new(); record.members.len()];
        for (op, at) in record.ops.iter().zip(0..) {
            if op.state == OpState::Refused {
                matcher.skip(rank, at, "the job's library refused its arguments");
                continue;
            }
            let comm = record.member_of(op).comm;
            let size = match layout.seats(comm) {
                Ok(seats) => seats.len(),
                Err(reason) => {
                    matcher.skip(rank, at, reason);
                    continue;
                }
            };
            let place = layout.place(rank, op.member).expect("every holder has a seat");
            let (route, end) = match (op.call.kind, op.call.peer.filter(|&p| (p as usize) < size)) {
                (OpKind::Send, Some(peer)) => ((comm, place, peer), 0),
                (OpKind::Recv, Some(peer)) => ((comm, peer, place), 1),
                (OpKind::Send | OpKind::Recv, None) => {
                    matcher.skip(rank, at, "the log does not name a rank as the peer");
                    continue;
                }
                _ => {
                    own[op.member as usize].push((op.seq, at));
                    continue;
                }
            };
            transfers.entry(route).or_default()[end].push((op.seq, at));
        }
        if record.ops.iter().any(|op| record.member_of(op).history != History::Whole) {
            matcher.ledger.note(WINDOW);
        }
        collectives.push(own);
    }

    for (comm, seats) in layout.whole() {
        let side = |&seat: &Seat| {
            let ops =
                seat.member.map(|at| std::mem::take(&mut collectives[seat.rank][at as usize]));
            let made = seat.member_in(job).and_then(|member| member.progress.enqueued);
            Side::new(job, seat, ops.unwrap_or_default(), made)
        };
        matcher.walk(comm, seats.len(), &seats.iter().map(side).collect::<Vec<_>>(), 0);
    }
    let mut transfers = Vec::from_iter(transfers);
    transfers.sort_unstable_by_key(|(route, _)| *route);
    for ((comm, from, to), [sends, receives]) in transfers {
        let seats = layout.seats(comm).expect("its ops were kept");
        let side = |place: u32, ops| Side::new(job, seats[place as usize], ops, None);
        let mut sides = [side(from, sends), side(to, receives)];
        if !sides.iter().all(|side| side.seat.member_in(job).is_some_and(|m| m.p2p_seq_exact)) {
            matcher.line_up(&mut sides);
        }
        matcher.walk(comm, seats.len(), &sides, to.into());
    }
    matcher.found
}

impl Side {
    fn new(job: &Job, seat: Seat, mut ops: Vec<(u64, u32)>, made: Option<u64>) -> Self {
        ops.sort_unstable();
        let whole = seat.member_in(job).is_some_and(|member| member.history == History::Whole);
        let after_last = ops.last().map(|last| last.0.saturating_add(1));
        Self { seat, made: after_last.max(made).or(whole.then_some(0)), ops }
    }
}

impl<'a> Matcher<'a, '_> {
    fn op(&self, rank: usize, op: u32) -> &'a OpRecord {
        &self.job.ranks()[rank].ops[op as usize]
    }

    fn skip(&mut self, rank: usize, op: u32, reason: &str) {
        self.ledger.skip_call(self.job.ranks()[rank].rank, &self.op(rank, op).call, reason);
    }

    /// Goes through a sequence, position by position.
    fn walk(&mut self, comm: CommId, size: usize, sides: &[Side], first_turn: u64) {
        let mut rest: Vec<&[(u64, u32)]> = sides.iter().map(|side| &side.ops[..]).collect();
        let (mut present, mut calls) = (Vec::new(), Vec::new());
        while let Some(position) = rest.iter().filter_map(|ops| Some(ops.first()?.0)).min() {
            present.clear();
            let (mut lost, mut unknown) = (false, false);
            for (side, ops) in sides.iter().zip(&mut rest) {
                if let Some(&(_, op)) = ops.first().filter(|first| first.0 == position) {
                    present.push((side.seat.rank, op));
                    *ops = &ops[1..];
                } else {
                    lost |= side.made > Some(position);
                    unknown |= side.made.is_none();
                }
            }
            calls.clear();
            calls.extend(present.iter().map(|&(rank, op)| &*self.op(rank, op).call));
            let finished =
                || present.iter().any(|&(rank, op)| self.op(rank, op).state.is_complete());
            let turn = (position.wrapping_add(first_turn) % u64::from(TURNS)) as u8;

            let (reason, is_fault) = if lost || unknown && finished() {
                (OUTSIDE, false)
            } else if present.len() < sides.len() {
                (BEYOND, true)
            } else {
                match Terms::settle(comm, size, &calls, None, self.ledger) {
                    Ok(terms) => {
                        self.meet(terms, turn, &present);
                        continue;
                    }
                    Err(Flaw::Unusable(reason)) => (reason, false),
                    Err(Flaw::Disagreement) => {
                        self.found.disagreed = true;
                        ("the ranks disagree about the call", true)
                    }
                }
            };
            let hint = calls.iter().find_map(|call| call.dtype);
            for (&(rank, op), &call) in present.iter().zip(&calls) {
                let keep = is_fault && self.keep_faults;
                match keep.then(|| Terms::settle(comm, size, &[call], hint, self.ledger)) {
                    Some(Ok(terms)) => self.meet(terms, turn, &[(rank, op)]),
                    Some(Err(Flaw::Unusable(reason))) => self.skip(rank, op, reason),
                    _ => self.skip(rank, op, reason),
                }
            }
        }
    }

    fn meet(&mut self, terms: Terms<'a>, turn: u8, ops: &[(usize, u32)]) {
        let found = &mut self.found;
        let terms = *self.known.entry(terms).or_insert_with_key(|terms| {
            found.terms.push(terms.clone());
            found.terms.len() as u32 - 1
        });
        for &(rank, op) in ops {
            found.of[rank][op as usize] = Some(found.all.len() as u32);
        }
        found.all.push(Meeting { terms, turn, calls: ops.len() as u32 });
    }

    /// Numbers the two ends of a transfer alike, when each record counts from its own start.
    ///
    /// They were level at the last collective that they share, else where both last finished one.
    /// Of these guesses, the first under which the sizes agree holds.
    fn line_up(&mut self, sides: &mut [Side; 2]) {
        let [from, to] = sides.each_ref().map(|side| side.seat.rank);
        let collectives = |rank: usize| {
            let ops = self.job.ranks()[rank].ops.iter().zip(&self.found.of[rank]).enumerate();
            ops.filter_map(|(at, (op, met))| {
                Some((met.filter(|_| !op.call.kind.is_p2p())?, at as u32))
            })
        };
        let theirs: FxHashMap<u32, u32> = collectives(to).collect();
        let shared = collectives(from).rev().find_map(|(met, at)| Some([at, *theirs.get(&met)?]));
        let before = |side: &Side, at: u32| side.ops.iter().filter(|op| op.1 < at).count();
        let at_collective = shared.map(|[a, b]| [before(&sides[0], a), before(&sides[1], b)]);
        let finished = sides.each_ref().map(|side| {
            let last =
                side.ops.iter().rposition(|op| self.op(side.seat.rank, op.1).state.is_complete());
            last.map_or(0, |last| last + 1)
        });
        let ends = sides.each_ref().map(|side| side.ops.len());
        let guesses =
            [at_collective, Some(finished).filter(|&at| at != [0, 0]), Some(ends), Some([0, 0])];

        let shifts = |[a, b]: [usize; 2]| [b.saturating_sub(a), a.saturating_sub(b)];
        let agrees = |&[first, second]: &[usize; 2]| {
            let pairs = sides[0].ops.iter().skip(second).zip(sides[1].ops.iter().skip(first));
            let counts =
                pairs.map(|(a, b)| (self.op(from, a.1).call.count, self.op(to, b.1).call.count));
            counts.filter_map(|(a, b)| a.zip(b)).all(|(a, b)| a == b)
        };
        let mut guesses = guesses.into_iter().flatten().map(shifts);
        let best = guesses.clone().find(agrees).or(guesses.next()).unwrap_or_default();
        for (side, shift) in sides.iter_mut().zip(best) {
            side.ops.iter_mut().zip(shift as u64..).for_each(|(op, position)| op.0 = position);
            side.made = side.ops.last().map(|last| last.0 + 1).or(side.made);
        }
        if !sides.iter().any(|side| side.ops.is_empty()) {
            self.ledger
                .note("the log does not number its sends and receives: paired by their order");
        }
    }
}
