//! Findings about ranks that wait for each other.

use super::{Text, lines};
use crate::diagnosis::graph::Graph;
use crate::diagnosis::roots::Link;
use crate::diagnosis::table::Conclusion;
use crate::words;

const LINKS_SHOWN: usize = 6;

pub fn describe(graph: &Graph, found: &Conclusion, links: &[Link]) -> Text {
    let (matching, root) = (graph.matching, &found.root);
    let own = |link: &Link| lines::op_of(graph, &graph.ops[link.inside], link.ranks[0]);
    let who = words::ranks(&root.ranks);
    let summary = if root.decided {
        let wanted = lines::op(matching, &graph.ops[links[0].awaited_by]);
        format!("{who} {} in {} while {wanted} waits", words::is(root.ranks.len()), own(&links[0]))
    } else {
        format!("{who} wait for each other")
    };

    let mut details = Vec::new();
    for (link, next) in links.iter().zip(links.iter().cycle().skip(1)).take(LINKS_SHOWN) {
        let open = &graph.ops[link.inside];
        let op = open.op_of(**graph, link.ranks[0]);
        let needed = match open.any_of {
            true => "a rank that is not waiting".to_owned(),
            false => words::names(matching, &next.ranks),
        };
        details.push(format!(
            "{} {} in {}{}, which needs {needed}",
            words::who(matching, &link.ranks),
            words::agree(link.ranks.len(), "waits", "wait"),
            own(link),
            op.map(words::site).unwrap_or_default(),
        ));
        details.extend(op.into_iter().flat_map(words::callers));
        details.extend(lines::other_tag(matching, open));
    }
    if links.len() > LINKS_SHOWN {
        details.push(format!("and so on, around {} ops", links.len()));
    }
    (summary, details)
}
