//! Runs the timelines again with other times, to see how long the steps would have taken.
//!
//! The method is that of Lin et al., "Understanding Stragglers in Large Model Training Using
//! What-if Analysis" (OSDI 2025). A rank works, enters an op, waits until the peers that it needs
//! have entered too, and then takes the op's transfer time.

use super::arrivals::{Arrival, NONE};
use super::timeline::{Segment, Timeline};

/// After this many circular waits, they are no longer resolved one at a time.
const MOST_CYCLES: usize = 64;

pub(super) struct Replay<'a> {
    lines: &'a [Timeline],
    arrivals: usize,
    steps: usize,
    /// An order in which no rank needs an arrival that is still to come: each rank in turn, with
    /// the segment that it runs up to.
    turns: Vec<(u32, u32)>,
}

/// What came of a replay.
pub(super) struct Outcome {
    /// By step: when the last rank finished it.
    ends: Vec<f64>,
    /// By rank: how long it waited.
    pub waits: Vec<f64>,
}

impl Outcome {
    /// How long these steps took.
    pub fn time(&self, steps: &std::ops::Range<u32>) -> f64 {
        self.ends[steps.end as usize - 1] - self.ends[steps.start as usize - 1]
    }
}

impl<'a> Replay<'a> {
    /// `steps` is how many step indices there are.
    pub fn new(lines: &'a [Timeline], arrivals: &[Arrival], steps: usize) -> Self {
        let mut missing: Vec<u32> = arrivals.iter().map(|arrival| arrival.ranks).collect();
        // The ranks that wait for each arrival, as linked lists.
        let (mut first_waiter, mut next_waiter) =
            (vec![NONE; arrivals.len()], vec![NONE; lines.len()]);
        // By rank: the segments that it has finished, and whether it has entered the next.
        let mut progress = vec![(0, false); lines.len()];
        let mut runnable: Vec<u32> = (0..lines.len() as u32).collect();
        let (mut turns, mut cycles) = (Vec::new(), 0);
        loop {
            while let Some(rank) = runnable.pop() {
                let (done, entered) = &mut progress[rank as usize];
                let before = *done;
                while let Some(segment) = lines[rank as usize].segments.get(*done) {
                    if !std::mem::replace(entered, true) && segment.enters != NONE {
                        for arrival in segment.enters as usize & !1..=segment.enters as usize {
                            missing[arrival] = missing[arrival].saturating_sub(1);
                            if missing[arrival] == 0 {
                                wake(&mut first_waiter[arrival], &next_waiter, &mut runnable);
                            }
                        }
                    }
                    if missing.get(segment.needs as usize).is_some_and(|&ranks| ranks > 0) {
                        let first = &mut first_waiter[segment.needs as usize];
                        next_waiter[rank as usize] = std::mem::replace(first, rank);
                        break;
                    }
                    (*done, *entered) = (*done + 1, false);
                }
                turns.extend((*done > before).then_some((rank, *done as u32)));
            }
            // Ops that were paired wrongly can wait in a circle. The earliest does without its peer.
            let blocked =
                lines.iter().zip(&progress).filter_map(|(line, at)| line.segments.get(at.0));
            let mut needed: Vec<usize> = blocked.map(|segment| segment.needs as usize).collect();
            needed.sort_by(|&a, &b| arrivals[a].at.total_cmp(&arrivals[b].at));
            if needed.is_empty() {
                return Self { lines, arrivals: arrivals.len(), steps, turns };
            }
            cycles += 1;
            for &arrival in &needed[..if cycles > MOST_CYCLES { needed.len() } else { 1 }] {
                missing[arrival] = 0;
                wake(&mut first_waiter[arrival], &next_waiter, &mut runnable);
            }
        }
    }

    /// Each closure is given a rank, the index of one of its segments, and that segment.
    pub fn run(
        &self,
        work: impl Fn(usize, usize, &Segment) -> f32,
        transfer: impl Fn(usize, usize, &Segment) -> f32,
    ) -> Outcome {
        let mut arrived = vec![f64::MIN; self.arrivals];
        let (mut ends, mut waits) = (vec![f64::MIN; self.steps], vec![0.0; self.lines.len()]);
        let enter = |rank: usize, at: usize, now: &mut f64, arrived: &mut [f64]| {
            let Some(segment) = self.lines[rank].segments.get(at) else { return };
            *now += f64::from(work(rank, at, segment));
            if segment.enters != NONE {
                let index = segment.enters as usize;
                arrived[index & !1] = arrived[index & !1].max(*now);
                arrived[index] = arrived[index].max(*now);
            }
        };
        let mut ranks: Vec<(f64, usize)> = self.lines.iter().map(|line| (line.start, 0)).collect();
        for (rank, (now, _)) in ranks.iter_mut().enumerate() {
            enter(rank, 0, now, &mut arrived);
        }
        for &(rank, until) in &self.turns {
            let rank = rank as usize;
            let (mut now, done) = ranks[rank];
            for at in done..until as usize {
                let segment = &self.lines[rank].segments[at];
                let wait =
                    arrived.get(segment.needs as usize).map_or(0.0, |at| (at - now).max(0.0));
                waits[rank] += wait;
                now += wait + f64::from(transfer(rank, at, segment));
                ends[segment.step as usize] = ends[segment.step as usize].max(now);
                enter(rank, at + 1, &mut now, &mut arrived);
            }
            ranks[rank] = (now, until as usize);
        }
        (1..ends.len()).for_each(|step| ends[step] = ends[step].max(ends[step - 1]));
        Outcome { ends, waits }
    }
}

fn wake(first: &mut u32, next: &[u32], runnable: &mut Vec<u32>) {
    while *first != NONE {
        runnable.push(std::mem::replace(first, next[*first as usize]));
    }
}
