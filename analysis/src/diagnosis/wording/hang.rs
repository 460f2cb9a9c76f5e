//! Findings about one stuck op.

use collscope_model::job::History;

use super::{Text, advice, lines};
use crate::diagnosis::graph::{Graph, OpenOp};
use crate::diagnosis::roots::{Clue, Root, RootKind as Kind};
use crate::diagnosis::table::Conclusion;
use crate::diagnosis::timeline::timed_out;
use crate::{Sorted, words};

pub fn describe<'a>(graph: &Graph<'_, 'a>, found: &Conclusion<'a>, open: &OpenOp<'a>) -> Text {
    let (matching, root) = (graph.matching, &found.root);
    let ranks = lines::records(matching, &root.ranks);
    let (who, is) = (words::ranks(&root.ranks), words::is(root.ranks.len()));
    let (op, wanted) = (lines::op(matching, open), lines::wanted(matching, open));
    let idle = |ranks: &[usize]| -> Vec<usize> {
        ranks.iter().copied().filter(|&rank| graph.ranks.states[rank].is_idle()).collect()
    };
    // Who waits in the op, and then where the ranks are that it waits for.
    let about = |summary: String, absent: &[usize]| {
        let odd = if root.kind == Kind::ExtraCall { &ranks } else { absent };
        let shift = lines::shift(matching, root.shift, &matching.globals(odd));
        let attendance = lines::attendance(graph, open, &[]);
        (summary, [shift, attendance, lines::whereabouts(graph, absent)].concat())
    };
    match root.kind {
        Kind::Died | Kind::DiedNamed | Kind::DiedSuddenly => {
            let is_inside = open.waiters().any(|rank| ranks.first() == Some(&rank));
            let when = if is_inside { "in" } else { "before" };
            let mut details = lines::attendance(graph, open, &ranks);
            details.extend(lines::whereabouts(graph, &ranks));
            let unsure = "the records cannot say which rank stopped first";
            details.extend(found.culprits.is_empty().then(|| unsure.into()));
            (format!("{who} died or froze {when} {op}"), details)
        }
        Kind::LostPeer => {
            about(format!("{who} left no record, and is the peer on which {op} failed"), &[])
        }
        Kind::EndedInOp => about(format!("{who} ended in the middle of {op}"), &ranks),
        Kind::Dropped => about(format!("{who} dropped {op} before it had finished"), &ranks),
        Kind::NoRecord if root.decided => {
            about(format!("{who} left no record, and nothing else holds up {op}"), &[])
        }
        Kind::NoRecord if ranks.is_empty() => {
            about(format!("some of {who}, which left no record, must be holding up {op}"), &[])
        }
        Kind::NoRecord => {
            let lost = words::ranks(&open.ranks_without_record(**graph).0);
            let sent = format!("{} sent more than was expected", words::names(matching, &ranks));
            let mut text =
                about(format!("{lost} left no record, and nothing else holds up {op}"), &[]);
            text.1.push(format!("either {lost} died, or {sent} and the library aborted {lost}"));
            text
        }
        Kind::Stalled | Kind::StalledUntimed | Kind::StalledIfCurrent => stalled(graph, root, open),
        Kind::FailedAlone | Kind::StalledOrLost => stalled(graph, root, open),
        Kind::ExtraCall => about(
            format!("{who} made an extra call: only {who} issued {op}"),
            &idle(&open.blockers),
        ),
        Kind::AbsentOrExtra => {
            let (absent, callers): (Vec<usize>, Vec<usize>) =
                ranks.iter().partition(|&&rank| open.blockers.has(rank));
            let [few, many] = [&absent, &callers].map(|ranks| words::names(matching, ranks));
            about(format!("{few} never issued {wanted}, or {many} made a call too many"), &absent)
        }
        Kind::AbsentAmongOthers => {
            let absent = idle(&ranks);
            let (who, is) = (words::names(matching, &absent), words::is(absent.len()));
            let summary = match absent.iter().all(|&rank| graph.ranks.has_left(rank, open)) {
                true => format!("{who} shut down, and no rank is left that could end {op}"),
                false if root.decided && !open.any_of => format!("{who} never issued {wanted}"),
                false => format!("only {who} could end {op}, and {is} in no op"),
            };
            about(summary, &absent)
        }
        Kind::NoProgress => about(
            format!("{who} posted a part of {op}, and then stayed outside the library"),
            &ranks,
        ),
        Kind::AllEntered | Kind::AllEnteredAmongOthers => all_stuck(graph, open, &op),
        Kind::Unseen => {
            let mut text = about(unseen(graph, root, open, &op), &[]);
            text.1.extend(advice::what_to_record(matching.job));
            text
        }
        _ if ranks.iter().all(|&rank| open.op_of(**graph, rank).is_some()) => {
            about(format!("{who} did not come in time to {wanted}"), &ranks)
        }
        _ if ranks.iter().all(|&rank| graph.ranks.has_finalized(rank)) => {
            about(format!("{who} {is} in finalize, and never issued {wanted}"), &ranks)
        }
        _ => about(format!("{who} never issued {wanted}"), &ranks),
    }
}

fn stalled<'a>(graph: &Graph<'_, 'a>, root: &Root, open: &OpenOp<'a>) -> Text {
    let matching = graph.matching;
    let is_named = |&rank: &usize| root.ranks.has(matching.rank(rank).rank);
    let stuck: Vec<usize> = open.waiters().filter(is_named).collect();
    let op = match stuck[..] {
        [only] if open.is_call(|call| call.kind.is_p2p()) => lines::op_of(graph, open, only),
        _ => lines::op(matching, open),
    };
    let mut details = [lines::attendance(graph, open, &[]), lines::progress(graph, open)].concat();
    if stuck.iter().any(|&rank| matching.rank(rank).host.is_some()) {
        details.extend(lines::whereabouts(graph, &stuck));
    }
    let named = matching.globals(&stuck);
    let lost: Vec<u32> = root.ranks.iter().copied().filter(|&rank| !named.has(rank)).collect();
    if !lost.is_empty() {
        details.push(format!("no record shows whether {} left it half done", words::ranks(&lost)));
    }
    let (who, is) = (words::ranks(&named), words::is(named.len()));
    (format!("{who} {is} stuck in {op}, which others have finished"), details)
}

fn unseen(graph: &Graph, root: &Root, open: &OpenOp, op: &str) -> String {
    let who = words::ranks(&root.ranks);
    let may_wait_unseen = open.waiters().any(|rank| graph.ranks.states[rank].may_wait_unseen);
    if graph.ranks.moving {
        "the records were taken at different moments, while the job was moving".into()
    } else if root.ranks.is_empty() && may_wait_unseen {
        format!(
            "{op} did not finish, but its ranks may wait in older ops that their records have lost"
        )
    } else if root.ranks.is_empty() {
        format!("{op} did not finish, but the input does not say which ranks it lacks")
    } else if !open.finished.is_empty() && open.blockers.is_empty() {
        format!("{who} had not finished {op}, but may have a moment after the record was taken")
    } else {
        format!("{op} may be waiting for {who}, but the input does not show what became of them")
    }
}

fn all_stuck<'a>(graph: &Graph<'_, 'a>, open: &OpenOp<'a>, op: &str) -> Text {
    let matching = graph.matching;
    let mut details = [lines::attendance(graph, open, &[]), lines::progress(graph, open)].concat();
    details.extend(Clue::find(graph, open).map(|(clue, ranks)| {
        let what = match clue {
            Clue::ReportedError => "reported an error",
            Clue::NeverStarted => "never started it",
            Clue::EndsTheChain => "kept others waiting while waiting on nobody",
            Clue::MostAwaited => "kept most waiting",
            Clue::AwaitedElsewhere => {
                "may have posted it and then stopped: others wait for the next op"
            }
        };
        format!("{} {what}", words::ranks(&ranks))
    }));

    // A log that mentions only some ranks and ops leaves more than one choice.
    let mut all = open.place().into_iter().flat_map(|place| matching.participants_of(place.0));
    let mentioned = all.all(|participant| participant.history == History::Mentioned);
    let sized = matching.job.comm(open.comm).size.or(matching.job.world_size()).is_some();
    let unordered = open.waiters().any(|rank| graph.waits_of(rank).any(|op| op.comm != open.comm));
    let certain = if mentioned && (!sized || unordered) { "" } else { ", not in the calls" };
    details.push(format!("the fault is inside the library or the network{certain}"));
    let others = [
        (!sized, "or a higher rank never came: the input does not give the job's size"),
        (unordered, "or ranks issued their ops in different orders: the input does not show it"),
    ];
    details.extend(others.iter().filter(|other| mentioned && other.0).map(|other| other.1.into()));
    let failed = open.ops().any(|(_, op)| op.state.has_failed() && !timed_out(op));
    let end = if failed { "it failed" } else { "none finished" };
    (format!("all ranks entered {op}, and {end}"), details)
}
