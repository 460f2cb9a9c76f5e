//! Findings about one stuck op.

use collscope_model::job::History;

use super::{advice, lines};
use crate::diagnosis::graph::{Graph, OpenOp};
use crate::diagnosis::roots::{Clue, RootKind as Kind};
use crate::diagnosis::table::Conclusion;
use crate::diagnosis::timeline::timed_out;
use crate::words;

/// The summary and the details.
pub fn describe<'a>(
    graph: &Graph<'_, 'a>,
    found: &Conclusion<'a>,
    open: &OpenOp<'a>,
) -> (String, Vec<String>) {
    let (matching, root) = (graph.evidence.matching, &found.root);
    let ranks = lines::records(matching, &root.ranks);
    let (who, is) = (words::ranks(&root.ranks), words::is(root.ranks.len()));
    let (op, wanted) = (lines::op(matching, open), lines::wanted(matching, open));
    let is_blocker = |rank: &usize| open.blockers.binary_search(rank).is_ok();
    let attendance = lines::attendance(graph, open, &[]);
    let whereabouts = |ranks: &[usize]| lines::whereabouts(graph, ranks);
    let shift = |odd: &[u32]| lines::shift(matching, root.shift, odd);
    let idle: Vec<usize> =
        open.blockers.iter().copied().filter(|&rank| graph.ranks.states[rank].is_idle()).collect();

    match root.kind {
        Kind::Died | Kind::DiedNamed | Kind::DiedSuddenly => {
            let when = if open.waiters().any(|rank| ranks.first() == Some(&rank)) {
                "in"
            } else {
                "before"
            };
            let unsure = found
                .culprits
                .is_empty()
                .then(|| "the records cannot say which rank stopped first".to_owned());
            let details = [
                lines::attendance(graph, open, &ranks),
                whereabouts(&ranks),
                Vec::from_iter(unsure),
            ];
            (format!("{who} died or froze {when} {op}"), details.concat())
        }
        Kind::LostPeer => {
            (format!("{who} left no record, and is the peer on which {op} failed"), attendance)
        }
        Kind::EndedInOp => (
            format!("{who} ended in the middle of {op}"),
            [attendance, whereabouts(&ranks)].concat(),
        ),
        Kind::Dropped => (
            format!("{who} dropped {op} before it had finished"),
            [attendance, whereabouts(&ranks)].concat(),
        ),
        Kind::NoRecord if root.decided => {
            (format!("{who} left no record, and nothing else holds up {op}"), attendance)
        }
        Kind::NoRecord if ranks.is_empty() => {
            (format!("some of {who}, which left no record, must be holding up {op}"), attendance)
        }
        Kind::NoRecord => {
            let (lost, sender) =
                (open.ranks_without_record(graph.evidence).0, matching.globals(ranks));
            let (lost, sender) = (words::ranks(&lost), words::ranks(&sender));
            let other = format!(
                "either {lost} died, or {sender} sent more than was expected and the library aborted {lost}"
            );
            (
                format!("{lost} left no record, and nothing else holds up {op}"),
                [attendance, vec![other]].concat(),
            )
        }
        Kind::Stalled
        | Kind::StalledUntimed
        | Kind::StalledIfCurrent
        | Kind::FailedAlone
        | Kind::StalledOrLost => {
            let stuck: Vec<usize> =
                open.waiters().filter(|rank| ranks.binary_search(rank).is_ok()).collect();
            let op = match (&stuck[..], open.sample) {
                (&[only], Some((_, sample))) if sample.call.kind.is_p2p() => {
                    lines::op_of(graph, open, only)
                }
                _ => op,
            };
            let named = matching.globals(stuck.iter().copied());
            let lost: Vec<u32> = root
                .ranks
                .iter()
                .copied()
                .filter(|rank| named.binary_search(rank).is_err())
                .collect();
            let lost = (!lost.is_empty()).then(|| {
                format!("no record shows whether {} left it half done", words::ranks(&lost))
            });
            let hosts_known = stuck.iter().any(|&rank| matching.rank(rank).host.is_some());
            let fates = if hosts_known { whereabouts(&stuck) } else { Vec::new() };
            let (who, is) = (words::ranks(&named), words::is(named.len()));
            let details = [attendance, lines::progress(graph, open), fates, Vec::from_iter(lost)];
            (format!("{who} {is} stuck in {op}, which others have finished"), details.concat())
        }
        Kind::ExtraCall => {
            let details = [shift(&root.ranks), attendance, whereabouts(&idle)];
            (format!("{who} made an extra call: only {who} issued {op}"), details.concat())
        }
        Kind::AbsentOrExtra => {
            let (absent, callers): (Vec<usize>, Vec<usize>) =
                ranks.into_iter().partition(is_blocker);
            let [absentees, callers] =
                [&absent, &callers].map(|ranks| matching.globals(ranks.iter().copied()));
            let summary = format!(
                "{} never issued {wanted}, or {} made a call too many",
                words::ranks(&absentees),
                words::ranks(&callers)
            );
            (summary, [shift(&absentees), attendance, whereabouts(&absent)].concat())
        }
        Kind::AbsentAmongOthers => {
            let absent: Vec<usize> =
                ranks.into_iter().filter(|&rank| graph.ranks.states[rank].is_idle()).collect();
            let (who, is) =
                (words::ranks(&matching.globals(absent.iter().copied())), words::is(absent.len()));
            let summary = match absent.iter().all(|&rank| graph.ranks.has_left(rank, open)) {
                true => format!("{who} shut down, and no rank is left that could end {op}"),
                false if root.decided && !open.any_of => format!("{who} never issued {wanted}"),
                false => format!("only {who} could end {op}, and {is} in no op"),
            };
            (summary, [attendance, whereabouts(&absent)].concat())
        }
        Kind::NoProgress => (
            format!("{who} posted a part of {op}, and then stayed outside the library"),
            [attendance, whereabouts(&ranks)].concat(),
        ),
        Kind::AllEntered | Kind::AllEnteredAmongOthers => all_stuck(graph, open, &op, attendance),
        Kind::Unseen => {
            let summary = match () {
                () if graph.ranks.moving => {
                    "the records were taken at different moments, while the job was moving"
                        .to_owned()
                }
                () if root.ranks.is_empty()
                    && open.waiters().any(|rank| graph.ranks.states[rank].may_wait_unseen) =>
                {
                    format!(
                        "{op} did not finish, but its ranks may wait in older ops that their records have lost"
                    )
                }
                () if root.ranks.is_empty() => {
                    format!("{op} did not finish, but the input does not say which ranks it lacks")
                }
                () if !open.finished.is_empty() && open.blockers.is_empty() => {
                    format!(
                        "{who} had not finished {op}, but may have a moment after the record was taken"
                    )
                }
                () => format!(
                    "{op} may be waiting for {who}, but the input does not show what became of them"
                ),
            };
            (summary, [attendance, advice::what_to_record(matching.job)].concat())
        }
        _ => {
            let came = ranks.iter().all(|&rank| open.op_of(graph.evidence, rank).is_some());
            let finalized = ranks.iter().all(|&rank| graph.ranks.has_finalized(rank));
            let summary = match () {
                () if came => format!("{who} did not come in time to {wanted}"),
                () if finalized => format!("{who} {is} in finalize, and never issued {wanted}"),
                () => format!("{who} never issued {wanted}"),
            };
            (summary, [shift(&root.ranks), attendance, whereabouts(&ranks)].concat())
        }
    }
}

fn all_stuck(
    graph: &Graph,
    open: &OpenOp,
    op: &str,
    attendance: Vec<String>,
) -> (String, Vec<String>) {
    let matching = graph.evidence.matching;
    let failed = open.ops().any(|(_, op)| op.state.has_failed() && !timed_out(op));
    let summary = format!(
        "all ranks entered {op}, and {}",
        if failed { "it failed" } else { "none finished" }
    );
    let clue = Clue::find(graph, open).map(|(clue, ranks)| {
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
    });

    // A log that mentions only some ranks and ops leaves more than one choice.
    let mut participants =
        open.place().into_iter().flat_map(|place| matching.participants_of(place.0));
    let mentioned = participants.all(|participant| participant.history == History::Mentioned);
    let sized = matching.job.comm(open.comm).size.or(matching.job.world_size()).is_some();
    let unordered = open
        .waiters()
        .any(|rank| graph.waits[rank].iter().any(|&id| graph.ops[id].comm != open.comm));
    let others = [
        (!sized, "or a higher rank never came: the input does not give the job's size"),
        (unordered, "or ranks issued their ops in different orders: the input does not show it"),
    ];
    let others: Vec<String> = others
        .into_iter()
        .filter(|other| mentioned && other.0)
        .map(|other| other.1.to_owned())
        .collect();
    let certain = if others.is_empty() { ", not in the calls" } else { "" };
    let cause = format!("the fault is inside the library or the network{certain}");
    (
        summary,
        [attendance, lines::progress(graph, open), Vec::from_iter(clue), vec![cause], others]
            .concat(),
    )
}
