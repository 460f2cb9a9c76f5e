//! The lines that findings on a hang have in common.

use collscope_model::job::{Liveness, OpRecord, OpState};
use collscope_model::{OpKind, WorkResult};

use crate::diagnosis::graph::{Graph, OpenOp};
use crate::diagnosis::roots::Shift;
use crate::diagnosis::timeline::{timed_out, timeout};
use crate::matching::{Matching, SequenceKind};
use crate::{Sorted, sorted, words};

/// The records of those global ranks that have one.
pub fn records(matching: &Matching, globals: &[u32]) -> Vec<usize> {
    globals.iter().filter_map(|&rank| matching.index_of(rank)).collect()
}

/// `allreduce #12 on "dp" (4 ranks)`.
pub fn op(matching: &Matching, open: &OpenOp) -> String {
    let comm = words::comm(matching, open.comm);
    match open.sample {
        Some((rank, op)) if op.call.kind.is_p2p() || open.place().is_none() => {
            format!(
                "rank {}'s {} on {comm}",
                matching.rank(rank).rank,
                words::op(matching, rank, op)
            )
        }
        Some((rank, op)) => format!("{} on {comm}", words::op(matching, rank, op)),
        None => format!("the op at position {} on {comm}", open.place().map_or(0, |place| place.1)),
    }
}

/// The same as one of its ranks made it, without the communicator's size.
pub fn op_of<'a>(graph: &Graph<'_, 'a>, open: &OpenOp<'a>, rank: usize) -> String {
    let matching = graph.matching;
    open.op_of(**graph, rank)
        .map_or_else(|| op(matching, open), |own| words::op_on(matching, rank, own))
}

/// What an op lacks: itself, or the other half of a transfer.
pub fn wanted(matching: &Matching, open: &OpenOp) -> String {
    match open.sample.map(|(_, op)| (op.call.kind, op.call.message_tag)) {
        Some((OpKind::Send, _)) => format!("the recv for {}", op(matching, open)),
        Some((OpKind::Recv, _) | (_, Some(_))) => format!("the send for {}", op(matching, open)),
        _ => op(matching, open),
    }
}

/// Who is in an op, for how long and where in the code, and who got through it.
pub fn attendance<'a>(graph: &Graph<'_, 'a>, open: &OpenOp<'a>, except: &[usize]) -> Vec<String> {
    let (matching, timeline) = (graph.matching, graph.timeline);
    // An error that follows a timeout comes from the job's being ended, and is no part of the hang.
    let timeout_first = timeline.trouble.is_some_and(|trouble| trouble.is_timeout);
    let state = |op: Option<&OpRecord>| match op {
        Some(op) if !(timeout_first && op.state.has_failed() && !timed_out(op)) => op.state,
        _ => OpState::Pending,
    };
    let inside = open.inside.iter().filter(|waiter| !except.has(waiter.rank));
    let texts = inside.map(|waiter| {
        let failure = Some(state(waiter.op())).filter(|state| state.has_failed());
        (format!("{failure:?}{}", waiter.op().map(words::site).unwrap_or_default()), waiter.rank)
    });
    let mut lines = words::by_text(texts, |ranks, _| {
        let own = |rank: usize| open.op_of(**graph, rank);
        // What a rank waits past its timeout is the time that it took to end the job.
        let limit = |op: &OpRecord| timeout(op).filter(|_| timed_out(op) && op.end.is_none());
        let waited = |&rank: &usize| {
            let waited = timeline.waited(rank, own(rank)?)?;
            Some(waited.min(limit(own(rank)?).unwrap_or(waited)))
        };
        let longest = ranks.iter().filter_map(waited).max();
        let (op, count) = (own(ranks[0]), ranks.len());
        let after = longest.map(|ns| format!(" after {}", words::time(ns))).unwrap_or_default();
        let how = match (state(op), longest) {
            _ if !graph.is_recorded() => "would wait in it".to_owned(),
            (OpState::Ended(WorkResult::Timeout), _) => format!("timed out{after}"),
            (state, _) if state.has_failed() => format!("failed{after}"),
            (state, _) if state.is_unreported() => "issued it".to_owned(),
            (_, Some(ns @ 1..)) => {
                format!("{} waited {}", words::agree(count, "has", "have"), words::time(ns))
            }
            _ => format!("{} in it", words::agree(count, "waits", "wait")),
        };
        let line = format!(
            "{} {how}{}",
            words::names(matching, ranks),
            op.map(words::site).unwrap_or_default()
        );
        [line].into_iter().chain(op.into_iter().flat_map(words::callers)).collect()
    });
    if !open.finished.is_empty() && graph.is_recorded() {
        lines.push(format!("{} finished it", words::names(matching, &open.finished)));
    }
    lines.extend(other_tag(matching, open));
    lines
}

/// A message between the same two ranks that has no partner either, but another tag.
pub fn other_tag(matching: &Matching, open: &OpenOp) -> Option<String> {
    let (sequence, (rank, waiting)) = (open.place()?.0, open.sample?);
    let SequenceKind::Transfers { from, to, tag: Some(_) } = matching.sequences[sequence].kind
    else {
        return None;
    };
    let &peer = open.blockers.first()?;
    matching.parts_of(peer).find_map(|theirs| {
        let other = matching.sequences[theirs.sequence];
        let same_way = matches!(other.kind, SequenceKind::Transfers { from: f, to: t, .. } if (f, t) == (from, to));
        let ours = matching.participant(theirs.sequence, rank).filter(|_| same_way && other.comm == open.comm)?;
        let op = theirs.at(ours.issued).filter(|_| theirs.sequence != sequence)?;
        let (who, partner) = (words::names(matching, [peer]), words::kind(waiting));
        Some(format!("{who} made {}{}, which no {partner} matches", words::op(matching, peer, op), words::site(op)))
    })
}

/// Whether a rank exited by itself, and not because the job was ended after a timeout.
pub fn exited_first(graph: &Graph, rank: usize) -> bool {
    let timeline = graph.timeline;
    let gave_up = timeline.gave_up;
    graph.matching.rank(rank).liveness == Liveness::Exited
        && (gave_up.is_none() || timeline.as_of(rank) < gave_up)
}

/// What ranks did last and what state they were in, as of when the hang began.
pub fn whereabouts(graph: &Graph, ranks: &[usize]) -> Vec<String> {
    let (matching, timeline) = (graph.matching, graph.timeline);
    let texts = ranks.iter().map(|&rank| {
        let (record, state) = (matching.rank(rank), &graph.ranks.states[rank]);
        let named = |op: &OpRecord| words::op_on(matching, rank, op) + &words::site(op);
        let waits_in = state.waits.first().and_then(|wait| wait.op());
        let mut before =
            record.ops.iter().rev().skip_while(|op| timeline.is_after_trouble(rank, op));
        let last_op = before.next();
        let last = match (state.came_late, waits_in, last_op) {
            (Some(at), ..) => {
                format!("began {} only after others had given up", named(&record.ops[at]))
            }
            (_, Some(op), _) => format!("got as far as {}", named(op)),
            (.., Some(op)) if op.state.is_complete() => format!("last finished {}", named(op)),
            (.., Some(op)) => format!("last issued {}", named(op)),
            (.., None) => "had no unfinished op".to_owned(),
        };
        let idle = state.waits.is_empty() && !state.may_wait_unseen;
        let fate = match record.liveness {
            Liveness::Silent if graph.ranks.was_outlived(rank) => "; the heartbeat stopped",
            Liveness::Silent if timeline.began_with_an_error() => "; killed",
            Liveness::Exited if exited_first(graph, rank) => "; exited",
            Liveness::Alive if idle => "; alive, and in no collective",
            Liveness::Alive => "; alive",
            Liveness::Silent | Liveness::Exited if idle => "; was alive, and in no collective",
            Liveness::Silent | Liveness::Exited => "; was alive",
            Liveness::Unknown if idle && !last_op.is_some_and(|op| op.state.is_unreported()) => {
                "; in no collective"
            }
            Liveness::Unknown => "",
        };
        (last + fate, rank)
    });
    words::by_text(texts, |ranks, text| vec![format!("{} {text}", words::who(matching, ranks))])
}

/// The phases that an op's ranks were in, and the peers that they waited on.
pub fn progress(graph: &Graph, open: &OpenOp) -> Vec<String> {
    let texts = open.ops().filter_map(|(rank, op)| {
        let phase = op.phase.map(|phase| format!("in phase {phase}"));
        let peer = open.named_peer(**graph, op).map(|peer| format!("waiting on rank {peer}"));
        let text = phase.into_iter().chain(peer).collect::<Vec<_>>().join(", ");
        (!text.is_empty()).then_some((text, rank))
    });
    words::by_text(texts, |ranks, text| {
        vec![format!("{}: {text}", words::names(graph.matching, ranks))]
    })
}

/// The calls that the `odd` global ranks seem to have left out or put in.
pub fn shift(matching: &Matching, shift: Option<Shift>, odd: &[u32]) -> Vec<String> {
    let Some(Shift { skipped, calls, first: (rank, op) }) = shift else { return Vec::new() };
    let what = match (skipped, calls) {
        (true, 1) => "skipped".to_owned(),
        (true, calls) => format!("skipped {calls} calls from"),
        (false, 1) => "made an extra call,".to_owned(),
        (false, calls) => format!("made {calls} extra calls from"),
    };
    let (number, call) = (matching.rank(rank).number_of(op), words::call(matching, rank, op));
    let line =
        format!("it seems that {} {what} #{number}: {call}{}", words::ranks(odd), words::site(op));
    [line].into_iter().chain(words::callers(op)).collect()
}

/// The ranks that wait further up the chain, in these ops.
pub fn further_up(graph: &Graph, ops: &[&OpenOp]) -> Option<String> {
    let matching = graph.matching;
    let ranks = matching.globals(ops.iter().flat_map(|op| op.waiters()));
    let comms = sorted(ops.iter().map(|op| matching.job.comm(op.comm).label()));
    let comms: Vec<String> = comms.iter().map(|comm| format!("\"{comm}\"")).collect();
    let ops = match ops {
        [] => return None,
        [only] => op(matching, only),
        _ => format!("{} ops on {}", ops.len(), words::list(&comms, 3)),
    };
    Some(format!("{} {} held up as well, in {ops}", words::ranks(&ranks), words::is(ranks.len())))
}
