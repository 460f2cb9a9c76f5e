//! The sentences that describe a hang.

use collscope_model::job::{Liveness, OpRecord, OpState};
use collscope_model::{OpKind, WorkResult};

use super::graph::Meeting;
use super::index::{has_failed, is_unreported};
use super::scene::{Scene, View, timed_out};
use super::verdict::{Finding, sorted};
use super::words;

/// A meeting's op: `allreduce #12 on "dp" (4 ranks)`.
pub(super) fn op(scene: &Scene, meeting: &Meeting) -> String {
    let comm = words::comm(scene.index, meeting.lane);
    match meeting.sample {
        Some((rank, op)) if op.call.kind.is_p2p() => {
            let owner = scene.index.rank(rank).rank;
            format!("rank {owner}'s {} on {comm}", words::op(scene.index, rank, op))
        }
        Some((rank, op)) => format!("{} on {comm}", words::op(scene.index, rank, op)),
        None => format!("the op at position {} on {comm}", meeting.position),
    }
}

/// The same as one of its ranks made it, without the communicator's size.
pub(super) fn op_of(scene: &Scene, meeting: &Meeting, rank: usize) -> String {
    let own = scene.index.seat_in(meeting.lane, rank).and_then(|seat| seat.at(meeting.position));
    own.map_or_else(|| op(scene, meeting), |own| words::op_on(scene.index, rank, own))
}

/// What a rank that is absent from a meeting should have issued.
pub(super) fn wanted(scene: &Scene, meeting: &Meeting) -> String {
    match meeting.sample.map(|(_, op)| op.call.kind) {
        Some(OpKind::Send) => format!("the recv for {}", op(scene, meeting)),
        Some(OpKind::Recv) => format!("the send for {}", op(scene, meeting)),
        _ => op(scene, meeting),
    }
}

pub(super) fn about(scene: &Scene, meeting: &Meeting, finding: Finding) -> Finding {
    let (rank, op) = meeting.sample.unzip();
    let seat = rank.and_then(|rank| scene.index.seat_in(meeting.lane, rank));
    finding.about(scene.index, seat.unwrap_or(&scene.index.seats_of(meeting.lane)[0]), op)
}

/// Who is in a meeting, for how long and where in the code, and who got through it.
pub(super) fn attendance(scene: &Scene, meeting: &Meeting, except: &[usize]) -> Vec<String> {
    let index = scene.index;
    let own = |rank: usize| index.seat_in(meeting.lane, rank)?.at(meeting.position);
    let inside = meeting.inside.iter().filter(|inside| except.binary_search(&inside.0).is_err());
    let texts = inside.map(|&(rank, op)| {
        let how = op.map(|op| (has_failed(op.state), timed_out(op)));
        (format!("{how:?}{}", op.map(words::site).unwrap_or_default()), rank)
    });
    let mut lines = words::by_text(texts, |ranks, _| {
        let op = own(ranks[0]);
        let longest = ranks.iter().filter_map(|&rank| scene.waited(rank, own(rank)?)).max();
        let line = format!(
            "{} {}{}",
            words::ranks(&index.globals(ranks.iter().copied())),
            waiting(scene, ranks.len(), op, longest),
            op.map(words::site).unwrap_or_default(),
        );
        [line].into_iter().chain(op.into_iter().flat_map(words::callers)).collect()
    });
    if !meeting.finished.is_empty() && scene.view == View::Recorded {
        let finished = index.globals(meeting.finished.iter().copied());
        lines.push(format!("{} finished it", words::ranks(&finished)));
    }
    lines
}

fn waiting(scene: &Scene, ranks: usize, op: Option<&OpRecord>, waited: Option<i64>) -> String {
    let after = waited.map(|ns| format!(" after {}", words::time(ns))).unwrap_or_default();
    match (op.map_or(OpState::Pending, |op| op.state), waited) {
        _ if scene.view == View::Rehearsed => "would wait in it".to_owned(),
        (OpState::Ended(WorkResult::Timeout), _) => format!("timed out{after}"),
        (state, _) if has_failed(state) => format!("failed{after}"),
        (state, _) if is_unreported(state) => "issued it".to_owned(),
        (_, Some(ns @ 1..)) => {
            format!("{} waited {}", words::agree(ranks, "has", "have"), words::time(ns))
        }
        _ => format!("{} in it", words::agree(ranks, "waits", "wait")),
    }
}

/// What ranks did last, and what became of them.
pub(super) fn whereabouts(scene: &Scene, ranks: &[usize]) -> Vec<String> {
    let index = scene.index;
    let texts = ranks.iter().map(|&rank| {
        let (record, stance) = (index.rank(rank), &scene.ranks[rank]);
        let named = |op: &OpRecord| words::op_on(index, rank, op) + &words::site(op);
        let waits_in = stance.waits.first().and_then(|wait| wait.op);
        let last = match (stance.came_late, waits_in, record.ops.last()) {
            (Some(op), ..) => format!("began {} only after others had given up", named(op)),
            (_, Some(op), _) => format!("got as far as {}", named(op)),
            (.., Some(op)) if op.state.is_complete() => format!("last finished {}", named(op)),
            (.., Some(op)) => format!("last issued {}", named(op)),
            (.., None) => "had no unfinished op".to_owned(),
        };
        let fate = match record.liveness {
            Liveness::Alive if waits_in.is_none() => "; alive, and in no collective",
            Liveness::Alive => "; alive",
            Liveness::Exited => "; exited",
            Liveness::Silent if scene.was_outlived(rank) => "; the heartbeat stopped",
            Liveness::Silent => "; killed",
            Liveness::Unknown if record.ops.last().is_some_and(|op| is_unreported(op.state)) => "",
            Liveness::Unknown if waits_in.is_none() && !stance.behind => "; in no collective",
            Liveness::Unknown => "",
        };
        (last + fate, rank)
    });
    words::by_text(texts, |ranks, text| vec![format!("{} {text}", words::who(index, ranks))])
}

/// The phases that a meeting's ranks were in, and the peers that they waited on.
pub(super) fn progress(scene: &Scene, meeting: &Meeting) -> Vec<String> {
    let index = scene.index;
    let texts = meeting.inside.iter().filter_map(|&(rank, op)| {
        let phase = op?.phase.map(|phase| format!("in phase {phase}"));
        let peer = waits_on(scene, meeting, op?).map(|peer| format!("waiting on rank {peer}"));
        let text = phase.into_iter().chain(peer).collect::<Vec<_>>().join(", ");
        (!text.is_empty()).then_some((text, rank))
    });
    let line = |ranks: &[usize], text: &str| {
        vec![format!("{}: {text}", words::ranks(&index.globals(ranks.iter().copied())))]
    };
    words::by_text(texts, line)
}

/// The global rank that an op was last waiting for.
pub(super) fn waits_on(scene: &Scene, meeting: &Meeting, op: &OpRecord) -> Option<u32> {
    scene.index.global_rank(scene.index.lanes[meeting.lane].comm, op.waiting_on?)
}

/// The ranks that wait further up the chain, in any meetings but the named ones.
pub(super) fn further_up<'m>(
    scene: &Scene,
    meetings: impl Iterator<Item = &'m Meeting<'m>>,
) -> Option<String> {
    let meetings: Vec<_> = meetings.filter(|meeting| !meeting.inside.is_empty()).collect();
    let ranks = scene.index.globals(meetings.iter().flat_map(|meeting| meeting.waiters()));
    let comms = sorted(meetings.iter().map(|meeting| scene.index.comm_of(meeting.lane).label()));
    let ops = match (&meetings[..], &comms[..]) {
        ([], _) => return None,
        ([only], _) => op(scene, only),
        (_, [comm]) => format!("{} ops on \"{comm}\"", meetings.len()),
        _ => {
            let comms: Vec<String> = comms.iter().map(|comm| format!("\"{comm}\"")).collect();
            format!("{} ops on {}", meetings.len(), words::list(&comms, 3))
        }
    };
    Some(format!("{} {} held up as well, in {ops}", words::ranks(&ranks), words::is(ranks.len())))
}
