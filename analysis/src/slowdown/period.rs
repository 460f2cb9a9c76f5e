//! Finds the steps of a program that does not state them, from the way its calls repeat.
//!
//! A step runs from one occurrence of some call to its next, or to its n-th next. The shortest such
//! period wins, unless the ops that it leaves over belong to a longer step, as the optimizer's do
//! after many like layers. Ops that are only put in now and then, for a log or a checkpoint, make
//! single steps longer and shift nothing.

use rustc_hash::{FxHashMap, FxHashSet};

use super::numbers::median;

const FEWEST_STEPS: usize = 3;
const MOST_ANCHORS: usize = 32;
/// How often a call may occur in a step and still mark it.
const MOST_PER_STEP: usize = 256;
/// How many steps, or ops, a quick test looks at.
const SAMPLED: usize = 200;

/// One op of the rank that is examined.
#[derive(Clone, Copy)]
pub(super) struct Symbol {
    /// Equal for calls that are the same.
    pub call: u64,
    /// When it began.
    pub at: f64,
    /// A collective's communicator.
    pub comm: Option<u32>,
}

/// The index of each step's first op, and then that of the op after the last step.
///
/// `from_start`: no earlier op is lost. `layered`: the program may be a model of like layers or
/// micro-batches, so a step must use every communicator that is used again and again.
pub(super) fn boundaries(ops: &[Symbol], from_start: bool, layered: bool) -> Option<Vec<usize>> {
    let mut places: FxHashMap<u64, Vec<usize>> = FxHashMap::default();
    let mut uses: FxHashMap<u32, (usize, usize, usize)> = FxHashMap::default();
    for (at, op) in ops.iter().enumerate() {
        places.entry(op.call).or_default().push(at);
        if let Some(comm) = op.comm.filter(|_| layered) {
            let (count, _, last) = uses.entry(comm).or_insert((0, at, at));
            (*count, *last) = (*count + 1, at);
        }
    }
    uses.retain(|_, (count, first, last)| {
        *count >= FEWEST_STEPS && 2 * (*last - *first) > ops.len()
    });
    let mut anchors: Vec<Vec<usize>> =
        places.into_values().filter(|places| places.len() >= FEWEST_STEPS).collect();
    anchors.sort_by_key(|places| (std::cmp::Reverse(places.len()), places[0]));
    anchors.dedup_by_key(|places| places.len());
    // Both ends: the calls that occur once in a step may be the rarest, or the most frequent.
    let middle = MOST_ANCHORS / 2..anchors.len().saturating_sub(MOST_ANCHORS / 2);
    if !middle.is_empty() {
        anchors.drain(middle);
    }

    let steps_of = |places: &Vec<usize>, may_be_part: bool| {
        let most = (places.len() / FEWEST_STEPS).min(MOST_PER_STEP);
        let mut candidates = (1..=most).filter_map(|per_step| Candidate::new(places, per_step));
        let mut shortest = 0;
        let first = candidates.find(|one| {
            if one.period < shortest || !one.repeats(ops) {
                return false;
            }
            shortest = if may_be_part { one.longer_step(ops).unwrap_or(0) } else { 0 };
            shortest == 0 && one.uses_all(ops, &uses)
        })?;
        // A step that lacks a few of its many like layers fits nearly as well as the true one.
        let limit = 2 * first.per_step;
        let near = candidates.take_while(|one| one.per_step < limit);
        Some(near.fold(
            first,
            |best, one| if one.fit > best.fit && one.repeats(ops) { one } else { best },
        ))
    };
    let shortest = |may_be_part| {
        let found = anchors.iter().filter_map(|places| steps_of(places, may_be_part));
        found.min_by_key(|one| (one.period, std::cmp::Reverse(one.marks.len())))
    };
    // A period that seemed to be part of a longer step is the step, if no longer one repeats.
    let found = shortest(true).or_else(|| (!layered).then(|| shortest(false))?)?;
    Some(found.boundaries(ops, from_start))
}

struct Candidate {
    /// Where the call that marks each step is.
    marks: Vec<usize>,
    /// The ops in a usual step.
    period: usize,
    /// The mark of a usual step.
    usual: usize,
    /// How often that call occurs in a step.
    per_step: usize,
    /// The share of steps that are usual, wherever they are taken to start.
    fit: f64,
}

impl Candidate {
    fn new(places: &[usize], per_step: usize) -> Option<Self> {
        // From the middle, where the program has settled.
        let skipped = places.len().saturating_sub(SAMPLED + per_step) / 2;
        let spans = places[skipped..].windows(per_step + 1).take(SAMPLED);
        let lengths: Vec<usize> = spans.map(|span| span[per_step] - span[0]).collect();
        let period = median(lengths.iter().map(|&length| length as f64)) as usize;
        let fit = lengths.iter().filter(|&&length| length == period).count() as f64
            / lengths.len() as f64;
        if fit < 2.0 / 3.0 {
            return None;
        }
        let marks: Vec<usize> = places.iter().copied().step_by(per_step).collect();
        let usual = marks.windows(2).rfind(|pair| pair[1] - pair[0] == period)?[0];
        Some(Self { marks, period, usual, per_step, fit })
    }

    fn is_usual(&self, pair: &[usize]) -> bool {
        pair[1] - pair[0] == self.period
    }

    /// Whether the usual steps are alike, and are most of what the rank did.
    fn repeats(&self, ops: &[Symbol]) -> bool {
        let starts: Vec<usize> =
            self.marks.windows(2).filter(|pair| self.is_usual(pair)).map(|pair| pair[0]).collect();
        let covered = starts.len() * self.period;
        let compared = (0..covered).step_by(covered.div_ceil(20 * SAMPLED) | 1).map(|nth| {
            let (start, offset) = (starts[nth / self.period], nth % self.period);
            ops[start + offset].call == ops[self.usual + offset].call
        });
        let (all, alike) = compared.fold((0, 0), |(all, n), same| (all + 1, n + usize::from(same)));
        let span = self.marks[self.marks.len() - 1] - self.marks[0];
        10 * alike >= 9 * all && 5 * covered >= 3 * span && 2 * (span + self.period) >= ops.len()
    }

    fn uses_all<T>(&self, ops: &[Symbol], comms: &FxHashMap<u32, T>) -> bool {
        let used = ops[self.usual..][..self.period].iter().filter_map(|op| op.comm);
        used.filter(|comm| comms.contains_key(comm)).collect::<FxHashSet<_>>().len() == comms.len()
    }

    /// If what interrupts these steps is part of a longer one: the fewest ops that it can have.
    fn longer_step(&self, ops: &[Symbol]) -> Option<usize> {
        let steps = || self.marks.windows(2).enumerate();
        let time = |usual: bool| {
            let chosen = || steps().filter(move |(_, pair)| self.is_usual(pair) == usual);
            let times = chosen().map(|(_, pair)| ops[pair[1]].at - ops[pair[0]].at);
            median(times) * chosen().count() as f64
        };
        let odd: Vec<usize> =
            steps().filter(|(_, pair)| !self.is_usual(pair)).map(|(nth, _)| nth).collect();
        if odd.len() < FEWEST_STEPS {
            return None;
        }
        // People log every 10, 25 or 100 steps. Other intervals come from the program's structure.
        let intervals = odd.windows(2).map(|pair| pair[1] - pair[0]);
        let interval = median(intervals.clone().map(|steps| steps as f64)) as usize;
        let regular = 4 * intervals.filter(|&steps| steps == interval).count() >= 3 * odd.len() - 3;
        let put_in = (!regular || interval.is_multiple_of(5)) && 3.0 * time(false) <= time(true);
        let apart = odd.windows(2).map(|pair| (self.marks[pair[1]] - self.marks[pair[0]]) as f64);
        (!put_in).then(|| median(apart) as usize)
    }

    fn boundaries(&self, ops: &[Symbol], from_start: bool) -> Vec<usize> {
        let before_mark = |back: usize| &ops[self.usual + self.period - back];
        let lead = if from_start {
            let first = self.marks[0];
            let backs = 1..self.period.min(first + 1);
            backs.take_while(|&back| ops[first - back].call == before_mark(back).call).count()
        } else {
            // A pipeline's step ends with its collectives.
            let ends_step = |&back: &usize| {
                before_mark(back + 1).comm.is_some() && before_mark(back).comm.is_none()
            };
            (0..self.period).find(ends_step).unwrap_or(0)
        };
        let mut starts: Vec<usize> =
            self.marks.iter().filter_map(|m| m.checked_sub(lead)).collect();
        starts.extend(starts.last().map(|last| last + self.period).filter(|&end| end <= ops.len()));
        starts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As LAMMPS, which rebuilds its neighbour lists every 20 steps and prints every 50.
    #[test]
    fn costly_interruptions_that_make_no_longer_period_leave_the_short_one() {
        let (mut ops, mut at) = (Vec::new(), 0.0);
        for step in 1..=250 {
            let (calls, each): (&[u64], _) =
                if step % 20 == 0 { (&[5, 5, 5, 5, 2], 9.0) } else { (&[1, 1, 2], 1.0) };
            for &call in calls.iter().chain((step % 50 == 0).then_some(&7)) {
                at += each;
                ops.push(Symbol { call, at, comm: None });
            }
        }
        assert_eq!(boundaries(&ops, true, false).map(|starts| starts.len() - 1), Some(250));
    }
}
