//! Finds the steps of a program that does not state them, from the way its calls repeat.
//!
//! A step runs from one occurrence of some call, the *anchor*, to its next, or to its n-th next.
//! Most of a step's ops must belong to calls that are made equally often in most steps. Other calls
//! come in two kinds. One that keeps to every n-th step shows that the true step is n times as
//! long, as the optimizer's op does after many like layers. One that comes irregularly, or only to
//! log, makes single steps longer and shifts nothing. The shortest step that is left wins.

use rustc_hash::{FxHashMap, FxHashSet};

use super::numbers::median;

const FEWEST_STEPS: usize = 3;
const MOST_ANCHORS: usize = 32;
/// How many ops from the middle of a run decide what its step is.
const EXAMINED: usize = 1 << 17;
/// In how many separate places of a longer step a call may come.
const MOST_PLACES: usize = 8;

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

/// How many ops belong to calls that are made again and again.
pub(super) fn recurring(ops: &[Symbol]) -> usize {
    Program::new(ops, false).calls.iter().map(Vec::len).sum()
}

/// The index of each step's first op, and then that of the op after the last step.
///
/// `from_start`: no earlier op is lost. `layered`: the program may be a model of like layers or
/// micro-batches, so a step must use every communicator that is used again and again.
pub(super) fn boundaries(ops: &[Symbol], from_start: bool, layered: bool) -> Option<Vec<usize>> {
    let program = Program::new(ops, layered);
    let found = program.anchors().into_iter().filter_map(|anchor| program.step_from(anchor));
    let step = found.max_by_key(|step| step.plausible)?;

    let anchor = program.ops[step.marks[0]].call;
    let places = (0..ops.len()).filter(|&at| ops[at].call == anchor);
    let marks: Vec<usize> = places.step_by(step.per_step).collect();
    let length = mode(marks.windows(2).map(|pair| pair[1] - pair[0]))?;
    let usual = marks.windows(2).rfind(|pair| pair[1] - pair[0] == length)?;
    let lead = ops_before_mark(&ops[usual[0]..=usual[1]], from_start.then(|| &ops[..marks[0]]));
    let mut starts: Vec<usize> = marks.iter().filter_map(|mark| mark.checked_sub(lead)).collect();
    starts.extend(starts.last().map(|last| last + length).filter(|&end| end <= ops.len()));
    Some(starts)
}

/// How many of a step's ops come before its anchor. `usual` runs from one mark to the next, and
/// `opening` is all that the program did before the first.
fn ops_before_mark(usual: &[Symbol], opening: Option<&[Symbol]>) -> usize {
    match opening {
        Some(opening) => {
            let pairs = usual[1..usual.len() - 1].iter().rev().zip(opening.iter().rev());
            pairs.take_while(|(one, other)| one.call == other.call).count()
        }
        // A pipeline's step ends with its collectives.
        None => usual
            .windows(2)
            .rev()
            .position(|pair| pair[0].comm.is_some() && pair[1].comm.is_none())
            .unwrap_or(0),
    }
}

/// The ops that are examined.
struct Program<'a> {
    ops: &'a [Symbol],
    /// Where each call that repeats is made, the most frequent call first.
    calls: Vec<Vec<usize>>,
    /// The communicators that a step must use.
    comms: FxHashSet<u32>,
    layered: bool,
}

/// One way to cut the ops into steps.
struct Step {
    /// How often the anchor occurs in a step.
    per_step: usize,
    /// Its first occurrence in each.
    marks: Vec<usize>,
    /// The whole steps, less the pieces. An anchor that some steps lack gives fewer steps, and one
    /// that some make twice gives pieces: under a quarter of the usual time, and with fewer ops.
    /// Time alone would not tell on a busy machine.
    plausible: isize,
}

impl<'a> Program<'a> {
    fn new(all: &'a [Symbol], layered: bool) -> Self {
        let skipped = all.len().saturating_sub(EXAMINED) / 2;
        let ops = &all[skipped..all.len() - skipped];
        let mut calls: FxHashMap<u64, Vec<usize>> = FxHashMap::default();
        let mut comms: FxHashMap<u32, Vec<usize>> = FxHashMap::default();
        for (at, op) in ops.iter().enumerate() {
            calls.entry(op.call).or_default().push(at);
            if let Some(comm) = op.comm.filter(|_| layered) {
                comms.entry(comm).or_default().push(at);
            }
        }
        let mut calls: Vec<_> =
            calls.into_values().filter(|places| recurs(places, ops.len())).collect();
        calls.sort_by_key(|places| (std::cmp::Reverse(places.len()), places[0]));
        comms.retain(|_, places| recurs(places, ops.len()));
        Self { ops, calls, comms: comms.into_keys().collect(), layered }
    }

    /// The calls that are tried as anchors.
    fn anchors(&self) -> Vec<&[usize]> {
        let mut anchors: Vec<&[usize]> = self.calls.iter().map(Vec::as_slice).collect();
        anchors.dedup_by_key(|places| places.len());
        // Both ends: the calls that occur once in a step may be the rarest, or the most frequent.
        let middle = MOST_ANCHORS / 2..anchors.len().saturating_sub(MOST_ANCHORS / 2);
        if !middle.is_empty() {
            anchors.drain(middle);
        }
        anchors
    }

    /// The shortest step that starts at an anchor and is no part of a longer one.
    fn step_from(&self, anchor: &[usize]) -> Option<Step> {
        let mut per_step = 1;
        loop {
            let marks: Vec<usize> = anchor.iter().copied().step_by(per_step).collect();
            let [first, _, .., last] = marks[..] else { return None };
            let times: Vec<f64> =
                marks.windows(2).map(|pair| self.ops[pair[1]].at - self.ops[pair[0]].at).collect();
            let counts: Vec<Counts> = self.calls.iter().map(|at| Counts::new(at, &marks)).collect();
            let steady = || self.calls.iter().zip(&counts).filter(|(_, counts)| counts.steady > 0);
            let are_alike =
                5 * steady().map(|(_, counts)| counts.steady).sum::<usize>() >= 3 * (last - first);

            let longer = counts.iter().filter_map(|counts| {
                let interval = counts.interval(times.len())?;
                (!are_alike || !self.is_put_in(interval, counts, &times)).then_some(interval)
            });
            if let Some(steps) = longer.min() {
                per_step *= steps;
                continue;
            }
            let used: FxHashSet<u32> =
                steady().filter_map(|(at, _)| self.ops[at[0]].comm).collect();
            let usual = median(times.iter().copied());
            let lengths = marks.windows(2).map(|pair| pair[1] - pair[0]);
            let usual_length = mode(lengths.clone());
            let is_piece = |(&time, length)| 4.0 * time < usual && Some(length) < usual_length;
            let pieces = times.iter().zip(lengths).filter(|&step| is_piece(step)).count();
            let plausible = times.len() as isize - 2 * pieces as isize;
            let step = Step { per_step, marks, plausible };
            return (are_alike && self.comms.is_subset(&used)).then_some(step);
        }
    }

    /// Whether a call that comes at this interval only interrupts the steps. People log every 5, 25
    /// or 100 steps, and that takes little time. A simulation also rebuilds its neighbour lists at
    /// any long interval, and may spend a third of its time on it.
    fn is_put_in(&self, interval: usize, counts: &Counts, times: &[f64]) -> bool {
        let (with, all) = (counts.rises.len() as f64, times.len() as f64);
        let interrupted = with * median(counts.rises.iter().map(|&step| times[step]));
        let others = (all - with) * median(times.iter().copied());
        match self.layered {
            true => interval.is_multiple_of(5) && 3.0 * interrupted <= others,
            false => (interval == 5 || interval >= 10) && interrupted <= others,
        }
    }
}

/// How one call is spread over the steps.
struct Counts {
    /// If two steps in three make it equally often: its ops in those steps.
    steady: usize,
    /// The steps that make it more often than the step before.
    rises: Vec<usize>,
}

impl Counts {
    fn new(places: &[usize], marks: &[usize]) -> Self {
        let steps = marks.len() - 1;
        // (step, ops) of the steps that make the call.
        let mut made: Vec<(usize, usize)> = Vec::new();
        let mut rest = &places[places.partition_point(|&at| at < marks[0])..];
        while let Some(&next) = rest.first().filter(|&&at| at < marks[steps]) {
            let step = marks.partition_point(|&mark| mark <= next) - 1;
            let ops = rest.iter().take_while(|&&at| at < marks[step + 1]).count();
            made.push((step, ops));
            rest = &rest[ops..];
        }
        let usual = mode(made.iter().map(|step| step.1)).unwrap_or(0);
        let alike = made.iter().filter(|step| step.1 == usual).count();
        let before = std::iter::once(&(0, 0)).chain(&made);
        let rises = made.iter().zip(before).filter(|((step, ops), (earlier, fewer))| {
            *step > 0 && (step - earlier > 1 || ops > fewer)
        });
        Self {
            steady: if 3 * alike >= 2 * steps { alike * usual } else { 0 },
            rises: rises.map(|(step, _)| step.0).collect(),
        }
    }

    /// The n, if the call keeps to the same places in every n steps. It may miss some turns.
    fn interval(&self, steps: usize) -> Option<usize> {
        if !recurs(&self.rises, steps) {
            return None;
        }
        (1..=MOST_PLACES.min(self.rises.len() / FEWEST_STEPS)).find_map(|places| {
            let spans = self.rises.windows(places + 1).map(|rises| rises[places] - rises[0]);
            let interval = mode(spans.clone()).filter(|&interval| interval > 1)?;
            let off = spans.clone().filter(|span| !span.is_multiple_of(interval)).count();
            // Setting up and tearing down may each put one out of place.
            let excused = (spans.len() / 4).min(2 * places).max(spans.len() / 20);
            let takes_most_turns = 3 * self.rises.len() * interval >= 2 * steps * places;
            (off <= excused && takes_most_turns).then_some(interval)
        })
    }
}

/// Whether something happens again and again, over most of a stretch of this length.
fn recurs(places: &[usize], length: usize) -> bool {
    places.len() >= FEWEST_STEPS && 2 * (places[places.len() - 1] - places[0]) >= length
}

/// The most frequent value, and of several the least.
fn mode(values: impl Iterator<Item = usize>) -> Option<usize> {
    let mut values: Vec<usize> = values.collect();
    values.sort_unstable();
    values.chunk_by(|a, b| a == b).rev().max_by_key(|same| same.len()).map(|same| same[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many steps are found in an MPI program. A letter is a call, and a capital one follows
    /// this many times as much work as the others.
    fn found(steps: u64, heavy: f64, step: impl Fn(u64) -> String) -> Option<usize> {
        let mut at = 0.0;
        let calls = (1..=steps).flat_map(|number| step(number).into_bytes());
        let ops = calls.map(|call| {
            at += if call.is_ascii_uppercase() { heavy } else { 1.0 };
            Symbol { call: call.into(), at, comm: None }
        });
        boundaries(&ops.collect::<Vec<_>>(), true, false).map(|starts| starts.len() - 1)
    }

    /// As LAMMPS: two exchanges before the forces and two after, a rebuild of the neighbour lists
    /// in place of the first two, and a line of output every 50 steps.
    fn dynamics(number: u64, checks: bool, rebuilds: bool) -> String {
        let check = if checks { "e" } else { "" };
        let exchange = if rebuilds { "jklmFghifghi" } else { "cdcd" };
        format!("{check}{exchange}abab{}", if number.is_multiple_of(50) { "t" } else { "" })
    }

    #[test]
    fn rebuilds_shift_nothing_whatever_their_interval_and_cost() {
        for (every, cost) in [10, 19, 20, 64].into_iter().flat_map(|n| [(n, 1.0), (n, 50.0)]) {
            let step = |n| dynamics(n, false, n % every == 0);
            assert_eq!(found(1000, cost, step), Some(1000), "every {every} at {cost}");
        }
    }

    #[test]
    fn steps_of_several_shapes_are_found_where_no_shape_is_usual() {
        // The lists are checked from the fifth step after a rebuild, which comes when it is needed.
        let mut since = Vec::new();
        for length in [11, 9, 14, 10, 10, 13, 8, 12, 15, 9, 11, 16, 10].repeat(4) {
            since.extend((1..=length).map(|n| (n >= 5, n == length)));
        }
        let step = |n: u64| dynamics(n, since[n as usize - 1].0, since[n as usize - 1].1);
        // The last step lacks what the usual one has after its anchor.
        assert_eq!(found(since.len() as u64, 20.0, step), Some(since.len() - 1));
    }

    #[test]
    fn steps_that_a_busy_machine_stretches_unevenly_are_all_found() {
        // The steps around each rebuild happen to get a whole core, and the others a tenth.
        let mut at = 0.0;
        let calls = (1..=250).flat_map(|n| {
            let pace = if matches!(n % 20, 0 | 18 | 19) { 0.1 } else { 1.0 };
            let calls = dynamics(n, false, n % 20 == 0).to_lowercase().into_bytes();
            calls.into_iter().map(move |call| (call, pace))
        });
        let ops = calls.map(|(call, pace)| {
            at += pace;
            Symbol { call: call.into(), at, comm: None }
        });
        let starts = boundaries(&ops.collect::<Vec<_>>(), true, false).unwrap();
        assert_eq!(starts.len() - 1, 250);
    }

    #[test]
    fn a_loop_inside_a_step_is_not_the_step() {
        assert_eq!(found(40, 1.0, |_| "aaab".into()), Some(40));
        assert_eq!(found(40, 1.0, |_| "aababb".into()), Some(40));
        assert_eq!(found(40, 1.0, |_| "a".repeat(30) + &"b".repeat(30)), Some(40));
        assert_eq!(found(40, 100.0, |_| "a".repeat(20) + "B"), Some(40));
    }
}
