//! The finding about ranks that were frozen until the job was ended.

use super::Text;
use crate::diagnosis::graph::Graph;
use crate::diagnosis::roots::{Freeze, Root};
use crate::{Sorted, words};

/// How many of the frozen ranks get a line.
const MOST_RANKS: usize = 4;

pub fn describe(graph: &Graph, root: &Root, freezes: &[Freeze]) -> Text {
    let matching = graph.matching;
    let frozen = matching.globals(freezes.iter().map(|freeze| freeze.rank));
    let line = |freeze: &Freeze| {
        let (who, length) = (words::who(matching, &[freeze.rank]), words::time(freeze.length()));
        let place = freeze.last_op(matching.rank(freeze.rank)).map(|op| {
            let when = if op.end.is_some_and(|end| freeze.follows(end)) { "after" } else { "in" };
            format!(", {when} {}{}", words::op_on(matching, freeze.rank, op), words::site(op))
        });
        format!("{who} had no heartbeat for {length}{}", place.unwrap_or_default())
    };
    let mut details: Vec<String> = freezes.iter().take(MOST_RANKS).map(line).collect();
    details.push(
        "launchers send SIGCONT before they end a job; what ran after that is ignored".into(),
    );
    let others: Vec<u32> = root.ranks.iter().copied().filter(|&rank| !frozen.has(rank)).collect();
    details.extend((!others.is_empty()).then(|| match root.decided {
        true => format!("{} stopped too, and never woke", words::ranks(&others)),
        false => format!(
            "or the fault is with {}, dead since or without a whole record",
            words::ranks(&others)
        ),
    }));
    (format!("{} froze, and woke only just before the job ended", words::ranks(&frozen)), details)
}
