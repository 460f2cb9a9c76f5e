//! One time line for ranks whose clocks disagree and drift.
//!
//! A collective that synchronises ends at nearly the same moment on all its ranks, and so do a send
//! and a receive of which one waited for the other. The differences between such ends give a line
//! for each pair of ranks, and the steadiest pairs tie all ranks together.

use collscope_model::job::{OpRecord, Time};

use super::numbers::{median, spread};
use crate::matching::{Matching, Participant, synchronises};

/// How many of a sequence's ops are compared.
const COMPARED: usize = 64;
/// With fewer than this, a drift cannot be told from noise.
const ENOUGH_FOR_DRIFT: usize = 8;
/// One end of a transfer that lasted this many times as long as the other has waited for it.
const WAITED: f64 = 4.0;

/// What to add to a time `t` on one clock to get another's: `offset + drift * t`.
#[derive(Clone, Copy, Default)]
struct Line {
    offset: f64,
    drift: f64,
}

impl Line {
    fn then(self, next: Self) -> Self {
        let offset = self.offset + next.offset + next.drift * self.offset;
        Self { offset, drift: self.drift + next.drift + self.drift * next.drift }
    }

    fn inverse(self) -> Self {
        Self { offset: -self.offset / (1.0 + self.drift), drift: -self.drift / (1.0 + self.drift) }
    }
}

/// How to get from the clock of `ranks[1]` to that of `ranks[0]`.
struct Tie {
    ranks: [usize; 2],
    line: Line,
    /// The least is the best.
    doubt: (bool, f64),
}

pub(super) struct Clocks {
    origin_ns: u64,
    lines: Vec<Line>,
}

impl Clocks {
    pub fn new(matching: &Matching) -> Self {
        let ranks = matching.job.ranks();
        let first = ranks.iter().find_map(|rank| rank.ops.iter().find_map(|op| op.begin));
        let origin_ns = first.map_or(0, Time::unix_ns);
        let mut clocks = Self { origin_ns, lines: vec![Line::default(); ranks.len()] };

        let mut ties = Vec::new();
        for sequence in 0..matching.sequences.len() {
            let all = matching.participants_of(sequence);
            let Some(fullest) = all.iter().max_by_key(|one| one.entries.len()) else { continue };
            let others = all.iter().filter(|one| one.rank != fullest.rank);
            ties.extend(others.filter_map(|other| clocks.tie(matching, fullest, other)));
        }
        ties.sort_by(|a, b| a.doubt.0.cmp(&b.doubt.0).then(a.doubt.1.total_cmp(&b.doubt.1)));

        let mut group_of: Vec<usize> = (0..ranks.len()).collect();
        let mut groups: Vec<Vec<usize>> = (0..ranks.len()).map(|rank| vec![rank]).collect();
        for Tie { ranks: [mut kept, mut moved], mut line, .. } in ties {
            if group_of[kept] == group_of[moved] {
                continue;
            }
            if groups[group_of[kept]].len() < groups[group_of[moved]].len() {
                (kept, moved, line) = (moved, kept, line.inverse());
            }
            let change = clocks.lines[moved].inverse().then(line).then(clocks.lines[kept]);
            let joined = group_of[kept];
            for rank in std::mem::take(&mut groups[group_of[moved]]) {
                (clocks.lines[rank], group_of[rank]) = (clocks.lines[rank].then(change), joined);
                groups[joined].push(rank);
            }
        }
        clocks
    }

    /// A rank's time in nanoseconds on the common time line.
    pub fn at(&self, rank: usize, time: Time) -> f64 {
        let (own, Line { offset, drift }) = (self.own(time), self.lines[rank]);
        own + offset + drift * own
    }

    fn own(&self, time: Time) -> f64 {
        time.unix_ns().wrapping_sub(self.origin_ns) as i64 as f64
    }

    fn tie(&self, matching: &Matching, one: &Participant, other: &Participant) -> Option<Tie> {
        let hosts = [one, other].map(|end| &matching.rank(end.rank).host);
        let same_host = hosts[0].is_some() && hosts[0] == hosts[1];
        let is_transfer = matching.sequences[one.sequence].is_transfer();
        let ranks = [one.rank, other.rank];
        let span = |op: &OpRecord| {
            let end = self.own(op.end.filter(|_| op.state.is_complete())?);
            Some((end, end - self.own(op.started.or(op.begin)?)))
        };
        let together = |entry| {
            let (theirs, ours) = (other.op(entry), one.at(entry.position)?);
            let ((their_end, their_time), (our_end, our_time)) = (span(theirs)?, span(ours)?);
            let ended_together = match is_transfer {
                true => our_time.max(their_time) > WAITED * our_time.min(their_time),
                false => synchronises(&ours.call) && !ours.call.nonblocking,
            };
            ended_together.then_some((their_end, our_end - their_end))
        };
        let stretches = other.entries.chunks(other.entries.len().div_ceil(COMPARED).max(1));
        let pairs: Vec<(f64, f64)> =
            stretches.filter_map(|stretch| stretch.iter().take(16).find_map(together)).collect();
        if same_host && (is_transfer || pairs.is_empty()) {
            return Some(Tie { ranks, line: Line::default(), doubt: (true, 0.0) });
        }
        let (line, error) = fit(&pairs)?;
        // A GPU's times need not be on its host's clock, so the ops have the last word.
        let agrees = (line.offset + line.drift * pairs[0].0).abs() <= 3.0 * error;
        let line = if same_host && agrees { Line::default() } else { line };
        let weak = is_transfer || pairs.len() < ENOUGH_FOR_DRIFT;
        let doubt = if pairs.len() < 3 { f64::MAX } else { error / (pairs.len() as f64).sqrt() };
        Some(Tie { ranks, line, doubt: (weak, doubt) })
    }
}

/// The line through (time, difference) pairs, and how far they scatter around it.
fn fit(pairs: &[(f64, f64)]) -> Option<(Line, f64)> {
    let centre = |half: &[(f64, f64)]| {
        (median(half.iter().map(|pair| pair.0)), median(half.iter().map(|pair| pair.1)))
    };
    let with_drift = |drift: f64| {
        let offsets = pairs.iter().map(|(time, ahead)| ahead - drift * time);
        (Line { offset: median(offsets.clone()), drift }, spread(offsets))
    };
    let level = (!pairs.is_empty()).then(|| with_drift(0.0))?;
    let (early, late) = pairs.split_at(pairs.len() / 2);
    let (early, late) = (centre(early), centre(late));
    let drift = (late.1 - early.1) / (late.0 - early.0);
    let sloped = (pairs.len() >= ENOUGH_FOR_DRIFT && drift.abs() < 0.5).then(|| with_drift(drift));
    Some(sloped.filter(|sloped| sloped.1 < level.1 / 2.0).unwrap_or(level))
}
