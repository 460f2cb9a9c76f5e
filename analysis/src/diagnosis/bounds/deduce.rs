//! How far each sequence can have got, judging only by what the ranks issued.
//!
//! Both functions take the most that each participant can have issued, and give each sequence's
//! first position that cannot have finished.

use collscope_model::job::OpRecord;

use crate::matching::Matching;

/// No limit is known.
pub const UNBOUNDED: u64 = u64::MAX;

/// The index after the batch that an op is in.
pub fn batch_end(ops: &[OpRecord], at: usize) -> usize {
    let group = ops[at].group;
    at + 1 + ops[at + 1..].iter().take_while(|op| group != 0 && op.group == group).count()
}

/// The cautious view: an op is blocked if some rank never issued it, or issued it behind a blocked
/// one. Ops that all ranks issued in crossed orders are let through, since they may have been on
/// different streams or in a batch that the source does not show.
pub fn behind_absences(matching: &Matching, limits: &[u64]) -> Vec<u64> {
    let mut blocked = vec![UNBOUNDED; matching.sequences.len()];
    let mut blocked_ops: Vec<usize> = matching.job.ranks().iter().map(|r| r.ops.len()).collect();
    let lowest =
        |sequence| Some((sequence, *limits[matching.participant_ids(sequence)].iter().min()?));
    let mut work: Vec<(usize, u64)> = (0..blocked.len()).filter_map(lowest).collect();
    while let Some((sequence, position)) = work.pop() {
        if position >= blocked[sequence] {
            continue;
        }
        blocked[sequence] = position;
        for participant in matching.participants_of(sequence).iter().filter(|p| !p.is_closed()) {
            let (rank, ops) = (participant.rank, &matching.rank(participant.rank).ops);
            let first = participant.entries_from(position).first();
            let Some(first) = first.filter(|entry| !participant.op(entry).state.is_complete())
            else {
                continue;
            };
            let from = batch_end(ops, first.op as usize).min(blocked_ops[rank]);
            // Backwards, so that the earliest is taken first and makes the others needless.
            let behind = (from..blocked_ops[rank]).rev().filter(|&at| !ops[at].state.is_complete());
            let behind = behind.filter_map(|at| matching.locate(rank, at));
            work.extend(
                behind.map(|(id, position)| (matching.participants[id].sequence, position)),
            );
            blocked_ops[rank] = from;
        }
    }
    blocked
}

/// The strict view: each rank makes its calls one batch at a time, and a call returns only when
/// all its ranks have made it.
pub fn one_at_a_time(matching: &Matching, limits: &[u64]) -> Vec<u64> {
    let (sequences, ranks) = (matching.sequences.len(), matching.job.ranks().len());
    let mut run = Run {
        matching,
        limits,
        made: vec![0; limits.len()],
        passed: vec![0; sequences],
        holding: vec![0; sequences],
        awake: (0..ranks).collect(),
    };
    (0..sequences).for_each(|sequence| run.advance(sequence));
    // Each rank's next op, and the (sequence, position) of its calls that have yet to return.
    let mut cursors = vec![(0, Vec::new()); ranks];
    while let Some(rank) = run.awake.pop() {
        let ops = &matching.rank(rank).ops;
        let (next, calls) = &mut cursors[rank];
        loop {
            while calls.pop_if(|&mut (sequence, at)| at < run.passed[sequence]).is_some() {}
            if !calls.is_empty() || *next == ops.len() {
                break;
            }
            let batch = *next..batch_end(ops, *next);
            *next = batch.end;
            for (id, position) in batch.filter_map(|at| matching.locate(rank, at)) {
                run.make(id, position);
                calls.push((matching.participants[id].sequence, position));
            }
        }
    }
    run.passed
}

struct Run<'m, 'a> {
    matching: &'m Matching<'a>,
    limits: &'m [u64],
    /// How many of its entries each participant has made.
    made: Vec<usize>,
    /// Each sequence's first position that has not finished.
    passed: Vec<u64>,
    /// How many participants have yet to make the call at that position.
    holding: Vec<usize>,
    awake: Vec<usize>,
}

impl Run<'_, '_> {
    /// The first position that a participant holds up. What its record has lost, it has made.
    fn next(&self, id: usize) -> u64 {
        let entry = self.matching.participants[id].entries.get(self.made[id]);
        entry.map_or(self.limits[id], |entry| entry.position)
    }

    fn make(&mut self, id: usize, position: u64) {
        let participant = &self.matching.participants[id];
        let sequence = participant.sequence;
        let held = self.next(id) == self.passed[sequence];
        while self.made[id] < participant.entries.len() && self.next(id) <= position {
            self.made[id] += 1;
        }
        if held && self.next(id) > self.passed[sequence] {
            self.holding[sequence] -= 1;
            if self.holding[sequence] == 0 {
                self.advance(sequence);
            }
        }
    }

    fn advance(&mut self, sequence: usize) {
        let ids = self.matching.participant_ids(sequence);
        let passed = ids.clone().map(|id| self.next(id)).min().unwrap_or(UNBOUNDED);
        self.holding[sequence] = ids.filter(|&id| self.next(id) == passed).count();
        self.passed[sequence] = passed;
        self.awake.extend(self.matching.participants_of(sequence).iter().map(|p| p.rank));
    }
}
