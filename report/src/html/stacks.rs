//! The ranks' stacks, like ones grouped. The first few groups are open.

use collscope_analysis::stacks::{self, GroupFrame};

use super::{Page, Text, about, put};
use crate::words::{clip, counted};

const MOST_GROUPS: usize = 24;
const OPEN_GROUPS: usize = 2;
const MOST_FRAMES: usize = 32;

pub(super) fn groups(page: &Page<'_>, out: &mut String) {
    let groups = stacks::group(page.view.job, &page.diagnosis.culprits).0;
    if groups.is_empty() {
        return;
    }
    out.push_str("<section id=\"stacks\"><h2>Stacks, the odd ones first</h2>\n");
    for (index, group) in groups.iter().take(MOST_GROUPS).enumerate() {
        let open = if index < OPEN_GROUPS { " open" } else { "" };
        put!(out, "<details{open}><summary>{}</summary><pre>", Text(clip(&group.headline(), 400)));
        let (users, libraries) =
            group.frames.split_at(group.frames.partition_point(|f| !f.library));
        let line = |frame: &GroupFrame| Text(clip(&frame.to_string(), 300).to_string());
        users.iter().take(MOST_FRAMES).for_each(|frame| put!(out, "<b>{}</b>\n", line(frame)));
        for frame in libraries.iter().take(MOST_FRAMES) {
            put!(out, "library: {}\n", line(frame));
        }
        out.push_str("</pre></details>\n");
    }
    if groups.len() > MOST_GROUPS {
        let rest = counted(groups.len() - MOST_GROUPS, "more stack");
        about(out, &format!("And {rest}, which collscope analyze --json lists."));
    }
    out.push_str("</section>\n");
}
