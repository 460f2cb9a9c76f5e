//! Findings about calls that differ.

use super::{Text, lines};
use crate::diagnosis::roots::{Difference, Disagreement, Root};
use crate::matching::{Argument, Matching};
use crate::words;

const PAIRS_SHOWN: usize = 8;

pub fn describe(matching: &Matching, root: &Root, calls: &Disagreement) -> Text {
    let number = matching.rank(calls.sample.0).number_of(calls.sample.1);
    let place =
        format!("#{number} on {}", words::comm(matching, matching.sequences[calls.sequence].comm));
    let (who, differs) =
        (words::ranks(&root.ranks), words::agree(root.ranks.len(), "differs", "differ"));
    let (summary, mut details) = match &calls.difference {
        Difference::Argument(argument, sides) => {
            let what = match argument {
                Argument::Op => "op",
                Argument::Dtype => "dtype",
                Argument::Size => "size",
                Argument::Reduction => "reduction",
                Argument::Root => "root",
            };
            let summary = match root.decided {
                true => format!("{who} {differs} from the rest in the {what} of {place}"),
                false => format!("{who} disagree on the {what} of {place}"),
            };
            let votes = sides.concat();
            let texts = votes
                .iter()
                .map(|&(rank, op)| (words::call(matching, rank, op) + &words::site(op), rank));
            let mut details = words::by_text(texts, |ranks, call| {
                let op = votes.iter().find(|vote| vote.0 == ranks[0]).map(|vote| vote.1);
                let line = format!("{}: {call}", words::who(matching, ranks));
                [line].into_iter().chain(op.into_iter().flat_map(words::callers)).collect()
            });
            let odd = matching.globals(sides[1].iter().map(|vote| vote.0));
            details.extend(lines::shift(matching, root.shift, &odd));
            (summary, details)
        }
        Difference::Pairs(pairs) => {
            let summary = match root.decided {
                true => format!("{who} differs from its peers in the sizes of alltoall {place}"),
                false => format!("{who} disagree on the sizes of alltoall {place}"),
            };
            let lines = pairs.iter().take(PAIRS_SHOWN).map(|(from, sent, to, expected)| {
                format!("rank {from} sends {sent} elements to rank {to}, which expects {expected}")
            });
            (summary, lines.collect())
        }
        Difference::Totals(sent, expected) => {
            let why = "the records have no sizes per peer, so they cannot say which pair disagrees";
            let summary =
                format!("alltoall {place} sends {sent} elements in all, but expects {expected}");
            (summary, vec![why.into()])
        }
    };
    let silently = "the op completed without an error, on wrong data";
    details.extend(calls.completed.then(|| silently.into()));
    (summary, details)
}
