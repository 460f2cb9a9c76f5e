//! Lays a communicator's ops out on tracks, where slices must nest or not overlap.

use collscope_analysis::stats::is_unfinished;
use collscope_model::job::{OpRecord, Rank, Time};
use collscope_model::{OpKind, Phase, Sample};
use rustc_hash::FxHashMap;

/// How far apart ops are drawn when the source has no times at all.
const ORDINAL_NS: u64 = 1_000;

/// An op on the time axis, in nanoseconds since the Unix epoch. It has a record, a sample or both.
pub struct Span<'a> {
    pub op: Option<&'a OpRecord>,
    pub sample: Option<&'a Sample>,
    pub start: u64,
    pub end: u64,
    /// It had not ended when the record was taken, so it runs to the end of the trace.
    pub open: bool,
    /// Which of its communicator's tracks it is on.
    pub lane: usize,
}

/// A stretch of one phase.
pub struct Piece {
    pub phase: Phase,
    pub start: u64,
    pub end: u64,
}

/// What places ops that lack a start or an end.
#[derive(Clone, Copy)]
pub enum Axis {
    /// The trace runs between these moments.
    Clock { first: u64, last: u64 },
    /// No op has a time, so each is placed by its position among its rank's.
    Order { most_ops: usize },
}

impl Axis {
    pub fn of(ranks: &[Rank]) -> Self {
        let ops = || ranks.iter().flat_map(|rank| &rank.ops);
        let samples =
            ranks.iter().flat_map(|rank| &rank.members).flat_map(|member| &member.samples);
        let begins = ops().filter_map(|op| op.begin.or(op.started).or(op.end)).map(Time::unix_ns);
        let Some(first) = begins.chain(samples.map(|sample| sample.begin_unix_ns)).min() else {
            return Self::Order { most_ops: ranks.iter().map(|r| r.ops.len()).max().unwrap_or(0) };
        };
        let seen = ops().flat_map(|op| [op.begin, op.started, op.end]);
        let last = seen.chain(ranks.iter().map(|rank| rank.as_of)).max().flatten();
        Self::between(first, last.map_or(first, Time::unix_ns).max(first))
    }

    pub fn between(first: u64, last: u64) -> Self {
        // The margin gives a width to an unfinished op whose begin is the last thing known.
        Self::Clock { first, last: last.saturating_add(((last - first) / 100).max(ORDINAL_NS)) }
    }

    pub fn first(self) -> u64 {
        match self {
            Self::Clock { first, .. } => first,
            Self::Order { .. } => 0,
        }
    }

    fn last(self) -> u64 {
        match self {
            Self::Clock { last, .. } => last,
            Self::Order { most_ops } => (most_ops as u64 + 1) * ORDINAL_NS,
        }
    }
}

/// The spans of each of a rank's communicators, by start.
pub fn spans(rank: &Rank, axis: Axis) -> Vec<Vec<Span<'_>>> {
    let key = |kind: OpKind, peer: Option<u32>, seq| (kind, peer.filter(|_| kind.is_p2p()), seq);
    let mut samples: Vec<FxHashMap<_, &Sample>> = (rank.members.iter())
        .map(|member| member.samples.iter().map(|s| (key(s.kind, s.peer, s.seq), s)).collect())
        .collect();
    let mut spans: Vec<Vec<Span<'_>>> = rank.members.iter().map(|_| Vec::new()).collect();
    let mut previous = axis.first();
    for (at, op) in rank.ops.iter().enumerate() {
        let sample = samples[op.member as usize].remove(&key(op.call.kind, op.call.peer, op.seq));
        let open = is_unfinished(op) && op.end.is_none();
        let (start, end) = match axis {
            Axis::Order { .. } => (at as u64 * ORDINAL_NS, (at as u64 + 1) * ORDINAL_NS),
            Axis::Clock { .. } => {
                let start = op.started.or(op.begin).or(op.end).map_or(previous, Time::unix_ns);
                (start, op.end.map_or(start, Time::unix_ns).max(start))
            }
        };
        previous = start;
        let mut span = sample.map_or(Span { op: None, sample, start, end, open, lane: 0 }, sampled);
        if open {
            (span.end, span.open) = (axis.last().max(span.start), true);
        }
        spans[op.member as usize].push(Span { op: Some(op), ..span });
    }
    for (spans, older_than_the_ring) in spans.iter_mut().zip(samples) {
        spans.extend(older_than_the_ring.into_values().map(sampled));
        spans.sort_by_key(|span| span.start);
        assign_lanes(spans);
    }
    spans
}

/// A sample's span: its running time, and any phase that began while it was queued.
fn sampled(sample: &Sample) -> Span<'_> {
    let phases = Phase::ALL.iter().filter_map(|&phase| sample.phase(phase));
    let offset = phases.map(|time| time.start_ns).fold(sample.queued_ns, u64::min);
    Span {
        op: None,
        sample: Some(sample),
        start: sample.begin_unix_ns.saturating_add(offset),
        end: sample.begin_unix_ns.saturating_add(sample.total_ns()),
        open: false,
        lane: 0,
    }
}

/// Puts each span on the first free lane. Open spans all end together, so they nest in one.
fn assign_lanes(spans: &mut [Span<'_>]) {
    let mut free_from: Vec<u64> = Vec::new();
    let mut open_lane = None;
    for span in spans {
        let free = || free_from.iter().position(|&from| from <= span.start);
        span.lane = open_lane.filter(|_| span.open).or_else(free).unwrap_or(free_from.len());
        free_from.resize(free_from.len().max(span.lane + 1), 0);
        free_from[span.lane] = if span.open { u64::MAX } else { span.end };
        if span.open {
            open_lane = Some(span.lane);
        }
    }
}

impl Span<'_> {
    /// Its phases, parents first. A phase that outlasts the one that it began in is cut there.
    pub fn pieces(&self) -> Vec<Piece> {
        let Some(sample) = self.sample.filter(|_| !self.open) else { return Vec::new() };
        let at = |offset| sample.begin_unix_ns.saturating_add(offset).clamp(self.start, self.end);
        let whole = |&phase: &Phase| {
            let time = sample.phase(phase)?;
            Some(Piece { phase, start: at(time.start_ns), end: at(time.end_ns.max(time.start_ns)) })
        };
        let mut waiting: Vec<Piece> = Phase::ALL.iter().filter_map(whole).collect();
        let mut pieces: Vec<Piece> = Vec::new();
        loop {
            waiting.sort_by_key(|piece| (std::cmp::Reverse(piece.start), piece.end));
            let Some(mut piece) = waiting.pop() else { return pieces };
            let cuts = pieces.iter().map(|earlier| earlier.end);
            if let Some(cut) = cuts.filter(|&cut| piece.start < cut && cut < piece.end).min() {
                waiting.push(Piece { start: cut, ..piece });
                piece.end = cut;
            }
            pieces.push(piece);
        }
    }
}
