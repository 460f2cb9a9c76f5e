//! One time line for ranks whose clocks disagree and drift.
//!
//! A collective that synchronises ends at nearly the same moment on all its ranks. The differences
//! between such ends give a line for each pair of ranks, and the steadiest pairs tie them together.
//! Ranks that only exchange messages are set as early as those allow, starting from the rank that
//! waits least: each of the others waits for some message.

use std::collections::VecDeque;

use collscope_model::job::{OpRecord, Time};

use super::numbers::{median, spread};
use crate::matching::{Entry, Matching, Participant, synchronises};

/// How many of a sequence's ops are compared.
const COMPARED: usize = 64;
/// With fewer than this, a drift cannot be told from noise.
const ENOUGH_FOR_DRIFT: usize = 8;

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
        if groups.iter().filter(|group| !group.is_empty()).count() > 1 {
            let shifts = clocks.shifts_by_messages(matching, &group_of);
            for (line, group) in clocks.lines.iter_mut().zip(group_of) {
                line.offset += shifts[group].unwrap_or(0.0);
            }
        }
        clocks
    }

    /// What to add to the times of each group of ranks that are tied already.
    fn shifts_by_messages(&self, matching: &Matching, group_of: &[usize]) -> Vec<Option<f64>> {
        // By group: another, whether it receives, and its shift relative to this one.
        let mut links = vec![Vec::new(); group_of.len()];
        let mut waits = vec![None; group_of.len()];
        let mut quickest = f64::MAX;
        for sequence in
            (0..matching.sequences.len()).filter(|&s| matching.sequences[s].is_transfer())
        {
            let [one, other] = matching.participants_of(sequence) else { continue };
            let (sender, receiver) = if one.sends { (one, other) } else { (other, one) };
            let messages = sampled(receiver, |entry| {
                let (send, receive) = (sender.at(entry.position)?, receiver.op(entry));
                let posted =
                    if send.call.nonblocking { send.begin } else { send.started.or(send.begin) };
                let [posted, sent] = [posted?, send.end?].map(|time| self.at(sender.rank, time));
                let received = self.at(receiver.rank, receive.end?);
                let took = receive.end?.since(receive.started.or(receive.begin)?) as f64;
                Some([received - posted, received - sent, took])
            });
            let least = |part: usize| messages.iter().map(|times| times[part]).reduce(f64::min);
            let (Some(since_posted), Some(since_sent)) = (least(0), least(1)) else { continue };
            let (from, to) = (group_of[sender.rank], group_of[receiver.rank]);
            links[from].push((to, true, -since_posted));
            links[to].push((from, false, since_sent));
            let mean = messages.iter().map(|times| times[2]).sum::<f64>() / messages.len() as f64;
            waits[receiver.rank] = Some(mean.max(waits[receiver.rank].unwrap_or(0.0)));
            quickest = quickest.min(least(2).unwrap_or(0.0));
        }

        let mut by_wait: Vec<usize> =
            (0..waits.len()).filter(|&rank| waits[rank].is_some()).collect();
        by_wait.sort_by(|&a, &b| waits[a].unwrap_or(0.0).total_cmp(&waits[b].unwrap_or(0.0)));
        let mut shifts = vec![None; group_of.len()];
        // By group: the best link to it so far.
        let mut offered: Vec<Option<(bool, f64)>> = vec![None; group_of.len()];
        for first in by_wait.into_iter().map(|rank| group_of[rank]) {
            let mut queue = VecDeque::from([first]);
            while let Some(group) = queue.pop_front() {
                if shifts[group].is_some() {
                    continue;
                }
                let shift = *shifts[group].insert(offered[group].map_or(0.0, |offer| offer.1));
                for &(other, receives, by) in &links[group] {
                    let offer =
                        Some((receives, shift + by + if receives { quickest } else { 0.0 }));
                    offered[other] = if offer > offered[other] { offer } else { offered[other] };
                    queue.push_back(other);
                }
            }
        }
        shifts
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
        let end = |op: &OpRecord| Some(self.own(op.end.filter(|_| op.state.is_complete())?));
        let together = |entry: &Entry| {
            let theirs = Some(other.op(entry)).filter(|op| synchronises(&op.call))?;
            let their_end = end(theirs).filter(|_| !theirs.call.nonblocking)?;
            Some((their_end, end(one.at(entry.position)?)? - their_end))
        };
        let pairs = if is_transfer { Vec::new() } else { sampled(other, together) };
        if same_host && pairs.is_empty() {
            return Some(Tie { ranks, line: Line::default(), doubt: (true, 0.0) });
        }
        let (line, error) = fit(&pairs)?;
        // A GPU's times need not be on its host's clock, so the ops have the last word.
        let agrees = (line.offset + line.drift * pairs[0].0).abs() <= 3.0 * error;
        let line = if same_host && agrees { Line::default() } else { line };
        let weak = pairs.len() < ENOUGH_FOR_DRIFT;
        let doubt = if pairs.len() < 3 { f64::MAX } else { error / (pairs.len() as f64).sqrt() };
        Some(Tie { ranks, line, doubt: (weak, doubt) })
    }
}

/// What some of a participant's entries give, spread over all of them.
fn sampled<T>(of: &Participant, value: impl Fn(&Entry) -> Option<T>) -> Vec<T> {
    let stretches = of.entries.chunks(of.entries.len().div_ceil(COMPARED).max(1));
    stretches.filter_map(|stretch| stretch.iter().take(16).find_map(&value)).collect()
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
